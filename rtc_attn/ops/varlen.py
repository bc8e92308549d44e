"""Which sequence each token of a batched or a packed (varlen) array belongs to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic

import numpy as np

from rtc_attn.core.arguments import Arguments
from rtc_attn.core.dtypes import INDICES
from rtc_attn.core.limits import check_limit
from rtc_attn.core.numerics import Array
from rtc_attn.core.views import A, View
from rtc_attn.jit.structs import U32, Struct, Tensor, tensor


@dataclass(frozen=True)
class Tokens(Generic[A]):
    """Whose tokens the first two axes of an array hold. Each row is a sequence, or with `cu_seqlens` a token."""

    sequences: int
    rows: int
    seq_len: int
    cu_seqlens: A | None = None

    def check(self: Tokens[Array], name: str) -> None:
        check_starts(self.cu_seqlens, name, self.rows)

    def counts(self: Tokens[Array]) -> Array:
        """Of each sequence."""
        if self.cu_seqlens is None:
            return np.full(self.sequences, self.seq_len, np.int64)
        return np.diff(self.cu_seqlens.astype(np.int64))

    def locate(self: Tokens[Array]) -> tuple[Array, Array]:
        """Each token's sequence, and its index in it. Packed rows after the last sequence are left out."""
        counts = self.counts()
        sequence = np.repeat(np.arange(self.sequences), counts)
        return sequence, np.arange(len(sequence)) - (np.cumsum(counts) - counts)[sequence]


class TokensParams(Struct):
    cu_seqlens: Tensor
    sequences: U32
    rows: U32
    seq_len: U32

    @staticmethod
    def of(tokens: Tokens[View]) -> TokensParams:
        return TokensParams(tensor(tokens.cu_seqlens), tokens.sequences, tokens.rows, tokens.seq_len)


def with_token_axis(x: View) -> View:
    """[T, H, D] as [T, 1, H, D]."""
    return x.with_axis(1) if x.ndim == 3 else x


def tokens_of(args: Arguments, x: View, cu_seqlens: str) -> Tokens[View]:
    """The tokens of x, which is packed if the array named `cu_seqlens` was given."""
    rows, seq_len = with_token_axis(x).shape[:2]
    starts = args.optional(cu_seqlens, INDICES, "[B + 1]")
    if starts and not starts.size:
        raise ValueError(f"{starts.name} is empty; it needs [B + 1] entries")
    sequences = starts.size - 1 if starts else rows
    for size in (sequences, rows, seq_len):
        check_limit(x.name, size, "sequences or tokens")
    return Tokens(sequences, rows, seq_len, starts)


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


def flattened(x: Array) -> Array:
    """From [rows, seq_len, ...] to [tokens, ...]."""
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])
