"""What the MLA prolog has to compute, once its arguments are checked and in one standard form."""

from dataclasses import dataclass
from typing import Generic

from rtc_attn.core.views import A
from rtc_attn.ops.kv_cache.groups import Grouping

MX_GROUP_SIZE = 32  # values along the summed axis that share an exponent
MAX_QUERY_RANK = 2048  # Hcq: a block of the norm kernel holds a token's in its registers


@dataclass(frozen=True)
class Factor(Generic[A]):
    """A side of a product: tokens [T, in], or a weight [in, out]. It is bf16, int8 or e4m3."""

    values: A
    scales: A | None = None  # fp32 [T] or [out]
    exponents: A | None = (
        None  # uint8 [T, in / MX_GROUP_SIZE] or [out, in / MX_GROUP_SIZE], which stand for 2^(byte - 127)
    )


@dataclass(frozen=True)
class UpProjection(Generic[A]):
    """query = bf16(nope part of cq w_up) w_uk, and query_rope = rope(the other part), for each head."""

    cq: Factor[A]  # [T, Hcq], stored as w_up is
    w_up: Factor[A]  # [Hcq, N * (D + Dr)]
    w_uk: A  # bf16 [N, D, Hckv]
    cos: A  # bf16 [T, Dr]
    sin: A
    query: A  # bf16 or fp32 [T, N, Hckv]
    query_rope: A  # the same type, [T, N, Dr]


@dataclass(frozen=True)
class Norm(Generic[A]):
    """factor * gamma * x / sqrt(mean(x^2) + eps)"""

    gamma: A
    eps: float  # positive
    factor: float


@dataclass(frozen=True)
class PageList(Generic[A]):
    """Slots that fill each sequence's pages from their first row. A page out of range is skipped."""

    pages: A  # [B, pages of a sequence]; or with `ends`, [1, the pages of all sequences end to end]
    ends: A | None  # [B]: running totals of the tokens. Without it the sequences have one length


@dataclass(frozen=True)
class CachePart(Generic[A]):
    values: A  # [pages, block_size, segments, channels]: a row is one segment, or several of 2^n channels each
    scale: A | float | None  # [pages, block_size, 1, width]; or the group scales of packed rows, to be written


@dataclass(frozen=True)
class CacheWrite(Generic[A]):
    latent: CachePart[A]
    rope: CachePart[A]
    slots: A | PageList[A] | None  # one out of range is skipped. With none, token t goes to slot t
    grouping: Grouping[A] | None  # of packed rows
    multiplies: bool = False  # stored = real * scale, and not real / scale


@dataclass(frozen=True)
class QueryScale(Generic[A]):
    """The query is stored as real / scale, and its rope part as real * rope_factor / scale."""

    scales: A  # fp32 [T, N], to be written
    rope_factor: A | float = 1.0  # one value


@dataclass(frozen=True, kw_only=True)
class MlaProlog(Generic[A]):
    """In the inputs, T may still be the two axes [B, S]. The results are dense and have one."""

    x: Factor[A]  # [T, He]
    w_dq: Factor[A]  # [He, Hcq]
    w_dkv: Factor[A]  # [He, Hckv + Dr]
    w_uq: Factor[A]  # [Hcq, N * (D + Dr)]. If it is 8-bit, cq is quantised to its type, with scales of its kind
    w_uk: A  # [N, D, Hckv]
    q_norm: Norm[A]
    kv_norm: Norm[A]
    smooth: A | None  # fp32 [Hcq], which multiplies cq
    cos: A  # [T, Dr]
    sin: A
    write: CacheWrite[A]
    query: A  # [T, N, Hckv]
    query_rope: A  # [T, N, Dr]
    query_scale: QueryScale[A] | None  # of an 8-bit query
    cq: Factor[A] | None  # [T, Hcq], if the caller wants it
