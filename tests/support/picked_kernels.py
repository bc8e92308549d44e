"""Which kernels a call picks, on a device that compiles and runs none of them."""

import functools

from rtc_attn.core.targets import TARGETS
from tests.support import emulator
from tests.support.backends import Emulated

ARCHS = ["sm_90a", "sm_80", "gfx942"]


class IdleGpu(emulator.EmulatedGpu):
    def launcher(self, spec, blocks):
        return lambda params, stream: self.launched.append(spec)


@functools.cache
def idle_backend(arch):
    """A device of its own, because an operation keeps the launchers of each device that it has met."""
    backend = Emulated(arch)
    backend.gpu = IdleGpu(len(emulator.GPUS), TARGETS[arch])
    emulator.GPUS.append(backend.gpu)
    return backend


def picked(arch, *calls):
    """The specs that functions of a back end launch."""
    backend = idle_backend(arch)
    backend.gpu.launched.clear()
    for call in calls:
        call(backend)
    assert backend.gpu.launched
    return set(backend.gpu.launched)
