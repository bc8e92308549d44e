"""The launches of block attention: its input kernel, attention, and its output kernel if that has anything to do."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated

from rtc_attn.core.dtypes import FLOAT16S, QUANTIZED, Dtype
from rtc_attn.core.limits import MAX_LENGTH, MAX_THREADS, ceil_div
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperKernel
from rtc_attn.jit.structs import ABSENT, F32, F64, I32, U32, Divisor, Pointer, Struct, Tensor, divisor, tensor
from rtc_attn.ops.attention.dispatch import launch_attention
from rtc_attn.ops.attention.prefill import launch_prefill
from rtc_attn.ops.attention.problem import Attention, Hints, Packing, Scaled
from rtc_attn.ops.block_attention.problem import (
    HEAD_VEC_CHANNELS,
    BlockAttention,
    BlockRope,
    FoundScales,
    OutputStage,
    Phase,
    Rounding,
)
from rtc_attn.ops.convert import Scaling, fill, in_vectors
from rtc_attn.ops.kv_cache.layout import PageTable, check_cache_alignment
from rtc_attn.ops.merge_states import LseForm
from rtc_attn.ops.varlen import TokensParams

BLOCK_INPUT_KERNEL = HelperKernel("block_attention/block_input.cu", warps=2, leaves_room=True)
BLOCK_OUTPUT_KERNEL = HelperKernel("block_attention/block_output.cu")
RESIDENT_THREADS = 640  # of the input kernel, per SM
_NO_STAGE: OutputStage[View] = OutputStage(None, None, 1.0, False, Rounding())


class PhaseParams(Struct):
    rounding: Rounding
    max_tokens: U32
    max_length: U32


class BlockBatch(Struct):
    tokens: TokensParams
    seq_lens: Tensor
    prompt_lens: Tensor
    prefix: U32  # tokens
    prompts: PhaseParams
    continued: PhaseParams


class BlockRopeParams(Struct):
    cos: Tensor = ABSENT  # [sequence, position, column]
    sin: Tensor = ABSENT
    pairs: U32 = 0
    interleaved: I32 = False
    second_column: U32 = 0
    frequency_ratio: F64 = 0.0  # of one pair to the one before, or 0 if the tables serve all sequences


class BlockSide(Struct):
    cache: Tensor  # [page, slot, head, channel]
    scale: Tensor  # [sequence, head]: the one that a write applies
    dequant_scale: Tensor  # the one that attention applies; [page, slot, head] if it is found per token
    prefix: Tensor  # [sequence, token, head, channel]
    new_kv: Tensor  # [row, head, channel]: each sequence's prefix and new tokens, unquantised


class BlockInputParams(Struct):
    token_threads: U32
    prefix_threads: U32
    length_threads: U32
    vecs_per_head: Divisor
    heads: Divisor  # of qkv
    q_heads: U32
    kv_heads: U32
    width: U32
    dtype: Dtype  # the working type
    scaling: Scaling
    largest: F32  # of the cache's type
    warms_icache: I32  # by a run with no stores, while the kernel before it still runs
    finds: FoundScales
    only_measures: I32
    updates_qkv: I32
    hides_new_key: I32  # from the attention over the cache
    batch: BlockBatch
    table: PageTable
    qkv: Tensor  # [row, token, head, channel]
    qkv_scale: Tensor  # [head, channel]
    bias: Tensor
    rope: BlockRopeParams
    q: Tensor
    sides: Annotated[tuple[BlockSide, ...], 2]
    amaxes: Tensor  # [sequence, head of K or V] of prompts, or [row of new_kv, head, vec] of tokens
    cache_lens: Pointer
    new_kv_lens: Pointer  # with prompts apart
    new_kv_starts: Pointer


class NewKey(Struct):
    """What it takes to add a decoding token's own key to its attention over the cache."""

    denominators: Tensor = ABSENT  # [row, token, head], of that attention
    q: Tensor = ABSENT
    k: Tensor = ABSENT  # as BlockSide.new_kv
    v: Tensor = ABSENT
    bias: Tensor = ABSENT  # [sequence, head, token, key]
    scale: F32 = 0.0
    gqa_ratio: U32 = 1


class BlockOutputParams(Struct):
    batch: BlockBatch
    heads: U32
    width: U32
    dtype: Dtype  # the working type
    from_cache: Tensor  # [row, token, head, channel]
    from_prompts: Tensor
    new_key: NewKey
    shift: Tensor  # [0, 0, head, channel]
    smooth: Tensor
    scale: Tensor
    scaling: Scaling
    rounding: Rounding
    out: Tensor


@dataclass(frozen=True)
class _Scratch:
    """What the input kernel leaves for those after it."""

    q: View
    cache_lens: View
    new_kv: tuple[View, View] | None  # [rows, Hk, D]: each sequence's prefix and new keys or values, unquantised
    prompts: tuple[View, View] | None  # their lengths in that, and where every sequence starts in it
    hides_new_key: bool

    @staticmethod
    def of(program: Program, problem: BlockAttention[View]) -> _Scratch:
        q, k, count = problem.attention.q.values, problem.attention.k.values, problem.tokens.sequences
        is_apart = problem.apart is not None and count > 0
        has_prompts, hides_new_key = is_apart and problem.has_prompts, is_apart and k.dtype in QUANTIZED
        new_kv = prompts = None
        if has_prompts or hides_new_key:
            shape = (q.shape[0] + count * problem.prefix_length, *k.shape[2:])
            new_kv = program.scratch(q.dtype, *shape), program.scratch(q.dtype, *shape)
        if has_prompts:
            prompts = program.scratch(Dtype.int32, count), program.scratch(Dtype.int32, count + 1)
        lengths = program.scratch(Dtype.int32, count)
        return _Scratch(program.scratch(q.dtype, *q.shape), lengths, new_kv, prompts, hides_new_key)


def launch_block_attention(program: Program, problem: BlockAttention[View]) -> None:
    attention = problem.attention
    check_cache_alignment(attention.k.values)
    check_cache_alignment(attention.v.values)
    if attention.out.size == 0:
        return
    scratch = _Scratch.of(program, problem)
    _launch_input(program, problem, scratch)

    q = scratch.q
    cached = replace(attention, q=Scaled(q), batch=replace(attention.batch, seq_lens=scratch.cache_lens))
    if not (problem.stage or scratch.new_kv):
        return launch_attention(program, cached)

    cached = replace(cached, out=program.scratch(q.dtype, *q.shape))
    from_prompts = _launch_prompts(program, problem, cached, scratch)
    if from_prompts:
        cached = replace(cached, batch=replace(cached.batch, packing=Packing.short_sequences))
    if scratch.hides_new_key:
        out, denominators = (program.scratch(Dtype.fp32, *shape) for shape in (q.shape, (*q.shape[:-1], 2)))
        cached = replace(cached, out=out, lse=denominators, lse_form=LseForm.max_and_sum)
    launch_attention(program, cached)
    _launch_output(program, problem, cached, from_prompts, scratch)


def _launch_input(program: Program, problem: BlockAttention[View], scratch: _Scratch) -> None:
    attention, projections, count = problem.attention, problem.projections, problem.tokens.sequences
    rows, seq_len, heads, width = projections.qkv.shape
    pages, block_size, kv_heads, _ = attention.k.values.shape
    vecs_per_head = ceil_div(width, HEAD_VEC_CHANNELS)
    token_threads = rows * seq_len * heads * vecs_per_head
    prefix_threads = count * problem.prefix_length * 2 * kv_heads * vecs_per_head if problem.has_prompts else 0
    threads = token_threads + prefix_threads + count
    if threads >= MAX_THREADS:
        raise ValueError(f"qkv is too large: it would need {threads} threads, and the limit is {MAX_THREADS}")

    def side(index: int, cache: Scaled[View]) -> BlockSide:
        return BlockSide(
            cache=tensor(cache.values),
            scale=tensor(problem.quant_scales[index] if problem.quant_scales else cache.per_sequence),
            dequant_scale=tensor(cache.per_token or cache.per_sequence),
            prefix=_vectors(program, problem.prefix and problem.prefix[index]),
            new_kv=tensor(scratch.new_kv and scratch.new_kv[index]),
        )

    finds, amaxes = FoundScales.none, None
    if problem.finds_scales is FoundScales.per_token:
        new_kv_rows = rows * seq_len + count * problem.prefix_length
        finds, amaxes = FoundScales.per_token, program.scratch(Dtype.fp32, new_kv_rows, 2 * kv_heads, vecs_per_head)
    elif problem.finds_scales and problem.has_prompts:
        finds, amaxes = FoundScales.per_prompt, program.scratch(Dtype.fp32, count, 2 * kv_heads)
        fill(program, amaxes, 0.0)
    is_one_wave = threads <= program.chip.num_sms * RESIDENT_THREADS
    params = BlockInputParams(
        token_threads=token_threads,
        prefix_threads=prefix_threads,
        length_threads=count,
        vecs_per_head=divisor(vecs_per_head),
        heads=divisor(heads),
        q_heads=heads - 2 * kv_heads,
        kv_heads=kv_heads,
        width=width,
        dtype=scratch.q.dtype,
        scaling=Scaling.multiply if problem.quant_scales else Scaling.divide,
        largest=attention.k.values.dtype.largest,
        warms_icache=is_one_wave and amaxes is None,  # a warm-up run would store the scales that it finds
        finds=finds,
        only_measures=False,
        updates_qkv=projections.is_updated,
        hides_new_key=scratch.hides_new_key,
        batch=_batch_params(problem),
        table=PageTable.of(attention.block_table, pages, block_size, attention.batch.max_slots),
        qkv=_vectors(program, projections.qkv),
        qkv_scale=_vectors(program, projections.scale),
        bias=_vectors(program, projections.bias),
        rope=_rope(program, projections.rope),
        q=tensor(scratch.q),
        sides=(side(0, attention.k), side(1, attention.v)),
        amaxes=tensor(amaxes),
        cache_lens=scratch.cache_lens.address,
        new_kv_lens=scratch.prompts and scratch.prompts[0].address,
        new_kv_starts=scratch.prompts and scratch.prompts[1].address,
    )
    if amaxes:  # a prompt's scale fits its new tokens, and not its prefix
        measured_prefix = prefix_threads if finds is FoundScales.per_token else 0
        measure = replace(params, only_measures=True, prefix_threads=measured_prefix, length_threads=0)
        program.launch(BLOCK_INPUT_KERNEL, program.warps_for(token_threads + measured_prefix), measure)
    program.launch(BLOCK_INPUT_KERNEL, program.warps_for(threads), params)


def _launch_prompts(
    program: Program, problem: BlockAttention[View], cached: Attention[View], scratch: _Scratch
) -> View | None:
    """The prompts' attention over their unquantised keys, if they are apart. Returns its output."""
    if not (problem.apart and scratch.new_kv and scratch.prompts):
        return None
    (k, v), (lengths, starts), bias = scratch.new_kv, scratch.prompts, problem.apart.bias
    batch = replace(
        cached.batch,
        seq_lens=lengths,
        cu_seqlens_k=starts,
        window=(MAX_LENGTH, MAX_LENGTH if bias else 0),
        max_slots=k.shape[0],
        max_keys=MAX_LENGTH,
    )
    out = program.scratch(scratch.q.dtype, *scratch.q.shape)
    keys, values = Scaled(k.with_axis(0)), Scaled(v.with_axis(0))
    prompts = replace(cached, batch=batch, block_table=None, k=keys, v=values, bias=bias, out=out, hints=Hints())
    launch_prefill(program, prompts)
    return out


def _launch_output(
    program: Program,
    problem: BlockAttention[View],
    cached: Attention[View],
    from_prompts: View | None,
    scratch: _Scratch,
) -> None:
    stage, (rows, seq_len, heads, width) = problem.stage or _NO_STAGE, scratch.q.shape
    new_key = NewKey()
    if scratch.hides_new_key and scratch.new_kv:
        arrays = (cached.lse, scratch.q, *scratch.new_kv, cached.bias)
        denominators, q, k, v, bias = map(tensor, arrays)
        new_key = NewKey(denominators, q, k, v, bias, cached.scale, heads // cached.k.values.shape[2])
    params = BlockOutputParams(
        batch=_batch_params(problem),
        heads=heads,
        width=width,
        dtype=scratch.q.dtype,
        from_cache=tensor(cached.out),
        from_prompts=tensor(from_prompts),
        new_key=new_key,
        shift=tensor(stage.shift and stage.shift.with_axis(0).with_axis(0)),
        smooth=tensor(stage.smooth and stage.smooth.with_axis(0).with_axis(0)),
        scale=tensor(stage.scale),
        scaling=Scaling.divide if stage.divides else Scaling.multiply,
        rounding=stage.rounding,
        out=tensor(problem.attention.out),
    )
    program.launch(BLOCK_OUTPUT_KERNEL, rows * seq_len * heads, params)


def _batch_params(problem: BlockAttention[View]) -> BlockBatch:
    def phase(given: Phase) -> PhaseParams:
        tokens, length = min(limit.tokens for limit in given.limits), min(limit.length for limit in given.limits)
        return PhaseParams(given.rounding, min(tokens, MAX_LENGTH), min(length, MAX_LENGTH))

    return BlockBatch(
        tokens=TokensParams.of(problem.tokens),
        seq_lens=tensor(problem.attention.batch.seq_lens),
        prompt_lens=tensor(problem.prompt_lens),
        prefix=problem.prefix_length,
        prompts=phase(problem.prompts),
        continued=phase(problem.continued),
    )


def _vectors(program: Program, view: View | None, dtype: Dtype | None = None) -> Tensor:
    """An array that can be read 16 bytes at a time, and whose first axis broadcasts. It is copied if need be."""
    if view is None:
        return Tensor()
    if view.dtype is Dtype.int32:
        view = view.reinterpreted(Dtype.fp32)  # a copy within one type keeps the bits
    view = in_vectors(program, view, dtype)
    return tensor(view.broadcast(view.shape))


def _rope(program: Program, rope: BlockRope[View] | None) -> BlockRopeParams:
    if rope is None:
        return BlockRopeParams()
    dtype = rope.cos.dtype if rope.cos.dtype in FLOAT16S and rope.sin.dtype is rope.cos.dtype else Dtype.fp32
    cos, sin = (_vectors(program, table, dtype) for table in (rope.cos, rope.sin))
    ratio = rope.theta and rope.theta ** (-1 / rope.pairs)
    return BlockRopeParams(cos, sin, rope.pairs, rope.interleaved, rope.second_column, ratio)
