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
    """This rank's tokens of a whole sequence, whose length along `dim` is a multiple of twice the ranks."""
    ranks = Ranks(group)
    length = check_tensor("x", x).size(dim)
    if length % (2 * ranks.size):
        raise ValueError(
            f"x has {length} tokens along axis {dim}; it needs a multiple of {2 * ranks.size}, "
            "which makes two equal chunks for each rank"
        )
    return joined(x, dim, chunks_of(ranks.rank, ranks.size, length // ranks.size))


def unshard(x: Tensor, dim: int = 1, *, group: Any = None) -> Tensor:
    """The whole sequence on every rank, from each rank's shard of it."""
    ranks = Ranks(group)
    with ranks.agreement() as terms:
        check_shard("x", check_tensor("x", x).size(dim))
        terms.update(x=x, dim=dim % x.ndim)
    early, late = zip(*(part.tensor_split(2, dim) for part in ranks.gather(x)), strict=True)
    return torch.cat([*early, *reversed(late)], dim)


def chunks_of(rank: int, size: int, shard_length: int) -> list[range]:
    """Where a rank's two chunks lie in the whole sequence."""
    length = shard_length // 2
    return [range(chunk * length, (chunk + 1) * length) for chunk in (rank, 2 * size - 1 - rank)]


def joined(x: Tensor, dim: int, spans: list[range]) -> Tensor:
    return torch.cat([x.narrow(dim, span.start, len(span)) for span in spans], dim)


def check_shard(name: str, length: int) -> None:
    if length % 2:
        raise ValueError(f"{name} has {length} tokens on this rank; it needs two equal chunks, as `shard` gives")
