"""Appending new keys at the end of each sequence, ahead of attention."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from rtc_attn.core.numerics import Array
from rtc_attn.ops.attention.problem import MAX_LENGTH, Attention, Batch, ExtendCache, Packing
from rtc_attn.reference.rope import count_positions, rotated
from rtc_attn.reference.tokens import count_tokens, flattened, locate


def lengths_before(batch: Batch[Array], length: int | None) -> Array:
    if batch.seq_lens is not None:
        return batch.seq_lens.astype(np.int64)
    return np.full(batch.sequences, batch.max_slots if length is None else length, np.int64)


def check_room(lengths: Array, counts: Array, row_slots: int, holder: str) -> None:
    for index in np.flatnonzero(lengths + counts > row_slots)[:1]:
        raise ValueError(
            f"sequence {index} has a length of {lengths[index]} and {counts[index]} new keys; "
            f"its row of {holder} holds at most {row_slots}"
        )


def new_keys_alone(batch: Batch[Array], before: Array, after: Array) -> Batch[Array]:
    """A batch whose queries see the slots from `before` to `after`, and no others."""
    one_query = replace(batch, cu_seqlens_q=None, packing=Packing.batched, q_rows=batch.sequences, q_len=1)
    return replace(one_query, kv_starts=before, seq_lens=after, window=(MAX_LENGTH, MAX_LENGTH), chunk=0)


def extend_cache(problem: ExtendCache[Array]) -> Attention[Array]:
    """Returns the attention that is left to do."""
    attention, batch, new = problem.attention, problem.attention.batch, problem.new
    lengths, q = lengths_before(batch, problem.length), attention.q.values
    if new:
        k, starts = new.k, lengths if new.starts is None else new.starts
        if new.rotation:
            k = rotated(k, new.rotation, count_positions(new.tokens, starts))
            q = rotated(q, new.rotation, count_positions(problem.query_tokens, starts, new.queries_advance))
        sequence, index = locate(new.tokens)
        page, offset = sequence if batch.cache_rows is None else batch.cache_rows[sequence], lengths[sequence] + index
        if attention.block_table is not None:
            entry, offset = np.divmod(offset, attention.k.values.shape[1])
            page = attention.block_table[page, entry]
        for cache, source in ((attention.k, k), (attention.v, new.v)):
            cache.values[page, offset] = flattened(source)[: len(sequence)]
        lengths = lengths + count_tokens(new.tokens)
    return replace(attention, batch=replace(batch, seq_lens=lengths), q=replace(attention.q, values=q))
