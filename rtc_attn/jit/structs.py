"""Parameter structs. One annotated class gives both the C++ declaration and the bytes to launch with."""

from __future__ import annotations

import enum
import functools
import struct
import sys
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.limits import ceil_div
from rtc_attn.core.symbolic import Symbol, untraced
from rtc_attn.core.views import Address, View

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:  # `typing` has it from Python 3.11, and only type checkers need it

    def dataclass_transform(**_):
        return lambda cls: cls


@dataclass(frozen=True)
class Scalar:
    c_type: str
    code: str  # as the struct module spells it
    module: str | None = None  # that declares the type, unless C++ has it


I32 = Annotated[int, Scalar("i32", "i")]
U32 = Annotated[int, Scalar("u32", "I")]
I64 = Annotated[int, Scalar("i64", "q")]
F32 = Annotated[float, Scalar("float", "f")]
F64 = Annotated[float, Scalar("double", "d")]
Pointer = Annotated[Address | None, Scalar("char*", "Q")]

# An integer that changes from call to call. It is filled in at each launch, as a pointer is.
RUNTIME_SCALAR = "runtime_scalar"
RuntimeScalar = Annotated[Address | None, Scalar("i64", "q")]

MAP_BYTES = 128


@dataclass_transform(frozen_default=True)
class Struct:
    """Each subclass is a frozen dataclass, whose fields have the types above or are enums, structs or arrays."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)


class Tensor(Struct):
    data: Pointer = None
    stride: Annotated[tuple[I64, ...], 4] = (0, 0, 0, 0)  # in bytes
    dtype: Dtype = Dtype.fp32
    value: F32 = 1.0  # stands for every element when there is no data


ABSENT = Tensor()


def tensor(x: View | float | None) -> Tensor:
    if isinstance(x, View):
        return Tensor(x.address, x.strides + (0,) * (4 - x.ndim), x.dtype)
    return Tensor() if x is None else Tensor(value=x)


class Divisor(Struct):
    """x // value is x * multiplier >> shift, for x below 2^31."""

    value: U32
    multiplier: U32
    shift: U32


_bit_length = untraced(int.bit_length)


def divisor(value: int) -> Divisor:
    shift = 31 + _bit_length(value - 1)
    return Divisor(value, ceil_div(2**shift, value), shift)


@dataclass(frozen=True)
class TensorMap:
    """How Hopper's copy engine sees an array of four axes, innermost first. It loads boxes with the 128-byte swizzle.

    The driver encodes it, pointer included. Maps come first in a kernel's parameters, which keeps them aligned.
    """

    address: Address
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of all axes but the innermost, which is dense
    box: tuple[int, ...]


Map = Annotated[TensorMap | None, Scalar("TensorMap", "M", __name__)]
Blank = Address | TensorMap | Symbol
_DECLARED = (Struct, enum.IntEnum, TensorMap)


def tensor_map(view: View, *box: int) -> TensorMap:
    """For boxes of 128 bytes of the last axis, by `box` along the two before it, innermost first."""
    itemsize = view.dtype.itemsize
    strides = tuple(stride if size > 1 else 16 for size, stride in zip(view.shape, view.strides, strict=True))
    if max(strides) >= 2**40:
        raise ValueError(f"{view.name} has a stride of {max(strides)} bytes; on Hopper the limit is {2**40 - 16}")
    return TensorMap(view.address, itemsize, view.shape[::-1], strides[2::-1], (128 // itemsize, *box, 1))


@dataclass(frozen=True)
class _Field:
    name: str
    kind: Scalar | type
    count: int | None  # for an array, declared as Annotated[tuple[T, ...], count]


def _kind(hint: Any, count: int | None = None) -> tuple[Scalar | type, int | None]:
    if is_dataclass(hint):
        return typing.cast(type, hint), count
    if isinstance(hint, enum.EnumMeta):
        return Scalar(hint.__name__, "i", hint.__module__), count
    base, note = typing.get_args(hint)
    return (note, count) if isinstance(note, Scalar) else _kind(typing.get_args(base)[0], note)


@functools.cache
def _annotated_kind(module: str, annotation: Any) -> tuple[Scalar | type, int | None]:
    """Most fields share a few annotations, and typing.get_type_hints would evaluate each one anew."""
    return _kind(eval(annotation, vars(sys.modules[module])) if isinstance(annotation, str) else annotation)


@functools.cache
def _fields(cls: type) -> tuple[_Field, ...]:
    hints: dict[str, Any] = {field.name: field.type for field in fields(cls)}
    return tuple(_Field(name, *_annotated_kind(cls.__module__, hint)) for name, hint in hints.items())


@functools.cache
def _format(cls: type) -> str:
    """Every struct is aligned and padded to 8 bytes, which is what "0Q" does."""
    codes = ((f.kind.code if isinstance(f.kind, Scalar) else _format(f.kind)) * (f.count or 1) for f in _fields(cls))
    return f"0Q{''.join(codes)}0Q"


@functools.cache
def _struct(cls: type) -> struct.Struct:
    layout = _format(cls).replace("M", f"{MAP_BYTES}s")
    return struct.Struct(f"{layout}{-struct.calcsize(layout) % 64 if 'M' in _format(cls) else 0}x")


def _values(params: Any) -> Iterator[Any]:
    for field in _fields(params.__class__):
        value = getattr(params, field.name)
        items = value if field.count else (value,)
        if isinstance(field.kind, Scalar):
            yield from items
        else:
            for item in items:
                yield from _values(item)


@functools.cache
def _offsets(cls: type) -> tuple[int, ...]:
    offsets, end = [], 0
    for code in _format(cls).replace("0Q", "|"):
        size = 8 if code == "|" else MAP_BYTES if code == "M" else struct.calcsize(code)
        end += -end % size
        if code != "|":
            offsets.append(end)
            end += size
    return tuple(offsets)


def pack(params: Any) -> tuple[bytes, list[tuple[int, str, Blank]]]:
    """The struct's bytes with every blank as zeros, and the byte offset and `struct` code of each one to fill in."""
    cls, values, blanks = params.__class__, list(_values(params)), []
    for n, (at, code, value) in enumerate(zip(_offsets(cls), _format(cls).replace("0Q", ""), values, strict=True)):
        if value is None or isinstance(value, Blank):
            values[n] = b"" if code == "M" else 0
            if value is not None:
                blanks.append((at, code, value))
    return _struct(cls).pack(*values), blanks


def declare_module(module: ModuleType) -> tuple[list[str], set[str]]:
    """The C++ for a module's structs, enums and KERNEL_CONSTANTS, and the other modules that its fields draw on."""
    defined = [x for x in vars(module).values() if isinstance(x, type) and x.__module__ == module.__name__]
    classes: list[type] = [cls for cls in defined if cls is not Struct and issubclass(cls, _DECLARED)]
    kinds = [field.kind for cls in classes if Struct in cls.__bases__ for field in _fields(cls)]
    needed = {kind.module if isinstance(kind, Scalar) else kind.__module__ for kind in kinds}
    declarations = [*map(_declare, classes), declare_constants(getattr(module, "KERNEL_CONSTANTS", {}))]
    return declarations, {name for name in needed if name and name != module.__name__}


def _declare(cls: type) -> str:
    """The C++ declaration of a struct or an enum."""
    if hasattr(cls, "__members__"):
        members = ", ".join(f"{name} = {member.value}" for name, member in cls.__members__.items())
        return f"enum class {cls.__name__} : i32 {{ {members} }};"
    if cls is TensorMap:
        return f"struct alignas(64) TensorMap {{ char opaque[{MAP_BYTES}]; }};"
    lines = [f"struct alignas({64 if 'M' in _format(cls) else 8}) {cls.__name__} {{"]
    for field in _fields(cls):
        c_type = field.kind.c_type if isinstance(field.kind, Scalar) else field.kind.__name__
        lines.append(f"  {c_type} {field.name}{f'[{field.count}]' if field.count else ''};")
    lines.append(f"}};\nstatic_assert(sizeof({cls.__name__}) == {_struct(cls).size});")
    return "\n".join(lines)


def declare_constants(constants: Mapping[str, bool | int | float]) -> str:
    def line(name: str, value: bool | int | float) -> str:
        if isinstance(value, enum.Enum):
            return f"constexpr auto {name} = {type(value).__name__}::{value.name};"
        if isinstance(value, float):
            return f"constexpr float {name} = {value!r}f;"
        return f"constexpr {type(value).__name__} {name} = {str(value).lower()};"

    return "\n".join(line(name, value) for name, value in constants.items())
