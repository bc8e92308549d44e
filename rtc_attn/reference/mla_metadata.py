"""FlashMLA's schedule."""

from __future__ import annotations

import numpy as np

from rtc_attn.core.numerics import Array
from rtc_attn.ops.attention.problem import MAX_LENGTH, METADATA_PIECE_COST, METADATA_TILE_KEYS, MlaMetadata


def mla_metadata(problem: MlaMetadata[Array]) -> None:
    lengths = np.full(problem.sequences, problem.topk) if problem.seq_lens is None else problem.seq_lens
    tiles = (-(-np.clip(lengths, 1, MAX_LENGTH) // METADATA_TILE_KEYS)).tolist()
    quota = -(-(sum(tiles) + METADATA_PIECE_COST * len(tiles)) // len(problem.shares))
    pieces = [0] * (len(tiles) + 1)
    sequence = tile = 0
    for share in problem.shares:
        start, first_piece, room = (sequence, tile), pieces[sequence], quota
        while room > 0 and sequence < len(tiles):
            taken = min(tiles[sequence] - tile, room)
            room -= taken + METADATA_PIECE_COST
            pieces[sequence] += 1
            sequence, tile = (sequence, tile + taken) if tile + taken < tiles[sequence] else (sequence + 1, 0)
        share[...] = (*start, sequence, tile, first_piece, 0, 0, 0)
    problem.num_splits[...] = np.cumsum([0, *pieces[:-1]])
