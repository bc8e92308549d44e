"""What the tests of FlashAttention's calls share: its formula for one sequence, and hostile inputs for its cache."""

import zlib
from dataclasses import dataclass, field

import numpy as np

from rtc_attn.compat.flash_attn import flash_attn_with_kvcache
from tests.support import oracle, plain_rope
from tests.support.arrays import junk, random
from tests.support.oracle import BF16, E4M3

HEADS, KV_HEADS, HEAD_DIM = 8, 2, 64  # one shape, because each costs the emulator a build
PAGE, CAPACITY = 16, 96


STARTS_Q, STARTS_K = np.array([0, 20, 20, 25, 31], np.int32), np.array([0, 70, 75, 75, 78], np.int32)


def qkv(q_rows, k_rows, dtype=BF16, v_dim=HEAD_DIM):
    shapes = ((*q_rows, HEADS, HEAD_DIM), (*k_rows, KV_HEADS, HEAD_DIM), (*k_rows, KV_HEADS, v_dim))
    return [random(np.random.default_rng(n), *shape, dtype=dtype) for n, shape in enumerate(shapes)]


BATCHED, PACKED = qkv((2, 3), (2, 5)), (*qkv((31,), (78,)), STARTS_Q, STARTS_K, 20, 70)


def partials():
    rng = np.random.default_rng(0)
    outs, lses = random(rng, 9, 2, 5, 3, 40, dtype=np.float32), random(rng, 9, 2, 3, 5, dtype=np.float32).swapaxes(2, 3)
    lses[4:, 0] = lses[:, 1, 2] = -np.inf
    outs[lses == -np.inf] = np.nan
    return outs, lses


def list_as_tuple(function, *arguments, **keywords):
    """For a call that returns a list, as upstream's does. A back end fetches only tuples."""
    results = function(*arguments, **keywords)
    assert type(results) is list
    return tuple(results)


def descales(rng, count):
    """Strided, as upstream's tests pass them."""
    return {f"{name}_descale": rng.uniform(0.3, 1.5, (KV_HEADS, count)).astype(np.float32).T for name in "qkv"}


def assert_sequence(out, lse, q, k, v, qv, sequence, keywords):
    """One sequence's out [Sq, Hq, Dv] and lse [Hq, Sq], against what upstream's keywords mean."""
    dtype, get = q.dtype, keywords.get
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    if dtype == E4M3:
        q_factor, k_factor, v_factor = (get(f"{name}_descale")[sequence, :, None] for name in "qkv")
        q, k, v = q * np.repeat(q_factor, HEADS // KV_HEADS, axis=0), k * k_factor, v * v_factor
    if qv is not None:
        q, k = np.concatenate([q, qv.astype(np.float64)], -1), np.concatenate([k, v], -1)
    meaning = {
        "scale": get("softmax_scale", q.shape[-1] ** -0.5),
        "causal": get("causal", False),
        "window": [max(side, -1) for side in get("window_size", (-1, -1))],
        "chunk": max(get("attention_chunk", 0), 0),
        "softcap": max(get("softcap", 0), 0),
        "alibi_slopes": get("alibi_slopes")[sequence] if "alibi_slopes" in keywords else None,
    }
    exact, exact_lse = oracle.attend(q, k, v, **meaning)
    assert out.dtype == (BF16 if dtype == E4M3 else dtype)
    oracle.assert_as_good_as_plain(out, exact, oracle.rounded(oracle.attend(q, k, v, dtype, **meaning)[0], out.dtype))
    if dtype == E4M3:  # Hopper sums FP8 products in about 14 bits
        np.testing.assert_allclose(lse.T, exact_lse, rtol=0, atol=2e-3, equal_nan=False)
    else:
        oracle.assert_lse_close(lse.T, exact_lse)


def assert_masked(out, lse, q, k, v, visible, **keywords):
    """`visible` is [B, Hm, Sq, Sk], or broadcasts to that."""
    visible = np.broadcast_to(visible, np.broadcast_shapes(visible.shape, (len(q), 1, 1, 1)))
    assert (out.dtype, lse.shape) == (q.dtype, (len(q), HEADS, q.shape[1]))
    for b, mask in enumerate(visible.repeat(HEADS // visible.shape[1], 1)):
        arrays, meaning = [x[b].astype(np.float64) for x in (q, k, v)], {"mask": mask, "causal": False, **keywords}
        exact, exact_lse = oracle.attend(*arrays, **meaning)
        oracle.assert_as_good_as_plain(out[b], exact, oracle.attend(*arrays, q.dtype, **meaning)[0].astype(q.dtype))
        oracle.assert_lse_close(lse[b].T, exact_lse)


@dataclass(frozen=True)
class Step:
    """A call of flash_attn_with_kvcache on three sequences."""

    name: str
    lengths: tuple | int | None = (70, 0, 31)
    q_len: int | tuple = 1  # a tuple packs q
    new: int | tuple | None = None  # a tuple packs k and v
    paged: bool = False
    rows: tuple | None = None
    padding: tuple | None = None
    rotary: int = 0  # channels
    rotary_starts: tuple | None = None
    queries_advance: bool = True  # what the options are expected to mean
    dtype: np.dtype = BF16
    v_dim: int = HEAD_DIM
    has_qv: bool = False
    options: dict = field(default_factory=dict)


def _tokens(rng, counts, *shape, dtype):
    """An array, its cu_seqlens, and each sequence's index into it. A packed one ends in a row of no sequence."""
    if isinstance(counts, int):
        return random(rng, 3, counts, *shape, dtype=dtype), None, range(3)
    starts = np.cumsum([0, *counts], dtype=np.int32)
    x = np.concatenate([random(rng, starts[-1], *shape, dtype=dtype), junk((1, *shape), dtype)])
    return x, starts, [slice(*starts[b : b + 2]) for b in range(3)]


class StepInputs:
    """Pages are shuffled, and every slot that holds no key of a sequence is NaN."""

    def __init__(self, step):
        rng, dtype = np.random.default_rng(zlib.crc32(step.name.encode())), step.dtype
        self.step, self.rows = step, step.rows or range(3)
        self.lengths = np.broadcast_to(CAPACITY if step.lengths is None else step.lengths, 3)
        self.padding, row_count = step.padding or (0, 0, 0), 5 if step.rows else 3
        self.table = rng.permutation(row_count * CAPACITY // PAGE).astype(np.int32).reshape(row_count, -1)
        cache_shape = (self.table.size, PAGE) if step.paged else (row_count, CAPACITY)

        given = {name: junk((*cache_shape, KV_HEADS, d), dtype) for name, d in (("k", HEAD_DIM), ("v", step.v_dim))}
        for cache in given.values():
            for b in range(3):
                slots = self.slots(b, self.padding[b], self.lengths[b])
                cache[slots] = random(rng, *cache[slots].shape, dtype=dtype)
        given = {f"{name}_cache": cache for name, cache in given.items()}
        given["q"], given["cu_seqlens_q"], self.q_parts = _tokens(rng, step.q_len, HEADS, HEAD_DIM, dtype=dtype)
        if isinstance(step.q_len, tuple):
            given["max_seqlen_q"] = max(step.q_len)
        if step.has_qv:
            given["qv"] = _tokens(rng, step.q_len, HEADS, step.v_dim, dtype=dtype)[0]
        if step.new is not None:
            given["k"], given["cu_seqlens_k_new"], self.new_parts = _tokens(
                rng, step.new, KV_HEADS, HEAD_DIM, dtype=dtype
            )
            given["v"] = _tokens(rng, step.new, KV_HEADS, step.v_dim, dtype=dtype)[0]
        if step.rotary:
            given["rotary_cos"], given["rotary_sin"] = plain_rope.tables(CAPACITY, step.rotary, dtype)
        if step.paged:
            given["page_table"] = np.full_like(self.table, -1)
            for row, end in zip(self.rows, self.lengths + (step.new or 0), strict=True):
                given["page_table"][row, : -(-end // PAGE)] = self.table[row, : -(-end // PAGE)]
        for name, values in (
            ("cache_seqlens", step.lengths),
            ("cache_batch_idx", step.rows),
            ("cache_leftpad", step.padding),
            ("rotary_seqlens", step.rotary_starts),
        ):
            given[name] = np.array(values, np.int32) if isinstance(values, tuple) else values
        self.given = given | (descales(rng, 3) if dtype == E4M3 else {}) | step.options

    def slots(self, sequence, begin, end):
        """An index into the caches."""
        row, positions = self.rows[sequence], np.arange(begin, end)
        return (self.table[row, positions // PAGE], positions % PAGE) if self.step.paged else (row, positions)

    def run(self, backend, **changes):
        """out, lse, and the caches afterwards."""
        before = self.given | changes
        given = {name: backend.put(x) for name, x in before.items()}
        out, lse, _, _ = flash_attn_with_kvcache(**given, return_softmax_lse=True)
        for name in ("q", "k", "cache_seqlens"):
            if isinstance(before.get(name), np.ndarray):
                oracle.assert_same_bits(backend.get(given[name]), before[name])
        return [backend.get(x) for x in (out, lse, given["k_cache"], given["v_cache"])]

    def check(self, out, lse, k_cache, v_cache, sequences=range(3)):
        """The results of `sequences` are right, and nothing but their new keys has changed in the caches."""
        step, given = self.step, self.given
        expected_k, expected_v = given["k_cache"].copy(), given["v_cache"].copy()
        for b in sequences:
            part, end = self.q_parts[b], self.lengths[b]
            q, start = given["q"][part], (step.rotary_starts or self.lengths)[b]
            if step.new is not None:
                k, v = (given[name][self.new_parts[b]] for name in "kv")
                slots, end = self.slots(b, end, end + len(k)), end + len(k)
                if step.rotary:
                    plain_rope.assert_rounded_once(k_cache[slots], self.rotate(k, start + np.arange(len(k))))
                    q = oracle.rounded(self.rotate(q, start + np.arange(len(q)) * step.queries_advance), q.dtype)
                expected_k[slots], expected_v[slots] = k_cache[slots] if step.rotary else k, v
            keys, qv = self.slots(b, self.padding[b], end), given["qv"][part] if step.has_qv else None
            own_lse = lse[:, part] if isinstance(part, slice) else lse[part]
            assert_sequence(out[part], own_lse, q, expected_k[keys], expected_v[keys], qv, b, given)
        oracle.assert_same_bits(k_cache, expected_k)
        oracle.assert_same_bits(v_cache, expected_v)

    def rotate(self, x, positions):
        cos, sin, interleaved = (self.given.get(f"rotary_{name}", True) for name in ("cos", "sin", "interleaved"))
        return plain_rope.rotate(x, cos, sin, positions, interleaved)
