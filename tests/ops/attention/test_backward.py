"""The case list of the backward pass, on both kernels."""

from tests.support.backward_cases import CASES, Inputs
from tests.support.decode_cases import by_name


@by_name(CASES)
def test_case(any_schedule, case):
    Inputs(case).run_and_check(any_schedule)
