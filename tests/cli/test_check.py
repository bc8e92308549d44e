"""`rtc-attn check`, on the emulator and on a GPU."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

import rtc_attn
from cli import check, main
from cli.check import speeds
from cli.check.cases import CASES
from rtc_attn.catalog import FAMILIES
from tests.support.backends import Emulated, only_cupy
from tests.support.commands import run_command


@pytest.fixture
def run_on(monkeypatch):
    """The command's result on an emulated chip, on which every timed call is small and takes 10 us."""

    def run_on(target):
        backend = Emulated(target)
        gpu = SimpleNamespace(name="Emulator", chip=backend.gpu.chip, memory_bytes=16 << 30, uses_pdl=False)
        stand_ins = {
            "current_gpu": lambda: gpu,
            "import_cupy": lambda: SimpleNamespace(__version__="14"),
            "compiler_for": lambda target: SimpleNamespace(version="g++"),
            "to_device": backend.put,
            "to_host": lambda x: backend.get(x).astype(np.float32),
            "repeated": lambda pool, count: backend.put(pool[np.arange(count) % len(pool)]),
            "microseconds": lambda calls: (calls[0](), 10.0)[1],
            "BATCH": 2,
            "LENGTH": 64,
        }
        for module in (check, speeds):
            for name in stand_ins.keys() & vars(module).keys():
                monkeypatch.setattr(module, name, stand_ins[name])
        backend.gpu.launched.clear()
        return CliRunner().invoke(main, ["check"]), {spec.kernel for spec, _ in backend.gpu.launched}

    return run_on


def test_it_runs_every_specialised_kernel_and_prints_no_path(run_on):
    result, kernels = run_on("sm_90a")
    assert result.exit_code == 0, result.output
    assert kernels >= {kernel for family in FAMILIES.values() for kernel in family}
    assert result.output.count(" ok, error ") == len(CASES)
    assert result.output.count(" 10 us, ") == len(speeds.SPEEDS)
    assert "Emulator, sm_90a" in result.output
    assert os.path.expanduser("~/") not in result.output


@pytest.mark.parametrize("target", ["sm_75", pytest.param("gfx1100", marks=pytest.mark.exhaustive)])
def test_it_takes_a_dtype_that_the_gpu_has(run_on, target):
    result, _ = run_on(target)
    assert result.exit_code == 0, result.output
    assert ("type is fp16" in result.output) == ("skipped: it needs bf16" in result.output) == (target == "sm_75")


def test_a_wrong_result_and_an_error_are_reported_and_the_rest_still_runs(run_on, monkeypatch):
    def faulty(function, fault):
        return lambda x, *more, **keywords: function(x, *more, **keywords | ({} if type(x) is np.ndarray else fault))

    monkeypatch.setattr(rtc_attn, "apply_rope", faulty(rtc_attn.apply_rope, {"interleaved": True}))
    monkeypatch.setattr(rtc_attn, "block_attention", faulty(rtc_attn.block_attention, {"layout": "none"}))
    result, _ = run_on("sm_90a")
    assert result.exit_code == 1
    assert "FAILED with WrongResult\n    the error is" in result.output
    assert "FAILED with ValueError\n    layout is" in result.output
    assert f"2 of {len(CASES) + len(speeds.SPEEDS)} steps failed" in result.output


@only_cupy
def test_this_gpu_passes(gpu):
    assert "No step failed" in run_command("check")
