"""The checks of `flash_attn_with_kvcache`, which appends to a cache and then attends to it."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rtc_attn.compat.flash_attn.extend_cache import (
    ExtendCache,
    NewKeys,
    launch_extend_cache,
    lengths_before,
    reference_extend_cache,
)
from rtc_attn.compat.flash_attn.forward import check_forward, launch_forward, reference_forward
from rtc_attn.core.arguments import Arguments, check_flag, check_shape, check_writable
from rtc_attn.core.dtypes import INDICES, Dtype
from rtc_attn.core.limits import MAX_LENGTH
from rtc_attn.core.numerics import Array
from rtc_attn.core.views import Address, View
from rtc_attn.jit.program import Program
from rtc_attn.ops.attention.batch import check_lengths, check_pages, new_keys_alone
from rtc_attn.ops.attention.checks import check_attention, check_paged_attention, holder_of
from rtc_attn.ops.attention.problem import Attention, Batch
from rtc_attn.ops.kv_cache.layout import check_cache_alignment, disjoint_sides
from rtc_attn.ops.rope import Rotation, check_positions, check_rotation, count_positions
from rtc_attn.ops.varlen import check_tokens, count_tokens, tokens_of, with_token_axis
from rtc_attn.runtime.host import Host
from rtc_attn.runtime.operation import Operation

ROTARY_MULTIPLE = 16


def _check(
    args: Arguments, has_one_length: bool, rotary_interleaved: object, packed_q_len: int | None, **keywords: Any
) -> ExtendCache[View]:
    """`has_one_length` tells that cache_seqlens is an integer. `packed_q_len` stands for the Sq of a packed q."""
    upstream = replace(args, given=dict(args.given))  # check_forward renames them, and takes "k" and "v" for the cache
    check = _check_paged if "page_table" in args.given else check_attention
    problem = check_forward(args, check, names=("q", "k_cache", "v_cache"), **keywords)
    interleaved = check_flag("rotary_interleaved", rotary_interleaved)
    tables = [name for name in ("rotary_cos", "rotary_sin") if name in upstream.given]
    length = 0 if has_one_length else None

    if "k" not in upstream.given and "v" not in upstream.given:
        if tables:
            raise ValueError(f"{tables[0]} was given without k and v; only a call that appends can rotate")
        return ExtendCache(problem, None, length)
    if length is None and problem.batch.seq_lens is None:
        raise ValueError("cache_seqlens is None; k and v need it to tell where they go")
    new = _check_new_keys(upstream, problem)
    if has_one_length:
        added = new.tokens.rows if new.tokens.cu_seqlens else new.tokens.columns
        problem = replace(problem, hints=replace(problem.hints, longest_k=problem.hints.longest_k + added))
    if tables:
        starts = upstream.optional("rotary_seqlens", INDICES, "[B]")
        new = replace(
            new,
            rotation=_check_rotation(upstream, interleaved, problem),
            starts=starts and check_shape(starts, (problem.batch.sequences,), "to match the sequences of q"),
            queries_advance=bool(keywords["causal"]) or _hides_keys(problem.batch, packed_q_len),
        )
    return ExtendCache(problem, new, length)


def _check_paged(args: Arguments, **keywords: Any) -> Attention[View]:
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
    if batch.sequences and not tokens.cu_seqlens and tokens.columns > batch.max_slots:
        raise ValueError(f"k has {tokens.columns} new keys; a row of {holder_of(problem)} holds only {batch.max_slots}")
    return NewKeys(with_token_axis(k), with_token_axis(v), tokens)


def _check_rotation(args: Arguments, interleaved: bool, problem: Attention[View]) -> Rotation[View]:
    rotation = check_rotation(args, "rotary_cos", "rotary_sin", interleaved, problem.q.values)
    positions, pairs = rotation.cos.shape
    if 2 * pairs % ROTARY_MULTIPLE:
        raise ValueError(f"rotary_cos rotates {2 * pairs} channels; it needs a multiple of {ROTARY_MULTIPLE}")
    if problem.block_table and positions < problem.batch.max_slots:
        raise ValueError(
            f"rotary_cos has {positions} positions; it needs the {problem.batch.max_slots} that a row of "
            "page_table holds"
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
    count = new.tokens.columns if new and not new.tokens.cu_seqlens else 0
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
    before = after = lengths_before(batch, problem.length)
    check_lengths(replace(batch, seq_lens=before), holder)
    if new:
        tokens = host(new.tokens)
        check_tokens(tokens, "cu_seqlens_k_new")
        _check_capacity(before, count_tokens(tokens), batch.max_slots, holder)
        after = before + count_tokens(tokens)
        if new.rotation:
            starts = host(new.starts) if new.starts else before
            for rotated, advances in ((tokens, True), (host(problem.query_tokens), new.queries_advance)):
                positions = count_positions(rotated, starts, advances)
                check_positions(rotated, positions, "rotary_cos", new.rotation.cos.shape[0])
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


def _launch(program: Program, problem: ExtendCache[View]) -> None:
    for cache in (problem.attention.k, problem.attention.v):  # an unpaged one would otherwise be copied at every step
        check_cache_alignment(cache.values)
    launch_forward(program, launch_extend_cache(program, problem))


def _reference(problem: ExtendCache[Array]) -> None:
    reference_forward(reference_extend_cache(problem))


WITH_KVCACHE = Operation(
    check=_check,
    launch=_launch,
    reference=_reference,
    check_indices=_check_indices,
    bind=_bind,
    index_lists=(
        *("cache_seqlens", "cache_batch_idx", "cache_leftpad", "page_table"),
        *("cu_seqlens_q", "cu_seqlens_k_new", "rotary_seqlens"),
    ),
)
