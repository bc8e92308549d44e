"""Helpers for the workloads' arrays: filling them on the GPU, and comparing results on the host."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.limits import ceil_div
from rtc_attn.runtime.gpu import import_cupy

CYCLED_BYTES = 400_000_000  # a timed graph reads this much before it reads anything again, so L2 does not help
DISTINCT_TOKENS = 4099  # drawn on the host; a cache repeats them, each time at other addresses


def copies_to_cycle(bytes_per_call: int, most: int) -> int:
    return min(ceil_div(CYCLED_BYTES, bytes_per_call), most)


@functools.lru_cache(8)
def normal_pool(seed: int, size: tuple[int, ...], dtype: Dtype) -> Any:
    return np.random.default_rng(seed).standard_normal(size, np.float32).astype(dtype.numpy)


def repeated(pool: Any, count: int) -> Any:
    """A device array of `count` items, which repeats those of a host array."""
    source = to_device(pool.reshape(len(pool), -1).view(np.uint8))
    array = import_cupy().empty((count, source.shape[1]), np.uint8)
    for first in range(0, count, len(source)):
        part = array[first : first + len(source)]
        part.data.copy_from_device(source.data, part.nbytes)
    return array.view(pool.dtype).reshape(count, *pool.shape[1:])


def first_middle_last(count: int) -> list[int]:
    return sorted({0, count // 2, count - 1})


def distance(got: Any, exact: Any) -> float:
    """Relative, in the 2-norm."""
    return float(np.linalg.norm(got - exact) / np.linalg.norm(exact))


def to_device(array: Any) -> Any:
    """CuPy takes FP8 only as a view of bytes."""
    return import_cupy().asarray(array.view(f"u{array.itemsize}")).view(array.dtype)


def to_host(out: Any) -> Any:
    return out.get().astype(np.float32) if hasattr(out, "get") else out.float().cpu().numpy()
