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

REFUSED = (
    *("cu_seqlens_q", "cu_seqlens_k", "seq_lens_q", "seq_lens_k", "kv_starts"),
    *("alibi_slopes", "bias", "tree_mask", "variant", "out_scale"),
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
    """This rank's shard of `attention` over the whole sequence. Every rank of the group has to call it.

    Args:
        q, k, v: [B, S / n, H, D], this rank's tokens as `shard` gives them.
        causal, window, chunk: count positions in the whole sequence, and need as many queries as keys.
        mask: covers the whole sequence, and is the same on all ranks. Not with `window` or `chunk`.
        sinks: the same on all ranks. Each row counts its sink once.
        keywords: `scale`, `softcap`, `kv_format`, `batch_invariant` and the hints of `attention`; and `q_scale`,
            `k_scale` and `v_scale`, which describe this rank's shards. Under NCCL, `sm_margin` by default leaves a few
            SMs to each transfer.
    """
    ranks = Ranks(group)
    with ranks.agreement() as terms:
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
    """The (out, lse) of `attention` from q to the n ranks' keys, joined in Paddle's order: this rank's come last.

    Args:
        q: [B, Sq, Hq, D], this rank's queries.
        k, v: [B, Sk, Hk, D], this rank's shard.
        mask: has n * Sk keys and counts this rank's rows. Its m-th Sk keys are those of rank (rank + 1 + m) % n.
    """
    ranks = Ranks(group)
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
