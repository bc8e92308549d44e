"""The mask rows: prefill under a `ColumnMask`, beside FlexAttention."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rtc_attn import ColumnMask

from .peers import as_tensor, flex_attention_of, is_installed
from .prefill import CHECKED_TOKENS, PrefillBenchShape, PrefillWorkload
from .workload import Calls, Peers


@dataclass(frozen=True)
class MaskBenchShape(PrefillBenchShape):
    documents: tuple[int, ...] = ()
    window: int = 0  # without documents: the last keys that a query sees, its own among them

    @property
    def flops(self) -> int:
        """Of the visible pairs alone."""
        seen = np.minimum(np.arange(self.length) + 1, self.window)
        pairs = sum(n * (n + 1) // 2 if self.causal else n * n for n in self.documents) or int(seen.sum())
        return self.batch * self.heads * pairs * 2 * (self.head_dim + self.v_dim)

    def mask(self) -> ColumnMask:
        if self.documents:
            return (ColumnMask.causal_documents if self.causal else ColumnMask.documents)(self.documents)
        return ColumnMask.global_window(self.length, 0, (self.window - 1, 0), causal=True)

    def mask_mod(self, as_array: Callable[[Any], Any]) -> Callable[[Any, Any, Any, Any], Any]:
        """The same mask as FlexAttention takes it: whether query i sees key j."""
        if window := self.window:
            return lambda batch, head, i, j: (i >= j) & (i - j < window)
        document = as_array(np.arange(len(self.documents)).repeat(self.documents))
        if self.causal:
            return lambda batch, head, i, j: (i >= j) & (document[i] == document[j])
        return lambda batch, head, i, j: document[i] == document[j]

    def flex_attention(self, device: Any) -> Callable[..., Any]:
        import torch

        mask_mod = self.mask_mod(functools.partial(torch.tensor, device=device))
        return flex_attention_of(mask_mod, self.length, device, enable_gqa=True)

    def __str__(self) -> str:
        pattern = f"{len(self.documents)} docs" if self.documents else f"last {self.window}"
        return super().__str__().replace(",", f" {pattern},", 1)


_DOCUMENTS = (4000, 300, 2500, 1200, 5000, 84, 3300)
MASK_SHAPES = {
    "F1": MaskBenchShape(1, 16384, documents=_DOCUMENTS),
    "F2": MaskBenchShape(1, 16384, causal=False, documents=_DOCUMENTS),
    "F3": MaskBenchShape(1, 16384, window=1024),
}


class MaskWorkload(PrefillWorkload):
    shape: MaskBenchShape
    standard_shapes = MASK_SHAPES

    def our_calls(self) -> dict[str, Calls]:
        return {"us": self.calls(mask=self.shape.mask())}

    @functools.cached_property
    def _expected(self) -> list[tuple[int, slice, Any]]:
        """At the start, middle and end, and across the mask's edges. It follows `mask_mod`, not the `ColumnMask`."""
        shape, keys, visible = self.shape, np.arange(self.shape.length), self.shape.mask_mod(np.asarray)
        edges = np.cumsum(shape.documents[:-1] or [shape.window]) + CHECKED_TOKENS // 2
        ends = (CHECKED_TOKENS, shape.length // 2, shape.length, *edges.tolist())
        return [self._exact(0, end, visible(0, 0, keys[end - CHECKED_TOKENS : end, None], keys)) for end in ends]

    def peers(self) -> Peers:
        return {"FlexAttention": self._flex_attention} if is_installed("torch") else {}

    def _flex_attention(self) -> Calls:
        """It gets copies in its own layout."""
        inputs = [[as_tensor(x).transpose(1, 2).contiguous() for x in qkv] for qkv in self.inputs]
        run = self.shape.flex_attention(inputs[0][0].device)
        return [functools.partial(run, *qkv) for qkv in inputs]
