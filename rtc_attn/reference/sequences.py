"""What the lengths and tables of a batch mean, and whether they are valid."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rtc_attn.core.numerics import Array
from rtc_attn.ops.attention.problem import Batch, Packing, PlanDecode
from rtc_attn.reference.tokens import check_starts


@dataclass(frozen=True)
class Sequence:
    index: int
    q_rows: slice
    q_len: int
    cache_row: int
    first_slot: int  # of key 0, along that row
    length: int  # from there on
    keys: range  # those that some query may see


def _query_starts(batch: Batch[Array]) -> Array:
    return np.arange(batch.sequences + 1) if batch.cu_seqlens_q is None else batch.cu_seqlens_q.astype(np.int64)


def _room(batch: Batch[Array]) -> Array:
    """The slots that each sequence has for its keys."""
    if batch.cu_seqlens_k is None:
        return np.full(batch.sequences, batch.max_slots)
    return np.diff(batch.cu_seqlens_k.astype(np.int64))


def sequences(batch: Batch[Array]) -> Iterator[Sequence]:
    """The sequences that have queries to compute."""
    starts = _query_starts(batch).tolist()
    for index, slots in enumerate((_room(batch) if batch.seq_lens is None else batch.seq_lens).tolist()):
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
        yield Sequence(index, rows, q_len, cache_row, first_slot, length, range(begin, length))


def check_lengths(batch: Batch[Array], holder: str = "block_table") -> None:
    """`holder` names the array whose rows have room for a sequence's keys."""
    check_starts(batch.cu_seqlens_q, "cu_seqlens_q", batch.q_rows, batch.packing is Packing.short_sequences)
    check_starts(batch.cu_seqlens_k, "cu_seqlens_k", batch.max_slots)
    limits = (
        ("a length", batch.seq_lens, _room(batch), f"its part of {holder} holds"),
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
        for sequence in sequences(batch):
            if sequence.length > batch.max_keys:
                raise ValueError(
                    f"sequence {sequence.index} has {sequence.length} keys; bias or mask covers only {batch.max_keys}"
                )


def check_pages(batch: Batch[Array], table: Array, name: str, pages: int, block_size: int) -> None:
    for sequence in sequences(batch):
        row, keys = sequence.cache_row, sequence.keys
        if keys:
            first, last = ((sequence.first_slot + key) // block_size for key in (keys[0], keys[-1]))
            used = table[row, first : last + 1]
            for entry in first + np.flatnonzero((used < 0) | (used >= pages))[:1]:
                raise ValueError(
                    f"sequence {sequence.index} has {name}[{row}, {entry}] = {table[row, entry]}; "
                    f"it needs one of the cache's {pages} pages"
                )


def plan_decode(problem: PlanDecode[Array]) -> None:
    """Cut the tiles of all sequences, laid end to end, into parts of equal cost."""
    shares = problem.shares
    tiles = [-(-len(sequence.keys) // shares.tile_keys) for sequence in sequences(problem.batch)]
    costs = np.array([*tiles, 0]) + shares.task_cost
    starts = np.cumsum([0, *costs[:-1]])
    total, parts = int(starts[-1]), shares.useful_parts(len(tiles), sum(tiles))
    spent = np.minimum(np.arange(len(problem.cuts)) * total // parts, total)
    tasks = np.searchsorted(starts, spent, side="right") - 1
    into = spent - starts[tasks]
    problem.cuts[:, 0], problem.cuts[:, 1] = tasks, into - into * shares.task_cost // costs[tasks]
