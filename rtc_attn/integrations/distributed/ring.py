"""Attention over the keys and values of all ranks, which pass round a ring."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rtc_attn import ColumnMask, attention, attention_backward
from rtc_attn.integrations.distributed.arguments import AS_STATE, as_tensor, check_tensor
from rtc_attn.integrations.distributed.ranks import Ranks
from rtc_attn.ops.merge_states import merge_partial_states
from rtc_attn.runtime.torch_autograd import without_gradient

ALL = slice(None)


class Step(NamedTuple):
    """Which of this rank's queries meet which of another's keys, and under which keywords of `attention`."""

    rules: dict[str, Any]
    rows: slice = ALL
    keys: slice = ALL


class Ring:
    """One rank's arguments, which a call with no queries checks as `attention` does. That launches nothing."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, sinks: Any, keywords: dict[str, Any]) -> None:
        self._staying = {"q": check_tensor("q", q), "q_scale": keywords.pop("q_scale", None)}
        self.travelling = {"k": check_tensor("k", k), "v": check_tensor("v", v)}
        scales = {name: x for name in ("k_scale", "v_scale") if (x := keywords.pop(name, None)) is not None}
        self._sinks, self._keywords = sinks, keywords | AS_STATE
        for name, x in {"q": q, **self.travelling}.items():
            if x.ndim != 4:
                raise ValueError(f"{name} has the shape {list(x.shape)}; it needs [B, S, H, D]")
        self.dry_run(**scales)
        self.travelling |= {name: as_tensor(name, x, q, torch.float32) for name, x in scales.items()}

    def dry_run(self, **rules: Any) -> None:
        with torch.no_grad():
            self._attend(self.travelling, Step(rules, rows=slice(0)), self._sinks)

    def dry_run_mask(self, ranges: Tensor) -> None:
        self.dry_run(mask=ColumnMask(ranges[..., : self.travelling["k"].shape[1], :]))

    def run(self, ranks: Ranks, plan: Callable[[int], Step]) -> tuple[Tensor, Tensor]:
        """The fp32 (out, lse). `plan(t)` is the step for the keys of t ranks back. That of 0 has all rows."""
        arrays = self._staying | self.travelling
        inputs = [arrays["q"], arrays["k"], arrays["v"], self._sinks]
        if all(x is None or (name in "qkv" and x.itemsize > 1) for name, x in arrays.items()):
            passes = _Passes(partial(self._forward, ranks, plan), ranks, plan, self._keywords)
            out, lse = _RingAttention.apply(passes, *inputs)
        else:
            with torch.no_grad():
                results = self._forward(ranks, plan)
            message = "ring_attention has no gradient with scales or 8-bit inputs"
            out, lse = (without_gradient(x, [*arrays.values(), self._sinks], message) for x in results)
        return out, lse

    def _forward(self, ranks: Ranks, plan: Callable[[int], Step]) -> tuple[Tensor, Tensor]:
        shards = ranks.circulate(self.travelling)
        margins = [ranks.sms_for_transfers] * (ranks.size - 1) + [0]  # nothing travels beside the last step
        out, denominators = self._attend(next(shards), plan(0), self._sinks, margins[0])
        for hop, shard in enumerate(shards, 1):
            step = plan(hop)
            out, denominators = _merged(out, denominators, step.rows, self._attend(shard, step, None, margins[hop]))
        _, lse = merge_partial_states([out[..., :1]], [denominators], is_final=True)
        return out, lse

    def _attend(self, shard: dict[str, Tensor], step: Step, sinks: Any, sm_margin: int = 0) -> Any:
        arrays = _cut(self._staying, "q", step.rows) | _cut(shard, "k", step.keys)
        keywords: dict[str, Any] = {"sm_margin": sm_margin, **self._keywords}
        return attention(**arrays, **step.rules, **keywords, sinks=sinks)


class _Passes(NamedTuple):
    forward: Callable[[], tuple[Tensor, Tensor]]
    ranks: Ranks
    plan: Callable[[int], Step]
    keywords: dict[str, Any]


class _RingAttention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, passes: _Passes, q: Tensor, k: Tensor, v: Tensor, sinks: Any) -> tuple[Tensor, Tensor]:
        out, lse = passes.forward()
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(
                q, k, v, None if sinks is None else as_tensor("sinks", sinks, q, torch.float32), out.to(q.dtype), lse
            )
            ctx.ring = passes[1:]  # not `forward`, which holds the inputs even under checkpointing
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Any, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        staying = {"q": q, "out": out, "lse": lse, "d_out": d_out.to(q.dtype), "d_lse": d_lse}
        with torch.no_grad():
            gradients = _ring_backward(staying, {"k": k, "v": v}, sinks, *ctx.ring)
        message, inputs = "ring_attention has no second derivative", (k, v, *staying.values())
        wanted = zip(gradients, ctx.needs_input_grad[1:], strict=True)
        return None, *(without_gradient(x, inputs, message) if is_wanted else None for x, is_wanted in wanted)


def _ring_backward(
    staying: dict[str, Tensor],
    own: dict[str, Tensor],
    sinks: Tensor | None,
    ranks: Ranks,
    plan: Callable[[int], Step],
    keywords: dict[str, Any],
) -> tuple[Any, ...]:
    """K and V go round again. The sums of their gradients follow one step behind, and so end at their owners."""

    def zeros_like(x: Tensor) -> Tensor:
        return torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))

    dq, d_sinks = zeros_like(staying["q"]), None
    receive: Callable[[], dict[str, Tensor]] = partial(dict, {name: zeros_like(x) for name, x in own.items()})
    for hop, shard in enumerate(ranks.circulate(own)):
        rules, rows, keys = plan(hop)
        arrays = {name: x[:, rows] for name, x in staying.items()} | _cut(shard, "k", keys)
        part = attention_backward(**arrays, sinks=sinks if hop == 0 else None, **rules, **keywords)
        if hop == 0:
            d_sinks = part.d_sinks
        sums = receive()
        dq[:, rows] += part.dq
        sums["k"][:, keys] += part.dk
        sums["v"][:, keys] += part.dv
        receive = ranks.pass_on(sums, first_tag=len(shard))
    return dq, *receive().values(), d_sinks


def _cut(arrays: dict[str, Any], first: str, tokens: slice) -> dict[str, Any]:
    """Some tokens of the array `first`, and of the others that have a value for each token."""

    def has_tokens(x: object) -> bool:
        return isinstance(x, Tensor) and x.ndim == 4 and x.shape[1] == arrays[first].shape[1]

    return {name: x[:, tokens] if has_tokens(x) else x for name, x in arrays.items()}


def _merged(out: Tensor, denominators: Tensor, rows: slice, part: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    merged = merge_partial_states((out[:, rows], part[0]), (denominators[:, rows], part[1]), is_final=False)
    if rows == ALL:
        return merged
    out[:, rows], denominators[:, rows] = merged
    return out, denominators
