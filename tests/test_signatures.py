"""A call gets the same answer whatever came before it, and an array's memory is not mistaken for its values."""

import numpy as np
import pytest

from rtc_attn import ColumnMask, apply_rope, attention, dequantize, paged_attention, quantize
from tests import plain_rope
from tests.backends import Torch
from tests.oracle import assert_same_bits
from tests.test_decode_edges import normal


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
