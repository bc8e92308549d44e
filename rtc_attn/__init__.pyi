# The public names. Type checkers read this file, and so does __init__.py, which loads each name on first use.
from rtc_attn import experimental as experimental
from rtc_attn.errors import CompileError as CompileError
from rtc_attn.errors import SetupError as SetupError
from rtc_attn.kernels import Kernels as Kernels
from rtc_attn.ops.attention.api import attention as attention
from rtc_attn.ops.attention.api import paged_attention as paged_attention
from rtc_attn.ops.attention.backward.api import AttentionGrads as AttentionGrads
from rtc_attn.ops.attention.backward.api import attention_backward as attention_backward
from rtc_attn.ops.attention.column_mask import ColumnMask as ColumnMask
from rtc_attn.ops.attention.plan import DecodePlan as DecodePlan
from rtc_attn.ops.block_attention.api import block_attention as block_attention
from rtc_attn.ops.kv_cache.append import append_kv as append_kv
from rtc_attn.ops.kv_cache.copy import copy_kv as copy_kv
from rtc_attn.ops.kv_cache.gather import gather_kv as gather_kv
from rtc_attn.ops.kv_cache.slots import cache_slots as cache_slots
from rtc_attn.ops.merge_states import merge_states as merge_states
from rtc_attn.ops.mla.api import mla_attention as mla_attention
from rtc_attn.ops.mla.api import sparse_mla_attention as sparse_mla_attention
from rtc_attn.ops.mla.append import append_mla_kv as append_mla_kv
from rtc_attn.ops.mla_prolog.api import PrologResult as PrologResult
from rtc_attn.ops.mla_prolog.api import mla_prolog as mla_prolog
from rtc_attn.ops.plan_decode import plan_decode as plan_decode
from rtc_attn.ops.quantize import dequantize as dequantize
from rtc_attn.ops.quantize import quantize as quantize
from rtc_attn.ops.rope import apply_rope as apply_rope
from rtc_attn.ops.select_keys.api import select_keys as select_keys
from rtc_attn.ops.sparse_attention.api import sparse_attention as sparse_attention
from rtc_attn.paged_cache import PagedKVCache as PagedKVCache

__version__: str
