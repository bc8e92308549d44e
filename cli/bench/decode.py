"""The decode rows: `paged_attention` with one query token per sequence, beside FlashInfer."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from rtc_attn import DecodePlan, append_kv, paged_attention, plan_decode, quantize
from rtc_attn.core import nvfp4
from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.limits import ceil_div, round_up

from .data import DISTINCT_TOKENS, copies_to_cycle, distance, first_middle_last, repeated, to_device, to_host
from .peers import as_tensor, flashinfer_pages, is_installed, workspace, xqa_calls
from .workload import ALLOWED_8_BIT_ERROR, Calls, Peers, Times, Workload


@dataclass(frozen=True)
class DecodeBenchShape:
    lengths: tuple[int, ...]
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    kv_dtype: Dtype = Dtype.bf16
    block_size: int = 16

    @property
    def row_bytes(self) -> int:
        is_nvfp4 = self.kv_dtype is Dtype.nvfp4
        return nvfp4.row_bytes(self.head_dim) if is_nvfp4 else self.head_dim * self.kv_dtype.itemsize

    @property
    def cache_bytes(self) -> int:
        return sum(self.lengths) * self.kv_heads * 2 * self.row_bytes

    @property
    def copies(self) -> int:
        return copies_to_cycle(self.cache_bytes, most=256)

    @property
    def device_bytes(self) -> int:
        """About what a run allocates: whole pages, q and the results."""
        slots = sum(round_up(length, self.block_size) for length in self.lengths)
        caches = self.copies * slots * self.kv_heads * 2 * self.row_bytes
        return caches + 3 * len(self.lengths) * self.heads * 2 * self.head_dim

    def __str__(self) -> str:
        shortest, longest = min(self.lengths), max(self.lengths)
        lengths = longest if shortest == longest else f"({shortest} to {longest})"
        return f"{len(self.lengths)} x {lengths}, {self.heads}/{self.kv_heads} x {self.head_dim}, {self.kv_dtype}"


DECODE_SHAPES = {
    "D1": DecodeBenchShape((4096,) * 64),
    "D2": DecodeBenchShape((32768,)),
    "D3": DecodeBenchShape((1024,) * 256),
    "D4": DecodeBenchShape(tuple(int(n) for n in np.geomspace(128, 32768, 32)), heads=64),
    "D5": DecodeBenchShape((4096,) * 64, kv_dtype=Dtype.fp8_e4m3),
    "D6": DecodeBenchShape((1024,) * 8),
    "D7": DecodeBenchShape((4096,) * 64, heads=64, head_dim=64),
    "D5-int8": DecodeBenchShape((4096,) * 64, kv_dtype=Dtype.int8),
    "D1-block1": DecodeBenchShape((4096,) * 64, block_size=1),
    "X6": DecodeBenchShape((4096,) * 64, kv_dtype=Dtype.nvfp4),
}


class DecodeWorkload(Workload[DecodeBenchShape]):
    """A shape's arrays on the GPU, with shuffled pages and as many copies of the caches as it takes."""

    standard_shapes = DECODE_SHAPES
    interleaved = False

    def __init__(self, shape: DecodeBenchShape) -> None:
        super().__init__(shape, moved_bytes=shape.cache_bytes)
        if shape.kv_dtype.itemsize == 1:
            self.allowed_peer_error = ALLOWED_8_BIT_ERROR
        rng = np.random.default_rng(0)
        self._checked_rows = first_middle_last(len(shape.lengths))
        self.page_counts = [ceil_div(length, shape.block_size) for length in shape.lengths]
        self.page_order = rng.permutation(sum(self.page_counts)).astype(np.int32)
        self._table = np.zeros((len(shape.lengths), max(self.page_counts)), np.int32)
        self._table[np.arange(self._table.shape[1]) < np.array(self.page_counts)[:, None]] = self.page_order
        is_16_bit = shape.kv_dtype.itemsize == 2
        q_dtype = shape.kv_dtype if is_16_bit else Dtype.bf16
        self._q = rng.normal(size=(len(shape.lengths), shape.heads, shape.head_dim)).astype(q_dtype.numpy)
        self.scale = 1 / 32 if shape.kv_dtype is Dtype.int8 else None

        page = (shape.block_size, shape.kv_heads, shape.head_dim)
        kv = rng.standard_normal((2, DISTINCT_TOKENS // shape.block_size + 1, *page), np.float32)
        self._format: dict[str, Any] = {"kv_format": "nvfp4"} if shape.kv_dtype is Dtype.nvfp4 else {}
        self._pools = kv.astype(self._q.dtype) if is_16_bit else self._quantized(kv)
        self.q, self.table = to_device(self._q), to_device(self._table)
        self.seq_lens = to_device(np.array(shape.lengths, np.int32))
        self.caches = [tuple(repeated(pool, len(self.page_order)) for pool in self._pools) for _ in range(shape.copies)]

    def _quantized(self, kv: Any) -> Any:
        if not self._format:
            return quantize(kv, self.shape.kv_dtype, scale=self.scale or 1)[0]
        pools, tokens = np.zeros((*kv.shape[:-1], self.shape.row_bytes), np.uint8), kv.reshape(2, -1, *kv.shape[3:])
        append_kv(tokens[0], tokens[1], pools[0], pools[1], np.arange(tokens.shape[1]), **self._format)
        return pools

    def plan(self) -> DecodePlan:
        shape = self.shape
        heads: dict[str, Any] = {"num_q_heads": shape.heads, "num_kv_heads": shape.kv_heads, "head_dim": shape.head_dim}
        return plan_decode(self.seq_lens, **heads, kv_dtype=shape.kv_dtype)

    def our_calls(self) -> dict[str, Calls]:
        return {"us": self.calls(plan=self.plan()), "us_without_plan": self.calls()}

    def calls(self, **keywords: Any) -> Calls:
        attend = partial(paged_attention, k_scale=self.scale, v_scale=self.scale, **self._format, **keywords)
        return [partial(attend, self.q, k, v, self.table, self.seq_lens) for k, v in self.caches]

    def report_members(self, times: Times) -> dict[str, Any]:
        return {"block_size": self.shape.block_size}

    @cached_property
    def _expected(self) -> Any:
        rows = self._checked_rows
        table, lengths = self._table[rows] % self._pools.shape[1], np.array(self.shape.lengths)[rows]
        scales: dict[str, Any] = {"k_scale": self.scale, "v_scale": self.scale, "out_dtype": "fp32"}
        return paged_attention(self._q[rows], self._pools[0], self._pools[1], table, lengths, **scales | self._format)

    def relative_error(self, out: Any) -> float:
        """Of the first, middle and last sequence together."""
        return distance(to_host(out)[self._checked_rows].reshape(self._expected.shape), self._expected)

    def peers(self) -> Peers:
        if not is_installed("flashinfer") or self.shape.kv_dtype in (Dtype.int8, Dtype.nvfp4):
            return {}
        peers: Peers = {"FlashInfer fa2": self._flashinfer_fa2}
        if self.shape.block_size in (16, 32, 64, 128):
            peers["FlashInfer XQA"] = self._flashinfer_xqa
        return peers

    def _flashinfer_fa2(self) -> Calls:
        import flashinfer

        shape, q = self.shape, as_tensor(self.q)
        caches = [tuple(map(as_tensor, pair)) for pair in self.caches]
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace("fa2"), "NHD", use_tensor_cores=True, backend="fa2"
        )
        pages = flashinfer_pages(self.page_order, shape.lengths, shape.block_size)
        sizes = (shape.heads, shape.kv_heads, shape.head_dim, shape.block_size)
        wrapper.plan(*pages, *sizes, q_data_type=q.dtype, kv_data_type=caches[0][0].dtype)
        return [partial(wrapper.run, q, pair) for pair in caches]

    def _flashinfer_xqa(self) -> Calls:
        return xqa_calls(self.q, self.caches, self.table, self.seq_lens, max(self.shape.lengths))
