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


def _draw_forms(dice, **fixed):
    """The pages, scales and pairs of a case, none of which changes its kernel."""
    case = Case(dice.name, block_size=dice.pick(*BLOCK_SIZES), head_axis=dice.chance(), **fixed)
    changes = {"filler": dice.pick(NAN_BYTE, LARGE_BYTE), "index_dtype": dice.index_dtype()}
    is_quantised = case.kv_dtype and not case.packed
    if is_quantised or dice.chance(0.2):
        by_channel = not case.packed and case.dtype != FP16  # q times such a scale may leave fp16's normal range
        changes["kv_scales"] = dice.pick(*SHARED_SCALES, *["channel"] * by_channel)
    if dice.chance(0.2):
        changes["q_scales"] = dice.pick(*SHARED_SCALES, "token", "channel")
    if case.dims[1] and dice.chance(0.4):
        changes["dtype"] = halves(case.dtype)
    if case.dims[1] and not case.packed and dice.chance(0.4):
        changes["kv_dtype"] = halves(case.kv_dtype or case.dtype)
    return replace(case, **changes)


def _check(backend, dice, case):
    dice.note(case=case)
    inputs = inputs_of(case)
    inputs.args[1] = backend.put(inputs.args[1], "pages" if case.packed == "flashmla_584" else "rows")
    inputs.check(*run(backend, dice, inputs))


def dense(backend, dice, rows=(1, 128), rules="plain", **fixed):
    """`rows` bounds the (token, head) pairs that read the same keys."""
    low, high = rows
    gqa = dice.pick(dice.size(1, high), dice.size(1, high // 4), dice.pick(16, high))
    kv_heads = 2 if gqa <= 32 and fixed.get("packed") != "flashmla_584" and dice.chance(0.2) else 1
    tokens = -(-low // gqa), max(-(-low // gqa), min(high // gqa, 20))
    is_packed = high > 16 and dice.chance(0.25)
    batch = draw_batch(dice, tokens, 2 * gqa * kv_heads, 576, is_packed)
    if batch["q_len"] == 1 and dice.chance():
        batch["q_len"] = None
    case = _draw_forms(dice, heads=(gqa * kv_heads, kv_heads), **batch, **fixed)
    extras = [] if rules == "plain" else ["alibi_slopes", "softcap", "bias", "tree_mask", "kv_scales"]
    _check(backend, dice, with_keywords(dice, case, extras))


def sparse(backend, dice, heads=(1, 128), rules="plain", **fixed):
    count, by_position = dice.pick(dice.size(*heads), heads[1] // 2 + heads[0] // 2), dice.chance()
    sequences = dice.between(1, 3) + 24 // count
    q_lens = (1, *(dice.between(0, 2) for _ in range(sequences))) if dice.chance() else None
    lengths = (dice.size(30, 300), *(dice.size(0, 300) for _ in range(sequences)))
    topk = dice.size(8, 200)
    if count * sequences < 128 and dice.chance(0.3):
        topk, lengths = dice.size(600, 2048), (dice.between(200, 400),) * len(lengths)
    case = _draw_forms(
        dice, heads=(count, 1), lengths=lengths, q_len=q_lens, topk=topk, by_position=by_position, **fixed
    )
    if q_lens and not by_position:  # each token is then a sequence
        case = replace(case, **{name: "one" for name in ("q_scales", "kv_scales") if getattr(case, name) == "sequence"})

    options, arrays = draw_output(dice)
    options |= {name: value for name, value in draw_hints(dice).items() if name != "max_seqlen_k"}
    arrays |= dice.some(0.3, sinks=sinks(dice.pick(BF16, FP32)))
    if rules != "plain":
        options["softcap"] = dice.pick(2.0, 30.0)
    if dice.chance(0.4):
        others = (dice.between(-3, topk + 3) for _ in range(sum(q_lens or [1] * len(lengths)) - 1))
        case = replace(case, topk_lens=(topk, *others))
    _check(backend, dice, replace(case, options=options, arrays=arrays, unused=dice.pick(0, 0.2, 0.6)))


def prolog(backend, dice, mode=0, tokens=(1, 16), nope_dim=64, rope_dim=64):
    """`mode` is an index of WEIGHT_MODES."""
    cache_mode, count = dice.pick(*CACHE_MODES[mode][: 3 if rope_dim == 64 else 2]), dice.size(*tokens)
    sizes = {"hidden": 64 * dice.size(1, 20), "q_rank": 64 * dice.size(1, 12), "heads": dice.between(1, 5)}
    sizes["latent_dim"] = 512 if cache_mode == 3 else 64 * dice.between(1, 8)
    dice.note(tokens=count, cache_mode=cache_mode, **sizes)
    a = prolog_cases.draw(mode, count, nope_dim=nope_dim, rope_dim=rope_dim, rng=dice.rng, **sizes)
    cache = Cache.of(a, cache_mode)
    cache.options |= dice.some(0.25, q_dtype=dice.pick(INT8, E4M3))
    slots = np.where(dice.rng.random(count) < 0.1, -1, dice.rng.permutation(cache.slots)).astype(dice.index_dtype())

    batch = dice.pick(*(n for n in range(1, count + 1) if count % n == 0))
    leading = dice.pick((count,), (batch, count // batch))
    dice.note(leading=leading, **cache.options)
    given = a | {name: a[name].reshape(*leading, -1) for name in PER_TOKEN if a[name] is not None}
    given |= {name: backend.put(a[name], "weights") for name in ("w_dq", "w_dkv", "w_uq", "w_uk")}
    cache.arrays, cache.slots = backend.put(cache.arrays, "rows" if cache_mode == 3 else None), slots.reshape(leading)
    q, *rest = cache.run(backend, given)

    flat = [x if x is None else x.reshape(count, *x.shape[len(leading) :]) for x in (*q, *rest)]
    exact, cache.slots = prolog_cases.Exact(a), slots
    prolog_cases.assert_queries(exact, flat[:2], *flat[2:])
    cache.assert_holds(exact)
