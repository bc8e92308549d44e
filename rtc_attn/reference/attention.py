"""Attention in float64."""

from __future__ import annotations

from typing import Any

import numpy as np

from rtc_attn.problems import Attention, MergeStates, Packing, Scaled
from rtc_attn.reference.numbers import Array, decode, encode
from rtc_attn.reference.sequences import Sequence, sequences

MAX_SCORES = 1 << 24  # held at a time


def softmax(logits: Array) -> tuple[Array, Array]:
    """The weights along the last axis, and the LSE. A row of -inf gives zeros and -inf."""
    top = np.max(logits, axis=-1, keepdims=True, initial=-np.inf)
    top[np.isneginf(top)] = 0
    weights = np.exp(logits - top)
    total = weights.sum(axis=-1, keepdims=True)
    return weights / np.where(total == 0, 1, total), (top + np.log(total))[..., 0]


def merge(outs: Array, lses: Array) -> tuple[Array, Array]:
    """Merge states that are stacked on axis 0."""
    weights, lse = softmax(np.moveaxis(lses, 0, -1))
    kept = np.where(np.isneginf(lses)[..., None], 0, outs)
    return np.einsum("...n,n...d->...d", weights, kept), lse


def merge_states(problem: MergeStates[Array]) -> None:
    out, lse = merge(decode(np.concatenate(problem.outs)), decode(np.concatenate(problem.lses)))
    problem.out[...] = encode(out, problem.out.dtype)
    problem.lse[...] = lse


def attention(problem: Attention[Array]) -> None:
    out: Array = np.zeros(problem.out.shape)
    lse = np.full(out.shape[:-1], -np.inf)
    is_stored = np.full(len(out), problem.batch.packing is not Packing.short_sequences)
    for sequence in sequences(problem.batch):
        rows = sequence.q_rows
        is_stored[rows] = True
        _attend(problem, sequence, out[rows].reshape(-1, *out.shape[2:]), lse[rows].reshape(-1, out.shape[2]))
    if problem.sinks is not None:
        sinks = np.broadcast_to(decode(problem.sinks), lse.shape)
        out, lse = merge(np.stack([out, np.zeros_like(out)]), np.stack([lse, sinks]))
    problem.out[is_stored] = encode(out[is_stored] / problem.out_scale, problem.out.dtype)
    if problem.lse is not None:
        problem.lse[is_stored] = lse[is_stored]


def _real(stored: Scaled[Array], index: tuple[Any, ...], sequence: int, kv_head: int) -> Array:
    shared = stored.per_sequence
    real = decode(stored.values[index]) * (shared[sequence, kv_head] if isinstance(shared, np.ndarray) else shared)
    return np.asarray(real if stored.per_token is None else real * stored.per_token[index])


def _attend(problem: Attention[Array], sequence: Sequence, out: Array, lse: Array) -> None:
    """Fill in one sequence's out [Sq, Hq, Dv] and lse [Sq, Hq]."""
    _, block_size, kv_heads, _ = problem.k.values.shape
    group = out.shape[1] // kv_heads
    keys = np.arange(sequence.keys.start, sequence.keys.stop)
    pages, offsets = np.full_like(keys, sequence.cache_row), sequence.first_slot + keys
    if problem.block_table is not None:
        entries, offsets = np.divmod(offsets, block_size)
        pages = problem.block_table[sequence.cache_row, entries]
    step = max(1, MAX_SCORES // (group * max(1, len(keys))))

    for kv_head in range(kv_heads):
        heads = slice(kv_head * group, (kv_head + 1) * group)
        q = _real(problem.q, (sequence.q_rows, slice(None), heads), sequence.index, kv_head)
        k, v = (_real(cache, (pages, offsets, kv_head), sequence.index, kv_head) for cache in (problem.k, problem.v))
        if problem.value_q is not None:
            q, k = np.concatenate([q, decode(problem.value_q[sequence.q_rows, :, heads])], -1), np.hstack([k, v])
        for first in range(0, sequence.q_len, step):
            tokens = slice(first, min(first + step, sequence.q_len))
            dots = q.reshape(-1, *q.shape[2:])[tokens] @ k.T
            weights, lse[tokens, heads] = softmax(_logits(problem, sequence, dots, tokens, heads, keys))
            out[tokens, heads] = weights @ v


def _logits(
    problem: Attention[Array], sequence: Sequence, dots: Array, tokens: slice, heads: slice, keys: Array
) -> Array:
    """From dot products [tokens, heads, keys] to logits, with -inf for hidden keys."""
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
        s -= decode(problem.alibi_slopes)[heads, None] * np.abs(position - key_position)
    if problem.softcap:
        s = problem.softcap * np.tanh(s / problem.softcap)

    def per_score(dense: Array) -> Array:
        rows = dense[sequence.index, heads, tokens].swapaxes(0, 1)
        return rows if rows.shape[-1] == 1 else rows[..., keys]

    if problem.bias is not None:
        s += decode(per_score(problem.bias))
    if problem.mask is not None:
        allowed = allowed & per_score(problem.mask)

    (left, right), chunk = problem.batch.window, problem.batch.chunk
    visible = allowed & (key_position >= position - left) & (key_position <= position + right)
    if chunk:
        visible &= key_position // chunk == position // chunk
    return np.where(visible, s, -np.inf)
