"""Other libraries' calls, on the same memory as ours."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rtc_attn.core.dtypes import Dtype
from rtc_attn.runtime.gpu import current_gpu

from .decode import Workload
from .masks import MaskedPrompts
from .mla import BLOCK_SIZE, LATENT_DIM, ROPE_DIM, SCALE, Latents
from .mla_prolog import EPS, NOPE_DIM, Prologs
from .prefill import Prompts

Calls = list[Callable[[], Any]]


def _tensor(array: Any) -> Any:
    import torch

    return torch.from_dlpack(array.view(np.uint8)).view(getattr(torch, array.dtype.name))


def _integers(values: Any) -> Any:
    import torch

    return torch.tensor(np.asarray(values), dtype=torch.int32, device="cuda")


@functools.cache
def _workspace(peer: str) -> Any:
    import torch

    return torch.zeros(512 << 20, dtype=torch.uint8, device="cuda")


def _backend() -> str:
    """FlashInfer's quicker one on this GPU."""
    return "fa3" if current_gpu().chip.target.arch.startswith("sm_90") else "fa2"


def _flashinfer_fa2(work: Workload) -> Calls:
    import flashinfer

    shape, q = work.shape, _tensor(work.q)
    caches = [tuple(map(_tensor, pair)) for pair in work.caches]
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        _workspace("fa2"), "NHD", use_tensor_cores=True, backend="fa2"
    )
    last_page_lengths = [(length - 1) % shape.block_size + 1 for length in shape.lengths]
    pages = map(_integers, (np.cumsum([0, *work.page_counts]), work.page_order, last_page_lengths))
    sizes = (shape.heads, shape.kv_heads, shape.head_dim, shape.block_size)
    wrapper.plan(*pages, *sizes, q_data_type=q.dtype, kv_data_type=caches[0][0].dtype)
    return [partial(wrapper.run, q, pair) for pair in caches]


def _flashinfer_xqa(work: Workload) -> Calls:
    from flashinfer.decode import xqa_batch_decode_with_kv_cache as run

    rest = (_tensor(work.table), _tensor(work.seq_lens), max(work.shape.lengths), work.shape.head_dim**-0.5)
    return [partial(run, _tensor(work.q), tuple(map(_tensor, pair)), _workspace("xqa"), *rest) for pair in work.caches]


def peers_for(work: Workload) -> dict[str, Callable[[Workload], Calls]]:
    """The installed peers that take this shape."""
    if importlib.util.find_spec("flashinfer") is None or work.shape.kv_dtype is Dtype.int8:
        return {}
    return {"FlashInfer fa2": _flashinfer_fa2} | (
        {"FlashInfer XQA": _flashinfer_xqa} if work.shape.block_size in (16, 32, 64, 128) else {}
    )


def _flash_attention_3(module: str, work: Prompts) -> Calls:
    run = importlib.import_module(module).flash_attn_func
    return [partial(run, *map(_tensor, qkv), causal=work.shape.causal) for qkv in work.inputs]


def _sdpa(backend: str, work: Prompts) -> Calls:
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    def run(*qkv: Any) -> Any:
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return scaled_dot_product_attention(*qkv, is_causal=work.shape.causal, enable_gqa=True).transpose(1, 2)

    return [partial(run, *(_tensor(x).transpose(1, 2) for x in qkv)) for qkv in work.inputs]


def _flashinfer_prefill(work: Prompts) -> Calls:
    import flashinfer

    shape, starts = work.shape, np.arange(work.shape.batch + 1)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace("prefill"), "NHD", backend=_backend())
    pages = (starts * (shape.length // shape.block_size), work.pages[0].get().ravel(), [shape.block_size] * shape.batch)
    sizes = (shape.heads, shape.kv_heads, shape.head_dim, shape.block_size)
    dtype = _tensor(work.inputs[0][0]).dtype
    wrapper.plan(*map(_integers, (starts * shape.length, *pages)), *sizes, causal=shape.causal, q_data_type=dtype)

    def run(q: Any, *kv: Any) -> Any:
        caches = tuple(x.view(-1, shape.block_size, *x.shape[2:]) for x in kv)
        return wrapper.run(q.flatten(0, 1), caches).view(q.shape)

    return [partial(run, *map(_tensor, qkv)) for qkv in work.inputs]


def prefill_peers_for(work: Prompts) -> dict[str, Callable[[Prompts], Calls]]:
    shape, peers = work.shape, dict[str, Callable[[Prompts], Calls]]()
    if shape.block_size:
        is_taken = shape.dtype.itemsize == 2 and shape.head_dim == shape.v_dim
        return {"FlashInfer": _flashinfer_prefill} if is_taken and importlib.util.find_spec("flashinfer") else {}
    if importlib.util.find_spec("torch") is None:
        return peers
    for module in ("fa3_fwd_interface", "flash_attn_interface"):  # a forward-only build, and upstream's
        if importlib.util.find_spec(module):
            peers["FA3"] = partial(_flash_attention_3, module)
    if shape.dtype.itemsize == 2:
        peers["cuDNN"] = partial(_sdpa, "CUDNN_ATTENTION")
        if shape.head_dim == shape.v_dim:
            peers["PyTorch's FA2"] = partial(_sdpa, "FLASH_ATTENTION")
    return peers


def _flex_attention(work: MaskedPrompts) -> Calls:
    """It gets copies in its own layout, and its block mask is made ahead of the timing."""
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    inputs, length = [[_tensor(x).transpose(1, 2).contiguous() for x in qkv] for qkv in work.inputs], work.shape.length
    device = inputs[0][0].device
    rule = work.shape.rule(partial(torch.tensor, device=device))
    blocks = create_block_mask(rule, None, None, length, length, device=device)
    compiled = torch.compile(flex_attention, dynamic=False)

    def run(*qkv: Any) -> Any:
        return compiled(*qkv, block_mask=blocks, enable_gqa=True).transpose(1, 2)

    return [partial(run, *qkv) for qkv in inputs]


def mask_peers() -> dict[str, Callable[[MaskedPrompts], Calls]]:
    return {"FlexAttention": _flex_attention} if importlib.util.find_spec("torch") else {}


def _flashinfer_mla(work: Latents) -> Calls:
    import flashinfer

    shape, q = work.shape, _tensor(work.q)
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace("mla"), backend=_backend())
    starts = np.arange(shape.batch + 1)
    pages = (starts * shape.q_len, starts * shape.pages, work.page_order, [shape.length] * shape.batch)
    causal = True
    wrapper.plan(*map(_integers, pages), shape.heads, LATENT_DIM, ROPE_DIM, BLOCK_SIZE, causal, SCALE, q.dtype, q.dtype)

    def halves(x: Any) -> tuple[Any, Any]:
        return x[..., :LATENT_DIM], x[..., LATENT_DIM:]

    return [partial(wrapper.run, *halves(q), *halves(_tensor(cache))) for cache in work.caches]


def mla_peers_for(work: Latents) -> dict[str, Callable[[Latents], Calls]]:
    if importlib.util.find_spec("flashinfer") is None or work.shape.topk or work.shape.kv_dtype is not Dtype.bf16:
        return {}
    return {"FlashInfer": _flashinfer_mla}


def _compiled_prolog(work: Prologs) -> Calls:
    """It has both down weights in one array, and its query stays in the order that `bmm` leaves it in."""
    import torch
    from torch.nn.functional import rms_norm

    tokens, layer, pages = work.shape.tokens, work.shape.layer, _tensor(work.new_cache())
    x, cos, sin, slots = (_tensor(work.inputs[name]) for name in ("x", "cos", "sin", "slots"))
    sets = [{name: _tensor(array) for name, array in weights.items()} for weights in work.weights]
    q_gamma, kv_gamma, cache = sets[0]["q_gamma"], sets[0]["kv_gamma"], pages.view(-1, pages.shape[-1])

    def rotated(heads: Any) -> Any:
        even, odd = heads[..., 0::2], heads[..., 1::2]
        return torch.cat([even, odd], -1) * cos[:, None] + torch.cat([-odd, even], -1) * sin[:, None]

    def step(w_down: Any, w_uq: Any, w_uk: Any) -> tuple[Any, Any]:
        cq, latent, rope = (x @ w_down).split([layer.q_rank, LATENT_DIM, ROPE_DIM], -1)
        up = (rms_norm(cq, (layer.q_rank,), q_gamma, EPS) @ w_uq).view(tokens, layer.heads, NOPE_DIM + ROPE_DIM)
        cache[slots] = torch.cat([rms_norm(latent, (LATENT_DIM,), kv_gamma, EPS), rotated(rope[:, None])[:, 0]], -1)
        return torch.bmm(up[..., :NOPE_DIM].transpose(0, 1), w_uk), rotated(up[..., NOPE_DIM:])

    compiled = torch.compile(step, dynamic=False)

    def run(*weights: Any) -> tuple[Any, Any, Any]:
        query, query_rope = compiled(*weights)
        return query.transpose(0, 1), query_rope, pages

    return [partial(run, torch.cat([w["w_dq"], w["w_dkv"]], 1), w["w_uq"], w["w_uk"]) for w in sets]


def prolog_peers_for(work: Prologs) -> dict[str, Callable[[Prologs], Calls]]:
    if importlib.util.find_spec("torch") is None or work.shape.layer.dtype is not Dtype.bf16:
        return {}
    return {"torch.compile": _compiled_prolog}
