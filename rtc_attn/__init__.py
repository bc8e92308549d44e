"""LLM inference attention for NVIDIA and AMD GPUs, compiled at run time."""

from rtc_attn import experimental
from rtc_attn.errors import CompileError, SetupError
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

__version__ = "0.1.0"

__all__ = [
    "ColumnMask",
    "CompileError",
    "DecodePlan",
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
