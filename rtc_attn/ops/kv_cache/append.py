"""Writing new tokens into a paged KV cache."""

from __future__ import annotations

from typing import Any

from rtc_attn.core.arguments import (
    Arguments,
    as_nhd,
    check_broadcast,
    check_flag,
    check_integers_have_scale,
    check_shape,
    check_writable,
)
from rtc_attn.core.dtypes import INDICES, QUANTIZED, Dtype
from rtc_attn.core.views import View
from rtc_attn.ops.attention.problem import AppendKv, AppendSide, Dynamic
from rtc_attn.ops.convert import launch_append
from rtc_attn.reference import cache
from rtc_attn.runtime.host import Host
from rtc_attn.runtime.operation import Operation
from rtc_attn.runtime.overlap import apart_sides


def append_kv(
    k: Any,
    v: Any,
    k_cache: Any,
    v_cache: Any,
    slots: Any,
    *,
    layout: str = "NHD",
    k_scale: Any = None,
    v_scale: Any = None,
    kv_format: str | None = None,
    dynamic_scales: bool = False,
) -> None:
    """Store keys and values in a paged cache, in place, quantising them if the cache is 8-bit.

    Args:
        k, v: [T, Hk, D], as floats, or already in the cache's 8-bit type and then with no scale.
        k_cache, v_cache, layout, kv_format: as for `paged_attention`.
        slots: [T], each page * block_size + offset. A negative slot is skipped. Two tokens must not share one.
        k_scale, v_scale: stored = real / scale. A number, or fp32 of one value, [Hk], or the cache's rank with each
            axis 1 or full. Floats need one for an integer cache.
        dynamic_scales: find a scale for each head of each token, and write it to `k_scale` and `v_scale`, which then
            have the cache's shape with a last axis of 1.
    """
    arrays = {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots}
    options = {"layout": layout, "kv_format": kv_format, "dynamic_scales": dynamic_scales}
    _OPERATION(arrays | {"k_scale": k_scale, "v_scale": v_scale}, options)


def _check(args: Arguments, layout: object, kv_format: object, dynamic_scales: object) -> AppendKv[View]:
    k_cache, v_cache = args.caches(layout, kv_format)
    as_stored = [args.array("k_cache", list(Dtype)).dtype] if k_cache.dtype in QUANTIZED else []
    k, v = (args.array(name, (*args.floats, *as_stored), "[T, Hk, D]") for name in "kv")
    slots = check_shape(args.array("slots", INDICES, "[T]"), k.shape[:1], "with one slot for each token of k")
    dynamic = check_flag("dynamic_scales", dynamic_scales)
    if dynamic and k_cache.dtype not in QUANTIZED:
        raise TypeError(f"k_cache has the dtype {k_cache.dtype}; dynamic_scales needs an 8-bit cache")

    def side(source: View, stored: View) -> AppendSide[View]:
        check_shape(source, (*slots.shape, *stored.shape[2:]), f"to match slots and {stored.name}")
        name = f"{source.name}_scale"
        scale = args.divisor(name)
        if dynamic:
            check_scales_to_find(name, scale, (*as_nhd(stored, layout).shape[:3], 1))
        if isinstance(scale, View):
            scale = cache_scale(scale, stored, layout)
        return check_side(source, stored, scale, name)

    sides = side(k, k_cache), side(v, v_cache)
    args.apart.append(apart_sides(k_cache, v_cache, (k, v)))
    if dynamic:
        args.apart.append(apart_sides(args.array("k_scale", [Dtype.fp32]), args.array("v_scale", [Dtype.fp32]), (k, v)))
    return AppendKv(sides, slots, Dynamic.separate if dynamic else Dynamic.off)


def check_side(source: View, stored: View, scale: View | float | None, scale_name: str) -> AppendSide[View]:
    if source.dtype.itemsize == 1:
        if scale is not None:
            raise ValueError(f"{source.name} is quantised already and is stored as it is; leave out {scale_name}")
        source = source.reinterpreted(stored.dtype)
    else:
        check_integers_have_scale(scale_name, scale, stored)
    return AppendSide(source, check_writable(stored), scale)


def check_scales_to_find(name: str, scale: View | float | None, shape: tuple[int, ...]) -> None:
    if not isinstance(scale, View):
        raise TypeError(f"{name} is {scale}; dynamic_scales needs an fp32 array {list(shape)} to write to")
    check_writable(check_shape(scale, shape, "for dynamic_scales"))


def cache_scale(scale: View, stored: View, layout: object) -> View:
    if scale.ndim == 4:
        return as_nhd(check_broadcast(scale, as_nhd(stored, layout).shape), layout)
    if scale.ndim > 1 and scale.size != 1:
        raise ValueError(
            f"{scale.name} has the shape {list(scale.shape)}; it needs one value, [Hk], or the 4 axes of {stored.name}"
        )
    per_head = scale.relaid((), ()) if scale.size == 1 else scale
    return check_broadcast(check_broadcast(per_head, stored.shape[2:3]).with_axis(1), stored.shape)


def check_indices(problem: AppendKv[View], host: Host) -> None:
    pages, block_size = problem.sides[0].cache.shape[:2]
    cache.check_destinations(host(problem.slots), pages * block_size)


_OPERATION = Operation(_check, launch_append, cache.append_kv, check_indices)
