"""What we hand the CUDA driver, read by a stand-in that is compiled against NVIDIA's own cuda.h."""

import ctypes
import importlib
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from rtc_attn import SetupError
from rtc_attn.core.targets import TARGETS
from rtc_attn.core.views import Address
from rtc_attn.jit import build
from rtc_attn.jit.spec import HelperSpec
from rtc_attn.jit.structs import TensorMap
from rtc_attn.ops.mla_prolog.launch import PAGE_SLOTS_KERNEL
from rtc_attn.runtime import driver
from rtc_attn.runtime.gpu import CupyGpu, device_count, torch_gpu
from tests.support.backends import missing
from tests.support.commands import run_command
from tests.support.compiling import needs_compiler
from tests.support.installs import build_library

STAND_IN = r"""
#include <cuda.h>
#include <stdio.h>
#include <string.h>
char seen[200];
int version, has_context;

CUresult cuDriverGetVersion(int* found) {
  *found = version;
  return version ? CUDA_SUCCESS : CUDA_ERROR_STUB_LIBRARY;
}

CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                                   const CUgraphNode** nodes, size_t* count) {
  if (!has_context) return CUDA_ERROR_INVALID_CONTEXT;
  if (stream == (CUstream)0xBAD) return CUDA_ERROR_INVALID_HANDLE;
  *status = stream == CU_STREAM_PER_THREAD ? CU_STREAM_CAPTURE_STATUS_NONE : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  *id = (size_t)stream + 1;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction f, void** params, void** extra) {
  const CUlaunchAttribute* a = c->attrs;
  int dependent = c->numAttrs == 1 && a->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                  a->value.programmaticStreamSerializationAllowed == 1;
  sprintf(seen, "%u,%u,%u %u,%u,%u %u %p %p %p %d", c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY,
          c->blockDimZ, c->sharedMemBytes, c->hStream, f, params[0], dependent && !extra);
  return c->gridDimX ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* size, const cuuint64_t* stride, const cuuint32_t* box,
                                const cuuint32_t* step, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion lines, CUtensorMapFloatOOBfill fill) {
  int bytes = type == CU_TENSOR_MAP_DATA_TYPE_UINT8 ? 1 : type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2 : 0;
  int as_meant = (size_t)map % _Alignof(CUtensorMap) == 0 && interleave == CU_TENSOR_MAP_INTERLEAVE_NONE &&
                 swizzle == CU_TENSOR_MAP_SWIZZLE_128B && lines == CU_TENSOR_MAP_L2_PROMOTION_L2_128B &&
                 fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
  memset(map, 0, sizeof *map);
  sprintf((char*)map, "%zu %d %u %p %lu %lu %u %u %d", sizeof *map, bytes, rank, address, size[3], stride[2], box[1],
          step[3], as_meant);
  return address ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    headers = [path for folder in sys.path for path in Path(folder).glob("nvidia/*/include/cuda.h")]
    if not headers:
        missing("needs the headers of a CUDA extra")
    path = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    return ctypes.CDLL(build_library(path, STAND_IN, f"-I{headers[0].parent}", soname="stand_in"))


def set_variable(library, name, value):
    ctypes.c_int.in_dll(library, name).value = value


@pytest.fixture(autouse=True)
def _no_real_driver(library, monkeypatch):
    pytest.importorskip("cupy")
    monkeypatch.setattr(driver, "_function", library.__getitem__)
    monkeypatch.setattr("cupy.cuda.driver.CUDADriverError", LookupError)  # CuPy's asks the driver for a message
    set_variable(library, "version", 13000)
    set_variable(library, "has_context", 0)


@pytest.fixture
def chip(library, monkeypatch):
    """CuPy's view of one Hopper GPU, with the files that were loaded and the plain launches."""
    properties = {"name": b"H100", "major": 9, "minor": 0, "multiProcessorCount": 132, "totalGlobalMem": 80 << 30}
    seen = SimpleNamespace(properties=properties, paths=[], plain_launches=[])

    def module(path):
        seen.paths.append(path)
        return SimpleNamespace(get_function=lambda name: SimpleNamespace(kernel=SimpleNamespace(ptr=0xF0)))

    monkeypatch.setattr("cupy.cuda.runtime.getDeviceCount", lambda: 1)
    monkeypatch.setattr("cupy.cuda.runtime.getDeviceProperties", lambda index: properties)
    monkeypatch.setattr("cupy.cuda.runtime.getDevice", lambda: 0)
    monkeypatch.setattr("cupy.cuda.runtime.setDevice", lambda index: set_variable(library, "has_context", 1))
    monkeypatch.setattr("cupy.cuda.driver.launchKernel", lambda *arguments: seen.plain_launches.append(arguments))
    monkeypatch.setattr("cupy.RawModule", module)
    monkeypatch.setattr(importlib.import_module("cli.info"), "gpu", CupyGpu)
    monkeypatch.delenv("RTC_ATTN_WARP_LEVEL", raising=False)
    monkeypatch.delenv("RTC_ATTN_NO_PDL", raising=False)
    seen.compiler = needs_compiler(TARGETS["sm_90a"])
    return seen


def test_a_pdl_launch_keeps_all_64_bits_of_its_pointers(library):
    driver.pdl_launcher(0x7F00000000F0, 256, 200_000)(132, 0x7F00000000A0, 0x7F0000000050)
    seen = ctypes.string_at(library.seen).decode()
    assert seen == "132,1,1 256,1,1 200000 0x7f0000000050 0x7f00000000f0 0x7f00000000a0 1"


def test_a_launch_that_fails_raises():
    with pytest.raises(LookupError, match="1"):
        driver.pdl_launcher(0xF0, 256, 0)(0, 0xA0, 0)


@pytest.mark.parametrize("itemsize", [1, 2])
def test_a_tensor_map_has_the_drivers_constants(itemsize):
    layout = TensorMap(Address("k"), itemsize, (128, 8, 16, 2**31), (256, 2048, 2**35), (128 // itemsize, 8, 1, 1))
    encoded = driver.encode_map.__wrapped__(layout, 0x7F0000000100)
    assert encoded.rstrip(b"\0").decode() == f"{len(encoded)} {itemsize} 4 0x7f0000000100 {2**31} {2**35} 8 1 1"


def test_a_tensor_map_that_is_refused_raises():
    layout = TensorMap(Address("k"), 2, (128, 8, 16, 4), (256, 2048, 32768), (64, 8, 1, 1))
    with pytest.raises(LookupError, match="1"):
        driver.encode_map.__wrapped__(layout, 0)


@pytest.mark.parametrize(("stream", "expected"), [(0, None), (2, None), (0x7F0000000050, 0x7F0000000051)])
def test_a_thread_with_no_context_yet_learns_of_a_capture(chip, stream, expected):
    assert CupyGpu(0).capture_id(stream) == expected


def test_a_bad_stream_is_not_taken_for_one_that_captures_nothing(chip):
    with pytest.raises(LookupError, match="400"):
        CupyGpu(0).capture_id(0xBAD)


@pytest.mark.parametrize("major", [9, 10, 12])
@pytest.mark.parametrize(
    ("version", "switch", "is_dependent"),
    [(13000, "1", False), (13000, "0", True), (12020, "", False), (12030, "", True)],
)
def test_pdl_follows_the_switch_and_the_driver_with_the_same_binary(
    chip, library, monkeypatch, major, version, switch, is_dependent
):
    def launch():
        gpu = CupyGpu(0)
        gpu.launcher(HelperSpec(gpu.chip.target, PAGE_SLOTS_KERNEL))(7, 0xA0, 0x50)

    chip.properties["major"] = major
    launch()
    assert chip.plain_launches == []

    set_variable(library, "version", version)
    monkeypatch.setattr("rtc_attn.runtime.gpu.nvrtc", lambda: SimpleNamespace(version="", path="", release=(12, 9)))
    monkeypatch.setenv("RTC_ATTN_NO_PDL", switch)
    monkeypatch.setenv("RTC_ATTN_NO_COMPILE", "1")
    launch()
    assert [launch[:2] for launch in chip.plain_launches] == ([] if is_dependent else [(0xF0, 7)])
    assert chip.paths[0] == chip.paths[1]


def test_an_nvrtc_of_a_later_major_version_than_the_driver_is_refused(chip, library):
    major = chip.compiler.release[0]
    set_variable(library, "version", major * 1000)  # an earlier minor version will do
    assert CupyGpu(0).name == "H100"
    set_variable(library, "version", (major - 1) * 1000 + 80)
    with pytest.raises(SetupError, match=rf"libnvrtc.* is for CUDA {major}, .* only CUDA {major - 1}\.8\. .*cuda12"):
        CupyGpu(0)


def test_an_older_driver_does_not_stop_a_build_for_another_machine(chip, library, empty_cache):
    set_variable(library, "version", 11080)
    assert build.obtain(HelperSpec(TARGETS["sm_80"], PAGE_SLOTS_KERNEL)).about["compiler"] == chip.compiler.version


def test_a_cupy_of_a_later_major_version_than_the_driver_is_named(library, monkeypatch):
    def refuse():
        raise RuntimeError("cudaErrorInsufficientDriver")

    monkeypatch.setattr("cupy.cuda.runtime.getDeviceCount", refuse)
    monkeypatch.setattr("cupy.cuda.driver.get_build_version", lambda: 13020)
    set_variable(library, "version", 12040)
    with pytest.raises(SetupError, match=r"CuPy is for CUDA 13, .* only CUDA 12\.4\. .*cuda12"):
        device_count()


def test_pytorch_for_rocm_beside_cupy_for_cuda_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(version=SimpleNamespace(hip="7.0")))
    with pytest.raises(SetupError, match="PyTorch is built for ROCm and CuPy for CUDA"):
        torch_gpu.__wrapped__(0)


def test_info_shows_the_driver_and_the_compilers_path(chip, library):
    set_variable(library, "version", 13010)
    output = run_command("info")
    assert "NVIDIA driver    supports CUDA 13.1\n" in output
    assert "H100, sm_90a, 132 SMs, 80 GiB, PDL on\n" in output
    assert f"NVIDIA compiler  {chip.compiler.version}, {chip.compiler.path}\n" in output


def test_the_toolkits_stub_is_no_driver(library):
    set_variable(library, "version", 0)
    assert driver.cuda_release() is None
