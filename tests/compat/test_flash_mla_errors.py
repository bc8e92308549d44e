"""Bad input to FlashMLA's calls is named as upstream names it."""

import numpy as np
import pytest

from rtc_attn.compat import flash_mla
from tests.support.arrays import int_zeros, zeros
from tests.support.oracle import E4M3, FP16

ONE = np.ones(1, np.float32)
METADATA = {"tile_scheduler_metadata": None, "num_splits": None}
DENSE = METADATA | {"q": zeros(2, 1, 4, 576), "k_cache": zeros(3, 8, 1, 576), "head_dim_v": 512}
DENSE |= {"block_table": int_zeros(2, 1), "cache_seqlens": int_zeros(2)}
SPARSE = DENSE | {"k_cache": zeros(3, 8, 1, 656, dtype=E4M3), "is_fp8_kvcache": True, "indices": int_zeros(2, 1, 7)}
EXTRA = {"extra_k_cache": SPARSE["k_cache"], "extra_indices_in_kvcache": int_zeros(2, 1, 5)}
COMMON = METADATA | {"kcache": zeros(3, 8, 1, 576, dtype=E4M3), "vcache": None, "head_size_v": 512}
COMMON |= {"seqlens_k": int_zeros(2), "block_table": int_zeros(2, 1), "softmax_scale": 0.1, "is_causal": False}
HALVES = {"q_nope": zeros(2, 1, 4, 512), "q_pe": zeros(2, 1, 4, 64)}
FP8 = {"q": zeros(2, 1, 4, 576, dtype=E4M3), "descale_q": ONE, "descale_k": ONE}
FORK_SPARSE = {"q": DENSE["q"], "kcache": SPARSE["k_cache"], "is_fp8": True, "indices": SPARSE["indices"]}
SPARSE_PREFILL = {"q": zeros(2, 4, 576), "kv": zeros(9, 1, 576), "indices": int_zeros(2, 1, 7), "sm_scale": 1}
PREFILL = {"q": zeros(4, 4, 64), "cu_seqlens_qo": [0, 1, 4], "cu_seqlens_kv": [0, 2, 6]}
PREFILL |= {"max_seqlen_qo": 3, "max_seqlen_kv": 4}

# Each good call, with the changes that spoil it.
CALLS = [
    ("flash_mla_with_kvcache", DENSE, [
        ({"q": zeros(2, 4, 576)}, ValueError, r"q has the shape \[2, 4, 576\]; it needs \[B, Sq, Hq, D\]"),
        ({"k_cache": zeros(3, 8, 1, 576, dtype=FP16)}, TypeError, "k_cache has the dtype fp16; it needs bf16"),
        ({"k_cache": zeros(3, 8, 1, 512)}, ValueError, r"k_cache has the shape .* \[3, 8, 1, 576\] to match q"),
        ({"k_cache": zeros(3, 8, 3, 576)}, ValueError, "q has 4 heads; it needs a multiple of the 3 heads of k_cache"),
        ({"head_dim_v": 576}, ValueError, "head_dim_v is 576; bf16 needs a multiple of 8 up to 512"),
        ({"cache_seqlens": None}, TypeError, "cache_seqlens is None"),
        ({"cache_seqlens": int_zeros(3)}, ValueError, r"cache_seqlens has the shape \[3\]; it needs \[2\]"),
        ({"cache_seqlens": [9, 0]}, ValueError, "sequence 0 .*block_table"),
        ({"softmax_scale": True}, TypeError, "softmax_scale is a bool"),
        ({"is_fp8_kvcache": True}, ValueError, "is_fp8_kvcache is True without indices"),
        *(({name: ONE}, ValueError, f"{name} was given without indices")
          for name in ("attn_sink", "topk_length", "extra_topk_length", *EXTRA)),
    ]),
    ("flash_mla_with_kvcache", SPARSE, [
        ({"causal": True}, ValueError, "sparse attention needs causal=False"),
        ({"is_fp8_kvcache": False}, ValueError, "needs is_fp8_kvcache=True"),
        ({"head_dim_v": 256}, ValueError, "head_dim_v is 256; sparse decode needs 512"),
        ({"q": zeros(2, 1, 4, 128)}, ValueError, "q has a head size of 128"),
        ({"q": zeros(2, 1, 4, 512)}, ValueError, r"k_cache has the shape .* \[3, 8, 1, 584\] for a head size of 512"),
        ({"k_cache": zeros(3, 8, 2, 656, dtype=E4M3)}, ValueError, r"k_cache has the shape .* \[3, 8, 1, 656\]"),
        ({"k_cache": DENSE["k_cache"]}, TypeError, "k_cache has the dtype bf16"),
        ({"indices": int_zeros(2, 2, 7)}, ValueError, r"indices has the shape \[2, 2, 7\]; it needs \[2, 1, 7\]"),
        ({"topk_length": int_zeros(2, 1)}, ValueError, r"topk_length has the shape \[2, 1\]; it needs \[B\]"),
        ({"attn_sink": [0.0]}, ValueError, r"attn_sink has the shape \[1\]; it needs \[4\]"),
        ({"extra_topk_length": int_zeros(2)}, TypeError, "extra_k_cache is None"),
        (EXTRA | {"extra_indices_in_kvcache": None}, TypeError, "extra_indices_in_kvcache is None"),
        (EXTRA | {"extra_topk_length": [1]}, ValueError, r"extra_topk_length has the shape \[1\]"),
        (EXTRA | {"extra_k_cache": zeros(3, 8, 1, 584, dtype=E4M3)}, ValueError, "extra_k_cache has the shape"),
    ]),
    ("flash_mla_sparse_fwd", SPARSE_PREFILL, [
        ({"kv": zeros(9, 2, 576)}, ValueError, r"kv has the shape \[9, 2, 576\]; it needs \[9, 1, 576\]"),
        ({"kv": zeros(9, 1, 576, dtype=E4M3)}, TypeError, "kv has the dtype fp8_e4m3"),
        ({"indices": int_zeros(2, 2, 7)}, ValueError, r"indices has the shape \[2, 2, 7\]; it needs \[2, 1, 7\]"),
        ({"sm_scale": None}, TypeError, "sm_scale is a NoneType"),
        ({"d_v": 100}, ValueError, "d_v is 100"),
        ({"topk_length": int_zeros(3)}, ValueError, r"topk_length has the shape \[3\]; it needs \[2\]"),
    ]),
    ("fwd_kvcache_quantization_q_nope_pe_mla", COMMON | HALVES | {"k_scale": ONE, "kv_cache_dtype": "fp8_e5m2"}, [
        ({"q_pe": zeros(2, 1, 4, 64, dtype=FP16)}, TypeError, "q_pe has the dtype fp16; it needs bf16"),
        ({"q_pe": zeros(2, 1, 2, 64)}, ValueError, "q_pe has the shape .* to match q_nope"),
        ({"q_pe": zeros(2, 1, 4, 32)}, ValueError, "kcache has the shape .* to match q_nope and q_pe"),
        ({"kcache": zeros(3, 8, 1, 576, dtype=FP16)}, TypeError, "kcache has the dtype fp16"),
        ({"vcache": COMMON["kcache"]}, ValueError, "vcache has the shape .* to match kcache and head_size_v"),
        ({"kv_cache_dtype": "auto"}, ValueError, "kv_cache_dtype is 'auto'"),
        ({"k_scale": None}, TypeError, "k_scale is None"),
        ({"k_scale": np.ones(2, np.float32)}, ValueError, r"k_scale has the shape \[2\]; it needs one value"),
        ({"head_size_v": 8}, ValueError, "head_size_v is 8"),
        ({"seqlens_k": int_zeros(2, 1)}, ValueError, r"seqlens_k has the shape \[2, 1\]"),
        ({"is_causal": "yes"}, TypeError, "is_causal is 'yes'"),
    ]),
    ("fwd_kvcache_mla", COMMON | {"q": DENSE["q"], "kcache": DENSE["k_cache"]}, [
        ({"is_fp8": True}, ValueError, "is_fp8 is True; it needs to be True exactly when indices is given"),
        ({"indices": SPARSE["indices"]}, ValueError, "is_fp8 is False"),
    ]),
    ("fwd_kvcache_mla", COMMON | FORK_SPARSE, [
        ({"vcache": SPARSE["k_cache"]}, ValueError, "vcache was given with indices"),
        ({"is_causal": True}, ValueError, "sparse attention needs is_causal=False"),
        ({"head_size_v": 256}, ValueError, "head_size_v is 256"),
        ({"kcache": DENSE["k_cache"]}, TypeError, "kcache has the dtype bf16"),
    ]),
    ("flash_attn_varlen_func", PREFILL | {"k": zeros(6, 2, 64), "v": zeros(6, 2, 32)}, [
        ({"dropout_p": 0.1}, ValueError, "dropout_p is 0.1; only .* have dropout"),
        ({"dropout_p": None}, TypeError, "dropout_p is a NoneType"),
        ({"q": zeros(1, 4, 4, 64)}, ValueError, r"q has the shape .* it needs \[T, H, D\]"),
        ({"v": zeros(6, 2, 32, dtype=FP16)}, TypeError, "v has the dtype fp16; it needs bf16"),
        ({"cu_seqlens_kv": [0, 6]}, ValueError, "cu_seqlens_kv has the shape .* to match cu_seqlens_qo"),
        ({"cu_seqlens_kv": None}, TypeError, "cu_seqlens_kv is None"),
        ({"q": zeros(5, 4, 64), "is_varlen": False}, ValueError, "q has 5 tokens; .* the 2 sequences of cu_seqlens_qo"),
    ]),
    ("flash_attn_varlen_kvpacked_func", PREFILL | {"kv": zeros(6, 2, 96), "head_dim_qk": 64}, [
        ({"head_dim_qk": 96}, ValueError, "head_dim_qk is 96, which leaves none of the 96 channels of kv"),
        ({"head_dim_qk": 32}, ValueError, "kv has a head size of 32; it needs that of q, 64"),
    ]),
    ("fwd_kvcache_mla_fp8", COMMON | FP8, [
        ({"q": DENSE["q"]}, TypeError, "q has the dtype bf16; it needs fp8_e4m3"),
        ({"descale_k": np.ones(2, np.float32)}, ValueError, r"descale_k has the shape \[2\]; it needs \[1\]"),
    ]),
    ("flash_mla_with_kvcache_fp8", DENSE | FP8 | {"k_cache": COMMON["kcache"]}, [
        ({"descale_q": None}, TypeError, "descale_q is None"),
        ({"k_cache": DENSE["k_cache"]}, TypeError, "k_cache has the dtype bf16"),
    ]),
    ("get_mla_metadata", {"cache_seqlens": int_zeros(2), "num_q_tokens_per_head_k": 4, "num_heads_k": 2}, [
        ({"cache_seqlens": ONE}, TypeError, "cache_seqlens has the dtype fp32"),
        ({"num_q_tokens_per_head_k": 0}, ValueError, "num_q_tokens_per_head_k is 0"),
        ({"num_heads_k": 1.5}, TypeError, "num_heads_k is 1.5"),
        ({"num_heads_q": 3}, ValueError, "num_heads_q is 3; it needs a multiple of num_heads_k"),
        ({"topk": 64}, TypeError, "num_heads_q is None"),
        ({"topk": -1, "num_heads_q": 4}, ValueError, "topk is -1"),
    ]),
]  # fmt: skip
CASES = [pytest.param(name, good, *bad, id=f"{name}: {bad[2]}") for name, good, faults in CALLS for bad in faults]


@pytest.mark.parametrize(("name", "good", "changes", "error", "message"), CASES)
def test_bad_input(name, good, changes, error, message):
    function = getattr(flash_mla, name)
    function(**good)
    with pytest.raises(error, match=message):
        function(**good | changes)
