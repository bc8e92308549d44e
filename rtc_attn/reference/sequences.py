"""What the lengths and tables of a batch mean, and whether they are valid."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rtc_attn.problems import Batch, Packing, PlanDecode
from rtc_attn.reference.numbers import Array


@dataclass(frozen=True)
class Sequence:
    index: int
    q_rows: slice
    q_len: int
    padding: int
    length: int  # after the padding
    keys: range  # those that some query may see


def sequences(batch: Batch[Array]) -> Iterator[Sequence]:
    """The sequences that have queries to compute."""
    for index, slots in enumerate(batch.seq_lens.tolist()):
        rows = (index, index + 1) if batch.cu_seqlens_q is None else batch.cu_seqlens_q[index : index + 2].tolist()
        q_len = (rows[1] - rows[0]) * batch.q_len
        if q_len == 0 or (batch.packing is Packing.lone_tokens and q_len != 1):
            continue
        padding = 0 if batch.kv_starts is None else min(int(batch.kv_starts[index]), slots)
        length = slots - padding
        first = length - q_len
        begin = max(0, first - batch.window[0], first // batch.chunk * batch.chunk if batch.chunk else 0)
        yield Sequence(index, slice(*rows), q_len, padding, length, range(begin, length))


def check_lengths(batch: Batch[Array]) -> None:
    for name, values in (("seq_lens", batch.seq_lens), ("kv_starts", batch.kv_starts)):
        if values is not None:
            for index in np.flatnonzero(values < 0)[:1]:
                raise ValueError(f"sequence {index} has {name}[{index}] = {values[index]}; it needs at least 0")
    for index in np.flatnonzero(batch.seq_lens > batch.max_slots)[:1]:
        raise ValueError(
            f"sequence {index} has seq_lens[{index}] = {batch.seq_lens[index]}; "
            f"its row of block_table holds at most {batch.max_slots} keys"
        )
    if batch.cu_seqlens_q is not None:
        starts, stops = batch.cu_seqlens_q[:-1], batch.cu_seqlens_q[1:]
        is_bad = (stops < starts) | (stops > batch.q_rows)
        is_bad[:1] |= starts[:1] < 0 if batch.packing is Packing.lone_tokens else starts[:1] != 0
        for index in np.flatnonzero(is_bad)[:1]:
            raise ValueError(
                f"sequence {index} has the query rows {starts[index]} to {stops[index]}; "
                f"cu_seqlens_q needs to rise from 0 to at most the {batch.q_rows} rows of q"
            )


def check_pages(batch: Batch[Array], table: Array, pages: int, block_size: int) -> None:
    check_lengths(batch)
    for sequence in sequences(batch):
        index, keys = sequence.index, sequence.keys
        if sequence.length > batch.max_keys:
            raise ValueError(f"sequence {index} has {sequence.length} keys; bias covers only {batch.max_keys}")
        if keys:
            first, last = ((sequence.padding + key) // block_size for key in (keys[0], keys[-1]))
            used = table[index, first : last + 1]
            for entry in first + np.flatnonzero((used < 0) | (used >= pages))[:1]:
                raise ValueError(
                    f"sequence {index} has block_table[{index}, {entry}] = {table[index, entry]}; "
                    f"it needs one of the cache's {pages} pages"
                )


def plan_decode(problem: PlanDecode[Array], task_cost: int) -> None:
    """Cut the tiles of all sequences, laid end to end, into parts of equal cost."""
    costs = [task_cost + -(-len(sequence.keys) // problem.tile_keys) for sequence in sequences(problem.batch)]
    starts = np.cumsum([0, *costs])
    part = np.arange(len(problem.cuts))
    quota, spare = divmod(starts[-1], part[-1])
    spent = part * quota + np.minimum(part, spare)
    tasks = np.searchsorted(starts, spent, side="right") - 1
    problem.cuts[:, 0] = tasks
    problem.cuts[:, 1] = np.maximum(spent - starts[tasks] - task_cost, 0)
