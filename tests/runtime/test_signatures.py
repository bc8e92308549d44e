"""A call gets the same answer whatever came before it, and an array's memory is not mistaken for its values."""

import numpy as np
import pytest

from rtc_attn import (
    ColumnMask,
    append_kv,
    append_mla_kv,
    apply_rope,
    attention,
    block_attention,
    copy_kv,
    dequantize,
    gather_kv,
    paged_attention,
    quantize,
)
from rtc_attn.compat.flash_attn import flash_attn_with_kvcache
from tests.support import plain_rope
from tests.support.arrays import normal
from tests.support.backends import Torch
from tests.support.oracle import assert_same_bits


@pytest.mark.parametrize(
    ("name", "valid", "equal"),
    [
        ("chunk", 16, 16.0),
        ("chunk", 1, True),
        ("scale", 1.0, True),
        ("softcap", 0, False),
        ("causal", True, 1.0),
        ("num_splits", 2, np.float32(2)),
        ("sm_margin", 0, 0.0),
        ("window", (16, 0), (16.0, 0)),
        ("window", [1, 0], [True, False]),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_after_an_equal_valid_one(name, valid, equal):
    q = normal(1, 4, 2, 8)
    for _ in range(2):
        with pytest.raises(TypeError, match=name):
            attention(q, q, q, **{name: equal})
        attention(q, q, q, **{name: valid})


def test_an_array_for_a_window_is_refused_by_name():
    q = normal(1, 4, 2, 8)
    with pytest.raises(TypeError, match="window is array"):
        attention(q, q, q, window=np.array([2, 0]))


def test_the_same_holds_for_an_axis():
    for valid, equal in ((0, 0.0), ((0, 1), (0, True))):
        quantize(normal(2, 8), axis=valid)
        with pytest.raises(TypeError, match="axis"):
            quantize(normal(2, 8), axis=equal)


def test_valid_options_of_other_types_give_the_same_bits():
    q = normal(1, 9, 2, 8)
    for window, chunk in [((2, 0), 4), ((np.int64(2), 0), np.int32(4))] * 2:
        assert_same_bits(attention(q, q, q, window=window, chunk=chunk), attention(q, q, q, window=[2, 0], chunk=4))


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_pytorchs_negative_bit_is_refused(place):
    backend = Torch(place)
    z = backend.torch.randn(1, 4, 2, 16, device=place).half().view(backend.torch.complex32)
    q, v = z.real, z.conj().imag
    attention(q, q, z.imag)
    with pytest.raises(ValueError, match=r"v has PyTorch's negative bit.*v\.resolve_neg\(\)"):
        attention(q, q, v)
    with pytest.raises(ValueError, match="out has PyTorch's negative bit"):
        dequantize(q, out=v)
    assert attention(q, q, v.resolve_neg()).equal(-attention(q, q, z.imag))


def test_a_masked_numpy_array_is_refused():
    with pytest.raises(TypeError, match="x is a masked array"):
        quantize(np.ma.masked_greater(np.arange(8.0), 6))
    with pytest.raises(TypeError, match="ranges is a masked array"):
        ColumnMask(np.ma.masked_equal(np.ones((4, 1), np.int32), 1))


def test_out_may_be_q_but_not_also_k(backend):
    x = backend.put(normal(1, 40, 2, 64))
    k, expected = backend.put(backend.get(x)), backend.get(attention(x, x, x))
    with pytest.raises(ValueError, match="out overlaps k; it needs memory of its own, or to be q itself"):
        attention(x, x, k, out=x)
    assert_same_bits(backend.get(attention(x, k, k, out=x)), expected)


def test_out_may_lie_between_the_rows_of_other_inputs(backend):
    qkv = backend.put(normal(1, 40, 3, 2, 64))
    q, k, v = (qkv[:, :, n] for n in range(3))
    expected = backend.get(attention(q, k, v))
    for _ in range(2):
        with pytest.raises(ValueError, match="out overlaps v"):
            attention(q, k, v, out=v)
    assert_same_bits(backend.get(attention(q, k, v, out=q)), expected)


def test_out_must_not_overlap_the_first_array_in_any_other_way(backend):
    x, (cos, sin) = backend.put(normal(2, 9, 2, 64)), backend.put(plain_rope.tables(12, 16))
    apart, before = backend.put(normal(2, 9, 2, 64)), backend.get(x)
    apply_rope(x[:, :8], cos, sin, out=apart[:, 1:])
    with pytest.raises(ValueError, match="out overlaps x"):
        apply_rope(x[:, :8], cos, sin, out=x[:, 1:])
    with pytest.raises(ValueError, match="out overlaps x"):
        dequantize(x[:, :2], out=x[:, :2].swapaxes(0, 1))
    with pytest.raises(ValueError, match="out overlaps k_cache"):
        paged_attention(apart[:, 0], x, apart, [[0], [1]], [3, 3], out=x[:, 5])
    assert_same_bits(backend.get(x), before)


def test_two_arrays_that_a_call_writes_must_not_be_one(backend):
    k, v, qkv = backend.put((normal(1, 2, 64), -normal(1, 2, 64), normal(1, 12 * 64)))
    cache, other = backend.put(tuple(np.zeros((2, 1, 16, 2, 64), np.int8)))
    scales, more = backend.put(tuple(np.zeros((2, 1, 16, 2, 1), np.float32)))
    for append in (
        lambda *caches, **found: append_kv(k, v, *caches, [0], dynamic_scales=True, **found),
        lambda *caches, **found: block_attention(qkv, *caches, [[0]], [1], dynamic_scales=True, **found),
    ):
        with pytest.raises(ValueError, match="v_cache overlaps k_cache; it needs memory of its own"):
            append(cache, cache, k_scale=scales, v_scale=more)
        with pytest.raises(ValueError, match="v_scale overlaps k_scale"):
            append(cache, other, k_scale=scales, v_scale=scales)
    with pytest.raises(ValueError, match=r"k_scale\[1\] overlaps k_scale\[0\]"):
        append_mla_kv((k, v), (cache, other), [0], v_dim=64, k_scale=(scales, scales), dynamic_scales=True)
    assert not any(backend.get(x).any() for x in (cache, other, scales, more))
    append_kv(k, k, cache, cache, [0], k_scale=scales, v_scale=scales, dynamic_scales=True)  # one array, written twice
    assert backend.get(cache)[0, 0].any()


def test_flash_attentions_caches_must_not_be_one_either():
    q, cache = normal(1, 1, 2, 64), normal(1, 16, 2, 64)
    with pytest.raises(ValueError, match="v_cache overlaps k_cache"):
        flash_attn_with_kvcache(q, cache, cache, k=q, v=-q, cache_seqlens=3)


def test_two_tokens_in_one_slot_are_named(backend, monkeypatch):
    monkeypatch.setenv("RTC_ATTN_CHECK", "1")
    k, caches = backend.put(normal(4, 2, 64)), backend.put(tuple(normal(2, 1, 16, 2, 64)))
    with pytest.raises(ValueError, match=r"slots\[1\] and slots\[3\] are both 5"):
        append_kv(k, k, *caches, [-1, 5, -1, 5])
    with pytest.raises(ValueError, match=r"destinations\[0\] and destinations\[2\] are both 5"):
        copy_kv(*caches, [0, 0, 1], [5, 6, 5])
    copy_kv(*caches, [0, 0, -1], [5, 6, 5])
    assert_same_bits(backend.get(gather_kv(*caches, [5, 6, 6])[0]), backend.get(caches[0])[0, [0, 0, 0]])


def test_a_full_table_of_signatures_forgets_only_its_oldest(monkeypatch, unprepared, preparations):
    monkeypatch.setattr("rtc_attn.runtime.operation.MAX_SIGNATURES", 3)
    for tokens in (1, 2, 3, 4, 2, 3, 4):
        attention(*[normal(1, tokens, 1, 8)] * 3)
    assert len(preparations) == 4
    attention(*[normal(1, 1, 1, 8)] * 3)
    assert len(preparations) == 5
