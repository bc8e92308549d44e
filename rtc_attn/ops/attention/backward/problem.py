"""What the backward pass has to compute."""

from dataclasses import dataclass
from typing import Generic

from rtc_attn.core.views import A
from rtc_attn.ops.attention.problem import Attention


@dataclass(frozen=True, kw_only=True)
class AttentionBackward(Generic[A]):
    """A gradient has the layout that its array has in the forward problem."""

    forward: Attention[A]  # whose `out` and `lse` are read
    d_out: A
    d_lse: A | None
    dq: A
    dk: A
    dv: A
    d_sinks: A | None = None
    d_bias: A | None = None  # four axes, which have the size 1 where the bias is broadcast
    deterministic: bool
    cleared: tuple[A, ...] = ()  # the arrays of which dq, dk or dv cover only a part
