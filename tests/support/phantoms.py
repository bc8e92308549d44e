"""Arrays with no memory, on GPUs that only list their work. Calls on them are prepared as real ones are."""

import itertools

import numpy as np

from rtc_attn.core.targets import TARGETS, Chip, Vendor
from rtc_attn.core.views import dense_strides
from rtc_attn.runtime import arrays
from tests.support import emulator
from tests.support.oracle import BF16

ADDRESSES = itertools.cycle(range(2**56, 2**63, 2**56))  # so far apart that no two arrays of a call overlap


class IdleGpu(emulator.EmulatedGpu):
    def __init__(self, index, target):
        self.index, self.chip, self.work = index, Chip(TARGETS[target], 132), []

    def launcher(self, spec):
        def launch(blocks, params, stream):
            assert 0 < blocks < 2**31
            assert blocks * spec.warps * spec.target.warp_size < 2**32 or spec.target.vendor is Vendor.nvidia
            self.work.append(spec)

        return launch


GPUS = [IdleGpu(index, target) for index, target in enumerate(("sm_90a", "sm_80", "gfx942"))]


class Phantom:
    device = 0

    def __init__(self, *shape, dtype=BF16, first_stride=None):
        self.shape, self.dtype, self.address = shape, np.dtype(dtype), next(ADDRESSES)
        strides = dense_strides(shape, self.dtype.itemsize)
        self.strides = (first_stride, *strides[1:]) if first_stride else strides


class Library(emulator.Library):
    def describe(self, name, array):
        return array.address, (self, array.device, array.dtype, array.shape, array.strides, 0, True)

    def allocator(self, shape, dtype, device):
        def allocate():
            GPUS[device].work.append(shape)
            return Phantom(*shape, dtype=dtype.numpy), 256

        return allocate

    def gpu(self, device):
        return GPUS[device]


arrays.LIBRARIES[Phantom] = Library()


def ints(*shape):
    return Phantom(*shape, dtype=np.int32)
