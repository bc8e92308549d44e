"""FlashMLA's calls of 2025 and 2026, those of its DCU fork, and vLLM's wrappers."""

from typing import Any

from rtc_attn.compat.flash_mla.dense import UPSTREAM, Form, dense_decode
from rtc_attn.compat.flash_mla.fork import (
    flash_mla_with_kvcache_fp8,
    flash_mla_with_kvcache_fp8_with_cat,
    flash_mla_with_kvcache_q_nope_pe,
    flash_mla_with_kvcache_quantization,
    flash_mla_with_kvcache_quantization_q_nope_pe,
    fwd_kvcache_mla,
    fwd_kvcache_mla_fp8,
    fwd_kvcache_mla_fp8_with_cat,
    fwd_kvcache_mla_nope_pe,
    fwd_kvcache_quantization_mla,
    fwd_kvcache_quantization_q_nope_pe_mla,
)
from rtc_attn.compat.flash_mla.metadata import (
    FlashMLASchedMeta,
    get_mla_decoding_metadata_dense_fp8,
    get_mla_metadata,
    get_mla_metadata_dense_fp8,
)
from rtc_attn.compat.flash_mla.prefill import (
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from rtc_attn.compat.flash_mla.sparse import SPARSE_PREFILL, sparse_decode
from rtc_attn.compat.scalars import flag, scalars

__all__ = [
    "FlashMLASchedMeta",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "flash_mla_with_kvcache_fp8",
    "flash_mla_with_kvcache_fp8_with_cat",
    "flash_mla_with_kvcache_q_nope_pe",
    "flash_mla_with_kvcache_quantization",
    "flash_mla_with_kvcache_quantization_q_nope_pe",
    "fwd_kvcache_mla",
    "fwd_kvcache_mla_fp8",
    "fwd_kvcache_mla_fp8_with_cat",
    "fwd_kvcache_mla_nope_pe",
    "fwd_kvcache_quantization_mla",
    "fwd_kvcache_quantization_q_nope_pe_mla",
    "get_mla_decoding_metadata_dense_fp8",
    "get_mla_metadata",
    "get_mla_metadata_dense_fp8",
    "sparse_prefill_fwd",
]


def flash_mla_with_kvcache(
    q: Any,
    k_cache: Any,
    block_table: Any,
    cache_seqlens: Any,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Any = None,
    attn_sink: Any = None,
    extra_k_cache: Any = None,
    extra_indices_in_kvcache: Any = None,
    topk_length: Any = None,
    extra_topk_length: Any = None,
) -> tuple[Any, Any]:
    """FlashMLA's decode over a paged cache: over all keys of each sequence, or with `indices` over the listed ones.

    Unlike upstream, it takes any page size, head count and topk, and never reads the metadata.

    Notation:
        B: sequences in the batch.
        Sq: query tokens per sequence.
        Hq, Hk: query heads and KV heads.
        pages: pages in the cache.
        P: tokens per page.
        max_pages: the width of the block table.
        topk: indices per query token.
        LSE: the natural log of a softmax's denominator.
        D: the width of a whole key, such as 576.

    Args:
        q: [B, Sq, Hq, D], fp16 or bf16.
        k_cache: [pages, P, Hk, D], in q's dtype. With `indices` it holds packed rows: [pages, P, 1, 656] for D = 576,
            or [pages, P, 1, 584] for D = 512. `rtc_attn.append_mla_kv` writes them.
        block_table, cache_seqlens: integers [B, max_pages] and [B]. With `indices` they are not read.
        head_dim_v: a value is the first `head_dim_v` channels of its key.
        tile_scheduler_metadata, num_splits: never change the result, and may be None. A new `FlashMLASchedMeta` is
            filled.
        softmax_scale: D ** -0.5 by default.
        causal: aligns to the bottom right. It must be False with `indices`.
        is_fp8_kvcache: must be True exactly when `indices` is given.
        indices: integers [B, Sq, topk]. Each is a slot, page * P + offset. One out of range is ignored.
        attn_sink: floats [Hq]. One extra logit per head, which joins the softmax's denominator and adds nothing to out.
            It is left out of the LSE.
        extra_k_cache, extra_indices_in_kvcache: a second cache of such packed rows, whose listed keys join the same
            softmax.
        topk_length, extra_topk_length: integers [B], how many leading indices count.

    Returns:
        (out, lse): out is [B, Sq, Hq, head_dim_v], and lse is fp32 [B, Hq, Sq]. A query that sees no key gives out = 0
        and LSE = +inf.

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together, or an argument after `indices` is given without it. A length
            or a page out of range raises it only on the CPU or with RTC_ATTN_CHECK=1, and otherwise gives NaN for that
            sequence.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.flash_mla import flash_mla_with_kvcache, get_mla_metadata
        >>> q, k_cache = np.ones((2, 1, 16, 576), np.float16), np.ones((2, 64, 1, 576), np.float16)
        >>> metadata, num_splits = get_mla_metadata()
        >>> out, lse = flash_mla_with_kvcache(q, k_cache, [[0], [1]], [20, 9], 512, metadata, num_splits, causal=True)
        >>> out.shape, lse.shape
        ((2, 1, 16, 512), (2, 16, 1))
    """
    sparse = {
        "attn_sink": attn_sink,
        "extra_k_cache": extra_k_cache,
        "extra_indices_in_kvcache": extra_indices_in_kvcache,
        "topk_length": topk_length,
        "extra_topk_length": extra_topk_length,
    }
    causal, is_fp8_kvcache = flag("causal", causal), flag("is_fp8_kvcache", is_fp8_kvcache)
    if indices is None:
        for name, array in sparse.items():
            if array is not None:
                raise ValueError(f"{name} was given without indices; only sparse decode takes it")
        if is_fp8_kvcache:
            raise ValueError("is_fp8_kvcache is True without indices; for dense FP8, call flash_mla_with_kvcache_fp8")
        arrays = {"q": q, "k_cache": k_cache, "block_table": block_table, "cache_seqlens": cache_seqlens}
        out, lse = dense_decode(arrays, UPSTREAM, Form.plain, head_dim_v, softmax_scale, causal)
    elif is_fp8_kvcache:
        arrays = {"q": q, "k_cache": k_cache, "indices": indices, **sparse}
        out, lse = sparse_decode(arrays, UPSTREAM, head_dim_v, softmax_scale, causal)
    else:
        raise ValueError("is_fp8_kvcache is False and indices is given; sparse decode needs is_fp8_kvcache=True")
    if isinstance(tile_scheduler_metadata, FlashMLASchedMeta) and not tile_scheduler_metadata.have_initialized:
        tile_scheduler_metadata._fill(arrays, out, causal, is_fp8_kvcache)
    return out, lse


def flash_mla_sparse_fwd(
    q: Any, kv: Any, indices: Any, sm_scale: float, d_v: int = 512, attn_sink: Any = None, topk_length: Any = None
) -> tuple[Any, Any, Any]:
    """FlashMLA's sparse prefill, in which each query token sees only the keys that it lists.

    Unlike upstream, it also takes fp16, and any head count and topk. max_logits and the LSE are in base e, as
    upstream's have been since 2026.

    Notation:
        Hq: query heads.
        topk: indices per query token.
        LSE: the natural log of a softmax's denominator.
        Sq, Sk: query tokens and keys.
        D: the width of a whole key, such as 576.

    Args:
        q, kv: [Sq, Hq, D] and [Sk, 1, D], both fp16 or both bf16.
        indices: integers [Sq, 1, topk], which are rows of `kv`. One out of range is ignored.
        sm_scale: the softmax scale.
        d_v: a value is the first `d_v` channels of its key.
        attn_sink: floats [Hq]. One extra logit per head, which joins the softmax's denominator and adds nothing to out.
            It is left out of max_logits and the LSE.
        topk_length: integers [Sq], how many leading indices count.

    Returns:
        (out, max_logits, lse): out is [Sq, Hq, d_v], and the others are fp32 [Sq, Hq]. A query that sees no key gives
        0, -inf and +inf.

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.flash_mla import flash_mla_sparse_fwd
        >>> q, kv = np.ones((2, 16, 576), np.float16), np.ones((20, 1, 576), np.float16)
        >>> indices = np.array([[[0, 5, -1]], [[3, 4, 19]]], np.int32)
        >>> [x.shape for x in flash_mla_sparse_fwd(q, kv, indices, sm_scale=192**-0.5)]
        [(2, 16, 512), (2, 16), (2, 16)]
    """
    arrays = {"q": q, "kv": kv, "indices": indices, "attn_sink": attn_sink, "topk_length": topk_length}
    results = SPARSE_PREFILL(arrays, scalars({"sm_scale": sm_scale, "d_v": d_v}))
    return results["out"], results["max_logits"], results["lse"]


def sparse_prefill_fwd(
    q: Any, kv: Any, indices: Any, sm_scale: float, d_v: int = 512, attn_sink: Any = None, topk_length: Any = None
) -> list[Any]:
    """The extension's entry point under `flash_mla_sparse_fwd`, with the same arguments and differences from upstream.

    Notation:
        Hq: query heads.
        topk: indices per query token.
        LSE: the natural log of a softmax's denominator.
        Sq, Sk: query tokens and keys.
        D: the width of a whole key, such as 576.

    Args:
        q, kv, indices: [Sq, Hq, D], [Sk, 1, D] and integers [Sq, 1, topk].

    Returns:
        The list [out, max_logits, lse]: out is [Sq, Hq, d_v], and the others are fp32 [Sq, Hq].

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.flash_mla import sparse_prefill_fwd
        >>> q, kv = np.ones((2, 16, 576), np.float16), np.ones((20, 1, 576), np.float16)
        >>> indices = np.array([[[0, 5, -1]], [[3, 4, 19]]], np.int32)
        >>> [x.shape for x in sparse_prefill_fwd(q, kv, indices, sm_scale=192**-0.5)]
        [(2, 16, 512), (2, 16), (2, 16)]
    """
    return list(flash_mla_sparse_fwd(q, kv, indices, sm_scale, d_v, attn_sink, topk_length))
