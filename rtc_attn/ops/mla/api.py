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
    """Attend from the newest tokens of each sequence to a paged latent cache, as DeepSeek-style models do.

    This is multi-head latent attention (MLA) in its absorbed form. A key is `v_dim` latent channels followed by the
    rope channels, and its value is the latent part: out = softmax(scale * q @ k.T) @ k[:, :v_dim]. A query that sees no
    key gives out = 0 and LSE = -inf, or its sink's logit.

    Notation:
        B: sequences in the batch.
        Sq: query tokens per sequence.
        Hq, Hk: query heads and KV heads.
        W: the width of a key, latent plus rope channels.
        varlen: sequences concatenated along one axis.
        T: tokens of all sequences together.
        pages: pages in the cache.
        block_size: tokens per page.
        max_pages: the width of the block table.
        LSE: the natural log of a softmax's denominator.

    Args:
        q: [B, Hq, W], [B, Sq, Hq, W], or varlen [T, Hq, W]; or the pair (q_nope, q_rope), with the widths of the latent
            and the rope part. fp16, bf16 or 8-bit. One member of a pair may be 8-bit while the other is not.
        kv_cache: [pages, block_size, W] or [pages, block_size, Hk, W]; the pair (latent, rope) of two such arrays; or
            packed rows, see `kv_format`. Each part has q's 16-bit dtype or an 8-bit dtype. The rope part is 0 to 576
            wide. Each part's width is a multiple of 8, or of 16 for 8-bit data.
        block_table: integers [B, max_pages]. The pages of each sequence, in order.
        seq_lens: integers [B]. The keys of each sequence, including the query tokens, which are already in the cache.
        scale: multiplies dot(q, k). It is required, because it follows from the model's head size and not from W.
        v_dim: the width of the latent part, up to 512.
        cu_seqlens_q: integers [B + 1]. Where each sequence starts in a varlen q, and then where the last one ends.
        q_scale, k_scale: real value = stored value * scale. Each is a number, or fp32 of one value, of [Hk], of
            [B, Hk], or of its array's rank with each axis 1 or full. A tuple gives each part its own scale, or None. On
            a GPU, `k_scale` may vary by token or by channel, but not by both.
        kv_format: what the bytes of a uint8 cache mean, such as "fp8_e4m3". Or it names the packed rows of a uint8,
            int8 or e4m3 cache: "flashmla_656", "flashmla_584", "flashmla_528", "flashmla_288" or "ascend_656".
            Packed rows hold their own scales, and a further `k_scale` can only be one value, [Hk] or [B, Hk].
        out_dtype: q's 16-bit dtype by default, or bf16 if q is all 8-bit.

        The other keywords are explained in `help(rtc_attn.paged_attention)`:

        alibi_slopes, softcap, bias, sinks: change the scores.
        causal, window, chunk, kv_starts, tree_mask: hide keys.
        out, out_scale, return_lse, batch_invariant: control the result.
        max_seqlen_q, max_seqlen_k, num_splits, plan: performance hints, which change the result only by rounding.

    Returns:
        out, of q's shape with a last axis of `v_dim`. With `return_lse`, (out, lse), where lse is fp32 of the shape
        out.shape[:-1].

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together, or a cache on a GPU is not aligned to 16 bytes. A length or a
            page out of range raises it only on the CPU or with RTC_ATTN_CHECK=1, and otherwise gives NaN for that
            sequence.
        SetupError, CompileError: on a GPU, the driver, CuPy or the compiler is missing, or a kernel cannot be built.

    Example:
        >>> import numpy as np
        >>> import rtc_attn
        >>> kv_cache = np.ones((2, 64, 576), np.float16)  # 2 pages of 64 tokens, with 512 latent and 64 rope channels
        >>> kv_cache[1] = 3
        >>> q = np.ones((2, 16, 576), np.float16)
        >>> out = rtc_attn.mla_attention(q, kv_cache, block_table=[[0], [1]], seq_lens=[20, 9], scale=192**-0.5)
        >>> out.shape, out[:, 0, 0].tolist()
        ((2, 16, 512), [1.0, 3.0])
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
    extra_kv_cache: Any = None,
    extra_indices: Any = None,
    extra_topk_lens: Any = None,
    extra_kv_format: str | None = None,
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
    """Attend from each query token only to the keys that it lists in a latent cache, in decode or in prefill.

    This is `mla_attention` over a list of keys, with no causal rule. A token with no key gives out = 0 and LSE = -inf,
    or its sink's logit.

    Notation:
        B: sequences in the batch.
        Hq: query heads.
        T: tokens of all sequences together.
        W: the width of a key, latent plus rope channels.
        topk: indices per query token.
        pages: pages in the cache.
        block_size: tokens per page.
        max_pages: the width of the block table.
        slot: a token's place in the cache, page * block_size + offset.
        LSE: the natural log of a softmax's denominator.

    Args:
        q: [T, Hq, W], or the pair (q_nope, q_rope). fp16, bf16 or 8-bit.
        kv_cache: [pages, block_size, W], or any other format of `mla_attention` with one KV head.
        indices: integers [T, topk]. The slots that each token sees, the same for all its heads. An index out of range
            is ignored wherever it stands, and a repeated one counts each time.
        scale: multiplies dot(q, k).
        v_dim: the width of the latent part, which is also the value.
        topk_lens: integers [T]. How many of each token's leading indices count. It is clamped to [0, topk].
        extra_kv_cache, extra_indices, extra_topk_lens: a second cache and its lists, whose keys join the same softmax.
            It may have any number and size of pages. `k_scale` is then one value for both, and there is no
            `block_table`.
        extra_kv_format: that of the second cache, by default `kv_format`. Only "flashmla_528" and "flashmla_288" mix.
        block_table: integers [B, max_pages]. The pages of each sequence. With it, `indices` holds positions in the
            token's sequence, and not slots.
        cu_seqlens_q: integers [B + 1]. Where each sequence starts in q, and then where the last one ends. Only with
            `block_table`. Without it, each token is a sequence.
        batch_invariant: make a token's bits independent of the other tokens.
        q_scale, k_scale, kv_format, out_dtype: see `help(rtc_attn.mla_attention)`.
        softcap, sinks, out, out_scale, return_lse, num_splits: see `help(rtc_attn.paged_attention)`.

    Returns:
        out [T, Hq, v_dim]. With `return_lse`, (out, lse), where lse is fp32 [T, Hq].

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together. A listed position on a page that is out of range raises it
            only on the CPU or with RTC_ATTN_CHECK=1, and otherwise gives NaN for that token.
        SetupError, CompileError: on a GPU, the driver, CuPy or the compiler is missing, or a kernel cannot be built.

    Example:
        With equal scores, each token gets the mean of the values that it lists.

        >>> import numpy as np
        >>> import rtc_attn
        >>> kv_cache = np.zeros((2, 64, 576), np.float16)
        >>> kv_cache[0, :, 0] = np.arange(64)  # the first channel holds the slot
        >>> q = np.zeros((2, 16, 576), np.float16)
        >>> out = rtc_attn.sparse_mla_attention(q, kv_cache, indices=[[2, 4, -1], [10, 20, 60]], scale=192**-0.5)
        >>> out.shape, out[:, 0, 0].tolist()
        ((2, 16, 512), [3.0, 30.0])
    """
    arrays = {
        **spread("q", q),
        **spread("kv_cache", kv_cache),
        "indices": indices,
        "topk_lens": topk_lens,
        **spread("extra_kv_cache", extra_kv_cache),
        "extra_indices": extra_indices,
        "extra_topk_lens": extra_topk_lens,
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
        "extra_kv_format": extra_kv_format,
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
