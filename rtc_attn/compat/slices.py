"""Parts of one array as views, for the calls that take q, k and v packed together. Nothing is copied."""

from __future__ import annotations

import itertools
from dataclasses import replace

from rtc_attn.core.views import Address, View


def sliced(view: View, axis: int, start: int, stop: int) -> View:
    address = Address(view.address.array, view.address.offset + start * view.strides[axis])
    return replace(view, shape=(*view.shape[:axis], stop - start, *view.shape[axis + 1 :]), address=address)


def split(view: View, axis: int, *sizes: int) -> list[View]:
    """Parts of `sizes` along `axis`, and then the rest."""
    edges = [0, *itertools.accumulate(sizes), view.shape[axis]]
    return [sliced(view, axis, start, stop) for start, stop in itertools.pairwise(edges)]


def unstack(view: View, axis: int) -> list[View]:
    """The items along `axis`, without that axis."""
    first = view.transposed(axis, *(other for other in range(view.ndim) if other != axis))
    return [first.layer(index) for index in range(view.shape[axis])]
