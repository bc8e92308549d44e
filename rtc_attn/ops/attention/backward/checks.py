"""From the arguments of `attention_backward` to its problem."""

from dataclasses import replace
from typing import Any

from rtc_attn.core.arguments import Arguments, check_flag, check_shape
from rtc_attn.core.dtypes import FLOAT16S, Dtype
from rtc_attn.core.views import View
from rtc_attn.ops.attention.backward.problem import AttentionBackward
from rtc_attn.ops.attention.checks import check_attention, check_attention_indices
from rtc_attn.ops.varlen import with_token_axis
from rtc_attn.runtime.host import Host

_RESULTS = ("out", "lse", "d_out", "d_lse")


def without_results(args: Arguments) -> Arguments:
    """The forward call's arguments, for a check whose results are not allocated."""
    return Arguments({name: view for name, view in args.given.items() if name not in _RESULTS}, args.chip)


def check_backward(
    args: Arguments, *, deterministic: object, with_d_bias: object, **keywords: Any
) -> AttentionBackward[View]:
    q = args.array("q", FLOAT16S if args.chip else args.floats)
    _, v = (args.array(name, [q.dtype]) for name in "kv")
    forward = check_attention(without_results(args), **keywords)
    shape = (*q.shape[:-1], v.shape[-1])

    def like_out(name: str) -> View:
        return with_token_axis(check_shape(args.array(name, args.floats), shape, "like the result of attention"))

    def like_lse(name: str) -> View:
        view = check_shape(args.array(name, [Dtype.fp32]), shape[:-1], "with one value for each query and head")
        return view.with_axis(1) if view.ndim == 2 else view

    def gradient_of(name: str) -> View:
        view = args.array(name, list(Dtype))
        return args.result(f"d_{name}", view.dtype if view.dtype in args.floats else Dtype.fp32, view.shape)

    d_bias = gradient_of("bias") if check_flag("with_d_bias", with_d_bias) and forward.bias else None
    dk, dv = (x.with_axis(0) if x.ndim == 3 else x for x in (gradient_of("k"), gradient_of("v")))
    return AttentionBackward(
        forward=replace(forward, out=like_out("out"), lse=like_lse("lse")),
        d_out=like_out("d_out"),
        d_lse=like_lse("d_lse") if "d_lse" in args.given else None,
        dq=with_token_axis(gradient_of("q")),
        dk=dk,
        dv=dv,
        d_sinks=forward.sinks and gradient_of("sinks"),
        d_bias=d_bias and d_bias.broadcast((1,) * (4 - d_bias.ndim) + d_bias.shape),
        deterministic=check_flag("deterministic", deterministic),
    )


def check_backward_indices(problem: AttentionBackward[View], host: Host) -> None:
    check_attention_indices(problem.forward, host)
