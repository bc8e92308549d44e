"""FlashMask's forms, and the checks of a column mask against its call."""

from __future__ import annotations

from rtc_attn.core.arguments import Arguments
from rtc_attn.core.dtypes import INDICES, Dtype
from rtc_attn.core.views import A, View
from rtc_attn.errors import listed
from rtc_attn.ops.attention.problem import MASK_BLOCK, Attention, ColumnRanges

RANGES, BLOCKS = "mask.ranges", "mask.block_mask"
BLOCK_DTYPES = (Dtype.boolean, *INDICES)


def form_of(causal: bool, width: int) -> tuple[tuple[int | None, int | None], ...]:
    """Which of a key's `width` entries begin and end each range of hidden rows. None leaves that side open."""
    if width == 4:
        return (0, 1), (2, 3)
    if width == 1:
        return ((0, None),)
    return ((0, 1),) if causal else ((0, None), (None, 1))


def hidden_ranges(causal: bool, entries: list[A]) -> tuple[tuple[A | None, A | None], ...]:
    def side(entry: int | None) -> A | None:
        return None if entry is None else entries[entry]

    return tuple((side(begin), side(end)) for begin, end in form_of(causal, len(entries)))


def check_arrays(args: Arguments) -> tuple[View, View | None]:
    """The ranges [B, Hm, Sk, W] and the block mask [B, Hm, rows, columns], as far as they can be checked alone."""
    ranges = _with_four_axes(args.array(RANGES, INDICES, "[Sk, W]", "[B, Hm, Sk, W]"))
    if ranges.shape[3] not in (1, 2, 4):
        raise ValueError(f"{ranges.name} has {ranges.shape[3]} entries for each key; it needs 1, 2 or 4")
    blocks = args.optional(BLOCKS, BLOCK_DTYPES, "[Sq / 128, Sk / 128]", "[B, Hm, Sq / 128, Sk / 128]")
    blocks = blocks and _with_four_axes(blocks)
    if blocks:
        _check_blocks(blocks, ranges, blocks.shape[2])
    return ranges, blocks


def check_column_ranges(args: Arguments, problem: Attention[View], causal: bool) -> ColumnRanges[View]:
    ranges, blocks = check_arrays(args)
    batch, (_, q_len, heads, _), k = problem.batch, problem.q.values.shape, problem.k.values
    for other in (batch.cu_seqlens_q, batch.cu_seqlens_k, problem.tree_mask):
        if other:
            raise ValueError(f"{ranges.name} was given with {other.name}; a ColumnMask cannot be used with that")
    for size, what, choices in (
        (ranges.shape[0], "sequences", (1, batch.sequences)),
        (ranges.shape[1], "heads", (1, k.shape[2], heads)),
        (ranges.shape[2], "keys", (k.shape[1],)),
    ):
        if size not in choices:
            needed = listed(dict.fromkeys(choices))
            raise ValueError(f"{ranges.name} has {size} {what}; it needs {needed} to match the queries and {k.name}")
    if blocks:
        _check_blocks(blocks, ranges, -(-q_len // MASK_BLOCK))
    entries = [ranges.transposed(3, 0, 1, 2).layer(entry) for entry in range(ranges.shape[3])]
    return ColumnRanges(ranges.shape[0], ranges.shape[1], hidden_ranges(causal, entries), blocks)


def _with_four_axes(view: View) -> View:
    return view.with_axis(0).with_axis(0) if view.ndim == 2 else view


def _check_blocks(blocks: View, ranges: View, rows: int) -> None:
    shape = (*ranges.shape[:2], rows, -(-ranges.shape[2] // MASK_BLOCK))
    if blocks.shape != shape:
        raise ValueError(
            f"{blocks.name} has the shape {list(blocks.shape)}; it needs {list(shape)}: the sequences and heads of "
            f"{ranges.name}, and an entry for every {MASK_BLOCK} queries and {MASK_BLOCK} keys"
        )
