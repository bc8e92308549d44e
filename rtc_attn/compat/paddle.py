"""Paddle's attention calls."""

from __future__ import annotations

from typing import Any

from rtc_attn.compat.flash_forward import forward, longest
from rtc_attn.ops.operation import hashable

__all__ = ["flash_attention_v3_varlen", "flash_attn_varlen_func"]


def flash_attn_varlen_func(
    query: Any,
    key: Any,
    value: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Any = None,
    seqused_k: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Any = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Any:
    """`compat.flash_attn.flash_attn_varlen_func` under Paddle's names. It always returns (out, lse)."""
    arrays = {
        "query": query,
        "key": key,
        "value": value,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "seqused_q": seqused_q,
        "seqused_k": seqused_k,
        "qv": qv,
        "q_descale": q_descale,
        "k_descale": k_descale,
        "v_descale": v_descale,
    }
    return forward(
        arrays,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=hashable(window_size),
        softcap=softcap,
        num_splits=num_splits,
        pack_gqa=pack_gqa,
        sm_margin=sm_margin,
        return_lse=True,
        longest_q=longest("max_seqlen_q", max_seqlen_q),
        longest_k=longest("max_seqlen_k", max_seqlen_k),
    )


flash_attention_v3_varlen = flash_attn_varlen_func
