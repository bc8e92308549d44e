"""The specs and the launch of sparse attention, which is decode with each token's list as its keys."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rtc_attn.core.limits import MAX_LENGTH
from rtc_attn.core.symbolic import smaller
from rtc_attn.core.targets import Target
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.jit.record import RecordLine
from rtc_attn.jit.spec import Spec
from rtc_attn.jit.structs import Divisor, Struct, Tensor, divisor, tensor
from rtc_attn.ops.attention.decode import (
    DecodeParams,
    DecodeShape,
    DecodeSpec,
    decode_shape,
    decode_spec,
    launch_slices,
)
from rtc_attn.ops.attention.dispatch import readable
from rtc_attn.ops.attention.params import BatchParams
from rtc_attn.ops.attention.problem import Batch, Packing
from rtc_attn.ops.convert import convert_into, has_joined_rows, joined_rows
from rtc_attn.ops.kv_cache.layout import check_cache_alignment
from rtc_attn.ops.sparse_attention.problem import SparseAttention

ANY_BLOCK_SIZE = -1
SPLITS_PER_SM = 16  # at most, over all tokens. Each split has scratch for a token's whole result


@dataclass(frozen=True)
class SparseShape(DecodeShape):
    """A decode shape without a block size, which the sparse kernel takes at run time."""

    @staticmethod
    def of(heads: DecodeShape) -> SparseShape:
        return SparseShape(heads.dtype, heads.kv_dtype, heads.head_dim, heads.v_dim, ANY_BLOCK_SIZE, heads.gqa_ratio)

    def specs(self, target: Target) -> list[Spec]:
        return [
            _spec(target, self, has_score_mods) for has_score_mods in (False, True) if target.multiplies(self.dtype)
        ]

    def warm_options(self) -> str:
        return f"--sparse {self.prefill.warm_options()} --gqa-ratio {self.gqa_ratio}"

    def record_fields(self) -> dict[str, object]:
        return self.prefill.record_fields(gqa_ratio=self.gqa_ratio)

    @staticmethod
    def from_record(line: RecordLine) -> SparseShape:
        return SparseShape.of(DecodeShape.from_record(RecordLine(line.members | {"block_size": 0})))


class SparseSpec(DecodeSpec):
    source = "sparse/sparse_decode.cu"

    @property
    def label(self) -> str:
        return super().label.replace(f" block_size={ANY_BLOCK_SIZE}", "")


def _spec(target: Target, shape: SparseShape, has_score_mods: bool) -> SparseSpec:
    return SparseSpec(target, shape, decode_spec(target, shape, q_len=1).query_rows, has_score_mods)


class KeyLists(Struct):
    batch: BatchParams
    entries: Tensor  # [row, token, KV head, n]
    block: Divisor  # the keys that an entry stands for


class SparseDecodeParams(Struct):
    common: DecodeParams
    lists: KeyLists


def launch_sparse_attention(program: Program, given: SparseAttention[View]) -> None:
    check_cache_alignment(given.k.values)
    check_cache_alignment(given.v.values)
    if given.out.size == 0:
        return

    def by_token(view: View) -> View:
        return joined_rows(program, view).with_axis(1)

    problem, indices = readable(program, given, keeps_fp8=False), given.indices
    out = given.out if has_joined_rows(given.out) else program.scratch(given.out.dtype, *given.out.shape)
    tokens, listed = given.batch.q_rows * given.batch.q_len, indices.shape[3] * given.index_block
    q, unlimited = problem.q, (MAX_LENGTH, MAX_LENGTH)
    most_splits = max(program.chip.num_sms * SPLITS_PER_SM // tokens, 1)
    splits = 1 if given.batch_invariant else smaller(given.hints.num_splits, most_splits)
    problem = replace(
        problem,
        batch=Batch(tokens, None, None, None, Packing.batched, tokens, 1, unlimited, chunk=0, max_slots=listed),
        q=replace(q, values=by_token(q.values), per_token=q.per_token and by_token(q.per_token)),
        out=by_token(out),
        lse=problem.lse and by_token(problem.lse),
        hints=replace(problem.hints, num_splits=splits),
        batch_invariant=False,
    )
    lists = KeyLists(BatchParams.of(given.batch), tensor(indices), divisor(given.index_block))
    spec = _spec(program.chip.target, SparseShape.of(decode_shape(problem)), problem.has_score_mods)
    launch_slices(program, spec, problem, lambda common: SparseDecodeParams(common, lists))
    if out is not given.out:
        convert_into(program, out, given.out)
