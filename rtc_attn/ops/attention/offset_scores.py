"""The launch that prepares attention for keys with offsets, as ops/kv_cache/offsets.py stores them."""

from dataclasses import replace

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperKernel
from rtc_attn.jit.structs import F32, I32, U32, Struct, Tensor, tensor
from rtc_attn.ops.attention.params import PagedKv
from rtc_attn.ops.attention.problem import Attention
from rtc_attn.ops.kv_cache.layout import PageTable
from rtc_attn.ops.varlen import TokensParams

OFFSET_SCORES_KERNEL = HelperKernel("attention/offset_scores.cu")


class OffsetScoresParams(Struct):
    tokens: TokensParams
    table: PageTable
    q: Tensor  # [row, token, head, channel]
    q_scale: Tensor  # [sequence, KV head]
    q_token_scale: Tensor  # [row, token, head]
    offsets: Tensor  # [page, 0, KV head, channel]
    scores: Tensor  # [row, token, head]
    scale: F32
    heads: U32
    gqa_ratio: U32
    width: I32


def with_offset_scores(program: Program, problem: Attention[View]) -> Attention[View]:
    if problem.k_offsets is None or problem.out.size == 0:
        return problem
    q, (*_, heads, width) = problem.q, problem.q.values.shape
    scores = program.scratch(Dtype.fp32, *q.values.shape[:3])
    params = OffsetScoresParams(
        tokens=TokensParams.of(problem.batch.tokens),
        table=PagedKv.of(problem).table,
        q=tensor(q.values),
        q_scale=tensor(q.per_sequence),
        q_token_scale=tensor(q.per_token),
        offsets=tensor(problem.k_offsets),
        scores=tensor(scores),
        scale=problem.scale,
        heads=heads,
        gqa_ratio=heads // problem.k.values.shape[2],
        width=width,
    )
    program.launch(OFFSET_SCORES_KERNEL, scores.size, params)
    return replace(problem, offset_scores=scores)
