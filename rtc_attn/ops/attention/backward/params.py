"""The parameter structs of the backward kernels. The headers in attention/backward explain the terms."""

from rtc_attn.jit.structs import F32, I32, I64, U32, Divisor, Map, Pointer, Struct, Tensor
from rtc_attn.ops.attention.mask_summary import ColumnMaskParams
from rtc_attn.ops.attention.params import BatchParams, DropoutParams, Scoring, VariantValues


class TileNumbering(Struct):
    count: U32  # of all sequences
    per_sequence: U32  # 0 if the rows are packed
    spare: U32  # per sequence, if they are
    rows: I32  # of a sequence, or of all if they are packed


class QueryScratch(Struct):
    stats: Pointer  # [head, block]
    lse_rests: Pointer  # [head, block, token]: with a bias, what the LSE in `stats` has no bits for
    dq: Pointer  # [head, block, block of channels]
    blocks: TileNumbering
    heads: Divisor
    channel_blocks: U32


class PrepareBackwardParams(Struct):
    batch: BatchParams
    scratch: QueryScratch
    out: Tensor  # [row, token, head, channel]
    d_out: Tensor
    value_dim: I32
    lse: Tensor  # [row, token, head]
    d_lse: Tensor
    own_out: Tensor  # with a bias: the forward pass over these keys alone
    own_denominators: Tensor
    sinks: Tensor
    d_sinks: Tensor  # each row's term of it
    d_row_bias: Tensor  # the same, for a bias that is broadcast along the keys


class FinishDqParams(Struct):
    batch: BatchParams
    scratch: QueryScratch
    dq: Tensor
    head_dim: I32
    scale: F32


class KeyTiling(Struct):
    """A group is one split of the query heads of one KV head, and of one sequence unless the keys are packed."""

    progress: Pointer  # null unless the call is deterministic
    tiles: TileNumbering
    groups: U32
    section: U32  # groups whose key tiles are numbered together
    head_splits: Divisor  # groups of a sequence
    splits: Divisor  # of a KV head's query heads
    heads: Divisor  # of a split


class KeyGradient(Struct):
    values: Tensor  # [row, slot, head, channel], of split 0
    split_stride: I64
    factor: F32


class BackwardParams(Struct):
    tiling: KeyTiling
    batch: BatchParams
    scratch: QueryScratch
    scoring: Scoring
    column_mask: ColumnMaskParams
    dropout: DropoutParams
    q: Tensor  # [row, token, head, channel]
    d_out: Tensor
    k: Tensor  # [row, slot, head, channel]
    v: Tensor
    dk: KeyGradient
    dv: KeyGradient
    variant: VariantValues


class HopperBackwardParams(Struct):
    q_map: Map  # (channel, token, head, row)
    d_out_map: Map
    k_map: Map
    v_map: Map
    common: BackwardParams


class BiasAxis(Struct):
    results: U32  # 1 if the axis is summed
    terms: I32


class BiasGradientParams(Struct):
    common: BackwardParams
    d_bias: Tensor  # [sequence, head, token, key]
    tokens: I32  # that it has
    keys: I32
    gqa_ratio: I32
    sequences: BiasAxis
    heads: BiasAxis
    query_tiles: BiasAxis
    key_tiles: BiasAxis
