"""Multi-head latent attention over the keys that each query token lists."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from rtc_attn.core.arguments import Arguments, check_limit, check_shape
from rtc_attn.core.dtypes import INDICES
from rtc_attn.core.views import View
from rtc_attn.ops.attention.batch import check_batch
from rtc_attn.ops.attention.problem import MAX_LENGTH, MAX_PAGES, Batch, KeyList, LatentCache, Mla
from rtc_attn.ops.mla import reference as mla
from rtc_attn.ops.mla.cache import CacheParts, check_cache
from rtc_attn.ops.mla.checks import check_mla, check_queries, scaled_cache
from rtc_attn.ops.mla.launch import launch_mla
from rtc_attn.ops.mla.pairs import spread
from rtc_attn.reference.tokens import check_starts
from rtc_attn.runtime.host import Host
from rtc_attn.runtime.operation import Operation


def sparse_mla_attention(
    q: Any,
    kv_cache: Any,
    indices: Any,
    *,
    scale: float,
    v_dim: int = 512,
    topk_lens: Any = None,
    block_table: Any = None,
    cu_seqlens_q: Any = None,
    q_scale: Any = None,
    k_scale: Any = None,
    kv_format: str | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    out_scale: Any = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    num_splits: int | None = None,
) -> Any:
    """MLA in which each query token, of a decode step or a prompt, sees only the keys that it lists.

    There is no causal rule. An index out of range is unused, wherever it stands, and a repeated one counts each time.
    The result is [T, Hq, v_dim]. A token with no key gives out = 0 and lse = -inf.

    Args:
        q: [T, Hq, W], or the pair (q_nope, q_rope), as for `mla_attention`.
        kv_cache, scale, v_dim, kv_format: as for `mla_attention`, with one cache head.
        indices: [T, topk], shared by all heads. Each is a slot, page * block_size + offset; or with `block_table`, a
            position in the token's sequence.
        topk_lens: [T], how many leading indices count, clamped to 0 and topk.
        block_table: [B, max_pages], the pages of each sequence.
        cu_seqlens_q: [B + 1], with `block_table`: the tokens of each sequence. Without it each token is a sequence.
        q_scale, k_scale, softcap, sinks, out, out_dtype, out_scale, return_lse: as for `mla_attention`.
        batch_invariant: a token's bits do not depend on the other tokens.
        num_splits: a hint for speed, which never changes more than rounding.
    """
    arrays = {
        **spread("q", q),
        **spread("kv_cache", kv_cache),
        "indices": indices,
        "topk_lens": topk_lens,
        "block_table": block_table,
        "cu_seqlens_q": cu_seqlens_q,
        **spread("q_scale", q_scale),
        **spread("k_scale", k_scale),
        "sinks": sinks,
        "out": out,
        "out_scale": out_scale,
    }
    options = {
        "scale": scale,
        "v_dim": v_dim,
        "kv_format": kv_format,
        "softcap": softcap,
        "out_dtype": out_dtype,
        "return_lse": return_lse,
        "batch_invariant": batch_invariant,
        "num_splits": num_splits,
    }
    results = _OPERATION(arrays, options)
    return (results["out"], results["lse"]) if return_lse else results["out"]


def check(
    args: Arguments, *, v_dim: object, kv_format: object = None, is_batched: bool = False, **keywords: Any
) -> Mla[View]:
    """`keywords` are those of `check_mla`. With `is_batched`, q is [B, Sq, Hq, D], indices [B, Sq, topk] and their
    lengths [B]. `args` may hold a second list of slots: "extra_kv_cache", "extra_indices" and "extra_topk_lens"."""
    parts = _check_one_head(check_cache(args, "kv_cache", kv_format, v_dim))
    q = check_queries(args, ["[B, Sq, Hq, D]" if is_batched else "[T, Hq, D]"], parts)
    batch, table = _check_sequences(args, q[0], parts)
    problem = check_mla(args, batch, q, parts, table, **keywords)
    lists = [_check_list(args, "", q[0], problem.cache)]
    if any(name.startswith("extra_") for name in args.given):
        extra = _check_one_head(check_cache(args, "extra_kv_cache", kv_format, v_dim))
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


def check_indices(problem: Mla[View], host: Host) -> None:
    if table := problem.block_table:
        batch, (keys,) = host(problem.batch), problem.lists
        check_starts(batch.cu_seqlens_q, "cu_seqlens_q", batch.q_rows)
        sizes = keys.cache.latent.values.shape[:2]
        mla.check_listed_pages(batch, host(keys.indices), host(keys.lengths), host(table), table.name, *sizes)


_OPERATION = Operation(check, launch_mla, mla.mla, check_indices)
