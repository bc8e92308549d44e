"""The launches of paged decode and of its plan."""

from __future__ import annotations

import math

from rtc_attn import problems
from rtc_attn.dtypes import FP8, HALVES, Dtype
from rtc_attn.launch import params
from rtc_attn.launch.params import tensor
from rtc_attn.launch.program import Chip, Program
from rtc_attn.launch.rows import copied
from rtc_attn.launch.specs import DecodeSpec, HeadShape
from rtc_attn.launch.tiles import ceil_div, choose_query_rows
from rtc_attn.views import View

MAX_FIXED_SPLITS = 32  # bounds the scratch of batch_invariant and num_splits
INVARIANT_CHANNEL_LANES = 8
MERGE_WARPS_PER_PROCESSOR = 8


def decode_spec(chip: Chip, shape: HeadShape, q_len: int, extras: bool = False) -> DecodeSpec:
    rows = choose_query_rows(chip.target, shape.head_dim, shape.v_dim, q_len * shape.gqa_ratio)
    return DecodeSpec(chip.target, shape, rows, extras)


def row_tiles(spec: DecodeSpec, q_len: int) -> int:
    return ceil_div(q_len * spec.shape.gqa_ratio, spec.query_rows)


def balanced_parts(chip: Chip, spec: DecodeSpec, kv_heads: int, q_len: int) -> int:
    """As many shares as fill the chip once, with one block a processor."""
    return max(1, chip.processors * spec.warps // (kv_heads * row_tiles(spec, q_len)))


def launch_plan(program: Program, problem: problems.PlanDecode[View]) -> None:
    cuts = problem.cuts.shape[0]
    plan = params.PlanParams(_batch(problem.batch), problem.cuts.address, cuts - 1, problem.tile_keys)
    program.launch("plan_decode", cuts, plan)


def launch_decode(program: Program, problem: problems.Attention[View]) -> None:
    k, v = problem.k, problem.v
    _check_cache(k.values)
    _check_cache(v.values)
    batch = _batch(problem.batch)
    if problem.out.size == 0 or batch.tasks == 0:
        return

    q = _readable_queries(program, problem.q.values, k.values.dtype)
    _, q_len, heads, head_dim = q.shape
    pages, block_size, kv_heads, v_dim = v.values.shape
    extras = (problem.alibi_slopes, problem.bias, problem.tree_mask, k.per_token, v.per_token)
    shape = HeadShape(q.dtype, k.values.dtype, head_dim, v_dim, block_size, heads // kv_heads)
    spec = decode_spec(program.chip, shape, q_len, problem.softcap > 0 or any(x is not None for x in extras))

    schedule = _schedule(program.chip, spec, problem, batch)
    is_cut = schedule.splits != 1 and schedule.parts > 1
    partials = _partials(program, schedule.parts, batch.tasks, q_len * heads, v_dim) if is_cut else params.Partials()
    sinks, slopes = (_widened(program, x) for x in (problem.sinks, problem.alibi_slopes))
    output = params.Output(
        tensor(problem.out), tensor(problem.lse), tensor(sinks), tensor(problem.out_scale), heads, v_dim
    )
    decode = params.DecodeParams(
        columns=kv_heads * row_tiles(spec, q_len),
        row_tiles=row_tiles(spec, q_len),
        schedule=schedule,
        batch=batch,
        cache=params.PagedCache(
            table=tensor(problem.block_table),
            k=tensor(k.values),
            v=tensor(v.values),
            pages=min(pages, 2**31),
            k_scale=tensor(k.per_sequence),
            v_scale=tensor(v.per_sequence),
            k_token_scale=tensor(k.per_token),
            v_token_scale=tensor(v.per_token),
        ),
        q=tensor(q),
        q_scale=tensor(problem.q.per_sequence),
        q_token_scale=tensor(problem.q.per_token),
        scoring=params.Scoring(
            scale=problem.scale,
            softcap=problem.softcap,
            inverse_softcap=problem.softcap and 1 / problem.softcap,
            slopes=tensor(slopes),
            bias=tensor(problem.bias),
            tree_mask=tensor(problem.tree_mask),
        ),
        partials=partials,
        output=output,
    )
    program.launch(spec, schedule.parts * decode.columns, decode)
    if is_cut:
        _launch_merge(program, decode, problem.batch_invariant)


def _check_cache(values: View) -> None:
    if not values.has_vector_rows:
        raise ValueError(
            f"{values.name} starts {values.misalignment} bytes past a multiple of 16 and has byte strides "
            f"{values.strides} for (page, token, head, channel); a cache is never copied, so it needs a dense last "
            "axis, and its start and other strides must be multiples of 16 bytes"
        )


def _readable_queries(program: Program, q: View, kv_dtype: Dtype) -> View:
    """q itself, or a copy if it is 8-bit or cannot be read 16 bytes at a time."""
    if q.dtype not in HALVES:
        return copied(program, q, kv_dtype if kv_dtype in HALVES else Dtype.bf16)
    return q if q.has_vector_rows else copied(program, q, q.dtype)


def _widened(program: Program, per_head: View | None) -> View | None:
    return copied(program, per_head, Dtype.fp32) if per_head is not None and per_head.dtype in FP8 else per_head


def _batch(batch: problems.Batch[View]) -> params.Batch:
    sequences = batch.sequences
    return params.Batch(
        seq_lens=tensor(batch.seq_lens),
        kv_starts=tensor(batch.kv_starts),
        cu_seqlens_q=tensor(batch.cu_seqlens_q),
        packing=batch.packing,
        tasks=batch.q_rows if batch.packing is problems.Packing.tokens else sequences,
        sequences=sequences,
        q_rows=batch.q_rows,
        q_len=batch.q_len,
        window_left=batch.window[0],
        window_right=batch.window[1],
        chunk=batch.chunk,
        max_slots=batch.max_slots,
        max_keys=batch.max_keys,
    )


def _schedule(chip: Chip, spec: DecodeSpec, problem: problems.Attention[View], batch: params.Batch) -> params.Schedule:
    wanted = MAX_FIXED_SPLITS if problem.batch_invariant else min(problem.hints.num_splits, MAX_FIXED_SPLITS)
    if wanted:
        # A narrow table only drops splits that would be empty, so it does not move any cut.
        splits = max(1, min(wanted, ceil_div(batch.max_slots, params.SHORTEST_FIXED_PIECE)))
        return params.Schedule(None, batch.tasks * splits, splits)
    parts = balanced_parts(chip, spec, problem.k.values.shape[2], batch.q_len)
    plan = problem.plan  # its tasks are whole sequences
    if plan is None or plan.shape[0] != parts + 1 or batch.tasks != batch.sequences:
        return params.Schedule(None, parts, 0)
    return params.Schedule(plan.address, parts, 0)


def _partials(program: Program, parts: int, tasks: int, rows: int, width: int) -> params.Partials:
    slots = parts + min(parts, tasks)
    return params.Partials(
        spans=program.scratch(Dtype.int32, tasks, 4).address,
        out=program.scratch(Dtype.fp32, slots, rows, width).address,
        lse=program.scratch(Dtype.fp32, slots, rows).address,
        rows=rows,
        width=width,
    )


def _launch_merge(program: Program, decode: params.DecodeParams, batch_invariant: bool) -> None:
    rows, quads = decode.batch.tasks * decode.partials.rows, decode.partials.width // 4
    lanes = INVARIANT_CHANNEL_LANES  # the slice fixes the order of the sum
    if not batch_invariant:
        wanted = rows * quads / (program.chip.processors * MERGE_WARPS_PER_PROCESSOR)
        lanes = min(2 ** max(1, math.ceil(math.log2(min(wanted, quads)))), program.chip.target.lanes)
    slices = ceil_div(quads, lanes)
    merge = params.MergePiecesParams(
        decode.batch.tasks, decode.schedule.parts, slices, lanes, decode.partials, decode.output
    )
    program.launch("merge_pieces", rows * slices, merge)
