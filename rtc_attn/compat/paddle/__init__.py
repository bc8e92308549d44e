"""Paddle's attention calls."""

import numbers
from typing import Any

import numpy as np

from rtc_attn.compat.paddle.block import BLOCK_MULTIHEAD_ATTENTION
from rtc_attn.compat.paddle.flash import (
    flash_attention,
    flash_attention_v3_varlen,
    flash_attn_qkvpacked,
    flash_attn_unpadded,
    flash_attn_v3,
    flash_attn_v3_varlen,
    flash_attn_varlen_func,
)
from rtc_attn.compat.paddle.flashmask import ROWS, check_band, run_flashmask
from rtc_attn.compat.paddle_tensors import PaddleTensor, wrap_tensor, wrap_tensors
from rtc_attn.compat.scalars import flag, integer, scalar, scalars
from rtc_attn.runtime.arrays import CPU, LIBRARIES
from rtc_attn.runtime.inputs import INDEX_LIST, read_on_host

__all__ = [
    "blha_get_max_len",
    "block_multihead_attention",
    "flash_attention",
    "flash_attention_v3_varlen",
    "flash_attn_qkvpacked",
    "flash_attn_unpadded",
    "flash_attn_v3",
    "flash_attn_v3_varlen",
    "flash_attn_varlen_func",
    "flashmask_attention",
    "flashmask_attention_v2",
    "flashmask_get_unique_id",
]


def flashmask_attention(
    query: Any,
    key: Any,
    value: Any,
    startend_row_indices: Any = None,
    *,
    dropout: float = 0.0,
    causal: bool = False,
    window_size: int | tuple[int, int] | None = None,
    return_softmax_lse: bool = False,
    return_seed_offset: bool = False,
    fixed_seed_offset: Any = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
    softmax_scale: float | None = None,
    block_mask: Any = None,
    unique_id: Any = None,
    rank: int | None = None,
    nranks: int | None = None,
    group: Any = None,
) -> Any:
    """Attention under the ranges of a `rtc_attn.ColumnMask`. Returns out, or the list [out, lse].

    With several ranks, each passes its own queries and its shard of the keys and values, and a mask over all shards
    whose column block m is that of rank (rank + 1 + m) % nranks. `group` is one of torch.distributed.
    """
    for argument, given, default in (
        ("dropout", dropout, 0.0),
        ("return_seed_offset", return_seed_offset, False),
        ("fixed_seed_offset", fixed_seed_offset, None),
        ("rng_name", rng_name, ""),
        ("name", name, None),
    ):
        if given is not default and (default is None or scalar(argument, given) != default):
            raise ValueError(f"{argument} is {given!r}; FlashMask V2 needs the default, {default!r}")
    causal, returns_lse = flag("causal", causal), flag("return_softmax_lse", return_softmax_lse)
    window = None if window_size is None else check_band(window_size, causal)
    arrays = {"query": query, "key": key, "value": value, ROWS: startend_row_indices, "block_mask": block_mask}
    options = {"softmax_scale": softmax_scale, "causal": causal, "any_form": False, "window": window}
    out, lse = run_flashmask(arrays, rank, nranks, group, **options, return_lse=returns_lse)
    return [out, lse] if returns_lse else out


def flashmask_attention_v2(
    q: Any,
    k: Any,
    v: Any,
    startend_row_indices: Any,
    block_mask: Any = None,
    unique_id: Any = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    rank: int = 0,
    nranks: int = 1,
) -> tuple[Any, Any]:
    """The operator under `flashmask_attention`. It takes every form of the ranges, and returns (out, lse).

    Paddle 3.3.1 has no `unique_id`, and so passes the next two arguments one place earlier. That works too.
    """
    scale: object = softmax_scale
    causal: object = is_causal
    if isinstance(unique_id, (float, int)) or getattr(unique_id, "ndim", None) == 0:
        scale, causal = unique_id, is_causal if softmax_scale is None else softmax_scale
    arrays = {"q": q, "k": k, "v": v, ROWS: startend_row_indices, "block_mask": block_mask}
    return run_flashmask(
        arrays, rank, nranks, None, softmax_scale=scale, causal=flag("is_causal", causal), any_form=True
    )


def flashmask_get_unique_id() -> Any:
    """128 zero bytes, as in a build without NVSHMEM. Ranks meet through torch.distributed, so no call reads it."""
    return np.zeros(128, np.uint8)


def block_multihead_attention(
    qkv: Any,
    key_cache: Any,
    value_cache: Any,
    seq_lens_encoder: Any,
    seq_lens_decoder: Any,
    seq_lens_this_time: Any,
    padding_offsets: Any,
    cum_offsets: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    block_tables: Any,
    pre_key_cache: Any = None,
    pre_value_cache: Any = None,
    cache_k_quant_scales: Any = None,
    cache_v_quant_scales: Any = None,
    cache_k_dequant_scales: Any = None,
    cache_v_dequant_scales: Any = None,
    qkv_out_scale: Any = None,
    qkv_bias: Any = None,
    out_shift: Any = None,
    out_smooth: Any = None,
    max_enc_len_this_time: Any = None,
    max_dec_len_this_time: Any = None,
    rope_emb: Any = None,
    mask: Any = None,
    tgt_mask: Any = None,
    max_seq_len: int = -1,
    block_size: int = 64,
    use_neox_style: bool = False,
    use_dynamic_cachekv_quant: bool = False,
    quant_round_type: int = 1,
    quant_max_bound: float = 127.0,
    quant_min_bound: float = -127.0,
    out_scale: float = -1,
    compute_dtype: str = "default",
    rope_theta: float = 10000.0,
) -> tuple[Any, Any, Any, Any]:
    """`rtc_attn.block_attention` with Paddle's conventions. Returns (out, qkv, key_cache, value_cache).

    `cu_seqlens_q` alone tells whose each row is, so the other arguments that say the same are not read.
    """
    arrays = {
        "qkv": qkv,
        "key_cache": key_cache,
        "value_cache": value_cache,
        "seq_lens_encoder": seq_lens_encoder,
        "seq_lens_decoder": seq_lens_decoder,
        "cu_seqlens_q": cu_seqlens_q,
        "block_tables": block_tables,
        "pre_key_cache": pre_key_cache,
        "pre_value_cache": pre_value_cache,
        "cache_k_quant_scales": cache_k_quant_scales,
        "cache_v_quant_scales": cache_v_quant_scales,
        "cache_k_dequant_scales": cache_k_dequant_scales,
        "cache_v_dequant_scales": cache_v_dequant_scales,
        "qkv_out_scale": qkv_out_scale,
        "qkv_bias": qkv_bias,
        "out_shift": out_shift,
        "out_smooth": out_smooth,
        "rope_emb": rope_emb,
        "mask": mask,
        "tgt_mask": tgt_mask,
    }
    options = {
        "may_prefill": _may_be_positive("max_enc_len_this_time", max_enc_len_this_time),
        "block_size": block_size,
        "use_neox_style": use_neox_style,
        "use_dynamic_cachekv_quant": use_dynamic_cachekv_quant,
        "quant_round_type": quant_round_type,
        "quant_max_bound": quant_max_bound,
        "quant_min_bound": quant_min_bound,
        "out_scale": out_scale,
        "compute_dtype": compute_dtype,
        "rope_theta": rope_theta,
    }
    return BLOCK_MULTIHEAD_ATTENTION(wrap_tensors(arrays), scalars(options))["out"], qkv, key_cache, value_cache


def blha_get_max_len(seq_lens_encoder: Any, seq_lens_decoder: Any, batch_size: Any) -> tuple[Any, Any]:
    """The longest prompt and the longest cached length, as int32 [1] on the host. It waits, as upstream does.

    They are Paddle tensors if `seq_lens_encoder` is one, and otherwise NumPy arrays.
    `batch_size` is an array whose first size is B, as upstream has it, or that number.
    """
    count = integer("batch_size", next(iter(getattr(batch_size, "shape", ())), batch_size), 0)
    is_paddle = isinstance(wrap_tensor("seq_lens_encoder", seq_lens_encoder), PaddleTensor)

    def largest(name: str, array: Any) -> Any:
        lengths = _integers(name, read_on_host(name, wrap_tensor(name, array), list_type=INDEX_LIST))
        if lengths.size < count:
            raise ValueError(f"{name} has {lengths.size} lengths; it needs the {count} of batch_size")
        top = np.array([lengths[:count].max(initial=0)], np.int32)
        return LIBRARIES[PaddleTensor].upload(top, CPU).tensor if is_paddle else top

    return largest("seq_lens_encoder", seq_lens_encoder), largest("seq_lens_decoder", seq_lens_decoder)


def _integers(name: str, values: Any) -> Any:
    if values.dtype.kind != "i":
        raise TypeError(f"{name} has the dtype {values.dtype}; it needs int32 or int64")
    return values.ravel()


def _may_be_positive(name: str, value: Any) -> bool:
    """An array on a GPU counts as unknown, since reading it would wait."""
    if value is None or isinstance(value, numbers.Number):
        return value is None or integer(name, value, 0) > 0
    values = read_on_host(name, wrap_tensor(name, value), waits=False)
    return values is None or bool(_integers(name, values).any())
