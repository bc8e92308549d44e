"""DeepSeek V4.1's rows of 528 and 288 bytes, whose layouts are spelled out here."""

import numpy as np
import pytest

from rtc_attn import append_mla_kv, mla_attention, sparse_mla_attention
from tests.support import oracle
from tests.support.arrays import noise
from tests.support.backends import OTHER_KINDS, make_backend
from tests.support.oracle import BF16, E2M1, E4M3, FP16, UINT8

SCALE = 512**-0.5


def rows_of_528(count):
    """The bytes, and the keys that they stand for. Each group's largest value needs its exponent."""
    rng = np.random.default_rng(528)
    values, exponents = (rng.normal(size=(count, 512)) * 60).astype(E4M3), rng.integers(118, 123, (count, 16), UINT8)
    values[:, ::32] = 320
    return np.hstack([values.view(UINT8), exponents]), values.astype(float) * 2.0 ** (exponents - 127.0).repeat(32, 1)


def rows_of_288(count):
    rng = np.random.default_rng(288)
    codes, scales = rng.integers(16, size=(count, 512), dtype=UINT8), rng.uniform(0.1, 0.6, (count, 32)).astype(E4M3)
    codes[:, ::16] = 15
    stored = np.hstack([codes[:, ::2] | codes[:, 1::2] << 4, scales.view(UINT8)])
    return stored, E2M1[codes] * scales.astype(float).repeat(16, 1)


ROWS = {"flashmla_528": rows_of_528, "flashmla_288": rows_of_288}


@pytest.mark.parametrize("kv_format", ROWS)
def test_append_writes_these_bytes(backend, kv_format):
    stored, keys = ROWS[kv_format](6)
    cache = backend.put(np.zeros((2, 3, stored.shape[1]), UINT8))
    append_mla_kv(backend.put(keys.astype(BF16)), cache, list(range(6)), kv_format=kv_format)
    np.testing.assert_array_equal(backend.get(cache).reshape(6, -1), stored)


def check_one_softmax(backend, dtype):
    (window, near), (compressed, far), rng = rows_of_528(48), rows_of_288(130), np.random.default_rng(0)
    window[47], compressed[129] = 0xFF, 0xFF  # NaN, in slots that no list has
    q = noise(0, 3, 16, 512, dtype=dtype)
    indices, extra = rng.integers(-5, 47, (3, 40)), rng.integers(-20, 129, (3, 90))
    second = {"extra_kv_cache": compressed.reshape(10, 13, 288), "extra_indices": extra}
    formats = {"kv_format": "flashmla_528", "extra_kv_format": "flashmla_288"}
    out = backend.call(sparse_mla_attention, q, window.reshape(3, 16, 528), indices, scale=SCALE, **second, **formats)
    for t, (first, other) in enumerate(zip(indices, extra, strict=True)):
        keys = np.vstack([near[first[first >= 0]], far[other[other >= 0]]])[:, None]
        oracle.assert_attends(out[None, t], q[None, t], keys, keys, dtype, scale=SCALE)


def test_a_window_of_528_and_compressed_keys_of_288_share_a_softmax(backend):
    check_one_softmax(backend, BF16)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_they_do_on_the_other_kinds_of_chip(kind):
    check_one_softmax(make_backend(f"emulated-{kind}"), FP16 if kind == "sm_75" else BF16)


@pytest.mark.parametrize("kv_format", ROWS)
def test_dense_attention(unemulated, kv_format):
    (stored, keys), q = ROWS[kv_format](192), noise(0, 1, 16, 512)
    arrays = q, stored.reshape(3, 64, -1), np.array([[0, 1, 2]]), np.array([150])
    out = unemulated.call(mla_attention, *arrays, scale=SCALE, kv_format=kv_format)
    oracle.assert_attends(out, q, keys[:150, None], keys[:150, None], BF16, scale=SCALE)


def test_no_other_formats_mix():
    q, indices = noise(0, 1, 16, 512), np.zeros((1, 4), np.int32)
    second = {
        "extra_kv_cache": np.zeros((1, 4, 288), UINT8),
        "extra_indices": indices,
        "extra_kv_format": "flashmla_288",
    }
    with pytest.raises(ValueError, match=r"extra_kv_cache has tokens of DeepSeek V4\.1's rows; it needs those of"):
        sparse_mla_attention(q, np.zeros((1, 4, 584), UINT8), indices, scale=SCALE, kv_format="flashmla_584", **second)


def test_packed_rows_do_not_mix_with_a_pair_of_the_same_dtypes():
    q, indices, rows = noise(0, 1, 16, 576), np.zeros((1, 4), np.int32), np.zeros((1, 4, 656), UINT8)
    pair = np.zeros((1, 4, 512), UINT8), np.zeros((1, 4, 64), BF16)
    second = {"extra_kv_cache": pair, "extra_indices": indices, "extra_kv_format": "fp8_e4m3"}
    with pytest.raises(ValueError, match=r"tokens of 512 fp8_e4m3 \+ 64 bf16; it needs those of .*flashmla_656"):
        sparse_mla_attention(q, rows, indices, scale=SCALE, kv_format="flashmla_656", **second)


def test_k_scale_reaches_the_second_cache_when_the_first_has_no_pages(backend):
    (stored, keys), q, indices = rows_of_288(16), noise(0, 1, 16, 512), np.arange(16)[None]
    second = {"extra_kv_cache": stored[None], "extra_indices": indices, "extra_kv_format": "flashmla_288"}
    first = np.zeros((0, 16, 528), UINT8), indices * 0 - 1
    out = backend.call(sparse_mla_attention, q, *first, scale=SCALE, k_scale=2.0, kv_format="flashmla_528", **second)
    oracle.assert_attends(out, q, 2 * keys[:, None], 2 * keys[:, None], BF16, scale=SCALE)
