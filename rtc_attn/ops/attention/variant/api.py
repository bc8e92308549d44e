"""`Variant`: a user's own score modification or mask."""

from __future__ import annotations

import math
import numbers
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from rtc_attn.core.arguments import check_number
from rtc_attn.core.limits import MAX_LENGTH
from rtc_attn.errors import listed
from rtc_attn.ops.attention.variant.code import VariantCode, kind_of
from rtc_attn.ops.attention.variant.expression import Expression
from rtc_attn.ops.attention.variant.text import check_text
from rtc_attn.ops.attention.variant.tracing import trace
from rtc_attn.ops.attention.variant.values import Tape
from rtc_attn.runtime.arrays import is_torch_tensor
from rtc_attn.runtime.device_constant import DeviceConstant

_SMALLEST_FLOAT = 2.0**-126  # below it fp32 loses digits, and has no inverse

_Part = Callable[..., Any] | str | Expression | None


class Variant:
    """Your own score modification or mask, compiled into the kernels of `attention` and `paged_attention`.

    Pass it as their `variant`. It applies after `scale`, ALiBi and `softcap`, and before `bias`.

    `score` and `keep` are Python functions. They take these five inputs in this order, or any of them by name, and then
    your parameters by name:

        score          float: the score before the variant changes it
        batch, head    int: the index of the sequence, and of the query head
        q_pos, k_pos   int: the position of the query and of the key; the last query lines up with the last key

    Each is called once, here, on values that record what is computed from them. So it can use Python's operators and
    PyTorch's or NumPy's elementwise functions, and index PyTorch tensors, but it cannot branch on its inputs.

    Either may instead be a C++ expression of the same names, which needs a GPU. It is compiled and run as it is, so
    accept one only from people you trust.

    Args:
        score: gives the new score.
        keep: gives whether the key stays visible. Give `score`, `keep` or both.
        **parameters: values that they read by name. Up to 16 are floats, ints or bools, of 32 bits. Up to 8 are arrays
            with at most 4 axes, where each index is clamped to its axis.

    Raises:
        TypeError: there is neither `score` nor `keep`, a function cannot be traced, or an argument has the wrong type.
        ValueError: a parameter is beyond the limits, or C++ would mean something else in Python, such as `a // b`.
            Other mistakes in C++ raise `CompileError` at the attention call.

    Example:
        >>> import numpy as np
        >>> from rtc_attn import attention
        >>> from rtc_attn.experimental import Variant
        >>> softcap = Variant(score=lambda score, cap: cap * np.tanh(score / cap), cap=30.0)
        >>> repr(softcap.with_values(cap=50.0))  # the same kernel serves both
        'Variant(score=<function of score>, cap=50.0)'
        >>> dilated = Variant(keep=lambda q_pos, k_pos, step: (q_pos - k_pos) % step == 0, step=2)
        >>> q, v = np.ones((1, 4, 1, 64), np.float16), np.zeros((1, 4, 1, 64), np.float16)
        >>> v[0, 0] = 6  # the values of the four tokens are 6, 0, 0 and 0
        >>> attention(q, q, v, causal=True, variant=dilated)[0, :, 0, 0].tolist()
        [6.0, 0.0, 3.0, 0.0]
    """

    def __init__(self, score: _Part = None, keep: _Part = None, **parameters: Any) -> None:
        if score is None and keep is None:
            raise TypeError("a Variant needs an expression: score, keep or both")
        values = {name: _checked(f"variant.{name}", value) for name, value in parameters.items()}
        tape, types = Tape(list(values)), {name: _type_of(value) for name, value in values.items()}
        parts = [
            trace(name, part, tape, types) if callable(part) else part
            for name, part in (("score", score), ("keep", keep))
        ]
        values |= tape.offsets | {name: _checked(f"variant.{name}", tensor) for name, tensor in tape.captured.items()}
        self._values = {name: values[name] for name in sorted(values)}
        scalars = {name: value for name, value in self._values.items() if not isinstance(value, DeviceConstant)}
        self._arrays = {name: value for name, value in self._values.items() if isinstance(value, DeviceConstant)}
        self._scalars = tuple([_bits(value) for value in scalars.values()])
        self._code = VariantCode(
            parts[0],
            parts[1],
            tuple([(name, _type_of(value)[0]) for name, value in scalars.items()]),
            tuple([(name, constant.view.dtype, constant.view.ndim) for name, constant in self._arrays.items()]),
        )
        if isinstance(score, str) or isinstance(keep, str):
            check_text(self._code)

    def with_values(self, **parameters: Any) -> Variant:
        """Give some of the `parameters` other values. That needs no new kernel while their dtypes and ranks stay.

        Returns:
            A new `Variant` with the same expressions. An int that you give for a float parameter becomes a float.

        Raises:
            TypeError: a name is unknown, or a value changes between float, int and bool in any other way. The type
                decides what an expression such as `q_pos / n` means.
            ValueError: a value is out of range, or an array that a function reads gets another number of axes.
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


def _type_of(value: DeviceConstant | float) -> tuple[str, int]:
    """Its kind and its number of axes."""
    if isinstance(value, DeviceConstant):
        return kind_of(value.view.dtype), value.view.ndim
    return "bool" if isinstance(value, bool) else "int" if isinstance(value, int) else "float", 0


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
    for name, constant in variant._arrays.items():
        array, q = constant.beside("q", arrays["q"]), arrays["q"]
        is_number = is_torch_tensor(array) and array.ndim == 0 and array.is_cpu  # which PyTorch takes on any device
        arrays[f"variant.{name}"] = array.to(q.device) if is_number and is_torch_tensor(q) else array
    options["variant"] = variant._code, variant._scalars
