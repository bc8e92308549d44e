"""Multi-head latent attention over a paged cache, and over the keys that each query token lists."""

from typing import Any

from rtc_attn.ops.attention.checks import ATTENTION_DECLARATIONS
from rtc_attn.ops.attention.plan import DecodePlan, boundaries_of
from rtc_attn.ops.mla.checks import (
    check_mla_attention,
    check_mla_indices,
    check_sparse_indices,
    check_sparse_mla_attention,
)
from rtc_attn.ops.mla.launch import launch_mla
from rtc_attn.ops.mla.pairs import spread
from rtc_attn.ops.mla.reference import reference_mla
from rtc_attn.runtime.inputs import hashable, length_hint
from rtc_attn.runtime.operation import Operation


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
        q: [B, Hq, W], [B, Sq, Hq, W], or [T, Hq, W] with `cu_seqlens_q` [B + 1]; or the pair (q_nope, q_rope),
            divided as the cache is. It is fp16, bf16 or 8-bit, and one member of a pair may be 8-bit alone.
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
        "plan": None if plan is None else boundaries_of(plan),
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
        "max_seqlen_q": 0 if max_seqlen_q is None else length_hint("max_seqlen_q", max_seqlen_q),
        "max_seqlen_k": 0 if max_seqlen_k is None else length_hint("max_seqlen_k", max_seqlen_k),
    }
    results = MLA_ATTENTION(arrays, options)
    return (results["out"], results["lse"]) if return_lse else results["out"]


def sparse_mla_attention(
    q: Any,
    kv_cache: Any,
    indices: Any,
    *,
    scale: float,
    v_dim: int = 512,
    topk_lens: Any = None,
    block_table: Any = None,
    cu_seqlens_q: Any = None,
    q_scale: Any = None,
    k_scale: Any = None,
    kv_format: str | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    out_scale: Any = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    num_splits: int | None = None,
) -> Any:
    """MLA in which each query token, of a decode step or a prompt, sees only the keys that it lists.

    There is no causal rule. An index out of range is unused, wherever it stands, and a repeated one counts each time.
    The result is [T, Hq, v_dim]. A token with no key gives out = 0 and lse = -inf.

    Args:
        q: [T, Hq, W], or the pair (q_nope, q_rope), as for `mla_attention`.
        kv_cache, scale, v_dim, kv_format: as for `mla_attention`, with one cache head.
        indices: [T, topk], shared by all heads. Each is a slot, page * block_size + offset; or with `block_table`, a
            position in the token's sequence.
        topk_lens: [T], how many leading indices count, clamped to 0 and topk.
        block_table: [B, max_pages], the pages of each sequence.
        cu_seqlens_q: [B + 1], with `block_table`: the tokens of each sequence. Without it each token is a sequence.
        q_scale, k_scale, softcap, sinks, out, out_dtype, out_scale, return_lse: as for `mla_attention`.
        batch_invariant: a token's bits do not depend on the other tokens.
        num_splits: a hint for speed, which never changes more than rounding.
    """
    arrays = {
        **spread("q", q),
        **spread("kv_cache", kv_cache),
        "indices": indices,
        "topk_lens": topk_lens,
        "block_table": block_table,
        "cu_seqlens_q": cu_seqlens_q,
        **spread("q_scale", q_scale),
        **spread("k_scale", k_scale),
        "sinks": sinks,
        "out": out,
        "out_scale": out_scale,
    }
    options = {
        "scale": scale,
        "v_dim": v_dim,
        "kv_format": kv_format,
        "softcap": softcap,
        "out_dtype": out_dtype,
        "return_lse": return_lse,
        "batch_invariant": batch_invariant,
        "num_splits": num_splits,
    }
    results = SPARSE_MLA_ATTENTION(arrays, options)
    return (results["out"], results["lse"]) if return_lse else results["out"]


MLA_ATTENTION = Operation(
    check_mla_attention, launch_mla, reference_mla, check_mla_indices, name="mla_attention", **ATTENTION_DECLARATIONS
)
SPARSE_MLA_ATTENTION = MLA_ATTENTION.with_check(
    check_sparse_mla_attention, "sparse_mla_attention", check_indices=check_sparse_indices
)
