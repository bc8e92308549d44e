import os
import sys
import traceback
from collections import Counter
from pathlib import Path

import pytest

from rtc_attn.jit import build
from rtc_attn.jit.program import Program
from rtc_attn.runtime.operation import Operation
from tests.support import ROOT
from tests.support.backends import LACKS_BF16, ON_GPU, WITH_KERNELS, backend_fixture, make_backend
from tests.support.commands import run_command
from tests.support.internals import forget_prepared_calls

# Keep the user's own cache out of it, but let one run profit from the last.
os.environ.setdefault("RTC_ATTN_CACHE_DIR", str(ROOT / "build" / "test-cache"))
# For the workers of pytest-xdist, which have a core each. Idle BLAS threads would spin on the others'.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def _no_switches(monkeypatch):
    for name in ("RTC_ATTN_NO_COMPILE", "RTC_ATTN_RECORD", "RTC_ATTN_CHECK"):
        monkeypatch.delenv(name, raising=False)


backend = backend_fixture(["reference", *WITH_KERNELS])
# For prefill, where sm_90a has a kernel of its own and so leaves the warp-level one untested at 32 lanes.
any_schedule = backend_fixture(["reference", "emulated-sm_80", *WITH_KERNELS])
device = backend_fixture(WITH_KERNELS)
# For cases that would each cost the emulator a long build, and show nothing new about a kernel.
unemulated = backend_fixture(["reference", *ON_GPU])
gpu = backend_fixture(ON_GPU)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """A PyTorch device."""
    if request.param == "cuda":
        make_backend("torch")
    return request.param


@pytest.fixture(params=["emulated-sm_90a", ON_GPU[0]])
def hopper(request):
    backend = make_backend(request.param)
    if not backend.gpu.chip.target.wgmma:
        pytest.skip("the kernel is Hopper's")
    return backend


@pytest.fixture
def launches(monkeypatch):
    """The latest parameters of each kernel, by its name, among the calls that are prepared during the test."""
    latest, launch = {}, Program.launch

    def spy(program, kernel, warps, params):
        latest[Path(kernel.source).stem] = params
        launch(program, kernel, warps, params)

    monkeypatch.setattr(Program, "launch", spy)
    monkeypatch.setattr(Operation, "_resize", lambda self, *call: self._prepare(*call[:-1]))  # and so never replayed
    return latest


@pytest.fixture
def unprepared(monkeypatch):
    for name in ("attention", "paged_attention", "mla_attention"):
        forget_prepared_calls(monkeypatch, name)


@pytest.fixture
def preparations(monkeypatch):
    """The name of the operation, for each call of the test that was not warm."""
    names, prepare = [], Operation._prepare
    monkeypatch.setattr(Operation, "_prepare", lambda self, *call: names.append(self.name) or prepare(self, *call))
    return names


@pytest.fixture
def as_if_large(monkeypatch, unprepared):
    """Where a call's size picks between two kernels, small inputs get that of large ones."""
    monkeypatch.setattr("rtc_attn.ops.attention.prefill_choice._is_large", lambda *_: True)
    monkeypatch.setattr("rtc_attn.ops.mla.launch._is_small", lambda *_: False)


@pytest.fixture
def undone_aliases(monkeypatch):
    """The test may call `alias_flash_attn`. A FlashAttention that has been imported is hidden from it."""

    def imported():
        return [name for name in sys.modules if name.partition(".")[0] in ("flash_attn", "flash_attn_interface")]

    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    for name in imported():
        monkeypatch.delitem(sys.modules, name)
    yield
    for name in imported():
        del sys.modules[name]


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RTC_ATTN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def record_path(tmp_path, monkeypatch):
    """Where the test's calls are recorded."""
    monkeypatch.setenv("RTC_ATTN_RECORD", str(tmp_path / "specs.jsonl"))
    return tmp_path / "specs.jsonl"


@pytest.fixture
def warmed(monkeypatch):
    """The specs that a command line builds."""

    def warmed(*args):
        built = set()
        monkeypatch.setattr(build, "cached", lambda spec: None)
        monkeypatch.setattr("cli.compile._build_all", lambda specs, jobs: built.update(specs))
        run_command(*args)
        return built

    return warmed


def seed_range(text):
    first, end = map(int, text.split(":"))
    if first >= end:
        raise ValueError(text)
    return range(first, end)


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="build every benchmarked kernel for every main target")
    parser.addoption("--every-model", action="store_true", help="run a tiny model of every type in transformers")
    parser.addoption("--no-memory-pool", action="store_true", help="give compute-sanitizer each CuPy array's true end")
    parser.addoption("--seeds", type=seed_range, metavar="FIRST:END", help="the seeds of each family of random cases")


def pytest_runtest_setup(item):
    if item.get_closest_marker("exhaustive") and not item.config.getoption("--exhaustive"):
        pytest.skip("needs --exhaustive")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """test_targets.py runs the case lists in fp16 on such a GPU."""
    try:
        return (yield)
    except (Exception, pytest.fail.Exception) as error:  # a test that expected another has this one as its context
        if item.get_closest_marker("gpu") and LACKS_BF16.search("".join(traceback.format_exception(error))):
            pytest.skip("this GPU cannot multiply bf16")
        raise


def pytest_terminal_summary(terminalreporter):
    """Each reason for a skip, once."""
    for reason, count in Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", [])).items():
        terminalreporter.write_line(f"{count} x {reason}")


def pytest_configure(config):
    if config.getoption("--no-memory-pool"):
        import cupy

        cupy.cuda.set_allocator(None)
