"""The MLA rows: dense and sparse attention over a latent cache, beside FlashInfer."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rtc_attn import mla_attention, plan_decode, quantize, sparse_mla_attention
from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.limits import ceil_div

from .data import DISTINCT_TOKENS, copies_to_cycle, distance, first_middle_last, repeated, to_device, to_host
from .peers import as_tensor, flashinfer_backend, int32_tensor, is_installed, workspace
from .workload import Calls, Peers, Workload

# DeepSeek-V3's sizes. Its scale is that of the heads before they are absorbed.
LATENT_DIM, ROPE_DIM, SCALE = 512, 64, 192**-0.5
HEAD_DIM = LATENT_DIM + ROPE_DIM
BLOCK_SIZE = 64
PACKED_FORMAT, PACKED_BYTES = "flashmla_656", 656
DISTINCT_QUERIES = 61


@dataclass(frozen=True)
class MlaBenchShape:
    batch: int
    length: int
    heads: int
    q_len: int = 1
    kv_dtype: Dtype = Dtype.bf16  # uint8 for packed rows
    topk: int = 0  # dense

    @property
    def tokens(self) -> int:
        return self.batch * self.q_len

    @property
    def pages(self) -> int:
        """Per sequence."""
        return ceil_div(self.length, BLOCK_SIZE)

    @property
    def row_bytes(self) -> int:
        return PACKED_BYTES if self.kv_format else HEAD_DIM * self.kv_dtype.itemsize

    @property
    def kv_format(self) -> str | None:
        return PACKED_FORMAT if self.kv_dtype is Dtype.uint8 else None

    @property
    def flops(self) -> int:
        return 2 * self.tokens * self.heads * (self.topk or self.length) * (HEAD_DIM + LATENT_DIM)

    @property
    def moved_bytes(self) -> int:
        """The queries, the results, and a sequence's keys: all of them, or the top k of its tokens if fewer."""
        keys = min(self.q_len * self.topk or self.length, self.length)
        return self.batch * keys * self.row_bytes + self.tokens * self.heads * (HEAD_DIM + LATENT_DIM) * 2

    @property
    def copies(self) -> int:
        return copies_to_cycle(self.moved_bytes, most=8)

    @property
    def device_bytes(self) -> int:
        """About what a run allocates: the caches, the top-k indices, q, and a result on each of two streams."""
        per_token = self.topk * 4 + self.heads * (HEAD_DIM + 2 * LATENT_DIM) * 2
        return self.copies * self.batch * self.pages * BLOCK_SIZE * self.row_bytes + self.tokens * per_token

    def __str__(self) -> str:
        keys = f"{self.length} top {self.topk}" if self.topk else self.length
        return f"{self.batch} x {keys}, {self.q_len} x {self.heads}, {self.kv_format or self.kv_dtype}"


MLA_SHAPES = {
    "M1": MlaBenchShape(128, 4096, 16),
    "M2": MlaBenchShape(128, 4096, 128),
    "M3": MlaBenchShape(128, 4096, 128, q_len=2),
    "M4": MlaBenchShape(4, 32768, 16),
    "M5": MlaBenchShape(128, 4096, 16, kv_dtype=Dtype.fp8_e4m3),
    "M6": MlaBenchShape(128, 32768, 128, q_len=2, kv_dtype=Dtype.uint8, topk=2048),
    "M7": MlaBenchShape(1, 32768, 128, q_len=4096, topk=2048),
}


def _packed(keys: Any) -> Any:
    """Rows as FlashMLA writes them: e4m3 latents, a power-of-two scale per 128 of those, and the rope part."""
    groups = keys[..., :LATENT_DIM].reshape(*keys.shape[:-1], -1, 128)
    least = np.maximum(np.abs(groups).max(-1, keepdims=True) / Dtype.fp8_e4m3.largest, 1e-4)
    scales = np.exp2(np.ceil(np.log2(least)))
    parts = (quantize(groups, scale=scales)[0], scales, keys[..., LATENT_DIM:].astype(Dtype.bf16.numpy))
    return np.concatenate([part.reshape(*keys.shape[:-1], -1).view(np.uint8) for part in parts], axis=-1)


@functools.cache
def _page_pool(kv_dtype: Dtype) -> Any:
    keys = np.random.default_rng(1).standard_normal((DISTINCT_TOKENS // BLOCK_SIZE + 1, BLOCK_SIZE, HEAD_DIM), "f4")
    return _packed(keys) if kv_dtype is Dtype.uint8 else keys.astype(kv_dtype.numpy)


@functools.cache
def _query_pool(heads: int) -> Any:
    return np.random.default_rng(2).standard_normal((DISTINCT_QUERIES, heads, HEAD_DIM), "f4").astype(Dtype.bf16.numpy)


class MlaWorkload(Workload[MlaBenchShape]):
    """A shape's arrays on the GPU, with shuffled pages and as many copies of the cache as it takes."""

    standard_shapes = MLA_SHAPES

    def __init__(self, shape: MlaBenchShape) -> None:
        super().__init__(shape, moved_bytes=shape.moved_bytes, flops=shape.flops)
        rng = np.random.default_rng(0)
        self.page_order = rng.permutation(shape.batch * shape.pages).astype(np.int32)
        self._table = self.page_order.reshape(shape.batch, -1)
        self._lengths = np.full(shape.batch, shape.length, np.int32)
        self._slots = np.empty((shape.tokens, shape.topk), np.int32)
        for token, slots in enumerate(self._slots):
            positions = rng.choice(shape.length, shape.topk, replace=False)
            slots[:] = self._table[token // shape.q_len, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE

        self.table, self.seq_lens, self.slots = map(to_device, (self._table, self._lengths, self._slots))
        self.q = repeated(_query_pool(shape.heads), shape.tokens)
        self.caches = [repeated(_page_pool(shape.kv_dtype), len(self.page_order)) for _ in range(shape.copies)]

    def our_calls(self) -> dict[str, Calls]:
        """Only dense calls take a plan."""
        shape = self.shape
        keywords: dict[str, Any] = {"scale": SCALE, "kv_format": shape.kv_format}
        if shape.topk:
            return {"us": [partial(sparse_mla_attention, self.q, kv, self.slots, **keywords) for kv in self.caches]}
        plan_mla = partial(plan_decode, num_kv_heads=1, head_dim=HEAD_DIM, v_dim=LATENT_DIM, mla=True)
        kv_dtype = shape.kv_format or shape.kv_dtype
        plan = plan_mla(self.seq_lens, num_q_heads=shape.heads, kv_dtype=kv_dtype, q_len=shape.q_len)
        q = self.q.reshape(shape.batch, shape.q_len, shape.heads, HEAD_DIM)
        calls = [partial(mla_attention, q, kv, self.table, self.seq_lens, **keywords) for kv in self.caches]
        return {"us": [partial(call, plan=plan) for call in calls], "us_without_plan": list(calls)}

    def _exact(self, token: int) -> Any:
        """The reference's result for a token. The pools stand in for the arrays that repeat them."""
        shape, pages = self.shape, _page_pool(self.shape.kv_dtype)
        q = _query_pool(shape.heads)[[token % DISTINCT_QUERIES]]
        keywords: dict[str, Any] = {"scale": SCALE, "kv_format": shape.kv_format, "out_dtype": "fp32"}
        if shape.topk:
            return sparse_mla_attention(q, pages, self._slots[[token]] % (len(pages) * BLOCK_SIZE), **keywords)[0]
        sequence, position = divmod(token, shape.q_len)
        visible = shape.length - shape.q_len + position + 1
        return mla_attention(q, pages, self._table[[sequence]] % len(pages), [visible], **keywords)[0]

    @functools.cached_property
    def _expected(self) -> dict[int, Any]:
        return {token: self._exact(token) for token in first_middle_last(self.shape.tokens)}

    def relative_error(self, out: Any) -> float:
        """Of the first, middle and last token together."""
        tokens = out.reshape(self.shape.tokens, self.shape.heads, LATENT_DIM)
        got = np.stack([to_host(tokens[token]) for token in self._expected])
        return distance(got, np.stack([*self._expected.values()]))

    def peers(self) -> Peers:
        is_dense_bf16 = not self.shape.topk and self.shape.kv_dtype is Dtype.bf16
        return {"FlashInfer": self._flashinfer} if is_dense_bf16 and is_installed("flashinfer") else {}

    def _flashinfer(self) -> Calls:
        import flashinfer

        shape, q = self.shape, as_tensor(self.q)
        wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace("mla"), backend=flashinfer_backend())
        starts = np.arange(shape.batch + 1)
        pages = (starts * shape.q_len, starts * shape.pages, self.page_order, [shape.length] * shape.batch)
        sizes, causal = (shape.heads, LATENT_DIM, ROPE_DIM, BLOCK_SIZE), True
        wrapper.plan(*map(int32_tensor, pages), *sizes, causal, SCALE, q.dtype, q.dtype)

        def latent_and_rope(x: Any) -> tuple[Any, Any]:
            return x[..., :LATENT_DIM], x[..., LATENT_DIM:]

        return [partial(wrapper.run, *latent_and_rope(q), *latent_and_rope(as_tensor(cache))) for cache in self.caches]
