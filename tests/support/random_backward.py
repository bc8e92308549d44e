"""Random calls of the backward pass."""

from tests.support.backward_cases import Case, Inputs
from tests.support.oracle import BF16, FP32


def backward(backend, draw, *, dims=(64, 64), dtype=BF16, mods=False, dropout=False):
    count, kv_heads, longest = draw.size(1, 4), draw.size(1, 2), 300 if sum(dims) <= 256 else 150
    lengths = tuple((draw.size(0, longest), draw.size(0, longest)) for _ in range(count))
    if draw.chance(0.3):
        lengths = (lengths[0],) * count
    options = {"causal": draw.chance(), "deterministic": draw.chance(0.3)}
    if draw.chance(0.3):
        options["window"] = draw.pick(None, draw.size(0, 200)), draw.pick(None, draw.size(0, 200))
    options |= draw.some(0.2, chunk=draw.size(1, 200), scale=draw.pick(0.05, -0.1, 0.3))
    if dropout:
        options |= {"dropout": draw.pick(0.1, 0.5), "seed": draw.between(0, 2**62)}
    is_packed, has_scores = draw.chance(0.3), min(map(max, zip(*lengths, strict=True))) > 1
    rules = {}
    if has_scores and not is_packed and draw.chance(0.3):
        rules["mask"] = draw.pick("four", "blocks")
    if mods:
        options["softcap"], rules["has_alibi"] = draw.pick(2.0, 30.0), draw.chance()
        if has_scores and not is_packed:
            rules |= draw.some(0.6, bias=draw.pick("bhqk", "hqk", "bqk", "qk", "bk", "hk", "bhq", "q"))
            rules |= draw.some(0.3, mask="dense")
    case = Case(
        draw.name,
        lengths=lengths,
        heads=(kv_heads * draw.pick(1, 2, 3, 4), kv_heads),
        dims=dims,
        dtype=dtype,
        is_packed=is_packed,
        padding=tuple(draw.size(0, 150) for _ in lengths) if draw.chance(0.2) else None,
        has_d_lse=draw.chance(),
        sinks=draw.pick(None, None, FP32),
        options=options,
        **rules,
    )
    draw.note(case=repr(case))
    Inputs(case).run_and_check(backend)
