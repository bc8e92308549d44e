"""Which of a shape's prefill kernels a call gets."""

import functools
import math
from dataclasses import replace

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.limits import MAX_LENGTH, ceil_div, round_up
from rtc_attn.core.nvfp4 import channels_of
from rtc_attn.core.symbolic import untraced
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.ops.attention.prefill_config import SINGLE_MODS, PrefillShape, PrefillSpec, ScoreMods
from rtc_attn.ops.attention.problem import Attention, Packing
from rtc_attn.ops.attention.tile_scheduler import SHORT_KEYS, knows_keys, most_keys, packed_heads_of, typical_q_len
from rtc_attn.ops.attention.visible_blocks import with_visible_blocks
from rtc_attn.ops.convert import convert_into

FACTOR_RANGE = 2**20  # a kernel with a single score mod divides by the scale, and multiplies the soft cap into it
MAX_COPIED_BYTES = 128 << 20  # of a bias or a mask, so that scratch does not grow with Sq x Sk without bound
# Fitted to heads of 64 on an H200. A work tile takes as long as if it had so many more rows and keys.
OVERHEAD_ROWS, OVERHEAD_KEYS, OVERHEAD_KEYS_PER_TILE = 128, 80, 20


def prefill_shape(problem: Attention[View]) -> PrefillShape:
    q, k, v = problem.q.values, problem.k.values, problem.v.values
    variant = problem.variant.code if problem.variant else None
    return PrefillShape(q.dtype, k.dtype, channels_of(k), channels_of(v), variant, problem.dropout is not None)


def choose_kernel(program: Program, given: Attention[View]) -> tuple[PrefillSpec, Attention[View]]:
    """The problem comes back with any copy and block mask that the kernel expects."""
    shape, target = prefill_shape(given), program.chip.target
    mod = _single_mod(given) if shape.has_single_mod_kernels(target) else None
    has_dense_mod = mod in (ScoreMods.bias, ScoreMods.mask)
    aligned = _with_aligned_rows(program, given) if has_dense_mod else given
    problem = with_visible_blocks(program, aligned or given, shape)
    spec = PrefillSpec(target, shape, _run_time_mods(problem), bool(problem.value_q), bool(problem.column_mask))
    if mod and has_dense_mod:
        kinds = (False, True) if mod is ScoreMods.mask else (False,)
        program.alternatives += [replace(spec, score_mods=m, masked=on) for m in (ScoreMods.dense, mod) for on in kinds]
    if mod and aligned:
        return replace(spec, score_mods=mod), problem
    if large := spec.tile_m_192_spec:
        program.alternatives += [spec, large]
        return large if _is_large(program, problem, large.tiles.rows) and not problem.batch_invariant else spec, problem
    if spec.short_tile_specs and not (problem.block_table or problem.batch_invariant):
        program.alternatives += (specs := [spec, *spec.short_tile_specs])
        return _with_least_padding(program, problem, specs) if most_keys(problem) <= SHORT_KEYS else spec, problem
    return spec, problem


def _run_time_mods(problem: Attention[View]) -> ScoreMods:
    if problem.bias or problem.mask:
        return ScoreMods.dense
    return ScoreMods.computed if problem.has_score_mods or problem.q.per_token or problem.value_q else ScoreMods.none


def _single_mod(problem: Attention[View]) -> ScoreMods | None:
    """The call's score mod, if it has just one, and nothing else that the kernel for that mod lacks."""
    q, k, v, batch = problem.q, problem.k, problem.v, problem.batch
    given = problem.alibi_slopes, problem.softcap > 0, problem.bias, problem.mask
    mods = [mod for mod, is_given in zip(SINGLE_MODS, given, strict=True) if is_given]
    others = q.per_token, k.per_token, v.per_token, problem.tree_mask, problem.column_mask, problem.value_q
    is_in_range = all(1 / FACTOR_RANGE < factor < FACTOR_RANGE for factor in (problem.scale, problem.softcap or 1))
    if len(mods) != 1 or any(others) or not (is_in_range and q.per_sequence == k.per_sequence == 1):
        return None
    if dense := problem.bias or problem.mask:
        is_unpaged = batch.packing is Packing.batched and not problem.block_table
        if not is_unpaged or problem.batch_invariant or dense.dtype not in (q.values.dtype, Dtype.boolean):
            return None
    return mods[0]


def _with_aligned_rows(program: Program, problem: Attention[View]) -> Attention[View] | None:
    """With a bias or a mask that TMA can load, or None. It arrives with the keys, so TMA must load those too."""
    dense = problem.bias or problem.mask
    assert dense is not None
    if dense.size == 0 or dense.strides[3] == 0 or problem.k.values.runs_backwards or problem.v.values.runs_backwards:
        return None
    if dense.has_vector_rows and not dense.runs_backwards:
        return problem
    *rows, keys = (size if stride else 1 for size, stride in zip(dense.shape, dense.strides, strict=True))
    if math.prod(rows) * keys * dense.dtype.itemsize > MAX_COPIED_BYTES:
        return None
    copy = program.scratch(dense.dtype, *rows, round_up(keys, 16)).sliced(3, 0, keys)
    convert_into(program, dense.relaid(copy.shape, dense.strides), copy)
    aligned = copy.broadcast(dense.shape)
    return replace(problem, bias=aligned) if problem.bias else replace(problem, mask=aligned)


def _is_large(program: Program, problem: Attention[View], rows: int) -> bool:
    """Whether tiles of so many rows waste little in the last round, at a sequence's end and on its diagonal."""
    batch, heads, q_len = problem.batch, problem.out.shape[2], typical_q_len(problem.batch)
    tile_tokens = rows // packed_heads_of(problem, heads // problem.k.values.shape[2], rows, q_len)
    rounds = batch.sequences * q_len * heads / rows / program.chip.num_sms
    keys = min(most_keys(problem) if knows_keys(problem) else q_len, sum(batch.window) + 1, batch.chunk or MAX_LENGTH)
    return keys >= max(16 * tile_tokens, 1024) and q_len >= 8 * tile_tokens and rounds >= 4


def _with_least_padding(program: Program, problem: Attention[View], specs: list[PrefillSpec]) -> PrefillSpec:
    batch, kv_heads, q_len = problem.batch, problem.k.values.shape[2], typical_q_len(problem.batch)
    keys = ceil_div(batch.max_slots, max(batch.sequences, 1)) if batch.cu_seqlens_k else most_keys(problem)
    sizes = batch.sequences * kv_heads, q_len * (problem.out.shape[2] // kv_heads), keys
    return specs[_quickest_tile(tuple((s.tiles.rows, s.tiles.keys) for s in specs), *sizes, program.chip.num_sms)]


@untraced
@functools.lru_cache(4096)
def _quickest_tile(tiles: tuple[tuple[int, int], ...], kv_heads: int, rows: int, keys: int, sms: int) -> int:
    """Its index, for so many KV heads of all sequences, with so many query rows and keys each."""

    def cost(tile: tuple[int, int]) -> int:
        rounds, kv_tiles = ceil_div(kv_heads * ceil_div(rows, tile[0]), sms), ceil_div(keys, tile[1])
        return rounds * (tile[0] + OVERHEAD_ROWS) * (kv_tiles * (tile[1] + OVERHEAD_KEYS_PER_TILE) + OVERHEAD_KEYS)

    return tiles.index(min(tiles, key=cost))
