import numpy as np
import pytest

from rtc_attn import append_mla_kv
from tests.support import packed_rows
from tests.support.append_cases import KEPT, SLOTS, dynamic_scale, with_rows
from tests.support.backends import span
from tests.support.oracle import BF16, E4M3, E5M2, FP16, FP32, INT8, UINT8, assert_same_bits, rounded
from tests.support.packed_rows import LATENT_DIMS, ROW_BYTES

V_DIM, WIDTH = 160, 208
PACKINGS = [("flashmla_656", E4M3), ("flashmla_584", UINT8), ("ascend_656", UINT8), ("ascend_656", INT8)]


def tokens(*shape, dtype=BF16):
    return (np.random.default_rng(0).normal(size=(len(SLOTS), *shape)) * 3).astype(dtype)


def blank(*shape, dtype=BF16):
    return np.ones((6, 5, *shape), dtype)


def halves(x, at=V_DIM):
    return x[..., :at].copy(), x[..., at:].copy()


def each(function, x):
    return tuple(map(function, x)) if isinstance(x, tuple) else function(x)


def append(backend, kv, cache, slots=SLOTS, **keywords):
    """The cache and `k_scale` afterwards."""
    kv, cache, slots = (each(backend.put, x) for x in (kv, cache, slots))
    keywords = {name: each(backend.put, x) for name, x in keywords.items()}
    assert append_mla_kv(kv, cache, slots, **{"v_dim": V_DIM} | keywords) is None
    return [each(lambda x: backend.get(x) if hasattr(x, "shape") else x, x) for x in (cache, keywords.get("k_scale"))]


def at_slots(scale, cache):
    """A scale of the cache's rank, for each token."""
    return np.broadcast_to(scale, (*cache.shape[:-1], scale.shape[-1]))[SLOTS // 5 % 6, SLOTS % 5]


@pytest.mark.parametrize("heads", [(), (2,)], ids=["3-d", "heads"])
@pytest.mark.parametrize("split_tokens", [False, True])
@pytest.mark.parametrize("split_cache", [False, True])
def test_either_form_of_tokens_fills_either_form_of_cache(backend, heads, split_tokens, split_cache):
    kv, before = tokens(*heads, WIDTH), blank(*heads, WIDTH)
    got, _ = append(backend, halves(kv) if split_tokens else kv, halves(before) if split_cache else before)
    assert_same_bits(np.concatenate(got, axis=-1) if split_cache else got, with_rows(before, kv))


def test_the_axis_of_one_head_is_optional_on_both_sides(backend):
    kv, before = tokens(1, WIDTH), blank(1, WIDTH)
    assert_same_bits(append(backend, kv[:, 0], before)[0], with_rows(before, kv))
    assert_same_bits(append(backend, kv, before[:, :, 0])[0], with_rows(before, kv)[:, :, 0])


def test_a_cache_with_no_rope_part(backend):
    kv, before, ones = tokens(V_DIM).astype(FP32), blank(V_DIM, dtype=INT8), blank(1, dtype=FP32)
    got, scale = append(backend, kv, before, k_scale=ones, dynamic_scales=True)
    found = np.abs(kv).max(axis=-1, keepdims=True) / np.float32(127)
    assert_same_bits(scale, with_rows(ones, found))
    assert_same_bits(got, with_rows(before, rounded(kv / found, INT8)))


@pytest.mark.parametrize("dtype", [E4M3, E5M2, INT8], ids=str)
@pytest.mark.parametrize("shape", [None, (1,), (2,), (1, 1, 1, WIDTH), (6, 5, 2, 1)], ids=str)
def test_one_scale_divides_both_parts(backend, dtype, shape):
    scale = np.random.default_rng(1).uniform(0.01, 0.1, shape or (1,)).astype(FP32)
    kv, before = tokens(2, WIDTH), (blank(2, V_DIM, dtype=dtype), blank(2, WIDTH - V_DIM))
    got, _ = append(backend, kv, before, k_scale=scale if shape else float(scale[0]))
    scaled = kv.astype(FP32) / at_slots(scale[:, None] if scale.ndim == 1 else scale, before[0])
    for part, was, rows in zip(got, before, halves(scaled), strict=True):
        assert_same_bits(part, with_rows(was, rounded(rows, was.dtype)))


def test_a_pair_of_scales_over_a_whole_cache_of_bytes(backend):
    kv, before = tokens(WIDTH), blank(WIDTH, dtype=UINT8)
    per_channel = np.linspace(0.01, 0.1, V_DIM, dtype=FP32).reshape(1, 1, -1)
    got, _ = append(backend, kv, before, SLOTS.tolist(), k_scale=(per_channel, 0.25), kv_format="fp8_e5m2")
    divisors = np.append(per_channel, np.full(WIDTH - V_DIM, 0.25, FP32))
    assert_same_bits(got, with_rows(before, rounded(kv.astype(FP32) / divisors, E5M2).view(UINT8)))


def test_a_quantised_part_is_stored_as_it_is(backend):
    latent, rope = np.random.default_rng(2).integers(0, 256, (len(SLOTS), V_DIM), UINT8), tokens(64)
    before = blank(V_DIM, dtype=UINT8), blank(64)
    got, _ = append(backend, (latent, rope), before, k_scale=(None, 2.0), kv_format="fp8_e4m3")
    assert_same_bits(got[0], with_rows(before[0], latent))
    assert_same_bits(got[1], with_rows(before[1], (rope.astype(FP32) / 2).astype(BF16)))


@pytest.mark.parametrize(("rope_dtype", "rope_largest"), [(E4M3, 448), (INT8, 127), (FP16, 65504)], ids=str)
def test_one_dynamic_scale_fits_both_parts(backend, rope_dtype, rope_largest):
    kv, ones = tokens(2, WIDTH).astype(FP32), blank(2, 1, dtype=FP32)
    kv[0, 1], kv[2, :, :V_DIM], kv[3, 0, -1] = 0, 0, 9000
    before = blank(2, V_DIM, dtype=E4M3), blank(2, WIDTH - V_DIM, dtype=rope_dtype)
    got, scale = append(backend, halves(kv), before, k_scale=ones, dynamic_scales=True)
    found = np.maximum(*map(dynamic_scale, halves(kv), (448, rope_largest)))
    assert_same_bits(scale, with_rows(ones, found))
    for part, was, rows in zip(got, before, halves(kv / found), strict=True):
        assert_same_bits(part, with_rows(was, rounded(rows, was.dtype)))
        assert np.isfinite(part.astype(FP32)).all()


@pytest.mark.parametrize("rope_dtype", [BF16, INT8], ids=str)
def test_a_pair_of_dynamic_scales_is_found_for_its_8_bit_parts(backend, rope_dtype):
    kv, ones = tokens(WIDTH).astype(FP32), blank(1, dtype=FP32)
    before = blank(V_DIM, dtype=E4M3), blank(WIDTH - V_DIM, dtype=rope_dtype)
    got, scales = append(backend, kv, before, k_scale=(ones, ones if rope_dtype == INT8 else 2), dynamic_scales=True)
    for part, scale, was, rows, largest in zip(got, scales, before, halves(kv), (448, 127), strict=True):
        found = 2 if was.dtype == BF16 else dynamic_scale(rows, largest)
        assert_same_bits(part, with_rows(was, rounded(rows / found, was.dtype)))
        if was.dtype != BF16:
            assert_same_bits(scale, with_rows(ones, found))


def hard_tokens(kv_format, heads, dtype):
    """Groups of very different sizes, zeros, infinities, and magnitudes on and just above a power of two times 448."""
    kv = tokens(heads, LATENT_DIMS[kv_format] + 64, dtype=FP32)
    kv[..., :-64] *= np.repeat(4.0 ** np.arange(-5, 3), 64)[: kv.shape[-1] - 64]
    kv[0, 0], kv[2, 0, 128:256] = 0, 0
    kv[3, 0, [5, 130, 300]] = 448, 450, -470
    kv[4, 0, [7, 400]] = np.inf, -np.inf
    return kv.astype(dtype)


def with_packed_rows(cache, kv, kv_format, clip_ratio=1.0):
    for slot, token in zip(SLOTS[KEPT], kv[KEPT], strict=True):
        for head, row in enumerate(token):
            packed_rows.store(cache, slot, head, row, kv_format, clip_ratio)
    return cache


@pytest.mark.parametrize(("kv_format", "dtype"), [*PACKINGS, ("flashmla_656", INT8), ("ascend_656", E4M3)], ids=str)
@pytest.mark.parametrize("source", [BF16, FP16, FP32], ids=str)
def test_packed_rows(backend, kv_format, dtype, source):
    heads = 1 if kv_format == "flashmla_584" else 2
    kv, before = hard_tokens(kv_format, heads, source), blank(heads, ROW_BYTES[kv_format], dtype=dtype)
    given = halves(kv, LATENT_DIMS[kv_format]) if source == FP16 else kv
    got, _ = append(backend, given, before, v_dim=512, kv_format=kv_format)
    assert_same_bits(got, with_packed_rows(before.copy(), kv, kv_format))


def test_flashmla_scales_are_the_next_power_of_two(backend):
    kv = np.zeros((1, 576), FP32)
    kv[0, [128, 256, 384]] = 448, 449, -7
    row = append(backend, kv, blank(656, dtype=UINT8), [0], v_dim=512, kv_format="flashmla_656")[0][0, 0]
    assert row[512:528].view(FP32).tolist() == [2**-13, 1, 2, 2**-6]
    assert row[:512:128].view(E4M3).tolist() == [0, 448, 224, -448]


@pytest.mark.parametrize("ratio", [0.75, np.array([0.75], FP32), 1.5], ids=repr)
def test_ascends_int8_rows_are_clipped(backend, ratio):
    kv, before = hard_tokens("ascend_656", 1, BF16), blank(1, 656, dtype=INT8)
    got, _ = append(backend, kv, before, v_dim=512, kv_format="ascend_656", clip_ratio=ratio)
    assert_same_bits(got, with_packed_rows(before.copy(), kv, "ascend_656", np.ravel(ratio)[0]))


@pytest.mark.parametrize(("kv_format", "dtype"), PACKINGS, ids=str)
def test_padding_between_packed_pages_is_untouched(backend, kv_format, dtype):
    kv, cache = hard_tokens(kv_format, 1, BF16), np.full((6, 7, 1, ROW_BYTES[kv_format]), 5, UINT8).view(dtype)[:, :5]
    memory = backend.allocate(span(cache).size)
    backend.write(memory, 0, span(cache))
    view = backend.view(memory, 0, cache.shape, cache.strides, dtype)
    append_mla_kv(backend.put(kv), view, backend.put(SLOTS), kv_format=kv_format)
    expected = span(with_packed_rows(cache, kv, kv_format))
    assert_same_bits(backend.get(backend.view(memory, 0, expected.shape, (1,), UINT8)), expected)


def test_a_packed_slot_out_of_range_is_not_written(device):
    kv, before = tokens(1, 512), blank(1, 584, dtype=UINT8)
    slots = np.where(KEPT, SLOTS, [0, 30, 0, 0, 0, 2**32 + 1, 0])
    got, _ = append(device, kv, before, slots, v_dim=512, kv_format="flashmla_584")
    assert_same_bits(got, with_packed_rows(before.copy(), kv, "flashmla_584"))


@pytest.mark.parametrize("count", [0, 2])
def test_no_token_has_a_slot(backend, count):
    got, _ = append(
        backend, tokens(576)[:count], blank(656, dtype=INT8), [-1] * count, v_dim=512, kv_format="ascend_656"
    )
    assert (got == 1).all()


def test_misaligned_packed_rows_are_refused(device):
    with pytest.raises(ValueError, match=r"kv_cache starts at byte .* multiples of 4"):
        append(device, tokens(576), blank(658, dtype=UINT8)[..., :656], v_dim=512, kv_format="flashmla_656")


def read_only(x):
    x.flags.writeable = False
    return x


FP8 = {"kv_cache": blank(576, dtype=E4M3)}
MIXED = {"kv_cache": (blank(512, dtype=E4M3), blank(64)), "dynamic_scales": True}
PACKED = {"kv_cache": blank(656, dtype=INT8), "kv_format": "ascend_656"}
ONES = blank(1, dtype=FP32)
BAD_CALLS = [
    ({"kv": tokens(512)}, ValueError, r"kv has the shape \[7, 512\]; it needs \[7, 576\]"),
    ({"kv": tokens(2, 576)}, ValueError, r"kv has the shape \[7, 2, 576\]; it needs \[7, 1, 576\]"),
    ({"kv_cache": blank(2, 576)}, ValueError, r"kv has the shape \[7, 576\]; it needs \[7, 2, 576\]"),
    ({"kv": (tokens(512), tokens(64)[:6])}, ValueError, r"kv\[1\] has the shape \[6, 64\]; it needs \[7, 64\]"),
    ({"kv": (tokens(512), None)}, TypeError, r"kv\[1\] is None"),
    ({"kv": tokens(576, dtype=E4M3)}, TypeError, "kv has the dtype fp8_e4m3"),
    ({"slots": SLOTS[:3]}, ValueError, r"slots has the shape \[3\]; it needs \[7\]"),
    ({"slots": [0, 1, 2, 30, 4, 5, 6]}, ValueError, r"slots\[3\] is 30"),
    ({"kv_cache": (blank(512), read_only(blank(64)))}, ValueError, r"kv_cache\[1\] is read-only"),
    ({"dynamic_scales": True, "k_scale": ONES}, TypeError, "kv_cache holds bf16; dynamic_scales needs an 8-bit part"),
    (FP8 | {"kv": tokens(576, dtype=E4M3), "k_scale": 2}, ValueError, "quantised already.*leave out k_scale"),
    (FP8 | {"k_scale": (1, 0)}, ValueError, r"k_scale\[1\] is 0"),
    (FP8 | {"k_scale": np.ones((7, 1), FP32)}, ValueError, "k_scale has the shape .* the 3 axes of kv_cache"),
    (FP8 | {"k_scale": blank(512, dtype=FP32)}, ValueError, "k_scale has the shape .* 1 or 576"),
    (MIXED, TypeError, r"k_scale is None; dynamic_scales needs an fp32 array \[6, 5, 1\]"),
    (MIXED | {"k_scale": (ONES, ONES)}, TypeError, r"k_scale\[1\] is an array for a bf16 part"),
    (PACKED | {"k_scale": 2}, ValueError, "k_scale was given; rows of kv_format 'ascend_656' hold scales"),
    (PACKED | {"dynamic_scales": True}, ValueError, "dynamic_scales was given"),
    (PACKED | {"kv": tokens(576, dtype=INT8)}, TypeError, "kv has the dtype int8"),
    (PACKED | {"kv_cache": read_only(blank(656, dtype=INT8))}, ValueError, "kv_cache is read-only"),
    (PACKED | {"clip_ratio": 0}, ValueError, "clip_ratio is 0.0; it needs to be positive"),
    (PACKED | {"clip_ratio": np.ones(2, FP32)}, ValueError, "clip_ratio has the shape .* one value"),
    (PACKED | {"clip_ratio": 1, "kv_format": "flashmla_656"}, ValueError, "clip_ratio was given"),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD_CALLS, ids=[message for *_, message in BAD_CALLS])
def test_bad_input_is_named_before_anything_is_written(changes, error, message):
    arguments = {"kv": tokens(576), "kv_cache": blank(576), "slots": SLOTS} | changes
    with pytest.raises(error, match=message):
        append_mla_kv(**arguments)
    assert np.all(each(lambda part: (part == 1).all(), arguments["kv_cache"]))
