"""FlashAttention-2's attention calls. The module has upstream's name, because code imports from it."""

from typing import Any

import numpy as np

from rtc_attn.compat.flash_attn.forward import longest
from rtc_attn.compat.flash_attn.kvcache import one_length
from rtc_attn.compat.flash_attn_2.operations import DENSE, KVCACHE, VARLEN_PAGED
from rtc_attn.compat.scalars import flag, scalar, scalars, window_sides
from rtc_attn.core.arguments import check_number
from rtc_attn.ops.attention.dropout import seed_beside
from rtc_attn.runtime.arrays import is_torch_tensor


def flash_attn_func(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """FlashAttention-2's attention over a batch of sequences. Masks align to the bottom right.

    On PyTorch tensors, out and the LSE are differentiable in q, k and v.

    Notation:
        B: sequences in the batch.
        Hq, Hk: query heads and KV heads.
        Sq, Sk: the size of the token axis of the queries, and of the keys.
        D: the head size.
        LSE: the natural log of a softmax's denominator.

    Args:
        q, k, v: [B, Sq, Hq, D], [B, Sk, Hk, D] and [B, Sk, Hk, D], all fp16 or all bf16.
        dropout_p: the probability of dropping a softmax weight. Tensors draw the seed from PyTorch's generator, and
            other arrays from `numpy.random`. The pattern is not upstream's.
        softmax_scale: D ** -0.5 by default.
        causal, window_size, softcap: as upstream. A negative side of the window is open, and a cap of 0 or less is off.
        alibi_slopes: floats [Hq] or [B, Hq]. The score of query i for key j loses slope * abs(i + Sk - Sq - j). Not
            with `softcap`.
        deterministic: make the gradients the same bits at every run. The results always are.
        return_attn_probs: also return the LSE. Not with dropout, where upstream returns the probabilities too.

    Returns:
        out, of q's shape. With `return_attn_probs`, (out, lse, an empty array), where lse is fp32 [B, Hq, Sq]. A query
        that sees no key gives out = 0 and LSE = +inf.

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.flash_attn_2 import flash_attn_func
        >>> q, k, v = (np.ones((2, 20, heads, 64), np.float16) for heads in (8, 2, 2))
        >>> out, lse, _ = flash_attn_func(q, k, v, 0.0, causal=True, return_attn_probs=True)
        >>> out.shape, lse.shape
        ((2, 20, 8, 64), (2, 8, 20))
    """
    arrays = {"q": q, "k": k, "v": v, "alibi_slopes": alibi_slopes}
    return _attend(arrays, dropout_p, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with q, k and v in one array, whose gradient is written in one piece too.

    Notation:
        B: sequences in the batch.
        S: tokens per sequence.
        H: heads.
        D: the head size.

    Args:
        qkv: [B, S, 3, H, D].

    Returns:
        What `flash_attn_func` returns.

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.flash_attn_2 import flash_attn_qkvpacked_func
        >>> flash_attn_qkvpacked_func(np.ones((2, 20, 3, 8, 64), np.float16), causal=True).shape
        (2, 20, 8, 64)
    """
    arrays = {"qkv": qkv, "alibi_slopes": alibi_slopes}
    return _attend(arrays, dropout_p, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Any,
    kv: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with k and v in one array, whose gradient is written in one piece too.

    Notation:
        B: sequences in the batch.
        Hq, Hk: query heads and KV heads.
        Sq, Sk: the size of the token axis of the queries, and of the keys.
        D: the head size.

    Args:
        q, kv: [B, Sq, Hq, D] and [B, Sk, 2, Hk, D].

    Returns:
        What `flash_attn_func` returns.

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.flash_attn_2 import flash_attn_kvpacked_func
        >>> q, kv = np.ones((2, 5, 8, 64), np.float16), np.ones((2, 20, 2, 4, 64), np.float16)
        >>> flash_attn_kvpacked_func(q, kv).shape
        (2, 5, 8, 64)
    """
    arrays = {"q": q, "kv": kv, "alibi_slopes": alibi_slopes}
    return _attend(arrays, dropout_p, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Any = None,
) -> Any:
    """FlashAttention-2's attention over sequences that are concatenated along one axis.

    The other arguments are those of `flash_attn_func`.

    Notation:
        B: sequences in the batch.
        Hq, Hk: query heads and KV heads.
        D: the head size.
        Tq, Tk: queries and keys of all sequences together.
        pages: pages in the cache.
        P: tokens per page.
        max_pages: the width of the block table.

    Args:
        q: [Tq, Hq, D].
        k, v: [Tk, Hk, D], or [pages, P, Hk, D] with `block_table`.
        cu_seqlens_q, cu_seqlens_k: integers [B + 1]. Where each sequence starts, and then where the last one ends.
        max_seqlen_q, max_seqlen_k: performance hints, where upstream needs upper bounds.
        block_table: integers [B, max_pages], the pages of each sequence. `cu_seqlens_k` then gives only the lengths.
            Such a call has no dropout and no gradient.

    Returns:
        out, of q's shape. With `return_attn_probs`, (out, lse, an empty array), where lse is fp32 [Hq, Tq].

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together. A length or a page out of range raises it only on the CPU or
            with RTC_ATTN_CHECK=1.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.flash_attn_2 import flash_attn_varlen_func
        >>> q, k, v = (np.ones((20, heads, 64), np.float16) for heads in (8, 2, 2))
        >>> starts = np.array([0, 7, 20], np.int32)  # two sequences, of 7 and 13 tokens
        >>> flash_attn_varlen_func(q, k, v, starts, starts, 13, 13, causal=True).shape
        (20, 8, 64)
    """
    arrays = {"q": q, "k": k, "v": v, "alibi_slopes": alibi_slopes, "block_table": block_table}
    arrays |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    hints = longest("max_seqlen_q", max_seqlen_q), longest("max_seqlen_k", max_seqlen_k)
    return _attend(
        arrays, dropout_p, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs, hints
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Any,
    cu_seqlens: Any,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with q, k and v in one array, whose gradient is written in one piece too.

    Notation:
        B: sequences in the batch.
        T: tokens of all sequences together.
        H: heads.
        D: the head size.

    Args:
        qkv: [T, 3, H, D].
        cu_seqlens, max_seqlen: integers [B + 1] and a performance hint, for the queries and the keys alike.

    Returns:
        What `flash_attn_varlen_func` returns.

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.flash_attn_2 import flash_attn_varlen_qkvpacked_func
        >>> starts = np.array([0, 7, 20], np.int32)  # two sequences, of 7 and 13 tokens
        >>> flash_attn_varlen_qkvpacked_func(np.ones((20, 3, 8, 64), np.float16), starts, 13).shape
        (20, 8, 64)
    """
    arrays = {"qkv": qkv, "alibi_slopes": alibi_slopes, "cu_seqlens": cu_seqlens}
    hints = (longest("max_seqlen", max_seqlen),) * 2
    return _attend(
        arrays, dropout_p, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs, hints
    )


def flash_attn_varlen_kvpacked_func(
    q: Any,
    kv: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with k and v in one array, whose gradient is written in one piece too.

    Notation:
        Hq, Hk: query heads and KV heads.
        D: the head size.
        Tq, Tk: queries and keys of all sequences together.

    Args:
        q, kv: [Tq, Hq, D] and [Tk, 2, Hk, D].

    Returns:
        What `flash_attn_varlen_func` returns.

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.flash_attn_2 import flash_attn_varlen_kvpacked_func
        >>> q, kv = np.ones((20, 8, 64), np.float16), np.ones((20, 2, 4, 64), np.float16)
        >>> starts = np.array([0, 7, 20], np.int32)  # two sequences, of 7 and 13 tokens
        >>> flash_attn_varlen_kvpacked_func(q, kv, starts, starts, 13, 13).shape
        (20, 8, 64)
    """
    arrays = {"q": q, "kv": kv, "alibi_slopes": alibi_slopes}
    arrays |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    hints = longest("max_seqlen_q", max_seqlen_q), longest("max_seqlen_k", max_seqlen_k)
    return _attend(
        arrays, dropout_p, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs, hints
    )


def _attend(
    arrays: dict[str, Any],
    dropout_p: object,
    softmax_scale: object,
    causal: object,
    window_size: object,
    softcap: object,
    deterministic: object,
    return_attn_probs: object,
    hints: tuple[int, int] | None = None,
) -> Any:
    """Only a varlen call has `hints`, which are its longest lengths."""
    return_lse, dropout = flag("return_attn_probs", return_attn_probs), _probability(dropout_p)
    is_paged = arrays.get("block_table") is not None
    if dropout:
        if is_paged:
            raise ValueError(f"dropout_p is {dropout}; with block_table it needs to be 0")
        if return_lse:
            raise ValueError(
                "return_attn_probs was given with dropout_p, and rtc-attn never stores the probabilities; for the LSE "
                "of a call with dropout, it needs rtc_attn.attention with return_lse"
            )
        first = next(iter(arrays.values()))
        arrays["seed"] = seed_beside(first, None if is_torch_tensor(first) else np.random.randint(2**62))
    options = {
        "softmax_scale": softmax_scale,
        "causal": causal,
        "window_size": window_sides(window_size),
        "softcap": softcap,
        "deterministic": deterministic,
        "return_lse": return_lse,
        "max_seqlen_q": hints[0] if hints else 0,
        "max_seqlen_k": hints[1] if hints else 0,
    }
    if not is_paged:
        packed = "qkv" if "qkv" in arrays else "kv" if "kv" in arrays else None
        options |= {"packed": packed, "is_varlen": hints is not None, "dropout_p": dropout}
    results = (VARLEN_PAGED if is_paged else DENSE)(arrays, scalars(options))
    out = results["out"]
    return (out, results["lse"], out[:0].reshape(0)) if return_lse else out


def _probability(dropout_p: Any) -> float:
    value = dropout_p if type(dropout_p) is float else check_number("dropout_p", scalar("dropout_p", dropout_p))
    if not 0 <= value < 1:
        raise ValueError(f"dropout_p is {value}; it needs to be at least 0 and below 1")
    return value


def flash_attn_with_kvcache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    k: Any = None,
    v: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    cache_seqlens: Any = None,
    cache_batch_idx: Any = None,
    cache_leftpad: Any = None,
    block_table: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Any = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """FlashAttention-2's call that appends k and v to the caches in place, if they are given, and attends to them.

    The other arguments are those of `flash_attn_func`. As upstream, it has no gradient.

    Notation:
        B: sequences in the batch.
        Sq, Sn: query tokens and new keys per sequence.
        Hq, Hk: query heads and KV heads.
        D: the head size.
        rows: sequences that the cache can hold.
        capacity: tokens per row.
        pages: pages in the cache.
        P: tokens per page.
        max_pages: the width of the block table.
        R: rotated channels, a multiple of 16.

    Args:
        q: [B, Sq, Hq, D].
        k_cache, v_cache: [rows, capacity, Hk, D], or [pages, P, Hk, D] with `block_table`.
        k, v: [B, Sn, Hk, D].
        rotary_cos, rotary_sin: [positions, R / 2]. They rotate the new keys and the queries, from the position
            `cache_seqlens` on. Unless the call is causal or windowed, all queries of a sequence have that position.
        cache_seqlens: [B] or an integer, where each sequence ends before the append. It is not updated. None means that
            the caches are full.
        cache_batch_idx: [B], each sequence's row.
        cache_leftpad: [B], the slots before each sequence's first key.
        block_table: [rows, max_pages], the pages of each row.
        rotary_interleaved: whether neighbouring channels form a pair, or those that are R / 2 apart.
        num_splits: a performance hint. 0 is the automatic choice.

    Returns:
        out, of q's shape. With `return_softmax_lse`, (out, lse), where lse is fp32 [B, Hq, Sq].

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together. A length or a page out of range raises it only on the CPU or
            with RTC_ATTN_CHECK=1, and otherwise gives NaN for that sequence.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.flash_attn_2 import flash_attn_with_kvcache
        >>> k_cache, v_cache = np.zeros((2, 2, 32, 2, 64), np.float16)  # each has 2 rows of 32 tokens
        >>> q, k, v = (np.ones((2, 1, heads, 64), np.float16) for heads in (8, 2, 2))
        >>> flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=[20, 9]).shape
        (2, 1, 8, 64)
        >>> np.argwhere(k_cache[:, :, 0, 0]).tolist()  # the row and the position of each new key
        [[0, 20], [1, 9]]
    """
    length = one_length(cache_seqlens)
    arrays = {
        "q": q,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "k": k,
        "v": v,
        "rotary_cos": rotary_cos,
        "rotary_sin": rotary_sin,
        "cache_seqlens": cache_seqlens if length is None else None,
        "cache_batch_idx": cache_batch_idx,
        "cache_leftpad": cache_leftpad,
        "block_table": block_table,
        "alibi_slopes": alibi_slopes,
    }
    options = {
        "appends": k is not None or v is not None,
        "has_one_length": length is not None,
        "rotary_interleaved": rotary_interleaved,
        "softmax_scale": softmax_scale,
        "causal": causal,
        "window_size": window_sides(window_size),
        "softcap": softcap,
        "num_splits": num_splits,
        "return_lse": flag("return_softmax_lse", return_softmax_lse),
        "max_seqlen_k": 0 if length is None else longest("cache_seqlens", length),
    }
    results = KVCACHE(arrays, scalars(options), length)
    return (results["out"], results["lse"]) if options["return_lse"] else results["out"]
