"""The folders of kernel_src are layers, and a kernel is found by its name alone."""

import re
from pathlib import PurePosixPath

from rtc_attn.runtime.sources import ROOT, kernel_files

LAYERS = [
    *("base", "target", "target/amd", "target/nvidia", "target/hopper", "tile", "elementwise", "kv_cache"),
    *("attention", "attention/decode", "attention/prefill", "mla", "mla_prolog", "block_attention", "compat"),
]
# The one place that picks a vendor.
VENDOR_CHOICE = {("target/target.cuh", f"target/{vendor}/mma.cuh") for vendor in ("amd", "nvidia")}


def layer(name):
    return LAYERS.index(str(PurePosixPath(name).parent))


def test_a_file_includes_only_from_its_own_layer_and_those_below():
    includes = {
        (path.relative_to(ROOT).as_posix(), header)
        for path in ROOT.rglob("*.cu*")
        for header in re.findall(r'^#include "(?!generated/)(.+)"', path.read_text(), re.MULTILINE)
    }
    assert {(name, header) for name, header in includes if layer(header) > layer(name)} == VENDOR_CHOICE


def test_no_two_kernel_files_have_one_name():
    assert len(kernel_files()) == len(list(ROOT.rglob("*.cu")))
