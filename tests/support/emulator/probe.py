"""Runs a few lines of C++ as an emulated kernel over three buffers, and returns the last of them."""

import struct
from dataclasses import replace

import numpy as np

from rtc_attn.core.targets import TARGETS
from rtc_attn.jit.sources import source_of
from rtc_attn.jit.spec import HelperSpec
from rtc_attn.ops.convert import CONVERT_KERNEL
from tests.support import emulator
from tests.support.backends import Emulated

KERNEL = """
#include "target/target.cuh"
namespace rtc {{
struct Buffers {{ u32 *a, *b; float* c; }};
RTC_KERNEL(probe, Buffers, {warps}) {{ {body} }}
}}
"""


def run_probe(target, body, *buffers, warps=1, blocks=1, shared_bytes=1024):
    backend = Emulated(target)
    source = replace(source_of(HelperSpec(TARGETS[target], CONVERT_KERNEL)), text=KERNEL.format(body=body, warps=warps))
    arrays = [backend.put(x).values for x in buffers]
    params = np.frombuffer(struct.pack("3Q", *(x.ctypes.data for x in arrays)), np.uint64)
    emulator.load(source, TARGETS[target])(params.ctypes.data, blocks, warps, shared_bytes)
    return arrays[-1]
