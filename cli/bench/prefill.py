"""The prefill rows, beside FlashAttention, cuDNN and FlashInfer, and a user's variant beside the built-in soft cap."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from rtc_attn import attention, paged_attention
from rtc_attn.core.dtypes import Dtype
from rtc_attn.experimental import Variant

from .data import DISTINCT_TOKENS, copies_to_cycle, distance, normal_pool, repeated, to_device, to_host
from .peers import (
    FA3_MODULES,
    as_tensor,
    fa3_calls,
    flashinfer_backend,
    flashinfer_pages,
    heads_first_calls,
    int32_tensor,
    is_installed,
    sdpa_of,
    workspace,
)
from .workload import Calls, Peers, Workload

CHECKED_TOKENS = 8  # at each of three positions


@dataclass(frozen=True)
class PrefillBenchShape:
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
        per_token = (self.heads + self.kv_heads) * self.head_dim + self.kv_heads * self.v_dim
        return self.batch * self.length * per_token * self.dtype.itemsize

    @property
    def copies(self) -> int:
        return copies_to_cycle(self.input_bytes, most=8)

    @property
    def device_bytes(self) -> int:
        """About what a run allocates: the inputs, and a result on each of two streams."""
        return self.copies * self.input_bytes + 2 * self.batch * self.length * self.heads * self.v_dim * 2

    def __str__(self) -> str:
        dims = self.head_dim if self.head_dim == self.v_dim else f"{self.head_dim}/{self.v_dim}"
        features = {"causal": self.causal, "paged": self.block_size, "capped": self.softcap}
        notes = "".join(f" {name}" for name, value in features.items() if value)
        return f"{self.batch} x {self.length}{notes}, {self.heads}/{self.kv_heads} x {dims}, {self.dtype}"


PREFILL_SHAPES = {
    "P1": PrefillBenchShape(4, 4096),
    "P2": PrefillBenchShape(4, 4096, causal=False),
    "P3": PrefillBenchShape(1, 16384),
    "P4": PrefillBenchShape(16, 1024),
    "P5": PrefillBenchShape(4, 4096, head_dim=64, v_dim=64),
    "P6": PrefillBenchShape(4, 4096, heads=16, head_dim=256, v_dim=256),
    "P7": PrefillBenchShape(4, 4096, heads=16, kv_heads=16, head_dim=192),
    "P3-fp8": PrefillBenchShape(1, 16384, dtype=Dtype.fp8_e4m3),
    "P1-paged": PrefillBenchShape(4, 4096, block_size=16),
}
VARIANT_SHAPES = {"P1-softcap": PrefillBenchShape(4, 4096, softcap=30.0)}


class PrefillWorkload(Workload[PrefillBenchShape]):
    """A shape's arrays on the GPU, in as many copies as it takes. In a paged shape, the pages are shuffled."""

    standard_shapes: Mapping[str, PrefillBenchShape] = PREFILL_SHAPES

    def __init__(self, shape: PrefillBenchShape) -> None:
        super().__init__(shape, flops=shape.flops)
        if shape.dtype.itemsize == 1:
            self.expect_fp8_products()
        tokens = shape.batch * shape.length
        sizes = ((shape.heads, shape.head_dim), (shape.kv_heads, shape.head_dim), (shape.kv_heads, shape.v_dim))
        self._pools = [normal_pool(seed, (DISTINCT_TOKENS, *size), shape.dtype) for seed, size in enumerate(sizes)]
        self.inputs = [
            [repeated(pool, tokens).reshape(shape.batch, shape.length, *pool.shape[1:]) for pool in self._pools]
            for _ in range(shape.copies)
        ]
        self._key_rows = np.arange(tokens).reshape(shape.batch, -1)
        if shape.block_size:
            table = np.random.default_rng(0).permutation(tokens // shape.block_size).reshape(shape.batch, -1)
            self._key_rows = self._key_rows.reshape(-1, shape.block_size)[table].reshape(shape.batch, -1)
            self.pages = [to_device(x.astype(np.int32)) for x in (table, np.full(shape.batch, shape.length))]

    def our_calls(self) -> dict[str, Calls]:
        return {"us": self.calls()}

    def calls(self, **keywords: Any) -> Calls:
        shape = self.shape
        keywords = {"causal": shape.causal, "softcap": shape.softcap} | keywords
        if not shape.block_size:
            return [partial(attention, *qkv, **keywords) for qkv in self.inputs]
        caches = ((q, *(x.reshape(-1, shape.block_size, *x.shape[2:]) for x in kv)) for q, *kv in self.inputs)
        return [partial(paged_attention, *qkv, *self.pages, **keywords) for qkv in caches]

    @functools.cached_property
    def _expected(self) -> list[tuple[int, slice, Any]]:
        """The reference's result at the start, middle and end of the batch, for the last KV head."""
        shape = self.shape
        ends = ((0, CHECKED_TOKENS), (shape.batch // 2, shape.length // 2), (shape.batch - 1, shape.length))
        return [self._exact(row, end) for row, end in ends]

    def _exact(self, row: int, end: int, mask: Any = None) -> tuple[int, slice, Any]:
        """For the checked tokens before `end`. A mask covers all keys, and takes the place of the causal rule."""
        shape, (q, k, v), tokens = self.shape, self._pools, slice(end - CHECKED_TOKENS, end)
        causal = shape.causal and mask is None
        queries = (row * shape.length + np.arange(shape.length)[tokens]) % len(q)
        keys = self._key_rows[row, : end if causal else None] % len(k)
        arrays = (x[None] for x in (q[queries, -(shape.heads // shape.kv_heads) :], k[keys, -1:], v[keys, -1:]))
        return row, tokens, attention(*arrays, causal=causal, mask=mask, softcap=shape.softcap, out_dtype="fp32")[0]

    def relative_error(self, out: Any) -> float:
        group = self.shape.heads // self.shape.kv_heads
        return max(distance(to_host(out[row, tokens])[:, -group:], exact) for row, tokens, exact in self._expected)

    def peers(self) -> Peers:
        shape = self.shape
        is_16_bit, has_one_head_dim = shape.dtype.itemsize == 2, shape.head_dim == shape.v_dim
        peers: Peers = {}
        if shape.block_size:
            if is_16_bit and has_one_head_dim and is_installed("flashinfer"):
                peers["FlashInfer"] = self._flashinfer
        elif is_installed("torch"):
            for module in filter(is_installed, FA3_MODULES):
                peers["FA3"] = partial(fa3_calls, module, self.inputs, causal=shape.causal)
            if is_16_bit:
                peers["cuDNN"] = partial(self._sdpa, "CUDNN_ATTENTION")
            if is_16_bit and has_one_head_dim:
                peers["PyTorch's FA2"] = partial(self._sdpa, "FLASH_ATTENTION")
        return peers

    def _sdpa(self, backend: str) -> Calls:
        return heads_first_calls(sdpa_of(backend, self.shape.causal), self.inputs)

    def _flashinfer(self) -> Calls:
        import flashinfer

        shape, starts = self.shape, np.arange(self.shape.batch + 1)
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            workspace("prefill"), "NHD", backend=flashinfer_backend()
        )
        pages = flashinfer_pages(self.pages[0].get().ravel(), [shape.length] * shape.batch, shape.block_size)
        sizes = (shape.heads, shape.kv_heads, shape.head_dim, shape.block_size)
        dtype = as_tensor(self.inputs[0][0]).dtype
        wrapper.plan(int32_tensor(starts * shape.length), *pages, *sizes, causal=shape.causal, q_data_type=dtype)

        def run(q: Any, *kv: Any) -> Any:
            caches = tuple(x.view(-1, shape.block_size, *x.shape[2:]) for x in kv)
            return wrapper.run(q.flatten(0, 1), caches).view(q.shape)

        return [partial(run, *map(as_tensor, qkv)) for qkv in self.inputs]


class VariantWorkload(PrefillWorkload):
    """The shape's soft cap, written as a user would, against the built-in one."""

    standard_shapes = VARIANT_SHAPES

    def our_calls(self) -> dict[str, Calls]:
        """A wide cap barely moves these scores, so the variant is first checked with a cap of 1."""
        tight = VariantWorkload(replace(self.shape, softcap=1.0))
        tight.check(tight._variant_calls(), self.allowed_error)
        return {"us": self._variant_calls()}

    def _variant_calls(self) -> Calls:
        return self.calls(softcap=None, variant=Variant(score="cap * tanh(score / cap)", cap=self.shape.softcap))

    def baselines(self) -> dict[str, Calls]:
        return {"built-in softcap": self.calls()}

    def peers(self) -> Peers:
        return {}
