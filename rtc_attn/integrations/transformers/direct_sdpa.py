"""Layers that bypass `AttentionInterface` and call PyTorch's `scaled_dot_product_attention` themselves."""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch

from rtc_attn.integrations.transformers.forward import NAME, attend

__all__: list[str] = []


def redirect(layer: Any, config: Any, asks_for_sdpa: bool) -> None:
    """Sends the layer's SDPA calls to `attend` while the config names this back end.

    With `asks_for_sdpa`, the layer calls SDPA only if its config says "sdpa", so it gets a copy that does.
    """
    if not hasattr(layer, "rtc_attn_redirected"):
        layer.rtc_attn_redirected = True
        layer.forward = functools.partial(_forward, layer.forward, config)
    if asks_for_sdpa and hasattr(layer, "config"):
        layer.config = copy.copy(config)
        layer.config._attn_implementation_internal = "sdpa"


def _forward(forward: Any, config: Any, /, *args: Any, **keywords: Any) -> Any:
    if config._attn_implementation != NAME:
        return forward(*args, **keywords)
    with _Redirection():
        return forward(*args, **keywords)


class _Redirection(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        is_sdpa = function is torch.nn.functional.scaled_dot_product_attention
        return (_sdpa if is_sdpa else function)(*args, **(keywords or {}))


def _sdpa(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if query.ndim != 4:
        raise ValueError(
            f'a layer attends with {query.ndim} axes, and rtc_attn needs 4; use attn_implementation="sdpa"'
        )
    if is_causal:  # PyTorch lines up the first query with the first key
        attn_mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).tril()
    if attn_mask is not None and attn_mask.ndim < 4:
        attn_mask = attn_mask[(None,) * (4 - attn_mask.ndim)]
    return attend(None, query, key, value, attn_mask, dropout_p, scale)[0].transpose(1, 2).contiguous()
