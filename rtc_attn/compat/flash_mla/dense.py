"""The one operation behind FlashMLA's dense decode, the fork's entry points and vLLM's wrappers."""

import enum
from dataclasses import dataclass, replace
from typing import Any, Generic

import numpy as np

from rtc_attn.compat.flash_attn.forward import heads_first_lse
from rtc_attn.compat.scalars import scalar
from rtc_attn.core.arguments import Arguments, check_flag, check_integer, check_number, check_one_value, check_shape
from rtc_attn.core.dtypes import EIGHT_BIT, INDICES, Dtype
from rtc_attn.core.limits import check_head_dim
from rtc_attn.core.numerics import Array
from rtc_attn.core.views import A, View
from rtc_attn.jit.program import Program
from rtc_attn.ops.convert import Convert, fill, launch_convert
from rtc_attn.ops.mla.checks import check_mla_attention, check_mla_indices
from rtc_attn.ops.mla.config import MAX_LATENT_DIM, MAX_ROPE_DIM
from rtc_attn.ops.mla.launch import launch_mla
from rtc_attn.ops.mla.pairs import halves_of, spread
from rtc_attn.ops.mla.problem import Mla
from rtc_attn.ops.mla.reference import reference_mla
from rtc_attn.runtime.host import Host
from rtc_attn.runtime.operation import Operation


class Form(enum.Enum):
    plain = enum.auto()  # the cache has q's dtype
    fp8_cache = enum.auto()  # a 16-bit q, and a cache that kv_cache_dtype describes, with k_scale
    fp8 = enum.auto()  # e4m3 for both, with two descales. A split q may be bf16, and any 16-bit q may meet e5m2


@dataclass(frozen=True, eq=False)  # which hashes by identity, and so quickly
class Names:
    """What a call names its arguments."""

    cache: str
    lengths: str
    v_dim: str
    causal: str


UPSTREAM = Names("k_cache", "cache_seqlens", "head_dim_v", "causal")
FORK = Names("kcache", "seqlens_k", "head_size_v", "is_causal")


@dataclass(frozen=True)
class DenseDecode(Generic[A]):
    attention: Mla[A]
    q_parts: tuple[A, ...]  # if any, attention's q stands in for these, joined and then padded with zeros in front


def dense_decode(
    arrays: dict[str, Any],
    names: Names,
    form: Form,
    v_dim: object,
    softmax_scale: object,
    causal: object,
    kv_cache_dtype: object = None,
) -> tuple[Any, Any]:
    """(out, lse). `arrays` starts with "q", or with "q_nope" and "q_pe"."""
    options = {
        "names": names,
        "form": form,
        "q_names": ("q",) if "q" in arrays else ("q_nope", "q_pe"),
        "v_dim": scalar(names.v_dim, v_dim),
        "softmax_scale": scalar("softmax_scale", softmax_scale),
        "causal": scalar(names.causal, causal),
        "kv_cache_dtype": kv_cache_dtype,
    }
    results = _OPERATION(arrays, options)
    return results["out"], results["lse"]


def check_softmax_scale(softmax_scale: object, head_dim: int) -> float:
    return head_dim**-0.5 if softmax_scale is None else check_number("softmax_scale", softmax_scale)


def check_v_dim(name: str, value: object, keys: View) -> int:
    """The width of the values, which is at most that of `keys`."""
    v_dim = check_integer(name, value, 1)
    check_head_dim(name, v_dim, keys.dtype, min(keys.shape[-1], MAX_LATENT_DIM))
    return v_dim


def _check(
    args: Arguments,
    names: Names,
    form: Form,
    q_names: tuple[str, ...],
    v_dim: object,
    softmax_scale: object,
    causal: object,
    kv_cache_dtype: object,
) -> DenseDecode[View]:
    q = _check_queries(args, q_names, form, args.array(names.cache, list(Dtype)))
    head_dim = sum(part.shape[3] for part in q)
    keys = _check_cache(args, names.cache, form, q[0], kv_cache_dtype)
    check_shape(keys, (*keys.shape[:3], head_dim), f"to match {' and '.join(q_names)}")
    width = check_v_dim(names.v_dim, v_dim, keys)
    given: dict[str, View | float] = {
        "block_table": args.array("block_table", INDICES, "[B, max_pages]"),
        "seq_lens": args.array(names.lengths, INDICES, "[B]"),
        **_check_scales(args, form, q[0]),
    }

    # Separate values become the latent part of the keys, where they meet zeros in q.
    has_values = "vcache" in args.given
    if has_values:
        values = _check_cache(args, "vcache", form, q[0], kv_cache_dtype)
        check_shape(values, (*keys.shape[:3], width), f"to match {keys.name} and {names.v_dim}")
        check_head_dim(f"with vcache, the head size of {keys.name}", head_dim, keys.dtype, MAX_ROPE_DIM)
    given |= spread("kv_cache", (values, keys) if has_values else keys)
    must_join = has_values or (len(q) == 2 and q[0].shape[3] != width)
    stand_in = q[0].relaid((*q[0].shape[:3], width + head_dim if has_values else head_dim), (0, 0, 0, 0))
    args.given = given | spread("q", stand_in if must_join else q if len(q) == 2 else q[0])

    scale, is_causal = check_softmax_scale(softmax_scale, head_dim), check_flag(names.causal, causal)
    problem = check_mla_attention(args, v_dim=width, scale=scale, causal=is_causal, bare_lse=True)
    return DenseDecode(replace(problem, lse=heads_first_lse(args, q[0])), q if must_join else ())


def _check_queries(args: Arguments, names: tuple[str, ...], form: Form, cache: View) -> tuple[View, ...]:
    fp8_dtypes = (Dtype.fp8_e4m3,) if len(names) == 1 else (Dtype.fp8_e4m3, Dtype.bf16)
    is_fp8 = form is Form.fp8 and cache.dtype is not Dtype.fp8_e5m2
    first = args.array(names[0], fp8_dtypes if is_fp8 else args.floats, "[B, Sq, Hq, D]")
    if len(names) == 1:
        return (first,)
    second = args.array(names[1], [first.dtype], "[B, Sq, Hq, D]")
    return first, check_shape(second, (*first.shape[:3], second.shape[3]), f"to match {first.name}")


def _check_cache(args: Arguments, name: str, form: Form, q: View, kv_cache_dtype: object) -> View:
    layout = "[pages, P, Hk, D]"
    if form is Form.plain:
        return args.array(name, [q.dtype], layout)
    if form is Form.fp8:
        cache = args.array(name, (Dtype.fp8_e4m3, Dtype.fp8_e5m2, Dtype.uint8), layout)
        return cache.reinterpreted(Dtype.fp8_e4m3) if cache.dtype is Dtype.uint8 else cache
    if not isinstance(kv_cache_dtype, str) or kv_cache_dtype not in ("fp8_e4m3", "fp8_e5m2"):
        raise ValueError(f'kv_cache_dtype is {kv_cache_dtype!r}; it needs "fp8_e4m3" or "fp8_e5m2"')
    return args.array(name, (*EIGHT_BIT, Dtype.uint8), layout).reinterpreted(Dtype[kv_cache_dtype])


def _check_scales(args: Arguments, form: Form, q: View) -> dict[str, View | float]:
    if form is Form.plain:
        return {}
    if form is Form.fp8:
        q_scale, k_scale = (check_shape(args.array(name, [Dtype.fp32]), (1,)) for name in ("descale_q", "descale_k"))
        return {"q_scale": q_scale, "k_scale": k_scale} if q.dtype is Dtype.fp8_e4m3 else {"k_scale": k_scale}
    scale = args.scale("k_scale")
    if scale is None:
        raise TypeError("k_scale is None; an FP8 cache needs one fp32 value")
    return {"k_scale": check_one_value(scale) if isinstance(scale, View) else scale}


def _with_queries(problem: Mla[A], latent: A, rope: A) -> Mla[A]:
    q_latent, q_rope = replace(problem.q_latent, values=latent), replace(problem.q_rope, values=rope)
    return replace(problem, q_latent=q_latent, q_rope=q_rope)


def _launch(program: Program, problem: DenseDecode[View]) -> None:
    attention = problem.attention
    if problem.q_parts:
        latent, rope = attention.q_latent.values, attention.q_rope.values
        end = latent.shape[3] + rope.shape[3]
        q = program.scratch(latent.dtype, *latent.shape[:3], end)
        for part in reversed(problem.q_parts):
            launch_convert(program, Convert(part, q.sliced(-1, end - part.shape[3], end), None, divides=False))
            end -= part.shape[3]
        fill(program, q.sliced(-1, 0, end), 0.0)
        attention = _with_queries(attention, *halves_of(q, latent.shape[3]))
    launch_mla(program, attention)


def _reference(problem: DenseDecode[Array]) -> None:
    attention = problem.attention
    if problem.q_parts:
        latent, rope = attention.q_latent.values, attention.q_rope.values
        zeros = latent.shape[3] + rope.shape[3] - sum(part.shape[3] for part in problem.q_parts)
        q = np.concatenate([np.zeros((*latent.shape[:3], zeros), latent.dtype), *problem.q_parts], axis=3)
        attention = _with_queries(attention, *np.split(q, [latent.shape[3]], axis=3))
    reference_mla(attention)


def _check_indices(problem: DenseDecode[View], host: Host) -> None:
    check_mla_indices(problem.attention, host)


_OPERATION = Operation(
    _check,
    _launch,
    _reference,
    _check_indices,
    index_lists=("block_table", "cache_seqlens", "seqlens_k"),
    float_lists=("k_scale",),
)
