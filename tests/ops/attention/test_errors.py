"""What the host can see is refused by name, before anything is launched or written."""

import numpy as np
import pytest

from rtc_attn import append_kv, attention, dequantize, merge_states, paged_attention, plan_decode, quantize
from tests.support.arrays import float_ones, int_zeros, zeros
from tests.support.backends import Emulated
from tests.support.emulator import EmulatedGpu
from tests.support.oracle import BF16, E4M3, FP16


def caches(*shape, dtype=BF16):
    return {"k_cache": zeros(*shape, dtype=dtype), "v_cache": zeros(*shape, dtype=dtype)}


def keys(*shape, dtype=BF16):
    return {"k": zeros(*shape, dtype=dtype), "v": zeros(*shape, dtype=dtype)}


DECODE = {"q": zeros(2, 8, 64), **caches(4, 16, 2, 64), "block_table": int_zeros(2, 3), "seq_lens": int_zeros(2)}
APPEND = {"k": zeros(3, 2, 64), "v": zeros(3, 2, 64), **caches(4, 16, 2, 64), "slots": int_zeros(3)}
PLAN = {"seq_lens": int_zeros(2), "num_q_heads": 8, "num_kv_heads": 2, "head_dim": 64, "kv_dtype": "bf16"}
BATCHED = {"q": zeros(2, 40, 8, 64), "k": zeros(2, 50, 2, 64), "v": zeros(2, 50, 2, 64)}
PACKED = {name: x[0] for name, x in BATCHED.items()} | {"cu_seqlens_q": int_zeros(3), "cu_seqlens_k": int_zeros(3)}
VALID = {paged_attention: DECODE, attention: BATCHED, append_kv: APPEND, plan_decode: PLAN}

DECODE_ERRORS = [
    ({"q": None}, TypeError, "q is None"),
    ({"q": [[1.0]]}, TypeError, "q is a list"),
    ({"q": zeros(8, 64)}, ValueError, r"q has the shape \[8, 64\]; it needs \[B, Hq, D\] or"),
    ({"q": int_zeros(2, 8, 64)}, TypeError, "q has the dtype int32"),
    ({"q": zeros(2, 8, 64, dtype=np.int16)}, TypeError, "q has the dtype .*int16"),
    ({"q": zeros(2, 8, 64, dtype=FP16)}, TypeError, "k_cache has the dtype bf16 and q has fp16"),
    ({"q": zeros(2, 7, 64)}, ValueError, "q has 7 heads; it needs a multiple of the 2"),
    ({"q": zeros(2, 8, 32)}, ValueError, "k_cache has a head size of 64"),
    ({"q": zeros(2, 8, 20), **caches(4, 16, 2, 20)}, ValueError, "head size of q is 20; bf16 needs a multiple of 8"),
    ({"q": zeros(2, 8, 520), **caches(4, 16, 2, 520)}, ValueError, "up to 512"),
    ({"q": zeros(2, 8, 24), **caches(4, 16, 2, 24, dtype=E4M3)}, ValueError, "multiple of 16"),
    ({"v_cache": zeros(5, 16, 2, 64)}, ValueError, r"v_cache has the shape \[5, 16, 2, 64\]; it needs \[4, 16"),
    ({"v_cache": zeros(4, 16, 2, 64, dtype=E4M3)}, TypeError, "v_cache has the dtype fp8_e4m3"),
    (caches(4, 0, 2, 64), ValueError, "k_cache has the shape"),
    (caches(4, 16, 2, 64, dtype=np.uint8), TypeError, "k_cache is uint8, so kv_format"),
    ({"kv_format": "fp8_e4m3"}, ValueError, "kv_format is fp8_e4m3, but k_cache is bf16"),
    ({"kv_format": "flashmla_656"}, ValueError, "kv_format is 'flashmla_656'"),
    ({"layout": "nhd"}, ValueError, "layout is 'nhd'"),
    ({"layout": ["NHD"]}, ValueError, r"layout is \['NHD'\]"),
    ({"block_table": int_zeros(3, 3)}, ValueError, "block_table has the shape .* to match seq_lens"),
    ({"block_table": float_ones(2, 3)}, TypeError, "block_table has the dtype fp32; it needs int32 or int64"),
    ({"block_table": [[0, 1], [2]]}, ValueError, "block_table is a list that is not a rectangle"),
    ({"seq_lens": int_zeros(3)}, ValueError, r"seq_lens has the shape \[3\]; it needs \[2\]"),
    ({"seq_lens": [1.5, 2]}, TypeError, "seq_lens is a list of float64"),
    ({"seq_lens": 4}, TypeError, "seq_lens is 4"),
    ({"kv_starts": int_zeros(1)}, ValueError, "kv_starts has the shape"),
    ({"cu_seqlens_q": int_zeros(2)}, ValueError, r"cu_seqlens_q has the shape \[2\]; it needs \[3\]"),
    ({"cu_seqlens_q": int_zeros(3), "bias": float_ones(1)}, ValueError, "bias was given with cu_seqlens_q"),
    ({"window": 128}, TypeError, r"window is 128; it needs a pair"),
    ({"window": (-2, 0)}, ValueError, "window is -2"),
    ({"chunk": 0}, ValueError, "chunk is 0"),
    ({"causal": "no"}, TypeError, "causal is 'no'"),
    ({"scale": float("nan")}, ValueError, "scale is nan"),
    ({"scale": float_ones(1)}, TypeError, "scale is a .*; it needs a number"),
    ({"softcap": -1}, ValueError, "softcap is -1"),
    ({"k_scale": float_ones(3)}, ValueError, r"k_scale has the shape \[3\]"),
    ({"k_scale": float_ones(4, 16, 2)}, ValueError, "k_scale .* the 4 axes of k_cache"),
    ({"k_scale": True}, TypeError, "k_scale is a bool"),
    ({"v_scale": zeros(1)}, TypeError, "v_scale has the dtype bf16; it needs fp32"),
    ({"sinks": float_ones(2)}, ValueError, r"sinks has the shape \[2\]; it needs \[8\]"),
    ({"alibi_slopes": int_zeros(8)}, TypeError, "alibi_slopes has the dtype int32"),
    ({"alibi_slopes": float_ones(3, 8)}, ValueError, r"alibi_slopes has the shape \[3, 8\].* broadcast"),
    ({"alibi_slopes": float_ones(2, 1)}, ValueError, r"alibi_slopes has the shape \[2, 1\]; it needs \[2, 8\]"),
    ({"bias": float_ones(3, 1, 1, 48)}, ValueError, "bias has the shape .* broadcast"),
    ({"tree_mask": zeros(2, 2, dtype=bool)}, ValueError, r"tree_mask has the shape \[2, 2\]"),
    ({"tree_mask": int_zeros(1, 1)}, TypeError, "tree_mask has the dtype int32; it needs bool"),
    ({"out": zeros(2, 8, 32)}, ValueError, "out has the shape"),
    ({"out": zeros(2, 8, 64), "out_dtype": "fp16"}, TypeError, "out has the dtype bf16, but out_dtype is fp16"),
    ({"out": np.broadcast_to(zeros(64), (2, 8, 64))}, ValueError, "out is broadcast"),
    ({"out_dtype": "fp7"}, TypeError, "out_dtype is 'fp7'"),
    ({"out_scale": 0}, ValueError, "out_scale is 0"),
    ({"out_scale": float_ones(2)}, ValueError, "out_scale .* one value"),
    ({"num_splits": -1}, ValueError, "num_splits is -1"),
    ({"max_seqlen_k": 1.5}, TypeError, "max_seqlen_k is 1.5"),
    ({"plan": int_zeros(3, 2)}, TypeError, "plan is a"),
    ({"mask": None}, TypeError, "mask"),
]
ATTENTION_ERRORS = [
    ({"k": None}, TypeError, "k is None"),
    ({"v": 1.0}, TypeError, "v is 1.0; it needs an array"),
    ({"q": zeros(40, 8, 64)}, ValueError, r"q has the shape \[40, 8, 64\]; it needs \[B, Sq, Hq, D\]"),
    (keys(50, 2, 64), ValueError, r"k has the shape \[50, 2, 64\]; it needs \[B, Sk, Hk, D\]"),
    (keys(3, 50, 2, 64), ValueError, r"k has the shape \[3, 50, 2, 64\]; it needs \[2, 50, 2, 64\] to match q"),
    ({"v": zeros(2, 49, 2, 64)}, ValueError, r"v has the shape \[2, 49, 2, 64\]; it needs \[2, 50, 2, 64\] to match k"),
    (keys(2, 50, 3, 64), ValueError, "q has 8 heads; it needs a multiple of the 3 heads of k"),
    (keys(2, 50, 0, 64), ValueError, "the 0 heads of k"),
    (keys(2, 50, 2, 32), ValueError, "k has a head size of 32; it needs that of q, 64"),
    ({"v": zeros(2, 50, 2, 513)}, ValueError, "head size of v is 513; it needs to be from 1 to 512"),
    ({"v": zeros(2, 50, 2, 0)}, ValueError, "head size of v is 0"),
    (keys(2, 50, 2, 64, dtype=FP16), TypeError, "k has the dtype fp16 and q has bf16"),
    ({"v": zeros(2, 50, 2, 64, dtype=FP16)}, TypeError, "v has the dtype fp16; it needs that of k, bf16"),
    (keys(2, 50, 2, 64, dtype=np.uint8), TypeError, "k is uint8, so kv_format"),
    (
        dict.fromkeys("kv", np.broadcast_to(zeros(64), (2, 2**30, 2, 64))),
        ValueError,
        f"k has {2**30} tokens; the limit",
    ),
    ({"seq_lens_q": int_zeros(3)}, ValueError, r"seq_lens_q has the shape \[3\]; it needs \[2\] to match q"),
    ({"seq_lens_k": int_zeros(3)}, ValueError, r"seq_lens_k has the shape \[3\]; it needs \[2\] to match q"),
    ({"seq_lens_k": float_ones(2)}, TypeError, "seq_lens_k has the dtype fp32; it needs int32 or int64"),
    ({"seq_lens_k": 50}, TypeError, "seq_lens_k is 50"),
    ({"mask": int_zeros(40, 50)}, TypeError, "mask has the dtype int32; it needs bool"),
    ({"mask": zeros(39, 50, dtype=bool)}, ValueError, r"mask has the shape \[39, 50\]; it needs to broadcast"),
    ({"mask": zeros(40, 49, dtype=bool)}, ValueError, "mask covers 49 keys; it needs 1 or the 50 of k"),
    ({"bias": float_ones(40, 51)}, ValueError, "bias covers 51 keys; it needs 1 or the 50 of k"),
    ({"bias": zeros(40, 50, dtype=bool)}, TypeError, "bias has the dtype bool"),
    (
        {"tree_mask": zeros(40, 40, dtype=bool), "seq_lens_q": int_zeros(2)},
        ValueError,
        "tree_mask was given with seq_lens_q",
    ),
    ({"k_scale": float_ones(2, 49, 2, 1)}, ValueError, r"k_scale has the shape \[2, 49, 2, 1\]; it needs to broadcast"),
    ({"q_scale": float_ones(8)}, ValueError, r"q_scale has the shape \[8\]; it needs to broadcast to \[2, 2\]"),
    ({"window": 128}, TypeError, "window is 128; it needs a pair"),
    ({"max_seqlen_q": -1}, ValueError, "max_seqlen_q is -1"),
    ({"out": zeros(2, 50, 8, 64)}, ValueError, r"out has the shape \[2, 50, 8, 64\]; it needs \[2, 40, 8, 64\]"),
    ({"layout": "HND"}, TypeError, "layout"),
    ({"plan": None}, TypeError, "plan"),
    (PACKED | {"cu_seqlens_k": None}, ValueError, "cu_seqlens_q was given without cu_seqlens_k"),
    (PACKED | {"cu_seqlens_q": None}, ValueError, "cu_seqlens_k was given without cu_seqlens_q"),
    (PACKED | {"q": BATCHED["q"]}, ValueError, r"q has the shape .* it needs \[T, Hq, D\] with cu_seqlens_q"),
    (PACKED | keys(2, 50, 2, 64), ValueError, r"k has the shape .* it needs \[T, Hk, D\] with cu_seqlens_k"),
    (PACKED | {"cu_seqlens_q": int_zeros(0)}, ValueError, "cu_seqlens_q is empty"),
    (PACKED | {"cu_seqlens_q": float_ones(3)}, TypeError, "cu_seqlens_q has the dtype fp32"),
    (
        PACKED | {"cu_seqlens_k": int_zeros(4)},
        ValueError,
        r"cu_seqlens_k has the shape \[4\]; it needs \[3\] for the 2 seq",
    ),
    (PACKED | {"seq_lens_k": int_zeros(3)}, ValueError, r"seq_lens_k .* it needs \[2\] to match cu_seqlens_q"),
    (PACKED | {"mask": zeros(1, dtype=bool)}, ValueError, "mask was given with cu_seqlens_q"),
]
OTHER_ERRORS = [
    (append_kv, {"v": zeros(3, 2, 32)}, ValueError, r"v has the shape \[3, 2, 32\]; it needs \[3, 2, 64\]"),
    (append_kv, {"slots": int_zeros(2)}, ValueError, "slots has the shape"),
    (append_kv, {"v_scale": float_ones(3, 2)}, ValueError, "v_scale has the shape"),
    (append_kv, {"k_scale": 0.0}, ValueError, "k_scale is 0"),
    (append_kv, {"dynamic_scales": True}, TypeError, "needs an 8-bit or NVFP4 cache"),
    (append_kv, {"dynamic_scales": True, **caches(4, 16, 2, 64, dtype=E4M3)}, TypeError, "k_scale is None"),
    (append_kv, {"k": zeros(3, 2, 64, dtype=E4M3)}, TypeError, "k has the dtype fp8_e4m3"),
    (
        append_kv,
        {"k": zeros(3, 2, 64, dtype=E4M3), "k_scale": 0.5, **caches(4, 16, 2, 64, dtype=E4M3)},
        ValueError,
        "k is quantised already",
    ),
    (plan_decode, {"num_q_heads": 7}, ValueError, "num_q_heads is 7"),
    (plan_decode, {"head_dim": 65}, ValueError, "head_dim is 65"),
    (plan_decode, {"kv_dtype": "int32"}, TypeError, "kv_dtype is 'int32'"),
    (merge_states, {"outs": [], "lses": []}, ValueError, "outs is empty"),
    (merge_states, {"outs": zeros(2, 3, 8), "lses": float_ones(2, 4)}, ValueError, r"lses stack to the shape \[2, 4\]"),
    (merge_states, {"outs": zeros(2, 3, 8), "lses": zeros(2, 3)}, TypeError, "lses has the dtype bf16"),
    (quantize, {"x": zeros(4), "dtype": "bf16"}, TypeError, "dtype is 'bf16'"),
    (quantize, {"x": zeros(4), "axis": 1}, ValueError, "axis is 1"),
    (quantize, {"x": zeros(4), "axis": 0, "scale": 1.0}, ValueError, "give only one"),
    (dequantize, {"x": zeros(4, dtype=np.uint8)}, TypeError, "x is uint8, so kv_format"),
    (dequantize, {"x": zeros(4, dtype=E4M3), "scale": float_ones(3)}, ValueError, "scale has the shape"),
]


@pytest.mark.parametrize(
    ("function", "changes", "error", "message"),
    [(paged_attention, *row) for row in DECODE_ERRORS] + [(attention, *row) for row in ATTENTION_ERRORS] + OTHER_ERRORS,
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(backend, function, changes, error, message):
    with pytest.raises(error, match=message):
        backend.call(function, **VALID.get(function, {}) | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": float_ones(2, 8, 64), **caches(4, 16, 2, 64, dtype=np.float32)}, TypeError, "q has the dtype fp32"),
        ({"k_cache": zeros(4, 16, 2, 68)[..., :64]}, ValueError, "k_cache .* never copied.* multiples of 16"),
        ({"v_cache": zeros(4, 16, 2, 72)[..., 1:65]}, ValueError, "v_cache starts 2 bytes past"),
        ({"v_cache": zeros(4, 16, 2, 128)[..., ::2]}, ValueError, "v_cache .* dense last axis"),
        ({"k_scale": float_ones(1, 1, 2, 64)}, ValueError, "k_scale has 64 values along its last axis"),
    ],
)
def test_what_only_a_kernel_cannot_take(device, changes, error, message):
    with pytest.raises(error, match=message):
        device.call(paged_attention, **DECODE | changes)


def test_fp32_attention_is_for_the_cpu_alone(device):
    with pytest.raises(TypeError, match="q has the dtype fp32"):
        device.call(attention, **{name: x.astype(np.float32) for name, x in BATCHED.items()})


def test_a_cpu_array_among_device_arrays(device):
    arrays = {name: device.put(x) for name, x in DECODE.items()}
    with pytest.raises(ValueError, match="seq_lens is on the CPU and q is on GPU"):
        paged_attention(**arrays | {"seq_lens": int_zeros(2)})


def test_arrays_choose_the_device_and_the_current_one_stays():
    here, there = Emulated("sm_90a"), Emulated("gfx942")
    there.call(paged_attention, **DECODE)
    assert there.gpu.launched[-1][1] == there.gpu.index
    assert EmulatedGpu.current.index == 0
    with pytest.raises(ValueError, match=f"v_cache is on GPU {here.gpu.index} and q is on GPU {there.gpu.index}"):
        there.call(paged_attention, **DECODE | {"v_cache": here.put(DECODE["v_cache"])})
    with pytest.raises(ValueError, match=f"k is on GPU {here.gpu.index} and q is on GPU {there.gpu.index}"):
        there.call(attention, **BATCHED | {"k": here.put(BATCHED["k"])})
