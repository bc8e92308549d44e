"""Calls that were written for FlashAttention-2 are refused, and FlashAttention-3's positional ones are not."""

import numpy as np
import pytest

from rtc_attn.compat import paddle
from rtc_attn.compat.flash_attn import (
    flash_attn_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from tests.support import plain_rope
from tests.support.arrays import random
from tests.support.dlpack_producers import Foreign
from tests.support.flash_cases import BATCHED, HEAD_DIM, KV_HEADS, PACKED, qkv
from tests.support.oracle import BF16, assert_same_bits, assert_same_results

STACKED = [random(np.random.default_rng(0), 2, 5, 3, KV_HEADS, HEAD_DIM)]
NO_CACHE = {
    "batched": (flash_attn_func, BATCHED),
    "qkvpacked": (flash_attn_qkvpacked_func, STACKED),
    "varlen": (flash_attn_varlen_func, PACKED),
    "paddle's varlen": (paddle.flash_attn_varlen_func, PACKED),
    "paddle's operator": (paddle.flash_attn_v3, BATCHED),
}
COS, SIN = plain_rope.tables(16, 32, BF16)
LENGTHS, ROWS, TABLE = np.int32([5, 3]), np.int32([1, 0]), np.int32([[1], [0]])
NEW, NOTHING_NEW = qkv((2, 1), (2, 1))[1:], (None, None)


@pytest.mark.parametrize("name", NO_CACHE)
@pytest.mark.parametrize(
    ("positional", "keywords"),
    [
        ((0.0,), {"causal": True}),
        ((0.1,), {"causal": True}),
        ((0,), {}),
        ((0.25,), {"window_size": (2, 0), "softcap": 1.5}),
        ((np.float32(0.1),), {}),
        ((np.array(0.0),), {}),
        ((0.1,), {"softmax_scale": 0.125}),
        ((0.1, None, True), {}),
        ((0.1, 0.125), {"causal": True}),
        ((0.1, 1), {}),
        ((0.0, 0.125, True, (-1, -1), 0.0, None, False, False), {}),
        ((0.0, True), {}),
        ((0.0,), {"num_splits": 0}),
    ],
    ids=str,
)
def test_a_positional_dropout(name, positional, keywords):
    function, arrays = NO_CACHE[name]
    message = (
        f"FlashAttention-3's signature, .* argument {len(arrays) + 1} .*-2's, where it is dropout_p. .* by keyword"
    )
    with pytest.raises(TypeError, match=message):
        function(*arrays, *positional, **keywords)


def test_a_warm_call_with_that_scale_changes_nothing():
    flash_attn_func(*BATCHED, softmax_scale=0.1)
    with pytest.raises(TypeError) as raised:
        flash_attn_func(*BATCHED, 0.1)
    assert str(raised.value) == (
        "flash_attn_func has FlashAttention-3's signature, where positional argument 4 is softmax_scale, but this call "
        "fits FlashAttention-2's, where it is dropout_p. Pass the arguments after v by keyword. "
        "For FlashAttention-2's signature, import from rtc_attn.compat.flash_attn_2."
    )


@pytest.mark.parametrize(("function", "arrays"), [*NO_CACHE.values(), (flash_attn_with_kvcache, BATCHED)])
@pytest.mark.parametrize("name", ["dropout_p", "alibi_slopes", "block_table"])
def test_a_keyword_of_version_2(function, arrays, name):
    with pytest.raises(
        TypeError, match=f"FlashAttention-3's signature, and only FlashAttention-2 has {name}. .*compat.flash_attn_2"
    ):
        function(*arrays, **{name: None})


@pytest.mark.parametrize(("function", "arrays"), [NO_CACHE["batched"], NO_CACHE["qkvpacked"]])
@pytest.mark.parametrize(
    ("positional", "keywords"),
    [
        ((None,), {"causal": True}),
        ((None, True), {}),
        ((0.125,), {"causal": True}),  # the default for these heads
        ((0.3, True), {}),
        ((0.3, np.False_), {"softcap": 1.5}),
        ((1.0,), {"causal": True}),
        ((-0.3,), {}),
        ((0.3,), {"attention_chunk": 2}),
    ],
    ids=str,
)
def test_a_positional_scale_that_cannot_be_a_dropout(function, arrays, positional, keywords):
    expected = function(*arrays, **dict(zip(("softmax_scale", "causal"), positional, strict=False)), **keywords)
    assert_same_bits(function(*arrays, *positional, **keywords), expected)


def test_a_scale_of_zero_by_keyword():
    mean = BATCHED[2].astype(np.float64).mean(axis=1).astype(BF16)
    assert_same_bits(flash_attn_func(*BATCHED, softmax_scale=0.0)[:, 0, 0], mean[:, 0])


@pytest.mark.parametrize("form", [np.array, list, lambda x: Foreign(np.array(x))], ids=["array", "list", "dlpack"])
def test_positional_lengths_of_a_single_sequence(form):
    arrays = (*qkv((3,), (5,)), [0, 3], [0, 5], 3, 5)
    expected = flash_attn_varlen_func(*arrays, seqused_q=[0], softmax_scale=0.3)
    assert_same_bits(flash_attn_varlen_func(*arrays, form([0]), None, 0.3), expected)


@pytest.mark.parametrize(
    ("positional", "keywords", "theirs"),
    [
        ((*NEW, COS, SIN, LENGTHS), {"causal": True}, "rotary_cos"),
        ((*NEW, COS, SIN), {"cache_seqlens": LENGTHS}, "rotary_cos"),
        ((*NEW, None, None, LENGTHS), {}, "cache_seqlens"),
        ((*NEW, None, None, 4), {}, "cache_seqlens"),
        ((*NEW, None, None, LENGTHS, ROWS), {}, "cache_seqlens"),
        ((*NOTHING_NEW, None, None, None, ROWS), {}, "cache_batch_idx"),
        ((*NOTHING_NEW, None, None, None, None, ROWS), {"causal": True}, "cache_leftpad"),
        ((*NOTHING_NEW, None, None, None, None, None, None, 0.3, True), {}, "softmax_scale"),
        ((*NEW, None, None, LENGTHS, None, None, TABLE, None, True, (-1, -1)), {}, "cache_seqlens"),
    ],
    ids=range(9),
)
def test_the_order_of_version_2_with_a_cache(positional, keywords, theirs):
    arrays = qkv((2, 1), (2, 16))
    with pytest.raises(
        TypeError, match=f"FlashAttention-3's signature, .* where it is {theirs}. .* after v by keyword"
    ):
        flash_attn_with_kvcache(*arrays, *positional, **keywords)
    assert_same_results(arrays, qkv((2, 1), (2, 16)))


@pytest.mark.parametrize(
    ("positional", "keywords"),
    [
        ((*NEW, None, COS, SIN, LENGTHS), {}),
        ((*NEW, None, None, None, LENGTHS), {"causal": True}),
        ((*NEW, None, None, None), {"cache_seqlens": LENGTHS}),
        ((*NOTHING_NEW, qkv((2, 1), (2, 1))[0]), {}),
        ((*NOTHING_NEW, None, None, None, 4), {}),
        ((*NOTHING_NEW, None, None, None, LENGTHS), {"page_table": TABLE}),
        ((*NOTHING_NEW, None, None, None, LENGTHS), {"cache_batch_idx": ROWS}),
        ((*NOTHING_NEW, None, None, None, LENGTHS, None, None, TABLE), {}),
        ((*NOTHING_NEW, None, None, None, LENGTHS, ROWS, None, None, None), {}),
    ],
    ids=range(9),
)
def test_the_order_of_version_3_with_a_cache(positional, keywords):
    names = "k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad page_table cu_seqlens_q"
    named = dict(zip(names.split(), positional, strict=False))
    expected = flash_attn_with_kvcache(*qkv((2, 1), (2, 16)), **named, **keywords)
    assert_same_bits(flash_attn_with_kvcache(*qkv((2, 1), (2, 16)), *positional, **keywords), expected)
