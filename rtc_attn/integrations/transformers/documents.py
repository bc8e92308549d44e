"""Documents packed into one row. A layer learns of them from its keywords, which the maker of its mask never sees."""

from __future__ import annotations

from typing import Any

import torch
from transformers.utils.import_utils import is_tracing

from rtc_attn.integrations.transformers.layer_mask import LayerMask, Prompt, Rule, counted_from, prompt_of

__all__: list[str] = []

_SOURCES = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", "position_ids")  # the first that is given counts


def with_documents(mask: Any, query: Any, kv_len: int, given: dict[str, Any]) -> Any:
    """The mask, with documents hidden from each other. Outside a graph, the layers that share it synchronise once."""
    prompt = prompt_of(mask)
    if prompt is None or is_tracing():
        return _with_documents(mask, prompt, query, kv_len, given)
    sources = [given.get(name) for name in _SOURCES]
    key = (query.device, *map(id, sources))
    if key not in prompt.memo:
        made = _with_documents(mask, prompt, query, kv_len, given)
        prompt.memo[key] = None if made is mask else made, sources  # so there is no cycle, and the ids stay taken
    made = prompt.memo[key][0]
    return mask if made is None else made


def _with_documents(mask: Any, prompt: Prompt | None, query: Any, kv_len: int, given: dict[str, Any]) -> Any:
    batch, _, q_len, _ = query.shape
    name, ids = _document_ids(prompt, batch, q_len, query.device, given)
    if ids is None:
        return mask
    is_whole = (ids[:, 0] == ids[:, -1]).all()
    if not is_tracing(ids) and is_whole:
        return mask
    is_causal = isinstance(mask, LayerMask) and mask.rule.causal  # which hides the empty part of a static cache
    other_keys = prompt.offset if prompt is not None and is_causal else kv_len - q_len
    _require(
        is_whole | (torch.zeros_like(ids[0, 0]) + other_keys == 0),  # an int, a symbolic one or a static cache's tensor
        f"{name} packs several documents into a row, and the layer has keys of other tokens, as from a cache that is "
        "not empty; it needs all of each document in one call",
    )
    if not isinstance(other_keys, torch.Tensor) and other_keys != 0:
        return mask
    key_ids = ids[:, torch.arange(kv_len, device=ids.device).clamp(max=q_len - 1)]
    if isinstance(mask, LayerMask):
        return _narrowed(mask, other_keys, *(torch.searchsorted(ids, key_ids, right=right) for right in (False, True)))
    is_same = (ids[:, :, None] == key_ids[:, None])[:, None]
    return torch.where(is_same, mask[..., :kv_len], False if mask.dtype == torch.bool else -torch.inf)


def _document_ids(prompt: Prompt | None, batch: int, q_len: int, device: Any, given: dict[str, Any]) -> tuple[str, Any]:
    """The keyword that marks the documents, and ids [B, Sq] that rise with each, or None for one per row."""
    starts, key_starts, indices, positions = (given.get(name) for name in _SOURCES)
    padding = None if prompt is None else prompt.padding
    if starts is not None or key_starts is not None:
        if starts is None:
            raise ValueError("cu_seq_lens_k was given without cu_seq_lens_q; packed documents need both")
        if len(starts) == batch + 1 and (batch == 1 or q_len == 1 or padding is not None):
            return "cu_seq_lens_q", None
        return "cu_seq_lens_q", _from_starts(starts, key_starts, batch, q_len, device)

    def describes_queries(x: Any) -> bool:  # and not those of another tower, or the axes of an image
        return isinstance(x, torch.Tensor) and x.ndim == 2 and x.shape[0] in (1, batch) and x.shape[1] == q_len

    if indices is not None and describes_queries(indices):
        return "seq_idx", (indices != indices.roll(1, -1)).to(device).expand(batch, -1).cumsum(-1)
    # As in transformers, positions say nothing beside padding, which repeats them, or beside a mask of the user's.
    if positions is not None and prompt is not None and describes_queries(positions):
        is_first = (positions == positions.amin(-1, keepdim=True)).to(device).expand(batch, -1)
        return "position_ids", (is_first if padding is None else is_first & padding.all().to(device)).cumsum(-1)
    return "", None


def _from_starts(starts: Any, key_starts: Any, batch: int, q_len: int, device: Any) -> Any:
    """They count the tokens of all rows, laid end to end."""
    if q_len == 1:
        raise ValueError(f"cu_seq_lens_q has {len(starts)} entries; for one token a row it needs {batch + 1}")
    starts = torch.as_tensor(starts, device=device).long().contiguous()
    key_starts = starts if key_starts is None else torch.as_tensor(key_starts, device=device)
    ids = torch.searchsorted(starts, torch.arange(batch * q_len, device=device), right=True).view(batch, q_len)
    covers_rows = (starts[0] == 0) & (starts[-1] == batch * q_len) & (ids[1:, 0] > ids[:-1, -1]).all()
    _require(
        covers_rows & (starts.diff() >= 0).all() & (starts.shape == key_starts.shape and (starts == key_starts).all()),
        "cu_seq_lens_q needs to rise from 0 to the number of tokens, start a document at each row, "
        "and equal cu_seq_lens_k",
    )
    return ids


def _narrowed(mask: LayerMask, offset: Any, begins: Any, ends: Any) -> LayerMask:
    """With each key [B, Sk] seen only by the queries from `begins` to `ends`. Chunks count from a document's start."""
    if chunk := mask.rule.chunk:
        keys = torch.arange(mask.shape[3], device=begins.device)
        origins = begins if mask.starts is None else begins.maximum(mask.starts[:, None])
        first = keys - (keys - origins) % chunk - offset
        begins, ends = begins.maximum(first), ends.minimum(first + chunk)
    if mask.starts is not None:
        begins, ends = (counted_from(mask.starts, x[:, None, None])[:, 0, 0] for x in (begins, ends))
    if mask.columns is not None:
        ends = ends.minimum(mask.columns[:, 0, :, 0])
        begins = begins.maximum(mask.columns[:, 0, :, 1]) if mask.columns.shape[-1] == 2 else begins
    rule, columns = mask.rule, torch.stack([ends, begins], -1)[:, None]
    return LayerMask(mask.shape, Rule(rule.causal, rule.window), mask.starts, mask.ends, columns)


def _require(condition: Any, message: str) -> None:
    if is_tracing(condition):
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)
