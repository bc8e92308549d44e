"""The serving rows: one layer of an engine's step, beside vLLM's FlashAttention-3, FlashInfer and XQA."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import numpy as np

from rtc_attn import attention, paged_attention, plan_decode
from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.limits import ceil_div

from .data import (
    DISTINCT_TOKENS,
    copies_to_cycle,
    distance,
    first_middle_last,
    normal_pool,
    repeated,
    to_device,
    to_host,
)
from .peers import (
    as_tensor,
    flashinfer_pages,
    has_vllm_fa3,
    import_vllm_fa3,
    int32_tensor,
    is_installed,
    workspace,
    xqa_calls,
)
from .workload import ALLOWED_8_BIT_ERROR, Calls, Peers, Workload

BLOCK_SIZE = 16
CONTEXT = 32768  # the model's longest sequence, which sets the width of the table
MAX_DECODE_TOKENS = 8  # per sequence, in a step that an engine replays from a graph
FA3_GRAPH_SPLITS = 32  # vLLM's bound on split-KV in such a step


@dataclass(frozen=True)
class ServingBenchShape:
    sequences: tuple[tuple[int, int], ...]  # the query tokens of each, and its keys, which include them
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    q_dtype: Dtype = Dtype.bf16
    kv_dtype: Dtype = Dtype.bf16
    shared_prefix: int = 0  # in tokens, of whole pages
    is_tree: bool = False  # the query tokens are drafts, which form the same tree in every sequence

    @property
    def q_lens(self) -> list[int]:
        return [q_len for q_len, _ in self.sequences]

    @property
    def lengths(self) -> list[int]:
        return [length for _, length in self.sequences]

    @property
    def is_decode(self) -> bool:
        return min(self.q_lens) == max(self.q_lens) <= MAX_DECODE_TOKENS

    @property
    def max_seqlen_k(self) -> int:
        """A decode step's graph was captured for any length."""
        return CONTEXT if self.is_decode else max(self.lengths)

    @property
    def cache_bytes(self) -> int:
        """A shared prefix counts once."""
        tokens = self.shared_prefix + sum(length - self.shared_prefix for length in self.lengths)
        return tokens * self.kv_heads * self.head_dim * 2 * self.kv_dtype.itemsize

    @property
    def flops(self) -> int:
        """Of the visible pairs."""
        pairs = 0
        for q_len, length in self.sequences:
            among_new = int(_random_tree(q_len).sum()) if self.is_tree else q_len * (q_len + 1) // 2
            pairs += q_len * (length - q_len) + among_new
        return 4 * pairs * self.heads * self.head_dim

    def __str__(self) -> str:
        runs = [(len(list(run)), *sequence) for sequence, run in groupby(self.sequences)]
        if len(runs) > 2:
            batch = f"{len(self.sequences)} x ({min(self.lengths)} to {max(self.lengths)})"
        else:
            batch = " + ".join(_describe(*run) for run in runs)
        notes = (" tree" if self.is_tree else "") + (f" ({self.shared_prefix} shared)" if self.shared_prefix else "")
        dtypes = self.kv_dtype if self.q_dtype is Dtype.bf16 else f"{self.kv_dtype}, q too"
        return f"{batch}{notes}, {self.heads}/{self.kv_heads} x {self.head_dim}, {dtypes}"


def _describe(count: int, q_len: int, length: int) -> str:
    if q_len == 1:
        return f"{count} x {length}"
    return f"{q_len} of {length}" if count == 1 else f"{count} x ({q_len} of {length})"


def _batch(count: int, length: int, q_len: int = 1) -> tuple[tuple[int, int], ...]:
    return ((q_len, length),) * count


SERVING_SHAPES = {
    "S1": ServingBenchShape(_batch(1, 512)),
    "S2": ServingBenchShape(_batch(1, 16384)),
    "S3": ServingBenchShape(_batch(8, 1024)),
    "S4": ServingBenchShape(_batch(64, 4096)),
    "S5": ServingBenchShape(_batch(4, 16384) + _batch(28, 256)),
    "S6": ServingBenchShape(tuple((1, int(length)) for length in np.geomspace(128, 32768, 32)), heads=64),
    "S7": ServingBenchShape(_batch(32, 2048), heads=8, kv_heads=1),
    "S8": ServingBenchShape(_batch(64, 4096), kv_dtype=Dtype.fp8_e4m3),
    "S9": ServingBenchShape(_batch(64, 4096, q_len=4)),
    "S10": ServingBenchShape(_batch(127, 2048) + _batch(1, 8192, q_len=2048)),
    "S11": ServingBenchShape(_batch(63, 1024) + _batch(1, 1024, q_len=256)),
    "S12": ServingBenchShape(_batch(32, 4096, q_len=64)),
    "S13": ServingBenchShape(_batch(1, 32768, q_len=2048)),
    "S14": ServingBenchShape(_batch(1, 32768, q_len=2048), q_dtype=Dtype.fp8_e4m3, kv_dtype=Dtype.fp8_e4m3),
    "S15": ServingBenchShape(_batch(16, 4096, q_len=64), is_tree=True),
    "S16": ServingBenchShape(_batch(256, 8192 + 256), shared_prefix=8192),
    "S13-fp8": ServingBenchShape(_batch(1, 32768, q_len=2048), kv_dtype=Dtype.fp8_e4m3),
}


def _random_tree(nodes: int) -> Any:
    """A mask in which each node sees itself and its ancestors. Its parent is any earlier node."""
    rng, tree = np.random.default_rng(0), np.eye(nodes, dtype=bool)
    for node in range(1, nodes):
        tree[node] |= tree[rng.integers(node)]
    return tree


class ServingWorkload(Workload[ServingBenchShape]):
    """A varlen q, and shuffled pages in a table as wide as the context. Plans are made ahead of the timing."""

    standard_shapes = SERVING_SHAPES

    def __init__(self, shape: ServingBenchShape) -> None:
        super().__init__(shape, moved_bytes=shape.cache_bytes, flops=shape.flops)
        if shape.q_dtype.itemsize == 1:
            self.expect_fp8_products()
        if shape.kv_dtype.itemsize == 1:  # FlashAttention-3 and XQA then multiply in FP8
            self.allowed_peer_error = ALLOWED_8_BIT_ERROR

        page_counts = np.array([ceil_div(length, BLOCK_SIZE) for length in shape.lengths])
        self._is_used = np.arange(CONTEXT // BLOCK_SIZE) < page_counts[:, None]
        shared_pages, is_new = shape.shared_prefix // BLOCK_SIZE, self._is_used.copy()
        is_new[1:, :shared_pages] = False
        pages = int(is_new.sum())
        self._table = np.zeros(is_new.shape, np.int32)
        self._table[is_new] = np.random.default_rng(0).permutation(pages)
        self._table[1:, :shared_pages] = self._table[0, :shared_pages]
        self._starts = np.cumsum([0, *shape.q_lens], dtype=np.int32)
        self.table, self.cu_seqlens_q = to_device(self._table), to_device(self._starts)
        self.seq_lens = to_device(np.array(shape.lengths, np.int32))

        page = (BLOCK_SIZE, shape.kv_heads, shape.head_dim)
        self._pools = normal_pool(0, (2, DISTINCT_TOKENS // BLOCK_SIZE + 1, *page), shape.kv_dtype)
        self._q = normal_pool(1, (sum(shape.q_lens), shape.heads, shape.head_dim), shape.q_dtype)
        self.q = repeated(self._q, len(self._q))
        copies = copies_to_cycle(shape.cache_bytes, most=8)
        self.caches = [tuple(repeated(pool, pages) for pool in self._pools) for _ in range(copies)]

    def our_calls(self) -> dict[str, Calls]:
        shape, q, q_len = self.shape, self.q, max(self.shape.q_lens)
        keywords: dict[str, Any]
        if shape.is_tree:  # which takes no varlen q
            q, keywords = q.reshape(-1, q_len, *q.shape[1:]), {"tree_mask": to_device(_random_tree(q_len))}
        else:
            keywords = {"cu_seqlens_q": self.cu_seqlens_q, "max_seqlen_q": q_len, "max_seqlen_k": shape.max_seqlen_k}
        if shape.shared_prefix:
            keywords["shared_prefix"] = shape.shared_prefix
        if shape.is_decode:
            sizes: dict[str, Any] = {"num_q_heads": shape.heads, "num_kv_heads": shape.kv_heads, "q_len": q_len}
            keywords["plan"] = plan_decode(self.seq_lens, **sizes, head_dim=shape.head_dim, kv_dtype=shape.kv_dtype)
        attend = partial(paged_attention, **keywords)
        return {"us": [partial(attend, q, k, v, self.table, self.seq_lens) for k, v in self.caches]}

    def _visible(self, row: int, tokens: Any) -> Any:
        """[tokens, keys], for these query tokens of a sequence."""
        q_len, length = self.shape.sequences[row]
        visible = np.arange(length) <= length - q_len + tokens[:, None]
        if self.shape.is_tree:
            visible[:, -q_len:] = _random_tree(q_len)[tokens]
        return visible

    def _exact(self, row: int) -> tuple[Any, Any]:
        """Where a sequence's first, middle and last query token are in q, and their result for the last KV head."""
        q_len, length = self.shape.sequences[row]
        tokens = np.array(first_middle_last(q_len))
        places, pages = self._starts[row] + tokens, self._table[row, self._is_used[row]] % self._pools.shape[1]
        k, v = (pool[pages, :, -1:].reshape(-1, 1, self.shape.head_dim)[:length] for pool in self._pools)
        arrays = (x[None].astype(np.float32) for x in (self._last_group(self._q)[places], k, v))
        return places, attention(*arrays, mask=self._visible(row, tokens)[None, None])[0]

    def _last_group(self, array: Any) -> Any:
        shape = self.shape
        return array.reshape(-1, shape.kv_heads, shape.heads // shape.kv_heads, shape.head_dim)[:, -1]

    @cached_property
    def _expected(self) -> list[tuple[Any, Any]]:
        return [self._exact(row) for row in first_middle_last(len(self.shape.sequences))]

    def relative_error(self, out: Any) -> float:
        """The worst of the first, middle and last sequence, so that a long one's small values count too."""
        got = self._last_group(to_host(out))
        return float(np.max([distance(got[places], exact) for places, exact in self._expected]))

    def peers(self) -> Peers:
        peers: Peers = {}
        if has_vllm_fa3() and not self.shape.is_tree:
            peers["vLLM's FA3"] = self._flash_attention_3
        if is_installed("flashinfer"):
            peers["FlashInfer fa2"] = self._flashinfer_fa2
            if max(self.shape.q_lens) == 1:
                peers["FlashInfer XQA"] = self._flashinfer_xqa
        return peers

    def _cache_tensors(self) -> list[tuple[Any, ...]]:
        return [tuple(map(as_tensor, pair)) for pair in self.caches]

    def _flash_attention_3(self) -> Calls:
        """As vLLM calls it, with q in the cache's dtype. That conversion is not timed."""
        fa3, shape, caches = import_vllm_fa3(), self.shape, self._cache_tensors()
        q, seq_lens = as_tensor(self.q).to(caches[0][0].dtype), as_tensor(self.seq_lens)
        step = {
            "cu_seqlens_q": as_tensor(self.cu_seqlens_q),
            "max_seqlen_q": max(shape.q_lens),
            "max_seqlen_k": shape.max_seqlen_k,
            "causal": True,
            "num_splits": FA3_GRAPH_SPLITS if shape.is_decode else 0,
        }
        plan = fa3.get_scheduler_metadata(
            batch_size=len(shape.sequences),
            num_heads_q=shape.heads,
            num_heads_kv=shape.kv_heads,
            headdim=shape.head_dim,
            cache_seqlens=seq_lens,
            qkv_dtype=q.dtype,
            page_size=BLOCK_SIZE,
            **step,
        )
        step |= {"seqused_k": seq_lens, "block_table": as_tensor(self.table), "scheduler_metadata": plan}
        return [partial(fa3.flash_attn_varlen_func, q, *pair, **step, fa_version=3) for pair in caches]

    def _flashinfer_fa2(self) -> Calls:
        import flashinfer

        shape, q, caches = self.shape, as_tensor(self.q).bfloat16(), self._cache_tensors()
        rule: dict[str, Any] = {"causal": max(shape.q_lens) > 1}
        if shape.is_tree:
            masks = [self._visible(row, np.arange(q_len)).ravel() for row, q_len in enumerate(shape.q_lens)]
            rule = {"causal": False, "custom_mask": as_tensor(to_device(np.concatenate(masks)))}
        indices = int32_tensor(self._starts), *flashinfer_pages(self._table[self._is_used], shape.lengths, BLOCK_SIZE)
        sizes = (shape.heads, shape.kv_heads, shape.head_dim, BLOCK_SIZE)
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace("fa2"), "NHD", backend="fa2")
        wrapper.plan(*indices, *sizes, q_data_type=q.dtype, kv_data_type=caches[0][0].dtype, **rule)
        return [partial(wrapper.run, q, pair) for pair in caches]

    def _flashinfer_xqa(self) -> Calls:
        return xqa_calls(self.q, self.caches, self.table, self.seq_lens, self.shape.max_seqlen_k)
