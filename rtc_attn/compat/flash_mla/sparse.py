"""The checks of FlashMLA's sparse decode and sparse prefill."""

from dataclasses import replace
from typing import Any

from rtc_attn.compat.flash_attn.forward import heads_first_lse
from rtc_attn.compat.flash_mla.dense import Names, check_softmax_scale, check_v_dim
from rtc_attn.compat.scalars import flag, scalar
from rtc_attn.core.arguments import Arguments, check_integer, check_number, check_shape
from rtc_attn.core.dtypes import INDICES, Dtype
from rtc_attn.core.formats import PACKED_ROW_BYTES, PACKED_V_DIM
from rtc_attn.core.views import View
from rtc_attn.ops.mla.checks import check_sparse_mla_attention
from rtc_attn.ops.mla.launch import launch_mla
from rtc_attn.ops.mla.problem import Mla
from rtc_attn.ops.mla.reference import reference_mla
from rtc_attn.runtime.operation import Operation

_FORMAT_OF_HEAD_DIM = {576: "flashmla_656", 512: "flashmla_584"}
_OUR_NAMES = {
    "k_cache": "kv_cache",
    "kcache": "kv_cache",
    "kv": "kv_cache",
    "attn_sink": "sinks",
    "topk_length": "topk_lens",
    "extra_k_cache": "extra_kv_cache",
    "extra_indices_in_kvcache": "extra_indices",
    "extra_topk_length": "extra_topk_lens",
}


def sparse_decode(
    arrays: dict[str, Any], names: Names, v_dim: object, softmax_scale: object, causal: object
) -> tuple[Any, Any]:
    """(out, lse)."""
    if flag(names.causal, causal):
        raise ValueError(f"{names.causal} is True and indices is given; sparse attention needs {names.causal}=False")
    options = {"v_dim": scalar(names.v_dim, v_dim), "softmax_scale": scalar("softmax_scale", softmax_scale)}
    results = _DECODE(arrays, {"names": names, **options})
    return results["out"], results["lse"]


def _check_decode(args: Arguments, names: Names, v_dim: object, softmax_scale: object) -> Mla[View]:
    if check_integer(names.v_dim, v_dim, 1) != PACKED_V_DIM:
        raise ValueError(f"{names.v_dim} is {v_dim}; sparse decode needs {PACKED_V_DIM}")
    q = args.array("q", args.floats, "[B, Sq, Hq, D]")
    kv_format = _FORMAT_OF_HEAD_DIM.get(q.shape[3])
    if kv_format is None:
        raise ValueError(f"q has a head size of {q.shape[3]}; sparse decode needs 576 or 512")

    _check_pool(args, names.cache, "indices", q, PACKED_ROW_BYTES[kv_format])
    if any(name.startswith("extra_") for name in args.given):
        _check_pool(args, "extra_k_cache", "extra_indices_in_kvcache", q, PACKED_ROW_BYTES[kv_format])
    args.rename(_OUR_NAMES)
    scale = check_softmax_scale(softmax_scale, q.shape[3])
    problem = check_sparse_mla_attention(
        args, v_dim=PACKED_V_DIM, kv_format=kv_format, is_batched=True, scale=scale, bare_lse=True
    )
    return replace(problem, lse=heads_first_lse(args, q))


def _check_pool(args: Arguments, cache_name: str, indices_name: str, q: View, row_bytes: int) -> None:
    cache = args.array(cache_name, (Dtype.fp8_e4m3, Dtype.int8, Dtype.uint8), f"[pages, P, 1, {row_bytes}]")
    check_shape(cache, (*cache.shape[:2], 1, row_bytes), f"for a head size of {q.shape[3]} in q")
    args.array(indices_name, INDICES, "[B, Sq, topk]")


def _check_prefill(args: Arguments, sm_scale: object, d_v: object) -> Mla[View]:
    q = args.array("q", args.floats, "[Sq, Hq, D]")
    kv = args.array("kv", [q.dtype], "[Skv, 1, D]")  # which is a cache with pages of one slot
    check_shape(kv, (kv.shape[0], 1, q.shape[2]), "with one head of the size that q has")
    indices = args.array("indices", INDICES, "[Sq, 1, topk]")
    check_shape(indices, (q.shape[0], 1, indices.shape[2]), "to match q and the one head of kv")
    args.given["indices"] = indices.transposed(1, 0, 2).layer(0)
    args.rename(_OUR_NAMES)
    v_dim, scale = check_v_dim("d_v", d_v, kv), check_number("sm_scale", sm_scale)
    return check_sparse_mla_attention(
        args, v_dim=v_dim, scale=scale, return_lse=True, return_max_logits=True, bare_lse=True
    )


_DECODE = Operation(
    _check_decode,
    launch_mla,
    reference_mla,
    index_lists=("indices", "topk_length", "extra_indices_in_kvcache", "extra_topk_length"),
    float_lists=("attn_sink",),
)
SPARSE_PREFILL = _DECODE.with_check(_check_prefill)
