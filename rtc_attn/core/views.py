"""Arrays without their memory: all that checking a call and planning its launches may look at."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from rtc_attn.core.dtypes import Dtype

# A problem is generic in its arrays: it holds views for `launch`, and NumPy arrays for `reference`.
A = TypeVar("A")


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    strides = [itemsize]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * size)
    return tuple(strides[::-1]) if shape else ()


class Address(NamedTuple):
    """A byte offset into an array that is named now and supplied at each call."""

    array: str
    offset: int = 0


@dataclass(frozen=True)
class View:
    name: str
    dtype: Dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    address: Address
    misalignment: int = 0  # the array's pointer modulo 16
    writable: bool = True

    @staticmethod
    def dense(name: str, dtype: Dtype, shape: tuple[int, ...], address: Address) -> View:
        return View(name, dtype, shape, dense_strides(shape, dtype.itemsize), address)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> tuple[int, int]:
        """The offsets of its lowest byte and of the one after its highest, from its first element."""
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + self.dtype.itemsize

    def is_aligned(self, alignment: int, axes: slice = slice(None)) -> bool:
        """Whether the start, and every step along `axes`, is a multiple of `alignment` bytes."""
        steps = (stride for size, stride in zip(self.shape[axes], self.strides[axes], strict=True) if size > 1)
        return self.size == 0 or all(n % alignment == 0 for n in (self.misalignment + self.address.offset, *steps))

    @property
    def has_vector_rows(self) -> bool:
        """Whether the last axis can be read 16 bytes at a time."""
        return self.size == 0 or (self.strides[-1] == self.dtype.itemsize and self.is_aligned(16, slice(-1)))

    @property
    def runs_backwards(self) -> bool:
        return any(stride < 0 for size, stride in zip(self.shape, self.strides, strict=True) if size > 1)

    def relaid(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> View:
        return View(self.name, self.dtype, shape, strides, self.address, self.misalignment, self.writable)

    def reinterpreted(self, dtype: Dtype) -> View:
        return replace(self, dtype=dtype)

    def transposed(self, *axes: int) -> View:
        return self.relaid(tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes))

    def with_axis(self, axis: int) -> View:
        """With a new axis of size 1 at `axis`."""
        return self.relaid((*self.shape[:axis], 1, *self.shape[axis:]), (*self.strides[:axis], 0, *self.strides[axis:]))

    def broadcast(self, shape: tuple[int, ...]) -> View | None:
        """Stretched to `shape` by NumPy's rule, or None if that is impossible."""
        added = len(shape) - self.ndim
        if added < 0 or any(have not in (1, want) for have, want in zip(self.shape, shape[added:], strict=True)):
            return None
        kept = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.relaid(shape, (0,) * added + tuple(kept))

    def sliced(self, axis: int, start: int, stop: int) -> View:
        address = Address(self.address.array, self.address.offset + start * self.strides[axis])
        return replace(self, shape=(*self.shape[:axis], stop - start, *self.shape[axis:][1:]), address=address)

    def split(self, axis: int, *sizes: int) -> list[View]:
        """Parts of `sizes` along `axis`, and then the rest."""
        edges = [0, *itertools.accumulate(sizes), self.shape[axis]]
        return [self.sliced(axis, start, stop) for start, stop in itertools.pairwise(edges)]

    def layer(self, index: int) -> View:
        """Item `index` of the first axis."""
        address = Address(self.address.array, self.address.offset + index * self.strides[0])
        return replace(self, shape=self.shape[1:], strides=self.strides[1:], address=address)
