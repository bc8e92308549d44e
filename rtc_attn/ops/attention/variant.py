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
    """A change to the scores of `attention` and `paged_attention`, on a GPU.

    The expressions are code: they are compiled and run as they are, so take them only from those you trust.

    Args:
        score: a C++ expression for the new score. What Python would read differently, such as `a // b`, is refused.
        keep: one that is true where the key stays visible.
        parameters: numbers and arrays, which the expressions use by name. They also see the float `score`, as it
            was before the change, and the ints `batch`, `head`, `q_pos` and `k_pos`.

    Example:
        softcap = Variant(score="cap * tanh(score / cap)", cap=30.0)
        attention(q, k, v, variant=softcap)
        attention(q, k, v, variant=softcap.with_values(cap=50.0))  # compiles nothing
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
        """The same expressions with other values, which need no new kernel while their dtypes and ranks stay.

        A float, an int or a bool stays one, since its type decides what an expression such as `q_pos / n` means.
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
