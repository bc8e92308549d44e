"""The parameter structs that the attention kernels share, and how a problem fills them."""

from __future__ import annotations

from typing import Annotated

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.symbolic import smaller
from rtc_attn.core.views import View
from rtc_attn.jit.structs import ABSENT, F32, I32, U32, Struct, Tensor, TensorMap, tensor, tensor_map
from rtc_attn.ops.attention.problem import AnyAttention, Attention, Batch, Packing
from rtc_attn.ops.attention.variant.code import MAX_ARRAYS, MAX_SCALARS
from rtc_attn.ops.kv_cache.layout import PageTable, values_and_groups
from rtc_attn.ops.merge_states import LseForm


class BatchParams(Struct):
    packing: Packing
    num_slices: I32  # a slice is a range of one sequence's query tokens, with the keys that they may see
    sequences: I32
    q_rows: I32
    q_len: I32
    window_left: I32
    window_right: I32
    chunk: I32
    max_slots: I32
    max_keys: I32
    cache_row_count: I32
    has_rare_arrays: I32  # any of the last four. Testing this alone spares a short decode from fetching them all
    usual_slices: I32  # how many `describe_usual_slice` may try
    seq_lens: Tensor
    cu_seqlens_q: Tensor
    kv_starts: Tensor
    seq_lens_q: Tensor
    cu_seqlens_k: Tensor
    cache_rows: Tensor

    @property
    def longest_slice(self) -> int:
        """The most keys that the sizes of the arrays and the window allow."""
        return min(self.max_slots, self.max_keys, self.window_left + self.q_len)

    @staticmethod
    def of(batch: Batch[View]) -> BatchParams:
        has_rare_arrays = any((batch.kv_starts, batch.seq_lens_q, batch.cu_seqlens_k, batch.cache_rows))
        is_int32 = all(view.dtype is Dtype.int32 for view in (batch.seq_lens, batch.cu_seqlens_q) if view)
        is_usual = batch.seq_lens and is_int32 and not (has_rare_arrays or batch.chunk)
        return BatchParams(
            seq_lens=tensor(batch.seq_lens),
            kv_starts=tensor(batch.kv_starts),
            cu_seqlens_q=tensor(batch.cu_seqlens_q),
            seq_lens_q=tensor(batch.seq_lens_q),
            cu_seqlens_k=tensor(batch.cu_seqlens_k),
            cache_rows=tensor(batch.cache_rows),
            packing=batch.packing,
            num_slices=batch.q_rows if batch.packing is Packing.varlen else batch.sequences,
            sequences=batch.sequences,
            q_rows=batch.q_rows,
            q_len=batch.q_len,
            window_left=batch.window[0],
            window_right=batch.window[1],
            chunk=batch.chunk,
            max_slots=batch.max_slots,
            max_keys=batch.max_keys,
            cache_row_count=batch.cache_row_count,
            has_rare_arrays=has_rare_arrays,
            usual_slices=smaller(batch.sequences, batch.cache_row_count) if is_usual else 0,
        )


class PagedKv(Struct):
    table: PageTable
    k: Tensor  # [page, slot, head, channel]
    v: Tensor
    k_scale: Tensor  # [sequence, head]
    v_scale: Tensor
    k_token_scale: Tensor  # [page, slot, head]
    v_token_scale: Tensor
    k_groups: Tensor = ABSENT  # NVFP4's scales, like k
    v_groups: Tensor = ABSENT

    @staticmethod
    def of(problem: Attention[View]) -> PagedKv:
        k, v = problem.k, problem.v
        (k_values, k_groups), (v_values, v_groups) = values_and_groups(k.values), values_and_groups(v.values)
        return PagedKv(
            table=PageTable.of(problem.block_table, k.values.shape[0], k.values.shape[1], problem.batch.max_slots),
            k=tensor(k_values),
            v=tensor(v_values),
            k_scale=tensor(k.per_sequence),
            v_scale=tensor(v.per_sequence),
            k_token_scale=tensor(k.per_token),
            v_token_scale=tensor(v.per_token),
            k_groups=tensor(k_groups),
            v_groups=tensor(v_groups),
        )


class Scoring(Struct):
    scale: F32
    softcap: F32
    inverse_softcap: F32
    slopes: Tensor  # [sequence, head]
    bias: Tensor  # [sequence, head, token, key]
    mask: Tensor
    tree_mask: Tensor  # [sequence, token, node]

    @staticmethod
    def of(problem: AnyAttention[View]) -> Scoring:
        return Scoring(
            scale=problem.scale,
            softcap=problem.softcap,
            inverse_softcap=problem.softcap and 1 / problem.softcap,
            slopes=tensor(problem.alibi_slopes),
            bias=tensor(problem.bias),
            mask=tensor(problem.mask),
            tree_mask=tensor(problem.tree_mask),
        )


class DropoutParams(Struct):
    seed: Tensor = ABSENT
    threshold: U32 = 0
    factor: F32 = 1.0  # of the weights that are kept

    @staticmethod
    def of(problem: Attention[View]) -> DropoutParams:
        given = problem.dropout
        return DropoutParams(tensor(given.seed), given.threshold, given.factor) if given else DropoutParams()


class VariantArray(Struct):
    elements: Tensor = ABSENT
    last: Annotated[tuple[I32, ...], 4] = (0, 0, 0, 0)  # index along each axis


class VariantValues(Struct):
    scalars: Annotated[tuple[U32, ...], MAX_SCALARS]  # their bits
    arrays: Annotated[tuple[VariantArray, ...], MAX_ARRAYS]

    @staticmethod
    def of(problem: Attention[View]) -> VariantValues:
        scalars, arrays = [0] * MAX_SCALARS, [VariantArray()] * MAX_ARRAYS
        for n, bits in enumerate(problem.variant.scalars if problem.variant else ()):
            scalars[n] = bits
        for n, view in enumerate(problem.variant.arrays if problem.variant else ()):
            arrays[n] = VariantArray(tensor(view), tuple(size - 1 for size in (*view.shape, 1, 1, 1, 1)[:4]))
        return VariantValues(tuple(scalars), tuple(arrays))


class Output(Struct):
    out: Tensor  # [row, token, head, channel]
    lse: Tensor
    sinks: Tensor
    scale: Tensor
    heads: I32
    width: I32
    lse_form: LseForm

    @staticmethod
    def of(problem: AnyAttention[View]) -> Output:
        out, lse = (per_query(problem.batch, view) for view in (problem.out, problem.lse))
        heads, width = problem.out.shape[2:]
        return Output(out, lse, tensor(problem.sinks), tensor(problem.out_scale), heads, width, problem.lse_form)


def per_query(batch: Batch[View], view: View | None) -> Tensor:
    """An array [row, token, ...]. In a packed one, a sequence's later tokens are the rows after its first."""
    if view is not None and batch.packing is not Packing.batched:
        view = view.relaid(view.shape, (view.strides[0], view.strides[0], *view.strides[2:]))
    return tensor(view)


def key_map(keys: View, box_keys: int) -> TensorMap:
    return tensor_map(keys.transposed(0, 2, 1, 3), box_keys, 1)
