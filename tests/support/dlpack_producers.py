"""Arrays that offer nothing but the DLPack protocol."""

import ctypes

from tests.support.emulator import EmulatedGpu

capsule_pointer = ctypes.pythonapi["PyCapsule_GetPointer"]
capsule_pointer.argtypes, capsule_pointer.restype = (ctypes.py_object, ctypes.c_char_p), ctypes.c_void_p


class Foreign:
    """An array of a library that we know only through DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Unversioned(Foreign):
    """As JAX exports its arrays, which are immutable."""

    def __init__(self, array):
        self.__dlpack__ = lambda stream, max_version: array.__dlpack__(stream=stream)
        self.__dlpack_device__ = array.__dlpack_device__


class Relabelled(Foreign):
    """A NumPy array that claims another device, or whose capsule has bytes changed at offsets into its struct."""

    def __init__(self, array, device=(1, 0), changes=()):
        self.array, self.device, self.changes, self.asked = array, device, dict(changes), []

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, *, stream, max_version):
        self.asked.append((stream, EmulatedGpu.current.index))
        capsule = self.array.__dlpack__(max_version=max_version)
        address = capsule_pointer(capsule, b"dltensor_versioned")
        for offset, byte in self.changes.items():
            ctypes.c_uint8.from_address(address + offset).value = byte
        return capsule
