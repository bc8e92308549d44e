"""The launch that prepares a column mask for prefill."""

from __future__ import annotations

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.ops.attention import params
from rtc_attn.ops.attention.decode_config import ceil_div
from rtc_attn.ops.attention.params import GROUP_TILES, Tensor, divisor, tensor
from rtc_attn.ops.attention.problem import Attention


def summarized_mask(program: Program, problem: Attention[View], tile_keys: int) -> params.ColumnMask:
    given = problem.column_mask
    if given is None:
        return params.ColumnMask(divisor(1))
    keys = problem.batch.max_slots
    tiles = ceil_div(keys, tile_keys)
    groups = ceil_div(tiles, GROUP_TILES)

    def for_every_sequence(view: View | None) -> Tensor:
        return tensor(view and view.broadcast((problem.batch.sequences, *view.shape[1:])))

    def ranges(*shape: int) -> Tensor:
        """Scratch for pairs of int32."""
        return for_every_sequence(program.scratch(Dtype.int64, given.sequences, given.heads, *shape))

    mask = params.ColumnMask(
        hidden=ranges(2, tiles * tile_keys),
        summaries=(ranges(tiles, 4), ranges(groups, 4)),
        blocks=for_every_sequence(given.blocks),
        query_heads=divisor(problem.out.shape[2] // given.heads),
    )
    begins, ends = (tuple(map(tensor, (*side, None)[:2])) for side in zip(*given.hidden, strict=True))
    summarize = params.SummarizeMaskParams(begins, ends, len(given.hidden), given.heads, groups, keys, tile_keys, mask)
    program.launch_blocks("summarize_mask", given.sequences * given.heads * groups, summarize)
    return mask
