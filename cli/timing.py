"""How GPU time is measured, for our kernels and the peers' alike."""

from __future__ import annotations

import contextlib
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from rtc_attn.runtime.gpu import import_cupy

CALLS_PER_GRAPH = 8
REPLAYS = 15
ROUNDS = 3
REST_SECONDS = 0.3  # or twice the last measurement, if that is shorter
LONG_CALL_MS = 10  # beyond this, a graph has one call and is replayed 3 times
ACTIVATION_BYTES = 64 * 4096 * 2  # what the small kernel of `microseconds_in_a_model` rewrites

Timer = Callable[[Sequence[Callable[[], Any]]], float]


def microseconds(calls: Sequence[Callable[[], Any]]) -> float:
    """The median time of one call, from replaying a graph that cycles through `calls`."""
    cuda = import_cupy().cuda
    stream, torch = cuda.Stream(non_blocking=True), sys.modules.get("torch")
    start, end = cuda.Event(), cuda.Event()

    def milliseconds(work: Callable[[], Any]) -> float:
        start.record()
        work()
        end.record()
        end.synchronize()
        return float(cuda.get_elapsed_time(start, end))

    with contextlib.ExitStack() as current:
        current.enter_context(stream)
        if torch and torch.cuda.is_initialized():
            current.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)))
        cuda.Device().synchronize()
        for call in calls:
            call()
        stream.synchronize()
        is_long = milliseconds(calls[0]) > LONG_CALL_MS
        cycle = calls[:1] if is_long else list(calls) * max(1, CALLS_PER_GRAPH // len(calls))
        stream.begin_capture()
        try:
            for call in cycle:
                call()
        finally:
            graph = stream.end_capture()

        times = [milliseconds(graph.launch) for _ in range(3 if is_long else 3 + REPLAYS)]
    return statistics.median(times[-REPLAYS:]) * 1e3 / len(cycle)


def microseconds_in_a_model(calls: Sequence[Callable[[], Any]]) -> float:
    """With another library's small kernel before each call, so that calls cannot overlap. Its time is included.

    It runs on CuPy's current stream, which `microseconds` captures and also makes PyTorch's.
    """
    cupy = import_cupy()
    activations = cupy.empty(ACTIVATION_BYTES // 8, "uint64")  # 8 bytes a thread, like a vectorised kernel

    def layer(call: Callable[[], Any]) -> Any:
        cupy.invert(activations, out=activations)
        return call()

    return microseconds([partial(layer, call) for call in calls])


def microseconds_eager(calls: Sequence[Callable[[], Any]]) -> float:
    """With no graph, for calls that are so long that the host keeps ahead. They run on the default stream."""
    cuda = import_cupy().cuda
    start, end = cuda.Event(), cuda.Event()
    calls[0]()
    start.record()
    for call in itertools.islice(itertools.cycle(calls), CALLS_PER_GRAPH):
        call()
    end.record()
    end.synchronize()
    return float(cuda.get_elapsed_time(start, end)) * 1e3 / CALLS_PER_GRAPH


def microseconds_interleaved(candidates: Mapping[str, Sequence[Callable[[], Any]]], timer: Timer) -> dict[str, float]:
    """For work that reaches the GPU's power limit, whose clock then depends on what ran before."""
    times = {name: list[float]() for name in candidates}
    busy_seconds = 0.0
    for _ in range(ROUNDS):
        for name, calls in candidates.items():
            time.sleep(min(REST_SECONDS, 2 * busy_seconds))
            times[name].append(timer(calls))
            busy_seconds = times[name][-1] * 1e-6 * CALLS_PER_GRAPH * REPLAYS
    return {name: statistics.median(values) for name, values in times.items()}
