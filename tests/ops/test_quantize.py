import ml_dtypes
import numpy as np
import pytest

from rtc_attn import dequantize, quantize
from tests.support import oracle
from tests.support.oracle import BF16, E4M3, FP8_TYPES, FP16, INT8, assert_same_bits

STORED = {**FP8_TYPES, "int8": INT8}


@pytest.mark.parametrize("name", STORED)
@pytest.mark.parametrize("source", [BF16, FP16], ids=str)
def test_every_16_bit_value_rounds_to_nearest_even_and_saturates(backend, name, source):
    x = np.arange(2**16, dtype=np.uint16).view(source)
    got, scale = backend.call(quantize, x, name, scale=1.0)
    is_nan = np.isnan(x.astype(np.float32))
    assert scale == 1.0
    assert_same_bits(got[~is_nan], oracle.rounded(x[~is_nan].astype(np.float32), STORED[name]))
    assert (got[is_nan] == 0).all() if name == "int8" else np.isnan(got[is_nan]).all()


@pytest.mark.parametrize("name", STORED)
def test_every_byte_dequantizes(backend, name):
    codes = np.arange(768).astype(np.uint8)  # a dense run of 512 takes another path than the rest
    expected = codes.view(STORED[name]).astype(np.float32) * 0.5
    np.testing.assert_array_equal(backend.call(dequantize, codes.view(STORED[name]), 0.5), expected)
    if name != "int8":
        np.testing.assert_array_equal(backend.call(dequantize, codes, 0.5, kv_format=name), expected)


@pytest.mark.parametrize("start", [0, 1, 4])
@pytest.mark.parametrize("stored", [np.dtype(np.float32), BF16, INT8], ids=str)
@pytest.mark.parametrize("out_dtype", [np.dtype(np.float32), FP16], ids=str)
def test_long_rows_convert_wherever_they_start(backend, start, stored, out_dtype):
    x = np.random.default_rng(0).integers(-100, 100, (3, 2711)).astype(stored)[:, start:]
    scale = np.array([[0.5], [3], [0.125]], np.float32)
    got = backend.call(dequantize, x, scale, out_dtype=out_dtype)
    assert_same_bits(got, (x.astype(np.float32) * scale).astype(out_dtype))


def test_470_becomes_448(backend):
    values, _ = backend.call(quantize, np.array([470, -470, np.inf], np.float32), ml_dtypes.float8_e4m3fn, scale=1.0)
    assert values.astype(np.float32).tolist() == [448, -448, 448]


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((5, 7, 3, 40), a) for a in (None, -1, (0, 1, 3), (0, 1), ())] + [((9001,), None), ((2, 4500), 1), ((), None)],
)
def test_found_scales(backend, shape, axis):
    x = np.asarray(np.random.default_rng(0).normal(size=shape) * 7).astype(BF16)
    values, scale = backend.call(quantize, x, axis=axis)
    real = x.astype(np.float32)
    assert_same_bits(scale, np.asarray(np.abs(real).max(axis=axis, keepdims=True) / np.float32(448)))
    assert_same_bits(values, np.asarray(oracle.rounded(real / scale, E4M3)))
    back = backend.call(dequantize, values, scale, out_dtype="bf16")
    assert_same_bits(back, np.asarray(values.astype(np.float32) * scale).astype(BF16))


def test_zeros_and_non_finite_values_leave_the_scale_finite(backend):
    x = np.array([[0, 0, 0], [np.nan, np.inf, 4.48]], np.float32)
    values, scale = backend.call(quantize, x, axis=-1)
    assert 0 < scale[0, 0] < 1e-10
    np.testing.assert_allclose(scale[1, 0], 0.01)
    np.testing.assert_array_equal(values.astype(np.float32), [[0, 0, 0], [np.nan, 448, 448]])


def test_six_scrambled_axes_and_offset_bytes(backend):
    x = np.random.default_rng(0).normal(size=(2, 3, 2, 4, 2, 5)).astype(np.float32).transpose(5, 3, 1, 4, 0, 2)
    scale = np.array([0.02, 0.05], np.float32)
    values, _ = backend.call(quantize, x, "uint8_offset", scale=scale)
    np.testing.assert_array_equal(values, oracle.rounded(x / scale, INT8).astype(int) + 128)
    back = backend.call(dequantize, values, scale, kv_format="uint8_offset", out=np.zeros_like(x))
    np.testing.assert_array_equal(back, (values.astype(np.float32) - 128) * scale)


def test_nothing_to_quantize(backend):
    values, scale = backend.call(quantize, np.zeros((0, 8), BF16))
    assert (values.shape, scale.shape) == ((0, 8), (1, 1))
    assert scale > 0
