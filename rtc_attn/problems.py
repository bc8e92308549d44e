"""What each operation has to compute, once its arguments are checked and in one standard form.

A problem holds views when it is handed to `launch`, and NumPy arrays when it is handed to `reference`.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Generic, TypeVar

A = TypeVar("A")

# Lengths, windows and chunks stay below this, so sums of two fit 32 bits.
MAX_LENGTH = 2**30 - 1


class Packing(enum.IntEnum):
    batched = 0  # q[b] holds the tokens of sequence b
    tokens = 1  # q[t] is one token, and cu_seqlens_q tells whose
    lone_tokens = 2  # the same, but only sequences of exactly one token are computed and stored


@dataclass(frozen=True)
class Batch(Generic[A]):
    """Which keys each query may see."""

    seq_lens: A
    kv_starts: A | None
    cu_seqlens_q: A | None
    packing: Packing
    q_rows: int
    q_len: int
    window: tuple[int, int]  # MAX_LENGTH leaves a side open; causality is a right side of 0
    chunk: int  # 0 is off
    max_slots: int = MAX_LENGTH  # what a table row holds
    max_keys: int = MAX_LENGTH  # what the bias covers


@dataclass(frozen=True)
class Scaled(Generic[A]):
    """real value = values * per_sequence * per_token"""

    values: A
    per_sequence: A | float = 1.0  # [B, Hk]
    per_token: A | None = None  # the shape of `values`, with a last axis of 1


@dataclass(frozen=True)
class PagedAttention(Generic[A]):
    batch: Batch[A]
    q: Scaled[A]  # [q_rows, q_len, Hq, D]
    k: Scaled[A]  # [pages, block_size, Hk, D]
    v: Scaled[A]  # [pages, block_size, Hk, Dv]
    block_table: A
    scale: float
    softcap: float
    alibi_slopes: A | None  # [Hq]
    bias: A | None  # [B, Hq, q_len, max_keys]
    tree_mask: A | None  # [B, q_len, q_len]
    sinks: A | None  # [Hq]
    out: A  # [q_rows, q_len, Hq, Dv]
    out_scale: A | float
    lse: A | None  # [q_rows, q_len, Hq]
    batch_invariant: bool
    num_splits: int
    plan: A | None


@dataclass(frozen=True)
class PlanDecode(Generic[A]):
    batch: Batch[A]
    tile_keys: int
    cuts: A  # [parts + 1, 2]


@dataclass(frozen=True)
class AppendSide(Generic[A]):
    source: A  # [T, Hk, D]
    cache: A  # [pages, block_size, Hk, D]
    scale: A | float | None  # broadcast to the cache


@dataclass(frozen=True)
class AppendKv(Generic[A]):
    sides: tuple[AppendSide[A], AppendSide[A]]
    slots: A
    dynamic: bool


@dataclass(frozen=True)
class MergeStates(Generic[A]):
    """Each of `outs` is a stack [N, ..., D], and each of `lses` is [N, ...]."""

    outs: tuple[A, ...]
    lses: tuple[A, ...]
    out: A
    lse: A


@dataclass(frozen=True)
class Convert(Generic[A]):
    source: A
    result: A
    scale: A | float | None  # of the source's rank, each axis 1 or full
    divides: bool
    finds_scale: bool = False
