"""FlashMLA's attention calls. Those on `backend` need five kernels of an emulated chip between them."""

import functools

import numpy as np
import pytest

from rtc_attn import append_mla_kv, mla_attention
from rtc_attn.compat import flash_mla
from rtc_attn.compat.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata
from tests.support import oracle
from tests.support.arrays import random
from tests.support.backends import Emulated, Torch
from tests.support.flash_cases import list_as_tuple
from tests.support.flash_mla_cases import (
    Dense,
    Pool,
    assert_results,
    attend,
    check_sparse_decode,
    listed,
    random_indices,
)
from tests.support.oracle import BF16, E4M3, E5M2, FP16, INT8, UINT8, assert_same_bits, assert_same_results
from tests.support.streams import Stream, overwrite

SINKS = np.float32([2, -np.inf, 5, np.inf, -1])
DESCALE_Q, DESCALE_K = np.float32([0.7]), np.float32([1.3])


def dense(backend, x, metadata=(None, None), v_dim=512, **keywords):
    return backend.call(flash_mla_with_kvcache, x.q, x.cache, x.table, x.lengths, v_dim, *metadata, **keywords)


@pytest.mark.parametrize("lengths", [(3, 1, 0, 9, 0, 2), (70, 1, 0, 900)], ids=["whole", "split"])
@pytest.mark.parametrize("causal", [False, True])
def test_dense_decode(backend, lengths, causal):
    x = Dense(lengths)
    out, lse = dense(backend, x, causal=causal)
    x.check((out, lse), causal=causal)
    assert (lse[2] == np.inf).all()
    assert (lse[1, :, 0] == np.inf).all() == causal


@pytest.mark.parametrize(
    ("shape", "v_dim"),
    [
        ({"heads": (126, 2), "q_len": 1, "dtypes": (FP16, FP16)}, 512),
        ({"heads": (9, 3), "q_len": 4, "dim": 512, "block_size": 53}, 512),
        ({"block_size": 1}, 96),
    ],
    ids=str,
)
def test_dense_decode_of_other_shapes(unemulated, shape, v_dim):
    x = Dense(**shape)
    x.check(dense(unemulated, x, v_dim=v_dim, softmax_scale=0.1, causal=True), v_dim, causal=True, scale=0.1)


def test_no_metadata_changes_the_result(unemulated):
    x = Dense()
    plain, used = dense(unemulated, x), get_mla_metadata()
    dense(unemulated, Dense((5,), q_len=1), used, causal=True)
    hand_made = np.int32([[0, 0, 3, 1, 0, 0, 0, 0]]), np.zeros(5, np.int32)
    made_for = (get_mla_metadata(unemulated.put(lengths), 10, 1) for lengths in (x.lengths, np.int32([9999])))
    for metadata in (*made_for, hand_made, get_mla_metadata(), used):
        assert_same_results(dense(unemulated, x, metadata), plain)


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_a_decode_launches_only_what_our_own_call_does(target):
    backend, x = Emulated(target), Dense()
    ours = backend.specs_launched(backend.call, mla_attention, x.q, x.cache, x.table, x.lengths, scale=1, causal=False)
    assert ours
    assert backend.specs_launched(dense, backend, x, get_mla_metadata()) == ours
    assert backend.specs_launched(fork, backend, "fwd_kvcache_mla_nope_pe", x, x.q_halves, causal=False) == ours


def test_an_empty_batch(backend):
    x = Dense()
    out, lse = backend.call(flash_mla_with_kvcache, x.q[:0], x.cache, x.table[:0], x.lengths[:0], 512, None)
    assert (out.shape, lse.shape) == ((0, 2, 5, 512), (0, 5, 2))


def test_cpu_tensors_and_lists():
    x, backend = Dense(), Torch("cpu")
    x.table, x.lengths = x.table.tolist(), x.lengths.tolist()
    x.check(dense(backend, x, get_mla_metadata()))


def sparse(backend, q, pool, extra=None, metadata=None, **keywords):
    keywords |= {"is_fp8_kvcache": True, "indices": pool.indices, "topk_length": pool.lengths}
    if extra:
        keywords |= {"extra_k_cache": extra.cache, "extra_indices_in_kvcache": extra.indices}
        keywords |= {"extra_topk_length": extra.lengths}
    return backend.call(flash_mla_with_kvcache, q, pool.cache, None, None, 512, metadata, **keywords)


def queries(*shape, dtype=BF16):
    return random(np.random.default_rng(0), *shape, dtype=dtype)


@pytest.mark.parametrize(("tokens", "topk"), [((3, 2), 37), ((2, 1), 700)], ids=["whole", "split"])
@pytest.mark.parametrize("sinks", [None, SINKS], ids=["no sinks", "sinks"])
def test_sparse_decode(backend, tokens, topk, sinks):
    q, pool = queries(*tokens, 5, 576), Pool(576, 53, (*tokens, topk))
    check_sparse_decode(sparse(backend, q, pool, attn_sink=sinks), q, [pool], sinks)


@pytest.mark.parametrize("dim", [576, 512])
def test_an_extra_pool_joins_the_softmax(backend, dim):
    q = queries(4, 2, 5, dim)
    pools = Pool(dim, 61, (4, 2, 70), (70, 0, 33, 0), UINT8), Pool(dim, 2, (4, 2, 150), (1, 150, 77, 0), INT8, pages=20)
    results = sparse(backend, q, *pools, attn_sink=SINKS, softmax_scale=0.07)
    check_sparse_decode(results, q, pools, SINKS, scale=0.07)
    assert (results[1][3] == np.inf).all()


def test_sparse_decode_of_many_fp16_heads_reads_no_table(unemulated):
    q, pool = queries(2, 2, 128, 576, dtype=FP16), Pool(576, 69, (2, 2, 64))
    results = unemulated.call(
        flash_mla_with_kvcache, q, pool.cache, "junk", -1, 512, None, None, None, False, True, pool.indices
    )
    check_sparse_decode(results, q, [pool])


@pytest.mark.parametrize(("dim", "row_bytes"), [(576, 656), (512, 584)])
def test_sparse_decode_reads_what_append_mla_kv_wrote(backend, dim, row_bytes):
    kv = queries(2, dim, dtype=E4M3).astype(BF16)  # which a scale that is a power of two keeps exact
    cache = backend.put(np.full((3, 4, 1, row_bytes), 0xFF, UINT8))
    append_mla_kv(backend.put(kv), cache, [9, 2], kv_format=f"flashmla_{row_bytes}")
    keywords = {"softmax_scale": 0.1, "is_fp8_kvcache": True, "indices": [[[9]], [[2]]]}
    out, _ = backend.call(flash_mla_with_kvcache, queries(2, 1, 5, dim), cache, None, None, 512, None, **keywords)
    np.testing.assert_array_equal(out[:, 0], np.broadcast_to(kv[:, None, :512], (2, 5, 512)))


def check_sparse_prefill(backend, q, topk, v_dim=512, sinks=None, lengths=None, function=flash_mla_sparse_fwd):
    rng = np.random.default_rng(1)
    kv = random(rng, 90, 1, q.shape[2], dtype=q.dtype)
    kv[60:80] = np.nan
    indices = random_indices(rng, (len(q), 1, topk), [*range(60), *range(80, 90)], len(kv))
    out, max_logits, lse = backend.call(function, q, kv, indices, 0.06, v_dim, sinks, lengths)
    seen = [listed(kv, row[0], None if lengths is None else lengths[n]) for n, row in enumerate(indices)]
    pairs = list(zip(q, seen, strict=True))
    expected = [attend(x[None], k, k[..., :v_dim], q.dtype, sinks, causal=False, scale=0.06) for x, k in pairs]
    assert_results(out[:, None], lse[:, None], expected)
    tops = [(0.06 * x.astype(float) @ k[:, 0].astype(float).T).max(axis=1, initial=-np.inf) for x, k in pairs]
    oracle.assert_lse_close(max_logits, np.stack(tops))


@pytest.mark.parametrize(("tokens", "topk"), [(9, 70), (2, 700)], ids=["short", "long"])
@pytest.mark.parametrize("sinks", [None, SINKS], ids=["no sinks", "sinks"])
def test_sparse_prefill(backend, tokens, topk, sinks):
    check_sparse_prefill(backend, queries(tokens, 5, 576), topk, sinks=sinks)


@pytest.mark.parametrize(("dim", "v_dim", "dtype"), [(512, 512, BF16), (576, 128, FP16)], ids=str)
def test_sparse_prefill_of_other_shapes_with_lengths(unemulated, dim, v_dim, dtype):
    check_sparse_prefill(unemulated, queries(5, 64, dim, dtype=dtype), 128, v_dim, lengths=[128, 5, 0, 65, 1])


def test_the_extensions_sparse_prefill(unemulated):
    function = functools.partial(list_as_tuple, flash_mla.sparse_prefill_fwd)
    check_sparse_prefill(unemulated, queries(3, 5, 576), 70, sinks=SINKS, lengths=[70, 5, 33], function=function)


def fork(backend, name, x, q, *more, cache=None, values=None, v_dim=512, causal=True):
    cache = x.cache if cache is None else cache
    arrays = (*q, cache, values, v_dim, x.lengths, x.table, 0.05, causal, None, None, *more)
    return backend.call(list_as_tuple, getattr(flash_mla, name), *arrays)


FORKS = {"causal": True, "scale": 0.05}


@pytest.mark.parametrize("more", [(), (False, None)], ids=["ten arguments", "twelve"])
def test_the_forks_plain_decode(backend, more):
    x = Dense()
    x.check(fork(backend, "fwd_kvcache_mla", x, [x.q], *more), **FORKS)


def test_the_forks_sparse_decode(unemulated):
    q, pool = queries(3, 2, 5, 576), Pool(576, 53, (3, 2, 37))
    results = fork(unemulated, "fwd_kvcache_mla", Dense(), [q], True, pool.indices, cache=pool.cache, causal=False)
    check_sparse_decode(results, q, [pool], scale=0.05)


@pytest.mark.parametrize("suffix", ["q_nope_pe", "quantization", "quantization_q_nope_pe"])
def test_the_forks_wrappers(unemulated, suffix):
    is_quantised = "quantization" in suffix
    x, more = Dense(dtypes=(BF16, E5M2 if is_quantised else BF16)), (DESCALE_K, "fp8_e5m2") if is_quantised else ()
    arrays = (*(x.q_halves if "nope" in suffix else [x.q]), x.cache, x.table, x.lengths, 512, None, None, None, True)
    results = unemulated.call(getattr(flash_mla, f"flash_mla_with_kvcache_{suffix}"), *arrays, *more)
    x.check(results, causal=True, k_scale=DESCALE_K if is_quantised else 1)


@pytest.mark.parametrize(("suffix", "q_dtype"), [("", BF16), ("_with_cat", FP16)], ids=str)
def test_a_16_bit_query_with_an_e5m2_cache(unemulated, suffix, q_dtype):
    x = Dense(dtypes=(q_dtype, E5M2))
    results = fork(unemulated, f"fwd_kvcache_mla_fp8{suffix}", x, x.q_halves if suffix else [x.q], DESCALE_Q, DESCALE_K)
    x.check(results, k_scale=DESCALE_K, **FORKS)


@pytest.mark.parametrize("v_dim", [512, 288])
def test_the_forks_split_query(unemulated, v_dim):
    x = Dense(dtypes=(FP16, FP16))
    x.check(fork(unemulated, "fwd_kvcache_mla_nope_pe", x, x.q_halves, v_dim=v_dim), v_dim, **FORKS)


def test_separate_values(backend):
    x = Dense()
    values = x.new_cache((*x.cache.shape[:3], 512), BF16)
    x.check(fork(backend, "fwd_kvcache_mla_nope_pe", x, x.q_halves, values=values), values=values, **FORKS)


@pytest.mark.parametrize(("encoding", "dtype", "typed"), [("fp8_e4m3", E4M3, UINT8), ("fp8_e5m2", E5M2, E4M3)], ids=str)
@pytest.mark.parametrize("is_split", [False, True])
def test_the_string_names_the_encoding_of_a_quantised_cache(unemulated, encoding, dtype, typed, is_split):
    x = Dense(heads=(4, 2), dtypes=(FP16 if is_split else BF16, dtype))
    name, q = (
        ("fwd_kvcache_quantization_q_nope_pe_mla", x.q_halves) if is_split else ("fwd_kvcache_quantization_mla", [x.q])
    )
    x.check(fork(unemulated, name, x, q, DESCALE_K, encoding, cache=x.cache.view(typed)), k_scale=DESCALE_K, **FORKS)


@pytest.mark.parametrize(("suffix", "q_dtype"), [("", E4M3), ("_with_cat", E4M3), ("_with_cat", BF16)], ids=str)
def test_fp8_queries_and_cache(unemulated, suffix, q_dtype):
    x = Dense(dtypes=(q_dtype, E4M3))
    q, scales = x.q_halves if suffix else [x.q], {"q_scale": DESCALE_Q if q_dtype == E4M3 else 1, "k_scale": DESCALE_K}
    x.check(fork(unemulated, f"fwd_kvcache_mla_fp8{suffix}", x, q, DESCALE_Q, DESCALE_K), **scales, **FORKS)

    wrapper = getattr(flash_mla, f"flash_mla_with_kvcache_fp8{suffix}")
    metadata = flash_mla.get_mla_metadata_dense_fp8(unemulated.put(x.lengths), 10, 1)
    arrays = (*q, x.cache.view(UINT8), x.table, x.lengths, 512, *metadata)
    x.check(unemulated.call(wrapper, *arrays, descale_q=DESCALE_Q, descale_k=DESCALE_K), **scales)


def test_separate_fp8_values_share_the_descale(unemulated):
    x = Dense(dtypes=(E4M3, E4M3))
    values = x.new_cache((*x.cache.shape[:3], 64), E4M3)
    results = fork(unemulated, "fwd_kvcache_mla_fp8", x, [x.q], DESCALE_Q, DESCALE_K, values=values, v_dim=64)
    x.check(results, values=values, q_scale=DESCALE_Q, k_scale=DESCALE_K, **FORKS)


def test_a_graph_of_metadata_and_decode_replays_with_other_lengths(gpu):
    x, stream = Dense((700, 700, 700)), Stream(gpu)
    q, cache, table, lengths = map(gpu.put, (x.q, x.cache, x.table, x.lengths))

    def step():
        metadata = get_mla_metadata(lengths, 10, 1)
        return *flash_mla_with_kvcache(q, cache, table, lengths, 512, *metadata, causal=True), metadata

    (*results, metadata), replay = stream.capture(step)
    full = x.places
    for now in ((5, 0, 700), (640, 65, 1)):
        overwrite(gpu, lengths, np.int32(now))
        stream.run(replay)
        out, lse, num_splits = map(gpu.get, (*results, metadata[1]))
        x.places = [(pages[:length], offsets[:length]) for (pages, offsets), length in zip(full, now, strict=True)]
        x.check((out, lse), causal=True)
        assert_same_bits(num_splits, gpu.call(get_mla_metadata, np.int32(now), 10, 1)[1])


def test_a_sparse_graph_replays_with_other_indices(gpu):
    q, pool, stream = queries(3, 2, 5, 576), Pool(576, 53, (3, 2, 200)), Stream(gpu)
    arrays, indices = (gpu.put(q), gpu.put(pool.cache)), gpu.put(np.full_like(pool.indices, -1))
    results, replay = stream.capture(
        lambda: flash_mla_with_kvcache(*arrays, None, None, 512, *get_mla_metadata(), None, False, True, indices)
    )
    overwrite(gpu, indices, pool.indices)
    stream.run(replay)
    check_sparse_decode([gpu.get(result) for result in results], q, [pool])
