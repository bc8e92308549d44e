"""Kernels built with the real compilers, and the check that one fits its chip. No GPU is needed."""

import io
import re

import pytest

from rtc_attn import SetupError
from rtc_attn.core.targets import Vendor
from rtc_attn.jit import build
from rtc_attn.jit.compilers import compiler_for, resources_of
from tests.support.backends import missing, needs_module

ONE_OF_A_KIND = ["sm_89", "sm_90a", "gfx942"]  # mma.sync in the least shared memory, wgmma, and MFMA


def needs_compiler(target):
    try:
        return compiler_for(target)
    except SetupError as error:
        missing(str(error))


def compiled(spec):
    compiler = needs_compiler(spec.target)
    if spec.target.name == "gfx950" and compiler.version.startswith("hipRTC 6"):
        pytest.skip(f"{compiler.version} does not know gfx950")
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
        assert (kernel[".name"], kernel[".wavefront_size"], log) == (spec.kernel, 64, "")
        assert [arg[".value_kind"] for arg in kernel[".args"] if "hidden" not in arg[".value_kind"]] == ["by_value"]
        sizes = (".vgpr_count", ".private_segment_fixed_size", ".group_segment_fixed_size")
        assert used == tuple(kernel[name] for name in sizes)
    else:
        assert not re.search(r"warning|C75\d\d", log), log
        assert f" {used.spilled} bytes stack frame" in log
    registers_per_sm = 4 * 512 * 64 if spec.target.vendor is Vendor.amd else 65536
    assert 0 < used.registers * spec.warps * spec.target.warp_size <= registers_per_sm
    assert used.static_shared_bytes + spec.shared_bytes <= spec.target.shared_bytes
    return used
