"""FlashMLA's dense prefill. Its calls have FlashAttention-2's names, but signatures and results of their own."""

from dataclasses import replace
from typing import Any

from rtc_attn.compat.flash_attn.forward import check_no_dropout, longest
from rtc_attn.compat.scalars import scalars
from rtc_attn.core.arguments import Arguments, check_flag, check_integer, check_number, check_shape
from rtc_attn.core.dtypes import FLOAT16S, FLOATS, INDICES, Dtype
from rtc_attn.core.views import View
from rtc_attn.ops.attention.api import ATTENTION
from rtc_attn.ops.attention.checks import check_attention
from rtc_attn.ops.attention.problem import Attention


def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_qo: Any,
    cu_seqlens_kv: Any,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Any, Any]:
    """FlashMLA's dense prefill, over sequences that are concatenated along one axis.

    Unlike upstream, it also takes fp16, and any head sizes up to 512.

    Notation:
        B: sequences in the batch.
        Hq, Hk: query heads and KV heads.
        D, Dv: the head size of the queries and keys, and of the values.
        Tq, Tk: queries and keys of all sequences together.
        LSE: the natural log of a softmax's denominator.

    Args:
        q, k, v: [Tq, Hq, D], [Tk, Hk, D] and [Tk, Hk, Dv], all fp16 or all bf16.
        cu_seqlens_qo, cu_seqlens_kv: integers [B + 1], where each sequence starts.
        max_seqlen_qo, max_seqlen_kv: performance hints.
        dropout_p: must be 0.
        softmax_scale: D ** -0.5 by default.
        causal: aligns to the bottom right.
        deterministic: has no effect, because the same call always gives the same bits.
        is_varlen: with False, the tokens are divided into B equal sequences, and the starts are not read.

    Returns:
        (out, lse): out is [Tq, Hq, Dv], and lse is fp32 [Tq, Hq], a transposed view of [Hq, Tq].

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together, or `dropout_p` is not 0.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.flash_mla import flash_attn_varlen_func
        >>> q, k, v = (np.ones((20, 4, width), np.float16) for width in (192, 192, 128))
        >>> starts = np.array([0, 7, 20], np.int32)  # two sequences, of 7 and 13 tokens
        >>> [x.shape for x in flash_attn_varlen_func(q, k, v, starts, starts, 13, 13, causal=True)]
        [(20, 4, 128), (20, 4)]
    """
    arrays = {"q": q, "k": k, "v": v, "cu_seqlens_qo": cu_seqlens_qo, "cu_seqlens_kv": cu_seqlens_kv}
    hints = longest("max_seqlen_qo", max_seqlen_qo), longest("max_seqlen_kv", max_seqlen_kv)
    return _prefill(arrays, hints, None, dropout_p, softmax_scale, causal, is_varlen)


def flash_attn_varlen_qkvpacked_func(
    qkv: Any,
    cu_seqlens: Any,
    max_seqlen: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Any, Any]:
    """FlashMLA's dense prefill with q, k and v in one array.

    The other arguments, and the differences from upstream, are those of `flash_attn_varlen_func`.

    Notation:
        B: sequences in the batch.
        H: heads.
        T: tokens of all sequences together.
        D, Dv: the head size of the queries and keys, and of the values.
        LSE: the natural log of a softmax's denominator.

    Args:
        qkv: [T, H, 2 D + Dv]. Each head holds q, then k, then v.
        cu_seqlens: integers [B + 1], where each sequence starts.
        head_dim_qk: D.

    Returns:
        (out, lse): out is [T, H, Dv], and the LSE is fp32 [T, H].

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together, or `dropout_p` is not 0.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.flash_mla import flash_attn_varlen_qkvpacked_func
        >>> qkv = np.ones((20, 4, 2 * 192 + 128), np.float16)
        >>> [x.shape for x in flash_attn_varlen_qkvpacked_func(qkv, [0, 7, 20], 13, head_dim_qk=192, causal=True)]
        [(20, 4, 128), (20, 4)]
    """
    arrays, hints = {"qkv": qkv, "cu_seqlens": cu_seqlens}, (longest("max_seqlen", max_seqlen),) * 2
    return _prefill(arrays, hints, head_dim_qk, dropout_p, softmax_scale, causal, is_varlen)


def flash_attn_varlen_kvpacked_func(
    q: Any,
    kv: Any,
    cu_seqlens_qo: Any,
    cu_seqlens_kv: Any,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Any, Any]:
    """FlashMLA's dense prefill with k and v in one array.

    The other arguments, and the differences from upstream, are those of `flash_attn_varlen_func`.

    Notation:
        Hq, Hk: query heads and KV heads.
        D, Dv: the head size of the queries and keys, and of the values.
        Tq, Tk: queries and keys of all sequences together.
        LSE: the natural log of a softmax's denominator.

    Args:
        q: [Tq, Hq, D].
        kv: [Tk, Hk, D + Dv]. Each head holds k and then v.
        head_dim_qk: D.

    Returns:
        (out, lse): out is [Tq, Hq, Dv], and the LSE is fp32 [Tq, Hq].

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together, or `dropout_p` is not 0.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.flash_mla import flash_attn_varlen_kvpacked_func
        >>> q, kv = np.ones((20, 4, 192), np.float16), np.ones((20, 4, 192 + 128), np.float16)
        >>> starts = np.array([0, 7, 20], np.int32)  # two sequences, of 7 and 13 tokens
        >>> [x.shape for x in flash_attn_varlen_kvpacked_func(q, kv, starts, starts, 13, 13, head_dim_qk=192)]
        [(20, 4, 128), (20, 4)]
    """
    arrays = {"q": q, "kv": kv, "cu_seqlens_qo": cu_seqlens_qo, "cu_seqlens_kv": cu_seqlens_kv}
    hints = longest("max_seqlen_qo", max_seqlen_qo), longest("max_seqlen_kv", max_seqlen_kv)
    return _prefill(arrays, hints, head_dim_qk, dropout_p, softmax_scale, causal, is_varlen)


def _prefill(
    arrays: dict[str, Any],
    hints: tuple[int, int],
    head_dim_qk: object,
    dropout_p: object,
    softmax_scale: object,
    causal: object,
    is_varlen: object,
) -> tuple[Any, Any]:
    check_no_dropout("dropout_p", dropout_p)
    options = {
        "names": tuple(arrays),
        "hints": hints,
        "head_dim_qk": head_dim_qk,
        "softmax_scale": softmax_scale,
        "causal": causal,
        "is_varlen": is_varlen,
    }
    results = _OPERATION(arrays, scalars(options))
    return results["out"], results["lse"].swapaxes(0, 1)


def _check(
    args: Arguments,
    names: tuple[str, ...],
    hints: tuple[int, int],
    head_dim_qk: object,
    softmax_scale: object,
    causal: object,
    is_varlen: object,
) -> Attention[View]:
    q, k, v = _check_tensors(args, [name for name in names if not name.startswith("cu_")], head_dim_qk)
    starts = [args.array(name, INDICES, "[B + 1]") for name in names if name.startswith("cu_")]
    q_starts, k_starts = starts[0], check_shape(starts[-1], starts[0].shape, f"to match {starts[0].name}")
    out = args.result("out", q.dtype, (*q.shape[:2], v.shape[2]))
    lse = args.result("lse", Dtype.fp32, (q.shape[1], q.shape[0])).transposed(1, 0)

    tensors = {"q": q, "k": k, "v": v, "out": out}
    if check_flag("is_varlen", is_varlen):
        args.given, lse = {**tensors, "cu_seqlens_q": q_starts, "cu_seqlens_k": k_starts}, lse.with_axis(1)
    else:
        args.given, lse = {name: _batched(view, q_starts) for name, view in tensors.items()}, _batched(lse, q_starts)
    scale = None if softmax_scale is None else check_number("softmax_scale", softmax_scale)
    return replace(
        check_attention(args, scale=scale, causal=causal, max_seqlen_q=hints[0], max_seqlen_k=hints[1]), lse=lse
    )


def _check_tensors(args: Arguments, names: list[str], head_dim_qk: object) -> list[View]:
    """q, k and v from the arrays that hold them, of which the last may hold several."""
    first = args.array(names[0], FLOAT16S if args.chip else FLOATS)
    *tensors, last = (args.array(name, [first.dtype], "[T, H, D]") for name in names)
    if len(names) == 3:
        return [*tensors, last]
    sizes = [check_integer("head_dim_qk", head_dim_qk, 1)] * (3 - len(names))
    if sum(sizes) >= last.shape[2]:
        raise ValueError(
            f"head_dim_qk is {head_dim_qk}, which leaves none of the {last.shape[2]} channels of {last.name} for v"
        )
    return [*tensors, *last.split(2, *sizes)]


def _batched(view: View, starts: View) -> View:
    """[T, ...] as [B, T / B, ...]."""
    count, tokens = starts.size - 1, view.shape[0]
    if count < 1 or tokens % count:
        raise ValueError(
            f"{view.name} has {tokens} tokens; is_varlen=False needs them to divide equally among the {max(count, 0)} "
            f"sequences of {starts.name}"
        )
    length = tokens // count
    return view.relaid((count, length, *view.shape[1:]), (length * view.strides[0], *view.strides))


_OPERATION = ATTENTION.with_check(_check, index_lists=("cu_seqlens", "cu_seqlens_qo", "cu_seqlens_kv"))
