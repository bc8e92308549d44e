"""Choosing the keys for sparse attention."""

from typing import Any

from rtc_attn.ops.select_keys.checks import check_key_pages, check_select_keys
from rtc_attn.ops.select_keys.launch import launch_select_keys
from rtc_attn.ops.select_keys.reference import reference_select_keys
from rtc_attn.runtime.operation import Operation


def select_keys(
    q: Any,
    k_cache: Any,
    weights: Any,
    block_table: Any,
    seq_lens: Any,
    *,
    topk: int,
    cu_seqlens_q: Any = None,
    causal: bool = True,
    q_scale: Any = None,
    k_scale: Any = None,
    kv_format: str | None = None,
    out: Any = None,
) -> Any:
    """Find the keys with the highest scores under DeepSeek's lightning indexer, in decode or in prefill.

    For token t, key j scores the sum over heads h of weights[t, h] * max(0, dot(q[t, h], k[j])). The top-k is exact,
    and equal scores go to the lower position. A NaN counts as the highest score. The result is the `indices` of
    `sparse_attention`, and of `sparse_mla_attention` with a `block_table`.

    Notation:
        B: sequences in the batch.
        H: the indexer's heads, which all read the same keys.
        Sq: query tokens per sequence.
        D: the indexer's head size.
        T: tokens of all sequences together.
        pages: pages in the cache.
        block_size: tokens per page.
        max_pages: the width of the block table.

    Args:
        q: [B, H, D], [B, Sq, H, D], or [T, H, D] with `cu_seqlens_q`. fp16, bf16 or 8-bit; on the CPU any float type.
        k_cache: [pages, block_size, D] or [pages, block_size, 1, D], in q's dtype or in 8 bits. D is a multiple of 8 up
            to 512, or of 16 for 8-bit data.
        weights: fp32, of q's shape without its last axis. They may be negative.
        block_table: integers [B, max_pages]. The pages of each sequence, in order.
        seq_lens: integers [B]. The keys of each sequence, which include those of its query tokens.
        topk: how many keys each token gets.
        cu_seqlens_q: integers [B + 1]. Where each sequence starts in q, and then where the last one ends.
        causal: a token sees no key after its own. The last query lines up with the last key.
        q_scale, k_scale: real value = stored value * scale. Each is a number, or fp32 with one value, or with one for
            each row of its array.
        kv_format: what the bytes of a uint8 cache mean: an FP8 type such as "fp8_e4m3", or "deepgemm". In that layout
            the last axis is D + 4, and a page holds all its e4m3 keys and then an fp32 scale for each.
        out: the int32 array to write and return.

    Returns:
        int32, with q's leading axes and then `topk`: each token's positions in rising order, padded with -1.

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together, or a cache on a GPU is not aligned to 16 bytes. A length or a
            page out of range raises it only on the CPU or with RTC_ATTN_CHECK=1. Otherwise a token that needs it gets
            no key.
        SetupError, CompileError: on a GPU, the driver, CuPy or the compiler is missing, or a kernel cannot be built.

    Example:
        >>> import numpy as np
        >>> import rtc_attn
        >>> k_cache = np.zeros((1, 16, 64), np.float16)
        >>> k_cache[0, :6, 0] = [1, 5, 3, 5, 9, 5]
        >>> q, weights = np.ones((1, 4, 64), np.float16), np.ones((1, 4), np.float32)
        >>> rtc_attn.select_keys(q, k_cache, weights, block_table=[[0]], seq_lens=[6], topk=3).tolist()
        [[1, 3, 4]]
    """
    arrays = {
        "q": q,
        "k_cache": k_cache,
        "weights": weights,
        "block_table": block_table,
        "seq_lens": seq_lens,
        "cu_seqlens_q": cu_seqlens_q,
        "q_scale": q_scale,
        "k_scale": k_scale,
        "out": out,
    }
    return SELECT_KEYS(arrays, {"topk": topk, "kv_format": kv_format, "causal": causal})["out"]


SELECT_KEYS = Operation(
    check_select_keys,
    launch_select_keys,
    reference_select_keys,
    check_key_pages,
    name="select_keys",
    resizes=True,
    output="out",
    index_lists=("block_table", "seq_lens", "cu_seqlens_q"),
    float_lists=("weights", "q_scale", "k_scale"),
    results=("out",),
)
