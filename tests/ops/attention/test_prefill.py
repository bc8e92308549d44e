"""attention, and paged_attention with many query tokens, against the oracle."""

from tests.support.decode_cases import Inputs, by_name
from tests.support.prefill_cases import CASES, FP8_CASES, ONLY_UNPAGED, UnpagedInputs


@by_name(CASES + FP8_CASES[:1])
def test_paged(any_schedule, case):
    Inputs(case).run_into_junk_and_check(any_schedule)


@by_name(CASES + ONLY_UNPAGED)
def test_unpaged(any_schedule, case):
    UnpagedInputs(case).run_into_junk_and_check(any_schedule)


@by_name(FP8_CASES)
def test_fp8(any_schedule, case):
    inputs = UnpagedInputs(case)
    inputs.check_fp8(*inputs.run(any_schedule, out=inputs.blank_out()))
