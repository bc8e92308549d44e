"""Refuses calls that were written for FlashAttention-2, whose functions have FlashAttention-3's names.

The two agree on the leading arguments and differ after them, so one list of positional arguments can be valid for both
and mean two things. A call is refused if FlashAttention-2 would take it and read it differently.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

from rtc_attn.compat.scalars import scalar
from rtc_attn.runtime.inputs import array_info

P = ParamSpec("P")

_OWN_KEYWORDS = frozenset(("dropout_p", "alibi_slopes", "block_table"))  # those that FlashAttention-3 lacks
_ADVICE = "For FlashAttention-2's signature, import from rtc_attn.compat.flash_attn_2."

# FlashAttention-2's calls without a cache go on with dropout_p and softmax_scale, and share these keywords.
_KEYWORDS = frozenset(("softmax_scale", "causal", "window_size", "softcap", "deterministic", "return_attn_probs"))
# Its call with a cache goes on with these, which have one of the listed ranks. None stands for the value None.
_CACHE_RANKS = {
    "rotary_cos": (None, 2),
    "rotary_sin": (None, 2),
    "cache_seqlens": (None, 0, 1),
    "cache_batch_idx": (None, 1),
    "cache_leftpad": (None, 1),
    "block_table": (None, 2),
    "softmax_scale": (None, 0),
    "causal": (0,),
}
_CACHE_KEYWORDS = frozenset(("window_size", "softcap", "rotary_interleaved", "num_splits", "return_softmax_lse"))


def refuses_version_2(last_shared: str, has_cache: bool = False) -> Callable[[Callable[P, Any]], Callable[P, Any]]:
    """For a function whose positional arguments mean the same in both versions up to `last_shared`."""

    def decorate(function: Callable[P, Any]) -> Callable[P, Any]:
        names = list(inspect.signature(function).parameters)
        shared = names.index(last_shared) + 1
        read_as_version_2 = _read_with_cache if has_cache else _read_without_cache

        def refusal(reason: str) -> TypeError:
            return TypeError(f"{function.__name__} has FlashAttention-3's signature, {reason}. {_ADVICE}")

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> Any:
            if not _OWN_KEYWORDS.isdisjoint(kwargs):
                given = [name for name in kwargs if name in _OWN_KEYWORDS]
                raise refusal(f"and only FlashAttention-2 has {' and '.join(given)}")
            if len(args) > shared and (theirs := read_as_version_2(args, shared, kwargs)):
                at, name = next(iter(theirs.items()))
                raise refusal(
                    f"where positional argument {at + 1} is {names[at]}, but this call fits FlashAttention-2's, where "
                    f"it is {name}. Pass the arguments after {last_shared} by keyword"
                )
            return function(*args, **kwargs)

        return call

    return decorate


def _read_without_cache(args: tuple[Any, ...], shared: int, keywords: dict[str, Any]) -> dict[int, str]:
    """FlashAttention-2's names for the positions that it reads differently. Empty if it would not take the call."""
    dropout = scalar("dropout_p", args[shared]) if _rank(args[shared]) == 0 else None
    if not isinstance(dropout, (float, int)) or not 0 <= dropout < 1:
        return {}
    is_only_scale = len(args) == shared + 1 and "softmax_scale" not in keywords
    if is_only_scale and math.isclose(dropout**2 * getattr(args[0], "shape", (0,))[-1], 1, rel_tol=1e-6):
        return {}  # the default scale, so that both versions give the same attention
    has_flag_for_scale = len(args) > shared + 1 and isinstance(scalar("causal", args[shared + 1]), bool)
    fits = not has_flag_for_scale and _KEYWORDS.issuperset(keywords)
    return {shared: "dropout_p"} if fits or dropout == 0 else {}  # a 0 there is never meant as a scale


def _read_with_cache(args: tuple[Any, ...], shared: int, keywords: dict[str, Any]) -> dict[int, str]:
    given, unused = {}, dict(_CACHE_RANKS)
    for at, name in zip(range(shared, len(args)), _CACHE_RANKS, strict=False):
        if _rank(args[at]) not in unused.pop(name):
            return {}
        if args[at] is not None:
            given[at] = name
    appends_without_lengths = args[3] is not None and "cache_seqlens" not in (*given.values(), *keywords)
    return {} if appends_without_lengths or not _CACHE_KEYWORDS.issuperset(keywords.keys() - unused.keys()) else given


def _rank(value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, (float, int)):
        return 0
    is_opaque = not hasattr(value, "shape") and hasattr(value, "__dlpack__")  # a producer need not tell its shape
    return len(array_info("a positional argument", value)[3] if is_opaque else np.shape(value))
