"""From tensors of any rank that broadcast, [..., H, S, D], to the [B, S, H, D] of `attention` and back.

Every step is a view, unless batch axes cannot be merged or key and value have different numbers of heads above 1.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

Sizes = tuple[int, ...]


class Folding(NamedTuple):
    scores: Sizes  # the shape of query @ key.mT, with the batch axes of value too
    has_heads: bool  # whether the third axis from the end holds heads
    kv_heads: int

    @staticmethod
    def of(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> Folding:
        leading = tuple(query.shape[:-2])
        for name, x in (("key", key), ("value", value)):
            sizes = tuple(x.shape[:-2])
            if enable_gqa and sizes and (heads := _heads(query)) != sizes[-1]:
                if sizes[-1] == 0 or heads % sizes[-1]:
                    raise ValueError(f"query has {heads} heads; it needs a multiple of the {sizes[-1]} heads of {name}")
                sizes = (*sizes[:-1], heads)
            if (joined := _broadcast(leading, sizes)) is None:
                advice = "" if enable_gqa else ", or enable_gqa=True if it has fewer heads"
                raise ValueError(
                    f"{name} has the shape {list(x.shape)}; it needs leading axes that broadcast with "
                    f"{list(leading)}{advice}"
                )
            leading = joined
        scores = (*leading, query.shape[-2], key.shape[-2])
        # A single leading axis counts as the batch, which makes the result contiguous.
        if len(leading) < (1 if enable_gqa else 2):
            return Folding(scores, False, 1)
        k_heads, v_heads = _heads(key), _heads(value)
        kv_heads = k_heads if v_heads in (1, k_heads) else v_heads if k_heads == 1 else leading[-1]
        return Folding(scores, True, kv_heads)

    def queries(self, query: Tensor) -> Tensor:
        return self._folded(query, self._batch, self._heads).transpose(1, 2)

    def keys(self, x: Tensor) -> Tensor:
        """For key and for value."""
        if self.has_heads and _heads(x) not in (1, self.kv_heads):
            x = x.repeat_interleave(self.kv_heads // _heads(x), -3)
        return self._folded(x, self._batch, self.kv_heads).transpose(1, 2)

    def mask(self, mask: Tensor | None) -> Tensor | None:
        """[B, Hq, Sq, Sk], where an axis that is broadcast keeps the size 1, so that its gradient stays as small."""
        if mask is None:
            return None
        if _broadcast(tuple(mask.shape), self.scores) != self.scores:
            raise ValueError(
                f"attn_mask has the shape {list(mask.shape)}; it needs to broadcast to {list(self.scores)}"
            )
        if mask.dim() < len(self.scores):
            mask = mask[(None,) * (len(self.scores) - mask.dim())]
        own = tuple(mask.shape[: len(self._batch)])
        return self._folded(mask, own if math.prod(own) == 1 else self._batch, _heads(mask) if self.has_heads else 1)

    def result(self, out: Tensor) -> Tensor:
        out = out.transpose(1, 2)
        return out if len(self.scores) == 4 else out.view(*self.scores[:-1], out.shape[-1])

    @property
    def _batch(self) -> Sizes:
        return self.scores[: -3 if self.has_heads else -2]

    @property
    def _heads(self) -> int:
        return self.scores[-3] if self.has_heads else 1

    def _folded(self, x: Tensor, batch: Sizes, heads: int) -> Tensor:
        """[the product of batch, heads, S, D]"""
        shape = (*batch, heads, *x.shape[-2:])
        x = x if self.has_heads else x.unsqueeze(-3)
        x = x if tuple(x.shape) == shape else x.expand(shape)
        return x if len(batch) == 1 else x.reshape(math.prod(batch), *shape[-3:])


def _heads(x: Tensor) -> int:
    heads: int = x.shape[-3] if x.dim() > 2 else 1
    return heads


def _broadcast(a: Sizes, b: Sizes) -> Sizes | None:
    """`torch.broadcast_shapes` takes as long as a whole call, and its error names no argument."""
    if a == b:
        return a
    pairs = list(zip((1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b, strict=True))
    if any(m != 1 and n != 1 and m != n for m, n in pairs):
        return None
    return tuple(n if m == 1 else m for m, n in pairs)
