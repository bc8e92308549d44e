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
    """Paddle's FlashMask: attention under the ranges of a `rtc_attn.ColumnMask`.

    Unlike upstream, it takes head sizes up to 512, applies `softmax_scale` even with no mask, and runs across ranks on
    torch.distributed and not on NVSHMEM.

    Notation:
        B: sequences in the batch.
        Hq, Hk: query heads and KV heads.
        Sq, Sk: the size of the token axis of the queries, and of the keys.
        D, Dv: the head size of the queries and keys, and of the values.
        LSE: the natural log of a softmax's denominator.
        Hm: mask heads, which is 1, Hk or Hq.
        W: the mask's entries per key.

    Args:
        query, key, value: [B, Sq, Hq, D], [B, Sk, Hk, D] and [B, Sk, Hk, Dv], fp16 or bf16.
        startend_row_indices, block_mask: the `ranges` [B, Hm, Sk, W] and the `block_mask` that
            `help(rtc_attn.ColumnMask)` explains. W is 1 or 2 if `causal`, and otherwise 2 or 4.
        window_size: (left, right), or one integer for both. It needs Sq = Sk and no `startend_row_indices`.
        softmax_scale: D ** -0.5 by default.
        dropout, return_seed_offset, fixed_seed_offset, rng_name, name: must keep their defaults.
        training, unique_id: are not read.
        rank, nranks, group: with several ranks, each passes its own queries and its shard of the keys and values. Its
            mask covers all shards, and the m-th block of Sk columns belongs to rank (rank + 1 + m) % nranks. `group` is
            a process group of torch.distributed.

    Returns:
        out [B, Sq, Hq, Dv]. With `return_softmax_lse`, the list [out, lse], where the LSE is fp32 [B, Hq, Sq].

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together, or an argument that must keep its default does not.
        RuntimeError: with several ranks, torch.distributed is not initialised or another rank refused its
            arguments.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.paddle import flashmask_attention
        >>> q, k, v = (np.ones((1, 20, heads, 64), np.float16) for heads in (8, 2, 2))
        >>> ends = np.int32([8] * 8 + [20] * 12).reshape(1, 1, 20, 1)  # two documents, of 8 and 12 tokens
        >>> v[:, 8:] = 5
        >>> flashmask_attention(q, k, v, ends, causal=True)[0, 6:10, 0, 0].tolist()  # each sees only its own document
        [1.0, 1.0, 5.0, 5.0]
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
    """The operator under `flashmask_attention`, whose other arguments it shares.

    Unlike upstream, it checks the mask's shape, and the arguments from `block_mask` on have defaults. Paddle 3.3.1 has
    no `unique_id`, and so passes the next two arguments one place earlier. That works too.

    Notation:
        B: sequences in the batch.
        Hq, Hk: query heads and KV heads.
        Sq, Sk: the size of the token axis of the queries, and of the keys.
        D, Dv: the head size of the queries and keys, and of the values.
        LSE: the natural log of a softmax's denominator.
        Hm: mask heads, which is 1, Hk or Hq.
        W: the mask's entries per key.

    Args:
        q, k, v: [B, Sq, Hq, D], [B, Sk, Hk, D] and [B, Sk, Hk, Dv], fp16 or bf16.
        startend_row_indices: integers [B, Hm, Sk, W], where W is 1, 2 or 4, causal or not.

    Returns:
        (out, lse): out is [B, Sq, Hq, Dv], and the LSE is fp32 [B, Hq, Sq].

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together.
        RuntimeError: with several ranks, torch.distributed is not initialised or another rank refused its
            arguments.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.paddle import flashmask_attention_v2
        >>> q, k, v = (np.ones((1, 20, heads, 64), np.float16) for heads in (8, 2, 2))
        >>> ends = np.int32([8] * 8 + [20] * 12).reshape(1, 1, 20, 1)  # two documents, of 8 and 12 tokens
        >>> [x.shape for x in flashmask_attention_v2(q, k, v, ends, is_causal=True)]
        [(1, 20, 8, 64), (1, 8, 20)]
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
    """Stand in for the id of Paddle's NVSHMEM session. Ranks meet through torch.distributed, so no call reads it.

    Returns:
        128 zero bytes in a NumPy array, as in a build of Paddle without NVSHMEM.

    Raises:
        Nothing.

    Example:
        >>> from rtc_attn.compat.paddle import flashmask_get_unique_id
        >>> flashmask_get_unique_id().shape
        (128,)
    """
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
    """Paddle's fused cache write and attention: `rtc_attn.block_attention` with Paddle's conventions.

    The arguments not listed here have upstream's meaning. Unlike upstream, it takes all sizes of
    `rtc_attn.paged_attention`, always applies `mask`, and fits dynamic cache scales to each prompt alone.

    Notation:
        B: sequences in the batch.
        T: tokens of all sequences together.
        Hq, Hk: query heads and KV heads.
        D: the head size.
        pages: pages in the cache.
        block_size: tokens per page.
        max_pages: the width of the block table.

    Args:
        qkv: [T, (Hq + 2 Hk) * D]; fp16, bf16 or int32. A floating-point qkv is updated in place: `qkv_bias` is added to
            it, and `rope_emb` rotates the rows of prompts.
        key_cache, value_cache: [pages, Hk, block_size, D], 16-bit or uint8. They are written in place.
        seq_lens_encoder: integers [B] or [B, 1]. The length of each prompt, or 0 for a sequence that decodes.
        seq_lens_decoder: likewise. The cached tokens of each sequence that decodes, or 0 for a prompt.
        cu_seqlens_q: integers [B + 1], where each sequence starts in qkv.
        block_tables: integers [B, max_pages], the pages of each sequence.
        seq_lens_this_time, padding_offsets, cum_offsets, cu_seqlens_k, max_seq_len, max_dec_len_this_time: are not
            read. `cu_seqlens_q` alone says which sequence a row belongs to.
        max_enc_len_this_time: 0 says that the step has only decodes, which is faster. It is never computed, and is read
            only if it is a number or an array on the host.

    Returns:
        (out, qkv, key_cache, value_cache), where out is [T, Hq * D] and the others are the arguments themselves.

    Raises:
        TypeError: an argument has the wrong type or dtype, or a uint8 cache lacks one of its four scales.
        ValueError: shapes or options do not fit together. A length or a page out of range raises it only on the CPU or
            with RTC_ATTN_CHECK=1, and otherwise gives NaN for that sequence.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.paddle import block_multihead_attention
        >>> qkv = np.ones((6, (8 + 2 * 2) * 64), np.float16)  # a prompt of 5 tokens, and a decode after 9
        >>> key_cache, value_cache = np.zeros((2, 2, 2, 64, 64), np.float16)
        >>> out, *_ = block_multihead_attention(
        ...     qkv, key_cache, value_cache, seq_lens_encoder=[5, 0], seq_lens_decoder=[0, 9],
        ...     seq_lens_this_time=None, padding_offsets=None, cum_offsets=None,
        ...     cu_seqlens_q=[0, 5, 6], cu_seqlens_k=None, block_tables=[[0], [1]],
        ... )
        >>> out.shape
        (6, 512)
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
    """Find the two maximum lengths that Paddle's `block_multihead_attention` takes.

    As upstream, it synchronises with the GPU if the lengths are there.

    Notation:
        B: sequences in the batch.

    Args:
        seq_lens_encoder, seq_lens_decoder: integers [B]. The lengths of the prompts, and the cached lengths.
        batch_size: an array whose first axis has the size B, as upstream takes it, or the number B.

    Returns:
        (max_enc_len_this_time, max_dec_len_this_time), each int32 [1] on the host. They are Paddle tensors if
        `seq_lens_encoder` is one, and otherwise NumPy arrays.

    Raises:
        TypeError: the lengths are not integers.
        ValueError: there are fewer than B lengths.
        RuntimeError: the lengths are on a GPU, and a graph is being captured.

    Example:
        >>> from rtc_attn.compat.paddle import blha_get_max_len
        >>> [x.tolist() for x in blha_get_max_len([5, 0], [0, 9], batch_size=2)]
        [[5], [9]]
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
