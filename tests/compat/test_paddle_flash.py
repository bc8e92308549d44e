"""Paddle's forms of FlashAttention. That of `flash_attn_varlen_func` is tested beside FlashAttention's own."""

import numpy as np
import pytest

from rtc_attn.compat import flash_attn, paddle
from tests.support.arrays import junk, random
from tests.support.flash_cases import BATCHED, HEAD_DIM, HEADS, KV_HEADS, PACKED, STARTS_K, STARTS_Q, descales, qkv
from tests.support.oracle import BF16, E4M3, assert_same_bits, assert_same_results


def out_of(function):
    def call(*arguments, **keywords):
        out, softmax = function(*arguments, **keywords)
        assert softmax is None
        return out

    return call


def test_flash_attention_has_dropout_and_then_causal(backend):
    arrays = qkv((2, 20), (2, 70))
    expected = backend.call(flash_attn.flash_attn_func, *arrays, softmax_scale=0.3, causal=True, num_splits=0)
    assert_same_bits(backend.call(out_of(paddle.flash_attention), *arrays, 0.0, True, softmax_scale=0.3), expected)


def test_dropout_is_off_outside_training():
    arrays = qkv((2, 3), (2, 5))
    out, _ = paddle.flash_attention(*arrays, 0.1, training=False, rng_name="local", name="layer")
    assert_same_bits(out, flash_attn.flash_attn_func(*arrays))


def test_unpadded_has_the_scale_and_then_dropout(backend):
    arguments = (*qkv((31,), (78,)), STARTS_Q, STARTS_K, 20, 70)
    expected = backend.call(flash_attn.flash_attn_varlen_func, *arguments, softmax_scale=0.3, causal=True, num_splits=0)
    assert_same_bits(backend.call(out_of(paddle.flash_attn_unpadded), *arguments, 0.3, 0.0, True), expected)


def test_qkvpacked_keeps_the_order_of_the_query_heads(backend):
    arrays = qkv((2, 20), (2, 20))
    packed = np.concatenate(arrays, axis=2).reshape(2, 20, -1, KV_HEADS, HEAD_DIM)
    expected = backend.call(flash_attn.flash_attn_func, *arrays, causal=True, num_splits=0)
    assert_same_bits(backend.call(out_of(paddle.flash_attn_qkvpacked), packed, 0.0, True), expected)


@pytest.mark.parametrize(("groups", "kv_heads"), [(3, 4), (6, 1)])
def test_qkvpacked_with_its_head_axes_swapped_in_memory(groups, kv_heads):
    packed = random(np.random.default_rng(0), 2, 5, kv_heads + 1, groups, HEAD_DIM).swapaxes(2, 3)[:, :, :, 1:]
    expected = flash_attn.flash_attn_func(
        packed[:, :, :-2].reshape(2, 5, -1, HEAD_DIM), packed[:, :, -2], packed[:, :, -1]
    )
    assert_same_bits(paddle.flash_attn_qkvpacked(packed)[0], expected)


@pytest.mark.parametrize("form", ["plain", "fp8", "qv"])
def test_the_batched_operator(unemulated, form):
    rng = np.random.default_rng(0)
    arrays = qkv((2, 20), (2, 70), E4M3 if form == "fp8" else BF16)
    qv = random(rng, 2, 20, HEADS, HEAD_DIM) if form == "qv" else None
    arguments = (*arrays, qv, *descales(rng, 2).values())
    keywords = dict(zip(("qv", "q_descale", "k_descale", "v_descale"), arguments[3:], strict=True))
    keywords |= {"softmax_scale": 0.3, "window_size": (9, 4), "softcap": 1.5, "num_splits": 2, "pack_gqa": False}
    assert_same_results(
        unemulated.call(paddle.flash_attn_v3, *arguments, 0.3, False, 9, 4, 1.5, 2, True, False, 0),
        unemulated.call(flash_attn.flash_attn_func, *arrays, **keywords, return_attn_probs=True),
    )


def test_the_packed_operator(unemulated):
    arrays, used = (*qkv((31,), (78,)), STARTS_Q, STARTS_K), ([17, 0, 5, 0], [33, 5, 0, 2])
    tail = (20, 70, 0.3, True, 9, -1, 0.0, 1, False, False, 0)
    assert_same_results(
        unemulated.call(paddle.flash_attn_v3_varlen, *arrays, *used, None, None, None, None, *tail),
        unemulated.call(paddle.flash_attn_varlen_func, *arrays, 20, 70, *used, 0.3, True, window_size=(9, -1)),
    )


STACKED = junk((2, 5, 6, KV_HEADS, HEAD_DIM), BF16)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (paddle.flash_attention, (*BATCHED, 0.1), "dropout is 0.1; only .* have dropout"),
        (paddle.flash_attention, (*BATCHED, None), "dropout is a NoneType"),
        (paddle.flash_attention, (*BATCHED, 0.0, 0.125), "causal is 0.125"),
        (paddle.flash_attention, (*BATCHED, 0.0, False, True), "return_softmax is True"),
        (paddle.flash_attention, (*BATCHED[:2], None), "value is None"),
        (paddle.flash_attn_unpadded, (*PACKED, 0.3, 0.1), "dropout is 0.1"),
        (paddle.flash_attn_unpadded, (*PACKED, None), "^scale is a NoneType"),
        (paddle.flash_attn_qkvpacked, (STACKED, 0.1), "dropout is 0.1"),
        (paddle.flash_attn_qkvpacked, (STACKED[:, :, :2],), "its third size is Hq / Hk"),
        (paddle.flash_attn_qkvpacked, (STACKED[:, :, ::-1],), "its query heads evenly spaced"),
        (paddle.flash_attn_v3, (*BATCHED, BATCHED[1]), "q_v_ has the shape"),
        (paddle.flash_attn_v3, (*BATCHED, None, None, None, None, 0.3, "yes"), "is_causal is 'yes'"),
    ],
)
def test_errors_use_paddles_names(function, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(*arguments)
