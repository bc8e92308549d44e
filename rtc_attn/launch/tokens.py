"""The launches that prepare new tokens: their rotation, their cache slots, and both with the append in one."""

from __future__ import annotations

from dataclasses import replace

from rtc_attn.core.dtypes import HALVES, Dtype
from rtc_attn.core.views import Address, View
from rtc_attn.jit.program import Program
from rtc_attn.launch import row_params
from rtc_attn.launch.row_params import LATE, SHARE_HEADS, RotatedCopy
from rtc_attn.ops.attention import problem as problems
from rtc_attn.ops.attention.decode_config import ceil_div, round_up
from rtc_attn.ops.attention.params import Tensor, page_table, tensor
from rtc_attn.ops.attention.problem import MAX_PAGES

MAX_THREADS = 2**31  # the kernels number them in 32 bits
_NO_ROTATION = row_params.Rotation(Tensor(), Tensor(), 0, 0, False, 0)


def _warps(program: Program, threads: int) -> int:
    return ceil_div(threads, program.chip.target.lanes)


def tokens_params(tokens: problems.Tokens[View]) -> row_params.Tokens:
    return row_params.Tokens(tensor(tokens.cu_seqlens), tokens.sequences, tokens.rows, tokens.columns)


def _rotation(rotation: problems.Rotation[View]) -> row_params.Rotation:
    positions, pairs = rotation.cos.shape
    half = round_up(pairs, 2) if rotation.interleaved else pairs
    return row_params.Rotation(tensor(rotation.cos), tensor(rotation.sin), positions, pairs, rotation.interleaved, half)


def _copy(
    source: View, result: View, tokens: problems.Tokens[View], rotation: problems.Rotation[View] | None
) -> RotatedCopy:
    rows, columns, heads, width = source.shape
    turn = _rotation(rotation) if rotation else _NO_ROTATION
    octets = ceil_div(turn.half, 4) + ceil_div(width - 2 * turn.pairs, 8)
    threads = rows * columns * ceil_div(heads, SHARE_HEADS) * octets
    if threads > MAX_THREADS:
        raise ValueError(f"{source.name} is too large: it would need {threads} threads, and the limit is {MAX_THREADS}")
    has_whole_quads = source.dtype in HALVES and width % 8 == 0 and turn.pairs % 4 == 0
    is_dense = has_whole_quads and source.has_vector_rows and result.has_vector_rows
    return RotatedCopy(
        tensor(source), tensor(result), tokens_params(tokens), turn, heads, width, octets, threads, is_dense
    )


def launch_apply_rope(program: Program, problem: problems.ApplyRope[View]) -> None:
    copy = _copy(problem.x, problem.out, problem.tokens, problem.rotation)
    rope = row_params.ApplyRopeParams(copy, tensor(problem.positions), tensor(problem.starts))
    program.launch("apply_rope", _warps(program, copy.threads), rope)


def launch_cache_slots(program: Program, problem: problems.CacheSlots[View]) -> None:
    table = page_table(problem.block_table, MAX_PAGES, problem.block_size, problem.row_slots)
    find = row_params.CacheSlotsParams(
        tokens_params(problem.tokens), table, tensor(problem.seq_lens), problem.slots.address
    )
    program.launch("cache_slots", _warps(program, problem.slots.size), find)


def launch_extend_cache(program: Program, problem: problems.ExtendCache[View]) -> problems.Attention[View]:
    """Returns the attention that is left to do."""
    attention, batch, new = problem.attention, problem.attention.batch, problem.new
    if new is None and problem.length is None:
        return attention

    no_tokens = row_params.Tokens(Tensor(), batch.sequences, 0, 0)
    copies = [RotatedCopy(Tensor(), Tensor(), no_tokens, _NO_ROTATION, 0, 0, 0, 0, False)] * 3
    q = attention.q.values
    if new:
        copies[0] = _copy(new.k, attention.k.values, new.tokens, new.rotation)
        copies[1] = _copy(new.v, attention.v.values, new.tokens, None)
        if new.rotation:
            q = program.scratch(q.dtype, *q.shape)
            copies[2] = _copy(attention.q.values, q, problem.query_tokens, new.rotation)

    pages, block_size = attention.k.values.shape[:2]
    lengths = program.scratch(Dtype.int32, batch.sequences)
    extend = row_params.ExtendCacheParams(
        copies=tuple(copies),
        warps=tuple(_warps(program, copy.threads) for copy in copies),
        table=page_table(attention.block_table, pages, block_size, batch.max_slots),
        cache_rows=tensor(batch.cache_rows),
        cache_row_count=batch.cache_row_count,
        seq_lens=tensor(batch.seq_lens),
        length=None if problem.length is None else Address(LATE),
        new_lens=lengths.address,
        starts=tensor(new.starts if new else None),
        queries_advance=bool(new and new.queries_advance),
    )
    program.launch("extend_cache", sum(extend.warps) + _warps(program, batch.sequences), extend)
    return replace(attention, batch=replace(batch, seq_lens=lengths), q=replace(attention.q, values=q))
