"""PyTorch's flash attention operators, with their schemas, on our kernels.

The results have the strides and dtypes that PyTorch's meta functions promise, since compiled graphs rely on them. The
GPU's operators start the causal rule at the bottom right, as we do. The CPU's start it at the top left.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rtc_attn.compat.sdpa.operation import TOP_LEFT, mask_keywords
from rtc_attn.ops.attention.api import attention, paged_attention
from rtc_attn.ops.attention.backward.api import attention_backward


def _flash_forward_into(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Tensors are [B, S, H, D] or varlen [T, H, D], and the LSE is [B, H, S] or [H, T]. `rng_state` is our own."""
    if return_debug_mask:
        raise ValueError("return_debug_mask is True; rtc_attn never stores the softmax weights, so it needs False")
    if alibi_slopes is not None:
        raise ValueError("alibi_slopes was given, which this operator's backward pass lacks; use rtc_attn.attention")
    keywords = _rules(is_causal, scale, window_size_left, window_size_right)
    keywords |= {"cu_seqlens_q": cum_seq_q, "out": out, "return_lse": True, "num_splits": num_splits}
    if cum_seq_q is not None:
        keywords |= {"max_seqlen_q": max_q, "max_seqlen_k": max_k}
    if block_table is None:
        keywords |= _dropout(dropout_p, rng_state)
        _, lse = attention(query, key, value, cu_seqlens_k=cum_seq_k, seq_lens_k=seqused_k, **keywords)
    elif dropout_p or seqused_k is None:
        raise ValueError("block_table was given; it needs seqused_k, and a dropout_p of 0")
    else:
        _, lse = paged_attention(query, key, value, block_table, seqused_k, **keywords)
    return lse.mT.contiguous()


def _flash_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    *flags: bool,
    **keywords: Any,
) -> tuple[Tensor, ...]:
    shape, dtype = ((), torch.int64) if torch.version.hip else ((2,), torch.uint64)
    out, rng_state = _result_like(query, value), query.new_empty(shape, dtype=dtype)
    if dropout_p:
        rng_state.view(torch.int64).random_()
    lengths = cum_seq_q, cum_seq_k, max_q, max_k
    lse = _flash_forward_into(out, query, key, value, *lengths, dropout_p, *flags, rng_state=rng_state, **keywords)
    return out, lse, rng_state, rng_state.new_empty(()), query.new_empty(0)


def _flash_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, ...]:
    keywords = _rules(is_causal, scale, window_size_left, window_size_right) | _dropout(dropout_p, rng_state)
    grads = attention_backward(
        grad_out, query, key, value, out, logsumexp.mT, cu_seqlens_q=cum_seq_q, cu_seqlens_k=cum_seq_k, **keywords
    )
    return _laid_like(grads.dq, query), _laid_like(grads.dk, key), _laid_like(grads.dv, value)


def _sdpa_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    """Tensors are [B, H, S, D]."""
    q, k, v = _swapped(query, key, value)
    lengths = None, None, q.shape[1], k.shape[1]
    out, lse, *rest = _flash_forward(q, k, v, *lengths, dropout_p, is_causal, return_debug_mask, scale=scale)
    return out.transpose(1, 2), lse, *lengths, *rest


def _sdpa_backward(
    grad_out: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, *rest: Any, scale: float | None = None
) -> tuple[Tensor, ...]:
    return _swapped(*_flash_backward(*_swapped(grad_out, query, key, value, out), *rest, scale=scale))


def _cpu_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Tensors are [B, H, S, D], and the LSE is [B, H, S]."""
    q, k, v = _swapped(query, key, value)
    keywords = _cpu_rules(q, k, dropout_p, is_causal, attn_mask)
    out, lse = attention(q, k, v, scale=scale, out=_result_like(q, v), return_lse=True, **keywords)
    return out.transpose(1, 2), lse.to(torch.promote_types(q.dtype, lse.dtype)).mT


def _cpu_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    d_out, q, k, v, out = _swapped(grad_out, query, key, value, out)
    keywords = _cpu_rules(q, k, dropout_p, is_causal, attn_mask)
    grads = attention_backward(d_out, q, k, v, out, logsumexp.float().mT, scale=scale, with_d_bias=False, **keywords)
    return _swapped(grads.dq, grads.dk, grads.dv)


def _rules(is_causal: bool, scale: float | None, *window: int | None) -> dict[str, Any]:
    return {"causal": is_causal, "scale": scale, "window": tuple(None if n is None or n < 0 else n for n in window)}


def _cpu_rules(q: Tensor, k: Tensor, dropout_p: float, is_causal: bool, attn_mask: Tensor | None) -> dict[str, Any]:
    if dropout_p:
        raise ValueError(f"dropout_p is {dropout_p}; this operator cannot keep a seed, so it needs 0")
    return mask_keywords(q, k, attn_mask, TOP_LEFT if is_causal else None)


def _dropout(dropout_p: float, rng_state: Tensor | None) -> dict[str, Any]:
    """The first word of the state is our seed."""
    if not dropout_p:
        return {}
    if rng_state is None:
        raise ValueError(f"dropout_p is {dropout_p}; this operator cannot keep a seed, so it needs 0")
    return {"dropout": dropout_p, "seed": rng_state.view(torch.int64).flatten()[:1]}


def _swapped(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.transpose(1, 2) for x in tensors)


def _result_like(query: Tensor, value: Tensor) -> Tensor:
    is_same = query.shape[-1] == value.shape[-1]
    return torch.empty_like(query) if is_same else query.new_empty((*query.shape[:-1], value.shape[-1]))


def _laid_like(gradient: Tensor, x: Tensor) -> Tensor:
    """With the strides of `empty_like(x)`. If x was [B, S, H, D] in memory, the gradient already has them."""
    wanted = torch.empty_like(x)
    return gradient if gradient.stride() == wanted.stride() else wanted.copy_(gradient)


# By dispatch key and by name in `torch.ops.aten`.
OPERATORS: dict[str, dict[str, Callable[..., Any]]] = {
    "CUDA": {
        "_flash_attention_forward": _flash_forward,
        "_flash_attention_forward_no_dropout_inplace": _flash_forward_into,
        "_flash_attention_backward": _flash_backward,
        "_scaled_dot_product_flash_attention": _sdpa_forward,
        "_scaled_dot_product_flash_attention_backward": _sdpa_backward,
    },
    "CPU": {
        "_scaled_dot_product_flash_attention_for_cpu": _cpu_forward,
        "_scaled_dot_product_flash_attention_for_cpu_backward": _cpu_backward,
    },
}
