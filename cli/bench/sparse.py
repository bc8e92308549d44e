"""The rows of sparse models: choosing keys, and attending to listed blocks. No other library is timed."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rtc_attn import select_keys, sparse_attention
from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.limits import ceil_div

from .data import DISTINCT_TOKENS, distance, normal_pool, repeated, to_device, to_host
from .decode import DecodeBenchShape, DecodeWorkload
from .serving import ServingBenchShape, ServingWorkload
from .workload import Calls, Workload

CHECKED_TOKENS = 2  # the last ones of the last sequence


@dataclass(frozen=True)
class SparseBenchShape:
    batch: int
    q_len: int
    length: int
    heads: int
    head_dim: int
    entries: int  # of a token's list
    kv_heads: int = 1
    index_block: int = 1
    list_heads: int = 1
    block_size: int = 64

    def __str__(self) -> str:
        keys = f"{self.q_len} of {self.length}" if self.q_len > 1 else self.length
        listed = f"{self.entries} blocks of {self.index_block}" if self.index_block > 1 else f"top {self.entries}"
        return f"{self.batch} x {keys}, {self.heads}/{self.kv_heads} x {self.head_dim}, {listed}"


SELECTION_SHAPES = {
    "X1": SparseBenchShape(64, 1, 65536, 64, 128, 2048),
    "X2": SparseBenchShape(1, 2048, 32768, 64, 128, 2048),
}
SPARSE_SHAPES = {
    "X3": SparseBenchShape(64, 1, 32768, 64, 128, 16, kv_heads=4, index_block=128, list_heads=4, block_size=16),
    "X4": SparseBenchShape(64, 1, 32768, 16, 256, 512, kv_heads=2, index_block=4, block_size=16),
    "X5": SparseBenchShape(1, 4096, 32768, 64, 128, 16, kv_heads=4, index_block=128, list_heads=4, block_size=16),
}


class _PagedWorkload(Workload[SparseBenchShape]):
    """Shuffled pages, which repeat a pool that is small enough for the NumPy path."""

    def __init__(self, shape: SparseBenchShape, *, moved_bytes: int, flops: int) -> None:
        is_decode = shape.q_len == 1
        super().__init__(shape, moved_bytes=moved_bytes if is_decode else 0, flops=flops)
        self.pool_pages = DISTINCT_TOKENS // shape.block_size + 1
        self.rng, pages = np.random.default_rng(0), shape.batch * ceil_div(shape.length, shape.block_size)
        self._table = self.rng.permutation(pages).astype(np.int32).reshape(shape.batch, -1)
        self.batch = to_device(self._table), to_device(np.full(shape.batch, shape.length, np.int32))
        self.last_sequence = self._table[-1:] % self.pool_pages, [shape.length]

    def cache_of(self, pool: Any) -> Any:
        return repeated(pool, self._table.size)

    def per_token(self, seed: int, dtype: Dtype, *size: int) -> Any:
        return normal_pool(seed, (self.shape.batch, self.shape.q_len, *size), dtype)


def _checked(per_token: Any) -> Any:
    return per_token[-1:, -CHECKED_TOKENS:]


class SelectionWorkload(_PagedWorkload):
    """e4m3 queries, over keys in DeepGEMM's layout."""

    standard_shapes = SELECTION_SHAPES

    def __init__(self, shape: SparseBenchShape) -> None:
        pairs = shape.batch * shape.q_len * (2 * shape.length - shape.q_len + 1) // 2
        cache_bytes = shape.batch * shape.length * (shape.head_dim + 4)
        super().__init__(shape, moved_bytes=cache_bytes, flops=2 * pairs * shape.heads * shape.head_dim)
        keys = normal_pool(1, (self.pool_pages, shape.block_size * shape.head_dim), Dtype.fp8_e4m3)
        scales = self.rng.uniform(0.5, 2, (self.pool_pages, shape.block_size)).astype(np.float32)
        self._pool = np.hstack([keys.view(np.uint8), scales.view(np.uint8)]).reshape(*scales.shape, -1)
        self._q = self.per_token(0, Dtype.fp8_e4m3, shape.heads, shape.head_dim)
        self._weights = self.per_token(2, Dtype.fp32, shape.heads)
        self._select = partial(select_keys, topk=shape.entries, kv_format="deepgemm")

    def our_calls(self) -> dict[str, Calls]:
        arrays = to_device(self._q), self.cache_of(self._pool), to_device(self._weights), *self.batch
        return {"us": [partial(self._select, *arrays)]}

    def relative_error(self, out: Any) -> float:
        """The share of the reference's keys that are missing."""
        (exact,) = self._select(_checked(self._q), self._pool, _checked(self._weights), *self.last_sequence)
        (got,) = to_host(_checked(out))
        return max(1 - float(np.isin(wanted, chosen).mean()) for wanted, chosen in zip(exact, got, strict=True))


class SparseWorkload(_PagedWorkload):
    """Each list holds random blocks that its token sees whole."""

    standard_shapes = SPARSE_SHAPES

    def __init__(self, shape: SparseBenchShape) -> None:
        pairs = shape.batch * shape.q_len * shape.entries * shape.index_block
        key_bytes = 2 * shape.kv_heads * shape.head_dim * Dtype.bf16.itemsize
        super().__init__(shape, moved_bytes=pairs * key_bytes, flops=4 * pairs * shape.heads * shape.head_dim)
        size = (self.pool_pages, shape.block_size, shape.kv_heads, shape.head_dim)
        self._pools = [normal_pool(seed, size, Dtype.bf16) for seed in (1, 2)]
        self._q = self.per_token(0, Dtype.bf16, shape.heads, shape.head_dim)
        blocks = (shape.length - shape.q_len + 1) // shape.index_block
        order = self.rng.random((shape.batch, shape.q_len, shape.list_heads, blocks)).argsort()
        self._indices = np.sort(order[..., : shape.entries]).astype(np.int32)
        self._attend = partial(sparse_attention, index_block=shape.index_block)

    def our_calls(self) -> dict[str, Calls]:
        arrays = to_device(self._q), *map(self.cache_of, self._pools), *self.batch, to_device(self._indices)
        return {"us": [partial(self._attend, *arrays)]}

    def comparisons(self) -> dict[str, Workload[Any]]:
        """For a decode, dense attention to as many keys as are listed. For a prompt, dense attention to all keys."""
        shape = self.shape
        heads = shape.heads, shape.kv_heads, shape.head_dim
        if shape.q_len == 1:
            lengths = (shape.entries * shape.index_block,) * shape.batch
            return {"dense decode": DecodeWorkload(DecodeBenchShape(lengths, *heads))}
        sequences = ((shape.q_len, shape.length),) * shape.batch
        return {"dense prefill": ServingWorkload(ServingBenchShape(sequences, *heads))}

    @functools.cached_property
    def _expected(self) -> Any:
        arrays = _checked(self._q), *self._pools, *self.last_sequence, _checked(self._indices)
        return self._attend(*arrays, out_dtype="fp32")

    def relative_error(self, out: Any) -> float:
        return distance(to_host(_checked(out)), self._expected)
