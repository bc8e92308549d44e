"""Sparse attention in float64."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rtc_attn.core.numerics import Array
from rtc_attn.ops.attention.batch import SequenceKeys, live_sequences, query_tokens
from rtc_attn.ops.attention.problem import Batch
from rtc_attn.ops.attention.reference import RowResults, dequantized, logits_of
from rtc_attn.ops.sparse_attention.problem import SparseAttention


class ListedKeys(NamedTuple):
    sequence: SequenceKeys
    token: int  # in the sequence
    place: tuple[int, int]  # of that token in [q_rows, q_len]
    kv_head: int
    positions: Array  # the listed ones that the token may see


def listed_keys(batch: Batch[Array], indices: Array, index_block: int) -> Iterator[ListedKeys]:
    (left, right), chunk = batch.window, batch.chunk
    for sequence in live_sequences(batch):
        for token, position, place in query_tokens(batch, sequence):
            begin, end = max(position - left, 0), min(position + right + 1, sequence.length)
            if chunk:
                begin, end = max(begin, position - position % chunk), min(end, position - position % chunk + chunk)
            for kv_head, entries in enumerate(indices[place].astype(np.int64)):
                starts = entries[(entries >= 0) & (entries < end)] * index_block
                positions = (starts[:, None] + np.arange(min(index_block, end))).ravel()
                yield ListedKeys(sequence, token, place, kv_head, positions[(positions >= begin) & (positions < end)])


def reference_sparse_attention(problem: SparseAttention[Array]) -> None:
    assert problem.block_table is not None
    rows, (_, block_size, kv_heads, _) = RowResults(problem), problem.k.values.shape
    group = problem.out.shape[2] // kv_heads
    for sequence, token, place, kv_head, keys in listed_keys(problem.batch, problem.indices, problem.index_block):
        heads = slice(kv_head * group, (kv_head + 1) * group)
        slots = problem.block_table[sequence.cache_row, keys // block_size], keys % block_size, kv_head
        q = dequantized(problem.q, (*place, heads), sequence.index, kv_head)
        k, v = (dequantized(cache, slots, sequence.index, kv_head) for cache in (problem.k, problem.v))
        logits, _ = logits_of(problem, sequence, (q @ k.T)[None], slice(token, token + 1), heads, keys)
        rows.attend((*place, heads), logits[0], v)
    rows.store()
