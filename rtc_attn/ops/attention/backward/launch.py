"""The launches of the backward pass: a pass over the query rows, the main kernel, and dQ's rounding."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.limits import MAX_LENGTH, ceil_div
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperKernel
from rtc_attn.jit.structs import divisor, tensor
from rtc_attn.ops.attention.backward.config import BackwardShape, BackwardSpec, backward_specs, bias_gradient_spec
from rtc_attn.ops.attention.backward.params import (
    BackwardParams,
    BiasAxis,
    BiasGradientParams,
    FinishDqParams,
    HopperBackwardParams,
    KeyGradient,
    KeyTiling,
    PrepareBackwardParams,
    QueryScratch,
    TileNumbering,
)
from rtc_attn.ops.attention.backward.problem import AttentionBackward
from rtc_attn.ops.attention.dispatch import readable_per_head
from rtc_attn.ops.attention.mask_summary import summarized_mask
from rtc_attn.ops.attention.padding import needs_padding, padded_backward, trim_into
from rtc_attn.ops.attention.params import BatchParams, DropoutParams, Scoring, VariantValues, key_map, per_query
from rtc_attn.ops.attention.prefill import launch_prefill
from rtc_attn.ops.attention.problem import Attention, Batch, Hints, Packing, Scaled
from rtc_attn.ops.attention.visible_blocks import with_visible_blocks
from rtc_attn.ops.convert import fill, in_vectors
from rtc_attn.ops.merge_states import LseForm
from rtc_attn.ops.sum_axes import sum_into

BLOCK_TOKENS = 16  # of the scratch
TILES_PER_SM = 2  # so that a long key tile and a short one can pair up

PREPARE_BACKWARD_KERNEL = HelperKernel("attention/backward/prepare_backward.cu")
FINISH_DQ_KERNEL = HelperKernel("attention/backward/finish_dq.cu", shared_bytes=4096)


def launch_backward(program: Program, problem: AttentionBackward[View]) -> None:
    if needs_padding(problem.forward):
        launch_backward(program, padded := padded_backward(program, problem))
        for wide, result in ((padded.dq, problem.dq), (padded.dk, problem.dk), (padded.dv, problem.dv)):
            trim_into(program, wide, result)
        return
    has_scores = problem.dq.size > 0 and problem.dk.size > 0
    for array in problem.cleared if has_scores else (*problem.cleared, problem.dk, problem.dv, problem.d_bias):
        if array:
            fill(program, array, 0.0)
    problem = _readable(program, problem)
    if has_scores:
        problem = replace(problem, forward=with_visible_blocks(program, problem.forward, _shape_of(problem).prefill))
    forward, batch = problem.forward, BatchParams.of(problem.forward.batch)
    scratch = _query_scratch(program, forward)
    _prepare(program, problem, scratch, has_scores)
    if has_scores:
        launches = _KeyLaunches(program, problem, scratch)
        launches.launch_main()
        if problem.d_bias and problem.d_bias.shape[3] > 1:
            launches.launch_bias_gradient(problem.d_bias)
    finish = FinishDqParams(batch, scratch, per_query(forward.batch, problem.dq), problem.dq.shape[3], forward.scale)
    program.launch(FINISH_DQ_KERNEL, scratch.blocks.count * scratch.heads.value, finish)


def _shape_of(problem: AttentionBackward[View]) -> BackwardShape:
    forward, variant = problem.forward, problem.forward.variant.code if problem.forward.variant else None
    return BackwardShape(problem.dq.dtype, problem.dq.shape[3], problem.dv.shape[3], bool(forward.dropout), variant)


def _readable(program: Program, problem: AttentionBackward[View]) -> AttentionBackward[View]:
    """With copies of the arrays that the kernels cannot read as they lie."""
    given = problem.forward
    arrays = given.q.values, given.k.values, given.v.values, given.out, problem.d_out
    q, k, v, out, d_out = (in_vectors(program, view, given.q.values.dtype, forwards=True) for view in arrays)
    sinks, slopes = (readable_per_head(program, view) for view in (given.sinks, given.alibi_slopes))
    forward = replace(given, q=Scaled(q), k=Scaled(k), v=Scaled(v), out=out, sinks=sinks, alibi_slopes=slopes)
    return replace(problem, forward=forward, d_out=d_out)


def _numbering(batch: Batch[View], rows: int, tile_rows: int, spare: int = 0) -> TileNumbering:
    """`rows` are those of one sequence, or of all if they are packed. Each sequence may need `spare` more tiles."""
    if batch.packing is Packing.batched:
        per_sequence = ceil_div(rows, tile_rows) + spare
        return TileNumbering(batch.sequences * per_sequence, per_sequence, 0, rows)
    return TileNumbering(rows // tile_rows + (batch.sequences + 2) * (spare + 1), 0, spare + 1, rows)


def _query_scratch(program: Program, forward: Attention[View]) -> QueryScratch:
    batch, (*_, heads, head_dim) = forward.batch, forward.q.values.shape
    blocks = _numbering(batch, batch.q_len if batch.packing is Packing.batched else batch.q_rows, BLOCK_TOKENS)
    rows, channel_blocks = heads * blocks.count * BLOCK_TOKENS, ceil_div(head_dim, 16)
    return QueryScratch(
        stats=program.scratch(Dtype.fp32, rows, 2).address,
        lse_rests=program.scratch(Dtype.fp32, rows).address if _may_have_huge_logits(forward) else None,
        dq=program.scratch(Dtype.fp32, rows, 16 * channel_blocks).address,
        blocks=blocks,
        heads=divisor(heads),
        channel_blocks=channel_blocks,
    )


def _may_have_huge_logits(forward: Attention[View]) -> bool:
    """A bias or a variant may hide a whole row with the most negative float. The LSE is then that float too, whatever
    the number of keys."""
    return bool(forward.bias or (forward.variant and forward.variant.code.score))


def _forward_again(program: Program, forward: Attention[View]) -> tuple[View, View]:
    """The output and its denominators."""
    out = program.scratch(forward.out.dtype, *forward.out.shape)
    denominators = program.scratch(Dtype.fp32, *out.shape[:-1], 2)
    launch_prefill(program, replace(forward, out=out, lse=denominators, lse_form=LseForm.max_and_sum, hints=Hints()))
    return out, denominators


def _prepare(program: Program, problem: AttentionBackward[View], scratch: QueryScratch, has_scores: bool) -> None:
    forward, rows = problem.forward, problem.d_out.shape[:-1]
    d_row_bias = problem.d_bias if has_scores and problem.d_bias and problem.d_bias.shape[3] == 1 else None
    sink_terms, bias_terms = (result and program.scratch(Dtype.fp32, *rows) for result in (problem.d_sinks, d_row_bias))
    runs_again = has_scores and _may_have_huge_logits(forward)
    own_out, own_denominators = _forward_again(program, forward) if runs_again else (None, None)
    params = PrepareBackwardParams(
        batch=BatchParams.of(forward.batch),
        scratch=scratch,
        out=per_query(forward.batch, forward.out),
        d_out=per_query(forward.batch, problem.d_out),
        value_dim=forward.out.shape[3],
        lse=per_query(forward.batch, forward.lse),
        d_lse=per_query(forward.batch, problem.d_lse),
        own_out=tensor(own_out),
        own_denominators=tensor(own_denominators),
        sinks=tensor(forward.sinks),
        d_sinks=per_query(forward.batch, sink_terms),
        d_row_bias=tensor(bias_terms),
    )
    program.launch(PREPARE_BACKWARD_KERNEL, scratch.blocks.count * rows[2], params)
    if sink_terms and problem.d_sinks:
        sum_into(program, sink_terms, problem.d_sinks)
    if bias_terms and d_row_bias:
        sum_into(program, bias_terms.transposed(0, 2, 1).with_axis(3), d_row_bias)


@dataclass(frozen=True)
class _KeyLaunches:
    """The kernels whose blocks take key tiles."""

    program: Program
    problem: AttentionBackward[View]
    scratch: QueryScratch

    def launch_main(self) -> None:
        program, problem = self.program, self.problem
        specs = backward_specs(program.chip.target, _shape_of(problem), problem.forward.has_score_mods)
        tiling = self._tiling(specs[0])
        splits, blocks = tiling.splits.value, tiling.tiles.count * tiling.head_splits.value
        dk, dv = (
            x.with_axis(0) if splits == 1 else program.scratch(Dtype.fp32, splits, *x.shape)
            for x in (problem.dk, problem.dv)
        )
        common = self._params(specs[0], tiling, dk, dv)
        for spec in specs:
            if problem.deterministic and spec is specs[-1]:  # which makes dQ
                fill(program, progress := program.scratch(Dtype.fp32, 1 + blocks), 0.0)
                common = replace(common, tiling=replace(tiling, progress=progress.address))
            program.launch_blocks(spec, blocks, self._with_maps(spec, common) if spec.is_hopper else common)
        if splits > 1:
            sum_into(program, dk, problem.dk)
            sum_into(program, dv, problem.dv)

    def launch_bias_gradient(self, d_bias: View) -> None:
        program, batch, heads = self.program, self.problem.forward.batch, self.problem.dq.shape[2]
        spec, (*_, tokens, keys) = bias_gradient_spec(program.chip.target, _shape_of(self.problem)), d_bias.shape
        # Summed over the tokens, and over heads or sequences too, it would have too few tiles to fill the chip.
        is_partial = tokens == 1 and d_bias.shape[:2] != (batch.sequences, heads)
        result = program.scratch(Dtype.fp32, batch.sequences, heads, 1, keys) if is_partial else d_bias
        axes = (
            BiasAxis(result.shape[0], batch.sequences),
            BiasAxis(result.shape[1], heads),
            BiasAxis(ceil_div(tokens, spec.tiles.rows), ceil_div(batch.q_len, spec.tiles.rows)),
            BiasAxis(ceil_div(keys, spec.tiles.keys), 1),
        )
        common = self._params(spec, self._tiling(spec), self.problem.dk.with_axis(0), self.problem.dv.with_axis(0))
        params = BiasGradientParams(common, tensor(result), tokens, keys, heads // self.problem.dk.shape[2], *axes)
        program.launch_blocks(spec, math.prod(axis.results for axis in axes), params)
        if is_partial:
            sum_into(program, result, d_bias)

    def _tiling(self, spec: BackwardSpec) -> KeyTiling:
        batch, kv_heads = self.problem.forward.batch, self.problem.dk.shape[2]
        gqa_ratio, enough = self.problem.dq.shape[2] // kv_heads, TILES_PER_SM * self.program.chip.num_sms * 7 // 8
        tiles = _numbering(batch, batch.max_slots, spec.tiles.keys, spare=1 if batch.kv_starts else 0)
        divisors = [n for n in range(1, gqa_ratio + 1) if gqa_ratio % n == 0]
        splits = next((n for n in divisors if tiles.count * kv_heads * n >= enough), gqa_ratio)
        if (count := tiles.count * kv_heads * splits) > MAX_LENGTH:
            raise ValueError(f"the call is too large: it has {count} tiles of keys, and the limit is {MAX_LENGTH}")
        group_tiles = tiles.per_sequence or tiles.count
        groups = count // group_tiles
        sections = max(count // enough, 1) if tiles.per_sequence else 1
        heads = divisor(kv_heads * splits), divisor(splits), divisor(gqa_ratio // splits)
        return KeyTiling(None, tiles, groups, ceil_div(groups, sections), *heads)

    def _params(self, spec: BackwardSpec, tiling: KeyTiling, dk: View, dv: View) -> BackwardParams:
        """`dk` and `dv` have a first axis for the splits."""
        forward, dropout = self.problem.forward, DropoutParams.of(self.problem.forward)
        return BackwardParams(
            tiling=tiling,
            batch=BatchParams.of(forward.batch),
            scratch=self.scratch,
            scoring=Scoring.of(forward),
            column_mask=summarized_mask(self.program, forward, spec.tiles.keys),
            dropout=dropout,
            q=per_query(forward.batch, forward.q.values),
            d_out=per_query(forward.batch, self.problem.d_out),
            k=tensor(forward.k.values),
            v=tensor(forward.v.values),
            dk=KeyGradient(tensor(dk.layer(0)), dk.strides[0], forward.scale),
            dv=KeyGradient(tensor(dv.layer(0)), dv.strides[0], dropout.factor),
            variant=VariantValues.of(forward),
        )

    def _with_maps(self, spec: BackwardSpec, common: BackwardParams) -> HopperBackwardParams:
        forward = self.problem.forward
        axes = (0, 1, 2, 3) if forward.batch.packing is Packing.batched else (1, 0, 2, 3)
        q_map, d_out_map = (
            key_map(x.transposed(*axes), spec.tiles.rows) for x in (forward.q.values, self.problem.d_out)
        )
        k_map, v_map = (key_map(x.values, spec.tiles.keys) for x in (forward.k, forward.v))
        return HopperBackwardParams(q_map, d_out_map, k_map, v_map, common)
