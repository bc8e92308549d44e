"""copy_kv and gather_kv."""

import numpy as np
import pytest

from rtc_attn import copy_kv, gather_kv
from tests.support.arrays import by_slot
from tests.support.oracle import BF16, E4M3, FP16, FP32, INT8, UINT8, assert_same_bits
from tests.support.rounding import real

SHAPE, SLOTS = (5, 4, 3), 20  # pages, block_size and heads


def random_bits(dtype, width, seed):
    return np.random.default_rng(seed).integers(256, size=(*SHAPE, width * dtype.itemsize), dtype=np.uint8).view(dtype)


def laid(x, layout):
    return np.ascontiguousarray(x.swapaxes(1, 2)) if layout == "HND" else x


@pytest.mark.parametrize(("dtype", "layout"), [(BF16, "NHD"), (UINT8, "HND"), (E4M3, "NHD")], ids=str)
def test_a_copy_reads_every_source_before_it_writes(backend, dtype, layout):
    """A shift up, a shift down, a swap, a slot onto itself, one source twice, and skipped pairs."""
    sources = np.array([0, 1, 2, 7, 6, 10, 11, 12, 0, -1, 19], np.int32)
    destinations = np.array([1, 2, 3, 6, 5, 11, 10, 12, 19, 15, -1])
    scales = [random_bits(FP32, 1, seed) for seed in (2, 3)]
    arrays = [random_bits(dtype, 264, 0), random_bits(dtype, 6, 1), *scales]
    k, v, k_scale, v_scale = placed = [backend.put(laid(x, layout)) for x in arrays]
    copy_kv(k, v, backend.put(sources), backend.put(destinations), layout=layout, k_scale=k_scale, v_scale=v_scale)
    for got, before in zip(placed, arrays, strict=True):
        expected = before.copy()
        by_slot(expected)[destinations[:-2]] = by_slot(before)[sources[:-2]]
        assert_same_bits(backend.get(got), laid(expected, layout))


@pytest.mark.parametrize(
    ("dtype", "layout", "scale_shape", "out_dtype"),
    [
        (FP16, "NHD", None, None),
        (UINT8, "HND", (3,), "fp32"),
        (INT8, "HND", (*SHAPE, 1), None),
        (E4M3, "NHD", (), "fp16"),
    ],
    ids=str,
)
def test_a_gather_dequantises(backend, dtype, layout, scale_shape, out_dtype):
    rng, slots = np.random.default_rng(0), np.array([19, 0, 7, 7, -1])
    caches = [rng.uniform(0, 120, (*SHAPE, width)).astype(dtype) for width in (136, 6)]
    scale = None if scale_shape is None else rng.uniform(0.5, 2, scale_shape).astype(np.float32)
    given = laid(scale, layout) if np.ndim(scale) == 4 else scale
    keywords = {"k_scale": given, "v_scale": given, "kv_format": "uint8_offset" if dtype == UINT8 else None}
    got = backend.call(
        gather_kv, *(laid(x, layout) for x in caches), slots, layout=layout, out_dtype=out_dtype, **keywords
    )
    factor = 1 if scale is None else scale[:, None] if scale.ndim == 1 else scale
    result_dtype = {"fp32": np.float32, "fp16": FP16, None: FP16 if dtype == FP16 else BF16}[out_dtype]
    for tokens, cache in zip(got, caches, strict=True):
        expected = by_slot(real(cache).astype(np.float32) * factor)[slots].astype(result_dtype)
        expected[-1] = 0
        assert_same_bits(tokens, expected)


@pytest.mark.parametrize("slot", [SLOTS, 2**31, 2**32 + 1, 2**63 - 1])
def test_a_slot_beyond_the_cache_is_neither_read_nor_written(backend, slot):
    before = np.ones((*SHAPE, 8), BF16).cumsum(axis=0)
    cache, bad, good = backend.put(before), backend.put(np.array([slot])), backend.put(np.array([3]))
    if backend.has_kernels:
        copy_kv(cache, cache, bad, good)
        copy_kv(cache, cache, good, bad)
        assert np.isnan(real(backend.get(gather_kv(cache, cache, bad)[1]))).all()
    else:
        calls = (
            (copy_kv, (bad, good), "sources"),
            (copy_kv, (good, bad), "destinations"),
            (gather_kv, (bad,), "slots"),
        )
        for function, slots, name in calls:
            with pytest.raises(ValueError, match=rf"{name}\[0\] is {slot}"):
                function(cache, cache, *slots)
    assert_same_bits(backend.get(cache), before)


def test_no_tokens(backend):
    before = random_bits(BF16, 8, 0)
    cache = backend.put(before)
    copy_kv(cache, cache, [], [])
    assert backend.get(gather_kv(cache, cache, [])[0]).shape == (0, 3, 8)
    assert_same_bits(backend.get(cache), before)


def test_bad_input_is_refused_by_name():
    cache, scale = random_bits(UINT8, 8, 0), np.ones((*SHAPE, 1), np.float32)
    with pytest.raises(ValueError, match=r"destinations has the shape \[2\]; it needs \[1\]"):
        copy_kv(cache, cache, [0], [1, 2])
    with pytest.raises(TypeError, match="v_scale is None"):
        copy_kv(cache, cache, [0], [1], k_scale=scale)
    with pytest.raises(ValueError, match=r"k_scale has the shape \[3\]"):
        copy_kv(cache, cache, [0], [1], k_scale=scale[0, 0, :, 0], v_scale=scale)
    with pytest.raises(TypeError, match="k_cache is uint8, so kv_format"):
        gather_kv(cache, cache, [0])
    with pytest.raises(TypeError, match="out_dtype is 'int8'"):
        gather_kv(cache, cache, [0], kv_format="uint8_offset", out_dtype="int8")
