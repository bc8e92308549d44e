"""Attention over the keys and values of all ranks, which pass round a ring."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rtc_attn import ColumnMask, attention
from rtc_attn.integrations.distributed.arguments import AS_STATE, as_tensor, check_tensor
from rtc_attn.integrations.distributed.ranks import Ranks
from rtc_attn.ops.merge_states import merge_partial_states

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
        self._attend(self.travelling, Step(rules, rows=slice(0)), self._sinks)

    def dry_run_mask(self, ranges: Tensor) -> None:
        self.dry_run(mask=ColumnMask(ranges[..., : self.travelling["k"].shape[1], :]))

    def run(self, ranks: Ranks, plan: Callable[[int], Step]) -> tuple[Tensor, Tensor]:
        """The fp32 (out, lse). `plan(t)` is the step for the keys of t ranks back. That of 0 has all rows."""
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
