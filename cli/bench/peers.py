"""Helpers for calling other libraries on the same memory as ours."""

from __future__ import annotations

import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from rtc_attn.runtime.gpu import current_gpu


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
