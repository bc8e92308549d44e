"""Masks whose memory is linear in the length."""

from __future__ import annotations

from typing import Any

from rtc_attn.ops.arguments import Arguments, check_flag
from rtc_attn.ops.column_ranges import BLOCKS, RANGES, check_arrays
from rtc_attn.ops.held import Held


class ColumnMask:
    """FlashMask's mask: for each key, up to two ranges of query rows that do not see it.

    Args:
        ranges: integers [B, Hm, Sk, W] or [Sk, W], where B may be 1 and Hm is 1, Hk or Hq. A key's entries e0, e1, ...
            hide it from row i if i >= e0 (W = 1); if e0 <= i < e1 (W = 2, causal); if i >= e0 or i < e1 (W = 2, not
            causal); or if e0 <= i < e1 or e2 <= i < e3 (W = 4).
        causal: whether the causal rule applies too.
        block_mask: bool or integers [B, Hm, ceil(Sq / 128), ceil(Sk / 128)], where 0 hides a 128 x 128 block.
    """

    def __init__(self, ranges: Any, causal: bool = False, block_mask: Any = None) -> None:
        self._causal = check_flag("causal", causal)
        self._held = {RANGES: Held(RANGES, ranges)}
        if block_mask is not None:
            self._held[BLOCKS] = Held(BLOCKS, block_mask)
        self._shape = check_arrays(Arguments({name: held.view for name, held in self._held.items()}, None))[0].shape

    @property
    def ranges(self) -> Any:
        return self._held[RANGES].array

    @property
    def causal(self) -> bool:
        return self._causal

    @property
    def block_mask(self) -> Any:
        return self._held[BLOCKS].array if BLOCKS in self._held else None

    def _arrays_beside(self, q: Any) -> dict[str, Any]:
        return {name: held.beside(q) for name, held in self._held.items()}
