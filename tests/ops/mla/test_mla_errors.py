"""What the host can see of a bad MLA call is refused by name, before anything is launched or written."""

import numpy as np
import pytest

from rtc_attn import mla_attention, sparse_mla_attention
from tests.support.arrays import float_ones, int_zeros, zeros
from tests.support.backends import Emulated, Reference
from tests.support.oracle import E4M3, FP16, INT8


def raw(*shape):
    return zeros(*shape, dtype=np.uint8)


def packed(kv_format, *shape):
    return {"kv_cache": raw(*shape), "kv_format": kv_format}


NOPE, ROPE = zeros(2, 8, 512), zeros(2, 8, 64)
LATENTS, ROPES = zeros(4, 16, 512), zeros(4, 16, 64)
BOTH = {"q": zeros(2, 8, 576), "kv_cache": zeros(4, 16, 576), "scale": 0.1}
VALID = {
    mla_attention: BOTH | {"block_table": int_zeros(2, 3), "seq_lens": int_zeros(2)},
    sparse_mla_attention: BOTH | {"indices": int_zeros(2, 5)},
}
FLASHMLA = packed("flashmla_656", 4, 16, 656)

SHARED_ERRORS = [
    ({"scale": None}, TypeError, "scale is a NoneType; it needs a number"),
    ({"v_scale": 1.0}, TypeError, "v_scale"),
    ({"q": None}, TypeError, "q is None"),
    ({"q": (NOPE, None)}, TypeError, r"q\[1\] is None"),
    ({"q": (NOPE, ROPE, ROPE)}, ValueError, "q is a tuple of 3; a pair needs 2"),
    ({"q": NOPE}, ValueError, r"q has the shape \[2, 8, 512\]; it needs \[2, 8, 576\]"),
    ({"q": (ROPE, NOPE)}, ValueError, r"q\[0\] has the shape \[2, 8, 64\]; it needs \[2, 8, 512\]"),
    ({"q": (NOPE, ROPE[:, :4])}, ValueError, r"q\[1\] has the shape \[2, 4, 64\]; it needs \[2, 8, 64\]"),
    ({"q": (NOPE, ROPE.astype(FP16))}, TypeError, r"q\[1\] has the dtype fp16 and q\[0\] has bf16"),
    ({"q": zeros(2, 8, 576, dtype=FP16)}, TypeError, "kv_cache has the dtype bf16 and q has fp16"),
    ({"q": int_zeros(2, 8, 576)}, TypeError, "q has the dtype int32"),
    ({"q": zeros(2, 0, 576)}, ValueError, "q has 0 heads"),
    ({"q": zeros(2, 8, 520, dtype=E4M3), "kv_cache": zeros(4, 16, 520)}, ValueError, "rope width of q is 8; .* of 16"),
    ({"kv_cache": zeros(64, 576)}, ValueError, r"kv_cache has the shape \[64, 576\]; it needs \[pages, block_size, W"),
    ({"kv_cache": zeros(4, 0, 576)}, ValueError, "kv_cache has the shape .* only its number of pages may be 0"),
    ({"kv_cache": zeros(4, 16, 256)}, ValueError, "v_dim is 512; it needs to be at most the width of kv_cache, 256"),
    ({"kv_cache": zeros(4, 16, 1096)}, ValueError, "the rope width of kv_cache is 584; .* up to 576"),
    ({"kv_cache": zeros(4, 16, 520, dtype=INT8)}, ValueError, "the rope width of kv_cache is 8; int8 needs .* of 16"),
    ({"kv_cache": (LATENTS, ROPES[:3])}, ValueError, r"kv_cache\[1\] has the shape \[3, 16, 64\]; it needs \[4, 16,"),
    ({"kv_cache": (ROPES, LATENTS)}, ValueError, r"kv_cache\[0\] has a width of 64; .* v_dim, 512"),
    ({"kv_cache": (LATENTS, ROPES.astype(FP16))}, TypeError, r"kv_cache\[1\] has the dtype fp16 and q has bf16"),
    ({"kv_cache": (raw(4, 16, 512), ROPES)}, TypeError, r"kv_cache\[0\] is uint8, so kv_format needs"),
    ({"kv_cache": (LATENTS, ROPES), "kv_format": "fp8_e4m3"}, ValueError, r"kv_format is .* kv_cache\[0\] is bf16"),
    ({"v_dim": 0}, ValueError, "v_dim is 0"),
    ({"v_dim": 100}, ValueError, "v_dim, the latent width of kv_cache, is 100"),
    ({"v_dim": 576}, ValueError, "v_dim, the latent width of kv_cache, is 576; .* up to 512"),
    ({"kv_format": "flashmla"}, ValueError, "kv_format is 'flashmla'; it needs .*flashmla_656"),
    ({"kv_format": "flashmla_656"}, TypeError, "kv_cache has the dtype bf16; it needs uint8, int8 or fp8_e4m3"),
    (packed("ascend_656", 4, 16, 576), ValueError, "kv_cache has rows of 576 bytes .* needs 656"),
    (packed("flashmla_584", 4, 16, 2, 584), ValueError, "kv_cache has 2 heads .* needs 1 head"),
    (FLASHMLA | {"kv_cache": raw(4, 16, 1312)[..., ::2]}, ValueError, "kv_cache .* stride of 2; .* adjacent"),
    ({"kv_format": "flashmla_584", "kv_cache": raw(4, 16, 592)[..., :584]}, ValueError, "592 bytes from slot to slot"),
    (FLASHMLA | {"kv_cache": (LATENTS, ROPES)}, ValueError, "kv_cache is a pair; .* one array of packed rows"),
    (FLASHMLA | {"v_dim": 448}, ValueError, "v_dim is 448; kv_format 'flashmla_656' needs 512"),
    (FLASHMLA | {"k_scale": (1.0, 2.0)}, ValueError, "k_scale is a pair; the packed rows"),
    (FLASHMLA | {"k_scale": float_ones(4, 16, 1)}, ValueError, r"k_scale has the shape \[4, 16, 1\]; the packed rows"),
    (
        FLASHMLA | {"k_scale": float_ones(1, 1, 576)},
        ValueError,
        r"k_scale has the shape \[1, 1, 576\]; the packed rows",
    ),
    ({"k_scale": float_ones(1, 1, 512)}, ValueError, "k_scale has the shape .* needs to be 1 or 576"),
    ({"k_scale": (None, float_ones(1, 1, 576))}, ValueError, r"k_scale\[1\] .* broadcast to \[4, 16, 64\]"),
    ({"k_scale": float_ones(4, 16, 1, 1)}, ValueError, "k_scale has the shape .* the 3 axes of kv_cache"),
    ({"q_scale": (zeros(1), None)}, TypeError, r"q_scale\[0\] has the dtype bf16; it needs fp32"),
    ({"q_scale": (1.0, float("inf"))}, ValueError, r"q_scale\[1\] is inf"),
    ({"sinks": float_ones(7)}, ValueError, r"sinks has the shape \[7\]; it needs \[8\]"),
    ({"softcap": -1.0}, ValueError, "softcap is -1.0"),
    ({"out": zeros(2, 8, 576)}, ValueError, r"out has the shape \[2, 8, 576\]; it needs \[2, 8, 512\]"),
]
DENSE_ERRORS = [
    ({"kv_cache": zeros(4, 16, 3, 576)}, ValueError, "q has 8 heads; it needs a multiple of the 3 heads of kv_cache"),
    ({"seq_lens": int_zeros(3)}, ValueError, r"seq_lens has the shape \[3\]; it needs \[2\] to match q"),
    ({"block_table": int_zeros(3, 3)}, ValueError, r"block_table has the shape \[3, 3\]; it needs \[2, 3\]"),
    ({"cu_seqlens_q": int_zeros(3), "bias": float_ones(9)}, ValueError, "bias was given with cu_seqlens_q"),
    ({"window": 128}, TypeError, "window is 128; it needs a pair"),
    ({"plan": 3}, TypeError, "plan is a int"),
]
SPARSE_ERRORS = [
    ({"q": zeros(2, 1, 8, 576)}, ValueError, r"q has the shape .* it needs \[T, Hq, D\]"),
    ({"kv_cache": zeros(4, 16, 2, 576)}, ValueError, "kv_cache has 2 heads; sparse attention needs 1"),
    ({"indices": int_zeros(3, 5)}, ValueError, r"indices has the shape \[3, 5\]; it needs \[2, 5\] to match q"),
    ({"indices": int_zeros(2, 1, 5)}, ValueError, r"indices has the shape .* it needs \[T, topk\]"),
    ({"indices": float_ones(2, 5)}, TypeError, "indices has the dtype fp32"),
    ({"topk_lens": int_zeros(1)}, ValueError, r"topk_lens has the shape \[1\]; it needs \[2\]"),
    ({"cu_seqlens_q": int_zeros(2)}, ValueError, "cu_seqlens_q was given without block_table"),
    ({"block_table": int_zeros(1, 3)}, ValueError, r"block_table has the shape \[1, 3\]; it needs \[2, 3\] with a row"),
    (
        {"block_table": int_zeros(1, 3), "cu_seqlens_q": int_zeros(3)},
        ValueError,
        r"cu_seqlens_q .* 1 sequences of block_table",
    ),
    ({"causal": True}, TypeError, "causal"),
]


def by_message(value):
    return value if isinstance(value, str) else ""


@pytest.mark.parametrize(
    ("function", "changes", "error", "message"),
    [(mla_attention, *row) for row in SHARED_ERRORS + DENSE_ERRORS]
    + [(sparse_mla_attention, *row) for row in SHARED_ERRORS + SPARSE_ERRORS],
    ids=by_message,
)
def test_bad_arguments(function, changes, error, message):
    for backend in (Reference(), Emulated("sm_90a")):
        with pytest.raises(error, match=message):
            backend.call(function, **VALID[function] | changes)


@pytest.mark.parametrize("function", VALID)
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": float_ones(2, 8, 576), "kv_cache": float_ones(4, 16, 576)}, TypeError, "q has the dtype fp32"),
        ({"k_scale": float_ones(1, 16, 576)}, ValueError, "k_scale varies along the channels and also along the pages"),
        ({"k_scale": (None, float_ones(4, 1, 64))}, ValueError, r"k_scale\[1\] varies along the channels"),
        ({"kv_cache": zeros(4, 16, 580)[..., :576]}, ValueError, "kv_cache .* never copied"),
        ({"kv_cache": (LATENTS, zeros(4, 16, 72)[..., 1:65])}, ValueError, r"kv_cache\[1\] .* never copied"),
        ({"kv_cache": zeros(4, 16, 1152)[..., ::2]}, ValueError, "kv_cache .* never copied"),
        (FLASHMLA | {"kv_cache": raw(4, 16, 660)[..., :656]}, ValueError, "kv_cache .* never copied"),
    ],
    ids=by_message,
)
def test_what_only_a_kernel_cannot_take(device, function, changes, error, message):
    with pytest.raises(error, match=message):
        device.call(function, **VALID[function] | changes)


def test_a_member_of_a_pair_on_another_device():
    here, there = Emulated("sm_90a"), Emulated("gfx942")
    with pytest.raises(ValueError, match=rf"kv_cache\[1\] is on GPU {here.gpu.index} and q is on GPU"):
        there.call(mla_attention, **VALID[mla_attention] | {"kv_cache": (LATENTS, here.put(ROPES))})
