"""AMD aiter's paged attention."""

from dataclasses import replace
from typing import Any

from rtc_attn.compat.scalars import integer, scalar
from rtc_attn.core.arguments import Arguments, check_integer, check_number, check_shape
from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.views import View
from rtc_attn.ops.attention.api import PAGED_ATTENTION
from rtc_attn.ops.attention.checks import check_paged_attention
from rtc_attn.ops.attention.problem import Attention, Packing

__all__ = ["paged_attention_v1"]

_OUR_NAMES = {
    "query": "q",
    "key_cache": "k_cache",
    "value_cache": "v_cache",
    "block_tables": "block_table",
    "cu_query_lens": "cu_seqlens_q",
    "context_lens": "seq_lens",
    "fp8_out_scale": "out_scale",
}
_E4M3 = (Dtype.fp8_e4m3, Dtype.fp8_e4m3fnuz, Dtype.uint8)


def paged_attention_v1(
    out: Any,
    workspace_buffer: Any,
    query: Any,
    key_cache: Any,
    value_cache: Any,
    scale: float,
    block_tables: Any,
    cu_query_lens: Any,
    context_lens: Any,
    max_context_len: int,
    alibi_slopes: Any,
    kv_cache_dtype: str,
    kv_cache_layout: str,
    logits_soft_cap: float,
    k_scale: Any,
    v_scale: Any,
    fp8_out_scale: Any = None,
    partition_size: int = 256,
    mtp: int = 1,
    sliding_window: int = 0,
) -> Any:
    """aiter's decode over a paged cache, which writes its result to `out`.

    Unlike upstream, it takes all sizes of `rtc_attn.paged_attention`, and a sequence with no key gives zeros. A uint8
    array holds the GPU's native FP8: e4m3fnuz on gfx90a and gfx942, and OCP e4m3 elsewhere.

    Notation:
        B: sequences in the batch.
        Hq, Hk: query heads and KV heads.
        D: the head size.
        pages: pages in the cache.
        P: tokens per page.
        max_pages: the width of the block table.
        T: query tokens of all sequences together.

    Args:
        out, query: [T, Hq, D], fp16 or bf16. With `fp8_out_scale`, `out` is FP8 and is divided by that scale.
        workspace_buffer: must have upstream's size, but is not used.
        key_cache, value_cache: [pages, P, Hk, D] if `kv_cache_layout` is "NHD", or [pages, Hk, P, D] for "HND".
        scale, alibi_slopes, logits_soft_cap: the softmax scale, floats [Hq] or None, and the soft cap or 0.
        block_tables, context_lens: integers [B, max_pages] and [B]. The pages and the length of each sequence.
        cu_query_lens: integers [B + 1], or None. With it, only sequences of exactly one query token are computed, and
            all other rows of `out` keep their contents.
        max_context_len, partition_size: are used only to check the table's width and the workspace's size.
        kv_cache_dtype: "auto" for the dtype of `query`, or "fp8" or "fp8_e4m3".
        k_scale, v_scale: one value each, read only for an FP8 cache.
        mtp: the query tokens per sequence, which are causal among themselves. Above 1, `cu_query_lens` must be None.
        sliding_window: how many keys stay visible, including the newest. 0 turns it off.

    Returns:
        `out`. Upstream's original launcher returns nothing.

    Raises:
        TypeError: an argument has the wrong type or dtype, or an FP8 cache has no scales.
        ValueError: shapes or options do not fit together, or the workspace is too small. A length or a page out of
            range raises it only on the CPU or with RTC_ATTN_CHECK=1, and otherwise gives NaN for that sequence.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.aiter import paged_attention_v1
        >>> query, out = np.ones((2, 8, 64), np.float16), np.empty((2, 8, 64), np.float16)
        >>> cache, workspace = np.full((4, 16, 2, 64), 3, np.float16), np.empty(4096, np.uint8)
        >>> out = paged_attention_v1(
        ...     out, workspace, query, cache, cache, scale=64**-0.5, block_tables=[[0, 1], [2, 3]], cu_query_lens=None,
        ...     context_lens=np.array([20, 9]), max_context_len=20, alibi_slopes=None, kv_cache_dtype="auto",
        ...     kv_cache_layout="NHD", logits_soft_cap=0.0, k_scale=None, v_scale=None,
        ... )
        >>> out[:, 0, 0].tolist()
        [3.0, 3.0]
    """
    if kv_cache_dtype not in ("auto", "fp8", "fp8_e4m3"):
        raise ValueError(f'kv_cache_dtype is {kv_cache_dtype!r}; it needs "auto", "fp8" or "fp8_e4m3"')
    if kv_cache_layout not in ("NHD", "HND"):
        raise ValueError(f'kv_cache_layout is {kv_cache_layout!r}; it needs "NHD" or "HND"')
    is_fp8 = kv_cache_dtype != "auto"
    longest, mtp = integer("max_context_len", max_context_len, 0), integer("mtp", mtp, 1)
    arrays = {
        "query": query,
        "key_cache": key_cache,
        "value_cache": value_cache,
        "block_tables": block_tables,
        "cu_query_lens": cu_query_lens,
        "context_lens": context_lens,
        "alibi_slopes": alibi_slopes,
        "k_scale": k_scale if is_fp8 else None,
        "v_scale": v_scale if is_fp8 else None,
        "out": out,
        "fp8_out_scale": fp8_out_scale,
    }
    _check_room(arrays, workspace_buffer, longest, kv_cache_layout, partition_size, mtp)
    options = {
        "layout": kv_cache_layout,
        "is_fp8": is_fp8,
        "scale": scalar("scale", scale),
        "cap": scalar("logits_soft_cap", logits_soft_cap),
        "mtp": mtp,
        "sliding_window": scalar("sliding_window", sliding_window),
    }
    _OPERATION(arrays, options)
    return out


def _check_room(
    arrays: dict[str, Any], workspace: Any, longest: int, layout: str, partition_size: object, mtp: int
) -> None:
    """Upstream's checks of `max_context_len`, which changes at every step and so stays out of the signature."""
    partitions = -(-longest // integer("partition_size", partition_size, 1))
    shapes: list[Any] = [getattr(arrays[name], "shape", ()) for name in ("query", "key_cache", "block_tables")]
    query, cache, table = shapes
    if (len(query), len(cache), len(table)) != (3, 4, 2):
        return  # the operation names what is wrong
    capacity = table[1] * cache[1 if layout == "NHD" else 2]
    if capacity < longest:
        raise ValueError(f"block_tables holds {capacity} keys a row; it needs max_context_len, {longest}")
    needed = table[0] * mtp * query[1] * partitions * (2 * query[2] + 8)
    if not hasattr(workspace, "nbytes"):
        raise TypeError(f"workspace_buffer is a {type(workspace).__name__}; it needs an array of {needed} bytes")
    if workspace.nbytes < needed:
        raise ValueError(f"workspace_buffer has {workspace.nbytes} bytes; it needs {needed}")


def _check(
    args: Arguments, layout: str, is_fp8: bool, scale: object, cap: object, mtp: int, sliding_window: object
) -> Attention[View]:
    device_fp8 = Dtype.fp8_e4m3fnuz if args.chip and args.chip.target.prefers_fnuz else Dtype.fp8_e4m3

    def fp8(name: str) -> View:
        view = args.array(name, _E4M3)
        return view.reinterpreted(device_fp8) if view.dtype is Dtype.uint8 else view

    query = args.array("query", args.floats, "[T, Hq, D]")
    for name in ("key_cache", "value_cache"):
        args.given[name] = fp8(name) if is_fp8 else args.array(name, [query.dtype])
    for name in ("k_scale", "v_scale") if is_fp8 else ():
        if name not in args.given:
            raise TypeError(f"{name} is None; an FP8 cache needs one fp32 value")
    out = fp8("out") if "fp8_out_scale" in args.given else args.array("out", [query.dtype])
    args.given["out"] = check_shape(out, query.shape, "to match query")

    has_starts = "cu_query_lens" in args.given
    if has_starts and mtp > 1:
        raise ValueError(f"mtp is {mtp} and cu_query_lens is given; more than one token needs cu_query_lens=None")
    if not has_starts:
        count = args.array("context_lens", [Dtype.int32, Dtype.int64], "[B]").shape[0]
        if query.shape[0] < count * mtp:
            raise ValueError(f"query has {query.shape[0]} rows; {count} sequences with mtp={mtp} need {count * mtp}")
        for name, view in (("query", query), ("out", out)):
            args.given[name] = view.relaid((count, mtp, *view.shape[1:]), (mtp * view.strides[0], *view.strides))

    if check_number("logits_soft_cap", cap) < 0:
        raise ValueError(f"logits_soft_cap is {cap}; it needs to be positive, or 0 for no cap")
    window = (check_integer("sliding_window", sliding_window, 0) - 1, 0)
    args.rename(_OUR_NAMES)
    problem = check_paged_attention(
        args, layout=layout, kv_format=None, scale=check_number("scale", scale), softcap=cap, window=window
    )
    return replace(problem, batch=replace(problem.batch, packing=Packing.short_sequences)) if has_starts else problem


_OPERATION = PAGED_ATTENTION.with_check(_check, index_lists=("block_tables",))
