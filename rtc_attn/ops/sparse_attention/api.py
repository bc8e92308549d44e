"""Attention over the blocks of a paged KV cache that each token lists."""

from typing import Any

from rtc_attn.ops.attention.checks import ATTENTION_DECLARATIONS
from rtc_attn.ops.sparse_attention.checks import check_listed_pages, check_sparse_attention
from rtc_attn.ops.sparse_attention.launch import launch_sparse_attention
from rtc_attn.ops.sparse_attention.reference import reference_sparse_attention
from rtc_attn.runtime.inputs import hashable
from rtc_attn.runtime.operation import Operation


def sparse_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    block_table: Any,
    seq_lens: Any,
    indices: Any,
    *,
    index_block: int = 1,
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
    window: tuple[int | None, int | None] | None = None,
    chunk: int | None = None,
    sinks: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    out_scale: Any = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    num_splits: int | None = None,
    sm_margin: int = 0,
) -> Any:
    """Attend from each query token only to the blocks of keys that it lists, in decode or in prefill.

    This is `paged_attention` over the listed keys. The causal rule, a window and the sequence's length still apply
    inside a block. Other keys are never read, and their pages may be missing from the table.

    Notation:
        B: sequences in the batch.
        Hq, Hk: query heads and KV heads.
        Sq: query tokens per sequence.
        D: the head size of the queries and keys.
        T: tokens of all sequences together.
        n: entries in a list.
        LSE: the natural log of a softmax's denominator.

    Args:
        q: [B, Hq, D], [B, Sq, Hq, D], or [T, Hq, D] with `cu_seqlens_q`.
        indices: integers with q's leading axes, and then [Hk, n] for a list per KV head, or [1, n] or [n] for one that
            they share. Entry m stands for the `index_block` positions from m * index_block on, in the token's
            sequence. A negative entry is unused wherever it stands, and a repeated one counts each time.
        index_block: the keys per entry. It need not match the size of a page.
        k_cache, v_cache, block_table, seq_lens, layout, cu_seqlens_q: see `help(rtc_attn.paged_attention)`.
        causal, scale, alibi_slopes, softcap, window, chunk, sinks: the same.
        q_scale, k_scale, v_scale, kv_format, out, out_dtype, out_scale, return_lse: the same.
        batch_invariant, num_splits, sm_margin: the same.

    Returns:
        out, of q's shape with the head size of the values. With `return_lse`, (out, lse), where lse is fp32 of the
        shape out.shape[:-1]. A token that sees no key gives out = 0 and LSE = -inf, or its sink's logit.

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together, or a cache on a GPU is not aligned to 16 bytes. A length or
            a listed key's page that is out of range raises it only on the CPU or with RTC_ATTN_CHECK=1, and otherwise
            gives NaN.
        SetupError, CompileError: on a GPU, the driver, CuPy or the compiler is missing, or a kernel cannot be built.

    Example:
        With equal scores, the token gets the mean of the values that it sees. Each value here is its position.

        >>> import numpy as np
        >>> import rtc_attn
        >>> k_cache, v_cache = np.zeros((2, 2, 16, 1, 64), np.float16)  # each has 2 pages of 16 tokens
        >>> v_cache[..., 0, 0] = np.arange(32).reshape(2, 16)
        >>> q = np.ones((1, 8, 64), np.float16)
        >>> out = rtc_attn.sparse_attention(q, k_cache, v_cache, [[0, 1]], [29], indices=[[0, 7, -1]], index_block=4)
        >>> round(float(out[0, 0, 0]), 1)  # of 0, 1, 2, 3 and 28
        6.8
    """
    arrays = {
        "q": q,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "block_table": block_table,
        "seq_lens": seq_lens,
        "indices": indices,
        "cu_seqlens_q": cu_seqlens_q,
        "q_scale": q_scale,
        "k_scale": k_scale,
        "v_scale": v_scale,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "out": out,
        "out_scale": out_scale,
    }
    options = {
        "index_block": index_block,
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
    }
    results = SPARSE_ATTENTION(arrays, options)
    return (results["out"], results["lse"]) if return_lse else results["out"]


# In transformers, each sequence is one page, which grows at every step.
_DECLARATIONS: dict[str, Any] = ATTENTION_DECLARATIONS | {"grows": {"k_cache": 1, "v_cache": 1}}
SPARSE_ATTENTION = Operation(
    check_sparse_attention,
    launch_sparse_attention,
    reference_sparse_attention,
    check_listed_pages,
    name="sparse_attention",
    **_DECLARATIONS,
)
