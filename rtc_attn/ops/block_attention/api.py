"""A layer's attention from its fused QKV: bias, rotation, the cache write, attention and the output stage."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from rtc_attn.core.arguments import Arguments, check_flag
from rtc_attn.core.dtypes import EIGHT_BIT, QUANTIZED, Dtype
from rtc_attn.core.views import View
from rtc_attn.ops.attention.checks import ATTENTION_DECLARATIONS
from rtc_attn.ops.attention.plan import DecodePlan, cuts_of
from rtc_attn.ops.attention.problem import Attention, Scaled
from rtc_attn.ops.block_attention.checks import (
    check_bias,
    check_block_indices,
    check_cache_attention,
    check_prefix,
    check_projections,
    check_qkv,
    per_channel,
    rope_limits,
    table_limit,
)
from rtc_attn.ops.block_attention.launch import launch_block_attention
from rtc_attn.ops.block_attention.problem import BlockAttention, BlockRope, FoundScales, OutputStage, Phase, Rounding
from rtc_attn.ops.block_attention.reference import reference_block_attention
from rtc_attn.ops.kv_cache.layout import as_nhd, check_caches, check_scales_to_find, disjoint_sides
from rtc_attn.ops.operands import check_out
from rtc_attn.ops.rope import check_rotation
from rtc_attn.runtime.inputs import hashable, length_hint
from rtc_attn.runtime.operation import Operation

_PASSED_ON = (
    *("k_cache", "v_cache", "block_table", "seq_lens", "cu_seqlens_q"),
    *("k_scale", "v_scale", "alibi_slopes", "sinks", "out_scale", "plan"),
)


def block_attention(
    qkv: Any,
    k_cache: Any,
    v_cache: Any,
    block_table: Any,
    seq_lens: Any,
    *,
    layout: str = "NHD",
    cu_seqlens_q: Any = None,
    qkv_scale: Any = None,
    compute_dtype: Any = None,
    qkv_bias: Any = None,
    cos: Any = None,
    sin: Any = None,
    interleaved: bool = False,
    k_prefix: Any = None,
    v_prefix: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    kv_format: str | None = None,
    dynamic_scales: bool = False,
    rounding: str = "half_even",
    causal: bool = True,
    scale: float | None = None,
    alibi_slopes: Any = None,
    softcap: float | None = None,
    bias: Any = None,
    window: tuple[int | None, int | None] | None = None,
    chunk: int | None = None,
    sinks: Any = None,
    out_shift: Any = None,
    out_smooth: Any = None,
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
    """Append the new tokens of a fused QKV to a paged cache, and attend from them to it.

    A batch may mix prompts, chunks of prompts, decodes and idle sequences. The result has qkv's shape with a last
    size of Hq * D. The arguments that are not listed here are those of `paged_attention`.

    Args:
        qkv: [B, W], [B, Sq, W], or [T, W] with `cu_seqlens_q`. A row is all Q heads, then K's, then V's, so
            W = (Hq + 2 Hk) * D. fp16, bf16 or int32. It is not changed.
        seq_lens: [B], counting the prefix and the new tokens. A sequence with a length of 0, or no tokens, is idle.
        qkv_scale, compute_dtype: for an int32 qkv, fp32 [W] that multiplies it, and the 16-bit type of the product.
        qkv_bias: [W], added next.
        cos, sin, interleaved: as for `apply_rope`; Q and K are then rotated. Positions do not count the prefix.
        k_prefix, v_prefix: [B, C, Hk, D], or [B, Hk, C, D] for "HND"; B may be 1. They go as they are into a
            sequence's first C slots, in the call that has its first token. Later calls need them for C.
        k_scale, v_scale: required for an 8-bit cache; stored = real / scale. With `dynamic_scales` they are written.
            Otherwise they are fixed: a number, or fp32 of one value, [Hk] or [B, Hk].
        dynamic_scales: find the scales. Arrays of the cache's shape with a last axis of 1 get a scale for each head
            of each token, as in `append_kv`. Arrays of [B, Hk] get one for each sequence, which fits only the tokens
            of its first call, so later ones may saturate.
        rounding: of ties in an integer cache and output: "half_even", or "half_away" from zero.
        bias: broadcasts to [B, Hq, Sq, Sk], over each sequence's new tokens and its slots; also for a packed qkv.
        out_shift, out_smooth: [Hq * D]; stored = (attention + out_shift) * out_smooth / out_scale.
    """
    arrays = {
        "qkv": qkv,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "block_table": block_table,
        "seq_lens": seq_lens,
        "cu_seqlens_q": cu_seqlens_q,
        "qkv_scale": qkv_scale,
        "qkv_bias": qkv_bias,
        "cos": cos,
        "sin": sin,
        "k_prefix": k_prefix,
        "v_prefix": v_prefix,
        "k_scale": k_scale,
        "v_scale": v_scale,
        "alibi_slopes": alibi_slopes,
        "bias": bias,
        "sinks": sinks,
        "out_shift": out_shift,
        "out_smooth": out_smooth,
        "out": out,
        "out_scale": out_scale,
        "plan": None if plan is None else cuts_of(plan),
    }
    options = {
        "layout": layout,
        "kv_format": kv_format,
        "compute_dtype": compute_dtype,
        "interleaved": interleaved,
        "dynamic_scales": dynamic_scales,
        "rounding": rounding,
        "out_dtype": out_dtype,
        "causal": causal,
        "scale": scale,
        "softcap": softcap,
        "window": hashable(window),
        "chunk": chunk,
        "return_lse": return_lse,
        "batch_invariant": batch_invariant,
        "num_splits": num_splits,
        "longest_q": 0 if max_seqlen_q is None else length_hint("max_seqlen_q", max_seqlen_q),
        "longest_k": 0 if max_seqlen_k is None else length_hint("max_seqlen_k", max_seqlen_k),
    }
    results = BLOCK_ATTENTION(arrays, options)
    return (results["out"], results["lse"]) if return_lse else results["out"]


def _check(
    args: Arguments,
    *,
    layout: object,
    kv_format: object,
    compute_dtype: object,
    interleaved: object,
    dynamic_scales: object,
    rounding: object,
    out_dtype: object,
    **keywords: Any,
) -> BlockAttention[View]:
    cache, _ = check_caches(args, layout, kv_format)
    layouts = ["[T, W] with cu_seqlens_q"] if "cu_seqlens_q" in args.given else ["[B, W]", "[B, Sq, W]"]
    qkv, q = check_qkv(args, cache, compute_dtype, *layouts)
    out = check_out(args, (*q.shape[:-2], q.shape[-2] * q.shape[-1]), (*args.floats, *EIGHT_BIT), out_dtype, q.dtype)
    if out.dtype in EIGHT_BIT and "out_scale" not in args.given:
        raise TypeError(f"out_scale was left out and the output is {out.dtype}; an 8-bit output needs it")
    arrays = {name: args.given.get(name) for name in _PASSED_ON}
    attention = check_cache_attention(args, q, out, arrays, layout=layout, kv_format=kv_format, **keywords)
    attention, finds_scales = _check_scales(args, attention, check_flag("dynamic_scales", dynamic_scales), layout)

    rope = _check_rope(args, check_flag("interleaved", interleaved), q)
    prefix = check_prefix(args, ("k_prefix", "v_prefix"), attention, layout)
    bias, bias_limits = check_bias(args, "bias", attention)
    if bias and bias.strides[2] and attention.batch.cu_seqlens_q:
        # Taken for decodes alone, every token would read the first row of the bias.
        attention = replace(attention, hints=replace(attention.hints, longest_q=max(attention.hints.longest_q, 2)))
    limits = (table_limit(attention), *rope_limits(rope, prefix), *bias_limits)
    phase = Phase(_check_rounding(rounding, cache.dtype), limits)
    stage = _check_stage(args, attention, _check_rounding(rounding, out.dtype))
    return BlockAttention(
        projections=check_projections(args, qkv, q.dtype, "qkv_scale", rope),
        attention=replace(attention, bias=bias, out_scale=1.0 if stage else attention.out_scale),
        prefix=prefix,
        prompts=phase,
        continued=phase,
        finds_scales=finds_scales,
        stage=stage,
    )


def _check_scales(
    args: Arguments, attention: Attention[View], is_dynamic: bool, layout: object
) -> tuple[Attention[View], FoundScales]:
    cache, k_scale = attention.k.values, args.scale("k_scale")
    if is_dynamic and cache.dtype not in QUANTIZED:
        raise TypeError(f"k_cache has the dtype {cache.dtype}; dynamic_scales needs an 8-bit cache")
    is_per_sequence = isinstance(k_scale, View) and k_scale.ndim == 2
    shape = (attention.batch.sequences, cache.shape[2]) if is_per_sequence else (*as_nhd(cache, layout).shape[:3], 1)
    for name, side in (("k_scale", attention.k), ("v_scale", attention.v)):
        scale = args.divisor(name)
        if (scale is None) == (cache.dtype in QUANTIZED):
            given = "left out" if scale is None else "given"
            raise TypeError(
                f"{name} was {given} and the cache is {cache.dtype}; an 8-bit cache needs it, and no other does"
            )
        if is_dynamic:
            check_scales_to_find(name, scale, shape)
        elif side.per_token:
            raise ValueError(
                f"{name} varies with the token or channel; it needs dynamic_scales=True, or one value, [Hk] or [B, Hk]"
            )
    if not is_dynamic:
        return attention, FoundScales.none
    k_scales, v_scales = (args.array(name, [Dtype.fp32]) for name in ("k_scale", "v_scale"))
    args.disjoint.append(disjoint_sides(k_scales, v_scales))
    if is_per_sequence:
        return attention, FoundScales.per_prompt
    k = Scaled(attention.k.values, per_token=as_nhd(k_scales, layout))
    v = Scaled(attention.v.values, per_token=as_nhd(v_scales, layout))
    return replace(attention, k=k, v=v), FoundScales.per_token


def _check_rope(args: Arguments, interleaved: bool, q: View) -> BlockRope[View] | None:
    if "cos" not in args.given and "sin" not in args.given:
        return None
    for name in ("cos", "sin"):
        args.array(name, args.floats)
    rotation = check_rotation(args, "cos", "sin", interleaved, q)
    return BlockRope(rotation.cos.with_axis(0), rotation.sin.with_axis(0), rotation.cos.shape[1], interleaved)


def _check_rounding(rounding: object, stored: Dtype) -> Rounding:
    if not isinstance(rounding, str) or rounding not in ("half_even", "half_away"):
        raise ValueError(f'rounding is {rounding!r}; it needs "half_even" or "half_away"')
    return Rounding(rounding == "half_away" and stored.numpy.kind in "iu")


def _check_stage(args: Arguments, attention: Attention[View], rounding: Rounding) -> OutputStage[View] | None:
    q, dtype = attention.q.values, attention.out.dtype
    shift, smooth = (per_channel(args, name, q.dtype, q) for name in ("out_shift", "out_smooth"))
    if not (shift or smooth or dtype in EIGHT_BIT):
        return None
    return OutputStage(shift, smooth, attention.out_scale, True, rounding)


BLOCK_ATTENTION = Operation(
    name="block_attention",
    check=_check,
    launch=launch_block_attention,
    reference=reference_block_attention,
    check_indices=check_block_indices,
    writes=("k_cache", "v_cache"),
    writes_if={"dynamic_scales": ("k_scale", "v_scale")},
    **ATTENTION_DECLARATIONS,
)
