"""Quantisation in groups of channels, as the packed formats store them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic

import numpy as np

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.formats import GroupRule
from rtc_attn.core.numerics import Array, find_scale, finite_amax, largest_of, to_real, to_stored
from rtc_attn.core.views import A, View
from rtc_attn.jit.structs import F32, I32, Struct, Tensor, tensor

SMALLEST_POWER_SCALE = 1e-4  # FlashMLA's floor, before the scale is rounded up to a power of two
SMALLEST_CLIPPED_AMAX = 1e-8  # Ascend's floor of the magnitude that an int8 scale fits

KERNEL_CONSTANTS = {"kSmallestPowerScale": SMALLEST_POWER_SCALE, "kSmallestClippedAmax": SMALLEST_CLIPPED_AMAX}


@dataclass(frozen=True)
class Grouping(Generic[A]):
    rule: GroupRule
    channels: int  # of a group
    clip_ratio: A | float


class GroupingParams(Struct):
    rule: GroupRule
    channels: I32  # of a group: a power of two from 4 to 128
    largest: F32  # of the stored type
    clip_ratio: Tensor

    @staticmethod
    def of(grouping: Grouping[View], stored: Dtype) -> GroupingParams:
        return GroupingParams(grouping.rule, grouping.channels, stored.largest, tensor(grouping.clip_ratio))


def quantize_groups(source: Array, dtype: np.dtype[Any], grouping: Grouping[Array]) -> tuple[Array, Array]:
    """The stored values, and an fp32 scale for each group along the last axis."""
    *rows, width = source.shape
    groups = to_real(source, np.float32).reshape(*rows, width // grouping.channels, grouping.channels)
    amax, most = finite_amax(groups, (-1,)), np.float32(largest_of(dtype))
    if grouping.rule is GroupRule.power_of_two:
        fraction, exponent = np.frexp(np.maximum(amax / most, np.float32(SMALLEST_POWER_SCALE)))
        scales = np.ldexp(np.float32(1), np.where(fraction == 0.5, exponent - 1, exponent))
    elif grouping.rule is GroupRule.clipped:
        limit = np.maximum(amax, np.float32(SMALLEST_CLIPPED_AMAX)) * np.asarray(grouping.clip_ratio, np.float32)
        groups, scales = np.clip(groups, -limit, limit), limit / most
    else:
        scales = np.where(amax > 0, find_scale(groups, dtype, (-1,)), np.float32(1))
    return to_stored(groups / scales, dtype).reshape(source.shape), scales[..., 0]


def store_group_scales(scales: Array, place: tuple[Array, Array], found: Array) -> None:
    """Into packed rows, which hold fp32, or exponents as bytes."""
    scales[..., : found.shape[-1]][place] = found if scales.dtype == np.float32 else found.view(np.uint32) >> 23
