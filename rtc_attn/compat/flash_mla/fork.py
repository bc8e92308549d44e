"""The decodes of FlashMLA's DCU fork: its extension's entry points, and the wrappers that it and vLLM have.

All are like `flash_mla_with_kvcache`, and give its out and softmax_lse. `vcache` is None, for values that are a key's
first channels, or [pages, P, Hk, head_size_v]. `tile_scheduler_metadata` and `num_splits` are not read.
"""

from typing import Any

from rtc_attn.compat.flash_mla.dense import FORK, UPSTREAM, Form, dense_decode
from rtc_attn.compat.flash_mla.sparse import sparse_decode
from rtc_attn.compat.scalars import flag


def fwd_kvcache_mla(
    q: Any,
    kcache: Any,
    vcache: Any,
    head_size_v: int,
    seqlens_k: Any,
    block_table: Any,
    softmax_scale: float,
    is_causal: bool,
    tile_scheduler_metadata: Any,
    num_splits: Any,
    is_fp8: bool = False,
    indices: Any = None,
) -> list[Any]:
    """The DCU fork's entry point for MLA decode over a cache of q's dtype, or for sparse decode.

    It attends as `flash_mla_with_kvcache` does. Unlike upstream, it never reads `tile_scheduler_metadata` or
    `num_splits`, which may be None, and D need not be 576.

    Notation:
        B: sequences in the batch.
        Sq: query tokens per sequence.
        Hq, Hk: query heads and KV heads.
        pages: pages in the cache.
        P: tokens per page.
        max_pages: the width of the block table.
        LSE: the natural log of a softmax's denominator.
        D, Dv: the width of a whole key, and of a value.

    Args:
        q: [B, Sq, Hq, D], fp16 or bf16.
        kcache: [pages, P, Hk, D], in q's dtype.
        vcache, head_size_v: None and Dv, if a value is the first Dv channels of its key. Otherwise `vcache` holds the
            values, as [pages, P, Hk, Dv].
        block_table, seqlens_k: integers [B, max_pages] and [B]. The pages and the length of each sequence.
        is_fp8, indices: give both for the sparse decode of `flash_mla_with_kvcache`, with `vcache=None`.

    Returns:
        The list [out, lse]: out is [B, Sq, Hq, Dv], and the LSE is fp32 [B, Hq, Sq].

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together. A length or a page out of range raises it only on the CPU or
            with RTC_ATTN_CHECK=1, and otherwise gives NaN for that sequence.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.flash_mla import fwd_kvcache_mla
        >>> q = np.ones((2, 1, 16, 576), np.float16)
        >>> cache, table, lengths = np.ones((2, 64, 1, 576), np.float16), [[0], [1]], [20, 9]
        >>> out, lse = fwd_kvcache_mla(q, cache, None, 512, lengths, table, 192**-0.5, True, None, None)
        >>> out.shape, float(out[0, 0, 0, 0])
        ((2, 1, 16, 512), 1.0)
    """
    if flag("is_fp8", is_fp8) != (indices is not None):
        raise ValueError(f"is_fp8 is {is_fp8}; it needs to be True exactly when indices is given")
    if indices is None:
        arrays = {"q": q, "kcache": kcache, "vcache": vcache, "seqlens_k": seqlens_k, "block_table": block_table}
        return [*dense_decode(arrays, FORK, Form.plain, head_size_v, softmax_scale, is_causal)]
    if vcache is not None:
        raise ValueError("vcache was given with indices; packed tokens hold their own values, so it needs None")
    return [*sparse_decode({"q": q, "kcache": kcache, "indices": indices}, FORK, head_size_v, softmax_scale, is_causal)]


def fwd_kvcache_mla_nope_pe(
    q_nope: Any,
    q_pe: Any,
    kcache: Any,
    vcache: Any,
    head_size_v: int,
    seqlens_k: Any,
    block_table: Any,
    softmax_scale: float,
    is_causal: bool,
    tile_scheduler_metadata: Any,
    num_splits: Any,
) -> list[Any]:
    """The DCU fork's entry point for MLA decode with q in two parts.

    It attends as `flash_mla_with_kvcache` does. Unlike upstream, it never reads `tile_scheduler_metadata` or
    `num_splits`, which may be None, and D need not be 576.

    Notation:
        B: sequences in the batch.
        Sq: query tokens per sequence.
        Hq, Hk: query heads and KV heads.
        pages: pages in the cache.
        P: tokens per page.
        max_pages: the width of the block table.
        LSE: the natural log of a softmax's denominator.
        D, Dv: the width of a whole key, and of a value.

    Args:
        q_nope, q_pe: the latent and the rope part of q, such as [B, Sq, Hq, 512] and [B, Sq, Hq, 64]. Both are fp16 or
            bf16.
        kcache: [pages, P, Hk, D], in q's dtype.
        vcache, head_size_v: None and Dv, if a value is the first Dv channels of its key. Otherwise `vcache` holds the
            values, as [pages, P, Hk, Dv].
        block_table, seqlens_k: integers [B, max_pages] and [B]. The pages and the length of each sequence.

    Returns:
        The list [out, lse]: out is [B, Sq, Hq, Dv], and the LSE is fp32 [B, Hq, Sq].

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together. A length or a page out of range raises it only on the CPU or
            with RTC_ATTN_CHECK=1, and otherwise gives NaN for that sequence.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.flash_mla import fwd_kvcache_mla_nope_pe
        >>> q_nope, q_pe = np.ones((2, 1, 16, 512), np.float16), np.ones((2, 1, 16, 64), np.float16)
        >>> cache, table, lengths = np.ones((2, 64, 1, 576), np.float16), [[0], [1]], [20, 9]
        >>> out, lse = fwd_kvcache_mla_nope_pe(
        ...     q_nope, q_pe, cache, None, 512, lengths, table, 192**-0.5, True, None, None
        ... )
        >>> out.shape, float(out[0, 0, 0, 0])
        ((2, 1, 16, 512), 1.0)
    """
    arrays = {
        "q_nope": q_nope,
        "q_pe": q_pe,
        "kcache": kcache,
        "vcache": vcache,
        "seqlens_k": seqlens_k,
        "block_table": block_table,
    }
    return [*dense_decode(arrays, FORK, Form.plain, head_size_v, softmax_scale, is_causal)]


def fwd_kvcache_quantization_mla(
    q: Any,
    kcache: Any,
    vcache: Any,
    head_size_v: int,
    seqlens_k: Any,
    block_table: Any,
    softmax_scale: float,
    is_causal: bool,
    tile_scheduler_metadata: Any,
    num_splits: Any,
    k_scale: Any,
    kv_cache_dtype: str,
) -> list[Any]:
    """The DCU fork's entry point for MLA decode with a 16-bit q and an FP8 cache.

    It attends as `flash_mla_with_kvcache` does. Unlike upstream, it never reads `tile_scheduler_metadata` or
    `num_splits`, which may be None, and D need not be 576.

    Notation:
        B: sequences in the batch.
        Sq: query tokens per sequence.
        Hq, Hk: query heads and KV heads.
        pages: pages in the cache.
        P: tokens per page.
        max_pages: the width of the block table.
        LSE: the natural log of a softmax's denominator.
        D, Dv: the width of a whole key, and of a value.

    Args:
        q: [B, Sq, Hq, D], fp16 or bf16.
        kcache: [pages, P, Hk, D], of any 8-bit dtype.
        vcache, head_size_v: None and Dv, if a value is the first Dv channels of its key. Otherwise `vcache` holds the
            values, as [pages, P, Hk, Dv].
        block_table, seqlens_k: integers [B, max_pages] and [B]. The pages and the length of each sequence.
        k_scale, kv_cache_dtype: both are required. The cache's bytes are read as "fp8_e4m3" or "fp8_e5m2", whatever its
            dtype, and the one value of `k_scale` multiplies K and V.

    Returns:
        The list [out, lse]: out is [B, Sq, Hq, Dv], and the LSE is fp32 [B, Hq, Sq].

    Raises:
        TypeError: an argument has the wrong type or dtype, or a scale is missing.
        ValueError: shapes or options do not fit together. A length or a page out of range raises it only on the CPU or
            with RTC_ATTN_CHECK=1, and otherwise gives NaN for that sequence.

    Example:
        >>> import numpy as np
        >>> from ml_dtypes import float8_e4m3fn
        >>> from rtc_attn.compat.flash_mla import fwd_kvcache_quantization_mla
        >>> q = np.ones((2, 1, 16, 576), np.float16)
        >>> cache, table, lengths = np.ones((2, 64, 1, 576), float8_e4m3fn), [[0], [1]], [20, 9]
        >>> out, lse = fwd_kvcache_quantization_mla(
        ...     q, cache, None, 512, lengths, table, 192**-0.5, True, None, None, k_scale=0.5, kv_cache_dtype="fp8_e4m3"
        ... )
        >>> out.shape, float(out[0, 0, 0, 0])
        ((2, 1, 16, 512), 0.5)
    """
    arrays = {
        "q": q,
        "kcache": kcache,
        "vcache": vcache,
        "seqlens_k": seqlens_k,
        "block_table": block_table,
        "k_scale": k_scale,
    }
    return [*dense_decode(arrays, FORK, Form.fp8_cache, head_size_v, softmax_scale, is_causal, kv_cache_dtype)]


def fwd_kvcache_quantization_q_nope_pe_mla(
    q_nope: Any,
    q_pe: Any,
    kcache: Any,
    vcache: Any,
    head_size_v: int,
    seqlens_k: Any,
    block_table: Any,
    softmax_scale: float,
    is_causal: bool,
    tile_scheduler_metadata: Any,
    num_splits: Any,
    k_scale: Any,
    kv_cache_dtype: str,
) -> list[Any]:
    """The DCU fork's entry point for MLA decode with a 16-bit q in two parts and an FP8 cache.

    It attends as `flash_mla_with_kvcache` does. Unlike upstream, it never reads `tile_scheduler_metadata` or
    `num_splits`, which may be None, and D need not be 576.

    Notation:
        B: sequences in the batch.
        Sq: query tokens per sequence.
        Hq, Hk: query heads and KV heads.
        pages: pages in the cache.
        P: tokens per page.
        max_pages: the width of the block table.
        LSE: the natural log of a softmax's denominator.
        D, Dv: the width of a whole key, and of a value.

    Args:
        q_nope, q_pe: the latent and the rope part of q, such as [B, Sq, Hq, 512] and [B, Sq, Hq, 64]. Both are fp16 or
            bf16.
        kcache: [pages, P, Hk, D], of any 8-bit dtype.
        vcache, head_size_v: None and Dv, if a value is the first Dv channels of its key. Otherwise `vcache` holds the
            values, as [pages, P, Hk, Dv].
        block_table, seqlens_k: integers [B, max_pages] and [B]. The pages and the length of each sequence.
        k_scale, kv_cache_dtype: both are required. The cache's bytes are read as "fp8_e4m3" or "fp8_e5m2", whatever its
            dtype, and the one value of `k_scale` multiplies K and V.

    Returns:
        The list [out, lse]: out is [B, Sq, Hq, Dv], and the LSE is fp32 [B, Hq, Sq].

    Raises:
        TypeError: an argument has the wrong type or dtype, or a scale is missing.
        ValueError: shapes or options do not fit together. A length or a page out of range raises it only on the CPU or
            with RTC_ATTN_CHECK=1, and otherwise gives NaN for that sequence.

    Example:
        >>> import numpy as np
        >>> from ml_dtypes import float8_e4m3fn
        >>> from rtc_attn.compat.flash_mla import fwd_kvcache_quantization_q_nope_pe_mla
        >>> q_nope, q_pe = np.ones((2, 1, 16, 512), np.float16), np.ones((2, 1, 16, 64), np.float16)
        >>> cache, table, lengths = np.ones((2, 64, 1, 576), float8_e4m3fn), [[0], [1]], [20, 9]
        >>> out, lse = fwd_kvcache_quantization_q_nope_pe_mla(
        ...     q_nope, q_pe, cache, None, 512, lengths, table, 192**-0.5, True, None, None,
        ...     k_scale=0.5, kv_cache_dtype="fp8_e4m3"
        ... )
        >>> out.shape, float(out[0, 0, 0, 0])
        ((2, 1, 16, 512), 0.5)
    """
    arrays = {
        "q_nope": q_nope,
        "q_pe": q_pe,
        "kcache": kcache,
        "vcache": vcache,
        "seqlens_k": seqlens_k,
        "block_table": block_table,
        "k_scale": k_scale,
    }
    return [*dense_decode(arrays, FORK, Form.fp8_cache, head_size_v, softmax_scale, is_causal, kv_cache_dtype)]


def fwd_kvcache_mla_fp8(
    q: Any,
    kcache: Any,
    vcache: Any,
    head_size_v: int,
    seqlens_k: Any,
    block_table: Any,
    softmax_scale: float,
    is_causal: bool,
    tile_scheduler_metadata: Any,
    num_splits: Any,
    descale_q: Any,
    descale_k: Any,
) -> list[Any]:
    """The DCU fork's entry point for MLA decode with an FP8 q and an FP8 cache.

    It attends as `flash_mla_with_kvcache` does. Unlike upstream, it never reads `tile_scheduler_metadata` or
    `num_splits`, which may be None, and D need not be 576.

    Notation:
        B: sequences in the batch.
        Sq: query tokens per sequence.
        Hq, Hk: query heads and KV heads.
        pages: pages in the cache.
        P: tokens per page.
        max_pages: the width of the block table.
        LSE: the natural log of a softmax's denominator.
        D, Dv: the width of a whole key, and of a value.

    Args:
        q: [B, Sq, Hq, D], e4m3.
        kcache: [pages, P, Hk, D], e4m3 or uint8. An e5m2 cache works too, but with an fp16 or bf16 q.
        vcache, head_size_v: None and Dv, if a value is the first Dv channels of its key. Otherwise `vcache` holds the
            values, as [pages, P, Hk, Dv].
        block_table, seqlens_k: integers [B, max_pages] and [B]. The pages and the length of each sequence.
        descale_q, descale_k: both are required, as fp32 [1]. `descale_q` multiplies an e4m3 q, and has no effect on a
            16-bit one. `descale_k` multiplies K and V.

    Returns:
        The list [out, lse]: out is [B, Sq, Hq, Dv], and the LSE is fp32 [B, Hq, Sq]. With an e4m3 q, out is bf16.

    Raises:
        TypeError: an argument has the wrong type or dtype, or a scale is missing.
        ValueError: shapes or options do not fit together. A length or a page out of range raises it only on the CPU or
            with RTC_ATTN_CHECK=1, and otherwise gives NaN for that sequence.

    Example:
        >>> import numpy as np
        >>> from ml_dtypes import float8_e4m3fn
        >>> from rtc_attn.compat.flash_mla import fwd_kvcache_mla_fp8
        >>> q = np.ones((2, 1, 16, 576), float8_e4m3fn)
        >>> cache, table, lengths = np.ones((2, 64, 1, 576), float8_e4m3fn), [[0], [1]], [20, 9]
        >>> half = np.float32([0.5])
        >>> out, lse = fwd_kvcache_mla_fp8(
        ...     q, cache, None, 512, lengths, table, 192**-0.5, True, None, None, descale_q=half, descale_k=half
        ... )
        >>> out.shape, float(out[0, 0, 0, 0])
        ((2, 1, 16, 512), 0.5)
    """
    arrays = {
        "q": q,
        "kcache": kcache,
        "vcache": vcache,
        "seqlens_k": seqlens_k,
        "block_table": block_table,
        "descale_q": descale_q,
        "descale_k": descale_k,
    }
    return [*dense_decode(arrays, FORK, Form.fp8, head_size_v, softmax_scale, is_causal)]


def fwd_kvcache_mla_fp8_with_cat(
    q_nope: Any,
    q_pe: Any,
    kcache: Any,
    vcache: Any,
    head_size_v: int,
    seqlens_k: Any,
    block_table: Any,
    softmax_scale: float,
    is_causal: bool,
    tile_scheduler_metadata: Any,
    num_splits: Any,
    descale_q: Any,
    descale_k: Any,
) -> list[Any]:
    """The DCU fork's entry point for MLA decode with q in two parts and an FP8 cache.

    It attends as `flash_mla_with_kvcache` does. Unlike upstream, it never reads `tile_scheduler_metadata` or
    `num_splits`, which may be None, and D need not be 576.

    Notation:
        B: sequences in the batch.
        Sq: query tokens per sequence.
        Hq, Hk: query heads and KV heads.
        pages: pages in the cache.
        P: tokens per page.
        max_pages: the width of the block table.
        LSE: the natural log of a softmax's denominator.
        D, Dv: the width of a whole key, and of a value.

    Args:
        q_nope, q_pe: the latent and the rope part of q, such as [B, Sq, Hq, 512] and [B, Sq, Hq, 64]. Both are e4m3 or
            bf16.
        kcache: [pages, P, Hk, D], e4m3 or uint8. An e5m2 cache works too, but with an fp16 or bf16 q.
        vcache, head_size_v: None and Dv, if a value is the first Dv channels of its key. Otherwise `vcache` holds the
            values, as [pages, P, Hk, Dv].
        block_table, seqlens_k: integers [B, max_pages] and [B]. The pages and the length of each sequence.
        descale_q, descale_k: both are required, as fp32 [1]. `descale_q` multiplies an e4m3 q, and has no effect on a
            16-bit one. `descale_k` multiplies K and V.

    Returns:
        The list [out, lse]: out is [B, Sq, Hq, Dv], and the LSE is fp32 [B, Hq, Sq]. With an e4m3 q, out is bf16.

    Raises:
        TypeError: an argument has the wrong type or dtype, or a scale is missing.
        ValueError: shapes or options do not fit together. A length or a page out of range raises it only on the CPU or
            with RTC_ATTN_CHECK=1, and otherwise gives NaN for that sequence.

    Example:
        >>> import numpy as np
        >>> from ml_dtypes import float8_e4m3fn
        >>> from rtc_attn.compat.flash_mla import fwd_kvcache_mla_fp8_with_cat
        >>> q_nope, q_pe = np.ones((2, 1, 16, 512), float8_e4m3fn), np.ones((2, 1, 16, 64), float8_e4m3fn)
        >>> cache, table, lengths = np.ones((2, 64, 1, 576), float8_e4m3fn), [[0], [1]], [20, 9]
        >>> half = np.float32([0.5])
        >>> out, lse = fwd_kvcache_mla_fp8_with_cat(
        ...     q_nope, q_pe, cache, None, 512, lengths, table, 192**-0.5, True, None, None,
        ...     descale_q=half, descale_k=half
        ... )
        >>> out.shape, float(out[0, 0, 0, 0])
        ((2, 1, 16, 512), 0.5)
    """
    arrays = {
        "q_nope": q_nope,
        "q_pe": q_pe,
        "kcache": kcache,
        "vcache": vcache,
        "seqlens_k": seqlens_k,
        "block_table": block_table,
        "descale_q": descale_q,
        "descale_k": descale_k,
    }
    return [*dense_decode(arrays, FORK, Form.fp8, head_size_v, softmax_scale, is_causal)]


def flash_mla_with_kvcache_q_nope_pe(
    q_nope: Any,
    q_pe: Any,
    k_cache: Any,
    block_table: Any,
    cache_seqlens: Any,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Any,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> tuple[Any, Any]:
    """The DCU fork's MLA decode with q in two parts, which wraps `fwd_kvcache_mla_nope_pe`.

    It attends as `flash_mla_with_kvcache` does. Unlike upstream, it never reads `tile_scheduler_metadata` or
    `num_splits`, which may be None, and D need not be 576.

    Notation:
        B: sequences in the batch.
        Sq: query tokens per sequence.
        Hq, Hk: query heads and KV heads.
        pages: pages in the cache.
        P: tokens per page.
        max_pages: the width of the block table.
        LSE: the natural log of a softmax's denominator.
        D, Dv: the width of a whole key, and of a value.

    Args:
        q_nope, q_pe: the latent and the rope part of q, such as [B, Sq, Hq, 512] and [B, Sq, Hq, 64]. Both are fp16 or
            bf16.
        k_cache: [pages, P, Hk, D], in q's dtype.
        head_dim_v: Dv. A value is the first Dv channels of its key.
        block_table, cache_seqlens: integers [B, max_pages] and [B]. The pages and the length of each sequence.

    Returns:
        (out, lse): out is [B, Sq, Hq, Dv], and the LSE is fp32 [B, Hq, Sq].

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together. A length or a page out of range raises it only on the CPU or
            with RTC_ATTN_CHECK=1, and otherwise gives NaN for that sequence.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.flash_mla import flash_mla_with_kvcache_q_nope_pe
        >>> q_nope, q_pe = np.ones((2, 1, 16, 512), np.float16), np.ones((2, 1, 16, 64), np.float16)
        >>> cache, table, lengths = np.ones((2, 64, 1, 576), np.float16), [[0], [1]], [20, 9]
        >>> out, lse = flash_mla_with_kvcache_q_nope_pe(q_nope, q_pe, cache, table, lengths, 512, None, None)
        >>> out.shape, float(out[0, 0, 0, 0])
        ((2, 1, 16, 512), 1.0)
    """
    arrays = {
        "q_nope": q_nope,
        "q_pe": q_pe,
        "k_cache": k_cache,
        "block_table": block_table,
        "cache_seqlens": cache_seqlens,
    }
    return dense_decode(arrays, UPSTREAM, Form.plain, head_dim_v, softmax_scale, causal)


def flash_mla_with_kvcache_quantization(
    q: Any,
    k_cache: Any,
    block_table: Any,
    cache_seqlens: Any,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Any,
    softmax_scale: float | None = None,
    causal: bool = False,
    k_scale: Any = None,
    kv_cache_dtype: str | None = None,
) -> tuple[Any, Any]:
    """The DCU fork's MLA decode over an FP8 cache, which wraps `fwd_kvcache_quantization_mla`.

    It attends as `flash_mla_with_kvcache` does. Unlike upstream, it never reads `tile_scheduler_metadata` or
    `num_splits`, which may be None, and D need not be 576.

    Notation:
        B: sequences in the batch.
        Sq: query tokens per sequence.
        Hq, Hk: query heads and KV heads.
        pages: pages in the cache.
        P: tokens per page.
        max_pages: the width of the block table.
        LSE: the natural log of a softmax's denominator.
        D, Dv: the width of a whole key, and of a value.

    Args:
        q: [B, Sq, Hq, D], fp16 or bf16.
        k_cache: [pages, P, Hk, D], of any 8-bit dtype.
        head_dim_v: Dv. A value is the first Dv channels of its key.
        block_table, cache_seqlens: integers [B, max_pages] and [B]. The pages and the length of each sequence.
        k_scale, kv_cache_dtype: both are required. The cache's bytes are read as "fp8_e4m3" or "fp8_e5m2", whatever its
            dtype, and the one value of `k_scale` multiplies K and V.

    Returns:
        (out, lse): out is [B, Sq, Hq, Dv], and the LSE is fp32 [B, Hq, Sq].

    Raises:
        TypeError: an argument has the wrong type or dtype, or a scale is missing.
        ValueError: shapes or options do not fit together. A length or a page out of range raises it only on the CPU or
            with RTC_ATTN_CHECK=1, and otherwise gives NaN for that sequence.

    Example:
        >>> import numpy as np
        >>> from ml_dtypes import float8_e4m3fn
        >>> from rtc_attn.compat.flash_mla import flash_mla_with_kvcache_quantization
        >>> q = np.ones((2, 1, 16, 576), np.float16)
        >>> cache, table, lengths = np.ones((2, 64, 1, 576), float8_e4m3fn), [[0], [1]], [20, 9]
        >>> out, lse = flash_mla_with_kvcache_quantization(
        ...     q, cache, table, lengths, 512, None, None, k_scale=0.5, kv_cache_dtype="fp8_e4m3"
        ... )
        >>> out.shape, float(out[0, 0, 0, 0])
        ((2, 1, 16, 512), 0.5)
    """
    arrays = {
        "q": q,
        "k_cache": k_cache,
        "block_table": block_table,
        "cache_seqlens": cache_seqlens,
        "k_scale": k_scale,
    }
    return dense_decode(arrays, UPSTREAM, Form.fp8_cache, head_dim_v, softmax_scale, causal, kv_cache_dtype)


def flash_mla_with_kvcache_quantization_q_nope_pe(
    q_nope: Any,
    q_pe: Any,
    k_cache: Any,
    block_table: Any,
    cache_seqlens: Any,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Any,
    softmax_scale: float | None = None,
    causal: bool = False,
    k_scale: Any = None,
    kv_cache_dtype: str | None = None,
) -> tuple[Any, Any]:
    """The DCU fork's wrapper of `fwd_kvcache_quantization_q_nope_pe_mla`: q in two parts, and an FP8 cache.

    It attends as `flash_mla_with_kvcache` does. Unlike upstream, it never reads `tile_scheduler_metadata` or
    `num_splits`, which may be None, and D need not be 576.

    Notation:
        B: sequences in the batch.
        Sq: query tokens per sequence.
        Hq, Hk: query heads and KV heads.
        pages: pages in the cache.
        P: tokens per page.
        max_pages: the width of the block table.
        LSE: the natural log of a softmax's denominator.
        D, Dv: the width of a whole key, and of a value.

    Args:
        q_nope, q_pe: the latent and the rope part of q, such as [B, Sq, Hq, 512] and [B, Sq, Hq, 64]. Both are fp16 or
            bf16.
        k_cache: [pages, P, Hk, D], of any 8-bit dtype.
        head_dim_v: Dv. A value is the first Dv channels of its key.
        block_table, cache_seqlens: integers [B, max_pages] and [B]. The pages and the length of each sequence.
        k_scale, kv_cache_dtype: both are required. The cache's bytes are read as "fp8_e4m3" or "fp8_e5m2", whatever its
            dtype, and the one value of `k_scale` multiplies K and V.

    Returns:
        (out, lse): out is [B, Sq, Hq, Dv], and the LSE is fp32 [B, Hq, Sq].

    Raises:
        TypeError: an argument has the wrong type or dtype, or a scale is missing.
        ValueError: shapes or options do not fit together. A length or a page out of range raises it only on the CPU or
            with RTC_ATTN_CHECK=1, and otherwise gives NaN for that sequence.

    Example:
        >>> import numpy as np
        >>> from ml_dtypes import float8_e4m3fn
        >>> from rtc_attn.compat.flash_mla import flash_mla_with_kvcache_quantization_q_nope_pe
        >>> q_nope, q_pe = np.ones((2, 1, 16, 512), np.float16), np.ones((2, 1, 16, 64), np.float16)
        >>> cache, table, lengths = np.ones((2, 64, 1, 576), float8_e4m3fn), [[0], [1]], [20, 9]
        >>> out, lse = flash_mla_with_kvcache_quantization_q_nope_pe(
        ...     q_nope, q_pe, cache, table, lengths, 512, None, None, k_scale=0.5, kv_cache_dtype="fp8_e4m3"
        ... )
        >>> out.shape, float(out[0, 0, 0, 0])
        ((2, 1, 16, 512), 0.5)
    """
    arrays = {
        "q_nope": q_nope,
        "q_pe": q_pe,
        "k_cache": k_cache,
        "block_table": block_table,
        "cache_seqlens": cache_seqlens,
        "k_scale": k_scale,
    }
    return dense_decode(arrays, UPSTREAM, Form.fp8_cache, head_dim_v, softmax_scale, causal, kv_cache_dtype)


def flash_mla_with_kvcache_fp8(
    q: Any,
    k_cache: Any,
    block_table: Any,
    cache_seqlens: Any,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Any,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Any = None,
    descale_k: Any = None,
) -> tuple[Any, Any]:
    """vLLM's MLA decode with an FP8 q and an FP8 cache, which wraps `fwd_kvcache_mla_fp8`.

    It attends as `flash_mla_with_kvcache` does. Unlike upstream, it never reads `tile_scheduler_metadata` or
    `num_splits`, which may be None, and D need not be 576.

    Notation:
        B: sequences in the batch.
        Sq: query tokens per sequence.
        Hq, Hk: query heads and KV heads.
        pages: pages in the cache.
        P: tokens per page.
        max_pages: the width of the block table.
        LSE: the natural log of a softmax's denominator.
        D, Dv: the width of a whole key, and of a value.

    Args:
        q: [B, Sq, Hq, D], e4m3.
        k_cache: [pages, P, Hk, D], e4m3 or uint8. An e5m2 cache works too, but with an fp16 or bf16 q.
        head_dim_v: Dv. A value is the first Dv channels of its key.
        block_table, cache_seqlens: integers [B, max_pages] and [B]. The pages and the length of each sequence.
        descale_q, descale_k: both are required, as fp32 [1]. `descale_q` multiplies an e4m3 q, and has no effect on a
            16-bit one. `descale_k` multiplies K and V.

    Returns:
        (out, lse): out is [B, Sq, Hq, Dv], and the LSE is fp32 [B, Hq, Sq]. With an e4m3 q, out is bf16.

    Raises:
        TypeError: an argument has the wrong type or dtype, or a scale is missing.
        ValueError: shapes or options do not fit together. A length or a page out of range raises it only on the CPU or
            with RTC_ATTN_CHECK=1, and otherwise gives NaN for that sequence.

    Example:
        >>> import numpy as np
        >>> from ml_dtypes import float8_e4m3fn
        >>> from rtc_attn.compat.flash_mla import flash_mla_with_kvcache_fp8
        >>> q = np.ones((2, 1, 16, 576), float8_e4m3fn)
        >>> cache, table, lengths = np.ones((2, 64, 1, 576), float8_e4m3fn), [[0], [1]], [20, 9]
        >>> half = np.float32([0.5])
        >>> out, lse = flash_mla_with_kvcache_fp8(
        ...     q, cache, table, lengths, 512, None, None, descale_q=half, descale_k=half
        ... )
        >>> out.shape, float(out[0, 0, 0, 0])
        ((2, 1, 16, 512), 0.5)
    """
    arrays = {
        "q": q,
        "k_cache": k_cache,
        "block_table": block_table,
        "cache_seqlens": cache_seqlens,
        "descale_q": descale_q,
        "descale_k": descale_k,
    }
    return dense_decode(arrays, UPSTREAM, Form.fp8, head_dim_v, softmax_scale, causal)


def flash_mla_with_kvcache_fp8_with_cat(
    q_nope: Any,
    q_pe: Any,
    k_cache: Any,
    block_table: Any,
    cache_seqlens: Any,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Any,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Any = None,
    descale_k: Any = None,
) -> tuple[Any, Any]:
    """vLLM's MLA decode with q in two parts and an FP8 cache, which wraps `fwd_kvcache_mla_fp8_with_cat`.

    It attends as `flash_mla_with_kvcache` does. Unlike upstream, it never reads `tile_scheduler_metadata` or
    `num_splits`, which may be None, and D need not be 576.

    Notation:
        B: sequences in the batch.
        Sq: query tokens per sequence.
        Hq, Hk: query heads and KV heads.
        pages: pages in the cache.
        P: tokens per page.
        max_pages: the width of the block table.
        LSE: the natural log of a softmax's denominator.
        D, Dv: the width of a whole key, and of a value.

    Args:
        q_nope, q_pe: the latent and the rope part of q, such as [B, Sq, Hq, 512] and [B, Sq, Hq, 64]. Both are e4m3 or
            bf16.
        k_cache: [pages, P, Hk, D], e4m3 or uint8. An e5m2 cache works too, but with an fp16 or bf16 q.
        head_dim_v: Dv. A value is the first Dv channels of its key.
        block_table, cache_seqlens: integers [B, max_pages] and [B]. The pages and the length of each sequence.
        descale_q, descale_k: both are required, as fp32 [1]. `descale_q` multiplies an e4m3 q, and has no effect on a
            16-bit one. `descale_k` multiplies K and V.

    Returns:
        (out, lse): out is [B, Sq, Hq, Dv], and the LSE is fp32 [B, Hq, Sq]. With an e4m3 q, out is bf16.

    Raises:
        TypeError: an argument has the wrong type or dtype, or a scale is missing.
        ValueError: shapes or options do not fit together. A length or a page out of range raises it only on the CPU or
            with RTC_ATTN_CHECK=1, and otherwise gives NaN for that sequence.

    Example:
        >>> import numpy as np
        >>> from ml_dtypes import float8_e4m3fn
        >>> from rtc_attn.compat.flash_mla import flash_mla_with_kvcache_fp8_with_cat
        >>> q_nope, q_pe = np.ones((2, 1, 16, 512), float8_e4m3fn), np.ones((2, 1, 16, 64), float8_e4m3fn)
        >>> cache, table, lengths = np.ones((2, 64, 1, 576), float8_e4m3fn), [[0], [1]], [20, 9]
        >>> half = np.float32([0.5])
        >>> out, lse = flash_mla_with_kvcache_fp8_with_cat(
        ...     q_nope, q_pe, cache, table, lengths, 512, None, None, descale_q=half, descale_k=half
        ... )
        >>> out.shape, float(out[0, 0, 0, 0])
        ((2, 1, 16, 512), 0.5)
    """
    arrays = {
        "q_nope": q_nope,
        "q_pe": q_pe,
        "k_cache": k_cache,
        "block_table": block_table,
        "cache_seqlens": cache_seqlens,
        "descale_q": descale_q,
        "descale_k": descale_k,
    }
    return dense_decode(arrays, UPSTREAM, Form.fp8, head_dim_v, softmax_scale, causal)
