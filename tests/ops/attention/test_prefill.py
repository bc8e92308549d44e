"""attention, and paged_attention with many query tokens, against the oracle."""

import pytest

from tests.support.decode_cases import Inputs, by_name
from tests.support.picked_kernels import picked
from tests.support.prefill_cases import CASES, FP8_CASES, ONLY_UNPAGED, PADDED_HEADS, UnpagedInputs


@by_name(CASES)
def test_paged(any_schedule, case):
    Inputs(case).run_into_junk_and_check(any_schedule)


@by_name(CASES + ONLY_UNPAGED + PADDED_HEADS)
def test_unpaged(any_schedule, case):
    UnpagedInputs(case).run_into_junk_and_check(any_schedule)


@by_name(FP8_CASES)
@pytest.mark.parametrize("make_inputs", [Inputs, UnpagedInputs], ids=["paged", "unpaged"])
def test_fp8(any_schedule, make_inputs, case):
    inputs = make_inputs(case)
    inputs.check_fp8(*inputs.run(any_schedule, out=inputs.blank_out()))


@pytest.mark.parametrize(
    ("name", "kernel", "dtype"),
    [
        ("tree", "prefill_hopper", "bf16"),
        ("tree with a window", "paged_decode", "bf16"),
        ("fp8", "prefill_hopper", "fp8_e4m3"),
    ],
)
def test_a_paged_call_gets_the_fastest_kernel_that_can_serve_it(name, kernel, dtype):
    inputs = Inputs(next(case for case in CASES + FP8_CASES if case.name == name))
    assert {(spec.kernel, spec.shape.dtype.name) for spec in picked("sm_90a", inputs.run) if spec.shape} == {
        (kernel, dtype)
    }
