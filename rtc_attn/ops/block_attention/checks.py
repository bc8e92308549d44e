"""From the arguments of `block_attention` to its problem. Paddle's form of it shares the public checks."""

from dataclasses import replace
from typing import Any

from rtc_attn.core.arguments import Arguments, check_broadcast, check_dtype, check_flag, check_shape, check_writable
from rtc_attn.core.dtypes import EIGHT_BIT, FLOAT16S, FLOATS, QUANTIZED, Dtype
from rtc_attn.core.limits import MAX_LENGTH
from rtc_attn.core.views import View
from rtc_attn.ops.attention.batch import check_pages, new_keys_alone
from rtc_attn.ops.attention.checks import check_paged_attention
from rtc_attn.ops.attention.problem import Attention, Scaled
from rtc_attn.ops.block_attention.problem import (
    HEAD_VEC_CHANNELS,
    BlockAttention,
    BlockRope,
    FoundScales,
    Limit,
    OutputStage,
    Phase,
    Projections,
    Rounding,
)
from rtc_attn.ops.block_attention.reference import check_limits, find_steps, lengths_after
from rtc_attn.ops.kv_cache.layout import as_nhd, check_caches, check_scales_to_find, disjoint_sides
from rtc_attn.ops.operands import check_out
from rtc_attn.ops.rope import check_rotation
from rtc_attn.ops.varlen import with_token_axis
from rtc_attn.runtime.host import Host

_PASSED_ON = (
    *("k_cache", "v_cache", "block_table", "seq_lens", "cu_seqlens_q"),
    *("k_scale", "v_scale", "alibi_slopes", "sinks", "out_scale", "plan"),
)


def check_block_attention(
    args: Arguments,
    *,
    layout: object,
    kv_format: object,
    compute_dtype: object,
    interleaved: object,
    dynamic_scales: object,
    rounding: object,
    out_dtype: object,
    **keywords: Any,
) -> BlockAttention[View]:
    cache, _ = check_caches(args, layout, kv_format)
    if cache.dtype is Dtype.nvfp4:
        raise ValueError("kv_format is nvfp4, which block_attention does not take; use append_kv and paged_attention")
    layouts = ["[T, W] with cu_seqlens_q"] if "cu_seqlens_q" in args.given else ["[B, W]", "[B, Sq, W]"]
    qkv, q = check_qkv(args, cache, compute_dtype, *layouts)
    out = check_out(args, (*q.shape[:-2], q.shape[-2] * q.shape[-1]), (*args.floats, *EIGHT_BIT), out_dtype, q.dtype)
    if out.dtype in EIGHT_BIT and "out_scale" not in args.given:
        raise TypeError(f"out_scale was left out and the output is {out.dtype}; an 8-bit output needs it")
    arrays = {name: args.given.get(name) for name in _PASSED_ON}
    attention = check_cache_attention(args, q, out, arrays, layout=layout, kv_format=kv_format, **keywords)
    attention, finds_scales = _check_scales(args, attention, check_flag("dynamic_scales", dynamic_scales), layout)

    rope = _check_rope(args, check_flag("interleaved", interleaved), q)
    prefix = check_prefix(args, ("k_prefix", "v_prefix"), attention, layout)
    bias, bias_limits = check_bias(args, "bias", attention)
    limits = (table_limit(attention), *rope_limits(rope, prefix), *bias_limits)
    phase = Phase(_check_rounding(rounding, cache.dtype), limits)
    stage = _check_stage(args, attention, _check_rounding(rounding, out.dtype))
    return BlockAttention(
        projections=check_projections(args, qkv, q.dtype, "qkv_scale", rope),
        attention=replace(attention, bias=bias, out_scale=1.0 if stage else attention.out_scale),
        prefix=prefix,
        prompts=phase,
        continued=phase,
        finds_scales=finds_scales,
        stage=stage,
    )


def _check_scales(
    args: Arguments, attention: Attention[View], is_dynamic: bool, layout: object
) -> tuple[Attention[View], FoundScales]:
    cache, k_scale = attention.k.values, args.scale("k_scale")
    if is_dynamic and cache.dtype not in QUANTIZED:
        raise TypeError(f"k_cache has the dtype {cache.dtype}; dynamic_scales needs an 8-bit cache")
    is_per_sequence = isinstance(k_scale, View) and k_scale.ndim == 2
    shape = (attention.batch.sequences, cache.shape[2]) if is_per_sequence else (*as_nhd(cache, layout).shape[:3], 1)
    for name, side in (("k_scale", attention.k), ("v_scale", attention.v)):
        scale = args.divisor(name)
        if (scale is None) == (cache.dtype in QUANTIZED):
            given = "left out" if scale is None else "given"
            raise TypeError(
                f"{name} was {given} and the cache is {cache.dtype}; an 8-bit cache needs it, and no other does"
            )
        if is_dynamic:
            check_scales_to_find(name, scale, shape)
        elif side.per_token:
            raise ValueError(
                f"{name} varies with the token or channel; it needs dynamic_scales=True, or one value, [Hk] or [B, Hk]"
            )
    if not is_dynamic:
        return attention, FoundScales.none
    k_scales, v_scales = (args.array(name, [Dtype.fp32]) for name in ("k_scale", "v_scale"))
    args.disjoint.append(disjoint_sides(k_scales, v_scales))
    if is_per_sequence:
        return attention, FoundScales.per_prompt
    k = Scaled(attention.k.values, per_token=as_nhd(k_scales, layout))
    v = Scaled(attention.v.values, per_token=as_nhd(v_scales, layout))
    return replace(attention, k=k, v=v), FoundScales.per_token


def _check_rope(args: Arguments, interleaved: bool, q: View) -> BlockRope[View] | None:
    if "cos" not in args.given and "sin" not in args.given:
        return None
    for name in ("cos", "sin"):
        args.array(name, args.floats)
    rotation = check_rotation(args, "cos", "sin", interleaved, q)
    return BlockRope(rotation.cos.with_axis(0), rotation.sin.with_axis(0), rotation.cos.shape[1], interleaved)


def _check_rounding(rounding: object, stored: Dtype) -> Rounding:
    if not isinstance(rounding, str) or rounding not in ("half_even", "half_away"):
        raise ValueError(f'rounding is {rounding!r}; it needs "half_even" or "half_away"')
    return Rounding(rounding == "half_away" and stored.numpy.kind in "iu")


def _check_stage(args: Arguments, attention: Attention[View], rounding: Rounding) -> OutputStage[View] | None:
    q, dtype = attention.q.values, attention.out.dtype
    shift, smooth = (per_channel(args, name, q.dtype, q) for name in ("out_shift", "out_smooth"))
    if not (shift or smooth or dtype in EIGHT_BIT):
        return None
    return OutputStage(shift, smooth, attention.out_scale, True, rounding)


def _split_heads(view: View, head_dim: int) -> View:
    """[..., H * D] as [..., H, D]."""
    *sizes, width = view.shape
    *strides, step = view.strides
    return view.relaid((*sizes, width // head_dim, head_dim), (*strides, step * head_dim, step))


def check_qkv(args: Arguments, cache: View, compute_dtype: object, *layouts: str) -> tuple[View, View]:
    """qkv as [..., Hq + 2 Hk, D], and a stand-in for q that has its shape and the working type."""
    floats = FLOAT16S if args.chip else FLOATS
    qkv, (kv_heads, head_dim) = args.array("qkv", (*floats, Dtype.int32), *layouts), cache.shape[2:]
    heads, rest = qkv.shape[-1] // head_dim, qkv.shape[-1] % head_dim
    if rest or heads <= 2 * kv_heads or heads % kv_heads:
        raise ValueError(
            f"qkv has rows of {qkv.shape[-1]}; with the {kv_heads} heads of {head_dim} that {cache.name} has, it needs "
            f"(Hq + {2 * kv_heads}) * {head_dim}, where Hq is a multiple of {kv_heads}"
        )
    if qkv.dtype is Dtype.int32:
        dtype = check_dtype("compute_dtype, which an int32 qkv requires,", compute_dtype, floats)
    else:
        dtype = qkv.dtype if compute_dtype is None else check_dtype("compute_dtype", compute_dtype, [qkv.dtype])
    shape = (*qkv.shape[:-1], heads - 2 * kv_heads, head_dim)
    return _split_heads(qkv, head_dim), qkv.relaid(shape, (0,) * len(shape)).reinterpreted(dtype)


def per_channel(args: Arguments, name: str, dtype: Dtype, like: View) -> View | None:
    """An array with a value for each channel of each head of `like`, as [H, D]."""
    view, (heads, head_dim) = args.optional(name, [dtype]), like.shape[-2:]
    return view and _split_heads(check_shape(view, (heads * head_dim,), f"for {heads} heads of {head_dim}"), head_dim)


def check_projections(
    args: Arguments, qkv: View, dtype: Dtype, scale_name: str, rope: BlockRope[View] | None
) -> Projections[View]:
    scale = per_channel(args, scale_name, Dtype.fp32, qkv)
    if (scale is None) == (qkv.dtype is Dtype.int32):
        need = "it is for an int32 qkv" if scale else f"it needs {scale_name}"
        raise TypeError(f"{scale_name} was {'given' if scale else 'left out'} and qkv is {qkv.dtype}; {need}")
    if rope and 2 * rope.pairs % HEAD_VEC_CHANNELS:
        raise ValueError(
            f"{rope.cos.name} rotates {2 * rope.pairs} channels; it needs a multiple of {HEAD_VEC_CHANNELS}"
        )
    return Projections(with_token_axis(qkv), scale, per_channel(args, "qkv_bias", dtype, qkv), rope)


def check_cache_attention(
    args: Arguments, q: View, out: View, arrays: dict[str, Any], **keywords: Any
) -> Attention[View]:
    """The attention over the cache. `arrays` are those of `paged_attention` but q and `out`, under its names."""
    given = {name: array for name, array in arrays.items() if array is not None}
    inner = Arguments(given | {"q": q, "out": _split_heads(out, q.shape[-1])}, args.chip, args.results)
    attention = check_paged_attention(inner, **keywords)
    k, v = check_writable(attention.k.values), check_writable(attention.v.values)
    if v.shape[3] != k.shape[3]:
        raise ValueError(f"{v.name} has a head size of {v.shape[3]}; it needs that of {k.name}, {k.shape[3]}")
    args.disjoint.append(disjoint_sides(k, v))
    return attention


def check_prefix(
    args: Arguments, names: tuple[str, str], attention: Attention[View], layout: object
) -> tuple[View, View] | None:
    """Keys and values as [1 or B, C, Hk, D]."""
    if not any(name in args.given for name in names):
        return None
    form = "[B, C, Hk, D]" if layout == "NHD" else "[B, Hk, C, D]"
    k, v = (args.array(name, [attention.q.values.dtype], form) for name in names)
    count, length, *heads = as_nhd(k, layout).shape
    batch, cache = attention.batch, attention.k.values
    if count not in (1, batch.sequences) or tuple(heads) != cache.shape[2:]:
        raise ValueError(
            f"{k.name} has the shape {list(k.shape)}; it needs {form} with a B of 1 or {batch.sequences}, "
            f"and the {cache.shape[2]} heads of {cache.shape[3]} that {cache.name} has"
        )
    if length > batch.max_slots or batch.q_rows + batch.sequences * length > MAX_LENGTH:
        most = min(batch.max_slots, (MAX_LENGTH - batch.q_rows) // max(batch.sequences, 1))
        raise ValueError(f"{k.name} has {length} tokens; a sequence has room for only {most}")
    return as_nhd(k, layout), as_nhd(check_shape(v, k.shape, f"to match {k.name}"), layout)


def check_bias(args: Arguments, name: str, attention: Attention[View]) -> tuple[View | None, list[Limit]]:
    """An additive mask as [B, Hq, tokens, keys], and how far it reaches. An axis of 1 reaches everywhere."""
    bias = args.optional(name, FLOATS)
    if bias is None:
        return None, []
    tokens, keys = (MAX_LENGTH if size == 1 else size for size in (1, 1, *bias.shape)[-2:])
    batch = attention.batch
    rows = batch.q_rows if tokens == MAX_LENGTH else tokens
    shape = (batch.sequences, attention.out.shape[2], rows if batch.cu_seqlens_q else batch.q_len)
    return check_broadcast(bias, (*shape, 1 if keys == MAX_LENGTH else keys)), [Limit(name, tokens, keys)]


def table_limit(attention: Attention[View]) -> Limit:
    assert attention.block_table
    return Limit(f"a row of {attention.block_table.name}", length=attention.batch.max_slots)


def rope_limits(rope: BlockRope[View] | None, prefix: tuple[View, View] | None) -> list[Limit]:
    return [Limit(rope.cos.name, length=rope.cos.shape[1] + (prefix[0].shape[1] if prefix else 0))] if rope else []


def check_block_indices(problem: BlockAttention[View], host: Host) -> None:
    batch, tokens, table = host(problem.attention.batch), host(problem.tokens), problem.attention.block_table
    assert table
    tokens.check("cu_seqlens_q")
    steps = find_steps(tokens.counts(), batch.seq_lens, host(problem.prompt_lens), problem.prefix_length)
    for step in steps:
        check_limits(step, problem.prompts if step.is_prompt else problem.continued)

    after = lengths_after(steps, batch.sequences)
    first_written = after.copy()
    first_written[[step.sequence for step in steps]] = [0 if step.is_prompt else step.before for step in steps]
    for touched in (new_keys_alone(batch, first_written, after), replace(batch, seq_lens=after)):
        check_pages(touched, host(table), table.name, *problem.attention.k.values.shape[:2])
