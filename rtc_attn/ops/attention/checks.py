"""From the arguments of an attention call to its problem. MLA and the compat modules share these checks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rtc_attn.core.arguments import (
    Arguments,
    check_broadcast,
    check_flag,
    check_integer,
    check_number,
    check_one_value,
    check_shape,
)
from rtc_attn.core.dtypes import EIGHT_BIT, FLOAT16S, FLOATS, FP8, INDICES, QUANTIZED_PAGES, Dtype
from rtc_attn.core.limits import MAX_LENGTH, check_any_head_dim, check_head_dim, check_limit
from rtc_attn.core.nvfp4 import channels_of
from rtc_attn.core.views import View
from rtc_attn.ops.attention.batch import check_batch, check_lengths, check_paged_batch, check_pages
from rtc_attn.ops.attention.column_mask import RANGES, check_column_ranges
from rtc_attn.ops.attention.dropout import check_dropout
from rtc_attn.ops.attention.problem import AnyAttention, Attention, Batch, Hints, Scaled
from rtc_attn.ops.attention.variant.code import BoundVariant, VariantCode
from rtc_attn.ops.attention.variant.window import fold_window
from rtc_attn.ops.kv_cache.layout import as_nhd, check_caches, check_no_channel_scales
from rtc_attn.ops.merge_states import LseForm
from rtc_attn.ops.operands import check_integers_have_scale, check_keys_and_values, check_out
from rtc_attn.ops.varlen import with_token_axis
from rtc_attn.runtime.host import Host

MAX_HEADS = 2**24  # a slice of a packed q has up to 64 tokens, and counts its (token, head) pairs in an int
# As `return_lse`, this asks for denominators in place of the LSE. Only `merge_partial_states` can read them.
DENOMINATORS = "denominators"

# What the operations that take these keywords declare alike.
ATTENTION_DECLARATIONS: dict[str, Any] = {
    "resizes": True,
    "grows": {"k": 1, "v": 1, "mask": 3, "bias": 3},
    "output": "out",
    "index_lists": (
        *("seq_lens", "seq_lens_q", "seq_lens_k", "cu_seqlens_q", "cu_seqlens_k", "kv_starts"),
        *("block_table", "indices", "topk_lens", "extra_indices", "extra_topk_lens", "seed"),
    ),
    "float_lists": ("q_scale", "k_scale", "v_scale", "out_scale", "alibi_slopes", "sinks", "bias"),
    "bool_lists": ("mask", "tree_mask"),
    "results": ("out", "lse"),
    "length_hints": ("max_seqlen_q", "max_seqlen_k"),
    "json_option": VariantCode,
}


def query_dtypes(args: Arguments) -> tuple[Dtype, ...]:
    return (*(FLOAT16S if args.chip else FLOATS), *EIGHT_BIT)


def query_layouts(args: Arguments) -> list[str]:
    return ["[T, Hq, D] with cu_seqlens_q"] if "cu_seqlens_q" in args.given else ["[B, Hq, D]", "[B, Sq, Hq, D]"]


def check_paged_attention(
    args: Arguments,
    *,
    layout: object,
    kv_format: object,
    causal: object = True,
    window: object = None,
    chunk: object = None,
    **keywords: Any,
) -> Attention[View]:
    """Besides the arrays of `paged_attention`, `args` may hold "cache_rows" and "value_q"."""
    q = args.array("q", query_dtypes(args), *query_layouts(args))
    k, v = check_caches(args, layout, kv_format)
    batch, table = check_paged_batch(args, q, k, causal, window, chunk)

    def nhd(view: View) -> View:
        return as_nhd(view, layout)

    return _check_keywords(args, batch, q, nhd(k), nhd(v), nhd, table, **keywords)


def check_attention(
    args: Arguments,
    *,
    kv_format: object = None,
    causal: object = False,
    window: object = None,
    chunk: object = None,
    mask_is_causal: bool = False,
    dropout: object = 0.0,
    deterministic: object = False,
    **keywords: Any,
) -> Attention[View]:
    """Besides the arrays of `attention`, `args` may hold "cache_rows" and "value_q", and q alone may be packed."""
    starts = args.optional("cu_seqlens_q", INDICES, "[B + 1]")
    packs_k = "cu_seqlens_k" in args.given
    q = args.array("q", query_dtypes(args), "[T, Hq, D] with cu_seqlens_q" if starts else "[B, Sq, Hq, D]")
    k, v = check_keys_and_values(
        args, "k", "v", kv_format, "[T, Hk, D] with cu_seqlens_k" if packs_k else "[B, Sk, Hk, D]"
    )
    if starts and not starts.size:
        raise ValueError(f"{starts.name} is empty; it needs [B + 1] entries")
    if "seq_lens_k" in args.given:
        args.given["seq_lens"] = args.array("seq_lens_k", INDICES, "[B]")
    if "tree_mask" in args.given and "seq_lens_q" in args.given:
        raise ValueError("tree_mask was given with seq_lens_q; it needs every sequence to have all Sq queries")
    count, q_len = (starts.size - 1, 1) if starts else q.shape[:2]
    causal = check_flag("causal", causal) or mask_is_causal
    batch = check_batch(args, count, (starts or q).name, q.shape[0], q_len, causal, window, chunk)

    def as_pages(view: View) -> View:
        return view.with_axis(0) if packs_k else view

    if not packs_k and batch.cache_rows is None:
        check_shape(k, (count, *k.shape[1:]), f"to match {(starts or q).name}")
    rows, slots = as_pages(k).shape[:2]
    check_limit(k.name, slots, "tokens")
    batch = replace(batch, max_slots=slots, cache_row_count=min(rows, MAX_LENGTH))
    problem = _check_keywords(args, batch, q, k, v, as_pages, None, **keywords)
    for dense in (problem.bias, problem.mask):
        if dense and dense.shape[-1] not in (1, slots) and not (batch.seq_lens or batch.kv_starts):
            raise ValueError(f"{dense.name} covers {dense.shape[-1]} keys; it needs 1 or the {slots} of {k.name}")
    if RANGES in args.given:
        problem = replace(problem, column_mask=check_column_ranges(args, problem, mask_is_causal))
    check_flag("deterministic", deterministic)  # which only the backward pass needs
    if drops := check_dropout(args, dropout):
        if problem.tree_mask:
            raise ValueError("dropout was given with tree_mask; a tree of drafts is for inference")
        problem = replace(problem, dropout=drops)
    return problem


def _check_keywords(
    args: Arguments,
    batch: Batch[View],
    given_q: View,
    given_k: View,
    given_v: View,
    as_pages: Callable[[View], View],
    table: View | None,
    *,
    scale: object = None,
    variant: tuple[VariantCode, tuple[int, ...]] | None = None,
    **keywords: Any,
) -> Attention[View]:
    """`as_pages` takes k, v and their scales from the caller's layout to [pages, block_size, Hk, D]."""
    q, k, v = with_token_axis(given_q), as_pages(given_k), as_pages(given_v)
    _check_heads(q, k, v, is_paged=table is not None)
    if args.chip:
        for view in (q, k):
            args.chip.target.check_multiplies(view.name, view.dtype)

    def scaled(name: str, as_given: View, standard: Callable[[View], View]) -> Scaled[View]:
        found = sort_scale(args.scale(name), standard(as_given), as_given.shape, standard, batch.sequences, k.shape[2])
        if args.chip and found.per_token and found.per_token.shape[-1] != 1:
            raise ValueError(f"{name} has {found.per_token.shape[-1]} values along its last axis; on a GPU it needs 1")
        return found if batch.sequences else Scaled(found.values)  # rows outside any sequence have no scale to read

    shape = (*given_q.shape[:-1], channels_of(v))
    value_q = args.optional("value_q", [q.dtype])
    dtype = Dtype.bf16 if q.dtype in EIGHT_BIT else q.dtype
    scale = int(q.shape[3]) ** -0.5 if scale is None else scale  # the size may be symbolic
    bound, window = fold_window(_bind(args, *variant), batch.window) if variant else (None, batch.window)
    common = check_common(args, replace(batch, window=window), table, shape, dtype, scale, **keywords)
    return Attention(
        **vars(common),
        q=scaled("q_scale", given_q, with_token_axis),
        k=scaled("k_scale", given_k, as_pages),
        v=scaled("v_scale", given_v, as_pages),
        value_q=value_q and with_token_axis(check_shape(value_q, shape, f"to match {q.name} and {v.name}")),
        variant=bound,
    )


def _bind(args: Arguments, code: VariantCode, scalars: tuple[int, ...]) -> BoundVariant[View]:
    if args.chip is None and (isinstance(code.score, str) or isinstance(code.keep, str)):
        raise ValueError("variant was given with arrays on the CPU; its C++ runs only on a GPU, so it needs functions")
    return BoundVariant(code, scalars, tuple(args.array(f"variant.{name}", [dtype]) for name, dtype, _ in code.arrays))


def check_common(
    args: Arguments,
    batch: Batch[View],
    table: View | None,
    out_shape: tuple[int, ...],
    default_dtype: Dtype,
    scale: object,
    *,
    softcap: object = None,
    out_dtype: object = None,
    return_lse: object = False,
    batch_invariant: object = False,
    num_splits: object = None,
    sm_margin: object = 0,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
) -> AnyAttention[View]:
    """The keywords that do not depend on how queries, keys and values are stored."""
    count, q_len, heads = batch.sequences, batch.q_len, out_shape[-2]
    check_limit("q", heads, "heads", MAX_HEADS)
    check_limit("q", q_len * heads, "(token, head) pairs in a sequence")
    for name in ("bias", "mask", "tree_mask"):
        if batch.cu_seqlens_q and name in args.given:
            raise ValueError(f"{name} was given with cu_seqlens_q; it needs a q with a batch axis")
    bias, mask = (
        view and check_broadcast(view, (count, heads, q_len, view.shape[-1] if view.ndim else 1))
        for view in (args.optional("bias", FLOATS), args.optional("mask", [Dtype.boolean]))
    )
    max_keys = min([MAX_LENGTH, *(view.shape[-1] for view in (bias, mask) if view and view.shape[-1] != 1)])
    tree_mask = args.optional("tree_mask", [Dtype.boolean], "[Sq, Sq]", "[B, Sq, Sq]")
    if tree_mask:
        check_shape(tree_mask, (*tree_mask.shape[:-2], q_len, q_len), "to match the tokens of q")
        tree_mask = check_broadcast(tree_mask, (count, q_len, q_len))
    cap = 0.0 if softcap is None else check_number("softcap", softcap)
    if cap and cap < 1e-30:
        raise ValueError(f"softcap is {cap}; it needs to be positive, or 0 or None for no cap")
    sinks = args.optional("sinks", (*FLOATS, *FP8), "[Hq]")
    out = check_out(args, out_shape, (*args.floats, *EIGHT_BIT), out_dtype, default_dtype)
    lse, lse_form = _check_lse(args, return_lse, out_shape)
    return AnyAttention(
        batch=replace(batch, max_keys=max_keys),
        block_table=table,
        scale=check_number("scale", scale),
        softcap=cap,
        alibi_slopes=_check_slopes(args, count, heads),
        bias=bias,
        mask=mask,
        tree_mask=tree_mask,
        sinks=sinks and check_shape(sinks, (heads,), "with one value for each query head"),
        out=with_token_axis(out),
        out_scale=_check_out_scale(args, out),
        lse=lse,
        lse_form=lse_form,
        batch_invariant=check_flag("batch_invariant", batch_invariant),
        hints=Hints(
            max_seqlen_q,
            max_seqlen_k,
            num_splits=0 if num_splits is None else check_integer("num_splits", num_splits, 0),
            sm_margin=check_integer("sm_margin", sm_margin, 0),
        ),
        plan=args.optional("plan", [Dtype.int32]),
    )


def _check_slopes(args: Arguments, count: int, heads: int) -> View | None:
    slopes = args.optional("alibi_slopes", (*FLOATS, *FP8), "[Hq]", "[B, Hq]")
    if slopes is None:
        return None
    check_shape(slopes, (*slopes.shape[:-1], heads), "with one value for each query head")
    slopes = check_broadcast(slopes, (count, heads))
    return slopes if count else None  # rows outside any sequence have no slope to read


def _check_out_scale(args: Arguments, out: View) -> View | float:
    scale = args.divisor("out_scale")
    check_integers_have_scale("out_scale", scale, out)
    return check_one_value(scale) if isinstance(scale, View) else scale or 1.0


def _check_lse(args: Arguments, return_lse: object, out_shape: tuple[int, ...]) -> tuple[View | None, LseForm]:
    if isinstance(return_lse, str) and return_lse == DENOMINATORS:
        return with_token_axis(args.result("lse", args.denominator_dtype, (*out_shape[:-1], 2))), LseForm.max_and_sum
    return row_statistic(args, "lse", out_shape) if check_flag("return_lse", return_lse) else None, LseForm.natural


def row_statistic(args: Arguments, name: str, out_shape: tuple[int, ...]) -> View:
    """A new result with an fp32 for each row of the output, seen as [q_rows, q_len, Hq]."""
    result = args.result(name, Dtype.fp32, out_shape[:-1])
    return result.with_axis(1) if result.ndim == 2 else result


def check_keys_match(q: View, k: View) -> None:
    """In their dtype and head size."""
    if k.dtype not in QUANTIZED_PAGES and k.dtype != q.dtype and not (q.dtype in EIGHT_BIT and k.dtype in FLOAT16S):
        raise TypeError(f"{k.name} has the dtype {k.dtype} and {q.name} has {q.dtype}; it needs the same, or 8 bits")
    if channels_of(k) != q.shape[-1]:
        raise ValueError(f"{k.name} has a head size of {channels_of(k)}; it needs that of {q.name}, {q.shape[-1]}")


def _check_heads(q: View, k: View, v: View, is_paged: bool) -> None:
    check_keys_match(q, k)
    for view in (q, k, v):
        if is_paged:
            check_head_dim(f"the head size of {view.name}", channels_of(view), view.dtype)
        else:
            check_any_head_dim(f"the head size of {view.name}", view.shape[-1])
    check_groups(q, k, " (is the layout right?)")


def check_groups(q: View, k: View, hint: str = "") -> None:
    if 0 in (q.shape[-2], k.shape[2]) or q.shape[-2] % k.shape[2]:
        raise ValueError(
            f"{q.name} has {q.shape[-2]} heads; it needs a multiple of the {k.shape[2]} heads of {k.name}{hint}"
        )


def sort_scale(
    scale: View | float | None,
    values: View,
    given_shape: tuple[int, ...],
    standard: Callable[[View], View],
    count: int,
    kv_heads: int,
) -> Scaled[View]:
    """Sort a scale by what it varies with. `standard` took `values` from `given_shape` to the problem's layout."""
    if not isinstance(scale, View):
        return Scaled(values, 1.0 if scale is None else scale)
    if scale.size == 1:
        scale = scale.relaid((), ())
    if scale.ndim == 2 and kv_heads > 1 and scale.shape == (count, 1) and count in (kv_heads, values.shape[2]):
        raise ValueError(
            f"{scale.name} has the shape {list(scale.shape)}, which could be one value for each of the {count} "
            f"sequences or for each of the {count} heads; it needs [B, Hk] for the first, or for the second "
            f"{'[Hk]' if count == kv_heads else f'the {len(given_shape)} axes of {values.name}'}"
        )
    if scale.ndim <= 2:
        return Scaled(values, check_broadcast(scale, (count, kv_heads)))
    if scale.ndim != len(given_shape):
        raise ValueError(
            f"{scale.name} has the shape {list(scale.shape)}; it needs one value, [Hk], [B, Hk], "
            f"or the {len(given_shape)} axes of {values.name}"
        )
    check_no_channel_scales(scale, values)
    width = 1 if scale.shape[-1] == 1 else given_shape[-1]
    scale = standard(check_broadcast(scale, (*given_shape[:-1], width)))
    if width == 1 and scale.shape[2] == kv_heads and not any(scale.strides[:2]):  # the same for all tokens
        return Scaled(values, scale.relaid((count, kv_heads), (0, scale.strides[2])))
    return Scaled(values, per_token=scale)


def holder_of(problem: Attention[View]) -> str:
    """The caller's name for the array whose rows have room for a sequence's keys."""
    return (problem.block_table or problem.k.values).name


def check_attention_indices(problem: Attention[View], host: Host) -> None:
    batch, holder = host(problem.batch), holder_of(problem)
    check_lengths(batch, holder)
    if problem.block_table is not None:
        check_pages(batch, host(problem.block_table), holder, *problem.k.values.shape[:2])
