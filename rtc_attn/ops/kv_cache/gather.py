"""Reading tokens out of a paged KV cache."""

from typing import Any

import numpy as np

from rtc_attn.core import nvfp4
from rtc_attn.core.arguments import Arguments, check_dtype
from rtc_attn.core.dtypes import INDICES, QUANTIZED_PAGES, Dtype
from rtc_attn.core.numerics import Array, rescale
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperKernel
from rtc_attn.jit.structs import Pointer, Struct, Tensor, tensor
from rtc_attn.ops.convert import Scaling
from rtc_attn.ops.kv_cache.append import AppendKv, AppendParams, AppendSide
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
    """Read the keys and values in some slots of a paged cache, and dequantise them.

    Notation:
        Hk: KV heads.
        D, Dv: the head size of the queries and keys, and of the values.
        pages: pages in the cache.
        block_size: tokens per page.
        slot: a token's place in the cache, page * block_size + offset.
        T: tokens.

    Args:
        k_cache, v_cache: [pages, block_size, Hk, D or Dv], 16-bit or 8-bit; on the CPU also fp32 or fp64.
        slots: integers [T]. A negative slot gives zeros.
        layout: "NHD", or "HND" for caches of the shape [pages, Hk, block_size, D or Dv].
        k_scale, v_scale: real value = stored value * scale. Each is a number, or fp32 of one value, of [Hk], or of the
            cache's rank with each axis 1 or full.
        kv_format: what the bytes of a uint8 cache mean: an FP8 type such as "fp8_e4m3", "uint8_offset" or "nvfp4".
            With "nvfp4", the last axis of a cache has 9 bytes for every 16 channels.
        out_dtype: a float dtype. The default is the cache's, or bf16 for a quantised cache.

    Returns:
        (k, v), of the shapes [T, Hk, D] and [T, Hk, Dv].

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together. A slot beyond the cache raises it only on the CPU or with
            RTC_ATTN_CHECK=1, and otherwise gives NaN.
        SetupError, CompileError: on a GPU, the driver, CuPy or the compiler is missing, or a kernel cannot be built.

    Example:
        >>> import numpy as np
        >>> import rtc_attn
        >>> k_cache, v_cache = np.zeros((2, 2, 4, 2, 64), np.int8)  # each has 2 pages of 4 tokens
        >>> k_cache[1] = 100
        >>> k, v = rtc_attn.gather_kv(k_cache, v_cache, slots=[3, 4], k_scale=0.5, v_scale=0.5, out_dtype="fp16")
        >>> k.shape, k[:, 0, 0].tolist()
        ((2, 2, 64), [0.0, 50.0])
    """
    arrays = {"k_cache": k_cache, "v_cache": v_cache, "slots": slots, "k_scale": k_scale, "v_scale": v_scale}
    results = GATHER_KV(arrays, {"layout": layout, "kv_format": kv_format, "out_dtype": out_dtype})
    return results["k"], results["v"]


GatherKv = AppendKv  # an append in reverse: each side's source is the result, and its scale multiplies


def _check_gather(args: Arguments, layout: object, kv_format: object, out_dtype: object) -> GatherKv[View]:
    k_cache, v_cache = check_caches(args, layout, kv_format)
    slots = args.array("slots", INDICES, "[T]")
    dtype = Dtype.bf16 if k_cache.dtype in QUANTIZED_PAGES else k_cache.dtype
    if out_dtype is not None:
        dtype = check_dtype("out_dtype", out_dtype, args.floats)

    def side(name: str, stored: View) -> AppendSide[View]:
        scale = args.scale(f"{name}_scale")
        if isinstance(scale, View):
            scale = cache_scale(scale, stored, layout)
        shape = slots.size, stored.shape[2], nvfp4.channels_of(stored)
        return AppendSide(args.result(name, dtype, shape), stored, scale)

    return GatherKv((side("k", k_cache), side("v", v_cache)), slots)


def _check_gather_indices(problem: GatherKv[View], host: Host) -> None:
    check_slots(host(problem.slots), problem.sides[0].cache)


GATHER_KV_KERNEL = HelperKernel("kv_cache/gather_kv.cu")


class GatherParams(Struct):
    rows: AppendParams
    destinations: Tensor  # of a copy
    kept: Pointer  # receives the destinations as int64, with -1 where there is nothing to copy


def launch_gather(
    program: Program, problem: GatherKv[View], destinations: View | None = None, kept: View | None = None
) -> None:
    rows = AppendParams.of(problem, Scaling.multiply)
    params = GatherParams(rows, tensor(destinations), kept.address if kept else None)
    program.launch(GATHER_KV_KERNEL, 2 * rows.tokens * rows.heads, params)


def _reference_gather(problem: GatherKv[Array]) -> None:
    kept = problem.slots >= 0
    place = np.divmod(problem.slots[kept], problem.sides[0].cache.shape[1])
    for side in problem.sides:
        scale = side.scale[place] if isinstance(side.scale, np.ndarray) else side.scale
        side.source[...] = 0
        if isinstance(scale, np.ndarray) and nvfp4.is_nvfp4(side.cache):
            scale = scale[..., :1]
        side.source[kept] = rescale(nvfp4.read_rows(side.cache, place), side.source.dtype, scale, divides=False)


GATHER_KV = Operation(
    _check_gather,
    launch_gather,
    _reference_gather,
    _check_gather_indices,
    name="gather_kv",
    index_lists=("slots",),
    float_lists=("k_scale", "v_scale"),
    results=("k", "v"),
)
