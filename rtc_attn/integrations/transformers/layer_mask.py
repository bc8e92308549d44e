"""What a layer gets in place of a dense mask."""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only
from transformers.utils.import_utils import is_tracing

from rtc_attn.ops.attention.column_mask import ColumnMask

__all__: list[str] = []


class Rule(NamedTuple):
    causal: bool = False
    window: tuple[int, int] | None = None
    chunk: int | None = None


class Prompt(NamedTuple):
    """What a mask for several queries was made from, for `with_documents`."""

    offset: Any  # the number of keys before the first query's own
    padding: Any  # the 2D attention_mask
    memo: dict[Any, Any]


def _on_dense(function: Any) -> Any:
    return lambda *operands: LayerMask.__torch_function__(function, (), operands)


@dataclass(eq=False)
class LayerMask:
    """A mask as keywords of `attention`. To a model that computes with it, it acts as the mask of eager attention."""

    shape: tuple[int, int, int, int]  # of the dense mask
    rule: Rule = Rule()  # noqa: RUF009
    starts: Any = None  # [B], the first key that counts
    ends: Any = None  # [B], after the last one
    columns: Any = None  # from `starts` on: bool [B, 1, 1, Sk] for one query, or else the ranges of a ColumnMask
    prompt: Prompt | None = None
    dtype: Any = None
    device: Any = None
    dense: Any = None  # once the model has computed with it. It may have written to it, so from then on this counts

    ndim = 4

    def keywords(self) -> dict[str, Any]:
        mask = self.columns if self.columns is None or self.columns.dtype == torch.bool else ColumnMask(self.columns)
        causal, window, chunk = self.rule
        limits = {"kv_starts": self.starts, "seq_lens_k": self.ends}
        return {"causal": causal, "window": window, "chunk": chunk, "mask": mask, **limits}

    def visible(self, device: Any) -> Any:
        """bool [B, 1, Sq, Sk], by the rules of `attention`."""
        (batch, _, q_len, kv_len), (causal, window, chunk) = self.shape, self.rule
        starts = 0 if self.starts is None else self.starts[:, None, None, None]
        length = (kv_len if self.ends is None else self.ends[:, None, None, None]) - starts
        rows, keys = torch.arange(q_len, device=device)[:, None], torch.arange(kv_len, device=device) - starts
        positions = rows + length - q_len
        visible = (keys >= 0) & (keys < length)
        if causal:
            visible = visible & (keys <= positions)
        if window:
            visible = visible & (keys >= positions - window[0]) & (keys <= positions + window[1])
        if chunk:
            visible = visible & (keys // chunk == positions // chunk)
        if self.columns is not None:
            is_bool = self.columns.dtype == torch.bool
            columns = self.columns if is_bool else self.columns.transpose(2, 3)
            columns = columns if self.starts is None else counted_from(-self.starts, columns)
            visible = visible & (columns if is_bool else rows < columns[:, :, :1])
            if columns.shape[2] == 2:
                visible = visible & (rows >= columns[:, :, 1:])
        return visible.expand(batch, 1, q_len, kv_len)

    def as_tensor(self) -> Any:
        if self.dense is None:
            zero = torch.zeros((), dtype=self.dtype, device=self.device)
            self.dense = with_prompt(zero.where(self.visible(self.device), torch.finfo(self.dtype).min), self.prompt)
        return self.dense

    def to(self, *args: Any, **keywords: Any) -> Any:
        """A `device_map` moves each layer's arguments, which must not make the mask dense."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **keywords)
        if self.dense is not None or target.dtype != self.dtype:
            return self.as_tensor().to(*args, **keywords)
        starts, ends, columns = (
            x if x is None else x.to(target.device) for x in (self.starts, self.ends, self.columns)
        )
        return replace(self, starts=starts, ends=ends, columns=columns, device=target.device)

    def __getitem__(self, index: Any) -> Any:
        """Gemma 4 keeps only the last queries, which no rule notices."""
        match index:
            case (slice() as batch, slice() as heads, slice(start=int(first), stop=None, step=None), slice() as keys):
                if batch == heads == keys == slice(None) and first < 0 and self.columns is self.dense is None:
                    shape = (*self.shape[:2], min(-first, self.shape[2]), self.shape[3])
                    return replace(self, shape=shape, prompt=None)
        return self.as_tensor()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(f"a LayerMask has no attribute {name!r}")
        return getattr(self.as_tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        args, keywords = dense_masks(function, args, keywords or {})
        return function(*args, **keywords)

    __add__, __sub__, __mul__, __truediv__ = map(
        _on_dense, (operator.add, operator.sub, operator.mul, operator.truediv)
    )
    __radd__, __rsub__, __rmul__, __neg__ = map(_on_dense, (operator.add, torch.rsub, operator.mul, operator.neg))
    __lt__, __le__, __gt__, __ge__ = map(_on_dense, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__, __setitem__ = map(_on_dense, (operator.eq, operator.ne, operator.setitem))
    __hash__ = object.__hash__


def dense_masks(callee: Any, args: Any, keywords: Any) -> Any:
    """The arguments of a call, with a tensor for each LayerMask. It serves as a layer's forward pre-hook too."""
    return tree_map_only(LayerMask, LayerMask.as_tensor, (args, keywords))


def with_prompt(dense: Any, prompt: Prompt | None) -> Any:
    """Marks a dense mask as transformers' own, and so not the user's."""
    if not is_tracing():
        dense.rtc_attn_prompt = prompt
    return dense


def prompt_of(mask: Any) -> Prompt | None:
    if isinstance(mask, LayerMask):
        return mask.prompt
    return None if is_tracing() else getattr(mask, "rtc_attn_prompt", None)


def counted_from(starts: Any, dense: Any) -> Any:
    """[B, H, Sq, Sk] with each sequence's keys moved to the front, as `attention` wants it with `kv_starts`."""
    count = dense.shape[-1]
    keys = (torch.arange(count, device=dense.device) + starts[:, None, None, None]).clamp(0, count - 1)
    shape = (starts.shape[0], *dense.shape[1:])
    return dense.expand(shape).gather(-1, keys.expand(shape))
