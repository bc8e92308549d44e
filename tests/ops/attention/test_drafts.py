"""A varlen q with a few tokens per sequence, as in speculative decoding. `max_seqlen_q` says so, and may be wrong."""

from dataclasses import replace

import numpy as np
import pytest

from rtc_attn import plan_decode
from tests.support import faults
from tests.support.arrays import junk
from tests.support.decode_cases import PLAN_SIZES, Case, Inputs, by_name, sinks, slopes
from tests.support.oracle import BF16, E4M3, assert_empty, assert_same_bits
from tests.support.picked_kernels import ARCHS, picked


def drafts(name, q_len, hint, lengths=(700, 4, 0, 260, 16, 33), **more):
    return Case(name, lengths, q_len=q_len, **more | {"options": {"max_seqlen_q": hint, **more.get("options", {})}})


UNIFORM, RAGGED = drafts("uniform", (4,) * 6, 4), drafts("ragged", (3, 1, 0, 2, 3, 1), 3)
CASES = [
    UNIFORM,
    RAGGED,
    drafts("two head tiles", (8, 7, 0, 5, 1, 8), 8, index_dtype=np.int64),
    drafts("longer than the hint", (2, 3, 0, 40, 2, 33), 2),
    drafts("longer than the hint, not causal", (9, 1, 1, 2, 2, 3), 2, options={"causal": False}),
    drafts("window and padding", (2, 2, 0, 5, 1, 2), 2, padding=(5, 0, 3, 100, 16, 31), options={"window": (50, 0)}),
    drafts("alibi and sinks", (2, 2, 0, 5, 1, 2), 2, arrays={"alibi_slopes": slopes, "sinks": sinks(BF16)}),
    drafts("scales per token", (2, 2, 0, 3, 1, 2), 2, kv_dtype=E4M3, kv_scales="token", q_scales="token"),
    drafts("fixed splits", (2, 2, 0, 5, 1, 2), 2, options={"num_splits": 2}),
    drafts("more sequences than lanes", (2,) * 69 + (3,), 2, lengths=tuple(3 + n * 7 % 45 for n in range(70))),
]


@by_name(CASES)
def test_drafts(backend, case):
    Inputs(case).run_into_junk_and_check(backend)


@pytest.mark.parametrize("arch", ARCHS)
def test_they_launch_no_prefill(arch):
    assert {spec.kernel for spec in picked(arch, Inputs(RAGGED).run)} <= {"paged_decode", "merge_pieces"}


def test_they_give_the_bits_of_a_batched_q_with_the_same_plan(backend):
    plan = plan_decode(backend.put(np.array(UNIFORM.lengths[::-1])), **PLAN_SIZES, q_len=4)  # so that it shows
    varlen, batched = (Inputs(case).run(backend, plan=plan) for case in (UNIFORM, replace(UNIFORM, q_len=4)))
    for ours, theirs in zip(varlen, batched, strict=True):
        assert_same_bits(ours.reshape(theirs.shape), theirs)


@pytest.mark.parametrize("count", [1, 300])
def test_rows_after_the_last_sequence_are_empty(backend, count):
    faults.assert_extra_rows_are_empty(backend, Inputs(RAGGED), count)


def test_rows_before_the_first_sequence_are_empty(device):
    inputs = Inputs(RAGGED)
    inputs.args[0] = np.concatenate([junk((2, 8, 64), BF16), inputs.args[0]])
    out, lse = inputs.run(device, cu_seqlens_q=inputs.keywords["cu_seqlens_q"] + 2)
    inputs.check(out[2:], lse[2:])
    assert_empty(out[:2], lse[:2])


@pytest.mark.parametrize("starts", [(0, 3, 1, 4, 6, 9, 10), (9, 0, 3, 3, 20, -4, 5)])
def test_starts_that_decrease_make_every_row_nan(device, starts):
    inputs = Inputs(RAGGED)
    out, lse = inputs.run(device, cu_seqlens_q=np.array(starts), out=np.zeros_like(inputs.blank_out()))
    assert np.isnan(out).all()
    assert np.isnan(lse).all()


@pytest.mark.parametrize("fault", faults.PAGING)
def test_a_fault_spoils_only_its_sequence(device, fault):
    inputs = Inputs(drafts("fault", (2, 2, 1), 2, lengths=(40, 300, 70), index_dtype=np.int64))
    faults.PAGING[fault](inputs)
    faults.assert_nan_only_in(slice(2, 4), inputs, *inputs.run(device))
