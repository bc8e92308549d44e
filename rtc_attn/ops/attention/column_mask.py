"""FlashMask's masks, whose memory is linear in the length, and their checks against a call."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from rtc_attn.core.arguments import Arguments, check_flag, check_integer
from rtc_attn.core.dtypes import INDICES, Dtype
from rtc_attn.core.numerics import Array
from rtc_attn.core.views import A, View
from rtc_attn.errors import listed
from rtc_attn.ops.attention import mask_patterns
from rtc_attn.ops.attention.mask_picture import picture
from rtc_attn.ops.attention.problem import MASK_BLOCK, Attention, ColumnRanges
from rtc_attn.ops.attention.reference import MAX_SCORES, columns_allow
from rtc_attn.runtime.device_constant import DeviceConstant

RANGES, BLOCKS = "mask.ranges", "mask.block_mask"
BLOCK_DTYPES = (Dtype.boolean, *INDICES)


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
        self._constants = {RANGES: DeviceConstant(RANGES, ranges)}
        if block_mask is not None:
            self._constants[BLOCKS] = DeviceConstant(BLOCKS, block_mask)
        self._shape = _check_arrays(
            Arguments({name: constant.view for name, constant in self._constants.items()}, None)
        )[0].shape

    @classmethod
    def documents(cls, lengths: Any) -> ColumnMask:
        """Each token sees all of its own document. `lengths` lists the documents, or is one such list per sequence."""
        return cls(mask_patterns.documents(lengths, causal=False))

    @classmethod
    def causal_documents(cls, lengths: Any) -> ColumnMask:
        """Each token sees its own document, up to itself. `lengths` is as for `documents`."""
        return cls(mask_patterns.documents(lengths, causal=True), causal=True)

    @classmethod
    def prefix_lm(cls, lengths: Any, prefix_lengths: Any) -> ColumnMask:
        """Causal documents, whose tokens also see all of their document's prefix. Two numbers give one document."""
        return cls(mask_patterns.prefix_lm(lengths, prefix_lengths))

    @classmethod
    def shared_question(cls, lengths: Any) -> ColumnMask:
        """Causal, with answers that see their question but not each other.

        `lengths` is [question, answer, answer, ...], or one such list per sequence, or a list of them per sequence.
        """
        return cls(mask_patterns.shared_question(lengths), causal=True)

    @classmethod
    def global_window(
        cls, length: int, global_tokens: int, window: tuple[int | None, int | None], causal: bool = False
    ) -> ColumnMask:
        """A window as in `attention`, while the first `global_tokens` see all and are seen by all."""
        return cls(mask_patterns.global_window(length, global_tokens, window, check_flag("causal", causal)), causal)

    @property
    def ranges(self) -> Any:
        return self._constants[RANGES].array

    @property
    def causal(self) -> bool:
        return self._causal

    @property
    def block_mask(self) -> Any:
        return self._constants[BLOCKS].array if BLOCKS in self._constants else None

    def to_dense(self, q_len: int | None = None) -> Array:
        """NumPy bool [B, Hm, Sq, Sk], where True is visible. Sq is `q_len`, or else Sk."""
        sequences, heads, keys, _ = self._shape
        q_len = keys if q_len is None else check_integer("q_len", q_len, 0)
        mask, columns = self._on_host(), np.arange(keys)
        if mask.blocks is not None and mask.blocks.shape[2] != -(-q_len // MASK_BLOCK):
            raise ValueError(
                f"q_len is {q_len}; it needs to fill the {mask.blocks.shape[2]} rows of {BLOCKS}, "
                f"which have {MASK_BLOCK} queries each"
            )
        dense, step = np.empty((sequences, heads, q_len, keys), bool), max(1, MAX_SCORES // max(1, heads * keys))
        for sequence, first in itertools.product(range(sequences), range(0, q_len, step)):
            rows = np.arange(first, min(first + step, q_len))
            allowed = columns_allow(mask, sequence, np.arange(heads), rows, columns).swapaxes(0, 1)
            if self._causal:
                allowed &= columns <= rows[:, None] + keys - q_len
            dense[sequence, :, first : first + step] = allowed
        return dense

    def __repr__(self) -> str:
        sizes = "sequences={}, heads={}, keys={}, width={}".format(*self._shape)
        blocks = f", block_mask={list(self._constants[BLOCKS].view.shape[-2:])}" if BLOCKS in self._constants else ""
        return f"<ColumnMask {sizes}, causal={self._causal}{blocks}>"

    def _repr_png_(self) -> bytes | None:
        """For as many queries as keys, unless the block mask tells of another number."""
        mask, keys = self._on_host(), self._shape[2]
        is_square = mask.blocks is None or mask.blocks.shape[2] == mask.blocks.shape[3]
        q_len = keys if is_square else self._constants[BLOCKS].view.shape[-2] * MASK_BLOCK
        return picture(mask, self._causal, q_len, keys) if all((*self._shape, q_len)) else None

    def _on_host(self) -> ColumnRanges[Array]:
        ranges, *blocks = (np.array(constant.on_host(), copy=None, ndmin=4) for constant in self._constants.values())
        hidden = _hidden_ranges(self._causal, list(np.moveaxis(ranges, 3, 0)))
        return ColumnRanges(self._shape[0], self._shape[1], hidden, blocks[0] if blocks else None)

    def _arrays_beside(self, q: Any) -> dict[str, Any]:
        return {name: constant.beside("q", q) for name, constant in self._constants.items()}


def _form_of(causal: bool, width: int) -> tuple[tuple[int | None, int | None], ...]:
    """Which of a key's `width` entries begin and end each range of hidden rows. None leaves that side open."""
    if width == 4:
        return (0, 1), (2, 3)
    if width == 1:
        return ((0, None),)
    return ((0, 1),) if causal else ((0, None), (None, 1))


def _hidden_ranges(causal: bool, entries: list[A]) -> tuple[tuple[A | None, A | None], ...]:
    def side(entry: int | None) -> A | None:
        return None if entry is None else entries[entry]

    return tuple((side(begin), side(end)) for begin, end in _form_of(causal, len(entries)))


def _check_arrays(args: Arguments) -> tuple[View, View | None]:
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
    ranges, blocks = _check_arrays(args)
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
    return ColumnRanges(ranges.shape[0], ranges.shape[1], _hidden_ranges(causal, entries), blocks)


def _with_four_axes(view: View) -> View:
    return view.with_axis(0).with_axis(0) if view.ndim == 2 else view


def _check_blocks(blocks: View, ranges: View, rows: int) -> None:
    shape = (*ranges.shape[:2], rows, -(-ranges.shape[2] // MASK_BLOCK))
    if blocks.shape != shape:
        raise ValueError(
            f"{blocks.name} has the shape {list(blocks.shape)}; it needs {list(shape)}: the sequences and heads of "
            f"{ranges.name}, and an entry for every {MASK_BLOCK} queries and {MASK_BLOCK} keys"
        )
