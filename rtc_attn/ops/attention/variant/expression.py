"""What tracing makes of a Python function: a list of steps, each with one meaning in C++ and in NumPy."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rtc_attn.runtime.arrays import run_while_tracing

KINDS = ("bool", "int", "float")  # an operator's result has the last of its operands' kinds
INPUTS = {"score": "float", "batch": "int", "head": "int", "q_pos": "int", "k_pos": "int"}


class TracedStep(NamedTuple):
    """An operator whose operands are earlier steps, or one of these:

    input, parameter    `text` is its name. An array's operands are its indices.
    constant            `text` is its value as Python writes it, with 0 or 1 for a bool.
    cast                converts its operand to `kind`.
    """

    operator: str
    kind: str
    operands: tuple[int, ...] = ()
    text: str = ""


class Operator(NamedTuple):
    cpp: str  # of operands that have one type. `traced` is in attention/variant.cuh
    numpy: Callable[..., Any]


OPERATORS = {
    "add": Operator("{} + {}", np.add),
    "sub": Operator("{} - {}", np.subtract),
    "mul": Operator("{} * {}", np.multiply),
    "div": Operator("{} / {}", np.divide),
    "floordiv": Operator("traced::floor_divide({}, {})", np.floor_divide),
    "mod": Operator("traced::modulo({}, {})", np.mod),
    "pow": Operator("::powf({}, {})", np.power),
    "min": Operator("traced::min({}, {})", np.minimum),
    "max": Operator("traced::max({}, {})", np.maximum),
    "abs": Operator("traced::abs({})", np.abs),
    "lt": Operator("{} < {}", np.less),
    "le": Operator("{} <= {}", np.less_equal),
    "eq": Operator("{} == {}", np.equal),
    "and": Operator("{} & {}", np.bitwise_and),
    "or": Operator("{} | {}", np.bitwise_or),
    "xor": Operator("{} ^ {}", np.bitwise_xor),
    "lshift": Operator("traced::shift_left({}, {})", lambda x, bits: x << np.clip(bits, 0, 63)),
    "rshift": Operator("traced::shift_right({}, {})", lambda x, bits: x >> np.clip(bits, 0, 63)),
    "where": Operator("{} ? {} : {}", np.where),
    "sigmoid": Operator("1 / (1 + ::expf(-{}))", lambda x: 1 / (1 + np.exp(-x))),
    **{
        name: Operator(f"::{name}f({{}})", getattr(np, name))
        for name in ("exp", "exp2", "log", "log2", "log1p", "tanh", "sqrt", "sin", "cos", "floor", "rint")
    },
}


class Expression:
    """Its last step is its result."""

    def __init__(self, steps: Sequence[tuple[Any, ...]]) -> None:
        self.steps = tuple([TracedStep(*step) for step in steps])

    def __hash__(self) -> int:
        return hash(self.steps)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self.steps == other.steps

    def __repr__(self) -> str:
        return f"<function of {', '.join(name for name in INPUTS if self.reads(name)) or 'no input'}>"

    def reads(self, name: str) -> bool:
        return any(step.operator == "input" and step.text == name for step in self.steps)

    def to_json(self) -> list[Any]:
        return [[step[0], step[1], list(step[2]), step[3]] for step in self.steps]

    @staticmethod
    def from_json(data: Any) -> Expression:
        steps = tuple(TracedStep(operator, kind, tuple(operands), text) for operator, kind, operands, text in data)
        if not steps or not all(_is_valid(step, number) for number, step in enumerate(steps)):
            raise ValueError("a step of a function is not valid")
        return Expression(steps)


@run_while_tracing
def steps_leading_to(result: int, steps: tuple[tuple[Any, ...], ...]) -> tuple[tuple[Any, ...], ...]:
    """Only those that the step numbered `result` needs."""
    needed = {result}
    for number in range(result, -1, -1):
        needed.update(TracedStep(*steps[number]).operands if number in needed else ())
    numbers = {old: new for new, old in enumerate(sorted(needed))}
    return tuple(
        (operator, kind, tuple(numbers[operand] for operand in operands), text)
        for operator, kind, operands, text in (steps[number] for number in numbers)
    )


def constant_of(step: TracedStep) -> float:
    """A float is rounded to fp32, as the kernels hold it."""
    with np.errstate(over="ignore"):
        return float(np.float32(step.text)) if step.kind == "float" else int(step.text)


def _is_valid(step: TracedStep, number: int) -> bool:
    if step.kind not in KINDS or not all(type(operand) is int and 0 <= operand < number for operand in step.operands):
        return False
    if step.operator in OPERATORS:
        return len(step.operands) == OPERATORS[step.operator].cpp.count("{}")
    if step.operator == "constant":
        return isinstance(constant_of(step), int | float)
    if step.operator == "parameter":
        return bool(re.fullmatch(r"\w+", step.text))
    return step.text in INPUTS if step.operator == "input" else step.operator == "cast" and len(step.operands) == 1
