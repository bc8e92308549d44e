"""The launches that read tokens out of a cache, and that copy them within it."""

from __future__ import annotations

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.launch.row_params import GatherParams, Scaling
from rtc_attn.ops.attention.params import tensor
from rtc_attn.ops.attention.problem import AppendKv, AppendSide
from rtc_attn.ops.block_attention.problem import CopyKv, GatherKv
from rtc_attn.ops.convert import append_params, launch_append


def launch_gather(
    program: Program, problem: GatherKv[View], destinations: View | None = None, kept: View | None = None
) -> None:
    rows = append_params(problem, Scaling.multiply)
    params = GatherParams(rows, tensor(destinations), kept.address if kept else None)
    program.launch("gather_kv", 2 * rows.tokens * rows.heads, params)


def launch_copy(program: Program, problem: CopyKv[View]) -> None:
    """Through scratch, so that every source is read before any destination is written."""
    count = problem.sources.size
    kept = program.scratch(Dtype.int64, count)
    for pair in problem.pairs:
        k, v = (AppendSide(program.scratch(cache.dtype, count, *cache.shape[2:]), cache, None) for cache in pair)
        launch_gather(program, GatherKv((k, v), problem.sources), problem.destinations, kept)
        launch_append(program, AppendKv((k, v), kept))
