"""`rtc-attn compile` when it, or one of its workers, gets a signal."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import click
import pytest

from cli.workers import run_in_workers
from rtc_attn.core.targets import TARGETS
from tests.support import ROOT
from tests.support.compiling import needs_compiler

# A background job inherits SIGINT as ignored, and one under nohup SIGHUP.
MAIN = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
from cli import main
main()
"""


def eventually(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


class Command:
    """Its processes are known by the cache folder in their environment, which stays when their parent goes."""

    def __init__(self, cache, arch):
        needs_compiler(TARGETS[arch])
        self.cache, self.scratch = cache, cache.with_name("scratch")
        self.scratch.mkdir()
        self.process = subprocess.Popen(
            [sys.executable, "-c", MAIN, "compile", "--warm", "--arch", arch, "--jobs", "2"],
            cwd=ROOT,
            env=os.environ | {"TMPDIR": str(self.scratch)},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def processes(self, word=""):
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                is_ours = f"RTC_ATTN_CACHE_DIR={self.cache}\0".encode() in (folder / "environ").read_bytes()
                if is_ours and word.encode() in (folder / "cmdline").read_bytes():
                    found.append(int(folder.name))
        return found

    def freeze_a_compiler(self):
        """Stop a child of hipRTC's, so that it cannot end unless it is killed."""

        def frozen():
            for pid in self.processes("compiler_api.py"):
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGSTOP)
                    status = Path(f"/proc/{pid}/stat")
                    eventually(lambda status=status: status.read_text().rpartition(") ")[2][0] in "TZ")
                    state, parent = status.read_text().rpartition(") ")[2].split()[:2]
                    if state == "T":
                        return int(parent)
            return None

        return eventually(frozen)

    def ending(self):
        _, errors = self.process.communicate(timeout=120)
        eventually(lambda: not self.processes())
        return self.process.returncode, errors

    def junk(self):
        return [*self.scratch.iterdir(), *(path for path in self.cache.glob("*") if path.suffix != ".bin")]


@pytest.fixture
def start(empty_cache):
    commands = []
    yield lambda arch: commands.append(Command(empty_cache, arch)) or commands[-1]
    for pid in (pid for command in commands for pid in command.processes()):
        os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_every_process_with_one_line(start, number):
    command = start("gfx942")
    command.freeze_a_compiler()
    os.killpg(command.process.pid, number)  # as a terminal does
    assert command.ending() == (128 + number, f"Stopped by {number.name}.\n")
    assert command.junk() == []


@pytest.mark.parametrize("moment", ["workers start", "one is built"])
def test_ctrl_c_is_one_line_at_any_moment(start, moment):
    command = start("sm_80")
    eventually(lambda: command.processes("serve(") if moment == "workers start" else list(command.cache.glob("*.bin")))
    os.killpg(command.process.pid, signal.SIGINT)
    assert command.ending() == (130, "Stopped by SIGINT.\n")
    assert command.junk() == []


def test_ctrl_c_during_the_imports_is_one_line():
    interrupt = """
import os, sys
sys.addaudithook(lambda event, args: event == "import" and args[0] == "numpy" and os.kill(os.getpid(), 2))
"""
    done = subprocess.run([sys.executable, "-c", interrupt + MAIN, "compile"], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "Stopped by SIGINT.\n")


def test_a_killed_worker_takes_its_compiler_and_the_others_along(start):
    command = start("gfx942")
    os.kill(command.freeze_a_compiler(), signal.SIGKILL)
    status, errors = command.ending()
    assert (status, errors.count("\n"), command.junk()) == (1, 1, [])
    assert "killed, most likely for lack of memory" in errors


def test_workers_do_not_outlive_a_killed_command(start):
    command = start("gfx942")
    command.freeze_a_compiler()
    command.process.kill()
    assert command.ending() == (-signal.SIGKILL, "")


def test_workers_return_every_result():
    with run_in_workers(pow, [(2, n) for n in range(5)], jobs=2) as results:
        assert sorted(results) == [1, 2, 4, 8, 16]


@pytest.mark.parametrize(
    ("function", "argument", "error", "message"),
    [(int, "x", ValueError, "invalid literal"), (os._exit, 3, click.ClickException, "died: exit status 3")],
)
def test_a_workers_failure_reaches_the_command(function, argument, error, message):
    with pytest.raises(error, match=message), run_in_workers(function, [(argument,)], jobs=8) as results:
        next(results)
