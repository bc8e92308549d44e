"""The layouts of a paged cache, its scales and its block table, for all operations that touch one."""

from __future__ import annotations

import math

import numpy as np

from rtc_attn.core import nvfp4
from rtc_attn.core.arguments import Adjacent, Arguments, Disjoint, check_broadcast, check_shape, check_writable
from rtc_attn.core.dtypes import BYTE_DTYPES, Dtype
from rtc_attn.core.limits import MAX_PAGES, check_limit
from rtc_attn.core.numerics import Array
from rtc_attn.core.views import View
from rtc_attn.jit.structs import U32, Divisor, Struct, Tensor, divisor, tensor
from rtc_attn.ops.operands import check_keys_and_values


class PageTable(Struct):
    entries: Tensor  # [row, page]; with no data, row r is page r
    pages: U32
    block_size: Divisor
    row_slots: U32

    @staticmethod
    def of(entries: View | None, pages: int, block_size: int, row_slots: int) -> PageTable:
        return PageTable(tensor(entries), min(pages, MAX_PAGES), divisor(max(block_size, 1)), row_slots)


def check_caches(args: Arguments, layout: object, kv_format: object) -> tuple[View, View]:
    """Both caches as [pages, block_size, Hk, D]. In NVFP4 the last axis counts bytes, and `channels_of` gives D."""
    if not isinstance(layout, str) or layout not in ("NHD", "HND"):
        raise ValueError(f'layout is {layout!r}; it needs "NHD" or "HND"')
    form = "[pages, block_size, Hk, D]" if layout == "NHD" else "[pages, Hk, block_size, D]"
    k, v = check_keys_and_values(args, "k_cache", "v_cache", kv_format, form, (*BYTE_DTYPES, Dtype.nvfp4))
    if 0 in k.shape[1:]:
        raise ValueError(f"{k.name} has the shape {list(k.shape)}; it needs {form} with only pages allowed to be 0")
    k, v = check_page_size(as_nhd(k, layout)), check_page_size(as_nhd(v, layout))
    if k.dtype is Dtype.nvfp4:
        _check_whole_pages(args, k, v)
    return k, v


def _check_whole_pages(args: Arguments, k: View, v: View) -> None:
    """Refuses NVFP4 caches that may be slices of larger pages, whose scales would be looked for in the wrong place.

    Such a slice leaves a gap of at least one row between pages. So does vLLM's layout, with the same strides, but there
    each page of V directly follows that of K. Only the addresses tell the two apart.
    """
    k_bytes, v_bytes = math.prod(k.shape[1:]), math.prod(v.shape[1:])
    for cache, page_bytes in ((k, k_bytes), (v, v_bytes)):
        if cache.size and abs(cache.strides[0]) >= page_bytes + cache.shape[3]:
            error = (
                f"{cache.name} has gaps between its pages, as a slice of the tokens or heads of a cache has: pages of "
                f"{page_bytes} bytes start {abs(cache.strides[0])} bytes apart. nvfp4 keeps a page's scales after its "
                f"values, so it needs whole pages: either with no gaps, or with each page of {k.name} directly beside "
                f"that of {v.name}"
            )
            args.adjacent.append(Adjacent(k.address.array, v.address.array, (k_bytes, -v_bytes), error))
            return


def as_nhd(cache: View, layout: object) -> View:
    """Also the way back, since the two layouts differ by one swap."""
    return cache.transposed(0, 2, 1, 3) if layout == "HND" else cache


def check_page_size(cache: View) -> View:
    """Of a cache [pages, block_size, Hk, D]."""
    for size, what in zip(cache.shape[1:], ("slots in a page", "heads", "channels"), strict=True):
        check_limit(cache.name, size, what)
    return nvfp4.check_pages(cache) if cache.dtype is Dtype.nvfp4 else cache


def values_and_groups(cache: View) -> tuple[View, View | None]:
    """What the kernels address: the rows of values, and for NVFP4 those of its group scales."""
    return nvfp4.values_and_scales(cache) if cache.dtype is Dtype.nvfp4 else (cache, None)


def check_cache_alignment(cache: View) -> None:
    values, groups = values_and_groups(cache)
    if groups and not values.has_vector_rows:
        raise ValueError(
            f"{cache.name} starts {cache.misalignment} bytes past a multiple of 16 and has pages {cache.strides[0]} "
            "bytes apart; a cache is never copied, so both need to be multiples of 16 bytes"
        )
    if not values.has_vector_rows:
        raise ValueError(
            f"{values.name} starts {values.misalignment} bytes past a multiple of 16 and has byte strides "
            f"{values.strides} for (page, token, head, channel); a cache is never copied, so it needs a dense last "
            "axis, and its start and other strides must be multiples of 16 bytes"
        )


def check_no_channel_scales(scale: View, stored: View) -> None:
    """For a scale of the cache's rank."""
    if stored.dtype is Dtype.nvfp4 and scale.shape[-1] != 1:
        raise ValueError(f"{scale.name} has {scale.shape[-1]} values along its last axis; with nvfp4 it needs 1")


def cache_scale(scale: View, stored: View, layout: object) -> View:
    if scale.ndim == 4:
        check_no_channel_scales(scale, stored)
        return as_nhd(check_broadcast(scale, as_nhd(stored, layout).shape), layout)
    if scale.ndim > 1 and scale.size != 1:
        raise ValueError(
            f"{scale.name} has the shape {list(scale.shape)}; it needs one value, [Hk], or the 4 axes of {stored.name}"
        )
    per_head = scale.relaid((), ()) if scale.size == 1 else scale
    return check_broadcast(check_broadcast(per_head, stored.shape[2:3]).with_axis(1), stored.shape)


def check_scales_to_find(name: str, scale: View | float | None, shape: tuple[int, ...]) -> None:
    if not isinstance(scale, View):
        raise TypeError(f"{name} is {scale}; dynamic_scales needs an fp32 array {list(shape)} to write to")
    check_writable(check_shape(scale, shape, "for dynamic_scales"))


def disjoint_sides(keys: View, values: View, sources: tuple[View, View] | None = None) -> Disjoint:
    """Two caches, or their scales. They may be one array if their `sources` are one too."""
    is_alike = sources and sources[0].strides == sources[1].strides and keys.strides == values.strides
    return Disjoint(values, keys, unless_same=sources if is_alike else None)


def check_slots(slots: Array, cache: View, name: str = "slots") -> None:
    capacity = cache.shape[0] * cache.shape[1]
    for token in np.flatnonzero(slots >= np.int64(capacity))[:1]:
        raise ValueError(f"{name}[{token}] is {slots[token]}; token {token} needs one of the cache's {capacity} slots")


def check_destinations(slots: Array, cache: View, name: str = "slots") -> None:
    check_slots(slots, cache, name)
    used, counts = np.unique(slots[slots >= 0], return_counts=True)
    for slot in used[counts > 1][:1]:
        first, second = np.flatnonzero(slots == slot)[:2]
        raise ValueError(f"{name}[{first}] and {name}[{second}] are both {slot}; each token needs its own, or -1")
