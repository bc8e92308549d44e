"""The standard prefill shapes, and random data for them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rtc_attn import attention, paged_attention
from rtc_attn.core.dtypes import Dtype
from rtc_attn.experimental import Variant
from rtc_attn.runtime.gpu import import_cupy

from .decode import CYCLED_BYTES, DISTINCT_TOKENS, distance, repeated, to_host

CHECKED_TOKENS = 8  # at each of three places


@dataclass(frozen=True)
class PromptShape:
    batch: int
    length: int
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    v_dim: int = 128
    causal: bool = True
    dtype: Dtype = Dtype.bf16
    block_size: int = 0  # not paged
    softcap: float | None = None

    @property
    def flops(self) -> int:
        return self.batch * self.heads * self.length**2 * (self.head_dim + self.v_dim) * (1 if self.causal else 2)

    @property
    def input_bytes(self) -> int:
        token = (self.heads + self.kv_heads) * self.head_dim + self.kv_heads * self.v_dim
        return self.batch * self.length * token * self.dtype.itemsize

    @property
    def copies(self) -> int:
        return min(-(-CYCLED_BYTES // self.input_bytes), 8)

    @property
    def device_bytes(self) -> int:
        """About what a run allocates: the inputs, and a result on each of two streams."""
        return self.copies * self.input_bytes + 2 * self.batch * self.length * self.heads * self.v_dim * 2

    def __str__(self) -> str:
        dims = self.head_dim if self.head_dim == self.v_dim else f"{self.head_dim}/{self.v_dim}"
        notes = " causal" * self.causal + " paged" * bool(self.block_size) + " capped" * bool(self.softcap)
        return f"{self.batch} x {self.length}{notes}, {self.heads}/{self.kv_heads} x {dims}, {self.dtype}"


PROMPTS = {
    "P1": PromptShape(4, 4096),
    "P2": PromptShape(4, 4096, causal=False),
    "P3": PromptShape(1, 16384),
    "P4": PromptShape(16, 1024),
    "P5": PromptShape(4, 4096, head_dim=64, v_dim=64),
    "P6": PromptShape(4, 4096, heads=16, head_dim=256, v_dim=256),
    "P7": PromptShape(4, 4096, heads=16, kv_heads=16, head_dim=192),
    "P3-fp8": PromptShape(1, 16384, dtype=Dtype.fp8_e4m3),
    "P1-paged": PromptShape(4, 4096, block_size=16),
}
VARIANTS = {"P1-softcap": PromptShape(4, 4096, softcap=30.0)}


@functools.lru_cache(8)
def _pool(seed: int, tokens: int, heads: int, width: int, dtype: Dtype) -> Any:
    return np.random.default_rng(seed).standard_normal((tokens, heads, width), np.float32).astype(dtype.numpy)


class Prompts:
    """A shape's arrays on the GPU, in as many copies as it takes. In a paged shape, the pages are shuffled."""

    def __init__(self, shape: PromptShape) -> None:
        cupy, tokens = import_cupy(), shape.batch * shape.length
        self.shape = shape
        sizes = ((shape.heads, shape.head_dim), (shape.kv_heads, shape.head_dim), (shape.kv_heads, shape.v_dim))
        self._pools = [_pool(seed, DISTINCT_TOKENS, *size, shape.dtype) for seed, size in enumerate(sizes)]
        self.inputs = [
            [repeated(pool, tokens).reshape(shape.batch, shape.length, *pool.shape[1:]) for pool in self._pools]
            for _ in range(shape.copies)
        ]
        self._key_rows = np.arange(tokens).reshape(shape.batch, -1)
        if shape.block_size:
            table = np.random.default_rng(0).permutation(tokens // shape.block_size).reshape(shape.batch, -1)
            self._key_rows = self._key_rows.reshape(-1, shape.block_size)[table].reshape(shape.batch, -1)
            self.pages = [cupy.asarray(x.astype(np.int32)) for x in (table, np.full(shape.batch, shape.length))]

    def calls(self, **keywords: Any) -> list[Callable[[], Any]]:
        shape = self.shape
        keywords = {"causal": shape.causal, "softcap": shape.softcap} | keywords
        if not shape.block_size:
            return [partial(attention, *qkv, **keywords) for qkv in self.inputs]
        caches = ((q, *(x.reshape(-1, shape.block_size, *x.shape[2:]) for x in kv)) for q, *kv in self.inputs)
        return [partial(paged_attention, *qkv, *self.pages, **keywords) for qkv in caches]

    def variant_calls(self) -> list[Callable[[], Any]]:
        """With the shape's soft cap written as a user would."""
        return self.calls(softcap=None, variant=Variant(score="cap * tanh(score / cap)", cap=self.shape.softcap))

    @functools.cached_property
    def _expected(self) -> list[tuple[int, slice, Any]]:
        """The reference's result at the start, middle and end of the batch, for the last KV head."""
        shape = self.shape
        places = ((0, CHECKED_TOKENS), (shape.batch // 2, shape.length // 2), (shape.batch - 1, shape.length))
        return [self._exact(row, end) for row, end in places]

    def _exact(self, row: int, end: int, mask: Any = None) -> tuple[int, slice, Any]:
        """For the run of tokens before `end`. A mask covers all keys, and takes the place of the causal rule."""
        shape, (q, k, v), tokens = self.shape, self._pools, slice(end - CHECKED_TOKENS, end)
        causal = shape.causal and mask is None
        queries = (row * shape.length + np.arange(shape.length)[tokens]) % len(q)
        keys = self._key_rows[row, : end if causal else None] % len(k)
        arrays = (x[None] for x in (q[queries, -(shape.heads // shape.kv_heads) :], k[keys, -1:], v[keys, -1:]))
        return row, tokens, attention(*arrays, causal=causal, mask=mask, softcap=shape.softcap, out_dtype="fp32")[0]

    def relative_error(self, out: Any) -> float:
        return max(
            distance(to_host(out[row, tokens])[:, -exact.shape[1] :], exact) for row, tokens, exact in self._expected
        )
