"""Keeps memory alive while a graph or a queued kernel can still use it.

An array library reuses freed memory in the order of its own stream. That does not protect what a graph replays on,
nor what a kernel on another library's stream uses. So such arrays are kept here until the driver signals that the
graph is destroyed or the stream has passed the call. They are released by a later call that keeps something, or by
a full garbage collection.
"""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rtc_attn.runtime.arrays import Library
from rtc_attn.runtime.gpu import Gpu
from rtc_attn.runtime.graph_pools import GraphPool
from rtc_attn.runtime.signals import Signal


@dataclass
class GraphMemory:
    """What a graph keeps alive."""

    arrays: list[Any] = field(default_factory=list)
    _pools: dict[Library, GraphPool | None] = field(default_factory=dict)

    def pool_of(self, library: Library, device: int) -> GraphPool | None:
        if library not in self._pools:
            self._pools[library] = library.graph_pool(device)
        return self._pools[library]


_kept: dict[object, tuple[Signal, Any]] = {}
_inherited: list[object] = []
_releasing = threading.Lock()


def memory_of_graph(gpu: Gpu, stream: int) -> GraphMemory:
    """Of the graph that the stream is capturing."""
    capture = gpu, gpu.capture_id(stream)
    if capture not in _kept:
        release_finished()
        _kept.setdefault(capture, (gpu.signal_when_graph_is_destroyed(stream), GraphMemory()))
    memory: GraphMemory = _kept[capture][1]
    return memory


@contextlib.contextmanager
def using_foreign_arrays(gpu: Gpu, stream: int, device: int, foreign: list[tuple[Library, Any]]) -> Iterator[None]:
    """Around launches on `stream` that use arrays of other libraries than that whose stream it is.

    The launches take their place in each library's current stream too. A DLPack producer has done its own ordering.
    """
    streams = {library.stream(device) for library, _ in foreign if library.has_current_stream} - {stream}
    if any(other and gpu.is_capturing(other) for other in streams):
        raise RuntimeError(
            "a graph is capturing the current stream of one argument's library, but not that of the first array's, "
            "which the call runs on; make the captured stream current in both libraries"
        )
    for other in streams:
        gpu.make_wait(stream, other)
    try:
        yield
    finally:
        for other in streams:
            gpu.make_wait(other, stream)
        if streams or not all(library.has_current_stream for library, _ in foreign):
            release_finished()
            signal = gpu.signal_when_stream_passes(stream)
            _kept[signal] = signal, foreign


def release_finished() -> None:
    if not _releasing.acquire(blocking=False):  # another thread is here, or a garbage collection has interrupted us
        return
    try:
        for key in [key for key, (signal, _) in _kept.copy().items() if signal.is_set()]:
            _kept.pop(key)[0].recycle()
    finally:
        _releasing.release()


def _release_after_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "stop" and info["generation"] == 2:
        release_finished()


def _set_aside_after_fork() -> None:
    """A child must neither read its parent's signals, whose pinned pages it may lack, nor free its parent's memory."""
    global _releasing
    _inherited.append(_kept.copy())
    _kept.clear()
    _releasing = threading.Lock()


gc.callbacks.append(_release_after_collection)
os.register_at_fork(after_in_child=_set_aside_after_fork)
