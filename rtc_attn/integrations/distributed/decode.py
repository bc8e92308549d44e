"""Decode over a paged cache whose tokens are spread over the ranks in any way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rtc_attn import mla_attention, paged_attention
from rtc_attn.core.arguments import check_flag
from rtc_attn.integrations.distributed.arguments import AS_STATE, as_tensor, check_tensor, destination, refuse
from rtc_attn.integrations.distributed.ranks import Ranks
from rtc_attn.ops.merge_states import merge_partial_states
from rtc_attn.runtime.torch_autograd import without_gradient

REFUSED = ("window", "chunk", "alibi_slopes", "variant", "out_scale")


def sharded_paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Any,
    seq_lens: Any,
    *,
    holds_new: Any = None,
    group: Any = None,
    **keywords: Any,
) -> Any:
    """Run `paged_attention` over a cache whose tokens are spread over the ranks in any way.

    Each rank attends to its own keys, and one all-gather exchanges the partial results. Every rank of the group must
    call it. Ranks on the same GPU model get the same bits.

    Notation:
        B: sequences in the batch.
        Sq: query tokens per sequence.
        Hq, Hk: query heads and KV heads.
        D, Dv: the head size of the queries and keys, and of the values.
        varlen: sequences concatenated along one axis.
        T: tokens of all sequences together.
        pages: pages in the cache.
        block_size: tokens per page.
        max_pages: the width of the block table.

    Args:
        q: a tensor [B, Hq, D], [B, Sq, Hq, D], or varlen [T, Hq, D] with `cu_seqlens_q`. The same on all ranks.
        k_cache, v_cache: tensors [pages, block_size, Hk, D or Dv]. This rank's own cache.
        block_table, seq_lens: integers [B, max_pages] and [B]. This rank's own pages and lengths. A length may be 0.
        holds_new: which query tokens have their keys on this rank: True for all, False for none, or bool [Sq] or
            [B, Sq]. Those keys must come last in the rank's part of the sequence, in order. It is required with a
            `tree_mask`, and under `causal` for several query tokens or a varlen q. A varlen q allows only True or
            False.
        group: a process group of torch.distributed. None stands for the default group.
        **keywords: those in `help(rtc_attn.paged_attention)`, except `window`, `chunk`, `alibi_slopes`, `variant` and
            `out_scale`. `sinks` and `tree_mask` are the same on all ranks. The cache's scales, `bias`, `kv_starts` and
            `plan` describe this rank's own cache. The output must have at least 16 bits.

    Returns:
        out, of q's shape with a last axis of Dv, on every rank. With `return_lse`, (out, lse).

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together, a keyword is refused, or the ranks' shapes differ.
        RuntimeError: torch.distributed is not initialised, or another rank refused its arguments.

    Example:
        >>> import torch
        >>> import torch.distributed as dist
        >>> from rtc_attn.integrations.distributed import sharded_paged_attention
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # one rank, for a notebook
        >>> q = torch.randn(1, 8, 64, dtype=torch.float16)
        >>> k_cache, v_cache = torch.randn(2, 2, 16, 2, 64, dtype=torch.float16)
        >>> tuple(sharded_paged_attention(q, k_cache, v_cache, block_table=[[0, 1]], seq_lens=[20]).shape)
        (1, 8, 64)
        >>> dist.destroy_process_group()
    """
    return _decode(paged_attention, q, (k_cache, v_cache, block_table, seq_lens), holds_new, group, **keywords)


def sharded_mla_attention(
    q: Any, kv_cache: Any, block_table: Any, seq_lens: Any, *, holds_new: Any = None, group: Any = None, **keywords: Any
) -> Any:
    """Run `mla_attention` over a cache whose tokens are spread over the ranks in any way.

    It works as `sharded_paged_attention` does. Every rank of the group must call it.

    Notation:
        B: sequences in the batch.
        Sq: query tokens per sequence.
        Hq: query heads.
        W: the width of a key, latent plus rope channels.
        varlen: sequences concatenated along one axis.
        T: tokens of all sequences together.
        pages: pages in the cache.
        block_size: tokens per page.
        max_pages: the width of the block table.

    Args:
        q: a tensor [B, Hq, W], [B, Sq, Hq, W], or varlen [T, Hq, W] with `cu_seqlens_q`; or the pair (q_nope, q_rope).
            The same on all ranks.
        kv_cache: this rank's own cache, [pages, block_size, W] or any other format of `mla_attention`.
        block_table, seq_lens: integers [B, max_pages] and [B]. This rank's own pages and lengths. A length may be 0.
        holds_new: which query tokens have their keys on this rank: True for all, False for none, or bool [Sq] or
            [B, Sq]. Those keys must come last in the rank's part of the sequence, in order. It is required with a
            `tree_mask`, and under `causal` for several query tokens or a varlen q. A varlen q allows only True or
            False.
        group: a process group of torch.distributed. None stands for the default group.
        **keywords: those in `help(rtc_attn.mla_attention)`, of which `scale` is required, except `window`, `chunk`,
            `alibi_slopes` and `out_scale`. They follow the rules of `sharded_paged_attention`.

    Returns:
        out, of q's shape with a last axis of `v_dim`, on every rank. With `return_lse`, (out, lse).

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together, a keyword is refused, or the ranks' shapes differ.
        RuntimeError: torch.distributed is not initialised, or another rank refused its arguments.

    Example:
        >>> import torch
        >>> import torch.distributed as dist
        >>> from rtc_attn.integrations.distributed import sharded_mla_attention
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # one rank, for a notebook
        >>> q, kv_cache = torch.randn(1, 16, 576, dtype=torch.float16), torch.randn(1, 64, 576, dtype=torch.float16)
        >>> tuple(sharded_mla_attention(q, kv_cache, block_table=[[0]], seq_lens=[20], scale=192**-0.5).shape)
        (1, 16, 512)
        >>> dist.destroy_process_group()
    """
    return _decode(mla_attention, q, (kv_cache, block_table, seq_lens), holds_new, group, **keywords)


def _decode(
    attend: Callable[..., Any],
    q: Any,
    cache: tuple[Any, ...],
    holds_new: Any,
    group: Any,
    *,
    causal: bool = True,
    tree_mask: Any = None,
    sinks: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    return_lse: bool = False,
    **keywords: Any,
) -> Any:
    ranks = Ranks(group)
    with ranks.agreement() as terms:
        refuse(keywords, *REFUSED)
        queries = [check_tensor("q", x) for x in (q if isinstance(q, tuple | list) and q else [q])]
        is_packed = keywords.get("cu_seqlens_q") is not None
        rules = _rules(queries[0], is_packed, check_flag("causal", causal), tree_mask, holds_new)
        sinks = None if sinks is None else _counted_once(sinks, ranks.rank, queries[0])
        part, denominators = attend(q, *cache, sinks=sinks, **rules, **keywords, **AS_STATE)
        out, return_lse = destination(tuple(part.shape), queries, out, out_dtype), check_flag("return_lse", return_lse)
        terms.update(out=list(out.shape))

    # One collective for both. Every rank then merges the same states in the same order.
    states = ranks.gather(torch.cat([part.flatten(), denominators.detach().flatten().view(part.dtype)]))
    parts, rest = states.tensor_split([part.numel()], 1)
    all_denominators = rest.view(denominators.dtype).unflatten(1, denominators.shape)
    merged, lse = merge_partial_states(parts.unflatten(1, part.shape), all_denominators, is_final=True)
    merged, lse = (without_gradient(x, [part], f"sharded_{attend.__name__} has no gradient") for x in (merged, lse))
    out.copy_(merged)
    return (out, lse) if return_lse else out


def _counted_once(given: object, rank: int, q: Tensor) -> Tensor:
    """Only rank 0's sinks have weight. The others keep theirs in shape, so that bad ones are refused everywhere."""
    sinks = as_tensor("sinks", given, q, torch.float32)
    return torch.full_like(sinks, -torch.inf, dtype=torch.float32) if rank and sinks.is_floating_point() else sinks


def _rules(q: Tensor, is_packed: bool, causal: bool, tree_mask: Any, holds_new: Any) -> dict[str, Any]:
    """The keywords under which this rank's keys are seen. All queries see those that are not new."""
    q_len = q.shape[1] if q.ndim == 4 else 1
    if tree_mask is None and not (causal and (is_packed or q_len > 1)):
        return {"causal": False}
    if holds_new is None:
        raise ValueError("holds_new is None; a causal rule or a tree needs to know which new keys are on this rank")
    if isinstance(holds_new, bool | np.bool_):
        return {"causal": bool(holds_new), "tree_mask": tree_mask if holds_new else None}
    if is_packed:
        raise TypeError(f"holds_new is a {type(holds_new).__name__}; with cu_seqlens_q it needs True or False")

    is_held = _flags("holds_new", holds_new, q, q_len)[:, None]
    if tree_mask is None:
        tree_mask = torch.ones((q_len, q_len), dtype=torch.bool, device=q.device).tril()
    # The rank's last Sq keys are some older ones, then the new ones that it holds. So the latter's columns go last.
    visible = _flags("tree_mask", tree_mask, q, q_len, q_len) | ~is_held
    order = is_held.to(torch.uint8).argsort(dim=-1, stable=True)
    return {"tree_mask": visible.gather(-1, order.expand_as(visible))}


def _flags(name: str, given: object, q: Tensor, *shape: int) -> Tensor:
    """A bool array of `shape`, for all sequences or for each, as [B, *shape]."""
    flags, batched = as_tensor(name, given, q), (len(q), *shape)
    if flags.dtype != torch.bool:
        raise TypeError(f"{name} has the dtype {flags.dtype}; it needs bool")
    if flags.shape not in (shape, batched):
        raise ValueError(f"{name} has the shape {list(flags.shape)}; it needs {list(shape)} or {list(batched)}")
    return flags.expand(batched)
