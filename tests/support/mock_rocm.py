"""A mock ROCm 7 for the real `cupy-rocm-7-0` wheel, laid out as the system, pip or PyTorch would install it."""

import functools
import re
import subprocess
import sysconfig
from pathlib import Path

from tests.support.installs import build_library, extra_wheel

RUNTIME = Path(__file__).with_name("mock_hip.c").read_text()
NOT_SUPPORTED = 801

# All that rtc-attn asks of PyTorch in a call whose arrays are all given. Its extension module links to the runtime.
TORCH = """
import types
from torch import _C

version = types.SimpleNamespace(hip="7.0")
autograd = types.SimpleNamespace(forward_ad=types.SimpleNamespace(_current_level=-1))
cuda = types.SimpleNamespace(current_stream=lambda device: types.SimpleNamespace(cuda_stream=0))

class Dtype(str):
    is_floating_point = False

class Tensor:
    requires_grad, is_cuda = False, True

    def __init__(self, array):
        self.dtype, self.shape = Dtype(array.dtype.name), array.shape
        self.data_ptr, self.get_device = lambda: array.ctypes.data, lambda: 0
        self.stride = lambda: tuple(stride // array.itemsize for stride in array.strides)
"""
TORCH_EXTENSION = """
#include <Python.h>
int hipGetDevice(int*);
void* uses_the_runtime = hipGetDevice;
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C"};
PyMODINIT_FUNC PyInit__C(void) { return PyModule_Create(&module); }
"""


@functools.cache
def _linked_symbols():
    """The version of each function that CuPy's modules link to."""
    modules = [path for name in ("cupy", "cupy_backends") for path in extra_wheel(name).rglob("*.so")]
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *modules], text=True)
    return dict(re.findall(r"U (\w+)@+(\S+)", listing))


def install_rocm(core, math, has_versions=True):
    """rocFFT goes to one folder, and the other libraries to another. PyTorch's file names have no versions."""

    def generate(folder, soname, family, source=""):
        symbols = {name: version for name, version in _linked_symbols().items() if version.startswith(f"{family}_")}
        source += "".join(
            f"int {name}() {{ return {NOT_SUPPORTED}; }}" for name in symbols if f" {name}(" not in source
        )
        folder.mkdir(parents=True, exist_ok=True)
        script = folder / "versions.map"
        script.write_text("".join(f"{version} {{}};" for version in {family, *symbols.values()}))
        path = folder / (soname if has_versions else soname.rpartition(".")[0])
        build_library(path, source, f"-Wl,--version-script={script}", soname=soname)

    generate(core, "libamdhip64.so.7", "hip", RUNTIME)
    generate(core, "libhiprtc.so.7", "hiprtc")
    generate(core, "libroctracer64.so.4", "ROCTRACER")
    generate(math, "librocfft.so.0", "rocfft")


def install_torch(site):
    """As in the real wheel, the extension asks for the bundled runtime by a file name that is not its soname."""
    package = site / "torch"
    install_rocm(package / "lib", package / "lib", has_versions=False)
    (package / "__init__.py").write_text(TORCH)
    by_file_name = build_library(site / "link" / "libamdhip64.so", "void hipGetDevice() {}")
    flags = f"-I{sysconfig.get_path('include')}", by_file_name, "-Wl,-rpath,$ORIGIN/lib,--disable-new-dtags"
    build_library(package / "_C.so", TORCH_EXTENSION, *flags)
