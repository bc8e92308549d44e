from dataclasses import replace

import numpy as np
import pytest

from rtc_attn import plan_decode
from tests.support import mla_cases
from tests.support.backends import Emulated, Reference
from tests.support.decode_cases import PLAN_SIZES, Case, Inputs
from tests.support.internals import boundaries_of, forget_prepared_calls, plan_on_the_cpu_for
from tests.support.oracle import BF16, E4M3
from tests.support.streams import Stream, overwrite

CASE = Case("planned", lengths=(700, 0, 33, 260, 1, 90))


def plan_for(backend, lengths, **keywords):
    return plan_decode(backend.put(np.array(lengths, np.int32)), **PLAN_SIZES | keywords)


@pytest.mark.parametrize("count", [0, 1, 7, 65, 5000])
@pytest.mark.parametrize("keywords", [{}, {"window": (900, 0)}, {"chunk": 512}, {"kv_starts": None}], ids=str)
def test_the_kernel_finds_the_boundaries_that_the_reference_does(device, count, keywords, monkeypatch):
    plan_on_the_cpu_for(monkeypatch, device.gpu.chip)
    rng = np.random.default_rng(count)
    lengths, padding = rng.integers(0, 3000, count) * rng.integers(0, 2, count), rng.integers(0, 40, count)
    boundaries = []
    for backend in (device, Reference()):
        given = {"kv_starts": backend.put(padding)} if "kv_starts" in keywords else keywords
        boundaries.append(backend.get(boundaries_of(plan_for(backend, lengths, q_len=2, **given))))
    np.testing.assert_array_equal(*boundaries)


@pytest.mark.parametrize(
    ("count", "longest", "partitions", "slice_cost"),
    [(16, 65536, 16, 16), (32, 32768, 32, 8), (50, 32768, 132, 2)],
    ids=["a block", "four warps", "a warp"],
)
def test_partitions_of_a_ragged_batch_are_even(count, longest, partitions, slice_cost):
    lengths = np.geomspace(128, longest, count).astype(int)
    boundaries = boundaries_of(plan_for(Reference(), lengths, num_q_heads=64, num_kv_heads=8, head_dim=128))
    tiles = np.cumsum([0, *(-(-lengths // 16))])
    tiles_before = tiles[boundaries[:, 0]] + boundaries[:, 1]
    assert tiles_before[partitions] == tiles[-1]
    costs = np.diff(tiles_before + slice_cost * boundaries[:, 0])[:partitions]
    assert costs.max() <= 1.03 * costs.mean()


def test_a_plan_gives_the_bits_of_no_plan(backend):
    inputs = Inputs(CASE)
    for a, b in zip(inputs.run(backend, plan=plan_for(backend, CASE.lengths)), inputs.run(backend), strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize(
    ("lengths", "keywords"),
    [
        ((5, 9000, 2, 0, 4000, 1), {}),
        ((0,) * 6, {}),
        ((2**29,), {}),
        ((), {}),
        ((100,) * 50, {}),
        (CASE.lengths, {"head_dim": 128}),
        (CASE.lengths, {"num_kv_heads": 8}),
    ],
)
def test_a_wrong_plan_changes_nothing(device, lengths, keywords):
    Inputs(CASE).run_and_check(device, plan=plan_for(device, lengths, **keywords))


def test_a_plan_from_cpu_lengths_is_harmless(backend):
    Inputs(CASE).run_and_check(backend, plan=plan_decode(list(CASE.lengths), **PLAN_SIZES))


def test_a_list_of_lengths_updates_a_device_plan(backend):
    plan = plan_decode(list(CASE.lengths), **PLAN_SIZES, out=plan_for(backend, (1,) * 6))
    np.testing.assert_array_equal(
        backend.get(boundaries_of(plan)), backend.get(boundaries_of(plan_for(backend, CASE.lengths)))
    )


def test_a_plan_of_sequences_is_not_used_for_packed_tokens(device):
    inputs = Inputs(replace(CASE, q_len=(3, 0, 5, 4, 1, 2)))
    planned, _ = inputs.run(device, plan=plan_for(device, CASE.lengths), out_dtype="fp32")
    np.testing.assert_array_equal(planned, inputs.run(device, out_dtype="fp32")[0])


def test_a_plan_is_updated_in_place(backend):
    plan = plan_for(backend, (1,) * 6)
    boundaries = boundaries_of(plan)
    assert plan_for(backend, CASE.lengths, out=plan) is plan
    np.testing.assert_array_equal(backend.get(boundaries), backend.get(boundaries_of(plan_for(backend, CASE.lengths))))
    with pytest.raises(ValueError, match="planned for other sizes"):
        plan_for(backend, CASE.lengths, num_kv_heads=8, out=plan)


def test_a_plan_from_a_capture_is_used_only_there_until_it_is_updated_outside(monkeypatch, launches):
    def is_used(plan):
        forget_prepared_calls(monkeypatch, "paged_attention")
        inputs.run_and_check(chip, plan=plan)
        return launches["paged_decode"].schedule.plan is not None

    chip, inputs = Emulated("sm_90a", num_sms=3), Inputs(CASE)
    chip.gpu.capturing = 1
    plan, used = plan_for(chip, CASE.lengths), []
    for chip.gpu.capturing in (1, 2, None):
        used.append(is_used(plan))
    assert used == [True, False, False]
    assert is_used(plan_for(chip, CASE.lengths, out=plan))


def test_a_plan_from_a_graph_that_has_not_run_changes_nothing(gpu):
    inputs, stream = Inputs(Case("unplanned", lengths=(7000, 33, 2600))), Stream(gpu)
    lengths = gpu.put(inputs.args[-1])
    plan, _ = stream.capture(lambda: plan_decode(lengths, **PLAN_SIZES))
    boundaries = boundaries_of(plan)
    overwrite(gpu, boundaries, np.random.default_rng(0).integers(3, size=boundaries.shape, dtype=np.int32))
    inputs.run_and_check(gpu, plan=plan)


def test_a_short_batch_leaves_no_partition_an_empty_split():
    boundaries = boundaries_of(plan_for(Reference(), (100,)))
    tiles = boundaries[boundaries[:, 0] == 0, 1]
    np.testing.assert_array_equal(tiles, range(4))


MLA_SIZES = {"num_kv_heads": 1, "head_dim": 576, "mla": True}


@pytest.mark.parametrize(("heads", "kv_dtype"), [(16, BF16), (128, BF16), (16, E4M3)])
def test_an_mla_plan_is_used_and_a_wrong_one_changes_nothing(device, heads, kv_dtype):
    case = mla_cases.Case("planned", lengths=(700, 0, 33, 100), heads=(heads, 1), kv_dtype=kv_dtype)
    inputs, sizes = mla_cases.Inputs(case), MLA_SIZES | {"num_q_heads": heads, "kv_dtype": kv_dtype}
    unplanned, _ = inputs.run(device, out_dtype="fp32")
    planned, _ = inputs.run(device, out_dtype="fp32", plan=plan_for(device, case.lengths, **sizes))
    np.testing.assert_array_equal(planned, unplanned)

    wrong = plan_for(device, (200,), **sizes)
    inputs.run_and_check(device, plan=wrong)
    assert (inputs.run(device, out_dtype="fp32", plan=wrong)[0] != unplanned).any()  # other boundaries round otherwise


def test_an_mla_plan_takes_a_packed_format_and_refuses_a_narrow_key():
    sizes = MLA_SIZES | {"num_q_heads": 16, "kv_dtype": "flashmla_656"}
    assert boundaries_of(plan_decode([4096] * 128, **sizes)).tolist() == [[min(b, 128), 0] for b in range(133)]
    with pytest.raises(ValueError, match="head_dim is 192; with mla it needs v_dim, 512"):
        plan_decode([5], **sizes | {"kv_dtype": "bf16", "head_dim": 192})
    with pytest.raises(ValueError, match="flashmla_656 needs 576 and 512"):
        plan_decode([5], **sizes | {"head_dim": 512})


def test_an_mla_plan_suits_the_kernel_that_scales_pick(device):
    """That kernel has shorter tiles than the one for a single scale."""
    case = mla_cases.Case("planned", lengths=(700,), kv_dtype=E4M3, kv_scales=("number", None))
    inputs, plan = mla_cases.Inputs(case), plan_for(device, case.lengths, **MLA_SIZES, num_q_heads=16, kv_dtype=E4M3)
    planned, unplanned = (inputs.run(device, out_dtype="fp32", plan=one)[0] for one in (plan, None))
    np.testing.assert_array_equal(planned, unplanned)


def test_a_plan_made_without_the_window_keeps_all_its_partitions(launches):
    """Or the last partition would get the work of all those after it."""
    chip, case = Emulated("sm_90a", num_sms=132), Case("", lengths=(4000, 4000), options={"window": (1100, 0)})
    inputs, plan = Inputs(case), plan_for(chip, case.lengths)
    inputs.run_and_check(chip, plan=plan)
    busy_partitions = np.count_nonzero(chip.get(boundaries_of(plan))[:, 0] < len(case.lengths))
    assert launches["paged_decode"].schedule.num_partitions >= busy_partitions > 50
