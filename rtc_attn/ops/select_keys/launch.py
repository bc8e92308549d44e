"""The launches of `select_keys`: for as many tokens at a time as the scratch holds, their scores and then the top-k."""

from __future__ import annotations

from rtc_attn.core.dtypes import FLOAT16S, Dtype
from rtc_attn.core.limits import ceil_div, round_up
from rtc_attn.core.symbolic import smaller
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperKernel
from rtc_attn.jit.structs import ABSENT, I32, U32, Struct, Tensor, tensor
from rtc_attn.ops.attention.params import BatchParams, PagedKv
from rtc_attn.ops.convert import in_vectors
from rtc_attn.ops.kv_cache.layout import PageTable, check_cache_alignment
from rtc_attn.ops.select_keys.config import HopperScoreKeysSpec, IndexerShape
from rtc_attn.ops.select_keys.problem import SelectKeys

MAX_SCORE_BYTES = 256 << 20  # of scratch, unless a single token's scores take more
WAVES = 2  # of warps that fill the chip. With one, a ragged batch would leave much of it idle

TOP_KEYS_KERNEL = HelperKernel("sparse/top_keys.cu", warps=16, shared_bytes=8448)


class ScoreRows(Struct):
    """The scores of consecutive tokens, as unsigned integers of the same order."""

    batch: BatchParams
    rows: Tensor  # [token, key]
    first_token: I32
    topk: I32


class ScoreKeysParams(Struct):
    scores: ScoreRows
    tokens: U32
    block_tokens: U32  # per block, in the Hopper kernel
    splits: U32  # of a token's keys
    heads: I32
    q: Tensor  # [row, token, head, channel]
    q_scale: Tensor
    weights: Tensor
    cache: PagedKv


class TopKeysParams(Struct):
    scores: ScoreRows
    out: Tensor


def launch_select_keys(program: Program, problem: SelectKeys[View]) -> None:
    k, batch = problem.k, BatchParams.of(problem.batch)
    check_cache_alignment(k.with_axis(2))
    if problem.out.size == 0:
        return
    (heads, head_dim), topk = problem.q.shape[2:], problem.out.shape[2]
    is_fp8 = problem.q.dtype is k.dtype is Dtype.fp8_e4m3
    dtype = next((x.dtype for x in (problem.q, k) if x.dtype in FLOAT16S or is_fp8), Dtype.fp16)
    tokens, row_keys = batch.q_rows * batch.q_len, round_up(max(batch.max_slots, 1), 4)
    program.alternatives += (specs := IndexerShape(dtype, k.dtype, head_dim, heads).specs(program.chip.target))
    spec = specs[0 if tokens <= batch.sequences else -1]
    queries = in_vectors(program, problem.q, spec.shape.dtype)
    q, q_scale, weights = map(tensor, (queries, problem.q_scale, problem.weights))

    step = smaller(tokens, max(MAX_SCORE_BYTES // (4 * row_keys), 1))
    rows, cache = tensor(program.scratch(Dtype.int32, step, row_keys)), _cache_of(problem)
    group_tokens = group_warps = 1  # a group is the warps that score one split of the same tokens' keys
    if isinstance(spec, HopperScoreKeysSpec):
        group_tokens, group_warps = smaller(spec.tokens, ceil_div(tokens, max(batch.sequences, 1))), spec.warps
    for part in range(ceil_div(tokens, step)):
        scores, count = ScoreRows(batch, rows, part * step, topk), smaller(step, tokens - part * step)
        groups, waves = ceil_div(count, group_tokens), WAVES if group_tokens == 1 else 2 * WAVES
        splits = max(waves * program.chip.num_sms * spec.resident_warps // (groups * group_warps), 1)
        params = ScoreKeysParams(scores, count, group_tokens, splits, heads, q, q_scale, weights, cache)
        program.launch(spec, groups * splits * group_warps, params)
        program.launch_blocks(TOP_KEYS_KERNEL, count, TopKeysParams(scores, tensor(problem.out)))


def _cache_of(problem: SelectKeys[View]) -> PagedKv:
    pages, block_size, _ = problem.k.shape
    is_per_key = isinstance(problem.k_scale, View)
    return PagedKv(
        table=PageTable.of(problem.block_table, pages, block_size, problem.batch.max_slots),
        k=tensor(problem.k.with_axis(2)),
        k_scale=ABSENT if is_per_key else tensor(problem.k_scale),
        k_token_scale=tensor(problem.k_scale) if is_per_key else ABSENT,
        v=ABSENT,
        v_scale=ABSENT,
        v_token_scale=ABSENT,
    )
