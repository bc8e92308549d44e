"""What the emulator adds when AddressSanitizer is loaded into the process, as `make asan` does.

Guard pages miss an access just before an array, in the padding after it, or from one temporary into the next.
"""

import ctypes
import weakref

from rtc_attn.jit.program import Program

_PROCESS = ctypes.CDLL(None)
IS_ON = hasattr(_PROCESS, "__asan_init")
# "bounds" sees an index that leaves one member of shared memory for the next, which no red zone can.
FLAGS = ["-g1", "-fsanitize=address,bounds,signed-integer-overflow", "-fno-sanitize-recover=all"] * IS_ON
SCRATCH_GAP = 256

# The byte ranges after each temporary of the program that was made last.
scratch_gaps = []


def _region(memory):
    return ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(memory.size)


def forbid(memory):
    _PROCESS["__asan_poison_memory_region"](*_region(memory))


def allow_when_freed(mapping, memory):
    """The marks would outlive the mapping, and fall on whatever takes its place."""
    weakref.finalize(mapping, _PROCESS["__asan_unpoison_memory_region"], *_region(memory))


def _scratch_with_a_gap(program, dtype, *shape, plain=Program.scratch):
    if not program.scratch_bytes:
        scratch_gaps.clear()
    view = plain(program, dtype, *shape)
    program.scratch_bytes += SCRATCH_GAP
    scratch_gaps.append(slice(view.address.offset + view.size * dtype.itemsize, program.scratch_bytes))
    return view


if IS_ON:
    Program.scratch = _scratch_with_a_gap
