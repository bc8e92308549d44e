"""The conventions that FlashAttention-3's attention calls share, with each other and with Paddle's port."""

import math
import numbers
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from rtc_attn.compat.gradients import with_gradient
from rtc_attn.compat.scalars import is_symbolic, scalar, scalars, window_sides
from rtc_attn.core.arguments import Arguments, check_flag, check_integer, check_number, check_shape
from rtc_attn.core.dtypes import FLOAT16S, FLOATS, Dtype
from rtc_attn.core.numerics import Array
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.ops.attention.checks import check_attention, check_attention_indices
from rtc_attn.ops.attention.dispatch import launch_attention
from rtc_attn.ops.attention.prefill_config import MAX_VALUE_QUERY_HEAD_DIM
from rtc_attn.ops.attention.problem import Attention
from rtc_attn.ops.attention.reference import reference_attention
from rtc_attn.ops.convert import fill
from rtc_attn.runtime.arrays import is_traced
from rtc_attn.runtime.inputs import length_hint
from rtc_attn.runtime.operation import Operation

_DESCALES = {"q_descale": "q_scale", "k_descale": "k_scale", "v_descale": "v_scale"}
_OUR_NAMES = _DESCALES | {
    "qv": "value_q",
    "seqused_q": "seq_lens_q",
    "seqused_k": "seq_lens_k",
    "cache_seqlens": "seq_lens",
    "cache_batch_idx": "cache_rows",
    "cache_leftpad": "kv_starts",
    "page_table": "block_table",
}


def longest(name: str, value: Any) -> int:
    """A max_seqlen argument as a hint. An array counts as unknown, since reading it could wait for the GPU."""
    if is_traced() and (type(value) is int or is_symbolic(value)):
        import torch

        torch._check(value >= 0)  # it may come from `item`, and a comparison could not be traced then
        return cast(int, value)
    return 0 if hasattr(value, "shape") and not isinstance(value, numbers.Number) else length_hint(name, value)


def check_window_size(window_size: object) -> tuple[int, int]:
    """Any negative side is open, and becomes -1."""
    if not isinstance(window_size, tuple) or len(window_size) != 2:
        raise TypeError(f"window_size is {window_size!r}; it needs a pair (left, right)")
    left, right = (_at_least("a side of window_size", side, -1) for side in window_size)
    return left, right


def check_no_dropout(name: str, probability: object) -> None:
    if check_number(name, scalar(name, probability)):
        raise ValueError(
            f"{name} is {probability}; only rtc_attn.attention and compat.flash_attn_2 have dropout, so here it "
            "needs to be 0"
        )


def _at_least(name: str, value: object, least: int) -> int:
    """Upstream gives all smaller values the meaning of `least`."""
    return max(check_integer(name, value, -(2**63)), least)


def check_forward(
    args: Arguments,
    check: Callable[..., Attention[View]] = check_attention,
    *,
    names: tuple[str, str, str] = ("q", "k", "v"),
    softmax_scale: object,
    causal: object,
    window_size: object,
    attention_chunk: object,
    softcap: object,
    num_splits: object,
    pack_gqa: object,
    sm_margin: object,
    return_lse: bool,
    max_seqlen_q: int,
    max_seqlen_k: int,
    deterministic: object = False,
) -> Attention[View]:
    """Put upstream's arguments to one of our own checks. `names` are upstream's for q, k and v."""
    is_packed = "cu_seqlens_q" in args.given
    q_layout = "[T, Hq, D] with cu_seqlens_q" if is_packed else "[B, Sq, Hq, D]"
    q = args.array(names[0], (*(FLOAT16S if args.chip else FLOATS), Dtype.fp8_e4m3), q_layout)
    k, v = (args.array(name, [q.dtype]) for name in names[1:])
    if "qv" in args.given:
        _check_allows_qv(q)
    if q.dtype is not Dtype.fp8_e4m3:
        args.given = {name: view for name, view in args.given.items() if name not in _DESCALES}
    descales = [args.array(name, [Dtype.fp32], "[B, Hk]") for name in _DESCALES if name in args.given]

    args.rename(_OUR_NAMES)
    args.given |= {"q": q, "k": k, "v": v}
    problem = check(
        args,
        scale=None if softmax_scale is None else check_number("softmax_scale", softmax_scale),
        causal=causal,
        window=check_window_size(window_size),
        chunk=_at_least("attention_chunk", attention_chunk, 0) or None,
        softcap=max(check_number("softcap", softcap), 0.0),
        num_splits=_at_least("num_splits", num_splits, 0),
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
    )
    check_flag("deterministic", deterministic)  # which only the backward pass needs
    for descale in descales:
        check_shape(descale, (problem.batch.sequences, k.shape[-2]), "with one value for each sequence and KV head")
    if problem.value_q and softmax_scale is None:
        problem = replace(problem, scale=(q.shape[-1] + v.shape[-1]) ** -0.5)
    hints = replace(
        problem.hints,
        pack_gqa=None if pack_gqa is None else check_flag("pack_gqa", pack_gqa),
        sm_margin=check_integer("sm_margin", sm_margin, 0),
    )
    return replace(problem, hints=hints, lse=heads_first_lse(args, q) if return_lse else None)


def _check_allows_qv(q: View) -> None:
    if q.dtype is Dtype.fp8_e4m3:
        raise TypeError(f"qv was given and {q.name} has the dtype {q.dtype}; qv needs fp16 or bf16")
    if q.shape[-1] > MAX_VALUE_QUERY_HEAD_DIM:
        raise ValueError(
            f"qv was given and {q.name} has a head size of {q.shape[-1]}; qv needs at most {MAX_VALUE_QUERY_HEAD_DIM}"
        )


def heads_first_lse(args: Arguments, q: View) -> View:
    """A result [B, Hq, Sq], or [Hq, T] for a packed q, seen in the order of a problem."""
    *batch, tokens, heads, _ = q.shape
    lse = args.result("lse", Dtype.fp32, (*batch, heads, tokens))
    return lse.transposed(0, 2, 1) if batch else lse.transposed(1, 0).with_axis(1)


def launch_forward(program: Program, problem: Attention[View]) -> None:
    """Attention, but with upstream's LSE of +inf where the key tensor as a whole is empty."""
    launch_attention(program, problem)
    if problem.lse and not problem.k.values.size:
        fill(program, problem.lse, math.inf)


def reference_forward(problem: Attention[Array]) -> None:
    reference_attention(problem)
    if problem.lse is not None and not problem.k.values.size:
        problem.lse[...] = math.inf


_FORWARD = Operation(
    check_forward,
    launch_forward,
    reference_forward,
    check_attention_indices,
    resizes=True,
    index_lists=("cu_seqlens", "cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k", "seed"),
    float_lists=("alibi_slopes",),
    results=("out", "lse"),
    length_hints=("max_seqlen_q", "max_seqlen_k"),
)


def forward_with(
    check: Callable[..., Attention[View]], name: str | None = None, autocasts: tuple[str, ...] = ()
) -> Operation[Attention[View]]:
    """A differentiable operation, whose check ends in `check_forward`. With a name it has a custom op."""
    return with_gradient(replace(_FORWARD, check=check, autocasts=autocasts), name=name)


FORWARD = forward_with(check_forward, autocasts=("q", "k", "v"))


def run_forward(
    arrays: dict[str, Any],
    operation: Operation[Attention[View]] = FORWARD,
    *,
    names: tuple[str, str, str] = ("q", "k", "v"),
    softmax_scale: object = None,
    causal: object = False,
    window_size: object = (-1, -1),
    attention_chunk: object = 0,
    softcap: object = 0.0,
    num_splits: object = 0,
    pack_gqa: object = None,
    sm_margin: object = 0,
    return_lse: bool = False,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
    **others: object,
) -> Any:
    """The keywords are those of `check_forward`, and `others` those that the operation's own check adds."""
    options = {
        "names": names,
        "softmax_scale": softmax_scale,
        "causal": causal,
        "window_size": window_sides(window_size),
        "attention_chunk": attention_chunk,
        "softcap": softcap,
        "num_splits": num_splits,
        "pack_gqa": pack_gqa,
        "sm_margin": sm_margin,
        "return_lse": return_lse,
        "max_seqlen_q": max_seqlen_q,
        "max_seqlen_k": max_seqlen_k,
        **others,
    }
    results = operation(arrays, scalars(options))
    return (results["out"], results["lse"]) if return_lse else results["out"]
