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
    """For a cache of q's dtype, or with `is_fp8` and `indices` the sparse decode of `flash_mla_with_kvcache`."""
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
    """For q as its two halves, [B, Sq, Hq, 512] and [B, Sq, Hq, 64], and a cache of their dtype."""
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
    """For a cache whose bytes are "fp8_e4m3" or "fp8_e5m2", whatever its dtype. One `k_scale` multiplies K and V."""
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
    """`fwd_kvcache_quantization_mla` for q as its two halves."""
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
    """For an e4m3 q and cache. Each descale is fp32 [1], and `descale_k` multiplies K and V. The output is bf16."""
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
    """`fwd_kvcache_mla_fp8` for q as its two halves. They may also be bf16, and `descale_q` then has no effect."""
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
    """The fork's wrapper of `fwd_kvcache_mla_nope_pe`."""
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
    """The fork's wrapper of `fwd_kvcache_quantization_mla`. The last two arguments are required."""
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
    """The fork's wrapper of `fwd_kvcache_quantization_q_nope_pe_mla`. The last two arguments are required."""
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
    """vLLM's form of `fwd_kvcache_mla_fp8`. Both descales are required."""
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
    """vLLM's form of `fwd_kvcache_mla_fp8_with_cat`. Both descales are required."""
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
