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
    """Append the new tokens of a fused QKV to a paged cache, and attend from them to the cache.

    The steps run in this order: dequantise qkv, add its bias, apply RoPE, write the prefix, append K and V, attend, and
    apply the epilogue. Only the append and the attention always run. A batch may mix prompts, chunks of prompts,
    decodes and idle sequences.

    Notation:
        B: sequences in the batch.
        Hq, Hk: query heads and KV heads.
        D: the head size.
        Sq, Sk: the size of the token axis of the queries, and of the keys.
        varlen: sequences concatenated along one axis.
        T: tokens of all sequences together.
        pages: pages in the cache.
        block_size: tokens per page.
        max_pages: the width of the block table.
        LSE: the natural log of a softmax's denominator.
        W: the width of a QKV row, (Hq + 2 Hk) * D.
        C: tokens in the optional prefix.

    Args:
        qkv: [B, W], [B, Sq, W], or varlen [T, W]. fp16, bf16 or int32. A row holds all Q heads, then all K heads, then
            all V heads. It is not modified.
        k_cache, v_cache: [pages, block_size, Hk, D], or [pages, Hk, block_size, D] if `layout` is "HND".
        block_table: integers [B, max_pages]. The pages of each sequence, in order.
        seq_lens: integers [B], including the prefix and the new tokens. A sequence with a length of 0 or no new tokens
            is idle.
        cu_seqlens_q: integers [B + 1]. Where each sequence starts in a varlen qkv, and then where the last one ends.
        qkv_scale, compute_dtype: an int32 qkv requires both. It is multiplied by `qkv_scale`, which is fp32 [W], and
            converted to `compute_dtype`, which is fp16 or bf16.
        qkv_bias: [W], added to qkv. Like the prefix, `out_shift` and `out_smooth`, it has the dtype of qkv, or
            `compute_dtype`.
        cos, sin, interleaved: rotate Q and K; see `help(rtc_attn.apply_rope)`. The number of rotated channels is a
            multiple of 16. Positions do not count the prefix.
        k_prefix, v_prefix: [B, C, Hk, D], or [B, Hk, C, D] for "HND"; their B may be 1. They go to a sequence's first C
            slots, with no bias or rotation, in the call that has its first token. Keep passing them in later calls,
            which read C from their shape.
        k_scale, v_scale: required for an 8-bit cache; stored value = real value / scale. Without `dynamic_scales`, each
            is a number, or fp32 of one value, of [Hk] or of [B, Hk].
        dynamic_scales: find the scales, and write them to `k_scale` and `v_scale`. Arrays of the cache's shape with a
            last axis of 1 get a scale per token and head, as in `append_kv`. Arrays of [B, Hk] get one per sequence and
            head, which fits only the tokens of the sequence's first call, so later tokens may saturate.
        rounding: how ties round in an integer cache or output: "half_even", or "half_away" from zero.
        bias: floats broadcast to [B, Hq, Sq, Sk], added to the scores of each sequence's new tokens for all its keys.
            Here it also works with a varlen qkv.
        out_shift, out_smooth, out_scale: the epilogue; stored value = (attention + out_shift) * out_smooth / out_scale.
            The first two are [Hq * D]. `out_scale` is one value, which an 8-bit output requires.

        The other keywords are explained in `help(rtc_attn.paged_attention)`:

        scale, alibi_slopes, softcap, sinks: change the scores.
        causal, window, chunk: hide keys.
        kv_format: what the bytes of a uint8 cache mean.
        out, out_dtype, return_lse, batch_invariant: control the result.
        max_seqlen_q, max_seqlen_k, num_splits, plan: performance hints.

    Returns:
        out, of qkv's shape with a last axis of Hq * D. With `return_lse`, (out, lse), where lse is fp32 with a last
        axis of Hq.

    Raises:
        TypeError: an argument has the wrong type or dtype, or a required scale is missing.
        ValueError: shapes or options do not fit together, or a cache is read-only. A length or a page out of range
            raises it only on the CPU or with RTC_ATTN_CHECK=1, and otherwise gives NaN for that sequence.
        SetupError, CompileError: on a GPU, the driver, CuPy or the compiler is missing, or a kernel cannot be built.

    Example:
        >>> import numpy as np
        >>> import rtc_attn
        >>> Hq, Hk, D = 8, 2, 64
        >>> k_cache, v_cache = np.zeros((2, 2, 4, Hk, D), np.float16)  # each has 2 pages of 4 tokens
        >>> qkv = np.ones((4, (Hq + 2 * Hk) * D), np.float16)  # two prompts, of 3 tokens and 1
        >>> rtc_attn.block_attention(qkv, k_cache, v_cache, [[0], [1]], [3, 1], cu_seqlens_q=[0, 3, 4]).shape
        (4, 512)
        >>> k_cache[:, :, 0, 0].tolist()
        [[1.0, 1.0, 1.0, 0.0], [1.0, 0.0, 0.0, 0.0]]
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
