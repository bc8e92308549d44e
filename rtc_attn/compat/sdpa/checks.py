"""The types, devices and options that `scaled_dot_product_attention` takes, under PyTorch's names."""

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.nn.attention.bias import CausalBias, CausalVariant

from rtc_attn.compat.sdpa.operation import BOTTOM_RIGHT, TOP_LEFT
from rtc_attn.core.arguments import check_flag, check_number
from rtc_attn.core.limits import MAX_HEAD_DIM
from rtc_attn.errors import listed
from rtc_attn.runtime.arrays import autocast_as_pytorch

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64


def check_tensors(query: object, key: object, value: object) -> tuple[Tensor, Tensor, Tensor]:
    """As autocast leaves them."""
    q, k, v = _dense("query", query), _dense("key", key), _dense("value", value)
    place, dtypes = ("a GPU", _FLOATS[:2]) if q.is_cuda else ("the CPU", _FLOATS)
    if q.dtype not in dtypes:
        raise TypeError(f"query has the dtype {q.dtype}; on {place} it needs {listed(dtypes)}")
    for name, x in (("query", q), ("key", k), ("value", v)):
        _check_beside(name, x, q, q.dtype)
        if x.dim() < 2:
            raise ValueError(f"{name} has the shape {list(x.shape)}; it needs at least the axes [tokens, head size]")
        if x.shape[-1] > MAX_HEAD_DIM:
            raise ValueError(f"{name} has a head size of {x.shape[-1]}; the limit is {MAX_HEAD_DIM}")
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(f"key has a head size of {k.shape[-1]}; it needs that of query, {q.shape[-1]}")
    if v.shape[-2] != k.shape[-2]:
        raise ValueError(f"value has {v.shape[-2]} tokens; it needs the {k.shape[-2]} of key")
    return q, k, v


def check_mask(attn_mask: object, is_causal: object, query: Tensor, key: Tensor) -> tuple[Tensor | None, str | None]:
    """The dense mask, and the corner at which a causal rule starts."""
    causal = bool(is_causal) if isinstance(is_causal, torch.SymBool) else check_flag("is_causal", is_causal)
    if isinstance(attn_mask, CausalBias):
        if causal:
            raise ValueError("is_causal was given with a CausalBias as attn_mask; it needs only one of them")
        if attn_mask.seq_len_q != query.shape[-2] or attn_mask.seq_len_kv != key.shape[-2]:
            raise ValueError(
                f"attn_mask is a CausalBias for {attn_mask.seq_len_q} queries and {attn_mask.seq_len_kv} keys; "
                f"it needs the {query.shape[-2]} of query and the {key.shape[-2]} of key"
            )
        return None, TOP_LEFT if attn_mask.variant == CausalVariant.UPPER_LEFT else BOTTOM_RIGHT
    mask = None if attn_mask is None else _dense("attn_mask", attn_mask)
    if mask is not None:
        _check_beside("attn_mask", mask, query, torch.bool, torch.float32, query.dtype)
    return mask, TOP_LEFT if causal else None


def check_dropout_p(dropout_p: object) -> float:
    if not 0 <= (probability := check_number("dropout_p", dropout_p)) <= 1:
        raise ValueError(f"dropout_p is {dropout_p}; it needs to be from 0 to 1")
    return probability


def _dense(name: str, x: object) -> Tensor:
    """Autocast converts every float argument of upstream's call but those in fp64, on the CPU too."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}; it needs a tensor")
    if x.is_nested:
        raise TypeError(f"{name} is a nested tensor; it needs a dense one, or rtc_attn.attention with cu_seqlens_q")
    if x.layout != torch.strided:
        raise TypeError(f"{name} has the layout {x.layout}; it needs a dense tensor")
    if not (x.is_cuda or x.is_cpu):
        raise ValueError(f"{name} is on the device {x.device}; it needs to be on a GPU or the CPU")
    if not torch.compiler.is_compiling() and unpack_dual(x).tangent is not None:
        raise TypeError(f"{name} is a dual tensor; attention has no forward-mode derivative")
    return autocast_as_pytorch(x)


def _check_beside(name: str, x: Tensor, query: Tensor, *dtypes: torch.dtype) -> None:
    if x.dtype not in dtypes:
        raise TypeError(f"{name} has the dtype {x.dtype} and query has {query.dtype}; it needs {listed(dtypes)}")
    if x.device != query.device:
        raise ValueError(f"{name} is on {x.device} and query is on {query.device}; they need to be on one device")
