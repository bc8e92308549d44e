"""What the host can see is refused by name, before anything is launched or written."""

import numpy as np
import pytest

from rtc_attn import append_kv, dequantize, merge_states, paged_attention, plan_decode, quantize
from tests.backends import Emulated
from tests.emulator import EmulatedGpu
from tests.oracle import BF16, E4M3, FP16


def zeros(*shape, dtype=BF16):
    return np.zeros(shape, dtype)


def ints(*shape):
    return zeros(*shape, dtype=np.int32)


def floats(*shape):
    return np.ones(shape, np.float32)


def caches(*shape, dtype=BF16):
    return {"k_cache": zeros(*shape, dtype=dtype), "v_cache": zeros(*shape, dtype=dtype)}


DECODE = {"q": zeros(2, 8, 64), **caches(4, 16, 2, 64), "block_table": ints(2, 3), "seq_lens": ints(2)}
APPEND = {"k": zeros(3, 2, 64), "v": zeros(3, 2, 64), **caches(4, 16, 2, 64), "slots": ints(3)}
PLAN = {"seq_lens": ints(2), "num_q_heads": 8, "num_kv_heads": 2, "head_dim": 64, "kv_dtype": "bf16"}
VALID = {paged_attention: DECODE, append_kv: APPEND, plan_decode: PLAN}

DECODE_ERRORS = [
    ({"q": None}, TypeError, "q is None"),
    ({"q": [[1.0]]}, TypeError, "q is a list"),
    ({"q": zeros(8, 64)}, ValueError, r"q has the shape \[8, 64\]; it needs \[B, Hq, D\] or"),
    ({"q": ints(2, 8, 64)}, TypeError, "q has the dtype int32"),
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
    ({"block_table": ints(3, 3)}, ValueError, "block_table has the shape .* to match seq_lens"),
    ({"block_table": floats(2, 3)}, TypeError, "block_table has the dtype fp32; it needs int32 or int64"),
    ({"block_table": [[0, 1], [2]]}, ValueError, "block_table is a list that is not a rectangle"),
    ({"seq_lens": ints(3)}, ValueError, r"seq_lens has the shape \[3\]; it needs \[2\]"),
    ({"seq_lens": [1.5, 2]}, TypeError, "seq_lens is a list of float64"),
    ({"seq_lens": 4}, TypeError, "seq_lens is 4"),
    ({"kv_starts": ints(1)}, ValueError, "kv_starts has the shape"),
    ({"cu_seqlens_q": ints(2)}, ValueError, r"cu_seqlens_q has the shape \[2\]; it needs \[3\]"),
    ({"cu_seqlens_q": ints(3), "bias": floats(1)}, ValueError, "bias was given with cu_seqlens_q"),
    ({"window": 128}, TypeError, r"window is 128; it needs a pair"),
    ({"window": (-2, 0)}, ValueError, "window is -2"),
    ({"chunk": 0}, ValueError, "chunk is 0"),
    ({"causal": "no"}, TypeError, "causal is 'no'"),
    ({"scale": float("nan")}, ValueError, "scale is nan"),
    ({"scale": floats(1)}, TypeError, "scale is a .*; it needs a number"),
    ({"softcap": -1}, ValueError, "softcap is -1"),
    ({"k_scale": floats(3)}, ValueError, r"k_scale has the shape \[3\]"),
    ({"k_scale": floats(4, 16, 2)}, ValueError, "k_scale .* the 4 axes of k_cache"),
    ({"k_scale": True}, TypeError, "k_scale is a bool"),
    ({"v_scale": zeros(1)}, TypeError, "v_scale has the dtype bf16; it needs fp32"),
    ({"sinks": floats(2)}, ValueError, r"sinks has the shape \[2\]; it needs \[8\]"),
    ({"alibi_slopes": ints(8)}, TypeError, "alibi_slopes has the dtype int32"),
    ({"bias": floats(3, 1, 1, 48)}, ValueError, "bias has the shape .* broadcast"),
    ({"tree_mask": zeros(2, 2, dtype=bool)}, ValueError, r"tree_mask has the shape \[2, 2\]"),
    ({"tree_mask": ints(1, 1)}, TypeError, "tree_mask has the dtype int32; it needs bool"),
    ({"out": zeros(2, 8, 32)}, ValueError, "out has the shape"),
    ({"out": zeros(2, 8, 64), "out_dtype": "fp16"}, TypeError, "out has the dtype bf16, but out_dtype is fp16"),
    ({"out": np.broadcast_to(zeros(64), (2, 8, 64))}, ValueError, "out is broadcast"),
    ({"out_dtype": "fp7"}, TypeError, "out_dtype is 'fp7'"),
    ({"out_scale": 0}, ValueError, "out_scale is 0"),
    ({"out_scale": floats(2)}, ValueError, "out_scale .* one value"),
    ({"num_splits": -1}, ValueError, "num_splits is -1"),
    ({"max_seqlen_k": 1.5}, TypeError, "max_seqlen_k is 1.5"),
    ({"plan": ints(3, 2)}, TypeError, "plan is a"),
    ({"mask": None}, TypeError, "mask"),
]
OTHER_ERRORS = [
    (append_kv, {"v": zeros(3, 2, 32)}, ValueError, r"v has the shape \[3, 2, 32\]; it needs \[3, 2, 64\]"),
    (append_kv, {"slots": ints(2)}, ValueError, "slots has the shape"),
    (append_kv, {"v_scale": floats(3, 2)}, ValueError, "v_scale has the shape"),
    (append_kv, {"k_scale": 0.0}, ValueError, "k_scale is 0"),
    (append_kv, {"dynamic_scales": True}, TypeError, "needs an 8-bit cache"),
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
    (merge_states, {"outs": zeros(2, 3, 8), "lses": floats(2, 4)}, ValueError, r"lses stack to the shape \[2, 4\]"),
    (merge_states, {"outs": zeros(2, 3, 8), "lses": zeros(2, 3)}, TypeError, "lses has the dtype bf16"),
    (quantize, {"x": zeros(4), "dtype": "bf16"}, TypeError, "dtype is 'bf16'"),
    (quantize, {"x": zeros(4), "axis": 1}, ValueError, "axis is 1"),
    (quantize, {"x": zeros(4), "axis": 0, "scale": 1.0}, ValueError, "give only one"),
    (dequantize, {"x": zeros(4, dtype=np.uint8)}, TypeError, "x is uint8, so kv_format"),
    (dequantize, {"x": zeros(4, dtype=E4M3), "scale": floats(3)}, ValueError, "scale has the shape"),
]


@pytest.mark.parametrize(
    ("function", "changes", "error", "message"),
    [(paged_attention, *row) for row in DECODE_ERRORS] + OTHER_ERRORS,
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(backend, function, changes, error, message):
    with pytest.raises(error, match=message):
        backend.call(function, **VALID.get(function, {}) | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": floats(2, 8, 64), **caches(4, 16, 2, 64, dtype=np.float32)}, TypeError, "q has the dtype fp32"),
        ({"k_cache": zeros(4, 16, 2, 68)[..., :64]}, ValueError, "k_cache .* never copied.* multiples of 16"),
        ({"v_cache": zeros(4, 16, 2, 72)[..., 1:65]}, ValueError, "v_cache starts 2 bytes past"),
        ({"v_cache": zeros(4, 16, 2, 128)[..., ::2]}, ValueError, "v_cache .* dense last axis"),
        ({"k_scale": floats(1, 1, 2, 64)}, ValueError, "k_scale has 64 values along its last axis"),
    ],
)
def test_what_only_a_kernel_cannot_take(device, changes, error, message):
    with pytest.raises(error, match=message):
        device.call(paged_attention, **DECODE | changes)


def test_a_cpu_array_among_device_arrays(device):
    arrays = {name: device.put(x) for name, x in DECODE.items()}
    with pytest.raises(ValueError, match="seq_lens is on the CPU and q is on GPU"):
        paged_attention(**arrays | {"seq_lens": ints(2)})


def test_arrays_choose_the_device_and_the_current_one_stays():
    here, there = Emulated("sm_90a"), Emulated("gfx942")
    there.call(paged_attention, **DECODE)
    assert there.gpu.launched[-1][1] == there.gpu.index
    assert EmulatedGpu.current == 0
    with pytest.raises(ValueError, match=f"v_cache is on GPU {here.gpu.index} and q is on GPU {there.gpu.index}"):
        there.call(paged_attention, **DECODE | {"v_cache": here.put(DECODE["v_cache"])})


def test_a_gradient_is_refused():
    torch = pytest.importorskip("torch")
    q, cache = torch.ones(2, 8, 64, requires_grad=True), torch.ones(4, 16, 2, 64)
    with pytest.raises(RuntimeError, match="q requires a gradient"):
        paged_attention(q, cache, cache, [[0], [1]], [3, 4])
    with torch.no_grad():
        assert (paged_attention(q, cache, cache, [[0], [1]], [3, 4]) == 1).all()
