import numpy as np
import pytest

from cli.demo import ALLOWED_ERROR
from rtc_attn import append_kv, paged_attention
from rtc_attn.examples.activations import load_activations
from tests.support import oracle
from tests.support.append_cases import KEPT, SLOTS, dynamic_scale, with_rows
from tests.support.backends import span
from tests.support.oracle import BF16, E4M3, FP8_TYPES, FP16, INT8, assert_same_bits


def tokens(dtype=BF16, dims=(72, 200)):
    return [(np.random.default_rng(d).normal(size=(len(SLOTS), 3, d)) * 3).astype(dtype) for d in dims]


def blank(dtype, dims=(72, 200)):
    return [np.ones((6, 5, 3, d), dtype) for d in dims]


def append(backend, sources, caches, slots=SLOTS, **keywords):
    """The caches afterwards, and the keywords that are arrays."""
    caches, keywords = [backend.put(c) for c in caches], {name: backend.put(x) for name, x in keywords.items()}
    assert append_kv(*map(backend.put, sources), *caches, backend.put(slots), **keywords) is None
    return [backend.get(x) for x in (*caches, *keywords.values()) if hasattr(x, "shape")]


@pytest.mark.parametrize("dtype", [BF16, FP16, *FP8_TYPES.values(), INT8], ids=str)
def test_bits_of_the_caches_own_type_are_copied(backend, dtype):
    sources = [np.random.default_rng(0).integers(0, 256, x.view(np.uint8).shape, np.uint8) for x in tokens(dtype)]
    sources = [x.view(dtype) for x in sources]
    for got, before, rows in zip(append(backend, sources, blank(dtype)), blank(dtype), sources, strict=True):
        assert_same_bits(got, with_rows(before, rows))


@pytest.mark.parametrize("dtype", [*FP8_TYPES.values(), INT8, FP16], ids=str)
@pytest.mark.parametrize("shape", [None, (1,), (3,), (1, 1, 3, 1), (6, 5, 3, 1), (6, 1, 1, 1)], ids=str)
def test_values_are_divided_by_their_scale(backend, dtype, shape):
    scale = np.random.default_rng(1).uniform(0.01, 0.1, shape or ()).astype(np.float32)
    everywhere = np.broadcast_to(scale[:, None] if scale.ndim == 1 else scale, (6, 5, 3, 1))
    k, v, *_ = append(backend, tokens(), blank(dtype), k_scale=scale if shape else float(scale), v_scale=2)
    for got, before, rows, divisor in zip(
        (k, v), blank(dtype), tokens(), (everywhere[SLOTS // 5 % 6, SLOTS % 5], 2), strict=True
    ):
        assert_same_bits(got, with_rows(before, oracle.rounded(rows.astype(np.float32) / divisor, dtype)))


def test_hnd_offset_bytes_and_a_list_of_slots(backend):
    caches = [np.ascontiguousarray(c.swapaxes(1, 2)) for c in blank(np.uint8)]
    keywords = {"layout": "HND", "kv_format": "uint8_offset", "v_scale": 1.0}
    k, _ = append(backend, tokens(np.float32), caches, SLOTS.tolist(), k_scale=1.0, **keywords)
    rows = oracle.rounded(tokens(np.float32)[0], INT8).astype(int) + 128
    assert_same_bits(k.swapaxes(1, 2), with_rows(blank(np.uint8)[0], rows))
    again, _ = append(backend, [rows.astype(np.uint8), tokens()[1]], caches, **keywords)
    assert_same_bits(again, k)


@pytest.mark.parametrize(("dtype", "largest"), [(E4M3, 448), (INT8, 127)], ids=str)
def test_dynamic_scales(backend, dtype, largest):
    sources, ones = tokens(), np.ones((6, 5, 3, 1), np.float32)
    sources[0][0, 1] = 0
    k, v, *scales = append(backend, sources, blank(dtype), k_scale=ones, v_scale=ones.copy(), dynamic_scales=True)
    for got, got_scale, before, rows in zip((k, v), scales, blank(dtype), sources, strict=True):
        rows = rows.astype(np.float32)
        scale = dynamic_scale(rows, largest)
        assert_same_bits(got_scale, with_rows(ones, scale))
        assert_same_bits(got, with_rows(before, oracle.rounded(rows / scale, dtype)))
    assert (k[1, 2, 1] == 0).all()


def test_padding_between_pages_is_untouched(backend):
    wide = [np.full((6, 7, 3, d), 5, np.float32).astype(dtype) for d, dtype in ((75, E4M3), (1, np.float32))]
    cache, scale = wide[0][:, :5, :, 1:73], wide[1][:, :5]
    memory = [backend.allocate(span(x).size) for x in (cache, scale)]
    views = []
    for block, x in zip(memory, (cache, scale), strict=True):
        backend.write(block, 0, span(x))
        views.append(backend.view(block, 0, x.shape, x.strides, x.dtype))
    k, other = backend.put(tokens()[0]), [backend.put(x.copy()) for x in (cache, scale)]
    append_kv(k, k, views[0], other[0], backend.put(SLOTS), k_scale=views[1], v_scale=other[1], dynamic_scales=True)

    for block, x, dense in zip(memory, (cache, scale), other, strict=True):
        x[...] = backend.get(dense)
        assert_same_bits(backend.get(backend.view(block, 0, span(x).shape, (1,), np.dtype(np.uint8))), span(x))


def test_a_page_stride_of_two_to_the_thirty(backend):
    shape, strides = (5, 16, 1, 32), (2**30, 32, 32, 1)
    memory = backend.allocate(4 * 2**30 + 1024)
    for page in range(5):
        backend.write(memory, page * 2**30, np.zeros(1024, np.uint8))
    k_cache, v_cache = (backend.view(memory, start, shape, strides, INT8) for start in (0, 512))
    row = np.arange(32).reshape(1, 1, 32).astype(BF16)
    append_kv(backend.put(row), backend.put(-row), k_cache, v_cache, [4 * 16], k_scale=1.0, v_scale=1.0)
    pages = [backend.get(backend.view(memory, page * 2**30, (2, 16, 32), (512, 32, 1), INT8)) for page in range(5)]
    assert not np.any(pages[:4])
    np.testing.assert_array_equal(pages[4][:, 0], [row[0, 0].astype(int), -row[0, 0].astype(int)])
    np.testing.assert_array_equal(backend.get(paged_attention(backend.put(row), k_cache, v_cache, [[4]], [1])), -row)


def test_a_slot_out_of_range_is_not_written(device):
    k, _ = append(device, tokens(), blank(BF16), np.where(KEPT, SLOTS, [0, 30, 0, 0, 0, 2**32 + 1, 0]))
    assert_same_bits(k, with_rows(blank(BF16)[0], tokens()[0]))


def test_a_slot_out_of_range_is_named_before_anything_is_written(backend, monkeypatch):
    monkeypatch.setenv("RTC_ATTN_CHECK", "1")
    caches = [backend.put(cache) for cache in blank(BF16)]
    with pytest.raises(ValueError, match=r"slots\[3\] is 30"):
        append_kv(*map(backend.put, tokens()), *caches, [0, 1, 2, 30, 4, 5, 6])
    assert (backend.get(caches[0]) == 1).all()


def test_no_tokens(backend):
    k, _ = append(backend, [x[:0] for x in tokens()], blank(BF16), [])
    assert (k == 1).all()


def test_real_activations_match_pytorch(backend):
    data = load_activations()
    table = np.random.default_rng(0).permutation(63)
    caches = [backend.put(np.full((63, 16, 3, 64), np.nan).astype(BF16)) for _ in "kv"]
    slots = (table[:, None] * 16 + np.arange(16)).ravel()[:1000]
    append_kv(backend.put(data["k"]), backend.put(data["v"]), *caches, backend.put(slots))
    out = backend.call(paged_attention, data["q"][None], *caches, table[None], [1000])[0]
    expected = data["out"].astype(np.float32)
    assert np.abs(out.astype(np.float32) - expected).max() <= ALLOWED_ERROR * np.abs(expected).max()


def test_a_read_only_cache_is_refused():
    caches = blank(BF16)
    caches[1].flags.writeable = False
    with pytest.raises(ValueError, match="v_cache is read-only"):
        append_kv(*tokens(), *caches, SLOTS)
    assert (caches[0] == 1).all()


def test_found_scales_are_not_lost_in_a_list(backend):
    k, cache, scales = np.ones((1, 1, 16), BF16), np.zeros((1, 2, 1, 16), np.int8), [[[[1.0]], [[1.0]]]]
    with pytest.raises(ValueError, match="k_scale is read-only, or a Python list"):
        backend.call(append_kv, k, k, cache, cache, [0], k_scale=scales, v_scale=scales, dynamic_scales=True)
