"""torch_npu's MLA prolog: its modes, its cache layouts and its refusals."""

import inspect
import itertools

import ml_dtypes
import numpy as np
import pytest

from rtc_attn import mla_attention
from rtc_attn.compat.torch_npu import npu_mla_prolog_v3, npu_mla_prolog_v3_functional
from tests.support.arrays import filled
from tests.support.backends import Torch, make_backend, on_backends
from tests.support.oracle import BF16, INT8, assert_same_bits, attend
from tests.support.prolog_cases import F32, F64, MODES, assert_ascend_rows, assert_part, assert_queries, real
from tests.support.upstream_arguments import NPU_NAMES, PAGE_SIZE, PAGES, npu_arguments

E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)


def from_nz(cache):
    pages, rows, _, width = cache.shape
    run = 32 // cache.itemsize
    row, w = np.indices((rows, width))
    return np.ascontiguousarray(cache.reshape(pages, -1)[:, w // run * rows * run + row * run + w % run])


def check(backend, given, exact, slots=None, functional=False):
    placed = {name: backend.put(x) for name, x in given.items()}
    results = [*map(backend.get, (npu_mla_prolog_v3_functional if functional else npu_mla_prolog_v3)(**placed))]
    caches = [backend.get(placed[name]) for name in ("kv_cache", "kr_cache")]
    assert len(results) == (7 if functional else 5)
    if functional:
        assert_same_bits(caches[0], given["kv_cache"])
        assert_same_bits(caches[1], given["kr_cache"])
        assert [(x.shape, x.dtype) for x in results[5:]] == [(x.shape, x.dtype) for x in caches]
        caches = results[5:]

    query, query_rope, q_scale, cq, cq_scale = results[:5]
    leading, kv_mode = given["token_x"].shape[:-1], given["kv_cache_quant_mode"]
    assert (query.shape[:-2], query_rope.shape[:-2], cq.shape[:-1]) == (leading,) * 3
    assert (q_scale.shape == (0,), cq_scale.shape == (0,)) == (kv_mode != 1, given["weight_quant_mode"] == 0)
    *q, cq = (x.reshape(len(exact.cq), *x.shape[len(leading) :]) for x in (query, query_rope, cq))
    q_scale, cq_scale = (None if x.ndim == 1 else x for x in (q_scale, cq_scale))
    assert_queries(exact, q, q_scale, cq, cq_scale, given["quant_scale_ckv"] if kv_mode == 1 else 1)

    slots = np.ravel(given["cache_index"] if slots is None else slots).astype(np.int64)
    kv, kr = map(from_nz, caches) if given.get("cache_mode", "").endswith("NZ") else caches
    if kv_mode == 3:
        assert_ascend_rows(kv, slots, exact, given.get("k_nope_clip_alpha", 1))
    else:
        assert_part(kv, slots, exact.latent * given.get("quant_scale_ckv", 1))
        assert_part(kr, slots, exact.rope * given.get("quant_scale_ckr", 1))


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize(
    ("place", "weights", "kv_mode"), on_backends(MODES, sm_90a=[(1, 2), (2, 1), (3, 3)], gfx942=[(2, 3)])
)
def test_every_mode_in_both_forms(place, weights, kv_mode, functional):
    check(make_backend(place), *npu_arguments(weights, kv_mode), functional=functional)


@pytest.mark.parametrize(
    ("place", "weights", "kv_mode"), on_backends([(0, 0), (1, 2), (3, 1)], sm_90a=[(0, 0), (1, 2)], gfx942=[(3, 1)])
)
def test_nz_pages_and_slots_out_of_range(place, weights, kv_mode):
    given, exact = npu_arguments(weights, kv_mode, (6,))
    given["cache_index"][[1, 3, 4]] = -1, PAGES * PAGE_SIZE, 2**32
    check(make_backend(place), given | {"cache_mode": "PA_NZ"}, exact)


@pytest.mark.parametrize("cache_mode", ["PA_BLK_BSND", "PA_BLK_NZ"])
def test_pages_for_a_batch(backend, cache_mode):
    given, exact = npu_arguments(0, 0, (3, 6))
    given |= {"cache_mode": cache_mode, "cache_index": np.array([[8, 2], [-1, 0], [5, PAGES]])}
    check(backend, given, exact, [[32, 33, 34, 35, 8, 9], [-1, -1, -1, -1, 0, 1], [20, 21, 22, 23, -1, -1]])


@pytest.mark.parametrize(
    ("ends", "pages", "slots"),
    [
        ([5, 5, 6, 10], [3, 1, 7, 0], [12, 13, 14, 15, 4, 28, 0, 1, 2, 3]),
        ([0, 1, 8], [2, 2**32, 6], [8, -1, -1, -1, -1, 24, 25, 26, -1, -1]),  # with tokens of no sequence
        ([-5, 2, 99], [1, 4], [4, 5, 16, 17, 18, 19, -1, -1, -1, -1]),  # and with too few pages
        ([], [], [-1] * 10),
        ([*[0] * 30, 1, *[1] * 40, 6, 10], [5, 0, 1, 2], [20, 0, 1, 2, 3, 4, 8, 9, 10, 11]),  # more than a warp's lanes
    ],
)
def test_pages_for_packed_sequences(backend, ends, pages, slots):
    given, exact = npu_arguments(0, 0, (10,))
    given |= {"cache_index": np.array(pages, np.int64), "actual_seq_len": np.array(ends, np.int32)}
    check(backend, given | {"cache_mode": "PA_BLK_BSND"}, exact, slots)


@pytest.mark.parametrize("leading", [(2, 3), (5,), (2, 0), (0,)], ids=str)
@pytest.mark.parametrize(("place", "weights", "kv_mode"), on_backends([(0, 0), (2, 3)], sm_90a=[(0, 0), (2, 3)]))
def test_caches_with_a_row_for_each_token(place, weights, kv_mode, leading):
    given, exact = npu_arguments(weights, kv_mode, leading, rows=leading)
    given |= {"cache_mode": "BSND" if len(leading) == 2 else "TND", "cache_index": None}
    check(make_backend(place), given, exact, np.arange(len(exact.cq)), functional=len(leading) == 2)


def test_the_functional_form_keeps_the_other_rows(backend):
    given, _ = npu_arguments(0, 0)
    given["kv_cache"] = np.random.default_rng(4).normal(size=(PAGES, PAGE_SIZE, 1, 1024)).astype(BF16)[..., :512]
    *_, kv_cache, _ = backend.call(npu_mla_prolog_v3_functional, **given)
    others = np.delete(np.arange(PAGES * PAGE_SIZE), given["cache_index"].ravel())
    assert_same_bits(kv_cache.reshape(-1, 512)[others], given["kv_cache"].reshape(-1, 512)[others])


@pytest.mark.parametrize("place", ["reference", "cpu-torch", pytest.param("torch", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [E8M0, INT8])
def test_exponents_come_back_in_the_dtype_that_they_were_given_in(place, dtype):
    backend, (given, _) = Torch("cpu") if place == "cpu-torch" else make_backend(place), npu_arguments(3, 0)
    expected = backend.call(npu_mla_prolog_v3, **given)
    given |= {name: x.view(dtype) for name, x in given.items() if name.startswith("dequant_scale")}
    results = backend.call(npu_mla_prolog_v3, **given)
    assert_same_bits(results[0], expected[0])
    assert_same_bits(results[4], expected[4].view(dtype))


def test_what_does_not_apply_has_the_shape_0():
    given, _ = npu_arguments(2, 0)
    assert [x.shape for x in npu_mla_prolog_v3(**given | {"query_norm_flag": False})[2:]] == [(0,)] * 3


@pytest.mark.parametrize("weights", [2, 4])
def test_one_factor_gives_the_true_score_of_a_quantised_query(weights):
    given, exact = npu_arguments(weights, 1, (8,))
    given["quant_scale_ckv"][0] = 127 / np.abs(exact.latent).max()  # so that nothing saturates
    query, query_rope, sigma, _, _ = npu_mla_prolog_v3(**given | {"cache_index": range(8)})
    out, lse = mla_attention(
        (query, query_rope),
        (given["kv_cache"], given["kr_cache"]),
        [[0, 1]],
        [8],
        cu_seqlens_q=[0, 8],
        scale=0.01,
        q_scale=sigma,
        k_scale=1 / given["quant_scale_ckv"],
        return_lse=True,
    )
    q, keys = np.concatenate(exact.queries(real(*exact.stored_cq()))[:2], -1), np.hstack([exact.latent, exact.rope])
    expected, expected_lse = attend(q, keys[:, None], keys[:, None, :512], scale=0.01)
    assert np.linalg.norm(out.astype(F64) - expected) <= 0.05 * np.linalg.norm(expected)
    np.testing.assert_allclose(lse, expected_lse, atol=0.06)


def test_the_signatures_are_upstreams():
    for function in (npu_mla_prolog_v3, npu_mla_prolog_v3_functional):
        parameters = inspect.signature(function).parameters.values()
        positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        assert positional == [*list(NPU_NAMES.values())[:9], "kv_cache", "kr_cache"]
        assert len(parameters) == 38


def refused(given, error, message):
    with pytest.raises(error, match=message):
        npu_mla_prolog_v3(**given)
    assert all((given[name].copy().view(np.uint8) == 0xFF).all() for name in ("kv_cache", "kr_cache"))


@pytest.mark.parametrize(("weights", "kv_mode"), sorted({*itertools.product(range(5), range(5))} - {*MODES}))
def test_other_pairs_of_modes_are_refused(weights, kv_mode):
    given = npu_arguments(weights, 0)[0] | {"kv_cache_quant_mode": kv_mode}
    refused(given, ValueError, f"kv_cache_quant_mode is {kv_mode}; weight_quant_mode {weights} needs 0")


@pytest.mark.parametrize(("weights", "kv_mode"), MODES)
def test_each_missing_or_needless_scale_and_wrong_flag_is_named(weights, kv_mode):
    given, _ = npu_arguments(weights, kv_mode)
    scales = [name for name in NPU_NAMES.values() if name.startswith("dequant")]
    for name in (*scales, "quant_scale_ckv", "quant_scale_ckr", "k_nope_clip_alpha"):
        if given.get(name) is None:
            refused(given | {name: np.ones(1, F32)}, ValueError, f"{name} was given; .*_mode . needs None")
        else:
            refused(given | {name: None}, TypeError, f"{name} is None; .*_mode . needs an array")
    for name in ("query_quant_mode", "ckvkr_repo_mode", "quant_scale_repo_mode"):
        wrong = 1 - given.get(name, 0)
        refused(given | {name: wrong}, ValueError, f"{name} is {wrong}; kv_cache_quant_mode {kv_mode} needs")


REFUSALS = [
    (0, 0, {"weight_quant_mode": 5}, ValueError, "weight_quant_mode is 5 .HiFloat8"),
    (0, 0, {"kv_cache_dtype": 290}, ValueError, "kv_cache_dtype is 290; it only marks HiFloat8"),
    (0, 0, {"weight_quant_mode": 2}, TypeError, "token_x has the dtype bf16; weight_quant_mode 2 needs int8"),
    (
        4,
        0,
        {"weight_quant_mode": 3},
        TypeError,
        "dequant_scale_x has the dtype fp32; weight_quant_mode 3 needs fp8_e8m0",
    ),
    (3, 0, {"smooth_scales_cq": np.ones((1, 192), F32)}, ValueError, "smooth_scales_cq was given"),
    (2, 0, {"smooth_scales_cq": 1.0}, TypeError, "smooth_scales_cq is 1.0; it needs an array"),
    (0, 0, {"cache_mode": "NZ"}, ValueError, "cache_mode is 'NZ'; it needs 'PA_BSND'"),
    (0, 0, {"cache_mode": "TND"}, ValueError, r"token_x has 3 axes; cache_mode 'TND' needs \[T, He\]"),
    (0, 0, {"cache_mode": "BSND"}, ValueError, r"kv_cache has the shape \[9, 4, 1, 512\]; it needs \[2, 3, 1, 512\]"),
    (0, 0, {"cache_mode": "PA_BLK_NZ"}, ValueError, r"cache_index has the shape \[2, 3\]; it needs \[2, 1\]"),
    (0, 0, {"cache_index": None}, TypeError, "cache_index is None; cache_mode 'PA_BSND' needs an array"),
    (0, 0, {"rmsnorm_epsilon_ckv": -1}, ValueError, "rmsnorm_epsilon_ckv is -1"),
    (0, 0, {"kr_cache": filled((9, 4, 1, 64), INT8)}, TypeError, "kr_cache has the dtype int8; .* needs bf16"),
    (0, 0, {"cache_mode": "PA_NZ", "kr_cache": filled((9, 4, 1, 96), BF16)[..., :64]}, ValueError, "needs dense pages"),
    (2, 1, {"quant_scale_ckv": np.ones((1, 512), F32)}, ValueError, "quant_scale_ckv has the shape .* needs one value"),
    (2, 3, {"cache_mode": "PA_NZ"}, ValueError, "cache_mode is 'PA_NZ'; kv_cache_quant_mode 3 needs 'PA_BSND'"),
    (2, 3, {"kr_cache": filled((9, 4, 1, 64), BF16)}, ValueError, "kr_cache has the shape .* needs an empty array"),
    (2, 3, {"tile_size": 64}, ValueError, "tile_size is 64; kv_cache_quant_mode 3 needs 128"),
]


@pytest.mark.parametrize(("weights", "kv_mode", "changes", "error", "message"), REFUSALS, ids=[r[4] for r in REFUSALS])
def test_a_refusal_names_the_argument_and_leaves_the_caches(weights, kv_mode, changes, error, message):
    refused(npu_arguments(weights, kv_mode)[0] | changes, error, message)


def test_packed_pages_need_their_lengths():
    given = npu_arguments(0, 0, (6,))[0] | {"cache_mode": "PA_BLK_BSND"}
    refused(given, TypeError, "actual_seq_len is None; cache_mode 'PA_BLK_BSND' with a token_x of")
