"""The launches of prefill: its tile scheduler's plan, one of its two kernels, and the merge of any splits."""

import math
from dataclasses import replace

from rtc_attn.core.dtypes import FLOAT16S, Dtype
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.jit.structs import I64, U32, Map, Struct, Tensor, tensor, tensor_map
from rtc_attn.ops.attention.mask_summary import ColumnMaskParams, summarized_mask
from rtc_attn.ops.attention.params import (
    BatchParams,
    DropoutParams,
    Output,
    PagedKv,
    Scoring,
    VariantValues,
    key_map,
    per_query,
)
from rtc_attn.ops.attention.prefill_choice import choose_kernel, prefill_shape
from rtc_attn.ops.attention.prefill_config import PrefillSpec, ScoreMods
from rtc_attn.ops.attention.problem import Attention, Packing
from rtc_attn.ops.attention.tile_scheduler import Tiling, plan_tiles
from rtc_attn.ops.convert import copied
from rtc_attn.ops.merge_states import LseForm, MergeStates, launch_merge_states


class PrefillParams(Struct):
    tiling: Tiling
    batch: BatchParams
    cache: PagedKv
    q: Tensor  # [row, token, head, channel]
    value_q: Tensor
    q_scale: Tensor  # [sequence, KV head]
    q_token_scale: Tensor  # [row, token, head]
    scoring: Scoring
    output: Output  # of split 0
    out_split_stride: I64
    lse_split_stride: I64
    column_mask: ColumnMaskParams
    dropout: DropoutParams
    variant: VariantValues
    offset_scores: Tensor  # [row, token, head]
    unmasked_blocks: Tensor  # [sequence, head, block of tokens, block of keys]


class HopperPrefillParams(Struct):
    q_map: Map  # (channel, head, token, row)
    k_map: Map  # (channel, slot, head, page)
    v_map: Map
    dense_map: Map  # (key, head, token, sequence) of the bias or the mask, in the kernels that have it alone
    box_keys: U32  # 0 if TMA cannot read K and V
    common: PrefillParams


def launch_prefill(program: Program, problem: Attention[View], short_tokens: int = 0) -> None:
    """Sequences of a packed q with at most `short_tokens` tokens are left out."""
    shape = prefill_shape(problem)
    width = shape.v_dim if problem.value_q else shape.per_launch(program.chip.target).v_dim
    if width == shape.v_dim:
        return _launch(program, problem, short_tokens)
    if problem.out.address == problem.q.values.address:
        problem = replace(problem, q=replace(problem.q, values=copied(program, problem.q.values, shape.dtype)))
    for first in (0, shape.v_dim - width):
        values, out = (view.sliced(3, first, first + width) for view in (problem.v.values, problem.out))
        _launch(program, replace(problem, v=replace(problem.v, values=values), out=out), short_tokens)


def _launch(program: Program, given: Attention[View], short_tokens: int) -> None:
    spec, problem = choose_kernel(program, given)
    column_mask = summarized_mask(program, problem, spec.tiles.keys)
    key_alignment = max(_box_keys(spec, problem), 1) if problem.block_table else 1
    tiling = plan_tiles(program, spec, problem, short_tokens, key_alignment)

    q, out, lse, lse_form = problem.q.values, problem.out, problem.lse, problem.lse_form
    is_direct = out.dtype in (q.dtype if q.dtype in FLOAT16S else Dtype.bf16, Dtype.fp32) and out.has_vector_rows
    outs = lses = None
    if tiling.splits.value > 1 or not is_direct:
        rows = (tiling.splits.value, *out.shape[:-1])
        outs, lses = program.scratch(Dtype.fp32, *rows, out.shape[-1]), program.scratch(Dtype.fp32, *rows, 2)
        problem = replace(problem, out=outs.layer(0), lse=lses.layer(0), lse_form=LseForm.max_and_sum)

    common = PrefillParams(
        tiling=tiling,
        batch=BatchParams.of(problem.batch),
        cache=PagedKv.of(problem),
        q=per_query(problem.batch, q),
        value_q=per_query(problem.batch, problem.value_q),
        q_scale=tensor(problem.q.per_sequence),
        q_token_scale=per_query(problem.batch, problem.q.per_token),
        scoring=Scoring.of(problem),
        output=Output.of(problem),
        out_split_stride=outs.strides[0] if outs else 0,
        lse_split_stride=lses.strides[0] if lses else 0,
        column_mask=column_mask,
        dropout=DropoutParams.of(problem),
        variant=VariantValues.of(problem),
        offset_scores=per_query(problem.batch, problem.offset_scores),
        unmasked_blocks=tensor(problem.unmasked_blocks),
    )
    program.launch_blocks(spec, tiling.blocks, _with_maps(spec, problem, common) if spec.is_hopper else common)
    if outs and lses:
        lse = lse or program.scratch(Dtype.fp32, *out.shape[:-1])
        launch_merge_states(program, MergeStates((outs,), (lses,), out, lse, LseForm.max_and_sum, lse_form))


def _box_keys(spec: PrefillSpec, problem: Attention[View]) -> int:
    """How many keys TMA copies at a time, or 0 if it cannot. A box has whole groups of eight rows of one page."""
    k, v = problem.k.values, problem.v.values
    if not spec.is_hopper or k.dtype != spec.shape.dtype or k.runs_backwards or v.runs_backwards:
        return 0
    keys = math.gcd(spec.tiles.keys, k.shape[1], 128) if problem.block_table else spec.tiles.keys
    return 0 if keys % 8 else keys


def _with_maps(spec: PrefillSpec, problem: Attention[View], common: PrefillParams) -> HopperPrefillParams:
    box_keys, query_box = _box_keys(spec, problem), (common.tiling.packed_heads, common.tiling.tile_tokens)
    q = problem.q.values if problem.batch.packing is Packing.batched else problem.q.values.transposed(1, 0, 2, 3)
    k_map, v_map = (key_map(x.values, box_keys) if box_keys else None for x in (problem.k, problem.v))
    dense = {ScoreMods.bias: problem.bias, ScoreMods.mask: problem.mask}.get(spec.score_mods)
    dense_map = tensor_map(dense.transposed(0, 2, 1, 3), *query_box) if dense else None
    return HopperPrefillParams(tensor_map(q, *query_box), k_map, v_map, dense_map, box_keys, common)
