"""The element-wise kernels and their parameters, which kernels also see in "generated/params.cuh"."""

import enum
from dataclasses import dataclass
from typing import Annotated

from rtc_attn.core.dtypes import SMALLEST_CLIPPED_TOP, SMALLEST_POWER_SCALE, SMALLEST_SCALE
from rtc_attn.core.views import Address
from rtc_attn.jit.structs import F32, I32, I64, U32, Pointer, Scalar
from rtc_attn.ops.attention.params import PageTable, Tensor
from rtc_attn.ops.attention.problem import Dynamic, GroupRule, LseForm

KERNELS = (
    *("append_kv", "append_packed", "gather_kv", "merge_states", "convert", "find_scales"),
    *("apply_rope", "cache_slots", "extend_cache", "mla_metadata"),
)

SEGMENT_VALUES = 2048  # the most of one row that a warp takes
MAX_MERGED_ARRAYS = 8
SHARE_HEADS = 4  # that a rotating thread takes: they share its cosines and sines, and their loads overlap

CONSTANTS: dict[str, int | float] = {
    "kSegmentValues": SEGMENT_VALUES,
    "kSmallestScale": SMALLEST_SCALE,
    "kSmallestPowerScale": SMALLEST_POWER_SCALE,
    "kSmallestClippedTop": SMALLEST_CLIPPED_TOP,
    "kShareHeads": SHARE_HEADS,
}

# A call's late integer (see ops/operation.py) is filled into a struct at each launch, as a pointer is.
LATE = "late"
Late = Annotated[Address | None, Scalar("i64", "q")]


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
    part_form: LseForm  # of `lses`
    lse_form: LseForm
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
    largest: F32  # of the cache's type


@dataclass(frozen=True)
class AppendParams:
    sides: Annotated[tuple[AppendSide, ...], 2]
    slots: Tensor
    capacity: I64
    tokens: U32
    heads: U32
    block_size: U32
    dynamic: Dynamic


@dataclass(frozen=True)
class GatherParams:
    rows: AppendParams
    destinations: Tensor  # of a copy
    kept: Pointer  # those again as int64, but -1 where there is nothing to copy


@dataclass(frozen=True)
class Grouping:
    rule: GroupRule
    channels: I32  # of a group: a power of two from 4 to 128
    largest: F32  # of the stored type
    clip_ratio: Tensor


@dataclass(frozen=True)
class AppendPackedParams:
    append: AppendParams
    grouping: Grouping


@dataclass(frozen=True)
class MlaMetadataParams:
    seq_lens: Tensor
    shares: Pointer
    num_splits: Pointer
    sequences: I32
    parts: I32
    topk: I32  # the length of every sequence, if seq_lens has no data
    max_length: I32
    tile_keys: I32
    piece_cost: I32


@dataclass(frozen=True)
class Tokens:
    cu_seqlens: Tensor
    sequences: U32
    rows: U32
    columns: U32


@dataclass(frozen=True)
class CacheSlotsParams:
    tokens: Tokens
    table: PageTable
    seq_lens: Tensor
    slots: Pointer


@dataclass(frozen=True)
class Rotation:
    cos: Tensor  # [position, pair]
    sin: Tensor
    positions: I64
    pairs: U32  # 0 makes a plain copy
    interleaved: I32
    half: U32  # where the second half of the rotated channels starts; no interleaved pair lies across it


@dataclass(frozen=True)
class RotatedCopy:
    source: Tensor  # [row, column, head, channel]
    result: Tensor
    tokens: Tokens
    rotation: Rotation
    heads: U32
    width: U32
    octets: U32  # threads along a head
    threads: U32
    is_dense: I32  # both arrays are 16-bit, and every quad of channels is whole and aligned


@dataclass(frozen=True)
class ApplyRopeParams:
    copy: RotatedCopy
    positions: Tensor  # [row, column]
    starts: Tensor


@dataclass(frozen=True)
class ExtendCacheParams:
    copies: Annotated[tuple[RotatedCopy, ...], 3]  # k and v to their caches, and q to scratch
    warps: Annotated[tuple[U32, ...], 3]
    table: PageTable
    cache_rows: Tensor
    cache_row_count: U32
    seq_lens: Tensor
    length: Late  # of every sequence, if seq_lens has no data
    new_lens: Pointer
    starts: Tensor  # of the rotary positions
    queries_advance: I32


DECLARED: tuple[type, ...] = (
    *(Scaling, RowGrid, ConvertParams, FindScalesParams, MergeStatesParams, MlaMetadataParams),
    *(Dynamic, AppendSide, AppendParams, GatherParams, GroupRule, Grouping, AppendPackedParams),
    *(Tokens, CacheSlotsParams, Rotation, RotatedCopy, ApplyRopeParams, ExtendCacheParams),
)
