"""Small calls that between them run every kernel family. Each is made twice: on the NumPy path and on the GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import rtc_attn
from rtc_attn.compat import flash_attn
from rtc_attn.core.dtypes import Dtype
from rtc_attn.experimental import Variant

LENGTHS = (700, 1, 0, 333, 90)
PAGES_PER_SEQUENCE, BLOCK_SIZE = 48, 16
PAGES = len(LENGTHS) * PAGES_PER_SEQUENCE


@dataclass
class Arrays:
    """Makes the same arrays in the same order, wherever `put` places them."""

    put: Callable[[Any], Any]
    dtype: Dtype  # the 16-bit type
    on_gpu: bool
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def normal(self, *shape: int, std: float = 1.0, dtype: Dtype | None = None) -> Any:
        return self.put((self.rng.standard_normal(shape, np.float32) * std).astype((dtype or self.dtype).numpy))

    def zeros(self, *shape: int, dtype: Dtype | None = None) -> Any:
        return self.put(np.zeros(shape, (dtype or self.dtype).numpy))

    def ints(self, values: Any) -> Any:
        return self.put(np.array(values, np.int32))

    def batch(self) -> tuple[Any, Any]:
        """A table of shuffled pages, and the lengths."""
        return self.ints(self.rng.permutation(PAGES).reshape(len(LENGTHS), -1)), self.ints(LENGTHS)

    def caches(self, dtype: Dtype | None = None, std: float = 1.0) -> tuple[Any, Any]:
        k, v = (self.normal(PAGES, BLOCK_SIZE, 2, 128, std=std, dtype=dtype) for _ in "kv")
        return k, v


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable[[Arrays], Sequence[Any]]
    needs_bf16: bool = False
    allowed_error: float = 0.01  # relative, in the 2-norm. Rounding to bf16 costs 0.002, and a wrong index far more


def _decode(x: Arrays) -> Sequence[Any]:
    table, lengths = x.batch()
    plan = rtc_attn.plan_decode(lengths, num_q_heads=8, num_kv_heads=2, head_dim=128, kv_dtype=str(x.dtype))
    return [rtc_attn.paged_attention(x.normal(len(LENGTHS), 8, 128), *x.caches(), table, lengths, plan=plan)]


def _decode_from(kv_dtype: Dtype) -> Callable[[Arrays], Sequence[Any]]:
    def run(x: Arrays) -> Sequence[Any]:
        q, caches = x.normal(len(LENGTHS), 8, 128), x.caches(kv_dtype, std=16)
        return [rtc_attn.paged_attention(q, *caches, *x.batch(), k_scale=1 / 16, v_scale=1 / 16)]

    return run


def _drafts(x: Arrays) -> Sequence[Any]:
    q, sinks = x.normal(len(LENGTHS), 2, 8, 128), x.normal(8)
    return [rtc_attn.paged_attention(q, *x.caches(), *x.batch(), softcap=2.0, window=(200, 0), sinks=sinks)]


def _prefill(x: Arrays) -> Sequence[Any]:
    q, k, v = x.normal(2, 300, 8, 128), x.normal(2, 500, 2, 128), x.normal(2, 500, 2, 128)
    return [*rtc_attn.attention(q, k, v, causal=True, return_lse=True)]


def _biased_prefill(x: Arrays) -> Sequence[Any]:
    return [rtc_attn.attention(*(x.normal(2, 150, 2, 64) for _ in "qkv"), bias=x.normal(2, 150, 150))]


def _wide_prefill_from(kv_dtype: Dtype | None) -> Callable[[Arrays], Sequence[Any]]:
    def run(x: Arrays) -> Sequence[Any]:
        k, v = (x.normal(1, 100, 2, 320, dtype=kv_dtype or x.dtype) for _ in "kv")
        return [rtc_attn.attention(x.normal(1, 100, 2, 320), k, v)]

    return run


def _mixed_step(x: Arrays) -> Sequence[Any]:
    q, starts = x.normal(343, 8, 128), x.ints([0, 300, 301, 301, 341, 343])
    caches = x.caches(Dtype.fp8_e4m3, std=16)
    return [rtc_attn.paged_attention(q, *caches, *x.batch(), cu_seqlens_q=starts, k_scale=1 / 16, v_scale=1 / 16)]


def _fp8_prefill(x: Arrays) -> Sequence[Any]:
    return [rtc_attn.attention(*(x.normal(1, 300, 2, 128, dtype=Dtype.fp8_e4m3) for _ in "qkv"), causal=True)]


def _column_mask(x: Arrays) -> Sequence[Any]:
    mask = rtc_attn.ColumnMask.causal_documents([200, 30, 170])
    return [rtc_attn.attention(*(x.normal(1, 400, 2, 64) for _ in "qkv"), mask=mask)]


def _variant(x: Arrays) -> Sequence[Any]:
    """Long enough for the search for the tiles that `keep` hides."""
    documents = Variant(lambda score: 2 * np.tanh(score / 2), lambda q_pos, k_pos: q_pos // 300 == k_pos // 300)
    return [rtc_attn.attention(*(x.normal(1, 900, 1, 64) for _ in "qkv"), variant=documents)]


def _shared_prefix(x: Arrays) -> Sequence[Any]:
    table = x.ints([[*range(20), 20 + n] for n in range(12)])
    q, lengths = x.normal(12, 8, 128), x.ints(321 + np.arange(12))
    return [rtc_attn.paged_attention(q, *x.caches(), table, lengths, shared_prefix=x.ints([320]))]


def _sparse(x: Arrays) -> Sequence[Any]:
    q, blocks = x.normal(len(LENGTHS), 8, 128), x.ints(x.rng.integers(-20, 100, (len(LENGTHS), 2, 40)))
    return [rtc_attn.sparse_attention(q, *x.caches(), *x.batch(), blocks, index_block=4)]


def _select_keys_for(q_dtype: Dtype | None) -> Callable[[Arrays], Sequence[Any]]:
    def run(x: Arrays) -> Sequence[Any]:
        """Whole numbers keep the scores exact, so that rounding cannot change the choice."""
        shapes = (len(LENGTHS), 64, 128), (PAGES, BLOCK_SIZE, 128), (len(LENGTHS), 64)
        dtypes = q_dtype or x.dtype, Dtype.fp8_e4m3, Dtype.fp32
        arrays = (x.put(x.rng.integers(-3, 4, s).astype(t.numpy)) for s, t in zip(shapes, dtypes, strict=True))
        q, k, weights = arrays
        return [rtc_attn.select_keys(q, k, weights, *x.batch(), topk=64)]

    return run


def _mla(x: Arrays) -> Sequence[Any]:
    q, cache = x.normal(len(LENGTHS), 64, 576), x.normal(PAGES, BLOCK_SIZE, 576)
    return [rtc_attn.mla_attention(q, cache, *x.batch(), scale=0.05)]


def _fp8_mla(x: Arrays) -> Sequence[Any]:
    q, cache = x.normal(len(LENGTHS), 16, 576), x.normal(PAGES, BLOCK_SIZE, 576, dtype=Dtype.fp8_e4m3)
    return [rtc_attn.mla_attention(q, cache, *x.batch(), scale=0.05)]


def _sparse_mla(x: Arrays) -> Sequence[Any]:
    cache, indices = x.zeros(4, 64, 656, dtype=Dtype.uint8), x.ints(x.rng.integers(-20, 256, (3, 100)))
    rtc_attn.append_mla_kv(x.normal(256, 576), cache, x.ints(range(256)), kv_format="flashmla_656")
    return [rtc_attn.sparse_mla_attention(x.normal(3, 16, 576), cache, indices, scale=0.05, kv_format="flashmla_656")]


def _prolog_of(tokens: int) -> Callable[[Arrays], Sequence[Any]]:
    def run(x: Arrays) -> Sequence[Any]:
        shapes = (256, 128), (256, 576), (128, 4 * 192), (4, 128, 512)
        w_dq, w_dkv, w_uq, w_uk = (x.normal(*shape, std=shape[-2] ** -0.5) for shape in shapes)
        vectors = x.normal(128), x.normal(512), x.normal(tokens, 64), x.normal(tokens, 64)
        cache, slots = x.zeros(2, 64, 576), x.ints(range(tokens))
        return [*rtc_attn.mla_prolog(x.normal(tokens, 256), w_dq, w_dkv, w_uq, w_uk, *vectors, cache, slots).q, cache]

    return run


def _block_attention(x: Arrays) -> Sequence[Any]:
    caches, (table, lengths), starts = x.caches(), x.batch(), x.ints([0, 70, 71, 71, 72, 73])
    rope = {"cos": x.normal(1024, 64, std=0.7), "sin": x.normal(1024, 64, std=0.7)}
    qkv = x.normal(73, 12 * 128)
    return [rtc_attn.block_attention(qkv, *caches, table, lengths, cu_seqlens_q=starts, **rope), *caches]


def _flash_attn_with_kvcache(x: Arrays) -> Sequence[Any]:
    caches, (table, lengths) = x.caches(), x.batch()
    q, k, v = (x.normal(len(LENGTHS), 1, heads, 128) for heads in (8, 2, 2))
    return [flash_attn.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths, page_table=table), *caches]


def _cache_operations(x: Arrays) -> Sequence[Any]:
    caches = x.caches(Dtype.int8)
    scales = {name: x.zeros(PAGES, BLOCK_SIZE, 2, 1, dtype=Dtype.fp32) for name in ("k_scale", "v_scale")}
    slots = rtc_attn.cache_slots(x.ints([[3, 1]]), x.ints([30]), block_size=16, num_tokens=30, cu_seqlens_q=[0, 30])
    rtc_attn.append_kv(x.normal(30, 2, 128), x.normal(30, 2, 128), *caches, slots, dynamic_scales=True, **scales)
    copies = x.ints(100 + np.arange(30))
    rtc_attn.copy_kv(*caches, slots, copies, **scales)
    return rtc_attn.gather_kv(*caches, copies, **scales)


def _nvfp4(x: Arrays) -> Sequence[Any]:
    k_cache, v_cache = (x.zeros(20, BLOCK_SIZE, 2, 72, dtype=Dtype.uint8) for _ in "kv")
    k, v, slots = x.normal(300, 2, 128), x.normal(300, 2, 128), x.ints(range(300))
    rtc_attn.append_kv(k, v, k_cache, v_cache, slots, kv_format="nvfp4")
    q, batch, starts = x.normal(71, 8, 128), (x.ints([range(20)] * 2), x.ints([300, 200])), x.ints([0, 70, 71])
    return [rtc_attn.paged_attention(q, k_cache, v_cache, *batch, cu_seqlens_q=starts, kv_format="nvfp4")]


def _small_operations(x: Arrays) -> Sequence[Any]:
    rotated = rtc_attn.apply_rope(x.normal(2, 9, 4, 64), x.normal(9, 32), x.normal(9, 32))
    values, scale = rtc_attn.quantize(x.normal(40, 128), "fp8_e4m3", axis=-1)
    outs, lses = [x.normal(9, 4, 64) for _ in range(2)], [x.normal(9, 4, dtype=Dtype.fp32) for _ in range(2)]
    return [rotated, values, scale, *rtc_attn.merge_states(outs, lses)]


def _backward_of(head_dim: int, **rules: Any) -> Callable[[Arrays], Sequence[Any]]:
    def run(x: Arrays) -> Sequence[Any]:
        q, k, v = x.normal(2, 200, 4, head_dim), x.normal(2, 300, 2, head_dim), x.normal(2, 300, 2, head_dim)
        learned = {"bias": x.normal(4, 200, 300), "sinks": x.normal(4)} if "dropout" in rules else {}
        out, lse = rtc_attn.attention(q, k, v, return_lse=True, **rules, **learned)
        grads = rtc_attn.attention_backward(x.normal(*q.shape), q, k, v, out, lse, **rules, **learned)
        return [grad for grad in (out, *grads) if grad is not None]

    return run


CASES = [
    Case("decode with a plan", _decode),
    *(Case(f"decode from {kv}", _decode_from(kv)) for kv in (Dtype.fp8_e4m3, Dtype.fp8_e4m3fnuz, Dtype.int8)),
    Case("drafts with a window, a soft cap and sinks", _drafts),
    Case("prefill", _prefill),
    Case("prefill with a bias", _biased_prefill),
    Case("prefill with heads of 320", _wide_prefill_from(None)),
    Case("the same from fp8_e4m3", _wide_prefill_from(Dtype.fp8_e4m3)),
    Case("prompts among decodes, from fp8_e4m3", _mixed_step),
    Case("the same from NVFP4, with its append", _nvfp4),
    Case("prefill in FP8", _fp8_prefill, allowed_error=0.06),
    Case("a column mask", _column_mask),
    Case("a variant", _variant),
    Case("the backward pass", _backward_of(128, causal=True, deterministic=True)),
    Case("the same with dropout, a bias and sinks", _backward_of(64, dropout=0.2, seed=1), allowed_error=0.02),
    Case("the same with heads of 320", _backward_of(320, causal=True)),
    Case("a shared prefix", _shared_prefix),
    Case("sparse attention", _sparse),
    Case("selecting keys", _select_keys_for(None), allowed_error=0),
    Case("the same with a q in fp8_e4m3", _select_keys_for(Dtype.fp8_e4m3), allowed_error=0),
    Case("MLA", _mla),
    Case("MLA from fp8_e4m3", _fp8_mla),
    Case("sparse MLA from packed rows", _sparse_mla),
    *(Case(f"the MLA prolog of {n} tokens", _prolog_of(n), needs_bf16=True) for n in (5, 70)),
    Case("block attention", _block_attention),
    Case("flash_attn_with_kvcache", _flash_attn_with_kvcache),
    Case("slots, append, copy and gather", _cache_operations),
    Case("RoPE, quantize and merge_states", _small_operations),
]
