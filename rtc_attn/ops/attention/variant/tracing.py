"""Calls a user's function on traced values, and says which line is at fault if that fails."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable
from typing import Any

from rtc_attn.errors import listed
from rtc_attn.ops.attention.variant.expression import INPUTS, Expression
from rtc_attn.ops.attention.variant.values import Tape, cast
from rtc_attn.runtime.arrays import is_traced

_LIBRARIES = ("rtc_attn", "torch", "numpy")


class Retraced:
    """A function that is traced anew at each call, as FlexAttention's are, and whose errors call it `name`. It gets all
    inputs and parameters by name, since Dynamo cannot read a signature."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self.function = name, function

    def __call__(self, **values: Any) -> Any:
        return self.function(**values)


def trace(name: str, function: Callable[..., Any], tape: Tape, parameters: dict[str, tuple[str, int]]) -> Expression:
    """`name` is "score" or "keep". `parameters` has the kind and the rank of each."""
    values = {key: tape.parameter(key, kind, rank) for key, (kind, rank) in parameters.items()}
    values |= {key: tape.add("input", kind, text=key) for key, kind in INPUTS.items()}
    by_position, by_name = _arguments(name, function, list(parameters))
    label, tape.lifts_offsets = (function.name, True) if isinstance(function, Retraced) else (name, False)
    try:
        result = function(*[values[key] for key in by_position], **{key: values[key] for key in by_name})
    except Exception as error:
        raise TypeError(f"{label} cannot be traced: {error}{'' if is_traced() else _users_line(error)}") from error
    try:
        value = tape.value(result)
    except TypeError as error:
        raise TypeError(f"{label} returns no number: {error}") from None
    if name == "keep" and value.kind != "bool":
        raise TypeError(f"{label} returns {'an' if value.kind == 'int' else 'a'} {value.kind}; it needs a comparison")
    return tape.expression(cast(value, "float" if name == "score" else "bool"))


def _arguments(name: str, function: Callable[..., Any], parameters: list[str]) -> tuple[list[str], list[str]]:
    """The inputs and parameters that the function takes by position, and those that it takes by name."""
    known = [*INPUTS, *parameters]
    if isinstance(function, Retraced):
        return [], known
    declared = list(inspect.signature(function).parameters.values())
    plain = [x for x in declared if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    given = [x.name for x in plain if x.name in INPUTS or (x.default is x.empty and x.name not in parameters)]
    by_name = [x.name for x in declared if x.name in known and x.name not in given]
    if any(x.kind == x.VAR_KEYWORD for x in declared):
        by_name += [key for key in parameters if key not in by_name]
    if any(x.kind == x.VAR_POSITIONAL for x in declared):
        return list(INPUTS), by_name
    if all(key in INPUTS for key in given):
        return [], given + by_name
    # A fifth argument of `keep` might be a misspelt parameter.
    inputs = list(INPUTS)[1:] if name == "keep" and given[0] not in ("score", "s", "_") else list(INPUTS)
    if len(given) != len(inputs) or any(key in INPUTS and key != wanted for key, wanted in zip(given, inputs)):  # noqa: B905
        raise TypeError(
            f"{name} takes ({', '.join(given)}); it needs ({', '.join(inputs)}) in that order, or arguments that are "
            f"all named {listed(known)}"
        )
    return inputs, by_name


def _users_line(error: Exception) -> str:
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    ]
    return "".join(["\n", *traceback.StackSummary.extract(iter(frames[-1:])).format()]).rstrip()
