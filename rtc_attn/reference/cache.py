"""Cache writes, and the slots that they go to."""

from __future__ import annotations

import numpy as np

from rtc_attn.problems import MAX_PAGES, AppendKv, CacheSlots
from rtc_attn.reference.numbers import Array, find_scale, rescale
from rtc_attn.reference.tokens import count_tokens, locate


def check_slots(slots: Array, capacity: int) -> None:
    for token in np.flatnonzero(slots >= np.int64(capacity))[:1]:
        raise ValueError(f"slots[{token}] is {slots[token]}; token {token} needs one of the cache's {capacity} slots")


def append_kv(problem: AppendKv[Array]) -> None:
    kept = problem.slots >= 0
    for side in problem.sides:
        source, scale = side.source[kept], side.scale
        place = np.divmod(problem.slots[kept], side.cache.shape[1])
        if isinstance(scale, np.ndarray):
            if problem.dynamic:
                scale[..., :1][place] = find_scale(source, side.cache.dtype, (2,))
            scale = scale[place]
        side.cache[place] = rescale(source, side.cache.dtype, scale, divides=True)


def cache_slots(problem: CacheSlots[Array]) -> None:
    sequence, index = locate(problem.tokens)
    position = (problem.seq_lens - count_tokens(problem.tokens))[sequence] + index
    tokens = np.flatnonzero((position >= 0) & (position < problem.row_slots))
    entry, offset = np.divmod(position[tokens], problem.block_size)
    page = problem.block_table[sequence[tokens], entry].astype(np.int64)
    problem.slots[...] = -1
    problem.slots[tokens] = np.where((page >= 0) & (page < MAX_PAGES), page * problem.block_size + offset, -1)
