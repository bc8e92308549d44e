"""A sum over axes in a fixed order, which gives a broadcast input its gradient."""

from typing import Annotated

from rtc_attn.core.limits import check_limit
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperKernel
from rtc_attn.jit.structs import I32, U32, Divisor, Struct, Tensor, divisor, tensor
from rtc_attn.ops.convert import fill

MAX_THREAD_TERMS = 32  # a sum of more takes a warp

SUM_AXES_KERNEL = HelperKernel("elementwise/sum_axes.cu")


class SumAxesParams(Struct):
    result: Tensor
    first_terms: Tensor  # of each result
    terms: Tensor  # of the first result
    result_shape: Annotated[tuple[Divisor, ...], 4]
    term_shape: Annotated[tuple[Divisor, ...], 4]
    results: U32
    term_count: U32
    takes_warps: I32


def sum_into(program: Program, source: View, result: View) -> None:
    """`source` is fp32, and `result` broadcasts to its shape. At most four axes are kept, and at most four summed."""
    if source.size == 0:
        return fill(program, result, 0.0)
    stretched = result.broadcast(source.shape)
    assert stretched is not None
    kept = [axis for axis, stride in enumerate(stretched.strides) if stride]
    summed = [axis for axis, size in enumerate(source.shape) if size > 1 and axis not in kept]

    def along(view: View, axes: list[int]) -> View:
        view = view.transposed(*axes)
        return view.relaid((1,) * (4 - view.ndim) + view.shape, (0,) * (4 - view.ndim) + view.strides)

    first_terms, terms = along(source, kept), along(source, summed)
    check_limit(result.name, max(result.size, terms.size), "values to sum")
    takes_warps = terms.size > MAX_THREAD_TERMS
    params = SumAxesParams(
        result=tensor(along(stretched, kept)),
        first_terms=tensor(first_terms),
        terms=tensor(terms),
        result_shape=tuple(map(divisor, first_terms.shape)),
        term_shape=tuple(map(divisor, terms.shape)),
        results=result.size,
        term_count=terms.size,
        takes_warps=takes_warps,
    )
    program.launch(SUM_AXES_KERNEL, result.size if takes_warps else program.warps_for(result.size), params)
