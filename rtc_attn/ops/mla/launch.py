"""The launches of MLA: one of its two kernels, and the merge of any pieces."""

from __future__ import annotations

import math
from dataclasses import replace

from rtc_attn.core.limits import ceil_div
from rtc_attn.core.views import Address, View, dense_strides
from rtc_attn.jit.program import Program
from rtc_attn.jit.structs import Tensor, divisor, tensor
from rtc_attn.ops.attention.params import (
    batch_params,
    changes_scores,
    key_map,
    output_params,
    per_query,
    scoring_params,
)
from rtc_attn.ops.attention.problem import Batch, Scaled
from rtc_attn.ops.attention.split_kv import Partials, launch_merge, partials_for
from rtc_attn.ops.kv_cache.layout import check_cache_alignment
from rtc_attn.ops.mla.config import GROUP_SCALES, GroupScales, MlaShape, MlaSpec, mla_spec
from rtc_attn.ops.mla.copies import readable
from rtc_attn.ops.mla.params import HopperMlaParams, KeyPool, MlaParams, QueryPart
from rtc_attn.ops.mla.problem import KeyList, LatentCache, Mla
from rtc_attn.ops.mla.schedule import dense_tasks, is_small, list_tasks, schedule_of
from rtc_attn.ops.varlen import TokensParams

MAX_SLOTS = 2**31  # of a cache that sparse attention reads by slot


def launch_mla(program: Program, problem: Mla[View]) -> None:
    for cache in (problem.cache, *(one.cache for one in problem.lists)):
        page_stride, scales = cache.latent.values.strides[0], cache.group_scales
        if scales and cache.latent.values.shape[0] > 1 and page_stride % 16:
            raise ValueError(
                f"{scales.name} has {page_stride} bytes from page to page; pad its pages to a multiple of 16"
            )
        check_cache_alignment(cache.latent.values)
        check_cache_alignment(cache.rope.values)
    if problem.out.size:
        with readable(program, problem) as taken:
            _launch(program, taken)


def _shape(problem: Mla[View]) -> MlaShape:
    latent, rope, scales = problem.cache.latent.values, problem.cache.rope.values, problem.cache.group_scales
    packing = GROUP_SCALES[scales.dtype] if scales else GroupScales.none
    rope_dtype = rope.dtype if rope.shape[3] else latent.dtype
    sizes = (latent.shape[3], rope.shape[3], problem.out.shape[3])
    return MlaShape(problem.q_latent.values.dtype, latent.dtype, rope_dtype, *sizes, packing)


def _differ(latent: Scaled[View], rope: Scaled[View]) -> bool:
    return rope.values.shape[3] > 0 and replace(rope, values=latent.values) != latent


def _launch(program: Program, problem: Mla[View]) -> None:
    cache, shape, is_sparse = problem.cache, _shape(problem), bool(problem.lists)
    heads, kv_heads = problem.out.shape[2], cache.latent.values.shape[2]
    gqa_ratio = heads // kv_heads
    scales_queries = _differ(problem.q_latent, problem.q_rope)
    scales_keys = _differ(cache.latent, cache.rope) or cache.latent.per_token is not None
    extras = changes_scores(problem) or scales_queries or scales_keys

    tasks = list_tasks(problem) if is_sparse else dense_tasks(program.chip, shape, problem, gqa_ratio)
    batch = batch_params(tasks)
    runs, run_rows = (batch.q_len, heads) if is_sparse else (kv_heads, batch.q_len * gqa_ratio)
    spec = mla_spec(program.chip.target, shape, run_rows, is_sparse, extras)
    columns = runs * ceil_div(run_rows, spec.rows)
    schedule = schedule_of(program.chip, spec, problem, batch, columns)
    if (small := spec.small_form) and gqa_ratio <= small.rows:
        program.alternatives += [spec, small]
        if run_rows <= small.rows and is_small(batch, schedule.parts) and not problem.batch_invariant:
            spec = small  # with the same shares, so that a plan still fits

    piece = (batch.q_len, heads, shape.v_dim)
    keeps_tasks_whole = problem.max_logits is not None  # which the merge does not know
    partials = Partials()
    if not keeps_tasks_whole:
        partials = partials_for(program, schedule, batch.tasks, batch.q_len * heads, shape.v_dim)
    mla = MlaParams(
        columns=columns,
        run_rows=run_rows,
        gqa_ratio=divisor(gqa_ratio),
        keeps_tasks_whole=keeps_tasks_whole,
        scales_query_parts=scales_queries,
        scales_key_parts=scales_keys,
        schedule=schedule,
        batch=batch,
        table=tensor(problem.block_table if problem.batch.max_slots else None),  # an empty one has no entry to read
        owners=TokensParams(tensor(problem.batch.cu_seqlens_q), problem.batch.sequences, batch.q_rows, 1),
        pools=_pools(problem, scales_keys),
        q=tuple(_query_part(tasks, part) for part in (problem.q_latent, problem.q_rope)),
        k_scale=Tensor() if scales_keys else tensor(cache.latent.per_sequence),
        key_part_scales=(_key_scale(cache.latent), _key_scale(cache.rope)),
        scoring=scoring_params(problem),
        partials=partials,
        partial_out=_slots(partials.out, piece),
        partial_lse=_slots(partials.denominators, (*piece[:2], 2)),
        output=output_params(problem),
        max_logits=tensor(problem.max_logits),
    )
    program.launch_blocks(spec, schedule.parts * columns, _with_maps(spec, cache, mla) if spec.is_hopper else mla)
    launch_merge(program, batch, schedule.parts, partials, mla.output, problem.batch_invariant)


def _distance(latent: View, part: View | None) -> int | None:
    """From a key's latent part to another, in bytes, if that is the same for all keys."""
    if part is None or part.shape[3] == 0:
        return 0
    is_alike = part.address.array == latent.address.array and part.strides[:3] == latent.strides[:3]
    return part.address.offset - latent.address.offset if is_alike else None


def _pools(problem: Mla[View], scales_keys: bool) -> tuple[KeyPool, ...]:
    def pool(cache: LatentCache[View], keys: KeyList[View] | None) -> KeyPool:
        latent = cache.latent.values
        pages, block_size = latent.shape[:2]
        slots = pages * block_size if problem.block_table is None else problem.batch.max_slots
        if slots > MAX_SLOTS:
            raise ValueError(f"{latent.name} has {slots} slots; without a block_table the limit is {MAX_SLOTS}")
        distances = [_distance(latent, part) for part in (cache.rope.values, cache.group_scales)]
        return KeyPool(
            is_scattered=scales_keys or None in distances,
            rope_distance=distances[0] or 0,
            scales_distance=distances[1] or 0,
            latent=tensor(latent),
            rope=tensor(cache.rope.values),
            group_scales=tensor(cache.group_scales),
            block_size=divisor(block_size),
            pages=min(pages, 2**31),
            index_limit=slots,
            topk=keys.indices.shape[2] if keys else 0,
            indices=tensor(keys.indices if keys else None),
            lengths=tensor(keys.lengths if keys else None),
        )

    pools = [pool(one.cache, one) for one in problem.lists]
    return (*pools, *[pool(problem.cache, None)] * (2 - len(pools)))


def _query_part(batch: Batch[View], q: Scaled[View]) -> QueryPart:
    values, token_scale = (per_query(batch, view) for view in (q.values, q.per_token))
    return QueryPart(values, tensor(q.per_sequence), token_scale)


def _key_scale(part: Scaled[View]) -> Tensor:
    if part.per_token:
        return tensor(part.per_token.relaid((1, *part.per_token.shape[:3]), (0, *part.per_token.strides[:3])))
    shared = part.per_sequence
    return tensor(shared.with_axis(1).with_axis(1) if isinstance(shared, View) else shared)


def _slots(address: Address | None, slot_shape: tuple[int, ...]) -> Tensor:
    return Tensor(address, dense_strides((1, *slot_shape), 4))


def _with_maps(spec: MlaSpec, cache: LatentCache[View], mla: MlaParams) -> HopperMlaParams:
    """A box has whole groups of eight rows of one page."""
    latent, rope = cache.latent.values, cache.rope.values
    box_keys = math.gcd(spec.tiles.keys, latent.shape[1])
    is_converted = spec.shape.is_widened or mla.scales_key_parts
    if spec.sparse or is_converted or box_keys % 8 or latent.size == 0 or latent.runs_backwards or rope.runs_backwards:
        return HopperMlaParams(None, None, 0, mla)
    latent_map, rope_map = (key_map(part if part.size else latent, box_keys) for part in (latent, rope))
    return HopperMlaParams(latent_map, rope_map, box_keys, mla)
