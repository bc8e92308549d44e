"""The packed cache formats."""

from __future__ import annotations

import enum


class GroupScales(enum.IntEnum):
    """The scales that a packed MLA row holds for its latent part."""

    none = 0
    floats = 1  # four fp32, one for every 128 channels
    exponents = 2  # eight uint8, of which the first seven stand for 2^(byte - 127), one for every 64 channels


class GroupRule(enum.IntEnum):
    """How a group of channels gets its scale from its largest finite magnitude, `top`."""

    power_of_two = 0  # FlashMLA's: the next one from max(top / 448, SMALLEST_POWER_SCALE)
    fitted = 1  # Ascend's for e4m3: top / 448, or 1 for zeros
    clipped = 2  # Ascend's for int8: limit / 127, where limit = max(top, SMALLEST_CLIPPED_TOP) * clip_ratio
