"""Attention over contiguous keys and values, and over a paged KV cache."""

from typing import Any

from rtc_attn.ops.attention.checks import (
    ATTENTION_DECLARATIONS,
    check_attention,
    check_attention_indices,
    check_paged_attention,
)
from rtc_attn.ops.attention.column_mask import ColumnMask
from rtc_attn.ops.attention.dispatch import launch_attention
from rtc_attn.ops.attention.plan import DecodePlan, boundaries_of
from rtc_attn.ops.attention.reference import reference_attention
from rtc_attn.ops.attention.variant import Variant, add_variant
from rtc_attn.runtime.inputs import hashable, length_hint
from rtc_attn.runtime.operation import Operation


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    seq_lens_q: Any = None,
    seq_lens_k: Any = None,
    causal: bool = False,
    mask: Any = None,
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
    sm_margin: int = 0,
    variant: Variant | None = None,
) -> Any:
    """Attend from each sequence's queries to its keys and values.

    Query i of a sequence with Lq queries and Lk keys has the position p = i + Lk - Lq, so masks align to the bottom
    right. A row that sees no key gives out = 0 and lse = -inf. The keywords not listed here are those of
    `paged_attention`.

    Args:
        q, k, v: [B, S, H, D], or packed as [T, H, D]. k and v may have fewer heads, and v another last size.
            If all three are e4m3, the softmax's probabilities may be rounded to e4m3 too.
        cu_seqlens_q, cu_seqlens_k: [B + 1], where each sequence starts in packed arrays. Give both or neither.
        seq_lens_q, seq_lens_k: [B], how many of a sequence's tokens count. Later queries see nothing.
        mask: a `ColumnMask`; or bool, broadcast to [B, Hq, Sq, Sk], where True is visible. Not for packed arrays.
    """
    if (cu_seqlens_q is None) != (cu_seqlens_k is None):
        given, absent = ("q", "k") if cu_seqlens_k is None else ("k", "q")
        raise ValueError(f"cu_seqlens_{given} was given without cu_seqlens_{absent}; packed arrays need both")
    arrays = {
        "q": q,
        "k": k,
        "v": v,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "seq_lens_q": seq_lens_q,
        "seq_lens_k": seq_lens_k,
        "kv_starts": kv_starts,
        "q_scale": q_scale,
        "k_scale": k_scale,
        "v_scale": v_scale,
        "alibi_slopes": alibi_slopes,
        "bias": bias,
        "mask": mask,
        "tree_mask": tree_mask,
        "sinks": sinks,
        "out": out,
        "out_scale": out_scale,
    }
    options = {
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
        "sm_margin": sm_margin,
        "max_seqlen_q": 0 if max_seqlen_q is None else length_hint("max_seqlen_q", max_seqlen_q),
        "max_seqlen_k": 0 if max_seqlen_k is None else length_hint("max_seqlen_k", max_seqlen_k),
    }
    if isinstance(mask, ColumnMask):
        arrays |= {"mask": None, **mask._arrays_beside(q)}
        options["mask_is_causal"] = mask.causal
    if variant is not None:
        add_variant(variant, arrays, options)
    results = ATTENTION(arrays, options)
    return (results["out"], results["lse"]) if return_lse else results["out"]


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
    sm_margin: int = 0,
    plan: DecodePlan | None = None,
    variant: Variant | None = None,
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
        sinks: [Hq], one more logit per head, with a value of zero.
        out, out_dtype, out_scale: where and how to store the result; stored = real / out_scale.
        return_lse: return (out, lse), with the natural log of each softmax's sum in fp32.
        batch_invariant: a sequence's bits do not depend on the rest of the batch.
        max_seqlen_q, max_seqlen_k, num_splits, plan: hints for speed, which never change more than rounding.
        sm_margin: a hint to leave this many SMs free for other work, such as communication.
        variant: an `experimental.Variant`, which changes or hides scores after the softcap and before the bias.
    """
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
    }
    if plan is not None:
        arrays["plan"] = boundaries_of(plan)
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
        "sm_margin": sm_margin,
        "max_seqlen_q": 0 if max_seqlen_q is None else length_hint("max_seqlen_q", max_seqlen_q),
        "max_seqlen_k": 0 if max_seqlen_k is None else length_hint("max_seqlen_k", max_seqlen_k),
    }
    if variant is not None:
        add_variant(variant, arrays, options)
    results = PAGED_ATTENTION(arrays, options)
    return (results["out"], results["lse"]) if return_lse else results["out"]


ATTENTION = Operation(
    check_attention,
    launch_attention,
    reference_attention,
    check_attention_indices,
    name="attention",
    **ATTENTION_DECLARATIONS,
)
PAGED_ATTENTION = ATTENTION.with_check(check_paged_attention, "paged_attention")
