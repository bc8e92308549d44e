"""The launches of decode: how its keys are partitioned, and how many warps take each head tile of a partition.

The thresholds are where the two sides took equally long on Hopper.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from rtc_attn.core.limits import ceil_div
from rtc_attn.core.targets import Chip
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.jit.structs import U32, Divisor, Struct, Tensor, divisor, tensor
from rtc_attn.ops.attention.decode_config import DecodeShape, DecodeSpec, decode_spec
from rtc_attn.ops.attention.params import (
    BatchParams,
    Output,
    PagedCache,
    Scoring,
    VariantValues,
    batch_params,
    cache_params,
    has_extras,
    output_params,
    per_query,
    scoring_params,
    variant_params,
)
from rtc_attn.ops.attention.problem import Attention
from rtc_attn.ops.attention.split_kv import (
    MAX_FIXED_SPLITS,
    TOLERATED_IDLE,
    Partials,
    Schedule,
    Shares,
    balanced_schedule,
    even_parts,
    fixed_schedule,
    launch_merge,
    longest_task,
    partials_for,
)

TASK_COST = 2  # in tiles of each warp
JOINED_CUT_COST = 64  # in 256ths of a tile, for a crew that is a whole block
ROWS_A_JOINED_PIECE = 4  # a block may get one piece for this many query rows of a column
SHORT_ROW_BYTES = 128
UNCUT_BYTES = 512 << 10  # that a block reads in the time that a cut and its merge take; half if few blocks have work
FEW_BLOCKS = 1 / 8  # of the processors


@dataclass(frozen=True)
class DecodeParams(Struct):
    columns: U32  # crews that have the same share of the keys
    crew_size: Divisor  # in warps
    row_tiles: U32  # columns of one KV head
    schedule: Schedule
    batch: BatchParams
    cache: PagedCache
    q: Tensor  # [row, token, head, channel]
    q_scale: Tensor  # [sequence, KV head]
    q_token_scale: Tensor  # [row, token, head]
    scoring: Scoring
    partials: Partials
    output: Output
    variant: VariantValues


def launch_decode(program: Program, problem: Attention[View]) -> None:
    batch = batch_params(problem.batch)
    if batch.tasks == 0:
        return
    q, v = problem.q.values, problem.v.values
    heads, (kv_heads, v_dim) = q.shape[2], v.shape[2:]
    spec = decode_spec(program.chip.target, decode_shape(problem), batch.q_len, has_extras(problem))

    chip = program.chip.with_margin(problem.hints.sm_margin)
    columns = kv_heads * spec.row_tiles(batch.q_len)
    schedule, crew_size = choose_schedule(chip, spec, problem, batch, columns)
    decode = DecodeParams(
        columns=columns,
        crew_size=divisor(crew_size),
        row_tiles=spec.row_tiles(batch.q_len),
        schedule=schedule,
        batch=batch,
        cache=cache_params(problem),
        q=per_query(problem.batch, q),
        q_scale=tensor(problem.q.per_sequence),
        q_token_scale=per_query(problem.batch, problem.q.per_token),
        scoring=scoring_params(problem),
        partials=partials_for(program, schedule, batch.tasks, batch.q_len * heads, v_dim),
        output=output_params(problem),
        variant=variant_params(problem),
    )
    program.launch(spec, schedule.parts * columns * crew_size, decode)
    launch_merge(program, batch, schedule.parts, decode.partials, decode.output, problem.batch_invariant)


def decode_shape(problem: Attention[View]) -> DecodeShape:
    q, v = problem.q.values, problem.v.values
    _, block_size, kv_heads, v_dim = v.shape
    paging = block_size if problem.block_table else 0
    variant = problem.variant.code if problem.variant else None
    return DecodeShape(q.dtype, v.dtype, q.shape[3], v_dim, paging, q.shape[2] // kv_heads, variant)


class Division(NamedTuple):
    schedule: Schedule
    crew_size: int


def _crew_sizes(chip: Chip, spec: DecodeSpec, pieces: int) -> list[int]:
    """Those that leave the chip a crew for each piece, largest first. On AMD only a whole block can meet."""
    parts_of_block = [n for n in (4, 2) if n < spec.warps and spec.warps % n == 0 and chip.target.named_barriers]
    return [n for n in (spec.warps, *parts_of_block, 1) if pieces * n <= chip.num_sms * spec.warps]


def _uncut_crew_size(chip: Chip, spec: DecodeSpec, columns: int, batch: BatchParams) -> int | None:
    """If the arrays' sizes show that a crew for each task and column ends before a merge would."""
    pieces, shape = batch.tasks * columns, spec.shape
    if not (sizes := _crew_sizes(chip, spec, pieces)):
        return None
    task_bytes = longest_task(batch) * (shape.head_dim + shape.v_dim) * shape.kv_dtype.itemsize
    limit = UNCUT_BYTES // (2 if pieces < int(chip.num_sms * FEW_BLOCKS) else 1)
    size, processor_tasks = sizes[0], spec.warps // sizes[0]
    if size == 1 and ceil_div(pieces, chip.num_sms) == 2:  # where half a block cannot meet, whole ones take turns
        size, processor_tasks = spec.warps, 2
    return size if processor_tasks * task_bytes <= limit else None


def _balanced_crew_size(chip: Chip, spec: DecodeSpec, columns: int, tasks: int) -> int:
    """Joining saves partial results, and pays for few tasks or many rows. But short rows of a cache stream slower
    unless one block reads those of neighbouring heads."""
    if tasks * columns > chip.num_sms * spec.query_rows / ROWS_A_JOINED_PIECE:
        return 1
    has_short_rows = spec.shape.head_dim * spec.shape.kv_dtype.itemsize <= SHORT_ROW_BYTES and columns > 1

    def suits(size: int) -> bool:
        crews = chip.num_sms * spec.warps // size
        return crews % columns <= crews * TOLERATED_IDLE and not (has_short_rows and size == spec.warps)

    return next(filter(suits, _crew_sizes(chip, spec, tasks * columns)), 1)


def decode_partitioning(chip: Chip, spec: DecodeSpec, columns: int, tasks: int) -> Shares:
    """As many as fill the chip once, with one block a processor."""
    room = max(1, chip.num_sms * spec.warps // columns)
    size = _balanced_crew_size(chip, spec, columns, tasks)
    if size == 1:
        return Shares(even_parts(room, tasks, cuts_evenly=False), room, spec.tiles.keys, TASK_COST)
    parts = even_parts(room // size, tasks, cuts_evenly=True)
    return Shares(parts, room, spec.tiles.keys, TASK_COST * size, JOINED_CUT_COST * size // spec.warps)


def choose_schedule(
    chip: Chip, spec: DecodeSpec, problem: Attention[View], batch: BatchParams, columns: int
) -> Division:
    if splits := MAX_FIXED_SPLITS if problem.batch_invariant else problem.hints.num_splits:
        return Division(fixed_schedule(batch, splits), 1)
    if size := _uncut_crew_size(chip, spec, columns, batch):
        return Division(fixed_schedule(batch, 1), size)
    schedule = balanced_schedule(batch, decode_partitioning(chip, spec, columns, batch.tasks), problem.plan)
    return Division(schedule, _balanced_crew_size(chip, spec, columns, batch.tasks))
