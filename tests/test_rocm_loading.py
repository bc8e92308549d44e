"""Loading and launching on ROCm, against a stand-in for CuPy's ROCm build. No AMD GPU has run this path."""

import ctypes
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from rtc_attn import SetupError
from rtc_attn.launch.specs import serving_specs
from rtc_attn.launch.targets import TARGETS
from rtc_attn.runtime.gpu import CupyGpu
from tests.test_compile import BENCHMARKED, needs_compiler


class Function:
    """It takes no attributes: on ROCm, CuPy fails to set the shared-memory ones."""

    __slots__ = ()
    kernel = SimpleNamespace(ptr=0xF00)


@pytest.fixture
def rocm(monkeypatch):
    seen = SimpleNamespace(arch=b"gfx942:sramecc+:xnack-", paths=[], launches=[])

    def properties(index):
        sizes = {"major": 9, "minor": 4, "multiProcessorCount": 304, "totalGlobalMem": 192 << 30}
        return {"name": b"AMD Instinct MI300X", "gcnArchName": seen.arch, **sizes}

    def launch(*args):
        seen.launches.append((*args[:9], ctypes.c_void_p.from_address(args[9]).value))

    def module(path):
        seen.paths.append(Path(path))
        return SimpleNamespace(get_function=lambda name: Function())

    runtime = SimpleNamespace(is_hip=True, getDeviceCount=lambda: 1, getDeviceProperties=properties)
    cuda = SimpleNamespace(runtime=runtime, driver=SimpleNamespace(launchKernel=launch))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda, RawModule=module))
    monkeypatch.setitem(sys.modules, "cupy.cuda", cuda)
    return seen


def test_a_code_object_is_loaded_by_path_and_launched_on_wavefronts(rocm):
    needs_compiler(TARGETS["gfx942"])
    gpu = CupyGpu(0)
    spec = serving_specs(gpu.chip.target, BENCHMARKED[0])[0]
    gpu.launcher(spec, 304)(0xABC0, 0x5700)
    assert int.from_bytes(rocm.paths[0].read_bytes()[18:20], "little") == 224  # the ELF machine EM_AMDGPU
    assert rocm.launches == [(0xF00, 304, 1, 1, 64 * spec.warps, 1, 1, spec.shared_bytes, 0x5700, 0xABC0)]
    assert spec.shared_bytes <= 65536


def test_a_radeon_is_refused_with_the_supported_list(rocm):
    rocm.arch = b"gfx1100"
    with pytest.raises(SetupError, match=r"gfx1100\. It supports .*gfx942"):
        CupyGpu(0)
