"""The step of `flash_attn_with_kvcache` that rotates and appends the new keys, ahead of attention."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated, Generic

import numpy as np

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.numerics import Array
from rtc_attn.core.views import A, Address, View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperKernel
from rtc_attn.jit.structs import I32, RUNTIME_SCALAR, U32, Pointer, RuntimeScalar, Struct, Tensor, tensor
from rtc_attn.ops.attention.problem import Attention, Batch
from rtc_attn.ops.kv_cache.layout import PageTable, page_table
from rtc_attn.ops.rope import NO_ROTATION, RotatedCopy, Rotation, count_positions, rotated, rotated_copy
from rtc_attn.ops.varlen import Tokens, TokensParams, count_tokens, flattened, locate_tokens

EXTEND_CACHE_KERNEL = HelperKernel("compat/extend_cache.cu")


@dataclass(frozen=True)
class NewKeys(Generic[A]):
    k: A  # [rows, columns, Hk, D]
    v: A
    tokens: Tokens[A]
    rotation: Rotation[A] | None = None  # of these keys, and of the queries
    starts: A | None = None  # [B]: where the positions of both start, if not at the sequence's length
    queries_advance: bool = True  # or all queries of a sequence have its first position


@dataclass(frozen=True)
class ExtendCache(Generic[A]):
    """What comes before `attention`, whose lengths do not count the new keys yet and whose q is not rotated yet."""

    attention: Attention[A]
    new: NewKeys[A] | None
    length: int | None  # of every sequence, in place of seq_lens. It is the call's late integer

    @property
    def query_tokens(self) -> Tokens[A]:
        batch = self.attention.batch
        return Tokens(batch.sequences, batch.q_rows, batch.q_len, batch.cu_seqlens_q)


@dataclass(frozen=True)
class ExtendCacheParams(Struct):
    copies: Annotated[tuple[RotatedCopy, ...], 3]  # k and v to their caches, and q to scratch
    warps: Annotated[tuple[U32, ...], 3]
    table: PageTable
    cache_rows: Tensor
    cache_row_count: U32
    seq_lens: Tensor
    length: RuntimeScalar  # of every sequence, if seq_lens has no data
    new_lens: Pointer
    starts: Tensor  # of the rotary positions
    queries_advance: I32


def launch_extend_cache(program: Program, problem: ExtendCache[View]) -> Attention[View]:
    """Returns the attention that is left to do."""
    attention, batch, new = problem.attention, problem.attention.batch, problem.new
    if new is None and problem.length is None:
        return attention

    no_tokens = TokensParams(Tensor(), batch.sequences, 0, 0)
    copies = [RotatedCopy(Tensor(), Tensor(), no_tokens, NO_ROTATION, 0, 0, 0, 0, False)] * 3
    q = attention.q.values
    if new:
        copies[0] = rotated_copy(new.k, attention.k.values, new.tokens, new.rotation)
        copies[1] = rotated_copy(new.v, attention.v.values, new.tokens, None)
        if new.rotation:
            q = program.scratch(q.dtype, *q.shape)
            copies[2] = rotated_copy(attention.q.values, q, problem.query_tokens, new.rotation)

    pages, block_size = attention.k.values.shape[:2]
    lengths = program.scratch(Dtype.int32, batch.sequences)
    extend = ExtendCacheParams(
        copies=tuple(copies),
        warps=tuple(program.warps_for(copy.threads) for copy in copies),
        table=page_table(attention.block_table, pages, block_size, batch.max_slots),
        cache_rows=tensor(batch.cache_rows),
        cache_row_count=batch.cache_row_count,
        seq_lens=tensor(batch.seq_lens),
        length=None if problem.length is None else Address(RUNTIME_SCALAR),
        new_lens=lengths.address,
        starts=tensor(new.starts if new else None),
        queries_advance=bool(new and new.queries_advance),
    )
    program.launch(EXTEND_CACHE_KERNEL, sum(extend.warps) + program.warps_for(batch.sequences), extend)
    return replace(attention, batch=replace(batch, seq_lens=lengths), q=replace(attention.q, values=q))


def reference_extend_cache(problem: ExtendCache[Array]) -> Attention[Array]:
    """Returns the attention that is left to do."""
    attention, batch, new = problem.attention, problem.attention.batch, problem.new
    lengths, q = lengths_before(batch, problem.length), attention.q.values
    if new:
        k, starts = new.k, lengths if new.starts is None else new.starts
        if new.rotation:
            k = rotated(k, new.rotation, count_positions(new.tokens, starts))
            q = rotated(q, new.rotation, count_positions(problem.query_tokens, starts, new.queries_advance))
        sequence, index = locate_tokens(new.tokens)
        page, offset = sequence if batch.cache_rows is None else batch.cache_rows[sequence], lengths[sequence] + index
        if attention.block_table is not None:
            entry, offset = np.divmod(offset, attention.k.values.shape[1])
            page = attention.block_table[page, entry]
        for cache, source in ((attention.k, k), (attention.v, new.v)):
            cache.values[page, offset] = flattened(source)[: len(sequence)]
        lengths = lengths + count_tokens(new.tokens)
    return replace(attention, batch=replace(batch, seq_lens=lengths), q=replace(attention.q, values=q))


def lengths_before(batch: Batch[Array], length: int | None) -> Array:
    if batch.seq_lens is not None:
        return batch.seq_lens.astype(np.int64)
    return np.full(batch.sequences, batch.max_slots if length is None else length, np.int64)
