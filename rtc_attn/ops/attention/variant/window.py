"""Finds the window that a traced `keep` implies, so that the kernels skip what it hides as they do for the keyword."""

from dataclasses import replace
from typing import NamedTuple

from rtc_attn.core.limits import MAX_LENGTH
from rtc_attn.core.views import View
from rtc_attn.ops.attention.variant.code import BoundVariant
from rtc_attn.ops.attention.variant.expression import Expression, TracedStep, constant_of

Window = tuple[int, int]


class _Linear(NamedTuple):
    """q * q_pos + k * k_pos + constant."""

    q: int = 0
    k: int = 0
    constant: int = 0

    def plus(self, other: "_Linear", times: int = 1) -> "_Linear":
        return _Linear(*(mine + times * others for mine, others in zip(self, other, strict=True)))


def fold_window(variant: BoundVariant[View], window: Window) -> tuple[BoundVariant[View] | None, Window]:
    """The call's window narrowed by `keep`, and what is then left of the variant."""
    keep = variant.code.keep
    if not isinstance(keep, Expression):
        return variant, window
    conditions = _Conditions(keep.steps, variant.numbers()).of(len(keep.steps) - 1)
    left, right = (
        min([given, *(-x.constant for x in conditions if x and (x.q, x.k) == side)])
        for given, side in zip(window, ((1, -1), (-1, 1)), strict=True)
    )
    window = min(max(left, 0), MAX_LENGTH), min(max(right, 0), MAX_LENGTH)
    if min(left, right) < 0 or not all(x and (x.q, x.k) in ((1, -1), (-1, 1)) for x in conditions):
        return variant, window
    return replace(variant, code=replace(variant.code, keep=None)) if variant.code.score else None, window


class _Conditions:
    def __init__(self, steps: tuple[TracedStep, ...], numbers: dict[str, float]) -> None:
        self.steps = steps
        self.forms: list[_Linear | None] = []  # of each step, if it is linear in the positions
        for step in steps:
            self.forms.append(self._form(step, numbers) if step.kind == "int" else None)

    def _form(self, step: TracedStep, numbers: dict[str, float]) -> _Linear | None:
        if step.operator == "input":
            return {"q_pos": _Linear(q=1), "k_pos": _Linear(k=1)}.get(step.text)
        if step.operator == "constant" or (step.operator == "parameter" and step.text in numbers):
            return _Linear(constant=int(constant_of(step) if step.operator == "constant" else numbers[step.text]))
        if step.operator not in ("add", "sub", "mul"):
            return None
        a, b = (self.forms[n] for n in step.operands)
        if not (a and b):
            return None
        if step.operator != "mul":
            return a.plus(b, 1 if step.operator == "add" else -1)
        a, b = (b, a) if b.q or b.k else (a, b)
        return None if b.q or b.k else _Linear().plus(a, b.constant)

    def of(self, number: int) -> set[_Linear | None]:
        """Forms that are all at most 0 exactly where a step is true. None stands for any other condition."""
        step = self.steps[number]
        if step.operator == "and":
            return {condition for n in step.operands for condition in self.of(n)}
        if step.operator == "constant" and constant_of(step):
            return set()
        if step.operator not in ("lt", "le"):
            return {None}
        smaller, bound = step.operands[0], self.forms[step.operands[1]]
        is_abs = self.steps[smaller].operator == "abs"
        form = self.forms[self.steps[smaller].operands[0] if is_abs else smaller]
        if not (form and bound):
            return {None}
        rest = _Linear(constant=int(step.operator == "lt")).plus(bound, -1)
        return {rest.plus(form), rest.plus(form, -1)} if is_abs else {rest.plus(form)}
