"""paged_attention against the oracle."""

from dataclasses import replace

import numpy as np
import pytest

from rtc_attn.core.targets import TARGETS
from tests.support.backends import Emulated, Reference, Torch
from tests.support.decode_cases import CASES, Case, Inputs, by_name
from tests.support.oracle import E4M3


@by_name(CASES)
def test_case(backend, case):
    Inputs(case).run_into_junk_and_check(backend)


@by_name(CASES)
def test_case_on_cpu_tensors(case):
    Inputs(case).run_and_check(Torch("cpu"))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_cpu_path_takes_wide_floats(dtype):
    Inputs(Case("wide", dtype=np.dtype(dtype))).run_and_check(Reference())


@pytest.mark.parametrize("target", [name for name in TARGETS if name not in ("sm_90a", "gfx942")])
def test_every_chips_tiles_and_fp8_path(target):
    for case in (Case("16-bit", dims=(128, 128)), Case("8-bit", dims=(256, 256), kv_dtype=E4M3, kv_scales="head")):
        Inputs(replace(case, dtype=TARGETS[target].default_float16.numpy)).run_and_check(Emulated(target))


def test_a_million_tokens(gpu):
    inputs = Inputs(Case("million", lengths=(2**20 + 3, 5), heads=(2, 1), q_magnitude=3))
    inputs.run_and_check(gpu)
    inputs.run_and_check(gpu, batch_invariant=True)


@pytest.mark.parametrize("kv_dtype", [None, E4M3])
def test_enough_keys_to_fill_a_real_chip(gpu, kv_dtype):
    lengths = tuple(int(n) for n in np.geomspace(1, 9000, 24))
    inputs = Inputs(Case("full", lengths=lengths, heads=(16, 4), dims=(128, 128), kv_dtype=kv_dtype, q_len=2))
    inputs.run_and_check(gpu)
