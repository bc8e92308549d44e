"""From the arguments of an MLA call, dense or sparse, to its problem. Queries, cache and scales come as halves:
one for the latent channels and one for the rope's."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from rtc_attn.core.arguments import Arguments, check_flag, check_shape
from rtc_attn.core.dtypes import EIGHT_BIT, FLOAT16S, INDICES, QUANTIZED, Dtype
from rtc_attn.core.limits import MAX_LENGTH, MAX_PAGES, check_limit
from rtc_attn.core.views import View
from rtc_attn.ops.attention.batch import check_batch, check_lengths, check_paged_batch, check_pages
from rtc_attn.ops.attention.checks import (
    check_common,
    check_groups,
    query_dtypes,
    query_layouts,
    row_statistic,
    sort_scale,
)
from rtc_attn.ops.attention.problem import Batch, Scaled
from rtc_attn.ops.merge_states import LseForm
from rtc_attn.ops.mla.cache import CacheParts, check_latent_cache, check_width, with_heads
from rtc_attn.ops.mla.config import MAX_LATENT_DIM, MAX_ROPE_DIM
from rtc_attn.ops.mla.pairs import halves_of, halves_of_scales, members
from rtc_attn.ops.mla.problem import KeyList, LatentCache, Mla
from rtc_attn.ops.mla.reference import check_listed_pages
from rtc_attn.ops.varlen import check_starts, with_token_axis
from rtc_attn.runtime.host import Host


def check_mla_attention(
    args: Arguments,
    *,
    v_dim: object,
    kv_format: object = None,
    causal: object = True,
    window: object = None,
    chunk: object = None,
    **keywords: Any,
) -> Mla[View]:
    """`keywords` are those of `_check_mla`."""
    parts = check_latent_cache(args, "kv_cache", kv_format, v_dim)
    q = _check_queries(args, query_layouts(args), parts)
    batch, table = check_paged_batch(args, q[0], parts.latent, causal, window, chunk)
    return _check_mla(args, batch, q, parts, table, **keywords)


def _check_queries(args: Arguments, layouts: Sequence[str], parts: CacheParts) -> tuple[View, View]:
    """The halves of "q", which went through `spread`, in the caller's layout."""
    given = [args.array(name, query_dtypes(args), *layouts) for name in members(args, "q")]
    for view, width in zip(given, parts.widths if len(given) == 2 else [sum(parts.widths)], strict=True):
        check_shape(view, (*given[0].shape[:-1], width), "to match the channels of the cache")
    latent, rope = given if len(given) == 2 else halves_of(given[0], parts.widths[0])
    check_width(f"the latent width of {latent.name}", latent, MAX_LATENT_DIM)
    check_width(f"the rope width of {rope.name}", rope, MAX_ROPE_DIM)
    check_groups(latent, parts.latent)
    _check_dtypes([latent, rope], [] if parts.group_scales else [parts.latent, parts.rope])
    return latent, rope


def _check_dtypes(queries: list[View], keys: list[View]) -> None:
    """All that is not quantised has one dtype."""
    wide = [view for view in (*queries, *keys) if view.dtype not in QUANTIZED]
    for view in wide:
        if view.dtype != wide[0].dtype:
            raise TypeError(
                f"{view.name} has the dtype {view.dtype} and {wide[0].name} has {wide[0].dtype}; "
                "it needs the same, or 8 bits"
            )
    if wide and wide[0] not in queries and wide[0].dtype not in FLOAT16S:
        raise TypeError(f"{wide[0].name} has the dtype {wide[0].dtype}; with an 8-bit q it needs 16 or 8 bits")


def _check_mla(
    args: Arguments,
    batch: Batch[View],
    q: tuple[View, View],
    parts: CacheParts,
    table: View | None,
    *,
    scale: object,
    return_max_logits: object = False,
    bare_lse: bool = False,
    **keywords: Any,
) -> Mla[View]:
    """With `return_max_logits` the call has a result "max_logits". `keywords` are those of `check_common`."""
    shape = (*q[0].shape[:-1], parts.v_dim)
    dtype = next((half.dtype for half in q if half.dtype not in EIGHT_BIT), Dtype.bf16)
    q_latent, q_rope = _scaled_halves(
        args, "q_scale", [with_token_axis(half) for half in q], shape[:-1], with_token_axis, batch, parts
    )
    wants_max = check_flag("return_max_logits", return_max_logits)
    common = check_common(args, batch, table, shape, dtype, scale, **keywords)
    return Mla(
        **vars(replace(common, lse_form=LseForm.bare) if bare_lse else common),
        q_latent=q_latent,
        q_rope=q_rope,
        cache=_scaled_cache(args, batch, parts),
        max_logits=row_statistic(args, "max_logits", shape) if wants_max else None,
    )


def _scaled_cache(args: Arguments, batch: Batch[View], parts: CacheParts) -> LatentCache[View]:
    """The parts of a cache under "k_scale"."""
    if parts.group_scales:
        _check_scale_of_packed_rows(args, parts)
    slots = parts.latent.shape[: parts.rank - 1]
    latent, rope = _scaled_halves(args, "k_scale", [parts.latent, parts.rope], slots, with_heads, batch, parts)
    for scale in (latent.per_token, rope.per_token):
        if args.chip and scale and scale.shape[3] != 1 and any(scale.strides[:2]):
            raise ValueError(
                f"{scale.name} varies along the channels and also along the pages or slots; "
                "on a GPU it needs to be constant along one or the other"
            )
    return LatentCache(latent, rope, parts.group_scales)


def _check_scale_of_packed_rows(args: Arguments, parts: CacheParts) -> None:
    names = members(args, "k_scale")
    if len(names) == 2:
        raise ValueError(f"k_scale is a pair; the packed rows of {parts.latent.name} need one scale for both parts")
    scale = args.scale("k_scale")
    if (
        isinstance(scale, View)
        and scale.ndim == parts.rank
        and any(n != 1 for n in (*scale.shape[:2], scale.shape[-1]))
    ):
        raise ValueError(
            f"{scale.name} has the shape {list(scale.shape)}; the packed rows of {parts.latent.name} hold their own "
            "scales, so it needs one value, [Hk] or [B, Hk]"
        )


def _scaled_halves(
    args: Arguments,
    name: str,
    halves: list[View],
    leading: tuple[int, ...],
    standard: Callable[[View], View],
    batch: Batch[View],
    parts: CacheParts,
) -> list[Scaled[View]]:
    """`standard` took the halves from the caller's shape, `leading` and then a width, to the problem's."""
    scales = halves_of_scales([args.scale(member) for member in members(args, name)], len(leading) + 1, parts.widths)
    scaled = [
        sort_scale(scale, half, (*leading, half.shape[3]), standard, batch.sequences, parts.latent.shape[2])
        for scale, half in zip(scales, halves, strict=True)
    ]
    return scaled if batch.sequences else [Scaled(half) for half in halves]  # no sequence has a scale to read


def check_mla_indices(problem: Mla[View], host: Host) -> None:
    if table := problem.block_table:
        batch = host(problem.batch)
        check_lengths(batch, table.name)
        check_pages(batch, host(table), table.name, *problem.cache.latent.values.shape[:2])


def check_sparse_mla_attention(
    args: Arguments,
    *,
    v_dim: object,
    kv_format: object = None,
    extra_kv_format: object = None,
    is_batched: bool = False,
    **keywords: Any,
) -> Mla[View]:
    """`keywords` are those of `_check_mla`. With `is_batched`, q is [B, Sq, Hq, D], indices [B, Sq, topk] and their
    lengths [B]. `args` may hold a second list of slots: "extra_kv_cache", "extra_indices" and "extra_topk_lens"."""
    parts = _check_one_head(check_latent_cache(args, "kv_cache", kv_format, v_dim))
    q = _check_queries(args, ["[B, Sq, Hq, D]" if is_batched else "[T, Hq, D]"], parts)
    batch, table = _check_sequences(args, q[0], parts)
    problem = _check_mla(args, batch, q, parts, table, **keywords)
    lists = [_check_list(args, "", q[0], problem.cache)]
    if any(name.startswith("extra_") for name in args.given):
        extra_format = kv_format if extra_kv_format is None else extra_kv_format
        extra = _check_one_head(check_latent_cache(args, "extra_kv_cache", extra_format, v_dim, "extra_kv_format"))
        _check_alike(extra, parts, table)
        for scale in map(args.scale, members(args, "k_scale")):
            if isinstance(scale, View) and scale.size != 1:
                raise ValueError(f"{scale.name} has {scale.size} values; with {extra.latent.name} it needs one")
        lists.append(_check_list(args, "extra_", q[0], _scaled_cache(args, batch, extra)))
    elif extra_kv_format is not None:
        raise ValueError("extra_kv_format was given without extra_kv_cache, whose format it names")
    return replace(problem, lists=tuple(lists))


def _check_one_head(parts: CacheParts) -> CacheParts:
    if parts.latent.shape[2] != 1:
        raise ValueError(f"{parts.latent.name} has {parts.latent.shape[2]} heads; sparse attention needs 1")
    return parts


def _check_sequences(args: Arguments, q: View, parts: CacheParts) -> tuple[Batch[View], View | None]:
    pages, block_size = parts.latent.shape[:2]
    check_limit(parts.latent.name, pages, "pages", MAX_PAGES)
    table = args.optional("block_table", INDICES, "[B, max_pages]")
    if "cu_seqlens_q" not in args.given:
        table = table and check_shape(table, (q.shape[0], table.shape[1]), "with a row for each token, or cu_seqlens_q")
    elif table is None:
        raise ValueError("cu_seqlens_q was given without block_table; it needs the table whose rows it picks")
    counted = table or q
    q_len = q.shape[1] if q.ndim == 4 else 1
    batch = check_batch(args, counted.shape[0], counted.name, q.shape[0], q_len, False, None, None)
    return replace(batch, max_slots=min((table.shape[1] if table else pages) * block_size, MAX_LENGTH)), table


def _check_list(args: Arguments, prefix: str, q: View, cache: LatentCache[View]) -> KeyList[View]:
    layouts = ("[B, Sq, topk]", "[B]") if q.ndim == 4 else ("[T, topk]", "[T]")
    indices = args.array(f"{prefix}indices", INDICES, layouts[0])
    lengths = args.optional(f"{prefix}topk_lens", INDICES, layouts[1])
    check_shape(indices, (*q.shape[:-2], indices.shape[-1]), f"to match {q.name}")
    check_limit(indices.name, indices.shape[-1], "entries for each token")
    return KeyList(
        cache,
        indices if q.ndim == 4 else indices.with_axis(1),
        lengths and check_shape(lengths, q.shape[:1], f"to match {q.name}"),
    )


def _check_alike(extra: CacheParts, parts: CacheParts, table: View | None) -> None:
    def tokens_of(cache: CacheParts) -> str:
        if cache.format and cache.format.rope.length == 0:
            return "DeepSeek V4.1's rows"  # of which one kernel reads both kinds
        if cache.format:
            return f"{cache.format.name}'s rows in {cache.latent.dtype}"
        return " + ".join(f"{part.shape[3]} {part.dtype}" for part in (cache.latent, cache.rope))

    if tokens_of(extra) != tokens_of(parts):
        raise ValueError(
            f"{extra.latent.name} has tokens of {tokens_of(extra)}; "
            f"it needs those of {parts.latent.name}, {tokens_of(parts)}"
        )
    if table:
        raise ValueError(f"{extra.latent.name} was given with {table.name}; it needs indices that are slots")


def check_sparse_indices(problem: Mla[View], host: Host) -> None:
    if table := problem.block_table:
        batch, (keys,) = host(problem.batch), problem.lists
        check_starts(batch.cu_seqlens_q, "cu_seqlens_q", batch.q_rows)
        sizes = keys.cache.latent.values.shape[:2]
        check_listed_pages(batch, host(keys.indices), host(keys.lengths), host(table), table.name, *sizes)
