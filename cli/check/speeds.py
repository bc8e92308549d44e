"""Three timings that show whether a GPU runs the kernels at a sensible speed. They need 1 GB of its memory."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

import rtc_attn
from rtc_attn.core.dtypes import Dtype

from ..bench.data import repeated, to_device
from ..timing import microseconds

BATCH, LENGTH = 32, 4096


def _normal(dtype: Dtype, count: int, *shape: int) -> Any:
    return repeated(np.random.default_rng(0).standard_normal((min(count, 31), *shape)).astype(dtype.numpy), count)


def _batch(block_size: int) -> list[Any]:
    table = np.random.default_rng(0).permutation(BATCH * LENGTH // block_size).reshape(BATCH, -1)
    return [to_device(array.astype(np.int32)) for array in (table, np.full(BATCH, LENGTH))]


def decode(dtype: Dtype) -> str:
    k, v = (_normal(dtype, BATCH * LENGTH // 16, 16, 8, 128) for _ in "kv")
    took = microseconds([partial(rtc_attn.paged_attention, _normal(dtype, BATCH, 32, 128), k, v, *_batch(16))])
    return f"{took:,.0f} us, {2 * k.nbytes / took / 1e3:,.0f} GB/s"


def prefill(dtype: Dtype) -> str:
    q, k, v = (_normal(dtype, LENGTH, heads, 128).reshape(1, LENGTH, heads, 128) for heads in (32, 8, 8))
    took = microseconds([partial(rtc_attn.attention, q, k, v, causal=True)])
    return f"{took:,.0f} us, {2 * LENGTH**2 * 32 * 128 / took / 1e6:,.1f} TFLOP/s"


def mla(dtype: Dtype) -> str:
    q, cache = _normal(dtype, BATCH, 64, 576), _normal(dtype, BATCH * LENGTH // 64, 64, 576)
    took = microseconds([partial(rtc_attn.mla_attention, q, cache, *_batch(64), scale=0.05)])
    return f"{took:,.0f} us, {2 * BATCH * LENGTH * 64 * (576 + 512) / took / 1e6:,.1f} TFLOP/s"


SPEEDS = {
    f"decode, {BATCH} x {LENGTH}, 32/8 heads of 128": decode,
    f"causal prefill, 1 x {LENGTH}, the same heads": prefill,
    f"MLA decode, {BATCH} x {LENGTH}, 64 heads": mla,
}
