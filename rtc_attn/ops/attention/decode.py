"""The launches of decode."""

from __future__ import annotations

from dataclasses import replace

from rtc_attn.core.views import View
from rtc_attn.jit.program import Chip, Program
from rtc_attn.jit.spec import DecodeSpec, HeadShape
from rtc_attn.launch import operands
from rtc_attn.launch.decode_schedule import divide
from rtc_attn.ops.attention import params
from rtc_attn.ops.attention import problem as problems
from rtc_attn.ops.attention.decode_config import ceil_div, choose_query_rows
from rtc_attn.ops.attention.params import tensor
from rtc_attn.ops.attention.split_kv import (
    launch_merge,
    partials_for,
)


def head_shape(problem: problems.Attention[View]) -> HeadShape:
    q, v = problem.q.values, problem.v.values
    _, block_size, kv_heads, v_dim = v.shape
    paging = block_size if problem.block_table else 0
    variant = problem.variant.code if problem.variant else None
    return HeadShape(q.dtype, v.dtype, q.shape[3], v_dim, paging, q.shape[2] // kv_heads, variant)


def decode_spec(chip: Chip, shape: HeadShape, q_len: int, extras: bool = False) -> DecodeSpec:
    rows = choose_query_rows(chip.target, shape.head_dim, shape.v_dim, q_len * shape.gqa_ratio)
    return DecodeSpec(chip.target, shape, rows, extras)


def row_tiles(spec: DecodeSpec, q_len: int) -> int:
    return ceil_div(q_len * spec.shape.gqa_ratio, spec.query_rows)


def launch_decode(program: Program, problem: problems.Attention[View]) -> None:
    batch = operands.batch_of(problem.batch)
    if batch.tasks == 0:
        return
    q, v = problem.q.values, problem.v.values
    heads, (kv_heads, v_dim) = q.shape[2], v.shape[2:]
    spec = decode_spec(program.chip, head_shape(problem), batch.q_len, operands.has_extras(problem))

    chip = replace(program.chip, processors=program.processors(problem.hints))
    columns = kv_heads * row_tiles(spec, batch.q_len)
    schedule, crew_size = divide(chip, spec, problem, batch, columns)
    decode = params.DecodeParams(
        columns=columns,
        crew_size=params.divisor(crew_size),
        row_tiles=row_tiles(spec, batch.q_len),
        schedule=schedule,
        batch=batch,
        cache=operands.cache_of(problem),
        q=operands.per_query(problem.batch, q),
        q_scale=tensor(problem.q.per_sequence),
        q_token_scale=operands.per_query(problem.batch, problem.q.per_token),
        scoring=operands.scoring_of(problem),
        partials=partials_for(program, schedule, batch.tasks, batch.q_len * heads, v_dim),
        output=operands.output_of(problem),
        variant=operands.variant_of(problem),
    )
    program.launch(spec, schedule.parts * columns * crew_size, decode)
    launch_merge(program, batch, schedule.parts, decode.partials, decode.output, problem.batch_invariant)
