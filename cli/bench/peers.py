"""Helpers for calling other libraries on the same memory as ours."""

from __future__ import annotations

import functools
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rtc_attn.core.limits import ceil_div
from rtc_attn.runtime.gpu import current_gpu

from .workload import Calls

FA3_MODULES = ("fa3_fwd_interface", "flash_attn_interface")  # a forward-only build, and upstream's


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def as_tensor(array: Any) -> Any:
    import torch

    return torch.from_dlpack(array.view(np.uint8)).view(getattr(torch, array.dtype.name))


def int32_tensor(values: Any) -> Any:
    import torch

    return torch.tensor(np.asarray(values), dtype=torch.int32, device="cuda")


@functools.cache
def workspace(peer: str) -> Any:
    import torch

    return torch.zeros(512 << 20, dtype=torch.uint8, device="cuda")


def sdpa_of(backend: str, causal: bool, bias: Any = None) -> Callable[..., Any]:
    """One back end of PyTorch's SDPA. It takes the heads first, and gives the tokens first."""

    def run(*qkv: Any) -> Any:
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from torch.nn.functional import scaled_dot_product_attention

        with sdpa_kernel(getattr(SDPBackend, backend)):
            return scaled_dot_product_attention(*qkv, bias, is_causal=causal, enable_gqa=True).transpose(1, 2)

    return run


def heads_first_calls(run: Callable[..., Any], inputs: Sequence[Sequence[Any]]) -> Calls:
    """`run` on each (q, k, v) of `inputs`, transposed from [B, S, H, D] to [B, H, S, D]."""
    return [functools.partial(run, *(as_tensor(x).transpose(1, 2) for x in qkv)) for qkv in inputs]


def flex_attention_of(mask_mod: Callable[..., Any], length: int, device: Any, **keywords: Any) -> Callable[..., Any]:
    """It takes the heads first, and gives the tokens first. Its block mask is made ahead of the timing."""
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    block_mask = create_block_mask(mask_mod, None, None, length, length, device=device)
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda *qkv: compiled(*qkv, block_mask=block_mask, **keywords).transpose(1, 2)


def fa3_calls(module: str, inputs: Sequence[Sequence[Any]], **keywords: Any) -> Calls:
    """FlashAttention-3 from one of FA3_MODULES, on each (q, k, v) of `inputs`."""
    run = importlib.import_module(module).flash_attn_func
    return [functools.partial(run, *map(as_tensor, qkv), **keywords) for qkv in inputs]


def flashinfer_pages(pages: Any, lengths: Sequence[int], block_size: int) -> list[Any]:
    """FlashInfer's (indptr, indices, last_page_len), from the pages of all sequences in order."""
    starts = np.cumsum([0, *(ceil_div(length, block_size) for length in lengths)])
    last_page_lengths = [(length - 1) % block_size + 1 for length in lengths]
    return [int32_tensor(values) for values in (starts, pages, last_page_lengths)]


def xqa_calls(q: Any, caches: Sequence[Sequence[Any]], table: Any, seq_lens: Any, max_seqlen_k: int) -> Calls:
    """FlashInfer's XQA decode, on each (k_cache, v_cache) of `caches`."""
    from flashinfer.decode import xqa_batch_decode_with_kv_cache as run

    rest = workspace("xqa"), as_tensor(table), as_tensor(seq_lens), max_seqlen_k, q.shape[-1] ** -0.5
    queries = as_tensor(q)
    return [functools.partial(run, queries, tuple(map(as_tensor, pair)), *rest) for pair in caches]


def _is_hopper() -> bool:
    return current_gpu().chip.target.arch.startswith("sm_90")


def flashinfer_backend() -> str:
    """The faster one on this GPU."""
    return "fa3" if _is_hopper() else "fa2"


def has_vllm_fa3() -> bool:
    """Imports nothing, as a search for vLLM's submodule would."""
    return _is_hopper() and (is_installed("vllm_flash_attn") or is_installed("vllm"))


def import_vllm_fa3() -> Any:
    """vLLM's build of FlashAttention-3, which takes a paged cache: as a package of its own, or else from vLLM."""
    if is_installed("vllm_flash_attn"):
        return importlib.import_module("vllm_flash_attn")
    os.environ["VLLM_NO_USAGE_STATS"] = "1"  # a precaution: only an engine sends them, and this import starts none
    return importlib.import_module("vllm.vllm_flash_attn")
