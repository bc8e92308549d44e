"""Random layers for block_attention, each served for a few steps. A family fixes what picks the attention kernels."""

from tests.support.block_cases import Layer
from tests.support.decode_cases import sinks, slopes
from tests.support.oracle import BF16, E4M3, FP16, FP32, INT8
from tests.support.random_attention import draw_hints, draw_visibility
from tests.support.rounding import real, steps_apart, to_bytes, to_half

STEPS, LONGEST_STEP, LONGEST_PREFIX = 3, 40, 20


def _draw_options(draw, heads, head_dim, kv_dtype, mods):
    options = {"layout": draw.pick("NHD", "HND"), "table_dtype": draw.pick(FP32, FP32, BF16, FP16)}
    options |= {"rotary": 16 * draw.between(1, head_dim // 16)} | draw_visibility(draw) | draw_hints(draw)
    options |= draw.some(0.3, interleaved=True, int32=True, prefix=draw.size(1, LONGEST_PREFIX), scale=0.1)
    options |= draw.some(0.2, sinks=sinks(FP32)(draw.rng, 0, heads, 0, 0))
    if kv_dtype:
        options |= draw.some(0.5, dynamic=True, rounding="half_away")
    if mods != "none":
        options |= draw.pick({"softcap": 3.0}, {"alibi_slopes": slopes(draw.rng, 0, heads, 0, 0)})
    return options


def _check_output_stage(draw, layer, twin, counts, keywords):
    """The twin has had the same history, and takes this step with no output stage."""
    qkv, out_dtype = layer.draw(sum(counts)), draw.pick(layer.dtype, INT8, E4M3)
    shift, smooth = draw.normal((2, layer.heads * layer.head_dim), layer.dtype)
    stage = draw.some(0.7, out_shift=shift, out_smooth=smooth) | {"out_dtype": out_dtype, "out_scale": 1 / 32}
    draw.note(**stage)
    out, exact = layer.call(qkv, counts, **keywords, **stage), real(twin.step(counts, qkv, **keywords))
    exact = to_half(exact + real(shift), layer.dtype) if "out_shift" in stage else exact
    exact = 32 * (to_half(exact * real(smooth), layer.dtype) if "out_smooth" in stage else exact)
    ties_away = layer.options.get("rounding") == "half_away"
    exact = exact.astype(out_dtype) if out_dtype.itemsize > 1 else to_bytes(exact, out_dtype, ties_away)
    assert steps_apart(out, exact) == 0


def block(backend, draw, gqa=4, head_dim=64, block_size=16, dtype=BF16, kv_dtype=None, mods="none"):
    kv_heads, sequences, has_stage = draw.between(1, 3), draw.between(4, 7), draw.chance(0.3)
    sizes = (gqa * kv_heads, kv_heads, head_dim, block_size, -(-(STEPS * LONGEST_STEP + LONGEST_PREFIX) // block_size))
    options = _draw_options(draw, gqa * kv_heads, head_dim, kv_dtype, mods) | {"seed": draw.between(0, 2**31)}
    draw.note(sequences=sequences, sizes=sizes, **options)
    layers = [
        Layer(backend, sequences, dtype=dtype, kv_dtype=kv_dtype, sizes=sizes, **options) for _ in range(1 + has_stage)
    ]
    for layer in layers:
        layer.caches = [backend.put(backend.get(cache), "rows") for cache in layer.caches]

    for step in range(STEPS):
        counts, keywords = (1,) * sequences, {"cu_seqlens_q": None}
        if step == 0 or draw.chance():
            counts = (draw.size(8, LONGEST_STEP), *(draw.size(0, LONGEST_STEP) for _ in range(sequences - 1)))
            counts, keywords = tuple(draw.rng.permutation(counts).tolist()), {}
        draw.note(counts=counts, **keywords)
        if has_stage and step == STEPS - 1:
            _check_output_stage(draw, *layers, counts, keywords)
        else:
            qkv = layers[0].draw(sum(counts))
            for layer in layers:
                layer.step(counts, qkv, **keywords)
