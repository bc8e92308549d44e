"""The launches of decode: how its keys are partitioned, and how many warps take each head tile of a partition.

A head tile is a set of (token, head) pairs that read the same keys. Where several split-K warps take one, they divide
its keys and reduce their results in shared memory. The thresholds are where both choices took equally long on Hopper.
"""

from __future__ import annotations

from dataclasses import dataclass

from rtc_attn.core.limits import ceil_div
from rtc_attn.core.targets import Chip
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.jit.structs import U32, Divisor, Struct, Tensor, divisor, tensor
from rtc_attn.ops.attention.decode_config import DecodeShape, DecodeSpec, decode_spec
from rtc_attn.ops.attention.params import BatchParams, Output, PagedCache, Scoring, VariantValues, per_query
from rtc_attn.ops.attention.problem import Attention
from rtc_attn.ops.attention.split_kv import (
    MAX_FIXED_SPLITS,
    TOLERATED_IDLE,
    Partials,
    Partitioning,
    Schedule,
    even_partitions,
    launch_combine,
)

SLICE_COST = 2  # in tiles of each warp
BLOCK_SPLIT_COST = 64  # in 256ths of a tile, where the split-K warps are a whole block
ROWS_PER_SPLIT = 4  # with split-K warps, a block may get one split per this many query rows of a head tile
SHORT_ROW_BYTES = 128
UNSPLIT_BYTES = 512 << 10  # what a block reads while a split and the combine would run; half if few blocks work
FEW_BLOCKS = 1 / 8  # of the SMs


@dataclass(frozen=True)
class DecodeParams(Struct):
    head_tiles: U32  # of a partition
    split_k_warps: Divisor  # per head tile
    kv_head_tiles: U32  # head tiles per KV head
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
    batch = BatchParams.of(problem.batch)
    if batch.num_slices == 0:
        return
    q, v = problem.q.values, problem.v.values
    heads, (kv_heads, v_dim) = q.shape[2], v.shape[2:]
    spec = decode_spec(program.chip.target, decode_shape(problem), batch.q_len, problem.has_score_mods)

    chip = program.chip.with_margin(problem.hints.sm_margin)
    head_tiles = kv_heads * spec.kv_head_tiles(batch.q_len)
    schedule, split_k_warps = _choose_schedule(chip, spec, problem, batch, head_tiles)
    decode = DecodeParams(
        head_tiles=head_tiles,
        split_k_warps=divisor(split_k_warps),
        kv_head_tiles=spec.kv_head_tiles(batch.q_len),
        schedule=schedule,
        batch=batch,
        cache=PagedCache.of(problem),
        q=per_query(problem.batch, q),
        q_scale=tensor(problem.q.per_sequence),
        q_token_scale=per_query(problem.batch, problem.q.per_token),
        scoring=Scoring.of(problem),
        partials=Partials.allocate(program, schedule, batch.num_slices, batch.q_len * heads, v_dim),
        output=Output.of(problem),
        variant=VariantValues.of(problem),
    )
    program.launch(spec, schedule.num_partitions * head_tiles * split_k_warps, decode)
    launch_combine(program, batch, schedule, decode.partials, decode.output, problem.batch_invariant)


def decode_shape(problem: Attention[View]) -> DecodeShape:
    q, v = problem.q.values, problem.v.values
    _, block_size, kv_heads, v_dim = v.shape
    paging = block_size if problem.block_table else 0
    variant = problem.variant.code if problem.variant else None
    return DecodeShape(q.dtype, v.dtype, q.shape[3], v_dim, paging, q.shape[2] // kv_heads, variant)


def _choose_schedule(
    chip: Chip, spec: DecodeSpec, problem: Attention[View], batch: BatchParams, head_tiles: int
) -> tuple[Schedule, int]:
    """With the number of split-K warps."""
    if splits := MAX_FIXED_SPLITS if problem.batch_invariant else problem.hints.num_splits:
        return Schedule.fixed(batch, splits), 1
    if warps := _split_k_if_unsplit(chip, spec, head_tiles, batch):
        return Schedule.fixed(batch, 1), warps
    schedule = decode_partitioning(chip, spec, head_tiles, batch.num_slices).schedule(batch, problem.plan)
    return schedule, _split_k_if_balanced(chip, spec, head_tiles, batch.num_slices)


def decode_partitioning(chip: Chip, spec: DecodeSpec, head_tiles: int, num_slices: int) -> Partitioning:
    """As many partitions as fill the chip once, with one block per SM."""
    most = max(1, chip.num_sms * spec.warps // head_tiles)
    warps = _split_k_if_balanced(chip, spec, head_tiles, num_slices)
    count = even_partitions(most // warps, num_slices, splits_evenly=warps > 1)
    split_cost = BLOCK_SPLIT_COST * warps // spec.warps if warps > 1 else 0
    return Partitioning(count, most, spec.tiles.keys, SLICE_COST * warps, split_cost)


def _split_k_choices(chip: Chip, spec: DecodeSpec, all_head_tiles: int) -> list[int]:
    """The numbers of warps that the chip can give to every head tile of the batch at once, largest first."""
    within_block = [n for n in (4, 2) if n < spec.warps and spec.warps % n == 0 and chip.target.named_barriers]
    return [n for n in (spec.warps, *within_block, 1) if all_head_tiles * n <= chip.num_sms * spec.warps]


def _split_k_if_unsplit(chip: Chip, spec: DecodeSpec, head_tiles: int, batch: BatchParams) -> int | None:
    """None unless the arrays' sizes show that whole slices end sooner than splits and their combine would."""
    all_head_tiles, shape = batch.num_slices * head_tiles, spec.shape
    if not (choices := _split_k_choices(chip, spec, all_head_tiles)):
        return None
    slice_bytes = batch.longest_slice * (shape.head_dim + shape.v_dim) * shape.kv_dtype.itemsize
    limit = UNSPLIT_BYTES // (2 if all_head_tiles < int(chip.num_sms * FEW_BLOCKS) else 1)
    warps, slices_per_sm = choices[0], spec.warps // choices[0]
    # Where half a block cannot synchronise alone, two whole blocks run one after the other.
    if warps == 1 and ceil_div(all_head_tiles, chip.num_sms) == 2:
        warps, slices_per_sm = spec.warps, 2
    return warps if slices_per_sm * slice_bytes <= limit else None


def _split_k_if_balanced(chip: Chip, spec: DecodeSpec, head_tiles: int, num_slices: int) -> int:
    """Split-K warps save partial results, which pays for few slices or many rows. But short cache rows stream more
    slowly unless one block reads those of neighbouring heads."""
    if num_slices * head_tiles > chip.num_sms * spec.query_rows / ROWS_PER_SPLIT:
        return 1
    has_short_rows = spec.shape.head_dim * spec.shape.kv_dtype.itemsize <= SHORT_ROW_BYTES and head_tiles > 1

    def suits(warps: int) -> bool:
        groups = chip.num_sms * spec.warps // warps
        return groups % head_tiles <= groups * TOLERATED_IDLE and not (has_short_rows and warps == spec.warps)

    return next(filter(suits, _split_k_choices(chip, spec, num_slices * head_tiles)), 1)
