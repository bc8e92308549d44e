"""Multi-head latent attention over a paged cache."""

from __future__ import annotations

from typing import Any

from rtc_attn.core.arguments import Arguments
from rtc_attn.core.views import View
from rtc_attn.ops.attention.batch import check_paged_batch
from rtc_attn.ops.attention.checks import length_hint
from rtc_attn.ops.attention.problem import Mla
from rtc_attn.ops.mla import reference as mla
from rtc_attn.ops.mla.cache import check_cache
from rtc_attn.ops.mla.checks import check_mla, check_queries
from rtc_attn.ops.mla.launch import launch_mla
from rtc_attn.ops.mla.pairs import spread
from rtc_attn.ops.paged_attention import query_layouts
from rtc_attn.ops.plan_decode import DecodePlan, cuts_of
from rtc_attn.reference import sequences
from rtc_attn.runtime.host import Host
from rtc_attn.runtime.operation import Operation, hashable


def mla_attention(
    q: Any,
    kv_cache: Any,
    block_table: Any,
    seq_lens: Any,
    *,
    scale: float,
    v_dim: int = 512,
    cu_seqlens_q: Any = None,
    causal: bool = True,
    q_scale: Any = None,
    k_scale: Any = None,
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
    """Attend from the newest tokens of each sequence to a paged cache whose keys also serve as the values.

    This is MLA in its absorbed form. A key is `v_dim` latent channels and then the rope channels, W in all, and its
    value is the latent ones. The result has q's shape with a last size of `v_dim`. A row that sees no key gives
    out = 0 and lse = -inf.

    Args:
        q: [B, Hq, W], [B, Sq, Hq, W], or [T, Hq, W] with `cu_seqlens_q` [B + 1]; or the pair (q_nope, q_rope), cut
            where the cache is. It is fp16, bf16 or 8-bit, and one member of a pair may be 8-bit alone.
        kv_cache: [pages, block_size, W] or [pages, block_size, Hk, W], or the pair (latent, rope). Each part has q's
            16-bit type or an 8-bit one. The latent part is up to 512 wide and the rope part 0 to 576, each a multiple
            of 8, or of 16 for 8 bits.
        block_table: [B, max_pages], the pages of each sequence.
        seq_lens: [B], counting the query tokens, which are already in the cache.
        scale: multiplies <q, k>. It has no default, since it follows from the model's head size and not from W.
        q_scale, k_scale: real value = stored value * scale. A number, or fp32 of one value, [Hk], [B, Hk], or the
            array's own rank with each axis 1 or full; or a tuple of two such, or None, one for each half. On a GPU,
            `k_scale` may vary along the slots or along the channels, but not along both.
        kv_format: what the bytes of a uint8 cache mean, such as "fp8_e4m3"; or the packed rows "flashmla_656",
            "flashmla_584" or "ascend_656" of a uint8, int8 or e4m3 cache. These hold their own scales, so a `k_scale`
            can only be one value, [Hk] or [B, Hk].
        causal, alibi_slopes, softcap, bias, window, chunk, kv_starts, tree_mask, sinks: as for `paged_attention`.
        out, out_dtype, out_scale: where and how to store the result; stored = real / out_scale. The dtype defaults
            to q's 16-bit type, or bf16 if it has none.
        return_lse: return (out, lse), with the natural log of each softmax's sum in fp32.
        batch_invariant: a sequence's bits do not depend on the rest of the batch.
        max_seqlen_q, max_seqlen_k, num_splits, plan: hints for speed, which never change more than rounding.
    """
    arrays = {
        **spread("q", q),
        **spread("kv_cache", kv_cache),
        "block_table": block_table,
        "seq_lens": seq_lens,
        "cu_seqlens_q": cu_seqlens_q,
        "kv_starts": kv_starts,
        **spread("q_scale", q_scale),
        **spread("k_scale", k_scale),
        "alibi_slopes": alibi_slopes,
        "bias": bias,
        "tree_mask": tree_mask,
        "sinks": sinks,
        "out": out,
        "out_scale": out_scale,
        "plan": None if plan is None else cuts_of(plan),
    }
    options = {
        "scale": scale,
        "v_dim": v_dim,
        "kv_format": kv_format,
        "causal": causal,
        "softcap": softcap,
        "window": hashable(window),
        "chunk": chunk,
        "out_dtype": out_dtype,
        "return_lse": return_lse,
        "batch_invariant": batch_invariant,
        "num_splits": num_splits,
        "longest_q": 0 if max_seqlen_q is None else length_hint("max_seqlen_q", max_seqlen_q),
        "longest_k": 0 if max_seqlen_k is None else length_hint("max_seqlen_k", max_seqlen_k),
    }
    results = _OPERATION(arrays, options)
    return (results["out"], results["lse"]) if return_lse else results["out"]


def check(
    args: Arguments,
    *,
    v_dim: object,
    kv_format: object = None,
    causal: object = True,
    window: object = None,
    chunk: object = None,
    **keywords: Any,
) -> Mla[View]:
    """`keywords` are those of `check_mla`."""
    parts = check_cache(args, "kv_cache", kv_format, v_dim)
    q = check_queries(args, query_layouts(args), parts)
    batch, table = check_paged_batch(args, q[0], parts.latent, causal, window, chunk)
    return check_mla(args, batch, q, parts, table, **keywords)


def check_indices(problem: Mla[View], host: Host) -> None:
    if table := problem.block_table:
        batch = host(problem.batch)
        sequences.check_lengths(batch, table.name)
        sequences.check_pages(batch, host(table), table.name, *problem.cache.latent.values.shape[:2])


_OPERATION = Operation(check, launch_mla, mla.mla, check_indices)
