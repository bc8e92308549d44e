"""The derivative of a traced function with respect to the score, by forward-mode differentiation."""

import math
from collections.abc import Callable
from typing import Any

from rtc_attn.ops.attention.variant.expression import Expression
from rtc_attn.ops.attention.variant.values import Tape, Value, where

# From an operator's result and its operands to the partial derivative for each operand.
_PARTIALS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda y, a, b: (1.0, 1.0),
    "sub": lambda y, a, b: (1.0, -1.0),
    "mul": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (1 / b, -y / b),
    "mod": lambda y, a, b: (1.0, -(a // b)),
    "pow": lambda y, a, b: (b * a ** (b - 1), y * a.log()),
    "abs": lambda y, a: (a.sign(),),
    "exp": lambda y, a: (y,),
    "exp2": lambda y, a: (y * math.log(2),),
    "log": lambda y, a: (1 / a,),
    "log2": lambda y, a: (1 / math.log(2) / a,),
    "log1p": lambda y, a: (1 / (1 + a),),
    "tanh": lambda y, a: (1 - y * y,),
    "sigmoid": lambda y, a: (y * (1 - y),),
    "sqrt": lambda y, a: (0.5 / y,),
    "sin": lambda y, a: (a.cos(),),
    "cos": lambda y, a: (-a.sin(),),
}
_STEEP = ("div", "pow", "log", "log2", "log1p", "sqrt")  # a partial may be infinite, and a slope of 0 must cancel it
# The operators that choose one of their last two operands, and the condition for the first of those.
_CHOICES: dict[str, Callable[..., Value]] = {
    "where": lambda condition, a, b: condition,
    "min": lambda a, b: a <= b,
    "max": lambda a, b: a >= b,
}


def derivative(expression: Expression) -> Expression:
    tape = Tape([])
    tape.steps += expression.steps
    values = [Value(tape, number, step.kind) for number, step in enumerate(expression.steps)]
    slopes: list[Value | None] = []  # None for a step that does not vary with the score
    for step, value in zip(expression.steps, values, strict=True):
        operands, of_operands = [values[n] for n in step.operands], [slopes[n] for n in step.operands]
        is_score = step.operator == "input" and step.text == "score"
        slopes.append(tape.value(1.0) if is_score else _slope(step.operator, value, operands, of_operands))
    return tape.expression(tape.value(0.0 if slopes[-1] is None else slopes[-1]))


def _slope(operator: str, result: Value, operands: list[Value], slopes: list[Value | None]) -> Value | None:
    if all(slope is None for slope in slopes):
        return None
    if operator in _CHOICES:
        return where(_CHOICES[operator](*operands), *(0.0 if slope is None else slope for slope in slopes[-2:]))
    if operator not in _PARTIALS:  # a comparison, or some rounding
        return None
    partials = zip(slopes, _PARTIALS[operator](result, *operands), strict=True)
    terms = [(slope, slope * partial) for slope, partial in partials if slope is not None]
    first, *others = (where(slope == 0, 0.0, term) if operator in _STEEP else term for slope, term in terms)
    total: Value = sum(others, first)
    return total
