"""Lines of a file that RTC_ATTN_RECORD writes. SHAPE is that of the decode kernel in RECORD."""

from rtc_attn.core.dtypes import Dtype
from rtc_attn.ops.attention.decode import DecodeShape

SHAPE = DecodeShape(Dtype.fp16, Dtype.fp8_e4m3, 32, 16, 5, 16)
# As format 1 was released. Later releases must still read it.
RECORD = """\
{"format": 1, "kernel": "merge_pieces", "arch": "sm_90a"}
{"format": 1, "kernel": "paged_decode", "arch": "sm_90a", "dtype": "fp16", "kv_dtype": "fp8_e4m3", "head_dim": 32, \
"v_dim": 16, "block_size": 5, "gqa_ratio": 16}
"""
PREFILL_RECORD = """\
{"format": 1, "kernel": "prefill_hopper", "arch": "sm_90a", "dtype": "fp8_e4m3", "kv_dtype": "fp8_e4m3", \
"head_dim": 32, "v_dim": 16}
"""
MLA_RECORD = """\
{"format": 1, "kernel": "mla", "arch": "sm_80", "dtype": "fp16", "kv_dtype": "int8", "rope_dtype": "fp16", \
"latent_dim": 48, "rope_dim": 24, "v_dim": 48, "group_scales": "none"}
{"format": 1, "kernel": "mla_hopper", "arch": "sm_90a", "dtype": "fp16", "kv_dtype": "fp8_e4m3", "rope_dtype": "bf16", \
"latent_dim": 448, "rope_dim": 64, "v_dim": 512, "group_scales": "exponents"}
"""
PROLOG_RECORD = (
    '{"format": 1, "kernel": "project", "arch": "sm_90a", "dtype": "fp8_e4m3", "has_exponents": true, '
    '"nope_dim": 128, "rope_dim": 64}\n'
)
