"""Which kernels serve an attention problem, and the copies that they need first."""

from dataclasses import replace

from rtc_attn.core.dtypes import FLOAT16S, FP8, Dtype
from rtc_attn.core.limits import MAX_LENGTH
from rtc_attn.core.targets import Target
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.ops.attention.decode import decode_shape, decode_spec, launch_decode
from rtc_attn.ops.attention.padding import needs_padding, padded_forward, trim_into
from rtc_attn.ops.attention.prefill import launch_prefill
from rtc_attn.ops.attention.prefill_choice import prefill_shape
from rtc_attn.ops.attention.problem import Attention, Packing, Scaled
from rtc_attn.ops.convert import copied, in_vectors
from rtc_attn.ops.kv_cache.layout import check_cache_alignment

# Decode reads the keys once for every 16 (token, head) pairs of a KV head. Beyond this many, prefill is quicker.
MAX_DECODE_ROWS = 32
MAX_SHORT_TOKENS = 4  # in a packed q; every sequence gets scratch and merge work for this many


def launch_attention(program: Program, problem: Attention[View]) -> None:
    if problem.block_table is not None:
        check_cache_alignment(problem.k.values)
        check_cache_alignment(problem.v.values)
    if problem.out.size == 0:
        return
    if needs_padding(problem):
        launch_attention(program, padded := padded_forward(program, problem))
        return trim_into(program, padded.out, problem.out)
    if _is_decode(problem):
        if problem.batch.packing is Packing.varlen and (longest := problem.hints.max_seqlen_q) > 1:
            problem = replace(problem, batch=replace(problem.batch, packing=Packing.drafts, q_len=longest))
        return launch_decode(program, readable(program, problem, keeps_fp8=False))

    q, is_fp8 = problem.q.values, _multiplies_fp8(program.chip.target, problem)
    problem = readable(program, problem, is_fp8)
    shape = decode_shape(problem)  # a program that was recorded on prompts will also decode
    program.related.append(decode_spec(program.chip.target, replace(shape, dtype=Dtype.bf16) if is_fp8 else shape, 1))
    short_tokens = 0
    if problem.batch.packing is Packing.varlen and _can_decode(problem) and not is_fp8:
        short_tokens = min(max(16 // _gqa_ratio(problem), 1), MAX_SHORT_TOKENS)
    if short_tokens and problem.out.address == problem.q.values.address:  # decode reads q after prefill has written
        problem = replace(problem, q=replace(problem.q, values=copied(program, q, q.dtype)))
    launch_prefill(program, problem, short_tokens)
    if short_tokens:  # second, since a merge of prefill's splits writes all rows
        batch = replace(problem.batch, packing=Packing.short_sequences, q_len=short_tokens)
        launch_decode(program, replace(problem, batch=batch, plan=None))


def _multiplies_fp8(target: Target, problem: Attention[View]) -> bool:
    shape, is_allowed = prefill_shape(problem), not (problem.column_mask or problem.variant or problem.dropout)
    return is_allowed and shape.dtype is shape.kv_dtype is Dtype.fp8_e4m3 and shape.fits_hopper(target)


def _gqa_ratio(problem: Attention[View]) -> int:
    return problem.q.values.shape[2] // problem.k.values.shape[2]


def _can_decode(problem: Attention[View]) -> bool:
    return not (problem.value_q or problem.column_mask or problem.dropout) and (
        problem.hints.pack_gqa is not False or _gqa_ratio(problem) == 1
    )


def _is_decode(problem: Attention[View]) -> bool:
    """Whether the decode kernel takes all of it. It is right for any lengths, and only it knows a tree's depths."""
    batch, longest = problem.batch, problem.hints.max_seqlen_q
    uses_depths = problem.depends_on_positions or batch.window[1] < MAX_LENGTH
    if batch.packing is Packing.short_sequences or (problem.tree_mask is not None and uses_depths):
        return True
    is_ragged = batch.packing is Packing.varlen or batch.seq_lens_q is not None
    if not _can_decode(problem) or (problem.batch_invariant and is_ragged):  # the array's size would pick the kernel
        return False
    if batch.packing is Packing.varlen:
        # Block attention allows a bias here. Under a wrong hint, later tokens would read the first ones' rows of it.
        if problem.bias and problem.bias.strides[2]:
            return False
        if longest > 1:  # the draft tokens of speculative decoding
            is_paged = problem.block_table is not None and batch.sequences > 0
            return is_paged and longest * _gqa_ratio(problem) <= MAX_DECODE_ROWS
        return longest == 1 or batch.q_rows <= batch.sequences
    return batch.q_len == 1 or batch.q_len * _gqa_ratio(problem) <= MAX_DECODE_ROWS


def stand_in(program: Program, empty: View) -> View:
    """In place of keys [pages, block_size, Hk, D] of which there are none: a kernel may read a row that it ignores."""
    shape = (1, max(empty.shape[1], 1), *empty.shape[2:])
    if empty.dtype is Dtype.nvfp4:  # its scales lie at the end of the page
        return program.scratch(empty.dtype, *shape)
    return program.scratch(empty.dtype, shape[3]).relaid(shape, (0, 0, 0, empty.dtype.itemsize))


def readable_per_head(program: Program, view: View | None) -> View | None:
    return copied(program, view, Dtype.fp32) if view is not None and view.dtype in FP8 else view


def readable(program: Program, problem: Attention[View], keeps_fp8: bool) -> Attention[View]:
    """With copies of the arrays that the kernels cannot read as they lie."""

    def keys(stored: Scaled[View]) -> Scaled[View]:
        view = stored.values
        if view.size == 0:
            return Scaled(stand_in(program, view))
        return stored if view.dtype is Dtype.nvfp4 else replace(stored, values=in_vectors(program, view))

    q, kv_dtype = problem.q.values, problem.k.values.dtype
    wide = kv_dtype if kv_dtype in FLOAT16S else program.chip.target.default_float16
    dtype = q.dtype if q.dtype in FLOAT16S or keeps_fp8 else wide
    return replace(
        problem,
        q=replace(problem.q, values=in_vectors(program, q, dtype, forwards=True)),
        value_q=problem.value_q and in_vectors(program, problem.value_q, dtype, forwards=True),
        k=keys(problem.k),
        v=keys(problem.v),
        sinks=readable_per_head(program, problem.sinks),
        alibi_slopes=readable_per_head(program, problem.alibi_slopes),
    )
