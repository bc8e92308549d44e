"""Where the newest tokens of each sequence go in a paged KV cache."""

from __future__ import annotations

from typing import Any

from rtc_attn.core.arguments import Arguments, check_integer, check_shape
from rtc_attn.core.dtypes import INDICES, Dtype
from rtc_attn.core.views import View
from rtc_attn.launch.tokens import launch_cache_slots
from rtc_attn.ops.attention.problem import MAX_LENGTH, CacheSlots, Tokens
from rtc_attn.reference import cache
from rtc_attn.reference.tokens import check_tokens
from rtc_attn.runtime.host import Host
from rtc_attn.runtime.inputs import lists_last
from rtc_attn.runtime.operation import Operation


def cache_slots(
    block_table: Any, seq_lens: Any, *, block_size: int, num_tokens: int | None = None, cu_seqlens_q: Any = None
) -> Any:
    """The `slots` that `append_kv` takes for the newest tokens of each sequence, as int64 [num_tokens].

    A token gets -1, which `append_kv` skips, if it belongs to no sequence, if its position is negative or beyond its
    table row, or if its page is negative.

    Args:
        block_table, seq_lens, cu_seqlens_q: as for `paged_attention`, so a length counts the new tokens.
        block_size: the slots of a page.
        num_tokens: the new tokens of all sequences together; one each by default. Without `cu_seqlens_q`, every
            sequence has the same number.
    """
    arrays = {"block_table": block_table, "seq_lens": seq_lens, "cu_seqlens_q": cu_seqlens_q}
    return _OPERATION(lists_last(arrays), {"block_size": block_size, "num_tokens": num_tokens})["slots"]


def _check(args: Arguments, block_size: object, num_tokens: object) -> CacheSlots[View]:
    table, seq_lens = args.array("block_table", INDICES, "[B, max_pages]"), args.array("seq_lens", INDICES, "[B]")
    sequences = check_shape(seq_lens, table.shape[:1], "to match block_table").size
    starts = args.optional("cu_seqlens_q", INDICES, "[B + 1]")
    if starts and num_tokens is None:
        raise TypeError("num_tokens is None; with cu_seqlens_q it needs the number of packed rows")
    size = check_integer("block_size", block_size, 1)
    count: Any = sequences if num_tokens is None else num_tokens
    if type(count).__name__ != "SymInt":  # PyTorch's symbolic size, which an int would freeze
        count = check_integer("num_tokens", count, 0)
    for name, value in (("block_size", size), ("num_tokens", count), ("the size of seq_lens", sequences)):
        if value > MAX_LENGTH:
            raise ValueError(f"{name} is {value}; the limit is {MAX_LENGTH}")

    if starts:
        check_shape(starts, (sequences + 1,), f"for the {sequences} sequences of seq_lens")
    tokens = Tokens(sequences, count, 1, starts) if starts else Tokens(sequences, sequences, count // max(sequences, 1))
    if tokens.rows * tokens.columns != count:
        raise ValueError(
            f"num_tokens is {count}; without cu_seqlens_q it needs to be a multiple of the {sequences} sequences"
        )
    row_slots = min(table.shape[1] * size, MAX_LENGTH)
    return CacheSlots(tokens, table, size, row_slots, seq_lens, args.result("slots", Dtype.int64, (count,)))


def _check_indices(problem: CacheSlots[View], host: Host) -> None:
    check_tokens(host(problem.tokens), "cu_seqlens_q")


_OPERATION = Operation(_check, launch_cache_slots, cache.cache_slots, _check_indices)
