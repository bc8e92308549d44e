"""The places that a test runs: the NumPy reference, the emulator as some chip, and a GPU from CuPy or PyTorch."""

import functools
import importlib
import os
import re

import numpy as np
import pytest

from rtc_attn import SetupError
from rtc_attn.core.targets import TARGETS, Chip
from rtc_attn.core.views import dense_strides
from rtc_attn.runtime.gpu import current_gpu
from tests.support import emulator
from tests.support.oracle import BF16

ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "torch")]
LACKS_BF16 = re.compile(r"has the dtype bf16, which \S+ cannot multiply")
WITH_KERNELS = ["emulated-sm_90a", "emulated-gfx942", *ON_GPU]
only_cupy = pytest.mark.parametrize("gpu", ON_GPU[:1], indirect=True)
OTHER_KINDS = ["sm_75", "gfx1100", "gfx1201", "gfx950"]  # of chip, which the `backend` fixture leaves out


def missing(reason):
    """Skip for lack of a compiler or library. CI installs them all, so there it fails."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def needs_module(name):
    try:
        return importlib.import_module(name)
    except ImportError as error:
        missing(str(error))


@functools.cache
def why_no_gpu():
    try:
        current_gpu()
    except SetupError as error:
        return str(error)


def span(x):
    """The bytes from an array's first element to its last."""
    size = sum((n - 1) * stride for n, stride in zip(x.shape, x.strides, strict=True)) + x.itemsize if x.size else 0
    first = x[(*(slice(1),) * x.ndim, ...)].reshape(-1).view(np.uint8)
    return np.lib.stride_tricks.as_strided(first, (size,), (1,))


class Backend:
    """Copies keep the strides, the bytes between elements and the misalignment of the original."""

    has_kernels = True

    def put(self, x):
        if isinstance(x, tuple):
            return tuple(map(self.put, x))
        if not isinstance(x, np.ndarray):
            return x
        if min(x.strides, default=0) < 0:
            return self.put_backwards(x)
        data, start = span(x), x.ctypes.data % 16
        memory = self.allocate(start + data.size)
        self.write(memory, start, data)
        return self.view(memory, start, x.shape, x.strides, x.dtype)

    def put_backwards(self, x):
        flip = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in x.strides)
        return self.put(x[flip])[flip]

    def dense_view(self, memory, start, shape):
        """Of bf16."""
        return self.view(memory, start, shape, dense_strides(shape, 2), BF16)

    def call(self, function, *args, **kwargs):
        """Call with copies of NumPy arrays, and return NumPy arrays."""
        result = function(*map(self.put, args), **{name: self.put(x) for name, x in kwargs.items()})
        if isinstance(result, tuple):
            return tuple(x if isinstance(x, float | None) else self.get(x) for x in result)
        return self.get(result)


class Reference(Backend):
    has_kernels = False

    def allocate(self, size):
        return emulator.guarded_bytes(size)

    def write(self, memory, start, data):
        memory[start : start + data.size] = data

    def view(self, memory, start, shape, strides, dtype):
        return np.ndarray(shape, dtype, memory, start, strides) if 0 not in shape else np.empty(shape, dtype)

    def get(self, x):
        assert type(x) is np.ndarray
        return x.copy()


class Emulated(Reference):
    has_kernels = True

    def __init__(self, target, num_sms=None):
        """With `num_sms` it is a new device, for which no call has been prepared yet."""
        if emulator.COMPILER is None:
            missing("the emulator needs g++")
        self.gpu = emulator.GPUS[list(TARGETS).index(target)]
        if num_sms:
            self.gpu = emulator.EmulatedGpu(len(emulator.GPUS), TARGETS[target])
            self.gpu.chip = Chip(TARGETS[target], num_sms)
            emulator.GPUS.append(self.gpu)

    def specs_launched(self, function, *args, **keywords):
        before = len(self.gpu.launched)
        function(*args, **keywords)
        return [spec for spec, _ in self.gpu.launched[before:]]

    def view(self, *layout):
        return emulator.DeviceArray(super().view(*layout), self.gpu.index)

    def get(self, x):
        return x.values.copy()


class Cupy(Backend):
    def __init__(self):
        self.cupy, self.gpu = pytest.importorskip("cupy"), current_gpu()

    def allocate(self, size):
        return self.cupy.empty(max(size, 1), np.uint8)

    def write(self, memory, start, data):
        memory[start : start + data.size].set(np.ascontiguousarray(data))

    def view(self, memory, start, shape, strides, dtype):
        return self.cupy.ndarray(shape, f"u{dtype.itemsize}", memory.data + start, strides).view(dtype)

    def get(self, x):
        assert isinstance(x, self.cupy.ndarray)
        return x.view(f"u{x.itemsize}").get().view(x.dtype)


class Torch(Backend):
    def __init__(self, device="cuda"):
        self.torch, self.device, self.has_kernels = pytest.importorskip("torch"), device, device == "cuda"
        if self.has_kernels:
            if not self.torch.cuda.is_available():
                pytest.skip("this PyTorch build cannot use the GPU")
            self.gpu = current_gpu()

    def put_backwards(self, x):
        pytest.skip("PyTorch has no negative strides")

    def allocate(self, size):
        return self.torch.empty(-(-size // 16) * 16 + 16, dtype=self.torch.uint8, device=self.device)

    def write(self, memory, start, data):
        memory[start : start + data.size] = self.torch.from_numpy(data.copy())

    def view(self, memory, start, shape, strides, dtype):
        typed = memory.view(getattr(self.torch, dtype.name))
        return typed.as_strided(shape, [stride // dtype.itemsize for stride in strides], start // dtype.itemsize)

    def get(self, x):
        assert x.device.type == self.device
        bits = x.view(getattr(self.torch, f"int{8 * x.itemsize}")).cpu().numpy().copy()
        return bits.view(np.dtype(str(x.dtype).removeprefix("torch.")))


def make_backend(name):
    if name in ("cupy", "torch"):
        if why_no_gpu():
            pytest.skip(why_no_gpu())
        return Cupy() if name == "cupy" else Torch()
    return Reference() if name == "reference" else Emulated(name.removeprefix("emulated-"))


def on_backends(unemulated, **emulated):
    """Parameters (back end, *case): all of `unemulated` for the reference and the GPU, and a list for each chip."""
    cases = [("reference", *case) for case in unemulated]
    cases += [pytest.param(*gpu.values, *case, marks=gpu.marks) for gpu in ON_GPU for case in unemulated]
    return cases + [(f"emulated-{target}", *case) for target, listed in emulated.items() for case in listed]


def backend_fixture(names, make=make_backend):
    """A fixture that runs a test on each of these back ends."""
    return pytest.fixture(params=names)(lambda request: make(request.param))
