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
    """Store tokens in an MLA cache, in place, quantising the parts that it keeps in 8 bits.

    Args:
        kv: [T, W] or [T, Hk, W], or the pair (latent, rope), whichever form the cache has. Floats; or, unless the rows
            are packed, already in the cache's 8-bit type and then with no scale.
        kv_cache, v_dim, kv_format: as for `mla_attention`.
        slots: [T], each page * block_size + offset. A negative slot is skipped. Two tokens must not share one.
        k_scale: stored = real / scale. A number, or fp32 of one value, [Hk], or the cache's rank with each axis 1 or
            full. One scale covers both parts, and a pair has one for each. Packed rows hold their own.
        dynamic_scales: find a scale for each head of each token, and write it to `k_scale`, which then has the cache's
            shape with a last axis of 1. In a pair, only the scales of 8-bit parts are found.
        clip_ratio: for "ascend_656" in int8, a number or one fp32 value. Each group of channels is clipped to this
            multiple of its largest magnitude; 1 by default.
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
