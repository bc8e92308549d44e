"""How a decode call is cut into shares, and whether a warp or a whole block takes each column of one.

The thresholds are where the two sides took equally long on an H100.
"""

from __future__ import annotations

from typing import NamedTuple

from rtc_attn.launch import params
from rtc_attn.launch.program import Chip
from rtc_attn.launch.schedule import (
    MAX_FIXED_SPLITS,
    TOLERATED_IDLE,
    balanced_schedule,
    even_parts,
    fixed_schedule,
    longest_task,
)
from rtc_attn.launch.specs import DecodeSpec
from rtc_attn.launch.tiles import ceil_div
from rtc_attn.problems import Attention, Shares
from rtc_attn.views import View

TASK_COST = 2  # in tiles of each warp
JOINED_CUT_COST = 64  # in 256ths of a tile
ROWS_A_JOINED_PIECE = 4  # a block may get one piece for this many query rows of a column
SHORT_ROW_BYTES = 128
UNCUT_BYTES = 512 << 10  # that a block reads in the time that a cut and its merge take; half if few blocks have work
FEW_BLOCKS = 1 / 8  # of the processors


class Division(NamedTuple):
    schedule: params.Schedule
    joins_warps: bool


def _joins_warps(chip: Chip, spec: DecodeSpec, columns: int, tasks: int) -> bool:
    """Joining saves partial results, and pays for few tasks or many rows. But short rows of a cache stream slower
    unless one block reads those of neighbouring heads."""
    has_short_rows = spec.shape.head_dim * spec.shape.kv_dtype.itemsize <= SHORT_ROW_BYTES and columns > 1
    fills_chip = chip.processors % columns <= chip.processors * TOLERATED_IDLE
    return (
        tasks * columns <= chip.processors * spec.query_rows / ROWS_A_JOINED_PIECE and fills_chip and not has_short_rows
    )


def _is_short(chip: Chip, spec: DecodeSpec, columns: int, batch: params.Batch) -> bool:
    """Whether the arrays' sizes show that a block for each task and column ends before a merge would."""
    blocks, shape = batch.tasks * columns, spec.shape
    waves = ceil_div(blocks, chip.processors)
    processor_bytes = waves * longest_task(batch) * (shape.head_dim + shape.v_dim) * shape.kv_dtype.itemsize
    return waves <= 2 and processor_bytes <= UNCUT_BYTES // (2 if blocks < int(chip.processors * FEW_BLOCKS) else 1)


def shares_for(chip: Chip, spec: DecodeSpec, columns: int, tasks: int) -> Shares:
    """As many as fill the chip once, with one block a processor."""
    room = max(1, chip.processors * spec.warps // columns)
    if not _joins_warps(chip, spec, columns, tasks):
        return Shares(even_parts(room, tasks, cuts_evenly=False), room, spec.tiles.keys, TASK_COST)
    parts = even_parts(chip.processors // columns, tasks, cuts_evenly=True)
    return Shares(parts, room, spec.tiles.keys, TASK_COST * spec.warps, JOINED_CUT_COST)


def divide(chip: Chip, spec: DecodeSpec, problem: Attention[View], batch: params.Batch, columns: int) -> Division:
    if splits := MAX_FIXED_SPLITS if problem.batch_invariant else problem.hints.num_splits:
        return Division(fixed_schedule(batch, splits), joins_warps=False)
    if _is_short(chip, spec, columns, batch):
        return Division(fixed_schedule(batch, 1), joins_warps=True)
    schedule = balanced_schedule(batch, shares_for(chip, spec, columns, batch.tasks), problem.plan)
    return Division(schedule, _joins_warps(chip, spec, columns, batch.tasks))
