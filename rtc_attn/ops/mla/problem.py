"""What MLA has to compute, once its arguments are checked and in one standard form."""

from dataclasses import dataclass
from typing import Generic

from rtc_attn.core.views import A
from rtc_attn.ops.attention.problem import AnyAttention, Scaled


@dataclass(frozen=True)
class LatentCache(Generic[A]):
    """A key is its latent part and then its rope part, which may be 0 wide. A value is a key's first channels."""

    latent: Scaled[A]  # [pages, block_size, Hk, width]; here `per_token` may have the full width too
    rope: Scaled[A]
    group_scales: A | None = None  # [pages, block_size, Hk, scales of a packed row]


@dataclass(frozen=True)
class KeyList(Generic[A]):
    """The keys of a cache that each query token sees. An index out of range is unused."""

    cache: LatentCache[A]
    indices: A  # [q_rows, q_len, topk]: slots, or positions along a row of the block table if there is one
    lengths: A | None  # [q_rows]: how many leading indices count, clamped to 0 and topk


@dataclass(frozen=True, kw_only=True)
class Mla(AnyAttention[A]):
    """With `lists`, `batch` only tells which sequence a row of q belongs to, and how many slots a table row holds."""

    q_latent: Scaled[A]  # [q_rows, q_len, Hq, width], divided where the keys are
    q_rope: Scaled[A]
    cache: LatentCache[A]
    lists: tuple[KeyList[A], ...] = ()  # for sparse attention: one over `cache`, and perhaps one over a like cache
    max_logits: A | None = None  # [q_rows, q_len, Hq]: each row's largest score, or -inf
