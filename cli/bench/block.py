"""The block rows: decode shapes as one step of `block_attention`, with a bias, RoPE and the append."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rtc_attn import append_kv, apply_rope, block_attention, paged_attention
from rtc_attn.core.dtypes import Dtype

from .data import to_device
from .decode import DECODE_SHAPES, DecodeBenchShape, DecodeWorkload
from .workload import Calls, Peers, Times

BLOCK_SHAPES = {f"{name}-block": replace(DECODE_SHAPES[name], block_size=64) for name in ("D1", "D5")}


class BlockWorkload(DecodeWorkload):
    """A decode whose last tokens come from a fused QKV. Every call writes the same values to the same slots."""

    standard_shapes = BLOCK_SHAPES
    interleaved = True

    def __init__(self, shape: DecodeBenchShape) -> None:
        super().__init__(shape)
        rng, bf16 = np.random.default_rng(3), Dtype.bf16.numpy
        self._scales = dict.fromkeys(("k_scale", "v_scale"), None if shape.kv_dtype is Dtype.bf16 else 1.0)
        qkv = rng.standard_normal((len(shape.lengths), shape.heads + 2 * shape.kv_heads, shape.head_dim), np.float32)
        # Each new key resembles a query, so that the result shows whether it was appended.
        qkv[:, shape.heads : -shape.kv_heads] = qkv[:, : shape.heads : shape.heads // shape.kv_heads]
        qkv, bias = qkv.astype(bf16), rng.normal(scale=0.2, size=qkv.shape[1:]).astype(bf16)
        pairs = shape.head_dim // 2
        angles = np.arange(max(shape.lengths))[:, None] * 1e4 ** (-np.arange(pairs) / pairs)
        cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

        x = (qkv.astype(np.float32) + bias.astype(np.float32)).astype(bf16)
        rotated = apply_rope(x[:, : -shape.kv_heads], cos, sin, np.array(shape.lengths) - 1)
        q, k, v = rotated[:, : shape.heads], rotated[:, shape.heads :], x[:, -shape.kv_heads :]
        self._expected = np.concatenate([self._exact(row, q[[row]], k[[row]], v[[row]]) for row in self._checked_rows])
        self.q, self._qkv = to_device(np.ascontiguousarray(q)), to_device(qkv.reshape(len(qkv), -1))
        self._inputs = {"qkv_bias": to_device(bias.ravel()), "cos": to_device(cos), "sin": to_device(sin)}

    def _exact(self, row: int, q: Any, k: Any, v: Any) -> Any:
        """One sequence's result from the separate operations, on the CPU."""
        pages, length = self._table[row, : self.page_counts[row]], self.shape.lengths[row]
        k_cache, v_cache = self._pools[:, pages % self._pools.shape[1]]  # a copy
        append_kv(k, v, k_cache, v_cache, [length - 1])
        return paged_attention(q, k_cache, v_cache, np.arange(len(k_cache))[None], [length], out_dtype="fp32")

    def our_calls(self) -> dict[str, Calls]:
        step = partial(block_attention, plan=self.plan(), **dict[str, Any](self._inputs | self._scales))
        return {"us": [partial(step, self._qkv, k, v, self.table, self.seq_lens) for k, v in self.caches]}

    def baselines(self) -> dict[str, Calls]:
        """Attention alone, which gives the same result once our calls have appended."""
        return {"paged_attention": self.calls(plan=self.plan())}

    def peers(self) -> Peers:
        return {}

    def report_members(self, times: Times) -> dict[str, Any]:
        return super().report_members(times) | {"us_over_paged_attention": times["us"] - times["paged_attention"]}
