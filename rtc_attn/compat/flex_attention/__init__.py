"""PyTorch's `torch.nn.attention.flex_attention`, on our kernels. It needs PyTorch, but not `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import flex_attention as pytorchs
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks

from rtc_attn.compat.flex_attention.variants import variant_of
from rtc_attn.core.arguments import check_integer
from rtc_attn.ops.attention.api import attention
from rtc_attn.runtime.arrays import autocast_as_pytorch

__all__ = ["BlockMask", "and_masks", "create_block_mask", "flex_attention", "noop_mask", "or_masks"]

MaskMod = Callable[[Any, Any, Any, Any], Any]
ScoreMod = Callable[[Any, Any, Any, Any, Any], Any]


@dataclass(frozen=True)
class BlockMask:
    """What `create_block_mask` returns. It holds no blocks, since each call finds its own.

    Attributes:
        mask_mod: as it was given.
        shape: (B, H, Q_LEN, KV_LEN), with 1 for None.

    Example:
        >>> from rtc_attn.compat.flex_attention import create_block_mask, noop_mask
        >>> create_block_mask(noop_mask, None, 8, 100, 200).to("cpu").shape
        (1, 8, 100, 200)
    """

    mask_mod: MaskMod
    shape: tuple[int, int, int, int]

    def to(self, device: Any) -> BlockMask:
        """Return the same mask, which is on no device. The tensors that `mask_mod` reads stay where they are.

        Args:
            device: is ignored.

        Returns:
            This mask.
        """
        return self


def create_block_mask(
    mask_mod: MaskMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: Any = 128,
    _compile: bool = False,
) -> BlockMask:
    """Make the `block_mask` of `flex_attention`. That takes no time and no memory.

    Args:
        mask_mod: takes (b, h, q_idx, kv_idx), and gives whether the key is visible.
        B, H: the number of sequences and of query heads, or None for any.
        Q_LEN, KV_LEN: the number of queries and of keys.
        device, BLOCK_SIZE, _compile: are ignored.

    Returns:
        A `BlockMask`.

    Raises:
        TypeError: `mask_mod` is no function, or a size is no integer.
        ValueError: a size is negative.

    Example:
        >>> from rtc_attn.compat.flex_attention import create_block_mask
        >>> create_block_mask(lambda b, h, q_idx, kv_idx: q_idx >= kv_idx, None, None, 4, 4).shape
        (1, 1, 4, 4)
    """
    if not callable(mask_mod):
        raise TypeError(f"mask_mod is a {type(mask_mod).__name__}; it needs a function of (b, h, q_idx, kv_idx)")
    shape = 1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN
    if not torch.compiler.is_compiling():  # where sizes may be symbolic
        for name, size in zip(("B", "H", "Q_LEN", "KV_LEN"), shape, strict=True):
            check_integer(name, size, 0)
    return BlockMask(mask_mod, shape)


def flex_attention(
    query: Any,
    key: Any,
    value: Any,
    score_mod: ScoreMod | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """Attend with a score modification and a mask that are Python functions. Hidden tiles are skipped.

    It is differentiable in `query`, `key` and `value`, but not in the tensors that the functions read.

    Notation:
        B: sequences in the batch.
        Hq, Hk: query heads and KV heads.
        Sq, Sk: the number of queries and of keys.
        D, Dv: the head size of the keys and of the values.

    Args:
        query: [B, Hq, Sq, D]. On a GPU it needs fp16 or bf16.
        key, value: [B, Hk, Sk, D] and [B, Hk, Sk, Dv]. Their B may be 1.
        score_mod: takes (score, b, h, q_idx, kv_idx), and gives the new score.
        block_mask: from our `create_block_mask`, or one of PyTorch's.
        scale: multiplies the scores before `score_mod`. The default is 1 / sqrt(D).
        enable_gqa: allow Hq to be a multiple of Hk.
        return_lse: also return the natural log-sum-exp of each row, as fp32 [B, Hq, Sq].
        kernel_options: is ignored.
        return_aux: PyTorch's `AuxRequest`, which may ask for `lse`.

    Returns:
        The output [B, Hq, Sq, Dv], or a pair of it and the LSE or PyTorch's `AuxOutput`.

    Raises:
        TypeError: a function cannot be traced, which the message quotes, or an argument has the wrong type or dtype.
        ValueError: the shapes do not fit together, or `return_aux` asks for `max_scores`.

    Example:
        >>> import torch
        >>> from rtc_attn.compat.flex_attention import create_block_mask, flex_attention
        >>> document = torch.tensor([0, 0, 1, 1])
        >>> mask = create_block_mask(lambda b, h, i, j: document[i] == document[j], None, None, 4, 4)
        >>> q, v = torch.ones(1, 1, 4, 64), torch.arange(4.0).view(1, 1, 4, 1).repeat(1, 1, 1, 64)
        >>> flex_attention(q, q, v, block_mask=mask)[0, 0, :, 0].tolist()
        [0.5, 0.5, 2.5, 2.5]
    """
    _check_tensors({"query": query, "key": key, "value": value}, enable_gqa)
    if not (score_mod is None or callable(score_mod)):
        raise TypeError(f"score_mod is a {type(score_mod).__name__}; it needs a function of (score, b, h, i, j)")
    if return_aux is not None and (return_lse or getattr(return_aux, "max_scores", True)):
        raise ValueError("return_aux needs an AuxRequest that asks only for lse, and no return_lse beside it")
    mask_mod = None if block_mask is None else _mask_mod_of(block_mask, (*query.shape[:3], key.shape[2]))
    variant = variant_of(score_mod, mask_mod, query, key)
    q, k, v = [autocast_as_pytorch(x).transpose(1, 2).expand(len(query), -1, -1, -1) for x in (query, key, value)]
    if not (return_lse or (return_aux is not None and return_aux.lse)):
        out = attention(q, k, v, scale=scale, variant=variant).transpose(1, 2)
        return out if return_aux is None else (out, pytorchs.AuxOutput())
    out, lse = [x.transpose(1, 2) for x in attention(q, k, v, scale=scale, variant=variant, return_lse=True)]
    return out, lse if return_lse else pytorchs.AuxOutput(lse=lse)


def _check_tensors(tensors: dict[str, Any], enable_gqa: bool) -> None:
    query = tensors["query"]
    for name, x in tensors.items():
        if not isinstance(x, torch.Tensor) or x.is_nested:
            raise TypeError(f"{name} is a {type(x).__name__}; it needs a PyTorch tensor that is not nested")
        if x.ndim != 4 or x.shape[0] not in (1, query.shape[0]):
            raise ValueError(f"{name} has the shape {list(x.shape)}; it needs [B, H, S, D], with 1 or the B of query")
        if x.shape[1] != query.shape[1] and not enable_gqa:
            raise ValueError(f"{name} has {x.shape[1]} heads and query has {query.shape[1]}; that needs enable_gqa")


def _mask_mod_of(block_mask: Any, shape: tuple[int, ...]) -> MaskMod:
    if not isinstance(block_mask, (BlockMask, pytorchs.BlockMask)):
        raise TypeError(f"block_mask is a {type(block_mask).__name__}; it needs the result of create_block_mask")
    sequences, heads, *lengths = (1, 1, *block_mask.shape)[-4:]
    if sequences not in (1, shape[0]) or heads not in (1, shape[1]) or lengths != list(shape[2:]):
        raise ValueError(f"block_mask was made for the shape {list(block_mask.shape)}; the call has {list(shape)}")
    if isinstance(block_mask, BlockMask):
        return block_mask.mask_mod
    # Its blocks may hide more than its function does. An index is clamped, so an axis of size 1 serves all.
    blocks, (rows, columns) = block_mask.to_dense(), block_mask.BLOCK_SIZE
    blocks = blocks.reshape(sequences, heads, *blocks.shape[-2:])
    return lambda b, h, i, j: block_mask.mask_mod(b, h, i, j) & (blocks[b, h, i // rows, j // columns] != 0)
