"""The checks of Paddle's `block_multihead_attention`."""

from dataclasses import replace

from rtc_attn.core.arguments import (
    Arguments,
    check_broadcast,
    check_flag,
    check_integer,
    check_number,
    check_shape,
    check_writable,
)
from rtc_attn.core.dtypes import INDICES, Dtype
from rtc_attn.core.views import View
from rtc_attn.ops.block_attention.api import BLOCK_ATTENTION
from rtc_attn.ops.block_attention.checks import (
    check_bias,
    check_cache_attention,
    check_prefix,
    check_projections,
    check_qkv,
    per_channel,
    rope_limits,
    table_limit,
)
from rtc_attn.ops.block_attention.problem import (
    BlockAttention,
    BlockRope,
    FoundScales,
    Limit,
    OutputStage,
    Phase,
    PromptsApart,
    Rounding,
)
from rtc_attn.ops.kv_cache.layout import check_caches

QUANT_SCALES = ("cache_k_quant_scales", "cache_v_quant_scales")
DEQUANT_SCALES = ("cache_k_dequant_scales", "cache_v_dequant_scales")
LARGEST_BYTE = 127.0
_OUT_DTYPES = {127.0: Dtype.int8, 448.0: Dtype.fp8_e4m3}  # by quant_max_bound


def _check(
    args: Arguments,
    *,
    may_prefill: bool,
    block_size: object,
    use_neox_style: object,
    use_dynamic_cachekv_quant: object,
    quant_round_type: object,
    quant_max_bound: object,
    quant_min_bound: object,
    out_scale: object,
    compute_dtype: object,
    rope_theta: object,
) -> BlockAttention[View]:
    cache, kv_format = _check_caches(args, block_size)
    qkv, q = check_qkv(args, cache, None if compute_dtype == "default" else compute_dtype, "[T, W]")
    decoded = _lengths(args, "seq_lens_decoder")
    prompt_lens = check_shape(_lengths(args, "seq_lens_encoder"), decoded.shape, "to match seq_lens_decoder")
    is_dynamic = check_flag("use_dynamic_cachekv_quant", use_dynamic_cachekv_quant) and kv_format is not None
    scales = _check_scales(args, cache, decoded.size, is_dynamic)
    rounding = _check_rounding(quant_round_type, quant_min_bound, quant_max_bound)
    stage, out_dtype = _check_stage(args, qkv, q, check_number("out_scale", out_scale), rounding)

    arrays = {"k_cache": args.given["key_cache"], "v_cache": args.given["value_cache"], "seq_lens": decoded}
    arrays |= {"block_table": args.array("block_tables", INDICES), "cu_seqlens_q": _lengths(args, "cu_seqlens_q")}
    arrays |= dict(zip(("k_scale", "v_scale"), scales[2:], strict=False))
    out = args.result("out", out_dtype, (q.shape[0], q.shape[1] * q.shape[2]))
    unscaled = {"out_scale": 1.0}  # the output stage applies Paddle's
    attention = check_cache_attention(args, q, out, arrays | unscaled, layout="HND", kv_format=kv_format)
    prefix = check_prefix(args, ("pre_key_cache", "pre_value_cache"), attention, "HND")
    rope = _check_rope(args, q, decoded.size, check_flag("use_neox_style", use_neox_style), rope_theta)
    mask, mask_limits = check_bias(args, "mask", attention)
    tgt_mask, tgt_mask_limits = check_bias(args, "tgt_mask", attention)

    table, of_rope = table_limit(attention), rope_limits(rope, prefix)
    # The decode kernel is right for prompts too, unless they are apart: those need launches of their own.
    is_apart = bool(kv_format or mask or tgt_mask)
    no_prompts = [Limit("a max_enc_len_this_time of 0", tokens=0)] if is_apart and not may_prefill else []
    low, high = (-LARGEST_BYTE, LARGEST_BYTE) if kv_format else (Rounding.low, Rounding.high)
    static = Rounding(rounding.ties_away, max(rounding.low, low), min(rounding.high, high))
    prompts = Phase(
        Rounding(True, low, high) if is_dynamic else static if kv_format else Rounding(),
        (table, *no_prompts, *of_rope, *mask_limits),
    )
    decodes = Phase(
        Rounding(False, low, high),
        (table, Limit("decoding", tokens=1), *([] if rope and rope.theta else of_rope), *tgt_mask_limits),
    )

    projections = check_projections(args, qkv, q.dtype, "qkv_out_scale", rope)
    if qkv.dtype is not Dtype.int32 and (projections.bias or rope):
        projections = replace(projections, qkv=_check_updatable(args, projections.qkv), is_updated=True)
    hints = replace(attention.hints, max_seqlen_q=int(is_apart or not may_prefill))
    return BlockAttention(
        projections=projections,
        attention=replace(attention, bias=tgt_mask, hints=hints),
        prefix=prefix,
        prompts=prompts,
        continued=decodes,
        finds_scales=FoundScales.per_prompt if is_dynamic else FoundScales.none,
        stage=stage,
        prompt_lens=prompt_lens,
        quant_scales=(scales[0], scales[1]) if scales else None,
        apart=PromptsApart(mask) if is_apart else None,
    )


def _lengths(args: Arguments, name: str) -> View:
    """[N] or [N, 1] as [N]."""
    view = args.array(name, INDICES, "[N]", "[N, 1]")
    if view.ndim == 2:
        check_shape(view, (view.shape[0], 1))
    return view.relaid(view.shape[:1], view.strides[:1])


def _check_caches(args: Arguments, block_size: object) -> tuple[View, Dtype | None]:
    """The keys as [pages, block_size, Hk, D], and what their bytes mean."""
    dtypes = (*args.floats, Dtype.uint8)
    k, v = (args.array(name, dtypes, "[pages, Hk, block_size, D]") for name in ("key_cache", "value_cache"))
    if v.dtype is not k.dtype:
        raise TypeError(f"value_cache has the dtype {v.dtype}; it needs that of key_cache, {k.dtype}")
    if check_integer("block_size", block_size, 1) != k.shape[2]:
        raise ValueError(f"block_size is {block_size}; it needs to be the third size of key_cache, {k.shape[2]}")
    kv_format = Dtype.uint8_offset if k.dtype is Dtype.uint8 else None
    return check_caches(Arguments({"k_cache": k, "v_cache": v}, args.chip), "HND", kv_format)[0], kv_format


def _check_scales(args: Arguments, cache: View, sequences: int, is_dynamic: bool) -> list[View]:
    """All four as [B, Hk], or none."""
    names, shape = (*QUANT_SCALES, *DEQUANT_SCALES), (sequences, cache.shape[2])
    if cache.dtype is not Dtype.uint8_offset:
        if QUANT_SCALES[0] in args.given:
            raise TypeError(f"{QUANT_SCALES[0]} was given and key_cache is {cache.dtype}; it needs a uint8 cache")
        return []
    scales = [args.array(name, [Dtype.fp32]) for name in names]
    if is_dynamic:
        return [check_writable(check_shape(scale, shape, "for use_dynamic_cachekv_quant")) for scale in scales]
    return [check_broadcast(check_shape(scale, shape[1:], "for static quantisation"), shape) for scale in scales]


def _check_rounding(round_type: object, least: object, most: object) -> Rounding:
    if check_integer("quant_round_type", round_type, 0) > 1:
        raise ValueError(f"quant_round_type is {round_type}; it needs 0 for ties to even, or 1 for away from zero")
    low, high = check_number("quant_min_bound", least), check_number("quant_max_bound", most)
    if low > high:
        raise ValueError(f"quant_min_bound is {low}; it needs to be at most quant_max_bound, {high}")
    return Rounding(round_type == 1, low, high)


def _check_stage(
    args: Arguments, qkv: View, q: View, out_scale: float, rounding: Rounding
) -> tuple[OutputStage[View] | None, Dtype]:
    if out_scale <= 0:
        return None, q.dtype
    dtype = Dtype.int8 if qkv.dtype is Dtype.int32 else _OUT_DTYPES.get(rounding.high)
    if dtype is None:
        raise ValueError(f"quant_max_bound is {rounding.high}; with out_scale it needs 127 for int8 or 448 for e4m3")
    shift, smooth = (per_channel(args, name, q.dtype, q) for name in ("out_shift", "out_smooth"))
    if not (shift and smooth):
        shift = smooth = None
    scale = check_number("quant_max_bound * out_scale", rounding.high * out_scale)
    ties_away = rounding.ties_away and dtype is Dtype.int8
    return OutputStage(shift, smooth, scale, False, replace(rounding, ties_away=ties_away)), dtype


def _check_rope(args: Arguments, q: View, sequences: int, is_neox: bool, theta: object) -> BlockRope[View] | None:
    table = args.optional("rope_emb", [Dtype.fp32], "[2, 1 or B, positions, 1, columns]")
    if table is None:
        return None
    pairs, rows = q.shape[-1] // 2, 1 if table.shape[1] == 1 else sequences
    check_shape(table, (2, rows, table.shape[2], 1, 2 * pairs if is_neox else pairs), f"for use_neox_style={is_neox}")
    cos, sin = (table.transposed(0, 3, 1, 2, 4).layer(index).layer(0) for index in range(2))
    if is_neox:
        return BlockRope(cos, sin, pairs, False, second_column=pairs)
    base = check_number("rope_theta", theta)
    if base < 1:
        raise ValueError(f"rope_theta is {base}; it needs to be at least 1")
    return BlockRope(cos, sin, pairs, True, theta=base)


def _check_updatable(args: Arguments, qkv: View) -> View:
    if args.chip and not qkv.has_vector_rows:
        raise ValueError(
            f"qkv starts {qkv.misalignment} bytes past a multiple of 16 and has byte strides {qkv.strides[::3]}; it is "
            "updated in place, so it needs dense rows that start at multiples of 16 bytes"
        )
    return check_writable(qkv)


BLOCK_MULTIHEAD_ATTENTION = BLOCK_ATTENTION.with_check(
    _check,
    writes=("qkv", "key_cache", "value_cache"),
    index_lists=("seq_lens_encoder", "seq_lens_decoder", "cu_seqlens_q", "block_tables"),
)
