"""`import rtc_attn` is quick, because each name is loaded when it is first used. What cannot load says why."""

import json
import runpy
import sys

import pytest

import rtc_attn
from rtc_attn.runtime.gpu import import_cupy
from tests.support.commands import run_python

IMPORT = """
import json, sys, time
began = time.process_time()
import rtc_attn
print(json.dumps([time.process_time() - began, list(sys.modules), dir(rtc_attn)]))
"""


def test_importing_is_quick_and_loads_no_array_library():
    seconds, modules, names = zip(*(json.loads(run_python("-c", IMPORT)) for _ in range(3)), strict=True)
    assert min(seconds) < 0.3
    assert not {"torch", "cupy", "numpy", "ml_dtypes"} & set(modules[0])
    assert set(rtc_attn.__all__) <= set(names[0])


def test_all_names_together_load_neither_torch_nor_cupy():
    modules = run_python("-c", "from rtc_attn import *; import sys; print(*sys.modules)").split()
    assert not {"torch", "cupy"} & set(modules)


def test_a_name_is_what_it_says_and_is_looked_up_once():
    for name in rtc_attn.__all__:
        assert getattr(rtc_attn, name).__name__.removeprefix("rtc_attn.") == name
        assert name in vars(rtc_attn)
    with pytest.raises(AttributeError, match="'rtc_attn' has no attribute 'atention'"):
        _ = rtc_attn.atention


def test_a_user_whose_home_cupy_cannot_write_to_is_told_what_to_set(tmp_path, monkeypatch):
    (tmp_path / "cupy.py").write_text("raise PermissionError(13, 'Permission denied', '/home')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    with pytest.raises(rtc_attn.SetupError, match=r"'/home'.*Set CUPY_CACHE_DIR"):
        import_cupy()


@pytest.mark.parametrize("fault", ["HOME", "HOME/.cupy", "CUPY_CACHE_DIR"])
def test_a_file_where_cupy_wants_a_folder_is_one_line_of_info(tmp_path, monkeypatch, fault):
    pytest.importorskip("cupy")
    monkeypatch.delenv("CUPY_CACHE_DIR", raising=False)
    (tmp_path / ".cupy").touch()
    variables = {"HOME": tmp_path} if fault == "HOME/.cupy" else {fault: tmp_path / ".cupy"}
    lines = run_python("-m", "rtc_attn", "info", **variables).splitlines()
    assert any(str(tmp_path) in line and line.endswith("Set CUPY_CACHE_DIR to a folder that exists.") for line in lines)
    assert any(line.startswith("Cache") for line in lines)


def test_windows_is_told_what_it_needs(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(ImportError, match=r"runs on Linux.*WSL 2"):
        runpy.run_path(rtc_attn.__file__)


def test_the_package_runs_as_the_command():
    assert run_python("-m", "rtc_attn", "--version") == f"rtc-attn, version {rtc_attn.__version__}\n"
