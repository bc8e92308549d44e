"""Attention in float64."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rtc_attn.core.numerics import Array, to_real, to_stored
from rtc_attn.core.nvfp4 import read_rows
from rtc_attn.ops.attention.batch import SequenceKeys, live_sequences
from rtc_attn.ops.attention.dropout import dropout_factors
from rtc_attn.ops.attention.problem import MASK_BLOCK, AnyAttention, Attention, ColumnRanges, Packing, Scaled
from rtc_attn.ops.attention.variant.evaluation import apply_variant
from rtc_attn.ops.kv_cache.offsets import multiples_in
from rtc_attn.ops.merge_states import LseForm, in_form, merge_stacked, of_one_key, softmax

MAX_SCORES = 1 << 24  # held at a time

Index = tuple[Any, ...]
# From a sequence's number, an index into q and (pages, offsets, KV head): the real q [tokens, heads, D], k and v.
Operands = Callable[[int, Index, Index], tuple[Array, Array, Array]]


class RowResults:
    """The results of all query rows in float64, before sinks. They start as those of a row that sees no key."""

    def __init__(self, problem: AnyAttention[Array]) -> None:
        self.problem = problem
        self.out: Array = np.zeros(problem.out.shape)
        self.denominators = of_one_key(np.full(self.out.shape[:-1], -np.inf))
        self.is_stored = np.full(len(self.out), problem.batch.packing is not Packing.short_sequences)

    @property
    def max_logits(self) -> Array:
        return self.denominators[..., 0]

    def attend(self, index: Index, logits: Array, v: Array, kept: Array | None = None) -> None:
        """`index` picks the rows from [q_rows, q_len, Hq]. `kept` holds dropout's factors."""
        probs, self.denominators[index] = softmax(logits)
        self.out[index] = (probs if kept is None else probs * kept) @ v

    def store(self) -> None:
        problem, out, denominators = self.problem, self.out, self.denominators
        if problem.sinks is not None:
            sinks = np.minimum(to_real(problem.sinks), np.finfo(np.float64).max)  # +inf takes all the weight
            sink_states = of_one_key(np.broadcast_to(sinks, out.shape[:-1]))
            out, denominators = merge_stacked(
                np.stack([out, np.zeros_like(out)]), np.stack([denominators, sink_states])
            )
        problem.out[self.is_stored] = to_stored(out[self.is_stored] / problem.out_scale, problem.out.dtype)
        if problem.lse is not None:
            lse = in_form(self.denominators if problem.lse_form is LseForm.bare else denominators, problem.lse_form)
            problem.lse[self.is_stored] = lse[self.is_stored]


def reference_attention(problem: Attention[Array]) -> None:
    def operands(sequence: int, queries: Index, slots: Index) -> tuple[Array, Array, Array]:
        q = dequantized(problem.q, queries, sequence, slots[2])
        k, v = (dequantized(cache, slots, sequence, slots[2]) for cache in (problem.k, problem.v))
        if problem.k_offsets is not None and problem.block_table is not None and problem.k.per_token is not None:
            offset = to_real(problem.k_offsets[problem.block_table[sequence, 0], 0, slots[2]])
            k = k + multiples_in(problem.k.per_token[slots]) * offset
        if problem.value_q is not None:
            q, k = np.concatenate([q, to_real(problem.value_q[queries])], -1), np.hstack([k, v])
        return q, k, v

    attend_batch(problem, problem.k.values.shape, operands).store()


def dequantized(stored: Scaled[Array], index: Index, sequence: int, kv_head: int) -> Array:
    shared = stored.per_sequence
    values = to_real(read_rows(stored.values, index))
    values = values * (shared[sequence, kv_head] if isinstance(shared, np.ndarray) else shared)
    return np.asarray(values if stored.per_token is None else values * stored.per_token[index])


def attend_batch(problem: AnyAttention[Array], cache_shape: tuple[int, ...], operands: Operands) -> RowResults:
    rows = RowResults(problem)
    _, block_size, kv_heads, _ = cache_shape
    group, dropout = problem.out.shape[2] // kv_heads, problem.dropout if isinstance(problem, Attention) else None
    for sequence in live_sequences(problem.batch):
        rows.is_stored[sequence.q_rows] = True
        keys = np.arange(sequence.keys.start, sequence.keys.stop)
        pages, offsets = np.full_like(keys, sequence.cache_row), sequence.first_slot + keys
        if problem.block_table is not None:
            entries, offsets = np.divmod(offsets, block_size)
            pages = problem.block_table[sequence.cache_row, entries]
        row, token = query_rows(problem, sequence)

        for kv_head in range(kv_heads):
            heads = slice(kv_head * group, (kv_head + 1) * group)
            q, k, v = operands(sequence.index, (row, token, heads), (pages, offsets, kv_head))
            for tokens in token_chunks(sequence, group):
                logits, _ = logits_of(problem, sequence, q[tokens] @ k.T, tokens, heads, keys)
                kept = dropout_factors(dropout, sequence.index, np.r_[heads], np.r_[tokens], keys) if dropout else None
                rows.attend((row[tokens], token[tokens], heads), logits, v, kept)
    return rows


def query_rows(problem: AnyAttention[Array], sequence: SequenceKeys) -> tuple[Array, Array]:
    """Where each of a sequence's tokens lies in [q_rows, q_len]."""
    row, token = np.divmod(np.arange(sequence.q_len), problem.out.shape[1])
    return row + sequence.q_rows.start, token


def token_chunks(sequence: SequenceKeys, heads: int) -> list[slice]:
    step = max(1, MAX_SCORES // (heads * max(1, len(sequence.keys))))
    return [slice(first, min(first + step, sequence.q_len)) for first in range(0, sequence.q_len, step)]


def capped(scores: Array, softcap: float) -> Array:
    return softcap * np.tanh(scores / softcap) if softcap else scores


def columns_allow(mask: ColumnRanges[Array], sequence: int, heads: Array, tokens: Array, keys: Array) -> Array:
    """[tokens, heads, keys], where `heads` are those of the mask."""
    where, rows = (sequence % mask.sequences, heads[:, None]), tokens[:, None, None]
    allowed = np.ones((len(tokens), len(heads), len(keys)), bool)
    for begin, end in mask.hidden:
        is_before = begin is not None and rows < begin[(*where, keys)]
        allowed &= is_before | (end is not None and rows >= end[(*where, keys)])
    if mask.blocks is not None:
        allowed &= mask.blocks[(*where, rows // MASK_BLOCK, keys // MASK_BLOCK)] != 0
    return allowed


def logits_of(
    problem: AnyAttention[Array],
    sequence: SequenceKeys,
    dots: Array,
    tokens: slice,
    heads: slice,
    keys: Array,
    with_slope: bool = False,
) -> tuple[Array, Array | float]:
    """From dot products [tokens, heads, keys] to logits, with -inf for hidden keys, and their slope in the scores."""
    first = sequence.length - sequence.q_len
    depth, key_position = np.arange(sequence.q_len), keys
    allowed: Any = True
    if problem.tree_mask is not None:
        tree, node = problem.tree_mask[sequence.index], np.maximum(keys - first, 0)
        depth = np.maximum(tree.sum(axis=1) - 1, 0)
        key_position = np.where(keys < first, keys, first + depth[node])
        allowed = (keys < first) | tree[tokens][:, None, node]
    position = first + depth[tokens, None, None]

    s = problem.scale * dots
    if problem.alibi_slopes is not None:
        s -= to_real(problem.alibi_slopes[sequence.index])[heads, None] * np.abs(position - key_position)
    s = capped(s, problem.softcap)
    slope = 1 - (s / problem.softcap) ** 2 if problem.softcap else 1.0
    if isinstance(problem, Attention) and problem.variant:
        where = {"batch": sequence.index, "head": np.r_[heads][:, None], "q_pos": position, "k_pos": key_position}
        s, variant_slope, is_kept = apply_variant(problem.variant, with_slope, score=s, **where)
        slope, allowed = slope * variant_slope, allowed & is_kept

    def per_score(dense: Array) -> Array:
        rows = dense[sequence.index, heads, tokens].swapaxes(0, 1)
        return rows if rows.shape[-1] == 1 else rows[..., keys]

    if problem.bias is not None:
        s += to_real(per_score(problem.bias))
    if problem.mask is not None:
        allowed = allowed & per_score(problem.mask)
    if isinstance(problem, Attention) and (mask := problem.column_mask):
        mask_heads = np.r_[heads] * mask.heads // problem.out.shape[2]
        allowed = allowed & columns_allow(mask, sequence.index, mask_heads, np.r_[tokens], keys)

    (left, right), chunk = problem.batch.window, problem.batch.chunk
    visible = allowed & (key_position >= position - left) & (key_position <= position + right)
    if chunk:
        visible &= key_position // chunk == position // chunk
    return np.where(visible, s, -np.inf), slope
