"""A variant's functions in NumPy, for the CPU path."""

from typing import Any

import numpy as np

from rtc_attn.core.numerics import Array, to_real
from rtc_attn.ops.attention.variant.code import BoundVariant
from rtc_attn.ops.attention.variant.derivative import derivative
from rtc_attn.ops.attention.variant.expression import OPERATORS, Expression, TracedStep, constant_of

_DTYPES = {"bool": np.bool_, "int": np.int64, "float": np.float32}
_LARGEST_INT = 2.0**62  # that a float converts to


def apply_variant(variant: BoundVariant[Array], with_slope: bool, **inputs: Any) -> tuple[Array, Any, Any]:
    """The new scores, their derivative, and which keys are kept. `inputs` broadcast to the shape of the scores."""
    code, score = variant.code, inputs["score"]
    names = inputs | variant.numbers() | {name: x for (name, _, _), x in zip(code.arrays, variant.arrays, strict=True)}
    slope = _evaluate(derivative(code.score), names) if with_slope and isinstance(code.score, Expression) else 1.0
    if isinstance(code.score, Expression):
        score = np.broadcast_to(_evaluate(code.score, names), score.shape).copy()
    return score, slope, _evaluate(code.keep, names) if isinstance(code.keep, Expression) else True


def _evaluate(expression: Expression, names: dict[str, Any]) -> Any:
    values: list[Any] = []
    last_reader = {operand: number for number, step in enumerate(expression.steps) for operand in step.operands}
    with np.errstate(all="ignore"):  # as on a GPU, where hidden scores are computed too
        for number, step in enumerate(expression.steps):
            value = np.asarray(_value(step, [values[n] for n in step.operands], names))
            values.append(value if _stays_wide(step, value, names) else value.astype(_DTYPES[step.kind], copy=False))
            for operand in step.operands:
                values[operand] = None if last_reader[operand] == number else values[operand]
    return values[-1]


def _stays_wide(step: TracedStep, value: Array, names: dict[str, Any]) -> bool:
    """Only the score and fp64 arrays bring in fp64. The rest is in fp32, as in the kernels and in PyTorch, since a
    comparison or a floor may hinge on the rounding."""
    if step.operator == "parameter":
        return getattr(names[step.text], "dtype", None) == np.float64
    return value.dtype == np.float64 and step.kind == "float" and step.operator not in ("constant", "cast")


def _value(step: TracedStep, operands: list[Any], names: dict[str, Any]) -> Any:
    if step.operator == "constant":
        return constant_of(step)
    if step.operator == "cast":
        (x,) = operands
        return np.nan_to_num(x).clip(-_LARGEST_INT, _LARGEST_INT) if step.kind == "int" and x.dtype.kind == "f" else x
    if step.operator in OPERATORS:
        return OPERATORS[step.operator].numpy(*operands)
    value = names[step.text]
    if step.operator == "input" or not isinstance(value, np.ndarray):
        return value
    axes = zip(operands, value.shape, strict=True)
    elements = np.asarray(value[tuple(np.where(i < 0, i + size, i).clip(0, size - 1) for i, size in axes)])
    return to_real(elements) if step.kind == "float" else elements
