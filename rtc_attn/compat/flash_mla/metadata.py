"""FlashMLA's metadata. It has upstream's shapes and meaning, but our kernels schedule themselves and never read it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Generic

import numpy as np

from rtc_attn.compat.scalars import integer, scalars
from rtc_attn.core.arguments import Arguments, check_integer
from rtc_attn.core.dtypes import INDICES, Dtype
from rtc_attn.core.limits import MAX_LENGTH, ceil_div, check_limit
from rtc_attn.core.numerics import Array
from rtc_attn.core.targets import Vendor
from rtc_attn.core.views import A, View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperKernel
from rtc_attn.jit.structs import I32, Pointer, Struct, Tensor, tensor
from rtc_attn.runtime.operation import Operation

COLUMNS = 8
CPU_NUM_SMS = 132  # an H100's
# FlashMLA's metadata counts in tiles of this many keys, and charges this many more for each split of a sequence.
METADATA_TILE_KEYS = 64
METADATA_SPLIT_COST = 5


class FlashMLASchedMeta:
    """The metadata of FlashMLA's 2026 calls. The first decode call that gets it fills it.

    That call sets `have_initialized` and `config`. Unlike upstream, the two arrays are computed only when one is first
    read, so a decode call pays nothing for them, and later calls may have other shapes and lengths.

    Example:
        >>> import numpy as np
        >>> from rtc_attn.compat.flash_mla import FlashMLASchedMeta, flash_mla_with_kvcache
        >>> q, k_cache = np.ones((2, 1, 16, 576), np.float16), np.ones((2, 64, 1, 576), np.float16)
        >>> metadata = FlashMLASchedMeta()
        >>> out, lse = flash_mla_with_kvcache(q, k_cache, [[0], [1]], [20, 9], 512, metadata)
        >>> metadata.config.h_q, metadata.tile_scheduler_metadata.shape, metadata.num_splits.tolist()
        (16, (132, 8), [0, 1, 2])
    """

    @dataclass
    class Config:
        b: int
        s_q: int
        h_q: int
        page_block_size: int
        h_k: int
        causal: bool
        is_fp8_kvcache: bool
        topk: int | None
        extra_page_block_size: int | None
        extra_topk: int | None

    def __init__(
        self,
        have_initialized: bool = False,
        config: Config | None = None,
        tile_scheduler_metadata: Any = None,
        num_splits: Any = None,
    ) -> None:
        self.have_initialized, self.config = have_initialized, config
        self.tile_scheduler_metadata, self.num_splits = tile_scheduler_metadata, num_splits
        self._compute: Callable[[], tuple[Any, Any]] = lambda: (None, None)

    @cached_property
    def tile_scheduler_metadata(self) -> Any:
        """The split-KV schedule, as int32 [partitions, 8]; see `get_mla_metadata`."""
        return self._arrays[0]

    @cached_property
    def num_splits(self) -> Any:
        """The cumulative number of splits of the sequences, as int32 [sequences + 1]."""
        return self._arrays[1]

    @cached_property
    def _arrays(self) -> tuple[Any, Any]:
        return self._compute()

    def _fill(self, arrays: dict[str, Any], out: Any, causal: bool, is_fp8_kvcache: bool) -> None:
        """From the arrays and the result of a decode call that succeeded."""

        def size(name: str, axis: int) -> Any:
            shape = np.shape(arrays.get(name, ()))
            return shape[axis] if axis < len(shape) else None  # a DLPack producer need not tell its shape

        count, q_len, heads, _ = out.shape
        block_size, kv_heads, topk = size("k_cache", 1), size("k_cache", 2) or 1, size("indices", 2)
        extra = size("extra_k_cache", 1), size("extra_indices_in_kvcache", 2)
        self.have_initialized = True
        self.config = self.Config(count, q_len, heads, block_size, kv_heads, causal, is_fp8_kvcache, topk, *extra)
        batch = "indices" if "indices" in arrays else "cache_seqlens"
        self._compute = partial(_schedule, batch, arrays[batch], max(q_len, 1) * heads // kv_heads, kv_heads, heads)
        for name in ("tile_scheduler_metadata", "num_splits", "_arrays"):
            vars(self).pop(name, None)


def get_mla_metadata(
    cache_seqlens: Any = None,
    num_q_tokens_per_head_k: int | None = None,
    num_heads_k: int | None = None,
    num_heads_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
) -> tuple[Any, Any]:
    """Make FlashMLA's metadata for a decode step, in the form of its 2025 API or of its 2026 API.

    The arrays hold upstream's split-KV schedule, but our kernels schedule themselves and never read them.

    Notation:
        B: sequences in the batch.
        Sq: query tokens per sequence.
        Hq, Hk: query heads and KV heads.
        partitions: upstream's "SM parts", among which the keys are divided.

    Args:
        cache_seqlens: integers [B], the length of each sequence.
        num_q_tokens_per_head_k: Sq * Hq / Hk.
        num_heads_k, num_heads_q: Hk and Hq.
        is_fp8_kvcache: has no effect.
        topk: for sparse attention, the length of every sequence. It needs `num_heads_q`.

    Returns:
        With the first three arguments, (tile_scheduler_metadata, num_splits) as in 2025. They are int32 [partitions, 8]
        and int32 [B + 1], the cumulative number of splits of the sequences. Otherwise (FlashMLASchedMeta(), None), as
        in 2026.

    Raises:
        TypeError: an argument has the wrong type or dtype, or `topk` is given without `num_heads_q`.
        ValueError: a count is out of range, Hq is not a multiple of Hk, or the lengths do not have the shape [B].

    Example:
        >>> from rtc_attn.compat.flash_mla import get_mla_metadata
        >>> metadata, num_splits = get_mla_metadata([20, 9], num_q_tokens_per_head_k=16, num_heads_k=1)
        >>> metadata.shape, num_splits.tolist()
        ((132, 8), [0, 1, 2])
    """
    if cache_seqlens is None or num_q_tokens_per_head_k is None or num_heads_k is None:
        return FlashMLASchedMeta(), None
    rows = integer("num_q_tokens_per_head_k", num_q_tokens_per_head_k, 1)
    return _schedule("cache_seqlens", cache_seqlens, rows, num_heads_k, num_heads_q, topk)


def get_mla_decoding_metadata_dense_fp8(seqlens_k: Any, num_heads_per_head_k: int, num_heads_k: int) -> list[Any]:
    """Make the metadata of the FP8 decodes of FlashMLA's DCU fork.

    Our kernels schedule themselves and never read it. Unlike in the fork, there is always at least one partition.

    Notation:
        B: sequences in the batch.
        Sq: query tokens per sequence.
        Hq, Hk: query heads and KV heads.
        partitions: upstream's "SM parts", among which the keys are divided.

    Args:
        seqlens_k: integers [B], the length of each sequence.
        num_heads_per_head_k: Sq * Hq / Hk, despite its name.
        num_heads_k: Hk.

    Returns:
        The list [tile_scheduler_metadata, num_splits], of int32 [partitions, 8] and int32 [B + 1].

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: a count is below 1, or the lengths do not have the shape [B].

    Example:
        >>> from rtc_attn.compat.flash_mla import get_mla_decoding_metadata_dense_fp8
        >>> [x.shape for x in get_mla_decoding_metadata_dense_fp8([20, 9], 16, 1)]
        [(264, 8), (3,)]
    """
    rows = integer("num_heads_per_head_k", num_heads_per_head_k, 1)
    return list(_schedule("seqlens_k", seqlens_k, rows, num_heads_k, is_dense_fp8=True))


def get_mla_metadata_dense_fp8(cache_seqlens: Any, num_q_tokens_per_head_k: int, num_heads_k: int) -> tuple[Any, Any]:
    """vLLM's name for `get_mla_decoding_metadata_dense_fp8`. Our kernels never read the result.

    Notation:
        B: sequences in the batch.
        Sq: query tokens per sequence.
        Hq, Hk: query heads and KV heads.
        partitions: upstream's "SM parts", among which the keys are divided.

    Args:
        cache_seqlens: integers [B], the length of each sequence.
        num_q_tokens_per_head_k: Sq * Hq / Hk.
        num_heads_k: Hk.

    Returns:
        (tile_scheduler_metadata, num_splits), of int32 [partitions, 8] and int32 [B + 1].

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: a count is below 1, or the lengths do not have the shape [B].

    Example:
        >>> from rtc_attn.compat.flash_mla import get_mla_metadata_dense_fp8
        >>> [x.shape for x in get_mla_metadata_dense_fp8([20, 9], 16, 1)]
        [(264, 8), (3,)]
    """
    rows = integer("num_q_tokens_per_head_k", num_q_tokens_per_head_k, 1)
    return _schedule("cache_seqlens", cache_seqlens, rows, num_heads_k, is_dense_fp8=True)


def _schedule(
    name: str, batch: Any, rows: int, kv_heads: int, heads: Any = None, topk: Any = None, is_dense_fp8: bool = False
) -> tuple[Any, Any]:
    """`batch` is the lengths, or the array named "indices". `rows` counts the queries that share a cache head."""
    options = {"rows": rows, "num_heads_k": kv_heads, "num_heads_q": heads, "topk": topk, "is_dense_fp8": is_dense_fp8}
    results = _OPERATION({name: batch}, {"name": name, **scalars(options)})
    return results["tile_scheduler_metadata"], results["num_splits"]


@dataclass(frozen=True)
class MlaMetadata(Generic[A]):
    """FlashMLA's division of a batch into partitions of equal cost."""

    sequences: int
    seq_lens: A | None  # without it, every sequence has `topk` keys
    topk: int
    partitions: A  # [partitions, 8]
    num_splits: A  # [B + 1]


def _check(
    args: Arguments, name: str, rows: int, num_heads_k: object, num_heads_q: object, topk: object, is_dense_fp8: bool
) -> MlaMetadata[View]:
    batch = args.array(name, INDICES, "[B, Sq, topk]" if name == "indices" else "[B]")
    count, kv_heads = batch.shape[0], check_integer("num_heads_k", num_heads_k, 1)
    if name == "indices":
        topk = batch.shape[2]
    check_limit(name, count, "sequences")
    heads = 0 if num_heads_q is None and topk is None else check_integer("num_heads_q", num_heads_q, 1)
    if heads % kv_heads:
        raise ValueError(f"num_heads_q is {heads}; it needs a multiple of num_heads_k, {kv_heads}")

    if topk is not None:
        group = heads // kv_heads
        blocks, blocks_per_sm = ceil_div(group, 16) * ceil_div(rows, group), 2
    elif is_dense_fp8:
        blocks, blocks_per_sm = ceil_div(rows, 64), 2 if rows <= 16 else 1
    else:  # the fork, which is for AMD's architecture, has smaller tiles for few heads
        blocks, blocks_per_sm = (
            ceil_div(rows, 16 if args.chip and args.chip.target.vendor is Vendor.amd and heads < 64 else 64),
            1,
        )
    num_partitions = max(blocks_per_sm * (args.chip.num_sms if args.chip else CPU_NUM_SMS) // kv_heads // blocks, 1)
    return MlaMetadata(
        sequences=count,
        seq_lens=batch if topk is None else None,
        topk=0 if topk is None else min(check_integer("topk", topk, 0), MAX_LENGTH),
        partitions=args.result("tile_scheduler_metadata", Dtype.int32, (num_partitions, COLUMNS)),
        num_splits=args.result("num_splits", Dtype.int32, (count + 1,)),
    )


MLA_METADATA_KERNEL = HelperKernel("compat/mla_metadata.cu")


class MlaMetadataParams(Struct):
    seq_lens: Tensor
    partitions: Pointer
    num_splits: Pointer
    sequences: I32
    num_partitions: I32
    topk: I32  # the length of every sequence, if seq_lens has no data
    max_length: I32
    tile_keys: I32
    split_cost: I32


def _launch(program: Program, problem: MlaMetadata[View]) -> None:
    params = MlaMetadataParams(
        seq_lens=tensor(problem.seq_lens),
        partitions=problem.partitions.address,
        num_splits=problem.num_splits.address,
        sequences=problem.sequences,
        num_partitions=problem.partitions.shape[0],
        topk=problem.topk,
        max_length=MAX_LENGTH,
        tile_keys=METADATA_TILE_KEYS,
        split_cost=METADATA_SPLIT_COST,
    )
    program.launch(MLA_METADATA_KERNEL, 1, params)


def _reference(problem: MlaMetadata[Array]) -> None:
    lengths = np.full(problem.sequences, problem.topk) if problem.seq_lens is None else problem.seq_lens
    tiles = (-(-np.clip(lengths, 1, MAX_LENGTH) // METADATA_TILE_KEYS)).tolist()
    quota = -(-(sum(tiles) + METADATA_SPLIT_COST * len(tiles)) // len(problem.partitions))
    splits = [0] * (len(tiles) + 1)
    sequence = tile = 0
    for partition in problem.partitions:
        start, first_split, room = (sequence, tile), splits[sequence], quota
        while room > 0 and sequence < len(tiles):
            taken = min(tiles[sequence] - tile, room)
            room -= taken + METADATA_SPLIT_COST
            splits[sequence] += 1
            sequence, tile = (sequence, tile + taken) if tile + taken < tiles[sequence] else (sequence + 1, 0)
        partition[...] = (*start, sequence, tile, first_split, 0, 0, 0)
    problem.num_splits[...] = np.cumsum([0, *splits[:-1]])


_OPERATION = Operation(_check, _launch, _reference, index_lists=("cache_seqlens", "seqlens_k", "indices"))
