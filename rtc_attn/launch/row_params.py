"""The element-wise kernels and their parameters, which kernels also see in "generated/params.cuh"."""

import enum
from dataclasses import dataclass
from typing import Annotated

from rtc_attn.dtypes import SMALLEST_SCALE
from rtc_attn.launch.params import Tensor
from rtc_attn.launch.structs import F32, I32, I64, U32

KERNELS = ("append_kv", "merge_states", "convert", "find_scales")

SEGMENT_VALUES = 2048  # the most of one row that a warp takes
MAX_MERGED_ARRAYS = 8

CONSTANTS: dict[str, int | float] = {"kSegmentValues": SEGMENT_VALUES, "kSmallestScale": SMALLEST_SCALE}


class Scaling(enum.IntEnum):
    none = 0
    multiply = 1
    divide = 2


@dataclass(frozen=True)
class RowGrid:
    shape: Annotated[tuple[U32, ...], 3]
    segments: U32  # of a row
    length: I64


@dataclass(frozen=True)
class ConvertParams:
    grid: RowGrid
    source: Tensor  # with no data, the result is filled with the scale
    result: Tensor
    scale: Tensor
    scaling: Scaling


@dataclass(frozen=True)
class FindScalesParams:
    grid: RowGrid
    source: Tensor
    scale: Tensor
    largest: F32


@dataclass(frozen=True)
class MergeStatesParams:
    grid: RowGrid
    out: Tensor
    lse: Tensor
    outs: Annotated[tuple[Tensor, ...], MAX_MERGED_ARRAYS]
    lses: Annotated[tuple[Tensor, ...], MAX_MERGED_ARRAYS]
    count: I32
    stacked: I32  # all states are layers of the first array
    out_layer_stride: I64
    lse_layer_stride: I64


@dataclass(frozen=True)
class AppendSide:
    source: Tensor  # [0, token, head, channel]
    cache: Tensor  # [page, slot, head, channel]
    scale: Tensor
    scaling: Scaling
    width: I32


@dataclass(frozen=True)
class AppendParams:
    sides: Annotated[tuple[AppendSide, ...], 2]
    slots: Tensor
    capacity: I64
    tokens: U32
    heads: U32
    block_size: U32
    dynamic: I32  # find each row's scale and store it
    largest: F32


DECLARED: tuple[type, ...] = (
    Scaling,
    RowGrid,
    ConvertParams,
    FindScalesParams,
    MergeStatesParams,
    AppendSide,
    AppendParams,
)
