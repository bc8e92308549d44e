"""Reading tokens out of a cache, and copying them within it."""

from __future__ import annotations

import numpy as np

from rtc_attn.core.numerics import Array, rescale
from rtc_attn.ops.block_attention.problem import CopyKv, GatherKv


def gather_kv(problem: GatherKv[Array]) -> None:
    kept = problem.slots >= 0
    place = np.divmod(problem.slots[kept], problem.sides[0].cache.shape[1])
    for side in problem.sides:
        scale = side.scale[place] if isinstance(side.scale, np.ndarray) else side.scale
        side.source[...] = 0
        side.source[kept] = rescale(side.cache[place], side.source.dtype, scale, divides=False)


def copy_kv(problem: CopyKv[Array]) -> None:
    kept = (problem.sources >= 0) & (problem.destinations >= 0)
    block_size = problem.pairs[0][0].shape[1]
    source, destination = (np.divmod(slots[kept], block_size) for slots in (problem.sources, problem.destinations))
    for pair in problem.pairs:
        for cache, tokens in [(cache, cache[source]) for cache in pair]:
            cache[destination] = tokens
