"""The parts of an attention problem as the structs that the attention kernels share."""

from __future__ import annotations

from rtc_attn.core.views import View
from rtc_attn.jit.structs import TensorMap
from rtc_attn.ops.attention import params
from rtc_attn.ops.attention.params import Tensor, tensor
from rtc_attn.ops.attention.problem import AnyAttention, Attention, Batch, Packing
from rtc_attn.ops.attention.variant_code import MAX_ARRAYS, MAX_SCALARS


def changes_scores(problem: AnyAttention[View]) -> bool:
    return problem.softcap > 0 or any((problem.alibi_slopes, problem.bias, problem.mask, problem.tree_mask))


def has_extras(problem: Attention[View]) -> bool:
    """Whether the problem needs more than the plain kernels do."""
    return changes_scores(problem) or any((problem.k.per_token, problem.v.per_token, problem.variant))


def per_query(batch: Batch[View], view: View | None) -> Tensor:
    """An array [row, token, ...]. In a packed one, a sequence's later tokens are the rows after its first."""
    if view is not None and batch.packing is not Packing.batched:
        view = view.relaid(view.shape, (view.strides[0], view.strides[0], *view.strides[2:]))
    return tensor(view)


def tensor_map(view: View, *box: int) -> TensorMap:
    """For boxes of 128 bytes of the last axis, by `box` along the two before it, innermost first."""
    itemsize = view.dtype.itemsize
    strides = tuple(stride if size > 1 else 16 for size, stride in zip(view.shape, view.strides, strict=True))
    if max(strides) >= 2**40:
        raise ValueError(f"{view.name} has a stride of {max(strides)} bytes; on Hopper the limit is {2**40 - 16}")
    return TensorMap(view.address, itemsize, view.shape[::-1], strides[2::-1], (128 // itemsize, *box, 1))


def key_map(keys: View, box_keys: int) -> TensorMap:
    return tensor_map(keys.transposed(0, 2, 1, 3), box_keys, 1)


def batch_of(batch: Batch[View]) -> params.Batch:
    return params.Batch(
        seq_lens=tensor(batch.seq_lens),
        kv_starts=tensor(batch.kv_starts),
        cu_seqlens_q=tensor(batch.cu_seqlens_q),
        seq_lens_q=tensor(batch.seq_lens_q),
        cu_seqlens_k=tensor(batch.cu_seqlens_k),
        cache_rows=tensor(batch.cache_rows),
        packing=batch.packing,
        tasks=batch.q_rows if batch.packing is Packing.tokens else batch.sequences,
        sequences=batch.sequences,
        q_rows=batch.q_rows,
        q_len=batch.q_len,
        window_left=batch.window[0],
        window_right=batch.window[1],
        chunk=batch.chunk,
        max_slots=batch.max_slots,
        max_keys=batch.max_keys,
        cache_row_count=batch.cache_row_count,
        has_rare_arrays=any((batch.kv_starts, batch.seq_lens_q, batch.cu_seqlens_k, batch.cache_rows)),
    )


def cache_of(problem: Attention[View]) -> params.PagedCache:
    k, v = problem.k, problem.v
    return params.PagedCache(
        table=params.page_table(problem.block_table, k.values.shape[0], k.values.shape[1], problem.batch.max_slots),
        k=tensor(k.values),
        v=tensor(v.values),
        k_scale=tensor(k.per_sequence),
        v_scale=tensor(v.per_sequence),
        k_token_scale=tensor(k.per_token),
        v_token_scale=tensor(v.per_token),
    )


def scoring_of(problem: AnyAttention[View]) -> params.Scoring:
    return params.Scoring(
        scale=problem.scale,
        softcap=problem.softcap,
        inverse_softcap=problem.softcap and 1 / problem.softcap,
        slopes=tensor(problem.alibi_slopes),
        bias=tensor(problem.bias),
        mask=tensor(problem.mask),
        tree_mask=tensor(problem.tree_mask),
    )


def variant_of(problem: Attention[View]) -> params.VariantValues:
    scalars, arrays = [0] * MAX_SCALARS, [params.VariantArray()] * MAX_ARRAYS
    for n, bits in enumerate(problem.variant.scalars if problem.variant else ()):
        scalars[n] = bits
    for n, view in enumerate(problem.variant.arrays if problem.variant else ()):
        arrays[n] = params.VariantArray(tensor(view), tuple(size - 1 for size in (*view.shape, 1, 1, 1, 1)[:4]))
    return params.VariantValues(tuple(scalars), tuple(arrays))


def output_of(problem: AnyAttention[View]) -> params.Output:
    out, lse = (per_query(problem.batch, view) for view in (problem.out, problem.lse))
    heads, width = problem.out.shape[2:]
    return params.Output(out, lse, tensor(problem.sinks), tensor(problem.out_scale), heads, width, problem.lse_form)
