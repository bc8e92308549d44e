"""The launches of the MLA prolog: the down projections, the norms with the cache write, and the up projection."""

import math
from dataclasses import replace
from typing import Annotated

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.formats import GroupRule
from rtc_attn.core.limits import ceil_div
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperKernel
from rtc_attn.jit.structs import F32, I32, I64, U32, Divisor, Pointer, Struct, Tensor, divisor, tensor
from rtc_attn.ops.convert import Scaling, copied, in_vectors
from rtc_attn.ops.kv_cache.groups import GroupingParams
from rtc_attn.ops.mla.config import MAX_LATENT_DIM
from rtc_attn.ops.mla_prolog.problem import (
    MAX_QUERY_RANK,
    MX_GROUP_SIZE,
    CachePart,
    CacheWrite,
    Factor,
    MlaProlog,
    Norm,
    PageList,
    UpProjection,
)
from rtc_attn.ops.mla_prolog.project import launch_down, launch_up

MAX_BLOCK_TOKENS = 8  # that a block of the norm kernel takes in turn
_NO_GROUPS = GroupingParams(GroupRule.fitted, 0, 0.0, Tensor())


PROLOG_NORM_KERNEL = HelperKernel("mla_prolog/prolog_norm.cu", warps=16, shared_bytes=256)
QUANTIZE_QUERY_KERNEL = HelperKernel("mla_prolog/quantize_query.cu")
PAGE_SLOTS_KERNEL = HelperKernel("mla_prolog/page_slots.cu")

KERNEL_CONSTANTS = {"kMaxQueryRank": MAX_QUERY_RANK, "kMaxKeyRank": MAX_LATENT_DIM, "kMxGroupSize": MX_GROUP_SIZE}


class RmsNorm(Struct):
    gamma: Pointer  # bf16
    width: I32
    inverse_width: F32
    eps: F32
    factor: F32


class CqResult(Struct):
    """All arrays are dense. 8-bit values have scales or exponents."""

    values: Pointer
    scales: Pointer
    exponents: Pointer
    dtype: Dtype
    largest: F32


class KeyPart(Struct):
    cache: Tensor  # [page, slot, segment, channel]
    scale: Tensor  # [page, slot, 0, channel of the row]
    scaling: Scaling
    width: I32
    segment_bits: I32  # a segment has 2^segment_bits channels, or the whole row if that is fewer
    is_plain: I32  # bf16 with no scale, in segments that are dense and aligned


class PrologNormParams(Struct):
    down: Pointer  # fp32 [split, token, cq and latent and rope]
    split_stride: U32
    token_stride: U32
    splits: I32
    tokens: I32
    block_tokens: I32
    capacity: U32
    norms: Annotated[tuple[RmsNorm, ...], 2]  # of cq and of the latent
    smooth: Pointer
    cq: CqResult
    cos: Tensor  # bf16 [token, channel]
    sin: Tensor
    slots: Tensor  # with no data, token t goes to slot t
    block_size: Divisor
    parts: Annotated[tuple[KeyPart, ...], 2]  # the latent and the rope
    grouping: GroupingParams  # of 0 channels unless the rows are packed


class QuantizeQueryParams(Struct):
    """All arrays are dense."""

    source: Pointer  # fp32 [row, latent and rope]
    latent: Pointer  # of `dtype`
    rope: Pointer  # bf16
    scales: Pointer
    rope_factor: Tensor
    rows: U32
    latent_dim: I32
    rope_dim: I32
    dtype: Dtype
    largest: F32


class PageSlotsParams(Struct):
    pages: Tensor  # [sequence, entry]; or with ends, [0, entry]
    ends: Tensor
    slots: Pointer  # i32
    entries: I64  # in a row of `pages`
    sequences: I32
    tokens: I32
    page_count: U32
    block_size: I32


def launch_prolog(program: Program, problem: MlaProlog[View]) -> None:
    tokens, heads, latent_dim = problem.query.shape
    if not tokens:
        return
    # Every copy comes first, so that none stands between two kernels that overlap.
    problem = _readable(program, problem)
    slots = _slots(program, problem.write, tokens)
    down = launch_down(program, problem.x, (problem.w_dq, problem.w_dkv))
    cq = problem.cq or _scratch_like(program, problem.w_uq, tokens)
    _launch_norm(program, problem, down, slots, cq)
    up = UpProjection(cq, problem.w_uq, problem.w_uk, problem.cos, problem.sin, problem.query, problem.query_rope)
    if not problem.query_scale:
        launch_up(program, up)
        return

    rope_dim = problem.query_rope.shape[2]
    exact = program.scratch(Dtype.fp32, tokens, heads, latent_dim + rope_dim)
    latent, rope = exact.split(-1, latent_dim)
    launch_up(program, replace(up, query=latent, query_rope=rope))
    quantize = QuantizeQueryParams(
        source=exact.address,
        latent=problem.query.address,
        rope=problem.query_rope.address,
        scales=problem.query_scale.scales.address,
        rope_factor=tensor(problem.query_scale.rope_factor),
        rows=tokens * heads,
        latent_dim=latent_dim,
        rope_dim=rope_dim,
        dtype=problem.query.dtype,
        largest=problem.query.dtype.largest,
    )
    program.launch(QUANTIZE_QUERY_KERNEL, tokens * heads, quantize)


def _by_token(program: Program, view: View, rank: int) -> View:
    """With one axis for the tokens, where it has [B, S] and so more than `rank` axes."""
    if view.ndim == rank:
        return view
    sequences, length, *rest = view.shape
    if min(sequences, length) > 1 and view.strides[0] != length * view.strides[1]:
        view = copied(program, view, view.dtype)
    return view.relaid((sequences * length, *rest), (view.strides[length > 1], *view.strides[2:]))


def _readable(program: Program, problem: MlaProlog[View]) -> MlaProlog[View]:
    """With one axis for the tokens, and aligned rows in the small arrays that the norm kernel reads."""

    x = problem.x
    return replace(
        problem,
        x=Factor(
            _by_token(program, x.values, 2),
            x.scales and _by_token(program, x.scales, 1),
            x.exponents and _by_token(program, x.exponents, 2),
        ),
        q_norm=replace(problem.q_norm, gamma=in_vectors(program, problem.q_norm.gamma)),
        kv_norm=replace(problem.kv_norm, gamma=in_vectors(program, problem.kv_norm.gamma)),
        smooth=problem.smooth and in_vectors(program, problem.smooth),
        cos=in_vectors(program, _by_token(program, problem.cos, 2)),
        sin=in_vectors(program, _by_token(program, problem.sin, 2)),
    )


def _slots(program: Program, write: CacheWrite[View], tokens: int) -> View | None:
    given = write.slots
    if not isinstance(given, PageList):
        return _flat_indices(program, given) if given and given.ndim == 2 else given
    slots, sequences = program.scratch(Dtype.int32, tokens), (given.ends or given.pages).shape[0]
    page_count, block_size = write.latent.values.shape[:2]
    find = PageSlotsParams(
        pages=tensor(given.pages),
        ends=tensor(given.ends),
        slots=slots.address,
        entries=given.pages.shape[1],
        sequences=sequences,
        tokens=tokens,
        page_count=page_count,
        block_size=block_size,
    )
    program.launch(PAGE_SLOTS_KERNEL, sequences + 1, find)
    return slots


def _flat_indices(program: Program, indices: View) -> View:
    """[B, S] as [T]. A copy moves them as bytes, since `convert` has no integer types that wide."""
    as_bytes = indices.relaid((*indices.shape, indices.dtype.itemsize), (*indices.strides, 1))
    flat = _by_token(program, as_bytes.reinterpreted(Dtype.int8), 2)
    return flat.relaid(flat.shape[:1], flat.strides[:1]).reinterpreted(indices.dtype)


def _scratch_like(program: Program, weight: Factor[View], tokens: int) -> Factor[View]:
    """Scratch for tokens that will be multiplied by a weight, in its dtype and with scales of its kind."""
    depth = weight.values.shape[0]
    return Factor(
        program.scratch(weight.values.dtype, tokens, depth),
        weight.scales and program.scratch(Dtype.fp32, tokens),
        weight.exponents and program.scratch(Dtype.uint8, tokens, depth // MX_GROUP_SIZE),
    )


def _launch_norm(program: Program, problem: MlaProlog[View], down: View, slots: View | None, cq: Factor[View]) -> None:
    (splits, tokens, _), write = down.shape, problem.write
    block_tokens = min(ceil_div(tokens, program.chip.num_sms), MAX_BLOCK_TOKENS)
    pages, block_size = write.latent.values.shape[:2]
    norm = PrologNormParams(
        down=down.address,
        split_stride=down.strides[0] if splits > 1 else 0,
        token_stride=down.strides[1],
        splits=splits,
        tokens=tokens,
        block_tokens=block_tokens,
        capacity=pages * block_size,
        norms=(_norm(problem.q_norm), _norm(problem.kv_norm)),
        smooth=problem.smooth.address if problem.smooth else None,
        cq=CqResult(
            values=cq.values.address,
            scales=cq.scales.address if cq.scales else None,
            exponents=cq.exponents.address if cq.exponents else None,
            dtype=cq.values.dtype,
            largest=cq.values.dtype.largest,
        ),
        cos=tensor(problem.cos),
        sin=tensor(problem.sin),
        slots=tensor(slots),
        block_size=divisor(block_size),
        parts=(_key_part(write, write.latent), _key_part(write, write.rope)),
        grouping=GroupingParams.of(write.grouping, write.latent.values.dtype) if write.grouping else _NO_GROUPS,
    )
    program.launch_blocks(PROLOG_NORM_KERNEL, 2 * ceil_div(tokens, block_tokens), norm)


def _norm(norm: Norm[View]) -> RmsNorm:
    return RmsNorm(norm.gamma.address, norm.gamma.size, 1 / norm.gamma.size, norm.eps, norm.factor)


def _key_part(write: CacheWrite[View], part: CachePart[View]) -> KeyPart:
    return KeyPart(
        cache=tensor(part.values),
        scale=tensor(part.scale),
        scaling=Scaling.multiply if write.multiplies or part.scale is None else Scaling.divide,
        width=math.prod(part.values.shape[2:]),
        segment_bits=(part.values.shape[3] - 1).bit_length(),
        is_plain=part.values.dtype is Dtype.bf16 and part.scale is None and part.values.has_vector_rows,
    )
