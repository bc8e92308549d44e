"""The disk cache, with a real compiler."""

import errno
import os
import pwd
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from rtc_attn import CompileError
from rtc_attn.core.env import is_switched_on
from rtc_attn.core.targets import TARGETS
from rtc_attn.jit import build, cache, sources
from rtc_attn.jit.spec import HelperSpec
from rtc_attn.ops.kv_cache.slots import CACHE_SLOTS_KERNEL
from rtc_attn.ops.mla_prolog.launch import PAGE_SLOTS_KERNEL
from rtc_attn.ops.plan_decode import PLAN_DECODE_KERNEL
from tests.support.commands import run_command, run_python
from tests.support.compiling import needs_compiler

SPEC = HelperSpec(TARGETS["sm_90a"], PLAN_DECODE_KERNEL)
OBTAIN = """
from rtc_attn.jit.spec import HelperSpec
from rtc_attn.core.targets import TARGETS
from rtc_attn.jit import build
from rtc_attn.ops.plan_decode import PLAN_DECODE_KERNEL
assert build.obtain(HelperSpec(TARGETS["sm_90a"], PLAN_DECODE_KERNEL)).code.startswith(b"\\x7fELF")
"""


@pytest.fixture(autouse=True)
def compiles(empty_cache, monkeypatch):
    """The sources that this process has compiled."""
    compiler, seen = needs_compiler(SPEC.target), []
    compile_source = compiler.compile
    monkeypatch.setattr(
        compiler, "compile", lambda source, target: seen.append(source) or compile_source(source, target)
    )
    return seen


def start(prelude=""):
    return subprocess.Popen([sys.executable, "-c", prelude + OBTAIN])


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_ino) for path in (folder, *folder.iterdir())}


def test_a_second_process_compiles_nothing_and_writes_nothing(empty_cache, compiles):
    assert start().wait() == 0
    before = snapshot(empty_cache)
    build.obtain(SPEC)
    assert (compiles, snapshot(empty_cache)) == ([], before)


# Forked after the imports, which take longer than the compile and would spread the starts out.
AS_EIGHT = """
import os, rtc_attn.jit.build
children = []
while len(children) < 8 and (child := os.fork()):
    children.append(child)
if child:
    raise SystemExit(any([os.waitpid(child, 0)[1] for child in children]))
"""


def test_eight_processes_race_for_one_entry(empty_cache):
    assert start(AS_EIGHT).wait() == 0
    assert list(empty_cache.iterdir()) == [build.cached(SPEC).path]


@pytest.mark.parametrize("moment", ["rtc_attn.jit.compilers.Nvrtc.compile", "os.replace"])
def test_a_killed_process_holds_nobody_up(empty_cache, compiles, moment):
    prelude = f"import os, rtc_attn.jit.compilers\n{moment} = lambda *a: os.kill(os.getpid(), 9)"
    assert start(prelude).wait() == -signal.SIGKILL
    build.obtain(SPEC)
    assert len(compiles) == 1
    cache.clear()
    assert not list(empty_cache.iterdir())


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:999] + bytes([b[999] ^ 1]) + b[1000:], lambda b: b + b"x"],
    ids=["empty", "cut", "flipped", "longer"],
)
def test_a_damaged_entry_is_rebuilt(compiles, damage):
    entry = build.obtain(SPEC)
    entry.path.write_bytes(damage(entry.path.read_bytes()))
    assert build.obtain(SPEC).code == entry.code == build.cached(SPEC).code
    assert len(compiles) == 2


def test_a_read_that_fails_once_is_tried_again(compiles, monkeypatch):
    build.obtain(SPEC)
    failures, read_bytes = [OSError(errno.ESTALE, "stale")], Path.read_bytes

    def flaky(path):
        if failures:
            raise failures.pop()
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", flaky)
    build.obtain(SPEC)
    assert (len(compiles), failures) == (1, [])


def test_a_full_disk_costs_a_warning(empty_cache, monkeypatch, caplog):
    replace = os.replace

    def full(source, destination):
        if Path(destination).parent == empty_cache:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(source, destination)

    monkeypatch.setattr(os, "replace", full)
    entry = build.obtain(SPEC)
    assert cache.read(entry.path).code == entry.code
    assert "No space left" in caplog.text
    assert not list(empty_cache.iterdir())


def test_a_cache_that_cannot_exist_costs_a_warning(empty_cache, caplog):
    empty_cache.write_text("a file in the way")
    assert cache.read(build.obtain(SPEC).path)
    assert "Cannot write to the kernel cache" in caplog.text


def test_another_user_can_read_what_a_strict_umask_warmed(empty_cache, monkeypatch):
    monkeypatch.setenv("RTC_ATTN_CACHE_DIR", str(empty_cache / "deeper"))
    assert start("import os; os.umask(0o077)").wait() == 0
    path = build.cached(SPEC).path
    assert [p.stat().st_mode & 0o777 for p in (empty_cache, path.parent, path)] == [0o755, 0o755, 0o644]


HASH = "0123456789abcdef" * 2


def test_only_our_own_files_are_listed_and_cleared(empty_cache, tmp_path):
    whole = build.obtain(SPEC).path.read_bytes()
    ours = {
        f"retired_kernel-{HASH}.bin": whole,
        f"prefill-{HASH}.bin": whole[:100],
        f"paged_decode-{HASH}.bin": b"",
        f"merge_pieces-{HASH}.bin": b"x" + whole[1:],
        f"prefill-{HASH}.bin.a_1b2c3d.tmp": whole[:100],
        f"mla-{HASH}.bin.a_1b2c3d.tmp": b"",
    }
    others = {
        f"checkpoint-{HASH}.bin": b"weights",
        f"checkpoint-{HASH}.bin.a_1b2c3d.tmp": b"weights",
        f"lock-{HASH}.bin": b"",
        f"their_kernel-{HASH}.bin": whole[:100],
        f"project-{HASH}.bin": b"weights",
        f"convert-{HASH}.bin": Path(sys.executable).read_bytes()[:100],
        "saved.bin": whole,
    }
    for name, data in (ours | others).items():
        (empty_cache / name).write_bytes(data)
    special = [empty_cache / f"{kernel}-{HASH}.bin" for kernel in ("mla", "append_kv", "gather_kv")]
    special[0].mkdir()
    special[1].symlink_to("saved.bin")
    os.mkfifo(special[2])

    listing = run_command("cache", "list")
    assert (listing.count("damaged  "), listing.count("sm_90a   plan_decode")) == (3, 2)
    assert "5 kernels in" in listing
    assert "Removed 7 files" in run_command("cache", "clear")
    assert {path.name: path.read_bytes() for path in empty_cache.iterdir() if path not in special} == others
    assert all(path.exists() for path in special)


def test_an_amd_entry_that_was_cut_is_known_as_ours():
    spec = HelperSpec(TARGETS["gfx942"], CACHE_SLOTS_KERNEL)
    needs_compiler(spec.target)
    os.truncate(build.obtain(spec).path, 100)
    assert cache.clear() == 1


def test_rebuilding_an_entry_does_not_write_through_a_link(tmp_path):
    entry, notes = build.obtain(SPEC), tmp_path / "notes"
    notes.write_text("mine")
    notes.chmod(0o600)
    entry.path.unlink()
    entry.path.symlink_to(notes)
    assert build.obtain(SPEC).code == entry.code
    assert (notes.read_text(), notes.stat().st_mode & 0o777) == ("mine", 0o600)


@pytest.fixture
def default_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("RTC_ATTN_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path / ".cache" / "rtc-attn"


def test_the_folder_of_all_caches_is_not_opened_to_others(default_folder):
    assert start("import os; os.umask(0o077)").wait() == 0
    assert [path.stat().st_mode & 0o777 for path in (default_folder.parent, default_folder)] == [0o700, 0o755]


def test_only_an_absolute_xdg_cache_home_counts(default_folder, tmp_path, monkeypatch):
    for value, folder in (("", default_folder), ("here", default_folder), (str(tmp_path), tmp_path / "rtc-attn")):
        monkeypatch.setenv("XDG_CACHE_HOME", value)
        assert cache.directory() == folder


def test_with_home_unset_the_users_own_counts(default_folder, monkeypatch):
    monkeypatch.delenv("HOME")
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: SimpleNamespace(pw_dir=str(default_folder.parents[1])))
    assert cache.directory() == default_folder


@pytest.mark.parametrize("home", [None, "", ".", "{}/file", "{}/absent"])
def test_with_no_home_calls_work_and_commands_say_what_to_set(home, default_folder, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)  # as for a container's user
    monkeypatch.delenv("HOME")
    if home is not None:
        monkeypatch.setenv("HOME", home.format(tmp_path))
    assert cache.read(build.obtain(SPEC).path)
    assert "Set RTC_ATTN_CACHE_DIR" in caplog.text
    for command in ("cache list", "cache clear", "compile --warm --arch sm_90a"):
        (line,) = run_command(*command.split(), status=1).splitlines()
        assert "needs a home" in line and "Set RTC_ATTN_CACHE_DIR" in line
    monkeypatch.setenv("RTC_ATTN_NO_COMPILE", "1")
    with pytest.raises(CompileError, match="Set RTC_ATTN_CACHE_DIR"):
        build.obtain(SPEC)
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]


TEMPORARY = """
import multiprocessing
from rtc_attn.jit import cache

def write():
    path = cache.write_temporary("name", b"code", {}).path
    print(path.parent, flush=True)
    return path

mine = write()
child = multiprocessing.get_context("fork").Process(target=write)
child.start()
child.join()
assert mine.exists()
"""


def test_temporary_entries_go_with_their_process():
    folders = run_python("-c", TEMPORARY).split()
    assert [os.path.exists(folder) for folder in folders] == [False, False]


def test_the_key_covers_the_headers_reached_and_no_others(tmp_path, compiles, monkeypatch):
    monkeypatch.setattr(sources, "ROOT", shutil.copytree(sources.ROOT, tmp_path / "sources"))

    def after_editing(name, old, new):
        text = (sources.ROOT / name).read_text()
        assert old in text
        (sources.ROOT / name).write_text(text.replace(old, new))
        return build.obtain(SPEC).code

    first = build.obtain(SPEC).code
    assert after_editing("attention/softmax.cuh", "#pragma once", "#error not reached") == first
    assert after_editing("base/types.cuh", "(a + b - 1) / b", "(a + b - 2) / b") != first
    assert len(compiles) == 2


def test_the_key_covers_the_compilers_version_and_the_target(monkeypatch):
    build.obtain(SPEC)
    assert build.cached(HelperSpec(TARGETS["sm_80"], SPEC.helper)) is None
    monkeypatch.setattr(needs_compiler(SPEC.target), "version", "NVRTC 99.0")
    assert build.cached(SPEC) is None


def test_no_compile_turns_a_miss_into_the_command_to_run(compiles, monkeypatch):
    monkeypatch.setenv("RTC_ATTN_NO_COMPILE", "1")
    with pytest.raises(CompileError, match="rtc-attn compile --warm --arch sm_90a"):
        build.obtain(SPEC)
    assert compiles == []


PAIR = [SPEC, HelperSpec(SPEC.target, PAGE_SLOTS_KERNEL)]


def test_missing_kernels_compile_side_by_side_to_the_same_code(monkeypatch):
    compiler, both = needs_compiler(SPEC.target), threading.Barrier(2, timeout=60)
    alone, compile_source = [build.build(spec).code for spec in PAIR], compiler.compile
    cache.clear()
    monkeypatch.setattr(compiler, "compile", lambda *args: (both.wait(), compile_source(*args))[1])
    assert [entry.code for entry in build.obtain_all(PAIR)] == alone
    monkeypatch.setenv("RTC_ATTN_NO_COMPILE", "1")
    assert [entry.code for entry in build.obtain_all(PAIR)] == alone


@pytest.mark.parametrize("broken", [0, 1])
def test_the_caller_gets_the_error_of_either_and_the_other_is_kept(monkeypatch, broken):
    bad = sources.Source("bad.cu", "int x = no_such_name;", {})
    monkeypatch.setattr(build, "source_of", lambda spec: bad if spec == PAIR[broken] else sources.source_of(spec))
    with pytest.raises(CompileError, match="no_such_name"):
        build.obtain_all(PAIR)
    assert build.cached(PAIR[1 - broken])


def test_with_no_thread_to_be_had_they_compile_in_turn(compiles, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert [entry.about["label"] for entry in build.obtain_all(PAIR)] == [spec.label for spec in PAIR]
    assert len(compiles) == 2


@pytest.mark.parametrize(("value", "is_on"), [("1", True), ("yes", True), ("", False), ("0", False), ("Off", False)])
def test_a_switch_follows_the_environment(monkeypatch, value, is_on):
    assert not is_switched_on("RTC_ATTN_CHECK")
    monkeypatch.setenv("RTC_ATTN_CHECK", value)
    assert is_switched_on("RTC_ATTN_CHECK") is is_on
