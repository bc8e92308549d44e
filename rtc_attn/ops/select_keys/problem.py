"""What `select_keys` has to compute."""

from dataclasses import dataclass
from typing import Generic

from rtc_attn.core.views import A
from rtc_attn.ops.attention.problem import Batch


@dataclass(frozen=True)
class SelectKeys(Generic[A]):
    batch: Batch[A]
    block_table: A
    q: A  # [q_rows, q_len, H, D]
    q_scale: A | float  # [q_rows, q_len, H]
    weights: A  # the same
    k: A  # [pages, block_size, D]
    k_scale: A | float  # [pages, block_size]
    out: A  # [q_rows, q_len, topk]
