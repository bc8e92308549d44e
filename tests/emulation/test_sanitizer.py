"""That `make asan` catches planted overruns, each of which stays clear of the emulator's guard pages."""

import multiprocessing

import numpy as np
import pytest

from rtc_attn import copy_kv
from rtc_attn.jit.program import Program
from tests.support.backends import Emulated
from tests.support.emulator import sanitizer
from tests.support.emulator.probe import run_probe

pytestmark = pytest.mark.skipif(not sanitizer.IS_ON, reason="only for make asan")

POISON = "AddressSanitizer: use-after-poison"
PLANTED = {
    "nothing": ("p.c[0] = p.c[2] + shared_memory()[0] + shared_memory()[127];", None),
    "a read before an array": ("p.c[0] = p.c[-1];", POISON),
    "a write into an array's padding": ("p.c[3] = 0;", "WRITE of size 4"),
    "a read before shared memory": ("p.c[0] = shared_memory()[-1];", POISON),
    "a read after shared memory": ("p.c[0] = shared_memory()[128];", POISON),
    "a copy from before an array": (
        "AsyncCopy<4> copy; copy.start(shared_memory(), reinterpret_cast<char*>(p.a - 1), true);",
        POISON,
    ),
    "a write after a fiber's local": (
        "float x[4]; float* volatile at = x; sync_warp(); at[4] = 0;",
        "AddressSanitizer: stack-buffer-overflow",
    ),
    "an index into the next member": (
        "struct Two { int a[31], b; }; reinterpret_cast<Two*>(shared_memory())->a[lane()] = 0;",
        "index 31 out of bounds",
    ),
    "an int that overflows": ("p.c[0] = int(p.a[0]) * (lane() + 2);", "signed integer overflow"),
}


def assert_reports(capfd, work, report):
    """A finding ends the process, so the work gets one of its own."""
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join()
    printed = capfd.readouterr().err
    assert (process.exitcode == 0) == (report is None), printed
    assert (report or "") in printed


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_overrun_is_reported(name, capfd):
    body, report = PLANTED[name]
    assert_reports(capfd, lambda: run_probe("sm_80", body, *[np.ones(3, np.float32)] * 3, shared_bytes=128), report)


def test_an_overrun_from_one_temporary_towards_the_next_is_reported(capfd, monkeypatch):
    scratch, backend = Program.scratch, Emulated("sm_80")

    def one_slot_short(program, dtype, *shape):
        return scratch(program, dtype, *((shape[0] - 1,) if len(shape) == 1 else shape))

    monkeypatch.setattr(Program, "scratch", one_slot_short)
    caches = [backend.put(np.zeros((3, 5, 1, 8), np.float16)) for _ in "kv"]
    assert_reports(capfd, lambda: copy_kv(*caches, [0, 1, 2], [3, 4, 5]), POISON)
