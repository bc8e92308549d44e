from dataclasses import replace

import numpy as np
import pytest

from rtc_attn import plan_decode
from rtc_attn.launch.params import TASK_COST
from rtc_attn.ops import plan_decode as planning
from tests.backends import Reference
from tests.decode_cases import Case, Inputs

SIZES = {"num_q_heads": 8, "num_kv_heads": 2, "head_dim": 64, "kv_dtype": "bf16"}
CASE = Case("planned", lengths=(700, 0, 33, 260, 1, 90))


def plan_for(backend, lengths, **keywords):
    return plan_decode(backend.put(np.array(lengths, np.int32)), **SIZES | keywords)


@pytest.mark.parametrize("count", [0, 1, 7, 65, 5000])
@pytest.mark.parametrize("keywords", [{}, {"window": (900, 0)}, {"chunk": 512}, {"kv_starts": None}], ids=str)
def test_the_kernel_cuts_where_the_reference_does(device, count, keywords, monkeypatch):
    monkeypatch.setattr(planning, "_CPU_PLANS_FOR", device.gpu.chip)
    monkeypatch.setattr(planning, "_OPERATION", replace(planning._OPERATION, _prepared={}))
    rng = np.random.default_rng(count)
    lengths, padding = rng.integers(0, 3000, count) * rng.integers(0, 2, count), rng.integers(0, 40, count)
    cuts = []
    for backend in (device, Reference()):
        given = {"kv_starts": backend.put(padding)} if "kv_starts" in keywords else keywords
        cuts.append(backend.get(plan_for(backend, lengths, q_len=2, **given)._cuts))
    np.testing.assert_array_equal(*cuts)


def test_shares_of_a_ragged_batch_are_even():
    lengths = np.geomspace(128, 32768, 32).astype(int)
    cuts = plan_for(Reference(), lengths, num_q_heads=64, num_kv_heads=8, head_dim=128)._cuts
    tiles = np.cumsum([0, *(-(-lengths // 16) + TASK_COST)])
    shares = np.diff(tiles[cuts[:, 0]] + cuts[:, 1])
    assert shares.sum() == tiles[-1]
    assert shares.max() <= 1.03 * shares.mean()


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
    inputs = Inputs(CASE)
    inputs.check(*inputs.run(device, plan=plan_for(device, lengths, **keywords)))


def test_a_plan_from_cpu_lengths_is_harmless(backend):
    inputs = Inputs(CASE)
    inputs.check(*inputs.run(backend, plan=plan_decode(list(CASE.lengths), **SIZES)))


def test_a_list_of_lengths_updates_a_device_plan(backend):
    plan = plan_decode(list(CASE.lengths), **SIZES, out=plan_for(backend, (1,) * 6))
    np.testing.assert_array_equal(backend.get(plan._cuts), backend.get(plan_for(backend, CASE.lengths)._cuts))


def test_a_plan_of_sequences_is_not_used_for_packed_tokens(device):
    inputs = Inputs(replace(CASE, q_len=(3, 0, 5, 4, 1, 2)))
    planned, _ = inputs.run(device, plan=plan_for(device, CASE.lengths), out_dtype="fp32")
    np.testing.assert_array_equal(planned, inputs.run(device, out_dtype="fp32")[0])


def test_a_plan_is_updated_in_place(backend):
    plan = plan_for(backend, (1,) * 6)
    cuts = plan._cuts
    assert plan_for(backend, CASE.lengths, out=plan) is plan
    np.testing.assert_array_equal(backend.get(cuts), backend.get(plan_for(backend, CASE.lengths)._cuts))
    with pytest.raises(ValueError, match="planned for other sizes"):
        plan_for(backend, CASE.lengths, num_kv_heads=8, out=plan)
