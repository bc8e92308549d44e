"""Attention over a prefix that all sequences share, as in cascade attention.

All query tokens attend to the prefix as if they were one sequence, so its keys are read once per tile of queries and
not once per sequence. Each sequence then attends to the rest of its keys, and the two results are merged.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from rtc_attn.core.arguments import Arguments, check_count, check_one_value
from rtc_attn.core.dtypes import INDICES, Dtype
from rtc_attn.core.limits import MAX_LENGTH
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperKernel
from rtc_attn.jit.structs import I32, U32, Divisor, Pointer, Struct, Tensor, divisor, tensor
from rtc_attn.ops.attention.batch import live_sequences
from rtc_attn.ops.attention.checks import check_attention_indices, check_paged_attention
from rtc_attn.ops.attention.dispatch import launch_attention, readable_per_head
from rtc_attn.ops.attention.offset_scores import with_offset_scores
from rtc_attn.ops.attention.params import BatchParams, Output
from rtc_attn.ops.attention.problem import Attention, Batch, Packing
from rtc_attn.ops.attention.split_kv import Partials
from rtc_attn.ops.convert import joined_rows
from rtc_attn.ops.merge_states import LseForm
from rtc_attn.runtime.host import Host

LEAST_SAVED_BYTES = 128 << 20  # reading fewer again, from L2, takes less time than the further launches

PLAN_SHARED_PREFIX_KERNEL = HelperKernel("attention/plan_shared_prefix.cu", warps=1)
MERGE_SHARED_PREFIX_KERNEL = HelperKernel("attention/merge_shared_prefix.cu")


def check_with_shared_prefix(args: Arguments, shared_prefix: object = 0, **keywords: Any) -> Attention[View]:
    """The length is an option if it is a number, and otherwise an array."""
    problem = replace(check_paged_attention(args, **keywords), k_offsets=args.optional("k_offsets", [Dtype.bf16]))
    if on_device := args.optional("shared_prefix", INDICES):
        return replace(problem, shared_prefix=check_one_value(on_device))
    return replace(problem, shared_prefix=check_count("shared_prefix", shared_prefix))


def check_shared_pages(problem: Attention[View], host: Host) -> None:
    check_attention_indices(problem, host)
    if not (keys := int(host(problem.shared_prefix))):
        return
    if keys < 0:
        raise ValueError(f"shared_prefix is {keys}; it needs at least 0")
    table, pages = host(problem.block_table), keys // problem.k.values.shape[1]
    for sequence in live_sequences(host(problem.batch)):
        row, slots = sequence.index, sequence.first_slot + sequence.length
        if 0 < slots < keys:
            raise ValueError(f"shared_prefix is {keys}, but sequence {row} has only {slots} keys")
        for entry in np.flatnonzero(table[row, :pages] != table[0, :pages])[: 1 if slots else 0]:
            raise ValueError(
                f"shared_prefix is {keys}, but sequence {row} has block_table[{row}, {entry}] = {table[row, entry]} "
                f"where the first row has {table[0, entry]}"
            )


class PlanSharedPrefixParams(Struct):
    batch: BatchParams
    given: Tensor  # the length that the caller gave, unless it is a number
    given_number: I32
    block_size: Divisor
    length: Pointer  # of what is read once


class MergeSharedPrefixParams(Struct):
    partials: Partials  # slot 0 holds the results over the prefix, and slot 1 those over the other keys
    output: Output
    heads: Divisor
    q_len: U32


def launch_with_shared_prefix(program: Program, problem: Attention[View]) -> None:
    problem = with_offset_scores(program, problem)
    if not _reads_prefix_once(problem):
        return launch_attention(program, problem)

    batch, given = problem.batch, problem.shared_prefix
    length = program.scratch(Dtype.int32, 1)
    array, number = (given, 0) if isinstance(given, View) else (None, min(given, MAX_LENGTH))
    block_size = divisor(problem.k.values.shape[1])
    plan = PlanSharedPrefixParams(BatchParams.of(batch), tensor(array), number, block_size, length.address)
    program.launch(PLAN_SHARED_PREFIX_KERNEL, 1, plan)

    *rows, width = problem.out.shape
    outs, denominators = program.scratch(Dtype.fp32, 2, *rows, width), program.scratch(Dtype.fp32, 2, *rows, 2)
    partial = replace(problem, sinks=None, out_scale=1.0, lse_form=LseForm.max_and_sum, plan=None)
    prefix = replace(partial, out=outs.layer(0), lse=denominators.layer(0))
    launch_attention(program, _over_prefix(program, prefix, length, number or MAX_LENGTH))
    rest = replace(batch, kv_starts=length.broadcast((batch.sequences,)))
    launch_attention(program, replace(partial, batch=rest, out=outs.layer(1), lse=denominators.layer(1)))

    query_rows = problem.out.size // width
    partials = Partials(out=outs.address, denominators=denominators.address, rows=query_rows, width=width)
    output = Output.of(replace(problem, sinks=readable_per_head(program, problem.sinks)))
    merge = MergeSharedPrefixParams(partials, output, divisor(output.heads), batch.q_len)
    program.launch(MERGE_SHARED_PREFIX_KERNEL, query_rows, merge)


def _reads_prefix_once(problem: Attention[View]) -> bool:
    """Whether every query sees the prefix alike, and sharing it pays. Otherwise each sequence reads its own row."""
    batch, (k, v), keys = problem.batch, (problem.k.values, problem.v.values), problem.shared_prefix
    if not keys or batch.sequences < 2 or k.size == 0 or not 0 < problem.out.size // problem.out.shape[3] <= MAX_LENGTH:
        return False
    scales = (x.per_sequence for x in (problem.q, problem.k, problem.v))
    if any(isinstance(scale, View) and scale.strides[0] for scale in scales):
        return False
    if problem.depends_on_positions or problem.bias or problem.tree_mask or batch.kv_starts or problem.batch_invariant:
        return False
    key_bytes = k.shape[2] * (k.shape[3] + v.shape[3]) * k.dtype.itemsize
    return isinstance(keys, View) or (batch.sequences - 1) * keys * key_bytes >= LEAST_SAVED_BYTES


def _over_prefix(program: Program, problem: Attention[View], length: View, most_keys: int) -> Attention[View]:
    """All tokens as the queries of the first sequence, which sees `length` keys with no causal rule."""
    tokens = problem.batch.q_rows * problem.batch.q_len

    def as_one_sequence(view: View) -> View:
        return joined_rows(program, view).with_axis(0)

    max_slots, q = min(problem.batch.max_slots, most_keys), problem.q
    return replace(
        problem,
        batch=Batch(1, length, None, None, Packing.batched, 1, tokens, (MAX_LENGTH, MAX_LENGTH), 0, max_slots),
        q=replace(q, values=as_one_sequence(q.values), per_token=q.per_token and as_one_sequence(q.per_token)),
        out=as_one_sequence(problem.out),
        lse=problem.lse and as_one_sequence(problem.lse),
        offset_scores=problem.offset_scores and as_one_sequence(problem.offset_scores),
        hints=replace(problem.hints, max_seqlen_k=min(problem.hints.max_seqlen_k or max_slots, max_slots)),
    )
