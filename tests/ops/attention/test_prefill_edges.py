"""Prefill on inputs that have tripped other attention libraries, and on faults that only the device can see."""

import numpy as np
import pytest

from cli.demo import ALLOWED_ERROR
from rtc_attn import append_kv, attention, cache_slots, paged_attention
from rtc_attn.core.dtypes import Dtype
from rtc_attn.examples.activations import load_activations
from tests.support import emulator, faults
from tests.support.arrays import ints, junk, normal, padded
from tests.support.backends import WITH_KERNELS, Emulated, Reference, backend_fixture, make_backend, span
from tests.support.decode_cases import Inputs, by_name, sinks
from tests.support.oracle import BF16, E4M3, FP16, assert_attends, assert_empty, assert_same_bits, assert_same_results
from tests.support.prefill_cases import OPEN, UnpagedInputs, fp8, long, ragged, wide
from tests.support.programs import program_of

SCHEDULES = ["emulated-sm_80", *WITH_KERNELS]
both_calls = pytest.mark.parametrize("make", [Inputs, UnpagedInputs], ids=["paged", "unpaged"])


def prefilling(name):
    """A back end that, if it is emulated, fails any `call` that leaves everything to the decode kernel."""
    backend = make_backend(name)
    call = backend.call

    def checked_call(*args, **keywords):
        before = len(backend.gpu.launched)
        result = call(*args, **keywords)
        assert any(spec.kernel.startswith("prefill") for spec, _ in backend.gpu.launched[before:])
        return result

    if isinstance(backend, Emulated):
        backend.call = checked_call
    return backend


backend = backend_fixture(["reference", *SCHEDULES], prefilling)
device = backend_fixture(SCHEDULES, prefilling)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_one_key_among_poison_gives_exactly_its_value(backend, poison):
    q, (k, v) = normal(1, 40, 4, 64), np.full((2, 2, 16, 2, 64), poison).astype(BF16)
    k[1, 0], v[1, 0] = normal(2, 2, 64)
    for out, lse in (
        backend.call(paged_attention, q, k, v, ints([[1]]), ints([1]), causal=False, return_lse=True),
        backend.call(attention, q, k[1:], v[1:], seq_lens_k=ints([1]), return_lse=True),
    ):
        assert (out == np.repeat(v[1, 0], 2, axis=0)).all()
        assert np.isfinite(lse).all()


@both_calls
def test_nan_in_unused_slots_gives_the_bits_that_zeros_give(backend, make):
    inputs = make(long("tails", lengths=(141, 13), q_len=20, padding=(3, 9), block_size=8))
    with_nan = inputs.run(backend)
    for cache in inputs.args[1:3]:
        cache[np.isnan(cache)] = 0
    assert_same_results(inputs.run(backend), with_nan)


@pytest.mark.parametrize("causal", [True, False])
def test_a_packed_neighbour_full_of_nan_changes_no_bit(backend, causal):
    q, (k, v), starts = normal(230, 4, 64), normal(2, 230, 2, 64), ints([0, 45, 181, 230])
    keywords = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "causal": causal, "return_lse": True}
    expected = [part[45:181] for part in backend.call(attention, q, k, v, **keywords)]
    for x in (q, k, v):
        x[:45] = x[181:] = np.nan
    assert_same_results([part[45:181] for part in backend.call(attention, q, k, v, **keywords)], expected)


@pytest.mark.parametrize(("dtype", "dim"), [(BF16, 64), (FP16, 128), (E4M3, 128), (BF16, 256)])
def test_a_packed_neighbours_queries_change_no_bit(device, dtype, dim):
    """On Hopper they are loaded into the same tile, and here they would make it look for a new row max."""
    q, (k, v) = (3 * normal(80, 1, dim, dtype=np.float32)), normal(2, 700, 1, dim, dtype=dtype)
    keywords = {"cu_seqlens_q": ints([0, 41, 80]), "cu_seqlens_k": ints([0, 650, 700]), "batch_invariant": True}
    expected = device.call(attention, q.astype(dtype), k, v, **keywords)[:41]
    for factor in (10, 1e7, np.nan):
        louder = np.concatenate([q[:41], q[41:] * factor])
        with np.errstate(all="ignore"):
            assert_same_bits(device.call(attention, louder.astype(dtype), k, v, **keywords)[:41], expected)


@pytest.mark.parametrize("causal", [True, False])
def test_no_keys_at_all(backend, causal):
    q, none, pages = normal(2, 40, 4, 64), junk((2, 0, 2, 64), BF16), junk((3, 16, 2, 64), BF16)
    starts = {"cu_seqlens_q": ints([0, 15, 40]), "cu_seqlens_k": ints([0, 0, 0])}
    keywords = {"causal": causal, "return_lse": True}
    assert_empty(*backend.call(attention, q, none, none, **keywords))
    assert_empty(*backend.call(attention, q[0], none[0], none[0], **starts, **keywords))
    for cache, width in ((pages[:0], 0), (pages[:0], 2), (pages, 0), (pages, 2)):
        table = np.full((2, width), -1, np.int32)
        assert_empty(*backend.call(paged_attention, q, cache, cache, table, ints([0, 0]), **keywords))


@pytest.mark.parametrize(
    ("q_shape", "k_shape", "starts"),
    [((0, 40), (0, 50), None), ((2, 0), (2, 50), None), ((0,), (0,), [0]), ((0,), (50,), [0, 0, 0])],
)
def test_no_queries_at_all(any_schedule, q_shape, k_shape, starts):
    q, k = normal(*q_shape, 4, 64), normal(*k_shape, 2, 64)
    out, lse = any_schedule.call(attention, q, k, k, cu_seqlens_q=starts, cu_seqlens_k=starts, return_lse=True)
    assert (out.shape, lse.shape) == (q.shape, q.shape[:-1])


def test_packed_rows_with_no_sequence_at_all(backend):
    q, k, scale = normal(40, 4, 64), junk((40, 2, 64), BF16), np.ones((0, 2), np.float32)
    assert_empty(*backend.call(attention, q, k, k, cu_seqlens_q=[0], cu_seqlens_k=[0], v_scale=scale, return_lse=True))


@both_calls
def test_rows_after_the_last_packed_sequence_are_empty(backend, make):
    faults.assert_extra_rows_are_empty(backend, make(ragged("padded", lengths=(90, 40), q_len=(50, 1))), 150)


def test_many_causal_queries_and_one_key(backend):
    k, v = normal(2, 1, 1, 2, 64)
    out, lse = backend.call(attention, normal(1, 200, 4, 64), k, v, causal=True, return_lse=True)
    assert_empty(out[0, :-1], lse[0, :-1])
    assert_same_bits(out[0, -1], np.repeat(v[0, 0], 2, axis=0))


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("options", [{}, OPEN, {"window": (30, 0), "num_splits": 2}], ids=str)
def test_queries_beyond_seq_lens_q_see_nothing(backend, is_packed, options):
    inputs = UnpagedInputs(ragged("seq_lens_q", lengths=(190, 40, 30, 9), q_len=(200, 1, 0, 70), options=options))
    arrays = []
    for x, side in zip(inputs.args, "qkk", strict=True):
        rows = junk((4, 200, *x.shape[1:]), BF16)
        rows[np.arange(200) < np.diff(inputs.keywords[f"cu_seqlens_{side}"])[:, None]] = x
        arrays.append(rows.reshape(800, -1, 64) if is_packed else rows)
    inputs.args, starts = arrays, np.arange(5) * 200 if is_packed else None
    out, lse = inputs.run(backend, cu_seqlens_q=starts, cu_seqlens_k=starts, seq_lens_q=ints(inputs.q_lens))
    counts = (np.arange(200) < ints(inputs.q_lens)[:, None]).reshape(lse.shape[:-1])
    inputs.check(out[counts], lse[counts])
    assert_empty(out[~counts], lse[~counts])


def test_a_window_is_not_forgotten_or_remembered(backend):
    v = np.zeros((1, 64, 2, 64), BF16) + np.arange(64).astype(BF16)[:, None, None]
    for window, mean in ((None, 31.5), ((1, 0), 62.5), ([3, 0], 61.5), (None, 31.5)):
        out = backend.call(attention, np.zeros((1, 64, 4, 64), BF16), v, v, causal=True, window=window)
        assert (out[0, -1] == mean).all()


def test_three_fp8_scales_count_once_each(backend):
    q, k = np.ones((1, 40, 4, 64), E4M3), np.ones((1, 128, 2, 64), E4M3)
    out, lse = backend.call(attention, q, k, k, q_scale=0.25, k_scale=3.0, v_scale=5.0, return_lse=True)
    assert (out == 5).all()
    np.testing.assert_allclose(lse, 64**0.5 * 0.25 * 3 + np.log(128), rtol=1e-5)


def test_an_fp8_output_saturates(backend):
    q, v = normal(1, 40, 4, 64), np.full((1, 50, 2, 64), 470, BF16)
    assert (backend.call(attention, q, np.zeros_like(v), v, out_dtype=E4M3).astype(np.float32) == 448).all()


def test_many_tiny_weights_count_where_the_matrix_unit_flushes_subnormals():
    q, k = np.zeros((1, 40, 1, 16), FP16), np.zeros((1, 4096, 1, 16), FP16)
    q[..., 0], k[0, 0, 0, 0] = 1, 10
    assert (prefilling("emulated-gfx90a").call(attention, q, k, np.ones_like(k), scale=1.0, num_splits=1) == 1).all()


@pytest.mark.parametrize("target", ["sm_86", "sm_120", "gfx90a"])
@by_name([ragged("e4m3 keys", kv_dtype=E4M3, kv_scales="head"), wide("head 256", (256, 256))])
def test_other_targets(target, case):
    Inputs(case).run_and_check(prefilling(f"emulated-{target}"))


def backwards(x, axes):
    return np.flip(np.flip(x, axes).copy(), axes)


RELAYS = {
    "padded": lambda x: padded(padded(x, -1, 8), -2, 1),
    "heads first": lambda x: np.ascontiguousarray(x.swapaxes(0, -2)).swapaxes(0, -2),
    "misaligned": lambda x: padded(x, -1, 8, start=1),
    "odd strides": lambda x: padded(x, -1, 3),
    "transposed": np.asfortranarray,
    "backwards": lambda x: backwards(x, range(x.ndim - 1)),
    "channels backwards": lambda x: backwards(x, -1),
}


@pytest.mark.parametrize("relay", RELAYS)
@pytest.mark.parametrize("q_len", [70, (70, 2)], ids=["batched", "packed"])
def test_q_k_v_and_out_may_lie_any_way(backend, q_len, relay):
    inputs = UnpagedInputs(long("awkward", lengths=(150, 40), q_len=q_len))
    expected = inputs.run(backend)
    inputs.args = [RELAYS[relay](x) for x in inputs.args]
    assert_same_results(inputs.run(backend, out=RELAYS[relay](junk(expected[0].shape, BF16))), expected)


@pytest.mark.parametrize("axis", range(4), ids=["batch", "tokens", "heads", "channels"])
@pytest.mark.parametrize("names", ["q", "kv"])
def test_broadcast_arrays_give_the_bits_of_dense_ones(backend, names, axis):
    arrays = dict(zip("qkv", (normal(2, 70, 4, 64), *normal(2, 2, 150, 2, 64)), strict=True))
    stretched = {name: np.broadcast_to(arrays[name].take([0], axis), arrays[name].shape) for name in names}
    expected = backend.call(attention, **arrays | {name: x.copy() for name, x in stretched.items()}, return_lse=True)
    assert_same_results(backend.call(attention, **arrays | stretched, return_lse=True), expected)


@pytest.mark.parametrize("relay", [RELAYS["padded"], RELAYS["backwards"]], ids=["padded", "backwards"])
@pytest.mark.parametrize("kv", [{}, {"kv_dtype": E4M3, "kv_scales": "token"}], ids=["bf16", "e4m3"])
def test_a_strided_cache_gives_the_bits_of_a_dense_one(backend, kv, relay):
    inputs = Inputs(long("strided", lengths=(150, 40), arrays={"sinks": sinks(BF16)}, **kv))
    expected = inputs.run(backend)
    q, k, v, table, lengths = inputs.args
    k, v = (relay(x.view(np.int16)).view(x.dtype) for x in (k, v))
    inputs.args = [q, k, v, np.asfortranarray(table), lengths.repeat(2)[::2]]
    scales = {name: padded(inputs.keywords[name], 1, 5) for name in ("k_scale", "v_scale") if kv}
    assert_same_results(inputs.run(backend, sinks=inputs.keywords["sinks"].repeat(3)[::3], **scales), expected)


@pytest.mark.parametrize("num_splits", [1, 2])
@pytest.mark.parametrize("q_len", [150, (150, 2)], ids=["batched", "packed"])
def test_out_is_returned_and_may_be_q(device, q_len, num_splits):
    inputs = Inputs(long("in place", lengths=(300, 40), q_len=q_len, options={"num_splits": num_splits}))
    q = inputs.args[0] = device.put(inputs.args[0])

    def in_place(*arrays, **keywords):
        out, lse = paged_attention(*arrays, out=q, **keywords)
        assert out is q
        return out, lse

    inputs.check(*device.call(in_place, *inputs.args, **inputs.keywords))


def test_offsets_beyond_32_bits(device):
    """The pages of k and v, and the sequences of q and out, lie 2^30 bytes apart."""
    q, (k, v) = normal(5, 40, 2, 64), normal(2, 5, 48, 1, 64)
    memory, far = device.allocate(4 * 2**30 + 4 * 2**14), []
    for n, x in enumerate((q, k, v, junk(q.shape, BF16))):
        for index, part in enumerate(x):
            device.write(memory, index * 2**30 + n * 2**14, span(part))
        far.append(device.view(memory, n * 2**14, x.shape, (2**30, *x.strides[1:]), BF16))
    for function, more in ((attention, ()), (paged_attention, (ints([[4], [3], [2], [1], [0]]), ints([48] * 5)))):
        out = function(*far[:3], *map(device.put, more), out=far[3])
        assert_same_bits(np.stack([device.get(out[b]) for b in range(5)]), device.call(function, q, k, v, *more))


@both_calls
@pytest.mark.parametrize("q_len", [70, (70, 300, 1, 3, 5)], ids=["batched", "packed"])
def test_batch_invariant_bits_ignore_the_batch_the_width_and_the_pages(backend, make, q_len):
    inputs = make(long("invariant", (1100, 300, 700, 40, 150), q_len, options={"batch_invariant": True}))
    together = inputs.run(backend, out_dtype="fp32")
    q, k_cache, v_cache, *paging = inputs.args
    starts = inputs.keywords.get("cu_seqlens_q", range(6))
    for b, length in enumerate(inputs.case.lengths):
        rows, alone = slice(starts[b], starts[b + 1]), {"out_dtype": "fp32", "num_splits": b, "max_seqlen_k": length}
        if inputs.is_packed:
            alone |= {"cu_seqlens_q": [0, q_len[b]], "max_seqlen_q": q_len[b]}
        if paging:
            pages = paging[0][b, : -(-length // 16)]
            inputs.args = [q[rows], k_cache[pages], v_cache[pages], [range(len(pages))], [length]]
        else:
            k, v = (inputs.real[name][b].astype(BF16) for name in "kv")
            inputs.args = [q[rows], k, v] if inputs.is_packed else [q[rows], k[None], v[None]]
            alone |= {"seq_lens_k": None, "cu_seqlens_k": [0, length] if inputs.is_packed else None}
        assert_same_results(inputs.run(backend, **alone), [part[rows] for part in together])


@pytest.mark.parametrize("byte", [0x00, 0x01, 0x7F])
@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_scratch_may_hold_anything(target, byte, monkeypatch):
    """The emulator's own junk is 0xff."""
    backend, inputs = prefilling(f"emulated-{target}"), Inputs(ragged("junk", options={"num_splits": 2}))
    expected = inputs.run(backend)
    emulator.on_allocation(monkeypatch, lambda memory: memory.fill(byte))
    assert_same_results(inputs.run(backend), expected)


def test_a_faulty_call_leaves_nothing_in_the_scratch_of_the_next(gpu):
    inputs = Inputs(ragged("repeat", options={"num_splits": 2}))
    first, table = inputs.run(gpu), inputs.args[3]
    inputs.args[3] = np.full_like(table, -1)
    assert np.isnan(inputs.run(gpu)[0]).any()
    inputs.args[3] = table
    assert_same_results(inputs.run(gpu), first)


def scratch_bytes(target, q_len, length, is_packed):
    """For one sequence with 32 query heads, on 132 SMs."""
    batch, starts = ((), {"cu_seqlens_q": (2,), "cu_seqlens_k": (2,)}) if is_packed else ((1,), {})
    q, keys = (*batch, q_len, 32, 128), (*batch, length, 8, 128)
    return program_of(target, "attention", {"causal": True}, q=q, k=keys, v=keys, **starts).scratch_bytes


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942"])
def test_scratch_does_not_grow_with_the_scores(target, is_packed):
    sizes = [scratch_bytes(target, 2**q, 2**k, is_packed) for q in range(4, 21, 2) for k in range(q, 25, 4)]
    assert max(sizes) < 80 << 20  # the splits of a few waves of work tiles
    assert scratch_bytes(target, 2**20, 2**20, is_packed) < 16 << 20  # q has 8 GiB


def _second(name, value):
    def spoil(inputs):
        values = inputs.keywords.setdefault(name, np.array(inputs.q_lens if name == "seq_lens_q" else [0, 0, 0]))
        values[1] = value

    return spoil


PAGED_FAULTS = faults.ALL | {"page that only the last queries see": lambda inputs: inputs.args[3][1].put(37, -1)}
UNPAGED_FAULTS = {
    "longer than its part of k": _second("seq_lens_k", 604),
    "key count that wraps 32 bits": _second("seq_lens_k", 2**32 + 5),
    "negative key count": _second("seq_lens_k", -1),
    "longer than its part of q": _second("seq_lens_q", 151),
    "query count that wraps 32 bits": _second("seq_lens_q", 2**32 + 5),
    "negative query count": _second("seq_lens_q", -1),
    "longer than the mask": lambda inputs: inputs.keywords.update(mask=np.ones(100, bool)),
}
FAULTY_FORMS = {
    "batched": {"q_len": 150},
    "packed": {"q_len": (20, 150, 2)},
    "split": {"q_len": 150, "options": {"num_splits": 3}},
}


@pytest.fixture(
    params=[
        *((fault, "batched") for fault in PAGED_FAULTS | UNPAGED_FAULTS),
        *((fault, form) for fault in ("negative page", "negative length") for form in ("packed", "split")),
        *((f"longer than its part of {array}", "packed") for array in "qk"),
    ],
    ids=", ".join,
)
def faulty(request):
    """Sequence 1 of three is faulty, and has several tiles of queries."""
    fault, form = request.param
    case = long("faults", lengths=(50, 600, 70), index_dtype=np.int64, **FAULTY_FORMS[form])
    inputs = Inputs(case) if fault in PAGED_FAULTS else UnpagedInputs(case)
    (PAGED_FAULTS | UNPAGED_FAULTS)[fault](inputs)
    return inputs


def test_a_faulty_sequence_gets_nan_and_touches_no_other(device, faulty):
    out, lse = faulty.run(device)
    for name in ("bias", "mask"):
        faulty.keywords.pop(name, None)
    faults.assert_nan_only_in(slice(20, 170) if faulty.is_packed else 1, faulty, out, lse)


def test_the_cpu_path_names_the_faulty_sequence(faulty):
    with pytest.raises(ValueError, match="sequence 1 "):
        faulty.run(Reference())


@pytest.mark.parametrize("device", ["emulated-sm_90a", *WITH_KERNELS[2:]], indirect=True)
def test_the_check_switch_names_it_before_anything_is_written(device, faulty, monkeypatch):
    faults.assert_named_before_any_write(device, faulty, monkeypatch)


@both_calls
def test_the_check_switch_passes_junk_that_is_never_read(device, make, monkeypatch):
    monkeypatch.setenv("RTC_ATTN_CHECK", "1")
    make(ragged("fine", options={"window": (20, 0)})).run_and_check(device)


def test_a_faulty_sequence_is_zero_in_an_integer_output(device):
    inputs = Inputs(long("integer", lengths=(50, 200)))
    faults.ALL["negative page"](inputs)
    faults.assert_zero_in_an_integer_output(device, inputs)


def run_with_starts(backend, name, starts):
    """Three sequences of 100 tokens, in arrays that have 50 rows of NaN on each side. Returns all rows of out."""
    memory = [junk((400, heads, 64), BF16) for heads in (4, 2, 2, 4)]
    for x in memory[:3]:
        x[50:350] = normal(300, *x.shape[1:])

    def call(q, k, v, out, **keywords):
        attention(q[50:350], k[50:350], v[50:350], out=out[50:350], **keywords)
        return out

    return backend.call(
        call, *memory, **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), (0, 100, 200, 300)) | {name: starts}
    )


MALFORMED = [[-4, 100, 200, 2**40], [30, 100, 200, 300], [0, 250, 20, 300], [0, 300, 0, 300], [2**31, -(2**31), 0, 90]]


@pytest.mark.parametrize("starts", MALFORMED, ids=str)
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
def test_malformed_starts_are_clamped_or_named(backend, name, starts, monkeypatch):
    if backend.has_kernels:
        out = run_with_starts(backend, name, starts)
        assert np.isnan(out[:50]).all()
        assert np.isnan(out[350:]).all()
        if name == "cu_seqlens_q" and starts != sorted(starts):
            assert np.isnan(out).all()
        else:
            assert np.isfinite(out[50:350]).all()
            assert_same_bits(out, run_with_starts(backend, name, np.clip(starts, 0, 300)))
    monkeypatch.setenv("RTC_ATTN_CHECK", "1")
    with pytest.raises(ValueError, match=rf"sequence \d has the rows .*; {name} needs"):
        run_with_starts(backend, name, starts)


def test_a_prompt_among_decodes_with_gqa_7_and_block_53(backend):
    lengths = tuple(n * 37 % 200 + 1 for n in range(20))
    inputs = Inputs(
        ragged("mixed", (*lengths, 230, *lengths), (*[1] * 20, 230, *[1] * 20), heads=(7, 1), block_size=53)
    )
    inputs.run_and_check(backend)


def test_fp8_arrays_may_lie_any_way(backend):
    inputs = UnpagedInputs(fp8(long("awkward fp8", lengths=(150, 40), dims=(128, 128))))
    expected = inputs.run(backend)
    inputs.args = [RELAYS["misaligned"](x) for x in inputs.args]
    assert_same_results(inputs.run(backend), expected)


def assert_close_to_pytorch(out, expected):
    out, expected = out.astype(np.float32), expected.astype(np.float32)
    assert np.abs(out - expected).max() <= ALLOWED_ERROR * np.abs(expected).max()


def test_real_activations(backend):
    data = load_activations()
    out = backend.call(attention, *(data[name][None] for name in "qkv"), causal=True)
    assert_close_to_pytorch(out[0], data["out"])


def test_real_activations_in_chunks(backend):
    data = load_activations()
    table = backend.put(np.random.default_rng(0).permutation(63)[None])
    caches = [backend.put(junk((63, 16, 3, 64), BF16)) for _ in "kv"]
    for begin, end in ((0, 936), (936, 977), (977, 1000)):  # the file has queries from 936 on
        slots = cache_slots(table, [end], block_size=16, num_tokens=end - begin)
        append_kv(*(backend.put(data[name][begin:end]) for name in "kv"), *caches, slots)
        if begin:
            rows = slice(begin - 936, end - 936)
            out = backend.call(paged_attention, data["q"][None, rows], *caches, table, [end])
            assert_close_to_pytorch(out[0], data["out"][rows])


@pytest.mark.parametrize(("num_sms", "is_static"), [(7, True), (5, True), (3, True), (2, False)])
def test_every_work_tile_is_run_by_the_static_and_the_dynamic_scheduler(launches, num_sms, is_static):
    """Ten work tiles: a static schedule of two waves, of two full ones and of four, or the atomic counter."""
    inputs = UnpagedInputs(long("work tiles", lengths=(200,), q_len=200, heads=(5, 5), dims=(128, 128)), spare=0)
    del inputs.keywords["seq_lens_k"]
    inputs.run_and_check(Emulated("sm_90a", num_sms), out=junk((1, 200, 5, 128), BF16), num_splits=1)
    assert launches["prefill_hopper"].common.tiling.uniform_work_tiles == 10
    assert ("plan_prefill" not in launches) == is_static


@pytest.mark.parametrize("step", [1, -1], ids=["boxes", "rows"])
def test_wide_fp8_keys_leave_out_what_lies_around_them(step):
    """TMA cannot read keys that run backwards, so those are gathered."""
    case = long("wide", lengths=(130, 35), q_len=70, heads=(2, 1), dims=(256, 256), padding=(3, 9))
    inputs, backend = UnpagedInputs(fp8(case)), Emulated("sm_90a")
    inputs.args[1] = inputs.args[1][:, ::step].copy()[:, ::step]
    inputs.check_fp8(*inputs.run(backend, num_splits=1))
    assert backend.gpu.launched[-1][0].shape.dtype is Dtype.fp8_e4m3


def test_batch_invariant_bits_of_wide_fp8_heads_ignore_the_room_after_the_keys():
    q, k, v = (normal(1, tokens, 1, 256, dtype=E4M3) for tokens in (100, 200, 200))
    keywords = {"seq_lens_k": ints([100]), "batch_invariant": True, "out_dtype": "fp32"}
    assert_same_bits(*(Emulated("sm_90a").call(attention, q, k[:, :n], v[:, :n], **keywords) for n in (100, 200)))


def test_batch_invariant_bits_of_fp8_ignore_padded_queries():
    q, k, v = (normal(1, tokens, 4, 128, dtype=np.float32) for tokens in (48, 512, 512))
    k[:, 96:288] += 5 * normal(4, 128, dtype=np.float32)  # so that the row max of some rows falls afterwards
    q, k, v = (x.astype(E4M3) for x in (q, k, v))
    keywords = {"seq_lens_q": ints([40]), "batch_invariant": True}
    assert_same_bits(*(Emulated("sm_90a").call(attention, q[:, :n], k, v, **keywords)[:, :40] for n in (40, 48)))


def test_wide_8_bit_values_whose_half_is_no_multiple_of_16():
    q, k, v = normal(1, 70, 1, 64), normal(1, 70, 1, 64, dtype=E4M3), normal(1, 70, 1, 272, dtype=E4M3)
    assert_attends(Emulated("sm_90a").call(attention, q, k, v, causal=True)[0], q[0], k[0], v[0], q.dtype)
