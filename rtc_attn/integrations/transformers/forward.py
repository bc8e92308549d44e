"""The function that a model's attention layers call."""

from __future__ import annotations

from typing import Any

import torch

from rtc_attn.integrations.transformers import key_lists
from rtc_attn.integrations.transformers.documents import with_documents
from rtc_attn.integrations.transformers.layer_mask import LayerMask, Rule, counted_from
from rtc_attn.integrations.transformers.paged_states import PagedStates
from rtc_attn.ops.attention.api import attention

__all__: list[str] = []

NAME = "rtc_attn"
_REFUSED = ("output_attentions", "head_mask", "block_table")
_FLOAT16S = (torch.float16, torch.bfloat16)


def attend(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: Any = None,
    sinks: Any = None,
    position_bias: Any = None,
    indices: Any = None,
    block_indices: Any = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    **others: Any,
) -> tuple[Any, None]:
    """From [B, H, S, D] to [B, Sq, Hq, Dv]. `is_causal` and `sliding_window` count only where there is no mask."""
    for name in _REFUSED:
        if others.get(name) is not None and others[name] is not False:
            raise ValueError(f'{name} was given, which rtc_attn cannot serve; it needs attn_implementation="eager"')
    mask, (batch, _, q_len, _), kv_len = attention_mask, query.shape, key.shape[2]
    if block_indices is not None:
        indices, is_causal = key_lists.keys_of_blocks(module, block_indices, mask, others), False
    if mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        window = (sliding_window - 1,) * 2 if isinstance(sliding_window, int) else sliding_window
        mask = LayerMask((batch, 1, q_len, kv_len), Rule(causal, window))
    mask = _checked(mask, q_len, kv_len)
    if q_len > 1 or others.get("cu_seq_lens_q") is not None:
        whole_rows, mask = mask, with_documents(mask, query, kv_len, others)
        if block_indices is not None and mask is not whole_rows:
            raise ValueError(
                "the model's indexer chooses blocks across packed documents; it needs one document per row"
            )

    sinks = sinks if s_aux is None else s_aux
    has_token_sinks = sinks is not None and sinks.ndim == 4  # [B, Hq, Sq, 1]
    scoring = {"scale": scaling, "softcap": softcap} | ({"return_lse": True} if has_token_sinks else {"sinks": sinks})
    lists = indices if indices is None else (indices[:, None] if indices.ndim == 3 else indices).long()

    def dense_keywords() -> dict[str, Any]:
        keywords = _mask_keywords(mask, kv_len, query.device, isinstance(key, PagedStates))
        if position_bias is not None:
            _add_bias(keywords, position_bias)
        if lists is not None:
            _add_bias(keywords, key_lists.as_bias(lists, query, kv_len))
        return keywords | scoring

    dtype = compute_dtype(query, module)
    q = _as_input(query, dtype)
    if isinstance(key, PagedStates):
        out = key.attend(q, value, dropout, dense_keywords())
    else:
        k, v = _as_input(key, dtype), _as_input(value, dtype)
        has_only_lists = lists is not None and position_bias is None and not dropout
        if has_only_lists and key_lists.suits_sparse_kernels(lists, q, k, v, mask, sinks):
            out = key_lists.attend_sparsely(lists, q, k, v, mask, scoring)
        else:
            out = attention(q, k, v, dropout=dropout, **dense_keywords())
    if has_token_sinks:  # the keys keep their share of the denominator
        out, lse = out
        out = (out * (lse[..., None] - sinks.transpose(1, 2)).sigmoid()).to(dtype)
    return out if dtype == value.dtype or torch.is_autocast_enabled(q.device.type) else out.to(value.dtype), None


def compute_dtype(states: Any, module: Any = None) -> Any:
    """On a GPU, a 16-bit layer that widens its states gets them narrowed again, as with FlashAttention."""
    if torch.is_autocast_enabled(states.device.type):
        return torch.get_autocast_dtype(states.device.type)
    if not states.is_cuda or states.dtype in _FLOAT16S:
        return states.dtype
    for weight in module.parameters() if module else ():
        if weight.dtype in _FLOAT16S:
            return weight.dtype
    raise TypeError(
        f"the model computes in {states.dtype}, and on a GPU rtc_attn needs 16 bits; load it with "
        "dtype=torch.bfloat16 or dtype=torch.float16, as in from_pretrained(name, dtype=torch.bfloat16), "
        'or run it under torch.autocast("cuda", torch.bfloat16)'
    )


def _as_input(states: Any, dtype: Any) -> Any:
    return (states if states.dtype == dtype else states.to(dtype)).transpose(1, 2)


def _checked(mask: Any, q_len: int, kv_len: int) -> Any:
    if isinstance(mask, LayerMask):
        if mask.dense is None and mask.shape[2] == q_len and mask.shape[3] == kv_len:
            return mask
        if mask.dense is mask.starts is mask.ends is mask.columns is None and mask.rule == Rule():
            return LayerMask((*mask.shape[:2], q_len, kv_len))  # eager attention gets None, which fits any shape
        mask = mask.as_tensor()
    elif not isinstance(mask, torch.Tensor) or mask.ndim != 4:
        raise TypeError("a layer got an attention_mask that transformers did not make; it needs a 4D tensor")
    if mask.shape[2] not in (1, q_len) or 1 < mask.shape[3] < kv_len:
        raise ValueError(f"the model made a mask {list(mask.shape)} for {q_len} queries and {kv_len} keys")
    return mask


def _mask_keywords(mask: Any, kv_len: int, device: Any, is_paged: bool) -> dict[str, Any]:
    """`paged_attention` takes no mask and ends at the cache's last key, so there a bias does the rest."""
    if not isinstance(mask, LayerMask):
        keywords = {"causal": False, "mask" if mask.dtype == torch.bool else "bias": mask[..., :kv_len]}
    elif not is_paged:
        return mask.keywords()
    elif mask.ends is mask.columns is None or (mask.columns is not None and mask.columns.dtype == torch.bool):
        keywords = mask.keywords()
        del keywords["seq_lens_k"]
    else:
        keywords = {"causal": False, "mask": mask.visible(device)}
    if is_paged and (visible := keywords.pop("mask", None)) is not None:
        keywords["bias"] = torch.where(visible, 0.0, -torch.inf)
    return keywords


def _add_bias(keywords: dict[str, Any], added: Any) -> None:
    starts, bias = keywords.get("kv_starts"), keywords.get("bias")
    added = added if starts is None else counted_from(starts, added)
    keywords["bias"] = added if bias is None else added + bias
