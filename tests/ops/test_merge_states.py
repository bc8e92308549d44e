import numpy as np
import pytest

from rtc_attn import merge_states
from tests.support import oracle
from tests.support.oracle import BF16, FP16, assert_empty, assert_same_results


def merge(backend, outs, lses):
    def put(x):
        return [backend.put(part) for part in x] if isinstance(x, list) else backend.put(x)

    return tuple(map(backend.get, merge_states(put(outs), put(lses))))


@pytest.mark.parametrize("dtype", [BF16, FP16, np.dtype(np.float32)], ids=str)
@pytest.mark.parametrize("count", [1, 2, 11])
@pytest.mark.parametrize("forms", [(np.stack, np.stack), (list, list), (list, np.stack)], ids=["stack", "list", "both"])
def test_splits_merge_to_attention_over_all_keys(backend, dtype, count, forms):
    rng = np.random.default_rng(count)
    q, k, v = rng.normal(size=(3, 4, 16)) * 2, rng.normal(size=(44, 2, 16)), rng.normal(size=(44, 2, 134))
    splits = np.array_split(np.arange(44), count)
    outs, lses = zip(*(oracle.attend(q, k[keys], v[keys], causal=False) for keys in splits), strict=True)
    outs, lses = [x.astype(dtype) for x in outs], [x.astype(np.float32) for x in lses]
    out, lse = merge(backend, forms[0](outs), forms[1](lses))

    exact, exact_lse = oracle.attend(q, k, v, causal=False)
    plain = sum(np.exp(b - exact_lse.astype(np.float32))[..., None] * a for a, b in zip(outs, lses, strict=True))
    assert out.dtype == dtype
    oracle.assert_as_good_as_plain(out, exact, plain.astype(dtype))
    oracle.assert_lse_close(lse, exact_lse)


def test_empty_states_are_ignored_whatever_they_hold(backend):
    nan, nothing = np.full((3, 8), np.nan, np.float32), np.full(3, -np.inf, np.float32)
    out, lse = merge(backend, [nan, nan], [nothing, nothing])
    assert_empty(out, lse)
    real = np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32), np.array([-900, 0.3, 77], np.float32)
    assert_same_results(merge(backend, [out, real[0], nan], [lse, real[1], nothing]), real)


def test_a_faulty_state_stays_visible(backend):
    out, lse = merge(backend, np.ones((2, 2, 8), BF16), np.array([[0, 0], [np.nan, 0]], np.float32))
    assert np.isnan(out[0]).all()
    np.testing.assert_allclose(lse, [np.nan, np.log(2)], rtol=1e-6)


@pytest.mark.parametrize("shape", [(2, 2, 3, 2, 3, 8), (3, 5, 1), (2, 8), (2, 0, 8)])
def test_any_rank_with_transposed_lses(backend, shape):
    rng = np.random.default_rng(0)
    outs, lses = rng.normal(size=shape).astype(np.float32), rng.normal(size=shape[-2::-1]).astype(np.float32).T
    out, lse = merge(backend, outs, lses)
    expected = np.logaddexp.reduce(lses.astype(np.float64))
    oracle.assert_lse_close(lse, expected)
    np.testing.assert_allclose(out, (np.exp(lses - expected)[..., None] * outs).sum(0), atol=2e-6)
