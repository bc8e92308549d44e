"""A variant as C++: the header that the kernels include."""

import functools
import re
import struct
from collections.abc import Iterator

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.limits import MAX_LENGTH
from rtc_attn.jit.structs import declare_constants
from rtc_attn.ops.attention.variant.code import VariantCode
from rtc_attn.ops.attention.variant.derivative import derivative
from rtc_attn.ops.attention.variant.expression import OPERATORS, Expression, TracedStep, constant_of

_LARGEST_INT32 = 2**31 - 1
_UNBOUNDED = 2**63
_SLOW_OPERATION = re.compile(r"[/%]|\b(?:modulo|floor_divide|(?:sin|cos|tanh|exp2?|log2?|log1p|pow|fmod)f)\b")
_MOST_SLOW_OPERATIONS = 16  # in a variant that is inlined for each score


def variant_headers(code: VariantCode | None) -> dict[str, str]:
    """With no variant, its function changes nothing."""
    return {"generated/variant.cuh": _header(code)}


@functools.lru_cache(256)
def _header(code: VariantCode | None) -> str:
    lines = [
        '#pragma once\n#include "attention/variant.cuh"\nnamespace rtc::variant {',
        declare_constants({"kExists": code is not None, "kIsLong": code is not None and _is_long(code)}),
        "RTC_FN Result apply(const VariantValues& _values, const float score, const int batch, const int head,",
        "                    const int q_pos, const int k_pos) {",
    ]
    code = code or VariantCode(None, None)
    for n, (name, kind) in enumerate(code.scalars):
        value = f"_values.scalars[{n}]" if kind == "bool" else f"::rtc::bit_cast<{kind}>(_values.scalars[{n}])"
        lines.append(f"[[maybe_unused]] const {kind} {name} = {value};")
        lines.append(f"[[maybe_unused]] const auto _by_{name} = ::rtc::variant::divisor({name});")
    for n, (name, dtype, rank) in enumerate(code.arrays):
        array = f"::rtc::variant::array_of<::rtc::Dtype::{dtype.name}, {rank}>(_values.arrays[{n}])"
        lines.append(f"[[maybe_unused]] const auto {name} = {array};")
    slope = derivative(code.score) if isinstance(code.score, Expression) else "1"  # text has no backward pass
    parts = ("float", "score", code.score or "score"), ("bool", "keep", code.keep or "true"), ("float", "slope", slope)
    for kind, name, part in parts:
        if isinstance(part, Expression):
            lines += [f"{kind} _{name};", "{", *_statements(part, code), f"_{name} = _{len(part.steps) - 1};", "}"]
        else:
            lines += _definition(kind, name, part, [name for name, _ in code.scalars])
    return "\n".join([*lines, "return {_score, _slope, _keep};", "}", "}\n"])


def _is_long(code: VariantCode) -> bool:
    parts = (code.score or "", code.keep or "")
    texts = (part if isinstance(part, str) else "".join(_statements(part, code)) for part in parts)
    return sum(len(_SLOW_OPERATION.findall(text)) for text in texts) > _MOST_SLOW_OPERATIONS


def _definition(kind: str, name: str, text: str, scalars: list[str]) -> list[str]:
    """Each parameter or plain literal after "/" becomes a `Divisor`, which gives the same quotient sooner."""

    def define(variable: str, label: str, expression: str) -> str:  # the marker points messages into the expression
        return f'[[maybe_unused]] const {kind} {variable} = (\n#line 1 "{label}"\n{expression}\n);'

    def as_divisor(match: re.Match[str]) -> str:
        if match[2] in scalars:
            return f"{match[1]}_by_{match[2]}"
        return f"{match[1]}::rtc::variant::divisor({match[2]})" if match[2][0].isdigit() else match[0]

    quick = re.sub(r"(?<![*/])(/\s*)(\d+\.?\d*f?|[A-Za-z]\w*)(?![\w.'])", as_divisor, text)
    if quick == text or "{" in text:  # a lambda may give a name another meaning, or need a constant
        return [define(f"_{name}", f"Variant.{name}", text)]
    return [define(f"_{name}_as_given", f"Variant.{name}", text), define(f"_{name}", "the same, rewritten", quick)]


def _statements(expression: Expression, code: VariantCode) -> Iterator[str]:
    """An int gets 64 bits only if it may need them."""
    steps, wide_arrays = expression.steps, [name for name, dtype, _ in code.arrays if dtype is Dtype.int64]
    bounds: list[int] = []
    for step in steps:
        is_unbounded = step.text in wide_arrays or (step.operator == "cast" and steps[step.operands[0]].kind == "float")
        bound = _UNBOUNDED if is_unbounded else _bound(step, [bounds[n] for n in step.operands])
        bounds.append(min(bound, _UNBOUNDED) if step.kind == "int" else 1)
    for number, step in enumerate(steps):
        operands = [f"_{n}" for n in step.operands]
        if step.operator in OPERATORS and any(bounds[n] > _LARGEST_INT32 for n in (number, *step.operands)):
            operands = [f"(long long)({operand})" for operand in operands]
        if step.operator == "div" and steps[step.operands[1]].operator in ("constant", "parameter"):
            operands[1] = f"traced::divisor({operands[1]})" if not steps[step.operands[1]].operands else operands[1]
        kind = "long long" if bounds[number] > _LARGEST_INT32 else step.kind
        yield f"const {kind} _{number} = {_value(step, operands)};"


def _bound(step: TracedStep, operands: list[int]) -> int:
    """Of the magnitude of a step that is an int."""
    if step.operator in ("input", "parameter"):
        return MAX_LENGTH if step.operator == "input" else _LARGEST_INT32
    if step.operator == "constant":
        return abs(int(constant_of(step))) if step.kind == "int" else 1
    if step.operator in ("add", "sub"):
        return sum(operands)
    if step.operator in ("mul", "lshift"):
        return operands[0] * operands[1] if step.operator == "mul" else _UNBOUNDED
    if step.operator == "mod":
        return operands[1]
    return 1 << max(operands).bit_length() if step.operator in ("and", "or", "xor") else max(operands)


def _value(step: TracedStep, operands: list[str]) -> str:
    if step.operator in OPERATORS:
        return OPERATORS[step.operator].cpp.format(*operands)
    if step.operator == "cast":
        return f"traced::to_int({operands[0]})" if step.kind == "int" else f"{step.kind}({operands[0]})"
    if step.operator != "constant":
        return step.text + "".join(f".from_either_end({index})" for index in operands)
    if step.kind != "float":
        return f"{step.kind}({step.text})" if abs(constant_of(step)) <= _LARGEST_INT32 else f"{step.text}ll"
    (bits,) = struct.unpack("I", struct.pack("f", constant_of(step)))
    return f"::rtc::bit_cast<float>({bits:#x}u)"
