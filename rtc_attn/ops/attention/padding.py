"""Head sizes that the kernels do not take. They run on copies in scratch, whose extra channels are 0 and so add nothing
to a score, and the results are trimmed again."""

from dataclasses import replace

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.limits import padded_head_dim
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.ops.attention.backward.problem import AttentionBackward
from rtc_attn.ops.attention.problem import Attention
from rtc_attn.ops.convert import convert_into, fill


def needs_padding(problem: Attention[View]) -> bool:
    head_dims = problem.k.values.shape[3], problem.v.values.shape[3]
    return problem.block_table is None and _padded_dims(problem) != head_dims


def padded_forward(program: Program, problem: Attention[View]) -> Attention[View]:
    """Its `out` goes to `trim_into`."""
    return replace(_with_padded_inputs(program, problem), out=_room_for(program, problem.out, _padded_dims(problem)[1]))


def padded_backward(program: Program, problem: AttentionBackward[View]) -> AttentionBackward[View]:
    """Its dq, dk and dv go to `trim_into`."""
    forward, (head_dim, v_dim) = problem.forward, _padded_dims(problem.forward)
    out, d_out = (_padded(program, view, v_dim, forward.q.values.dtype) for view in (forward.out, problem.d_out))
    return replace(
        problem,
        forward=replace(_with_padded_inputs(program, forward), out=out),
        d_out=d_out,
        dq=_room_for(program, problem.dq, head_dim),
        dk=_room_for(program, problem.dk, head_dim),
        dv=_room_for(program, problem.dv, v_dim),
    )


def trim_into(program: Program, padded: View, result: View) -> None:
    if padded is not result:
        convert_into(program, padded.sliced(3, 0, result.shape[3]), result)


def _padded_dims(problem: Attention[View]) -> tuple[int, int]:
    """q follows k, since an 8-bit q is converted before it meets 16-bit keys."""
    k, v = problem.k.values, problem.v.values
    return padded_head_dim(k.shape[3], k.dtype), padded_head_dim(v.shape[3], v.dtype)


def _with_padded_inputs(program: Program, problem: Attention[View]) -> Attention[View]:
    head_dim, v_dim = _padded_dims(problem)
    return replace(
        problem,
        q=replace(problem.q, values=_padded(program, problem.q.values, head_dim)),
        k=replace(problem.k, values=_padded(program, problem.k.values, head_dim)),
        v=replace(problem.v, values=_padded(program, problem.v.values, v_dim)),
        value_q=problem.value_q and _padded(program, problem.value_q, v_dim),
    )


def _room_for(program: Program, view: View, width: int, dtype: Dtype | None = None) -> View:
    """The view itself if it has that width, and else scratch."""
    return view if view.shape[3] == width else program.scratch(dtype or view.dtype, *view.shape[:3], width)


def _padded(program: Program, view: View, width: int, dtype: Dtype | None = None) -> View:
    padded = _room_for(program, view, width, dtype)
    if padded is not view:
        channels, extra = padded.split(3, view.shape[3])
        convert_into(program, view, channels)
        fill(program, extra, 0.0)
    return padded
