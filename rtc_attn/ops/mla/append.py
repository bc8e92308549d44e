"""Writing new tokens into an MLA cache."""

from typing import Any

from rtc_attn.core.arguments import Arguments, check_flag, check_one_value, check_shape, check_writable
from rtc_attn.core.dtypes import INDICES, QUANTIZED, Dtype
from rtc_attn.core.formats import GroupRule
from rtc_attn.core.views import View
from rtc_attn.errors import listed
from rtc_attn.ops.kv_cache.append import APPEND_KV, AppendKv, AppendSide, Dynamic, check_side
from rtc_attn.ops.kv_cache.groups import Grouping
from rtc_attn.ops.kv_cache.layout import cache_scale, check_scales_to_find, disjoint_sides
from rtc_attn.ops.mla.cache import CacheParts, check_latent_cache, with_heads
from rtc_attn.ops.mla.pairs import Scale, halves_of, halves_of_scales, members, spread


def append_mla_kv(
    kv: Any,
    kv_cache: Any,
    slots: Any,
    *,
    v_dim: int = 512,
    k_scale: Any = None,
    kv_format: str | None = None,
    dynamic_scales: bool = False,
    clip_ratio: Any = None,
) -> None:
    """Write tokens to an MLA cache in place, and quantise the parts that it keeps in 8 bits.

    Notation:
        Hk: KV heads.
        W: the width of a key, latent plus rope channels.
        pages: pages in the cache.
        block_size: tokens per page.
        slot: a token's place in the cache, page * block_size + offset.
        T: tokens.

    Args:
        kv: [T, W], [T, Hk, W] or the pair (latent, rope), regardless of the cache's format. Floats; or, unless the rows
            are packed, values of the cache's 8-bit dtype, which are stored as they are and take no scale.
        kv_cache: [pages, block_size, W] or [pages, block_size, Hk, W]; the pair (latent, rope) of two such arrays; or
            packed rows, whose last axis is the bytes of a row. See `help(rtc_attn.mla_attention)`.
        slots: integers [T]. A token with a negative slot is skipped. Two tokens must not have the same slot.
        v_dim: the width of the latent part.
        k_scale: stored value = real value / scale. A number, or fp32 of one value, of [Hk], or of the cache's rank with
            each axis 1 or full. A single scale divides both parts, and a tuple gives each part its own. Packed rows
            hold their own scales and take none.
        kv_format: what the bytes of a uint8 cache mean, such as "fp8_e4m3". Or it names the packed rows:
            "flashmla_656", "flashmla_584", "flashmla_528", "flashmla_288" or "ascend_656".
        dynamic_scales: find a scale per token and head, and write it to `k_scale`, which then has the cache's shape
            with a last axis of 1. In a tuple, only the scales of 8-bit parts are found.
        clip_ratio: for "ascend_656" in int8, a number or one fp32 value, 1 by default. Each group of 128 latent
            channels is clipped to this multiple of its largest magnitude.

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
        >>> kv, kv_cache = np.ones((2, 576), np.float16), np.zeros((2, 4, 576), np.float16)  # 2 pages of 4 tokens
        >>> rtc_attn.append_mla_kv(kv, kv_cache, slots=[3, 4])
        >>> kv_cache[:, :, 0].tolist()
        [[0.0, 0.0, 0.0, 1.0], [1.0, 0.0, 0.0, 0.0]]
        >>> packed_rows = np.zeros((2, 4, 656), np.uint8)
        >>> rtc_attn.append_mla_kv(kv, packed_rows, slots=[3, 4], kv_format="flashmla_656")
    """
    arrays = {**spread("kv", kv), **spread("kv_cache", kv_cache), "slots": slots, **spread("k_scale", k_scale)}
    options = {"v_dim": v_dim, "kv_format": kv_format, "dynamic_scales": dynamic_scales}
    APPEND_MLA_KV(arrays | {"clip_ratio": clip_ratio}, options)


def _check(args: Arguments, v_dim: object, kv_format: object, dynamic_scales: object) -> AppendKv[View]:
    parts = check_latent_cache(args, "kv_cache", kv_format, v_dim)
    sources = _check_tokens(args, parts)
    slots = args.array("slots", INDICES, "[T]")
    check_shape(slots, sources[0].shape[:1], "with one slot for each token of kv")
    dynamic = check_flag("dynamic_scales", dynamic_scales)
    if grouping := check_grouping(args, parts, dynamic):
        latent = AppendSide(sources[0], check_writable(parts.latent), parts.group_scales)
        return AppendKv((latent, AppendSide(sources[1], parts.rope, None)), slots, grouping=grouping)

    names = members(args, "k_scale")
    if dynamic:
        _check_dynamic(args, names, parts)
    latent, rope = map(check_side, sources, parts.both, check_part_scales(args, parts), (names[0], names[-1]))
    finds = Dynamic.off if not dynamic else Dynamic.separate if len(names) == 2 else Dynamic.shared
    if finds is Dynamic.separate and isinstance(latent.scale, View) and isinstance(rope.scale, View):
        args.disjoint.append(disjoint_sides(latent.scale, rope.scale))
    return AppendKv((latent, rope), slots, finds)


def _check_tokens(args: Arguments, parts: CacheParts) -> tuple[View, View]:
    """The latent and the rope part of `kv`, as [T, Hk, width]."""
    heads = parts.latent.shape[2]
    given = [args.array(name, list(Dtype), "[T, W]", "[T, Hk, W]") for name in members(args, "kv")]
    widths = parts.widths if len(given) == 2 else (sum(parts.widths),)
    for view, width in zip(given, widths, strict=True):
        shape = (given[0].shape[0], width) if view.ndim == 2 and heads == 1 else (given[0].shape[0], heads, width)
        check_shape(view, shape, f"for a kv_cache of {parts.widths[0]} latent and {parts.widths[1]} rope channels")

    first, *second = (view.with_axis(1) if view.ndim == 2 else view for view in given)
    sources = (first, second[0]) if second else halves_of(first, parts.widths[0])
    for source, part in zip(sources, parts.both, strict=True):
        takes_bytes = part.dtype in QUANTIZED and not parts.group_scales
        as_stored = [args.array(part.name, list(Dtype)).dtype] if takes_bytes else []
        args.array(source.name, (*args.floats, *as_stored))
    return sources


def _check_dynamic(args: Arguments, names: tuple[str, ...], parts: CacheParts) -> None:
    if not any(part.dtype in QUANTIZED for part in parts.both):
        dtypes = listed(dict.fromkeys(part.dtype for part in parts.both))
        raise TypeError(f"kv_cache holds {dtypes}; dynamic_scales needs an 8-bit part")
    shape = (*parts.latent.shape[: parts.rank - 1], 1)
    for name, part in zip(names, parts.both, strict=False):
        if len(names) == 1 or part.dtype in QUANTIZED:
            check_scales_to_find(name, args.scale(name), shape)
        elif isinstance(args.given.get(name), View):
            raise TypeError(
                f"{name} is an array for a {part.dtype} part; with dynamic_scales it needs None or a number"
            )


def check_part_scales(args: Arguments, parts: CacheParts) -> list[Scale]:
    """What "k_scale" divides the latent and the rope part by. An array is broadcast to its part."""
    scales = halves_of_scales([args.divisor(name) for name in members(args, "k_scale")], parts.rank, parts.widths)
    return [_part_scale(scale, part, parts.rank) for scale, part in zip(scales, parts.both, strict=True)]


def _part_scale(scale: Scale, part: View, rank: int) -> Scale:
    if not isinstance(scale, View):
        return scale
    if scale.ndim not in (1, rank) and scale.size != 1:
        raise ValueError(
            f"{scale.name} has the shape {list(scale.shape)}; it needs one value, [Hk], or the {rank} axes of kv_cache"
        )
    return cache_scale(with_heads(scale), part, "NHD")


def check_grouping(args: Arguments, parts: CacheParts, dynamic: bool = False) -> Grouping[View] | None:
    """How packed rows get their scales, or None for any other cache."""
    packed = parts.format
    if "clip_ratio" in args.given and not (packed and packed.rule is GroupRule.clipped):
        raise ValueError("clip_ratio was given; it needs kv_format 'ascend_656' and an int8 kv_cache")
    if packed is None:
        return None
    if dynamic or any(name in args.given for name in members(args, "k_scale")):
        given = "dynamic_scales" if dynamic else "k_scale"
        raise ValueError(f"{given} was given; rows of kv_format {packed.name!r} hold scales of their own")
    if args.chip and not parts.rope.is_aligned(4, slice(-1)):
        raise ValueError(
            f"kv_cache starts at byte {parts.latent.misalignment} of 16 and has the byte strides "
            f"{parts.latent.strides}; packed rows need a start and strides that are multiples of 4"
        )
    return Grouping(packed.rule, packed.group_size, _check_clip_ratio(args.scale("clip_ratio")))


def _check_clip_ratio(ratio: Scale) -> View | float:
    if isinstance(ratio, View):
        return check_one_value(ratio)
    if ratio is not None and ratio <= 0:
        raise ValueError(f"clip_ratio is {ratio}; it needs to be positive")
    return ratio or 1.0


APPEND_MLA_KV = APPEND_KV.with_check(_check, "append_mla_kv", writes=("kv_cache",))
