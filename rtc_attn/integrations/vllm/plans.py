"""A `DecodePlan` per step, at an address that CUDA graphs can capture."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from vllm import envs
from vllm.config import VllmConfig

import rtc_attn
from rtc_attn.ops.attention.plan import DecodePlan


class PlanSizes(NamedTuple):
    """The keywords of `plan_decode` that a layer fixes. Layers with the same ones share a plan."""

    num_q_heads: int
    num_kv_heads: int
    head_dim: int
    v_dim: int
    kv_dtype: Any
    window: tuple[int, int] | None = None
    mla: bool = False


class Plans:
    """A plan's size does not depend on the batch, so the graphs of all batch sizes can capture the same one."""

    def __init__(self, config: VllmConfig, layer_sizes: Iterable[PlanSizes]) -> None:
        # A batch-invariant call divides each sequence's keys by its own length, and ignores a plan.
        self._sizes = set() if envs.VLLM_BATCH_INVARIANT else set(layer_sizes)
        self.longest_q = 1 + config.num_speculative_tokens
        self._by_q_len: dict[int, dict[PlanSizes, DecodePlan]] = {}

    def update(self, seq_lens: Any, q_len: int) -> dict[PlanSizes, DecodePlan]:
        """The plans for a step whose requests have at most `q_len` tokens. A step with a prompt gets none."""
        if not 1 <= q_len <= self.longest_q:
            return {}
        plans = self._by_q_len.setdefault(q_len, {})
        for sizes in self._sizes:
            plans[sizes] = rtc_attn.plan_decode(seq_lens, q_len=q_len, out=plans.get(sizes), **sizes._asdict())
        return plans
