"""Prefill with q, k and v sharded along the sequence: which step of the ring computes what."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from rtc_attn import ColumnMask
from rtc_attn.core.arguments import check_flag
from rtc_attn.integrations.distributed.arguments import destination, refuse
from rtc_attn.integrations.distributed.layout import check_shard, chunks_of
from rtc_attn.integrations.distributed.masks import check_mask, local_mask
from rtc_attn.integrations.distributed.ranks import Ranks
from rtc_attn.integrations.distributed.ring import ALL, Ring, Step
from rtc_attn.runtime.arrays import autocast_tensors

REFUSED = (
    *("cu_seqlens_q", "cu_seqlens_k", "seq_lens_q", "seq_lens_k", "kv_starts"),
    *("alibi_slopes", "bias", "tree_mask", "variant", "out_scale", "dropout"),
)


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    mask: ColumnMask | None = None,
    window: tuple[int | None, int | None] | None = None,
    chunk: int | None = None,
    sinks: Any = None,
    out: Tensor | None = None,
    out_dtype: Any = None,
    return_lse: bool = False,
    group: Any = None,
    **keywords: Any,
) -> Any:
    """Compute this rank's shard of `attention` over a sequence that is sharded across the ranks.

    The shards of K and V travel around a ring, and each transfer overlaps the attention over the previous shard. Every
    rank of the group must call it. It is differentiable in q, k, v and `sinks`, and every rank must then run `backward`
    too. The gradient of `sinks` is that of this rank's queries, so sum it over the ranks like that of any parameter.

    Notation:
        B: sequences in the batch.
        n: ranks in the group.
        Hq, Hk: query heads and KV heads.
        D, Dv: the head size of the queries and keys, and of the values.
        LSE: the natural log of a softmax's denominator.
        Sq, Sk: the queries and keys of the whole sequence, each a multiple of 2n.

    Args:
        q: a tensor [B, Sq / n, Hq, D]. This rank's queries, as `shard` gives them.
        k, v: tensors [B, Sk / n, Hk, D or Dv], sharded in the same way.
        causal, window, chunk: as in `attention`. They count positions in the whole sequence, and need Sq = Sk.
        mask: a `ColumnMask` of the whole sequence, the same on all ranks. Not with `window` or `chunk`.
        sinks: floats [Hq], the same on all ranks. A sink is counted once.
        out, out_dtype: the tensor to write, or the result's dtype. It must have at least 16 bits.
        return_lse: also return the LSE.
        group: a process group of torch.distributed. None stands for the default group.
        **keywords: `scale`, `softcap`, `kv_format`, `batch_invariant`, `deterministic` and the performance hints, as in
            `help(rtc_attn.paged_attention)`; and `q_scale`, `k_scale` and `v_scale`, which describe this rank's shards.
            Under NCCL, `sm_margin` defaults to 8 in every step but the last, which leaves SMs for the transfers. The
            other keywords of `attention` are refused.

    Returns:
        out [B, Sq / n, Hq, Dv]. With `return_lse`, (out, lse), where lse is fp32 [B, Sq / n, Hq].

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together, a keyword is refused, or the ranks' shapes differ.
        RuntimeError: torch.distributed is not initialised, or another rank refused its arguments.

    Example:
        >>> import torch
        >>> import torch.distributed as dist
        >>> import rtc_attn
        >>> from rtc_attn.integrations.distributed import ring_attention, shard, unshard
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # one rank, for a notebook
        >>> q, k, v = torch.randn(3, 1, 32, 2, 64, dtype=torch.float16)
        >>> out = ring_attention(shard(q), shard(k), shard(v), causal=True)
        >>> torch.allclose(unshard(out), rtc_attn.attention(q, k, v, causal=True), atol=0.01)
        True
        >>> dist.destroy_process_group()
    """
    ranks, (q, k, v) = Ranks(group), _autocast(q=q, k=k, v=v)
    with ranks.agreement() as terms:
        keywords["dropout"] = keywords.get("dropout") or None
        refuse(keywords, *REFUSED)
        ring = Ring(q, k, v, sinks, keywords)
        ring.dry_run(causal=causal, window=window, chunk=chunk)
        q_len, k_len, is_local = q.shape[1], k.shape[1], window is not None or chunk is not None
        check_shard("q", q_len)
        check_shard("k", k_len)
        whole = local_mask(ranks.size * k_len, window, chunk, q) if is_local else None
        if mask is not None:
            if is_local:
                raise ValueError("mask was given with window or chunk; across ranks, its ranges need to include them")
            whole = check_mask(mask, q, ranks.size * q_len, ranks.size * k_len, [q_len // 2, k_len // 2])
            ring.dry_run_mask(whole.ranges)
            causal = causal or mask.causal
        if (causal or is_local) and q_len != k_len:
            raise ValueError(f"q has {q_len} tokens and k has {k_len}; causal, window and chunk need the same number")
        out = destination((*q.shape[:3], v.shape[3]), [q], out, out_dtype)
        return_lse = check_flag("return_lse", return_lse)
        terms.update(q=q, **ring.travelling, kv_format=keywords.get("kv_format"), causal=bool(causal))

    def plan(hop: int) -> Step:
        source = (ranks.rank - hop) % ranks.size
        row_chunks, key_chunks = chunks_of(ranks.rank, ranks.size, q_len), chunks_of(source, ranks.size, k_len)
        rows = keys = ALL
        if causal and source < ranks.rank:  # its early chunk comes before both of ours, and its late one after both
            keys, key_chunks = slice(k_len // 2), key_chunks[:1]
        elif causal and source > ranks.rank:  # both of its chunks lie between ours
            rows, row_chunks = slice(q_len // 2, None), row_chunks[1:]
        return Step({"causal": causal and hop == 0, "mask": whole and whole.part(row_chunks, key_chunks)}, rows, keys)

    merged, lse = ring.run(ranks, plan)
    out.copy_(merged)
    return (out, lse) if return_lse else out


def rotated_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: ColumnMask, *, scale: float | None = None, group: Any = None
) -> tuple[Tensor, Tensor]:
    """Attend from this rank's queries to the keys of all ranks, concatenated in Paddle's order.

    The m-th block of Sk keys belongs to rank (rank + 1 + m) % n, so this rank's own keys come last. This implements
    `rank` and `nranks` in `compat.paddle.flashmask_attention`. Every rank of the group must call it.

    Notation:
        B: sequences in the batch.
        n: ranks in the group.
        Hq, Hk: query heads and KV heads.
        D, Dv: the head size of the queries and keys, and of the values.
        LSE: the natural log of a softmax's denominator.
        Sq, Sk: the queries and keys on one rank.

    Args:
        q: a tensor [B, Sq, Hq, D]. This rank's queries.
        k, v: tensors [B, Sk, Hk, D or Dv]. This rank's shard.
        mask: this rank's `ColumnMask` over all n * Sk keys, whose row numbers are those of its own queries. With a
            block mask and several ranks, Sk must be a multiple of 128.
        scale: multiplies dot(q, k). The default is D ** -0.5.
        group: a process group of torch.distributed. None stands for the default group.

    Returns:
        (out, lse): out is [B, Sq, Hq, Dv], and the LSE is fp32 [B, Sq, Hq].

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: the shapes do not fit together or with the mask, or the ranks' shards differ in shape or dtype.
        RuntimeError: torch.distributed is not initialised, or another rank refused its arguments.

    Example:
        >>> import torch
        >>> import torch.distributed as dist
        >>> from rtc_attn import ColumnMask
        >>> from rtc_attn.integrations.distributed import rotated_attention
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # one rank, for a notebook
        >>> q, k, v = torch.randn(3, 1, 32, 2, 64, dtype=torch.float16)
        >>> out, lse = rotated_attention(q, k, v, ColumnMask.causal_documents([12, 20]))
        >>> tuple(out.shape), tuple(lse.shape)
        ((1, 32, 2, 64), (1, 32, 2))
        >>> dist.destroy_process_group()
    """
    ranks, (q, k, v) = Ranks(group), _autocast(q=q, k=k, v=v)
    with ranks.agreement() as terms:
        ring = Ring(q, k, v, None, {"scale": scale})
        q_len, k_len = q.shape[1], k.shape[1]
        whole = check_mask(mask, q, q_len, ranks.size * k_len, [k_len] * (ranks.size - 1))
        ring.dry_run_mask(whole.ranges)
        out = destination((*q.shape[:3], v.shape[3]), [q], None, None)
        terms.update(ring.travelling)

    def plan(hop: int) -> Step:
        later = hop * k_len  # the keys after these, by which the diagonal lies further right
        end = ranks.size * k_len - later
        window = (None, later) if mask.causal and later < q_len else None
        return Step({"window": window, "mask": whole.part([range(q_len)], [range(end - k_len, end)])})

    merged, lse = ring.run(ranks, plan)
    return out.copy_(merged), lse


def _autocast(**arrays: Tensor) -> list[Tensor]:
    return list((arrays | autocast_tensors(arrays)).values())
