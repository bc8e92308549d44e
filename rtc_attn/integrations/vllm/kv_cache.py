"""vLLM's KV cache, as the arguments of our calls.

A layer's cache is one tensor [pages, Hk, block_size, row] with any strides. A row holds a key and then its value. With
per-token scales it ends with their two fp32 scales, padded so that the next row is aligned to 16 bytes. In NVFP4
the shape only counts the bytes, and a page holds a page of K and then one of V, as in vLLM's FlashInfer back end.
"""

from typing import Any, NamedTuple

import torch
from vllm.platforms import current_platform

from rtc_attn.core import nvfp4

UNQUANTIZED = ("auto", "float16", "bfloat16")
PER_LAYER_SCALES = ("fp8", "fp8_e4m3", "fp8_e5m2")
NVFP4 = "nvfp4"  # vLLM's name for it is our `kv_format` too. Its outer scales are per layer
PER_TOKEN_SCALES = ("int8_per_token_head", "fp8_per_token_head")
SCALE_BYTES = 16


def quantized_dtype(kv_cache_dtype: str) -> Any:
    """What the bytes of a cache mean, or None if it is not quantised."""
    if kv_cache_dtype in UNQUANTIZED:
        return None
    special = {"fp8_e5m2": torch.float8_e5m2, "int8_per_token_head": torch.int8, NVFP4: NVFP4}
    return special.get(kv_cache_dtype) or current_platform.fp8_dtype()


class CacheViews(NamedTuple):
    """All in the layout "HND"."""

    k: Any
    v: Any
    k_scale: Any = None  # per token
    v_scale: Any = None


def split_cache(kv_cache: Any, kv_cache_dtype: str, head_dim: int) -> CacheViews:
    if kv_cache_dtype == NVFP4:
        return _split_nvfp4(kv_cache.view(torch.uint8), nvfp4.row_bytes(head_dim))
    rows = kv_cache.view(quantized_dtype(kv_cache_dtype) or kv_cache.dtype)
    if kv_cache_dtype not in PER_TOKEN_SCALES:
        return CacheViews(rows[..., :head_dim], rows[..., head_dim:])
    scales = kv_cache[..., -SCALE_BYTES:].view(torch.float32)
    return CacheViews(rows[..., :head_dim], rows[..., head_dim:-SCALE_BYTES], scales[..., :1], scales[..., 1:2])


def _split_nvfp4(kv_cache: Any, key_bytes: int) -> CacheViews:
    order = (0, 1, 2, 3) if kv_cache.stride(1) > kv_cache.stride(2) else (0, 2, 1, 3)
    stored = kv_cache.permute(order)
    if not stored[:1].is_contiguous():
        raise ValueError(f"an nvfp4 cache needs contiguous pages, and vLLM's has the strides {kv_cache.stride()}")
    pages, rows = stored.flatten(1), stored.shape[1:3]
    k, v = pages.tensor_split([rows.numel() * key_bytes], dim=1)
    return CacheViews(*(side.unflatten(1, (*rows, -1)).permute(order) for side in (k, v)))
