"""Random calls of mla_attention, sparse_mla_attention and mla_prolog. A family fixes what picks a kernel."""

from dataclasses import replace

import numpy as np

from tests.support import prolog_cases
from tests.support.decode_cases import sinks
from tests.support.mla_cases import LARGE_BYTE, NAN_BYTE, Case, halves, inputs_of
from tests.support.oracle import BF16, E4M3, FP16, FP32, INT8
from tests.support.prolog_cases import CACHE_MODES, PER_TOKEN, Cache
from tests.support.random_attention import (
    BLOCK_SIZES,
    SHARED_SCALES,
    draw_batch,
    draw_hints,
    draw_output,
    run,
    with_keywords,
)


def _draw_forms(draw, **fixed):
    """The pages, scales and pairs of a case, none of which changes its kernel."""
    case = Case(draw.name, block_size=draw.pick(*BLOCK_SIZES), head_axis=draw.chance(), **fixed)
    changes = {"filler": draw.pick(NAN_BYTE, LARGE_BYTE), "index_dtype": draw.index_dtype()}
    is_quantised = case.kv_dtype and not case.packed
    if is_quantised or draw.chance(0.2):
        by_channel = not case.packed and case.dtype != FP16  # q times such a scale may leave fp16's normal range
        changes["kv_scales"] = draw.pick(*SHARED_SCALES, *["channel"] * by_channel)
    if draw.chance(0.2):
        changes["q_scales"] = draw.pick(*SHARED_SCALES, "token", "channel")
    if case.dims[1] and draw.chance(0.4):
        changes["dtype"] = halves(case.dtype)
    if case.dims[1] and not case.packed and draw.chance(0.4):
        changes["kv_dtype"] = halves(case.kv_dtype or case.dtype)
    return replace(case, **changes)


def _check(backend, draw, case):
    draw.note(case=case)
    inputs = inputs_of(case)
    inputs.args[1] = backend.put(inputs.args[1], "pages" if case.packed == "flashmla_584" else "rows")
    inputs.check(*run(backend, draw, inputs))


def dense(backend, draw, rows=(1, 128), mods="none", **fixed):
    """`rows` bounds the (token, head) pairs that read the same keys."""
    low, high = rows
    gqa = draw.pick(draw.size(1, high), draw.size(1, high // 4), draw.pick(16, high))
    kv_heads = 2 if gqa <= 32 and fixed.get("packed") != "flashmla_584" and draw.chance(0.2) else 1
    tokens = -(-low // gqa), max(-(-low // gqa), min(high // gqa, 20))
    is_packed = high > 16 and draw.chance(0.25)
    batch = draw_batch(draw, tokens, 2 * gqa * kv_heads, 576, is_packed)
    if batch["q_len"] == 1 and draw.chance():
        batch["q_len"] = None
    case = _draw_forms(draw, heads=(gqa * kv_heads, kv_heads), **batch, **fixed)
    mod_args = [] if mods == "none" else ["alibi_slopes", "softcap", "bias", "tree_mask", "kv_scales"]
    _check(backend, draw, with_keywords(draw, case, mod_args))


def sparse(backend, draw, heads=(1, 128), mods="none", **fixed):
    count, by_position = draw.pick(draw.size(*heads), heads[1] // 2 + heads[0] // 2), draw.chance()
    sequences = draw.between(1, 3) + 24 // count
    q_lens = (1, *(draw.between(0, 2) for _ in range(sequences))) if draw.chance() else None
    lengths = (draw.size(30, 300), *(draw.size(0, 300) for _ in range(sequences)))
    topk = draw.size(8, 200)
    if count * sequences < 128 and draw.chance(0.3):
        topk, lengths = draw.size(600, 2048), (draw.between(200, 400),) * len(lengths)
    case = _draw_forms(
        draw, heads=(count, 1), lengths=lengths, q_len=q_lens, topk=topk, by_position=by_position, **fixed
    )
    if q_lens and not by_position:  # each token is then a sequence
        case = replace(case, **{name: "one" for name in ("q_scales", "kv_scales") if getattr(case, name) == "sequence"})

    options, arrays = draw_output(draw)
    options |= {name: value for name, value in draw_hints(draw).items() if name != "max_seqlen_k"}
    arrays |= draw.some(0.3, sinks=sinks(draw.pick(BF16, FP32)))
    if mods != "none":
        options["softcap"] = draw.pick(2.0, 30.0)
    if draw.chance(0.4):
        others = (draw.between(-3, topk + 3) for _ in range(sum(q_lens or [1] * len(lengths)) - 1))
        case = replace(case, topk_lens=(topk, *others))
    _check(backend, draw, replace(case, options=options, arrays=arrays, unused=draw.pick(0, 0.2, 0.6)))


def prolog(backend, draw, mode=0, tokens=(1, 16), nope_dim=64, rope_dim=64):
    """`mode` is an index of WEIGHT_MODES."""
    cache_mode, count = draw.pick(*CACHE_MODES[mode][: 3 if rope_dim == 64 else 2]), draw.size(*tokens)
    sizes = {"hidden": 64 * draw.size(1, 20), "q_rank": 64 * draw.size(1, 12), "heads": draw.between(1, 5)}
    sizes["latent_dim"] = 512 if cache_mode == 3 else 64 * draw.between(1, 8)
    draw.note(tokens=count, cache_mode=cache_mode, **sizes)
    a = prolog_cases.draw(mode, count, nope_dim=nope_dim, rope_dim=rope_dim, rng=draw.rng, **sizes)
    cache = Cache.of(a, cache_mode)
    cache.options |= draw.some(0.25, q_dtype=draw.pick(INT8, E4M3))
    slots = np.where(draw.rng.random(count) < 0.1, -1, draw.rng.permutation(cache.slots)).astype(draw.index_dtype())

    batch = draw.pick(*(n for n in range(1, count + 1) if count % n == 0))
    leading = draw.pick((count,), (batch, count // batch))
    draw.note(leading=leading, **cache.options)
    given = a | {name: a[name].reshape(*leading, -1) for name in PER_TOKEN if a[name] is not None}
    given |= {name: backend.put(a[name], "weights") for name in ("w_dq", "w_dkv", "w_uq", "w_uk")}
    cache.arrays, cache.slots = backend.put(cache.arrays, "rows" if cache_mode == 3 else None), slots.reshape(leading)
    q, *rest = cache.run(backend, given)

    flat = [x if x is None else x.reshape(count, *x.shape[len(leading) :]) for x in (*q, *rest)]
    exact, cache.slots = prolog_cases.Exact(a), slots
    prolog_cases.assert_queries(exact, flat[:2], *flat[2:])
    cache.assert_holds(exact)
