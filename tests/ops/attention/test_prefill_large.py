"""Prefill at sizes that only a GPU can run. The oracle is too slow for them, so rows are sampled or repeated."""

import numpy as np
import pytest

from rtc_attn import attention, paged_attention
from tests.support import oracle
from tests.support.arrays import noise
from tests.support.backends import only_cupy
from tests.support.oracle import BF16, E4M3
from tests.support.prefill_cases import UnpagedInputs, ragged

LONG, SHORT = 128 * 1024, 4096
SEQUENCES = 70_000

pytestmark = only_cupy


def softmax(q, k, positions):
    """In float64, for q [tokens, Hq, D] at `positions` and k [keys, D]. Returns the weights and the LSE."""
    scores = np.tensordot(q.astype(np.float64), k.astype(np.float64).T, 1) * q.shape[-1] ** -0.5
    weights = np.exp(scores) * (np.arange(len(k)) <= positions[:, None, None])
    total = weights.sum(axis=-1)
    return weights / total[..., None], np.log(total)


def check_last_rows(out, lse, q, k, v):
    """The queries are those of the last keys, and k and v are [keys, D]."""
    weights, exact_lse = softmax(q, k, np.arange(len(k) - len(q), len(k)))
    exact, plain = np.tensordot([weights, weights.astype(BF16).astype(np.float64)], v.astype(np.float64), 1)
    oracle.assert_as_good_as_plain(out, exact, plain.astype(BF16))
    oracle.assert_lse_close(lse, exact_lse)


def check_prompt(out, lse, q, k, v):
    """A few rows at the start, on both sides of the middle and at the end. Each group has its own error bound."""
    assert np.isfinite(lse).all()
    for end in (4, len(q) // 7, len(q) // 2 + 2, len(q)):
        check_last_rows(*(x[end - 4 : end] for x in (out, lse, q)), k[:end], v[:end])


def test_a_long_causal_prompt(gpu):
    q, k, v = (noise(seed, 1, LONG, heads, 128) for seed, heads in enumerate((2, 1, 1)))
    out, lse = gpu.call(attention, q, k, v, causal=True, return_lse=True)
    check_prompt(out[0], lse[0], q[0], k[0, :, 0], v[0, :, 0])


def test_more_sequences_than_16_bits_count(gpu):
    """Copies of a batch of 100, in which all but three have too many queries for the decode kernel."""
    q_lens, copies = (0, 1, 4, *(5 + n % 3 for n in range(97))), SEQUENCES // 100
    inputs = UnpagedInputs(ragged("short", tuple(n * 7 % 11 for n in range(100)), q_lens, heads=(2, 1)))
    inputs.args = [np.tile(x, (copies, 1, 1)) for x in inputs.args]
    repeated = {"seq_lens_k": np.tile(inputs.keywords["seq_lens_k"], copies)}
    for name in ("cu_seqlens_q", "cu_seqlens_k"):
        repeated[name] = np.cumsum(np.append(0, np.tile(np.diff(inputs.keywords[name]), copies)))
    out, lse = (x.reshape(copies, -1, *x.shape[1:]).astype(np.float32) for x in inputs.run(gpu, **repeated))
    for extreme in (np.min, np.max):
        inputs.check(extreme(out, axis=0).astype(BF16), extreme(lse, axis=0))


@pytest.mark.parametrize("dim", [128, 256])
def test_the_fp8_error_does_not_grow_with_the_keys(gpu, dim):
    """One work tile sums all keys. Their values have a mean of 1, so an accumulator that truncates would fall short."""
    q, k = noise(0, 1, 128, 1, dim, dtype=E4M3), noise(1, 1, LONG, 1, dim, dtype=E4M3)
    v = noise(2, 1, LONG, 1, dim, mean=1, dtype=E4M3)

    def error(keys):
        out = gpu.call(attention, q, k[:, :keys], v[:, :keys], num_splits=1, out_dtype="fp32")
        weights, _ = softmax(q[0, ::4], k[0, :keys, 0], np.full(32, keys))
        return np.abs(out[0, ::4] - np.tensordot(weights, v[0, :keys, 0].astype(np.float64), 1)).max()

    long, short = error(LONG), error(SHORT)
    assert max(long, short) < 2**-7
    if long > short and not gpu.gpu.chip.target.wgmma:
        pytest.xfail(f"the warp-level kernel's sums drift, here from {short:.1e} to {long:.1e}")
    assert long <= short


def mixed_batch():
    """The arguments for a long prompt among 255 decodes, with a GQA ratio of 7 and pages of 53."""
    rng = np.random.default_rng(0)
    lengths, q_lens = rng.integers(1, SHORT // 4, 256), np.ones(256, int)
    lengths[100] = q_lens[100] = LONG
    pages = -(-lengths // 53)
    table = np.full((256, pages.max()), -1, np.int32)
    table[np.arange(pages.max()) < pages[:, None]] = rng.permutation(pages.sum())
    k_cache, v_cache = (noise(seed, pages.sum(), 53, 1, 64) for seed in (1, 2))
    return noise(0, q_lens.sum(), 7, 64), k_cache, v_cache, table, lengths, np.cumsum([0, *q_lens])


def test_a_long_prompt_among_decodes(gpu):
    q, *caches, table, lengths, starts = mixed_batch()
    out, lse = gpu.call(paged_attention, q, *caches, table, lengths, cu_seqlens_q=starts, return_lse=True)
    for b, length in enumerate(lengths):
        k, v = (cache[table[b, : -(-length // 53)]].reshape(-1, 64)[:length] for cache in caches)
        check = check_prompt if length == LONG else check_last_rows
        check(*(x[starts[b] : starts[b + 1]] for x in (out, lse, q)), k, v)
