"""The zigzag layout: of a sequence's 2n chunks, rank r holds the chunks r and 2n - 1 - r.

Under the causal rule an early chunk has little work and a late one much, so each rank gets the same.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rtc_attn.integrations.distributed.arguments import check_tensor
from rtc_attn.integrations.distributed.ranks import Ranks


def shard(x: Tensor, dim: int = 1, *, group: Any = None) -> Tensor:
    """Take this rank's tokens from a whole sequence, in the zigzag layout that `ring_attention` uses.

    With n ranks, the sequence is divided into 2n equal chunks, and rank r holds the chunks r and 2n - 1 - r. The call
    does not communicate.

    Args:
        x: a tensor of any dtype, whose length along `dim` is a multiple of 2n.
        dim: the token axis.
        group: a process group of torch.distributed. None stands for the default group.

    Returns:
        A new tensor with this rank's two chunks, which is 1 / n as long as x along `dim`.

    Raises:
        TypeError: x is not a tensor, or `group` is not a process group.
        ValueError: the length is not a multiple of 2n.
        RuntimeError: torch.distributed is not initialised.

    Example:
        >>> import torch
        >>> import torch.distributed as dist
        >>> from rtc_attn.integrations.distributed import shard
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # one rank, for a notebook
        >>> shard(torch.arange(8), dim=0).tolist()  # of two ranks, rank 0 would get [0, 1, 6, 7]
        [0, 1, 2, 3, 4, 5, 6, 7]
        >>> dist.destroy_process_group()
    """
    ranks = Ranks(group)
    length = check_tensor("x", x).size(dim)
    if length % (2 * ranks.size):
        raise ValueError(
            f"x has {length} tokens along axis {dim}; it needs a multiple of {2 * ranks.size}, "
            "which makes two equal chunks for each rank"
        )
    return joined(x, dim, chunks_of(ranks.rank, ranks.size, length // ranks.size))


def unshard(x: Tensor, dim: int = 1, *, group: Any = None) -> Tensor:
    """Gather the whole sequence on every rank, which undoes `shard`. Every rank of the group must call it.

    Its gradient is `shard`, which suits a loss that every rank computes alike from the whole sequence.

    Args:
        x: this rank's shard, a tensor of the same shape and dtype on all ranks.
        dim: the token axis.
        group: a process group of torch.distributed. None stands for the default group.

    Returns:
        A tensor with the tokens of all ranks along `dim`, in their original order.

    Raises:
        TypeError: x is not a tensor, or `group` is not a process group.
        ValueError: the shard's length is odd, or the ranks' shapes or dtypes differ.
        RuntimeError: torch.distributed is not initialised, or another rank refused its arguments.

    Example:
        >>> import torch
        >>> import torch.distributed as dist
        >>> from rtc_attn.integrations.distributed import shard, unshard
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # one rank, for a notebook
        >>> unshard(shard(torch.arange(8), dim=0), dim=0).tolist()
        [0, 1, 2, 3, 4, 5, 6, 7]
        >>> dist.destroy_process_group()
    """
    ranks = Ranks(group)
    with ranks.agreement() as terms:
        check_shard("x", check_tensor("x", x).size(dim))
        terms.update(x=x, dim=dim % x.ndim)
    return _Unshard.apply(x, dim, ranks)


class _Unshard(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, ranks: Ranks) -> Tensor:
        ctx.dim, ctx.own = dim, chunks_of(ranks.rank, ranks.size, x.size(dim))
        early, late = zip(*(part.tensor_split(2, dim) for part in ranks.gather(x)), strict=True)
        return torch.cat([*early, *reversed(late)], dim)

    @staticmethod
    def backward(ctx: Any, d_whole: Tensor) -> tuple[Any, ...]:
        return joined(d_whole, ctx.dim, ctx.own), None, None


def chunks_of(rank: int, size: int, shard_length: int) -> list[range]:
    """Where a rank's two chunks lie in the whole sequence."""
    length = shard_length // 2
    return [range(chunk * length, (chunk + 1) * length) for chunk in (rank, 2 * size - 1 - rank)]


def joined(x: Tensor, dim: int, spans: list[range]) -> Tensor:
    return torch.cat([x.narrow(dim, span.start, len(span)) for span in spans], dim)


def check_shard(name: str, length: int) -> None:
    if length % 2:
        raise ValueError(f"{name} has {length} tokens on this rank; it needs two equal chunks, as `shard` gives")
