"""The keywords that decide which keys a query sees."""

from __future__ import annotations

from dataclasses import replace

from rtc_attn.core.arguments import Arguments, check_flag, check_integer, check_limit, check_shape
from rtc_attn.core.dtypes import INDICES
from rtc_attn.core.views import View
from rtc_attn.ops.attention.problem import MAX_LENGTH, MAX_PAGES, Batch, Packing


def check_batch(
    args: Arguments,
    sequences: int,
    counted_by: str,
    q_rows: int,
    q_len: int,
    causal: object,
    window: object,
    chunk: object,
) -> Batch[View]:
    """`counted_by` names the argument that `sequences` was read from. `q_rows` is the first size of q."""

    def per_sequence(name: str) -> View | None:
        view = args.optional(name, INDICES, "[B]")
        return view and check_shape(view, (sequences,), f"to match {counted_by}")

    def starts(name: str) -> View | None:
        view = args.optional(name, INDICES, "[B + 1]")
        return view and check_shape(view, (sequences + 1,), f"for the {sequences} sequences of {counted_by}")

    cu_seqlens_q = starts("cu_seqlens_q")
    for size in (sequences, q_rows, q_len):
        check_limit("the batch", size, "sequences or tokens")

    left, right = check_window(window)
    return Batch(
        sequences=sequences,
        seq_lens=per_sequence("seq_lens"),
        kv_starts=per_sequence("kv_starts"),
        cu_seqlens_q=cu_seqlens_q,
        packing=Packing.tokens if cu_seqlens_q else Packing.batched,
        q_rows=q_rows,
        q_len=q_len,
        window=(left, 0 if check_flag("causal", causal) and "tree_mask" not in args.given else right),
        chunk=0 if chunk is None else min(check_integer("chunk", chunk, 1), MAX_LENGTH),
        seq_lens_q=per_sequence("seq_lens_q"),
        cu_seqlens_k=starts("cu_seqlens_k"),
        cache_rows=per_sequence("cache_rows"),
    )


def check_paged_batch(
    args: Arguments, q: View, cache: View, causal: object, window: object, chunk: object
) -> tuple[Batch[View], View]:
    """The batch that "seq_lens" and "block_table" lay over a cache [pages, block_size, ...], and that table."""
    seq_lens = args.array("seq_lens", INDICES, "[B]")
    if "cu_seqlens_q" not in args.given:
        check_shape(seq_lens, q.shape[:1], f"to match {q.name}")
    q_len = q.shape[1] if q.ndim == 4 else 1
    batch = check_batch(args, seq_lens.shape[0], seq_lens.name, q.shape[0], q_len, causal, window, chunk)

    table = args.array("block_table", INDICES, "[B, max_pages]")
    if batch.cache_rows is None:
        check_shape(table, (batch.sequences, table.shape[1]), f"to match {seq_lens.name}")
    pages, block_size = cache.shape[:2]
    check_limit(cache.name, pages, "pages", MAX_PAGES)
    max_slots = min(table.shape[1] * block_size, MAX_LENGTH) if pages else 0
    return replace(batch, max_slots=max_slots, cache_row_count=min(table.shape[0], MAX_LENGTH)), table


def check_window(window: object) -> list[int]:
    if window is None:
        return [MAX_LENGTH, MAX_LENGTH]
    if not isinstance(window, tuple) or len(window) != 2:
        raise TypeError(
            f"window is {window!r}; it needs a pair (left, right), such as (1023, 0) for the last 1024 keys"
        )
    sides = (-1 if side is None else check_integer("a side of window", side, -1) for side in window)
    return [MAX_LENGTH if side == -1 else min(side, MAX_LENGTH) for side in sides]
