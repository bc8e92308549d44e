"""The checks of the MLA prolog, which its public call and torch_npu's share."""

import math
from dataclasses import dataclass

from rtc_attn.core.arguments import Arguments, check_number, check_shape, check_writable
from rtc_attn.core.dtypes import QUANTIZED, Dtype
from rtc_attn.core.formats import PACKED_V_DIM, find_format
from rtc_attn.core.limits import MAX_LENGTH, check_limit
from rtc_attn.core.views import View, dense_strides
from rtc_attn.errors import listed
from rtc_attn.ops.mla.append import check_grouping, check_part_scales
from rtc_attn.ops.mla.cache import check_latent_cache
from rtc_attn.ops.mla.config import MAX_LATENT_DIM
from rtc_attn.ops.mla.pairs import members
from rtc_attn.ops.mla_prolog.problem import (
    MAX_QUERY_RANK,
    MX_GROUP_SIZE,
    CachePart,
    CacheWrite,
    Factor,
    MlaProlog,
    Norm,
    QueryScale,
)
from rtc_attn.ops.mla_prolog.project import NOPE_DIMS, ROPE_DIMS

NARROW = (Dtype.int8, Dtype.fp8_e4m3)
EXPONENTS = (Dtype.fp8_e8m0, Dtype.uint8, Dtype.int8)
MAX_PROLOG_HEADS = 2**22  # so that an int counts the columns of w_uq
MAX_PROLOG_SLOTS = 2**31 - 1
_SMALLEST_EPS = 2.0**-126  # so that an all-zero token never divides by zero


@dataclass(frozen=True)
class Sizes:
    leading: tuple[int, ...]  # [T] or [B, S]
    hidden: int
    q_rank: int
    heads: int
    nope_dim: int
    latent_dim: int
    rope_dim: int
    wide: Dtype  # of all that is not quantised

    @property
    def tokens(self) -> int:
        return math.prod(self.leading)


def check_sizes(args: Arguments) -> Sizes:
    w_uk = args.array("w_uk", [Dtype.bf16] if args.chip else [Dtype.bf16, Dtype.fp32, Dtype.fp64], "[N, D, Hckv]")
    if args.chip and not args.chip.target.multiplies_bf16:
        raise TypeError(
            f"{w_uk.name} has the dtype bf16, which {args.chip.target.name} cannot multiply, and no other will do"
        )
    x = args.array("x", (w_uk.dtype, *NARROW), "[T, He]", "[B, S, He]")
    w_dq = args.array("w_dq", [x.dtype], "[He, Hcq]")
    cos = args.array("cos", [w_uk.dtype], "[T, Dr]" if x.ndim == 2 else "[B, S, Dr]")
    for view, most in ((x, MAX_LENGTH // 64 * 64), (w_dq, MAX_QUERY_RANK), (w_uk, MAX_LATENT_DIM)):
        if not 0 < view.shape[-1] <= most or view.shape[-1] % 64:
            raise ValueError(f"{view.name} has a last size of {view.shape[-1]}; it needs a multiple of 64 up to {most}")
    heads, nope_dim, latent_dim = map(int, w_uk.shape)  # not symbolic, in torch.compile
    if not heads or nope_dim not in NOPE_DIMS:
        raise ValueError(
            f"{w_uk.name} has the shape {list(w_uk.shape)}; "
            f"it needs [N, D, Hckv] with N above 0 and a D of {listed(NOPE_DIMS)}"
        )
    if cos.shape[-1] not in ROPE_DIMS:
        raise ValueError(f"{cos.name} has a last size of {cos.shape[-1]}; it needs {listed(ROPE_DIMS)}")
    sizes = Sizes(x.shape[:-1], x.shape[-1], w_dq.shape[1], heads, nope_dim, latent_dim, cos.shape[-1], w_uk.dtype)
    check_limit(x.name, sizes.tokens, "tokens")
    check_limit(w_uk.name, heads, "heads", MAX_PROLOG_HEADS)
    check_limit("the query", sizes.tokens * heads, "(token, head) pairs")
    return sizes


def check_write(args: Arguments, sizes: Sizes, kv_format: object, slots: View | None) -> CacheWrite[View]:
    """The arguments "kv_cache" and "k_scale" went through `spread`."""
    widths = sizes.latent_dim, sizes.rope_dim
    why = f"for keys of {widths[0]} latent and {widths[1]} rope channels"
    is_packed = find_format(kv_format) is not None
    if not is_packed:
        given = [args.array(name, list(Dtype)) for name in members(args, "kv_cache")]
        for view, width in zip(given, widths if len(given) == 2 else [sum(widths)], strict=True):
            check_shape(view, (*view.shape[:-1], width), why)
    parts = check_latent_cache(args, "kv_cache", kv_format, PACKED_V_DIM if is_packed else sizes.latent_dim)
    name, (pages, block_size, heads, _) = parts.latent.name, parts.latent.shape
    if parts.widths != widths:
        raise ValueError(f"{name} packs {parts.widths[0]} + {parts.widths[1]} channels; it needs a format {why}")
    if heads != 1:
        raise ValueError(f"{name} has {heads} heads; the prolog needs 1")
    check_limit(name, pages * block_size, "slots", MAX_PROLOG_SLOTS)
    for part in () if is_packed else parts.both:
        if part.dtype not in (sizes.wide, *QUANTIZED):
            raise TypeError(f"{part.name} has the dtype {part.dtype}; it needs {sizes.wide} or 8 bits")

    grouping = check_grouping(args, parts)
    scales = [parts.group_scales, None] if grouping else check_part_scales(args, parts)
    latent, rope = map(CachePart[View], map(check_writable, parts.both), scales)
    return CacheWrite(latent, rope, slots, grouping)


def check_norm(args: Arguments, gamma: str, width: int, wide: Dtype, **eps_and_factor: object) -> Norm[View]:
    """The two keywords have the caller's names."""
    eps, factor = (check_number(name, value) for name, value in eps_and_factor.items())
    if eps < 0:
        raise ValueError(f"{next(iter(eps_and_factor))} is {eps}; it needs to be at least 0")
    return Norm(check_shape(args.array(gamma, [wide]), (width,)), max(eps, _SMALLEST_EPS), factor)


def check_prolog(
    args: Arguments,
    sizes: Sizes,
    norms: tuple[Norm[View], Norm[View]],
    write: CacheWrite[View],
    q_dtype: Dtype,
    returns_cq: bool,
    scale_axes: tuple[int, ...],
) -> MlaProlog[View]:
    """The results are "query" and "query_rope", and where they apply "q_scale", "cq" and "cq_scale".

    In those that are scales, the tokens have the axes `scale_axes`.
    """
    s = sizes
    x = _check_factor(args, "x", (s.wide, *NARROW), (*s.leading, s.hidden), is_weight=False)
    w_dq = _check_factor(args, "w_dq", [x.values.dtype], (s.hidden, s.q_rank))
    w_dkv = _check_factor(args, "w_dkv", [x.values.dtype], (s.hidden, s.latent_dim + s.rope_dim))
    w_uq = _check_factor(args, "w_uq", (s.wide, *NARROW), (s.q_rank, s.heads * (s.nope_dim + s.rope_dim)))
    for weight in (w_dq, w_dkv):
        ours, theirs = (factor.scales or factor.exponents for factor in (weight, x))
        if ours and theirs and ours.dtype != theirs.dtype:
            kinds = ("fp32 scales", "exponents") if weight.scales else ("exponents", "fp32 scales")
            raise TypeError(f"{ours.name} holds {kinds[0]}; it needs {kinds[1]}, as {theirs.name} has")
    smooth = args.optional("smooth", [Dtype.fp32])
    if smooth and not w_uq.scales:
        raise ValueError(f"{smooth.name} was given; it needs an 8-bit {w_uq.values.name} with fp32 scales")
    cos, sin = (check_shape(args.array(name, [s.wide]), (*s.leading, s.rope_dim)) for name in ("cos", "sin"))

    def result(name: str, dtype: Dtype, leading: tuple[int, ...], *rest: int, drops_last: bool = False) -> View:
        shape = (s.tokens, *(rest[:-1] if drops_last else rest))
        return args.result(name, dtype, (*leading, *rest)).relaid(shape, dense_strides(shape, dtype.itemsize))

    cq = query_scale = None
    if returns_cq:
        values = result("cq", w_uq.values.dtype, s.leading, s.q_rank)
        if w_uq.exponents:
            exponents = result(
                "cq_scale", args.array("w_uq_scale", EXPONENTS).dtype, scale_axes, s.q_rank // MX_GROUP_SIZE
            )
            cq = Factor(values, exponents=exponents.reinterpreted(Dtype.uint8))
        else:
            cq = Factor(values, w_uq.scales and result("cq_scale", Dtype.fp32, scale_axes, 1, drops_last=True))
    if q_dtype in NARROW:
        query_scale = QueryScale(result("q_scale", Dtype.fp32, scale_axes, s.heads, 1, drops_last=True))
    return MlaProlog(
        x=x,
        w_dq=w_dq,
        w_dkv=w_dkv,
        w_uq=w_uq,
        w_uk=args.array("w_uk", [s.wide]),
        q_norm=norms[0],
        kv_norm=norms[1],
        smooth=smooth and check_per_channel(smooth, s.q_rank),
        cos=cos,
        sin=sin,
        write=write,
        query=result("query", q_dtype, s.leading, s.heads, s.latent_dim),
        query_rope=result("query_rope", s.wide, s.leading, s.heads, s.rope_dim),
        query_scale=query_scale,
        cq=cq,
    )


def check_per_channel(scale: View, width: int) -> View:
    """[width], [1, width] or one value, as [width]."""
    stretched = scale.broadcast((1, width))
    if stretched is None:
        raise ValueError(
            f"{scale.name} has the shape {list(scale.shape)}; it needs [1, {width}], [{width}] or one value"
        )
    return stretched.layer(0)


def _check_factor(
    args: Arguments, name: str, dtypes: tuple[Dtype, ...] | list[Dtype], shape: tuple[int, ...], is_weight: bool = True
) -> Factor[View]:
    values = check_shape(args.array(name, dtypes), shape, "to match the other arrays")
    scale_name = f"{name}_scale"
    if values.dtype not in NARROW:
        if scale_name in args.given:
            raise ValueError(f"{scale_name} was given, but {values.name} is {values.dtype}; it is for int8 or fp8_e4m3")
        return Factor(values)
    if scale_name not in args.given:
        raise TypeError(f"{scale_name} is None; {values.name} is {values.dtype}, so it needs an array of scales")

    scale = args.array(scale_name, (Dtype.fp32, *EXPONENTS) if values.dtype is Dtype.fp8_e4m3 else [Dtype.fp32])
    if is_weight and scale.dtype is Dtype.fp32:
        return Factor(values, check_per_channel(scale, shape[1]))
    if is_weight:
        exponents = check_shape(
            scale, (shape[1], shape[0] // MX_GROUP_SIZE), f"with a row for each column of {values.name}"
        )
        return Factor(values, exponents=exponents.reinterpreted(Dtype.uint8))
    if scale.dtype is Dtype.fp32:
        rows = _check_token_rows(scale, shape[:-1], 1)
        return Factor(values, rows.relaid(rows.shape[:-1], rows.strides[:-1]))
    return Factor(
        values, exponents=_check_token_rows(scale, shape[:-1], shape[-1] // MX_GROUP_SIZE).reinterpreted(Dtype.uint8)
    )


def _check_token_rows(scale: View, leading: tuple[int, ...], width: int) -> View:
    """[*leading, width], from that or [T, width], or from one value if `width` is 1."""
    shape = (*leading, width)
    if scale.shape == shape:
        return scale
    if scale.shape == (math.prod(leading), width):
        return scale.relaid(shape, (leading[1] * scale.strides[0], *scale.strides))
    if scale.size == width == 1:
        return scale.relaid(shape, (0,) * len(shape))
    raise ValueError(f"{scale.name} has the shape {list(scale.shape)}; it needs {list(shape)}, a row for each token")
