"""A layer's attention from its fused QKV: bias, rotation, the cache write, attention and the output stage."""

from typing import Any

from rtc_attn.ops.attention.checks import ATTENTION_DECLARATIONS
from rtc_attn.ops.attention.plan import DecodePlan, boundaries_of
from rtc_attn.ops.block_attention.checks import check_block_attention, check_block_indices
from rtc_attn.ops.block_attention.launch import launch_block_attention
from rtc_attn.ops.block_attention.reference import reference_block_attention
from rtc_attn.runtime.inputs import hashable, length_hint
from rtc_attn.runtime.operation import Operation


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
        "plan": None if plan is None else boundaries_of(plan),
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
        "max_seqlen_q": 0 if max_seqlen_q is None else length_hint("max_seqlen_q", max_seqlen_q),
        "max_seqlen_k": 0 if max_seqlen_k is None else length_hint("max_seqlen_k", max_seqlen_k),
    }
    results = BLOCK_ATTENTION(arrays, options)
    return (results["out"], results["lse"]) if return_lse else results["out"]


BLOCK_ATTENTION = Operation(
    check_block_attention,
    launch_block_attention,
    reference_block_attention,
    check_block_indices,
    name="block_attention",
    writes=("k_cache", "v_cache"),
    writes_if={"dynamic_scales": ("k_scale", "v_scale")},
    **ATTENTION_DECLARATIONS,
)
