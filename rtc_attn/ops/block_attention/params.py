"""The parameters of block attention's own kernels."""

from dataclasses import dataclass
from typing import Annotated

from rtc_attn.core.dtypes import Dtype
from rtc_attn.jit.structs import ABSENT, F32, F64, I32, U32, Divisor, Pointer, Struct, Tensor
from rtc_attn.ops.block_attention.problem import FoundScales
from rtc_attn.ops.convert import Scaling
from rtc_attn.ops.kv_cache.layout import PageTable
from rtc_attn.ops.varlen import TokensParams

SLICE_CHANNELS = 16  # of a head, that a thread of block_input takes


@dataclass(frozen=True)
class RoundingParams(Struct):
    ties_away: I32
    low: F32
    high: F32


@dataclass(frozen=True)
class PhaseParams(Struct):
    rounding: RoundingParams
    max_tokens: U32
    max_length: U32


@dataclass(frozen=True)
class Steps(Struct):
    tokens: TokensParams
    seq_lens: Tensor
    prompt_lens: Tensor
    prefix: U32  # tokens
    prompts: PhaseParams
    continued: PhaseParams


@dataclass(frozen=True)
class BlockRopeParams(Struct):
    cos: Tensor = ABSENT  # [sequence, position, column]
    sin: Tensor = ABSENT
    pairs: U32 = 0
    interleaved: I32 = False
    second_column: U32 = 0
    frequency_ratio: F64 = 0.0  # of one pair to the one before, or 0 if the tables serve all sequences


@dataclass(frozen=True)
class BlockSide(Struct):
    cache: Tensor  # [page, slot, head, channel]
    scale: Tensor  # [sequence, head]: the one that a write applies
    dequant_scale: Tensor  # the one that attention applies; [page, slot, head] if it is found per token
    prefix: Tensor  # [sequence, token, head, channel]
    fresh: Tensor  # [row, head, channel]: each sequence's prefix and new tokens, unquantised


@dataclass(frozen=True)
class BlockInputParams(Struct):
    token_threads: U32
    prefix_threads: U32
    length_threads: U32
    slices: Divisor  # of a head
    heads: Divisor  # of qkv
    q_heads: U32
    kv_heads: U32
    width: U32
    dtype: Dtype  # the working type
    scaling: Scaling
    largest: F32  # of the cache's type
    rehearses: I32  # its tokens, while the kernel before it still runs
    finds: FoundScales
    only_measures: I32
    updates_qkv: I32
    hides_new_key: I32  # from the attention over the cache
    steps: Steps
    table: PageTable
    qkv: Tensor  # [row, column, head, channel]
    qkv_scale: Tensor  # [head, channel]
    bias: Tensor
    rope: BlockRopeParams
    q: Tensor
    sides: Annotated[tuple[BlockSide, ...], 2]
    tops: Tensor  # largest magnitudes: [sequence, head of K or V] of prompts, or [fresh row, head, slice] of tokens
    cache_lens: Pointer
    fresh_lens: Pointer  # with prompts apart
    fresh_starts: Pointer


@dataclass(frozen=True)
class NewKey(Struct):
    """What it takes to add a decoding token's own key to its attention over the cache."""

    denominators: Tensor = ABSENT  # [row, column, head], of that attention
    q: Tensor = ABSENT
    k: Tensor = ABSENT  # as BlockSide.fresh
    v: Tensor = ABSENT
    bias: Tensor = ABSENT  # [sequence, head, token, key]
    scale: F32 = 0.0
    gqa_ratio: U32 = 1


@dataclass(frozen=True)
class BlockOutputParams(Struct):
    steps: Steps
    heads: U32
    width: U32
    dtype: Dtype  # the working type
    from_cache: Tensor  # [row, column, head, channel]
    from_prompts: Tensor
    new_key: NewKey
    shift: Tensor  # [0, 0, head, channel]
    smooth: Tensor
    scale: Tensor
    scaling: Scaling
    rounding: RoundingParams
    out: Tensor
