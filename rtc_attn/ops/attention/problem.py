"""What each operation has to compute, once its arguments are checked and in one standard form.

A problem holds views when it is handed to `launch`, and NumPy arrays when it is handed to `reference`.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from rtc_attn.ops.attention.variant_code import VariantCode

A = TypeVar("A")

# Lengths, windows and chunks stay below this, so sums of two fit 32 bits.
MAX_LENGTH = 2**30 - 1
MAX_PAGES = 2**31
MASK_BLOCK = 128  # queries and keys of an entry of a block mask

# FlashMLA's metadata counts in tiles of this many keys, and charges this many more for each piece of a sequence.
METADATA_TILE_KEYS = 64
METADATA_PIECE_COST = 5


class Packing(enum.IntEnum):
    batched = 0  # q[b] holds the tokens of sequence b
    tokens = 1  # q[t] is one token, and cu_seqlens_q tells whose
    short_sequences = 2  # the same, but only sequences of at most q_len tokens are computed and stored


class LseForm(enum.IntEnum):
    """What an array of softmax statistics holds for each row."""

    natural = 0  # the natural log of the softmax's denominator
    bare = 1  # as FlashMLA gives it: the same without the sink, and +inf for a row that sees no key
    max_and_sum = 2  # the denominator itself, along one more axis: a reference logit, and the sum of weights beside it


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


@dataclass(frozen=True)
class Scaled(Generic[A]):
    """real value = values * per_sequence * per_token"""

    values: A
    per_sequence: A | float = 1.0  # [B, Hk]
    per_token: A | None = None  # the shape of `values`, with a last axis of 1


@dataclass(frozen=True)
class Hints:
    """For speed alone: none changes a result beyond rounding."""

    longest_q: int = 0  # 0 is unknown
    longest_k: int = 0
    num_splits: int = 0  # 0 lets the launcher choose
    pack_gqa: bool | None = None  # whether query heads that share a KV head share a tile
    idle_processors: int = 0  # left free for other work


@dataclass(frozen=True, kw_only=True)
class AnyAttention(Generic[A]):
    """All but the queries, keys and values."""

    batch: Batch[A]
    block_table: A | None  # without it, a sequence's keys lie in one page, of any size
    scale: float
    softcap: float
    alibi_slopes: A | None  # [Hq]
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


@dataclass(frozen=True)
class ColumnRanges(Generic[A]):
    """Key j is hidden from the query tokens begin[j] <= i < end[j] of each of one or two ranges."""

    sequences: int  # 1 or B
    heads: int  # a divisor of Hq; neighbouring query heads share one
    hidden: tuple[tuple[A | None, A | None], ...]  # (begin, end), each [sequences, heads, Sk] or None for an open side
    blocks: A | None  # [sequences, heads, Sq / MASK_BLOCK, Sk / MASK_BLOCK], where 0 hides


@dataclass(frozen=True)
class BoundVariant(Generic[A]):
    """A user's expressions, with the values of their parameters in the order of `code`."""

    code: VariantCode
    scalars: tuple[int, ...]  # their 32 bits
    arrays: tuple[A, ...]


@dataclass(frozen=True, kw_only=True)
class Attention(AnyAttention[A]):
    q: Scaled[A]  # [q_rows, q_len, Hq, D]
    k: Scaled[A]  # [pages, block_size, Hk, D]
    v: Scaled[A]  # [pages, block_size, Hk, Dv]
    value_q: A | None = None  # [q_rows, q_len, Hq, Dv]: <value_q, v> is added to <q, k>
    fp8_weights: bool = False  # if q, k and v are all e4m3, the softmax weights may be rounded to it too
    column_mask: ColumnRanges[A] | None = None
    variant: BoundVariant[A] | None = None


class GroupScales(enum.IntEnum):
    """The scales that a packed MLA row holds for its latent part."""

    none = 0
    floats = 1  # four fp32, one for every 128 channels
    exponents = 2  # eight uint8, of which the first seven stand for 2^(byte - 127), one for every 64 channels


@dataclass(frozen=True)
class LatentCache(Generic[A]):
    """A key is its latent part and then its rope part, which may be 0 wide. A value is a key's first channels."""

    latent: Scaled[A]  # [pages, block_size, Hk, width]; here `per_token` may have the full width too
    rope: Scaled[A]
    group_scales: A | None = None  # [pages, block_size, Hk, 4 or 8]


@dataclass(frozen=True)
class KeyList(Generic[A]):
    """The keys of a cache that each query token sees. An index out of range is unused."""

    cache: LatentCache[A]
    indices: A  # [q_rows, q_len, topk]: slots, or positions along a row of the block table if there is one
    lengths: A | None  # [q_rows]: how many leading indices count, clamped to 0 and topk


@dataclass(frozen=True, kw_only=True)
class Mla(AnyAttention[A]):
    """With `lists`, `batch` only tells which sequence a row of q belongs to, and how many slots a table row holds."""

    q_latent: Scaled[A]  # [q_rows, q_len, Hq, width], cut where the keys are
    q_rope: Scaled[A]
    cache: LatentCache[A]
    lists: tuple[KeyList[A], ...] = ()  # for sparse attention: one over `cache`, and perhaps one over a like cache
    max_logits: A | None = None  # [q_rows, q_len, Hq]: each row's largest score, or -inf


@dataclass(frozen=True)
class Shares:
    """What a call and its plan must agree on. attention/schedule.cuh explains the terms."""

    parts: int
    room: int  # the most parts that any batch gets, which sizes a plan
    tile_keys: int
    task_cost: int
    cut_cost: int = 0

    def useful_parts(self, tasks: int, tiles: int) -> int:
        """How many get work. It never falls as `tiles` grows."""
        parts = max(tasks, 1)
        while parts < self.parts and parts**2 * self.cut_cost < 256 * (tiles + tasks * self.task_cost):
            parts *= 2
        return min(parts, self.parts, max(tiles, tasks, 1))


@dataclass(frozen=True)
class PlanDecode(Generic[A]):
    batch: Batch[A]
    # By the number of sequences. A check that looked at it would tie a graph of torch.compile to one batch size.
    shares_for: Callable[[int], Shares]
    cuts: A  # [shares.room + 1, 2]

    @property
    def shares(self) -> Shares:
        return self.shares_for(self.batch.sequences)


@dataclass(frozen=True)
class AppendSide(Generic[A]):
    source: A  # [T, Hk, D]
    cache: A  # [pages, block_size, Hk, D]
    scale: A | float | None  # broadcast to the cache


class Dynamic(enum.IntEnum):
    """Whether an append finds each row's scale, and writes it to the sides that have an array for one."""

    off = 0
    separate = 1
    shared = 2  # both sides have the same array, and get the scale that fits both


class GroupRule(enum.IntEnum):
    """How a group of channels gets its scale from its largest finite magnitude, `top`."""

    power_of_two = 0  # FlashMLA's: the next one from max(top / 448, SMALLEST_POWER_SCALE)
    fitted = 1  # Ascend's for e4m3: top / 448, or 1 for zeros
    clipped = 2  # Ascend's for int8: limit / 127, where limit = max(top, SMALLEST_CLIPPED_TOP) * clip_ratio


@dataclass(frozen=True)
class Grouping(Generic[A]):
    rule: GroupRule
    channels: int  # of a group
    clip_ratio: A | float


@dataclass(frozen=True)
class AppendKv(Generic[A]):
    """The sides are keys and values, or the latent and rope parts of MLA."""

    sides: tuple[AppendSide[A], AppendSide[A]]
    slots: A
    dynamic: Dynamic = Dynamic.off
    grouping: Grouping[A] | None = None  # for packed rows, whose group scales are then the first side's scale


@dataclass(frozen=True)
class MlaMetadata(Generic[A]):
    """FlashMLA's division of a batch into parts of equal cost."""

    sequences: int
    seq_lens: A | None  # without it, every sequence has `topk` keys
    topk: int
    shares: A  # [parts, 8]
    num_splits: A  # [B + 1]


@dataclass(frozen=True)
class MergeStates(Generic[A]):
    """Each of `outs` is a stack [N, ..., D], and each of `lses` is [N, ...]."""

    outs: tuple[A, ...]
    lses: tuple[A, ...]
    out: A
    lse: A
    part_form: LseForm = LseForm.natural  # of `lses`
    lse_form: LseForm = LseForm.natural


@dataclass(frozen=True)
class Convert(Generic[A]):
    source: A
    result: A
    scale: A | float | None  # of the source's rank, each axis 1 or full
    divides: bool
    finds_scale: bool = False


@dataclass(frozen=True)
class Tokens(Generic[A]):
    """Whose tokens the first two axes of an array hold. Row b is sequence b, or with `cu_seqlens` a row is a token."""

    sequences: int
    rows: int
    columns: int
    cu_seqlens: A | None = None


@dataclass(frozen=True)
class Rotation(Generic[A]):
    cos: A  # [positions, pairs]
    sin: A
    interleaved: bool  # pair m is the channels (2m, 2m + 1), and not (m, m + pairs)


@dataclass(frozen=True)
class ApplyRope(Generic[A]):
    x: A  # [rows, columns, H, D]
    out: A
    tokens: Tokens[A]
    rotation: Rotation[A]
    positions: A | None  # [rows, columns]
    starts: A | None  # [B]: without `positions`, that of each sequence's first token, if not 0


@dataclass(frozen=True)
class CacheSlots(Generic[A]):
    tokens: Tokens[A]
    block_table: A
    block_size: int
    row_slots: int  # what a table row holds
    seq_lens: A
    slots: A  # [rows * columns]


@dataclass(frozen=True)
class NewKeys(Generic[A]):
    k: A  # [rows, columns, Hk, D]
    v: A
    tokens: Tokens[A]
    rotation: Rotation[A] | None = None  # of these keys, and of the queries
    starts: A | None = None  # [B]: where the positions of both start, if not at the sequence's length
    queries_advance: bool = True  # or all queries of a sequence have its first position


@dataclass(frozen=True)
class ExtendCache(Generic[A]):
    """What comes before `attention`, whose lengths do not count the new keys yet and whose q is not rotated yet."""

    attention: Attention[A]
    new: NewKeys[A] | None
    length: int | None  # of every sequence, in place of seq_lens. It is the call's late integer

    @property
    def query_tokens(self) -> Tokens[A]:
        batch = self.attention.batch
        return Tokens(batch.sequences, batch.q_rows, batch.q_len, batch.cu_seqlens_q)
