"""Copying tokens within a paged KV cache."""

from dataclasses import dataclass
from typing import Any, Generic

import numpy as np

from rtc_attn.core import nvfp4
from rtc_attn.core.arguments import Arguments, check_shape, check_writable
from rtc_attn.core.dtypes import BYTE_DTYPES, INDICES, Dtype
from rtc_attn.core.numerics import Array
from rtc_attn.core.views import A, View
from rtc_attn.errors import listed
from rtc_attn.jit.program import Program
from rtc_attn.ops.kv_cache.append import AppendKv, AppendSide, launch_append
from rtc_attn.ops.kv_cache.gather import GatherKv, launch_gather
from rtc_attn.ops.kv_cache.layout import as_nhd, check_caches, check_destinations, check_slots
from rtc_attn.runtime.host import Host
from rtc_attn.runtime.operation import Operation


def copy_kv(
    k_cache: Any,
    v_cache: Any,
    sources: Any,
    destinations: Any,
    *,
    layout: str = "NHD",
    k_scale: Any = None,
    v_scale: Any = None,
    kv_format: str | None = None,
) -> None:
    """Copy tokens between the slots of a paged cache, in place and bit for bit.

    Every source is read before any slot is written, so sources and destinations may overlap in any way.

    Notation:
        Hk: KV heads.
        D, Dv: the head size of the queries and keys, and of the values.
        pages: pages in the cache.
        block_size: tokens per page.
        slot: a token's place in the cache, page * block_size + offset.
        T: tokens.

    Args:
        k_cache, v_cache: [pages, block_size, Hk, D or Dv], 16-bit or 8-bit; on the CPU also fp32 or fp64.
        sources, destinations: integers [T], which are slots. A pair with a negative slot is skipped. Two tokens must
            not have the same destination.
        layout: "NHD", or "HND" for caches of the shape [pages, Hk, block_size, D or Dv].
        k_scale, v_scale: per-token scales, which move with their tokens. They are fp32, of the cache's shape with a
            last axis of 1.
        kv_format: what the bytes of a uint8 cache mean. It is required only if the rows have the width of NVFP4's,
            a multiple of 36 bytes up to 288, since that format keeps its scales apart from its values.

    Returns:
        None.

    Raises:
        TypeError: an argument has the wrong type or dtype, or a required `kv_format` is missing.
        ValueError: shapes do not fit together, or a cache is read-only. A slot beyond the cache or a repeated
            destination raises it only on the CPU or with RTC_ATTN_CHECK=1.
        SetupError, CompileError: on a GPU, the driver, CuPy or the compiler is missing, or a kernel cannot be built.

    Example:
        >>> import numpy as np
        >>> import rtc_attn
        >>> k_cache, v_cache = np.zeros((2, 2, 4, 2, 64), np.float16)  # each has 2 pages of 4 tokens
        >>> k_cache[0, :, 0, 0] = 1, 2, 3, 4
        >>> rtc_attn.copy_kv(k_cache, v_cache, sources=[0, 3], destinations=[4, 5])
        >>> k_cache[:, :, 0, 0].tolist()
        [[1.0, 2.0, 3.0, 4.0], [1.0, 4.0, 0.0, 0.0]]
    """
    arrays = {"k_cache": k_cache, "v_cache": v_cache, "sources": sources, "destinations": destinations}
    COPY_KV(arrays | {"k_scale": k_scale, "v_scale": v_scale}, {"layout": layout, "kv_format": kv_format})


@dataclass(frozen=True)
class CopyKv(Generic[A]):
    pairs: tuple[tuple[A, A], ...]  # the caches, and perhaps their scales: [pages, block_size, Hk, width]
    sources: A  # [T]
    destinations: A


def _check_copy(args: Arguments, layout: object, kv_format: object) -> CopyKv[View]:
    lacks_format = kv_format is None and args.array("k_cache", list(Dtype)).dtype is Dtype.uint8
    if lacks_format:
        kv_format = Dtype.uint8_offset  # all 8-bit formats are copied alike
    k_cache, v_cache = map(check_writable, check_caches(args, layout, kv_format))
    if lacks_format:
        _check_not_nvfp4(k_cache, v_cache)
    sources = args.array("sources", INDICES, "[T]")
    destinations = check_shape(args.array("destinations", INDICES, "[T]"), sources.shape, "to match sources")

    def scales(name: str) -> View:
        shape = (*as_nhd(k_cache, layout).shape[:3], 1)
        view = check_shape(args.array(name, [Dtype.fp32]), shape, "with a scale for each token and head")
        return as_nhd(check_writable(view), layout)

    pairs = [(k_cache, v_cache)]
    if "k_scale" in args.given or "v_scale" in args.given:
        pairs.append((scales("k_scale"), scales("v_scale")))
    return CopyKv(tuple(pairs), sources, destinations)


def _check_not_nvfp4(k_cache: View, v_cache: View) -> None:
    """Refuses bytes that may be NVFP4, since a copy as 8-bit rows would separate its values from their scales."""
    widths = k_cache.shape[3], v_cache.shape[3]
    if all(map(nvfp4.is_row_width, widths)):
        raise TypeError(
            f"{k_cache.name} is uint8 with rows of {widths[0]} bytes, as an NVFP4 cache has, so kv_format needs to say "
            f"what it holds: {listed([Dtype.nvfp4, *BYTE_DTYPES])}"
        )


def _check_copy_indices(problem: CopyKv[View], host: Host) -> None:
    cache, sources, destinations = problem.pairs[0][0], host(problem.sources), host(problem.destinations)
    check_slots(sources, cache, "sources")
    check_destinations(np.where(sources < 0, -1, destinations), cache, "destinations")


def _launch_copy(program: Program, problem: CopyKv[View]) -> None:
    """Through scratch, so that every source is read before any destination is written."""
    count = problem.sources.size
    kept = program.scratch(Dtype.int64, count)
    pairs = list(problem.pairs)
    if pairs[0][0].dtype is Dtype.nvfp4:
        (k_values, k_groups), (v_values, v_groups) = map(nvfp4.values_and_scales, pairs[0])
        pairs[:1] = (k_values, v_values), (k_groups, v_groups)
    for pair in pairs:
        k, v = (AppendSide(program.scratch(cache.dtype, count, *cache.shape[2:]), cache, None) for cache in pair)
        launch_gather(program, GatherKv((k, v), problem.sources), problem.destinations, kept)
        launch_append(program, AppendKv((k, v), kept))


def _reference_copy(problem: CopyKv[Array]) -> None:
    kept = (problem.sources >= 0) & (problem.destinations >= 0)
    block_size = problem.pairs[0][0].shape[1]
    source, destination = (np.divmod(slots[kept], block_size) for slots in (problem.sources, problem.destinations))
    for pair in problem.pairs:
        parts = [part for cache in pair for part in nvfp4.parts_of(cache)]
        for part, tokens in [(part, part[source]) for part in parts]:
            part[destination] = tokens


COPY_KV = Operation(
    _check_copy,
    _launch_copy,
    _reference_copy,
    _check_copy_indices,
    name="copy_kv",
    index_lists=("sources", "destinations"),
    float_lists=("k_scale", "v_scale"),
    writes=("k_cache", "v_cache", "k_scale", "v_scale"),
)
