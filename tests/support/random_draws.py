"""What all random cases use: seeded draws that are noted for a failure's report, and random strides."""

import zlib
from dataclasses import dataclass

import numpy as np

from tests.support.backends import Backend
from tests.support.oracle import UINT8

SALT = 0x85CB544A  # or the draws would repeat those of a Case with the same name
GAP_BYTE = 0xFF  # NaN in every float type but the fnuz ones, and -1 as an index


class Draws:
    """The name decides every draw."""

    def __init__(self, name):
        self.name, self.rng, self.notes = name, np.random.default_rng(zlib.crc32(name.encode(), SALT)), []

    def note(self, **choices):
        self.notes.append(", ".join(f"{name}={_brief(value)}" for name, value in choices.items()))

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def size(self, low, high):
        """Small sizes are likelier, and so are those on or next to the edge of a tile."""
        size = low + int((high - low + 1) * self.rng.random() ** 2)
        if self.chance(0.3):
            tile = self.pick(8, 16, 32, 64, 128)
            size = round(size / tile) * tile + self.between(-1, 1)
        return min(max(size, low), high)

    def some(self, probability, **choices):
        return {name: value for name, value in choices.items() if self.chance(probability)}

    def index_dtype(self):
        return self.pick(np.int32, np.int64)

    def normal(self, shape, dtype, deviation=1.0):
        return np.asarray(self.rng.normal(0, deviation, shape)).astype(dtype)

    def bits(self, shape, dtype):
        return self.rng.integers(0, 256, (*shape[:-1], shape[-1] * dtype.itemsize), np.uint8).view(dtype)

    def narrowed(self, shape):
        """A shape that broadcasts to `shape`."""
        return tuple(self.pick(1, size) for size in shape)


def _brief(value):
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    is_pair = isinstance(value, tuple) and len(value) == 2
    return f"({_brief(value[0])}, {_brief(value[1])})" if is_pair else repr(value)


@dataclass(frozen=True)
class Layout:
    shape: tuple
    dtype: np.dtype
    start: int
    strides: tuple
    backwards: tuple  # axes

    @property
    def size(self):
        return self.start + int(np.dot(np.subtract(self.shape, 1), self.strides)) + self.dtype.itemsize

    def flipped(self, x):
        flips = tuple(slice(None, None, -1 if axis in self.backwards else 1) for axis in range(len(self.shape)))
        return x[flips] if self.backwards else x

    def over(self, data):
        return self.flipped(np.ndarray(self.shape, self.dtype, data, self.start, self.strides))


def draw_layout(draw, x, kind):
    """Dense, or with axes that are swapped, padded, stepped over or reversed.

    The `kind` "rows" keeps rows dense and on multiples of 16 bytes, as a cache must. "weights" also reverses no axis,
    and "pages" only pads pages.
    """
    kind = draw.pick("dense", "rows", "rows", "any", "any") if kind is None else kind
    unit, axes = x.itemsize if kind in ("any", "dense") else 16, list(range(x.ndim))
    free = {"any": axes, "rows": axes[:-1], "weights": axes[:-1], "pages": axes[:1], "dense": []}[kind]
    if draw.chance(0.4):
        axes = [*draw.rng.permutation(free).tolist(), *axes[len(free) :]]
    strides, stride = [0] * x.ndim, x.itemsize
    for axis in reversed(axes):
        if axis in free:
            stride = -(-stride // unit) * unit
            stride += draw.pick(unit, 3 * unit, stride) if draw.chance(0.25) else 0
        strides[axis], stride = stride, stride * x.shape[axis]
    backwards = tuple(axis for axis in free if draw.chance(0.04) and kind != "weights")
    return Layout(x.shape, x.dtype, unit * draw.pick(0, 0, 1, 3), tuple(strides), backwards)


class Scattered(Backend):
    """Another back end, on which every array lies in a layout of its own.

    An array that a case never reads back must keep its bytes, and so must the gaps in the others.
    """

    def __init__(self, backend, draw):
        self.backend, self.draw, self.has_kernels = backend, draw, backend.has_kernels
        self.placed, self.unread = {}, set()

    def put(self, x, kind=None):
        if isinstance(x, tuple):
            return tuple(self.put(part, kind) for part in x)
        if not isinstance(x, np.ndarray) or id(x) in self.placed:
            return x
        if x.size == 0:
            return self.backend.put(x.copy())
        layout = draw_layout(self.draw, x, kind)
        self.draw.note(put=x, start=layout.start, strides=layout.strides, backwards=layout.backwards)
        data, memory = np.full(layout.size, GAP_BYTE, UINT8), self.backend.allocate(layout.size)
        layout.over(data)[...] = x
        self.backend.write(memory, 0, data)
        array = layout.flipped(self.backend.view(memory, layout.start, x.shape, layout.strides, x.dtype))
        self.placed[id(array)] = array, memory, layout, data
        self.unread.add(id(array))
        return array

    def _bytes_now(self, key):
        _, memory, layout, _ = self.placed[key]
        return self.backend.get(self.backend.view(memory, 0, (layout.size,), (1,), UINT8))

    def get(self, x):
        if id(x) not in self.placed:
            return self.backend.get(x)
        self.unread.discard(id(x))
        (_, _, layout, before), now = self.placed[id(x)], self._bytes_now(id(x))
        values = layout.over(now).copy()
        layout.over(now)[...] = layout.over(before)
        assert np.array_equal(now, before), f"bytes between the elements have changed in {layout}"
        return values

    def assert_inputs_unchanged(self):
        for key in self.unread:
            _, _, layout, before = self.placed[key]
            assert np.array_equal(self._bytes_now(key), before), f"an input has changed: {layout}"
