"""The launch that prepares a column mask for prefill."""

from typing import Annotated

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.limits import MAX_LENGTH, ceil_div
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperKernel
from rtc_attn.jit.structs import ABSENT, I32, U32, Divisor, Struct, Tensor, divisor, tensor
from rtc_attn.ops.attention.problem import MASK_BLOCK, Attention

GROUP_TILES = 32  # a column mask has a summary for each KV tile, and one for each group of so many

KERNEL_CONSTANTS = {"kGroupTiles": GROUP_TILES, "kMaskBlock": MASK_BLOCK, "kMaxLength": MAX_LENGTH}
SUMMARIZE_MASK_KERNEL = HelperKernel("attention/prefill/summarize_mask.cu", warps=16, shared_bytes=1024)


class ColumnMaskParams(Struct):
    """As attention/prefill/mask_summary.cuh lays it out."""

    query_heads: Divisor  # that share a head of the mask
    hidden: Tensor = ABSENT  # [sequence, head, range, key]
    summaries: Annotated[tuple[Tensor, ...], 2] = (ABSENT, ABSENT)  # [sequence, head, tile or group, part]
    blocks: Tensor = ABSENT  # [sequence, head, block of tokens, block of keys]


class SummarizeMaskParams(Struct):
    begins: Annotated[tuple[Tensor, ...], 2]  # [sequence, head, key]; with no data, that side is open
    ends: Annotated[tuple[Tensor, ...], 2]
    ranges: I32
    heads: U32
    groups: U32
    keys: I32
    tile_keys: I32
    mask: ColumnMaskParams


def summarized_mask(program: Program, problem: Attention[View], tile_keys: int) -> ColumnMaskParams:
    given = problem.column_mask
    if given is None:
        return ColumnMaskParams(divisor(1))
    keys = problem.batch.max_slots
    tiles = ceil_div(keys, tile_keys)
    groups = ceil_div(tiles, GROUP_TILES)

    def for_every_sequence(view: View | None) -> Tensor:
        return tensor(view and view.broadcast((problem.batch.sequences, *view.shape[1:])))

    def ranges(*shape: int) -> Tensor:
        """Scratch for pairs of int32."""
        return for_every_sequence(program.scratch(Dtype.int64, given.sequences, given.heads, *shape))

    mask = ColumnMaskParams(
        hidden=ranges(2, tiles * tile_keys),
        summaries=(ranges(tiles, 4), ranges(groups, 4)),
        blocks=for_every_sequence(given.blocks),
        query_heads=divisor(problem.out.shape[2] // given.heads),
    )
    two_ranges = (*given.hidden, (None, None), (None, None))[:2]
    begins, ends = (tuple(map(tensor, side)) for side in zip(*two_ranges, strict=True))
    summarize = SummarizeMaskParams(begins, ends, len(given.hidden), given.heads, groups, keys, tile_keys, mask)
    program.launch_blocks(SUMMARIZE_MASK_KERNEL, given.sequences * given.heads * groups, summarize)
    return mask
