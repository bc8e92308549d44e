"""How GPU time is measured, for our kernels and the peers' alike."""

from __future__ import annotations

import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from rtc_attn.runtime.gpu import import_cupy

CALLS_IN_A_GRAPH = 8
REPLAYS = 15
ROUNDS = 3
REST_SECONDS = 0.3


def microseconds(calls: Sequence[Callable[[], Any]]) -> float:
    """The median time of one call, from replaying a graph that cycles through `calls`."""
    cuda = import_cupy().cuda
    stream, torch = cuda.Stream(non_blocking=True), sys.modules.get("torch")
    cycle = list(calls) * max(1, CALLS_IN_A_GRAPH // len(calls))
    with contextlib.ExitStack() as current:
        current.enter_context(stream)
        if torch and torch.cuda.is_initialized():
            current.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)))
        cuda.Device().synchronize()
        for call in calls:
            call()
        stream.synchronize()
        stream.begin_capture()
        try:
            for call in cycle:
                call()
        finally:
            graph = stream.end_capture()

        times = []
        start, end = cuda.Event(), cuda.Event()
        for _ in range(3 + REPLAYS):
            start.record()
            graph.launch()
            end.record()
            end.synchronize()
            times.append(cuda.get_elapsed_time(start, end) * 1e3 / len(cycle))
    return float(statistics.median(times[3:]))


def microseconds_in_turns(rivals: dict[str, Sequence[Callable[[], Any]]]) -> dict[str, float]:
    """For work that reaches the GPU's power limit, whose clock then depends on what ran before."""
    times = {name: list[float]() for name in rivals}
    for _ in range(ROUNDS):
        for name, calls in rivals.items():
            time.sleep(REST_SECONDS)
            times[name].append(microseconds(calls))
    return {name: statistics.median(values) for name, values in times.items()}
