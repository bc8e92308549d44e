"""The launches of prefill: its tile scheduler's plan, one of its two kernels, and the merge of any splits."""

import functools
import math
from dataclasses import replace

from rtc_attn.core.dtypes import FLOAT16S, Dtype
from rtc_attn.core.limits import MAX_LENGTH, ceil_div
from rtc_attn.core.symbolic import smaller, untraced
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperKernel
from rtc_attn.jit.structs import I32, I64, U32, Divisor, Map, Pointer, Struct, Tensor, divisor, tensor, tensor_map
from rtc_attn.ops.attention.mask_summary import ColumnMaskParams, summarized_mask
from rtc_attn.ops.attention.params import (
    BatchParams,
    DropoutParams,
    Output,
    PagedKv,
    Scoring,
    VariantValues,
    key_map,
    per_query,
)
from rtc_attn.ops.attention.prefill_config import PrefillShape, PrefillSpec, ScoreMods
from rtc_attn.ops.attention.problem import MASK_BLOCK, Attention, Batch, Packing
from rtc_attn.ops.attention.visible_blocks import with_visible_blocks
from rtc_attn.ops.kv_cache.layout import PageTable
from rtc_attn.ops.merge_states import LseForm, MergeStates, launch_merge_states

CACHED_BYTES = 16 << 20  # of K and V in use at a time. An H100's L2 is two halves of 25 MB, and both may hold a line.
MAX_SPLITS = 64
WORK_TILE_COST = 1.5  # starting and storing a work tile takes about as long as this many KV tiles
MERGE_COST = 3
STATIC_ROUNDS = 4  # up to this many work tiles per block follow a static zigzag, which needs no counter and no plan

PLAN_PREFILL_KERNEL = HelperKernel("attention/prefill/plan_prefill.cu", warps=16, shared_bytes=256)


class Tiling(Struct):
    """The tile scheduler's parameters. attention/tile_scheduler.cuh explains the terms."""

    header: Pointer  # of the plan; null if the work tiles need neither a counter nor a list
    tile_runs: Pointer  # null for a uniform batch
    faults: Pointer  # one byte per sequence, if there are pages
    uniform_tiles: U32  # of a sequence
    uniform_work_tiles: U32
    blocks: U32
    tile_tokens: I32
    packed_heads: I32
    inverse_packed_heads: U32  # in units of 2^-16, rounded up
    gqa_ratio: Divisor
    splits: Divisor
    head_splits: Divisor  # of a sequence
    kv_head_splits: Divisor
    cached_keys: U32  # of one head, that L2 can keep
    key_alignment: U32  # of a tile's first slot: a power of two


class PlanPrefillParams(Struct):
    batch: BatchParams
    tiling: Tiling
    table: PageTable
    short_tokens: I32  # sequences with no more are left to the decode kernel
    checkers: I32  # blocks that check pages


class PrefillParams(Struct):
    tiling: Tiling
    batch: BatchParams
    cache: PagedKv
    q: Tensor  # [row, token, head, channel]
    value_q: Tensor
    q_scale: Tensor  # [sequence, KV head]
    q_token_scale: Tensor  # [row, token, head]
    scoring: Scoring
    output: Output  # of split 0
    out_split_stride: I64
    lse_split_stride: I64
    column_mask: ColumnMaskParams
    dropout: DropoutParams
    variant: VariantValues
    offset_scores: Tensor  # [row, token, head]
    unmasked_blocks: Tensor  # [sequence, head, block of tokens, block of keys]


class HopperPrefillParams(Struct):
    q_map: Map  # (channel, head, token, row)
    k_map: Map  # (channel, slot, head, page)
    v_map: Map
    box_keys: U32  # 0 if TMA cannot read K and V
    common: PrefillParams


def launch_prefill(program: Program, problem: Attention[View], short_tokens: int = 0) -> None:
    """Sequences of a packed q with at most `short_tokens` tokens are left out."""
    q, k, v = problem.q.values, problem.k.values, problem.v.values
    variant = problem.variant.code if problem.variant else None
    shape = PrefillShape(q.dtype, k.dtype, k.shape[3], v.shape[3], variant, problem.dropout is not None)
    problem = with_visible_blocks(program, problem, shape)
    has_value_q, is_masked = bool(problem.value_q), bool(problem.column_mask)
    spec = PrefillSpec(program.chip.target, shape, _score_mods(problem), has_value_q, is_masked)
    if large := spec.tile_m_192_spec:
        program.alternatives += [spec, large]
        if _is_large(program, problem, large.tiles.rows) and not problem.batch_invariant:
            spec = large
    column_mask = summarized_mask(program, problem, spec.tiles.keys)
    box_keys = _box_keys(spec, problem)
    tiling = _plan(program, spec, problem, short_tokens, box_keys if problem.block_table else 1)

    out, lse, lse_form = problem.out, problem.lse, problem.lse_form
    is_direct = out.dtype in (q.dtype if q.dtype in FLOAT16S else Dtype.bf16, Dtype.fp32) and out.has_vector_rows
    outs = lses = None
    if tiling.splits.value > 1 or not is_direct:
        rows = (tiling.splits.value, *out.shape[:-1])
        outs, lses = program.scratch(Dtype.fp32, *rows, out.shape[-1]), program.scratch(Dtype.fp32, *rows, 2)
        problem = replace(problem, out=outs.layer(0), lse=lses.layer(0), lse_form=LseForm.max_and_sum)

    common = PrefillParams(
        tiling=tiling,
        batch=BatchParams.of(problem.batch),
        cache=PagedKv.of(problem),
        q=per_query(problem.batch, q),
        value_q=per_query(problem.batch, problem.value_q),
        q_scale=tensor(problem.q.per_sequence),
        q_token_scale=per_query(problem.batch, problem.q.per_token),
        scoring=Scoring.of(problem),
        output=Output.of(problem),
        out_split_stride=outs.strides[0] if outs else 0,
        lse_split_stride=lses.strides[0] if lses else 0,
        column_mask=column_mask,
        dropout=DropoutParams.of(problem),
        variant=VariantValues.of(problem),
        offset_scores=per_query(problem.batch, problem.offset_scores),
        unmasked_blocks=tensor(problem.unmasked_blocks),
    )
    program.launch_blocks(spec, tiling.blocks, _with_maps(problem, common, box_keys) if spec.is_hopper else common)
    if outs and lses:
        lse = lse or program.scratch(Dtype.fp32, *out.shape[:-1])
        launch_merge_states(program, MergeStates((outs,), (lses,), out, lse, LseForm.max_and_sum, lse_form))


def _score_mods(problem: Attention[View]) -> ScoreMods:
    if problem.bias or problem.mask:
        return ScoreMods.dense
    return ScoreMods.computed if problem.has_score_mods or problem.q.per_token or problem.value_q else ScoreMods.none


def _typical_q_len(batch: Batch[View]) -> int:
    return batch.q_len if batch.packing is Packing.batched else ceil_div(batch.q_rows, max(batch.sequences, 1))


def _is_large(program: Program, problem: Attention[View], rows: int) -> bool:
    """Whether tiles of so many rows waste little in the last round, at a sequence's end and on its diagonal."""
    batch, heads, q_len = problem.batch, problem.out.shape[2], _typical_q_len(problem.batch)
    tile_tokens = rows // _packed_heads(problem, heads // problem.k.values.shape[2], rows, q_len)
    rounds = batch.sequences * q_len * heads / rows / program.chip.num_sms
    keys = min(_most_keys(problem) if _knows_keys(problem) else q_len, sum(batch.window) + 1, batch.chunk or MAX_LENGTH)
    return keys >= max(16 * tile_tokens, 1024) and q_len >= 8 * tile_tokens and rounds >= 4


def _most_keys(problem: Attention[View]) -> int:
    return min(problem.batch.max_slots, problem.hints.max_seqlen_k or problem.batch.max_slots)


def _knows_keys(problem: Attention[View]) -> bool:
    """A table's width or a packed k's size does not show how long the sequences are."""
    return bool(problem.hints.max_seqlen_k) or not (problem.batch.seq_lens or problem.batch.cu_seqlens_k)


def _plan(
    program: Program, spec: PrefillSpec, problem: Attention[View], short_tokens: int, key_alignment: int
) -> Tiling:
    batch, k, v = problem.batch, problem.k.values, problem.v.values
    heads, kv_heads = problem.q.values.shape[2], k.shape[2]
    is_packed = batch.packing is not Packing.batched
    q_len = _typical_q_len(batch)
    packed_heads = _packed_heads(problem, heads // kv_heads, spec.tiles.rows, q_len)
    tile_tokens = spec.tiles.rows // packed_heads
    fewest_tiles = ceil_div(batch.q_rows, tile_tokens) if is_packed else batch.sequences * ceil_div(q_len, tile_tokens)
    most_tiles = fewest_tiles + batch.sequences + 1 if is_packed else fewest_tiles

    resident = program.chip.with_margin(problem.hints.sm_margin).num_sms * (2 if spec.warps <= 4 else 1)
    splits = _splits(problem, fewest_tiles * heads // packed_heads, resident, spec.tiles.keys, q_len)
    head_splits = heads // packed_heads * splits
    work_tiles = most_tiles * head_splits
    if work_tiles >= 2**30:
        raise ValueError(f"the call is too large: it has {work_tiles} tiles of queries, and the limit is {2**30}")
    # The warp-level kernel leaves it to the hardware to hand out its work tiles.
    blocks = smaller(work_tiles, resident) if spec.is_hopper else work_tiles

    is_ragged = is_packed or batch.seq_lens is not None
    cached_keys = CACHED_BYTES // ((k.shape[3] + v.shape[3]) * k.dtype.itemsize)
    has_plan = is_ragged or problem.block_table is not None
    # A static schedule needs work tiles of falling cost: one section, which may then fill L2, and no column mask.
    is_one_section = not has_plan and batch.sequences * kv_heads * batch.max_slots <= 2 * cached_keys
    is_static = is_one_section and work_tiles <= STATIC_ROUNDS * blocks and not problem.column_mask
    has_plan = has_plan or (not is_static and work_tiles > blocks)
    tiling = Tiling(
        header=program.scratch(Dtype.int32, 2).address if has_plan else None,
        tile_runs=program.scratch(Dtype.int32, most_tiles, 4).address if is_ragged else None,
        faults=program.scratch(Dtype.uint8, batch.sequences).address if problem.block_table else None,
        uniform_tiles=ceil_div(q_len, tile_tokens),
        uniform_work_tiles=work_tiles,
        blocks=blocks,
        tile_tokens=tile_tokens,
        packed_heads=packed_heads,
        inverse_packed_heads=ceil_div(2**16, packed_heads),
        gqa_ratio=divisor(heads // kv_heads),
        splits=divisor(splits),
        head_splits=divisor(head_splits),
        kv_head_splits=divisor(head_splits // kv_heads),
        cached_keys=2**30 if is_static else cached_keys,
        key_alignment=max(key_alignment, 1),
    )
    if has_plan:
        checkers = smaller(batch.sequences, program.chip.num_sms) if problem.block_table else 0
        table = PagedKv.of(problem).table
        plan = PlanPrefillParams(BatchParams.of(batch), tiling, table, short_tokens, checkers)
        program.launch_blocks(PLAN_PREFILL_KERNEL, 1 + checkers, plan)
    return tiling


def _packed_heads(problem: Attention[View], gqa_ratio: int, rows: int, q_len: int) -> int:
    """How many query heads share a tile: the divisor of the ratio that needs the fewest tiles."""
    divisors = [n for n in range(min(gqa_ratio, rows), 0, -1) if gqa_ratio % n == 0]
    if mask := problem.column_mask:  # a tile has one head of it, and lies in one block
        heads = problem.out.shape[2] // mask.heads
        divisors = [n for n in divisors if heads % n == 0 and not (mask.blocks and MASK_BLOCK % (rows // n))]
    if problem.hints.pack_gqa or problem.batch_invariant:
        return divisors[0]
    if problem.hints.pack_gqa is False:
        return 1
    return int(_with_fewest_tiles(tuple(divisors), rows, q_len))


@untraced
@functools.lru_cache(4096)
def _with_fewest_tiles(packed_heads: tuple[int, ...], rows: int, q_len: int) -> int:
    return min(packed_heads, key=lambda n: ceil_div(q_len, rows // n) / n)


def _splits(problem: Attention[View], work_tiles: int, resident: int, tile_keys: int, q_len: int) -> int:
    """How many KV splits each query tile gets, so that few tiles still fill the chip."""
    batch, hints = problem.batch, problem.hints
    keys = min(_most_keys(problem), sum(batch.window) + tile_keys)
    tiles = max(ceil_div(keys, tile_keys), 1)
    if problem.batch_invariant or hints.num_splits:
        return 1 if problem.batch_invariant else min(hints.num_splits, tiles, MAX_SPLITS)
    rounds = 4 if _knows_keys(problem) and keys >= 4 * q_len else 1  # several pay only if all work tiles are long
    return _cheapest_splits(work_tiles, tiles, resident, rounds)


@untraced
@functools.lru_cache(4096)
def _cheapest_splits(work_tiles: int, kv_tiles: int, resident: int, rounds: int) -> int:
    def cost(splits: int) -> float:
        merge = MERGE_COST + WORK_TILE_COST * work_tiles * splits / resident if splits > 1 else 0
        return ceil_div(work_tiles * splits, resident) * (ceil_div(kv_tiles, splits) + WORK_TILE_COST) + merge

    most = min(rounds * resident // work_tiles, MAX_SPLITS)
    return min(range(1, most + 1), key=cost) if most > 1 else 1


def _box_keys(spec: PrefillSpec, problem: Attention[View]) -> int:
    """How many keys TMA copies at a time, or 0 if it cannot. A box has whole groups of eight rows of one page."""
    k, v = problem.k.values, problem.v.values
    if not spec.is_hopper or k.dtype != spec.shape.dtype or k.runs_backwards or v.runs_backwards:
        return 0
    keys = math.gcd(spec.tiles.keys, k.shape[1], 128) if problem.block_table else spec.tiles.keys
    return 0 if keys % 8 else keys


def _with_maps(problem: Attention[View], common: PrefillParams, box_keys: int) -> HopperPrefillParams:
    q = problem.q.values if problem.batch.packing is Packing.batched else problem.q.values.transposed(1, 0, 2, 3)
    k_map, v_map = (key_map(x.values, box_keys) if box_keys else None for x in (problem.k, problem.v))
    q_map = tensor_map(q, common.tiling.packed_heads, common.tiling.tile_tokens)
    return HopperPrefillParams(q_map, k_map, v_map, box_keys, common)
