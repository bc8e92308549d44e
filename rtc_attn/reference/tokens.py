"""Which sequence each token of a batched or packed array belongs to."""

from __future__ import annotations

import numpy as np

from rtc_attn.core.numerics import Array
from rtc_attn.ops.attention.problem import Tokens


def check_starts(starts: Array | None, name: str, rows: int, may_skip: bool = False) -> None:
    """`starts` is the caller's cu_seqlens called `name`. With `may_skip`, the first need not be 0."""
    if starts is None:
        return
    is_bad = (starts[1:] < starts[:-1]) | (starts[1:] > rows)
    is_bad[:1] |= starts[0] < 0 if may_skip else starts[0] != 0
    for index in np.flatnonzero(is_bad)[:1]:
        raise ValueError(
            f"sequence {index} has the rows {starts[index]} to {starts[index + 1]}; "
            f"{name} needs to rise from 0 to at most the {rows} tokens"
        )


def check_tokens(tokens: Tokens[Array], name: str) -> None:
    check_starts(tokens.cu_seqlens, name, tokens.rows)


def count_tokens(tokens: Tokens[Array]) -> Array:
    if tokens.cu_seqlens is None:
        return np.full(tokens.sequences, tokens.columns, np.int64)
    return np.diff(tokens.cu_seqlens.astype(np.int64))


def locate(tokens: Tokens[Array]) -> tuple[Array, Array]:
    """Each token's sequence, and its index in it. Packed rows after the last sequence are left out."""
    counts = count_tokens(tokens)
    sequence = np.repeat(np.arange(tokens.sequences), counts)
    return sequence, np.arange(len(sequence)) - (np.cumsum(counts) - counts)[sequence]


def flattened(x: Array) -> Array:
    """From [rows, columns, ...] to [tokens, ...]."""
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])
