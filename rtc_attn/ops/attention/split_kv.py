"""What the decode kernels share: how their keys are cut (attention/schedule.cuh), and the merge of the pieces."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.limits import ceil_div
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperKernel, HelperSpec
from rtc_attn.jit.structs import I32, U32, Divisor, Pointer, Struct, divisor
from rtc_attn.ops.attention.params import BatchParams, Output
from rtc_attn.ops.attention.problem import Packing

SHORTEST_FIXED_PIECE = 256  # keys
MAX_FIXED_SPLITS = 32  # bounds the scratch of batch_invariant and num_splits
TOLERATED_IDLE = 1 / 8  # of the chip
IDLE_FOR_EVEN_CUTS = 1 / 20
INVARIANT_CHANNEL_LANES = 8
MERGE_WARPS_PER_SM = 8  # a row's channels are sliced until there are this many
RESIDENT_MERGE_WARPS = 24  # a processor; with more rows than that, a warp takes several

KERNEL_CONSTANTS = {"kShortestFixedPiece": SHORTEST_FIXED_PIECE}


MERGE_PIECES_KERNEL = HelperKernel("attention/merge_pieces.cu")


@dataclass(frozen=True)
class Shares:
    """What a call and its plan must agree on. attention/schedule.cuh explains the terms."""

    parts: int
    room: int  # the most parts that any batch gets, which sizes a plan
    tile_keys: int
    task_cost: int
    cut_cost: int = 0

    def useful_parts(self, tasks: int, tiles: int) -> int:
        """How many get work. It never falls as `tiles` grows."""
        parts = max(tasks, 1)
        while parts < self.parts and parts**2 * self.cut_cost < 256 * (tiles + tasks * self.task_cost):
            parts *= 2
        return min(parts, self.parts, max(tiles, tasks, 1))


@dataclass(frozen=True)
class Schedule(Struct):
    plan: Pointer  # the cuts, if they are known
    parts: I32
    splits: I32  # parts a task, or 0 for shares of equal cost
    task_cost: U32 = 0  # starting and finishing a task takes about as long as this many tiles
    cut_cost: U32 = 0  # what each part that cuts a task adds to the whole call, in 256ths of a tile


@dataclass(frozen=True)
class Partials(Struct):
    spans: Pointer = None  # none if no task can be cut
    open_tasks: Pointer = None  # with more tasks than parts: the one that each part opens and cannot finish, or -1
    out: Pointer = None
    denominators: Pointer = None
    rows: U32 = 0  # (token, head) pairs of a task
    width: U32 = 0


@dataclass(frozen=True)
class MergePiecesParams(Struct):
    candidates: I32  # tasks that may have been cut
    parts: I32
    slices: U32  # warps a row
    channel_lanes: U32
    row_step: U32  # between the rows of a warp
    q_rows: U32
    q_len: U32
    is_packed: I32
    heads: Divisor
    partials: Partials
    output: Output


def longest_task(batch: BatchParams) -> int:
    """The most keys that the sizes of the arrays and the window allow."""
    return min(batch.max_slots, batch.max_keys, batch.window_left + batch.q_len)


def even_parts(most: int, tasks: int, *, cuts_evenly: bool) -> int:
    """A piece costs more than a few idle num_sms do. So a slightly lower count is better if it leaves tasks of equal
    length whole, or with `cuts_evenly` gives each part a piece of only one."""
    counts = range(most, most - int(most * IDLE_FOR_EVEN_CUTS) - 1, -1)
    return next((n for n in counts if tasks % n == 0 or (cuts_evenly and n % tasks == 0)), most)


def fixed_schedule(batch: BatchParams, splits: int) -> Schedule:
    """A narrow table only drops splits that would be empty, so it does not move any cut."""
    splits = max(1, min(splits, MAX_FIXED_SPLITS, ceil_div(batch.max_slots, SHORTEST_FIXED_PIECE)))
    return Schedule(None, batch.tasks * splits, splits)


def balanced_schedule(batch: BatchParams, shares: Shares, plan: View | None) -> Schedule:
    """A plan's tasks are whole sequences. Parts that no lengths could give work are not launched."""
    fits = plan is not None and plan.shape[0] == shares.room + 1 and batch.tasks == batch.sequences
    keys = batch.max_slots if fits else longest_task(batch)  # a plan may have been made without the window
    parts = shares.useful_parts(batch.tasks, batch.tasks * ceil_div(keys, shares.tile_keys))
    return equal_cost_schedule(replace(shares, parts=parts), plan if fits else None)


def equal_cost_schedule(shares: Shares, plan: View | None) -> Schedule:
    return Schedule(plan.address if plan else None, shares.parts, 0, shares.task_cost, shares.cut_cost)


def partials_for(program: Program, schedule: Schedule, tasks: int, rows: int, width: int) -> Partials:
    if schedule.splits == 1 or schedule.parts == 1:
        return Partials()
    slots = schedule.parts + min(schedule.parts, tasks)
    return Partials(
        spans=program.scratch(Dtype.int32, tasks, 4).address,
        open_tasks=program.scratch(Dtype.int32, schedule.parts).address if tasks > schedule.parts else None,
        out=program.scratch(Dtype.fp32, slots, rows, width).address,
        denominators=program.scratch(Dtype.fp32, slots, rows, 2).address,
        rows=rows,
        width=width,
    )


def launch_merge(
    program: Program,
    batch: BatchParams,
    parts: int,
    partials: Partials,
    output: Output,
    batch_invariant: bool,
) -> None:
    if partials.spans is None:
        program.alternatives.append(HelperSpec(program.chip.target, MERGE_PIECES_KERNEL))
        return
    candidates, quads, num_sms = min(batch.tasks, parts), partials.width // 4, program.chip.num_sms
    lanes = INVARIANT_CHANNEL_LANES  # the slice fixes the order of the sum
    if not batch_invariant:
        wanted = candidates * partials.rows * quads / (num_sms * MERGE_WARPS_PER_SM)
        lanes = min(2 ** max(2, math.ceil(math.log2(min(wanted, quads)))), program.chip.target.warp_size)
    slices = ceil_div(quads, lanes)
    rows_a_warp = ceil_div(candidates * partials.rows * slices, num_sms * RESIDENT_MERGE_WARPS)
    row_step = ceil_div(partials.rows, rows_a_warp)
    merge = MergePiecesParams(
        candidates=candidates,
        parts=parts,
        slices=slices,
        channel_lanes=lanes,
        row_step=row_step,
        q_rows=batch.q_rows,
        q_len=batch.q_len,
        is_packed=batch.packing is not Packing.batched,
        heads=divisor(output.heads),
        partials=partials,
        output=output,
    )
    program.launch(MERGE_PIECES_KERNEL, candidates * row_step * slices, merge)
