"""Joining attention results over separate sets of keys."""

from __future__ import annotations

from typing import Any

from rtc_attn.core.arguments import Arguments, check_limit, check_shape
from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.views import View
from rtc_attn.ops.attention import reference as attention
from rtc_attn.ops.attention.problem import LseForm, MergeStates
from rtc_attn.ops.convert import launch_merge_states
from rtc_attn.runtime.operation import Operation


def merge_states(outs: Any, lses: Any) -> tuple[Any, Any]:
    """The (out, lse) of attention over the union of the keys behind several results.

    Args:
        outs: [N, ..., D], or a sequence of N arrays [..., D].
        lses: fp32 [N, ...], or a sequence of N arrays. A part whose lse is -inf is ignored, whatever its out holds.
    """
    return _merge(outs, lses, LseForm.natural, LseForm.natural)


def merge_partial_states(outs: Any, denominators: Any, *, is_final: bool) -> tuple[Any, Any]:
    """The same for results of `return_lse=DENOMINATORS`, which lose nothing at any size of logit.

    It returns the LSE if the merge `is_final`, and otherwise denominators again.
    """
    return _merge(outs, denominators, LseForm.max_and_sum, LseForm.natural if is_final else LseForm.max_and_sum)


def _merge(outs: Any, lses: Any, part_form: LseForm, lse_form: LseForm) -> tuple[Any, Any]:
    arrays: dict[str, Any] = {}
    counts: list[int | None] = []
    for name, given in (("outs", outs), ("lses", lses)):
        is_sequence = isinstance(given, list | tuple)
        arrays |= {f"{name}[{n}]": part for n, part in enumerate(given)} if is_sequence else {name: given}
        counts.append(len(given) if is_sequence else None)
    results = _OPERATION(arrays, {"counts": tuple(counts), "forms": (int(part_form), int(lse_form))})
    return results["out"], results["lse"]


def _check(args: Arguments, counts: tuple[int | None, int | None], forms: tuple[int, int]) -> MergeStates[View]:
    part_form, lse_form = map(LseForm, forms)

    def stacks(name: str, count: int | None, dtypes: tuple[Dtype, ...], least_rank: int) -> list[View]:
        if count is None:
            views = [args.array(name, dtypes)]
        else:
            parts = [args.array(f"{name}[{n}]", dtypes) for n in range(count)]
            for n in range(count):
                check_shape(args.array(f"{name}[{n}]", [parts[0].dtype]), parts[0].shape, f"like {name}[0]")
            views = [part.with_axis(0) for part in parts]
        if not views or views[0].shape[:1] == (0,):
            raise ValueError(f"{name} is empty; it needs at least one state")
        if views[0].ndim < least_rank:
            raise ValueError(f"{name} has {views[0].ndim} axes with its states stacked; it needs at least {least_rank}")
        return views

    outs = stacks("outs", counts[0], args.floats, 2)
    lses = stacks("lses", counts[1], (Dtype.fp32,) if args.chip else (Dtype.fp32, Dtype.fp64), 1)
    out_shape, lse_shape = ((len(views) * views[0].shape[0], *views[0].shape[1:]) for views in (outs, lses))
    if lse_shape != out_shape[:-1] + ((2,) if part_form is LseForm.max_and_sum else ()) or out_shape[-1] == 0:
        raise ValueError(
            f"lses stack to the shape {list(lse_shape)} and outs to {list(out_shape)}; "
            "they need [N, ...] and [N, ..., D] with D above 0"
        )
    check_limit("outs", out_shape[0], "states")
    if len(outs) != len(lses):  # one came stacked, and the other as a sequence
        outs, lses = ([v.layer(n).with_axis(0) for v in views for n in range(v.shape[0])] for views in (outs, lses))
    out = args.result("out", outs[0].dtype, out_shape[1:])
    if lse_form is LseForm.max_and_sum:
        lse = args.result("lse", args.denominator_dtype, lse_shape[1:])
    else:
        lse = args.result("lse", Dtype.fp32, out_shape[1:-1])
    return MergeStates(tuple(outs), tuple(lses), out, lse, part_form, lse_form)


_OPERATION = Operation(_check, launch_merge_states, attention.merge_states)
