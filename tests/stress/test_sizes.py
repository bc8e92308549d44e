"""Caches of more than 2^32 elements, and ten times the benchmarks' sizes.

On a GPU these take up to 20 GB and measure time, so they do not run under xdist. `make sizes` runs them alone.
"""

import functools
import math
import os

import numpy as np
import pytest

import rtc_attn
from rtc_attn.compat.flash_attn import flash_attn_with_kvcache
from tests.support import oracle, prolog_cases
from tests.support.arrays import noise
from tests.support.backends import span
from tests.support.mla_cases import SCALE
from tests.support.oracle import BF16, assert_same_bits

IS_SHARED = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)) > 1
ALONE = pytest.param("cupy", marks=[pytest.mark.gpu, pytest.mark.skipif(IS_SHARED, reason="only for make sizes")])


def skips_without_memory(test):
    @functools.wraps(test)
    def guarded(*args, **keywords):
        try:
            return test(*args, **keywords)
        except MemoryError as error:
            reason = f"memory is short ({error})"
        pytest.skip(reason)

    return guarded


def ints(device, values):
    return device.put(np.asarray(values, np.int32))


# Each of these calls uses the USED pages from `first` on, and returns its results.
USED, TABLE = 4, np.array([[3, 1], [0, 2]])
KV_PAGE, MLA_PAGE = (16, 2, 64), (64, 576)
SLOTS = np.array([63, 0, 17, 40])


def paged(q_len):
    def call(device, first, k, v):
        q = device.put(noise(0, 2, q_len, 8, 64))
        return [rtc_attn.paged_attention(q, k, v, ints(device, TABLE + first), [32, 21])]

    return call


def unpaged(q_len):
    def call(device, first, k, v):
        keys = (x.reshape(-1, 2, 64) for x in (k, v))
        starts = {"cu_seqlens_q": [0, q_len], "cu_seqlens_k": [16 * first, 16 * first + 60]}
        return [rtc_attn.attention(device.put(noise(0, q_len, 8, 64)), *keys, **starts, num_splits=1)]

    return call


def block(device, first, k, v):
    return [rtc_attn.block_attention(device.put(noise(0, 2, 768)), k, v, ints(device, TABLE + first), [32, 21])]


def flash_step(device, first, k, v):
    q, new = device.put(noise(0, 2, 1, 8, 64)), device.put(noise(1, 2, 1, 2, 64))
    return [flash_attn_with_kvcache(q, k, v, new, new, cache_seqlens=[15, 4], cache_batch_idx=[first + 3, first])]


def append(device, first, k, v):
    rtc_attn.append_kv(*device.put(tuple(noise(0, 2, 4, 2, 64))), k, v, ints(device, SLOTS + 16 * first))
    return []


def copy(device, first, k, v):
    rtc_attn.copy_kv(k, v, ints(device, SLOTS + 16 * first), ints(device, SLOTS[::-1] + 16 * first))
    return []


def gather(device, first, k, v):
    return rtc_attn.gather_kv(k, v, ints(device, SLOTS + 16 * first))


def mla(device, first, cache):
    q = device.put(noise(0, 2, 16, 576))
    return [rtc_attn.mla_attention(q, cache, ints(device, TABLE + first), [128, 70], scale=SCALE)]


def sparse_mla(device, first, cache):
    q, slots = device.put(noise(0, 1, 16, 576)), ints(device, [4 * SLOTS + 64 * first])
    return [rtc_attn.sparse_mla_attention(q, cache, slots, scale=SCALE)]


def append_mla(device, first, cache):
    rtc_attn.append_mla_kv(device.put(noise(0, 4, 576)), cache, ints(device, 4 * SLOTS + 64 * first))
    return []


def prolog(device, first, cache):
    given = {name: device.put(x) for name, x in prolog_cases.draw(0, 4).items()}
    return rtc_attn.mla_prolog(**given, kv_cache=cache, slots=ints(device, 4 * SLOTS + 64 * first)).q


OVER_KV = {"decode": paged(1), "prefill": paged(20), "unpaged decode": unpaged(1), "unpaged prefill": unpaged(20)}
OVER_KV |= {call.__name__: call for call in (block, flash_step, append, copy, gather)}
OVER_MLA = {call.__name__: call for call in (mla, sparse_mla, append_mla, prolog)}


@pytest.mark.parametrize("device", ["emulated-sm_90a", "emulated-gfx942", ALONE], indirect=True)
@pytest.mark.parametrize("name", OVER_KV | OVER_MLA)
@skips_without_memory
def test_pages_beyond_2_to_the_32_elements_give_the_bits_of_a_small_cache(device, name):
    """An offset that wrapped would fall on the first pages."""
    call, page, sides = (OVER_KV[name], KV_PAGE, 2) if name in OVER_KV else (OVER_MLA[name], MLA_PAGE, 1)
    first, page_bytes = -(-(2**32) // math.prod(page)), 2 * math.prod(page)
    near, far = (noise(seed, sides, USED + 1, *page) for seed in (7, 8))
    memories = [device.allocate(first * page_bytes + side.nbytes) for side in far]
    for memory, first_pages, last_pages in zip(memories, near, far, strict=True):
        device.write(memory, 0, span(first_pages))
        device.write(memory, first * page_bytes, span(last_pages))
    large = [device.dense_view(memory, 0, (first + USED, *page)) for memory in memories]
    small = [device.put(side[:USED]) for side in far]

    for got, expected in zip(call(device, first, *large), call(device, 0, *small), strict=True):
        assert np.isfinite(device.get(expected)).all()
        assert_same_bits(device.get(got), device.get(expected))
    for cache, expected, untouched in zip(large, small, near, strict=True):
        assert_same_bits(device.get(cache[first:]), device.get(expected))
        assert_same_bits(device.get(cache[: USED + 1]), untouched)


PERIOD = 10_007  # a prime


class Rows:
    """An array of any size, made on the device from noise that repeats after PERIOD rows."""

    def __init__(self, device, seed, *shape):
        self.pool, self.shape = noise(seed, PERIOD, shape[-1]), shape
        repeated = np.broadcast_to(self.pool, (-(-math.prod(shape[:-1]) // PERIOD), *self.pool.shape))
        memory = device.allocate(repeated.nbytes)
        rtc_attn.dequantize(device.put(repeated), out=device.dense_view(memory, 0, repeated.shape))
        self.array = device.dense_view(memory, 0, shape)

    def numbers(self, *index):
        """Those of the pool's rows that lie at an index."""
        return np.ravel_multi_index(index, self.shape[:-1]) % PERIOD


def some_of(count):
    return sorted({count // 7, count // 2, count - 1})


def check_token(device, results, token, q, keys, values, rows_of, scale):
    """All heads of a token against float64. `rows_of` holds the numbers of the rows that each KV head sees."""
    queries = q.pool[q.numbers(*token, np.arange(q.shape[-2]))].astype(np.float64)
    counts = np.stack([np.bincount(rows, minlength=PERIOD) for rows in rows_of])
    counts = counts.repeat(len(queries) // len(counts), axis=0)
    weights = np.exp(scale * queries @ keys.astype(np.float64).T)
    total = (weights * counts).sum(axis=1, keepdims=True)
    both = [weights / total, (weights / total).astype(BF16).astype(np.float64)]
    exact, plain = (both * counts) @ values.astype(np.float64)
    out, lse = (device.get(x[token]) for x in results)
    oracle.assert_as_good_as_plain(out, exact, plain.astype(BF16))
    oracle.assert_lse_close(lse, np.log(total[:, 0]))


# Each of these gives a call, a check of its results, and a measure of its work.
def shuffled_table(batch, length, block_size):
    return np.random.default_rng(0).permutation(batch * length // block_size).reshape(batch, -1)


def decode(device, batch, length):
    table, (entries, offsets) = shuffled_table(batch, length, 16), np.divmod(np.arange(length), 16)
    q, (k, v) = Rows(device, 0, batch, 32, 128), (Rows(device, seed, table.size, 16, 8, 128) for seed in (1, 2))
    arguments = q.array, k.array, v.array, ints(device, table), ints(device, [length] * batch)

    def check(results):
        for b in some_of(batch):
            rows_of = [k.numbers(table[b, entries], offsets, head) for head in range(8)]
            check_token(device, results, (b,), q, k.pool, v.pool, rows_of, 128**-0.5)

    return lambda: rtc_attn.paged_attention(*arguments, return_lse=True), check, batch * length


def prefill(device, batch, length, first_keys=None):
    """Causal. With `first_keys`, a column mask hides the keys before that of each token."""
    q, k, v = (Rows(device, seed, batch, length, heads, 128) for seed, heads in enumerate((32, 8, 8)))
    tokens, mask = np.arange(length), None
    firsts = first_keys(tokens) if first_keys else 0 * tokens
    if first_keys:
        mask = rtc_attn.ColumnMask(ints(device, np.searchsorted(firsts, tokens, "right")[:, None]), causal=True)

    def check(results):
        for b, token in zip(some_of(batch) * 3, some_of(length), strict=False):
            rows_of = [k.numbers(b, tokens[firsts[token] : token + 1], head) for head in range(8)]
            check_token(device, results, (b, token), q, k.pool, v.pool, rows_of, 128**-0.5)

    call = functools.partial(rtc_attn.attention, q.array, k.array, v.array, causal=True, mask=mask, return_lse=True)
    return call, check, batch * int((tokens + 1 - firsts).sum())


def documents(device, length):
    size = -(-length // 7)
    return prefill(device, 1, length, lambda tokens: tokens // size * size)


def window(device, length):
    return prefill(device, 1, length, lambda tokens: np.maximum(tokens - 1023, 0))


def latent_decode(device, batch, length, heads):
    table, (entries, offsets) = shuffled_table(batch, length, 64), np.divmod(np.arange(length), 64)
    q, cache = Rows(device, 0, batch, heads, 576), Rows(device, 1, table.size, 64, 576)
    arguments = q.array, cache.array, ints(device, table), ints(device, [length] * batch)

    def check(results):
        for b in some_of(batch):
            rows = cache.numbers(table[b, entries], offsets)
            check_token(device, results, (b,), q, cache.pool, cache.pool[:, :512], [rows], SCALE)

    return lambda: rtc_attn.mla_attention(*arguments, scale=SCALE, return_lse=True), check, batch * length


def sparse(device, tokens, topk):
    slots = np.random.default_rng(0).integers(32768, size=(tokens, topk), dtype=np.int32)
    q, cache = Rows(device, 0, tokens, 128, 576), Rows(device, 1, 512, 64, 576)
    arguments = q.array, cache.array, device.put(slots)

    def check(results):
        for token in some_of(tokens):
            check_token(device, results, (token,), q, cache.pool, cache.pool[:, :512], [slots[token] % PERIOD], SCALE)

    return lambda: rtc_attn.sparse_mla_attention(*arguments, scale=SCALE, return_lse=True), check, slots.size


def deepseek_prolog(device, tokens):
    shapes = {"w_dq": (7168, 1536), "w_dkv": (7168, 576), "w_uq": (1536, 128 * 192), "w_uk": (128, 128, 512)}
    shapes |= {"q_gamma": (1536,), "kv_gamma": (512,), "cos": (tokens, 64), "sin": (tokens, 64)}
    a = {name: noise(seed, *shape) for seed, (name, shape) in enumerate(shapes.items())}
    x, cache = Rows(device, 10, tokens, 7168), Rows(device, 11, tokens, 1, 576).array
    slots, placed = np.random.default_rng(0).permutation(tokens), [device.put(array) for array in a.values()]
    arguments = x.array, *placed, cache, ints(device, slots)

    def check(results):
        rows, heads = some_of(tokens), some_of(128)
        sample = a | {"x": x.pool[x.numbers(rows)], "cos": a["cos"][rows], "sin": a["sin"][rows]}
        sample |= {"w_uq": a["w_uq"].reshape(1536, 128, 192)[:, heads].reshape(1536, -1), "w_uk": a["w_uk"][heads]}
        sample |= dict.fromkeys(("x_scale", "w_dq_scale", "w_dkv_scale", "w_uq_scale", "smooth"))
        exact = prolog_cases.Exact(sample | {"q_eps": 1e-6, "kv_eps": 1e-6, "q_factor": 1, "kv_factor": 1})
        keys, stored_cq = np.hstack([exact.latent, exact.rope]), exact.cq.astype(BF16).astype(np.float64)
        stored_keys = np.concatenate([device.get(cache[int(slot)]) for slot in slots[rows]])
        oracle.assert_as_good_as_plain(stored_keys, keys, keys.astype(BF16))
        plain = exact.queries(stored_cq)[0], exact.rope_of_rounded(stored_cq)[0]
        for part, precise, rounded in zip(results, exact.queries(exact.cq)[:2], plain, strict=True):
            got = np.stack([device.get(part[row])[heads] for row in rows])
            oracle.assert_as_good_as_plain(got, precise, rounded.astype(BF16))

    return lambda: rtc_attn.mla_prolog(*arguments).q, check, tokens


# A workload, its usual sizes, and the one to make ten times as large.
GROWN = [
    (decode, {"batch": 64, "length": 4096}, "batch"),
    (decode, {"batch": 1, "length": 32768}, "length"),
    (prefill, {"batch": 4, "length": 4096}, "batch"),
    (prefill, {"batch": 1, "length": 16384}, "length"),
    (documents, {"length": 16384}, "length"),
    (window, {"length": 16384}, "length"),
    (latent_decode, {"batch": 128, "length": 4096, "heads": 128}, "batch"),
    (latent_decode, {"batch": 4, "length": 32768, "heads": 16}, "length"),
    (sparse, {"tokens": 4096, "topk": 2048}, "tokens"),
    (deepseek_prolog, {"tokens": 4096}, "tokens"),
]
SLACK = 1.5  # a long call runs at the power limit, and so at a lower clock, and gets less from L2


def measure(device, call, check, work):
    """The milliseconds of a call, its bytes of scratch, and its work."""
    cuda, sizes = device.cupy.cuda, []
    plain = cuda.get_allocator()
    with cuda.using_allocator(lambda size: sizes.append(size) or plain(size)):
        results = call()
    check(results)
    scratch = sum(sizes) - sum(x.nbytes for x in results)
    assert scratch >= 0
    del results

    events = [cuda.Event() for _ in range(4)]
    for event in events:  # the first call only keeps the GPU busy while the host launches the second
        call()
        event.record()
    events[-1].synchronize()
    return min(map(cuda.get_elapsed_time, events, events[1:])), scratch, work


@pytest.mark.parametrize("device", [ALONE], indirect=True)
@pytest.mark.parametrize(("workload", "sizes", "grown"), GROWN, ids=[f"{w.__name__}, {size}" for w, _, size in GROWN])
@skips_without_memory
def test_ten_times_the_size_costs_no_more_than_its_work(device, workload, sizes, grown):
    usual, large = (measure(device, *workload(device, **sizes | {grown: n * sizes[grown]})) for n in (1, 10))
    print(f"{usual[0]:.3f} to {large[0]:.3f} ms, {usual[1]} to {large[1]} bytes, {large[2] / usual[2]:.1f} x the work")
    assert large[0] / usual[0] <= SLACK * large[2] / usual[2]
    assert large[1] <= 10 * usual[1]
