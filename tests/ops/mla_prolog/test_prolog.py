"""mla_prolog against the oracle, and its results as the inputs of both MLA calls."""

import numpy as np
import pytest

from rtc_attn import mla_attention, mla_prolog, sparse_mla_attention
from tests.support import packed_rows
from tests.support.arrays import filled
from tests.support.backends import make_backend, on_backends
from tests.support.oracle import BF16, E4M3, E5M2, INT8, UINT8, assert_same_bits, attend
from tests.support.prolog_cases import (
    BLOCK_SIZE,
    CACHE_MODES,
    F32,
    F64,
    MODES,
    PER_TOKEN,
    WEIGHT_MODES,
    Cache,
    Exact,
    assert_part,
    assert_queries,
    draw,
    real,
)

TOKEN_COUNTS = [0, 1, 8, 17, 64, 65, 130, 300]


def check(backend, a, cache):
    results, exact = cache.run(backend, a), Exact(a)
    assert_queries(exact, *results)
    cache.assert_holds(exact)
    return results


@pytest.mark.parametrize(
    ("place", "weights", "cache"),
    on_backends(MODES, sm_90a=[(1, 2), (2, 1), (2, 3), (3, 1), (3, 3)], sm_80=[(4, 1)], gfx942=[(2, 3), (3, 1)]),
)
def test_every_mode(place, weights, cache):
    a = draw(weights, 5)
    check(make_backend(place), a, Cache.of(a, cache))


@pytest.mark.parametrize("tokens", TOKEN_COUNTS)
def test_any_number_of_tokens(any_schedule, tokens):
    a = draw(0, tokens, hidden=64, q_rank=64, heads=2, latent_dim=64)
    check(any_schedule, a, Cache.of(a))


@pytest.mark.parametrize("tokens", TOKEN_COUNTS)
@pytest.mark.parametrize("weights", [1, 2, 3, 4])
def test_any_number_of_quantised_tokens(unemulated, weights, tokens):
    a = draw(weights, tokens, hidden=320, heads=5, nope_dim=128)
    check(unemulated, a, Cache.of(a, CACHE_MODES[weights][1]))


@pytest.mark.parametrize(("place", "weights"), on_backends([(0,), (2,), (3,)], sm_90a=[(2,)], gfx942=[(0,)]))
def test_the_widest_cq_and_many_splits(place, weights):
    a = draw(weights, 2, hidden=1088, q_rank=2048, heads=1, latent_dim=192)
    check(make_backend(place), a, Cache.of(a))


@pytest.mark.parametrize(
    ("place", "weights", "nope_dim", "rope_dim"),
    on_backends([(0, 192, 32), (0, 128, 64), (0, 192, 64), (2, 64, 32), (3, 128, 32)], sm_90a=[(0, 192, 32)]),
)
def test_other_head_sizes(place, weights, nope_dim, rope_dim):
    a = draw(weights, 9, nope_dim=nope_dim, rope_dim=rope_dim, latent_dim=320)
    check(make_backend(place), a, Cache.of(a, min(weights, 1)))


SPREAD = {"sm_90a": [(0, 0), (2, 1), (3, 3)], "gfx942": [(2, 3), (3, 1)]}


@pytest.mark.parametrize(("place", "weights", "cache"), on_backends(MODES, **SPREAD))
def test_an_all_zero_token_gives_zeros_and_finite_scales(place, weights, cache):
    a = draw(weights, 3) | {"q_eps": 0.0, "kv_eps": 0.0}
    a["x"][1] = 0
    q, q_scale, cq, cq_scale = check(make_backend(place), a, Cache.of(a, cache))
    assert not any(x[1].astype(F32).any() for x in (*q, cq))
    assert q_scale is None or (q_scale[1] == 1).all()
    assert cq_scale is None or (cq_scale[1] == (weights != 3)).all()


@pytest.mark.parametrize(("place", "weights"), on_backends([(2,), (3,), (4,)], sm_90a=[(2,), (3,)]))
def test_overflow_saturates(place, weights):
    a = draw(weights, 3) | {"kv_factor": 1e6}
    a["w_uk"] = (a["w_uk"].astype(F32) * 1e-16).astype(BF16)  # a tiny scale, which the rope part is divided by
    a["cos"] = (a["cos"].astype(F32) * 1e24).astype(BF16)
    cache = Cache.of(a, 1)
    q, *_ = cache.run(make_backend(place), a)
    cache.assert_holds(Exact(a))
    assert np.abs(q[1].astype(F32)).max() == F32(2.0**128 - 2.0**120)
    assert np.isfinite(q[0].astype(F32)).all()


@pytest.mark.parametrize("dtype", [INT8, E4M3], ids=str)
def test_bf16_weights_may_give_a_quantised_query(backend, dtype):
    a = draw(0, 5)
    cache = Cache.of(a)
    cache.options["q_dtype"] = dtype
    q, *_ = check(backend, a, cache)
    assert q[0].dtype == dtype


def test_a_token_of_nan_touches_no_other(backend):
    a = draw(0, 9)
    clean, _, _, _ = Cache.of(a).run(backend, a)
    a["x"][4] = np.nan
    cache = Cache.of(a)
    q, _, _, _ = cache.run(backend, a)
    for got, before in zip(q, clean, strict=True):
        assert_same_bits(np.delete(got, 4, 0), np.delete(before, 4, 0))
    assert np.isfinite(cache.arrays.reshape(-1, 576)[np.delete(cache.slots, 4)].astype(F32)).all()


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_negative_slot_is_skipped(backend, dtype):
    a = draw(0, 5)
    cache = Cache.of(a)
    cache.slots = np.array([3, -1, 0, np.iinfo(dtype).min, 13], dtype)
    check(backend, a, cache)


def test_a_slot_past_the_end_is_not_written(device, monkeypatch):
    a = draw(0, 5)
    cache = Cache.of(a)
    cache.slots = np.array([3, 2 * BLOCK_SIZE, 2**32 + 1, 2**62, 13])
    check(device, a, cache)
    monkeypatch.setenv("RTC_ATTN_CHECK", "1")
    for backend in (device, make_backend("reference")):
        with pytest.raises(ValueError, match=r"slots\[1\] is 14; token 1 needs one of the cache's 14 slots"):
            cache.run(backend, a)


@pytest.mark.parametrize(("place", "weights"), on_backends([(0,), (2,), (3,)], sm_90a=[(2,), (3,)]))
def test_cq_need_not_be_returned(place, weights):
    backend, a = make_backend(place), draw(weights, 5)
    (q, *_), (plain, *others) = (Cache.of(a).run(backend, a, return_cq=wanted) for wanted in (True, False))
    assert others == [None] * 3
    assert_same_bits(np.concatenate(plain, -1), np.concatenate(q, -1))


@pytest.mark.parametrize(("place", "weights"), on_backends([(0,), (2,), (3,)], sm_90a=[(2,), (3,)], gfx942=[(0,)]))
def test_batched_and_strided_inputs_give_the_same_bits(place, weights):
    backend, a = make_backend(place), draw(weights, 6)
    flat, batched = (Cache.of(a, min(weights, 1)) for _ in range(2))

    def scattered(x):
        """With gaps along every axis, and off its alignment."""
        wide = np.zeros([2 * size + 1 for size in x.shape], x.dtype)[(slice(1, None, 2),) * x.ndim]
        wide[...] = x
        return wide

    b = {name: a[name] for name in ("q_gamma", "kv_gamma", "smooth") if a[name] is not None}
    b |= {name: a[name].reshape(2, 3, -1) for name in PER_TOKEN if a[name] is not None}
    batched.slots = scattered(flat.slots.reshape(2, 3))
    (q, *rest), (batched_q, *batched_rest) = (
        flat.run(backend, a),
        batched.run(backend, a | {n: scattered(x) for n, x in b.items()}),
    )
    for got, expected in zip((*batched_q, *batched_rest), (*q, *rest), strict=True):
        if expected is not None:
            assert_same_bits(got, expected.reshape(2, 3, *expected.shape[1:]))
    batched.slots = flat.slots
    batched.assert_holds(Exact(a))


def test_weights_may_be_slices_of_wider_ones(backend):
    """As a model keeps them: both down weights side by side, and w_uk beside the value projection."""
    a = draw(0, 5)
    down, per_head = backend.put(
        (np.hstack([a["w_dq"], a["w_dkv"]]), np.hstack([a["w_uk"], filled((3, 8, 512), BF16)]))
    )
    cache, exact = Cache.of(a), Exact(a)
    assert_queries(
        exact, *cache.run(backend, a | {"w_dq": down[:, :192], "w_dkv": down[:, 192:], "w_uk": per_head[:, :64]})
    )
    cache.assert_holds(exact)


@pytest.mark.parametrize("name", ["w_dq", "w_dkv", "w_uq", "w_uk"])
def test_a_transposed_weight_is_refused_before_the_cache_is_written(device, name):
    a = changed(0, **{name: np.asfortranarray})
    a = {key: device.put(x) for key, x in a.items()}
    with pytest.raises(ValueError, match=f"{name} starts .* a weight is never copied"):
        mla_prolog(**a)
    assert (device.get(a["kv_cache"]).view(np.uint8) == 0xFF).all()


def test_a_cache_may_have_gaps_and_be_misaligned(backend):
    a = draw(0, 5)
    cache, memory = Cache.of(a), filled((2, BLOCK_SIZE, 1153), BF16)
    placed = backend.put(memory)
    given = {name: backend.put(x) for name, x in a.items()}
    mla_prolog(**given, kv_cache=(placed[..., 1:1024:2], placed[..., 1025:1089]), slots=cache.slots.tolist())
    memory, exact = backend.get(placed), Exact(a)
    assert_part(memory[..., 1:1024:2].copy(), cache.slots, exact.latent)
    assert_part(memory[..., 1025:1089], cache.slots, exact.rope)
    assert (np.delete(memory.view(np.uint16), np.r_[1:1024:2, 1025:1089], -1) == 0xFFFF).all()


def test_one_value_serves_as_a_scale(unemulated):
    a = draw(2, 5)
    a |= {name: a[name][:1, :1].copy() for name in ("x_scale", "w_dq_scale", "w_dkv_scale", "w_uq_scale", "smooth")}
    check(unemulated, a, Cache.of(a))


@pytest.mark.parametrize("kv_format", ["flashmla_656", "flashmla_584"])
def test_flashmlas_packed_rows(backend, kv_format):
    latent_dim, row_bytes = packed_rows.LATENT_DIMS[kv_format], packed_rows.ROW_BYTES[kv_format]
    a = draw(0, 5, latent_dim=latent_dim)
    cache = Cache(filled((2, BLOCK_SIZE, 1, row_bytes), UINT8), Cache.of(a).slots, {"kv_format": kv_format})
    expected, exact = cache.arrays.copy(), Exact(a)
    for slot, key in zip(cache.slots, np.hstack([exact.latent, exact.rope]), strict=True):
        packed_rows.store(expected, slot, 0, key, kv_format)
    cache.run(backend, a)
    differences = np.abs(cache.arrays.astype(int) - expected)
    assert differences.max() <= 1
    assert differences.sum() <= 3  # of values that lie next to a tie


def test_a_scale_for_each_slot_of_an_e5m2_cache(backend):
    a = draw(0, 5)
    scale = np.random.default_rng(2).uniform(0.5, 2, (2, BLOCK_SIZE, 1)).astype(F32)
    cache = Cache(filled((2, BLOCK_SIZE, 576), E5M2), Cache.of(a).slots, {"k_scale": scale})
    cache.run(backend, a)
    exact = Exact(a)
    assert_part(cache.arrays, cache.slots, np.hstack([exact.latent, exact.rope]) / scale.reshape(-1, 1)[cache.slots])


@pytest.mark.parametrize("dtype", [F32, F64])
def test_the_reference_takes_wide_floats(dtype):
    a = {name: x.astype(dtype) if isinstance(x, np.ndarray) else x for name, x in draw(0, 5).items()}
    cache, exact = Cache(np.zeros((1, 5, 576), dtype), np.arange(5)), Exact(a)
    q, *_ = cache.run(make_backend("reference"), a)
    expected = (*exact.queries(exact.cq)[:2], np.hstack([exact.latent, exact.rope]))
    for got, wanted in zip((*q, cache.arrays[0]), expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=200 * np.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize(("weights", "mode"), MODES)
def test_the_results_feed_both_mla_calls_as_they_are(unemulated, weights, mode):
    tokens, scale = 19, 0.01
    a = draw(weights, tokens, heads=16)
    cache, pages = Cache.of(a, mode), np.array([[2, 0, 3]])
    cache.options.pop("clip_ratio", None)  # the error allowed below is that of rounding alone
    slots = (pages[0, :, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).ravel()[:tokens]
    arrays, keywords = unemulated.put(cache.arrays), {name: unemulated.put(x) for name, x in cache.keywords.items()}
    given = {name: unemulated.put(x) for name, x in a.items()}
    result = mla_prolog(**given, kv_cache=arrays, slots=slots.tolist(), **keywords, **cache.options)
    keywords |= {"scale": scale, "q_scale": result.q_scale}
    dense = mla_attention(result.q, arrays, pages.tolist(), [tokens], cu_seqlens_q=[0, tokens], **keywords)
    earlier = np.where(np.tri(tokens, dtype=bool), slots, -1)
    sparse = sparse_mla_attention(result.q, arrays, earlier.tolist(), **keywords)

    exact = Exact(a)
    q, keys = np.concatenate(exact.queries(real(*exact.stored_cq()))[:2], -1), np.hstack([exact.latent, exact.rope])
    expected, _ = attend(q, keys[:, None], keys[:, None, :512], scale=scale)
    # A value's own rounding is 2^-9 in bf16, about 1.5% in these int8 caches, and 2.7% in e4m3.
    allowed = 2**-7 if mode == 0 else 0.03 if WEIGHT_MODES[weights][1] == INT8 else 0.05
    for out in (dense, sparse):
        assert np.linalg.norm(unemulated.get(out).astype(F64) - expected) <= allowed * np.linalg.norm(expected)


@pytest.mark.parametrize(("weights", "mode"), [(0, 0), (2, 1), (3, 3)])
def test_a_long_prompt(gpu, weights, mode):
    a = draw(weights, 4096, hidden=1024, q_rank=1536, heads=16, nope_dim=128)
    cache, tokens = Cache.of(a, mode), [0, 127, 128, 2049, 4087, 4095]
    q, *rest = cache.run(gpu, a)
    exact = Exact(a | {name: a[name][tokens] for name in PER_TOKEN if a[name] is not None})
    assert_queries(exact, [part[tokens] for part in q], *(None if x is None else x[tokens] for x in rest))
    assert all(np.isfinite(part.astype(F32)).all() for part in q)
    for array in cache.arrays if mode == 1 else [cache.arrays]:
        array.reshape(-1, array.shape[-1]).view(np.uint8)[np.delete(cache.slots, tokens)] = 0xFF
    cache.slots = cache.slots[tokens]
    cache.assert_holds(exact)


def changed(weights, mode=0, **changes):
    a = draw(weights, 4)
    cache = Cache.of(a, mode)
    a |= {"kv_cache": cache.arrays, "slots": cache.slots, **cache.keywords, **cache.options}
    return a | {name: change(a.get(name)) if callable(change) else change for name, change in changes.items()}


REFUSALS = [
    (0, {"x": lambda x: x.astype(np.float16)}, TypeError, "x has the dtype fp16; it needs bf16, int8 or fp8_e4m3"),
    (0, {"x": lambda x: x[:, :96]}, ValueError, "x has a last size of 96; it needs a multiple of 64"),
    (0, {"w_dq": np.zeros((128, 2112), BF16)}, ValueError, "w_dq has a last size of 2112; .* up to 2048"),
    (0, {"w_dkv": lambda w: w[:, :512]}, ValueError, r"w_dkv has the shape \[128, 512\]; it needs \[128, 576\]"),
    (0, {"w_uk": lambda w: w[:, :32]}, ValueError, "w_uk has the shape .* a D of 64, 128 or 192"),
    (0, {"w_uk": lambda w: w[:2]}, ValueError, r"w_uq has the shape \[192, 384\]; it needs \[192, 256\]"),
    (0, {"cos": lambda x: x[:, :16]}, ValueError, "cos has a last size of 16; it needs 32 or 64"),
    (0, {"sin": lambda x: x[:3]}, ValueError, r"sin has the shape \[3, 64\]; it needs \[4, 64\]"),
    (0, {"kv_gamma": lambda x: x[:64]}, ValueError, r"kv_gamma has the shape \[64\]; it needs \[512\]"),
    (0, {"slots": [1, 2]}, ValueError, r"slots has the shape \[2\]; it needs \[4\]"),
    (0, {"kv_eps": -1.0}, ValueError, "kv_eps is -1.0; it needs to be at least 0"),
    (0, {"q_factor": np.inf}, ValueError, "q_factor is inf"),
    (0, {"q_dtype": "fp8_e5m2"}, TypeError, "q_dtype is 'fp8_e5m2'; it needs bf16, int8 or fp8_e4m3"),
    (0, {"x_scale": np.ones(1, F32)}, ValueError, "x_scale was given, but x is bf16"),
    (0, {"smooth": np.ones(192, F32)}, ValueError, "smooth was given; it needs an 8-bit w_uq with fp32 scales"),
    (0, {"clip_ratio": 0.5}, ValueError, "clip_ratio was given"),
    (0, {"kv_cache": lambda c: c[..., :512]}, ValueError, "kv_cache has the shape .* 512 latent and 64 rope channels"),
    (0, {"kv_cache": lambda c: c.view(np.float16)}, TypeError, "kv_cache has the dtype fp16; it needs bf16 or 8 bits"),
    (0, {"kv_cache": lambda c: c[None]}, ValueError, "kv_cache has 7 heads; the prolog needs 1"),
    (0, {"kv_cache": filled((2, 7, 584), E4M3), "kv_format": "flashmla_584"}, ValueError, r"packs 448 \+ 64 channels"),
    (1, {"w_uq_scale": None}, TypeError, "w_uq_scale is None; w_uq is int8, so it needs an array of scales"),
    (0, {"kv_cache": filled((2, 7, 576), INT8)}, TypeError, "k_scale is None; kv_cache is int8, so it needs a scale"),
    (0, {"kv_cache": filled((2, 7, 576), E4M3), "k_scale": (0.1, None)}, TypeError, r"k_scale\[1\] is None"),
    (2, {"x_scale": None}, TypeError, "x_scale is None; x is int8"),
    (2, {"x_scale": lambda s: s[:3]}, ValueError, r"x_scale has the shape \[3, 1\]; it needs \[4, 1\]"),
    (2, {"w_dkv": lambda w: w.view(E4M3)}, TypeError, "w_dkv has the dtype fp8_e4m3; it needs int8"),
    (2, {"w_dq_scale": lambda s: s.T}, ValueError, r"w_dq_scale has the shape \[192, 1\]; it needs \[1, 192\]"),
    (3, {"w_uq_scale": lambda s: s.T}, ValueError, r"w_uq_scale has the shape \[6, 384\]; it needs \[384, 6\]"),
    (3, {"w_dq_scale": np.ones(1, F32)}, TypeError, "w_dq_scale holds fp32 scales; it needs exponents, as x_scale has"),
]


@pytest.mark.parametrize(("weights", "changes", "error", "message"), REFUSALS, ids=[case[3] for case in REFUSALS])
def test_a_refusal_names_the_argument_and_leaves_the_cache(weights, changes, error, message):
    a = changed(weights, **changes)
    with pytest.raises(error, match=message):
        mla_prolog(**a)
    assert (a["kv_cache"].copy().view(np.uint8) == 0xFF).all()
