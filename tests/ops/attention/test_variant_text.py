"""What a Variant refuses when it is made: text that Python and C++ read differently, and values that would mislead."""

import json
import re

import numpy as np
import pytest

from rtc_attn.catalog import read_record
from rtc_attn.experimental import Variant
from rtc_attn.ops.attention.variant.api import add_variant
from tests.support.compiling import compiled
from tests.support.programs import code_of, specs_of

PARAMETERS = {"n": 16, "w": 0.1, "on": True, "gain": [0.1], "doc": [1], "seen": [[True]]}

# The text, and the C++ that the error has to offer.
AMBIGUOUS = [
    ("q_pos // n == k_pos // n", "a / b for ints"),
    ("q_pos//n == k_pos//n && k_pos > 2", "a / b for ints"),
    ("(q_pos\n  // n)", "a / b for ints"),
    ("q_pos // n and k_pos // n", "a / b for ints"),
    ("q_pos // -n", "a / b for ints"),
    ("q_pos // (n + 1)", "a / b for ints"),
    ("q_pos // misspelt", "/* a comment */"),
    ("[&] { return q_pos // n\n; }()", "a / b for ints"),
    ("0 <= q_pos - k_pos < n", "a <= b && b < c"),
    ("on && 0 <= q_pos - k_pos < n", "a <= b && b < c"),
    ("q_pos == k_pos == n", "a <= b && b < c"),
    ("q_pos < n == k_pos < n", "a <= b && b < c"),
    ("k_pos < n > (q_pos)", "a <= b && b < c"),
    ("max(0, 1 < head < 3 ? score : 0)", "a <= b && b < c"),
    ("gain[0 < k_pos < n]", "a <= b && b < c"),
    ("static_cast<int>(0 < k_pos < n)", "a <= b && b < c"),
    ("score ** 2", "powf(a, b)"),
    ("score - (q_pos - k_pos) ^ 2", "powf(a, b)"),
    ("score * (2^-head)", "powf(a, b)"),
    ("head ^ w", "a xor b"),
    ("score if k_pos < n else -inf", "c ? a : b"),
    ("not q_pos == k_pos", "!(a == b)"),
    ("on && not k_pos % n", "!(a == b)"),
    ("not k_pos & 1", "!(a == b)"),
    ("k_pos & 1 == 0", "(a & b) == c"),
    ("q_pos >= k_pos | k_pos < n", "a < b && c < d"),
    ("(q_pos >= k_pos) & k_pos < n", "a < b && c < d"),
    ("q_pos ^ k_pos < n", "(a & b) == c"),
    ("~(q_pos < k_pos)", "!a"),
    ("on && ~seen[q_pos][k_pos]", "!a"),
    ("~((k_pos < n) | on)", "!a"),
    ("score * (w or 1)", "c ? a : b"),
    ("max(k_pos < n and score or -inf, 0)", "c ? a : b"),
    ("q_pos = k_pos", "=="),
    ("clamp(score, low=0, high=1)", "by position"),
    ("q_pos >= k_pos, k_pos < n", "a && b"),
    ("(q_pos, k_pos) == (1, 2)", "a && b"),
    ("gain[head, k_pos]", "a[i][j]"),
    ("gain[-1]", "a[size - 1]"),
    ("k_pos < n  # the first keys", "/* a comment */"),
    ("k_pos < 010", "without the leading 0"),
    ("on == True", "write true"),
    ("round(k_pos / w)", "rintf"),
    ("score * (1 / n)", "1.0f / n"),
    ("3 / 4 * score", "1.0f / n"),
    ("score - exp2(-8 * (head + 1) / n) * (q_pos - k_pos)", "float(a) / b"),
    ("score * (2 / n)", "float(a) / b"),
    ("q_pos / n * 0.5f > w", "float(a) / b"),
    ("score + (on ? max(-(q_pos / 4), 0) : 0)", "float(a) / b"),
    ("score + 1 / (1 + abs(q_pos - doc[k_pos]))", "1.0f / n"),
    ("w == 0.1", "0.1f"),
    ("-1e-1 < gain[head]", "1e-1f"),
]
PLAIN = [
    "(q_pos - k_pos) % n == 0",
    "q_pos / n == k_pos / n",
    "score + int(q_pos / 4 + 1024 / n + 8 / 2) + gain[k_pos / n] * (q_pos / n % 2 + (head / 2 == 1))",
    "(q_pos ^ 1) == k_pos || (head ^ n)",
    "[&] { constexpr float third = 1.0f / 3; return score * third; }()",
    "score * 1 / 2 + 1 / w + 1 / float(n) + 1 / gain[0] + score / 2.5e1f",
    "k_pos < n ? score : q_pos < n ? 0 : -inf",
    "0 <= q_pos - k_pos && q_pos - k_pos < n",
    "k_pos < n or k_pos % n > 0 and not on",
    "score * (k_pos < n or not on) + (k_pos and n ? 1 : 0) + !(k_pos or n) + (k_pos || n)",
    "not (q_pos == k_pos) && !k_pos == on",
    "(q_pos < n) == (k_pos < n)",
    "(q_pos >= k_pos) & (k_pos < n) | seen[q_pos][k_pos]",
    "(k_pos & ~15) == (q_pos & -n) && 1 << head > k_pos >> 2",
    "(q_pos ^ k_pos) < n && (k_pos ^ 0x1f) + (k_pos xor 1) + (on ^ (k_pos < n))",
    "static_cast<int>(score) < n && max<int, int>(k_pos, 1) > 2 && (int)-score < 1'000",
    "score /* 1 // 2, a ** b # c */ / w  // a comment, where 0 < a < b\n + 07 + 0.010f //",
    "w == 0.1f || w < 0.5 || score > 0.1 || gain[k_pos - 1] > gain[-k_pos]",
    "[=](float w, int) { float x = score / w; if (x < 0) x = -x; return x; }(2, 1)",
]


@pytest.mark.parametrize("name", ["score", "keep"])
@pytest.mark.parametrize(("text", "spelling"), AMBIGUOUS)
def test_python_is_refused_with_the_cpp_spelling(name, text, spelling):
    with pytest.raises(ValueError, match=f'^{name} has ".*", which .*{re.escape(spelling)}'):
        Variant(**{name: text}, **PARAMETERS)


def test_the_error_quotes_the_part_at_fault():
    with pytest.raises(ValueError, match=re.escape('keep has "0 <= doc[k_pos] < max(n, 1)", which')):
        Variant(keep="on && 0<=doc[k_pos]<max(n,1)", **PARAMETERS)


def test_and_gives_an_operand_only_where_the_value_counts():
    assert code_of(Variant(keep="k_pos % n or head", n=2)).keep
    with pytest.raises(ValueError, match="gives 0 or 1"):
        Variant(score="k_pos % n or head", n=2)


def test_plain_cpp_is_taken_and_builds():
    for text in PLAIN:
        Variant(text, text, **PARAMETERS)
    every = Variant(" + ".join(f"float({text}\n)" for text in PLAIN), **PARAMETERS)
    assert compiled(specs_of(every, "sm_80")[0]).code


@pytest.mark.parametrize(
    "text", ["(score", "score)", "score +", "~", "a ^", "/ 2", "f(1 / 0)", "()", "? :", "not", "'"]
)
def test_other_mistakes_are_left_to_the_compiler(text):
    assert code_of(Variant(text)).score == text


def test_a_record_with_refused_text_still_builds(warmed, tmp_path):
    path = tmp_path / "record"
    line = {"format": 1, "kernel": "paged_decode", "arch": "sm_80", "dtype": "bf16", "kv_dtype": "bf16"}
    line |= {"head_dim": 64, "v_dim": 64, "block_size": 16, "gqa_ratio": 4}
    variant = {"score": "score / w + (0 <= k_pos < 010) // w", "keep": "q_pos // n == k_pos // n", "arrays": {}}
    path.write_text(json.dumps(line | {"variant": variant | {"scalars": {"n": "int", "w": "float"}}}))
    ((_, shape),) = read_record(path)
    specs = [spec for spec in warmed("compile", "--from", path) if spec.shape and spec.shape.variant]
    assert {spec.shape.variant for spec in specs} == {shape.variant}
    assert shape.variant.keep == variant["keep"]
    assert compiled(min(specs, key=lambda spec: (spec.kernel != "paged_decode", spec.label))).code


@pytest.mark.parametrize(
    "change",
    [{"n": 16.0}, {"n": True}, {"w": True}, {"w": np.True_}, {"on": 1}, {"doc": [1.0]}, {"gain": [1]}, {"seen": [[1]]}],
)
def test_new_values_keep_their_types(change):
    with pytest.raises(TypeError, match=f"variant.{next(iter(change))} has the type"):
        Variant("score", **PARAMETERS).with_values(**change)


def test_new_values_may_be_another_form_of_their_type():
    variant = Variant("score", n=1, w=1.0, gain=np.array(1.0))
    changed = variant.with_values(n=np.array(2, np.int32), w=np.int64(2**40), gain=3)
    assert repr(changed) == f"Variant(score='score', gain=3.0, n=<int32 []>, w={2.0**40})"


@pytest.mark.parametrize("value", [1e39, -1e39, 1e-39, -1e-50, 2**31, -(2**31) - 1, np.uint64(2**63), np.int64(2**32)])
def test_a_number_that_32_bits_cannot_hold_is_refused(value):
    with pytest.raises(ValueError, match=r"variant\.x is"):
        Variant("score * x", x=value)


def test_equal_numbers_of_other_types_give_calls_of_their_own():
    keys = set()
    for value in (0, 0.0, False, 1, 1.0, True):
        add_variant(Variant("score * x", x=value), {}, options := {})
        keys.add(options["variant"])
    assert len(keys) == 6
