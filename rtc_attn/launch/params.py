"""The attention kernels' parameters. Kernels see all of this as "generated/params.cuh"."""

from dataclasses import dataclass
from typing import Annotated

from rtc_attn.dtypes import Dtype
from rtc_attn.launch.structs import F32, I32, I64, U32, Pointer, TensorMap
from rtc_attn.problems import Packing
from rtc_attn.views import View

TASK_COST = 2  # starting and finishing a task takes about as long as this many tiles
SHORTEST_FIXED_PIECE = 256  # keys

CONSTANTS: dict[str, int | float] = {
    "kTaskCost": TASK_COST,
    "kShortestFixedPiece": SHORTEST_FIXED_PIECE,
}


@dataclass(frozen=True)
class Tensor:
    data: Pointer = None
    stride: Annotated[tuple[I64, ...], 4] = (0, 0, 0, 0)  # in bytes
    dtype: Dtype = Dtype.fp32
    value: F32 = 1.0  # stands for every element when there is no data


def tensor(x: View | float | None) -> Tensor:
    if isinstance(x, View):
        return Tensor(x.address, x.strides + (0,) * (4 - x.ndim), x.dtype)
    return Tensor() if x is None else Tensor(value=x)


@dataclass(frozen=True)
class Batch:
    seq_lens: Tensor
    kv_starts: Tensor
    cu_seqlens_q: Tensor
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


@dataclass(frozen=True)
class Schedule:
    plan: Pointer  # the cuts, if they are known
    parts: I32
    splits: I32  # parts a task, or 0 for shares of equal cost


@dataclass(frozen=True)
class PagedCache:
    table: Tensor  # [sequence, page]
    k: Tensor  # [page, slot, head, channel]
    v: Tensor
    pages: U32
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
    tree_mask: Tensor  # [sequence, token, node]


@dataclass(frozen=True)
class Output:
    out: Tensor  # [row, token, head, channel]
    lse: Tensor
    sinks: Tensor
    scale: Tensor
    heads: I32
    width: I32


@dataclass(frozen=True)
class Partials:
    spans: Pointer = None  # none if no task can be cut
    out: Pointer = None
    lse: Pointer = None
    rows: U32 = 0  # (token, head) pairs of a task
    width: U32 = 0


@dataclass(frozen=True)
class DecodeParams:
    columns: U32  # warps that have the same share of the keys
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


@dataclass(frozen=True)
class MergePiecesParams:
    tasks: I32
    parts: I32
    slices: U32  # warps a row
    channel_lanes: U32
    partials: Partials
    output: Output


@dataclass(frozen=True)
class PlanParams:
    batch: Batch
    cuts: Pointer
    parts: I32
    tile_keys: I32


DECLARED: tuple[type, ...] = (
    *(Dtype, Packing, Tensor, TensorMap),
    *(Batch, Schedule, PagedCache, Scoring, Output, Partials, DecodeParams, MergePiecesParams, PlanParams),
)
