"""How a decode call is cut into shares, and how many warps take each column of one, as a crew.

The thresholds are where the two sides took equally long on Hopper.
"""

from __future__ import annotations

from typing import NamedTuple

from rtc_attn.core.views import View
from rtc_attn.jit.program import Chip
from rtc_attn.jit.spec import DecodeSpec
from rtc_attn.ops.attention import params
from rtc_attn.ops.attention.decode_config import ceil_div
from rtc_attn.ops.attention.problem import Attention, Shares
from rtc_attn.ops.attention.split_kv import (
    MAX_FIXED_SPLITS,
    TOLERATED_IDLE,
    balanced_schedule,
    even_parts,
    fixed_schedule,
    longest_task,
)

TASK_COST = 2  # in tiles of each warp
JOINED_CUT_COST = 64  # in 256ths of a tile, for a crew that is a whole block
ROWS_A_JOINED_PIECE = 4  # a block may get one piece for this many query rows of a column
SHORT_ROW_BYTES = 128
UNCUT_BYTES = 512 << 10  # that a block reads in the time that a cut and its merge take; half if few blocks have work
FEW_BLOCKS = 1 / 8  # of the processors


class Division(NamedTuple):
    schedule: params.Schedule
    crew_size: int


def _crew_sizes(chip: Chip, spec: DecodeSpec, pieces: int) -> list[int]:
    """Those that leave the chip a crew for each piece, largest first. On AMD only a whole block can meet."""
    parts_of_block = [n for n in (4, 2) if n < spec.warps and spec.warps % n == 0 and not chip.target.is_amd]
    return [n for n in (spec.warps, *parts_of_block, 1) if pieces * n <= chip.processors * spec.warps]


def _uncut_crew_size(chip: Chip, spec: DecodeSpec, columns: int, batch: params.Batch) -> int | None:
    """If the arrays' sizes show that a crew for each task and column ends before a merge would."""
    pieces, shape = batch.tasks * columns, spec.shape
    if not (sizes := _crew_sizes(chip, spec, pieces)):
        return None
    task_bytes = longest_task(batch) * (shape.head_dim + shape.v_dim) * shape.kv_dtype.itemsize
    limit = UNCUT_BYTES // (2 if pieces < int(chip.processors * FEW_BLOCKS) else 1)
    size, processor_tasks = sizes[0], spec.warps // sizes[0]
    if size == 1 and ceil_div(pieces, chip.processors) == 2:  # where half a block cannot meet, whole ones take turns
        size, processor_tasks = spec.warps, 2
    return size if processor_tasks * task_bytes <= limit else None


def _balanced_crew_size(chip: Chip, spec: DecodeSpec, columns: int, tasks: int) -> int:
    """Joining saves partial results, and pays for few tasks or many rows. But short rows of a cache stream slower
    unless one block reads those of neighbouring heads."""
    if tasks * columns > chip.processors * spec.query_rows / ROWS_A_JOINED_PIECE:
        return 1
    has_short_rows = spec.shape.head_dim * spec.shape.kv_dtype.itemsize <= SHORT_ROW_BYTES and columns > 1

    def suits(size: int) -> bool:
        crews = chip.processors * spec.warps // size
        return crews % columns <= crews * TOLERATED_IDLE and not (has_short_rows and size == spec.warps)

    return next(filter(suits, _crew_sizes(chip, spec, tasks * columns)), 1)


def shares_for(chip: Chip, spec: DecodeSpec, columns: int, tasks: int) -> Shares:
    """As many as fill the chip once, with one block a processor."""
    room = max(1, chip.processors * spec.warps // columns)
    size = _balanced_crew_size(chip, spec, columns, tasks)
    if size == 1:
        return Shares(even_parts(room, tasks, cuts_evenly=False), room, spec.tiles.keys, TASK_COST)
    parts = even_parts(room // size, tasks, cuts_evenly=True)
    return Shares(parts, room, spec.tiles.keys, TASK_COST * size, JOINED_CUT_COST * size // spec.warps)


def divide(chip: Chip, spec: DecodeSpec, problem: Attention[View], batch: params.Batch, columns: int) -> Division:
    if splits := MAX_FIXED_SPLITS if problem.batch_invariant else problem.hints.num_splits:
        return Division(fixed_schedule(batch, splits), 1)
    if size := _uncut_crew_size(chip, spec, columns, batch):
        return Division(fixed_schedule(batch, 1), size)
    schedule = balanced_schedule(batch, shares_for(chip, spec, columns, batch.tasks), problem.plan)
    return Division(schedule, _balanced_crew_size(chip, spec, columns, batch.tasks))
