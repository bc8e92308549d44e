"""Layers whose indexer lists the keys of each query, as `indices` or as `block_indices`."""

from __future__ import annotations

from typing import Any

import torch

from rtc_attn.core.limits import ceil_div
from rtc_attn.integrations.transformers.layer_mask import LayerMask
from rtc_attn.ops.sparse_attention.api import sparse_attention

__all__: list[str] = []

KEY_COUNTS = "rtc_attn_key_counts"
# Dense attention reads the keys once per this many query rows. The cost of its bias is an estimate, not a measurement.
DENSE_TILE_ROWS, DENSE_KEY_COST = 128, 4


def lists_blocks(layer: Any) -> bool:
    return hasattr(getattr(layer, "indexer", None), "topk_blocks")


def pass_key_counts(layer: Any, args: Any, keywords: Any) -> Any:
    """A forward pre-hook. A layer that lists blocks withholds its mask, which alone shows the padding inside them."""
    return args, keywords | {KEY_COUNTS: keywords["attention_mask"] if "attention_mask" in keywords else args[2]}


def keys_of_blocks(layer: Any, blocks: Any, mask: Any, keywords: dict[str, Any]) -> Any:
    """From lists of blocks [B, Hk, Sq, n] to lists of keys [B, Hk, Sq, n * block size].

    transformers 5.17 passes a mask too. Later versions do not, and then padding and keys after the query become -1.
    """
    if KEY_COUNTS not in keywords:
        raise ValueError(
            f"{type(layer).__name__} gave block_indices in a form that rtc_attn does not know; "
            'it needs attn_implementation="eager"'
        )
    size, counts = layer.indexer.block_size, keywords[KEY_COUNTS]  # [B, S + 1], rising by one at each real token
    keys = (blocks[..., None] * size + torch.arange(size, device=blocks.device)).flatten(-2)
    if mask is not None:
        return keys
    columns = (keys.flatten(1) - counts[:, :1]).clamp(0, counts.shape[1] - 2)
    is_real = counts.diff().gather(1, columns).view_as(keys) > 0
    return keys.where(is_real & (keys <= keywords["cache_position"][:, None]), -1)


def as_bias(lists: Any, query: Any, kv_len: int) -> Any:
    """Hides all but the keys in lists [B, H, Sq, n], where H divides Hq. An entry out of range is unused."""
    hidden = query.new_full((*lists.shape[:3], kv_len + 1), -torch.inf)
    bias = hidden.scatter(-1, lists.where((lists >= 0) & (lists < kv_len), kv_len), 0.0)[..., :kv_len]
    return bias if lists.shape[1] == 1 else bias.repeat_interleave(query.shape[1] // lists.shape[1], dim=1)


def suits_sparse_kernels(lists: Any, q: Any, k: Any, v: Any, mask: Any, sinks: Any) -> bool:
    """Whether `sparse_attention` can take q, k and v [B, S, H, D], and should be quicker. It has no gradient."""
    (q_len, heads), (kv_len, kv_heads) = q.shape[1:3], k.shape[1:3]
    if {lists.shape[1], mask.shape[1]} - {1, kv_heads}:
        return False
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, sinks)):
        return False
    if any(x.stride(3) != 1 or any(n % 8 for n in (x.shape[3], *x.stride()[:3])) for x in (k, v)):
        return False
    dense_tiles = ceil_div(q_len * heads // kv_heads, DENSE_TILE_ROWS)
    return bool(q_len * lists.shape[3] <= DENSE_KEY_COST * dense_tiles * kv_len)


def attend_sparsely(lists: Any, q: Any, k: Any, v: Any, mask: Any, keywords: dict[str, Any]) -> Any:
    """The model's mask only hides keys, so it goes into the lists. Each row of the batch is one page."""
    batch, kv_len = k.shape[:2]
    keys = lists.sort().values
    is_kept = keys.diff(prepend=torch.full_like(keys[..., :1], -1)) > 0  # under a mask, a repeated key counts once
    visible = mask.visible(q.device) if isinstance(mask, LayerMask) else mask
    listed = visible.take_along_dim(keys.clamp(0, visible.shape[3] - 1), dim=3)
    is_kept = is_kept & (listed if listed.dtype == torch.bool else listed > torch.finfo(listed.dtype).min)
    pages = torch.arange(batch, device=q.device)
    indices = keys.where(is_kept, -1).transpose(1, 2)
    return sparse_attention(q, k, v, pages[:, None], torch.full_like(pages, kv_len), indices, causal=False, **keywords)
