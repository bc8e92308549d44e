"""The orders of work tiles that only some batches get, and the kernels that Hopper has for one score mod alone."""

import numpy as np
import pytest

from rtc_attn import Kernels, attention
from tests.support import oracle
from tests.support.arrays import noise
from tests.support.picked_kernels import picked
from tests.support.prefill_cases import CASES, ONLY_UNPAGED, UnpagedInputs


@pytest.mark.parametrize("causal", [False, True])
def test_a_block_takes_several_short_work_tiles_at_a_time(hopper, launches, causal):
    sequences = 3 * hopper.gpu.chip.num_sms + 1
    q, (k, v) = noise(0, sequences, 34, 6, 64), (noise(seed, sequences, 130, 6, 64) for seed in (1, 2))
    out = hopper.call(attention, q, k, v, causal=causal)
    for b in range(0, sequences, 1 + sequences // 50):
        oracle.assert_attends(out[b], q[b], k[b], v[b], q.dtype, causal=causal)
    tiling = launches["prefill_hopper"].common.tiling
    assert tiling.claimed_tiles > 1
    assert (tiling.header is not None) == causal


@pytest.mark.parametrize("hints", [{}, {"num_splits": 2}], ids=str)
def test_sequences_that_share_a_bias_are_interleaved(any_schedule, launches, hints):
    q, (k, v) = noise(0, 3, 200, 4, 64), (noise(seed, 3, 136, 2, 64) for seed in (1, 2))
    bias = noise(3, 1, 4, 200, 136)
    out = any_schedule.call(attention, q, k, v, bias=bias, **hints)
    for b in range(3):
        oracle.assert_attends(out[b], q[b], k[b], v[b], q.dtype, bias=bias[0], causal=False)
    if any_schedule.has_kernels:
        common = launches.get("prefill") or launches["prefill_hopper"].common
        assert common.tiling.interleaved_sequences.value == 3


@pytest.mark.parametrize(
    ("tokens", "keys", "tile"), [(128, 77, (128, 80)), (128, 128, (128, 128)), (197, 197, (256, 64)), (384, 1100, None)]
)
def test_short_sequences_get_the_tile_that_pads_them_least(hopper, tokens, keys, tile):
    sequences = hopper.gpu.chip.num_sms
    q, (k, v) = noise(0, sequences, tokens, 1, 64), (noise(seed, sequences, keys, 1, 64) for seed in (1, 2))
    outs = []
    (kernel,) = Kernels.of_call(lambda: outs.append(hopper.call(attention, q, k, v)))[-1:]
    assert kernel.label.partition(" tile=")[2] == ("{}x{}".format(*tile) if tile else "")
    for b in (0, -1):
        oracle.assert_attends(outs[0][b], q[b], k[b], v[b], q.dtype, causal=False)


def test_wide_values_may_overwrite_q(hopper):
    """Each half of their channels has its own launch, and the second still needs q."""
    q, k, v = (noise(seed, 1, 40, 1, 512) for seed in range(3))
    on_device = [hopper.put(x) for x in (q, k, v)]
    attention(*on_device, out=on_device[0])
    oracle.assert_attends(hopper.get(on_device[0])[0], q[0], k[0], v[0], q.dtype, causal=False)


@pytest.mark.parametrize(
    ("name", "changes", "mods"),
    [
        ("alibi", {}, "alibi"),
        ("softcap", {}, "softcap"),
        ("aligned bias", {}, "bias"),
        ("aligned mask", {}, "mask"),
        ("bias", {}, "bias"),
        ("bias of the most negative float", {}, "dense"),
        ("dense mask and bias", {}, "dense"),
        ("aligned bias", {"batch_invariant": True}, "dense"),
        ("alibi", {"softcap": 5.0}, "computed"),
        ("alibi", {"scale": 0.0}, "computed"),
        ("softcap", {"k_scale": np.full(2, 3, np.float32)}, "computed"),
    ],
)
def test_a_mod_alone_gets_its_own_kernel_if_that_can_serve_the_call(name, changes, mods):
    inputs = UnpagedInputs(next(case for case in CASES + ONLY_UNPAGED if case.name == name))
    inputs.keywords |= changes
    assert [spec.score_mods.name for spec in picked("sm_90a", inputs.run) if spec.shape] == [mods]


def test_unaligned_rows_are_copied_only_up_to_a_size(monkeypatch, unprepared):
    monkeypatch.setattr("rtc_attn.ops.attention.prefill_choice.MAX_COPIED_BYTES", 1000)
    inputs = UnpagedInputs(next(case for case in ONLY_UNPAGED if case.name == "dense mask"))
    specs = picked("sm_90a", inputs.run)
    assert "convert" not in {spec.kernel for spec in specs}
    assert [spec.score_mods.name for spec in specs if spec.shape] == ["dense"]
