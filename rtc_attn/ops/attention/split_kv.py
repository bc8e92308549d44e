"""What the decode kernels share: how their keys are cut (attention/schedule.cuh), and the merge of the pieces."""

from __future__ import annotations

import math
from dataclasses import replace

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperSpec
from rtc_attn.launch import operands
from rtc_attn.ops.attention import params
from rtc_attn.ops.attention import problem as problems
from rtc_attn.ops.attention.decode_config import ceil_div

MAX_FIXED_SPLITS = 32  # bounds the scratch of batch_invariant and num_splits
TOLERATED_IDLE = 1 / 8  # of the chip
IDLE_FOR_EVEN_CUTS = 1 / 20
INVARIANT_CHANNEL_LANES = 8
MERGE_WARPS_PER_PROCESSOR = 8  # a row's channels are sliced until there are this many
RESIDENT_MERGE_WARPS = 24  # a processor; with more rows than that, a warp takes several


def launch_plan(program: Program, problem: problems.PlanDecode[View]) -> None:
    shares = problem.shares
    schedule = _equal_costs(shares, problem.cuts)
    plan = params.PlanParams(operands.batch_of(problem.batch), schedule, shares.room, shares.tile_keys)
    program.launch("plan_decode", shares.room + 1, plan)


def longest_task(batch: params.Batch) -> int:
    """The most keys that the sizes of the arrays and the window allow."""
    return min(batch.max_slots, batch.max_keys, batch.window_left + batch.q_len)


def even_parts(most: int, tasks: int, *, cuts_evenly: bool) -> int:
    """A piece costs more than a few idle processors do. So a slightly lower count is better if it leaves tasks of equal
    length whole, or with `cuts_evenly` gives each part a piece of only one."""
    counts = range(most, most - int(most * IDLE_FOR_EVEN_CUTS) - 1, -1)
    return next((n for n in counts if tasks % n == 0 or (cuts_evenly and n % tasks == 0)), most)


def fixed_schedule(batch: params.Batch, splits: int) -> params.Schedule:
    """A narrow table only drops splits that would be empty, so it does not move any cut."""
    splits = max(1, min(splits, MAX_FIXED_SPLITS, ceil_div(batch.max_slots, params.SHORTEST_FIXED_PIECE)))
    return params.Schedule(None, batch.tasks * splits, splits)


def balanced_schedule(batch: params.Batch, shares: problems.Shares, plan: View | None) -> params.Schedule:
    """A plan's tasks are whole sequences. Parts that no lengths could give work are not launched."""
    fits = plan is not None and plan.shape[0] == shares.room + 1 and batch.tasks == batch.sequences
    keys = batch.max_slots if fits else longest_task(batch)  # a plan may have been made without the window
    parts = shares.useful_parts(batch.tasks, batch.tasks * ceil_div(keys, shares.tile_keys))
    return _equal_costs(replace(shares, parts=parts), plan if fits else None)


def _equal_costs(shares: problems.Shares, plan: View | None) -> params.Schedule:
    return params.Schedule(plan.address if plan else None, shares.parts, 0, shares.task_cost, shares.cut_cost)


def partials_for(program: Program, schedule: params.Schedule, tasks: int, rows: int, width: int) -> params.Partials:
    if schedule.splits == 1 or schedule.parts == 1:
        return params.Partials()
    slots = schedule.parts + min(schedule.parts, tasks)
    return params.Partials(
        spans=program.scratch(Dtype.int32, tasks, 4).address,
        open_tasks=program.scratch(Dtype.int32, schedule.parts).address if tasks > schedule.parts else None,
        out=program.scratch(Dtype.fp32, slots, rows, width).address,
        denominators=program.scratch(Dtype.fp32, slots, rows, 2).address,
        rows=rows,
        width=width,
    )


def launch_merge(
    program: Program,
    batch: params.Batch,
    parts: int,
    partials: params.Partials,
    output: params.Output,
    batch_invariant: bool,
) -> None:
    if partials.spans is None:
        program.alternatives.append(HelperSpec(program.chip.target, "merge_pieces"))
        return
    candidates, quads, processors = min(batch.tasks, parts), partials.width // 4, program.chip.processors
    lanes = INVARIANT_CHANNEL_LANES  # the slice fixes the order of the sum
    if not batch_invariant:
        wanted = candidates * partials.rows * quads / (processors * MERGE_WARPS_PER_PROCESSOR)
        lanes = min(2 ** max(2, math.ceil(math.log2(min(wanted, quads)))), program.chip.target.lanes)
    slices = ceil_div(quads, lanes)
    rows_a_warp = ceil_div(candidates * partials.rows * slices, processors * RESIDENT_MERGE_WARPS)
    row_step = ceil_div(partials.rows, rows_a_warp)
    merge = params.MergePiecesParams(
        candidates=candidates,
        parts=parts,
        slices=slices,
        channel_lanes=lanes,
        row_step=row_step,
        q_rows=batch.q_rows,
        q_len=batch.q_len,
        is_packed=batch.packing is not problems.Packing.batched,
        heads=params.divisor(output.heads),
        partials=partials,
        output=output,
    )
    program.launch("merge_pieces", candidates * row_step * slices, merge)
