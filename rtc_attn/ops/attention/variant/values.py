"""The values that a traced function gets in place of numbers. Whatever it computes from them is recorded as steps.

They take Python's operators, and PyTorch's and NumPy's elementwise functions. Dynamo traces through this file.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from rtc_attn.ops.attention.variant.expression import KINDS, Expression, steps_leading_to
from rtc_attn.runtime.arrays import is_torch_tensor, run_while_tracing

MAX_OFFSETS = 12  # of the 16 numbers that a variant may have
MAX_MULTIPLIED_POWER = 8  # an int to a constant power up to this stays an int


class Tape:
    """The steps so far, and the tensors that they read from outside the function."""

    def __init__(self, taken_names: list[str]) -> None:
        self.steps: list[tuple[str, str, tuple[int, ...], str]] = []
        self.captured: dict[str, Any] = {}
        self.offsets: dict[str, int] = {}
        self.lifts_offsets = False
        self._taken_names = taken_names

    def add(self, operator: str, kind: str, *operands: Value, text: str = "") -> Value:
        self.steps.append((operator, kind, tuple([operand.number for operand in operands]), text))
        return Value(self, len(self.steps) - 1, kind)

    def parameter(self, name: str, kind: str, rank: int = 0) -> Value | ArrayValue:
        return ArrayValue(self, name, kind, rank, ()) if rank else self.add("parameter", kind, text=name)

    def capture(self, tensor: Any) -> Value | ArrayValue:
        names = [name for name, known in self.captured.items() if known is tensor]
        name = names[0] if names else f"captured{len(self.captured)}"
        while name in self._taken_names:
            name += "_"
        self.captured[name] = tensor
        return self.parameter(name, kind_named(tensor.dtype), tensor.ndim)

    def offset(self, x: Value) -> Value:
        """With `lifts_offsets`, an int that is added or compared becomes a parameter. It may be a length or a position,
        and each new value would otherwise need new kernels."""
        operator, _, _, text = self.steps[x.number]
        if not (self.lifts_offsets and operator == "constant" and 1 < abs(int(text)) < 2**31):
            return x
        if len(self.offsets) == MAX_OFFSETS:
            return x
        name = f"offset{len(self.offsets)}"
        self.offsets[name] = int(text)
        return self.add("parameter", "int", text=name)

    def expression(self, result: Value) -> Expression:
        return Expression(steps_leading_to(result.number, tuple(self.steps)))

    def value(self, x: Any) -> Value:
        if type(x).__name__ in ("SymInt", "SymFloat"):  # under torch.export
            x = sys.modules["torch"].full((), x)
        x = self.capture(x) if is_torch_tensor(x) else x
        if isinstance(x, Value):
            if x.tape is not self:
                raise TypeError("a traced value was kept from another function")
            return x
        x = x.item() if isinstance(x, np.generic) else x
        if isinstance(x, float):
            return self.add("constant", "float", text=repr(x))
        if isinstance(x, int) and -(2**63) < x < 2**63:
            return self.add("constant", "bool" if isinstance(x, bool) else "int", text=repr(int(x)))
        if isinstance(x, ArrayValue):
            raise TypeError(f"an array of {x.rank} axes has {len(x.indices)} indices; it needs one for each axis")
        raise TypeError(f"a value is a {type(x).__name__}; it needs a number of 64 bits, or an element of an array")


def kind_named(dtype: object) -> str:
    name = str(dtype)
    return "bool" if "bool" in name else "float" if "float" in name else "int" if "int" in name else ""


class ArrayValue:
    """An array that still needs some of its indices."""

    def __init__(self, tape: Tape, name: str, kind: str, rank: int, indices: tuple[Value, ...]) -> None:
        self.tape, self.name, self.kind, self.rank, self.indices = tape, name, kind, rank, indices

    def __getitem__(self, index: Any) -> Value | ArrayValue:
        indices = (*self.indices, *[self.tape.value(x) for x in (index if isinstance(index, tuple) else (index,))])
        if len(indices) > self.rank or any(x.kind != "int" for x in indices):
            raise TypeError(f"the indices are {', '.join([x.kind for x in indices])}; the array needs {self.rank} ints")
        if len(indices) < self.rank:
            return ArrayValue(self.tape, self.name, self.kind, self.rank, indices)
        return self.tape.add("parameter", self.kind, *indices, text=self.name)

    def __iter__(self) -> NoReturn:
        raise TypeError("an array's size is not known while tracing, so it can only be indexed")


def _method(name: str, is_reflected: bool = False) -> Callable[..., Value]:
    def method(self: Value, *others: Any) -> Value:
        return FUNCTIONS[name](self.tape.value(others[0]), self) if is_reflected else FUNCTIONS[name](self, *others)

    return method


class Value:
    device = None  # so that x.to(y.device) changes nothing

    def __init__(self, tape: Tape, number: int, kind: str) -> None:
        self.tape, self.number, self.kind = tape, number, kind

    __add__, __radd__ = _method("add"), _method("add", True)
    __sub__, __rsub__ = _method("sub"), _method("sub", True)
    __mul__, __rmul__ = _method("mul"), _method("mul", True)
    __truediv__, __rtruediv__ = _method("div"), _method("div", True)
    __floordiv__, __rfloordiv__ = _method("floor_divide"), _method("floor_divide", True)
    __mod__, __rmod__ = _method("remainder"), _method("remainder", True)
    __pow__, __rpow__ = _method("pow"), _method("pow", True)
    __and__, __rand__ = _method("and"), _method("and", True)
    __or__, __ror__ = _method("or"), _method("or", True)
    __xor__, __rxor__ = _method("xor"), _method("xor", True)
    __lshift__, __rlshift__ = _method("lshift"), _method("lshift", True)
    __rshift__, __rrshift__ = _method("rshift"), _method("rshift", True)
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")
    __eq__, __ne__ = _method("eq"), _method("ne")  # type: ignore[assignment]
    __neg__, __pos__, __abs__, __invert__ = _method("neg"), _method("clone"), _method("abs"), _method("invert")

    @property
    def dtype(self) -> Any:
        library = sys.modules.get("torch", np)
        return {"bool": library.bool, "int": library.int64, "float": library.float32}[self.kind]

    def __getattr__(self, name: str) -> Callable[..., Value]:
        if name not in FUNCTIONS:
            raise AttributeError(f"a traced value has no {name}")
        return lambda *others, **keywords: FUNCTIONS[name](self, *others, **keywords)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a traced value is neither true nor false. In place of `if`, use where(); of `and`, `or` and `not`, use "
            "&, | and ~; of min() and max(), use minimum() and maximum(); and write a < b < c as (a < b) & (b < c)"
        )

    def __index__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "a traced value is no Python number. In place of math's functions, use PyTorch's or NumPy's; of int() and "
            "float(), use .int() and .float(); and index only PyTorch tensors, or arrays that are parameters"
        )

    __int__ = __float__ = __array__ = __index__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return call_by_name(name_in_pytorch(function), arguments, keywords or {})

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return call_by_name(function.__name__, arguments, keywords)

    def __array_ufunc__(self, function: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
        numbers = [x.item() if isinstance(x, np.ndarray) and x.ndim == 0 else x for x in arguments]  # were scalars
        return call_by_name(function.__name__ if method == "__call__" else method, numbers, keywords)


@run_while_tracing
def name_in_pytorch(function: Any) -> str:
    """That of a function which works in place ends in one underscore."""
    if function is sys.modules["torch"].Tensor.where:
        return "where_method"
    name: str = function.__name__
    if name in ("__bool__", "__int__", "__float__", "and_", "or_"):  # not the casts, nor methods that work in place
        return f"{name.strip('_')}()" if name.startswith("__") else name[:-1]
    if name.startswith("__") or getattr(function, "__module__", "") == "_operator":
        name = name.strip("_")
        return f"{name[1:]}_" if name[0] == "i" and name[1:] in FUNCTIONS else name
    return name


def call_by_name(name: str, arguments: Any, keywords: dict[str, Any]) -> Any:
    """A function of PyTorch or NumPy. It gives NotImplemented if no argument is traced."""
    among = [y for x in (*arguments, *keywords.values()) for y in (x if isinstance(x, (tuple, list)) else (x,))]
    tapes = [x.tape for x in among if isinstance(x, (Value, ArrayValue))]
    if not tapes:
        return NotImplemented
    keywords = dict(keywords)
    tape, (first, *others) = tapes[0], arguments or [keywords.pop("condition" if name == "where" else "input")]
    if name == "getitem":
        array = tape.capture(first) if is_torch_tensor(first) else first
        if not isinstance(array, ArrayValue):
            raise TypeError("a value with no axes was indexed")
        return array[others[0]]
    if name not in FUNCTIONS and name.removeprefix("r") in FUNCTIONS:  # a reflected operator
        return FUNCTIONS[name[1:]](tape.value(others[0]), first)
    if name == "where":  # the function, whose condition comes first
        return where(tape.value(first), *others, **keywords)
    if name not in FUNCTIONS:
        raise TypeError(f"{name} is not among the functions that can be traced")
    return FUNCTIONS[name](tape.value(first), *others, **keywords)


def cast(x: Value, kind: str) -> Value:
    operator, _, _, text = x.tape.steps[x.number]
    if operator == "constant" and x.kind != "float":
        return x.tape.add("constant", kind, text=text if kind != "bool" else "0" if text == "0" else "1")
    return x if x.kind == kind else x.tape.add("cast", kind, x)


def _promoted(first: Value, *others: Any, least: str = "bool") -> list[Value]:
    values = [first, *[first.tape.value(x) for x in others]]
    kind = KINDS[max([KINDS.index(least), *[KINDS.index(x.kind) for x in values]])]
    return [cast(x, kind) for x in values]


def _unary(operator: str) -> Callable[[Value], Value]:
    return lambda x: x.tape.add(operator, "float", cast(x, "float"))


def _binary(operator: str, least: str = "int", result: str | None = None) -> Callable[[Value, Any], Value]:
    def function(x: Value, other: Any) -> Value:
        y = x.tape.value(other)
        if x.kind == y.kind == "bool" and operator == "add":
            raise TypeError("two bools are added, which is a count in Python and `or` in PyTorch; use .int(), or |")
        if x.kind == y.kind == "bool" and operator in ("mul", "min", "max"):
            return x | y if operator == "max" else x & y
        a, b = _promoted(x, y, least=least)
        if a.kind == "int" and operator in ("add", "sub", "lt", "le", "eq"):
            a, b = x.tape.offset(a), x.tape.offset(b)
        if a.kind == "float" and operator in ("and", "or", "xor", "lshift", "rshift"):
            raise TypeError("a bitwise operator got a float; put each comparison in brackets, as in (a < b) & (b < c)")
        return x.tape.add(operator, result or a.kind, a, b)

    return function


def where(condition: Value, input: Any, other: Any) -> Value:
    a, b = _promoted(condition.tape.value(input), other)
    return a.tape.add("where", a.kind, cast(condition, "bool"), a, b)


def _pow(x: Value, exponent: Any) -> Value:
    if isinstance(exponent, int) and 0 < exponent <= MAX_MULTIPLIED_POWER:
        return x * (_pow(x, exponent - 1) if exponent > 1 else 1)
    return _binary("pow", "float")(x, exponent)


def _div(x: Value, other: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "trunc":
        return _sign(x) * _sign(x.tape.value(other)) * (x.abs() // x.tape.value(other).abs())
    return _binary("div", "float")(x, other) if rounding_mode is None else x // other


def _sign(x: Value) -> Value:
    return cast((x > 0) - (x < 0), "float" if x.kind == "float" else "int")


def _clamp(x: Value, min: Any = None, max: Any = None) -> Value:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


def _to(x: Value, *places: Any, dtype: Any = None, device: Any = None) -> Value:
    """A dtype counts only by its kind, and a device not at all."""
    named = [place.dtype if isinstance(place, Value) or is_torch_tensor(place) else place for place in (*places, dtype)]
    kinds = [kind_named(place) for place in named if kind_named(place)]
    return cast(x, kinds[0]) if kinds else x


def _full_like(x: Value, fill_value: Any, dtype: Any = None, device: Any = None) -> Value:
    return cast(x.tape.value(fill_value), kind_named(dtype) or x.kind)


def _rounding(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: function(x) if x.kind == "float" else x


# Each row has all the names that PyTorch and NumPy have for one function.
_BY_NAMES: dict[str, Callable[..., Value]] = {
    "add": _binary("add"),
    "sub subtract": _binary("sub"),
    "mul multiply": _binary("mul"),
    "div divide true_divide truediv": _div,
    "floor_divide floordiv": _binary("floordiv"),
    "remainder mod": _binary("mod"),
    "pow power": _pow,
    "minimum min": _binary("min"),
    "maximum max": _binary("max"),
    "lt less": _binary("lt", result="bool"),
    "le less_equal": _binary("le", result="bool"),
    "eq equal": _binary("eq", result="bool"),
    "gt greater": lambda x, other: x.tape.value(other) < x,
    "ge greater_equal": lambda x, other: x.tape.value(other) <= x,
    "ne not_equal": lambda x, other: (x == other) ^ True,
    "and bitwise_and": _binary("and", "bool"),
    "or bitwise_or": _binary("or", "bool"),
    "xor bitwise_xor": _binary("xor", "bool"),
    "invert bitwise_not": lambda x: x ^ (True if x.kind == "bool" else -1),
    "lshift left_shift bitwise_left_shift": _binary("lshift"),
    "rshift right_shift bitwise_right_shift": _binary("rshift"),
    "logical_and": lambda x, other: x.bool() & x.tape.value(other).bool(),
    "logical_or": lambda x, other: x.bool() | x.tape.value(other).bool(),
    "logical_xor": lambda x, other: x.bool() ^ x.tape.value(other).bool(),
    "logical_not": lambda x: x.bool() ^ True,
    "neg negative": lambda x: x * -1,
    "abs absolute": lambda x: x if x.kind == "bool" else x.tape.add("abs", x.kind, x),
    "sign": _sign,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "relu": lambda x, inplace=False: where(x > 0, x, 0),
    "log10": lambda x: x.log() / math.log(10),
    "floor": _rounding(_unary("floor")),
    "ceil": _rounding(lambda x: (x * -1).floor() * -1),
    "round rint": _rounding(_unary("rint")),
    "clamp clip": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min=min),
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "where where_method": lambda x, condition, other: where(x.tape.value(condition), x, other),
    "masked_fill": lambda x, mask, value: where(x.tape.value(mask), value, x),
    "to astype type type_as": _to,
    "bool": lambda x: cast(x, "bool"),
    "int long": lambda x: cast(x, "int"),
    "float double half bfloat16": lambda x: cast(x, "float"),
    "clone pos positive": lambda x: x,
    "full_like": _full_like,
    "zeros_like": lambda x, **keywords: _full_like(x, 0, **keywords),
    "ones_like": lambda x, **keywords: _full_like(x, 1, **keywords),
    "new_zeros": lambda x, size, **keywords: _full_like(x, 0, **keywords),
    "new_ones": lambda x, size, **keywords: _full_like(x, 1, **keywords),
    **{name: _unary(name) for name in ("exp", "exp2", "log", "log2", "log1p", "tanh", "sigmoid", "sqrt", "sin", "cos")},
}
FUNCTIONS = {name: function for names, function in _BY_NAMES.items() for name in names.split()}
