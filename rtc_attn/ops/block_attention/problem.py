"""What block attention has to compute, once its arguments are checked and in one standard form."""

import enum
import math
from dataclasses import dataclass
from typing import Any, Generic

from rtc_attn.core.limits import MAX_LENGTH
from rtc_attn.core.views import A
from rtc_attn.jit.structs import F32, I32, Struct
from rtc_attn.ops.attention.problem import Attention
from rtc_attn.ops.varlen import Tokens

HEAD_VEC_CHANNELS = 16  # of a head, that a thread of block_input takes


class FoundScales(enum.IntEnum):
    """Which scales a call finds for its new keys and values, and writes where its attention reads them."""

    none = 0
    per_token = 1
    per_prompt = 2


class Rounding(Struct):
    """What happens to a scaled value before it is stored, which rounds to nearest-even and saturates."""

    ties_away: I32 = False  # from zero; for integer types alone
    low: F32 = -math.inf
    high: F32 = math.inf


@dataclass(frozen=True)
class Limit:
    """The most new tokens, and the most slots with them, that an argument lets a sequence have."""

    argument: str
    tokens: int = MAX_LENGTH
    length: int = MAX_LENGTH


@dataclass(frozen=True)
class Phase:
    rounding: Rounding  # of the cache
    limits: tuple[Limit, ...]


@dataclass(frozen=True)
class BlockRope(Generic[A]):
    cos: A  # [1 or B, positions, columns]
    sin: A
    pairs: int
    interleaved: bool
    # Paddle's rules for sequences that continue: the angles follow from `theta`, if it is not 0, and not from the
    # tables. The second channel of a pair finds its own angle `second_column` further along them.
    theta: float = 0.0
    second_column: int = 0


@dataclass(frozen=True)
class Projections(Generic[A]):
    qkv: A  # [rows, seq_len, Hq + 2 Hk, D]
    scale: A | None  # [Hq + 2 Hk, D], for int32
    bias: A | None
    rope: BlockRope[A] | None
    is_updated: bool = False  # as by Paddle: every row gets the bias, and those of prompts are rotated


@dataclass(frozen=True)
class PromptsApart(Generic[A]):
    """As Paddle attends: prompts have a bias of their own, and no token sees a key of this call quantised."""

    bias: A | None  # [B, Hq, tokens, keys], in place of the causal rule


@dataclass(frozen=True)
class OutputStage(Generic[A]):
    shift: A | None  # [Hq, D]
    smooth: A | None
    scale: A | float
    divides: bool
    rounding: Rounding


@dataclass(frozen=True)
class BlockAttention(Generic[A]):
    """A sequence is a prompt if its first token is among the new ones. Otherwise it continues, or it is idle."""

    projections: Projections[A]
    attention: Attention[A]  # whose q has only its shape and dtype yet
    prefix: tuple[A, A] | None  # [1 or B, C, Hk, D]
    prompts: Phase
    continued: Phase
    finds_scales: FoundScales
    stage: OutputStage[A] | None
    # Paddle's conventions.
    prompt_lens: A | None = None  # [B]; seq_lens then counts neither the new tokens nor the prefix
    quant_scales: tuple[A, A] | None = None  # [B, Hk]: stored = real * these
    apart: PromptsApart[A] | None = None

    @property
    def tokens(self) -> Tokens[A]:
        return self.attention.batch.tokens

    @property
    def prefix_length(self) -> int:
        prefix: Any = self.prefix
        return int(prefix[0].shape[1]) if prefix else 0

    @property
    def has_prompts(self) -> bool:
        return all(limit.tokens for limit in self.prompts.limits)
