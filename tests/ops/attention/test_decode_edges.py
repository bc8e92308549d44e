"""Small inputs that have tripped other attention libraries, and faults that only the device can see."""

from dataclasses import replace

import numpy as np
import pytest

from rtc_attn import paged_attention, plan_decode
from tests.support import faults
from tests.support.arrays import ints, junk, normal, padded
from tests.support.backends import Emulated, Reference
from tests.support.decode_cases import Case, Inputs, sinks, slopes, trees
from tests.support.internals import boundaries_of
from tests.support.oracle import BF16, E4M3, FP8_TYPES, FP16, INT8, assert_empty, assert_same_bits, assert_same_results


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_one_key_among_poison_gives_exactly_its_value(backend, poison):
    k, v = np.full((2, 2, 16, 2, 64), poison).astype(BF16)
    k[1, 0], v[1, 0] = normal(2, 2, 64)
    out, lse = backend.call(paged_attention, normal(1, 8, 64), k, v, ints([[1]]), ints([1]), return_lse=True)
    assert_same_bits(out[0], np.repeat(v[1, 0], 4, axis=0))
    assert np.isfinite(lse).all()


def test_nan_in_unused_slots_gives_the_bits_that_zeros_give(backend):
    inputs = Inputs(Case("tails", lengths=(13, 6), block_size=4))
    with_nan = inputs.run(backend)
    for cache in inputs.args[1:3]:
        cache[np.isnan(cache)] = 0
    assert_same_results(with_nan, inputs.run(backend))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("pages", "width"), [(0, 0), (0, 2), (3, 0)])
def test_no_keys_at_all(backend, causal, pages, width):
    cache, table = junk((pages, 16, 2, 64), BF16), np.full((3, width), -1, np.int32)
    arrays = (normal(3, 8, 64), cache, cache, table, ints([0, 0, 0]))
    assert_empty(*backend.call(paged_attention, *arrays, causal=causal, return_lse=True))


@pytest.mark.parametrize("q_shape", [(0, 8, 64), (0, 3, 8, 64), (2, 0, 8, 64)])
def test_no_queries_at_all(backend, q_shape):
    cache, batch = junk((2, 16, 2, 64), BF16), q_shape[0]
    arrays = (normal(*q_shape), cache, cache, np.zeros((batch, 1), np.int32), np.ones(batch, np.int32))
    out, lse = backend.call(paged_attention, *arrays, return_lse=True)
    assert (out.shape, lse.shape) == (q_shape, q_shape[:-1])


def test_two_queries_and_one_key(backend):
    k, v = normal(2, 1, 16, 2, 64)
    out, lse = backend.call(paged_attention, normal(1, 2, 8, 64), k, v, ints([[0]]), ints([1]), return_lse=True)
    assert_empty(out[0, 0], lse[0, 0])
    assert_same_bits(out[0, 1], np.repeat(v[0, 0], 4, axis=0))


def test_a_window_is_not_forgotten_or_remembered(backend):
    v = np.zeros((1, 16, 2, 64), BF16) + np.arange(16).astype(BF16)[:, None, None]
    arrays = (np.zeros((1, 8, 64), BF16), np.zeros_like(v), v, ints([[0]]), ints([4]))
    for window, mean in ((None, 1.5), ((1, 0), 2.5), ([2, 0], 2.0), (None, 1.5)):
        assert (backend.call(paged_attention, *arrays, window=window) == mean).all()


@pytest.mark.parametrize(("dtype", "kv_dtype"), [(FP16, FP16), (BF16, E4M3)], ids=str)
def test_many_tiny_weights_count_where_the_matrix_unit_flushes_subnormals(dtype, kv_dtype):
    q, k = np.zeros((1, 1, 16), dtype), np.zeros((1, 4096, 1, 16), kv_dtype)
    q[..., 0], k[0, 0, 0, 0] = 1, 10
    arrays = (q, k, np.ones_like(k), ints([[0]]), ints([4096]))
    assert (Emulated("gfx90a").call(paged_attention, *arrays, scale=1.0, num_splits=1) == 1).all()


def test_rows_after_the_last_packed_sequence_are_empty(backend):
    faults.assert_extra_rows_are_empty(backend, Inputs(Case("padded", lengths=(9, 40), q_len=(2, 1))), 2)


@pytest.mark.parametrize("dtype", [*FP8_TYPES.values(), INT8], ids=str)
def test_every_byte_of_an_8_bit_cache_has_its_value(backend, dtype):
    """Sequence b has one key, whose value has byte b at an even channel and another byte at an odd one."""
    codes = np.arange(256, dtype=np.uint8)
    v = np.zeros((256, 1, 1, 16), np.uint8)
    v[:, 0, 0, 2], v[:, 0, 0, 5], v[:, 0, 0, 4] = codes, codes[::-1], codes ^ 0x55
    arrays = (np.zeros((256, 1, 16), FP16), np.zeros_like(v).view(dtype), v.view(dtype))
    out = backend.call(paged_attention, *arrays, ints(codes[:, None]), np.ones(256, np.int32), out_dtype="fp32")
    np.testing.assert_array_equal(out, v.view(dtype)[:, 0].astype(np.float32))


def test_strided_arrays_give_the_bits_of_dense_ones(backend):
    inputs = Inputs(Case("strided", kv_dtype=E4M3, kv_scales="token", q_len=2, arrays={"sinks": sinks(BF16)}))
    expected = inputs.run(backend)
    q, k, v, table, lengths = inputs.args
    inputs.args = [padded(q, 2, 4), padded(k, 1, 3), padded(v, 3, 16), np.asfortranarray(table), lengths.repeat(2)[::2]]
    for name in ("k_scale", "v_scale"):
        inputs.keywords[name] = padded(inputs.keywords[name], 1, 5)
    inputs.keywords["sinks"] = inputs.keywords["sinks"].repeat(3)[::3]
    assert_same_results(inputs.run(backend), expected)


@pytest.mark.parametrize("relay", [lambda x: padded(x, 2, 3, start=1), np.asfortranarray], ids=["odd", "transposed"])
def test_q_and_out_may_lie_any_way(backend, relay):
    inputs = Inputs(Case("awkward"))
    inputs.args[0] = relay(inputs.args[0])
    inputs.run_and_check(backend, out=relay(junk(inputs.args[0].shape, BF16)))


def test_out_is_returned_and_may_be_q(backend):
    inputs = Inputs(Case("in place"))
    arrays = [backend.put(x) for x in inputs.args]
    out, lse = paged_attention(*arrays, out=arrays[0], return_lse=True)
    assert out is arrays[0]
    inputs.check(backend.get(out), backend.get(lse))


def test_python_lists(backend):
    inputs = Inputs(Case("lists", kv_dtype=E4M3, kv_scales="head", arrays={"sinks": sinks(np.float32)}))
    inputs.args[3:] = [x.tolist() for x in inputs.args[3:]]
    inputs.run_and_check(backend, **{name: inputs.keywords[name].tolist() for name in ("k_scale", "sinks")})


def test_one_scale_may_have_any_rank(backend):
    inputs = Inputs(Case("rank 3", kv_dtype=E4M3, kv_scales="one"))
    inputs.run_and_check(backend, k_scale=inputs.keywords["k_scale"].reshape(1, 1, 1))


def test_packed_rows_with_no_sequence_at_all(backend):
    cache, scale = junk((1, 16, 2, 64), BF16), np.ones((1, 2), np.float32)[:0]
    arrays = (normal(4, 8, 64), cache, cache, np.zeros((0, 1), np.int32), ints([]))
    assert_empty(*backend.call(paged_attention, *arrays, cu_seqlens_q=ints([0]), v_scale=scale, return_lse=True))


def test_a_head_scale_of_the_caches_rank(backend):
    inputs = Inputs(Case("rank 4", kv_dtype=E4M3, kv_scales="head", layout="HND"))
    inputs.run_and_check(backend, k_scale=inputs.keywords["k_scale"].reshape(1, -1, 1, 1))


def test_batch_invariant_bits_ignore_the_batch_the_width_and_the_pages(backend):
    inputs = Inputs(Case("invariant", lengths=(1100, 9000, 40, 700), options={"batch_invariant": True}))
    together = inputs.run(backend, out_dtype="fp32")
    q, k, v, table, lengths = inputs.args
    for b, length in enumerate(lengths):
        pages = table[b, : -(-length // 16)]
        inputs.args = [q[b : b + 1], k[pages], v[pages], ints([range(len(pages))]), lengths[b : b + 1]]
        for alone, among in zip(inputs.run(backend, out_dtype="fp32", num_splits=b), together, strict=True):
            assert_same_bits(alone[0], among[b])


@pytest.fixture(params=faults.ALL)
def faulty(request):
    inputs = Inputs(Case("faults", lengths=(50, 600, 70), index_dtype=np.int64))
    faults.ALL[request.param](inputs)
    return inputs


def test_a_faulty_sequence_gets_nan_and_touches_no_other(device, faulty):
    out, lse = faulty.run(device)
    faulty.keywords.pop("bias", None)
    faults.assert_nan_only_in(1, faulty, out, lse)


def test_a_faulty_sequence_is_zero_in_an_integer_output(device, faulty):
    faults.assert_zero_in_an_integer_output(device, faulty)


def test_the_cpu_path_names_the_faulty_sequence(faulty):
    with pytest.raises(ValueError, match="sequence 1 "):
        faulty.run(Reference())


def test_the_check_switch_names_it_before_anything_is_written(device, faulty, monkeypatch):
    faults.assert_named_before_any_write(device, faulty, monkeypatch)


def test_the_check_switch_passes_junk_that_is_never_read(device, monkeypatch):
    monkeypatch.setenv("RTC_ATTN_CHECK", "1")
    Inputs(Case("fine", q_len=2, options={"window": (20, 0)})).run_and_check(device)


@pytest.mark.parametrize("starts", [[0, 5, 2, 6], [-4, 1, 2, 99], [3, 3, 3, 3], [2**31 - 1, -(2**31), 0, 1]])
def test_malformed_query_starts_are_clamped_or_named(backend, starts):
    inputs = Inputs(Case("starts", lengths=(20, 30, 40), q_len=(2, 2, 2)))
    if backend.has_kernels:
        out, _ = inputs.run(backend, cu_seqlens_q=ints(starts))
        assert (np.isfinite if starts == sorted(starts) else np.isnan)(out).all()
    else:
        with pytest.raises(ValueError, match=r"sequence \d has the rows .* cu_seqlens_q needs"):
            inputs.run(backend, cu_seqlens_q=ints(starts))


def test_batch_size_and_lengths_never_change_the_spec(device, monkeypatch):
    specs, launcher = set(), device.gpu.launcher
    monkeypatch.setattr(device.gpu, "launcher", lambda spec: specs.add(spec) or launcher(spec))
    case = Case("specs", heads=(12, 3))
    for lengths in ((1,), (2500, 2), (17,) * 40):  # the second is long enough to be split on any chip
        Inputs(replace(case, lengths=lengths)).run(device, return_lse=len(lengths) == 2)
    assert sorted(spec.kernel for spec in specs) == ["merge_pieces", "paged_decode"]


@pytest.fixture(params=["sm_90a", "gfx942"])
def large_chip(request):
    """On the usual three SMs, hardly any call has both split-K warps and split-KV."""
    return Emulated(request.param, num_sms=16)


# Each with its number of split-K warps on NVIDIA, and whether it has split-KV. Sequence 1 has at least ten pages.
SCHEDULES = {
    "a block, split": (Case("", lengths=(50, 2500, 0, 700), heads=(4, 1)), 8, True),
    "a block, unsplit": (Case("", lengths=(50, 600, 0, 1)), 8, False),
    "four warps, split": (Case("", lengths=(50, 2500, 0, 700)), 4, True),
    "four warps, unsplit": (Case("", lengths=(50, 230, 0, 1, 17) * 2), 4, False),
    "two warps, split": (Case("", lengths=(50, 1100, 0, 1, 17) * 4, heads=(32, 2)), 2, True),
    "two warps, unsplit": (Case("", lengths=(50, 230, 0, 1, 17) * 4), 2, False),
    "one warp, split": (Case("", lengths=(50, 1100, 0, 1, 17) * 4), 1, True),
    "one warp, unsplit": (Case("", lengths=(50, 230, 0, 1, 17) * 7), 1, False),
}


@pytest.fixture(params=SCHEDULES)
def scheduled(request, large_chip, launches):
    """A case, which must then be run with the schedule that it is named for."""
    case, split_k_warps, is_split = SCHEDULES[request.param]
    yield replace(case, name=request.param)
    if not large_chip.gpu.chip.target.named_barriers:  # a block has seven warps, and no barrier for only some of them
        split_k_warps = 7 if split_k_warps == 8 or (split_k_warps == 4 and not is_split) else 1
    assert (launches["paged_decode"].split_k_warps.value, "merge_pieces" in launches) == (split_k_warps, is_split)


def test_each_schedule_has_the_same_bits_with_a_plan(large_chip, scheduled):
    inputs = Inputs(replace(scheduled, arrays={"sinks": sinks(BF16)}))
    unplanned = inputs.run(large_chip)
    inputs.check(*unplanned)
    sizes = dict(zip(("num_q_heads", "num_kv_heads"), scheduled.heads, strict=True))
    plan = plan_decode(large_chip.put(inputs.args[4]), head_dim=64, kv_dtype="bf16", **sizes)
    assert_same_results(inputs.run(large_chip, plan=plan), unplanned)


@pytest.mark.parametrize("entry", [0, 9, -1])
def test_one_warps_bad_page_spoils_its_whole_sequence_in_each_schedule(large_chip, scheduled, entry):
    inputs = Inputs(scheduled)
    inputs.args[3][1, : -(-scheduled.lengths[1] // 16)][entry] = -1
    faults.assert_nan_only_in(1, inputs, *inputs.run(large_chip))


@pytest.mark.parametrize(("longest", "is_split"), [(300, False), (1300, True)])
def test_split_k_warps_take_a_tree_of_several_head_tiles(large_chip, launches, longest, is_split):
    """The nodes of the second sequence lie in two tiles of keys, which go to different warps."""
    arrays = {"tree_mask": trees, "alibi_slopes": slopes}
    inputs = Inputs(Case("split-K tree", lengths=(longest, 35), heads=(4, 1), dims=(128, 128), q_len=7, arrays=arrays))
    inputs.run_and_check(large_chip)
    decode = launches["paged_decode"]
    assert (decode.split_k_warps.value > 1, decode.kv_head_tiles, "merge_pieces" in launches) == (True, 2, is_split)


def test_split_k_warps_survive_a_plan_with_a_stray_boundary_inside_a_sequence(large_chip):
    """A kernel may see such a plan if it prefetches it before its PDL wait, during an update."""
    inputs = Inputs(Case("torn", lengths=(4000,), heads=(4, 1)))
    plan = plan_decode(large_chip.put(inputs.args[4]), num_q_heads=4, num_kv_heads=1, head_dim=64, kv_dtype="bf16")
    boundaries_of(plan).values[1] = (0, 100)
    assert np.isfinite(inputs.run(large_chip, plan=plan)[0]).all()
