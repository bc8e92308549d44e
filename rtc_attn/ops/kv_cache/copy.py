"""Copying tokens within a paged KV cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic

import numpy as np

from rtc_attn.core.arguments import Arguments, check_shape, check_writable
from rtc_attn.core.dtypes import INDICES, Dtype
from rtc_attn.core.numerics import Array
from rtc_attn.core.views import A, View
from rtc_attn.jit.program import Program
from rtc_attn.ops.kv_cache.append import AppendKv, AppendSide, launch_append
from rtc_attn.ops.kv_cache.gather import GatherKv, launch_gather
from rtc_attn.ops.kv_cache.layout import as_nhd, check_caches, check_destinations, check_slots
from rtc_attn.runtime.host import Host
from rtc_attn.runtime.operation import Operation


def copy_kv(
    k_cache: Any,
    v_cache: Any,
    sources: Any,
    destinations: Any,
    *,
    layout: str = "NHD",
    k_scale: Any = None,
    v_scale: Any = None,
) -> None:
    """Copy tokens between the slots of a paged cache, bit for bit. Every source is read before any slot is written.

    Args:
        k_cache, v_cache, layout: as for `paged_attention`.
        sources, destinations: [T], each page * block_size + offset. A pair with a negative slot is skipped.
            Two tokens must not share a destination.
        k_scale, v_scale: per-token scales, which move with their tokens: the cache's shape with a last axis of 1.
    """
    arrays = {"k_cache": k_cache, "v_cache": v_cache, "sources": sources, "destinations": destinations}
    COPY_KV(arrays | {"k_scale": k_scale, "v_scale": v_scale}, {"layout": layout})


@dataclass(frozen=True)
class CopyKv(Generic[A]):
    pairs: tuple[tuple[A, A], ...]  # the caches, and perhaps their scales: [pages, block_size, Hk, width]
    sources: A  # [T]
    destinations: A


def _check(args: Arguments, layout: object) -> CopyKv[View]:
    is_bytes = args.array("k_cache", list(Dtype)).dtype is Dtype.uint8  # whose meaning does not matter here
    k_cache, v_cache = map(check_writable, check_caches(args, layout, Dtype.uint8_offset if is_bytes else None))
    sources = args.array("sources", INDICES, "[T]")
    destinations = check_shape(args.array("destinations", INDICES, "[T]"), sources.shape, "to match sources")

    def scales(name: str) -> View:
        shape = (*as_nhd(k_cache, layout).shape[:3], 1)
        view = check_shape(args.array(name, [Dtype.fp32]), shape, "with a scale for each token and head")
        return as_nhd(check_writable(view), layout)

    pairs = [(k_cache, v_cache)]
    if "k_scale" in args.given or "v_scale" in args.given:
        pairs.append((scales("k_scale"), scales("v_scale")))
    return CopyKv(tuple(pairs), sources, destinations)


def _check_indices(problem: CopyKv[View], host: Host) -> None:
    pages, block_size = problem.pairs[0][0].shape[:2]
    sources, destinations = host(problem.sources), host(problem.destinations)
    check_slots(sources, pages * block_size, "sources")
    check_destinations(np.where(sources < 0, -1, destinations), pages * block_size, "destinations")


def _launch(program: Program, problem: CopyKv[View]) -> None:
    """Through scratch, so that every source is read before any destination is written."""
    count = problem.sources.size
    kept = program.scratch(Dtype.int64, count)
    for pair in problem.pairs:
        k, v = (AppendSide(program.scratch(cache.dtype, count, *cache.shape[2:]), cache, None) for cache in pair)
        launch_gather(program, GatherKv((k, v), problem.sources), problem.destinations, kept)
        launch_append(program, AppendKv((k, v), kept))


def _reference(problem: CopyKv[Array]) -> None:
    kept = (problem.sources >= 0) & (problem.destinations >= 0)
    block_size = problem.pairs[0][0].shape[1]
    source, destination = (np.divmod(slots[kept], block_size) for slots in (problem.sources, problem.destinations))
    for pair in problem.pairs:
        for cache, tokens in [(cache, cache[source]) for cache in pair]:
            cache[destination] = tokens


COPY_KV = Operation(
    name="copy_kv",
    check=_check,
    launch=_launch,
    reference=_reference,
    check_indices=_check_indices,
    index_lists=("sources", "destinations"),
    float_lists=("k_scale", "v_scale"),
    writes=("k_cache", "v_cache", "k_scale", "v_scale"),
)
