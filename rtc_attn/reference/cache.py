"""Cache writes, and the slots that they go to."""

from __future__ import annotations

import numpy as np

from rtc_attn.core.numerics import Array, find_scale, quantize_groups, rescale
from rtc_attn.ops.attention.problem import MAX_PAGES, AppendKv, CacheSlots, Dynamic
from rtc_attn.reference.tokens import count_tokens, locate


def check_slots(slots: Array, capacity: int, name: str = "slots") -> None:
    for token in np.flatnonzero(slots >= np.int64(capacity))[:1]:
        raise ValueError(f"{name}[{token}] is {slots[token]}; token {token} needs one of the cache's {capacity} slots")


def check_destinations(slots: Array, capacity: int, name: str = "slots") -> None:
    check_slots(slots, capacity, name)
    used, counts = np.unique(slots[slots >= 0], return_counts=True)
    for slot in used[counts > 1][:1]:
        first, second = np.flatnonzero(slots == slot)[:2]
        raise ValueError(f"{name}[{first}] and {name}[{second}] are both {slot}; each token needs its own, or -1")


def store_group_scales(scales: Array, place: tuple[Array, Array], found: Array) -> None:
    """Into packed rows, which hold fp32, or exponents as bytes."""
    scales[..., : found.shape[-1]][place] = found if scales.dtype == np.float32 else found.view(np.uint32) >> 23


def append_kv(problem: AppendKv[Array]) -> None:
    kept = problem.slots >= 0
    place = np.divmod(problem.slots[kept], problem.sides[0].cache.shape[1])
    fits = [find_scale(side.source[kept], side.cache.dtype, (2,)) for side in problem.sides if problem.dynamic]
    for index, side in enumerate(problem.sides):
        source, scale = side.source[kept], side.scale
        if not isinstance(scale, np.ndarray):
            side.cache[place] = rescale(source, side.cache.dtype, scale, divides=True)
        elif problem.grouping:
            side.cache[place], found = quantize_groups(source, side.cache.dtype, problem.grouping)
            store_group_scales(scale, place, found)
        else:
            if problem.dynamic:
                scale[..., :1][place] = np.maximum(*fits) if problem.dynamic is Dynamic.shared else fits[index]
            side.cache[place] = rescale(source, side.cache.dtype, scale[place], divides=True)


def cache_slots(problem: CacheSlots[Array]) -> None:
    sequence, index = locate(problem.tokens)
    position = (problem.seq_lens - count_tokens(problem.tokens))[sequence] + index
    tokens = np.flatnonzero((position >= 0) & (position < problem.row_slots))
    entry, offset = np.divmod(position[tokens], problem.block_size)
    page = problem.block_table[sequence[tokens], entry].astype(np.int64)
    problem.slots[...] = -1
    problem.slots[tokens] = np.where((page >= 0) & (page < MAX_PAGES), page * problem.block_size + offset, -1)
