"""Attention over contiguous keys and values, and over a paged KV cache."""

import numbers
from typing import Any

from rtc_attn.ops.attention.backward.api import ATTENTION_GRADIENT
from rtc_attn.ops.attention.checks import (
    ATTENTION_DECLARATIONS,
    check_attention,
    check_attention_indices,
)
from rtc_attn.ops.attention.column_mask import ColumnMask
from rtc_attn.ops.attention.dispatch import launch_attention
from rtc_attn.ops.attention.dropout import seed_beside
from rtc_attn.ops.attention.plan import DecodePlan, boundaries_of
from rtc_attn.ops.attention.reference import reference_attention
from rtc_attn.ops.attention.shared_prefix import check_shared_pages, check_with_shared_prefix, launch_with_shared_prefix
from rtc_attn.ops.attention.variant.api import Variant, add_variant
from rtc_attn.ops.kv_cache.offsets import ScalesAndOffsets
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
    dropout: float = 0.0,
    seed: Any = None,
    deterministic: bool | None = None,
) -> Any:
    """Attend from each sequence's queries to its keys and values, which are not paged.

    Per head, out = softmax(scale * q @ k.T) @ v over the visible keys. Query i has the position p = i + Lk - Lq, so the
    last query lines up with the last key. A query that sees no key gives out = 0 and LSE = -inf.

    On PyTorch tensors, both results are differentiable in q, k, v, `sinks` and `bias`. A call with 8-bit arrays,
    scales, `out`, `tree_mask` or a score in C++ has no gradient, and says so in `backward`.

    Notation:
        B: sequences in the batch.
        Hq, Hk: query heads and KV heads.
        Sq, Sk: the size of the token axis of the queries, and of the keys.
        Lq, Lk: the actual numbers of queries and keys in one sequence.
        D, Dv: the head size of the queries and keys, and of the values.
        varlen: sequences concatenated along one axis.
        Tq, Tk: queries and keys of all sequences together.
        LSE: the natural log of a softmax's denominator.

    Args:
        q: [B, Sq, Hq, D], or varlen [Tq, Hq, D]. fp16, bf16, int8 or FP8; on the CPU also fp32 or fp64.
        k, v: [B, Sk, Hk, D or Dv], or varlen [Tk, Hk, D or Dv]. Both have q's dtype, or the same 8-bit dtype. Hq is a
            multiple of Hk. D and Dv are from 1 to 512. On a GPU, a size that is not a multiple of 8, or of 16 for 8-bit
            keys, costs a padded copy. If q, k and v are all e4m3, the softmax probabilities may be rounded to e4m3 too.
        cu_seqlens_q, cu_seqlens_k: integers [B + 1]. Where each sequence starts in the varlen arrays, and then where
            the last one ends. Give both or neither.
        seq_lens_q, seq_lens_k: integers [B]. Lq and Lk, for sequences that are padded on the right. Queries beyond Lq
            see no key.
        causal: query i sees key j only if j <= p.
        mask: a `ColumnMask`, or bool broadcast to [B, Hq, Sq, Sk], where True is visible. Not for varlen arrays.
        scale: multiplies dot(q, k). The default is D ** -0.5.
        dropout: the probability of dropping a softmax weight. The others are divided by 1 - dropout, and the LSE is
            that before dropout.
        seed: an integer, or an array of one. With the sequence, the head, i and j it decides what is dropped, alike on
            every device. Tensors draw one from PyTorch's generator by default, and other arrays need one.
        deterministic: make the gradients the same bits at every run. None follows `torch.use_deterministic_algorithms`.

        The other keywords are explained in `help(rtc_attn.paged_attention)`:

        alibi_slopes, softcap, variant, bias, sinks: change the scores.
        window, chunk, kv_starts, tree_mask: hide keys.
        q_scale, k_scale, v_scale, kv_format: describe quantised inputs.
        out, out_dtype, out_scale, return_lse, batch_invariant: control the result.
        max_seqlen_q, max_seqlen_k, num_splits, sm_margin: performance hints.

    Returns:
        out, of q's shape with a last axis of Dv. With `return_lse`, (out, lse), where lse is fp32 of the shape
        out.shape[:-1].

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together. A length out of range raises it only on the CPU or with
            RTC_ATTN_CHECK=1, and otherwise gives NaN for that sequence.
        SetupError, CompileError: on a GPU, the driver, CuPy or the compiler is missing, or a kernel cannot be built.

    Example:
        With equal scores, each query gets the mean of the values that it sees.

        >>> import numpy as np
        >>> import rtc_attn
        >>> q, k = np.ones((1, 3, 8, 64), np.float16), np.ones((1, 3, 2, 64), np.float16)
        >>> v = np.zeros_like(k)
        >>> v[0, 0] = 6  # the values of the three tokens are 6, 0 and 0
        >>> out = rtc_attn.attention(q, k, v, causal=True)
        >>> out.shape, out[0, :, 0, 0].tolist()
        ((1, 3, 8, 64), [6.0, 3.0, 2.0])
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
    if dropout:
        arrays["seed"], options["dropout"] = seed_beside(q, seed), dropout
    if deterministic is not None:
        options["deterministic"] = deterministic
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
    shared_prefix: Any = None,
    variant: Variant | None = None,
) -> Any:
    """Attend from the newest tokens of each sequence to its keys and values in a paged cache.

    Per head, out = softmax(scale * q @ k.T) @ v over the visible keys. The new tokens must already be in the cache, so
    call `append_kv` first. A query that sees no key gives out = 0 and LSE = -inf, or its sink's logit.

    Notation:
        B: sequences in the batch.
        Hq, Hk: query heads and KV heads.
        Sq, Sk: the size of the token axis of the queries, and of the keys.
        Lq, Lk: the actual numbers of queries and keys in one sequence.
        D, Dv: the head size of the queries and keys, and of the values.
        varlen: sequences concatenated along one axis.
        T: tokens of all sequences together.
        pages: pages in the cache.
        block_size: tokens per page.
        max_pages: the width of the block table.
        LSE: the natural log of a softmax's denominator.
        i, j: the index of a query, and of a key, within its sequence.
        p: the position of query i among the keys, i + Lk - Lq.

    Args:
        q: [B, Hq, D], [B, Sq, Hq, D], or varlen [T, Hq, D]. fp16, bf16, int8 or FP8; on the CPU also fp32 or fp64.
        k_cache, v_cache: [pages, block_size, Hk, D or Dv]. Both have q's dtype, or the same 8-bit dtype. Hq is a
            multiple of Hk. D and Dv are multiples of 8 up to 512, of 16 for 8-bit data, or of 64 for NVFP4. An NVFP4
            cache is uint8 with rows of 9 * D / 16 bytes, and may be sliced only along its pages.
        block_table: integers [B, max_pages]. The pages of each sequence, in order.
        seq_lens: integers [B]. Lk, which includes the query tokens.
        layout: "NHD", or "HND" for caches of the shape [pages, Hk, block_size, D or Dv].
        cu_seqlens_q: integers [B + 1]. Where each sequence starts in a varlen q, and then where the last one ends.

        The score s of query i for key j is built in this order:

        scale: s = scale * dot(q, k). The default is D ** -0.5.
        alibi_slopes: floats [Hq] or [B, Hq]. s -= slope * abs(p - j).
        softcap: s = softcap * tanh(s / softcap). None or 0 turns it off.
        variant: an `experimental.Variant`, which changes s or hides the key.
        bias: floats broadcast to [B, Hq, Sq, Sk], where Sk is at least the longest Lk. s += bias. Not for a varlen q.
        sinks: floats [Hq]. Attention sinks: one extra logit per head, which joins the softmax's denominator and adds
            nothing to out.

        A query sees a key only if all of these allow it:

        causal: requires j <= p.
        window: (left, right) requires p - left <= j <= p + right. None or -1 leaves a side open.
        chunk: requires j // chunk == p // chunk.
        kv_starts: integers [B]. The tokens of left padding. `seq_lens` includes them, but j and Lk do not.
        tree_mask: bool [Sq, Sq] or [B, Sq, Sq] over the last Sq keys, where True is visible. It replaces the causal
            rule, for speculative decoding. Not for a varlen q.

        Quantised inputs:

        q_scale, k_scale, v_scale: real value = stored value * scale. Each is a number, or fp32 of one value, of [Hk],
            of [B, Hk], or of its array's rank with each axis 1 or full. On a GPU it cannot vary along D.
        kv_format: what the bytes of a uint8 cache mean: an FP8 type such as "fp8_e4m3", "uint8_offset" or "nvfp4".
            With "nvfp4", the last axis of a cache has 9 bytes for every 16 channels.

        If q and the cache are all e4m3, prefill may round the softmax probabilities to e4m3 too.

        The result:

        out: the array to write and return. It may be q itself.
        out_dtype: q's dtype by default, or bf16 for an 8-bit q.
        out_scale: one value; stored value = real value / out_scale. An int8 output requires it.
        return_lse: also return the LSE.
        batch_invariant: make a sequence's bits independent of the rest of the batch. This limits split-KV.

        Performance hints, which change the result only by rounding:

        max_seqlen_q, max_seqlen_k: the longest Lq and the longest Lk.
        num_splits: the number of split-KV splits per sequence, in place of the automatic choice.
        plan: a split-KV schedule from `plan_decode`.
        shared_prefix: n, as a number or an array of one integer, if the first n keys of all sequences lie on the pages
            of the table's first row. They are then read once for the batch. A wrong n counts as a wrong page.
        sm_margin: the number of SMs to leave free for other work, such as communication.

    Returns:
        out, of q's shape with a last axis of Dv. With `return_lse`, (out, lse), where lse is fp32 of the shape
        out.shape[:-1].

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together, or a cache on a GPU is not aligned to 16 bytes. A length or a
            page out of range raises it only on the CPU or with RTC_ATTN_CHECK=1, and otherwise gives NaN for that
            sequence.
        SetupError, CompileError: on a GPU, the driver, CuPy or the compiler is missing, or a kernel cannot be built.

    Example:
        A decode step for two sequences. With equal scores, each query gets the mean of its sequence's values.

        >>> import numpy as np
        >>> import rtc_attn
        >>> k_cache, v_cache = np.zeros((2, 4, 16, 2, 64), np.float16)  # each has 4 pages of 16 tokens
        >>> v_cache[0], v_cache[1], v_cache[2] = 1, 6, 7
        >>> q = np.ones((2, 8, 64), np.float16)
        >>> out = rtc_attn.paged_attention(q, k_cache, v_cache, block_table=[[0, 1], [2, 3]], seq_lens=[20, 9])
        >>> out.shape, out[:, 0, 0].tolist()  # (16 * 1 + 4 * 6) / 20, and 7
        ((2, 8, 64), [2.0, 7.0])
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
    }
    if out_scale is not None:  # Python builds a dict of more than 15 items much more slowly
        arrays["out_scale"] = out_scale
    if type(k_scale) is ScalesAndOffsets:
        arrays["k_scale"], arrays["k_offsets"] = k_scale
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
    if shared_prefix is not None:
        (options if isinstance(shared_prefix, numbers.Number) else arrays)["shared_prefix"] = shared_prefix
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
    gradient=ATTENTION_GRADIENT,
    autocasts=("q", "k", "v"),
    **ATTENTION_DECLARATIONS,
)
PAGED_ATTENTION = Operation(
    check_with_shared_prefix,
    launch_with_shared_prefix,
    reference_attention,
    check_shared_pages,
    name="paged_attention",
    sizes=("shared_prefix",),
    **ATTENTION_DECLARATIONS,
)
