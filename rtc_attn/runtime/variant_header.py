"""A variant as the header "generated/variant.cuh". With no variant, its function changes nothing."""

from __future__ import annotations

import re

from rtc_attn.launch.structs import declare_constants
from rtc_attn.variant_code import VariantCode


def variant_header(code: VariantCode | None) -> str:
    lines = [
        '#pragma once\n#include "attention/variant.cuh"\nnamespace rtc::variant {',
        declare_constants({"kExists": code is not None}),
        "RTC_FN float apply(const VariantValues& _values, const float score, const int batch, const int head,",
        "                   const int q_pos, const int k_pos) {",
    ]
    code = code or VariantCode(None, None)
    floats = [name for name, kind in code.scalars if kind == "float"]
    for n, (name, kind) in enumerate(code.scalars):
        value = f"_values.scalars[{n}]" if kind == "bool" else f"::rtc::bit_cast<{kind}>(_values.scalars[{n}])"
        lines.append(f"[[maybe_unused]] const {kind} {name} = {value};")
    lines += [f"[[maybe_unused]] const float _inverse_{name} = 1 / {name};" for name in floats]
    for n, (name, dtype, rank) in enumerate(code.arrays):
        array = f"::rtc::variant::array_of<::rtc::Dtype::{dtype.name}, {rank}>(_values.arrays[{n}])"
        lines.append(f"[[maybe_unused]] const auto {name} = {array};")
    lines += _definition("float", "score", code.score or "score", floats)
    lines += _definition("bool", "keep", code.keep or "true", floats)
    return "\n".join([*lines, "return _keep ? _score : -::rtc::kInf;", "}", "}\n"])


def _definition(kind: str, name: str, text: str, floats: list[str]) -> list[str]:
    """To divide by a parameter would cost four more instructions a score than to multiply by its inverse."""

    def define(variable: str, label: str, expression: str) -> str:  # the marker points messages into the expression
        return f'[[maybe_unused]] const {kind} {variable} = (\n#line 1 "{label}"\n{expression}\n);'

    quick = re.sub(r"(?<![*/])/(\s*)(\w+)", lambda m: f"*{m[1]}_inverse_{m[2]}" if m[2] in floats else m[0], text)
    if quick == text:
        return [define(f"_{name}", f"Variant.{name}", text)]
    return [define(f"_{name}_as_given", f"Variant.{name}", text), define(f"_{name}", "the same, rewritten", quick)]
