"""The plan that `plan_decode` makes, as the attention calls take it."""

from typing import Any

import numpy as np

from rtc_attn.runtime.inputs import capture_id_of


class DecodePlan:
    """The split-KV schedule of a decode step: how the batch's keys are divided among the GPU's SMs.

    Only `plan_decode` makes one. Pass it as the `plan` of `paged_attention`, `mla_attention` or `block_attention`. It
    has no public members.

    Example:
        >>> import rtc_attn
        >>> plan = rtc_attn.plan_decode([20, 9], num_q_heads=8, num_kv_heads=2, head_dim=64, kv_dtype="fp16")
        >>> isinstance(plan, rtc_attn.DecodePlan)
        True
    """

    def __init__(self, boundaries: Any, capture: int | None = None) -> None:
        self._boundaries = boundaries
        self._capture = capture  # of the graph that made it. Until that graph has run, it holds junk for anyone else
        # A plan made from CPU lengths is no use to a kernel, and as a hint it may be dropped.
        self._device_boundaries = (
            None if isinstance(boundaries, np.ndarray) or getattr(boundaries, "is_cpu", False) else boundaries
        )

    def __repr__(self) -> str:
        return f"DecodePlan(partitions={self._boundaries.shape[0] - 1})"


def boundaries_of(plan: object) -> Any:
    if not isinstance(plan, DecodePlan):
        raise TypeError(f"plan is a {type(plan).__name__}; it needs what plan_decode returns")
    if plan._capture is not None and plan._capture != capture_id_of(plan._boundaries):
        return None
    return plan._device_boundaries
