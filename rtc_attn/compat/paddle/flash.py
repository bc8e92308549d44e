"""Paddle's forms of FlashAttention: the calls of `paddle.nn.functional`, and the operators of version 3 under them."""

from typing import Any

from rtc_attn.compat.flash_attn.forward import check_forward, check_no_dropout, forward_with, longest, run_forward
from rtc_attn.compat.flash_attn.misuse import refuses_version_2
from rtc_attn.compat.paddle_tensors import wrap_tensors
from rtc_attn.compat.scalars import flag, scalar
from rtc_attn.core.arguments import Arguments, check_number
from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.views import View
from rtc_attn.ops.attention.problem import Attention

_NAMES = ("query", "key", "value")


def flash_attention(
    query: Any,
    key: Any,
    value: Any,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    *,
    fixed_seed_offset: Any = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
    softmax_scale: float | None = None,
) -> tuple[Any, None]:
    """Paddle's FlashAttention over a batch of sequences.

    Unlike upstream, it has no dropout. It takes Paddle tensors, and other libraries' arrays too.

    Notation:
        B: sequences in the batch.
        Hq, Hk: query heads and KV heads.
        Sq, Sk: the size of the token axis of the queries, and of the keys.
        D, Dv: the head size of the queries and keys, and of the values.

    Args:
        query, key, value: [B, Sq, Hq, D], [B, Sk, Hk, D] and [B, Sk, Hk, Dv].
        dropout: must be 0, unless `training` is False, which turns it off.
        causal: aligns to the bottom right, as in Paddle's FlashAttention kernels.
        return_softmax: must be False.
        fixed_seed_offset, rng_name, name: are not read.
        softmax_scale: D ** -0.5 by default.

    Returns:
        (out, None), where out is [B, Sq, Hq, Dv].

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes do not fit together, or dropout or `return_softmax` is asked for.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.paddle import flash_attention
        >>> q, k, v = (np.ones((2, 20, heads, 64), np.float16) for heads in (8, 2, 2))
        >>> out, _ = flash_attention(q, k, v, causal=True)
        >>> out.shape
        (2, 20, 8, 64)
    """
    _check_inference(dropout, return_softmax, training)
    arrays = wrap_tensors({"query": query, "key": key, "value": value})
    return run_forward(arrays, names=_NAMES, softmax_scale=softmax_scale, causal=causal), None


def flash_attn_qkvpacked(
    qkv: Any,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    *,
    fixed_seed_offset: Any = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
) -> tuple[Any, None]:
    """Paddle's FlashAttention with q, k and v in one tensor.

    The other arguments, and the differences from upstream, are those of `flash_attention`.

    Notation:
        B: sequences in the batch.
        S: tokens per sequence.
        Hq, Hk: query heads and KV heads.
        D: the head size.

    Args:
        qkv: [B, S, Hq / Hk + 2, Hk, D]. It holds all query heads in order, evenly spaced in memory, then k and v.

    Returns:
        (out, None), where out is [B, S, Hq, D].

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes do not fit together, or dropout or `return_softmax` is asked for.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.paddle import flash_attn_qkvpacked
        >>> out, _ = flash_attn_qkvpacked(np.ones((2, 20, 4 + 2, 2, 64), np.float16), causal=True)
        >>> out.shape
        (2, 20, 8, 64)
    """
    _check_inference(dropout, return_softmax, training)
    return run_forward(wrap_tensors({"qkv": qkv}), _QKV_PACKED, causal=causal), None


def flash_attn_unpadded(
    query: Any,
    key: Any,
    value: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scale: float,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    fixed_seed_offset: Any = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
) -> tuple[Any, None]:
    """Paddle's FlashAttention over sequences that are concatenated along one axis.

    The other arguments, and the differences from upstream, are those of `flash_attention`.

    Notation:
        B: sequences in the batch.
        Hq, Hk: query heads and KV heads.
        D, Dv: the head size of the queries and keys, and of the values.
        Tq, Tk: queries and keys of all sequences together.

    Args:
        query, key, value: [Tq, Hq, D], [Tk, Hk, D] and [Tk, Hk, Dv].
        cu_seqlens_q, cu_seqlens_k: integers [B + 1], where each sequence starts.
        max_seqlen_q, max_seqlen_k: performance hints.
        scale: the softmax scale, which has no default.

    Returns:
        (out, None), where out is [Tq, Hq, Dv].

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes do not fit together, or dropout or `return_softmax` is asked for.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.paddle import flash_attn_unpadded
        >>> q, k, v = (np.ones((20, heads, 64), np.float16) for heads in (8, 2, 2))
        >>> starts = np.array([0, 7, 20], np.int32)  # two sequences, of 7 and 13 tokens
        >>> out, _ = flash_attn_unpadded(q, k, v, starts, starts, 13, 13, scale=64**-0.5, causal=True)
        >>> out.shape
        (20, 8, 64)
    """
    _check_inference(dropout, return_softmax, training)
    arrays = {"query": query, "key": key, "value": value, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    out = run_forward(
        wrap_tensors(arrays),
        names=_NAMES,
        softmax_scale=check_number("scale", scalar("scale", scale)),
        causal=causal,
        max_seqlen_q=longest("max_seqlen_q", max_seqlen_q),
        max_seqlen_k=longest("max_seqlen_k", max_seqlen_k),
    )
    return out, None


@refuses_version_2("max_seqlen_k")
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
    """Paddle's FlashAttention-3 over concatenated sequences. It is also named `flash_attention_v3_varlen`.

    It is `compat.flash_attn.flash_attn_varlen_func` under Paddle's names, and the other arguments are explained there.
    FP8, `qv`, the descales, `softcap`, `num_splits`, `pack_gqa` and `sm_margin` work, though upstream refuses them.

    Notation:
        B: sequences in the batch.
        Hq, Hk: query heads and KV heads.
        D, Dv: the head size of the queries and keys, and of the values.
        Tq, Tk: queries and keys of all sequences together.
        LSE: the natural log of a softmax's denominator.

    Args:
        query, key, value: [Tq, Hq, D], [Tk, Hk, D] and [Tk, Hk, Dv].
        cu_seqlens_q, cu_seqlens_k: integers [B + 1], where each sequence starts.
        max_seqlen_q, max_seqlen_k: performance hints.

    Returns:
        (out, lse): out is [Tq, Hq, Dv], and the LSE is fp32 [Hq, Tq].

    Raises:
        TypeError: an argument has the wrong type or dtype, or the call was written for FlashAttention-2 and would mean
            something else here. To be safe, pass optional arguments by keyword.
        ValueError: shapes or options do not fit together.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.paddle import flash_attn_varlen_func
        >>> q, k, v = (np.ones((20, heads, 64), np.float16) for heads in (8, 2, 2))
        >>> starts = np.array([0, 7, 20], np.int32)  # two sequences, of 7 and 13 tokens
        >>> [x.shape for x in flash_attn_varlen_func(q, k, v, starts, starts, 13, 13, causal=True)]
        [(20, 8, 64), (8, 20)]
    """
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
    return run_forward(
        wrap_tensors(arrays),
        names=_NAMES,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        num_splits=num_splits,
        pack_gqa=pack_gqa,
        sm_margin=sm_margin,
        return_lse=True,
        max_seqlen_q=longest("max_seqlen_q", max_seqlen_q),
        max_seqlen_k=longest("max_seqlen_k", max_seqlen_k),
    )


flash_attention_v3_varlen = flash_attn_varlen_func


@refuses_version_2("v")
def flash_attn_v3(
    q: Any,
    k: Any,
    v: Any,
    q_v_: Any = None,
    q_descale_: Any = None,
    k_descale_: Any = None,
    v_descale_: Any = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    num_splits: int = 1,
    manual_set_pack_gqa: bool = False,
    pack_gqa_: bool = False,
    sm_margin: int = 0,
) -> Any:
    """The operator of `paddle._C_ops` for FlashAttention-3 over a batch of sequences.

    It is `compat.flash_attn.flash_attn_func` under Paddle's names, and the other arguments are explained there. Unlike
    upstream, it takes windows, and its optional arguments have defaults.

    Notation:
        B: sequences in the batch.
        Hq, Hk: query heads and KV heads.
        Sq, Sk: the size of the token axis of the queries, and of the keys.
        D, Dv: the head size of the queries and keys, and of the values.
        LSE: the natural log of a softmax's denominator.

    Args:
        q, k, v: [B, Sq, Hq, D], [B, Sk, Hk, D] and [B, Sk, Hk, Dv].
        pack_gqa_: a performance hint, read only with `manual_set_pack_gqa`.

    Returns:
        (out, lse): out is [B, Sq, Hq, Dv], and the LSE is fp32 [B, Hq, Sq].

    Raises:
        TypeError: an argument has the wrong type or dtype, or the call was written for FlashAttention-2 and would mean
            something else here. To be safe, pass optional arguments by keyword.
        ValueError: shapes or options do not fit together.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.paddle import flash_attn_v3
        >>> q, k, v = (np.ones((2, 20, heads, 64), np.float16) for heads in (8, 2, 2))
        >>> [x.shape for x in flash_attn_v3(q, k, v, is_causal=True)]
        [(2, 20, 8, 64), (2, 8, 20)]
    """
    descales = {"q_descale_": q_descale_, "k_descale_": k_descale_, "v_descale_": v_descale_}
    return run_forward(
        wrap_tensors({"q": q, "k": k, "v": v, "q_v_": q_v_, **descales}),
        _VERSION_3,
        softmax_scale=softmax_scale,
        causal=flag("is_causal", is_causal),
        window_size=(window_size_left, window_size_right),
        softcap=softcap,
        num_splits=num_splits,
        pack_gqa=flag("pack_gqa_", pack_gqa_) if flag("manual_set_pack_gqa", manual_set_pack_gqa) else None,
        sm_margin=sm_margin,
        return_lse=True,
    )


def flash_attn_v3_varlen(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    seqused_q: Any,
    seqused_k: Any,
    qv: Any,
    q_descale: Any,
    k_descale: Any,
    v_descale: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    num_splits: int = 1,
    manual_set_pack_gqa: bool = False,
    pack_gqa: bool = False,
    sm_margin: int = 0,
) -> Any:
    """The operator of `paddle._C_ops` under `flash_attn_varlen_func`, whose other arguments it shares.

    Unlike upstream, the arguments after `max_seqlen_k` have defaults.

    Notation:
        B: sequences in the batch.
        Hq, Hk: query heads and KV heads.
        D, Dv: the head size of the queries and keys, and of the values.
        Tq, Tk: queries and keys of all sequences together.
        LSE: the natural log of a softmax's denominator.

    Args:
        q, k, v: [Tq, Hq, D], [Tk, Hk, D] and [Tk, Hk, Dv].
        cu_seqlens_q, cu_seqlens_k: integers [B + 1], where each sequence starts.
        max_seqlen_q, max_seqlen_k: performance hints.
        seqused_q, seqused_k, qv, q_descale, k_descale, v_descale: must be passed, but may be None.
        pack_gqa: a performance hint, read only with `manual_set_pack_gqa`.

    Returns:
        (out, lse): out is [Tq, Hq, Dv], and the LSE is fp32 [Hq, Tq].

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.paddle import flash_attn_v3_varlen
        >>> q, k, v = (np.ones((20, heads, 64), np.float16) for heads in (8, 2, 2))
        >>> starts = np.array([0, 7, 20], np.int32)  # two sequences, of 7 and 13 tokens
        >>> [x.shape for x in flash_attn_v3_varlen(q, k, v, starts, starts, *[None] * 6, 13, 13, causal=True)]
        [(20, 8, 64), (8, 20)]
    """
    lengths = {
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "seqused_q": seqused_q,
        "seqused_k": seqused_k,
    }
    descales = {"q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale}
    return run_forward(
        wrap_tensors({"q": q, "k": k, "v": v, **lengths, "qv": qv, **descales}),
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=(window_size_left, window_size_right),
        softcap=softcap,
        num_splits=num_splits,
        pack_gqa=pack_gqa if flag("manual_set_pack_gqa", manual_set_pack_gqa) else None,
        sm_margin=sm_margin,
        return_lse=True,
        max_seqlen_q=longest("max_seqlen_q", max_seqlen_q),
        max_seqlen_k=longest("max_seqlen_k", max_seqlen_k),
    )


def _check_inference(dropout: object, return_softmax: object, training: object) -> None:
    if flag("training", training):
        check_no_dropout("dropout", dropout)
    if flag("return_softmax", return_softmax):
        raise ValueError("return_softmax is True; rtc-attn never stores the softmax, so it needs to be False")


def _check_packed(args: Arguments, **keywords: Any) -> Attention[View]:
    qkv = args.array("qkv", list(Dtype), "[B, S, Hq / Hk + 2, Hk, D]")
    (*rows, groups, kv_heads, head_dim), (*steps, group_step, head_step, step) = qkv.shape, qkv.strides
    if groups < 3:
        raise ValueError(f"qkv has the shape {list(qkv.shape)}; its third size is Hq / Hk + 2, and needs at least 3")
    if groups > 3 and kv_heads > 1 and group_step != kv_heads * head_step:
        raise ValueError(f"qkv has the byte strides {qkv.strides}; it needs its query heads evenly spaced")
    parts = qkv.split(2, groups - 2, 1)
    for name, part in zip("qkv", parts, strict=True):
        heads = part.shape[2] * kv_heads
        args.given[name] = part.relaid(
            (*rows, heads, head_dim), (*steps, head_step if kv_heads > 1 else group_step, step)
        )
    return check_forward(args, **keywords)


def _check_version_3(args: Arguments, **keywords: Any) -> Attention[View]:
    args.rename({"q_v_": "qv", "q_descale_": "q_descale", "k_descale_": "k_descale", "v_descale_": "v_descale"})
    return check_forward(args, **keywords)


_QKV_PACKED, _VERSION_3 = forward_with(_check_packed), forward_with(_check_version_3)
