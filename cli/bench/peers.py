"""Helpers for calling other libraries on the same memory as ours."""

from __future__ import annotations

import functools
import importlib.util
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


def flashinfer_backend() -> str:
    """The faster one on this GPU."""
    return "fa3" if current_gpu().chip.target.arch.startswith("sm_90") else "fa2"
