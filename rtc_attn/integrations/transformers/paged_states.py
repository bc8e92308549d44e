"""What a layer gets from a `PagedCache` in place of its keys and values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from rtc_attn.paged_cache import PagedKVCache

__all__: list[str] = []


def refuse_reading(*_: Any) -> NoReturn:
    raise ValueError(
        "the model computes with its cached keys or values, which a PagedCache keeps in pages that only rtc_attn's "
        "attention reads; it needs a DynamicCache or a StaticCache"
    )


@dataclass(eq=False)
class PagedStates:
    store: PagedKVCache
    sequences: list[int]
    first: int  # the position of the first key that the layer is shown
    shape: tuple[int, ...]  # [B, Hk, Sk, D], as if they were a tensor
    dtype: Any
    device: Any

    def attend(self, q: Any, values: Any, dropout: float, keywords: dict[str, Any]) -> Any:
        if not isinstance(values, PagedStates) or values.store is not self.store:
            refuse_reading()
        if dropout:
            raise ValueError(f"the attention dropout is {dropout}, which a PagedCache cannot serve; call model.eval()")
        if self.first:
            starts = keywords.get("kv_starts")
            starts = q.new_zeros(len(q), dtype=torch.int64) if starts is None else starts
            keywords = keywords | {"kv_starts": starts + self.first}
        return self.store.attend(self.sequences, q, **keywords)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **keywords: Any) -> PagedStates:
        """A layer that shares another's keys moves them to its own device."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **keywords)
        return self if (target.dtype, target.device) == (self.dtype, self.device) else refuse_reading()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(f"the states in a PagedCache have no attribute {name!r}")
        refuse_reading()

    __torch_function__ = classmethod(refuse_reading)
    __getitem__ = __add__ = __mul__ = __truediv__ = __matmul__ = refuse_reading
