"""FlashMLA's dense prefill."""

import itertools

import numpy as np
import pytest

from rtc_attn.compat.flash_mla import (
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from tests.support.arrays import random
from tests.support.flash_cases import HEAD_DIM, HEADS, STARTS_K, STARTS_Q, assert_sequence, qkv


def assert_packed(results, q, k, v, starts_q, starts_k, **keywords):
    out, lse = results
    assert lse.shape == q.shape[:2]
    for b, edges in enumerate(zip(itertools.pairwise(starts_q), itertools.pairwise(starts_k), strict=True)):
        rows, keys = (slice(*pair) for pair in edges)
        assert_sequence(out[rows], lse[rows].T, q[rows], k[keys], v[keys], None, b, keywords)


def test_dropout_comes_before_the_scale(backend):
    arrays = (*qkv((31,), (78,)), STARTS_Q, STARTS_K)
    results = backend.call(flash_attn_varlen_func, *arrays, 20, 70, 0.0, 0.3, True, True)
    assert_packed(results, *arrays, softmax_scale=0.3, causal=True)


def test_k_and_v_packed(backend):
    q, k, v = qkv((31,), (78,))
    arguments = q, np.concatenate([k, v], axis=2), STARTS_Q, STARTS_K, 20, 70, HEAD_DIM
    assert_packed(backend.call(flash_attn_varlen_kvpacked_func, *arguments), q, k, v, STARTS_Q, STARTS_K)


@pytest.mark.parametrize(("head_dim", "v_dim"), [(128, 128), (192, 128)])
def test_all_three_packed(unemulated, head_dim, v_dim):
    packed = random(np.random.default_rng(0), 31, HEADS, 2 * head_dim + v_dim)
    results = unemulated.call(flash_attn_varlen_qkvpacked_func, packed, STARTS_Q, 20, head_dim, causal=True)
    assert_packed(results, *np.split(packed, [head_dim, 2 * head_dim], axis=2), STARTS_Q, STARTS_Q, causal=True)


def test_without_is_varlen_the_sequences_are_equal_whatever_the_starts_say(backend):
    arrays = qkv((40,), (80,))
    results = backend.call(flash_attn_varlen_func, *arrays, STARTS_Q, STARTS_K, 10, 20, causal=True, is_varlen=False)
    assert_packed(results, *arrays, range(0, 41, 10), range(0, 81, 20), causal=True)


def test_the_lse_is_dense_along_the_tokens():
    assert flash_attn_varlen_func(*qkv((31,), (78,)), STARTS_Q, STARTS_K, 20, 70)[1].strides == (4, 4 * 31)
