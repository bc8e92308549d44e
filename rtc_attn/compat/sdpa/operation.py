"""`attention` with PyTorch's masks, on tensors [B, S, H, D], and the custom ops that stand for it in a graph.

The op of `attention` itself would not do: it holds a window as a constant, and so would tie a graph to one Sq - Sk.
"""

from typing import Any

import torch
from torch import Tensor

from rtc_attn.ops.attention.api import attention
from rtc_attn.ops.attention.backward.api import attention_backward
from rtc_attn.ops.attention.dropout import seed_beside

TOP_LEFT, BOTTOM_RIGHT = "top_left", "bottom_right"  # the corner of the scores that a causal diagonal passes through


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: str | None, dropout: float, scale: float | None
) -> Tensor:
    if not torch.compiler.is_compiling():
        return attention(q, k, v, dropout=dropout, scale=scale, **mask_keywords(q, k, mask, causal))
    seed = seed_beside(q, None) if dropout else None
    return torch.ops.rtc_attn.sdpa(q, k, v, mask, seed, causal, dropout, scale)[0]


def mask_keywords(q: Tensor, k: Tensor, mask: Tensor | None, causal: str | None) -> dict[str, Any]:
    """Our causal rule starts at the bottom right. A window moves it to the right, and fewer keys to the left."""
    keywords = {} if mask is None else {"mask" if mask.dtype == torch.bool else "bias": mask}
    if causal is None:
        return keywords
    (count, queries), keys = q.shape[:2], k.shape[1]
    if causal == BOTTOM_RIGHT or queries == keys:
        return keywords | {"causal": True}
    if queries > keys:
        return keywords | {"window": (None, queries - keys)}
    return keywords | {"causal": True, "seq_lens_k": q.new_full((count,), queries, dtype=torch.int32)}


def _keywords(
    q: Tensor, k: Tensor, mask: Tensor | None, seed: Tensor | None, causal: str | None, dropout: float, scale: Any
) -> dict[str, Any]:
    return {"seed": seed, "dropout": dropout, "scale": scale, **mask_keywords(q, k, mask, causal)}


def _forward(q: Tensor, k: Tensor, v: Tensor, *rules: Any) -> Any:
    return attention(q, k, v, return_lse=True, **_keywords(q, k, *rules))


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *rules: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty((*q.shape[:-1], v.shape[-1])), q.new_empty(q.shape[:-1], dtype=torch.float32)


def _backward(
    with_d_mask: bool, d_out: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *rules: Any
) -> list[Tensor]:
    grads = attention_backward(d_out, q, k, v, out, lse, with_d_bias=with_d_mask, **_keywords(q, k, *rules))
    return [grad for grad in grads if grad is not None]


def _fake_backward(with_d_mask: bool, d_out: Tensor, out: Tensor, lse: Tensor, *inputs: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs[: 4 if with_d_mask else 3]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.options = inputs[5:]


def _differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
    """`attend` drops the LSE, which therefore has no gradient."""
    grads = torch.ops.rtc_attn.sdpa_backward(ctx.needs_input_grad[3], d_out, *ctx.saved_tensors, *ctx.options)
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? seed, str? causal, float dropout, float? scale"
_LIBRARY = torch.library.Library("rtc_attn", "FRAGMENT")
_LIBRARY.define(f"sdpa({_INPUTS}) -> (Tensor, Tensor)")
_LIBRARY.define(f"sdpa_backward(bool with_d_mask, Tensor d_out, Tensor out, Tensor lse, {_INPUTS}) -> Tensor[]")
_LIBRARY.impl("sdpa", torch.no_grad()(_forward), "CompositeExplicitAutograd")
_LIBRARY.impl("sdpa_backward", torch.no_grad()(_backward), "CompositeExplicitAutograd")
torch.library.register_fake("rtc_attn::sdpa", _fake_forward, lib=_LIBRARY)
torch.library.register_fake("rtc_attn::sdpa_backward", _fake_backward, lib=_LIBRARY)
torch.library.register_autograd(
    "rtc_attn::sdpa", torch.autograd.function.once_differentiable(_differentiate), setup_context=_save, lib=_LIBRARY
)
