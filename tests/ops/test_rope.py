import numpy as np
import pytest

from rtc_attn import apply_rope
from tests.support.arrays import junk, normal
from tests.support.backends import Torch, span
from tests.support.oracle import BF16, E4M3, FP16, FP32, assert_same_bits
from tests.support.plain_rope import assert_rounded_once, rotate, tables


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("dtype", "table_dtype", "heads", "head_dim", "width"),
    [
        (BF16, FP32, 8, 128, 128),
        (FP16, FP16, 5, 80, 32),
        (BF16, np.float64, 1, 520, 24),
        (FP16, BF16, 3, 21, 10),
        (BF16, FP32, 2, 16, 6),
        (FP32, FP32, 6, 9, 2),
        (E4M3, E4M3, 2, 64, 48),
    ],
)
def test_each_token_is_rotated_by_its_position(backend, interleaved, dtype, table_dtype, heads, head_dim, width):
    x, (cos, sin) = normal(2, 7, heads, head_dim, dtype=dtype), tables(50, width, table_dtype)
    positions = np.random.default_rng(0).permutation(50)[:14].reshape(2, 7)
    for table in (cos, sin):
        table[np.setdiff1d(np.arange(50), positions)] = np.nan
    out = backend.call(apply_rope, x, cos, sin, positions, interleaved=interleaved)
    assert_rounded_once(out, rotate(x, cos, sin, positions, interleaved))
    assert_same_bits(out[..., width:], x[..., width:])


@pytest.mark.parametrize(
    ("shape", "keywords", "positions"),
    [
        ((2, 3), {}, [[0, 1, 2], [0, 1, 2]]),
        ((2, 3), {"starts": [17, 4]}, [[17, 18, 19], [4, 5, 6]]),
        ((2, 3), {"positions": np.array([9, 2, 5], np.int32)}, [[9, 2, 5], [9, 2, 5]]),
        ((3,), {"positions": [9, 2, 5]}, [9, 2, 5]),
        ((3,), {"starts": np.array([9, 2, 5])}, [9, 2, 5]),
        ((6,), {"cu_seqlens": [0, 0, 2, 2, 3, 6]}, [0, 1, 0, 0, 1, 2]),
        ((5,), {"cu_seqlens": np.array([0, 2, 2, 5], np.int32), "starts": [18, -99, 3]}, [18, 19, 3, 4, 5]),
    ],
)
def test_ways_to_give_positions(backend, shape, keywords, positions):
    x, (cos, sin) = normal(*shape, 3, 32), tables(20, 32)
    assert_rounded_once(backend.call(apply_rope, x, cos, sin, **keywords), rotate(x, cos, sin, positions, False))


@pytest.mark.parametrize("cu_seqlens", [[0, 1, 3], [0]])
def test_rows_of_no_sequence_are_copied(backend, cu_seqlens):
    x, starts = normal(5, 2, 32), np.zeros(len(cu_seqlens) - 1, np.int32)
    out = backend.call(apply_rope, x, *tables(2, 32), cu_seqlens=cu_seqlens, starts=starts)
    assert_same_bits(out[cu_seqlens[-1] :], x[cu_seqlens[-1] :])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("channels", [slice(8, 72), slice(1, 65), slice(0, 128, 2)], ids=["dense", "odd", "strided"])
def test_in_place_inside_a_larger_array(backend, interleaved, channels):
    whole, both = normal(4, 9, 128), np.stack(tables(4, 48), axis=-1)
    cos, sin, part = both[..., 0], both[..., 1], (slice(None), slice(2, 7), channels)
    memory, start = backend.allocate(whole.nbytes), whole[part].ctypes.data - whole.ctypes.data
    backend.write(memory, 0, span(whole))
    x = backend.view(memory, start, whole[part].shape, whole[part].strides, BF16)
    assert apply_rope(x, backend.put(cos), backend.put(sin), [3, 2, 1, 0], interleaved=interleaved, out=x) is x

    after = backend.get(backend.view(memory, 0, whole.shape, whole.strides, BF16))
    assert_rounded_once(after[part], rotate(whole[part], cos, sin, [3, 2, 1, 0], interleaved))
    after[part] = whole[part]
    assert_same_bits(after, whole)


def test_out_keeps_its_own_strides(backend):
    x, (cos, sin) = normal(2, 3, 5, 32), tables(3, 16)
    out = backend.call(apply_rope, x, cos, sin, out=junk((2, 5, 3, 32), BF16).swapaxes(1, 2))
    assert_rounded_once(out, rotate(x, cos, sin, [0, 1, 2], False))


@pytest.mark.parametrize("shape", [(0, 3, 2, 32), (2, 0, 2, 32), (2, 3, 0, 32)])
def test_empty_arrays(backend, shape):
    assert backend.call(apply_rope, normal(*shape), *tables(3, 32)).shape == shape


def test_cpu_tensors():
    x, (cos, sin) = normal(2, 3, 2, 32), tables(3, 32)
    assert_rounded_once(Torch("cpu").call(apply_rope, x, cos, sin), rotate(x, cos, sin, [0, 1, 2], False))


@pytest.mark.parametrize("position", [-1, 4, 2**32, -(2**63)])
def test_a_position_outside_the_tables(backend, position, monkeypatch):
    x, (cos, sin), positions = normal(3, 2, 32), tables(4, 16), np.array([3, position, 0])
    if backend.has_kernels:
        out = backend.call(apply_rope, x, cos, sin, positions)
        assert np.isnan(out[1, :, :16]).all()
        assert_rounded_once(out[::2], rotate(x[::2], cos, sin, [3, 0], False))
    monkeypatch.setenv("RTC_ATTN_CHECK", "1")
    with pytest.raises(ValueError, match=f"sequence 1 has the position {position}; .* the 4 rows of cos"):
        backend.call(apply_rope, x, cos, sin, positions)


@pytest.mark.parametrize("cu_seqlens", [[0, 4, 2, 5], [-3, 1, 2, 3], [0, 1, 2, 2**40]])
def test_malformed_cu_seqlens(backend, cu_seqlens, monkeypatch):
    arguments = (normal(5, 2, 32), *tables(5, 32))
    if backend.has_kernels:
        assert np.isfinite(backend.call(apply_rope, *arguments, cu_seqlens=cu_seqlens)).all()
    monkeypatch.setenv("RTC_ATTN_CHECK", "1")
    with pytest.raises(ValueError, match="cu_seqlens needs to rise from 0 to at most the 5 tokens"):
        backend.call(apply_rope, *arguments, cu_seqlens=cu_seqlens)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.zeros((2, 3, 2, 32), np.int8)}, TypeError, "x has the dtype int8"),
        ({"x": normal(3, 32)}, ValueError, r"x has the shape \[3, 32\]"),
        ({"x": normal(3, 2, 32)}, ValueError, "needs positions or cu_seqlens"),
        ({"x": normal(2, 3, 2, 24)}, ValueError, "cos has the shape .* head size of x, 24"),
        ({"sin": None}, TypeError, "sin is None"),
        ({"sin": tables(9, 32)[1]}, ValueError, "sin has the shape .* to match cos"),
        ({"positions": [0, 1]}, ValueError, r"positions has the shape \[2\]"),
        ({"positions": [0.5]}, TypeError, "positions is a list of float64"),
        ({"positions": [0], "starts": [0, 0]}, ValueError, "positions was given with starts"),
        ({"starts": [0]}, ValueError, "starts has the shape .* to match x"),
        ({"cu_seqlens": [0, 6]}, ValueError, r"it needs \[T, H, D\] with cu_seqlens"),
        ({"x": normal(3, 2, 32), "cu_seqlens": []}, ValueError, "cu_seqlens is empty"),
        ({"interleaved": "yes"}, TypeError, "interleaved is 'yes'"),
        ({"out": normal(2, 3, 2, 32, dtype=FP16)}, TypeError, "out has the dtype fp16"),
        ({"out": normal(2, 3, 2, 16)}, ValueError, "out has the shape"),
    ],
)
def test_errors(changes, error, message):
    cos, sin = tables(8, 32)
    with pytest.raises(error, match=message):
        apply_rope(**{"x": normal(2, 3, 2, 32), "cos": cos, "sin": sin} | changes)
