"""Random calls of paged_attention and attention, column masks included.

A family fixes what picks a kernel, and the seed chooses the rest. Its score `mods` are "none"; "computed" for
ALiBi, softcap and per-token scales; or "dense" for a bias or a mask on top of those.
"""

from dataclasses import replace

import numpy as np

from rtc_attn import ColumnMask, plan_decode
from tests.support.arrays import junk
from tests.support.column_masks import dense_without_causal, ranges_in_runs
from tests.support.decode_cases import Case, Inputs, sinks, slopes, trees
from tests.support.oracle import BF16, E4M3, FP8_TYPES, FP16, FP32, INT8
from tests.support.prefill_cases import UnpagedInputs

BLOCK_SIZES = (1, 2, 3, 8, 16, 16, 24, 32, 53, 64, 128, 256)
SHARED_SCALES = ("number", "one", "head", "sequence")
FORMAT_NAMES = {dtype: name for name, dtype in FP8_TYPES.items()}
# The bound on the error is twice a plain implementation's largest, so a case needs enough (token, head) pairs.
FEWEST_ROWS, FEWEST_LONG_ROWS = 48, 8
LONG = 800  # keys


def draw_batch(draw, tokens, heads, width, is_packed=False):
    """`lengths` and `q_len`: a few sequences, many short ones, a long one among short ones, or only long ones.

    Long ones get many splits. Alone, they are held to a bound that no short one has raised.
    """
    low, high = tokens
    style, reach = draw.pick(*["few"] * 6, "many", "mixed", "long"), 1 if width <= 256 else 0.4
    if style != "few":
        high = min(high, max(low, 24))
    q_len = draw.size(low, high)
    if style == "long":
        count = max(draw.between(1, 2), -(-FEWEST_LONG_ROWS // heads // q_len))
        lengths = tuple(LONG + draw.between(0, int(6000 * reach) // count) for _ in range(count))
        return {"lengths": lengths, "q_len": (q_len,) * count if is_packed else q_len}
    count = draw.between(20, 20 + 600 // max(heads, 12)) if style == "many" else draw.between(1, 4)
    longest = 70 if style == "many" else int(500 * reach)
    lengths = [draw.size(max(longest // 16, 2), longest) for _ in range(max(count, -(-FEWEST_ROWS // heads // q_len)))]
    q_lens = [q_len] * len(lengths)
    if style == "many" and high <= 8 and heads <= 12:  # more than a chip has SMs, which changes the partitioning
        lengths += [draw.size(0, longest if draw.chance(0.97) else 700) for _ in range(1 + 540 // max(heads, 4))]
        q_lens += [q_len] * (len(lengths) - len(q_lens))
    if style == "mixed":
        lengths[0] = int(draw.between(2000, 6000) * reach)
    for _ in range(draw.between(0, 3)):
        at = draw.between(0, len(lengths))
        lengths.insert(at, draw.pick(0, 1, q_len, draw.size(0, longest)))
        q_lens.insert(at, draw.pick(0, 1, 1, draw.between(0, min(high, 6)), draw.size(0, high)))
    return {"lengths": tuple(lengths), "q_len": tuple(q_lens) if is_packed else q_len}


def draw_output(draw):
    """`out_dtype` and `out_scale`, as options and arrays."""
    dtype = draw.pick(*[None] * 6, FP32, E4M3, INT8)
    options, arrays = {"out_dtype": dtype} if dtype else {}, {}
    if dtype in (E4M3, INT8) or draw.chance(0.1):
        scale = float(np.float32(draw.rng.uniform(0.06, 0.2)))  # which saturates nothing
        if draw.chance():
            options["out_scale"] = scale
        else:
            arrays["out_scale"] = lambda *_: np.array([scale], FP32)
    return options, arrays


def draw_visibility(draw):
    def side():
        return draw.pick(None, -1, draw.size(2, 300), draw.size(2, 300))

    return draw.some(0.3, causal=False, window=(side(), draw.pick(0, side()))) | draw.some(
        0.12, chunk=draw.size(8, 300)
    )


def draw_hints(draw):
    splits, longest = draw.pick(1, 2, 3, 7, 1000), draw.pick(1, 100, 5000, 10**9)
    return draw.some(0.17, batch_invariant=True, num_splits=splits, max_seqlen_k=longest)


def _bias(draw):
    dtype = draw.pick(BF16, FP16, FP32)

    def bias(rng, b, hq, sq, sk):
        values = rng.normal(size=(*draw.narrowed((b, hq, sq)), sk))
        return np.broadcast_to(np.where(rng.random(values.shape) < 0.2, -np.inf, values).astype(dtype), (b, hq, sq, sk))

    return bias


def _mask(draw):
    return lambda rng, b, hq, sq, sk: np.broadcast_to(
        rng.random((*draw.narrowed((b, hq, sq)), sk)) < 0.7, (b, hq, sq, sk)
    )


def with_keywords(draw, case, mod_args):
    """The case with keywords that all attention over a table takes, and with at least one of `mod_args`."""
    options, arrays = draw_output(draw)
    options |= draw_visibility(draw) if min(case.lengths) < LONG else {}
    options |= draw_hints(draw) | draw.some(0.2, scale=draw.pick(-0.07, 0.02, 0.1))
    arrays |= draw.some(0.25, sinks=sinks(draw.pick(BF16, FP32, E4M3)))
    changes = {"index_dtype": draw.index_dtype(), "q_magnitude": draw.pick(0.3, 1, 1, 2)}
    if draw.chance(0.25):
        changes["padding"] = tuple(draw.size(0, 140) for _ in case.lengths)
    if isinstance(case.q_len, tuple):
        options |= draw.some(0.3, max_seqlen_q=draw.pick(2, max(case.q_len), 1000))
        mod_args = [name for name in mod_args if name not in ("bias", "tree_mask")]

    chosen = [name for name in mod_args if draw.chance(0.3)] or [draw.pick(*mod_args)] if mod_args else []
    makers = {"alibi_slopes": slopes, "bias": _bias(draw), "mask": _mask(draw)}
    makers["tree_mask"] = draw.pick(trees, lambda *sizes: trees(*sizes)[0])
    arrays |= {name: makers[name] for name in chosen if name in makers}
    changes |= {name: "token" for name in chosen if name.endswith("_scales")}
    if "kv_scales" in chosen and options.get("out_dtype") == FP32:
        del options["out_dtype"]  # kernels round a token's scale with its weight, and the oracle's plain form does not
    if "softcap" in chosen:
        options["softcap"] = draw.pick(2.0, 5, 30.0)
    if "tree_mask" in chosen:
        options.pop("causal", None)
        changes["lengths"] = tuple(max(length, case.q_len or 1) for length in case.lengths)
    return replace(case, name=draw.name, options=case.options | options, arrays=case.arrays | arrays, **changes)


def _draw_case(draw, tokens, mod_args, gqa, is_packed=False, **fixed):
    kv_heads = draw.between(1, 3 if gqa < 16 else 2)
    case = Case("", heads=(kv_heads * gqa, kv_heads), layout=draw.pick("NHD", "HND"), **fixed)
    changes = draw_batch(draw, tokens, kv_heads * gqa, sum(case.dims), is_packed)
    if changes["q_len"] == 1 and draw.chance():
        changes["q_len"] = None
    if case.kv_dtype or draw.chance(0.15):
        changes["kv_scales"] = draw.pick(*SHARED_SCALES)
    if case.kv_dtype and case.dtype == BF16 and draw.chance(0.15):
        changes["dtype"] = INT8
    if changes.get("dtype", case.dtype).itemsize == 1 or draw.chance(0.15):
        changes["q_scales"] = draw.pick(*SHARED_SCALES)
    if case.kv_dtype in FORMAT_NAMES and draw.chance(0.2):
        changes["options"] = {"kv_format": FORMAT_NAMES[case.kv_dtype]}
    return with_keywords(draw, replace(case, **changes), mod_args)


def undo_broadcasts(keywords):
    """The dense keywords, with a size of 1 where their values repeat."""
    given = {name: keywords[name] for name in ("bias", "mask") if name in keywords}
    return {name: x[tuple(slice(None if stride else 1) for stride in x.strides)] for name, x in given.items()}


def run(backend, draw, inputs, **more):
    """With a new output, a given one or q itself, and with or without the LSE."""
    q, blank, form = inputs.args[0], inputs.blank_out(), draw.pick("new", "new", "given", "q")
    if form == "q" and not isinstance(q, tuple) and (q.shape, q.dtype) == (blank.shape, blank.dtype):
        inputs.args[0] = more["out"] = backend.put(q)
    elif form != "new":
        more["out"] = blank
    more = undo_broadcasts(inputs.keywords) | more | {"return_lse": draw.chance(0.8)}
    draw.note(out_is=form, **more)
    results = inputs.run(backend, **more)
    return results if more["return_lse"] else (results, None)


def _check_with_idle_rows(backend, draw, inputs, idle, **more):
    """Rows of NaN go into a packed q ahead of the rows `idle`, and must come out as zeros."""
    for name, x in (("q", inputs.args[0]), ("q_scale", inputs.keywords.get("q_scale"))):
        if np.ndim(x) == 3:
            more[name] = np.insert(x, idle, junk(x.shape[1:], x.dtype), axis=0)
    inputs.args[0], added = more.pop("q"), idle + np.arange(len(idle))
    out, lse = run(backend, draw, inputs, **more)
    assert not out[added].astype(FP32).any()
    assert lse is None or "sinks" in inputs.keywords or np.isneginf(lse[added]).all()
    inputs.check(*(x if x is None else np.delete(x, added, axis=0) for x in (out, lse)))


def _check_paged(backend, draw, case, is_planned=False):
    draw.note(case=case)
    inputs, more = Inputs(case), {}
    inputs.args[1:3] = backend.put(tuple(inputs.args[1:3]), "rows")
    if is_planned:
        sizes = dict(zip(("num_q_heads", "num_kv_heads", "head_dim", "v_dim"), (*case.heads, *case.dims), strict=True))
        sizes |= {name: backend.put(inputs.keywords.get(name)) for name in ("window", "chunk", "kv_starts")}
        lengths, q_len = backend.put(inputs.args[4]), 1 if inputs.is_packed else case.q_len or 1
        more["plan"] = plan_decode(lengths, kv_dtype=case.kv_dtype or case.dtype, q_len=q_len, **sizes)
    if inputs.is_packed and draw.chance(0.3):
        return _check_with_idle_rows(backend, draw, inputs, np.full(draw.size(1, 40), sum(case.q_len)), **more)
    inputs.check(*run(backend, draw, inputs, **more))


def _unpaged_inputs(draw, case):
    """Often with no room after the keys, so that their lengths can be left out."""
    is_full = draw.chance(0.4)
    if is_full and not isinstance(case.q_len, tuple):
        case = replace(case, lengths=(min(max(case.lengths), 600),) * len(case.lengths), padding=None)
    case = replace(case, q_len=case.q_len or 1)
    draw.note(case=case, is_full=is_full)
    inputs = UnpagedInputs(case, spare=0 if is_full else draw.between(0, 5))
    if is_full:
        del inputs.keywords["seq_lens_k"]
    return inputs


def _check_unpaged(backend, draw, case):
    inputs = _unpaged_inputs(draw, case)
    if inputs.is_packed and draw.chance(0.4):
        q_lens, spare = np.array(case.q_len, case.index_dtype), draw.rng.integers(0, 4, len(case.q_len))
        lengths = {"seq_lens_q": q_lens, "cu_seqlens_q": np.cumsum([0, *(q_lens + spare)])}
        return _check_with_idle_rows(backend, draw, inputs, np.cumsum(q_lens).repeat(spare), **lengths)
    inputs.check(*run(backend, draw, inputs))


def decode(backend, draw, tokens=(1, 2), gqa=4, mods="none", paged=True, **fixed):
    mod_args = [] if mods == "none" else ["alibi_slopes", "softcap", "kv_scales", "bias", "tree_mask"]
    is_packed = tokens[0] == 1 and paged and draw.chance(0.15)
    case = _draw_case(draw, tokens, mod_args + ["mask"] * (bool(mod_args) and not paged), gqa, is_packed, **fixed)
    if is_packed:  # the hint sends every sequence to decode, however many tokens it has
        case = replace(case, options=case.options | {"max_seqlen_q": 1, "batch_invariant": False})
    if draw.chance(0.1):
        case = replace(case, q_scales="token")
    return _check_paged(backend, draw, case, draw.chance(0.3)) if paged else _check_unpaged(backend, draw, case)


def _prefill_case(draw, mods, paged, **fixed):
    gqa = draw.pick(1, 1, 2, 3, 4, 4, 7, 8, 16)
    tokens = (32 // gqa + 1, min(400, 900 // gqa) // (3 if sum(fixed.get("dims", ())) > 400 else 1))
    mod_args = [] if mods == "none" else ["alibi_slopes", "softcap", "kv_scales", "q_scales"]
    case = _draw_case(draw, tokens, mod_args, gqa, block_size=draw.pick(*BLOCK_SIZES), **fixed)
    if mods == "dense":
        names = ["bias"] if paged else draw.pick(["bias"], ["mask"], ["bias", "mask"])
        case = replace(case, arrays=case.arrays | {name: (_bias if name == "bias" else _mask)(draw) for name in names})
    return case


def prefill(backend, draw, mods="none", **fixed):
    """One kernel serves both calls."""
    paged = draw.chance()
    (_check_paged if paged else _check_unpaged)(backend, draw, _prefill_case(draw, mods, paged, **fixed))


def packed(backend, draw, gqa=4, mods="none", paged=True, **fixed):
    mod_args = [] if mods == "none" else ["alibi_slopes", "softcap", "kv_scales"]
    case = _draw_case(draw, (5, 200), mod_args, gqa, is_packed=True, **fixed)
    (_check_paged if paged else _check_unpaged)(backend, draw, case)


def fp8_prefill(backend, draw, **fixed):
    """The bounds of FP8 are those of bf16 results and of scores with unit variance."""
    case = _prefill_case(draw, "none", False, dtype=E4M3, kv_dtype=E4M3, **fixed)
    inputs = _unpaged_inputs(draw, replace(case, q_magnitude=1))
    for name in ("out_dtype", "out_scale", "scale"):
        inputs.keywords.pop(name, None)
    inputs.check_fp8(*inputs.run(backend))


def masked(backend, draw, mods="none", **fixed):
    inputs = _unpaged_inputs(draw, _prefill_case(draw, mods, True, **fixed))
    case, keys, causal = inputs.case, inputs.args[1].shape[1], draw.chance()
    shape = (draw.pick(1, len(case.lengths)), draw.pick(1, *case.heads), keys, draw.pick(1, 2, 4))
    ranges = ranges_in_runs(draw.rng, shape, case.q_len, draw.pick(1, 1, 20, 170)).astype(draw.index_dtype())
    blocks = None
    if draw.chance(0.3):
        blocks = draw.rng.random((*shape[:2], -(-case.q_len // 128), -(-keys // 128))) < 0.7
        blocks = blocks.astype(draw.pick(bool, np.int32, np.int64))
    draw.note(ranges=ranges, causal=causal, blocks=blocks)
    place = draw.pick(backend.put, backend.put, lambda on_host: on_host)
    results = run(backend, draw, inputs, mask=ColumnMask(place(ranges), causal, place(blocks)))

    visible = dense_without_causal(ranges, causal, case.q_len, blocks).repeat(case.heads[0] // shape[1], axis=1)
    inputs.keywords["mask"] = np.broadcast_to(visible, (len(case.lengths), *visible.shape[1:]))
    inputs.keywords["causal"] |= causal
    inputs.check(*results)
