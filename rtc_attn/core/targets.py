"""The chips that kernels are built for, each as a row of what it can do."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from functools import partial

from rtc_attn.errors import SetupError, listed

KIB = 1024


class Vendor(enum.Enum):
    """It decides the compiler and the driver. What a chip can do is in the other fields of its `Target`."""

    nvidia = enum.auto()
    amd = enum.auto()


@dataclass(frozen=True)
class Mma:
    """A warp-level matrix instruction, C[16][columns] += A[16][16] B[16][columns]."""

    header: str  # in kernel_src, which describes its layout
    columns: int
    scratch_bytes: int  # of shared memory, which a warp needs to turn a result into rows


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str
    vendor: Vendor
    shared_bytes: int  # the most that one block may have
    warp_size: int
    mma: Mma
    max_grid_warps: int
    async_copy: bool  # to shared memory. Without it copies go through registers, so a second stage hides nothing
    named_barriers: bool  # some of a block's warps can synchronise without the others
    native_e4m3: bool = False  # an instruction converts OCP e4m3 to fp16
    pdl: bool = False  # programmatic dependent launch: a kernel can start while the one before it runs
    wgmma: bool = False  # and TMA
    spills_early: bool = False  # its compiler takes a few more registers for the same code
    prefers_fnuz: bool = False  # what "FP8" means to other software on this chip

    @property
    def arch(self) -> str:
        """As the compiler knows it."""
        return self.name.removesuffix("-warp")


@dataclass(frozen=True)
class Chip:
    target: Target
    num_sms: int  # or CUs

    def with_margin(self, sm_margin: int) -> Chip:
        """What is left of it when so many SMs stay free for other work."""
        return Chip(self.target, max(self.num_sms - sm_margin, 1))


_ampere = partial(
    Target,
    vendor=Vendor.nvidia,
    warp_size=32,
    mma=Mma("target/nvidia/mma.cuh", columns=8, scratch_bytes=256),
    max_grid_warps=2**31,
    async_copy=True,
    named_barriers=True,
)
_blackwell = partial(_ampere, native_e4m3=True, pdl=True, spills_early=True)
_cdna = partial(
    Target,
    vendor=Vendor.amd,
    warp_size=64,
    mma=Mma("target/amd/mma.cuh", columns=16, scratch_bytes=1024),
    max_grid_warps=2**26,  # a grid counts its threads in 32 bits
    async_copy=False,
    named_barriers=False,
)

TARGETS = {
    target.name: target
    for target in (
        _ampere(name="sm_80", shared_bytes=163 * KIB),
        _ampere(name="sm_86", shared_bytes=99 * KIB),
        _ampere(name="sm_87", shared_bytes=163 * KIB),
        _ampere(name="sm_89", shared_bytes=99 * KIB, native_e4m3=True),
        _ampere(name="sm_90a", shared_bytes=227 * KIB, native_e4m3=True, pdl=True, wgmma=True),
        _ampere(name="sm_90-warp", shared_bytes=163 * KIB),  # Hopper held to what sm_80 has: RTC_ATTN_WARP_LEVEL=1
        _blackwell(name="sm_100", shared_bytes=227 * KIB),
        _blackwell(name="sm_103", shared_bytes=227 * KIB),
        _blackwell(name="sm_110", shared_bytes=227 * KIB),
        _blackwell(name="sm_120", shared_bytes=99 * KIB),
        _blackwell(name="sm_121", shared_bytes=99 * KIB),
        _cdna(name="gfx90a", shared_bytes=64 * KIB, prefers_fnuz=True),
        _cdna(name="gfx942", shared_bytes=64 * KIB, prefers_fnuz=True),
        _cdna(name="gfx950", shared_bytes=160 * KIB),
    )
}


def find_target(name: str) -> Target:
    """The target for an architecture name, with or without AMD's `:feature` suffixes or NVIDIA's `a`."""
    chip = name.split(":")[0]
    spellings = (chip, chip + "a", chip.removesuffix("a")) if chip.startswith("sm_") else (chip,)
    target = next((TARGETS[spelling] for spelling in spellings if spelling in TARGETS), None)
    if target is None:
        raise SetupError(f"rtc-attn does not support the GPU architecture {name}. It supports {listed(TARGETS)}.")
    return target
