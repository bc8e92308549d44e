"""Which keys each query sees: the keywords that decide it, and what the lengths and tables then mean."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rtc_attn.core.arguments import Arguments, check_flag, check_integer, check_shape
from rtc_attn.core.dtypes import INDICES
from rtc_attn.core.limits import MAX_LENGTH, MAX_PAGES, check_limit
from rtc_attn.core.numerics import Array
from rtc_attn.core.views import View
from rtc_attn.ops.attention.problem import Batch, Packing
from rtc_attn.ops.varlen import check_starts


def check_batch(
    args: Arguments,
    sequences: int,
    counted_by: str,
    q_rows: int,
    q_len: int,
    causal: object,
    window: object,
    chunk: object,
) -> Batch[View]:
    """`counted_by` names the argument that `sequences` was read from. `q_rows` is the first size of q."""

    def per_sequence(name: str) -> View | None:
        view = args.optional(name, INDICES, "[B]")
        return view and check_shape(view, (sequences,), f"to match {counted_by}")

    def starts(name: str) -> View | None:
        view = args.optional(name, INDICES, "[B + 1]")
        return view and check_shape(view, (sequences + 1,), f"for the {sequences} sequences of {counted_by}")

    cu_seqlens_q = starts("cu_seqlens_q")
    for size in (sequences, q_rows, q_len):
        check_limit("the batch", size, "sequences or tokens")

    left, right = check_window(window)
    return Batch(
        sequences=sequences,
        seq_lens=per_sequence("seq_lens"),
        kv_starts=per_sequence("kv_starts"),
        cu_seqlens_q=cu_seqlens_q,
        packing=Packing.varlen if cu_seqlens_q else Packing.batched,
        q_rows=q_rows,
        q_len=q_len,
        window=(left, 0 if check_flag("causal", causal) and "tree_mask" not in args.given else right),
        chunk=0 if chunk is None else min(check_integer("chunk", chunk, 1), MAX_LENGTH),
        seq_lens_q=per_sequence("seq_lens_q"),
        cu_seqlens_k=starts("cu_seqlens_k"),
        cache_rows=per_sequence("cache_rows"),
    )


def check_paged_batch(
    args: Arguments, q: View, cache: View, causal: object, window: object, chunk: object
) -> tuple[Batch[View], View]:
    """The batch that "seq_lens" and "block_table" lay over a cache [pages, block_size, ...], and that table."""
    seq_lens = args.array("seq_lens", INDICES, "[B]")
    if "cu_seqlens_q" not in args.given:
        check_shape(seq_lens, q.shape[:1], f"to match {q.name}")
    q_len = q.shape[1] if q.ndim == 4 else 1
    batch = check_batch(args, seq_lens.shape[0], seq_lens.name, q.shape[0], q_len, causal, window, chunk)

    table = args.array("block_table", INDICES, "[B, max_pages]")
    if batch.cache_rows is None:
        check_shape(table, (batch.sequences, table.shape[1]), f"to match {seq_lens.name}")
    pages, block_size = cache.shape[:2]
    check_limit(cache.name, pages, "pages", MAX_PAGES)
    max_slots = min(table.shape[1] * block_size, MAX_LENGTH) if pages else 0
    return replace(batch, max_slots=max_slots, cache_row_count=min(table.shape[0], MAX_LENGTH)), table


def check_window(window: object) -> list[int]:
    if window is None:
        return [MAX_LENGTH, MAX_LENGTH]
    if not isinstance(window, tuple) or len(window) != 2:
        raise TypeError(
            f"window is {window!r}; it needs a pair (left, right), such as (1023, 0) for the last 1024 keys"
        )
    sides = (-1 if side is None else check_integer("a side of window", side, -1) for side in window)
    return [MAX_LENGTH if side == -1 else min(side, MAX_LENGTH) for side in sides]


@dataclass(frozen=True)
class SequenceKeys:
    index: int
    q_rows: slice
    q_len: int
    cache_row: int
    first_slot: int  # of key 0, along that row
    length: int  # from there on
    keys: range  # those that some query may see


def _query_starts(batch: Batch[Array]) -> Array:
    return np.arange(batch.sequences + 1) if batch.cu_seqlens_q is None else batch.cu_seqlens_q.astype(np.int64)


def _capacities(batch: Batch[Array]) -> Array:
    """The slots that each sequence has for its keys."""
    if batch.cu_seqlens_k is None:
        return np.full(batch.sequences, batch.max_slots)
    return np.diff(batch.cu_seqlens_k.astype(np.int64))


def live_sequences(batch: Batch[Array]) -> Iterator[SequenceKeys]:
    """The sequences that have queries to compute."""
    starts = _query_starts(batch).tolist()
    for index, slots in enumerate((_capacities(batch) if batch.seq_lens is None else batch.seq_lens).tolist()):
        rows = slice(starts[index], starts[index + 1])
        owned = (rows.stop - rows.start) * batch.q_len
        q_len = owned if batch.seq_lens_q is None else int(batch.seq_lens_q[index])
        if q_len == 0 or (batch.packing is Packing.short_sequences and owned > batch.q_len):
            continue
        padding = 0 if batch.kv_starts is None else min(int(batch.kv_starts[index]), slots)
        cache_row, first_slot = index if batch.cache_rows is None else int(batch.cache_rows[index]), padding
        if batch.cu_seqlens_k is not None:
            cache_row, first_slot = 0, int(batch.cu_seqlens_k[index]) + padding
        length = slots - padding
        first = length - q_len
        begin = max(0, first - batch.window[0], first // batch.chunk * batch.chunk if batch.chunk else 0)
        yield SequenceKeys(index, rows, q_len, cache_row, first_slot, length, range(begin, length))


class QueryToken(NamedTuple):
    number: int  # among its sequence's queries
    position: int  # among its keys
    place: tuple[int, int]  # in [q_rows, q_len]


def query_tokens(batch: Batch[Array], sequence: SequenceKeys) -> Iterator[QueryToken]:
    for number in range(sequence.q_len):
        row, column = divmod(number, batch.q_len)
        yield QueryToken(number, sequence.length - sequence.q_len + number, (sequence.q_rows.start + row, column))


def check_lengths(batch: Batch[Array], holder: str = "block_table") -> None:
    """`holder` names the array whose rows have room for a sequence's keys."""
    check_starts(batch.cu_seqlens_q, "cu_seqlens_q", batch.q_rows, batch.packing is Packing.short_sequences)
    check_starts(batch.cu_seqlens_k, "cu_seqlens_k", batch.max_slots)
    limits = (
        ("a length", batch.seq_lens, _capacities(batch), f"its part of {holder} holds"),
        ("a left padding", batch.kv_starts, np.iinfo(np.int64).max, "it needs"),
        ("a query length", batch.seq_lens_q, np.diff(_query_starts(batch)) * batch.q_len, "its part of q holds"),
        ("a cache row", batch.cache_rows, batch.cache_row_count - 1, f"the rows of {holder} count to"),
    )
    for what, values, limit, why in limits:
        if values is not None:
            most = np.broadcast_to(limit, values.shape)
            for index in np.flatnonzero((values < 0) | (values > most))[:1]:
                need = "it needs at least 0" if values[index] < 0 else f"{why} at most {most[index]}"
                raise ValueError(f"sequence {index} has {what} of {values[index]}; {need}")
    if batch.max_keys < batch.max_slots:
        for sequence in live_sequences(batch):
            if sequence.length > batch.max_keys:
                raise ValueError(
                    f"sequence {sequence.index} has {sequence.length} keys; bias or mask covers only {batch.max_keys}"
                )


def check_pages(batch: Batch[Array], table: Array, name: str, pages: int, block_size: int) -> None:
    for sequence in live_sequences(batch):
        row, keys = sequence.cache_row, sequence.keys
        if keys:
            first, last = ((sequence.first_slot + key) // block_size for key in (keys[0], keys[-1]))
            used = table[row, first : last + 1]
            for entry in first + np.flatnonzero((used < 0) | (used >= pages))[:1]:
                raise ValueError(
                    f"sequence {sequence.index} has {name}[{row}, {entry}] = {table[row, entry]}; "
                    f"it needs one of the cache's {pages} pages"
                )


def new_keys_alone(batch: Batch[Array], before: Array, after: Array) -> Batch[Array]:
    """A batch whose queries see the slots from `before` to `after`, and no others."""
    one_query = replace(batch, cu_seqlens_q=None, packing=Packing.batched, q_rows=batch.sequences, q_len=1)
    return replace(one_query, kv_starts=before, seq_lens=after, window=(MAX_LENGTH, MAX_LENGTH), chunk=0)
