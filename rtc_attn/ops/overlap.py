"""The check that `out` shares no memory with what a call reads, unless it takes the first array's place row for row."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from rtc_attn.runtime.host import Host
from rtc_attn.views import View

_MAX_WORK = 10**6  # of NumPy's exact test, which takes exponential time for the worst strides


class OverlapCheck:
    def __init__(self, out: View, inputs: Iterable[View]) -> None:
        """`inputs` starts with the call's first array."""
        self._out, self._inputs = out, {view.name: view for view in inputs}
        low, high = out.extent
        # The extents of two arrays meet if the input starts between these distances from out.
        self._near = [
            (v.name, low - v.extent[1], high - v.extent[0]) for v in self._inputs.values() if v.size * out.size
        ]
        self._allowed: set[tuple[str, int]] = set()  # interleaved arrays come again at the same distance

    def __call__(self, pointers: dict[str, int]) -> None:
        start = pointers["out"]
        for name, least, most in self._near:
            if least < (distance := pointers[name] - start) < most and (name, distance) not in self._allowed:
                self._check_elements(self._inputs[name], distance, pointers)
                self._allowed.add((name, distance))

    def _check_elements(self, view: View, distance: int, pointers: dict[str, int]) -> None:
        first = next(iter(self._inputs))
        if view.name == first and distance == 0 and _has_same_steps(self._out, view):
            return
        host = Host(pointers, None)  # whose arrays are not read, so they may lie on a GPU
        try:
            if not np.shares_memory(host.array(self._out), host.array(view), max_work=_MAX_WORK):  # type: ignore[arg-type]
                return
        except np.exceptions.TooHardError:
            pass
        raise ValueError(
            f"out overlaps {view.name}; it needs memory of its own, or to be {first} itself and no other input"
        )


def _has_same_steps(out: View, view: View) -> bool:
    axes = zip(out.shape[::-1], out.strides[::-1], view.strides[::-1], strict=False)
    return out.ndim <= view.ndim and all(size == 1 or step == other for size, step, other in axes)
