"""The check that an array which a call writes shares no memory with another that it uses."""

from collections.abc import Iterable, Iterator

import numpy as np

from rtc_attn.core.arguments import Disjoint
from rtc_attn.core.dtypes import INDICES
from rtc_attn.core.views import View
from rtc_attn.runtime.host import Host

_MAX_WORK = 10**6  # of NumPy's exact test, which takes exponential time for the worst strides


def disjoint_from_output(out: View, inputs: list[View]) -> Iterator[Disjoint]:
    """`out` may take the place of the call's first array, row for row."""
    for view in (view for view in inputs if view.dtype not in INDICES):  # which saves warm calls some time
        axes = zip(out.shape[::-1], out.strides[::-1], view.strides[::-1], strict=False)
        has_same_steps = out.ndim <= view.ndim and all(size == 1 or step == other for size, step, other in axes)
        need = f"it needs memory of its own, or to be {inputs[0].name} itself and no other input"
        yield Disjoint(out, view, need, (out, view) if view is inputs[0] and has_same_steps else None)


class OverlapCheck:
    def __init__(self, pairs: Iterable[Disjoint]) -> None:
        # Each pair, with the range of distances between its two pointers in which the extents intersect.
        self._pairs = []
        for pair in (pair for pair in pairs if pair.written.size * pair.other.size):
            (written, offset), (other, other_offset) = pair.written.address, pair.other.address
            (low, high), (other_low, other_high) = pair.written.extent, pair.other.extent
            shift = offset - other_offset
            self._pairs.append((written, other, shift + low - other_high, shift + high - other_low, set[int](), pair))

    def __call__(self, pointers: dict[str, int]) -> None:
        for written, other, least, most, interleaved_at, pair in self._pairs:
            if least < (distance := pointers[other] - pointers[written]) < most and distance not in interleaved_at:
                if (same := pair.unless_same) and pointers[same[0].address.array] == pointers[same[1].address.array]:
                    continue
                if _share_memory(pair.written, pair.other, pointers):
                    raise ValueError(f"{pair.written.name} overlaps {pair.other.name}; {pair.need}")
                interleaved_at.add(distance)


def _share_memory(first: View, second: View, pointers: dict[str, int]) -> bool:
    host = Host(pointers, None)  # whose arrays are not read, so they may lie on a GPU
    try:
        return np.shares_memory(host.array(first), host.array(second), max_work=_MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
