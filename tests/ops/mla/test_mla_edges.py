"""MLA on small inputs that have tripped other libraries, and faults that only the device can see."""

from dataclasses import replace

import numpy as np
import pytest

from rtc_attn import merge_states, mla_attention, sparse_mla_attention
from tests.support import faults
from tests.support.arrays import ints, junk, normal, padded
from tests.support.decode_cases import sinks
from tests.support.mla_cases import LARGE_BYTE, NAN_BYTE, PAIR, SCALE, Case, Inputs, inputs_of
from tests.support.oracle import BF16, assert_empty, assert_same_bits, assert_same_results
from tests.support.programs import program_of


def attend(backend, *arrays, **keywords):
    return backend.call(mla_attention, *arrays, scale=SCALE, return_lse=True, **keywords)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_one_key_among_poison_gives_exactly_its_value(any_schedule, poison):
    cache = np.full((2, 16, 576), poison).astype(BF16)
    cache[1, 0] = normal(576)
    out, lse = attend(any_schedule, normal(1, 16, 576), cache, ints([[1]]), ints([1]))
    assert_same_bits(out[0], np.tile(cache[1, 0, :512], (16, 1)))
    assert np.isfinite(lse).all()


@pytest.mark.parametrize("filler", [NAN_BYTE, LARGE_BYTE])
@pytest.mark.parametrize("form", [{"block_size": 4}, {"block_size": 64}, {"topk": 9}], ids=str)
def test_junk_in_unused_slots_gives_the_bits_that_zeros_give(any_schedule, form, filler):
    case = Case("tails", lengths=(13, 6), **form)
    assert_same_results(*(inputs_of(replace(case, filler=byte)).run(any_schedule) for byte in (filler, 0)))


@pytest.mark.parametrize("block_size", [4, 64])
def test_nan_in_a_neighbours_keys_stays_with_it(any_schedule, block_size):
    inputs = Inputs(Case("neighbours", lengths=(13, 128, 13, 70), block_size=block_size))
    clean = inputs.run(any_schedule)
    inputs.args[1][inputs.table[1, : 128 // block_size]] = np.nan
    assert_same_results((x[[0, 2, 3]] for x in inputs.run(any_schedule)), (x[[0, 2, 3]] for x in clean))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("pages", "width"), [(0, 0), (0, 2), (3, 0)])
def test_no_keys_at_all(backend, causal, pages, width):
    arrays = (normal(3, 16, 576), junk((pages, 64, 576), BF16), np.full((3, width), -1, np.int32), ints([0, 0, 0]))
    assert_empty(*attend(backend, *arrays, causal=causal))


@pytest.mark.parametrize("q_shape", [(0, 8, 576), (0, 2, 8, 576), (2, 0, 8, 576)])
def test_no_queries_at_all(backend, q_shape):
    table, lengths = np.zeros((q_shape[0], 1), np.int32), np.ones(q_shape[0], np.int32)
    out, lse = attend(backend, normal(*q_shape), junk((2, 16, 576), BF16), table, lengths)
    assert (out.shape, lse.shape) == ((*q_shape[:-1], 512), q_shape[:-1])


def test_packed_rows_with_no_sequence_at_all(backend):
    arrays = (normal(4, 8, 576), junk((1, 16, 576), BF16), np.zeros((0, 1), np.int32), ints([]))
    assert_empty(*attend(backend, *arrays, cu_seqlens_q=ints([0]), k_scale=np.ones((1, 1), np.float32)[:0]))


def test_two_queries_and_one_key(any_schedule):
    cache = normal(1, 16, 576)
    out, lse = attend(any_schedule, normal(1, 2, 8, 576), cache, ints([[0]]), ints([1]))
    assert_empty(out[0, 0], lse[0, 0])
    assert_same_bits(out[0, 1], np.tile(cache[0, 0, :512], (8, 1)))


def test_a_window_is_not_forgotten_or_remembered(backend):
    cache = np.zeros((1, 16, 576), BF16) + np.arange(16).astype(BF16)[:, None]
    arrays = (np.zeros((1, 8, 576), BF16), cache, ints([[0]]), ints([4]))
    for window, mean in ((None, 1.5), ((1, 0), 2.5), ([2, 0], 2.0), (None, 1.5)):
        assert (attend(backend, *arrays, window=window)[0] == mean).all()


def test_huge_logits_pick_one_value(any_schedule):
    q, cache = ((1e5 * normal(*shape, 576, dtype=np.float32)).astype(BF16) for shape in ((1, 16), (1, 200)))
    best = (q[0].astype(float) @ cache[0].astype(float).T).argmax(axis=1)
    assert_same_bits(attend(any_schedule, q, cache, ints([[0]]), ints([200]))[0][0], cache[0, best, :512])


def test_rows_after_the_last_packed_sequence_are_empty(backend):
    faults.assert_extra_rows_are_empty(backend, Inputs(Case("padded", lengths=(9, 40), q_len=(2, 1))), 2)


def test_two_halves_of_the_keys_merge_into_the_whole(backend):
    inputs = Inputs(Case("halves", lengths=(150,), arrays={"sinks": sinks(BF16)}, options={"out_dtype": np.dtype("f")}))
    late = inputs.run(backend, kv_starts=ints([70]))
    inputs.args[3] = ints([70])
    outs, lses = zip(late, inputs.run(backend, sinks=None), strict=True)
    inputs.check(*merge_states(outs, lses))


@pytest.mark.parametrize("block_size", [16, 64])
def test_strided_arrays_give_the_bits_of_dense_ones(any_schedule, block_size):
    inputs = Inputs(Case("strided", lengths=(70, 130), dtype=PAIR, kv_dtype=PAIR, q_len=2, block_size=block_size))
    expected = inputs.run(any_schedule)
    (q_nope, q_rope), (latent, rope), table, lengths = inputs.args
    q = padded(q_nope, 2, 3), np.ascontiguousarray(q_rope.swapaxes(0, 2)).swapaxes(0, 2)
    inputs.args = [q, (padded(latent, 1, 3), padded(rope, 2, 24, 8)), np.asfortranarray(table), lengths.repeat(2)[::2]]
    assert_same_results(inputs.run(any_schedule), expected)


@pytest.mark.parametrize("relay", [lambda x: padded(x, 2, 3, start=1), np.asfortranarray], ids=["odd", "transposed"])
def test_q_and_out_may_lie_any_way(backend, relay):
    inputs = Inputs(Case("awkward"))
    inputs.args[0] = relay(inputs.args[0])
    inputs.run_and_check(backend, out=relay(inputs.blank_out()))


@pytest.mark.parametrize("topk", [None, 300])
def test_out_is_returned_and_may_be_q_nope(any_schedule, topk):
    inputs = inputs_of(Case("in place", lengths=(400, 3, 70), dtype=PAIR, topk=topk))
    arrays = [any_schedule.put(x) for x in inputs.args]
    out, lse = inputs.function(*arrays, out=arrays[0][0], scale=SCALE, return_lse=True)
    assert out is arrays[0][0]
    inputs.check(any_schedule.get(out), any_schedule.get(lse))


def test_python_lists(backend):
    """A list of arrays is a pair, and a list of numbers is an array even if it has two."""
    inputs = Inputs(
        Case("lists", lengths=(40, 3), heads=(40, 2), dtype=PAIR, kv_scales="head", q_scales=("head", None))
    )
    inputs.args = [list(backend.put(inputs.args[0])), inputs.args[1], *(x.tolist() for x in inputs.args[2:])]
    q_scale, k_scale = inputs.keywords["q_scale"][0].tolist(), inputs.keywords["k_scale"].tolist()
    inputs.run_and_check(backend, q_scale=(q_scale, None), k_scale=k_scale)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_pages_more_than_32_bits_apart(backend, is_sparse):
    stride, page, q = 2**31, normal(1, 64, 576), backend.put(normal(1, 16, 576))
    memory = backend.allocate(2 * stride + page.nbytes)
    backend.write(memory, 2 * stride, page.reshape(-1).view(np.uint8))
    far = backend.view(memory, 0, (3, 64, 576), (stride, *page.strides[1:]), BF16)

    def run(cache, number):
        if is_sparse:
            return backend.get(sparse_mla_attention(q, cache, [range(64 * number, 64 * number + 64)], scale=SCALE))
        return backend.get(mla_attention(q, cache, [[number]], [64], scale=SCALE))

    assert_same_bits(run(far, 2), run(backend.put(page), 0))


def test_batch_invariant_bits_ignore_the_batch_the_width_and_the_pages(any_schedule):
    inputs = Inputs(Case("invariant", lengths=(300, 900, 40), options={"batch_invariant": True}))
    together = inputs.run(any_schedule, out_dtype="fp32")
    q, cache, table, lengths = inputs.args
    for b, length in enumerate(lengths):
        pages = table[b, : -(-length // 16)]
        inputs.args = [q[b : b + 1], cache[pages], ints([range(len(pages))]), lengths[b : b + 1]]
        assert_same_results(inputs.run(any_schedule, out_dtype="fp32", num_splits=b), (x[b : b + 1] for x in together))


def test_batch_invariant_bits_of_a_packed_sequence_ignore_the_others(any_schedule):
    case = Case("invariant", heads=(8, 1), lengths=(70, 300), q_len=(9, 1), options={"batch_invariant": True})
    inputs = Inputs(case)
    together = inputs.run(any_schedule, out_dtype="fp32")
    q, cache, table, lengths = inputs.args
    inputs.args = [q[9:], cache, table[1:], lengths[1:]]
    alone = inputs.run(any_schedule, out_dtype="fp32", cu_seqlens_q=ints([0, 1]))
    assert_same_results(alone, (x[9:] for x in together))


def spoiled(fault, **changes):
    inputs = Inputs(replace(Case("faults", lengths=(50, 200, 70), index_dtype=np.int64), **changes))
    faults.PAGING[fault](inputs)
    return inputs


@pytest.mark.parametrize(
    ("fault", "changes"),
    [(fault, {}) for fault in faults.PAGING] + [("page past the cache", {"block_size": 64, "lengths": (50, 640, 70)})],
    ids=str,
)
def test_a_faulty_sequence_gets_nan_and_touches_no_other(any_schedule, fault, changes):
    inputs = spoiled(fault, **changes)
    if not any_schedule.has_kernels:
        with pytest.raises(ValueError, match="sequence 1 "):
            inputs.run(any_schedule)
        return
    faults.assert_nan_only_in(1, inputs, *inputs.run(any_schedule))


def test_a_faulty_sequence_is_zero_in_an_integer_output(device):
    faults.assert_zero_in_an_integer_output(device, spoiled("negative page"))


@pytest.mark.parametrize("fault", faults.PAGING)
def test_the_check_switch_names_it_before_anything_is_written(device, fault, monkeypatch):
    faults.assert_named_before_any_write(device, spoiled(fault), monkeypatch)


@pytest.mark.parametrize("starts", [[0, 5, 2, 6], [-4, 1, 2, 99], [3, 3, 3, 3], [2**31 - 1, -(2**31), 0, 1]])
def test_malformed_query_starts_are_clamped_or_named(backend, starts, monkeypatch):
    inputs = Inputs(Case("starts", lengths=(20, 30, 40), q_len=(2, 2, 2)))
    if backend.has_kernels:
        results = inputs.run(backend, cu_seqlens_q=ints(starts))
        if starts != sorted(starts):
            assert np.isnan(results[0]).all()
        else:
            assert np.isfinite(results[0]).all()
            assert_same_results(results, inputs.run(backend, cu_seqlens_q=ints(starts).clip(0, 6)))
    monkeypatch.setenv("RTC_ATTN_CHECK", "1")
    with pytest.raises(ValueError, match=r"sequence \d has the rows .* cu_seqlens_q needs"):
        inputs.run(backend, cu_seqlens_q=ints(starts))


def test_batch_size_lengths_and_page_size_never_change_the_spec(device, monkeypatch):
    heads = 19 if device.gpu.chip.target.wgmma else 11  # up to 16 have two kernels there: see test_large_forms.py
    specs, launcher = set(), device.gpu.launcher
    monkeypatch.setattr(device.gpu, "launcher", lambda spec: specs.add(spec) or launcher(spec))
    for lengths, block_size in (((1,), 16), ((300, 2), 64), ((3,) * 20, 5)):
        Inputs(Case("specs", heads=(heads, 1), lengths=lengths, block_size=block_size)).run(device)
    assert len([spec for spec in specs if spec.kernel.startswith("mla")]) == 1


def scratch_bytes(target, operation, **shapes):
    return program_of(target, operation, {"v_dim": 512, "scale": SCALE}, **shapes).scratch_bytes


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942"])
@pytest.mark.parametrize(("batch", "heads"), [(1, 16), (1, 128), (128, 128)])
def test_scratch_grows_with_the_batch_and_the_chip_but_not_with_length(target, batch, heads):
    shapes = {"q": (batch, heads, 576), "kv_cache": (2**20, 64, 576)}
    lengths = (2**17, 2**24)
    dense = {
        scratch_bytes(target, "mla_attention", **shapes, block_table=(batch, n // 64), seq_lens=(batch,))
        for n in lengths
    }
    sparse = {scratch_bytes(target, "sparse_mla_attention", **shapes, indices=(batch, n)) for n in lengths}
    assert len(dense) == len(sparse) == 1
    assert max(dense | sparse) <= 4 * (batch + 132) * heads * 513 * 4
