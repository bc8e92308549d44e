"""Reading tokens out of a paged KV cache."""

from __future__ import annotations

from typing import Any

from rtc_attn.core.arguments import Arguments, check_dtype
from rtc_attn.core.dtypes import INDICES, QUANTIZED, Dtype
from rtc_attn.core.views import View
from rtc_attn.launch.gather import launch_gather
from rtc_attn.ops.attention.problem import AppendSide
from rtc_attn.ops.block_attention.problem import GatherKv
from rtc_attn.ops.kv_cache.append import cache_scale
from rtc_attn.reference import cache, gather
from rtc_attn.runtime.host import Host
from rtc_attn.runtime.operation import Operation


def gather_kv(
    k_cache: Any,
    v_cache: Any,
    slots: Any,
    *,
    layout: str = "NHD",
    k_scale: Any = None,
    v_scale: Any = None,
    kv_format: str | None = None,
    out_dtype: Any = None,
) -> tuple[Any, Any]:
    """The keys and values in some slots of a paged cache, dequantised, as (k, v) of the shape [T, Hk, D].

    Args:
        k_cache, v_cache, layout, kv_format, k_scale, v_scale: as for `append_kv`; real = stored * scale.
        slots: [T], each page * block_size + offset. A negative slot gives zeros.
        out_dtype: a float type; the cache's by default, or bf16 for an 8-bit cache.
    """
    arrays = {"k_cache": k_cache, "v_cache": v_cache, "slots": slots, "k_scale": k_scale, "v_scale": v_scale}
    results = _OPERATION(arrays, {"layout": layout, "kv_format": kv_format, "out_dtype": out_dtype})
    return results["k"], results["v"]


def _check(args: Arguments, layout: object, kv_format: object, out_dtype: object) -> GatherKv[View]:
    k_cache, v_cache = args.caches(layout, kv_format)
    slots = args.array("slots", INDICES, "[T]")
    dtype = Dtype.bf16 if k_cache.dtype in QUANTIZED else k_cache.dtype
    if out_dtype is not None:
        dtype = check_dtype("out_dtype", out_dtype, args.floats)

    def side(name: str, stored: View) -> AppendSide[View]:
        scale = args.scale(f"{name}_scale")
        if isinstance(scale, View):
            scale = cache_scale(scale, stored, layout)
        return AppendSide(args.result(name, dtype, (slots.size, *stored.shape[2:])), stored, scale)

    return GatherKv((side("k", k_cache), side("v", v_cache)), slots)


def _check_indices(problem: GatherKv[View], host: Host) -> None:
    pages, block_size = problem.sides[0].cache.shape[:2]
    cache.check_slots(host(problem.slots), pages * block_size)


_OPERATION = Operation(_check, launch_gather, gather.gather_kv, _check_indices)
