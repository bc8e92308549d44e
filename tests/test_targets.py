"""The case lists on the kinds of chip that the other tests leave out, and on a GPU that has no bf16."""

from dataclasses import replace

import pytest

import rtc_attn
from tests.support import backward_cases, decode_cases, mla_cases, nvfp4_cases, prefill_cases, sparse_cases
from tests.support.arrays import int_zeros, zeros
from tests.support.backends import OTHER_KINDS, Emulated, make_backend
from tests.support.oracle import BF16, E4M3, FP16
from tests.support.random_families import QUICK, failure_of

# The others need --exhaustive.
ALWAYS_RUN = {"decode-llama", "prefill-llama", "backward-llama", "mla-plain", "sparse-plain", "select-plain"}
LISTS = {
    "decode": (decode_cases.Inputs, decode_cases.CASES),
    "prefill": (decode_cases.Inputs, prefill_cases.CASES),
    "unpaged": (prefill_cases.UnpagedInputs, prefill_cases.CASES + prefill_cases.ONLY_UNPAGED),
    "backward": (backward_cases.Inputs, backward_cases.CASES),
    "mla": (mla_cases.inputs_of, mla_cases.DENSE + mla_cases.SPARSE),
    "sparse": (sparse_cases.AttentionInputs, sparse_cases.ATTENTION),
    "select": (sparse_cases.SelectionInputs, sparse_cases.SELECTION),
    "nvfp4": (nvfp4_cases.Inputs, nvfp4_cases.CASES),
    "sparse-nvfp4": (nvfp4_cases.SparseInputs, [nvfp4_cases.SPARSE_CASE]),
}


def on_each_kind(name, *values):
    marks = [pytest.mark.exhaustive] * (name not in ALWAYS_RUN)
    runs = [pytest.param(f"emulated-{kind}", *values, id=f"{kind}-{name}", marks=marks) for kind in OTHER_KINDS]
    return [*runs, pytest.param("cupy", *values, id=f"cupy-{name}", marks=pytest.mark.gpu)]


def backend_for(place):
    backend = make_backend(place)
    if place == "cupy" and backend.gpu.chip.target.multiplies_bf16:
        pytest.skip("the other tests run these cases on a GPU with bf16")
    return backend


def in_fp16(case):
    def changed(dtype):
        return tuple(map(changed, dtype)) if isinstance(dtype, tuple) else FP16 if dtype == BF16 else dtype

    if not 2**-10 <= getattr(case, "q_magnitude", 1) <= 2**10:
        pytest.skip("fp16 cannot hold this q")
    return replace(case, **{name: changed(x) for name in ("dtype", "kv_dtype") if (x := getattr(case, name, None))})


@pytest.mark.parametrize(
    ("place", "make_inputs", "case"),
    [
        run
        for family, (make_inputs, cases) in LISTS.items()
        for case in cases
        for run in on_each_kind(f"{family}-{case.name}", make_inputs, case)
    ],
)
def test_case(place, make_inputs, case):
    backend = backend_for(place)
    make_inputs(case if backend.gpu.chip.target.multiplies_bf16 else in_fp16(case)).run_into_junk_and_check(backend)


# The operations that have no list. Turing has no prolog.
MULTIPLYING = ["masked", "masked_128", "masked_e4m3_extras", "block", "block_128_e4m3"]
PROLOGS = ["prolog", "prolog_many", "prolog_int8", "prolog_mxfp8_many"]
SMALL = [name for name, family in QUICK.items() if getattr(family, "__module__", "").endswith("random_rows")]


@pytest.mark.parametrize(("place", "name"), [run for n in MULTIPLYING + PROLOGS + SMALL for run in on_each_kind(n, n)])
def test_random_calls(place, name):
    backend, fixed = backend_for(place), {}
    if not backend.gpu.chip.target.multiplies_bf16:
        if name in PROLOGS:
            pytest.skip("the prolog needs bf16")
        fixed = {"dtype": FP16} if name in MULTIPLYING else {}
    assert [failure for seed in range(3) if (failure := failure_of(backend, name, seed, **fixed))] == []


TABLES = int_zeros(1, 1), int_zeros(1)


@pytest.mark.parametrize(
    ("name", "function", "arrays", "keywords"),
    [
        ("q", rtc_attn.attention, [zeros(1, 70, 1, 64)] * 3, {}),
        ("q", rtc_attn.paged_attention, [zeros(1, 1, 64), *[zeros(1, 16, 1, 64, dtype=E4M3)] * 2, *TABLES], {}),
        ("k_cache", rtc_attn.paged_attention, [zeros(1, 1, 64, dtype=E4M3), *[zeros(1, 16, 1, 64)] * 2, *TABLES], {}),
        ("q", rtc_attn.mla_attention, [zeros(1, 1, 576), zeros(1, 16, 576), *TABLES], {"scale": 1.0}),
    ],
)
def test_turing_refuses_bf16_with_the_advice_to_use_fp16(name, function, arrays, keywords):
    with pytest.raises(TypeError, match=f"^{name} has the dtype bf16, which sm_75 cannot multiply; it needs fp16"):
        Emulated("sm_75").call(function, *arrays, **keywords)
