"""The real CuPy wheel for ROCm, as far as the launch, against a mock of the HIP runtime. No AMD GPU has run this."""

import json
import re
import shutil

import pytest

from rtc_attn.core.targets import TARGETS
from tests.support import mock_rocm
from tests.support.commands import run_python
from tests.support.compiling import needs_compiler
from tests.support.installs import build_library, extra_wheel, link

# The mock's hipRTC compiles nothing, so every process is given this machine's.
PRELUDE = """
import numpy as np, ml_dtypes, rtc_attn, rtc_attn.jit.compilers as compilers
from pathlib import Path
compilers.find_hiprtc = lambda: Path({hiprtc!r})
try:
    exec({code!r})
except rtc_attn.SetupError as error:
    print("SetupError:", error)
"""

DECODE = """
import cupy, json
from rtc_attn.runtime.executable import LAUNCHED
from rtc_attn.runtime.gpu import current_gpu
LAUNCHED.set(specs := dict())
q, cache = (cupy.empty(shape, ml_dtypes.bfloat16) for shape in ((2, 32, 128), (8, 16, 8, 128)))
table, lengths = cupy.empty((2, 4), np.int32), cupy.empty(2, np.int32)
with cupy.cuda.Stream(non_blocking=True) as stream:
    out = rtc_attn.paged_attention(q, cache, cache, table, lengths)
assert (type(out), out.shape) == (cupy.ndarray, q.shape)
params = np.array([0xABC0])
current_gpu().launcher(next(iter(specs)))(304, params.ctypes.data, stream.ptr)
print(json.dumps([stream.ptr, [(spec.kernel, spec.warps, spec.shared_bytes) for spec in specs]]))
"""

APPEND_TENSORS = """
import torch
k, cache = (torch.Tensor(np.zeros(shape, np.float16)) for shape in ((4, 2, 64), (1, 16, 2, 64)))
rtc_attn.append_kv(k, k, cache, cache, slots=torch.Tensor(np.arange(4)))
"""

CAPTURE = """
from rtc_attn.runtime.gpu import current_gpu
stream = cupy.cuda.Stream(non_blocking=True)
before = current_gpu().capture_id(stream.ptr)
stream.begin_capture()
print(before, current_gpu().capture_id(stream.ptr))
try:
    current_gpu().capture_id(0xBAD)
except cupy.cuda.driver.CUDADriverError as error:
    print(error)
"""

SIGNALS = """
import cupy
from rtc_attn.runtime.gpu import current_gpu
gpu, stream = current_gpu(), cupy.cuda.Stream(non_blocking=True)
passed, before = gpu.signal_when_stream_passes(stream.ptr), gpu.is_capturing(stream.ptr)
stream.begin_capture()
destroyed = gpu.signal_when_graph_is_destroyed(stream.ptr)
print(before, gpu.is_capturing(stream.ptr), passed.is_set(), destroyed.is_set())
stream.synchronize()
print(passed.is_set(), destroyed.is_set())
"""

GRAPH_POOL = """
import cupy, gc
x, pool = cupy.empty((2, 64), np.int8), cupy.get_default_memory_pool()
with cupy.cuda.Stream(non_blocking=True) as stream:
    stream.begin_capture()
    row = rtc_attn.dequantize(x)[1]
    dropped = set(rtc_attn.dequantize(x).data.ptr for _ in range(3))
    later = cupy.empty((2, 64), np.float32)
    taken = len(dropped | set([row.base.data.ptr, later.data.ptr]))
    del x, later
    gc.collect()
    during = pool.used_bytes() // 512
    stream.synchronize()
    gc.collect()
    del row
    print(taken, during, pool.used_bytes())
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A folder for each thing that may be installed."""
    root = tmp_path_factory.mktemp("rocm").resolve()
    for path in extra_wheel("cupy").parent.glob("cupy*"):
        link(root / "cupy" / path.name, path)
    mock_rocm.install_rocm(root / "system", root / "system")
    mock_rocm.install_rocm(root / "pip/_rocm_sdk_core/lib", root / "pip/_rocm_sdk_libraries_gfx94X_dcgpu/lib")
    mock_rocm.install_torch(root / "torch")
    return root


@pytest.fixture
def run(root):
    hiprtc = str(needs_compiler(TARGETS["gfx942"]).path)

    def run(code, *wheels, system=root / "system", **variables):
        site = ":".join(str(root / name) for name in ("cupy", *wheels))
        program = PRELUDE.format(hiprtc=hiprtc, code=code)
        return run_python("-c", program, PYTHONPATH=site, LD_LIBRARY_PATH=system or "", **variables)

    return run


def test_a_call_loads_its_code_objects_and_launches_them_on_wavefronts(run):
    *launches, again, (stream, specs) = map(json.loads, run(DECODE).splitlines())
    assert launches[0]["kernel"] == "paged_decode"
    for launch, (kernel, warps, shared_bytes) in zip(launches, specs, strict=True):
        assert (launch["kernel"], launch["block"], launch["stream"]) == (kernel, [64 * warps, 1, 1], stream)
        assert launch["shared_bytes"] == shared_bytes <= 65536
    assert again == launches[0] | {"grid": [304, 1, 1], "first_word": 0xABC0}


def test_a_radeon_gets_warps_of_32_lanes(run):
    *launches, (_, specs) = map(json.loads, run(DECODE, MOCK_ARCH="gfx1100").splitlines())
    assert launches[0]["block"] == [32 * specs[0][1], 1, 1]


def test_an_older_radeon_is_refused_with_the_supported_list(run):
    assert re.match(r"SetupError: .*gfx1030\. It supports .*gfx942", run(DECODE, MOCK_ARCH="gfx1030"))


@pytest.mark.parametrize("imports", ["import cupy, torch", "import torch, cupy"])
def test_a_capture_is_asked_of_cupys_own_runtime_and_its_status_is_checked(run, imports):
    assert run(imports + CAPTURE, "torch") == f"None {1 << 40}\nhipErrorInvalidHandle: from the mock\n"


def test_the_runtime_signals_when_a_stream_has_passed_and_when_a_graph_is_destroyed(run):
    assert run(SIGNALS) == "False True False False\nTrue True\n"


def test_a_graph_reuses_a_dropped_result_and_keeps_it_from_other_arrays_until_it_is_destroyed(run):
    """It holds three blocks: the argument, the result of which a row is kept, and the one that is dropped."""
    assert run(GRAPH_POOL).splitlines()[-1] == "3 3 0"


def test_a_tensor_from_a_second_runtime_is_refused_with_both_paths(run, root):
    paths = f"{root}/torch/torch/lib/libamdhip64.so and CuPy uses {root}/system/libamdhip64.so.7"
    assert re.fullmatch(
        rf"SetupError: .*{paths}.*imported before CuPy\.\n", run(f"import cupy{APPEND_TENSORS}", "torch")
    )


def test_pytorch_for_cuda_beside_cupy_for_rocm_is_refused(run):
    output = run(f"import torch; torch.version.hip = None{APPEND_TENSORS}", "torch")
    assert output.startswith("SetupError: PyTorch is built for CUDA and CuPy for ROCm")


@pytest.mark.parametrize("has_system", [True, False])
@pytest.mark.parametrize("first", ["import torch", "from rtc_attn.runtime.gpu import current_gpu; current_gpu()"])
def test_tensors_are_launched_on_pytorchs_runtime_whether_it_or_rtc_attn_comes_first(run, root, first, has_system):
    output = run(first + APPEND_TENSORS, "torch", system=root / "system" if has_system else None)
    assert json.loads(output)["kernel"] == "append_kv"


INFO = "from cli import main; main(['info'])"
RUNTIMES = "print(len({line.split()[-1] for line in open('/proc/self/maps') if 'libamdhip64' in line}))"


@pytest.mark.parametrize(
    ("wheel", "runtime"), [("torch", "torch/lib/libamdhip64.so"), ("pip", "_rocm_sdk_core/lib/libamdhip64.so.7")]
)
def test_rocm_from_a_wheel_serves_with_none_on_the_system(run, root, wheel, runtime):
    output = run(INFO, wheel, system=None)
    assert f"HIP runtime      {root / wheel / runtime}\n" in output
    assert "Mock Instinct, gfx942, 304 CUs, 192 GiB" in output


def test_a_runtime_that_another_library_has_loaded_stays_the_only_one(run):
    load = "import ctypes, rtc_attn.runtime.gpu as gpu; ctypes.CDLL('libamdhip64.so.7'); gpu.current_gpu()"
    assert run(f"{load}; {RUNTIMES}", "torch") == "1\n"


def test_a_pytorch_for_rocm_6_does_not_keep_cupy_from_the_systems_7(run, root):
    for name in ("libamdhip64.so", "libhiprtc.so"):
        build_library(root / "older/torch/lib" / name, "", soname=f"{name}.6")
    assert run(f"from rtc_attn.runtime.gpu import current_gpu; current_gpu(); {RUNTIMES}", "older") == "1\n"


@pytest.mark.parametrize("library", ["libamdhip64.so.7", "librocfft.so.0", "libroctracer64.so.4"])
def test_a_missing_library_is_named_with_what_to_install(run, root, tmp_path, library):
    shutil.copytree(root / "system", tmp_path / "lib", ignore=shutil.ignore_patterns(library))
    (line,) = re.findall("^CuPy .*", run(INFO, system=tmp_path / "lib"), re.M)
    assert f"({library}: cannot open" in line and "ROCm 7 with rocFFT and ROCTracer" in line
    assert "pip install" not in line
