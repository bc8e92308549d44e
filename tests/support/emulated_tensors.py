"""PyTorch's CPU tensors as arrays of an emulated GPU, so that a whole model runs our kernels."""

import sys

from rtc_attn.runtime import arrays
from tests.support import emulator


def emulate_tensors(monkeypatch, gpu):
    torch = sys.modules["torch"]
    on_cpu = arrays.find_library("tensor", torch.empty(0))

    class Library(emulator.Library):
        strides_in_bytes = False

        def describe(self, name, array):
            pointer, info = on_cpu.describe(name, array)
            return pointer, (self, gpu.index, *info[2:])

        def allocator(self, shape, dtype, device):
            return on_cpu.allocator(shape, dtype, arrays.CPU)

        def upload(self, values, device):
            return on_cpu.upload(values, arrays.CPU)

    library = Library()
    for kind in (torch.Tensor, torch.nn.Parameter):
        monkeypatch.setitem(arrays.LIBRARIES, kind, library)
