"""NVFP4 caches, against a layout and a rounding that share no code with the package."""

import copy
from dataclasses import replace

import numpy as np
import pytest

import rtc_attn
from rtc_attn import PagedKVCache, append_kv, copy_kv, gather_kv, paged_attention
from tests.support import oracle
from tests.support.arrays import int_zeros, noise, zeros
from tests.support.decode_cases import by_name
from tests.support.nvfp4_cases import CASES, NVFP4, SPARSE_CASE, Inputs, SparseInputs, pages_of, real_of
from tests.support.oracle import BF16, E4M3, UINT8

# Each of these takes other kernels.
MORE_CASES = [
    replace(case, name=f"{case.name} with heads of {dims}", dims=dims)
    for case in (CASES[0], CASES[3])
    for dims in ((64, 64), (256, 256), (512, 512), (64, 320))
]


@by_name(CASES)
def test_attention(any_schedule, case):
    Inputs(case).run_into_junk_and_check(any_schedule)


@by_name(MORE_CASES)
def test_other_head_sizes(unemulated, case):
    Inputs(case).run_into_junk_and_check(unemulated)


def test_sparse_attention(backend):
    SparseInputs(SPARSE_CASE).run_into_junk_and_check(backend)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_append_writes_these_bytes_and_gather_reads_them(backend, layout):
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(16, size=(3, 4, 2, 192), dtype=UINT8), rng.uniform(0.02, 400, (3, 4, 2, 12))
    codes[..., ::16] = 7  # so that the largest value of each group gives its scale
    real, slots = real_of(codes, scales.astype(E4M3)).reshape(12, 2, 192), rng.permutation(12)
    expected = pages_of(*(x.swapaxes(1, 2) if layout == "HND" else x for x in (codes, scales.astype(E4M3))))
    caches, keywords = backend.put((expected * 0, expected * 0)), {"layout": layout, "v_scale": 0.25, **NVFP4}
    tokens = backend.put((real[slots].astype(BF16), (real[slots] / 4).astype(BF16)))
    append_kv(*tokens, *caches, backend.put(slots), **keywords)
    for cache in caches:
        np.testing.assert_array_equal(backend.get(cache), expected)
    k, v = map(backend.get, gather_kv(*caches, backend.put(np.arange(12)), out_dtype="fp32", **keywords))
    np.testing.assert_array_equal([k, 4 * v], [real, real])


def test_ties_go_to_even_large_values_saturate_and_nan_spoils_only_its_group(backend):
    k = np.zeros((1, 1, 64), np.float32)
    k[0, 0, :8] = 6, 0.25, 0.75, -1.25, 1.75, 2.5, -3.5, 5
    k[0, 0, 16:19], k[0, 0, 32:34] = (1e6, -np.inf, 448), (1, np.nan)
    k[0, 0, 48] = 2.0**-8  # whose scale would round to 0
    caches = backend.put((np.zeros((1, 4, 1, 36), UINT8), np.zeros((1, 4, 1, 36), UINT8)))
    append_kv(*backend.put((k, k)), *caches, [2], **NVFP4)
    got = backend.get(gather_kv(*caches, [2], out_dtype="fp32", **NVFP4)[0])[0, 0]
    assert got[:8].tolist() == [6, 0, 1, -1, 2, 2, -4, 4]
    assert got[16:19].tolist() == [2688, -2688, 448]
    assert got[48] == 2.0**-8
    assert np.isnan(got).tolist() == [32 <= channel < 48 for channel in range(64)]


def test_copy_moves_a_tokens_values_and_scales(backend):
    rng = np.random.default_rng(0)
    parts = [rng.integers(16, size=(2, 4, 3, width), dtype=UINT8) for width in (64, 4)]
    caches = backend.put((pages_of(*parts), pages_of(*parts)))
    copy_kv(*caches, [0, 5], [5, 6], **NVFP4)
    for part in parts:
        part[1, 1:3] = part[0, 0].copy(), part[1, 1].copy()
    for cache in caches:
        np.testing.assert_array_equal(backend.get(cache), pages_of(*parts))


@pytest.mark.parametrize("size", [1e-4, 1, 1e4])
def test_a_paged_kv_cache_needs_no_calibration_and_its_forks_and_copies_agree(backend, size):
    q, k, v = noise(0, 1, 8, 64), noise(1, 1, 41, 2, 64), (noise(2, 1, 41, 2, 64) * size).astype(BF16)
    cache = PagedKVCache(8, num_kv_heads=2, head_dim=64, like=backend.put(q), dtype="nvfp4")
    cache.append(["a"], *backend.put((k[:, :40], v[:, :40])))
    cache.fork("a", "b")
    cache.append(["b"], *backend.put((k[:, 40], v[:, 40])))
    out = backend.call(cache.attend, ["b"], q)
    exact = oracle.attend(q.astype(float), k[0].astype(float), v[0].astype(float))[0]
    assert np.linalg.norm(out.astype(float) - exact) < 0.2 * np.linalg.norm(exact)  # k and v are each off by a tenth
    oracle.assert_same_bits(backend.call(copy.deepcopy(cache).attend, ["b"], q), out)


PAGES = np.zeros((2, 16, 2, 36), UINT8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache": np.zeros((2, 16, 2, 32), UINT8)}, "rows of 32 bytes; nvfp4 needs 9"),
        ({"cache": np.zeros((2, 16, 4, 36), UINT8)[:, :, ::2]}, "each page needs to be contiguous"),
        ({"cache": np.zeros((2, 16, 2, 72), UINT8)}, "k_cache has a head size of 128; it needs that of q, 64"),
        ({"cache": zeros(2, 16, 2, 36)}, "kv_format is nvfp4, but k_cache is bf16"),
        ({"k_scale": np.ones((1, 1, 2, 64), np.float32)}, "64 values along its last axis; with nvfp4 it needs 1"),
    ],
)
def test_bad_caches_are_refused(change, message):
    cache, scale = change.get("cache", PAGES), change.get("k_scale")
    with pytest.raises(ValueError, match=message):
        paged_attention(zeros(1, 2, 64), cache, cache, int_zeros(1, 1), int_zeros(1), k_scale=scale, **NVFP4)


CALLS = {
    "paged_attention": lambda k, v: paged_attention(zeros(1, 2, 64), k, v, [[0]], [1], **NVFP4),
    "sparse_attention": lambda k, v: rtc_attn.sparse_attention(zeros(1, 2, 64), k, v, [[0]], [1], [[0]], **NVFP4),
    "append_kv": lambda k, v: append_kv(*zeros(2, 1, k.shape[2], 64), k, v, [0], **NVFP4),
    "copy_kv": lambda k, v: copy_kv(k, v, [0], [1], **NVFP4),
    "gather_kv": lambda k, v: gather_kv(k, v, [0], **NVFP4),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("part", [np.s_[:, :8], np.s_[:, 8:], np.s_[:1, :15], np.s_[::-1, :8]], ids=str)
def test_a_slice_of_the_tokens_is_refused(call, part):
    interleaved = np.zeros((2, 2, 16, 2, 36), UINT8).swapaxes(0, 1)
    for k, v in (np.stack([PAGES, PAGES]), interleaved):
        with pytest.raises(ValueError, match="k_cache has gaps between its pages"):
            CALLS[call](k[part], v[part])


@pytest.mark.parametrize("call", CALLS)
def test_a_slice_of_the_heads_is_refused(call):
    k, v = np.zeros((2, 2, 2, 16, 36), UINT8).swapaxes(2, 3)
    with pytest.raises(ValueError, match="v_cache has gaps between its pages"):
        CALLS[call](k[:, :, :1].copy(), v[:, :, :1])


def test_interleaved_pages_are_served_and_a_slice_with_their_strides_is_refused_on_a_warm_call(backend):
    tokens, slots = backend.put((noise(0, 3, 2, 64), noise(1, 3, 2, 64))), backend.put(np.array([0, 9, 15]))

    def round_trip(k, v):
        append_kv(*tokens, k, v, slots, **NVFP4)
        return np.stack([backend.get(x) for x in gather_kv(k, v, slots, **NVFP4)])

    expected = round_trip(*backend.put((PAGES[:, :8].copy(), PAGES[:, :8].copy())))
    pairs, layers = backend.put((np.zeros((2, 2, 8, 2, 36), UINT8), np.zeros((2, 3, 2, 8, 2, 36), UINT8)))
    for k, v in ((pairs[:, 0], pairs[:, 1]), (pairs[:, 1], pairs[:, 0]), (layers[:, 1, 0], layers[:, 1, 1])):
        oracle.assert_same_bits(round_trip(k, v), expected)
    k, v = (backend.put(PAGES.copy())[:, :8] for _ in "kv")
    with pytest.raises(ValueError, match="k_cache has gaps between its pages"):
        round_trip(k, v)


def test_the_check_of_interleaved_pages_survives_the_replay_for_new_sizes(device):
    for tokens in range(1, 9):
        rows, slots = device.put((noise(0, tokens, 2, 64), np.arange(tokens)))
        pairs = device.put(np.zeros((tokens + 1, 2, 8, 2, 36), UINT8))
        append_kv(rows, rows, pairs[:, 0], pairs[:, 1], slots, **NVFP4)
    k, v = (device.put(np.zeros((20, 16, 2, 36), UINT8))[:, :8] for _ in "kv")
    with pytest.raises(ValueError, match="k_cache has gaps between its pages"):
        append_kv(rows, rows, k, v, slots, **NVFP4)


def test_pages_may_be_padded_to_their_alignment():
    k, v = np.zeros((2, 3, 80), UINT8)[..., :72].reshape(2, 3, 1, 2, 36)
    append_kv(*np.full((2, 1, 2, 64), 6, BF16), k, v, [2], **NVFP4)
    assert (gather_kv(k, v, [2], **NVFP4)[0] == 6).all()


def byte_caches(widths):
    return [np.arange(8 * width).astype(UINT8).reshape(2, 4, 1, width) for width in widths]


@pytest.mark.parametrize("widths", [(36, 36), (72, 72), (144, 72), (108, 288), (144, 144), (288, 288)], ids=str)
def test_copy_asks_for_the_format_of_rows_as_wide_as_nvfp4s(widths):
    with pytest.raises(TypeError, match=f"rows of {widths[0]} bytes, as an NVFP4 cache has, so kv_format needs"):
        copy_kv(*byte_caches(widths), [0], [5])


@pytest.mark.parametrize(
    ("widths", "kv_format"), [((128, 128), None), ((144, 128), None), ((576, 576), None), ((144, 144), "fp8_e4m3")]
)
def test_copy_takes_other_bytes_as_8_bit(widths, kv_format):
    k, v = byte_caches(widths)
    copy_kv(k, v, [0], [5], kv_format=kv_format)
    np.testing.assert_array_equal(k[1, 1], k[0, 0])


def test_a_cache_has_no_wider_rows_than_copy_recognises():
    with pytest.raises(ValueError, match=r"rows of 324 bytes; .* up to 512"):
        copy_kv(*byte_caches((324, 324)), [0], [5], **NVFP4)


def test_keys_that_are_not_paged_cannot_be_nvfp4():
    """A slice of their tokens would look like a shorter page."""
    with pytest.raises(ValueError, match="kv_format is 'nvfp4'"):
        rtc_attn.attention(zeros(2, 1, 2, 64), PAGES, PAGES, **NVFP4)
