"""What the MLA prolog has to compute, in the manner of problems.py."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic

from rtc_attn.problems import A

RUN = 32  # values along the summed axis that share an exponent


@dataclass(frozen=True)
class Factor(Generic[A]):
    """A side of a product: tokens [T, in], or a weight [in, out]. It is bf16, int8 or e4m3."""

    values: A
    scales: A | None = None  # fp32 [T] or [out]
    exponents: A | None = None  # uint8 [T, in / RUN] or [out, in / RUN], which stand for 2^(byte - 127)


@dataclass(frozen=True)
class UpProjection(Generic[A]):
    """query = bf16(nope part of cq w_up) w_uk, and query_rope = rope(the other part), for each head."""

    cq: Factor[A]  # bf16 [T, Hcq], with no exponents. If cq was quantised, this holds it exactly
    w_up: Factor[A]  # [Hcq, N * (D + Dr)]
    w_uk: A  # bf16 [N, D, Hckv]
    cos: A  # bf16 [T, Dr]
    sin: A
    query: A  # bf16 or fp32 [T, N, Hckv]
    query_rope: A  # the same type, [T, N, Dr]
