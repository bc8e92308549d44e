"""Other libraries' calls, on the same memory as ours."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rtc_attn.dtypes import Dtype
from rtc_attn.runtime.gpu import current_gpu

from .latents import BLOCK_SIZE, LATENT_DIM, ROPE_DIM, SCALE, Latents
from .prompts import Prompts
from .workloads import Workload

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
        {"FlashInfer XQA": _flashinfer_xqa} if work.shape.block_size >= 16 else {}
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


def prefill_peers_for(work: Prompts) -> dict[str, Callable[[Prompts], Calls]]:
    shape, peers = work.shape, dict[str, Callable[[Prompts], Calls]]()
    if shape.block_size or importlib.util.find_spec("torch") is None:
        return peers
    for module in ("fa3_fwd_interface", "flash_attn_interface"):  # a forward-only build, and upstream's
        if importlib.util.find_spec(module):
            peers["FA3"] = partial(_flash_attention_3, module)
    if shape.dtype.itemsize == 2:
        peers["cuDNN"] = partial(_sdpa, "CUDNN_ATTENTION")
        if shape.head_dim == shape.v_dim:
            peers["PyTorch's FA2"] = partial(_sdpa, "FLASH_ATTENTION")
    return peers


def _flashinfer_mla(work: Latents) -> Calls:
    import flashinfer

    shape, q = work.shape, _tensor(work.q)
    backend = "fa3" if current_gpu().chip.target.arch.startswith("sm_90") else "fa2"
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace("mla"), backend=backend)
    starts = np.arange(shape.batch + 1)
    pages = (starts * shape.q_len, starts * shape.length // BLOCK_SIZE, work.page_order, [shape.length] * shape.batch)
    causal = True
    wrapper.plan(*map(_integers, pages), shape.heads, LATENT_DIM, ROPE_DIM, BLOCK_SIZE, causal, SCALE, q.dtype, q.dtype)

    def halves(x: Any) -> tuple[Any, Any]:
        return x[..., :LATENT_DIM], x[..., LATENT_DIM:]

    return [partial(wrapper.run, *halves(q), *halves(_tensor(cache))) for cache in work.caches]


def mla_peers_for(work: Latents) -> dict[str, Callable[[Latents], Calls]]:
    if importlib.util.find_spec("flashinfer") is None or work.shape.topk or work.shape.kv_dtype is not Dtype.bf16:
        return {}
    return {"FlashInfer": _flashinfer_mla}
