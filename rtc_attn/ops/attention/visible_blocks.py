"""The launches that find the blocks of scores in which a variant's `keep`, or a dense mask, is true somewhere."""

import math
from dataclasses import dataclass, replace
from typing import Any

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.limits import ceil_div
from rtc_attn.core.targets import Target
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperKernel, Spec
from rtc_attn.jit.structs import I32, U32, Struct, Tensor, tensor
from rtc_attn.ops.attention.params import BatchParams, VariantValues
from rtc_attn.ops.attention.problem import MASK_BLOCK, Attention, ColumnRanges, Packing
from rtc_attn.ops.attention.variant.code import variant_label
from rtc_attn.ops.attention.variant.header import variant_headers

MIN_BLOCKS = 8  # along each axis. With fewer, there is too little to skip for two more launches

DENSE_MASK_BLOCKS_KERNEL = HelperKernel("attention/prefill/dense_mask_blocks.cu", warps=8)


@dataclass(frozen=True)
class VisibleBlocksSpec(Spec):
    target: Target
    shape: Any  # the `PrefillShape`, of which only the variant counts

    source = "attention/prefill/visible_blocks.cu"
    warps = 8
    shared_bytes = 0

    @property
    def label(self) -> str:
        return self.kernel + variant_label(self.shape.variant)

    def constants(self) -> dict[str, int]:
        return {"kWarps": self.warps, "kSharedBytes": self.shared_bytes}

    def headers(self) -> dict[str, str]:
        return variant_headers(self.shape.variant)


class BlockGrid(Struct):
    """The shape of a block mask."""

    sequences: I32
    heads: U32
    rows: U32
    columns: U32


class VisibleBlocksParams(Struct):
    batch: BatchParams
    blocks: Tensor  # [sequence, head, row, column]
    grid: BlockGrid
    variant: VariantValues


class DenseMaskBlocksParams(Struct):
    mask: Tensor  # [sequence, head, token, key]
    visible: Tensor  # [sequence, head, row, column]
    unmasked: Tensor
    grid: BlockGrid
    tokens: I32
    keys: I32
    has_vector_rows: I32


def with_visible_blocks(program: Program, problem: Attention[View], shape: Any) -> Attention[View]:
    """With a block mask that hides what `keep` or the mask does, if the call can take one. It changes no result."""
    batch, code = problem.batch, problem.variant and problem.variant.code
    if not (problem.mask or (code and code.hides_blocks)):
        return problem
    if batch.packing is not Packing.batched or problem.batch_invariant or problem.value_q or shape.dtype.itemsize == 1:
        return problem
    rows, columns = ceil_div(batch.q_len, MASK_BLOCK), ceil_div(batch.max_slots, MASK_BLOCK)
    if problem.block_table or problem.column_mask or problem.tree_mask or min(rows, columns) < MIN_BLOCKS:
        return problem
    if code and code.hides_blocks:
        return _with_blocks_of_keep(program, problem, shape, rows, columns)
    return _with_blocks_of_mask(program, problem, rows, columns)


def _with_blocks_of_keep(
    program: Program, problem: Attention[View], shape: Any, rows: int, columns: int
) -> Attention[View]:
    batch, code = problem.batch, shape.variant
    has_own_lengths = batch.seq_lens or batch.seq_lens_q or batch.kv_starts or batch.cu_seqlens_k
    sequences = batch.sequences if has_own_lengths or code.keep_reads("batch") else 1
    sizes = sequences, problem.out.shape[2] if code.keep_reads("head") else 1, rows, columns
    blocks = program.scratch(Dtype.boolean, *sizes)
    params = VisibleBlocksParams(BatchParams.of(batch), tensor(blocks), BlockGrid(*sizes), VariantValues.of(problem))
    program.launch(VisibleBlocksSpec(program.chip.target, shape), math.prod(sizes), params)
    return replace(problem, column_mask=ColumnRanges(*sizes[:2], (), blocks))


def _with_blocks_of_mask(program: Program, problem: Attention[View], rows: int, columns: int) -> Attention[View]:
    """An axis along which the mask is broadcast is read once."""
    mask = problem.mask
    assert mask is not None
    sequences, heads, tokens = (n if stride else 1 for n, stride in zip(mask.shape[:3], mask.strides[:3], strict=True))
    keys = problem.batch.max_slots if mask.shape[3] == 1 else mask.shape[3]
    sizes = sequences, heads, ceil_div(tokens, MASK_BLOCK), columns
    visible, unmasked = (program.scratch(Dtype.boolean, *sizes) for _ in range(2))
    arrays = tensor(mask), tensor(visible), tensor(unmasked)
    params = DenseMaskBlocksParams(*arrays, BlockGrid(*sizes), tokens, keys, mask.has_vector_rows)
    program.launch(DENSE_MASK_BLOCKS_KERNEL, math.prod(sizes), params)
    return replace(
        problem,
        column_mask=ColumnRanges(sequences, heads, (), visible.broadcast((sequences, heads, rows, columns))),
        unmasked_blocks=unmasked.broadcast((*mask.shape[:2], rows, columns)),
    )
