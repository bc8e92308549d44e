"""Attention over keys and values that lie in one piece for each sequence."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from rtc_attn.core.arguments import Arguments, check_flag, check_limit, check_shape
from rtc_attn.core.dtypes import INDICES
from rtc_attn.core.views import View
from rtc_attn.experimental import Variant, add_variant
from rtc_attn.ops.attention import reference
from rtc_attn.ops.attention.batch import check_batch
from rtc_attn.ops.attention.checks import check_indices, check_keywords, length_hint, query_dtypes
from rtc_attn.ops.attention.column_mask import ColumnMask
from rtc_attn.ops.attention.column_ranges import RANGES, check_column_ranges
from rtc_attn.ops.attention.dispatch import launch_attention
from rtc_attn.ops.attention.problem import MAX_LENGTH, Attention
from rtc_attn.runtime.operation import Operation, hashable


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
            If all three are e4m3, the softmax weights may be rounded to e4m3 too.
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
        "longest_q": 0 if max_seqlen_q is None else length_hint("max_seqlen_q", max_seqlen_q),
        "longest_k": 0 if max_seqlen_k is None else length_hint("max_seqlen_k", max_seqlen_k),
    }
    if isinstance(mask, ColumnMask):
        arrays |= {"mask": None, **mask._arrays_beside(q)}
        options["mask_is_causal"] = mask.causal
    if variant is not None:
        add_variant(variant, arrays, options)
    results = _OPERATION(arrays, options)
    return (results["out"], results["lse"]) if return_lse else results["out"]


def check(
    args: Arguments,
    *,
    kv_format: object = None,
    causal: object = False,
    window: object = None,
    chunk: object = None,
    mask_is_causal: bool = False,
    **keywords: Any,
) -> Attention[View]:
    """Besides the arrays of `attention`, `args` may hold "cache_rows" and "value_q", and q alone may be packed."""
    starts = args.optional("cu_seqlens_q", INDICES, "[B + 1]")
    packs_k = "cu_seqlens_k" in args.given
    q = args.array("q", query_dtypes(args), "[T, Hq, D] with cu_seqlens_q" if starts else "[B, Sq, Hq, D]")
    k, v = args.keys_and_values("k", "v", kv_format, "[T, Hk, D] with cu_seqlens_k" if packs_k else "[B, Sk, Hk, D]")
    if starts and not starts.size:
        raise ValueError(f"{starts.name} is empty; it needs [B + 1] entries")
    if "seq_lens_k" in args.given:
        args.given["seq_lens"] = args.array("seq_lens_k", INDICES, "[B]")
    if "tree_mask" in args.given and "seq_lens_q" in args.given:
        raise ValueError("tree_mask was given with seq_lens_q; it needs every sequence to have all Sq queries")
    count, q_len = (starts.size - 1, 1) if starts else q.shape[:2]
    causal = check_flag("causal", causal) or mask_is_causal
    batch = check_batch(args, count, (starts or q).name, q.shape[0], q_len, causal, window, chunk)

    def as_pages(view: View) -> View:
        return view.with_axis(0) if packs_k else view

    if not packs_k and batch.cache_rows is None:
        check_shape(k, (count, *k.shape[1:]), f"to match {(starts or q).name}")
    rows, slots = as_pages(k).shape[:2]
    check_limit(k.name, slots, "tokens")
    batch = replace(batch, max_slots=slots, cache_row_count=min(rows, MAX_LENGTH))
    problem = check_keywords(args, batch, q, k, v, as_pages, None, **keywords)
    for dense in (problem.bias, problem.mask):
        if dense and dense.shape[-1] not in (1, slots) and not (batch.seq_lens or batch.kv_starts):
            raise ValueError(f"{dense.name} covers {dense.shape[-1]} keys; it needs 1 or the {slots} of {k.name}")
    if RANGES in args.given:
        problem = replace(problem, column_mask=check_column_ranges(args, problem, mask_is_causal))
    return replace(problem, fp8_weights=True)


_OPERATION = Operation(check, launch_attention, reference.attention, check_indices)
