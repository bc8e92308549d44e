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
    """A mask in FlashMask's format: for each key, up to two ranges of query rows that do not see it.

    Pass it as the `mask` of `attention`, which skips the tiles that it hides. Its memory is linear in the sequence
    length, and a notebook displays it as a picture. The class methods make the common patterns.

    Notation:
        B: sequences in the batch.
        Hq, Hk: query heads and KV heads.
        Sq, Sk: the size of the token axis of the queries, and of the keys.
        Hm: mask heads, which is 1, Hk or Hq.
        W: entries per key.
        i, j: the index of a query, and of a key.

    Args:
        ranges: int32 or int64 [B, Hm, Sk, W] or [Sk, W]; its B may be 1. A key's entries e0, e1, ... hide it from query
            i in these cases:

            W = 1                i >= e0
            W = 2, causal        e0 <= i < e1
            W = 2, not causal    i >= e0 or i < e1
            W = 4                e0 <= i < e1 or e2 <= i < e3

        causal: also hide the keys j > i + Sk - Sq. It selects the meaning of W = 2 as well.
        block_mask: bool, int32 or int64 [B, Hm, ceil(Sq / 128), ceil(Sk / 128)]. A 0 hides a block of 128 x 128 scores.

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: W is not 1, 2 or 4, or an array has the wrong shape.

    Example:
        >>> import numpy as np
        >>> from rtc_attn import ColumnMask, attention
        >>> def rows(mask):  # one string per query, with 1 for a visible key
        ...     return ["".join(map(str, row)) for row in mask.to_dense()[0, 0].astype(int)]
        >>> rows(ColumnMask.documents([2, 2]))
        ['1100', '1100', '0011', '0011']
        >>> rows(ColumnMask.causal_documents([2, 2]))
        ['1000', '1100', '0010', '0011']
        >>> rows(ColumnMask.prefix_lm(4, 2))
        ['1100', '1100', '1110', '1111']
        >>> rows(ColumnMask.shared_question([2, 1, 1]))
        ['1000', '1100', '1110', '1101']
        >>> rows(ColumnMask.global_window(4, 1, (1, 0), causal=True))
        ['1000', '1100', '1110', '1011']
        >>> mask = ColumnMask([[4], [2], [4], [4]], causal=True)  # key 1 is hidden from query 2 on
        >>> rows(mask), mask.ranges.shape, mask.causal, mask.block_mask
        (['1000', '1100', '1010', '1011'], (4, 1), True, None)
        >>> rows(ColumnMask.from_dense(np.eye(3, dtype=bool)))
        ['100', '010', '001']
        >>> q = k = v = np.ones((1, 4, 2, 64), np.float16)
        >>> attention(q, k, v, mask=mask).shape
        (1, 4, 2, 64)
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
        """Make a mask in which each token sees all of its own document.

        Args:
            lengths: a list of the documents' lengths, or one such list per sequence. Each list adds up to the number of
                keys, so count any padding as a last document.

        Returns:
            A `ColumnMask` for as many queries as keys, the same for all heads.

        Raises:
            TypeError: the lengths are not integers.
            ValueError: a length is negative, or the sequences have different totals.
        """
        return cls(mask_patterns.documents(lengths, causal=False))

    @classmethod
    def causal_documents(cls, lengths: Any) -> ColumnMask:
        """Make a mask in which each token sees its own document, up to and including itself.

        Args:
            lengths: a list of the documents' lengths, or one such list per sequence. Each list adds up to the number of
                keys, so count any padding as a last document.

        Returns:
            A `ColumnMask` for as many queries as keys, the same for all heads.

        Raises:
            TypeError: the lengths are not integers.
            ValueError: a length is negative, or the sequences have different totals.
        """
        return cls(mask_patterns.documents(lengths, causal=True), causal=True)

    @classmethod
    def prefix_lm(cls, lengths: Any, prefix_lengths: Any) -> ColumnMask:
        """Make a mask of causal documents, in which each token also sees all of its document's prefix.

        Args:
            lengths: as for `documents`, or a number for one document.
            prefix_lengths: the length of each document's prefix, in the same form.

        Returns:
            A `ColumnMask` for as many queries as keys, the same for all heads.

        Raises:
            TypeError: the lengths are not integers.
            ValueError: as for `documents`, or there is not one prefix per document, or a prefix exceeds its document.
        """
        return cls(mask_patterns.prefix_lm(lengths, prefix_lengths))

    @classmethod
    def shared_question(cls, lengths: Any) -> ColumnMask:
        """Make a causal mask in which answers see their question, but not each other.

        Args:
            lengths: [question, answer, answer, ...], or one such list per sequence. For several questions in a
                sequence, give a list of such lists per sequence.

        Returns:
            A `ColumnMask` for as many queries as keys, the same for all heads.

        Raises:
            TypeError: the lengths are not integers.
            ValueError: a length is negative, or the sequences have different totals.
        """
        return cls(mask_patterns.shared_question(lengths), causal=True)

    @classmethod
    def global_window(
        cls, length: int, global_tokens: int, window: tuple[int | None, int | None], causal: bool = False
    ) -> ColumnMask:
        """Make a sliding-window mask whose first tokens are global: they see all tokens, and all tokens see them.

        Args:
            length: the number of tokens.
            global_tokens: how many of the first tokens are global.
            window: (left, right). Query i sees the keys from i - left to i + right. None or -1 leaves a side open.
            causal: also hide the keys after the query, global or not.

        Returns:
            A `ColumnMask` for as many queries as keys, the same for all heads.

        Raises:
            TypeError: an argument has the wrong type.
            ValueError: a number is out of range, such as more `global_tokens` than `length`.
        """
        return cls(mask_patterns.global_window(length, global_tokens, window, check_flag("causal", causal)), causal)

    @classmethod
    def from_dense(cls, mask: Any) -> ColumnMask:
        """Make the mask that hides what a dense one does. If that is on a GPU, this synchronises with it.

        Args:
            mask: bool [queries, keys] or [sequences, mask heads, queries, keys], where True is visible.

        Returns:
            A `ColumnMask`. Any further queries see what the last one does, so a mask with one row serves all.

        Raises:
            TypeError: the mask is not bool.
            ValueError: it has another number of axes, or some key is hidden from more than two ranges of queries.
        """
        constant = DeviceConstant("mask", mask)
        Arguments({"mask": constant.view}, None).array("mask", [Dtype.boolean], "[Sq, Sk]", "[B, Hm, Sq, Sk]")
        return cls(mask_patterns.from_dense(np.array(constant.on_host(), copy=None, ndmin=4)))

    @property
    def ranges(self) -> Any:
        """The array of ranges. A list or a NumPy array was copied when the mask was made."""
        return self._constants[RANGES].array

    @property
    def causal(self) -> bool:
        """Whether the mask includes the causal rule."""
        return self._causal

    @property
    def block_mask(self) -> Any:
        """The block mask, or None if there is none."""
        return self._constants[BLOCKS].array if BLOCKS in self._constants else None

    def to_dense(self, q_len: int | None = None) -> Array:
        """Expand the mask to one bool per score. If its arrays are on a GPU, this synchronises with it.

        Args:
            q_len: the number of queries. The default is the number of keys.

        Returns:
            NumPy bool [sequences, mask heads, queries, keys], where True is visible. It includes the causal rule and
            the block mask.

        Raises:
            TypeError: `q_len` is not an integer.
            ValueError: `q_len` is negative, or does not match the rows of the block mask.
        """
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
