"""The attention kernels' parameters. Kernels see all of this as "generated/params.cuh"."""

import enum
from dataclasses import dataclass
from typing import Annotated

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.views import View
from rtc_attn.jit.structs import F32, I32, I64, U32, Map, Pointer, TensorMap
from rtc_attn.ops.attention.problem import MASK_BLOCK, MAX_LENGTH, MAX_PAGES, LseForm, Packing
from rtc_attn.ops.attention.variant_code import MAX_ARRAYS, MAX_SCALARS

SHORTEST_FIXED_PIECE = 256  # keys
GROUP_TILES = 32  # that a column mask has a second summary for

CONSTANTS: dict[str, int | float] = {
    "kShortestFixedPiece": SHORTEST_FIXED_PIECE,
    "kGroupTiles": GROUP_TILES,
    "kMaskBlock": MASK_BLOCK,
    "kMaxLength": MAX_LENGTH,
}


class Rules(enum.IntEnum):
    """What a prefill kernel can do to a score, besides scaling and hiding it. Parameters may leave each rule off."""

    plain = 0
    extras = 1  # ALiBi, softcap, per-token scales and a variant
    dense = 2  # those, bias and masks


@dataclass(frozen=True)
class Tensor:
    data: Pointer = None
    stride: Annotated[tuple[I64, ...], 4] = (0, 0, 0, 0)  # in bytes
    dtype: Dtype = Dtype.fp32
    value: F32 = 1.0  # stands for every element when there is no data


ABSENT = Tensor()


def tensor(x: View | float | None) -> Tensor:
    if isinstance(x, View):
        return Tensor(x.address, x.strides + (0,) * (4 - x.ndim), x.dtype)
    return Tensor() if x is None else Tensor(value=x)


@dataclass(frozen=True)
class Divisor:
    """x // value is x * multiplier >> shift, for x below 2^31."""

    value: U32
    multiplier: U32
    shift: U32


def divisor(value: int) -> Divisor:
    shift = 31 + (value - 1).bit_length()
    return Divisor(value, -(-(1 << shift) // value), shift)


@dataclass(frozen=True)
class Batch:
    packing: Packing
    tasks: I32
    sequences: I32
    q_rows: I32
    q_len: I32
    window_left: I32
    window_right: I32
    chunk: I32
    max_slots: I32
    max_keys: I32
    cache_row_count: I32
    has_rare_arrays: I32  # any of the last four. One test of this saves a short decode from fetching them all
    seq_lens: Tensor
    cu_seqlens_q: Tensor
    kv_starts: Tensor
    seq_lens_q: Tensor
    cu_seqlens_k: Tensor
    cache_rows: Tensor


@dataclass(frozen=True)
class Schedule:
    plan: Pointer  # the cuts, if they are known
    parts: I32
    splits: I32  # parts a task, or 0 for shares of equal cost
    task_cost: U32 = 0  # starting and finishing a task takes about as long as this many tiles
    cut_cost: U32 = 0  # what each part that cuts a task adds to the whole call, in 256ths of a tile


@dataclass(frozen=True)
class PageTable:
    entries: Tensor  # [row, page]; with no data, row r is page r
    pages: U32
    block_size: Divisor
    row_slots: U32


def page_table(entries: View | None, pages: int, block_size: int, row_slots: int) -> PageTable:
    return PageTable(tensor(entries), min(pages, MAX_PAGES), divisor(max(block_size, 1)), row_slots)


@dataclass(frozen=True)
class PagedCache:
    table: PageTable
    k: Tensor  # [page, slot, head, channel]
    v: Tensor
    k_scale: Tensor  # [sequence, head]
    v_scale: Tensor
    k_token_scale: Tensor  # [page, slot, head]
    v_token_scale: Tensor


@dataclass(frozen=True)
class Scoring:
    scale: F32
    softcap: F32
    inverse_softcap: F32
    slopes: Tensor  # [head]
    bias: Tensor  # [sequence, head, token, key]
    mask: Tensor
    tree_mask: Tensor  # [sequence, token, node]


@dataclass(frozen=True)
class VariantArray:
    elements: Tensor = ABSENT
    last: Annotated[tuple[I32, ...], 4] = (0, 0, 0, 0)  # index along each axis


@dataclass(frozen=True)
class VariantValues:
    scalars: Annotated[tuple[U32, ...], MAX_SCALARS]  # their bits
    arrays: Annotated[tuple[VariantArray, ...], MAX_ARRAYS]


@dataclass(frozen=True)
class ColumnMask:
    """As attention/mask_summary.cuh lays it out."""

    query_heads: Divisor  # that share a head of the mask
    hidden: Tensor = ABSENT  # [sequence, head, range, key]
    summaries: Annotated[tuple[Tensor, ...], 2] = (ABSENT, ABSENT)  # [sequence, head, tile or group, part]
    blocks: Tensor = ABSENT  # [sequence, head, block of tokens, block of keys]


@dataclass(frozen=True)
class SummarizeMaskParams:
    begins: Annotated[tuple[Tensor, ...], 2]  # [sequence, head, key]; with no data, that side is open
    ends: Annotated[tuple[Tensor, ...], 2]
    ranges: I32
    heads: U32
    groups: U32
    keys: I32
    tile_keys: I32
    mask: ColumnMask


@dataclass(frozen=True)
class Output:
    out: Tensor  # [row, token, head, channel]
    lse: Tensor
    sinks: Tensor
    scale: Tensor
    heads: I32
    width: I32
    lse_form: LseForm


@dataclass(frozen=True)
class Partials:
    spans: Pointer = None  # none if no task can be cut
    open_tasks: Pointer = None  # with more tasks than parts: the one that each part opens and cannot finish, or -1
    out: Pointer = None
    denominators: Pointer = None
    rows: U32 = 0  # (token, head) pairs of a task
    width: U32 = 0


@dataclass(frozen=True)
class DecodeParams:
    columns: U32  # crews that have the same share of the keys
    crew_size: Divisor  # in warps
    row_tiles: U32  # columns of one KV head
    schedule: Schedule
    batch: Batch
    cache: PagedCache
    q: Tensor  # [row, token, head, channel]
    q_scale: Tensor  # [sequence, KV head]
    q_token_scale: Tensor  # [row, token, head]
    scoring: Scoring
    partials: Partials
    output: Output
    variant: VariantValues


@dataclass(frozen=True)
class MergePiecesParams:
    candidates: I32  # tasks that may have been cut
    parts: I32
    slices: U32  # warps a row
    channel_lanes: U32
    row_step: U32  # between the rows of a warp
    q_rows: U32
    q_len: U32
    is_packed: I32
    heads: Divisor
    partials: Partials
    output: Output


@dataclass(frozen=True)
class PlanParams:
    batch: Batch
    schedule: Schedule
    room: I32  # for parts; the cuts after the last part's repeat it
    tile_keys: I32


@dataclass(frozen=True)
class Tiling:
    """How prefill is cut into work items. attention/work.cuh explains the terms."""

    header: Pointer  # of the plan; none if items need neither a counter nor a list
    stretches: Pointer  # none for a uniform batch
    faults: Pointer  # a byte a sequence, if there are pages
    uniform_tiles: U32  # of a sequence
    uniform_items: U32
    blocks: U32
    tile_tokens: I32
    packed_heads: I32
    inverse_packed_heads: U32  # in units of 2^-16, rounded up
    gqa_ratio: Divisor
    splits: Divisor
    columns: Divisor  # of a sequence
    kv_head_columns: Divisor
    cached_keys: U32  # of one head, that L2 can keep
    key_alignment: U32  # of a tile's first slot: a power of two


@dataclass(frozen=True)
class PlanPrefillParams:
    batch: Batch
    tiling: Tiling
    table: PageTable
    short_tokens: I32  # sequences with no more are left to the decode kernel
    checkers: I32  # blocks that check pages


@dataclass(frozen=True)
class Prefill:
    tiling: Tiling
    batch: Batch
    cache: PagedCache
    q: Tensor  # [row, token, head, channel]
    value_q: Tensor
    q_scale: Tensor  # [sequence, KV head]
    q_token_scale: Tensor  # [row, token, head]
    scoring: Scoring
    output: Output  # of split 0
    out_split_stride: I64
    lse_split_stride: I64
    column_mask: ColumnMask
    variant: VariantValues


@dataclass(frozen=True)
class HopperPrefill:
    q_map: Map  # (channel, head, token, row)
    k_map: Map  # (channel, slot, head, page)
    v_map: Map
    box_keys: U32  # 0 if TMA cannot read K and V
    common: Prefill


DECLARED: tuple[type, ...] = (
    *(Dtype, LseForm, Packing, Rules, Tensor, TensorMap, Divisor),
    *(VariantArray, VariantValues, ColumnMask, SummarizeMaskParams),
    *(Batch, Schedule, PageTable, PagedCache, Scoring, Output, Partials, DecodeParams, MergePiecesParams, PlanParams),
    *(Tiling, PlanPrefillParams, Prefill, HopperPrefill),
)
