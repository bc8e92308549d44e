"""vLLM's KV cache, as the arguments of our calls.

A layer's cache is one tensor [pages, Hk, block_size, row] with any strides. A row holds a key and then its value. With
per-token scales it ends with their two fp32 scales, padded so that the next row is aligned to 16 bytes.
"""

from typing import Any, NamedTuple

import torch
from vllm.platforms import current_platform

UNQUANTIZED = ("auto", "float16", "bfloat16")
PER_LAYER_SCALES = ("fp8", "fp8_e4m3", "fp8_e5m2")
PER_TOKEN_SCALES = ("int8_per_token_head", "fp8_per_token_head")
SCALE_BYTES = 16


def quantized_dtype(kv_cache_dtype: str) -> Any:
    """What the bytes of a cache mean, or None if it is not quantised."""
    if kv_cache_dtype in UNQUANTIZED:
        return None
    special = {"fp8_e5m2": torch.float8_e5m2, "int8_per_token_head": torch.int8}
    return special.get(kv_cache_dtype) or current_platform.fp8_dtype()


class CacheViews(NamedTuple):
    """All in the layout "HND"."""

    k: Any
    v: Any
    k_scale: Any = None  # per token
    v_scale: Any = None


def split_cache(kv_cache: Any, kv_cache_dtype: str, head_dim: int) -> CacheViews:
    rows = kv_cache.view(quantized_dtype(kv_cache_dtype) or kv_cache.dtype)
    if kv_cache_dtype not in PER_TOKEN_SCALES:
        return CacheViews(rows[..., :head_dim], rows[..., head_dim:])
    scales = kv_cache[..., -SCALE_BYTES:].view(torch.float32)
    return CacheViews(rows[..., :head_dim], rows[..., head_dim:-SCALE_BYTES], scales[..., :1], scales[..., 1:2])
