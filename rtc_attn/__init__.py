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
    from rtc_attn.masks import ColumnMask
    from rtc_attn.ops.append_kv import append_kv
    from rtc_attn.ops.append_mla_kv import append_mla_kv
    from rtc_attn.ops.apply_rope import apply_rope
    from rtc_attn.ops.attention import attention
    from rtc_attn.ops.block_attention import block_attention
    from rtc_attn.ops.cache_slots import cache_slots
    from rtc_attn.ops.copy_kv import copy_kv
    from rtc_attn.ops.gather_kv import gather_kv
    from rtc_attn.ops.merge_states import merge_states
    from rtc_attn.ops.mla_attention import mla_attention
    from rtc_attn.ops.mla_prolog import PrologResult, mla_prolog
    from rtc_attn.ops.paged_attention import paged_attention
    from rtc_attn.ops.plan_decode import DecodePlan, plan_decode
    from rtc_attn.ops.quantize import dequantize, quantize
    from rtc_attn.ops.sparse_mla_attention import sparse_mla_attention
    from rtc_attn.paged_cache import PagedKVCache
else:
    # NumPy and ml_dtypes take up to a second to import, so a name is loaded when it is first used.
    _HOMES = {  # of those that are not in ops, in a module of their own name
        "ColumnMask": "masks",
        "DecodePlan": "ops.plan_decode",
        "Kernels": "kernels",
        "PagedKVCache": "paged_cache",
        "PrologResult": "ops.mla_prolog",
        "dequantize": "ops.quantize",
    }

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name == "experimental":
            return importlib.import_module("rtc_attn.experimental")
        home = importlib.import_module(f"rtc_attn.{_HOMES.get(name, f'ops.{name}')}")
        return globals().setdefault(name, getattr(home, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__} - {"importlib", "sys", "typing"})
