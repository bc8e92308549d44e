"""The host side of the decode kernel: its specs, how its keys are partitioned, and its launch.

A head tile is a set of (token, head) pairs that read the same keys. Where several split-K warps take one, they divide
its keys and reduce their results in shared memory. The thresholds are where both choices took equally long on Hopper.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from rtc_attn.core import nvfp4
from rtc_attn.core.dtypes import FLOAT16S, Dtype
from rtc_attn.core.limits import MAX_LENGTH, ceil_div, round_up
from rtc_attn.core.nvfp4 import channels_of
from rtc_attn.core.targets import Chip, Target
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.jit.record import RecordLine
from rtc_attn.jit.spec import Spec, label_flags
from rtc_attn.jit.structs import I32, U32, Divisor, Struct, Tensor, divisor, tensor
from rtc_attn.ops.attention.params import BatchParams, Output, PagedKv, Scoring, VariantValues, per_query
from rtc_attn.ops.attention.prefill_config import PrefillShape, PrefillSpec
from rtc_attn.ops.attention.problem import Attention, Packing
from rtc_attn.ops.attention.spec import AttentionSpec, Tiles
from rtc_attn.ops.attention.split_kv import (
    MAX_FIXED_SPLITS,
    TOLERATED_IDLE,
    Partials,
    Partitioning,
    Schedule,
    even_partitions,
    launch_combine,
)
from rtc_attn.ops.attention.variant.code import VariantCode, variant_label

STAGE_BYTES = 8192  # about what a warp asks for at a time
PREFETCHED_TILES = 3  # about what memory can deliver while a small kernel runs
MAX_WARPS = 8
NVFP4_WARPS = 12  # to hide the latency of its conversion. So many fit an SM at 168 registers
TILE_REGISTERS = 128  # of a lane's 256. Addresses, operands and the softmax take the rest
SLICE_COST = 2  # in tiles of each warp
BLOCK_SPLIT_COST = 64  # in 256ths of a tile, where the split-K warps are a whole block
ROWS_PER_SPLIT = 4  # with split-K warps, a block may get one split per this many query rows of a head tile
SHORT_ROW_BYTES = 128
UNSPLIT_BYTES = 512 << 10  # what a block reads while a split and the combine would run; half if few blocks work
FEW_BLOCKS = 1 / 8  # of the SMs


@dataclass(frozen=True)
class DecodeShape:
    """It covers the prefill kernels of the same heads too, since a model that decodes also has prompts."""

    dtype: Dtype
    kv_dtype: Dtype
    head_dim: int
    v_dim: int
    block_size: int  # 0 for keys that are not paged
    gqa_ratio: int
    variant: VariantCode | None = None

    @property
    def prefill(self) -> PrefillShape:
        return PrefillShape(self.dtype, self.kv_dtype, self.head_dim, self.v_dim, self.variant)

    @property
    def row_bytes(self) -> tuple[int, int]:
        """Of a key and a value, without NVFP4's scales."""
        bits = 4 if self.kv_dtype is Dtype.nvfp4 else 8 * self.kv_dtype.itemsize
        return self.head_dim * bits // 8, self.v_dim * bits // 8

    def specs(self, target: Target) -> list[Spec]:
        return [*decode_specs(target, self), *self.prefill.specs(target)] if target.multiplies(self.dtype) else []

    def warm_options(self) -> str | None:
        options = self.prefill.warm_options()
        return options and f"{options} --block-size {self.block_size or 'none'} --gqa-ratio {self.gqa_ratio}"

    def record_fields(self) -> dict[str, object]:
        return self.prefill.record_fields(block_size=self.block_size, gqa_ratio=self.gqa_ratio)

    @staticmethod
    def from_record(line: RecordLine) -> DecodeShape:
        s = PrefillShape.from_record(line, FLOAT16S)
        sizes = line.size("block_size", least=0), line.size("gqa_ratio")
        return DecodeShape(s.dtype, s.kv_dtype, s.head_dim, s.v_dim, *sizes, s.variant)


@dataclass(frozen=True)
class DecodeSpec(AttentionSpec):
    target: Target
    shape: DecodeShape
    query_rows: int
    has_score_mods: bool  # ALiBi, softcap, bias, masks, per-token cache scales and a variant

    source = "attention/decode/paged_decode.cu"
    load_order = 0  # the command that builds it builds prefill too

    @functools.cached_property
    def tiles(self) -> Tiles:
        s, itemsize, is_nvfp4 = self.shape, self.shape.kv_dtype.itemsize, self.shape.kv_dtype is Dtype.nvfp4
        key_bytes = sum(round_up(size, 128 if size > 64 else 64) for size in s.row_bytes)
        keys = 32 if 32 * key_bytes <= STAGE_BYTES // (2 if is_nvfp4 else 1) else 16
        stage = keys * (key_bytes + 8)  # with two per-token scales
        scale_tiles = 0
        if is_nvfp4:  # each stage has the stored group scales, and a warp has one expanded copy of them
            scale_tiles = keys * key_bytes
            stage = round_up(stage + keys * (s.head_dim + s.v_dim) // nvfp4.GROUP, 128)
        result = round_up(self.query_rows * (round_up(s.v_dim, 32 // itemsize) + 6) * 4, 128)

        # A third stage is no faster on an H100. Without asynchronous copies, registers are the second.
        stages = 2 if self.target.async_copy else 1
        per_warp = max(stages * stage + scale_tiles, result)
        most_warps = NVFP4_WARPS if is_nvfp4 and self._is_small and self.target.pdl else MAX_WARPS
        warps = min(most_warps, self.target.shared_bytes // per_warp)
        words = self.query_rows * (s.head_dim // 2 + s.v_dim) + keys * key_bytes // 4  # of Q, O and a tile in flight
        loads_ahead = not self.target.async_copy and words // self.target.warp_size <= TILE_REGISTERS
        return Tiles(self.query_rows, keys, warps, warps * per_warp, {"kStages": stages, "kLoadsAhead": loads_ahead})

    @property
    def _is_small(self) -> bool:
        return self.query_rows == 8 and max(self.shape.head_dim, self.shape.v_dim) <= 128 and not self.has_score_mods

    @property
    def registers(self) -> int:
        """The most that a thread may take. Plain decode leaves room for the small kernels before and after it."""
        return 168 if self._is_small else 255

    @property
    def label(self) -> str:
        s, flags = self.shape, label_flags(score_mods=self.has_score_mods) + variant_label(self.shape.variant)
        return (
            f"{self.kernel} q={s.dtype} kv={s.kv_dtype} head_dim={s.head_dim}/{s.v_dim} block_size={s.block_size} "
            f"gqa_ratio={s.gqa_ratio} rows={self.query_rows}{flags}"
        )

    def constants(self) -> dict[str, int]:
        return super().constants() | {
            "kHeadDim": self.shape.head_dim,
            "kBlockSize": self.shape.block_size,
            "kGqaRatio": self.shape.gqa_ratio,
            "kQueryRows": self.query_rows,
            "kHasScoreMods": self.has_score_mods,
            "kRegisters": self.registers,
        }

    def kv_head_tiles(self, q_len: int) -> int:
        """How many head tiles it takes to cover the (token, head) pairs of one KV head."""
        return ceil_div(q_len * self.shape.gqa_ratio, self.query_rows)


def decode_spec(target: Target, shape: DecodeShape, q_len: int, has_score_mods: bool = False) -> DecodeSpec:
    choices = _query_row_choices(target, shape)
    rows = next((n for n in choices if n >= q_len * shape.gqa_ratio), choices[-1])
    return DecodeSpec(target, shape, rows, has_score_mods)


def decode_specs(target: Target, shape: DecodeShape) -> list[DecodeSpec]:
    choices = _query_row_choices(target, shape)
    reachable = [rows for rows in choices if rows >= shape.gqa_ratio or rows == choices[-1]]
    kinds = [True] if shape.variant else [False, True]
    return [DecodeSpec(target, shape, rows, has_score_mods) for rows in reachable for has_score_mods in kinds]


def _query_row_choices(target: Target, shape: DecodeShape) -> tuple[int, ...]:
    """How many query rows a warp may hold. Sixteen wide ones do not fit the registers of 32 lanes, least of all if
    copies pass through those too."""
    wide = shape.head_dim + 2 * shape.v_dim > (512 if target.async_copy else 192)
    return (target.mma.columns,) if wide or target.mma.columns == 16 else (8, 16)


class DecodeParams(Struct):
    head_tiles: U32  # of a partition
    split_k_warps: Divisor  # per head tile
    kv_head_tiles: U32  # head tiles per KV head
    prefetched_tiles: I32  # per warp, before the PDL wait
    runs_beside_prefill: I32  # that kernel comes just before, has waited for all inputs, and writes other rows
    schedule: Schedule
    batch: BatchParams
    cache: PagedKv
    q: Tensor  # [row, token, head, channel]
    q_scale: Tensor  # [sequence, KV head]
    q_token_scale: Tensor  # [row, token, head]
    scoring: Scoring
    partials: Partials
    output: Output
    variant: VariantValues
    offset_scores: Tensor  # [row, token, head]


def launch_decode(program: Program, problem: Attention[View]) -> None:
    spec = decode_spec(program.chip.target, decode_shape(problem), problem.batch.q_len, problem.has_score_mods)
    follows_prefill = bool(program.launches) and isinstance(program.launches[-1].spec, PrefillSpec)
    is_beside = follows_prefill and problem.batch.packing is Packing.short_sequences
    launch_slices(program, spec, problem, lambda params: replace(params, runs_beside_prefill=is_beside))


def launch_slices(
    program: Program, spec: DecodeSpec, problem: Attention[View], params_of: Callable[[DecodeParams], Struct]
) -> None:
    """Schedules and launches any kernel that has decode's main loop, and then the combine."""
    batch = BatchParams.of(problem.batch)
    if batch.num_slices == 0:
        return
    q, v = problem.q.values, problem.v.values
    heads, kv_heads, v_dim = q.shape[2], v.shape[2], channels_of(v)
    chip = program.chip.with_margin(problem.hints.sm_margin)
    head_tiles = kv_heads * spec.kv_head_tiles(batch.q_len)
    schedule, split_k_warps = _choose_schedule(chip, spec, problem, batch, head_tiles)
    decode = DecodeParams(
        head_tiles=head_tiles,
        split_k_warps=divisor(split_k_warps),
        kv_head_tiles=spec.kv_head_tiles(batch.q_len),
        prefetched_tiles=PREFETCHED_TILES if schedule.plan and _prefetches(problem, split_k_warps) else 0,
        runs_beside_prefill=False,
        schedule=schedule,
        batch=batch,
        cache=PagedKv.of(problem),
        q=per_query(problem.batch, q),
        q_scale=tensor(problem.q.per_sequence),
        q_token_scale=per_query(problem.batch, problem.q.per_token),
        scoring=Scoring.of(problem),
        partials=Partials.allocate(program, schedule, batch.num_slices, batch.q_len * heads, v_dim),
        output=Output.of(problem),
        variant=VariantValues.of(problem),
        offset_scores=per_query(problem.batch, problem.offset_scores),
    )
    program.launch(spec, schedule.num_partitions * head_tiles * split_k_warps, params_of(decode))
    launch_combine(program, batch, schedule, decode.partials, decode.output, problem.batch_invariant)


def _prefetches(problem: Attention[View], split_k_warps: int) -> bool:
    """Whether a plan alone tells each warp's first keys."""
    batch = problem.batch
    reads_all_keys = batch.window[0] == MAX_LENGTH and not (batch.chunk or batch.kv_starts or batch.cache_rows)
    return bool(problem.block_table) and reads_all_keys and split_k_warps == 1


def decode_shape(problem: Attention[View]) -> DecodeShape:
    q, v = problem.q.values, problem.v.values
    (_, block_size, kv_heads, _), v_dim = v.shape, channels_of(v)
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
    count = even_partitions(most // warps, num_slices, warps > 1)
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
    slice_bytes = batch.longest_slice * sum(shape.row_bytes)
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
    has_short_rows = spec.shape.row_bytes[0] <= SHORT_ROW_BYTES and head_tiles > 1

    def suits(warps: int) -> bool:
        groups = chip.num_sms * spec.warps // warps
        return groups % head_tiles <= groups * TOLERATED_IDLE and not (has_short_rows and warps == spec.warps)

    return next(filter(suits, _split_k_choices(chip, spec, num_slices * head_tiles)), 1)
