"""The check that an array which a call writes shares no memory with another that it uses."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from rtc_attn.core.arguments import Disjoint
from rtc_attn.core.dtypes import INDICES
from rtc_attn.core.symbolic import Lazy, untraced
from rtc_attn.core.views import View
from rtc_attn.runtime.host import Host

_MAX_WORK = 10**6  # of NumPy's exact test, which takes exponential time for the worst strides


def disjoint_from_output(out: View, inputs: list[View]) -> Iterator[Disjoint]:
    """`out` may take the place of the call's first array, row for row."""
    for view in (view for view in inputs if view.dtype not in INDICES or out.dtype in INDICES):  # saves host time
        axes = zip(out.shape[::-1], out.strides[::-1], view.strides[::-1], strict=False)
        has_same_steps = out.ndim <= view.ndim and all(size == 1 or step == other for size, step, other in axes)
        need = f"it needs memory of its own, or to be {inputs[0].name} itself and no other input"
        yield Disjoint(out, view, need, (out, view) if view is inputs[0] and has_same_steps else None)


@dataclass(slots=True)
class Extents:
    """Of a pair of arrays, by their names."""

    written: str
    other: str
    least: int  # the extents intersect if the distance between the two pointers lies between these
    most: int
    interleaved_at: set[int]  # the distances at which no element is shared all the same
    unless_same: tuple[str, ...]
    pair: Callable[[], Disjoint]


def extents_of(pairs: Iterable[Disjoint]) -> list[Extents]:
    found = []
    for pair in (pair for pair in pairs if pair.written.size * pair.other.size):
        (written, offset), (other, other_offset) = pair.written.address, pair.other.address
        (low, high), (other_low, other_high) = pair.written.extent, pair.other.extent
        shift, same = offset - other_offset, tuple(view.address.array for view in pair.unless_same or ())
        distances = shift + low - other_high, shift + high - other_low
        found.append(_extents(written, other, *distances, same, Lazy(pair._replace(unless_same=None))))
    return found


@untraced  # so that the distances that were cleared for some sizes do not count for others
def _extents(written: str, other: str, least: int, most: int, same: tuple[str, ...], pair: Lazy[Disjoint]) -> Extents:
    return Extents(written, other, least, most, set(), same, pair)


def check_overlap(extents: Extents, pointers: dict[str, int]) -> None:
    """For extents that intersect."""
    distance, same = pointers[extents.other] - pointers[extents.written], extents.unless_same
    if distance in extents.interleaved_at or (same and pointers[same[0]] == pointers[same[1]]):
        return
    pair = extents.pair()
    if _share_memory(pair.written, pair.other, pointers):
        raise ValueError(f"{pair.written.name} overlaps {pair.other.name}; {pair.need}")
    extents.interleaved_at.add(distance)


def _share_memory(first: View, second: View, pointers: dict[str, int]) -> bool:
    host = Host(pointers, None)  # whose arrays are not read, so they may lie on a GPU
    try:
        return np.shares_memory(host.array(first), host.array(second), max_work=_MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
