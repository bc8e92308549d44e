"""Attention over a paged KV cache."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rtc_attn.dtypes import EIGHT_BIT, FLOATS, FP8, HALVES, INDICES, QUANTIZED, Dtype
from rtc_attn.launch.decode import launch_decode
from rtc_attn.launch.specs import check_head_dim
from rtc_attn.ops.arguments import (
    Arguments,
    as_nhd,
    check_broadcast,
    check_flag,
    check_integer,
    check_number,
    check_shape,
)
from rtc_attn.ops.batch import check_batch
from rtc_attn.ops.operation import Operation, hashable
from rtc_attn.ops.plan_decode import DecodePlan
from rtc_attn.problems import MAX_LENGTH, PagedAttention, Scaled
from rtc_attn.reference import attention, sequences
from rtc_attn.runtime.host import Host
from rtc_attn.views import View


def paged_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    block_table: Any,
    seq_lens: Any,
    *,
    layout: str = "NHD",
    cu_seqlens_q: Any = None,
    causal: bool = True,
    scale: float | None = None,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    kv_format: str | None = None,
    alibi_slopes: Any = None,
    softcap: float | None = None,
    bias: Any = None,
    window: tuple[int | None, int | None] | None = None,
    chunk: int | None = None,
    kv_starts: Any = None,
    tree_mask: Any = None,
    sinks: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    out_scale: Any = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    num_splits: int | None = None,
    plan: DecodePlan | None = None,
) -> Any:
    """Attend from the newest tokens of each sequence to its keys and values in a paged cache.

    Query i of a sequence with Lq queries and Lk keys has the position p = i + Lk - Lq. A row that sees no key
    gives out = 0 and lse = -inf.

    Args:
        q: [B, Hq, D], [B, Sq, Hq, D], or [T, Hq, D] with `cu_seqlens_q` [B + 1].
        k_cache, v_cache: [pages, block_size, Hk, D] for `layout="NHD"`, [pages, Hk, block_size, D] for "HND".
        block_table: [B, max_pages], the pages of each sequence.
        seq_lens: [B], counting the query tokens, which are already in the cache.
        causal: key j is visible if j <= p.
        scale: multiplies <q, k>; D ** -0.5 by default.
        q_scale, k_scale, v_scale: real value = stored value * scale. A number, or fp32 of one value, [Hk], [B, Hk],
            or the array's own rank with each axis 1 or full.
        kv_format: what the bytes of a uint8 cache mean, such as "fp8_e4m3".
        alibi_slopes: [Hq]; the score falls by slope * abs(p - j).
        softcap: the score then becomes softcap * tanh(score / softcap).
        bias: is then added; it broadcasts to [B, Hq, Sq, Sk].
        window: (left, right) keeps p - left <= j <= p + right; None or -1 leaves a side open.
        chunk: keeps j // chunk == p // chunk.
        kv_starts: [B], left padding; j and Lk count from it.
        tree_mask: bool [Sq, Sq] or [B, Sq, Sq] over the last Sq keys, in place of the causal rule.
        sinks: [Hq], one more logit a head, with a value of zero.
        out, out_dtype, out_scale: where and how to store the result; stored = real / out_scale.
        return_lse: return (out, lse), with the natural log of each softmax's sum in fp32.
        batch_invariant: a sequence's bits do not depend on the rest of the batch.
        max_seqlen_q, max_seqlen_k, num_splits, plan: hints for speed, which never change more than rounding.
    """
    if max_seqlen_q is not None:
        check_integer("max_seqlen_q", max_seqlen_q, 0)
    if max_seqlen_k is not None:
        check_integer("max_seqlen_k", max_seqlen_k, 0)
    if plan is not None and not isinstance(plan, DecodePlan):
        raise TypeError(f"plan is a {type(plan).__name__}; it needs what plan_decode returns")
    arrays = {
        "q": q,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "block_table": block_table,
        "seq_lens": seq_lens,
        "cu_seqlens_q": cu_seqlens_q,
        "kv_starts": kv_starts,
        "q_scale": q_scale,
        "k_scale": k_scale,
        "v_scale": v_scale,
        "alibi_slopes": alibi_slopes,
        "bias": bias,
        "tree_mask": tree_mask,
        "sinks": sinks,
        "out": out,
        "out_scale": out_scale,
        "plan": plan and plan._device_cuts,
    }
    options = {
        "layout": layout,
        "kv_format": kv_format,
        "causal": causal,
        "scale": scale,
        "softcap": softcap,
        "window": hashable(window),
        "chunk": chunk,
        "out_dtype": out_dtype,
        "return_lse": return_lse,
        "batch_invariant": batch_invariant,
        "num_splits": num_splits,
    }
    results = _OPERATION(arrays, options)
    return (results["out"], results["lse"]) if return_lse else results["out"]


def check(
    args: Arguments,
    *,
    layout: object,
    kv_format: object,
    scale: object,
    softcap: object,
    window: object,
    causal: object = True,
    chunk: object = None,
    out_dtype: object = None,
    return_lse: object = False,
    batch_invariant: object = False,
    num_splits: object = None,
) -> PagedAttention[View]:
    is_packed = "cu_seqlens_q" in args.given
    q_layouts = ["[T, Hq, D] with cu_seqlens_q"] if is_packed else ["[B, Hq, D]", "[B, Sq, Hq, D]"]
    given_q = args.array("q", (*(HALVES if args.chip else FLOATS), *EIGHT_BIT), *q_layouts)
    k, v = args.caches(layout, kv_format)
    _check_heads(given_q, k, v)

    def with_token_axis(view: View) -> View:
        return view.with_axis(1) if given_q.ndim == 3 else view

    q = with_token_axis(given_q)
    q_rows, q_len, heads, head_dim = q.shape
    pages, block_size, kv_heads, v_dim = v.shape
    batch = check_batch(args, q_rows, q_len, causal, window, chunk)
    count = batch.seq_lens.shape[0]
    table = args.array("block_table", INDICES, "[B, max_pages]")
    check_shape(table, (count, table.shape[1]), f"to match {batch.seq_lens.name}")

    for name in ("bias", "tree_mask"):
        if is_packed and name in args.given:
            raise ValueError(f"{name} was given with cu_seqlens_q; it needs a q of [B, Sq, Hq, D] or [B, Hq, D]")
    bias = args.optional("bias", FLOATS)
    max_keys = MAX_LENGTH
    if bias:
        width = bias.shape[-1] if bias.ndim else 1
        max_keys = MAX_LENGTH if width == 1 else min(width, MAX_LENGTH)
        bias = check_broadcast(bias, (count, heads, q_len, width))
    tree_mask = args.optional("tree_mask", [Dtype.boolean], "[Sq, Sq]", "[B, Sq, Sq]")
    if tree_mask:
        check_shape(tree_mask, (*tree_mask.shape[:-2], q_len, q_len), "to match the tokens of q")
        tree_mask = check_broadcast(tree_mask, (count, q_len, q_len))
    cap = 0.0 if softcap is None else check_number("softcap", softcap)
    if cap and cap < 1e-30:
        raise ValueError(f"softcap is {cap}; it needs to be positive, or 0 or None for no cap")

    def per_head(name: str) -> View | None:
        view = args.optional(name, (*FLOATS, *FP8), "[Hq]")
        return view and check_shape(view, (heads,), "with one value for each query head")

    def scaled(name: str, values: View, as_given: View, standard: Callable[[View], View]) -> Scaled[View]:
        found = _scaled(args.scale(name), values, as_given, standard, (count, kv_heads))
        if args.chip and found.per_token and found.per_token.shape[-1] != 1:
            raise ValueError(f"{name} has {found.per_token.shape[-1]} values along its last axis; on a GPU it needs 1")
        return found if count else Scaled(values)  # rows of a packed q outside any sequence have no scale to read

    def nhd(view: View) -> View:
        return as_nhd(view, layout)

    shape = (*given_q.shape[:-1], v_dim)
    out = args.out(shape, (*args.floats, *EIGHT_BIT), out_dtype, Dtype.bf16 if q.dtype in EIGHT_BIT else q.dtype)
    lse = args.result("lse", Dtype.fp32, shape[:-1]) if check_flag("return_lse", return_lse) else None
    return PagedAttention(
        batch=replace(batch, max_slots=min(table.shape[1] * block_size, MAX_LENGTH) if pages else 0, max_keys=max_keys),
        q=scaled("q_scale", q, given_q, with_token_axis),
        k=scaled("k_scale", k, nhd(k), nhd),
        v=scaled("v_scale", v, nhd(v), nhd),
        block_table=table,
        scale=head_dim**-0.5 if scale is None else check_number("scale", scale),
        softcap=cap,
        alibi_slopes=per_head("alibi_slopes"),
        bias=bias,
        tree_mask=tree_mask,
        sinks=per_head("sinks"),
        out=with_token_axis(out),
        out_scale=_one_value(args.divisor("out_scale")),
        lse=lse and with_token_axis(lse),
        batch_invariant=check_flag("batch_invariant", batch_invariant),
        num_splits=0 if num_splits is None else check_integer("num_splits", num_splits, 0),
        plan=args.optional("plan", [Dtype.int32]),
    )


def _check_heads(q: View, k: View, v: View) -> None:
    if k.dtype not in QUANTIZED and k.dtype != q.dtype and not (q.dtype in EIGHT_BIT and k.dtype in HALVES):
        raise TypeError(f"{k.name} has the dtype {k.dtype} and {q.name} has {q.dtype}; it needs the same, or 8 bits")
    if k.shape[3] != q.shape[-1]:
        raise ValueError(f"{k.name} has a head size of {k.shape[3]}; it needs that of {q.name}, {q.shape[-1]}")
    for view in (q, k, v):
        check_head_dim(f"the head size of {view.name}", view.shape[-1], view.dtype)
    if q.shape[-2] == 0 or q.shape[-2] % k.shape[2]:
        raise ValueError(
            f"{q.name} has {q.shape[-2]} heads; it needs a multiple of the {k.shape[2]} heads of {k.name} "
            "(is the layout right?)"
        )


def _scaled(
    scale: View | float | None,
    values: View,
    as_given: View,
    standard: Callable[[View], View],
    per_sequence: tuple[int, int],
) -> Scaled[View]:
    """Sort a scale by what it varies with. `standard` takes the layout of `as_given` to that of `values`."""
    if not isinstance(scale, View):
        return Scaled(values, 1.0 if scale is None else scale)
    if scale.size == 1:
        scale = scale.relaid((), ())
    if scale.ndim <= 2:
        return Scaled(values, check_broadcast(scale, per_sequence))
    if scale.ndim != as_given.ndim:
        raise ValueError(
            f"{scale.name} has the shape {list(scale.shape)}; it needs one value, [Hk], [B, Hk], "
            f"or the {as_given.ndim} axes of {values.name}"
        )
    width = 1 if scale.shape[-1] == 1 else as_given.shape[-1]
    scale = standard(check_broadcast(scale, (*as_given.shape[:-1], width)))
    if width == 1 and scale.shape[2] == per_sequence[1] and not any(scale.strides[:2]):  # the same for all tokens
        return Scaled(values, scale.relaid(per_sequence, (0, scale.strides[2])))
    return Scaled(values, per_token=scale)


def _one_value(scale: View | float | None) -> View | float:
    if not isinstance(scale, View):
        return 1.0 if scale is None else scale
    if scale.size != 1:
        raise ValueError(f"{scale.name} has the shape {list(scale.shape)}; it needs one value")
    return scale.relaid((), ())


def check_indices(problem: PagedAttention[View], host: Host) -> None:
    sequences.check_pages(host(problem.batch), host(problem.block_table), *problem.k.values.shape[:2])


_OPERATION = Operation(check, launch_decode, attention.paged_attention, check_indices)
