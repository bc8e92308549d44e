"""The chips that kernels are built for, each as a row of what it can do."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from functools import partial

from rtc_attn.core.dtypes import Dtype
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
    transposing_loads: bool  # of matrix operands from shared memory
    packs_bf16: bool  # an instruction rounds fp32 to bf16
    multiplies_bf16: bool = True
    widens_e4m3: Dtype | None = None  # the kind of e4m3, OCP or FNUZ, that an instruction converts to a wider type
    packs_e4m3: bool = False  # an instruction rounds fp32 to OCP e4m3, and saturates
    replicated_operands: bool = False  # both halves of a warp pass whole matrix operands
    mma_depth: int = 1  # the fragments along k that its largest matrix instruction takes at once
    dies: int = 1  # each has its own L2, and blocks go to them in turn
    pdl: bool = False  # programmatic dependent launch: a kernel can start while the one before it runs
    vector_atomics: bool = False  # one instruction adds four floats to global memory
    wgmma: bool = False  # and TMA
    spills_early: bool = False  # its compiler takes a few more registers for the same code
    prefers_fnuz: bool = False  # what "FP8" means to other software on this chip

    @property
    def arch(self) -> str:
        """As the compiler knows it."""
        return self.name.partition("-")[0]

    def multiplies(self, dtype: Dtype) -> bool:
        return self.multiplies_bf16 or dtype is not Dtype.bf16

    def check_multiplies(self, name: str, dtype: Dtype) -> None:
        if not self.multiplies(dtype):
            raise TypeError(f"{name} has the dtype bf16, which {self.name} cannot multiply; it needs fp16")

    @property
    def default_float16(self) -> Dtype:
        """The type of the products where no argument has 16 bits."""
        return Dtype.bf16 if self.multiplies_bf16 else Dtype.fp16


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
    transposing_loads=True,
    packs_bf16=True,
)
_turing = partial(_ampere, shared_bytes=64 * KIB, async_copy=False, packs_bf16=False, multiplies_bf16=False)
_ada = partial(_ampere, widens_e4m3=Dtype.fp8_e4m3, packs_e4m3=True)
_blackwell = partial(_ada, pdl=True, vector_atomics=True, spills_early=True)
_amd = partial(
    Target,
    vendor=Vendor.amd,
    shared_bytes=64 * KIB,
    max_grid_warps=2**26,  # a grid counts its threads in 32 bits
    async_copy=False,
    named_barriers=False,
    transposing_loads=False,
    packs_bf16=False,
)
_cdna = partial(_amd, warp_size=64, mma=Mma("target/amd/mfma.cuh", columns=16, scratch_bytes=1024))
_rdna = partial(_amd, warp_size=32, mma=Mma("target/amd/wmma.cuh", columns=16, scratch_bytes=16))
_RDNA_3 = ("gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151")

TARGETS = {
    target.name: target
    for target in (
        _turing(name="sm_75"),
        _ampere(name="sm_80", shared_bytes=163 * KIB),
        _ampere(name="sm_86", shared_bytes=99 * KIB),
        _ampere(name="sm_87", shared_bytes=163 * KIB),
        _ada(name="sm_89", shared_bytes=99 * KIB),
        _ada(name="sm_90a", shared_bytes=227 * KIB, pdl=True, vector_atomics=True, wgmma=True),
        _ampere(name="sm_90-warp", shared_bytes=163 * KIB),  # Hopper held to what sm_80 has: RTC_ATTN_WARP_LEVEL=1
        _turing(name="sm_90-turing"),  # and to what sm_75 has: RTC_ATTN_AS_TURING=1
        _blackwell(name="sm_100", shared_bytes=227 * KIB),
        _blackwell(name="sm_103", shared_bytes=227 * KIB),
        _blackwell(name="sm_110", shared_bytes=227 * KIB),
        _blackwell(name="sm_120", shared_bytes=99 * KIB),
        _blackwell(name="sm_121", shared_bytes=99 * KIB),
        _cdna(name="gfx90a", prefers_fnuz=True),
        _cdna(name="gfx942", widens_e4m3=Dtype.fp8_e4m3fnuz, dies=8, prefers_fnuz=True),
        _cdna(
            name="gfx950",
            shared_bytes=160 * KIB,
            transposing_loads=True,
            packs_bf16=True,
            widens_e4m3=Dtype.fp8_e4m3,
            mma_depth=2,
            dies=8,
        ),
        *(_rdna(name=name, replicated_operands=True) for name in _RDNA_3),
        *(_rdna(name=name, widens_e4m3=Dtype.fp8_e4m3) for name in ("gfx1200", "gfx1201")),
    )
}


def unlisted_nvidia_target(name: str, shared_bytes: int) -> Target:
    """For a chip after Ampere that the table lacks. It gets only what all of those have, and is wary of spills."""
    return _ampere(name=name, shared_bytes=shared_bytes, spills_early=True)


def find_target(name: str) -> Target:
    """The target for an architecture name, with or without AMD's `:feature` suffixes or NVIDIA's `a`."""
    chip = name.split(":")[0]
    spellings = (chip, chip + "a", chip.removesuffix("a")) if chip.startswith("sm_") else (chip,)
    target = next((TARGETS[spelling] for spelling in spellings if spelling in TARGETS), None)
    if target is None:
        raise SetupError(f"rtc-attn does not support the GPU architecture {name}. It supports {listed(TARGETS)}.")
    return target
