"""What attention has to compute, once its arguments are checked and in one standard form."""

import enum
from dataclasses import dataclass
from typing import Generic

from rtc_attn.core.limits import MAX_LENGTH
from rtc_attn.core.views import A
from rtc_attn.ops.attention.variant.code import BoundVariant
from rtc_attn.ops.merge_states import LseForm
from rtc_attn.ops.varlen import Tokens

MASK_BLOCK = 128  # queries and keys of an entry of a block mask


class Packing(enum.IntEnum):
    batched = 0  # q[b] holds the tokens of sequence b
    varlen = 1  # q[t] is one token, and cu_seqlens_q tells whose
    short_sequences = 2  # the same, but only sequences of at most q_len tokens are computed and stored
    drafts = 3  # the same, with all rows computed, but those beyond a sequence's first q_len tokens only slowly


@dataclass(frozen=True)
class Batch(Generic[A]):
    """Which keys each query may see."""

    sequences: int
    seq_lens: A | None  # without it, a sequence has all the keys that there is room for
    kv_starts: A | None
    cu_seqlens_q: A | None
    packing: Packing
    q_rows: int
    q_len: int
    window: tuple[int, int]  # MAX_LENGTH leaves a side open; causality is a right side of 0
    chunk: int  # 0 is off
    max_slots: int = MAX_LENGTH  # what a table row holds, or with no table a row of k
    max_keys: int = MAX_LENGTH  # what the bias and the mask cover
    seq_lens_q: A | None = None  # a sequence's later query tokens see nothing
    cu_seqlens_k: A | None = None  # all keys then lie in row 0 of k
    cache_rows: A | None = None  # each sequence's row of the table, or with no table of k, if not its own number
    cache_row_count: int = MAX_LENGTH

    @property
    def tokens(self) -> Tokens[A]:
        """Those of q."""
        return Tokens(self.sequences, self.q_rows, self.q_len, self.cu_seqlens_q)


@dataclass(frozen=True)
class Scaled(Generic[A]):
    """real value = values * per_sequence * per_token"""

    values: A
    per_sequence: A | float = 1.0  # [B, Hk]
    per_token: A | None = None  # the shape of `values`, with a last axis of 1


@dataclass(frozen=True)
class Hints:
    """For speed alone: none changes a result beyond rounding."""

    max_seqlen_q: int = 0  # 0 is unknown
    max_seqlen_k: int = 0
    num_splits: int = 0  # 0 lets the launcher choose
    pack_gqa: bool | None = None  # whether query heads that share a KV head share a tile
    sm_margin: int = 0  # left free for other work


@dataclass(frozen=True, kw_only=True)
class AnyAttention(Generic[A]):
    """All but the queries, keys and values."""

    batch: Batch[A]
    block_table: A | None  # without it, a sequence's keys lie in one page, of any size
    scale: float
    softcap: float
    alibi_slopes: A | None  # [B, Hq]
    bias: A | None  # [B, Hq, q_len, max_keys]
    mask: A | None  # the same, True for visible
    tree_mask: A | None  # [B, q_len, q_len]
    sinks: A | None  # [Hq]
    out: A  # [q_rows, q_len, Hq, Dv]
    out_scale: A | float
    lse: A | None  # [q_rows, q_len, Hq]
    lse_form: LseForm = LseForm.natural
    batch_invariant: bool
    hints: Hints
    plan: A | None = None

    @property
    def changes_scores(self) -> bool:
        return self.softcap > 0 or any(x is not None for x in (self.alibi_slopes, self.bias, self.mask, self.tree_mask))


@dataclass(frozen=True)
class ColumnRanges(Generic[A]):
    """Key j is hidden from the query tokens begin[j] <= i < end[j] of each of at most two ranges."""

    sequences: int  # 1 or B
    heads: int  # a divisor of Hq; neighbouring query heads share one
    hidden: tuple[tuple[A | None, A | None], ...]  # (begin, end), each [sequences, heads, Sk] or None for an open side
    blocks: A | None  # [sequences, heads, Sq / MASK_BLOCK, Sk / MASK_BLOCK], where 0 hides


@dataclass(frozen=True)
class Dropout(Generic[A]):
    probability: float
    seed: A  # one integer

    @property
    def threshold(self) -> int:
        """A softmax weight is dropped if its hash of 32 bits is below this."""
        return int(self.probability * 2**32)

    @property
    def factor(self) -> float:
        return 1 / (1 - self.probability)


@dataclass(frozen=True, kw_only=True)
class Attention(AnyAttention[A]):
    q: Scaled[A]  # [q_rows, q_len, Hq, D]
    k: Scaled[A]  # [pages, block_size, Hk, D]
    v: Scaled[A]  # [pages, block_size, Hk, Dv]
    value_q: A | None = None  # [q_rows, q_len, Hq, Dv]: <value_q, v> is added to <q, k>
    column_mask: ColumnRanges[A] | None = None
    unmasked_blocks: A | None = None  # [B, Hq, Sq / MASK_BLOCK, Sk / MASK_BLOCK]: where `mask` is all true
    variant: BoundVariant[A] | None = None
    dropout: Dropout[A] | None = None
    shared_prefix: A | int = 0  # how many keys of every sequence lie on the pages of the table's first row
    k_offsets: A | None = None  # [pages, 1, Hk, D], as in ops/kv_cache/offsets.py
    offset_scores: A | None = None  # [q_rows, q_len, Hq], which a GPU first computes from those

    @property
    def has_score_mods(self) -> bool:
        """Whether it needs more than the plain kernels do."""
        return self.changes_scores or any(x is not None for x in (self.k.per_token, self.v.per_token, self.variant))

    @property
    def depends_on_positions(self) -> bool:
        """Whether any rule but the right side of a window reads the positions of queries and keys."""
        is_local = self.batch.window[0] < MAX_LENGTH or self.batch.chunk > 0
        return is_local or self.alibi_slopes is not None or self.variant is not None
