"""The folders of kernel_src are layers, and a kernel's name is its own."""

import re
from pathlib import PurePosixPath

from rtc_attn.jit.sources import ROOT

LAYERS = [
    *("base", "target", "target/amd", "target/nvidia", "target/hopper", "tile", "elementwise", "kv_cache"),
    *("attention", "attention/decode", "attention/prefill", "mla", "mla_prolog", "block_attention", "compat"),
]


def layer(name):
    return LAYERS.index(str(PurePosixPath(name).parent))


def test_a_file_includes_only_from_its_own_layer_and_those_below():
    includes = {
        (path.relative_to(ROOT).as_posix(), header)
        for path in ROOT.rglob("*.cu*")
        for header in re.findall(r'^#include "(?!generated/)(.+)"', path.read_text(), re.MULTILINE)
    }
    assert {(name, header) for name, header in includes if layer(header) > layer(name)} == set()


def test_no_two_kernel_files_have_one_name():
    assert len({path.stem for path in ROOT.rglob("*.cu")}) == len(list(ROOT.rglob("*.cu")))
