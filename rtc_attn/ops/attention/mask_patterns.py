"""The ranges [B, 1, Sk, W] of FlashMask's named masks."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from rtc_attn.core.arguments import check_integer, check_size
from rtc_attn.core.limits import MAX_LENGTH
from rtc_attn.core.numerics import Array
from rtc_attn.ops.attention.batch import check_window
from rtc_attn.runtime.inputs import LISTS, read_on_host


def documents(lengths: Any, causal: bool) -> Array:
    batch = _batch("lengths", lengths)
    return _per_key(batch, ([row.cumsum()] if causal else [row.cumsum(), row.cumsum() - row] for row in batch))


def prefix_lm(lengths: Any, prefix_lengths: Any) -> Array:
    batch, prefixes = _batch("lengths", lengths), _batch("prefix_lengths", prefix_lengths)
    counts, needed = ([len(row) for row in rows] for rows in (prefixes, batch))
    if counts != needed:
        raise ValueError(f"prefix_lengths has {counts} entries in its sequences; it needs one a document, {needed}")
    bounds = []
    for row, prefix in zip(batch, prefixes, strict=True):
        for at in np.flatnonzero(prefix > row):
            raise ValueError(f"prefix_lengths has {prefix[at]} for a document of {row[at]} tokens; it needs to fit")
        starts = row.cumsum() - row
        bounds.append([starts + row, starts, starts + prefix])
    end, start, prefix_end = np.moveaxis(_per_key(batch, bounds), -1, 0)
    keys = np.arange(end.shape[-1], dtype=np.int32)
    return np.stack([end, np.where(keys < prefix_end, start, keys)], -1)


def shared_question(lengths: Any) -> Array:
    lengths = _on_host("lengths", lengths)
    if _depth(lengths) <= 2:
        groups = [[parts] for parts in _batch("lengths", lengths)]
    else:
        groups = [_batch(f"lengths[{sequence}]", row) for sequence, row in enumerate(lengths)]
    batch, bounds = [np.concatenate(row) for row in groups], []
    for row, parts in zip(groups, batch, strict=True):
        ends, sizes = parts.cumsum(), np.array([len(group) for group in row if len(group)], int)
        ends[sizes.cumsum() - sizes] = ends[sizes.cumsum() - 1]  # a question is seen until its last answer ends
        bounds.append([ends])
    return _per_key(batch, bounds)


def global_window(length: object, global_tokens: object, window: object, causal: bool) -> Array:
    size, count = check_size("length", length, 0), check_integer("global_tokens", global_tokens, 0)
    if count > size:
        raise ValueError(f"global_tokens is {count}; it needs to be at most the length, {size}")
    (left, right), keys = check_window(window), np.arange(size, dtype=np.int32)
    below = np.where(keys < count, size, np.minimum(keys + left + 1, size))
    entries = [below] if causal else np.broadcast_arrays(below, size, count, np.maximum(keys - right, count))
    return np.stack(entries, -1, dtype=np.int32)[None, None]


def _per_key(batch: list[Array], bounds: Iterable[list[Array]]) -> Array:
    """Each key gets the W bounds of the document that it lies in."""
    first, *others = (int(row.sum()) for row in batch)
    for sequence, total in enumerate(others, 1):
        if total != first:
            raise ValueError(
                f"lengths[{sequence}] adds up to {total} and lengths[0] to {first}; all sequences need the same "
                "total, so list any padding too"
            )
    if first > MAX_LENGTH:
        raise ValueError(f"lengths adds up to {first}; the limit is {MAX_LENGTH}")
    entries = np.concatenate([np.stack(row, -1, dtype=np.int32) for row in bounds])
    return entries.repeat(np.concatenate(batch), 0).reshape(len(batch), 1, first, entries.shape[1])


def _batch(name: str, lengths: Any) -> list[Array]:
    """Each sequence's lengths, from a number, a list of numbers or a list of such lists."""
    lengths = _on_host(name, lengths)
    if _depth(lengths) <= 1:
        return [_row(name, lengths)]
    if not len(lengths):
        raise ValueError(f"{name} has no sequences; it needs at least one")
    return [_row(f"{name}[{sequence}]", row) for sequence, row in enumerate(lengths)]


def _row(name: str, given: Any) -> Array:
    try:
        row: Array = np.atleast_1d(_on_host(name, given))
    except ValueError:
        raise ValueError(f"{name} mixes numbers and lists; it needs a flat list of integers") from None
    if row.size and row.dtype.kind not in "iu":
        raise TypeError(f"{name} holds {row.dtype}; it needs integers")
    if row.ndim != 1:
        raise ValueError(f"{name} has the shape {list(row.shape)}; it needs a flat list of integers")
    for length in row[(row < 0) | (row > MAX_LENGTH)]:
        raise ValueError(f"{name} has the length {length}; it needs lengths from 0 to {MAX_LENGTH}")
    return row.astype(np.int64)


def _on_host(name: str, value: Any) -> Any:
    return read_on_host(name, value) if hasattr(value, "shape") and not hasattr(value, "__array_interface__") else value


def _depth(value: Any) -> int:
    if isinstance(value, LISTS):
        return 1 + (_depth(value[0]) if value else 0)
    return getattr(value, "ndim", 0)


def from_dense(visible: Array) -> Array:
    sequences, heads, q_len, keys = visible.shape
    ranges = np.zeros((sequences, heads, keys, 4), np.int32)
    for sequence, head in np.ndindex(sequences, heads):
        is_edge = np.diff(visible[sequence, head].T, prepend=True, append=True)  # where a hidden range begins or ends
        edges = is_edge.sum(1)
        if (edges > 4).any():
            key = int((edges > 4).argmax())
            raise ValueError(
                f"column {key} of mask, in sequence {sequence} and head {head}, hides {edges[key] // 2} separate "
                "ranges of queries; a ColumnMask holds at most 2, so pass the dense mask itself"
            )
        key_of, row = np.nonzero(is_edge)
        # A lone range is the second unless it starts at the top, so that neighbouring keys agree and tiles are skipped.
        first_entry = np.where((edges == 2) & ~is_edge[:, 0], 2, 0) - (np.cumsum(edges) - edges)
        ranges[sequence, head, key_of, first_entry[key_of] + np.arange(len(row))] = np.where(
            row == q_len, MAX_LENGTH, row
        )
    return ranges
