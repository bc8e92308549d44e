"""Joining attention results over separate sets of keys."""

from __future__ import annotations

import enum
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any, Generic

import numpy as np

from rtc_attn.core.arguments import Arguments, check_shape
from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.limits import check_limit
from rtc_attn.core.numerics import Array, to_real, to_stored
from rtc_attn.core.views import A, View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperKernel
from rtc_attn.jit.structs import I32, I64, Struct, Tensor
from rtc_attn.ops.convert import RowGrid, convert_into, row_grids
from rtc_attn.runtime.arrays import is_torch_tensor
from rtc_attn.runtime.gradients import Arrays, Backward, Gradient
from rtc_attn.runtime.operation import Operation

MAX_MERGED_ARRAYS = 8


def merge_states(outs: Any, lses: Any) -> tuple[Any, Any]:
    """Combine attention results over separate sets of keys into the result over all of them.

    Summing over the results, lse = log(sum(exp(lses))) and out = sum(exp(lses - lse) * outs). On PyTorch tensors it
    is differentiable.

    Notation:
        LSE: the natural log of a softmax's denominator.
        N: results.
        Dv: the head size of the values.
        "...": any axes, such as tokens and heads.

    Args:
        outs: floats [N, ..., Dv], or a sequence of N arrays [..., Dv].
        lses: fp32 [N, ...], or a sequence of N arrays. A result whose LSE is -inf is ignored, whatever its out holds.

    Returns:
        (out, lse): out is [..., Dv] in the dtype of `outs`, and lse is fp32 [...].

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: there are no results, or their shapes do not match.
        SetupError, CompileError: on a GPU, the driver, CuPy or the compiler is missing, or a kernel cannot be built.

    Example:
        >>> import numpy as np
        >>> import rtc_attn
        >>> q, k, v = np.random.default_rng(0).normal(size=(3, 1, 20, 2, 64)).astype(np.float16)
        >>> out1, lse1 = rtc_attn.attention(q, k[:, :10], v[:, :10], return_lse=True)
        >>> out2, lse2 = rtc_attn.attention(q, k[:, 10:], v[:, 10:], return_lse=True)
        >>> out, lse = rtc_attn.merge_states([out1, out2], [lse1, lse2])
        >>> np.allclose(out, rtc_attn.attention(q, k, v), atol=0.01)
        True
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
    results = MERGE_STATES(arrays, {"counts": tuple(counts), "forms": (int(part_form), int(lse_form))})
    return results["out"], results["lse"]


class LseForm(enum.IntEnum):
    """What an array of softmax statistics holds for each row."""

    natural = 0  # the natural log of the softmax's denominator
    bare = 1  # as FlashMLA gives it: the same without the sink, and +inf for a row that sees no key
    max_and_sum = 2  # the denominator itself, along one more axis: the row max, and the sum of exp(logit - row max)


@dataclass(frozen=True)
class MergeStates(Generic[A]):
    """Each of `outs` is a stack [N, ..., D], and each of `lses` is [N, ...]."""

    outs: tuple[A, ...]
    lses: tuple[A, ...]
    out: A
    lse: A
    part_form: LseForm = LseForm.natural  # of `lses`
    lse_form: LseForm = LseForm.natural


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


MERGE_STATES_KERNEL = HelperKernel("attention/merge_states.cu")


class MergeStatesParams(Struct):
    grid: RowGrid
    out: Tensor
    lse: Tensor
    outs: Annotated[tuple[Tensor, ...], MAX_MERGED_ARRAYS]
    lses: Annotated[tuple[Tensor, ...], MAX_MERGED_ARRAYS]
    part_form: LseForm  # of `lses`
    lse_form: LseForm
    count: I32
    stacked: I32  # all states are layers of the first array
    out_layer_stride: I64
    lse_layer_stride: I64


def launch_merge_states(program: Program, problem: MergeStates[View]) -> None:
    outs, lses = problem.outs, problem.lses
    if len(outs) > MAX_MERGED_ARRAYS:
        outs, lses = (_stacked(program, outs),), (_stacked(program, lses),)
    stacked = len(outs) == 1
    count = outs[0].shape[0] if stacked else len(outs)

    def per_channel(lse: View) -> View:
        """With a last axis of 1, in place of a denominator's two values."""
        rank = problem.out.ndim - 1
        return lse.relaid((*lse.shape[:rank], 1), (*lse.strides[:rank], 0))

    arrays = [out.layer(0) for out in outs] + [per_channel(lse.layer(0)) for lse in lses]
    padding = (Tensor(),) * (MAX_MERGED_ARRAYS - len(outs))
    for warps, grid, (out, lse, *parts) in row_grids(problem.out, per_channel(problem.lse), *arrays, keep_last=True):
        merge = MergeStatesParams(
            grid=grid,
            out=out,
            lse=lse,
            outs=(*parts[: len(outs)], *padding),
            lses=(*parts[len(outs) :], *padding),
            part_form=problem.part_form,
            lse_form=problem.lse_form,
            count=count,
            stacked=stacked,
            out_layer_stride=outs[0].strides[0],
            lse_layer_stride=lses[0].strides[0],
        )
        program.launch(MERGE_STATES_KERNEL, warps, merge)


def _stacked(program: Program, arrays: tuple[View, ...]) -> View:
    stack = program.scratch(arrays[0].dtype, len(arrays), *arrays[0].shape[1:])
    for index, array in enumerate(arrays):
        convert_into(program, array.layer(0), stack.layer(index))
    return stack


def softmax(logits: Array, counts: Array | float = 1.0) -> tuple[Array, Array]:
    """The probabilities along the last axis, where each logit stands for `counts` keys, and the denominator.

    That is the row max and the sum of exp(logit - row max), along a last axis. A row of -inf gives zeros.
    """
    row_max = np.max(logits, axis=-1, keepdims=True, initial=-np.inf)
    probs = counts * np.exp(logits - np.where(np.isneginf(row_max), 0, row_max))
    row_sum = probs.sum(axis=-1, keepdims=True)
    return probs / np.where(row_sum == 0, 1, row_sum), np.concatenate([row_max, row_sum], axis=-1)


def in_form(denominators: Array, form: LseForm) -> Array:
    if form is LseForm.max_and_sum:
        return denominators
    row_max, row_sum = denominators[..., 0], denominators[..., 1]
    return np.where((row_sum == 0) & (form is LseForm.bare), np.inf, row_max + np.log(row_sum))


def of_one_key(logits: Array) -> Array:
    """The denominators of softmaxes over one logit each."""
    return np.stack([logits, ~np.isneginf(logits)], axis=-1)


def merge_stacked(outs: Array, denominators: Array) -> tuple[Array, Array]:
    """Merge states that are stacked on axis 0."""
    row_maxes, row_sums = denominators[..., 0], denominators[..., 1]
    probs, merged = softmax(np.moveaxis(row_maxes, 0, -1), np.moveaxis(row_sums, 0, -1))
    return np.einsum("...n,n...d->...d", probs, np.where(row_sums[..., None] == 0, 0, outs)), merged


def reference_merge_states(problem: MergeStates[Array]) -> None:
    outs, parts = (to_real(np.concatenate(arrays)) for arrays in (problem.outs, problem.lses))
    out, denominators = merge_stacked(outs, parts if problem.part_form is LseForm.max_and_sum else of_one_key(parts))
    problem.out[...] = to_stored(out, problem.out.dtype)
    problem.lse[...] = in_form(denominators, problem.lse_form)


def _obstacle(arrays: Arrays, options: dict[str, Any], wanted: Collection[str]) -> str | None:
    if not all(is_torch_tensor(x) for x in arrays.values()):
        return "with arrays of several libraries"
    return "across ranks" if any(options["forms"]) else None


def _backward(call: Backward) -> Arrays:
    """With weights w = softmax(lses): d outs = w * d_out, and d lses = w * (<d_out, outs - out> + d_lse)."""
    import torch

    def stacked(name: str, count: int | None) -> Any:
        return call.arrays[name] if count is None else torch.stack([call.arrays[f"{name}[{n}]"] for n in range(count)])

    outs, lses = map(stacked, ("outs", "lses"), call.options["counts"])
    d_out, d_lse, dtype = call.d_results["out"], call.d_results["lse"], torch.promote_types(outs.dtype, lses.dtype)
    is_empty = lses.isneginf()
    weights = lses.to(dtype).masked_fill(is_empty.all(0), 0).softmax(0).masked_fill(is_empty, 0)
    d_out = d_out.to(dtype)
    products = (outs.masked_fill(is_empty[..., None], 0) * d_out).sum(-1)
    stacks = {
        "outs": weights[..., None] * d_out,
        "lses": weights * (products - (weights * products).sum(0) + (0 if d_lse is None else d_lse)),
    }
    parts = {f"{name}[{n}]": stack[n] for name, stack in stacks.items() for n in range(len(stack))}
    return {name: (stacks | parts)[name] for name in call.wanted}


MERGE_STATES = Operation(
    _check,
    launch_merge_states,
    reference_merge_states,
    resizes=True,
    name="merge_states",
    results=("out", "lse"),
    gradient=Gradient(_backward, _obstacle, results=("out", "lse")),
)
