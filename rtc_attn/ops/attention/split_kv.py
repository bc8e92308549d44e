"""Split-KV scheduling for decode and MLA, in the manner of stream-K, and the kernel that combines the splits.

The KV tiles of all slices are concatenated and divided into partitions. A slice that crosses a boundary is split, and
each of its splits leaves a partial result. attention/split_kv.cuh is the device's side of this.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.limits import ceil_div
from rtc_attn.core.symbolic import smaller, untraced
from rtc_attn.core.targets import Chip
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperKernel, HelperSpec
from rtc_attn.jit.structs import I32, U32, Divisor, Pointer, Struct, divisor
from rtc_attn.ops.attention.params import BatchParams, Output
from rtc_attn.ops.attention.problem import Packing

SHORTEST_FIXED_SPLIT = 256  # keys
MAX_FIXED_SPLITS = 32  # bounds the scratch of batch_invariant and num_splits
TOLERATED_IDLE = 1 / 8  # of the chip
IDLE_FOR_EVEN_SPLITS = 1 / 20
INVARIANT_CHANNEL_LANES = 8
COMBINE_WARPS_PER_SM = 8  # a row's channels are divided among warps until there are this many
RESIDENT_COMBINE_WARPS = 24  # per SM. With more rows than that, a warp takes several

# The combine kernel. Records name it, so its name is fixed; a "piece" is a split.
MERGE_PIECES_KERNEL = HelperKernel("attention/merge_pieces.cu")
KERNEL_CONSTANTS = {"kShortestFixedSplit": SHORTEST_FIXED_SPLIT}


class Schedule(Struct):
    plan: Pointer  # the boundaries, if they are known
    num_partitions: I32
    splits: I32  # partitions per slice, or 0 for partitions of equal cost
    slice_cost: U32 = 0  # starting and finishing a slice takes about as long as this many tiles
    split_cost: U32 = 0  # what each partition that splits a slice adds to the whole call, in 256ths of a tile

    @staticmethod
    def fixed(batch: BatchParams, splits: int) -> Schedule:
        """A narrow table only drops splits that would be empty, so it moves no boundary."""
        splits = max(1, smaller(splits, MAX_FIXED_SPLITS, ceil_div(batch.max_slots, SHORTEST_FIXED_SPLIT)))
        return Schedule(None, batch.num_slices * splits, splits)


@dataclass(frozen=True)
class Partitioning:
    """What a call and its plan must agree on, for partitions of equal cost."""

    num_partitions: int
    max_partitions: int  # the most that any batch gets, which sizes a plan
    tile_keys: int
    slice_cost: int
    split_cost: int = 0

    @untraced
    def useful_partitions(self, num_slices: int, tiles: int) -> int:
        """How many get work. It never falls as `tiles` grows."""
        count, cost = max(num_slices, 1), tiles + num_slices * self.slice_cost
        while count < self.num_partitions and count * count * self.split_cost < 256 * cost:
            count *= 2
        return min(count, self.num_partitions, max(tiles, num_slices, 1))

    def schedule(self, batch: BatchParams, plan: View | None) -> Schedule:
        """A plan's slices are whole sequences. Partitions that no lengths could give work are not launched."""
        if plan and not (plan.shape[0] == self.max_partitions + 1 and batch.num_slices == batch.sequences):
            plan = None
        keys = batch.max_slots if plan else batch.longest_slice  # a plan may have been made without the window
        count = self.useful_partitions(batch.num_slices, batch.num_slices * ceil_div(keys, self.tile_keys))
        return Schedule(plan.address if plan else None, count, 0, self.slice_cost, self.split_cost)


@untraced
@functools.lru_cache(4096)
def even_partitions(most: int, num_slices: int, splits_evenly: bool) -> int:
    """A split costs more than a few idle SMs do. So slightly fewer partitions are better if slices of equal length
    then stay whole, or, with `splits_evenly`, if each partition then lies within one slice."""
    counts = range(most, most - int(most * IDLE_FOR_EVEN_SPLITS) - 1, -1)
    return next((n for n in counts if num_slices % n == 0 or (splits_evenly and n % num_slices == 0)), most)


class Partials(Struct):
    split_ranges: Pointer = None  # null if no slice can be split
    open_slices: Pointer = None  # with more slices than partitions: the one that each opens and cannot finish, or -1
    out: Pointer = None
    denominators: Pointer = None
    rows: U32 = 0  # (token, head) pairs of a slice
    width: U32 = 0

    @staticmethod
    def allocate(program: Program, schedule: Schedule, num_slices: int, rows: int, width: int) -> Partials:
        partitions = schedule.num_partitions
        if schedule.splits == 1 or partitions == 1:
            return Partials()
        slots = partitions + smaller(partitions, num_slices)
        return Partials(
            split_ranges=program.scratch(Dtype.int32, num_slices, 4).address,
            open_slices=program.scratch(Dtype.int32, partitions).address if num_slices > partitions else None,
            out=program.scratch(Dtype.fp32, slots, rows, width).address,
            denominators=program.scratch(Dtype.fp32, slots, rows, 2).address,
            rows=rows,
            width=width,
        )


class MergePiecesParams(Struct):
    candidates: I32  # slices that may have been split
    num_partitions: I32
    warps_per_row: U32
    channel_lanes: U32
    row_step: U32  # between the rows of a warp
    q_rows: U32
    q_len: U32
    is_packed: I32
    heads: Divisor
    partials: Partials
    output: Output


@untraced
def _channel_lanes(chip: Chip, rows: int, vec4s: int) -> int:
    wanted = min(rows * vec4s / (chip.num_sms * COMBINE_WARPS_PER_SM), vec4s)
    return min(1 << max(2, math.ceil(math.log2(wanted))), chip.target.warp_size)


def launch_combine(
    program: Program, batch: BatchParams, schedule: Schedule, partials: Partials, output: Output, batch_invariant: bool
) -> None:
    if partials.split_ranges is None:
        program.alternatives.append(HelperSpec(program.chip.target, MERGE_PIECES_KERNEL))
        return
    candidates = smaller(batch.num_slices, schedule.num_partitions)
    vec4s, chip = partials.width // 4, program.chip
    lanes = INVARIANT_CHANNEL_LANES  # their number fixes the order of the sum
    if not batch_invariant:
        lanes = _channel_lanes(chip, candidates * partials.rows, vec4s)
    warps_per_row = ceil_div(vec4s, lanes)
    rows_per_warp = ceil_div(candidates * partials.rows * warps_per_row, chip.num_sms * RESIDENT_COMBINE_WARPS)
    row_step = ceil_div(partials.rows, rows_per_warp)
    merge = MergePiecesParams(
        candidates=candidates,
        num_partitions=schedule.num_partitions,
        warps_per_row=warps_per_row,
        channel_lanes=lanes,
        row_step=row_step,
        q_rows=batch.q_rows,
        q_len=batch.q_len,
        is_packed=batch.packing is not Packing.batched,
        heads=divisor(output.heads),
        partials=partials,
        output=output,
    )
    program.launch(MERGE_PIECES_KERNEL, candidates * row_step * warps_per_row, merge)
