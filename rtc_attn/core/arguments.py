"""The checks that operations share. Each error names the argument, what it got and what it needs."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rtc_attn.core.dtypes import EIGHT_BIT, FLOATS, KV_FORMATS, Dtype, find_dtype, listed
from rtc_attn.core.views import Address, View
from rtc_attn.jit.program import Chip
from rtc_attn.ops.attention.problem import MAX_LENGTH
from rtc_attn.runtime.overlap import Apart

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


@dataclass
class Arguments:
    given: dict[str, View | float]
    chip: Chip | None  # none on the CPU
    results: list[View] = field(default_factory=list)  # to allocate at each call
    apart: list[Apart] = field(default_factory=list)  # to check at each call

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

    def out(self, shape: tuple[int, ...], dtypes: Sequence[Dtype], asked: object, default: Dtype) -> View:
        """The caller's `out`, or a new array of the type that `out_dtype` asks for."""
        dtype = None if asked is None else check_dtype("out_dtype", asked, dtypes)
        out = self.optional("out", dtypes)
        if out is None:
            return self.result("out", dtype or default, shape)
        if dtype and dtype != out.dtype:
            raise TypeError(f"out has the dtype {out.dtype}, but out_dtype is {dtype}; they need to agree")
        return check_writable(check_shape(out, shape))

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

    def stored(self, name: str, kv_format: object, *layouts: str) -> View:
        """An array that may be quantised. The bytes of a uint8 one mean what `kv_format` says."""
        view = self.array(name, (*self.floats, *EIGHT_BIT, Dtype.uint8), *layouts)
        meaning = None if kv_format is None else check_dtype("kv_format", kv_format, KV_FORMATS, ValueError)
        if view.dtype is Dtype.uint8:
            if meaning is None:
                raise TypeError(f"{view.name} is uint8, so kv_format needs to say what it holds: {listed(KV_FORMATS)}")
            return view.reinterpreted(meaning)
        if meaning and meaning != view.dtype:
            raise ValueError(f"kv_format is {meaning}, but {view.name} is {view.dtype}; it is for uint8 arrays")
        return view

    def keys_and_values(self, k_name: str, v_name: str, kv_format: object, layout: str) -> tuple[View, View]:
        k, v = (self.stored(name, kv_format, layout) for name in (k_name, v_name))
        if v.dtype != k.dtype:
            raise TypeError(f"{v.name} has the dtype {v.dtype}; it needs that of {k.name}, {k.dtype}")
        return k, check_shape(v, (*k.shape[:-1], v.shape[-1]), f"to match {k.name}")

    def caches(self, layout: object, kv_format: object) -> tuple[View, View]:
        """Both caches as [pages, block_size, Hk, D]."""
        if not isinstance(layout, str) or layout not in ("NHD", "HND"):
            raise ValueError(f'layout is {layout!r}; it needs "NHD" or "HND"')
        form = "[pages, block_size, Hk, D]" if layout == "NHD" else "[pages, Hk, block_size, D]"
        k, v = self.keys_and_values("k_cache", "v_cache", kv_format, form)
        if 0 in k.shape[1:]:
            raise ValueError(f"{k.name} has the shape {list(k.shape)}; it needs {form} with only pages allowed to be 0")
        return check_page_size(as_nhd(k, layout)), check_page_size(as_nhd(v, layout))


def as_nhd(cache: View, layout: object) -> View:
    """Also the way back, since the two layouts differ by one swap."""
    return cache.transposed(0, 2, 1, 3) if layout == "HND" else cache


def check_page_size(cache: View) -> View:
    """Of a cache [pages, block_size, Hk, D]."""
    for size, what in zip(cache.shape[1:], ("slots in a page", "heads", "channels"), strict=True):
        check_limit(cache.name, size, what)
    return cache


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


def check_integers_have_scale(name: str, scale: View | float | None, stored: View) -> None:
    """For an array that floats are written to."""
    if scale is None and stored.dtype in (Dtype.int8, Dtype.uint8_offset):
        raise TypeError(
            f"{name} was left out and {stored.name} is {stored.dtype}, so values would be rounded to whole numbers; "
            f"it needs a scale, or {name}=1.0 if that is meant"
        )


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


def check_size(name: str, value: object, least: int = 1) -> int:
    if (size := check_integer(name, value, least)) > MAX_LENGTH:
        raise ValueError(f"{name} is {size}; the limit is {MAX_LENGTH}")
    return size


def check_limit(name: str, count: int, what: str, limit: int = MAX_LENGTH) -> None:
    """For a size that the kernels count in 32 bits. docs/api.md lists them all."""
    if count > limit:
        raise ValueError(f"{name} has {count} {what}; the limit is {limit}")


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} is {value!r}; it needs True or False")
    return bool(value)
