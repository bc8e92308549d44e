"""The host side of prefill's tile scheduler: the size and order of its work tiles, and the launch of its plan."""

import functools

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.limits import MAX_LENGTH, ceil_div
from rtc_attn.core.symbolic import smaller, untraced
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperKernel
from rtc_attn.jit.structs import I32, U32, Divisor, Pointer, Struct, divisor
from rtc_attn.ops.attention.params import BatchParams, PagedKv
from rtc_attn.ops.attention.prefill_config import PrefillSpec
from rtc_attn.ops.attention.problem import MASK_BLOCK, Attention, Batch, Packing
from rtc_attn.ops.kv_cache.layout import PageTable

CACHED_BYTES = 16 << 20  # of K and V in use at a time. An H100's L2 is two halves of 25 MB, and both may hold a line.
MAX_SPLITS = 64
WORK_TILE_COST = 1.5  # starting and storing a work tile takes about as long as this many KV tiles
MERGE_COST = 3
SHORT_KEYS = 1024  # up to which describing a work tile can take as long as attending to it
CLAIMS = 8  # a block makes at least this many, so that the last ones leave little idle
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
    claimed_tiles: U32  # the work tiles that a Hopper block takes at a time: a power of two. Widening takes one
    tile_tokens: I32
    packed_heads: I32
    inverse_packed_heads: U32  # in units of 2^-16, rounded up
    gqa_ratio: Divisor
    splits: Divisor
    head_splits: Divisor  # of a sequence
    kv_head_splits: Divisor
    cached_keys: U32  # of one head, that L2 can keep
    key_alignment: U32  # of a tile's first slot: a power of two
    interleaved_sequences: Divisor  # 1, or all of them if they share a bias, which then stays in L2
    aligns_tiles_to_end: I32  # under the causal rule, the tile that is not full should be the one with the fewest keys


class PlanPrefillParams(Struct):
    batch: BatchParams
    tiling: Tiling
    table: PageTable
    short_tokens: I32  # sequences with no more are left to the decode kernel
    checkers: I32  # blocks that check pages


def typical_q_len(batch: Batch[View]) -> int:
    return batch.q_len if batch.packing is Packing.batched else ceil_div(batch.q_rows, max(batch.sequences, 1))


def most_keys(problem: Attention[View]) -> int:
    return min(problem.batch.max_slots, problem.hints.max_seqlen_k or problem.batch.max_slots)


def knows_keys(problem: Attention[View]) -> bool:
    """A table's width or a packed k's size does not show how long the sequences are."""
    return bool(problem.hints.max_seqlen_k) or not (problem.batch.seq_lens or problem.batch.cu_seqlens_k)


def plan_tiles(
    program: Program, spec: PrefillSpec, problem: Attention[View], short_tokens: int, key_alignment: int
) -> Tiling:
    batch, k, v = problem.batch, problem.k.values, problem.v.values
    heads, kv_heads = problem.q.values.shape[2], k.shape[2]
    is_packed = batch.packing is not Packing.batched
    q_len = typical_q_len(batch)
    packed_heads = packed_heads_of(problem, heads // kv_heads, spec.tiles.rows, q_len)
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
    # Or short ones of equal cost, in any number.
    is_short = spec.is_hopper and most_keys(problem) <= SHORT_KEYS
    sees_all_keys = batch.window == (MAX_LENGTH, MAX_LENGTH) and not batch.chunk
    is_even = is_short and (sees_all_keys or batch.max_slots <= spec.tiles.keys) and not problem.column_mask
    has_plan = has_plan or (not (is_static or is_even) and work_tiles > blocks)
    claims = (8, 4, 2) if is_short else ()
    shares_bias = problem.bias is not None and problem.bias.strides[0] == 0 and not is_ragged
    keeps_alignment = problem.column_mask or problem.batch_invariant
    tiling = Tiling(
        header=program.scratch(Dtype.int32, 2).address if has_plan else None,
        tile_runs=program.scratch(Dtype.int32, most_tiles, 4).address if is_ragged else None,
        faults=program.scratch(Dtype.uint8, batch.sequences).address if problem.block_table else None,
        uniform_tiles=ceil_div(q_len, tile_tokens),
        uniform_work_tiles=work_tiles,
        blocks=blocks,
        claimed_tiles=next((n for n in claims if not has_plan or work_tiles >= CLAIMS * n * blocks), 1),
        tile_tokens=tile_tokens,
        packed_heads=packed_heads,
        inverse_packed_heads=ceil_div(2**16, packed_heads),
        gqa_ratio=divisor(heads // kv_heads),
        splits=divisor(splits),
        head_splits=divisor(head_splits),
        kv_head_splits=divisor(head_splits // kv_heads),
        cached_keys=2**30 if is_static else cached_keys,
        key_alignment=key_alignment,
        interleaved_sequences=divisor(batch.sequences if shares_bias else 1),
        aligns_tiles_to_end=batch.window[1] < MAX_LENGTH and not keeps_alignment,
    )
    if has_plan:
        checkers = smaller(batch.sequences, program.chip.num_sms) if problem.block_table else 0
        table = PagedKv.of(problem).table
        plan = PlanPrefillParams(BatchParams.of(batch), tiling, table, short_tokens, checkers)
        program.launch_blocks(PLAN_PREFILL_KERNEL, 1 + checkers, plan)
    return tiling


def packed_heads_of(problem: Attention[View], gqa_ratio: int, rows: int, q_len: int) -> int:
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
    keys = min(most_keys(problem), sum(batch.window) + tile_keys)
    tiles = max(ceil_div(keys, tile_keys), 1)
    if problem.batch_invariant or hints.num_splits:
        return 1 if problem.batch_invariant else min(hints.num_splits, tiles, MAX_SPLITS)
    rounds = 4 if knows_keys(problem) and keys >= 4 * q_len else 1  # several pay only if all work tiles are long
    return _cheapest_splits(work_tiles, tiles, resident, rounds)


@untraced
@functools.lru_cache(4096)
def _cheapest_splits(work_tiles: int, kv_tiles: int, resident: int, rounds: int) -> int:
    def cost(splits: int) -> float:
        merge = MERGE_COST + WORK_TILE_COST * work_tiles * splits / resident if splits > 1 else 0
        return ceil_div(work_tiles * splits, resident) * (ceil_div(kv_tiles, splits) + WORK_TILE_COST) + merge

    most = min(rounds * resident // work_tiles, MAX_SPLITS)
    return min(range(1, most + 1), key=cost) if most > 1 else 1
