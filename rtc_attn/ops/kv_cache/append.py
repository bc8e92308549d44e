"""Writing new tokens into a paged KV cache."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Annotated, Any, Generic

import numpy as np

from rtc_attn.core import nvfp4
from rtc_attn.core.arguments import Arguments, check_flag, check_shape, check_writable
from rtc_attn.core.dtypes import INDICES, QUANTIZED, QUANTIZED_PAGES, Dtype
from rtc_attn.core.formats import GroupRule
from rtc_attn.core.numerics import Array, find_scale, rescale, to_real
from rtc_attn.core.views import A, View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperKernel
from rtc_attn.jit.structs import F32, I32, I64, U32, Struct, Tensor, tensor
from rtc_attn.ops.convert import Scaling
from rtc_attn.ops.kv_cache.groups import Grouping, GroupingParams, quantize_groups, store_group_scales
from rtc_attn.ops.kv_cache.layout import (
    as_nhd,
    cache_scale,
    check_caches,
    check_destinations,
    check_scales_to_find,
    disjoint_sides,
    values_and_groups,
)
from rtc_attn.ops.operands import check_integers_have_scale
from rtc_attn.runtime.host import Host
from rtc_attn.runtime.operation import Operation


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
    """Write keys and values to a paged cache in place, and quantise them if the cache is 8-bit or NVFP4.

    Notation:
        Hk: KV heads.
        D, Dv: the head size of the queries and keys, and of the values.
        pages: pages in the cache.
        block_size: tokens per page.
        slot: a token's place in the cache, page * block_size + offset.
        T: tokens.

    Args:
        k, v: [T, Hk, D or Dv]. Floats, or values of the cache's 8-bit dtype, which are stored as they are and take no
            scale.
        k_cache, v_cache: [pages, block_size, Hk, D or Dv], 16-bit or 8-bit; on the CPU also fp32 or fp64.
        slots: integers [T], as from `cache_slots`. A token with a negative slot is skipped. Two tokens must not have
            the same slot.
        layout: "NHD", or "HND" for caches of the shape [pages, Hk, block_size, D or Dv].
        k_scale, v_scale: stored value = real value / scale. Each is a number, or fp32 of one value, of [Hk], or of the
            cache's rank with each axis 1 or full. Writing floats to an integer cache requires them.
        kv_format: what the bytes of a uint8 cache mean: an FP8 type such as "fp8_e4m3", "uint8_offset" or "nvfp4".
            With "nvfp4", the last axis of a cache has 9 bytes for every 16 channels.
        dynamic_scales: find a scale per token and head, and write it to `k_scale` and `v_scale`. These then have the
            cache's shape with a last axis of 1.

    Returns:
        None.

    Raises:
        TypeError: an argument has the wrong type or dtype, or a required scale is missing.
        ValueError: shapes or options do not fit together, or a cache is read-only. A slot that is repeated or beyond
            the cache raises it only on the CPU or with RTC_ATTN_CHECK=1.
        SetupError, CompileError: on a GPU, the driver, CuPy or the compiler is missing, or a kernel cannot be built.

    Example:
        >>> import numpy as np
        >>> import rtc_attn
        >>> k_cache, v_cache = np.zeros((2, 2, 4, 2, 64), np.float16)  # each has 2 pages of 4 tokens
        >>> k = v = np.ones((3, 2, 64), np.float16)
        >>> rtc_attn.append_kv(k, v, k_cache, v_cache, slots=[3, 4, -1])  # the third token is padding
        >>> k_cache[:, :, 0, 0].tolist()
        [[0.0, 0.0, 0.0, 1.0], [1.0, 0.0, 0.0, 0.0]]
    """
    arrays = {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots}
    options = {"layout": layout, "kv_format": kv_format, "dynamic_scales": dynamic_scales}
    APPEND_KV(arrays | {"k_scale": k_scale, "v_scale": v_scale}, options)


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


@dataclass(frozen=True)
class AppendKv(Generic[A]):
    """The sides are keys and values, or the latent and rope parts of MLA."""

    sides: tuple[AppendSide[A], AppendSide[A]]
    slots: A
    dynamic: Dynamic = Dynamic.off
    grouping: Grouping[A] | None = None  # for packed rows, whose group scales are then the first side's scale


def _check(args: Arguments, layout: object, kv_format: object, dynamic_scales: object) -> AppendKv[View]:
    k_cache, v_cache = check_caches(args, layout, kv_format)
    as_stored = [args.array("k_cache", list(Dtype)).dtype] if k_cache.dtype in QUANTIZED else []
    k, v = (args.array(name, (*args.floats, *as_stored), "[T, Hk, D]") for name in "kv")
    slots = check_shape(args.array("slots", INDICES, "[T]"), k.shape[:1], "with one slot for each token of k")
    dynamic = check_flag("dynamic_scales", dynamic_scales)
    if dynamic and k_cache.dtype not in QUANTIZED_PAGES:
        raise TypeError(f"k_cache has the dtype {k_cache.dtype}; dynamic_scales needs an 8-bit or NVFP4 cache")

    def side(source: View, stored: View) -> AppendSide[View]:
        shape = (*slots.shape, stored.shape[2], nvfp4.channels_of(stored))
        check_shape(source, shape, f"to match slots and {stored.name}")
        name = f"{source.name}_scale"
        scale = args.divisor(name)
        if dynamic:
            check_scales_to_find(name, scale, (*as_nhd(stored, layout).shape[:3], 1))
        if isinstance(scale, View):
            scale = cache_scale(scale, stored, layout)
        return check_side(source, stored, scale, name)

    sides = side(k, k_cache), side(v, v_cache)
    args.disjoint.append(disjoint_sides(k_cache, v_cache, (k, v)))
    if dynamic:
        args.disjoint.append(
            disjoint_sides(args.array("k_scale", [Dtype.fp32]), args.array("v_scale", [Dtype.fp32]), (k, v))
        )
    return AppendKv(sides, slots, Dynamic.separate if dynamic else Dynamic.off)


def check_side(source: View, stored: View, scale: View | float | None, scale_name: str) -> AppendSide[View]:
    if source.dtype.itemsize == 1:
        if scale is not None:
            raise ValueError(f"{source.name} is quantised already and is stored as it is; leave out {scale_name}")
        source = source.reinterpreted(stored.dtype)
    else:
        check_integers_have_scale(scale_name, scale, stored)
    return AppendSide(source, check_writable(stored), scale)


def _check_indices(problem: AppendKv[View], host: Host) -> None:
    check_destinations(host(problem.slots), problem.sides[0].cache)


APPEND_KV_KERNEL = HelperKernel("kv_cache/append_kv.cu")
APPEND_PACKED_KERNEL = HelperKernel("kv_cache/append_packed.cu")


class AppendSideParams(Struct):
    source: Tensor  # [0, token, head, channel]
    cache: Tensor  # [page, slot, head, channel]
    groups: Tensor  # NVFP4's scales
    scale: Tensor
    scaling: Scaling
    width: I32
    largest: F32  # of the cache's type
    copied_bytes: U32  # of a row, if it is stored as it is and 16 bytes at a time; otherwise 0


class AppendParams(Struct):
    sides: Annotated[tuple[AppendSideParams, ...], 2]
    slots: Tensor
    capacity: I64
    tokens: U32
    heads: U32
    block_size: U32
    dynamic: Dynamic

    @staticmethod
    def of(problem: AppendKv[View], scaling: Scaling) -> AppendParams:
        keys = problem.sides[0]
        tokens, heads, _ = keys.source.shape
        pages, block_size, _, _ = keys.cache.shape
        sides = tuple(
            AppendSideParams(
                source=tensor(side.source.with_axis(0)),
                cache=tensor(values),
                groups=tensor(groups),
                scale=tensor(side.scale),
                scaling=Scaling.none if side.scale is None else scaling,
                width=side.source.shape[2],
                largest=side.cache.dtype.largest,
                copied_bytes=_copied_bytes(side),
            )
            for side in problem.sides
            for values, groups in [values_and_groups(side.cache)]
        )
        return AppendParams(
            sides, tensor(problem.slots), pages * block_size, tokens, heads, block_size, problem.dynamic
        )


def _copied_bytes(side: AppendSide[View]) -> int:
    source, cache, row_bytes = side.source, side.cache, side.source.shape[2] * side.source.dtype.itemsize
    is_copy = side.scale is None and source.dtype is cache.dtype
    return row_bytes if is_copy and source.has_vector_rows and cache.has_vector_rows and row_bytes % 16 == 0 else 0


class AppendPackedParams(Struct):
    append: AppendParams
    grouping: GroupingParams


def launch_append(program: Program, problem: AppendKv[View]) -> None:
    keys, append = problem.sides[0], AppendParams.of(problem, Scaling.divide)
    tokens, heads, _ = keys.source.shape
    if problem.grouping:
        packed = AppendPackedParams(append, GroupingParams.of(problem.grouping, keys.cache.dtype))
        program.launch(APPEND_PACKED_KERNEL, 2 * tokens * heads, packed)
    else:
        program.launch(APPEND_KV_KERNEL, 2 * tokens * heads, append)


def store_rows(cache: Array, place: tuple[Array, ...], rows: Array, scale: Array | float | None) -> None:
    if nvfp4.is_nvfp4(cache):
        divisor = scale[..., :1] if isinstance(scale, np.ndarray) else scale
        nvfp4.write_rows(cache, place, rescale(rows, np.dtype(np.float32), divisor, divides=True))
    else:
        cache[place] = rescale(rows, cache.dtype, scale, divides=True)


def _reference(problem: AppendKv[Array]) -> None:
    kept = problem.slots >= 0
    place = np.divmod(problem.slots[kept], problem.sides[0].cache.shape[1])
    fits = [find_scale(side.source[kept], side.cache.dtype, (2,)) for side in problem.sides if problem.dynamic]
    for index, side in enumerate(problem.sides):
        source, scale = side.source[kept], side.scale
        if not isinstance(scale, np.ndarray):
            store_rows(side.cache, place, source, scale)
        elif problem.grouping and problem.grouping.rule is GroupRule.nvfp4:
            side.cache[place], scale.view(np.uint8)[place] = nvfp4.quantize(to_real(source, np.float32))
        elif problem.grouping:
            side.cache[place], found = quantize_groups(source, side.cache.dtype, problem.grouping)
            store_group_scales(scale, place, found)
        else:
            if problem.dynamic:
                scale[..., :1][place] = np.maximum(*fits) if problem.dynamic is Dynamic.shared else fits[index]
            store_rows(side.cache, place, source, scale[place])


APPEND_KV = Operation(
    _check,
    launch_append,
    _reference,
    _check_indices,
    resizes=True,
    name="append_kv",
    index_lists=("slots",),
    float_lists=("k_scale", "v_scale"),
    writes=("k_cache", "v_cache"),
    writes_if={"dynamic_scales": ("k_scale", "v_scale")},
)
