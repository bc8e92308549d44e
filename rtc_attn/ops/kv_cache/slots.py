"""Where the newest tokens of each sequence go in a paged KV cache."""

from dataclasses import dataclass
from typing import Any, Generic

import numpy as np

from rtc_attn.core.arguments import Arguments, check_count, check_integer, check_shape
from rtc_attn.core.dtypes import INDICES, Dtype
from rtc_attn.core.limits import MAX_LENGTH, MAX_PAGES
from rtc_attn.core.numerics import Array
from rtc_attn.core.views import A, View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperKernel
from rtc_attn.jit.structs import Pointer, Struct, Tensor, tensor
from rtc_attn.ops.kv_cache.layout import PageTable
from rtc_attn.ops.varlen import Tokens, TokensParams
from rtc_attn.runtime.host import Host
from rtc_attn.runtime.inputs import lists_last
from rtc_attn.runtime.operation import Operation


def cache_slots(
    block_table: Any, seq_lens: Any, *, block_size: int, num_tokens: int | None = None, cu_seqlens_q: Any = None
) -> Any:
    """Find the cache slots of the newest tokens of each sequence, ready for `append_kv`.

    The token at position p of sequence b has the slot block_table[b, p // block_size] * block_size + p % block_size.

    Notation:
        B: sequences in the batch.
        max_pages: the width of the block table.

    Args:
        block_table: integers [B, max_pages]. The pages of each sequence, in order.
        seq_lens: integers [B]. The length of each sequence, including its new tokens, as for `paged_attention`.
        block_size: the tokens per page.
        num_tokens: the new tokens of all sequences together. The default is one per sequence.
        cu_seqlens_q: integers [B + 1]. Where each sequence starts among the new tokens, and then where the last one
            ends. It requires `num_tokens`. Without it, all sequences have equally many new tokens.

    Returns:
        The slots, as int64 [num_tokens]. A token gets -1, which `append_kv` skips, if it belongs to no sequence, if its
        position is negative or beyond its row of the table, or if its page is not in [0, 2^31).

    Raises:
        TypeError: an argument has the wrong type or dtype, or `cu_seqlens_q` is given without `num_tokens`.
        ValueError: the shapes and `num_tokens` do not fit together. A `cu_seqlens_q` that does not rise from 0 to at
            most `num_tokens` raises it only on the CPU or with RTC_ATTN_CHECK=1.
        SetupError, CompileError: on a GPU, the driver, CuPy or the compiler is missing, or a kernel cannot be built.

    Example:
        >>> import rtc_attn
        >>> block_table = [[2, 0], [3, 1]]
        >>> rtc_attn.cache_slots(block_table, [6, 3], block_size=4, num_tokens=9, cu_seqlens_q=[0, 6, 9]).tolist()
        [8, 9, 10, 11, 0, 1, 12, 13, 14]
        >>> rtc_attn.cache_slots(block_table, [7, 4], block_size=4).tolist()  # the decode step after those prompts
        [2, 15]
    """
    arrays = {"block_table": block_table, "seq_lens": seq_lens, "cu_seqlens_q": cu_seqlens_q}
    return CACHE_SLOTS(lists_last(arrays), {"block_size": block_size, "num_tokens": num_tokens})["slots"]


@dataclass(frozen=True)
class CacheSlots(Generic[A]):
    tokens: Tokens[A]
    block_table: A
    block_size: int
    row_slots: int  # what a table row holds
    seq_lens: A
    slots: A  # [rows * seq_len]


def _check(args: Arguments, block_size: object, num_tokens: object) -> CacheSlots[View]:
    table, seq_lens = args.array("block_table", INDICES, "[B, max_pages]"), args.array("seq_lens", INDICES, "[B]")
    sequences = check_shape(seq_lens, table.shape[:1], "to match block_table").size
    starts = args.optional("cu_seqlens_q", INDICES, "[B + 1]")
    if starts and num_tokens is None:
        raise TypeError("num_tokens is None; with cu_seqlens_q it needs the number of packed rows")
    size = check_integer("block_size", block_size, 1)
    count = check_count("num_tokens", sequences if num_tokens is None else num_tokens)
    for name, value in (("block_size", size), ("num_tokens", count), ("the size of seq_lens", sequences)):
        if value > MAX_LENGTH:
            raise ValueError(f"{name} is {value}; the limit is {MAX_LENGTH}")

    if starts:
        check_shape(starts, (sequences + 1,), f"for the {sequences} sequences of seq_lens")
    tokens = Tokens(sequences, count, 1, starts) if starts else Tokens(sequences, sequences, count // max(sequences, 1))
    if tokens.rows * tokens.seq_len != count:
        raise ValueError(
            f"num_tokens is {count}; without cu_seqlens_q it needs to be a multiple of the {sequences} sequences"
        )
    row_slots = min(table.shape[1] * size, MAX_LENGTH)
    return CacheSlots(tokens, table, size, row_slots, seq_lens, args.result("slots", Dtype.int64, (count,)))


def _check_indices(problem: CacheSlots[View], host: Host) -> None:
    host(problem.tokens).check("cu_seqlens_q")


CACHE_SLOTS_KERNEL = HelperKernel("kv_cache/cache_slots.cu")


class CacheSlotsParams(Struct):
    tokens: TokensParams
    table: PageTable
    seq_lens: Tensor
    slots: Pointer


def _launch(program: Program, problem: CacheSlots[View]) -> None:
    table = PageTable.of(problem.block_table, MAX_PAGES, problem.block_size, problem.row_slots)
    find = CacheSlotsParams(TokensParams.of(problem.tokens), table, tensor(problem.seq_lens), problem.slots.address)
    program.launch(CACHE_SLOTS_KERNEL, program.warps_for(problem.slots.size), find)


def _reference(problem: CacheSlots[Array]) -> None:
    sequence, index = problem.tokens.locate()
    position = (problem.seq_lens - problem.tokens.counts())[sequence] + index
    tokens = np.flatnonzero((position >= 0) & (position < problem.row_slots))
    entry, offset = np.divmod(position[tokens], problem.block_size)
    page = problem.block_table[sequence[tokens], entry].astype(np.int64)
    problem.slots[...] = -1
    problem.slots[tokens] = np.where((page >= 0) & (page < MAX_PAGES), page * problem.block_size + offset, -1)


CACHE_SLOTS = Operation(
    _check,
    _launch,
    _reference,
    _check_indices,
    name="cache_slots",
    index_lists=("block_table", "seq_lens", "cu_seqlens_q"),
    results=("slots",),
    sizes=("num_tokens",),
)
