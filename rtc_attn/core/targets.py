"""The chips that kernels are built for."""

from __future__ import annotations

from dataclasses import dataclass

from rtc_attn.errors import SetupError, listed

KIB = 1024


@dataclass(frozen=True)
class Target:
    name: str
    shared_bytes: int  # the most that one block may have
    native_e4m3: bool = False  # an instruction converts OCP e4m3 to fp16
    dependent_launch: bool = False  # a kernel can be placed while the one before it runs
    wgmma: bool = False  # and TMA
    prefers_fnuz: bool = False  # what "FP8" means to other software on this chip

    @property
    def arch(self) -> str:
        """As the compiler knows it."""
        return self.name.removesuffix("-warp")

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def lanes(self) -> int:
        return 64 if self.is_amd else 32

    @property
    def mma_columns(self) -> int:
        return 16 if self.is_amd else 8


@dataclass(frozen=True)
class Chip:
    target: Target
    processors: int  # SMs or CUs

    def with_margin(self, sm_margin: int) -> Chip:
        """What is left of it when so many SMs stay free for other work."""
        return Chip(self.target, max(self.processors - sm_margin, 1))


def _hopper_or_later(name: str, shared_kib: int, wgmma: bool = False) -> Target:
    return Target(name, shared_kib * KIB, native_e4m3=True, dependent_launch=True, wgmma=wgmma)


TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", 163 * KIB),
        Target("sm_86", 99 * KIB),
        Target("sm_87", 163 * KIB),
        Target("sm_89", 99 * KIB, native_e4m3=True),
        _hopper_or_later("sm_90a", 227, wgmma=True),
        Target("sm_90-warp", 163 * KIB),  # Hopper held to what sm_80 has: RTC_ATTN_WARP_LEVEL=1
        _hopper_or_later("sm_100", 227),
        _hopper_or_later("sm_103", 227),
        _hopper_or_later("sm_110", 227),
        _hopper_or_later("sm_120", 99),
        _hopper_or_later("sm_121", 99),
        Target("gfx90a", 64 * KIB, prefers_fnuz=True),
        Target("gfx942", 64 * KIB, prefers_fnuz=True),
        Target("gfx950", 160 * KIB),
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
