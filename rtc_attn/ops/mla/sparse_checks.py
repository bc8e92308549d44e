"""The checks of sparse MLA: each query token's lists of keys."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from rtc_attn.core.arguments import Arguments, check_shape
from rtc_attn.core.dtypes import INDICES
from rtc_attn.core.limits import MAX_LENGTH, MAX_PAGES, check_limit
from rtc_attn.core.views import View
from rtc_attn.ops.attention.batch import check_batch
from rtc_attn.ops.attention.problem import Batch
from rtc_attn.ops.mla.cache import CacheParts, check_latent_cache
from rtc_attn.ops.mla.checks import check_mla, check_queries, scaled_cache
from rtc_attn.ops.mla.problem import KeyList, LatentCache, Mla
from rtc_attn.ops.mla.reference import check_listed_pages
from rtc_attn.ops.varlen import check_starts
from rtc_attn.runtime.host import Host


def check_sparse_mla_attention(
    args: Arguments, *, v_dim: object, kv_format: object = None, is_batched: bool = False, **keywords: Any
) -> Mla[View]:
    """`keywords` are those of `check_mla`. With `is_batched`, q is [B, Sq, Hq, D], indices [B, Sq, topk] and their
    lengths [B]. `args` may hold a second list of slots: "extra_kv_cache", "extra_indices" and "extra_topk_lens"."""
    parts = _check_one_head(check_latent_cache(args, "kv_cache", kv_format, v_dim))
    q = check_queries(args, ["[B, Sq, Hq, D]" if is_batched else "[T, Hq, D]"], parts)
    batch, table = _check_sequences(args, q[0], parts)
    problem = check_mla(args, batch, q, parts, table, **keywords)
    lists = [_check_list(args, "", q[0], problem.cache)]
    if any(name.startswith("extra_") for name in args.given):
        extra = _check_one_head(check_latent_cache(args, "extra_kv_cache", kv_format, v_dim))
        _check_alike(extra, parts, table)
        lists.append(_check_list(args, "extra_", q[0], scaled_cache(args, batch, extra)))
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
