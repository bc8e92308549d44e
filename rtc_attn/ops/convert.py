"""The launches of the element-wise kernels: convert, append and merge."""

from __future__ import annotations

import math
from collections.abc import Iterator

from rtc_attn.core.dtypes import SMALLEST_SCALE, Dtype
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.launch import row_params
from rtc_attn.launch.row_params import MAX_MERGED_ARRAYS, RowGrid, Scaling
from rtc_attn.ops.attention import problem as problems
from rtc_attn.ops.attention.decode_config import ceil_div
from rtc_attn.ops.attention.params import Tensor, tensor


def _grids(*operands: View | float | None, keep_last: bool = False) -> Iterator[tuple[int, RowGrid, list[Tensor]]]:
    """The warps, grid and tensors of each launch that it takes to cover operands of the first one's shape.

    Axes that run on in every operand are joined. That nearly always leaves the four a kernel has, and one launch.
    """
    views = [x for x in operands if isinstance(x, View)]
    shape = views[0].shape
    if 0 in shape:
        return
    axes: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(shape):
        strides = [view.strides[axis] if view.shape[axis] > 1 else 0 for view in views]
        if keep_last and axis == len(shape) - 1:
            axes.append((size, strides))
        elif axes and axes[-1][1] == [stride * size for stride in strides]:
            axes[-1] = (axes[-1][0] * size, strides)
        elif size > 1:
            axes.append((size, strides))
    axes = [(1, [0] * len(views))] * (4 - len(axes)) + axes
    shape = tuple(size for size, _ in axes)
    joined = iter(view.relaid(shape, tuple(s[n] for _, s in axes)) for n, view in enumerate(views))
    operands = tuple(next(joined) if isinstance(x, View) else x for x in operands)

    if len(shape) > 4:
        for index in range(shape[0]):
            yield from _grids(*(x.layer(index) if isinstance(x, View) else x for x in operands), keep_last=keep_last)
    else:
        grid = RowGrid(shape[:3], ceil_div(shape[3], row_params.SEGMENT_VALUES), shape[3])
        yield math.prod(grid.shape) * grid.segments, grid, [tensor(x) for x in operands]


def _convert(
    program: Program,
    source: View | None,
    result: View,
    scale: View | float | None = None,
    scaling: Scaling = Scaling.none,
) -> None:
    for warps, grid, (to, origin, factor) in _grids(result, source, scale):
        program.launch("convert", warps, row_params.ConvertParams(grid, origin, to, factor, scaling))


def copied(program: Program, source: View, dtype: Dtype) -> View:
    """A dense copy in scratch memory."""
    copy = program.scratch(dtype, *source.shape)
    _convert(program, source, copy)
    return copy


def in_vectors(program: Program, view: View, dtype: Dtype | None = None, forwards: bool = False) -> View:
    """The view if it is of `dtype` and can be read 16 bytes at a time, and else a copy. TMA also needs `forwards`."""
    dtype = view.dtype if dtype is None else dtype
    is_readable = view.dtype is dtype and view.has_vector_rows and not (forwards and view.runs_backwards)
    return view if is_readable else copied(program, view, dtype)


def fill(program: Program, result: View, value: float) -> None:
    _convert(program, None, result, value)


def launch_convert(program: Program, problem: problems.Convert[View]) -> None:
    source, scale = problem.source, problem.scale
    if problem.finds_scale and isinstance(scale, View):
        fill(program, scale, SMALLEST_SCALE)
        for warps, grid, (values, scales) in _grids(source, scale):
            find = row_params.FindScalesParams(grid, values, scales, problem.result.dtype.largest)
            program.launch("find_scales", warps, find)
    scaling = Scaling.none if scale is None else Scaling.divide if problem.divides else Scaling.multiply
    _convert(program, source, problem.result, scale, scaling)


def append_params(problem: problems.AppendKv[View], scaling: Scaling) -> row_params.AppendParams:
    keys = problem.sides[0]
    tokens, heads, _ = keys.source.shape
    pages, block_size, _, _ = keys.cache.shape
    sides = tuple(
        row_params.AppendSide(
            source=tensor(side.source.with_axis(0)),
            cache=tensor(side.cache),
            scale=tensor(side.scale),
            scaling=Scaling.none if side.scale is None else scaling,
            width=side.source.shape[2],
            largest=side.cache.dtype.largest,
        )
        for side in problem.sides
    )
    return row_params.AppendParams(
        sides, tensor(problem.slots), pages * block_size, tokens, heads, block_size, problem.dynamic
    )


def launch_append(program: Program, problem: problems.AppendKv[View]) -> None:
    keys, append = problem.sides[0], append_params(problem, Scaling.divide)
    tokens, heads, _ = keys.source.shape
    if problem.grouping:
        packed = row_params.AppendPackedParams(append, grouping_params(problem.grouping, keys.cache.dtype))
        program.launch("append_packed", 2 * tokens * heads, packed)
    else:
        program.launch("append_kv", 2 * tokens * heads, append)


def grouping_params(grouping: problems.Grouping[View], stored: Dtype) -> row_params.Grouping:
    return row_params.Grouping(grouping.rule, grouping.channels, stored.largest, tensor(grouping.clip_ratio))


def launch_merge_states(program: Program, problem: problems.MergeStates[View]) -> None:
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
    for warps, grid, (out, lse, *parts) in _grids(problem.out, per_channel(problem.lse), *arrays, keep_last=True):
        merge = row_params.MergeStatesParams(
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
        program.launch("merge_states", warps, merge)


def _stacked(program: Program, arrays: tuple[View, ...]) -> View:
    stack = program.scratch(arrays[0].dtype, len(arrays), *arrays[0].shape[1:])
    for index, array in enumerate(arrays):
        _convert(program, array.layer(0), stack.layer(index))
    return stack
