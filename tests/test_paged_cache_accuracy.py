"""The error of a quantised PagedKVCache on keys that are unlike normal noise."""

import numpy as np
import pytest

from rtc_attn import PagedKVCache
from tests.support import oracle
from tests.support.oracle import BF16

HEADS, KV_HEADS, DIM = 8, 2, 64


def errors_beside_16_bits(backend, dtype, k, first_tokens, q_len, **keywords):
    """Of out, relative in the 2-norm, and of the LSE. Two sequences have the keys k and -k."""
    rng, k = np.random.default_rng(1), np.stack([k, -k]).astype(BF16)
    q, v = rng.normal(size=(2, q_len, HEADS, DIM)).astype(BF16), rng.normal(size=k.shape).astype(BF16)
    cache = PagedKVCache(40, num_kv_heads=KV_HEADS, head_dim=DIM, like=backend.put(v), dtype=dtype)
    for part in (np.s_[:, :first_tokens], np.s_[:, first_tokens:]):
        cache.append([0, 1], backend.put(k[part]), backend.put(v[part]))
    out, lse = backend.call(cache.attend, [0, 1], q, return_lse=True, **keywords)
    results = (oracle.attend(*(x[b].astype(float) for x in (q, k, v)), **keywords) for b in (0, 1))
    exact, exact_lse = map(np.stack, zip(*results, strict=True))
    return np.array([np.linalg.norm(out.astype(float) - exact) / np.linalg.norm(exact), np.std(lse - exact_lse)])


@pytest.mark.parametrize("dtype", ["fp8_e4m3", "int8", "nvfp4"])
@pytest.mark.parametrize(("first_tokens", "q_len"), [(1, 4), (200, 4), (200, 40)])
@pytest.mark.parametrize("rules", [{}, {"softcap": 50.0, "sinks": np.linspace(0, 30, HEADS)}], ids=["plain", "capped"])
def test_constants_in_some_key_channels_cost_little_accuracy(backend, dtype, first_tokens, q_len, rules):
    k, constants = np.random.default_rng(0).normal(size=(256, KV_HEADS, DIM)), 100 * (np.arange(DIM) % 16 == 3)
    without, beside = (
        errors_beside_16_bits(backend, dtype, x, first_tokens, q_len, **rules) for x in (k, k + constants)
    )
    assert beside[0] <= 2 * without[0]
    assert beside[1] <= (0.04 if dtype == "nvfp4" else 0.01)  # e2m1 rounds four times as coarsely as e4m3


@pytest.mark.parametrize("first_key", [1000.0, 1e20, np.nan])
def test_an_unusual_first_key_spoils_no_later_one(backend, first_key):
    k = np.random.default_rng(0).normal(size=(100, KV_HEADS, DIM))
    usual = errors_beside_16_bits(backend, "int8", k, 1, 4, window=(64, 0))
    k[0, :, ::2] = first_key
    assert errors_beside_16_bits(backend, "int8", k, 1, 4, window=(64, 0)).tolist() == usual.tolist()
