"""The MLA kernels' parameters."""

from typing import Annotated

from rtc_attn.jit.structs import I32, I64, U32, Divisor, Map, Struct, Tensor
from rtc_attn.ops.attention.params import BatchParams, Output, Scoring
from rtc_attn.ops.attention.split_kv import Partials, Schedule
from rtc_attn.ops.varlen import TokensParams

BOUNDARY_KEYS = 32  # the tile that schedules count in, so that a plan suits whichever kernel a call picks

KERNEL_CONSTANTS = {"kBoundaryKeys": BOUNDARY_KEYS}


class KeyPool(Struct):
    """A cache, and for sparse attention the lists of its keys."""

    is_scattered: I32  # if not, a key's rope part and scales lie at these distances from its latent part, in bytes
    is_nvfp4: I32
    rope_distance: I64
    scales_distance: I64
    latent: Tensor  # [page, slot, head, channel]
    rope: Tensor
    group_scales: Tensor
    block_size: Divisor
    pages: U32
    index_limit: U32
    topk: I32
    indices: Tensor  # [row, token, entry]
    lengths: Tensor  # [row]


class QueryPart(Struct):
    values: Tensor  # [row, token, head, channel]
    scale: Tensor  # [sequence, KV head]
    token_scale: Tensor  # [row, token, head]


class MlaParams(Struct):
    head_tiles: U32  # of a partition; each is a block
    group_rows: U32  # (token, head) pairs that read the same keys
    gqa_ratio: Divisor
    never_splits: I32
    scales_query_parts: I32  # each by its own scales, as it is loaded. Otherwise the first part's multiply the scores
    scales_key_parts: I32  # likewise, by `key_part_scales`
    schedule: Schedule
    batch: BatchParams
    table: Tensor  # [sequence, page]
    owners: TokensParams  # sparse: the sequence of each row
    pools: Annotated[tuple[KeyPool, ...], 2]
    q: Annotated[tuple[QueryPart, ...], 2]  # latent and rope
    k_scale: Tensor  # [sequence, KV head]
    key_part_scales: Annotated[tuple[Tensor, ...], 2]  # [sequence, page, slot, KV head]
    scoring: Scoring
    partials: Partials
    partial_out: Tensor  # the same memory, as [slot, token, head, channel]
    partial_lse: Tensor
    output: Output
    max_logits: Tensor


class HopperMlaParams(Struct):
    latent_map: Map  # (channel, slot, head, page)
    rope_map: Map
    box_keys: U32  # a power of two, or 0 if TMA cannot read the cache
    common: MlaParams
