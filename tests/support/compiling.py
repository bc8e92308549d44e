"""Kernels built with the real compilers, and the check that one fits its chip. No GPU is needed."""

import io
import os
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from rtc_attn import SetupError
from rtc_attn.core.targets import Vendor
from rtc_attn.jit import build
from rtc_attn.jit.compilers import Binary, compiler_for, resources_of
from tests.support.backends import missing, needs_module

ONE_OF_A_KIND = ["sm_89", "sm_90a", "gfx942"]  # mma.sync in the least shared memory, wgmma, and MFMA


def needs_compiler(target):
    try:
        return compiler_for(target)
    except SetupError as error:
        missing(str(error))


def llvm_tool(name):
    path = Path(os.environ.get("LLVM_PATH", ""), "bin", name)
    return path if path.is_absolute() and path.exists() else missing(f"needs LLVM_PATH, an environment with {name}")


class Clang:
    """For gfx950, which hipRTC knows only from ROCm 7 on. The prelude has what hipRTC predefines."""

    PRELUDE = """
    #define __device__ __attribute__((device))
    #define __global__ __attribute__((global))
    #define __shared__ __attribute__((shared))
    #define __forceinline__ inline __attribute__((always_inline))
    """ + "".join(
        f"#define {name} __builtin_{name}\n" for name in ("fabsf", "fmaxf", "fminf", "fmaf", "fmodf", "rintf", "sqrtf")
    )

    def __init__(self):
        self.path = llvm_tool("clang")
        self.version = subprocess.check_output([self.path, "--version"], text=True).partition(" (")[0]

    def options(self, target):
        device_only = ["--cuda-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-nogpulib"]
        return ["-x", "hip", f"--offload-arch={target.arch}", "-O3", "-std=c++17", *device_only]

    def compile(self, source, target):
        with tempfile.TemporaryDirectory() as folder:
            for name, text in (source.headers | {source.name: self.PRELUDE + source.text}).items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_text(text)
            command = [self.path, *self.options(target), "-I.", source.name, "-o", "out"]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr[:4000]
            return Binary(Path(folder, "out").read_bytes(), done.stderr)


def compiled(spec):
    compiler = needs_compiler(spec.target)
    if spec.target.name == "gfx950" and compiler.version.startswith("hipRTC 6"):
        with mock.patch.object(build, "compiler_for", return_value=Clang()):
            return build.obtain(spec)
    try:
        return build.obtain(spec)
    except SetupError as error:  # an NVRTC older than the chip
        pytest.skip(str(error)) if compiler.version.startswith("NVRTC 12") else missing(str(error))


def amd_metadata(entry):
    msgpack, elffile = needs_module("msgpack"), needs_module("elftools.elf.elffile")
    notes = elffile.ELFFile(io.BytesIO(entry.path.read_bytes())).get_section_by_name(".note").iter_notes()
    (kernel,) = msgpack.unpackb(next(n for n in notes if n["n_name"] == "AMDGPU")["n_descdata"])["amdhsa.kernels"]
    return kernel


def assert_fits(spec):
    entry = compiled(spec)
    used, log = resources_of(entry, spec.target), entry.about["log"]
    if spec.target.vendor is Vendor.amd:
        kernel = amd_metadata(entry)
        assert (kernel[".name"], kernel[".wavefront_size"], log) == (spec.kernel, spec.target.warp_size, "")
        assert [arg[".value_kind"] for arg in kernel[".args"] if "hidden" not in arg[".value_kind"]] == ["by_value"]
        sizes = (".vgpr_count", ".private_segment_fixed_size", ".group_segment_fixed_size")
        assert used == tuple(kernel[name] for name in sizes)
    else:
        assert not re.search(r"warning|C75\d\d", log), log
        assert f" {used.spilled} bytes stack frame" in log
    registers_per_sm = 4 * 512 * spec.target.warp_size if spec.target.vendor is Vendor.amd else 65536
    assert 0 < used.registers * spec.warps * spec.target.warp_size <= registers_per_sm
    assert used.static_shared_bytes + spec.shared_bytes <= spec.target.shared_bytes
    return used
