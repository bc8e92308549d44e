"""FlashAttention-3's forward calls."""

from typing import Any

from rtc_attn.compat.flash_attn.forward import check_forward, check_window_size, forward_with, longest, run_forward
from rtc_attn.compat.flash_attn.kvcache import WITH_KVCACHE, one_length
from rtc_attn.compat.flash_attn.misuse import refuses_version_2
from rtc_attn.compat.scalars import flag, integer, scalar, scalars, window_sides
from rtc_attn.core.arguments import Arguments, check_count, check_integer, check_shape
from rtc_attn.core.dtypes import INDICES, Dtype
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.ops.attention.problem import Attention
from rtc_attn.ops.convert import fill
from rtc_attn.ops.merge_states import MergeStates, launch_merge_states, reference_merge_states
from rtc_attn.ops.operands import check_out
from rtc_attn.runtime.operation import Operation

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


@refuses_version_2("v")
def flash_attn_func(
    q: Any,
    k: Any,
    v: Any,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Any = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """FlashAttention-3's attention over a batch of sequences. Masks align to the bottom right.

    Unlike upstream, it takes any head sizes up to 512.

    Notation:
        B: sequences in the batch.
        Hq, Hk: query heads and KV heads.
        Sq, Sk: the size of the token axis of the queries, and of the keys.
        D, Dv: the head size of the queries and keys, and of the values.
        LSE: the natural log of a softmax's denominator.

    Args:
        q, k, v: [B, Sq, Hq, D], [B, Sk, Hk, D] and [B, Sk, Hk, Dv], all fp16, all bf16 or all e4m3.
        softmax_scale: D ** -0.5 by default, or (D + Dv) ** -0.5 with `qv`.
        causal, window_size, attention_chunk, softcap: as upstream. A negative side of the window is open, and a chunk
            or a cap of 0 or less is off.
        qv: [B, Sq, Hq, Dv]. dot(qv, v) is added to dot(q, k). It needs D <= 64 and a 16-bit dtype.
        q_descale, k_descale, v_descale: fp32 [B, Hk], read only for FP8.
        num_splits, pack_gqa, sm_margin: performance hints. With few queries and many keys, pass `num_splits=0` for the
            automatic choice.
        deterministic: make the gradients the same bits at every run. The results always are.
        return_attn_probs: also return the LSE. No probabilities are returned.

    Returns:
        out [B, Sq, Hq, Dv], in q's dtype, or in bf16 for e4m3. With `return_attn_probs`, (out, lse), where lse is fp32
        [B, Hq, Sq].

    Raises:
        TypeError: an argument has the wrong type or dtype, or the call was written for FlashAttention-2 and would mean
            something else here. To be safe, pass optional arguments by keyword.
        ValueError: shapes or options do not fit together.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.flash_attn import flash_attn_func
        >>> q, k, v = (np.ones((2, 20, heads, 64), np.float16) for heads in (8, 2, 2))
        >>> out, lse = flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
        >>> out.shape, lse.shape
        ((2, 20, 8, 64), (2, 8, 20))
    """
    return run_forward(
        {"q": q, "k": k, "v": v, "qv": qv, "q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale},
        _BATCHED,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        num_splits=num_splits,
        pack_gqa=pack_gqa,
        sm_margin=sm_margin,
        return_lse=flag("return_attn_probs", return_attn_probs),
        deterministic=deterministic,
    )


@refuses_version_2("qkv")
def flash_attn_qkvpacked_func(
    qkv: Any,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """FlashAttention-3's attention with q, k and v in one array.

    The other arguments, and the differences from upstream, are those of `flash_attn_func`.

    Notation:
        B: sequences in the batch.
        S: tokens per sequence.
        Hq, Hk: query heads and KV heads.
        D: the head size.
        LSE: the natural log of a softmax's denominator.

    Args:
        qkv: [B, S, 3, Hq, D], or [B, S, Hq + 2 Hk, D] with `num_heads_q`.
        num_heads_q: Hq.

    Returns:
        out [B, S, Hq, D]. With `return_attn_probs`, (out, lse), where the LSE is fp32 [B, Hq, S].

    Raises:
        TypeError: an argument has the wrong type or dtype, or the call was written for FlashAttention-2 and would mean
            something else here. To be safe, pass optional arguments by keyword.
        ValueError: shapes or options do not fit together.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.flash_attn import flash_attn_qkvpacked_func
        >>> flash_attn_qkvpacked_func(np.ones((2, 20, 3, 8, 64), np.float16), causal=True).shape
        (2, 20, 8, 64)
    """
    return run_forward(
        {"qkv": qkv, "q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale},
        _QKV_PACKED,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        num_splits=1,
        sm_margin=sm_margin,
        return_lse=flag("return_attn_probs", return_attn_probs),
        deterministic=deterministic,
        num_heads_q=num_heads_q,
    )


def _check_packed(args: Arguments, num_heads_q: object, **keywords: Any) -> Attention[View]:
    qkv = args.array("qkv", list(Dtype), "[B, S, 3, H, D]", "[B, S, Hq + 2 Hk, D]")
    if qkv.ndim == 5:
        stacked = check_shape(qkv, (*qkv.shape[:2], 3, *qkv.shape[3:])).transposed(2, 0, 1, 3, 4)
        parts = [stacked.layer(index) for index in range(3)]
    else:
        heads = check_integer("num_heads_q", num_heads_q, 1)
        kv_heads, rest = divmod(qkv.shape[2] - heads, 2)
        if kv_heads < 1 or rest:
            raise ValueError(f"qkv has {qkv.shape[2]} heads; with a num_heads_q of {heads} it needs {heads} + 2 Hk")
        parts = qkv.split(2, heads, kv_heads)
    args.given |= dict(zip("qkv", parts, strict=True))
    return check_forward(args, **keywords)


_BATCHED = forward_with(check_forward, "flash_attn_func", autocasts=("q", "k", "v"))
_VARLEN = forward_with(check_forward, "flash_attn_varlen_func", autocasts=("q", "k", "v"))
_QKV_PACKED = forward_with(_check_packed, "flash_attn_qkvpacked_func")


@refuses_version_2("max_seqlen_k")
def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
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
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """FlashAttention-3's attention over sequences that are concatenated along one axis.

    The other arguments, and the other differences from upstream, are those of `flash_attn_func`.

    Notation:
        B: sequences in the batch.
        Hq, Hk: query heads and KV heads.
        D, Dv: the head size of the queries and keys, and of the values.
        Tq, Tk: queries and keys of all sequences together.
        LSE: the natural log of a softmax's denominator.

    Args:
        q, k, v: [Tq, Hq, D], [Tk, Hk, D] and [Tk, Hk, Dv].
        cu_seqlens_q, cu_seqlens_k: integers [B + 1], where each sequence starts. With None, that side is batched.
        max_seqlen_q, max_seqlen_k: performance hints, where upstream needs upper bounds.
        seqused_q, seqused_k: integers [B], how many of a sequence's tokens count. Later queries give out = 0 and
            LSE = -inf, which upstream leaves unspecified.

    Returns:
        out [Tq, Hq, Dv]. With `return_attn_probs`, (out, lse), where lse is fp32 [Hq, Tq].

    Raises:
        TypeError: an argument has the wrong type or dtype, or the call was written for FlashAttention-2 and would mean
            something else here. To be safe, pass optional arguments by keyword.
        ValueError: shapes or options do not fit together.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.flash_attn import flash_attn_varlen_func
        >>> q, k, v = (np.ones((20, heads, 64), np.float16) for heads in (8, 2, 2))
        >>> starts = np.array([0, 7, 20], np.int32)  # two sequences, of 7 and 13 tokens
        >>> flash_attn_varlen_func(q, k, v, starts, starts, 13, 13, causal=True).shape
        (20, 8, 64)
    """
    arrays = {
        "q": q,
        "k": k,
        "v": v,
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
        arrays,
        _VARLEN,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        num_splits=num_splits,
        pack_gqa=pack_gqa,
        sm_margin=sm_margin,
        return_lse=flag("return_attn_probs", return_attn_probs),
        deterministic=deterministic,
        max_seqlen_q=longest("max_seqlen_q", max_seqlen_q),
        max_seqlen_k=longest("max_seqlen_k", max_seqlen_k),
    )


@refuses_version_2("v", has_cache=True)
def flash_attn_with_kvcache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    k: Any = None,
    v: Any = None,
    qv: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    cache_seqlens: Any = None,
    cache_batch_idx: Any = None,
    cache_leftpad: Any = None,
    page_table: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k_new: Any = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Any = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Any = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """FlashAttention-3's call that appends k and v to the caches in place, if they are given, and attends to them.

    The other arguments, and the other differences from upstream, are those of `flash_attn_varlen_func`.

    Notation:
        B: sequences in the batch.
        Sq: query tokens per sequence.
        Hq, Hk: query heads and KV heads.
        D, Dv: the head size of the queries and keys, and of the values.
        varlen: sequences concatenated along one axis.
        pages: pages in the cache.
        P: tokens per page.
        max_pages: the width of the block table.
        LSE: the natural log of a softmax's denominator.
        Sn: new keys per sequence.
        R: rotated channels, a multiple of 16.
        rows: sequences that the cache can hold.
        capacity: tokens per row.

    Args:
        q: [B, Sq, Hq, D], or varlen with `cu_seqlens_q` and `max_seqlen_q`.
        k_cache, v_cache: [rows, capacity, Hk, D or Dv], or [pages, P, Hk, D or Dv] with `page_table`.
        k, v: [B, Sn, Hk, D or Dv], or varlen with `cu_seqlens_k_new`.
        rotary_cos, rotary_sin: [positions, R / 2]. They rotate the new keys and the queries; `q` is not modified.
        cache_seqlens: [B] or an integer, where each sequence ends before the append. It is not updated. None means that
            the caches are full.
        cache_batch_idx: [B], each sequence's row.
        cache_leftpad: [B], the slots before each sequence's first key.
        page_table: [rows, max_pages], the pages of each row.
        rotary_seqlens: [B], the rotary position of the first new key and query; `cache_seqlens` by default. Unless the
            call is causal, windowed or chunked, all queries of a sequence have that position.
        scheduler_metadata: is not read.

    Returns:
        out, of q's shape with a last axis of Dv. With `return_softmax_lse`, (out, lse, None, None), where the LSE of a
        batched q is fp32 [B, Hq, Sq]. The last two stand for upstream's split accumulators.

    Raises:
        TypeError: an argument has the wrong type or dtype, or the call was written for FlashAttention-2 and would mean
            something else here. To be safe, pass optional arguments by keyword.
        ValueError: shapes or options do not fit together. A length or a page out of range raises it only on the CPU or
            with RTC_ATTN_CHECK=1, and otherwise gives NaN for that sequence.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.flash_attn import flash_attn_with_kvcache
        >>> k_cache, v_cache = np.zeros((2, 2, 32, 2, 64), np.float16)  # each has 2 rows of 32 tokens
        >>> q, k, v = (np.ones((2, 1, heads, 64), np.float16) for heads in (8, 2, 2))
        >>> flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=[20, 9], causal=True).shape
        (2, 1, 8, 64)
        >>> np.argwhere(k_cache[:, :, 0, 0]).tolist()  # the row and the position of each new key
        [[0, 20], [1, 9]]
    """
    if cu_seqlens_q is not None and max_seqlen_q is None:
        raise ValueError("max_seqlen_q is None; a packed q needs it as well as cu_seqlens_q")
    length = one_length(cache_seqlens)
    window_size, packed_q_len = window_sides(window_size), None
    if cu_seqlens_q is not None and rotary_cos is not None and (right := check_window_size(window_size)[1]) >= 0:
        # It matters only whether the window's right side spans the queries, so longer ones share a signature.
        packed_q_len = min(integer("max_seqlen_q", max_seqlen_q, 0), right + 2)
    arrays = {
        "q": q,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "k": k,
        "v": v,
        "qv": qv,
        "rotary_cos": rotary_cos,
        "rotary_sin": rotary_sin,
        "cache_seqlens": cache_seqlens if length is None else None,
        "cache_batch_idx": cache_batch_idx,
        "cache_leftpad": cache_leftpad,
        "page_table": page_table,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k_new": cu_seqlens_k_new,
        "rotary_seqlens": rotary_seqlens,
        "q_descale": q_descale,
        "k_descale": k_descale,
        "v_descale": v_descale,
    }
    options = {
        "appends": k is not None or v is not None,
        "has_one_length": length is not None,
        "rotary_interleaved": rotary_interleaved,
        "packed_q_len": packed_q_len,
        "softmax_scale": softmax_scale,
        "causal": causal,
        "window_size": window_size,
        "attention_chunk": attention_chunk,
        "softcap": softcap,
        "num_splits": num_splits,
        "pack_gqa": pack_gqa,
        "sm_margin": sm_margin,
        "return_lse": flag("return_softmax_lse", return_softmax_lse),
        "max_seqlen_q": 0 if cu_seqlens_q is None else longest("max_seqlen_q", max_seqlen_q),
        "max_seqlen_k": 0 if length is None else longest("cache_seqlens", length),
    }
    results = WITH_KVCACHE(arrays, scalars(options), length)
    return (results["out"], results["lse"], None, None) if options["return_lse"] else results["out"]


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Any,
    qkv_dtype: Any = "bfloat16",
    headdim_v: int | None = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k_new: Any = None,
    cache_leftpad: Any = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Any:
    """Stand in for FlashAttention-3's scheduler metadata, which is not needed: our kernels schedule themselves.

    Only `batch_size` and `cache_seqlens` are checked. The other arguments are not read.

    Returns:
        An int32 array of one zero, on the device of `cache_seqlens`. Upstream returns a schedule.

    Raises:
        TypeError: `batch_size` is not an integer, or `cache_seqlens` does not hold integers.
        ValueError: `cache_seqlens` does not have the shape [batch_size].

    Example:
        >>> from rtc_attn.compat.flash_attn import get_scheduler_metadata
        >>> get_scheduler_metadata(2, 1, 32, num_heads_q=8, num_heads_kv=2, headdim=64, cache_seqlens=[20, 9]).tolist()
        [0]
    """
    return _METADATA({"cache_seqlens": cache_seqlens}, {"batch_size": scalar("batch_size", batch_size)})["metadata"]


def _check_metadata(args: Arguments, batch_size: object) -> View:
    lengths = args.array("cache_seqlens", INDICES, "[B]")
    check_shape(lengths, (check_count("batch_size", batch_size),), "to match batch_size")
    return args.result("metadata", Dtype.int32, (1,))


def _launch_metadata(program: Program, metadata: View) -> None:
    fill(program, metadata.reinterpreted(Dtype.fp32), 0.0)


_METADATA = Operation(
    _check_metadata,
    _launch_metadata,
    lambda metadata: metadata.fill(0),
    index_lists=("cache_seqlens",),
    name="get_scheduler_metadata",
    results=("metadata",),
    sizes=("batch_size",),
)


def flash_attn_combine(out_partial: Any, lse_partial: Any, out: Any = None, out_dtype: Any = None) -> tuple[Any, Any]:
    """FlashAttention-3's merge of attention results over separate sets of keys.

    Unlike upstream, it takes any number of splits, and any strides.

    Notation:
        B: sequences in the batch.
        S: tokens per sequence.
        H: heads.
        LSE: the natural log of a softmax's denominator.
        N: splits.
        Dv: the head size of the values.

    Args:
        out_partial, lse_partial: fp32 [N, B, S, H, Dv] and [N, B, S, H]. A split whose LSE is -inf adds nothing.
        out, out_dtype: the array to write, and the result's dtype. That is fp32 by default, and `out` must have it.

    Returns:
        (out, lse): out is [B, S, H, Dv], and lse is fp32 [B, S, H], a transposed view of [B, H, S].

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: the shapes do not match, or N or Dv is 0.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.flash_attn import flash_attn_combine
        >>> out_partial = np.float32([1, 3]).reshape(2, 1, 1, 1, 1)
        >>> out, lse = flash_attn_combine(out_partial, np.zeros((2, 1, 1, 1), np.float32))  # equal weights
        >>> out.item()
        2.0
    """
    results = _COMBINE({"out_partial": out_partial, "lse_partial": lse_partial, "out": out}, {"out_dtype": out_dtype})
    return results["out"], results["lse"].swapaxes(1, 2)


def _check_combine(args: Arguments, out_dtype: object) -> MergeStates[View]:
    outs = args.array("out_partial", [Dtype.fp32], "[N, B, S, H, Dv]")
    lses = check_shape(args.array("lse_partial", [Dtype.fp32]), outs.shape[:-1], "to match out_partial")
    splits, batch, tokens, heads, width = outs.shape
    if 0 in (splits, width):
        raise ValueError(f"out_partial has the shape {list(outs.shape)}; it needs N and Dv above 0")
    out = check_out(args, outs.shape[1:], args.floats, Dtype.fp32 if out_dtype is None else out_dtype, Dtype.fp32)
    lse = args.result("lse", Dtype.fp32, (batch, heads, tokens))
    return MergeStates((outs,), (lses,), out, lse.transposed(0, 2, 1))


_COMBINE = Operation(
    _check_combine,
    launch_merge_states,
    reference_merge_states,
    output="out",
    name="flash_attn_combine",
    results=("out", "lse"),
)
