"""Element-wise conversion between dtypes and layouts: the kernel of `quantize`, and every family's copies."""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Generic

import numpy as np

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.limits import ceil_div
from rtc_attn.core.numerics import SMALLEST_SCALE, Array, find_scale, rescale
from rtc_attn.core.views import A, View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperKernel
from rtc_attn.jit.structs import F32, I64, U32, Struct, Tensor, tensor

SEGMENT_VALUES = 2048  # the most of one row that a warp takes

KERNEL_CONSTANTS = {"kSegmentValues": SEGMENT_VALUES, "kSmallestScale": SMALLEST_SCALE}
CONVERT_KERNEL = HelperKernel("elementwise/convert.cu")
FIND_SCALES_KERNEL = HelperKernel("elementwise/find_scales.cu")


@dataclass(frozen=True)
class Convert(Generic[A]):
    source: A
    result: A
    scale: A | float | None  # of the source's rank, each axis 1 or full
    divides: bool
    finds_scale: bool = False


class Scaling(enum.IntEnum):
    none = 0
    multiply = 1
    divide = 2


class RowGrid(Struct):
    shape: Annotated[tuple[U32, ...], 3]
    segments: U32  # of a row
    length: I64


class ConvertParams(Struct):
    grid: RowGrid
    source: Tensor  # with no data, the result is filled with the scale
    result: Tensor
    scale: Tensor
    scaling: Scaling


class FindScalesParams(Struct):
    grid: RowGrid
    source: Tensor
    scale: Tensor
    largest: F32


def row_grids(*operands: View | float | None, keep_last: bool = False) -> Iterator[tuple[int, RowGrid, list[Tensor]]]:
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
            yield from row_grids(*(x.layer(index) if isinstance(x, View) else x for x in operands), keep_last=keep_last)
    else:
        grid = RowGrid(shape[:3], ceil_div(shape[3], SEGMENT_VALUES), shape[3])
        yield math.prod(grid.shape) * grid.segments, grid, [tensor(x) for x in operands]


def convert_into(
    program: Program,
    source: View | None,
    result: View,
    scale: View | float | None = None,
    scaling: Scaling = Scaling.none,
) -> None:
    for warps, grid, (to, origin, factor) in row_grids(result, source, scale):
        program.launch(CONVERT_KERNEL, warps, ConvertParams(grid, origin, to, factor, scaling))


def copied(program: Program, source: View, dtype: Dtype) -> View:
    """A dense copy in scratch memory."""
    copy = program.scratch(dtype, *source.shape)
    convert_into(program, source, copy)
    return copy


def in_vectors(program: Program, view: View, dtype: Dtype | None = None, forwards: bool = False) -> View:
    """The view if it is of `dtype` and can be read 16 bytes at a time, and else a copy. TMA also needs `forwards`."""
    dtype = view.dtype if dtype is None else dtype
    is_readable = view.dtype is dtype and view.has_vector_rows and not (forwards and view.runs_backwards)
    return view if is_readable else copied(program, view, dtype)


def has_joined_rows(view: View) -> bool:
    """Whether one stride covers its first two axes."""
    return view.shape[0] == 1 or view.shape[1] == 1 or view.strides[0] == view.shape[1] * view.strides[1]


def joined_rows(program: Program, view: View) -> View:
    """With its first two axes as one, which may take a copy."""
    view = view if has_joined_rows(view) else copied(program, view, view.dtype)
    stride = view.strides[0 if view.shape[1] == 1 else 1]
    return view.relaid((view.shape[0] * view.shape[1], *view.shape[2:]), (stride, *view.strides[2:]))


def fill(program: Program, result: View, value: float) -> None:
    convert_into(program, None, result, value)


def launch_convert(program: Program, problem: Convert[View]) -> None:
    source, scale = problem.source, problem.scale
    if problem.finds_scale and isinstance(scale, View):
        fill(program, scale, SMALLEST_SCALE)
        for warps, grid, (values, scales) in row_grids(source, scale):
            find = FindScalesParams(grid, values, scales, problem.result.dtype.largest)
            program.launch(FIND_SCALES_KERNEL, warps, find)
    scaling = Scaling.none if scale is None else Scaling.divide if problem.divides else Scaling.multiply
    convert_into(program, source, problem.result, scale, scaling)


def reference_convert(problem: Convert[Array]) -> None:
    scale, dtype = problem.scale, problem.result.dtype
    if problem.finds_scale and isinstance(scale, np.ndarray):
        scale[...] = find_scale(problem.source, dtype, tuple(a for a, size in enumerate(scale.shape) if size == 1))
    problem.result[...] = rescale(problem.source, dtype, scale, problem.divides)
