"""The MLA prolog, in fp32 unless the arrays are fp64."""

from typing import Any

import ml_dtypes
import numpy as np

from rtc_attn.core.formats import GroupRule
from rtc_attn.core.numerics import Array, finite_amax, rescale, to_stored
from rtc_attn.ops.kv_cache.groups import Grouping, quantize_groups, store_group_scales
from rtc_attn.ops.mla_prolog.problem import MX_GROUP_SIZE, CacheWrite, Factor, MlaProlog, Norm, PageList


def reference_prolog(problem: MlaProlog[Array]) -> None:
    wide, (tokens, heads, latent_dim) = problem.w_uk.dtype, problem.query.shape
    working = np.promote_types(wide, np.float32)
    x = _real_rows(problem.x, working).reshape(tokens, len(problem.w_dq.values))
    cos, sin = (table.reshape(tokens, 1, table.shape[-1]).astype(working) for table in (problem.cos, problem.sin))

    kv = x @ _real_weight(problem.w_dkv, working)
    latent, rope = _normed(kv[:, :latent_dim], problem.kv_norm), _rotated(kv[:, None, latent_dim:], cos, sin)[:, 0]
    _write_keys(problem.write, latent, rope)

    cq = _normed(x @ _real_weight(problem.w_dq, working), problem.q_norm)
    stored = _stored_like(problem.w_uq, cq if problem.smooth is None else cq * problem.smooth, wide)
    if problem.cq:
        for result, found in zip(vars(problem.cq).values(), vars(stored).values(), strict=True):
            if result is not None:
                result[...] = found

    up = _real_rows(stored, working) @ _real_weight(problem.w_uq, working)
    nope, rope = np.split(up.reshape(tokens, heads, up.shape[1] // heads), [problem.w_uk.shape[1]], axis=2)
    query = (nope.astype(wide).astype(working).swapaxes(0, 1) @ problem.w_uk.astype(working)).swapaxes(0, 1)
    query_rope = _rotated(rope, cos, sin)
    if problem.query_scale:
        query, scales = _quantize_rows(query, problem.query.dtype)
        largest = float(ml_dtypes.finfo(wide).max)
        query_rope = np.clip(query_rope * problem.query_scale.rope_factor / scales, -largest, largest)
        problem.query_scale.scales[...] = scales[..., 0]
    problem.query[...], problem.query_rope[...] = query, query_rope


def _real_rows(factor: Factor[Array], dtype: Any) -> Array:
    """The real values of a factor whose last axis is the summed one."""
    real: Array = factor.values.astype(dtype)
    if factor.exponents is not None:
        real *= np.repeat(np.ldexp(np.ones((), dtype), factor.exponents.astype(np.int32) - 127), MX_GROUP_SIZE, axis=-1)
    elif factor.scales is not None:
        real *= factor.scales[..., None]
    return real


def _real_weight(weight: Factor[Array], dtype: Any) -> Array:
    return _real_rows(Factor(weight.values.T, weight.scales, weight.exponents), dtype).T


def _normed(x: Array, norm: Norm[Array]) -> Array:
    rms = np.sqrt(np.mean(x * x, axis=1, keepdims=True) + norm.eps)
    return np.asarray(x * norm.gamma.astype(x.dtype) * norm.factor / rms)


def _rotated(x: Array, cos: Array, sin: Array) -> Array:
    """Reads adjacent pairs, and writes two halves."""
    even, odd = x[..., ::2], x[..., 1::2]
    return np.asarray(np.concatenate([even, odd], axis=-1) * cos + np.concatenate([-odd, even], axis=-1) * sin)


def _quantize_rows(x: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    return quantize_groups(x, dtype, Grouping[Array](GroupRule.fitted, x.shape[-1], 1.0))


def _stored_like(weight: Factor[Array], cq: Array, wide: np.dtype[Any]) -> Factor[Array]:
    """cq in the weight's type, with scales of the weight's kind."""
    if weight.scales is not None:
        values, scales = _quantize_rows(cq, weight.values.dtype)
        return Factor(values, scales[:, 0])
    if weight.exponents is None:
        return Factor(cq.astype(wide))
    groups = cq.astype(wide).astype(np.float32).reshape(len(cq), cq.shape[1] // MX_GROUP_SIZE, MX_GROUP_SIZE)
    biased = np.maximum((finite_amax(groups, (2,)).view(np.int32) >> 23) - 8, 0)  # e4m3 ends below 2^9
    values = to_stored(np.ldexp(groups, 127 - biased), weight.values.dtype)
    return Factor(values.reshape(cq.shape), exponents=biased[..., 0].astype(np.uint8))


def _listed_slots(listed: PageList[Array], tokens: int, page_count: int, block_size: int) -> Array:
    slots, pages = np.full(tokens, -1), listed.pages.ravel()
    if listed.ends is None:
        ends = np.arange(1, len(listed.pages) + 1) * (tokens // max(len(listed.pages), 1))
    else:
        ends = np.clip(listed.ends, 0, tokens)
    for begin, end in zip([0, *ends], ends, strict=False):
        own, pages = np.split(pages, [-(-max(end - begin, 0) // block_size)])
        starts = np.where((own >= 0) & (own < page_count), own.astype(np.int64), -1) * block_size
        found = (starts[:, None] + np.arange(block_size)).ravel()[: max(end - begin, 0)]
        slots[begin : begin + len(found)] = found
    return slots


def _write_keys(write: CacheWrite[Array], latent: Array, rope: Array) -> None:
    pages, block_size = write.latent.values.shape[:2]
    if isinstance(write.slots, PageList):
        slots = _listed_slots(write.slots, len(latent), pages, block_size)
    else:
        slots = np.arange(len(latent)) if write.slots is None else write.slots.ravel()
    kept = (slots >= 0) & (slots < pages * block_size)
    place = np.divmod(slots[kept], block_size)
    for part, keys in ((write.latent, latent[kept, None]), (write.rope, rope[kept, None])):
        scale, dtype = part.scale, part.values.dtype
        if not isinstance(scale, np.ndarray):
            stored = rescale(keys, dtype, scale, divides=not write.multiplies)
        elif write.grouping:
            stored, found = quantize_groups(keys, dtype, write.grouping)
            store_group_scales(scale, place, found)
        else:
            stored = rescale(keys, dtype, scale[place], divides=not write.multiplies)
        part.values[place] = stored.reshape(len(keys), *part.values.shape[2:])
