"""The part of a variant that is compiled: its expressions, and their parameters' names and types."""

from __future__ import annotations

import re
import struct
from dataclasses import dataclass
from typing import Any, Generic

from rtc_attn.core.dtypes import FLOATS, INDICES, Dtype, find_dtype
from rtc_attn.core.views import A
from rtc_attn.errors import listed
from rtc_attn.ops.attention.variant.expression import INPUTS, Expression
from rtc_attn.runtime.arrays import is_traced

MAX_SCALARS = 16
MAX_ARRAYS = 8
MAX_RANK = 4
SCALAR_TYPES = ("float", "int", "bool")
ARRAY_DTYPES = (*FLOATS, *INDICES, Dtype.boolean)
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
    score: str | Expression | None  # C++, or a traced function
    keep: str | Expression | None
    scalars: tuple[tuple[str, str], ...] = ()  # name and C++ type
    arrays: tuple[tuple[str, Dtype, int], ...] = ()  # name, dtype and rank

    def __post_init__(self) -> None:
        if is_traced():  # the custom op makes it again from its JSON
            return
        for name, text in (("score", self.score), ("keep", self.keep)):
            if not isinstance(text, str | Expression | None):
                raise TypeError(f"{name} is a {type(text).__name__}; it needs a function, or C++ as a string")
            if isinstance(text, str) and (not text.strip() or re.search(r"^\s*#|\0", text, re.MULTILINE)):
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
        ranks = {name: 0 for name, _ in self.scalars} | {name: rank for name, _, rank in self.arrays}
        for step in (step for x in (self.score, self.keep) if isinstance(x, Expression) for step in x.steps):
            if step.operator == "parameter" and ranks.get(step.text) != len(step.operands):
                raise ValueError(f"variant.{step.text} needs {len(step.operands)} axes, as its function indexes it")

    def __str__(self) -> str:
        return ", ".join(f"{name}={text!r}" for name, text in (("score", self.score), ("keep", self.keep)) if text)

    def keep_reads(self, name: str) -> bool:
        """Whether `keep` may depend on one of the inputs."""
        keep = self.keep
        return keep.reads(name) if isinstance(keep, Expression) else bool(re.search(rf"\b{name}\b", keep or ""))

    @property
    def hides_blocks(self) -> bool:
        """Whether the keys that it hides can be found before the scores are."""
        return self.keep is not None and not self.keep_reads("score")

    def kinds(self) -> dict[str, str]:
        """What each parameter, or each of its elements, is in the expressions: "float", "int" or "bool"."""
        return dict(self.scalars) | {name: kind_of(dtype) for name, dtype, _ in self.arrays}

    def to_json(self) -> dict[str, Any]:
        arrays = {name: [dtype.name, rank] for name, dtype, rank in self.arrays}
        score, keep = [x.to_json() if isinstance(x, Expression) else x for x in (self.score, self.keep)]
        return {"score": score, "keep": keep, "scalars": dict(self.scalars), "arrays": arrays}

    @staticmethod
    def from_json(data: Any) -> VariantCode:
        try:
            arrays: Any = [(name, find_dtype(dtype), rank) for name, (dtype, rank) in data["arrays"].items()]
            score, keep = (Expression.from_json(x) if isinstance(x, list) else x for x in (data["score"], data["keep"]))
            return VariantCode(score, keep, tuple(sorted(data["scalars"].items())), tuple(sorted(arrays)))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f'"variant" is not as RTC_ATTN_RECORD writes it ({error})') from None


@dataclass(frozen=True)
class BoundVariant(Generic[A]):
    """A user's expressions, with the values of their parameters in the order of `code`."""

    code: VariantCode
    scalars: tuple[int, ...]  # their 32 bits
    arrays: tuple[A, ...]

    def numbers(self) -> dict[str, float]:
        return {
            name: struct.unpack("<f" if kind == "float" else "<i", bits.to_bytes(4, "little"))[0]
            for (name, kind), bits in zip(self.code.scalars, self.scalars, strict=True)
        }


def kind_of(dtype: Dtype) -> str:
    return "float" if dtype in FLOATS else "int" if dtype in INDICES else "bool"


def variant_label(variant: VariantCode | None) -> str:
    return f" variant {variant}" if variant else ""
