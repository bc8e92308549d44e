"""Logits at the limits of what fp32 and the weights' types can hold."""

import numpy as np
import pytest

from rtc_attn import attention
from tests.support import oracle
from tests.support.arrays import normal
from tests.support.oracle import BF16, E4M3, FP16, assert_same_bits


@pytest.mark.parametrize("q_len", [1, 40])
@pytest.mark.parametrize(("dtype", "size"), [(FP16, 3e3), (FP16, 1e4), (BF16, 1e5)])
def test_huge_logits_pick_one_value(any_schedule, dtype, size, q_len):
    q, k = ((size * normal(1, n, 2, 64, dtype=np.float32)).astype(dtype) for n in (q_len, 300))
    v = normal(1, 300, 2, 64, dtype=dtype)
    best = np.einsum("qhd,khd->qhk", q[0].astype(float), k[0].astype(float)).argmax(axis=-1)
    assert_same_bits(any_schedule.call(attention, q, k, v)[0], v[0, best, np.arange(2)])


@pytest.mark.parametrize("q_len", [1, 40])
@pytest.mark.parametrize("low", [-3e7, -1e8])
def test_a_large_finite_bias_hides_the_first_keys_in_fp16(any_schedule, low, q_len):
    q, (k, v) = normal(1, q_len, 2, 64, dtype=FP16), normal(2, 1, 300, 2, 64, dtype=FP16)
    finite, infinite = (np.where(np.arange(300) < 150, x, 0).astype(np.float32) for x in (low, -np.inf))
    assert_same_bits(*(any_schedule.call(attention, q, k, v, bias=bias, num_splits=1) for bias in (finite, infinite)))


def test_a_sharp_softmax_in_fp8(any_schedule):
    """q and k are small integers. Hopper sums those exactly, and any other score only to about 1 part in 2,000."""
    rng = np.random.default_rng(0)
    q, k = (rng.integers(-2, 3, (1, tokens, 1, 128)).astype(E4M3) for tokens in (70, 2500))
    v, scale = normal(1, 2500, 1, 128, dtype=E4M3), 0.2
    out, lse = any_schedule.call(attention, q, k, v, scale=scale, num_splits=1, return_lse=True)

    q, k, v = (x[0, :, 0].astype(np.float64) for x in (q, k, v))
    logits = q @ k.T * scale
    weights = 256 * np.exp(logits - logits.max(axis=1, keepdims=True))
    exact, plain = (w @ v / weights.sum(axis=1, keepdims=True) for w in (weights, weights.astype(E4M3).astype(float)))
    oracle.assert_as_good_as_plain(out[0, :, 0], exact, plain.astype(BF16))
    oracle.assert_lse_close(lse[0, :, 0], np.logaddexp.reduce(logits, axis=1))


@pytest.mark.parametrize(("drift", "error"), [(0, 0), (40, 0), (-15, 0), (-200, 1e-6)])
def test_fp8_gives_the_same_result_without_the_lse(device, drift, error):
    """Hopper then leaves most weights out of the exact sums. Those also limit how far the row max falls, so logits
    that `drift` far down from the first key to the last are rounded differently."""
    q, k, v = (normal(1, tokens, 1, 128, dtype=E4M3) for tokens in (70, 2500, 2500))
    q[..., 0], k[0, :, 0, 0] = 8, np.linspace(0, drift, 2500) * 128**0.5 / 8
    keywords = {"num_splits": 1, "out_dtype": "fp32"}
    out, _ = device.call(attention, q, k, v, return_lse=True, **keywords)
    assert np.abs(device.call(attention, q, k, v, **keywords) - out).max() <= error


@pytest.mark.parametrize("strong_key", [0, 1000])
def test_a_strong_key_does_not_flush_the_fp8_weights_of_many_weak_ones(any_schedule, strong_key):
    """Each weak key has 2^-19 of the strong one's weight, below the range of e4m3. Only they have a value."""
    keys, gap = 16384, 13.0
    q, k, v = np.zeros((1, 64, 1, 16), E4M3), np.zeros((1, keys, 1, 16), E4M3), np.ones((1, keys, 1, 16), E4M3)
    q[..., 0], k[0, strong_key, 0, 0], v[0, strong_key] = 1, gap, 0
    out = any_schedule.call(attention, q, k, v, scale=1.0, num_splits=1, out_dtype="fp32")
    weak = (keys - 1) * np.exp(-gap)
    np.testing.assert_allclose(out, weak / (1 + weak), rtol=2**-3)


def test_what_fp8_promotion_rounds_off_is_not_lost(any_schedule):
    """Two strong keys have values whose sum needs 11 bits, and promoted sums keep 8. No other key counts."""
    q, k, v = np.zeros((1, 64, 1, 16), E4M3), *np.zeros((2, 1, 4000, 1, 16), E4M3)
    q[..., 0], k[0, :2, 0, 0], v[0, 0], v[0, 1] = 1, 40, 1.875, 9 / 512
    out = any_schedule.call(attention, q, k, v, scale=1.0, num_splits=1, out_dtype="fp32")
    np.testing.assert_allclose(out, (1.875 + 9 / 512) / 2, rtol=2**-12)
