"""The part of a variant that is compiled: its expressions, their parameters' names and types, and their header."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from rtc_attn.core.dtypes import FLOATS, INDICES, Dtype, find_dtype
from rtc_attn.errors import listed
from rtc_attn.jit.structs import declare_constants

MAX_SCALARS = 16
MAX_ARRAYS = 8
MAX_RANK = 4
SCALAR_TYPES = ("float", "int", "bool")
ARRAY_DTYPES = (*FLOATS, *INDICES, Dtype.boolean)
INPUTS = ("score", "batch", "head", "q_pos", "k_pos")
_RESERVED = re.compile(  # C++'s keywords, and the macros in scope
    "alignas|alignof|and|and_eq|asm|auto|bitand|bitor|bool|break|case|catch|char|char16_t|char32_t|class|compl|const|"
    "const_cast|constexpr|continue|decltype|default|delete|do|double|dynamic_cast|else|enum|explicit|export|extern|"
    "false|float|for|friend|goto|if|inline|int|long|mutable|namespace|new|noexcept|not|not_eq|nullptr|operator|or|"
    "or_eq|private|protected|public|register|reinterpret_cast|return|short|signed|sizeof|static|static_assert|"
    "static_cast|struct|switch|template|this|thread_local|throw|true|try|typedef|typeid|typename|union|unsigned|using|"
    "virtual|void|volatile|wchar_t|while|xor|xor_eq|NULL|RTC_.*"
)


@dataclass(frozen=True)
class VariantCode:
    score: str | None
    keep: str | None
    scalars: tuple[tuple[str, str], ...] = ()  # name and C++ type
    arrays: tuple[tuple[str, Dtype, int], ...] = ()  # name, dtype and rank

    def __post_init__(self) -> None:
        for name, text in (("score", self.score), ("keep", self.keep)):
            if text is not None and not isinstance(text, str):
                raise TypeError(f"{name} is a {type(text).__name__}; it needs a C++ expression, as a string")
            if text is not None and (not text.strip() or re.search(r"^\s*#|\0", text, re.MULTILINE)):
                raise ValueError(f"{name} is {text!r}; it needs a C++ expression, with no preprocessor line")
        for what, given, most in (("numbers", self.scalars, MAX_SCALARS), ("arrays", self.arrays, MAX_ARRAYS)):
            if len(given) > most:
                raise ValueError(f"the variant has {len(given)} {what}; the limit is {most}")
        for name in [name for name, _ in self.scalars] + [name for name, _, _ in self.arrays]:
            if name in INPUTS or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
                raise ValueError(
                    f"a parameter is named {name!r}; it needs a C++ name that starts with a letter, "
                    f"other than {listed(INPUTS)}"
                )
            if _RESERVED.fullmatch(name):
                raise ValueError(f"a parameter is named {name!r}, which is a C++ keyword or macro; it needs another")
        for name, kind in self.scalars:
            if kind not in SCALAR_TYPES:
                raise TypeError(f"variant.{name} has the type {kind!r}; it needs {listed(SCALAR_TYPES)}")
        for name, dtype, rank in self.arrays:
            if dtype not in ARRAY_DTYPES:
                raise TypeError(f"variant.{name} has the dtype {dtype}; it needs {listed(ARRAY_DTYPES)}")
            if type(rank) is not int or not 0 <= rank <= MAX_RANK:
                raise ValueError(f"variant.{name} has {rank} axes; the limit is {MAX_RANK}")

    def __str__(self) -> str:
        return ", ".join(f"{name}={text!r}" for name, text in (("score", self.score), ("keep", self.keep)) if text)

    def kinds(self) -> dict[str, str]:
        """What each parameter, or each of its elements, is in the expressions: "float", "int" or "bool"."""
        return dict(self.scalars) | {
            name: "float" if dtype in FLOATS else "int" if dtype in INDICES else "bool"
            for name, dtype, _ in self.arrays
        }

    def to_json(self) -> dict[str, Any]:
        arrays = {name: [dtype.name, rank] for name, dtype, rank in self.arrays}
        return {"score": self.score, "keep": self.keep, "scalars": dict(self.scalars), "arrays": arrays}

    @staticmethod
    def from_json(data: Any) -> VariantCode:
        try:
            arrays: Any = [(name, find_dtype(dtype), rank) for name, (dtype, rank) in data["arrays"].items()]
            return VariantCode(
                data["score"], data["keep"], tuple(sorted(data["scalars"].items())), tuple(sorted(arrays))
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f'"variant" is not as RTC_ATTN_RECORD writes it ({error})') from None


def variant_header(code: VariantCode | None) -> str:
    """The header that attention/scores.cuh includes. With no variant, its function changes nothing."""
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


def variant_label(variant: VariantCode | None) -> str:
    return f" variant {variant}" if variant else ""
