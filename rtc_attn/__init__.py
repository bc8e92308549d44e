"""LLM inference attention for NVIDIA and AMD GPUs, compiled at run time."""

import importlib
import sys
import typing

from rtc_attn.errors import CompileError, SetupError

if sys.platform == "win32":
    raise ImportError("rtc-attn runs on Linux. On Windows, install it under WSL 2.")

__version__ = "0.1.0"

__all__ = [
    "ColumnMask",
    "CompileError",
    "DecodePlan",
    "Kernels",
    "PagedKVCache",
    "PrologResult",
    "SetupError",
    "append_kv",
    "append_mla_kv",
    "apply_rope",
    "attention",
    "block_attention",
    "cache_slots",
    "copy_kv",
    "dequantize",
    "experimental",
    "gather_kv",
    "merge_states",
    "mla_attention",
    "mla_prolog",
    "paged_attention",
    "plan_decode",
    "quantize",
    "sparse_mla_attention",
]

if typing.TYPE_CHECKING:
    from rtc_attn import experimental
    from rtc_attn.kernels import Kernels
    from rtc_attn.ops.attention.api import attention, paged_attention
    from rtc_attn.ops.attention.column_mask import ColumnMask
    from rtc_attn.ops.attention.plan import DecodePlan
    from rtc_attn.ops.block_attention.api import block_attention
    from rtc_attn.ops.kv_cache.append import append_kv
    from rtc_attn.ops.kv_cache.copy import copy_kv
    from rtc_attn.ops.kv_cache.gather import gather_kv
    from rtc_attn.ops.kv_cache.slots import cache_slots
    from rtc_attn.ops.merge_states import merge_states
    from rtc_attn.ops.mla.api import mla_attention, sparse_mla_attention
    from rtc_attn.ops.mla.append import append_mla_kv
    from rtc_attn.ops.mla_prolog.api import PrologResult, mla_prolog
    from rtc_attn.ops.plan_decode import plan_decode
    from rtc_attn.ops.quantize import dequantize, quantize
    from rtc_attn.ops.rope import apply_rope
    from rtc_attn.paged_cache import PagedKVCache
else:
    # NumPy and ml_dtypes take up to a second to import, so a name is loaded when it is first used.
    _HOMES = {
        "Kernels": "kernels",
        "ColumnMask": "ops.attention.column_mask",
        "append_kv": "ops.kv_cache.append",
        "append_mla_kv": "ops.mla.append",
        "apply_rope": "ops.rope",
        "attention": "ops.attention.api",
        "block_attention": "ops.block_attention.api",
        "cache_slots": "ops.kv_cache.slots",
        "copy_kv": "ops.kv_cache.copy",
        "gather_kv": "ops.kv_cache.gather",
        "merge_states": "ops.merge_states",
        "mla_attention": "ops.mla.api",
        "PrologResult": "ops.mla_prolog.api",
        "mla_prolog": "ops.mla_prolog.api",
        "paged_attention": "ops.attention.api",
        "DecodePlan": "ops.attention.plan",
        "plan_decode": "ops.plan_decode",
        "dequantize": "ops.quantize",
        "quantize": "ops.quantize",
        "sparse_mla_attention": "ops.mla.api",
        "PagedKVCache": "paged_cache",
    }

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name == "experimental":
            return importlib.import_module("rtc_attn.experimental")
        home = importlib.import_module(f"rtc_attn.{_HOMES[name]}")
        return globals().setdefault(name, getattr(home, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__} - {"importlib", "sys", "typing"})
