"""block_attention against an oracle that keeps each sequence's whole history."""

import numpy as np
import pytest

from rtc_attn import append_kv, block_attention, paged_attention, plan_decode
from rtc_attn.ops.attention.plan import DecodePlan
from tests.support.arrays import starts_of, zeros
from tests.support.backends import Emulated, Reference
from tests.support.block_cases import HEAD_DIM, HEADS, KV_HEADS, ROW_SLOTS, WIDTH, Layer, angles
from tests.support.oracle import BF16, E4M3, FP16, INT8, UINT8, assert_attends, assert_same_bits
from tests.support.plain_rope import rotate
from tests.support.rounding import real, steps_apart, to_bytes, to_half
from tests.support.streams import Stream, overwrite

CACHES = {
    "bf16": {},
    "offset uint8": {"kv_dtype": UINT8, "layout": "HND", "interleaved": True, "rounding": "half_away"},
    "dynamic offset uint8": {"kv_dtype": UINT8, "dynamic": True, "int32": True},
    "int8": {"kv_dtype": INT8},
    "dynamic e4m3": {"kv_dtype": E4M3, "dynamic": True},
}


@pytest.mark.parametrize("cache", CACHES)
def test_a_prefill_and_32_decodes_match_plain_attention(backend, cache):
    layer = Layer(backend, 2, **CACHES[cache])
    layer.step((37, 5))
    for _ in range(32):
        layer.step((1, 1), cu_seqlens_q=None)


@pytest.mark.parametrize(
    "options",
    [
        {"interleaved": True, "rotary": 32, "table_dtype": BF16},
        {"rotary": 48, "table_dtype": FP16, "int32": True, "window": (20, 0)},
        {"prefix": 19, "layout": "HND"},
        {"prefix": 3, "kv_dtype": UINT8, "dynamic": True},
    ],
    ids=["interleaved", "int32 and a window", "prefix", "prefix and dynamic scales"],
)
def test_prompts_chunks_decodes_and_idle_sequences_mix(backend, options):
    layer = Layer(backend, 4, **options)
    for counts in ((20, 0, 1, 0), (1, 0, 33, 2), (18, 7, 1, 0), (1, 0, 2, 1)):
        layer.step(counts)


@pytest.mark.parametrize(
    "options",
    [{"kv_dtype": INT8}, {"kv_dtype": E4M3, "layout": "HND", "prefix": 3, "rotary": 32, "int32": True}],
    ids=["int8", "e4m3 with a prefix"],
)
def test_per_token_scales_are_those_of_append_kv(backend, options):
    """A sequence's first token is ten times smaller than its later ones, which a scale that it set would saturate."""
    layer, plain = Layer(backend, 3, **options), Layer(backend, 3, **options | {"kv_dtype": None})
    junk = np.full((*layer.laid(layer.blank).shape[:3], 1), np.nan, np.float32)
    scales = {"k_scale": backend.put(junk), "v_scale": backend.put(junk)}
    layer.device_scales, layer.is_dynamic = list(scales.values()), True
    for counts, shrink in (((1, 0, 1), 10), ((20, 33, 1), 1), ((1, 1, 1), 1)):
        qkv, lengths = (plain.draw(sum(counts)) / shrink).astype(plain.draw(0).dtype), plain.lengths(counts)
        out, exact = layer.call(qkv, counts, seq_lens=lengths), plain.step(counts, qkv)
        assert np.linalg.norm(real(out) - real(exact)) < 0.06 * np.linalg.norm(real(exact))

    caches = [layer.laid(layer.blank.view(layer.kv_dtype)).copy() for _ in "kv"]
    expected, is_used = {name: junk.copy() for name in scales}, np.arange(ROW_SLOTS) < lengths[:, None]
    slots = (layer.table[..., None] * 16 + np.arange(16)).reshape(is_used.shape)[is_used]
    append_kv(*plain.stored()[:, is_used], *caches, slots, layout=layer.layout, dynamic_scales=True, **expected)
    for got, wanted in zip([*layer.caches, *scales.values()], [*caches, *expected.values()], strict=True):
        np.testing.assert_array_equal(real(backend.get(got)), real(wanted))


def test_per_token_scales_with_a_batch_axis_and_an_odd_number_of_slices(backend):
    qkv = np.random.default_rng(0).normal(size=(2, 5, 3, 80)).astype(BF16)
    caches = backend.put(tuple(np.zeros((2, 2, 16, 1, 80), INT8)))
    scales = {name: backend.put(np.zeros((2, 16, 1, 1), np.float32)) for name in ("k_scale", "v_scale")}
    arrays = (*caches, [[1], [0]], [5, 5])
    out = block_attention(backend.put(qkv.reshape(2, 5, -1)), *arrays, dynamic_scales=True, **scales)
    found = backend.get(scales["v_scale"])[::-1, :5, 0, 0]
    np.testing.assert_allclose(found, np.abs(real(qkv[:, :, 2])).max(axis=-1) / 127, rtol=1e-6)
    again = paged_attention(backend.put(qkv[:, :, :1].copy()), *arrays, **scales)
    assert_same_bits(backend.get(out), backend.get(again).reshape(2, 5, 80))


def test_per_token_scales_are_never_taken_for_fixed_ones():
    layer = Layer(Reference(), kv_dtype=INT8)
    scales = np.ones((*layer.blank.shape[:3], 1), np.float32)
    with pytest.raises(ValueError, match="k_scale varies with the token or channel; it needs dynamic_scales=True"):
        layer.call(layer.draw(3), (1, 1, 1), k_scale=scales, v_scale=scales)
    with pytest.raises(ValueError, match=r"v_scale has the shape \[3, 2\]; it needs \[18, 16, 2, 1\]"):
        layer.call(layer.draw(3), (1, 1, 1), k_scale=scales, v_scale=layer.scales[1], dynamic_scales=True)


def test_a_batch_axis_and_strided_arrays(backend):
    layer = Layer(backend, 2, int32=True)
    layer.qkv_bias, layer.qkv_scale = (np.repeat(x, 2)[::2] for x in (layer.qkv_bias, layer.qkv_scale))
    for tokens in (11, 2):
        qkv = np.pad(layer.draw(2 * tokens).reshape(2, tokens, WIDTH), [(0, 0), (0, 0), (1, 0)])[..., 1:]
        layer.step((tokens, tokens), qkv, cu_seqlens_q=None)


@pytest.mark.parametrize(("head_dim", "pairs", "dtype"), [(72, 16, FP16), (128, 64, BF16)], ids=str)
def test_other_head_sizes(backend, head_dim, pairs, dtype):
    rng, position = np.random.default_rng(0), 5
    qkv, bias = (rng.normal(size=(*rows, 12, head_dim)).astype(dtype) for rows in ((1,), ()))
    old = rng.normal(size=(2, 1, 16, KV_HEADS, head_dim)).astype(dtype)
    cos, sin = (function(angles(8, pairs)).astype(np.float32) for function in (np.cos, np.sin))
    caches, tables = backend.put(tuple(old)), {"cos": backend.put(cos), "sin": backend.put(sin)}
    fused, flat_bias = backend.put((qkv.reshape(1, -1), bias.ravel()))
    out = block_attention(fused, *caches, [[0]], [position + 1], qkv_bias=flat_bias, **tables)

    x = to_half(real(qkv) + real(bias), dtype)
    x[:, :-KV_HEADS] = to_half(rotate(x[:, :-KV_HEADS], cos, sin, [position], False), dtype)
    old[:, 0, position] = x[0, HEADS:].reshape(2, KV_HEADS, head_dim)
    assert steps_apart(np.stack([backend.get(cache) for cache in caches]), old) <= 1
    assert_attends(backend.get(out).reshape(1, HEADS, head_dim), x[:, :HEADS], *real(old[:, 0, : position + 1]), dtype)


@pytest.mark.parametrize("causal", [True, False])
def test_a_bias_counts_each_sequences_own_tokens(backend, causal):
    layer = Layer(backend, prefix=4)
    for counts, shape in (((21, 2, 0), (HEADS, 21)), ((1, 0, 2), (1, 2)), ((1, 1, 1), (HEADS, 1))):
        bias = layer.rng.normal(size=(3, *shape, 30)).astype(BF16)
        bias[..., 1::3] = -np.inf
        layer.step(counts, bias=bias, causal=causal)


@pytest.mark.parametrize("rounding", ["half_even", "half_away"])
def test_ties_in_the_cache_and_the_output(backend, rounding):
    """With one key, the output is the stored value."""
    layer = Layer(backend, 1, kv_dtype=UINT8, rounding=rounding)
    values = np.resize(np.r_[np.arange(-31, 31) + 0.5, -300, 300], (KV_HEADS, HEAD_DIM))
    qkv = np.resize(values, (1, WIDTH)).astype(BF16)
    plain = {"qkv_bias": None, "cos": None, "sin": None, "k_scale": 1.0, "v_scale": 1.0}
    out = layer.call(qkv, (1,), **plain, out_dtype="int8", out_scale=2.0)
    stored = to_bytes(values, UINT8, rounding == "half_away")
    np.testing.assert_array_equal(layer.stored()[:, 0, 0], [stored, stored])
    np.testing.assert_array_equal(out, np.resize(to_bytes(real(stored) / 2, INT8, rounding == "half_away"), out.shape))


@pytest.mark.parametrize("out_dtype", [BF16, INT8, E4M3], ids=str)
def test_the_output_stage(backend, out_dtype):
    plain, staged, counts = Layer(backend), Layer(backend), (9, 1, 3)
    shift, smooth = plain.rng.normal(size=(2, HEADS * HEAD_DIM)).astype(BF16)
    qkv = plain.draw(13)
    stage = {"out_shift": shift, "out_smooth": smooth, "out_dtype": out_dtype, "out_scale": 1 / 32}
    out, lse = staged.call(qkv, counts, **stage, return_lse=True)
    exact = 32 * to_half(to_half(real(plain.step(counts, qkv)) + real(shift), BF16) * real(smooth), BF16)
    assert steps_apart(out, exact.astype(BF16) if out_dtype == BF16 else to_bytes(exact, out_dtype)) == 0
    assert lse.shape == (13, HEADS)
    assert np.isfinite(lse).all()


def test_rows_of_idle_sequences_and_of_none_give_zeros(backend):
    layer = Layer(backend)
    qkv = layer.draw(40)
    qkv[2:] = np.nan
    bias = np.zeros((3, 1, 2, 5), BF16)  # which the idle rows would overrun
    out = layer.call(qkv, (2, 0, 35), seq_lens=np.array([2, 0, 0]), bias=bias)
    layer.check(out[:2], qkv[:2], (2, 0, 0))
    assert not out[2:].any()


def test_an_empty_batch(backend):
    layer = Layer(backend, kv_dtype=UINT8, dynamic=True, prefix=2)
    assert layer.step((0, 0, 0)).shape == (0, HEADS * HEAD_DIM)


def test_all_zero_tokens_get_finite_scales(backend):
    layer = Layer(backend, 1, kv_dtype=UINT8, dynamic=True)
    out = layer.call(np.zeros((6, WIDTH), BF16), (6,), qkv_bias=None)
    assert not out.any()
    assert (layer.stored()[:, 0, :6] == 128).all()
    assert all(0 < scale < 1e-17 for side in layer.device_scales for scale in backend.get(side).flat)


def test_overflow_saturates(backend):
    layer = Layer(backend, 1, dtype=FP16, int32=True)
    qkv = np.where(layer.draw(1) < 0, -(2**31), 2**31 - 1).astype(np.int32)
    out = layer.call(qkv, (1,), out_smooth=np.full(HEADS * HEAD_DIM, 1000, FP16))
    assert (np.abs(out) == 65504).all()
    assert (np.abs(layer.stored()[:, 0, 0]) == 65504).all()


@pytest.mark.parametrize(("options", "after"), [({}, []), ({"out_dtype": "int8", "out_scale": 0.1}, ["block_output"])])
@pytest.mark.parametrize("cache", ["bf16", "offset uint8"])
def test_a_decode_step_adds_one_launch_and_one_for_an_output_stage(cache, options, after):
    backend = Emulated("sm_90a")
    layer = Layer(backend, **CACHES[cache])
    kernels = [spec.kernel for spec in backend.specs_launched(layer.call, layer.draw(3), (1, 1, 1), **options)]
    assert kernels == ["block_input", "paged_decode", *after]  # so short a table needs no merge


FAULTS = {
    "a negative length": ({"seq_lens": np.array([9, -5])}, "a length of -5"),
    "a length without the prefix": ({"seq_lens": np.array([9, 7])}, "a length of 7"),
    "a length beyond the table": ({"seq_lens": np.array([9, ROW_SLOTS + 1])}, "97 keys; a row of block_table"),
    "a length of 2^32 + 9": ({"seq_lens": np.array([9, 2**32 + 9])}, "4294967305 keys"),
    "a position beyond cos": ({"seq_lens": np.array([9, 30])}, "30 keys; cos allows at most 22"),
    "keys beyond the bias": ({"seq_lens": np.array([9, 15]), "bias": np.zeros(14, BF16)}, "15 keys; bias"),
    "a page out of range": ({"block_table": None}, r"block_table\[1, 0\] = 12"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_only_the_device_sees_spoils_its_own_sequence_alone(backend, fault):
    layer, (keywords, message) = Layer(backend, 2, prefix=2), FAULTS[fault]
    layer.cos, layer.sin, qkv = layer.cos[:20].copy(), layer.sin[:20].copy(), layer.draw(14)
    if "block_table" in keywords:
        keywords = {"block_table": np.where([[False], [True]], layer.table.size, layer.table)}
    if backend.has_kernels:
        out = layer.call(qkv, (7, 7), **keywords)
        assert np.isnan(real(out[7:])).all()
        layer.check(out[:7], qkv[:7], (7, 0))
    else:
        with pytest.raises(ValueError, match=f"sequence 1 has {message}"):
            layer.call(qkv, (7, 7), **keywords)
        layer.check(np.zeros((0, HEADS * HEAD_DIM), BF16), qkv[:0], (0, 0))


def test_hostile_indices_cause_no_stray_access(device):
    """The emulator's arrays lie between unreadable pages. No table names the pages of the last sequence."""
    layer, rng = Layer(device, 4, kv_dtype=UINT8, dynamic=True, prefix=2), np.random.default_rng(1)
    extremes = [-(2**63), -(2**31), -1, 0, 2**30, 2**31 - 1, 2**32 + 1, 2**63 - 1]

    def spoiled(x):
        return np.where(rng.random(x.shape) < 0.3, rng.choice(extremes, x.shape), x)

    for _ in range(8):
        arrays = {"block_table": layer.table[[0, 1, 2, 2]], "seq_lens": rng.choice([7, 9, 20, ROW_SLOTS], 4)}
        arrays["cu_seqlens_q"] = starts_of((5, 7, 1, 7))
        layer.call(layer.draw(20), (0,) * 4, **{name: spoiled(x) for name, x in arrays.items()})
    untouched = layer.stored()[:, 3, np.repeat(layer.table[3] != 0, 16)]  # page 0 is among the extremes
    assert (untouched == 0x7F).all()


@pytest.mark.parametrize(
    ("options", "keywords", "message"),
    [
        ({}, {"qkv": zeros(3, WIDTH - HEAD_DIM)}, "qkv has rows of 704"),
        ({}, {"qkv": zeros(3, WIDTH, dtype=INT8)}, "qkv has the dtype int8"),
        ({}, {"qkv": zeros(3, WIDTH, dtype=np.int32)}, "qkv_scale was left out"),
        ({"int32": True}, {"compute_dtype": None}, "compute_dtype, which an int32 qkv requires, is None"),
        ({}, {"compute_dtype": "fp16"}, "compute_dtype is 'fp16'; it needs bf16"),
        ({}, {"qkv_scale": zeros(WIDTH, dtype=np.float32)}, "qkv_scale was given and qkv is bf16"),
        ({}, {"qkv_bias": zeros(WIDTH - 1)}, r"qkv_bias has the shape \[767\]; it needs \[768\]"),
        ({}, {"sin": None}, "sin is None"),
        ({"table_dtype": E4M3}, {}, "cos has the dtype fp8_e4m3"),
        ({"rotary": 24}, {}, "cos rotates 24 channels"),
        ({"prefix": 2}, {"v_prefix": None}, "v_prefix is None"),
        ({"prefix": 2}, {"k_prefix": zeros(2, 2, 2, 64)}, "k_prefix has the shape"),
        ({"prefix": ROW_SLOTS + 1}, {}, "k_prefix has 97 tokens"),
        ({"kv_dtype": INT8}, {"v_scale": None}, "v_scale was left out"),
        ({"kv_dtype": INT8}, {"k_scale": 0.0}, "k_scale is 0.0"),
        ({"kv_dtype": INT8}, {"k_scale": zeros(18, 16, 2, 1, dtype=np.float32)}, "k_scale varies with the token"),
        ({"kv_dtype": INT8}, {"dynamic_scales": True}, r"k_scale has the shape \[2\]; it needs \[18, 16, 2, 1\]"),
        ({"kv_dtype": INT8, "dynamic": True}, {"v_scale": [[1.0, 1.0]] * 3}, "v_scale is read-only, or a Python list"),
        ({"kv_dtype": UINT8}, {"kv_format": None}, "k_cache is uint8"),
        ({}, {"k_scale": 0.5}, "k_scale was given and the cache is bf16"),
        ({}, {"dynamic_scales": True}, "dynamic_scales needs an 8-bit cache"),
        ({}, {"rounding": "up"}, "rounding is 'up'"),
        ({}, {"bias": zeros(2, 1, 1, 9)}, "bias has the shape"),
        ({}, {"out_dtype": "int8"}, "out_scale was left out"),
        ({}, {"out_shift": zeros(WIDTH)}, "out_shift has the shape"),
        ({}, {"out": zeros(3, HEADS, HEAD_DIM)}, "out has the shape"),
    ],
)
@pytest.mark.parametrize("place", [Reference, lambda: Emulated("sm_90a")], ids=["reference", "emulated"])
def test_bad_input_is_refused_by_name_before_any_write(place, options, keywords, message):
    Layer(place(), **options).assert_refuses(message, **keywords)


@pytest.mark.parametrize("cache", ["bf16", "dynamic offset uint8"])
def test_a_graph_replays_with_other_lengths(gpu, cache):
    layer, stream = Layer(gpu, prefix=3, **CACHES[cache]), Stream(gpu)
    keywords = layer.placed(layer.keywords())
    blanks = (layer.draw(40), np.zeros(3, np.int64), np.zeros(4, np.int32), layer.table)
    qkv, lengths, starts, table = map(gpu.put, blanks)

    def step():
        return block_attention(qkv, *layer.caches, table, lengths, cu_seqlens_q=starts, **keywords)

    step()
    out, replay = stream.capture(step)
    for counts in ((30, 0, 4), (1, 25, 1), (1, 1, 0)):
        rows, used = layer.draw(40), sum(counts)
        for array, values in ((qkv, rows), (lengths, layer.lengths(counts)), (starts, starts_of(counts))):
            overwrite(gpu, array, values)
        stream.run(replay)
        layer.check(gpu.get(out)[:used], rows[:used], counts)


def test_decode_prefetches_by_its_plan_and_survives_a_plan_of_junk(device, launches, monkeypatch):
    monkeypatch.setattr("rtc_attn.ops.attention.decode.UNSPLIT_BYTES", 0)  # or so short a table would need no plan
    count, rng = 4 * device.gpu.chip.num_sms, np.random.default_rng(0)  # so many that no warps share a head tile
    layer, sizes = Layer(device, count), {"num_q_heads": HEADS, "num_kv_heads": KV_HEADS, "head_dim": HEAD_DIM}
    plan = plan_decode(device.put(np.ones(count, np.int32)), **sizes, kv_dtype="bf16")
    qkv = layer.draw(count)
    for top in (count, 2**31):
        junk = rng.integers(-top, top, plan._boundaries.shape).astype(np.int32)
        layer.call(qkv, (1,) * count, cu_seqlens_q=None, plan=DecodePlan(device.put(junk)))
    layer.check(layer.call(qkv, (1,) * count, cu_seqlens_q=None, plan=plan), qkv, (1,) * count)
    assert launches["paged_decode"].prefetched_tiles > 0
