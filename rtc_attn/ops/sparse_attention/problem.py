"""What sparse attention has to compute."""

from dataclasses import dataclass

from rtc_attn.core.views import A
from rtc_attn.ops.attention.problem import Attention


@dataclass(frozen=True, kw_only=True)
class SparseAttention(Attention[A]):
    indices: A  # [q_rows, q_len, Hk, n]
    index_block: int
