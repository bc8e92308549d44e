"""The standard decode shapes, and random data for them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rtc_attn import paged_attention, plan_decode, quantize
from rtc_attn.core.dtypes import Dtype
from rtc_attn.runtime.gpu import import_cupy

CYCLED_BYTES = 400_000_000  # a timed graph reads this much before it reads anything again, so L2 does not help
DISTINCT_TOKENS = 4099  # drawn on the host; a cache repeats them, each time at other addresses
ALLOWED_ERROR = 2**-7  # relative, in the 2-norm: about three times what bf16 weights and outputs cost


@dataclass(frozen=True)
class Shape:
    lengths: tuple[int, ...]
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    kv_dtype: Dtype = Dtype.bf16
    block_size: int = 16
    q_len: int = 1

    @property
    def cache_bytes(self) -> int:
        return sum(self.lengths) * self.kv_heads * self.head_dim * 2 * self.kv_dtype.itemsize

    @property
    def copies(self) -> int:
        return min(-(-CYCLED_BYTES // self.cache_bytes), 256)

    @property
    def device_bytes(self) -> int:
        """About what a run allocates: whole pages, q and the results."""
        slots = sum(length + -length % self.block_size for length in self.lengths)
        caches = self.copies * slots * self.kv_heads * 2 * self.kv_dtype.itemsize
        return (caches + 3 * len(self.lengths) * self.q_len * self.heads * 2) * self.head_dim

    def __str__(self) -> str:
        shortest, longest = min(self.lengths), max(self.lengths)
        lengths = longest if shortest == longest else f"({shortest} to {longest})"
        return f"{len(self.lengths)} x {lengths}, {self.heads}/{self.kv_heads} x {self.head_dim}, {self.kv_dtype}"


SHAPES = {
    "D1": Shape((4096,) * 64),
    "D2": Shape((32768,)),
    "D3": Shape((1024,) * 256),
    "D4": Shape(tuple(int(n) for n in np.geomspace(128, 32768, 32)), heads=64),
    "D5": Shape((4096,) * 64, kv_dtype=Dtype.fp8_e4m3),
    "D6": Shape((1024,) * 8),
    "D7": Shape((4096,) * 64, heads=64, head_dim=64),
    "D5-int8": Shape((4096,) * 64, kv_dtype=Dtype.int8),
    "D1-block1": Shape((4096,) * 64, block_size=1),
}


def repeated(pool: Any, count: int) -> Any:
    """A device array of `count` items, which repeats those of a host array."""
    cupy = import_cupy()
    source = cupy.asarray(pool.view(np.uint8))
    array = cupy.empty((count, *source.shape[1:]), np.uint8)
    for first in range(0, count, len(source)):
        part = array[first : first + len(source)]
        part.data.copy_from_device(source.data, part.nbytes)
    return array.view(pool.dtype)


def checked_places(count: int) -> list[int]:
    """The first, middle and last."""
    return sorted({0, count // 2, count - 1})


def distance(got: Any, exact: Any) -> float:
    """Relative, in the 2-norm."""
    return float(np.linalg.norm(got - exact) / np.linalg.norm(exact))


def to_host(out: Any) -> Any:
    return out.get().astype(np.float32) if hasattr(out, "get") else out.float().cpu().numpy()


class Workload:
    """A shape's arrays on the GPU, with shuffled pages and as many copies of the caches as it takes."""

    def __init__(self, shape: Shape) -> None:
        cupy, rng = import_cupy(), np.random.default_rng(0)
        self.shape = shape
        self.page_counts = [-(-length // shape.block_size) for length in shape.lengths]
        self.page_order = rng.permutation(sum(self.page_counts)).astype(np.int32)
        self._table = np.zeros((len(shape.lengths), max(self.page_counts)), np.int32)
        self._table[np.arange(self._table.shape[1]) < np.array(self.page_counts)[:, None]] = self.page_order
        tokens = (shape.q_len,) * (shape.q_len > 1)
        is_wide = shape.kv_dtype.itemsize == 2
        q_dtype = shape.kv_dtype if is_wide else Dtype.bf16
        self._q = rng.normal(size=(len(shape.lengths), *tokens, shape.heads, shape.head_dim)).astype(q_dtype.numpy)
        self.scale = 1 / 32 if shape.kv_dtype is Dtype.int8 else None

        page = (shape.block_size, shape.kv_heads, shape.head_dim)
        drawn = rng.standard_normal((2, DISTINCT_TOKENS // shape.block_size + 1, *page), np.float32)
        self._pools = (
            drawn.astype(self._q.dtype) if is_wide else quantize(drawn, shape.kv_dtype, scale=self.scale or 1)[0]
        )
        self.q, self.table = cupy.asarray(self._q), cupy.asarray(self._table)
        self.seq_lens = cupy.asarray(np.array(shape.lengths, np.int32))
        self.caches = [tuple(repeated(pool, len(self.page_order)) for pool in self._pools) for _ in range(shape.copies)]

    def calls(self, planned: bool) -> list[Callable[[], Any]]:
        shape = self.shape
        plan = plan_decode(
            self.seq_lens,
            num_q_heads=shape.heads,
            num_kv_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            kv_dtype=shape.kv_dtype,
            q_len=shape.q_len,
        )
        attend = partial(paged_attention, k_scale=self.scale, v_scale=self.scale, plan=plan if planned else None)
        return [partial(attend, self.q, k, v, self.table, self.seq_lens) for k, v in self.caches]

    def pages_of(self, sequence: int) -> Any:
        """A host copy of a sequence's pages of K and of V, in order."""
        return self._pools[:, self._table[sequence, : self.page_counts[sequence]] % self._pools.shape[1]]

    def expected(self) -> tuple[list[int], Any]:
        """The first, middle and last sequence, and the reference's result for them."""
        rows = checked_places(len(self.shape.lengths))
        table, lengths = self._table[rows] % self._pools.shape[1], np.array(self.shape.lengths)[rows]
        scales: dict[str, Any] = {"k_scale": self.scale, "v_scale": self.scale, "out_dtype": "fp32"}
        return rows, paged_attention(self._q[rows], self._pools[0], self._pools[1], table, lengths, **scales)


def relative_error(out: Any, rows: list[int], expected: Any) -> float:
    return distance(to_host(out)[rows].reshape(expected.shape), expected)
