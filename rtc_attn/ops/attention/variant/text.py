"""Refuses the text of a variant that means one thing in Python and another in C++. Other mistakes are the compiler's.

Text is split at its loosest operators, and then each part is. A lambda's body is left alone, but for its tokens.
"""

from __future__ import annotations

import functools
import itertools
import re
from typing import Literal, NamedTuple, NoReturn

import numpy as np

from rtc_attn.ops.attention.variant.code import VariantCode
from rtc_attn.ops.attention.variant.expression import INPUTS

# A "//" starts a comment if two words follow it, which no Python expression has unless one of them is an operator.
_WORDS = "(?:and|or|not|xor|bitand|bitor|if|else|in|is)\\b"
_TOKEN = re.compile(
    rf"""(?P<comment> /\*.*?\*/ | //(?=[ \t]*(?:$|(?!not\b)\w+[ \t]+(?!{_WORDS})\w))[^\n]* )
    | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | \.?\d(?:[eEpP][-+]|[\w.'])* | \w+
    | // | \*\* | && | \|\| | << | >> | [<>=!]= | :: | \S""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_TEMPLATE = re.compile(r"([A-Za-z_]\w*)\s*<[\w\s:,*]*>")
_INTEGER = re.compile(r"\d+")
_DOUBLE = re.compile(r"(\d+\.\d*|\.\d+|\d+(?=e))(e[-+]?\d+)?", re.IGNORECASE)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}

_LOGIC = ("||", "or", "&&", "and")
_BITWISE = ("|", "bitor", "^", "xor", "&", "bitand")
_COMPARISONS = ("==", "!=", "not_eq", "<", "<=", ">", ">=")
_ARITHMETIC = ("<<", ">>", "+", "-", "*", "/", "%")
_LEVELS = (("?", ":"), _LOGIC, _BITWISE, _COMPARISONS, ("<<", ">>"), ("+", "-"), ("*", "/", "%"))  # loosest first
_OPERATORS = {*itertools.chain(*_LEVELS), ",", "!", "not", "~", "compl"}

_ANY_TYPE_FUNCTIONS = ("abs", "min", "max", "clamp")
_MATH = ("exp", "exp2", "log", "log2", "sigmoid", "tanh", "sqrt", "pow", "sin", "cos")
_FLOAT_FUNCTIONS = {"float", *_MATH, *(f"{name}f" for name in _MATH)}

_PYTHON = {
    "//": "starts a comment in C++; write a / b for ints, floorf(a / b) for floats, or /* a comment */",
    "**": "is no power in C++; write powf(a, b), or a * a",
    "#": "starts no comment in C++; write /* a comment */",
}
_OUTSIDE_BODIES = {
    "=": "assigns; write == to compare, and give a function its arguments by position",
    "if": "is no expression in C++; write c ? a : b",
    "True": "is Python's; write true",
    "False": "is Python's; write false",
    "round": "rounds halves to even in Python, and away from zero in C++; write rintf or roundf, in that order",
}


class _Item(NamedTuple):
    """A token, or an opening bracket with all up to its end."""

    token: str
    inside: tuple[_Item, ...] = ()

    def __str__(self) -> str:
        return self.token + _shown(self.inside) + _CLOSERS.get(self.token, "")


_Items = tuple[_Item, ...]
_Use = Literal["condition", "float"] | None  # what becomes of a value: only its truth counts, or it joins floats


@functools.lru_cache(256)  # for `with_values`
def check_text(code: VariantCode) -> None:
    kinds = INPUTS | {"inf": "float"} | code.kinds()
    for name, text in (("score", code.score), ("keep", code.keep)):
        if isinstance(text, str):
            reader = _Reader(name, kinds)
            reader.check(reader.items(text), "condition" if name == "keep" else "float")


class _Reader(NamedTuple):
    name: str
    kinds: dict[str, str]  # "float", "int" or "bool", for each name in scope

    def refuse(self, part: str | _Items, why: str) -> NoReturn:
        raise ValueError(f'{self.name} has "{part if isinstance(part, str) else _shown(part)}", which {why}')

    def items(self, text: str) -> _Items:
        text = _TEMPLATE.sub(lambda match: match[0] if match[1] in self.kinds else match[1], text)
        open_brackets: list[tuple[str, list[_Item]]] = [("", [])]
        for token in (match[0] for match in _TOKEN.finditer(text) if not match["comment"]):
            if token in _PYTHON:
                self.refuse(token, _PYTHON[token])
            if re.fullmatch(r"0+[1-9]\d*", token) and int(token) > 7:
                self.refuse(token, "is octal in C++; write it without the leading 0")
            if token in _CLOSERS:
                open_brackets.append((token, []))
            elif token == _CLOSERS.get(open_brackets[-1][0]):
                bracket, inside = open_brackets.pop()
                open_brackets[-1][1].append(_Item(bracket, tuple(inside)))
            else:
                open_brackets[-1][1].append(_Item(token))
        return tuple(open_brackets[0][1])

    def check(self, items: _Items, use: _Use = None) -> None:
        for token, _ in items:
            if token in _OUTSIDE_BODIES and token not in self.kinds:
                self.refuse(token, _OUTSIDE_BODIES[token])
            if token == ",":
                self.refuse(items, "drops all before the comma in C++; write a[i][j] to index, and a && b for both")
        parts, operators = _loosest(items)
        if not operators:
            return self._check_operand(items, use)
        if operators[0] not in (*_LOGIC, "?", ":") and any(part[0].token == "not" for part in parts[:-1]):
            self.refuse(items, "negates only the first operand in C++; write !(a == b)")
        if operators[0] in _COMPARISONS:
            self._check_comparison(items, parts)
        if operators[0] in _BITWISE:
            self._check_bitwise(items, parts, operators)
        if {"and", "or"} & {*operators} and use != "condition" and not all(map(self._is_bool, parts)):
            self.refuse(items, "gives 0 or 1 in C++, and not an operand; write c ? a : b, or && and || for 0 or 1")
        if operators[0] in ("+", "-", "*", "/"):
            use = "float" if use == "float" or self._is_float(items) else None
            self._check_division(items, parts, operators, use)
        elif operators[0] != "?":
            use = "condition" if operators[0] in _LOGIC else None
        for part, after in itertools.zip_longest(parts, operators):
            self.check(part, "condition" if after == "?" else use)

    def _check_division(self, items: _Items, parts: list[_Items], operators: list[str], use: _Use) -> None:
        if operators[0] == "/" and self._loses_fraction(*parts[:2]):
            self.refuse(items, "divides ints, and so drops the fraction in C++; write 1.0f / n")
        ints = len(list(itertools.takewhile(self._is_int, parts)))
        if use == "float" and "/" in operators[: max(ints - 1, 0)] and "%" not in operators:
            self.refuse(items, "divides ints, and so drops the fraction in C++; write float(a) / b, or int(a / b)")

    def _check_operand(self, items: _Items, use: _Use) -> None:
        for at, (token, inside) in enumerate(items):
            follows_operand = at > 0 and items[at - 1].token not in _OPERATORS
            if token == "~" and self._is_bool(items[at + 1 :]):
                self.refuse(items, "is always true in C++, where ~ flips all bits of an int; write !a")
            if token == "(" and follows_operand:
                function = items[at - 1].token
                takes_floats = function in _FLOAT_FUNCTIONS or (function in _ANY_TYPE_FUNCTIONS and use == "float")
                for argument in _split(inside, (",",))[0]:
                    self.check(argument, "float" if takes_floats else None)
            elif token == "(":
                before = items[at - 1].token if at else "+"
                self.check(inside, "condition" if before in ("!", "not") else use if before in ("+", "-") else None)
            elif token == "[" and follows_operand:
                if re.fullmatch(r"- [1-9]\d*", _shown(inside)):
                    self.refuse(items, "reads element 0, since an index is clamped; write a[size - 1]")
                self.check(inside)

    def _check_comparison(self, items: _Items, parts: list[_Items]) -> None:
        if len(parts) > 2:
            self.refuse(items, "compares the first result, 0 or 1, in C++; write a <= b && b < c")
        for one, other in itertools.permutations(parts):
            literal = _shown(one).removeprefix("- ")
            is_given_float = self._kind(other) == "float" and other[0].token not in ("score", "inf")
            if is_given_float and _DOUBLE.fullmatch(literal) and not _is_fp32(float(literal)):
                self.refuse(items, f"compares a float with a double that no float equals; write {literal}f")

    def _check_bitwise(self, items: _Items, parts: list[_Items], operators: list[str]) -> None:
        if any(_split(part, _COMPARISONS)[1] for part in parts):
            self.refuse(items, "compares first in C++, and last in Python; write (a & b) == c, or a < b && c < d")
        for (left, right), operator in zip(itertools.pairwise(parts), operators, strict=True):
            beside = left[-1].token, next((token for token, _ in right if token not in _OPERATORS), "")
            if operator == "^" and any(x == "2" or self._is_float((_Item(x),)) for x in beside):
                self.refuse(items, "is no power in C++; write powf(a, b) or a * a, or a xor b for the bits")

    def _is_float(self, items: _Items) -> bool:
        """Whether some operand of this arithmetic is plainly one."""
        return any(
            self._is_float(inside) and before in _OPERATORS
            if token == "("
            else self.kinds.get(token) == "float" or token in _FLOAT_FUNCTIONS or _DOUBLE.match(token)
            for before, (token, inside) in zip(("+", *(item.token for item in items)), items, strict=False)
        )

    def _kind(self, items: _Items) -> str | None:
        """That of a name or an array's element."""
        return self.kinds.get(items[0].token) if items and all(token == "[" for token, _ in items[1:]) else None

    def _is_bool(self, items: _Items) -> bool:
        parts, operators = _loosest(items)
        if operators:
            are_bits_of_bools = operators[0] in _BITWISE and all(map(self._is_bool, parts))
            return are_bits_of_bools or operators[0] in (*_LOGIC, *_COMPARISONS)
        if len(items) == 1 and items[0].token == "(":
            return self._is_bool(items[0].inside)
        return self._kind(items) == "bool" or any(x.token in ("!", "not", "true", "false", "bool") for x in items[:1])

    def _is_int(self, items: _Items) -> bool:
        return all(
            self._is_int(inside)
            if token == "("
            else token in (*_ARITHMETIC, "[", ",", *_ANY_TYPE_FUNCTIONS)
            or self.kinds.get(token) == "int"
            or _INTEGER.fullmatch(token)
            for token, inside in items
        )

    def _loses_fraction(self, numerator: _Items, denominator: _Items) -> bool:
        """Such as 1 / n or 3 / 4, which nobody writes to get 0."""
        top, bottom = _shown(numerator).removeprefix("- "), _shown(denominator)
        if _INTEGER.fullmatch(top) and _INTEGER.fullmatch(bottom):
            return int(bottom) > 0 and int(top) % int(bottom) > 0
        return top == "1" and self._is_int(denominator)


def _loosest(items: _Items) -> tuple[list[_Items], list[str]]:
    splits = (_split(items, level) for level in _LEVELS)
    return next((split for split in splits if split[1]), ([items], []))


def _split(items: _Items, operators: tuple[str, ...]) -> tuple[list[_Items], list[str]]:
    """The operands of these operators, and the operators between them. A sign is no such operator."""
    cuts = [at for at in range(1, len(items)) if items[at].token in operators and items[at - 1].token not in _OPERATORS]
    parts = [items[begin + 1 : end] for begin, end in itertools.pairwise([-1, *cuts, len(items)])]
    return parts, [items[at].token for at in cuts]


def _is_fp32(number: float) -> bool:
    with np.errstate(over="ignore"):
        return float(np.float32(number)) == number


def _shown(items: _Items) -> str:
    return re.sub(r"(?<=[\w\]]) (?=[(\[])| (?=,)|(?<=~) ", "", " ".join(map(str, items)))
