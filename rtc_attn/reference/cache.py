"""Cache writes."""

from __future__ import annotations

import numpy as np

from rtc_attn.problems import AppendKv
from rtc_attn.reference.numbers import Array, find_scale, rescale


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
