"""attention, and paged_attention with many query tokens, against the oracle."""

import pytest

from tests.support.decode_cases import Inputs, junk
from tests.support.oracle import BF16
from tests.support.prefill_cases import CASES, FP8_CASES, ONLY_UNPAGED, UnpagedInputs


def by_name(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def run_into_junk(inputs, backend):
    case = inputs.case
    out_dtype = case.options.get("out_dtype", case.dtype if case.dtype.itemsize > 1 else BF16)
    return inputs.run(backend, out=junk((*inputs.args[0].shape[:-1], case.dims[1]), out_dtype))


@by_name(CASES + FP8_CASES[:1])
def test_paged(any_schedule, case):
    inputs = Inputs(case)
    inputs.check(*run_into_junk(inputs, any_schedule))


@by_name(CASES + ONLY_UNPAGED)
def test_unpaged(any_schedule, case):
    inputs = UnpagedInputs(case)
    inputs.check(*run_into_junk(inputs, any_schedule))


@by_name(FP8_CASES)
def test_fp8(any_schedule, case):
    inputs = UnpagedInputs(case)
    inputs.check_fp8(*run_into_junk(inputs, any_schedule))
