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
    """Decode q [B, Sq, Hq, D] over a paged cache: all keys of each sequence, or with `indices` the listed ones.

    Args:
        k_cache: [pages, P, Hk, D] of q's dtype. With `indices` it holds packed tokens: [pages, P, 1, 656] for D = 576,
            or [pages, P, 1, 584] for D = 512.
        block_table, cache_seqlens: [B, max_pages] and [B]. With `indices` they are not read.
        head_dim_v: a value is this many first channels of its key.
        tile_scheduler_metadata, num_splits: never change the result. A new `FlashMLASchedMeta` is filled.
        softmax_scale: D ** -0.5 by default.
        is_fp8_kvcache: True exactly when `indices` is given.
        indices: [B, Sq, topk], each a slot, page * P + offset. One out of range is unused.
        attn_sink: [Hq], one more logit per head, with a value of zero. It is left out of the LSE.
        extra_k_cache, extra_indices_in_kvcache: a second pool of the same tokens, whose keys join the softmax.
        topk_length, extra_topk_length: [B], how many leading indices count.

    Returns:
        out [B, Sq, Hq, head_dim_v], and the natural LSE as fp32 [B, Hq, Sq]. A row that sees no key gives 0 and +inf.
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
    """Prefill in which each token of q [Sq, Hq, D] sees the rows of kv [Skv, 1, D] that it lists.

    Args:
        indices: [Sq, 1, topk]. One out of range is unused.
        attn_sink: [Hq], one more logit per head, with a value of zero. It is left out of max_logits and the LSE.
        topk_length: [Sq], how many leading indices count.

    Returns:
        out [Sq, Hq, d_v], and max_logits and the LSE as fp32 [Sq, Hq] in natural units. A row that sees no key gives
        0, -inf and +inf.
    """
    arrays = {"q": q, "kv": kv, "indices": indices, "attn_sink": attn_sink, "topk_length": topk_length}
    results = SPARSE_PREFILL(arrays, scalars({"sm_scale": sm_scale, "d_v": d_v}))
    return results["out"], results["max_logits"], results["lse"]


def sparse_prefill_fwd(
    q: Any, kv: Any, indices: Any, sm_scale: float, d_v: int = 512, attn_sink: Any = None, topk_length: Any = None
) -> list[Any]:
    """The extension's entry point under `flash_mla_sparse_fwd`."""
    return list(flash_mla_sparse_fwd(q, kv, indices, sm_scale, d_v, attn_sink, topk_length))
