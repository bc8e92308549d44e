"""`flash_attn_with_kvcache`, which rotates and appends the new keys and then attends to the cache."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Generic

import numpy as np

from rtc_attn.compat.flash_attn.forward import check_forward, launch_forward, reference_forward
from rtc_attn.compat.scalars import integer, is_symbolic
from rtc_attn.core.arguments import Arguments, check_flag, check_shape, check_writable
from rtc_attn.core.dtypes import INDICES, Dtype
from rtc_attn.core.limits import MAX_LENGTH, check_head_dim
from rtc_attn.core.numerics import Array
from rtc_attn.core.views import A, Address, View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperKernel
from rtc_attn.jit.structs import I32, RUNTIME_SCALAR, U32, Pointer, RuntimeScalar, Struct, Tensor, tensor
from rtc_attn.ops.attention.batch import check_lengths, check_pages, new_keys_alone
from rtc_attn.ops.attention.checks import check_attention, check_paged_attention, holder_of
from rtc_attn.ops.attention.problem import Attention, Batch
from rtc_attn.ops.kv_cache.layout import PageTable, check_cache_alignment, disjoint_sides
from rtc_attn.ops.rope import (
    NO_ROTATION,
    RotatedCopy,
    Rotation,
    check_positions,
    check_rotation,
    count_positions,
    rotated,
)
from rtc_attn.ops.varlen import Tokens, TokensParams, flattened, tokens_of, with_token_axis
from rtc_attn.runtime.host import Host
from rtc_attn.runtime.operation import Operation

ROTARY_MULTIPLE = 16


@dataclass(frozen=True)
class NewKeys(Generic[A]):
    k: A  # [rows, seq_len, Hk, D]
    v: A
    tokens: Tokens[A]
    rotation: Rotation[A] | None = None  # of these keys, and of the queries
    starts: A | None = None  # [B]: where the positions of both start, if not at the sequence's length
    queries_advance: bool = True  # or all queries of a sequence have its first position


@dataclass(frozen=True)
class ExtendCache(Generic[A]):
    """What comes before `attention`, whose lengths do not count the new keys yet and whose q is not rotated yet."""

    attention: Attention[A]
    new: NewKeys[A] | None
    length: int | None  # of every sequence, in place of seq_lens. It is the call's runtime scalar
    counted: Tokens[A] | None = None  # or their counts stand in place of seq_lens


def one_length(cache_seqlens: Any) -> Any:
    """The integer that stands for all lengths, or None if `cache_seqlens` is not one."""
    is_one = isinstance(cache_seqlens, (int, float)) or getattr(cache_seqlens, "ndim", None) == 0
    return integer("cache_seqlens", cache_seqlens, 0) if is_one or is_symbolic(cache_seqlens) else None


def _check(args: Arguments, packed_q_len: int | None, **keywords: Any) -> ExtendCache[View]:
    """`packed_q_len` stands for the Sq of a packed q."""
    return check_with_cache(args, partial(_hides_keys, packed_q_len=packed_q_len), **keywords)


def check_with_cache(
    args: Arguments,
    is_local: Callable[[Batch[View]], bool],
    appends: bool,
    has_one_length: bool,
    rotary_interleaved: object,
    **keywords: Any,
) -> ExtendCache[View]:
    """`is_local` tells whether a call counts as windowed, and `has_one_length` that cache_seqlens is an integer."""
    upstream = replace(args, given=dict(args.given))  # check_forward renames them, and takes "k" and "v" for the cache
    check = check_paged if "page_table" in args.given else check_attention
    problem = check_forward(args, check, names=("q", "k_cache", "v_cache"), **keywords)
    for cache in (problem.k.values, problem.v.values):  # which is too large to pad at every step
        check_head_dim(f"the head size of {cache.name}", cache.shape[3], cache.dtype)
    interleaved = check_flag("rotary_interleaved", rotary_interleaved)
    tables = [name for name in ("rotary_cos", "rotary_sin") if name in upstream.given]
    length = 0 if has_one_length else None

    if not appends:
        if tables:
            raise ValueError(f"{tables[0]} was given without k and v; only a call that appends can rotate")
        return ExtendCache(problem, None, length)
    if length is None and problem.batch.seq_lens is None:
        raise ValueError("cache_seqlens is None; k and v need it to tell where they go")
    new = _check_new_keys(upstream, problem)
    if has_one_length:
        added = new.tokens.rows if new.tokens.cu_seqlens else new.tokens.seq_len
        problem = replace(problem, hints=replace(problem.hints, max_seqlen_k=problem.hints.max_seqlen_k + added))
    if tables:
        starts = upstream.optional("rotary_seqlens", INDICES, "[B]")
        new = replace(
            new,
            rotation=_check_rotation(upstream, interleaved, problem),
            starts=starts and check_shape(starts, (problem.batch.sequences,), "to match the sequences of q"),
            queries_advance=bool(keywords["causal"]) or is_local(problem.batch),
        )
    return ExtendCache(problem, new, length)


def check_paged(args: Arguments, **keywords: Any) -> Attention[View]:
    """Our paged call always has an array of lengths, so one that is never read stands in for a missing one."""
    check = partial(check_paged_attention, args, layout="NHD", kv_format=None, **keywords)
    count = tokens_of(args, args.array("q", list(Dtype)), "cu_seqlens_q").sequences
    if "seq_lens" in args.given:
        return check()
    args.given["seq_lens"] = View.dense("q", Dtype.int32, (count,), Address("q"))
    problem = check()
    return replace(problem, batch=replace(problem.batch, seq_lens=None))


def _check_new_keys(args: Arguments, problem: Attention[View]) -> NewKeys[View]:
    k_cache, v_cache = check_writable(problem.k.values), check_writable(problem.v.values)
    layout = "[T, Hk, D] with cu_seqlens_k_new" if "cu_seqlens_k_new" in args.given else "[B, Sn, Hk, D]"
    k, v = (args.array(name, [k_cache.dtype], layout) for name in "kv")
    if k_cache.shape == v_cache.shape:  # else the values may be channels of the keys, as in MLA
        args.disjoint.append(disjoint_sides(k_cache, v_cache, (k, v)))
    check_shape(k, (*k.shape[:-2], *k_cache.shape[2:]), "to match k_cache")
    check_shape(v, (*k.shape[:-2], *v_cache.shape[2:]), "to match k and v_cache")

    tokens, batch = tokens_of(args, k, "cu_seqlens_k_new"), problem.batch
    if tokens.sequences != batch.sequences:
        raise ValueError(
            f"{(tokens.cu_seqlens or k).name} has {tokens.sequences} sequences; it needs the {batch.sequences} of q"
        )
    if batch.sequences and not tokens.cu_seqlens and tokens.seq_len > batch.max_slots:
        raise ValueError(f"k has {tokens.seq_len} new keys; a row of {holder_of(problem)} holds only {batch.max_slots}")
    return NewKeys(with_token_axis(k), with_token_axis(v), tokens)


def _check_rotation(args: Arguments, interleaved: bool, problem: Attention[View]) -> Rotation[View]:
    rotation = check_rotation(args, "rotary_cos", "rotary_sin", interleaved, problem.q.values)
    positions, pairs = rotation.cos.shape
    if 2 * pairs % ROTARY_MULTIPLE:
        raise ValueError(f"rotary_cos rotates {2 * pairs} channels; it needs a multiple of {ROTARY_MULTIPLE}")
    if problem.block_table and positions < problem.batch.max_slots:
        raise ValueError(
            f"rotary_cos has {positions} positions; it needs the {problem.batch.max_slots} that a row of "
            f"{holder_of(problem)} holds"
        )
    return rotation


def _hides_keys(batch: Batch[View], packed_q_len: int | None) -> bool:
    """Whether the window or the chunk could hide a key, which upstream decides from the sizes alone."""
    left, right = batch.window
    q_len = batch.q_len if packed_q_len is None else min(packed_q_len, MAX_LENGTH)
    return batch.chunk > 0 or left < batch.max_slots - 1 or right < q_len - 1


def _bind(problem: ExtendCache[View], length: int) -> ExtendCache[View]:
    """An integer cache_seqlens shows on the host whether batched tokens fit the cache and the rotary tables."""
    batch, new = problem.attention.batch, problem.new
    count = new.tokens.seq_len if new and not new.tokens.cu_seqlens else 0
    if length + count > (batch.max_slots if batch.sequences else MAX_LENGTH):
        raise ValueError(
            f"cache_seqlens is {length}, with {count} new keys to follow; a row of {holder_of(problem.attention)} "
            f"holds only {batch.max_slots}"
        )
    if new and new.rotation and not new.starts:
        rows = new.rotation.cos.shape[0]
        needed = length + max(count, batch.q_len if new.queries_advance and not batch.cu_seqlens_q else 0)
        if needed > rows:
            raise ValueError(f"rotary_cos has {rows} positions; with a cache_seqlens of {length} it needs {needed}")
    return ExtendCache(problem.attention, new, length)


def _check_indices(problem: ExtendCache[View], host: Host) -> None:
    holder, new = holder_of(problem.attention), problem.new
    batch: Batch[Array] = host(problem.attention.batch)
    counted = host(problem.counted) if problem.counted else None
    if counted:
        counted.check("cu_seqlens_k")
    before = after = _lengths_before(batch, problem.length, counted)
    check_lengths(replace(batch, seq_lens=before), holder)
    if new:
        tokens = host(new.tokens)
        tokens.check("cu_seqlens_k_new")
        _check_capacity(before, tokens.counts(), batch.max_slots, holder)
        after = before + tokens.counts()
        if new.rotation:
            starts = host(new.starts) if new.starts else before
            for which, advances in ((tokens, True), (batch.tokens, new.queries_advance)):
                positions = count_positions(which, starts, advances)
                check_positions(which, positions, "rotary_cos", new.rotation.cos.shape[0])
    if problem.attention.block_table:
        table = host(problem.attention.block_table)
        for touched in (new_keys_alone(batch, before, after), replace(batch, seq_lens=after)):
            check_pages(touched, table, holder, *problem.attention.k.values.shape[:2])


def _check_capacity(lengths: Array, counts: Array, row_slots: int, holder: str) -> None:
    for index in np.flatnonzero(lengths + counts > row_slots)[:1]:
        raise ValueError(
            f"sequence {index} has a length of {lengths[index]} and {counts[index]} new keys; "
            f"its row of {holder} holds at most {row_slots}"
        )


EXTEND_CACHE_KERNEL = HelperKernel("compat/extend_cache.cu")


class ExtendCacheParams(Struct):
    copies: Annotated[tuple[RotatedCopy, ...], 3]  # k and v to their caches, and q to scratch
    warps: Annotated[tuple[U32, ...], 3]
    table: PageTable
    cache_rows: Tensor
    cache_row_count: U32
    seq_lens: Tensor
    length: RuntimeScalar  # of every sequence, if seq_lens has no data
    new_lens: Pointer
    starts: Tensor  # of the rotary positions
    queries_advance: I32


def _launch(program: Program, problem: ExtendCache[View]) -> None:
    for cache in (problem.attention.k, problem.attention.v):  # an unpaged one would otherwise be copied at every step
        check_cache_alignment(cache.values)
    launch_forward(program, _launch_extend(program, problem))


def _launch_extend(program: Program, problem: ExtendCache[View]) -> Attention[View]:
    """Returns the attention that is left to do."""
    attention, batch, new = problem.attention, problem.attention.batch, problem.new
    if new is None and problem.length is None and problem.counted is None:
        return attention

    # The kernel adds the counts of the keys' tokens to the lengths, even if it has nothing to copy.
    tokens = TokensParams.of(problem.counted or Tokens(batch.sequences, 0, 0))
    copies = [RotatedCopy(Tensor(), Tensor(), tokens, NO_ROTATION, 0, 0, 0, 0, False)] * 3
    q = attention.q.values
    if new:
        copies[0] = RotatedCopy.of(new.k, attention.k.values, new.tokens, new.rotation)
        copies[1] = RotatedCopy.of(new.v, attention.v.values, new.tokens, None)
        if new.rotation:
            q = program.scratch(q.dtype, *q.shape)
            copies[2] = RotatedCopy.of(attention.q.values, q, batch.tokens, new.rotation)

    pages, block_size = attention.k.values.shape[:2]
    lengths = program.scratch(Dtype.int32, batch.sequences)
    extend = ExtendCacheParams(
        copies=tuple(copies),
        warps=tuple(program.warps_for(copy.threads) for copy in copies),
        table=PageTable.of(attention.block_table, pages, block_size, batch.max_slots),
        cache_rows=tensor(batch.cache_rows),
        cache_row_count=batch.cache_row_count,
        seq_lens=tensor(batch.seq_lens),
        length=None if problem.length is None else Address(RUNTIME_SCALAR),
        new_lens=lengths.address,
        starts=tensor(new.starts if new else None),
        queries_advance=bool(new and new.queries_advance),
    )
    program.launch(EXTEND_CACHE_KERNEL, sum(extend.warps) + program.warps_for(batch.sequences), extend)
    return replace(attention, batch=replace(batch, seq_lens=lengths), q=replace(attention.q, values=q))


def _reference(problem: ExtendCache[Array]) -> None:
    reference_forward(_reference_extend(problem))


def _reference_extend(problem: ExtendCache[Array]) -> Attention[Array]:
    """Returns the attention that is left to do."""
    attention, batch, new = problem.attention, problem.attention.batch, problem.new
    lengths, q = _lengths_before(batch, problem.length, problem.counted), attention.q.values
    if new:
        k, starts = new.k, lengths if new.starts is None else new.starts
        if new.rotation:
            k = rotated(k, new.rotation, count_positions(new.tokens, starts))
            q = rotated(q, new.rotation, count_positions(batch.tokens, starts, new.queries_advance))
        sequence, index = new.tokens.locate()
        page, offset = sequence if batch.cache_rows is None else batch.cache_rows[sequence], lengths[sequence] + index
        if attention.block_table is not None:
            entry, offset = np.divmod(offset, attention.k.values.shape[1])
            page = attention.block_table[page, entry]
        for cache, source in ((attention.k, k), (attention.v, new.v)):
            cache.values[page, offset] = flattened(source)[: len(sequence)]
        lengths = lengths + new.tokens.counts()
    return replace(attention, batch=replace(batch, seq_lens=lengths), q=replace(attention.q, values=q))


def _lengths_before(batch: Batch[Array], length: int | None, counted: Tokens[Array] | None) -> Array:
    if counted:
        return counted.counts()
    if batch.seq_lens is not None:
        return batch.seq_lens.astype(np.int64)
    return np.full(batch.sequences, batch.max_slots if length is None else length, np.int64)


WITH_KVCACHE = Operation(
    _check,
    _launch,
    _reference,
    _check_indices,
    bind=_bind,
    name="flash_attn_with_kvcache",
    results=("out", "lse"),
    length_hints=("max_seqlen_q", "max_seqlen_k"),
    writes_if={"appends": ("k_cache", "v_cache")},
    index_lists=(
        *("cache_seqlens", "cache_batch_idx", "cache_leftpad", "page_table", "block_table"),
        *("cu_seqlens_q", "cu_seqlens_k", "cu_seqlens_k_new", "rotary_seqlens"),
    ),
    float_lists=("alibi_slopes",),
)
