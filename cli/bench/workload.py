"""What every kind of benchmark row provides, and how a row is measured."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import click

from ..timing import Timer, microseconds, microseconds_in_a_model, microseconds_interleaved

ALLOWED_ERROR = 2**-7  # relative, in the 2-norm: about three times what bf16 probabilities and outputs cost
ALLOWED_8_BIT_ERROR = 16 * ALLOWED_ERROR  # where q and the probabilities may be rounded to 8 bits

BenchShape = TypeVar("BenchShape")
Calls = list[Callable[[], Any]]  # the same call on each copy of the data
Peers = dict[str, Callable[[], Calls]]
Times = dict[str, float]  # microseconds per call


class Workload(ABC, Generic[BenchShape]):
    """One row's arrays on the GPU, the calls to time on them, and the check of their results.

    A new kind of row is a subclass in a module of its own, listed in `WORKLOADS`. Its shape's `str` describes the row.
    """

    standard_shapes: Mapping[str, BenchShape]  # by row name
    allowed_error = allowed_peer_error = ALLOWED_ERROR
    interleaved = True  # whether the implementations are timed in alternation, or each once, right after its check
    own_timer: Timer | None = None  # if its calls cannot be timed in a graph
    uses_fp8_mma = False  # which picks the tensor cores' peak rate

    def __init__(self, shape: BenchShape, *, moved_bytes: int = 0, flops: int = 0) -> None:
        """The work per call gives the row its bandwidth, its compute throughput or both."""
        self.shape, self.moved_bytes, self.flops = shape, moved_bytes, flops

    def expect_fp8_products(self) -> None:
        """For an 8-bit q, which we and the peers may multiply in FP8."""
        self.uses_fp8_mma = True
        self.allowed_error = self.allowed_peer_error = ALLOWED_8_BIT_ERROR

    @abstractmethod
    def our_calls(self) -> dict[str, Calls]:
        """By the report member that takes the time. The row's own time is "us"."""

    def baselines(self) -> dict[str, Calls]:
        """Our other ways to the same result. They are reported as peers, but a failure ends the run."""
        return {}

    def comparisons(self) -> dict[str, Workload[Any]]:
        """Our calls that do other work, and so have their own check. They are reported like baselines."""
        return {}

    def peers(self) -> Peers:
        """The installed libraries that take this shape, each with the function that sets up its calls."""
        return {}

    @abstractmethod
    def relative_error(self, out: Any) -> float:
        """Of what a call returned, against the NumPy reference."""

    def report_members(self, times: Times) -> dict[str, Any]:
        """Any beyond those of every row. `times` has ours and the peers'."""
        return {}

    def check(self, calls: Calls, allowed: float) -> None:
        error = self.relative_error(calls[0]())
        if not error <= allowed:
            raise click.ClickException(f"wrong result for {self.shape}: relative error {error:.2g}")


def brief_reason(error: Exception) -> str:
    return " ".join(str(error).split())[-200:]


def measure(work: Workload[Any], back_to_back: bool = False) -> dict[str, Any]:
    """A row of the report. Nothing is timed before its result has passed the check."""
    timer = work.own_timer or (microseconds if back_to_back else microseconds_in_a_model)
    times: Times = {}
    interleaved: dict[str, Calls] = {}

    def add(name: str, checked_by: Workload[Any], calls: Calls, allowed: float) -> None:
        checked_by.check(calls, allowed)
        if work.interleaved:
            interleaved[name] = calls
        else:
            times[name] = timer(calls)

    our_calls, failures = work.our_calls(), {}
    for name, calls in (our_calls | work.baselines()).items():
        add(name, work, calls, work.allowed_error)
    for name, other in work.comparisons().items():
        add(name, other, other.our_calls()["us"], other.allowed_error)
    for name, make_calls in work.peers().items():
        try:
            add(name, work, make_calls(), work.allowed_peer_error)
        except Exception as error:  # a peer's failure must not cost our figures
            failures[name] = brief_reason(error)
    times |= microseconds_interleaved(interleaved, timer)
    us = times["us"]
    peers = {name: time for name, time in times.items() if name not in our_calls}
    rates = {"gb_per_s": work.moved_bytes / us / 1e3, "tflop_per_s": work.flops / us / 1e6}
    return {
        "description": str(work.shape),
        "us": us,
        "peers_us": peers,
        "peer_failures": failures,
        "fastest_peer_over_ours": min(peers.values()) / us if peers else None,
        **work.report_members(times),
        **{name: times[name] for name in our_calls},
        **{name: rate for name, rate in rates.items() if rate},
    }
