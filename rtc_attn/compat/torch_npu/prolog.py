"""The checks of torch_npu's MLA prolog: its numbered modes, and its ways to address a cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple

from rtc_attn.core.arguments import Arguments, check_flag, check_integer, check_shape
from rtc_attn.core.dtypes import INDICES, Dtype
from rtc_attn.core.formats import PACKED_ROW_BYTES
from rtc_attn.core.numerics import Array
from rtc_attn.core.views import A, View
from rtc_attn.errors import listed
from rtc_attn.jit.program import Program
from rtc_attn.ops.convert import Convert, launch_convert, reference_convert
from rtc_attn.ops.mla_prolog.checks import (
    EXPONENTS,
    Sizes,
    check_norm,
    check_per_channel,
    check_prolog,
    check_sizes,
    check_write,
)
from rtc_attn.ops.mla_prolog.launch import launch_prolog
from rtc_attn.ops.mla_prolog.problem import CachePart, CacheWrite, MlaProlog, PageList
from rtc_attn.ops.mla_prolog.reference import reference_prolog
from rtc_attn.ops.varlen import with_token_axis
from rtc_attn.runtime.operation import Operation


class _WeightMode(NamedTuple):
    down: Dtype  # of token_x and both down weights
    up: Dtype
    cache_modes: tuple[int, ...]
    scales: tuple[Dtype, ...] = (Dtype.fp32,)


_WEIGHT_MODES = (
    _WeightMode(Dtype.bf16, Dtype.bf16, (0,)),
    _WeightMode(Dtype.bf16, Dtype.int8, (0, 2, 3)),
    _WeightMode(Dtype.int8, Dtype.int8, (0, 1, 3)),
    _WeightMode(Dtype.fp8_e4m3, Dtype.fp8_e4m3, (0, 1, 3), EXPONENTS),
    _WeightMode(Dtype.fp8_e4m3, Dtype.fp8_e4m3, (0, 1, 3)),
)
_HIFLOAT8_MODE = 5
_PER_TENSOR, _PER_CHANNEL, _PER_TILE = 1, 2, 3  # values of kv_cache_quant_mode
_TILE_SIZE = 128
_PACKED_FORMAT = "ascend_656"
_CACHE_MODES = ("PA_BSND", "PA_NZ", "PA_BLK_BSND", "PA_BLK_NZ", "BSND", "TND")
_NZ_SEGMENT_BYTES = 32

_OUR_NAMES = {
    "token_x": "x",
    "weight_dq": "w_dq",
    "weight_dkv_kr": "w_dkv",
    "weight_uq_qr": "w_uq",
    "weight_uk": "w_uk",
    "rope_cos": "cos",
    "rope_sin": "sin",
    "dequant_scale_x": "x_scale",
    "dequant_scale_w_dq": "w_dq_scale",
    "dequant_scale_w_dkv_kr": "w_dkv_scale",
    "dequant_scale_w_uq_qr": "w_uq_scale",
    "smooth_scales_cq": "smooth",
    "k_nope_clip_alpha": "clip_ratio",
}


@dataclass(frozen=True)
class NpuProlog(Generic[A]):
    copies: tuple[Convert[A], ...]  # of the caches, which the functional form writes to in their place
    prolog: MlaProlog[A]


def _check(
    args: Arguments,
    is_functional: bool,
    cache_mode: object,
    query_norm_flag: object,
    rmsnorm_epsilon_cq: object,
    rmsnorm_epsilon_ckv: object,
    qc_qr_scale: object,
    kc_scale: object,
    **modes: object,
) -> NpuProlog[View]:
    weight_mode, kv_mode = _check_modes(**modes)
    if cache_mode not in _CACHE_MODES:
        raise ValueError(f"cache_mode is {cache_mode!r}; it needs {listed(map(repr, _CACHE_MODES))}")
    mode = _WEIGHT_MODES[weight_mode]
    _check_operands(args, weight_mode, kv_mode)
    args.rename(_OUR_NAMES)
    sizes = check_sizes(args)

    caches = _check_caches(args, sizes, mode, kv_mode, str(cache_mode))
    copies = tuple(
        Convert(
            cache, replace(args.result(f"new_{cache.name}", cache.dtype, cache.shape), name=cache.name), None, False
        )
        for cache in caches
        if is_functional
    )
    write = _check_write(args, sizes, [copy.result for copy in copies] or caches, kv_mode, str(cache_mode))
    q_numbers = {"rmsnorm_epsilon_cq": rmsnorm_epsilon_cq, "qc_qr_scale": qc_qr_scale}
    kv_numbers = {"rmsnorm_epsilon_ckv": rmsnorm_epsilon_ckv, "kc_scale": kc_scale}
    norms = (
        check_norm(args, "rmsnorm_gamma_cq", sizes.q_rank, sizes.wide, **q_numbers),
        check_norm(args, "rmsnorm_gamma_ckv", sizes.latent_dim, sizes.wide, **kv_numbers),
    )
    q_dtype = mode.down if kv_mode == _PER_TENSOR else sizes.wide
    returns_cq = check_flag("query_norm_flag", query_norm_flag)
    problem = check_prolog(args, sizes, norms, write, q_dtype, returns_cq, (sizes.tokens,))
    if problem.query_scale:
        factor = args.array("quant_scale_ckv", [Dtype.fp32]).relaid((), ())
        problem = replace(problem, query_scale=replace(problem.query_scale, rope_factor=factor))

    made = {result.name for result in args.results}
    for name, dtype in (("q_scale", Dtype.fp32), ("cq", mode.up), ("cq_scale", Dtype.fp32)):
        if name not in made:
            args.result(name, dtype, (0,))
    return NpuProlog(copies, problem)


def _check_modes(
    weight_quant_mode: object,
    kv_cache_quant_mode: object,
    query_quant_mode: object,
    ckvkr_repo_mode: object,
    quant_scale_repo_mode: object,
    tile_size: object,
    **dtype_tags: object,
) -> tuple[int, int]:
    weight_mode = check_integer("weight_quant_mode", weight_quant_mode, 0)
    kv_mode = check_integer("kv_cache_quant_mode", kv_cache_quant_mode, 0)
    if weight_mode >= len(_WEIGHT_MODES):
        meaning = " (HiFloat8, which only Ascend's chips have)" if weight_mode == _HIFLOAT8_MODE else ""
        raise ValueError(f"weight_quant_mode is {weight_mode}{meaning}; it needs {listed(range(len(_WEIGHT_MODES)))}")
    for name, tag in dtype_tags.items():
        if tag is not None:
            raise ValueError(
                f"{name} is {tag!r}; it only marks HiFloat8, which only Ascend's chips have, so it needs None"
            )
    allowed = _WEIGHT_MODES[weight_mode].cache_modes
    if kv_mode not in allowed:
        raise ValueError(f"kv_cache_quant_mode is {kv_mode}; weight_quant_mode {weight_mode} needs {listed(allowed)}")
    for name, value, needed in (
        ("query_quant_mode", query_quant_mode, int(kv_mode == _PER_TENSOR)),
        ("ckvkr_repo_mode", ckvkr_repo_mode, int(kv_mode == _PER_TILE)),
        ("quant_scale_repo_mode", quant_scale_repo_mode, int(kv_mode == _PER_TILE)),
        ("tile_size", tile_size, _TILE_SIZE if kv_mode == _PER_TILE else tile_size),
    ):
        if check_integer(name, value, 0) != needed:
            raise ValueError(f"{name} is {value}; kv_cache_quant_mode {kv_mode} needs {needed}")
    return weight_mode, kv_mode


def _check_operands(args: Arguments, weight_mode: int, kv_mode: int) -> None:
    """That the arrays are those of the modes."""
    mode, by_weights = _WEIGHT_MODES[weight_mode], f"weight_quant_mode {weight_mode}"
    for name in ("token_x", "weight_dq", "weight_dkv_kr"):
        _check_use(args, name, [mode.down], by_weights)
    _check_use(args, "weight_uq_qr", [mode.up], by_weights)
    for name in ("weight_uk", "rope_cos", "rope_sin"):
        args.array(name, [Dtype.bf16])
    for name in ("dequant_scale_x", "dequant_scale_w_dq", "dequant_scale_w_dkv_kr"):
        _check_use(args, name, mode.scales, by_weights, is_used=mode.down is not Dtype.bf16)
    _check_use(args, "dequant_scale_w_uq_qr", mode.scales, by_weights, is_used=mode.up is not Dtype.bf16)
    args.optional("smooth_scales_cq", [Dtype.fp32])

    by_both = f"kv_cache_quant_mode {kv_mode} with {by_weights}"
    _check_use(args, "quant_scale_ckv", [Dtype.fp32], by_both, is_used=kv_mode in (_PER_TENSOR, _PER_CHANNEL))
    _check_use(args, "quant_scale_ckr", [Dtype.fp32], by_both, is_used=kv_mode == _PER_CHANNEL)
    clips = kv_mode == _PER_TILE and mode.up is Dtype.int8
    _check_use(args, "k_nope_clip_alpha", [Dtype.fp32], by_both, is_used=clips)


def _check_use(args: Arguments, name: str, dtypes: Sequence[Dtype], user: str, is_used: bool = True) -> None:
    """An array that `user` needs in one of `dtypes`, or does not take."""
    given = args.given.get(name)
    if not is_used:
        if given is not None:
            raise ValueError(f"{name} was given; {user} needs None")
    elif not isinstance(given, View):
        raise TypeError(f"{name} is {given}; {user} needs an array of {listed(dtypes)}")
    elif given.dtype not in dtypes:
        raise TypeError(f"{name} has the dtype {given.dtype}; {user} needs {listed(dtypes)}")


def _check_caches(args: Arguments, sizes: Sizes, mode: _WeightMode, kv_mode: int, cache_mode: str) -> list[View]:
    user = f"kv_cache_quant_mode {kv_mode}"
    _check_use(args, "kv_cache", [mode.up if kv_mode else Dtype.bf16], user)
    if kv_mode != _PER_TILE:
        _check_use(args, "kr_cache", [Dtype.int8 if kv_mode == _PER_CHANNEL else Dtype.bf16], user)
    kv, kr = (args.array(name, list(Dtype)) for name in ("kv_cache", "kr_cache"))

    if cache_mode.startswith("PA_"):
        rows = args.array("kv_cache", [kv.dtype], "[pages, P, 1, W]").shape[:2]
    elif len(sizes.leading) == len(cache_mode) - 2:
        rows = sizes.leading
    else:
        layout = "[T, He]" if cache_mode == "TND" else "[B, S, He]"
        raise ValueError(f"token_x has {len(sizes.leading) + 1} axes; cache_mode {cache_mode!r} needs {layout}")
    why = f"for cache_mode {cache_mode!r} and {user}"
    if kv_mode != _PER_TILE:
        return [check_shape(kv, (*rows, 1, sizes.latent_dim), why), check_shape(kr, (*rows, 1, sizes.rope_dim), why)]
    if "BLK" in cache_mode or "NZ" in cache_mode:
        raise ValueError(f"cache_mode is {cache_mode!r}; {user} needs 'PA_BSND', 'BSND' or 'TND'")
    if kr.size:
        raise ValueError(f"kr_cache has the shape {list(kr.shape)}; {user} needs an empty array")
    return [check_shape(kv, (*rows, 1, PACKED_ROW_BYTES[_PACKED_FORMAT]), why), kr]


def _check_write(args: Arguments, sizes: Sizes, caches: list[View], kv_mode: int, cache_mode: str) -> CacheWrite[View]:
    is_packed = kv_mode == _PER_TILE
    del args.given["kv_cache"]
    for name, cache in zip(["kv_cache"] if is_packed else ["kv_cache[0]", "kv_cache[1]"], caches, strict=False):
        if not cache_mode.startswith("PA_") and not sizes.tokens:
            cache = cache.relaid((0, 1, *cache.shape[-2:]), (0, 0, *cache.strides[-2:]))
        args.given[name] = with_token_axis(cache)
    write = check_write(args, sizes, _PACKED_FORMAT if is_packed else None, None)
    write = replace(write, slots=_check_slots(args, sizes, cache_mode, write.latent.values.shape[1]))
    if is_packed:
        return write

    def part(values: View, scale_name: str) -> CachePart[View]:
        scale = args.optional(scale_name, [Dtype.fp32])
        if scale and kv_mode == _PER_TENSOR and scale.size != 1:
            raise ValueError(f"{scale_name} has the shape {list(scale.shape)}; kv_cache_quant_mode 1 needs one value")
        scale = scale and check_per_channel(scale, values.shape[3]).broadcast(values.shape)
        return CachePart(_as_nz(values) if cache_mode.endswith("NZ") else values, scale)

    latent, rope = part(write.latent.values, "quant_scale_ckv"), part(write.rope.values, "quant_scale_ckr")
    return replace(write, latent=latent, rope=rope, multiplies=True)


def _as_nz(cache: View) -> View:
    """A page that is named [P, 1, W] holds [W / c, P, c]."""
    pages, block_size, _, width = cache.shape
    item = cache.dtype.itemsize
    if cache.size and (cache.strides[3] != item or (block_size > 1 and cache.strides[1] != width * item)):
        raise ValueError(f"{cache.name} has the byte strides {cache.strides}; an NZ cache_mode needs dense pages")
    shape = (pages, block_size, width * item // _NZ_SEGMENT_BYTES, _NZ_SEGMENT_BYTES // item)
    return cache.relaid(shape, (cache.strides[0], _NZ_SEGMENT_BYTES, block_size * _NZ_SEGMENT_BYTES, item))


def _check_slots(args: Arguments, sizes: Sizes, cache_mode: str, block_size: int) -> View | PageList[View] | None:
    user, is_paged = f"cache_mode {cache_mode!r}", cache_mode.startswith("PA_")
    _check_use(args, "cache_index", INDICES, user, is_used=is_paged)
    if not is_paged:
        return None
    index = args.array("cache_index", INDICES)
    if "BLK" not in cache_mode:
        return check_shape(index, sizes.leading, "with one slot for each token")
    if len(sizes.leading) == 2:
        shape = (sizes.leading[0], math.ceil(sizes.leading[1] / block_size))
        return PageList(check_shape(index, shape, "with the pages of each sequence"), None)
    _check_use(args, "actual_seq_len", INDICES, f"{user} with a token_x of [T, He]")
    pages = args.array("cache_index", INDICES, "[the pages of all sequences]")
    return PageList(pages.with_axis(0), args.array("actual_seq_len", INDICES, "[B]"))


def _launch(program: Program, problem: NpuProlog[View]) -> None:
    for copy in problem.copies:
        launch_convert(program, copy)
    launch_prolog(program, problem.prolog)


def _reference(problem: NpuProlog[Array]) -> None:
    for copy in problem.copies:
        reference_convert(copy)
    reference_prolog(problem.prolog)


PROLOG = Operation(
    _check, _launch, _reference, index_lists=("cache_index", "actual_seq_len"), writes=("kv_cache", "kr_cache")
)
