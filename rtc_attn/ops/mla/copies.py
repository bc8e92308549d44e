"""The copies that the MLA kernels need before they run, and the one that their result may need after."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from rtc_attn.core.dtypes import FLOAT16S, Dtype
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.ops.attention.dispatch import readable_per_head, stand_in
from rtc_attn.ops.attention.problem import Scaled
from rtc_attn.ops.convert import Convert, in_vectors, launch_convert
from rtc_attn.ops.mla.problem import LatentCache, Mla


def product_dtype(problem: Mla[View]) -> Dtype:
    parts = (problem.q_latent, problem.q_rope, problem.cache.latent, problem.cache.rope)
    return next((part.values.dtype for part in parts if part.values.dtype in FLOAT16S), Dtype.bf16)


@contextmanager
def readable(program: Program, problem: Mla[View]) -> Iterator[Mla[View]]:
    """The problem as the kernels can take it. Leaving the block finishes the result.

    The kernels know no scale that varies along the channels. Those of the keys multiply the queries and the result.
    """
    dtype, out, cache = product_dtype(problem), problem.out, problem.cache
    latent_scale, rope_scale = (_channel_scale(part, out.shape) for part in (cache.latent, cache.rope))
    is_direct = out.dtype in (dtype, Dtype.fp32) and out.has_vector_rows and latent_scale is None
    taken = replace(
        problem,
        q_latent=_queries(program, problem.q_latent, latent_scale, dtype),
        q_rope=_queries(program, problem.q_rope, rope_scale, dtype),
        cache=_keys(program, cache),
        lists=tuple(replace(one, cache=_keys(program, one.cache)) for one in problem.lists),
        sinks=readable_per_head(program, problem.sinks),
        alibi_slopes=readable_per_head(program, problem.alibi_slopes),
        out=out if is_direct else program.scratch(Dtype.fp32, *out.shape),
    )
    yield taken
    if not is_direct:
        _multiply(program, taken.out, latent_scale, out)


def _varies_by_channel(part: Scaled[View]) -> bool:
    return part.per_token is not None and part.per_token.shape[3] > 1


def _channel_scale(part: Scaled[View], out_shape: tuple[int, ...]) -> View | None:
    """A cache part's scales, as [row, token, KV head, query head of it, channel]."""
    if part.per_token is None or not _varies_by_channel(part):
        return None
    (_, _, kv_heads, width), (_, _, head_stride, stride) = part.per_token.shape, part.per_token.strides
    return part.per_token.relaid(
        (*out_shape[:2], kv_heads, out_shape[2] // kv_heads, width), (0, 0, head_stride, 0, stride)
    )


def _multiply(program: Program, source: View, scale: View | None, result: View) -> View:
    def like_scale(view: View) -> View:
        if scale is None or scale.ndim == 4:
            return view
        rows, tokens, heads, channels = view.strides
        return view.relaid(scale.shape, (rows, tokens, heads * scale.shape[3], heads, channels))

    launch_convert(program, Convert(like_scale(source), like_scale(result), scale, divides=False))
    return result


def _queries(program: Program, q: Scaled[View], key_scale: View | None, dtype: Dtype) -> Scaled[View]:
    values, own_scale = q.values, q.per_token if _varies_by_channel(q) else None
    scales = [scale for scale in (own_scale, key_scale) if scale]
    for scale in scales:
        result = program.scratch(dtype if scale is scales[-1] else Dtype.fp32, *values.shape)
        values = _multiply(program, values, scale, result)
    values = in_vectors(program, values, dtype)
    return Scaled(values, q.per_sequence, None if own_scale else q.per_token)


def _keys(program: Program, cache: LatentCache[View]) -> LatentCache[View]:
    def part(stored: Scaled[View]) -> Scaled[View]:
        return replace(stored, per_token=None) if _varies_by_channel(stored) else stored

    def no_pages(view: View) -> View:
        return replace(stand_in(program, view), shape=view.shape)

    if cache.latent.values.shape[0] == 0:
        latent, rope = (Scaled(no_pages(stored.values)) for stored in (cache.latent, cache.rope))
        return LatentCache(latent, rope, cache.group_scales and no_pages(cache.group_scales))
    return replace(cache, latent=part(cache.latent), rope=part(cache.rope))
