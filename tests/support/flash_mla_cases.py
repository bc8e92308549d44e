"""Inputs of FlashMLA's calls, with the results that its description gives. What must not be read holds NaN."""

import numpy as np

from tests.support import oracle, packed_rows
from tests.support.arrays import random
from tests.support.oracle import BF16

BAD_PAGE = 2147480000


def attend(q, k, v, dtype, sinks=None, **keywords):
    """One sequence by FlashMLA's conventions: out exactly, out as plain code in `dtype` gives it, and the LSE."""
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    (exact, lse), (plain, _) = (oracle.attend(q, k, v, weights, **keywords) for weights in (None, dtype))
    lse = np.where(lse == -np.inf, np.inf, lse)
    with np.errstate(all="ignore"):
        kept = 1 if sinks is None else np.nan_to_num(1 / (1 + np.exp(sinks - lse)))[..., None]
    return exact * kept, (plain * kept).astype(dtype), lse


def assert_results(out, lse, sequences):
    """`sequences` holds what `attend` gave for each. `lse` is in the order of `out`."""
    exact, plain, exact_lse = (np.stack(results) for results in zip(*sequences, strict=True))
    assert out.dtype == plain.dtype
    oracle.assert_as_good_as_plain(out, exact, plain)
    oracle.assert_lse_close(lse, exact_lse)


class Dense:
    def __init__(self, lengths=(70, 1, 0, 300), q_len=2, heads=(5, 1), dtypes=(BF16, BF16), dim=576, block_size=64):
        self.rng = rng = np.random.default_rng(len(lengths))
        counts = [-(-length // block_size) for length in lengths]
        pages = iter(rng.permutation(sum(counts) + 1))
        self.lengths, self.table = np.int32(lengths), np.full((len(lengths), max(counts) + 1), BAD_PAGE, np.int32)
        for row, count in zip(self.table, counts, strict=True):
            row[:count] = [next(pages) for _ in range(count)]
        self.places = [
            (row[np.arange(length) // block_size], np.arange(length) % block_size)
            for row, length in zip(self.table, lengths, strict=True)
        ]
        self.q = random(rng, len(lengths), q_len, heads[0], dim, dtype=dtypes[0])
        self.cache = self.new_cache((sum(counts) + 1, block_size, heads[1], dim), dtypes[1])

    def new_cache(self, shape, dtype):
        cache = np.full(shape, np.nan).astype(dtype)
        for place in self.places:
            cache[place] = random(self.rng, *cache[place].shape, dtype=dtype)
        return cache

    @property
    def q_halves(self):
        """With strides of their own: q_nope is heads-first, and q_pe a slice."""
        return np.ascontiguousarray(self.q[..., :512].transpose(2, 0, 1, 3)).transpose(1, 2, 0, 3), self.q[..., 512:]

    def check(self, results, v_dim=512, values=None, q_scale=1, k_scale=1, causal=False, **keywords):
        q, k = self.q.astype(np.float64) * q_scale, self.cache.astype(np.float64) * k_scale
        v = k[..., :v_dim] if values is None else values.astype(np.float64) * k_scale
        dtype = BF16 if self.q.itemsize == 1 else self.q.dtype
        expected = [
            attend(rows, k[place], v[place], dtype, causal=causal, **keywords)
            for rows, place in zip(q, self.places, strict=True)
        ]
        out, lse = results
        assert_results(out, lse.swapaxes(1, 2), expected)


def random_indices(rng, shape, usable, end):
    """Repeats, and entries out of range anywhere. The second token of all lists no key."""
    indices = np.where(rng.random(shape) < 0.8, rng.choice(usable, shape), rng.choice([-1, -9, end, BAD_PAGE], shape))
    indices.reshape(-1, shape[-1])[1] = -1
    return indices.astype(np.int32)


def listed(keys, indices, length=None):
    used = indices[:length]
    return keys[used[(used >= 0) & (used < len(keys))]]


class Pool:
    """Packed tokens with padding between pages, of which a third hold NaN, and lists [B, Sq, topk] of the others."""

    def __init__(self, dim, block_size, shape, lengths=None, dtype=oracle.E4M3, pages=4):
        rng, kv_format = np.random.default_rng(block_size), "flashmla_656" if dim == 576 else "flashmla_584"
        padded = np.full((pages, block_size + 2 + block_size % 2, 1, packed_rows.ROW_BYTES[kv_format]), 0xFF, np.uint8)
        cache, slots = padded[:, :block_size], pages * block_size
        usable, self.keys = rng.permutation(slots)[slots // 3 :], np.full((slots, dim), np.nan)
        for slot in usable:
            token = rng.normal(size=dim) * np.repeat(rng.uniform(0.1, 1.5, dim // 64), 64)
            self.keys[slot] = packed_rows.store(cache, slot, 0, token, kv_format)
        if dim == 576:  # in 2025 a scale was no power of two. With these, x * scale is still exact in bf16
            cache[..., 512:528].view(np.float32)[...] *= 1.5
            self.keys[:, :512] *= 1.5
        self.cache, self.indices = cache.view(dtype), random_indices(rng, shape, usable, slots)
        self.lengths = lengths and np.int32(lengths)
        for rows, length in zip(self.indices, lengths or (), strict=False):
            rows[:, length:] = np.flatnonzero(np.isnan(self.keys[:, 0]))[0]

    def seen_by(self, sequence, token):
        return listed(
            self.keys, self.indices[sequence, token], None if self.lengths is None else self.lengths[sequence]
        )


def check_sparse_decode(results, q, pools, sinks=None, **keywords):
    expected = []
    for sequence, token in np.ndindex(q.shape[:2]):
        k = np.concatenate([pool.seen_by(sequence, token) for pool in pools])[:, None]
        expected.append(attend(q[sequence, token][None], k, k[..., :512], q.dtype, sinks, causal=False, **keywords))
    out, lse = results
    assert (out.shape, lse.shape) == ((*q.shape[:3], 512), (len(q), q.shape[2], q.shape[1]))
    assert_results(out.reshape(-1, 1, *out.shape[2:]), lse.swapaxes(1, 2).reshape(-1, 1, q.shape[2]), expected)
