"""A GPU made of C++ fibers, so that the real kernel source runs through the real launcher without one.

Only `target/*/instructions.cuh` is replaced. Speed, hardware rounding and memory fences are not modelled, and a race
shows only if the one order that runtime/scheduler.cpp picks runs into it.
"""

import ctypes
import functools
import hashlib
import json
import mmap
import os
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

from rtc_attn.core.targets import TARGETS, Chip, Vendor
from rtc_attn.jit.sources import source_of
from rtc_attn.runtime import arrays
from tests.support import ROOT
from tests.support.emulator import sanitizer, tensor_map

HERE = Path(__file__).parent
BUILDS = ROOT / "build" / "emulator"
COMPILER = shutil.which(os.environ.get("CXX", "g++"))
FLAGS = ["-std=c++17", "-fPIC", "-shared", "-fno-strict-aliasing", "-fno-plt", "-Wno-psabi", "-Wl,-Bsymbolic"]
KERNEL_FLAGS = ["-O1", "-ffp-contract=off", "-fsanitize=alignment"]
KERNEL_FLAGS += ["-fsanitize-undefined-trap-on-error"] * (not sanitizer.IS_ON)
# The suite builds a thousand kernels. What these flags turn off takes 40% of that time, and makes no kernel faster.
SLOW_PASSES = """tree-pta ivopts tree-dominator-opts dse tree-dse ipa-modref ipa-pure-const forward-propagate tree-sink
cprop-registers move-loop-invariants if-conversion if-conversion2 tree-bit-ccp tree-slsr tree-reassoc exceptions"""
KERNEL_FLAGS += [*(f"-fno-{name}" for name in SLOW_PASSES.split()), "-fira-region=one", "-fira-algorithm=priority"]
KERNEL_FLAGS += ["-pipe", "-nodefaultlibs", "-lm", "-lgcc"] * (not sanitizer.IS_ON)  # the runtime loads libstdc++
RUNTIME_FLAGS = ["-O3", "-march=native", "-fno-semantic-interposition", "-fno-math-errno"]
FIBER_FLAGS = ["-U_FORTIFY_SOURCE", "-fcf-protection=none"]  # both object to switching stacks
NUM_SMS = 3
_LAUNCHING = threading.Lock()


class KernelFault(RuntimeError):
    pass


def guarded_bytes(size, alignment=16):
    """Bytes of 0xff, which read as NaN, that end at an unreadable page and start within a page of another."""
    padded = -(-size // alignment) * alignment
    pages = -(-padded // mmap.PAGESIZE)
    try:
        mapping = mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"{size} bytes: {error}") from error
    memory = np.frombuffer(mapping, np.uint8)
    for page in (0, pages + 1):
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = (pages + 1) * mmap.PAGESIZE - padded
    data = memory[start : start + size]
    if sanitizer.IS_ON:
        sanitizer.allow_when_freed(mapping, memory)
        sanitizer.forbid(memory[mmap.PAGESIZE : start])
        sanitizer.forbid(memory[start + size : start + padded])
    data[: 1 << 26] = 0xFF  # beyond that, untouched pages cost nothing
    return data


def on_allocation(monkeypatch, action):
    """`action` gets each new block of guarded bytes before its user does."""
    allocate = guarded_bytes

    def noted(*arguments):
        action(memory := allocate(*arguments))
        return memory

    monkeypatch.setitem(globals(), "guarded_bytes", noted)


def _build(mains, files, flags):
    """Compile, or reuse the library that the same text gave before."""
    flags = [*flags, *sanitizer.FLAGS]
    key = hashlib.sha256(json.dumps([files, flags]).encode()).hexdigest()[:32]
    library = BUILDS / f"{key}.so"
    if not library.exists():
        BUILDS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILDS) as folder:
            for name, text in files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_text(text)
            command = [COMPILER, "-I.", "-x", "c++", *mains, *flags, "-o", "out.so"]
            unsanitized = os.environ | {"LD_PRELOAD": ""}
            done = subprocess.run(command, cwd=folder, env=unsanitized, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr[:4000]
            os.replace(Path(folder, "out.so"), library)
    return str(library)


def _read(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in sorted(folder.rglob("*.*"))}


@functools.cache
def _runtime():
    files = {f"runtime/{name}": text for name, text in _read(HERE / "runtime").items()}
    files["include/emulator.h"] = (HERE / "include/emulator.h").read_text()
    # What "native" means here, so that a library built for another processor is not reused.
    files["native.txt"] = subprocess.check_output([COMPILER, "-march=native", "-dM", "-E", "-"], input="", text=True)
    mains = [name for name in files if name.endswith(".cpp")]
    launch = ctypes.CDLL(_build(mains, files, [*FLAGS, *RUNTIME_FLAGS, *FIBER_FLAGS]), ctypes.RTLD_GLOBAL).launch
    pointer, integer = ctypes.c_void_p, ctypes.c_int
    launch.argtypes = [pointer, pointer, integer, ctypes.c_uint, integer, integer, pointer, ctypes.c_uint]
    launch.restype = ctypes.c_char_p
    return launch


def build(source, target):
    files = {**source.headers, **_read(HERE / "include"), source.name: '#include "emulator.h"\n' + source.text}
    flags = [*FLAGS, *KERNEL_FLAGS, "-fno-gnu-unique", f"-DFLUSHES_SUBNORMALS={target.name == 'gfx90a':d}"]
    return _build([source.name], files, flags)


def load(source, target):
    """A function that launches `source` with (params address, blocks, warps, shared bytes)."""
    launch, library = _runtime(), ctypes.CDLL(build(source, target))
    entry, params_bytes = library.entry, ctypes.c_int.in_dll(library, "params_bytes").value

    def run(params, blocks, warps, shared_bytes):
        shared = guarded_bytes(shared_bytes, 128 if target.vendor is Vendor.amd else 1024)
        with _LAUNCHING:
            fault = launch(
                entry, params, params_bytes, blocks, warps, target.warp_size, shared.ctypes.data, shared_bytes
            )
        if fault:
            raise KernelFault(f"{source.name}: {fault.decode()}")

    return run


@functools.cache
def _kernel(spec):
    return load(source_of(spec), spec.target)


class Current(threading.local):
    """Each thread has its own current device, as with a real driver."""

    index = 0


class Signal(threading.Event):
    """The test sets it."""

    def recycle(self):
        pass


class EmulatedGpu:
    current = Current()
    capturing = None  # or the number of a graph

    def __init__(self, index, target):
        self.index, self.chip, self.launched = index, Chip(target, NUM_SMS), []
        self.signals, self.waits = [], []

    def select(self):
        previous, self.current.index = self.current.index, self.index
        return previous

    def restore(self, previous):
        self.current.index = previous

    def launcher(self, spec):
        run = _kernel(spec)

        def launch(blocks, params, stream):
            self.launched.append((spec, self.current.index))
            run(params, blocks, spec.warps, spec.shared_bytes)

        return launch

    def encode_map(self, layout, pointer):
        return tensor_map.encode_map(layout, pointer)

    def capture_id(self, stream):
        return self.capturing

    def is_capturing(self, stream):
        return self.capturing is not None

    def signal_when_stream_passes(self, stream):
        self.signals.append(Signal())
        return self.signals[-1]

    signal_when_graph_is_destroyed = signal_when_stream_passes

    def make_wait(self, stream, other):
        self.waits.append((stream, other, len(self.launched)))

    def download(self, pointer, size, stream):
        return np.frombuffer(ctypes.string_at(pointer, size), np.uint8)


# Device n is a chip of the n-th target.
GPUS = [EmulatedGpu(index, target) for index, target in enumerate(TARGETS.values())]


class DeviceArray:
    def __init__(self, values, device):
        self.values, self.device = values, device
        self.shape, self.dtype, self.nbytes = values.shape, values.dtype, values.nbytes

    def __getitem__(self, index):
        return DeviceArray(self.values[index], self.device)

    def reshape(self, *shape):
        return DeviceArray(self.values.reshape(*shape), self.device)

    def swapaxes(self, *axes):
        return DeviceArray(self.values.swapaxes(*axes), self.device)


class Library(arrays.Library):
    current_stream = 7

    def describe(self, name, array):
        values = array.values
        pointer = values.ctypes.data
        return pointer, (self, array.device, values.dtype, values.shape, values.strides, pointer & 15, True)

    def allocator(self, shape, dtype, device):
        def allocate():
            values = guarded_bytes(int(np.prod(shape)) * dtype.itemsize).view(dtype.numpy).reshape(shape)
            return DeviceArray(values, device), values.ctypes.data

        return allocate

    def scratch_allocator(self, size, device):
        plain, gaps = super().scratch_allocator(size, device), tuple(sanitizer.scratch_gaps)

        def allocate():
            array, pointer = plain()
            for gap in gaps:
                sanitizer.forbid(array.values[gap])
            return array, pointer

        return allocate

    def upload(self, values, device):
        copy = guarded_bytes(values.nbytes).view(values.dtype).reshape(values.shape)
        copy[...] = values
        return DeviceArray(copy, device)

    def stream(self, device):
        return self.current_stream

    def gpu(self, device):
        return GPUS[device]


arrays.LIBRARIES[DeviceArray] = Library()
