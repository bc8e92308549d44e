"""A result does not depend on how the keys were split, however large the logits are.

In each test all keys of a row have one huge logit, so the result is the mean of the values.
"""

import numpy as np
import pytest

from rtc_attn import attention, mla_attention, paged_attention, sparse_mla_attention
from rtc_attn.compat.paddle import block_multihead_attention
from rtc_attn.experimental import Variant
from rtc_attn.ops.attention.checks import DENOMINATORS
from rtc_attn.ops.merge_states import merge_partial_states
from tests.support import oracle
from tests.support.oracle import BF16, FP16

KEYS = 900
LOWEST = float(np.finfo(np.float32).min)
huge_biases = pytest.mark.parametrize("bias", [-1e9, LOWEST, 1e9], ids=str)
splits = pytest.mark.parametrize("num_splits", [None, 1, 3])


def rising_values(*shape, dtype=BF16):
    """[KEYS, *shape], which rise from key to key, so that any part of them has another mean."""
    trend = np.linspace(-2, 2, KEYS).reshape(-1, *[1] * len(shape)) ** 3
    return (trend + np.random.default_rng(0).normal(1, 0.2, (KEYS, *shape))).astype(dtype)


def assert_is_the_mean(out, values, sinks=0):
    """`out` is fp32, and every weight is a power of two, so only the sums are rounded."""
    mean = values.astype(np.float64).sum(axis=0) / (KEYS + sinks)
    np.testing.assert_allclose(out, np.broadcast_to(mean, out.shape), rtol=1e-4)


def paged(values, block_size):
    """A cache that holds [KEYS, ...] from its start, its table and its length."""
    pages = -(-KEYS // block_size)
    cache = np.resize(values, (pages, block_size, *values.shape[1:]))
    return cache, np.arange(pages, dtype=np.int32)[None], np.array([KEYS], np.int32)


@huge_biases
@splits
@pytest.mark.parametrize("q_len", [1, 40], ids=["decode", "prefill"])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_a_huge_bias_over_all_keys(any_schedule, dtype, q_len, num_splits, bias):
    q, v = np.zeros((1, q_len, 2, 64), dtype), rising_values(2, 64, dtype=dtype)
    keywords = {"bias": np.full(KEYS, bias, np.float32), "out_dtype": "fp32", "return_lse": True}
    out, lse = any_schedule.call(attention, q, v[None], v[None], num_splits=num_splits, **keywords)
    assert_is_the_mean(out, v)
    oracle.assert_lse_close(lse, np.full(lse.shape, bias))


@huge_biases
@pytest.mark.parametrize("hints", [{}, {"num_splits": 3}, {"batch_invariant": True}], ids=str)
def test_a_huge_bias_in_paged_decode_and_a_sink_of_the_same_size(backend, hints, bias):
    v = rising_values(2, 64)
    cache, table, length = paged(v, 16)
    keywords = {"bias": np.full(KEYS, bias, np.float32), "sinks": np.full(8, bias, np.float32), "out_dtype": "fp32"}
    out = backend.call(paged_attention, np.zeros((1, 8, 64), BF16), cache, cache, table, length, **keywords, **hints)
    assert_is_the_mean(out, np.repeat(v, 4, axis=1), sinks=1)


@huge_biases
@splits
@pytest.mark.parametrize("heads", [2, 64])
def test_a_huge_bias_in_mla(backend, heads, num_splits, bias):
    kv = rising_values(576)
    keywords = {"bias": np.full(KEYS, bias, np.float32), "scale": 0.1, "out_dtype": "fp32", "num_splits": num_splits}
    out = backend.call(mla_attention, np.zeros((1, heads, 576), BF16), *paged(kv, 64), **keywords)
    assert_is_the_mean(out, kv[:, :512])


@splits
@pytest.mark.parametrize("q_len", [1, 80], ids=["decode", "prefill"])
def test_a_variant_that_masks_with_the_most_negative_float(device, q_len, num_splits):
    q, v = np.zeros((1, q_len, 2, 64), BF16), rising_values(2, 64)
    keys, variant = np.concatenate([v[:300], v])[None], Variant(score="low", keep="k_pos >= 300", low=LOWEST)
    out = device.call(attention, q, keys, keys, variant=variant, num_splits=num_splits, out_dtype="fp32")
    assert_is_the_mean(out, v)


@huge_biases
def test_paddles_decode_counts_its_own_key_as_one_among_the_others(backend, bias):
    """Over a uint8 cache, a kernel after attention adds that key."""
    caches = np.full((2, 2, 2, 16, 64), 128, np.uint8)  # zeros, and only the new value is not
    qkv, scales, starts = np.zeros((1, 12, 64), BF16), np.ones(2, np.float32), np.array([0, 1], np.int32)
    qkv[:, 10:] = 20
    names = [f"cache_{side}_{kind}_scales" for kind in ("quant", "dequant") for side in "kv"]
    lengths = np.array([[0], [19], [1]], np.int32)
    arrays = (qkv.reshape(1, -1), *caches, *lengths, starts, starts, starts, starts, starts[None])
    keywords = dict.fromkeys(names, scales) | {"tgt_mask": np.full((1, 1, 1, 32), bias, np.float32), "block_size": 16}
    assert (backend.call(block_multihead_attention, *arrays, **keywords)[0] == 1).all()


# No power of two, so that a score times the scale has to be rounded.
huge_scales = pytest.mark.parametrize("scale", [1.1e5, -1.3e7, 1.7e12], ids=str)


@huge_scales
@splits
@pytest.mark.parametrize("q_len", [1, 40], ids=["decode", "prefill"])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_equal_keys_with_a_huge_product(any_schedule, dtype, q_len, num_splits, scale):
    q, k = np.full((1, q_len, 2, 64), 3, dtype), np.full((1, KEYS, 2, 64), 7, dtype)
    v = rising_values(2, 64, dtype=dtype)
    out = any_schedule.call(attention, q, k, v[None], scale=scale, num_splits=num_splits, out_dtype="fp32")
    assert_is_the_mean(out, v)


@huge_scales
@splits
@pytest.mark.parametrize("heads", [2, 64])
@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])
def test_equal_rope_parts_with_a_huge_product_in_mla(backend, is_sparse, heads, num_splits, scale):
    q, kv = np.zeros((1, heads, 576), BF16), rising_values(576)
    q[..., 512:], kv[:, 512:] = 3, 7
    cache, table, length = paged(kv, 64)
    function, keys = (sparse_mla_attention, [np.arange(KEYS)[None]]) if is_sparse else (mla_attention, [table, length])
    out = backend.call(function, q, cache, *keys, scale=scale, num_splits=num_splits, out_dtype="fp32")
    assert_is_the_mean(out, kv[:, :512])


@pytest.mark.parametrize("q_len", [1, 40], ids=["decode", "prefill"])
def test_the_most_negative_floats_keep_their_order(any_schedule, q_len):
    """One mask of float32's lowest value, and a weaker one of 0.7 times that."""
    v, bias = rising_values(2, 64), np.full(KEYS, LOWEST, np.float32)
    bias[500] *= 0.7
    out, lse = any_schedule.call(
        attention, np.zeros((1, q_len, 2, 64), BF16), v[None], v[None], bias=bias, return_lse=True
    )
    oracle.assert_same_bits(out, np.broadcast_to(v[500], out.shape))
    oracle.assert_lse_close(lse, np.full(lse.shape, bias[500]))


@huge_biases
@pytest.mark.parametrize("q_len", [1, 40], ids=["decode", "prefill"])
def test_partial_states_merge_in_any_number_of_steps(backend, q_len, bias):
    q, v = backend.put(np.zeros((1, q_len, 2, 64), BF16)), rising_values(2, 64)
    keywords = {"bias": backend.put(np.full(1, bias, np.float32)), "out_dtype": "fp32", "return_lse": DENOMINATORS}
    first, second, third = (
        attention(q, part, part, num_splits=2, **keywords)
        for part in backend.put(tuple(np.split(v[None], [30, 700], 1)))
    )
    merged = merge_partial_states(*zip(first, second, strict=True), is_final=False)
    out, lse = map(backend.get, merge_partial_states(*zip(merged, third, strict=True), is_final=True))
    assert_is_the_mean(out, v)
    oracle.assert_lse_close(lse, np.full(out.shape[:-1], bias))
