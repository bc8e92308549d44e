"""The keywords that decide which keys a query sees."""

from __future__ import annotations

from rtc_attn.dtypes import INDICES
from rtc_attn.ops.arguments import Arguments, check_flag, check_integer, check_shape
from rtc_attn.problems import MAX_LENGTH, Batch, Packing
from rtc_attn.views import View


def check_batch(
    args: Arguments, q_rows: int | None, q_len: int, causal: object, window: object, chunk: object
) -> Batch[View]:
    """`q_rows` is the first size of q, or None where there is no q."""
    seq_lens = args.array("seq_lens", INDICES, "[B]")
    sequences = seq_lens.shape[0]
    kv_starts = args.optional("kv_starts", INDICES, "[B]")
    if kv_starts:
        check_shape(kv_starts, (sequences,), f"to match {seq_lens.name}")
    cu_seqlens_q = args.optional("cu_seqlens_q", INDICES, "[B + 1]")
    if cu_seqlens_q:
        check_shape(cu_seqlens_q, (sequences + 1,), f"for the {sequences} sequences of {seq_lens.name}")
    elif q_rows is not None:
        check_shape(seq_lens, (q_rows,), "to match q")
    q_rows = sequences if q_rows is None else q_rows
    if max(sequences, q_rows, q_len) > MAX_LENGTH:
        raise ValueError(
            f"the batch has {max(sequences, q_rows, q_len)} sequences or tokens; the limit is {MAX_LENGTH}"
        )

    left, right = _check_window(window)
    return Batch(
        seq_lens=seq_lens,
        kv_starts=kv_starts,
        cu_seqlens_q=cu_seqlens_q,
        packing=Packing.tokens if cu_seqlens_q else Packing.batched,
        q_rows=q_rows,
        q_len=q_len,
        window=(left, 0 if check_flag("causal", causal) and "tree_mask" not in args.given else right),
        chunk=0 if chunk is None else min(check_integer("chunk", chunk, 1), MAX_LENGTH),
    )


def _check_window(window: object) -> list[int]:
    if window is None:
        return [MAX_LENGTH, MAX_LENGTH]
    if not isinstance(window, tuple) or len(window) != 2:
        raise TypeError(
            f"window is {window!r}; it needs a pair (left, right), such as (1023, 0) for the last 1024 keys"
        )
    sides = (-1 if side is None else check_integer("a side of window", side, -1) for side in window)
    return [MAX_LENGTH if side == -1 else min(side, MAX_LENGTH) for side in sides]
