"""Which kernels a call picks, on a device that compiles and runs none of them."""

import functools

from tests.support import emulator
from tests.support.backends import Emulated

ARCHS = ["sm_90a", "sm_80", "gfx942"]


@functools.cache
def idle_backend(arch):
    """A device of its own, because an operation keeps the launchers of each device that it has met."""
    backend = Emulated(arch, emulator.NUM_SMS)
    backend.gpu.launcher = lambda spec: lambda blocks, params, stream: backend.gpu.launched.append(spec)
    return backend


def picked(arch, *calls):
    """The specs that functions of a back end launch."""
    backend = idle_backend(arch)
    backend.gpu.launched.clear()
    for call in calls:
        call(backend)
    assert backend.gpu.launched
    return set(backend.gpu.launched)
