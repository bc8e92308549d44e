"""PyTorch's `scaled_dot_product_attention`, on our kernels.

Importing this module also registers "rtc_attn" for `torch.nn.attention.activate_flash_attention_impl`, and activates
nothing. Unlike the other compat modules, it needs PyTorch.
"""

import torch

from rtc_attn.compat.scalars import scalar
from rtc_attn.compat.sdpa import flash_impl
from rtc_attn.compat.sdpa.checks import check_dropout_p, check_mask, check_tensors
from rtc_attn.compat.sdpa.folding import Folding
from rtc_attn.compat.sdpa.operation import attend
from rtc_attn.core.arguments import check_flag

__all__ = ["scaled_dot_product_attention"]

flash_impl.register()


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Compute softmax(scale * query @ key.mT + attn_mask) @ value, as `torch.nn.functional` does.

    It is differentiable in query, key, value and a float mask, and works under autocast, `torch.compile` and
    `torch.export`. A query that sees no key gives 0. Unlike upstream, it has no fallback: what the kernels cannot
    compute is refused.

    Notation:
        Hq, Hk: query heads and KV heads.
        Sq, Sk: the numbers of queries and keys.
        D, Dv: the head size of the queries and keys, and of the values. Each is at most 512.

    Args:
        query: [..., Hq, Sq, D], with two axes or more. fp16 or bf16; on the CPU also fp32 or fp64.
        key, value: [..., Hk, Sk, D or Dv], of query's dtype. All axes but the last two broadcast with query's.
        attn_mask: broadcast to [..., Hq, Sq, Sk]. Either bool, where True is visible; or fp32 or of query's dtype, and
            added to the scores; or a `torch.nn.attention.bias.CausalBias`.
        dropout_p: the probability of dropping a softmax weight. The seed is drawn from PyTorch's generator.
        is_causal: query i sees key j only if j <= i, so the first query lines up with the first key.
        scale: the default is D ** -0.5.
        enable_gqa: Hq may be any multiple of Hk.

    Returns:
        [..., Hq, Sq, Dv], of query's dtype. With four axes or more, `out.transpose(-3, -2)` is contiguous.

    Raises:
        TypeError: an argument has the wrong type or dtype, such as a nested tensor, or fp32 on a GPU outside autocast.
        ValueError: shapes, devices or options do not fit together.
        SetupError, CompileError: on a GPU, the driver, CuPy or the compiler is missing, or a kernel cannot be built.

    Example:
        With equal scores, each query gets the mean of the values that it sees.

        >>> import torch
        >>> from rtc_attn.compat.sdpa import scaled_dot_product_attention
        >>> query, key = torch.ones(1, 8, 2, 64), torch.ones(1, 8, 3, 64)
        >>> value = torch.zeros_like(key)
        >>> value[:, :, 0] = 6  # the values of the three keys are 6, 0 and 0
        >>> scaled_dot_product_attention(query, key, value, is_causal=True)[0, 0, :, 0].tolist()
        [6.0, 3.0]
    """
    query, key, value = check_tensors(query, key, value)
    attn_mask, causal = check_mask(attn_mask, is_causal, query, key)
    dropout_p = check_dropout_p(scalar("dropout_p", dropout_p))
    folding = Folding.of(query, key, value, check_flag("enable_gqa", enable_gqa))
    q, k, v, mask = folding.queries(query), folding.keys(key), folding.keys(value), folding.mask(attn_mask)
    if q.shape[-1] == 0:  # every dot product is then 0
        q, k = (torch.nn.functional.pad(x, (0, 1)) for x in (q, k))
    if dropout_p == 1 or q.numel() == 0 or v.numel() == 0:
        zero = sum(x[..., :0].sum() for x in (q, k, v, mask) if x is not None)  # through which each gets its gradient
        return folding.result(q.new_zeros((*q.shape[:-1], v.shape[-1])) + zero)
    return folding.result(attend(q, k, v, mask, causal, dropout_p, scalar("scale", scale)))
