"""The checks that operations share. Each error names the argument, what it got and what it needs."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rtc_attn.core.dtypes import FLOATS, Dtype, find_dtype
from rtc_attn.core.limits import MAX_LENGTH
from rtc_attn.core.targets import Chip
from rtc_attn.core.views import Address, View
from rtc_attn.errors import listed

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


class Disjoint(NamedTuple):
    """Two arrays that must not overlap, unless the pair `unless_same` starts at one address."""

    written: View
    other: View
    need: str = "it needs memory of its own"
    unless_same: tuple[View, View] | None = None


class Adjacent(NamedTuple):
    """Two arrays, by name, of which the second must start at one of `distances` bytes from the first."""

    first: str
    second: str
    distances: tuple[int, ...]
    error: str


@dataclass
class Arguments:
    given: dict[str, View | float]
    chip: Chip | None  # none on the CPU
    results: list[View] = field(default_factory=list)  # to allocate at each call
    disjoint: list[Disjoint] = field(default_factory=list)  # to check at each call
    adjacent: list[Adjacent] = field(default_factory=list)  # to check at each call

    @property
    def floats(self) -> tuple[Dtype, ...]:
        """The unquantised types of bulk data."""
        return FLOATS[:3] if self.chip else FLOATS

    @property
    def denominator_dtype(self) -> Dtype:
        """That which logits are computed in."""
        return Dtype.fp32 if self.chip else Dtype.fp64

    def rename(self, ours: dict[str, str]) -> None:
        """From another library's names to those that our checks ask for. Errors still give the caller's."""
        self.given = {ours.get(name, name): value for name, value in self.given.items()}

    def optional(self, name: str, dtypes: Sequence[Dtype], *layouts: str) -> View | None:
        """An array with one of `dtypes` and the rank of one of `layouts`, which read like "[B, Hq, D]"."""
        return self.array(name, dtypes, *layouts) if name in self.given else None

    def array(self, name: str, dtypes: Sequence[Dtype], *layouts: str) -> View:
        view = self.given.get(name)
        if not isinstance(view, View):
            raise TypeError(f"{name} is {view!r}; it needs an array")
        if view.dtype not in dtypes:
            raise TypeError(f"{view.name} has the dtype {view.dtype}; it needs {listed(dtypes)}")
        if layouts and all(view.ndim != layout.count(",") + 1 for layout in layouts):
            raise ValueError(f"{view.name} has the shape {list(view.shape)}; it needs {listed(layouts)}")
        return view

    def result(self, name: str, dtype: Dtype, shape: tuple[int, ...]) -> View:
        self.results.append(View.dense(name, dtype, shape, Address(name)))
        return self.results[-1]

    def scale(self, name: str) -> View | float | None:
        """A number or an fp32 array."""
        value = self.given.get(name)
        return check_number(name, value) if isinstance(value, float) else self.optional(name, [Dtype.fp32])

    def divisor(self, name: str) -> View | float | None:
        """A scale that values are divided by."""
        scale = self.scale(name)
        if isinstance(scale, float) and np.float32(scale) == 0:
            raise ValueError(f"{name} is {scale}; values are divided by it, so it needs to be nonzero in fp32")
        return scale


def check_shape(view: View, shape: tuple[int, ...], why: str = "") -> View:
    if view.shape != shape:
        raise ValueError(f"{view.name} has the shape {list(view.shape)}; it needs {list(shape)} {why}".rstrip())
    return view


def check_one_value(view: View) -> View:
    """As an array with no axes."""
    if view.size != 1:
        raise ValueError(f"{view.name} has the shape {list(view.shape)}; it needs one value")
    return view.relaid((), ())


def check_broadcast(view: View, shape: tuple[int, ...]) -> View:
    stretched = view.broadcast(shape)
    if stretched is None:
        raise ValueError(f"{view.name} has the shape {list(view.shape)}; it needs to broadcast to {list(shape)}")
    return stretched


def check_writable(view: View) -> View:
    if not view.writable:
        raise ValueError(
            f"{view.name} is read-only, or a Python list, or comes in a DLPack capsule from before version 1.0, "
            "which cannot say that it may be written; it needs to be a writable array"
        )
    if view.size and any(size > 1 and stride == 0 for size, stride in zip(view.shape, view.strides, strict=True)):
        raise ValueError(f"{view.name} is broadcast (byte strides {view.strides}); each element needs its own memory")
    return view


def check_dtype(name: str, value: object, choices: Sequence[Dtype], error: type[Exception] = TypeError) -> Dtype:
    dtype = find_dtype(value)
    if dtype is None or dtype not in choices:
        raise error(f"{name} is {value!r}; it needs {listed(choices)}")
    return dtype


def check_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is a {type(value).__name__}; it needs a number")
    if not abs(float(value)) <= _LARGEST_FLOAT:
        raise ValueError(f"{name} is {value}; it needs to be finite in fp32")
    return float(value)


def check_integer(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}; it needs an integer")
    if int(value) < least:
        raise ValueError(f"{name} is {value}; it needs to be at least {least}")
    return int(value)


def check_count(name: str, value: Any) -> Any:
    """An integer of at least 0, or PyTorch's symbolic size, which `int` would freeze."""
    return value if type(value).__name__ == "SymInt" else check_integer(name, value, 0)


def check_size(name: str, value: object, least: int = 1) -> int:
    if (size := check_integer(name, value, least)) > MAX_LENGTH:
        raise ValueError(f"{name} is {size}; the limit is {MAX_LENGTH}")
    return size


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} is {value!r}; it needs True or False")
    return bool(value)
