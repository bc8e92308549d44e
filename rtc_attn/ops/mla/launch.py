"""The launches of MLA: the copies that it needs, one of its two kernels, and the combine of any splits."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace

from rtc_attn.core.dtypes import FLOAT16S, Dtype
from rtc_attn.core.limits import MAX_LENGTH, MAX_PAGES, ceil_div
from rtc_attn.core.targets import Chip, Target
from rtc_attn.core.views import Address, View, dense_strides
from rtc_attn.jit.program import Program
from rtc_attn.jit.structs import Tensor, divisor, tensor
from rtc_attn.ops.attention.dispatch import readable_per_head, stand_in
from rtc_attn.ops.attention.params import BatchParams, Output, Scoring, key_map, per_query
from rtc_attn.ops.attention.problem import Batch, Packing, Scaled
from rtc_attn.ops.attention.split_kv import (
    TOLERATED_IDLE,
    Partials,
    Partitioning,
    Schedule,
    even_partitions,
    launch_combine,
)
from rtc_attn.ops.convert import Convert, in_vectors, launch_convert
from rtc_attn.ops.kv_cache.layout import check_cache_alignment
from rtc_attn.ops.mla.config import MlaShape, MlaSpec, mla_spec, row_choices, shape_of_rows
from rtc_attn.ops.mla.params import BOUNDARY_KEYS, HopperMlaParams, KeyPool, MlaParams, QueryPart
from rtc_attn.ops.mla.problem import KeyList, LatentCache, Mla
from rtc_attn.ops.varlen import TokensParams

MAX_SLOTS = 2**31  # of a cache that sparse attention reads by slot
MAX_WAVES = 4
SLICE_COST = 10  # in tiles
MAX_SPLIT_COST = 2**16  # a partial row costs about a 256th of a tile; the limit keeps the kernels' sums in range
UNSPLIT_KEYS = 256  # what a block reads while an empty combine would run. Every four rows to combine add one
FEW_ROWS = 16  # for which the warp-level kernel has half that pace
SHORT_PARTITION_KEYS = 1024
INVARIANT_PARTIAL_ROWS = 512  # of a sequence; each takes 2 KB of scratch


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
        with _readable(program, problem) as taken:
            _launch(program, taken)


def _shape(problem: Mla[View]) -> MlaShape:
    latent, rope, scales = problem.cache.latent.values, problem.cache.rope.values, problem.cache.group_scales
    dtypes = problem.q_latent.values.dtype, latent.dtype, rope.dtype if rope.shape[3] or scales else latent.dtype
    if scales:
        return shape_of_rows(*dtypes, latent.shape[3], rope.shape[3], scales.shape[3])
    return MlaShape(*dtypes, latent.shape[3], rope.shape[3], problem.out.shape[3])


def _differ(latent: Scaled[View], rope: Scaled[View]) -> bool:
    return rope.values.shape[3] > 0 and replace(rope, values=latent.values) != latent


def _launch(program: Program, problem: Mla[View]) -> None:
    cache, shape, is_sparse = problem.cache, _shape(problem), bool(problem.lists)
    heads, kv_heads = problem.out.shape[2], cache.latent.values.shape[2]
    gqa_ratio = heads // kv_heads
    scales_queries = _differ(problem.q_latent, problem.q_rope)
    scales_keys = _differ(cache.latent, cache.rope) or cache.latent.per_token is not None
    has_score_mods = problem.changes_scores or scales_queries or scales_keys

    slices = _sparse_slices(problem) if is_sparse else _dense_slices(program.chip, shape, problem, gqa_ratio)
    batch = BatchParams.of(slices)
    groups, group_rows = (batch.q_len, heads) if is_sparse else (kv_heads, batch.q_len * gqa_ratio)
    spec = mla_spec(program.chip.target, shape, group_rows, is_sparse, has_score_mods)
    head_tiles = groups * ceil_div(group_rows, spec.rows)
    schedule = _choose_schedule(program.chip, spec, problem, batch, head_tiles)
    if (small := spec.small_batch_spec) and gqa_ratio <= small.rows:
        program.alternatives += [spec, small]
        if group_rows <= small.rows and _is_small(batch, schedule.num_partitions) and not problem.batch_invariant:
            spec = small  # with the same partitions, so that a plan still fits

    partial_shape = (batch.q_len, heads, shape.v_dim)
    never_splits = problem.max_logits is not None  # which the combine kernel cannot merge
    partials = Partials()
    if not never_splits:
        partials = Partials.allocate(program, schedule, batch.num_slices, batch.q_len * heads, shape.v_dim)
    mla = MlaParams(
        head_tiles=head_tiles,
        group_rows=group_rows,
        gqa_ratio=divisor(gqa_ratio),
        never_splits=never_splits,
        scales_query_parts=scales_queries,
        scales_key_parts=scales_keys,
        schedule=schedule,
        batch=batch,
        table=tensor(problem.block_table if problem.batch.max_slots else None),  # an empty one has no entry to read
        owners=TokensParams(tensor(problem.batch.cu_seqlens_q), problem.batch.sequences, batch.q_rows, 1),
        pools=_pools(problem, scales_keys),
        q=tuple(_query_part(slices, part) for part in (problem.q_latent, problem.q_rope)),
        k_scale=Tensor() if scales_keys else tensor(cache.latent.per_sequence),
        key_part_scales=(_key_scale(cache.latent), _key_scale(cache.rope)),
        scoring=Scoring.of(problem),
        partials=partials,
        partial_out=_slots(partials.out, partial_shape),
        partial_lse=_slots(partials.denominators, (*partial_shape[:2], 2)),
        output=Output.of(problem),
        max_logits=tensor(problem.max_logits),
    )
    blocks = schedule.num_partitions * head_tiles
    program.launch_blocks(spec, blocks, _with_maps(spec, cache, mla) if spec.is_hopper else mla)
    launch_combine(program, batch, schedule, partials, mla.output, problem.batch_invariant)


def mla_partitioning(chip: Chip, spec: MlaSpec, head_tiles: int, num_slices: int, rows: int) -> Partitioning:
    """As many as fill the chip, in as few waves as leave little of it idle. A slice has `rows` (token, head) pairs."""
    places = [waves * chip.num_sms * spec.tiles.blocks_per_sm for waves in range(1, MAX_WAVES + 1)]
    most = max(min(places, key=lambda n: max(n % head_tiles / n, TOLERATED_IDLE)) // head_tiles, 1)
    count = even_partitions(most, num_slices, True)
    return Partitioning(count, most, BOUNDARY_KEYS, SLICE_COST, split_cost=min(rows, MAX_SPLIT_COST))


def _dense_slices(chip: Chip, shape: MlaShape, problem: Mla[View], gqa_ratio: int) -> Batch[View]:
    """A slice of a packed q has as many tokens as fill a block, or as its longest sequence seems to have."""
    batch, longest = problem.batch, problem.hints.max_seqlen_q
    if batch.packing is Packing.batched:
        return batch
    tokens = max(row_choices(chip.target, shape)[-1] // gqa_ratio, 1)
    if not problem.batch_invariant and (longest or batch.q_rows <= batch.sequences):
        tokens = min(tokens, longest or 1)
    return replace(batch, q_len=tokens)


def _sparse_slices(problem: Mla[View]) -> Batch[View]:
    """A slice is a row of q, and its length is that of its lists. Only the schedule takes the lengths from here."""
    first, *others = problem.lists
    rows, q_len = problem.out.shape[:2]
    entries = sum(one.indices.shape[2] for one in problem.lists)
    if entries > MAX_LENGTH // 2:
        raise ValueError(f"{first.indices.name} lists {entries} keys for a token; the limit is {MAX_LENGTH // 2}")
    lengths = None if others or problem.batch_invariant else first.lengths
    return Batch(rows, lengths, None, None, Packing.batched, rows, q_len, (MAX_LENGTH, MAX_LENGTH), 0, entries)


def _choose_schedule(chip: Chip, spec: MlaSpec, problem: Mla[View], batch: BatchParams, head_tiles: int) -> Schedule:
    rows = batch.q_len * problem.out.shape[2]
    partitioning = mla_partitioning(chip, spec, head_tiles, batch.num_slices, rows)
    is_slow = rows <= FEW_ROWS and (spec.small_batch_spec is not None or not spec.is_hopper)
    unsplit_keys = UNSPLIT_KEYS // (2 if is_slow else 1) + batch.num_slices * rows // 4
    if problem.batch_invariant:
        has_many_slices = spec.sparse or batch.packing is not Packing.batched
        splits = 1 if has_many_slices else INVARIANT_PARTIAL_ROWS // rows
    elif problem.hints.num_splits:
        splits = min(problem.hints.num_splits, 2 * MAX_WAVES * chip.num_sms // (batch.num_slices * head_tiles))
    elif batch.num_slices <= partitioning.num_partitions and batch.longest_slice <= unsplit_keys:
        splits = 1
    else:
        return partitioning.schedule(batch, problem.plan)
    return Schedule.fixed(batch, splits)


def _is_small(batch: BatchParams, num_partitions: int) -> bool:
    """Whether the arrays' sizes show that a partition is a short part of one slice."""
    keys = batch.num_slices * batch.longest_slice
    return batch.num_slices <= num_partitions and keys <= num_partitions * SHORT_PARTITION_KEYS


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
            is_nvfp4=cache.group_scales is not None and cache.group_scales.dtype is Dtype.fp8_e4m3,
            rope_distance=distances[0] or 0,
            scales_distance=distances[1] or 0,
            latent=tensor(latent),
            rope=tensor(cache.rope.values),
            group_scales=tensor(cache.group_scales),
            block_size=divisor(block_size),
            pages=min(pages, MAX_PAGES),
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


def _product_dtype(target: Target, problem: Mla[View]) -> Dtype:
    """A 16-bit rope part of a packed row is converted as it is loaded, so its type does not bind."""
    parts = [problem.q_latent, problem.q_rope, problem.cache.latent]
    parts += [] if problem.cache.group_scales else [problem.cache.rope]
    wide = next((part.values for part in parts if part.values.dtype in FLOAT16S), None)
    if wide is None:
        return target.default_float16
    target.check_multiplies(wide.name, wide.dtype)
    return wide.dtype


@contextlib.contextmanager
def _readable(program: Program, problem: Mla[View]) -> Iterator[Mla[View]]:
    """The problem as the kernels can take it. Leaving the block finishes the result.

    The kernels know no scale that varies along the channels. Those of the keys multiply the queries and the result.
    """
    dtype, out, cache = _product_dtype(program.chip.target, problem), problem.out, problem.cache
    latent_scale, rope_scale = (_channel_scale(part, out.shape) for part in (cache.latent, cache.rope))
    is_direct = out.dtype in (dtype, Dtype.fp32) and out.has_vector_rows and latent_scale is None
    taken = replace(
        problem,
        q_latent=_queries(program, problem.q_latent, latent_scale, dtype),
        q_rope=_queries(program, problem.q_rope, rope_scale, dtype),
        cache=_keys(program, cache),
        lists=tuple(replace(one, cache=_keys(program, one.cache)) for one in problem.lists),
        sinks=readable_per_head(program, problem.sinks),
        alibi_slopes=readable_per_head(program, problem.alibi_slopes),
        out=out if is_direct else program.scratch(Dtype.fp32, *out.shape),
    )
    yield taken
    if not is_direct:
        _multiply(program, taken.out, latent_scale, out)


def _varies_by_channel(part: Scaled[View]) -> bool:
    return part.per_token is not None and part.per_token.shape[3] > 1


def _channel_scale(part: Scaled[View], out_shape: tuple[int, ...]) -> View | None:
    """A cache part's scales, as [row, token, KV head, query head of it, channel]."""
    if part.per_token is None or not _varies_by_channel(part):
        return None
    (_, _, kv_heads, width), (_, _, head_stride, stride) = part.per_token.shape, part.per_token.strides
    return part.per_token.relaid(
        (*out_shape[:2], kv_heads, out_shape[2] // kv_heads, width), (0, 0, head_stride, 0, stride)
    )


def _multiply(program: Program, source: View, scale: View | None, result: View) -> View:
    def like_scale(view: View) -> View:
        if scale is None or scale.ndim == 4:
            return view
        rows, tokens, heads, channels = view.strides
        return view.relaid(scale.shape, (rows, tokens, heads * scale.shape[3], heads, channels))

    launch_convert(program, Convert(like_scale(source), like_scale(result), scale, divides=False))
    return result


def _queries(program: Program, q: Scaled[View], key_scale: View | None, dtype: Dtype) -> Scaled[View]:
    values, own_scale = q.values, q.per_token if _varies_by_channel(q) else None
    scales = [scale for scale in (own_scale, key_scale) if scale]
    for scale in scales:
        result = program.scratch(dtype if scale is scales[-1] else Dtype.fp32, *values.shape)
        values = _multiply(program, values, scale, result)
    values = in_vectors(program, values, dtype)
    return Scaled(values, q.per_sequence, None if own_scale else q.per_token)


def _keys(program: Program, cache: LatentCache[View]) -> LatentCache[View]:
    def part(stored: Scaled[View]) -> Scaled[View]:
        return replace(stored, per_token=None) if _varies_by_channel(stored) else stored

    def no_pages(view: View) -> View:
        return replace(stand_in(program, view), shape=view.shape)

    if cache.latent.values.shape[0] == 0:
        latent, rope = (Scaled(no_pages(stored.values), stored.per_sequence) for stored in (cache.latent, cache.rope))
        return LatentCache(latent, rope, cache.group_scales and no_pages(cache.group_scales))
    return replace(cache, latent=part(cache.latent), rope=part(cache.rope))
