"""The launches of decode and of its plan."""

from __future__ import annotations

import math
from dataclasses import replace

from rtc_attn import problems
from rtc_attn.dtypes import Dtype
from rtc_attn.launch import operands, params
from rtc_attn.launch.params import tensor
from rtc_attn.launch.program import Chip, Program
from rtc_attn.launch.specs import DecodeSpec, HeadShape
from rtc_attn.launch.tiles import ceil_div, choose_query_rows
from rtc_attn.views import View

MAX_FIXED_SPLITS = 32  # bounds the scratch of batch_invariant and num_splits
INVARIANT_CHANNEL_LANES = 8
MERGE_WARPS_PER_PROCESSOR = 8


def head_shape(problem: problems.Attention[View]) -> HeadShape:
    q, v = problem.q.values, problem.v.values
    _, block_size, kv_heads, v_dim = v.shape
    return HeadShape(
        q.dtype, v.dtype, q.shape[3], v_dim, block_size if problem.block_table else 0, q.shape[2] // kv_heads
    )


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
    plan = params.PlanParams(operands.batch_of(problem.batch), problem.cuts.address, cuts - 1, problem.tile_keys)
    program.launch("plan_decode", cuts, plan)


def launch_decode(program: Program, problem: problems.Attention[View]) -> None:
    batch = operands.batch_of(problem.batch)
    if batch.tasks == 0:
        return
    q, v = problem.q.values, problem.v.values
    heads, (kv_heads, v_dim) = q.shape[2], v.shape[2:]
    spec = decode_spec(program.chip, head_shape(problem), batch.q_len, operands.has_extras(problem))

    schedule = _schedule(replace(program.chip, processors=program.processors(problem.hints)), spec, problem, batch)
    is_cut = schedule.splits != 1 and schedule.parts > 1
    rows = batch.q_len * heads
    decode = params.DecodeParams(
        columns=kv_heads * row_tiles(spec, batch.q_len),
        row_tiles=row_tiles(spec, batch.q_len),
        schedule=schedule,
        batch=batch,
        cache=operands.cache_of(problem),
        q=operands.per_query(problem.batch, q),
        q_scale=tensor(problem.q.per_sequence),
        q_token_scale=operands.per_query(problem.batch, problem.q.per_token),
        scoring=operands.scoring_of(problem),
        partials=_partials(program, schedule.parts, batch.tasks, rows, v_dim) if is_cut else params.Partials(),
        output=operands.output_of(problem),
    )
    program.launch(spec, schedule.parts * decode.columns, decode)
    if is_cut:
        _launch_merge(program, decode, problem.batch_invariant)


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
