"""The launch that writes FlashMLA's schedule."""

from __future__ import annotations

from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.launch.row_params import MlaMetadataParams
from rtc_attn.ops.attention.params import tensor
from rtc_attn.ops.attention.problem import MAX_LENGTH, METADATA_PIECE_COST, METADATA_TILE_KEYS, MlaMetadata


def launch_mla_metadata(program: Program, problem: MlaMetadata[View]) -> None:
    params = MlaMetadataParams(
        seq_lens=tensor(problem.seq_lens),
        shares=problem.shares.address,
        num_splits=problem.num_splits.address,
        sequences=problem.sequences,
        parts=problem.shares.shape[0],
        topk=problem.topk,
        max_length=MAX_LENGTH,
        tile_keys=METADATA_TILE_KEYS,
        piece_cost=METADATA_PIECE_COST,
    )
    program.launch("mla_metadata", 1, params)
