"""Reading tokens out of a paged KV cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from rtc_attn.core.arguments import Arguments, check_dtype
from rtc_attn.core.dtypes import INDICES, QUANTIZED, Dtype
from rtc_attn.core.numerics import Array, rescale
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperKernel
from rtc_attn.jit.structs import Pointer, Struct, Tensor, tensor
from rtc_attn.ops.convert import Scaling
from rtc_attn.ops.kv_cache.append import AppendKv, AppendParams, AppendSide, append_params
from rtc_attn.ops.kv_cache.layout import cache_scale, check_caches, check_slots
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
    results = GATHER_KV(arrays, {"layout": layout, "kv_format": kv_format, "out_dtype": out_dtype})
    return results["k"], results["v"]


GatherKv = AppendKv  # the other way: each side's source is the result, and its scale multiplies


def _check(args: Arguments, layout: object, kv_format: object, out_dtype: object) -> GatherKv[View]:
    k_cache, v_cache = check_caches(args, layout, kv_format)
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
    check_slots(host(problem.slots), pages * block_size)


GATHER_KV_KERNEL = HelperKernel("kv_cache/gather_kv.cu")


@dataclass(frozen=True)
class GatherParams(Struct):
    rows: AppendParams
    destinations: Tensor  # of a copy
    kept: Pointer  # those again as int64, but -1 where there is nothing to copy


def launch_gather(
    program: Program, problem: GatherKv[View], destinations: View | None = None, kept: View | None = None
) -> None:
    rows = append_params(problem, Scaling.multiply)
    params = GatherParams(rows, tensor(destinations), kept.address if kept else None)
    program.launch(GATHER_KV_KERNEL, 2 * rows.tokens * rows.heads, params)


def _reference(problem: GatherKv[Array]) -> None:
    kept = problem.slots >= 0
    place = np.divmod(problem.slots[kept], problem.sides[0].cache.shape[1])
    for side in problem.sides:
        scale = side.scale[place] if isinstance(side.scale, np.ndarray) else side.scale
        side.source[...] = 0
        side.source[kept] = rescale(side.cache[place], side.source.dtype, scale, divides=False)


GATHER_KV = Operation(
    name="gather_kv",
    check=_check,
    launch=launch_gather,
    reference=_reference,
    check_indices=_check_indices,
    index_lists=("slots",),
    float_lists=("k_scale", "v_scale"),
    results=("k", "v"),
)
