"""Symbolic sizes: a function runs once, and its arithmetic is then replayed for other sizes.

While a function is traced, it gets symbols in place of the sizes that vary. Each operation on a symbol adds a line of
Python to the trace, and each comparison adds a guard. A replay whose guards all hold has taken the same branches, so it
returns what the function would:

    def blocks(sizes):                              def replay(s0):
        (tokens,) = sizes                               s1 = s0 + 31
        count = (tokens + 31) // 32                     s2 = s1 // 32
        return [count, 1 if count > 132 else 2]         if not (s2 > 132): return None
                                                        return [s2, 1]

Whatever needs a plain number, such as `range` or `math.log2`, guards that the symbol keeps its value. The
function must not test a size's type, or compute with its text. These symbols have nothing to do with torch.compile's.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Container
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec, TypeVar, cast

R = TypeVar("R")
Args = ParamSpec("Args")
Sizes = tuple[int, ...]

PLAIN_CALLS = 4  # before the first trace, which takes about as long as those
MAX_REPLAYS = 64  # trying this many takes about as long as planning a call

_CURRENT: ContextVar[_Trace | None] = ContextVar("trace", default=None)


def _arithmetic(sign: str, apply: Callable[[Any, Any], Any], neutral: int | None = None) -> tuple[Any, Any]:
    """An operator's method, and its reflected one."""

    def method(a: Any, b: Any) -> Any:
        for kept, other in ((a, b), (b, a)):
            if type(other) is int and other == neutral:
                return kept
        return _current(a, b).assign(f"{_name(a)} {sign} {_name(b)}", apply(_value(a), _value(b)))

    return method, lambda a, b: method(b, a)


def _comparison(sign: str, apply: Callable[[Any, Any], bool]) -> Callable[..., bool]:
    return lambda a, b: _current(a, b).guard(f"{_name(a)} {sign} {_name(b)}", apply(a.value, _value(b)))


class Symbol:
    """A size during a trace, with its present value. It has no hash, so it cannot get into a spec or a cache."""

    __slots__ = ("name", "trace", "value")

    def __init__(self, trace: _Trace, name: str, value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value

    __add__, __radd__ = _arithmetic("+", operator.add, neutral=0)
    __sub__, __rsub__ = _arithmetic("-", operator.sub)
    __mul__, __rmul__ = _arithmetic("*", operator.mul, neutral=1)
    __truediv__, __rtruediv__ = _arithmetic("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __pow__, __rpow__ = _arithmetic("**", operator.pow)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def __neg__(self) -> Any:
        return 0 - self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def _frozen(self) -> Any:
        _current(self).guard(f"{self.name} == {_name(self.value)}", True)
        return self.value

    def __index__(self) -> int:
        return operator.index(self._frozen())

    def __int__(self) -> int:
        return int(self._frozen())

    def __float__(self) -> float:
        return float(self._frozen())

    def __repr__(self) -> str:
        return repr(self.value)  # for messages, which checks build before they know that they need them


@dataclasses.dataclass(slots=True)
class Lazy(Generic[R]):
    """A value that is seldom needed. A replay leaves a function in its place, which builds it when it is called."""

    value: R

    def __call__(self) -> R:
        return self.value


def untraced(function: Callable[Args, R]) -> Callable[Args, R]:
    """A replay calls this function again, so its branches need no guards. It takes no keyword arguments."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        trace = _CURRENT.get()
        if trace and (arguments := trace.source_of(args)):
            source = f"{trace.constant(function)}{arguments}"
            return trace.assign(source, eval(source, trace.values))
        return cast(Any, function)(*args)

    return cast(Callable[Args, R], call)


class _Trace:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}  # of the symbols and the constants, by name
        self._lines: list[str] = []
        self._symbols: dict[str, Symbol] = {}  # by their source, so that nothing is computed twice
        self._guards: set[str] = set()

    def constant(self, value: object) -> str:
        if type(value) is int:
            return repr(value) if value >= 0 else f"({value})"
        self.values[name := f"c{id(value)}"] = value
        return name

    def symbol(self, value: object) -> Symbol:
        self.values[name := f"s{len(self.values)}"] = value
        return Symbol(self, name, value)

    def assign(self, source: str, value: object) -> Symbol:
        if source not in self._symbols:
            self._symbols[source] = symbol = self.symbol(value)
            self._lines.append(f"{symbol.name} = {source}")
        return self._symbols[source]

    def guard(self, condition: str, outcome: bool) -> bool:
        if condition not in self._guards:
            self._guards.add(condition)
            self._lines.append(f"if {'not ' if outcome else ''}({condition}): return None")
        return outcome

    def source_of(self, value: Any) -> str | None:
        """An expression that builds the value again, or None if it holds no symbol."""
        if isinstance(value, Symbol):
            return value.name
        if isinstance(value, tuple | list):
            parts = [("", item) for item in value]
        elif dataclasses.is_dataclass(type(value)):
            parts = [(f"{f.name}=" if f.kw_only else "", getattr(value, f.name)) for f in dataclasses.fields(value)]
        else:
            return None
        sources = [self.source_of(part) for _, part in parts]
        if not any(sources):
            return None
        pairs = zip(parts, sources, strict=True)
        listed = "".join(f"{keyword}{source or self.constant(part)}, " for (keyword, part), source in pairs)
        forms = {tuple: f"({listed})", list: f"[{listed}]", Lazy: f"lambda: {sources[0]}"}
        return forms.get(type(value)) or f"{self.constant(type(value))}({listed})"

    def compiled(self, parameters: list[Symbol], result: object) -> Callable[..., Any]:
        body = [*self._lines, f"return {self.source_of(result) or self.constant(result)}"]
        exec("\n    ".join([f"def replay({', '.join(size.name for size in parameters)}):", *body]), self.values)
        for symbol in self._symbols.values():
            del self.values[symbol.name]
        replay: Callable[..., Any] = self.values["replay"]
        return replay


smaller = untraced(min)  # `min` without a guard


def _current(*operands: object) -> _Trace:
    trace = _CURRENT.get()
    if trace is None or any(isinstance(x, Symbol) and x.trace is not trace for x in operands):
        raise RuntimeError("a symbolic size was used after its trace; only tuples, lists and dataclasses may keep one")
    return trace


def _name(operand: object) -> str:
    return operand.name if isinstance(operand, Symbol) else _current().constant(operand)


def _value(operand: object) -> Any:
    return operand.value if isinstance(operand, Symbol) else operand


def trace_of(function: Callable[[Sizes], R], sizes: Sizes, varying: Container[int]) -> Callable[..., R | None]:
    """The function's replay. `varying` has the positions of the sizes that it may be called with other values of."""
    trace = _Trace()
    symbols: list[Any] = [*map(trace.symbol, sizes)]
    token = _CURRENT.set(trace)
    try:
        result = function(tuple(size if n in varying else int(size) for n, size in enumerate(symbols)))
    finally:
        _CURRENT.reset(token)
    return trace.compiled(symbols, result)


class Replays(Generic[R]):
    """The traces of one function of sizes, whose result is never None."""

    def __init__(self) -> None:
        self._first_sizes: list[Sizes] = []  # of the calls before the first trace
        self._varying: frozenset[int] = frozenset()  # the positions of the sizes that have differed
        self._replays: list[Callable[..., R | None]] = []  # the last one that served comes first

    def __call__(self, function: Callable[[Sizes], R], sizes: Sizes) -> R:
        replays = self._replays  # which is replaced and never changed, since threads share it
        for replay in replays:
            if (result := replay(*sizes)) is not None:
                if replay is not replays[0]:
                    self._replays = [replay, *(other for other in replays if other is not replay)]
                return result
        if len(self._first_sizes) < PLAIN_CALLS:
            result = function(sizes)
            self._first_sizes.append(sizes)
            return result
        if len(replays) < MAX_REPLAYS:
            seen = zip(sizes, *self._first_sizes, strict=True)
            varying = self._varying | {n for n, values in enumerate(seen) if len(set(values)) > 1}
            with contextlib.suppress(Exception):  # the plain call then raises it, with no symbols in the way
                replay = trace_of(function, sizes, varying)
                self._varying, self._replays = varying, [replay, *replays]
                return cast(R, replay(*sizes))
        return function(sizes)
