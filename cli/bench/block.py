"""The decode shapes as one step of `block_attention`, with a bias, RoPE and the append."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rtc_attn import append_kv, apply_rope, block_attention, paged_attention
from rtc_attn.core.dtypes import Dtype
from rtc_attn.runtime.gpu import import_cupy

from .decode import SHAPES, Shape, Workload, checked_places, relative_error

BLOCKS = {f"{name}-block": replace(SHAPES[name], block_size=64) for name in ("D1", "D5")}


class Blocks:
    """A workload whose last tokens come from a fused QKV. Every call writes the same values to the same slots."""

    def __init__(self, shape: Shape) -> None:
        cupy, rng, bf16 = import_cupy(), np.random.default_rng(3), Dtype.bf16.numpy
        self.shape, self._work = shape, Workload(shape)
        self._scales = dict.fromkeys(("k_scale", "v_scale"), None if shape.kv_dtype is Dtype.bf16 else 1.0)
        qkv = rng.standard_normal((len(shape.lengths), shape.heads + 2 * shape.kv_heads, shape.head_dim), np.float32)
        # Each new key resembles a query, so that the result shows whether it was appended.
        qkv[:, shape.heads : -shape.kv_heads] = qkv[:, : shape.heads : shape.heads // shape.kv_heads]
        qkv, bias = qkv.astype(bf16), rng.normal(scale=0.2, size=qkv.shape[1:]).astype(bf16)
        pairs = shape.head_dim // 2
        angles = np.arange(max(shape.lengths))[:, None] * 1e4 ** (-np.arange(pairs) / pairs)
        cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

        x = (qkv.astype(np.float32) + bias.astype(np.float32)).astype(bf16)
        turned = apply_rope(x[:, : -shape.kv_heads], cos, sin, np.array(shape.lengths) - 1)
        q, k, v = turned[:, : shape.heads], turned[:, shape.heads :], x[:, -shape.kv_heads :]
        self._rows = checked_places(len(q))
        self._expected = np.concatenate([self._exact(row, q[[row]], k[[row]], v[[row]]) for row in self._rows])
        self._q, self._qkv = cupy.asarray(np.ascontiguousarray(q)), cupy.asarray(qkv.reshape(len(qkv), -1))
        self._inputs = {"qkv_bias": cupy.asarray(bias.ravel()), "cos": cupy.asarray(cos), "sin": cupy.asarray(sin)}

    def _exact(self, row: int, q: Any, k: Any, v: Any) -> Any:
        """One sequence's result from the separate operations, on the CPU."""
        (k_cache, v_cache), length = self._work.pages_of(row), self.shape.lengths[row]
        append_kv(k, v, k_cache, v_cache, [length - 1])
        return paged_attention(q, k_cache, v_cache, np.arange(len(k_cache))[None], [length], out_dtype="fp32")

    def calls(self) -> list[Callable[[], Any]]:
        work, keywords = self._work, dict[str, Any](self._inputs | self._scales)
        return [
            partial(block_attention, self._qkv, k, v, work.table, work.seq_lens, **keywords) for k, v in work.caches
        ]

    def plain_calls(self) -> list[Callable[[], Any]]:
        """Attention alone, which gives the same result once `calls` have run."""
        work = self._work
        return [partial(paged_attention, self._q, k, v, work.table, work.seq_lens) for k, v in work.caches]

    def relative_error(self, out: Any) -> float:
        return relative_error(out, self._rows, self._expected)
