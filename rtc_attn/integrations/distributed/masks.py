"""A mask over the whole sequence, and its part for some rows and keys. All of it is worked out on q's device."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from rtc_attn.integrations.distributed.arguments import as_tensor
from rtc_attn.integrations.distributed.layout import joined
from rtc_attn.ops.attention.column_mask import BLOCKS, RANGES, ColumnMask
from rtc_attn.ops.attention.problem import MASK_BLOCK


@dataclass(frozen=True)
class WholeMask:
    """The arrays of a ColumnMask that is not causal: the causal rule differs from part to part."""

    ranges: Tensor
    blocks: Tensor | None = None

    def part(self, rows: list[range], keys: list[range]) -> ColumnMask:
        """Since the rows rise, a range stays one range: each entry becomes the number of these rows before it."""
        entries = joined(self.ranges, -2, keys)
        ranges = sum(entries.clamp(span.start, span.stop) - span.start for span in rows)
        if self.blocks is None:
            return ColumnMask(ranges)
        return ColumnMask(ranges, block_mask=joined(joined(self.blocks, -2, _in_blocks(rows)), -1, _in_blocks(keys)))


def check_mask(mask: object, q: Tensor, rows: int, keys: int, lengths: list[int]) -> WholeMask:
    """`rows` and `keys` count the whole mask's, and `lengths` are those of the parts that it is divided into."""
    if not isinstance(mask, ColumnMask):
        raise TypeError(f"mask is a {type(mask).__name__}; across ranks it needs a ColumnMask")
    arrays = {name: as_tensor(name, x, q) for name, x in mask._arrays_beside(q).items()}
    ranges, blocks = arrays[RANGES], arrays.get(BLOCKS)
    if ranges.shape[-2] != keys:
        raise ValueError(f"{RANGES} has {ranges.shape[-2]} keys; it needs the {keys} of all ranks")
    if blocks is not None:
        for length in lengths:
            if length % MASK_BLOCK:
                raise ValueError(
                    f"{BLOCKS} was given, and the sequence is cut every {length} tokens; "
                    f"it needs a multiple of {MASK_BLOCK}"
                )
        if blocks.shape[-2] != (needed := -(-rows // MASK_BLOCK)):
            raise ValueError(f"{BLOCKS} has {blocks.shape[-2]} rows; it needs {needed} for {rows} queries")
    if mask.causal and ranges.shape[-1] == 2:  # the one form that means something else without the causal rule
        ranges = torch.nn.functional.pad(ranges, (0, 2))
    return WholeMask(ranges, blocks)


def local_mask(length: int, window: tuple[int | None, int | None] | None, chunk: int | None, q: Tensor) -> WholeMask:
    """What `window` and `chunk` allow: each key is seen by one run of rows."""
    left, right = (length if side is None or side < 0 else min(side, length) for side in window or (None, None))
    keys = torch.arange(length, dtype=torch.int32, device=q.device)
    begin, end = keys - right, keys + left + 1
    if chunk is not None and chunk < length:
        first = keys - keys % chunk
        begin, end = begin.maximum(first), end.minimum(first + chunk)
    return WholeMask(torch.stack([end, begin], -1))


def _in_blocks(spans: list[range]) -> list[range]:
    return [range(span.start // MASK_BLOCK, -(-span.stop // MASK_BLOCK)) for span in spans]
