"""Attention variants, written as C++ expressions and compiled into the kernels."""

from __future__ import annotations

import math
import numbers
import struct
from typing import Any

import numpy as np

from rtc_attn.core.arguments import check_number
from rtc_attn.core.limits import MAX_LENGTH
from rtc_attn.errors import listed
from rtc_attn.ops.attention.variant_code import VariantCode
from rtc_attn.ops.attention.variant_text import check_text
from rtc_attn.runtime.device_constant import DeviceConstant

_SMALLEST_FLOAT = 2.0**-126  # below it fp32 loses digits, and has no inverse


class Variant:
    """Your own score modification or mask, compiled into the kernels of `attention` and `paged_attention`.

    Pass it as their `variant`, which needs a GPU. It applies after `scale`, ALiBi and `softcap`, and before `bias`.

    The expressions are code. They are compiled and run as they are, so accept them only from people you trust. They can
    use your parameters and these names:

        score          float: the score before the variant changes it
        batch, head    int: the index of the sequence, and of the query head
        q_pos, k_pos   int: the position of the query and of the key; the last query lines up with the last key
        inf, abs, min, max, clamp, exp, exp2, log, log2, sigmoid, tanh, sqrt

    Args:
        score: a C++ expression for the new score.
        keep: a C++ expression that is true for the keys that stay visible. Give `score`, `keep` or both.
        **parameters: values that the expressions read by name. Up to 16 are floats, ints or bools, of 32 bits. Up to 8
            are arrays with at most 4 axes, read as `name[i][j]`, where each index is clamped to its axis.

    Raises:
        TypeError: there is no expression, or an argument has the wrong type or dtype.
        ValueError: the text would mean something else in Python, such as `a // b`, or a parameter is beyond the limits.
            Other mistakes in the text raise `CompileError` at the attention call.

    Example:
        >>> from rtc_attn.experimental import Variant
        >>> dilated = Variant(keep="(q_pos - k_pos) % step == 0", step=2)
        >>> softcap = Variant(score="cap * tanh(score / cap)", cap=30.0)
        >>> repr(softcap.with_values(cap=50.0))  # the same kernel serves both
        "Variant(score='cap * tanh(score / cap)', cap=50.0)"
        >>> # On a GPU: out = rtc_attn.attention(q, k, v, causal=True, variant=softcap)
    """

    def __init__(self, score: str | None = None, keep: str | None = None, **parameters: Any) -> None:
        if score is None and keep is None:
            raise TypeError("a Variant needs an expression: score, keep or both")
        self._values = {name: _checked(f"variant.{name}", parameters[name]) for name in sorted(parameters)}
        scalars = {name: value for name, value in self._values.items() if not isinstance(value, DeviceConstant)}
        self._arrays = {name: value for name, value in self._values.items() if isinstance(value, DeviceConstant)}
        self._scalars = tuple(map(_bits, scalars.values()))
        self._code = VariantCode(
            score,
            keep,
            tuple((name, type(value).__name__) for name, value in scalars.items()),
            tuple((name, constant.view.dtype, constant.view.ndim) for name, constant in self._arrays.items()),
        )
        check_text(self._code)

    def with_values(self, **parameters: Any) -> Variant:
        """Give some of the `parameters` other values. That needs no new kernel while their dtypes and ranks stay.

        Returns:
            A new `Variant` with the same expressions. An int that you give for a float parameter becomes a float.

        Raises:
            TypeError: a name is unknown, or a value changes between float, int and bool in any other way. The type
                decides what an expression such as `q_pos / n` means.
            ValueError: a value is out of range.
        """
        kinds = self._code.kinds()
        for name, value in parameters.items():
            if name not in self._values:
                known = listed(self._values) if self._values else "none"
                raise TypeError(f"the variant has no parameter {name}; it has {known}")
            if kinds[name] == "float" and isinstance(value, numbers.Integral) and not isinstance(value, bool):
                parameters[name] = check_number(f"variant.{name}", value)
        changed = Variant(self._code.score, self._code.keep, **self._values | parameters)
        for name, kind in changed._code.kinds().items():
            if kind != kinds[name]:
                raise TypeError(
                    f"variant.{name} has the type {kinds[name]} and was given {kind}; "
                    "another type can change what the expressions mean, so it needs a new Variant"
                )
        return changed

    def __repr__(self) -> str:
        def show(value: DeviceConstant | float) -> str:
            return (
                f"<{value.view.dtype} {list(value.view.shape)}>" if isinstance(value, DeviceConstant) else repr(value)
            )

        return f"Variant({', '.join([str(self._code), *(f'{k}={show(v)}' for k, v in self._values.items())])})"


def _checked(name: str, value: Any) -> DeviceConstant | float:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral):
        if not -(2**31) <= int(value) < 2**31:
            raise ValueError(f"{name} is {value}; an integer needs to fit 32 bits")
        return int(value)
    if isinstance(value, numbers.Real):
        if 0 < abs(float(value)) < _SMALLEST_FLOAT:
            raise ValueError(
                f"{name} is {value}, too small for fp32; it needs to be 0 or at least {_SMALLEST_FLOAT:.3g}"
            )
        return float(value) if value in (math.inf, -math.inf) else check_number(name, value)
    constant = value if isinstance(value, DeviceConstant) else DeviceConstant(name, value)
    if not all(0 < size <= MAX_LENGTH for size in constant.view.shape):
        raise ValueError(
            f"{name} has the shape {list(constant.view.shape)}; each size needs to be from 1 to {MAX_LENGTH}"
        )
    return constant


def _bits(value: float) -> int:
    """Calls are told apart by these, since -0.0 == 0.0."""
    return int.from_bytes(struct.pack("<f" if isinstance(value, float) else "<i", value), "little")


def add_variant(variant: object, arrays: dict[str, Any], options: dict[str, Any]) -> None:
    """Put a variant among the arguments of an operation."""
    if not isinstance(variant, Variant):
        raise TypeError(f"variant is a {type(variant).__name__}; it needs an rtc_attn.experimental.Variant")
    arrays |= {f"variant.{name}": constant.beside("q", arrays["q"]) for name, constant in variant._arrays.items()}
    options["variant"] = variant._code, variant._scalars
