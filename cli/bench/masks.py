"""The standard masks, over the random data of prefill."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rtc_attn import ColumnMask

from .prefill import CHECKED_TOKENS, Prompts, PromptShape


@dataclass(frozen=True)
class MaskShape(PromptShape):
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

    def rule(self, as_array: Callable[[Any], Any]) -> Callable[[Any, Any, Any, Any], Any]:
        """The same mask as FlexAttention takes it: whether query i sees key j."""
        if window := self.window:
            return lambda batch, head, i, j: (i >= j) & (i - j < window)
        document = as_array(np.arange(len(self.documents)).repeat(self.documents))
        if self.causal:
            return lambda batch, head, i, j: (i >= j) & (document[i] == document[j])
        return lambda batch, head, i, j: document[i] == document[j]

    def __str__(self) -> str:
        pattern = f"{len(self.documents)} docs" if self.documents else f"last {self.window}"
        return super().__str__().replace(",", f" {pattern},", 1)


_DOCUMENTS = (4000, 300, 2500, 1200, 5000, 84, 3300)
MASKS = {
    "F1": MaskShape(1, 16384, documents=_DOCUMENTS),
    "F2": MaskShape(1, 16384, causal=False, documents=_DOCUMENTS),
    "F3": MaskShape(1, 16384, window=1024),
}


class MaskedPrompts(Prompts):
    shape: MaskShape

    @functools.cached_property
    def _expected(self) -> list[tuple[int, slice, Any]]:
        """At the start, middle and end, and across the mask's edges. It follows the rule, not the `ColumnMask`."""
        shape, keys, sees = self.shape, np.arange(self.shape.length), self.shape.rule(np.asarray)
        edges = np.cumsum(shape.documents[:-1] or [shape.window]) + CHECKED_TOKENS // 2
        ends = (CHECKED_TOKENS, shape.length // 2, shape.length, *edges.tolist())
        return [self._exact(0, end, sees(0, 0, keys[end - CHECKED_TOKENS : end, None], keys)) for end in ends]
