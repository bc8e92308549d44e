"""Rotary embeddings in float64."""

from __future__ import annotations

import numpy as np

from rtc_attn.core.numerics import Array, decode, encode
from rtc_attn.ops.attention.problem import ApplyRope, Rotation, Tokens
from rtc_attn.reference.tokens import flattened, locate


def count_positions(tokens: Tokens[Array], starts: Array | None, advances: bool = True) -> Array:
    sequence, index = locate(tokens)
    return np.asarray(index * advances + (0 if starts is None else starts[sequence]))


def find_positions(tokens: Tokens[Array], positions: Array | None, starts: Array | None) -> Array:
    return count_positions(tokens, starts) if positions is None else flattened(positions)


def check_positions(tokens: Tokens[Array], positions: Array, table: str, rows: int) -> None:
    for token in np.flatnonzero((positions < 0) | (positions >= np.int64(rows)))[:1]:
        sequence, index = (where[token] for where in locate(tokens))
        raise ValueError(
            f"token {index} of sequence {sequence} has the position {positions[token]}; "
            f"it needs one of the {rows} rows of {table}"
        )


def pair_members(x: Array, pairs: int, interleaved: bool) -> tuple[Array, Array]:
    """Views of the first and of the second channel of each rotated pair."""
    channels = x[..., : 2 * pairs]
    return (channels[..., ::2], channels[..., 1::2]) if interleaved else (channels[..., :pairs], channels[..., pairs:])


def rotated(x: Array, rotation: Rotation[Array], positions: Array) -> Array:
    """A copy of x [rows, columns, H, D], in which as many tokens are rotated as there are positions."""
    result = flattened(x).copy()
    halves = pair_members(result[: len(positions)], rotation.cos.shape[1], rotation.interleaved)
    first, second = map(decode, halves)
    cos, sin = (decode(table[positions, None]) for table in (rotation.cos, rotation.sin))
    halves[0][...] = encode(first * cos - second * sin, x.dtype)
    halves[1][...] = encode(first * sin + second * cos, x.dtype)
    return result.reshape(x.shape)


def apply_rope(problem: ApplyRope[Array]) -> None:
    positions = find_positions(problem.tokens, problem.positions, problem.starts)
    problem.out[...] = rotated(problem.x, problem.rotation, positions)
