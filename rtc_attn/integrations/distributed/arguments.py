"""The checks and keywords that sharded prefill and sharded decode share."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rtc_attn.core.arguments import Arguments
from rtc_attn.core.dtypes import FLOATS, Dtype, find_dtype
from rtc_attn.ops.attention.checks import DENOMINATORS
from rtc_attn.ops.operands import check_out
from rtc_attn.runtime.arrays import view_of
from rtc_attn.runtime.inputs import LISTS, array_info

# For a part, so that only the whole is rounded.
AS_STATE: dict[str, Any] = {"out_dtype": "fp32", "return_lse": DENOMINATORS}


def check_tensor(name: str, x: object, beside: Tensor | None = None) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}; across ranks it needs a PyTorch tensor")
    if beside is not None and x.device != beside.device:
        raise ValueError(f"{name} is on {x.device} and q is on {beside.device}; all arrays need to be on one device")
    return x


def as_tensor(name: str, x: object, q: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor as it is. A number, a list or a NumPy array is copied to q's device, as `dtype`."""
    if not isinstance(x, (numbers.Real, np.ndarray, *LISTS)):
        return check_tensor(name, x, q)
    try:
        return torch.tensor(x, dtype=dtype, device="cpu").to(q.device, non_blocking=True)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not a rectangle of numbers ({error})") from None


def refuse(keywords: dict[str, Any], *names: str) -> None:
    for name in names:
        if keywords.pop(name, None) is not None:
            raise ValueError(f"{name} was given; it is not supported across ranks")


def destination(shape: tuple[int, ...], q: list[Tensor], out: Any, out_dtype: object) -> Tensor:
    """The caller's `out` or a new tensor, by the rules of one device. `q` has two members for MLA's pair."""
    given = {} if out is None else {"out": view_of("out", array_info("out", check_tensor("out", out, q[0])))}
    default = next((dtype for part in q if (dtype := find_dtype(part.dtype)) in FLOATS), None) or Dtype.bf16
    dtype = check_out(Arguments({**given}, None), shape, FLOATS, out_dtype, default).dtype
    return q[0].new_empty(shape, dtype=getattr(torch, dtype.numpy.name)) if out is None else out
