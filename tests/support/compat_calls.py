"""One good call of every entry point of `compat`, by keyword, and the arrays that upstream writes in it."""

import inspect
from typing import NamedTuple

import numpy as np

from rtc_attn.compat import aiter, flash_attn, flash_attn_2, flash_mla, paddle, torch_npu
from tests.support.arrays import random
from tests.support.backends import Reference
from tests.support.block_cases import PaddleLayer
from tests.support.column_masks import random_ranges
from tests.support.decode_cases import Case, Inputs
from tests.support.flash_cases import HEAD_DIM, HEADS, KV_HEADS, PACKED, STARTS_Q, Step, StepInputs, partials, qkv
from tests.support.flash_mla_cases import Dense, Pool
from tests.support.oracle import BF16, E4M3, UINT8
from tests.support.upstream_arguments import aiter_arguments, npu_arguments

MODULES = aiter, flash_attn, flash_attn_2, flash_mla, paddle, torch_npu


class Call(NamedTuple):
    function: object
    arguments: dict
    writes: tuple = ()

    def copied(self):
        return {name: x.copy() if isinstance(x, np.ndarray) else x for name, x in self.arguments.items()}


def call(function, *positional, writes=(), **keywords):
    """With the defaults filled in."""
    bound = inspect.signature(function).bind(*positional, **keywords)
    bound.apply_defaults()
    return Call(function, dict(bound.arguments), writes)


def results_of(returned):
    return [x for x in (returned if isinstance(returned, tuple | list) else [returned]) if x is not None]


def _flash_attn():
    step = Step("every scalar", (70, 0, 31), (3, 0, 2), (3, 0, 2), rotary=32)
    yield call(flash_attn.flash_attn_func, *qkv((2, 20), (2, 13)), **OPTIONS, attention_chunk=6, pack_gqa=True)
    yield call(flash_attn.flash_attn_qkvpacked_func, np.concatenate(SQUARE, axis=2), **OPTIONS, num_heads_q=HEADS)
    yield call(flash_attn.flash_attn_varlen_func, *PACKED, **OPTIONS, return_attn_probs=True)
    yield call(flash_attn.flash_attn_with_kvcache, *qkv((2, 1), (2, 16)), cache_seqlens=9, return_softmax_lse=True)
    yield call(flash_attn.flash_attn_with_kvcache, **StepInputs(step).given, **OPTIONS, writes=("k_cache", "v_cache"))
    yield call(flash_attn.get_scheduler_metadata, 3, 1, 96, HEADS, KV_HEADS, HEAD_DIM, np.zeros(3, np.int32))
    yield call(flash_attn.flash_attn_combine, *partials(), np.zeros((2, 5, 3, 40), np.float32), writes=("out",))


def _flash_attn_2():
    (q, k, v, *lengths), step = PACKED, Step("every scalar", new=1, rotary=32)
    yield call(flash_attn_2.flash_attn_func, *SQUARE, **OPTIONS)
    yield call(flash_attn_2.flash_attn_qkvpacked_func, np.stack([SQUARE[1]] * 3, 2))
    yield call(flash_attn_2.flash_attn_kvpacked_func, SQUARE[0], np.stack(SQUARE[1:], 2))
    yield call(flash_attn_2.flash_attn_varlen_func, *PACKED, **OPTIONS)
    yield call(flash_attn_2.flash_attn_varlen_qkvpacked_func, np.stack([q] * 3, 1), STARTS_Q, 20)
    yield call(flash_attn_2.flash_attn_varlen_kvpacked_func, q, np.stack([k, v], 1), *lengths)
    given = {name: x for name, x in StepInputs(step).given.items() if x is not None}
    yield call(flash_attn_2.flash_attn_with_kvcache, **given, **OPTIONS, writes=("k_cache", "v_cache"))


def _flash_mla():
    one, plain, fp8 = np.float32([1.5]), Dense((70, 1)), Dense((70, 1), dtypes=(E4M3, E4M3))
    for wrapper, entry_point, q, cache, more in (
        ("", "mla", [plain.q], plain.cache, ()),
        ("_q_nope_pe", "mla_nope_pe", plain.q_halves, plain.cache, ()),
        ("_quantization", "quantization_mla", [plain.q], fp8.cache, (one, "fp8_e4m3")),
        ("_quantization_q_nope_pe", "quantization_q_nope_pe_mla", plain.q_halves, fp8.cache, (one, "fp8_e4m3")),
        ("_fp8", "mla_fp8", [fp8.q], fp8.cache, (one, one)),
        ("_fp8_with_cat", "mla_fp8_with_cat", fp8.q_halves, fp8.cache, (one, one)),
    ):
        arguments = (*q, cache, plain.table, plain.lengths, 512, None, None, 0.0625, True, *more)
        yield call(getattr(flash_mla, f"flash_mla_with_kvcache{wrapper}"), *arguments)
        arguments = (*q, cache, None, 512, plain.lengths, plain.table, 0.0625, True, None, None, *more)
        yield call(getattr(flash_mla, f"fwd_kvcache_{entry_point}"), *arguments)

    pool = Pool(576, 8, (2, 2, 9))
    sparse = (0.0625, False, True, pool.indices)
    yield call(flash_mla.flash_mla_with_kvcache, plain.q, pool.cache, None, None, 512, None, None, *sparse)
    for function in (flash_mla.flash_mla_sparse_fwd, flash_mla.sparse_prefill_fwd):
        yield call(function, plain.q[0], plain.q[1].reshape(10, 1, 576), np.int32([[[0, 3]], [[9, 2]]]), 0.0625)
    yield call(flash_mla.get_mla_metadata, plain.lengths, 10, 1, 5, True, 64)
    yield call(flash_mla.get_mla_metadata_dense_fp8, plain.lengths, 10, 1)
    yield call(flash_mla.get_mla_decoding_metadata_dense_fp8, plain.lengths, 10, 1)

    q, k, v, *lengths = PACKED
    yield call(flash_mla.flash_attn_varlen_func, *PACKED, softmax_scale=0.25)
    yield call(flash_mla.flash_attn_varlen_kvpacked_func, q, np.concatenate([k, v], axis=2), *lengths, HEAD_DIM)
    yield call(flash_mla.flash_attn_varlen_qkvpacked_func, np.tile(q, 3), STARTS_Q, 20, HEAD_DIM)


def _paddle():
    rows, stacked = random_ranges(2, 1, 20, 20, 2), random(np.random.default_rng(0), 2, 20, 6, KV_HEADS, HEAD_DIM)
    yield call(paddle.flash_attention, *SQUARE, softmax_scale=0.25)
    yield call(paddle.flash_attn_qkvpacked, stacked)
    yield call(paddle.flash_attn_unpadded, *PACKED, 0.25)
    yield call(paddle.flash_attn_varlen_func, *PACKED, **OPTIONS)
    yield call(paddle.flash_attn_v3, *SQUARE, softmax_scale=0.25, window_size_left=5, manual_set_pack_gqa=True)
    yield call(paddle.flash_attn_v3_varlen, *PACKED[:5], *[None] * 6, 20, 70, 0.25, manual_set_pack_gqa=True)
    yield call(paddle.flashmask_attention, *SQUARE, window_size=5, softmax_scale=0.25, rank=0, nranks=1)
    yield call(paddle.flashmask_attention, *SQUARE, window_size=(-2, 5), return_softmax_lse=True)
    yield call(paddle.flashmask_attention_v2, *SQUARE, rows, softmax_scale=0.25)
    yield call(paddle.blha_get_max_len, np.int32([[0], [7]]), np.int32([[12], [0]]), 2)

    caches = ("key_cache", "value_cache")
    scales = tuple(f"cache_{side}_{kind}_scales" for kind in ("quant", "dequant") for side in "kv")
    for options, changes, writes in (
        ({"interleaved": True, "prefix": 5}, {"max_enc_len_this_time": 9, "out_scale": 0.25}, ("qkv", *caches)),
        ({}, {"qkv_bias": None, "rope_emb": None}, caches),
        ({"kv_dtype": UINT8, "int32": True}, {}, caches),
        ({"kv_dtype": UINT8, "dynamic": True}, {}, ("qkv", *caches, *scales)),
    ):
        layer = PaddleLayer(Reference(), **options)
        layer.step((3, 0, 0))
        arguments = layer.arguments(layer.draw(10), (1, 9, 0)) | changes
        yield call(paddle.block_multihead_attention, **arguments, writes=writes)


def _others():
    arguments = aiter_arguments(Inputs(Case("every scalar")), sliding_window=9)
    yield call(aiter.paged_attention_v1, **arguments, writes=("out",))
    arguments = npu_arguments(0, 0)[0]
    yield call(torch_npu.npu_mla_prolog_v3, **arguments, writes=("kv_cache", "kr_cache"))
    yield call(torch_npu.npu_mla_prolog_v3_functional, **arguments)


OPTIONS = {"softmax_scale": 0.25, "window_size": (5, 1), "softcap": 1.5}
SQUARE = qkv((2, 20), (2, 20), BF16)
CALLS = [*_flash_attn(), *_flash_attn_2(), *_flash_mla(), *_paddle(), *_others()]


def name_of(call):
    return f"{call.function.__module__.rpartition('.')[2]}.{call.function.__name__}"
