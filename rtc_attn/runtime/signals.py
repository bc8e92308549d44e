"""Flags that the driver sets when a stream has passed a point, or when a graph is destroyed.

Reading one is no driver call. So unlike an event, it can be read on any thread and during anyone's graph capture.
"""

import ctypes
from ctypes import byref, c_int, c_uint32, c_uint64, c_void_p
from typing import Protocol

from rtc_attn.runtime import driver

_libc = ctypes.PyDLL(None)
_libc.malloc.restype = c_void_p
_SEMAPHORE_BYTES = 32
_PINNED_BYTES = 4096
_PORTABLE = 1  # pinned memory that every GPU can reach
_NO_DESTRUCTOR_SYNC = _MOVE_REFERENCE = 1
_free_words: list[c_uint32] = []


class Signal(Protocol):
    def is_set(self) -> bool: ...

    def recycle(self) -> None:
        """Give back its memory, once it is set and nobody will read it again."""


class StreamSignal:
    """A word of pinned memory that the stream writes."""

    def __init__(self, stream: int, is_hip: bool) -> None:
        try:
            self._word = _free_words.pop()
        except IndexError:
            from cupy.cuda import runtime

            start = runtime.hostAlloc(_PINNED_BYTES, _PORTABLE)
            self._word, *others = (c_uint32.from_address(start + at) for at in range(0, _PINNED_BYTES, 4))
            _free_words.extend(others)
        self._word.value = 0
        write = "hipStreamWriteValue32" if is_hip else "cuStreamWriteValue32_v2"
        driver.call(write, c_void_p(stream), byref(self._word), 1, 0)

    def is_set(self) -> bool:
        return bool(self._word.value)

    def recycle(self) -> None:
        _free_words.append(self._word)


class GraphSignal:
    """A semaphore that is posted once a graph and all its executable copies are destroyed, and have finished running.

    The graph owns a user object whose destructor is sem_post. One in Python would make a driver thread wait for the
    GIL, whose holder may be waiting for the driver.
    """

    def __init__(self, stream: int, is_hip: bool) -> None:
        self._semaphore = c_void_p(_libc.malloc(_SEMAPHORE_BYTES))  # not Python's, which ends before the driver does
        _libc.sem_init(self._semaphore, 0, 0)
        api, graph, user_object = "hip" if is_hip else "cu", c_void_p(), c_void_p()
        status, capture_id = c_int(), c_uint64()
        outputs = byref(status), byref(capture_id), byref(graph), None, None
        driver.call(f"{api}StreamGetCaptureInfo_v2", c_void_p(stream), *outputs)
        driver.call(
            f"{api}UserObjectCreate", byref(user_object), self._semaphore, _libc.sem_post, 1, _NO_DESTRUCTOR_SYNC
        )
        driver.call(f"{api}GraphRetainUserObject", graph, user_object, 1, _MOVE_REFERENCE)

    def is_set(self) -> bool:
        value = c_int()
        _libc.sem_getvalue(self._semaphore, byref(value))
        return value.value > 0

    def recycle(self) -> None:
        _libc.free(self._semaphore)
