"""A variant as the header "generated/variant.cuh". With no variant, its function changes nothing."""

from __future__ import annotations

import re

from rtc_attn.jit.structs import declare_constants
from rtc_attn.ops.attention.variant_code import VariantCode


def variant_header(code: VariantCode | None) -> str:
    lines = [
        '#pragma once\n#include "attention/variant.cuh"\nnamespace rtc::variant {',
        declare_constants({"kExists": code is not None}),
        "RTC_FN float apply(const VariantValues& _values, const float score, const int batch, const int head,",
        "                   const int q_pos, const int k_pos) {",
    ]
    code = code or VariantCode(None, None)
    for n, (name, kind) in enumerate(code.scalars):
        value = f"_values.scalars[{n}]" if kind == "bool" else f"::rtc::bit_cast<{kind}>(_values.scalars[{n}])"
        lines.append(f"[[maybe_unused]] const {kind} {name} = {value};")
        lines.append(f"[[maybe_unused]] const auto _by_{name} = ::rtc::variant::divisor({name});")
    for n, (name, dtype, rank) in enumerate(code.arrays):
        array = f"::rtc::variant::array_of<::rtc::Dtype::{dtype.name}, {rank}>(_values.arrays[{n}])"
        lines.append(f"[[maybe_unused]] const auto {name} = {array};")
    scalars = [name for name, _ in code.scalars]
    lines += _definition("float", "score", code.score or "score", scalars)
    lines += _definition("bool", "keep", code.keep or "true", scalars)
    return "\n".join([*lines, "return _keep ? _score : -::rtc::kInf;", "}", "}\n"])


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
