"""Which compiler is used, among several, and whatever the process has imported."""

import ctypes
import json
import shutil
import sys

import pytest

from rtc_attn import SetupError
from rtc_attn.core.targets import TARGETS
from rtc_attn.jit import toolkits
from rtc_attn.jit.compiler_api import compile_text
from rtc_attn.jit.compilers import Nvrtc
from tests.support.commands import run_python
from tests.support.compiling import needs_compiler
from tests.support.installs import build_library, extra_wheel, link, pretend_installed

CU12, CU13 = "site/nvidia/cuda_nvrtc/lib", "site/nvidia/cu13/lib"
VARIABLES = ("CONDA_PREFIX", "CUDA_PATH", "CUDA_HOME", "ROCM_PATH", "ROCM_HOME", "LD_LIBRARY_PATH")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """An empty machine, with the folders site, conda/lib and system/lib. Its name is no glob pattern."""
    root = tmp_path / "a [b]"
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CONDA_PREFIX", str(root / "conda"))
    monkeypatch.setattr(sys, "path", [str(root / "site"), *(path for path in sys.path if "-packages" not in path)])
    monkeypatch.setattr(toolkits, "_SYSTEM_FOLDERS", [f"{tmp_path}/*/system/lib"])
    return root


def put(path, content=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)


def put_nvrtc(folder, release):
    put(folder / f"libnvrtc.so.{'11.2' if release.startswith('11') else release[:2]}")
    put(folder / f"libnvrtc-builtins.so.{release}")


@pytest.mark.parametrize(
    ("cupy", "installed", "expected"),
    [
        ("cupy-cuda13x", {CU13: "13.0", CU12: "12.8"}, CU13),
        ("cupy-cuda12x", {CU13: "13.0", CU12: "12.8"}, CU12),
        ("cupy", {CU13: "13.0", CU12: "12.8"}, CU13),
        ("cupy-cuda13x", {CU13: "13.0", "system/lib": "13.5"}, CU13),
        ("cupy-cuda13x", {CU12: "12.8", "system/lib": "13.0"}, "system/lib"),
        ("cupy-cuda13x", {CU12: "12.8"}, CU12),
        ("cupy-cuda12x", {CU12: "12.1", "system/lib": "12.10"}, "system/lib"),
        ("cupy", {CU12: "11.8", "conda/lib": "12.6", "system/lib": "13.0"}, "conda/lib"),
    ],
)
def test_which_nvrtc_is_chosen(machine, cupy, installed, expected):
    pretend_installed(machine / "site", cupy)
    for folder, release in installed.items():
        put_nvrtc(machine / folder, release)
    files = toolkits.find_nvrtc()
    assert files.library.parent == files.builtins.parent == machine / expected
    assert toolkits.dotted(files.release) == installed[expected]


@pytest.mark.parametrize(
    ("variable", "folder"), [("CUDA_PATH", "lib64"), ("CUDA_HOME", "lib"), ("LD_LIBRARY_PATH", "")]
)
def test_a_toolkit_that_the_user_names_comes_before_the_systems(machine, monkeypatch, variable, folder):
    put_nvrtc(machine / "system/lib", "13.0")
    put_nvrtc(machine / "mine" / folder, "13.0")
    monkeypatch.setenv(variable, str(machine / "mine"))
    assert toolkits.find_nvrtc().library.parent == machine / "mine" / folder


@pytest.mark.parametrize("release", ["11.8", "12.3"])
def test_an_nvrtc_below_the_floor_is_refused_with_its_path(machine, release):
    put_nvrtc(machine / CU12, release)
    with pytest.raises(SetupError, match=rf"cuda_nvrtc/lib/libnvrtc.* is NVRTC {release}, .* needs 12\.4 or later"):
        Nvrtc()


def test_a_missing_or_damaged_nvrtc_is_a_setup_error(machine):
    with pytest.raises(SetupError, match=r"NVRTC is missing.*cuda13"):
        Nvrtc()
    put_nvrtc(machine / CU13, "13.0")
    with pytest.raises(SetupError, match=r"NVRTC does not load .*cu13/lib/libnvrtc"):
        Nvrtc()


# Like the wheel of NVRTC 13.0, it has no run path and asks for its built-ins by name.
WITHOUT_RUN_PATH = """
#include <dlfcn.h>
int nvrtcVersion(int* major, int* minor) {
  *major = 99, *minor = 0;
  return !dlopen("libnvrtc-builtins.so.99.0", RTLD_NOW);
}
"""


def test_nvrtc_gets_the_builtins_that_lie_beside_it(machine):
    build_library(machine / CU13 / "libnvrtc.so.99", WITHOUT_RUN_PATH, "-ldl")
    build_library(machine / CU13 / "libnvrtc-builtins.so.99.0", "")
    assert Nvrtc().version == "NVRTC 99.0"


@pytest.mark.parametrize("failing", ["CreateProgram", "GetProgramLogSize", "GetCUBINSize", "GetCUBIN"])
def test_no_code_comes_of_a_compiler_call_that_failed(tmp_path, failing):
    names = "CreateProgram CompileProgram GetProgramLogSize GetProgramLog GetCUBINSize GetCUBIN DestroyProgram"
    source = ""
    for name in names.split():
        body = "*size = 1;" if name.endswith("Size") else ""
        source += f"int nvrtc{name}(void* program, long* size) {{ {body} return {name == failing:d}; }}"
    library = ctypes.CDLL(build_library(tmp_path / f"lib{failing}.so", source))
    assert compile_text(library, "nvrtc", "k.cu", "", {}, []) == (None, f"nvrtc{failing} gave error 1")


# PyTorch loads its NVRTC, with the built-ins, for the whole process to see.
BUILD = """
import ctypes, hashlib, json, sys
for path in sys.argv[2:]:
    ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
from rtc_attn.jit.spec import HelperSpec
from rtc_attn.core.targets import TARGETS
from rtc_attn.jit import build
from rtc_attn.ops.merge_states import MERGE_STATES_KERNEL
entry = build.build(HelperSpec(TARGETS[sys.argv[1]], MERGE_STATES_KERNEL))
print(json.dumps([entry.about["compiler"], entry.path.name, hashlib.sha256(entry.code).hexdigest()]))
"""


@pytest.mark.parametrize("cupy", ["cupy-cuda12x", "cupy-cuda13x"])
def test_real_wheels_give_the_same_key_and_code_whichever_nvrtc_was_loaded_first(tmp_path, empty_cache, cupy):
    ours = needs_compiler(TARGETS["sm_90a"])
    if ours.release[0] != 13:
        pytest.skip("needs the cuda13 extra")
    link(tmp_path / CU12, extra_wheel("nvidia/cuda_nvrtc/lib"))
    pretend_installed(tmp_path / "site", cupy)
    other = tmp_path / CU12 if cupy == "cupy-cuda13x" else ours.path.parent
    loaded = [*other.glob("libnvrtc.so.*"), *other.glob("libnvrtc-builtins.so.*")]
    warmed, served = (
        json.loads(run_python("-c", BUILD, "sm_90a", *paths, PYTHONPATH=tmp_path / "site")) for paths in ([], loaded)
    )
    assert warmed == served
    assert warmed[0] == (ours.version if cupy == "cupy-cuda13x" else "NVRTC 12.4")


def put_hiprtc(folder, major):
    put(folder / ("libhiprtc.so" if "torch" in folder.parts else f"libhiprtc.so.{major}"), f"libhiprtc.so.{major}\0")


@pytest.mark.parametrize(
    ("installed", "expected"),
    [
        ({"site/torch/lib": 7}, "site/torch/lib"),
        ({"site/_rocm_sdk_core/lib": 7}, "site/_rocm_sdk_core/lib"),
        ({"site/torch/lib": 7, "system/lib": 7}, "site/torch/lib"),
        ({"site/torch/lib": 6, "system/lib": 7}, "system/lib"),
        ({"conda/lib": 6, "system/lib": 7}, "system/lib"),
        ({"conda/lib": 6, "system/lib": 5}, "conda/lib"),
        ({"named/lib": 6, "site/torch/lib": 7, "system/lib": 7}, "named/lib"),
    ],
)
def test_which_hiprtc_is_chosen(machine, monkeypatch, installed, expected):
    monkeypatch.setenv("ROCM_PATH", str(machine / "named"))
    for folder, major in installed.items():
        put_hiprtc(machine / folder, major)
    assert toolkits.find_hiprtc().parent == machine / expected


def test_a_broken_link_is_no_hiprtc(machine):
    link(machine / "system/lib/libhiprtc.so", "libhiprtc.so.7")
    with pytest.raises(SetupError, match="hipRTC is missing"):
        toolkits.find_hiprtc()


def test_a_real_hiprtc_compiles_from_pytorchs_folder_where_no_file_is_named_by_its_soname(tmp_path, empty_cache):
    real, bundle = needs_compiler(TARGETS["gfx942"]).path, tmp_path / "torch/lib"
    for path in real.parent.iterdir():
        if not path.name.startswith(("libhiprtc", "libamd_comgr")):
            link(bundle / path.name, path)
    link(bundle / "libamd_comgr.so", next(real.parent.glob("libamd_comgr.so*")))
    shutil.copy(real, bundle / "libhiprtc.so")
    unset = dict.fromkeys(VARIABLES, "")
    compiler, *_ = json.loads(run_python("-c", BUILD, "gfx942", PYTHONPATH=tmp_path, **unset))
    assert compiler.startswith("hipRTC") and "." not in compiler  # a hash, for want of a version in the file's name
