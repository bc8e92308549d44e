"""FlashAttention's calls that have no cache, and Paddle's form of one."""

import inspect

import numpy as np
import pytest

from rtc_attn.compat import paddle
from rtc_attn.compat.flash_attn import (
    flash_attn_combine,
    flash_attn_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    get_scheduler_metadata,
)
from tests.support import emulator, oracle
from tests.support.arrays import junk, random
from tests.support.backends import Emulated, Reference, Torch
from tests.support.flash_cases import (
    HEAD_DIM,
    HEADS,
    KV_HEADS,
    STARTS_K,
    STARTS_Q,
    assert_sequence,
    descales,
    partials,
    qkv,
)
from tests.support.oracle import BF16, E4M3, E5M2, FP16


def test_the_tuning_arguments_shape_the_launch(launches):
    arrays, launched = qkv((2, 37), (2, 401)), []
    for keywords in ({"pack_gqa": True, "num_splits": 3}, {"pack_gqa": False, "sm_margin": 2}):
        Emulated("sm_90a").call(flash_attn_func, *arrays, **keywords)
        tiling = launches.pop("prefill_hopper").common.tiling
        launched.append((tiling.packed_heads, tiling.splits.value, tiling.blocks))
    assert launched == [(HEADS // KV_HEADS, 3, emulator.NUM_SMS), (1, 1, emulator.NUM_SMS - 2)]


def assert_batch(backend, q, k, v, **keywords):
    out, lse = backend.call(flash_attn_func, q, k, v, **keywords, return_attn_probs=True)
    assert lse.shape == (len(q), HEADS, q.shape[1])
    for b in range(len(q)):
        assert_sequence(out[b], lse[b], q[b], k[b], v[b], keywords["qv"][b] if "qv" in keywords else None, b, keywords)


@pytest.mark.parametrize(
    ("q_len", "k_len", "keywords"),
    [
        (20, 70, {}),
        (20, 3, {"causal": True, "softmax_scale": 0.3}),
        (20, 70, {"window_size": (9, -1), "num_splits": -1, "pack_gqa": False, "sm_margin": 1, "deterministic": True}),
        (20, 70, {"window_size": [5, 7], "causal": True, "num_splits": 3, "pack_gqa": True, "sm_margin": 1000}),
        (20, 13, {"attention_chunk": 6, "softcap": 1.5}),
        (20, 13, {"window_size": (-5, -2), "attention_chunk": -1, "softcap": -1.0}),
    ],
)
def test_batched(backend, q_len, k_len, keywords):
    assert_batch(backend, *qkv((2, q_len), (2, k_len)), **keywords)


def test_fp8_with_its_descales(backend):
    assert_batch(backend, *qkv((3, 20), (3, 70), E4M3), causal=True, **descales(np.random.default_rng(0), 3))


def test_descales_are_read_only_for_fp8():
    assert_batch(Reference(), *qkv((2, 3), (2, 5), FP16), k_descale=junk((2, KV_HEADS), np.float32))


def test_qv_joins_the_scores_and_the_default_scale(backend):
    qv = random(np.random.default_rng(9), 2, 1, HEADS, 256)
    assert_batch(backend, *qkv((2, 1), (2, 40), v_dim=256), qv=qv)


def test_the_heads_of_q_k_and_v_packed_together(backend):
    arrays, keywords = qkv((2, 20), (2, 20)), {"softmax_scale": 0.3, "causal": True, "window_size": (9, 0)}
    packed = np.concatenate(arrays, axis=2)
    out, lse = backend.call(flash_attn_qkvpacked_func, packed, **keywords, num_heads_q=HEADS, return_attn_probs=True)
    for b in range(2):
        assert_sequence(out[b], lse[b], *(x[b] for x in arrays), None, b, keywords)


@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=str)
def test_q_k_and_v_stacked(unemulated, dtype):
    rng = np.random.default_rng(0)
    packed, keywords = random(rng, 2, 20, 3, KV_HEADS, HEAD_DIM, dtype=dtype), descales(rng, 2)
    expected = unemulated.call(flash_attn_func, *(packed[:, :, n] for n in range(3)), **keywords)
    oracle.assert_same_bits(unemulated.call(flash_attn_qkvpacked_func, packed, **keywords), expected)


@pytest.mark.parametrize(
    ("shape", "heads", "message"),
    [
        ((2, 5, 4, 2, 64), None, r"qkv has the shape .* it needs \[2, 5, 3, 2, 64\]"),
        ((2, 5, 12, 64), None, "num_heads_q is None"),
        ((2, 5, 12, 64), 7, "qkv has 12 heads; with a num_heads_q of 7"),
        ((2, 5, 12, 64), 12, "qkv has 12 heads; with a num_heads_q of 12"),
    ],
)
def test_packed_errors(shape, heads, message):
    with pytest.raises((TypeError, ValueError), match=message):
        flash_attn_qkvpacked_func(junk(shape, BF16), num_heads_q=heads)


def test_out_alone_is_returned_by_default():
    arrays = qkv((1, 2), (1, 3))
    out = flash_attn_func(*arrays)
    oracle.assert_same_bits(out, flash_attn_func(*arrays, return_attn_probs=True)[0])
    oracle.assert_same_bits(out, Torch("cpu").call(flash_attn_func, *arrays))


@pytest.mark.parametrize("function", [flash_attn_varlen_func, paddle.flash_attention_v3_varlen], ids=["fa3", "paddle"])
@pytest.mark.parametrize("used", [(None, None), ([17, 0, 5, 0], [33, 5, 0, 2])], ids=["whole", "seqused"])
def test_packed(backend, function, used):
    q, k, v = qkv((31,), (78,))
    parts = []
    for arrays, starts, counts in zip(([q], [k, v]), (STARTS_Q, STARTS_K), used, strict=True):
        ends = starts[1:] if counts is None else starts[:-1] + counts
        parts.append([slice(*bounds) for bounds in zip(starts[:-1], ends, strict=True)])
        for x in arrays:
            for end, following in zip(ends, starts[1:], strict=True):
                x[end:following] = np.nan
    keywords = {"causal": True, "window_size": (40, 0)}
    wants_lse = {"return_attn_probs": True} if function is flash_attn_varlen_func else {}
    out, lse = backend.call(function, q, k, v, STARTS_Q, STARTS_K, 20, 70, *used, **keywords, **wants_lse)
    assert lse.shape == (HEADS, 31)
    for b, (rows, keys) in enumerate(zip(*parts, strict=True)):
        assert_sequence(out[rows], lse[:, rows], q[rows], k[keys], v[keys], None, b, keywords)


def test_a_side_without_cu_seqlens_is_batched(backend):
    q, k, v = qkv((4, 20), (78,))
    out, lse = backend.call(flash_attn_varlen_func, q, k, v, None, STARTS_K, 20, 70, return_attn_probs=True)
    for b in range(4):
        keys = slice(*STARTS_K[b : b + 2])
        assert_sequence(out[b], lse[b], q[b], k[keys], v[keys], None, b, {})


def test_an_empty_key_tensor_gives_an_lse_of_plus_infinity(backend):
    batched = backend.call(flash_attn_func, *qkv((2, 20), (2, 0)), return_attn_probs=True)
    packed = backend.call(paddle.flash_attn_varlen_func, *qkv((31,), (0,)), STARTS_Q, STARTS_K * 0, 20, 0)
    for out, lse in (batched, packed):
        assert (out == 0).all()
        assert (lse == np.inf).all()


@pytest.mark.parametrize("q_rows", [(0, 5), (2, 0)])
def test_no_queries(backend, q_rows):
    out, lse = backend.call(flash_attn_func, *qkv(q_rows, (q_rows[0], 7)), return_attn_probs=True)
    assert (out.shape, lse.shape) == ((*q_rows, HEADS, HEAD_DIM), (q_rows[0], HEADS, q_rows[1]))


def test_the_longest_lengths_stay_out_of_the_signature_and_may_be_arrays(preparations):
    arrays = (*qkv((31,), (78,)), STARTS_Q, STARTS_K)
    out = flash_attn_varlen_func(*arrays, 20, 70)
    preparations.clear()
    flash_attn_varlen_func(*arrays, 21, np.int32(71))
    assert not preparations
    oracle.assert_same_bits(flash_attn_varlen_func(*arrays, np.array([20]), np.array(70)), out)


def test_paddles_arguments_come_in_upstreams_order():
    fa3 = list(inspect.signature(flash_attn_varlen_func).parameters)
    kept = [name for name in fa3[3:] if name not in ("attention_chunk", "deterministic", "return_attn_probs")]
    assert list(inspect.signature(paddle.flash_attn_varlen_func).parameters) == ["query", "key", "value", *kept]


FP8_QKV = dict(zip("qkv", qkv((2, 3), (2, 5), E4M3), strict=True))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": junk((3, HEADS, HEAD_DIM), BF16)}, ValueError, r"q has the shape .* \[B, Sq, Hq, D\]"),
        ({"q": junk((2, 3, HEADS, HEAD_DIM), E5M2)}, TypeError, "q has the dtype fp8_e5m2"),
        ({"k": FP8_QKV["k"]}, TypeError, "k has the dtype fp8_e4m3; it needs bf16"),
        ({"softmax_scale": "1"}, TypeError, "softmax_scale is a str"),
        ({"window_size": 5}, TypeError, "window_size is 5"),
        ({"window_size": (None, 0)}, TypeError, "a side of window_size is None"),
        ({"attention_chunk": 1.5}, TypeError, "attention_chunk is 1.5"),
        ({"pack_gqa": "no"}, TypeError, "pack_gqa is 'no'"),
        ({"sm_margin": -1}, ValueError, "sm_margin is -1"),
        ({"return_attn_probs": None}, TypeError, "return_attn_probs is None"),
        ({"qv": junk((2, 3, HEADS, 32), BF16)}, ValueError, "qv has the shape"),
        ({"qv": 0, "q": junk((2, 3, HEADS, 128), BF16)}, ValueError, "head size of 128; qv needs at most 64"),
        (FP8_QKV | {"qv": FP8_QKV["q"]}, TypeError, "qv needs fp16 or bf16"),
        (FP8_QKV | {"q_descale": junk((2, HEADS), np.float32)}, ValueError, r"q_descale has the shape \[2, 8\]"),
        (FP8_QKV | {"k_descale": junk((1, KV_HEADS), np.float32)}, ValueError, r"k_descale .* needs \[2, 2\]"),
        (FP8_QKV | {"v_descale": junk((2, KV_HEADS), BF16)}, TypeError, "v_descale has the dtype bf16"),
    ],
)
def test_errors_use_upstreams_names(changes, error, message):
    with pytest.raises(error, match=message):
        flash_attn_func(**dict(zip("qkv", qkv((2, 3), (2, 5)), strict=True)) | changes)


def test_errors_use_paddles_names():
    q, k, v = qkv((31,), (78,))
    with pytest.raises(ValueError, match=r"query has 7 heads; .* of key"):
        paddle.flash_attn_varlen_func(q[:, :7], k, v, STARTS_Q, STARTS_K, 20, 70)
    with pytest.raises(ValueError, match="seqused_k has the shape"):
        paddle.flash_attn_varlen_func(q, k, v, STARTS_Q, STARTS_K, 20, 70, seqused_k=[1])


def test_scheduler_metadata(backend):
    metadata = backend.call(get_scheduler_metadata, 3, 1, 96, HEADS, KV_HEADS, HEAD_DIM, np.zeros(3, np.int32))
    oracle.assert_same_bits(metadata, np.zeros(1, np.int32))
    with pytest.raises(ValueError, match=r"cache_seqlens has the shape .* to match batch_size"):
        backend.call(get_scheduler_metadata, 2, 1, 96, HEADS, KV_HEADS, HEAD_DIM, np.zeros(3, np.int32))


@pytest.mark.parametrize("dtype", [None, FP16, BF16], ids=str)
def test_combine(backend, dtype):
    outs, lses = partials()
    given = backend.put(junk(outs.shape[1:], BF16)) if dtype == BF16 else None
    out, lse = flash_attn_combine(backend.put(outs), backend.put(lses), given, dtype)
    assert given is None or out is given

    weights = np.exp(lses.astype(np.float64))
    exact = np.einsum("nbsh,nbshd->bshd", weights / np.maximum(weights.sum(0), 1e-300), np.nan_to_num(outs))
    assert backend.get(out).dtype == (dtype or np.float32)
    oracle.assert_as_good_as_plain(backend.get(out), exact, exact.astype(dtype or np.float32))
    oracle.assert_lse_close(backend.get(lse), np.logaddexp.reduce(lses.astype(np.float64)))


def test_the_combined_lse_is_dense_along_the_tokens():
    assert flash_attn_combine(*partials())[1].strides == (60, 4, 20)
    assert flash_attn_combine(*map(Torch("cpu").put, partials()))[1].stride() == (15, 1, 5)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"out_partial": junk((9, 2, 5, 3, 40), BF16)}, TypeError, "out_partial has the dtype bf16"),
        ({"lse_partial": junk((9, 2, 3, 5), np.float32)}, ValueError, "lse_partial .* to match out_partial"),
        ({"out": junk((2, 5, 3, 40), BF16)}, TypeError, "out has the dtype bf16, but out_dtype is fp32"),
        ({"out_dtype": "int8"}, TypeError, "out_dtype is 'int8'"),
        ({"out_partial": partials()[0][:0], "lse_partial": partials()[1][:0]}, ValueError, "N and Dv above 0"),
    ],
)
def test_combine_errors(changes, error, message):
    with pytest.raises(error, match=message):
        flash_attn_combine(**dict(zip(("out_partial", "lse_partial"), partials(), strict=True)) | changes)
