"""Block attention: from a fused QKV to the cache, attention, and the output stage."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rtc_attn.core.limits import MAX_LENGTH
from rtc_attn.core.numerics import Array, find_scale, largest_of, to_real, to_stored
from rtc_attn.ops.attention.problem import Attention, Packing, Scaled
from rtc_attn.ops.attention.reference import reference_attention
from rtc_attn.ops.block_attention.problem import BlockAttention, BlockRope, FoundScales, OutputStage, Phase, Rounding
from rtc_attn.ops.rope import pair_members
from rtc_attn.ops.varlen import flattened


@dataclass(frozen=True)
class SequenceStep:
    """What the call does with a sequence that is not idle."""

    sequence: int
    rows: slice  # among all tokens
    before: int  # slots, the prefix among them
    length: int
    is_prompt: bool


def find_steps(counts: Array, seq_lens: Array, prompt_lens: Array | None, prefix: int) -> list[SequenceStep]:
    steps, ends = [], np.cumsum(counts).tolist()
    for sequence, (count, given) in enumerate(zip(counts.tolist(), seq_lens.tolist(), strict=True)):
        prompt = 0 if prompt_lens is None else int(prompt_lens[sequence])
        if count == 0 or given == prompt == 0:
            continue
        before = given - count if prompt_lens is None else given + prefix
        if prompt_lens is not None and (given < 0 or prompt != (0 if given else count)):
            raise ValueError(
                f"sequence {sequence} has {count} rows of qkv, a seq_lens_encoder of {prompt} and a seq_lens_decoder "
                f"of {given}; it needs either a prompt of that many tokens and 0, or 0 and a positive length"
            )
        if before < prefix:
            raise ValueError(
                f"sequence {sequence} has a length of {given}; it needs to count its {count} new tokens "
                f"and {prefix} of a prefix"
            )
        rows = slice(ends[sequence] - count, ends[sequence])
        steps.append(SequenceStep(sequence, rows, before, before + count, before == prefix))
    return steps


def check_limits(step: SequenceStep, phase: Phase) -> None:
    for limit in phase.limits:
        sizes = (("new tokens", step.length - step.before, limit.tokens), ("keys", step.length, limit.length))
        for what, size, most in sizes:
            if size > most:
                raise ValueError(f"sequence {step.sequence} has {size} {what}; {limit.argument} allows at most {most}")


def lengths_after(steps: list[SequenceStep], sequences: int) -> Array:
    lengths = np.zeros(sequences, np.int64)
    lengths[[step.sequence for step in steps]] = [step.length for step in steps]
    return lengths


def reference_block_attention(problem: BlockAttention[Array]) -> None:
    whole, stage = problem.attention, problem.stage
    assert whole.batch.seq_lens is not None
    steps = find_steps(problem.tokens.counts(), whole.batch.seq_lens, problem.prompt_lens, problem.prefix_length)
    q: Array = np.zeros(whole.q.values.shape, whole.q.values.dtype)
    out = np.zeros(q.shape, q.dtype if stage else whole.out.dtype)

    for step in steps:
        heads = [q.shape[2], q.shape[2] + whole.k.values.shape[2]]
        flattened(q)[step.rows], *new = np.split(_project(problem, step), heads, axis=1)
        new_kv = [_append(problem, step, side, tokens) for side, tokens in enumerate(new)]
        if problem.apart:
            flattened(out)[step.rows] = _attend_apart(problem, step, flattened(q)[step.rows], new_kv)
    if not problem.apart:
        lengths = lengths_after(steps, whole.batch.sequences)
        batch = replace(whole.batch, seq_lens=lengths, seq_lens_q=np.where(lengths > 0, problem.tokens.counts(), 0))
        reference_attention(replace(whole, batch=batch, q=Scaled(q), out=out))
    whole.out[...] = _finish(stage, out, whole.out.dtype) if stage else out


def _saturated(real: Array, dtype: np.dtype[Any]) -> Array:
    return to_stored(np.clip(real, -largest_of(dtype), largest_of(dtype)), dtype)


def _quantized(x: Array, dtype: np.dtype[Any], scale: Any, divides: bool, rounding: Rounding) -> Array:
    """In fp32 unless x is fp64, so that the bytes are those that a GPU gives."""
    real = to_real(x, np.promote_types(x.dtype, np.float32))
    real = real / np.asarray(scale, real.dtype) if divides else real * np.asarray(scale, real.dtype)
    if rounding.ties_away:
        real = np.where(np.abs(real - np.rint(real)) == 0.5, real + np.copysign(0.5, real), real)
    return to_stored(np.clip(real, rounding.low, rounding.high), dtype)


def _project(problem: BlockAttention[Array], step: SequenceStep) -> Array:
    """A sequence's rows of qkv after their scale, bias and rotation."""
    projections, dtype = problem.projections, problem.attention.q.values.dtype
    rows = np.divmod(np.arange(step.rows.start, step.rows.stop), projections.qkv.shape[1])
    x: Array = projections.qkv[rows]
    if projections.scale is not None:
        x = _saturated(x.astype(np.float32) * projections.scale, dtype)
    if projections.bias is not None:
        x = _saturated(to_real(x) + to_real(projections.bias), dtype)
    rotated = x.copy()
    if projections.rope:
        positions = np.arange(step.before, step.length) - problem.prefix_length
        _rotate(rotated[:, : -problem.attention.k.values.shape[2]], projections.rope, step, positions)
    if projections.is_updated:
        projections.qkv[rows] = rotated if step.is_prompt else x
    return rotated


def _rotate(x: Array, rope: BlockRope[Array], step: SequenceStep, positions: Array) -> None:
    def angles(column: int) -> list[Array]:
        if rope.theta and not step.is_prompt:
            angle = positions[:, None, None] * rope.theta ** (-np.arange(rope.pairs) / rope.pairs)
            return [np.cos(angle), np.sin(angle)]
        index = (step.sequence % len(rope.cos), positions, None, slice(column, column + rope.pairs))
        return [to_real(table[index]) for table in (rope.cos, rope.sin)]

    halves = pair_members(x, rope.pairs, rope.interleaved)
    first, second = map(to_real, halves)
    cos, sin = angles(0)
    halves[0][...] = _saturated(first * cos - second * sin, x.dtype)
    cos, sin = angles(0 if step.is_prompt else rope.second_column)
    halves[1][...] = _saturated(first * sin + second * cos, x.dtype)


def _places(whole: Attention[Array], sequence: int, slots: Array) -> tuple[Array, Array]:
    assert whole.block_table is not None
    entries, offsets = np.divmod(slots, whole.k.values.shape[1])
    return whole.block_table[sequence, entries], offsets


def _append(problem: BlockAttention[Array], step: SequenceStep, side: int, tokens: Array) -> Array:
    """Write new keys or values, after the prefix if they are a prompt's. Returns all of that, unquantised."""
    cache = (problem.attention.k, problem.attention.v)[side]
    dtype, dequant_scales = cache.values.dtype, cache.per_sequence
    scales = problem.quant_scales[side] if problem.quant_scales else dequant_scales
    if step.is_prompt and problem.finds_scales is FoundScales.per_prompt:
        assert isinstance(scales, np.ndarray) and isinstance(dequant_scales, np.ndarray)
        found = dequant_scales[step.sequence] = find_scale(tokens, dtype, (0, 2)).ravel()
        scales[step.sequence] = 1 / found if problem.quant_scales else found
    if step.is_prompt and problem.prefix:
        tokens = np.concatenate([problem.prefix[side][step.sequence % len(problem.prefix[side])], tokens])
    scale = scales[step.sequence, :, None] if isinstance(scales, np.ndarray) else scales
    rounding = (problem.prompts if step.is_prompt else problem.continued).rounding
    places = _places(problem.attention, step.sequence, np.arange(step.length - len(tokens), step.length))
    if cache.per_token is not None:
        scale = cache.per_token[places] = find_scale(tokens, dtype, (2,))
    cache.values[places] = _quantized(tokens, dtype, scale, not problem.quant_scales, rounding)
    return tokens


def _attend_apart(problem: BlockAttention[Array], step: SequenceStep, q: Array, new_kv: list[Array]) -> Array:
    """One sequence's attention over its older keys from the cache, and then the `new_kv`."""
    whole = problem.attention
    older = _places(whole, step.sequence, np.arange(step.length - len(new_kv[0])))

    def keys(cache: Scaled[Array], tokens: Array) -> Scaled[Array]:
        scales = cache.per_sequence
        scale = scales[step.sequence, :, None] if isinstance(scales, np.ndarray) else scales
        return Scaled(np.concatenate([to_real(cache.values[older]) * scale, to_real(tokens)])[None])

    bias = problem.apart.bias if problem.apart and step.is_prompt else whole.bias
    batch = replace(whole.batch, sequences=1, seq_lens=None, cu_seqlens_q=None, packing=Packing.batched)
    window = (MAX_LENGTH, 0 if bias is None else MAX_LENGTH)
    alone = replace(
        whole,
        batch=replace(batch, q_rows=1, q_len=len(q), max_slots=step.length, window=window),
        block_table=None,
        q=Scaled(q[None]),
        k=keys(whole.k, new_kv[0]),
        v=keys(whole.v, new_kv[1]),
        bias=None if bias is None else bias[step.sequence, None],
        out=np.empty_like(q[None]),
    )
    reference_attention(alone)
    return flattened(alone.out)


def _finish(stage: OutputStage[Array], x: Array, dtype: np.dtype[Any]) -> Array:
    if stage.shift is not None:
        x = _saturated(to_real(x) + to_real(stage.shift), x.dtype)
    if stage.smooth is not None:
        x = _saturated(to_real(x) * to_real(stage.smooth), x.dtype)
    return _quantized(x, dtype, stage.scale, stage.divides, stage.rounding)
