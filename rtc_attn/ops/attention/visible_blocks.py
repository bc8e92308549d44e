"""The launch that finds the blocks of scores in which a variant's `keep` is true somewhere."""

import math
from dataclasses import dataclass, replace
from typing import Any

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.limits import ceil_div
from rtc_attn.core.targets import Target
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import Spec
from rtc_attn.jit.structs import I32, U32, Struct, Tensor, tensor
from rtc_attn.ops.attention.params import BatchParams, VariantValues
from rtc_attn.ops.attention.problem import MASK_BLOCK, Attention, ColumnRanges, Packing
from rtc_attn.ops.attention.variant.code import variant_label
from rtc_attn.ops.attention.variant.header import variant_headers

MIN_BLOCKS = 8  # along each axis. With fewer, there is too little to skip for two more launches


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


class VisibleBlocksParams(Struct):
    batch: BatchParams
    blocks: Tensor  # [sequence, head, row, column]
    sequences: I32
    heads: U32
    rows: U32
    columns: U32
    variant: VariantValues


def with_visible_blocks(program: Program, problem: Attention[View], shape: Any) -> Attention[View]:
    """With a block mask that hides what `keep` does, if the call can take one. Its values say nothing new."""
    batch, code = problem.batch, problem.variant and problem.variant.code
    if not (code and code.hides_blocks) or batch.packing is not Packing.batched or problem.batch_invariant:
        return problem
    rows, columns = ceil_div(batch.q_len, MASK_BLOCK), ceil_div(batch.max_slots, MASK_BLOCK)
    if problem.block_table or problem.column_mask or problem.tree_mask or min(rows, columns) < MIN_BLOCKS:
        return problem
    has_own_lengths = batch.seq_lens or batch.seq_lens_q or batch.kv_starts or batch.cu_seqlens_k
    sequences = batch.sequences if has_own_lengths or code.keep_reads("batch") else 1
    sizes = sequences, problem.out.shape[2] if code.keep_reads("head") else 1, rows, columns
    blocks = program.scratch(Dtype.boolean, *sizes)
    params = VisibleBlocksParams(BatchParams.of(batch), tensor(blocks), *sizes, VariantValues.of(problem))
    program.launch(VisibleBlocksSpec(program.chip.target, shape), math.prod(sizes), params)
    return replace(problem, column_mask=ColumnRanges(*sizes[:2], (), blocks))
