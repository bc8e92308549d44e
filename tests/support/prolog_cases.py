"""Random layers for mla_prolog, and what they should give. The float64 oracle shares no code with the package."""

from dataclasses import dataclass, field

import numpy as np

from rtc_attn import mla_prolog
from tests.support.arrays import filled
from tests.support.oracle import BF16, E4M3, INT8, rounded

F32, F64 = np.float32, np.float64
LARGEST = {INT8: 127, E4M3: 448}
# By torch_npu's numbers: the type of x and the down weights, that of w_uq, and whether the scales are exponents.
WEIGHT_MODES = [(BF16, BF16, False), (BF16, INT8, False), (INT8, INT8, False), (E4M3, E4M3, True), (E4M3, E4M3, False)]
CACHE_MODES = [(0,), (0, 2, 3), (0, 1, 3), (0, 1, 3), (0, 1, 3)]
MODES = [(weights, cache) for weights, caches in enumerate(CACHE_MODES) for cache in caches]
PER_TOKEN = ("x", "x_scale", "cos", "sin")
BLOCK_SIZE = 7
BF16_STEP = 2.0**-8  # the most that rounding to bf16 changes a value, relative to it
SUM_ERROR = 2.0**-17  # of a row's largest value, for sums in fp32


def quantized(rows, dtype, has_exponents):
    """Stored rows and their scales: one for a row, or an exponent for every 32 values."""
    if dtype == BF16:
        return rows.astype(BF16), None
    if not has_exponents:
        top = np.abs(rows).max(-1, keepdims=True)
        scales = np.where(top > 0, top / LARGEST[dtype], 1)
        return rounded(rows / scales, dtype), scales.astype(F32)
    runs = rows.astype(BF16).astype(F64).reshape(*rows.shape[:-1], rows.shape[-1] // 32, 32)
    exponents = np.maximum(np.floor(np.log2(np.maximum(np.abs(runs).max(-1), 1e-300))) - 8, -127)
    return rounded(runs / 2 ** exponents[..., None], dtype).reshape(rows.shape), (exponents + 127).astype(np.uint8)


def real(rows, scales):
    if scales is not None and scales.dtype == np.uint8:
        scales = np.repeat(2 ** (scales.astype(F64) - 127), 32, axis=-1)
    return rows.astype(F64) * (1 if scales is None else scales)


def stored_weight(name, columns, dtype, has_exponents):
    """The arguments for a weight that is given as [out, in]."""
    values, scales = quantized(columns, dtype, has_exponents)
    return {name: values.T.copy(), f"{name}_scale": scales if scales is None or has_exponents else scales.T.copy()}


def draw(mode, tokens, hidden=128, q_rank=192, heads=3, nope_dim=64, latent_dim=512, rope_dim=64, rng=None):
    """The arguments of mla_prolog, but for the cache. No two rows, columns or runs have like scales."""
    rng, (down, up, has_exponents) = rng or np.random.default_rng([mode, tokens]), WEIGHT_MODES[mode]

    def uneven(count, width):
        spread = np.repeat(2 ** rng.uniform(-1.5, 1.5, (count, width // 32)), 32, axis=1)
        return rng.standard_normal((count, width), F32) * spread

    x, x_scale = quantized(uneven(tokens, hidden), down, has_exponents)
    return {
        "x": x,
        "x_scale": x_scale,
        **stored_weight("w_dq", uneven(q_rank, hidden) / hidden**0.5, down, has_exponents),
        **stored_weight("w_dkv", uneven(latent_dim + rope_dim, hidden) / hidden**0.5, down, has_exponents),
        **stored_weight("w_uq", uneven(heads * (nope_dim + rope_dim), q_rank) / q_rank**0.5, up, has_exponents),
        "w_uk": (rng.standard_normal((heads, nope_dim, latent_dim), F32) / nope_dim**0.5).astype(BF16),
        "q_gamma": rng.normal(1, 0.3, q_rank).astype(BF16),
        "kv_gamma": rng.normal(1, 0.3, latent_dim).astype(BF16),
        "cos": rng.uniform(-1, 1, (tokens, rope_dim)).astype(BF16),  # with unrelated halves
        "sin": rng.uniform(-1, 1, (tokens, rope_dim)).astype(BF16),
        "smooth": rng.uniform(0.5, 2, (1, q_rank)).astype(F32) if up != BF16 and not has_exponents else None,
        **{"q_eps": 0.1, "kv_eps": 0.3, "q_factor": 0.75, "kv_factor": 1.5},
    }


class Exact:
    """The contract's formulas on the arguments `a`, whose tokens have one axis."""

    def __init__(self, a):
        self.a, latent_dim = a, a["w_uk"].shape[2]
        x = real(a["x"], a["x_scale"])
        self.cq = self._norm(x @ self._weight("w_dq"), "q") * (1 if a["smooth"] is None else a["smooth"])
        kv = x @ self._weight("w_dkv")
        self.latent, self.rope = self._norm(kv[:, :latent_dim], "kv"), self._rotate(kv[:, latent_dim:])

    def _weight(self, name):
        scales = self.a[f"{name}_scale"]
        return real(self.a[name].T, scales if scales is None or scales.dtype == np.uint8 else scales.T).T

    def _norm(self, x, side):
        gamma, eps, factor = (self.a[f"{side}_{name}"] for name in ("gamma", "eps", "factor"))
        return factor * gamma.astype(F64) * x / np.sqrt((x**2).mean(-1, keepdims=True) + (eps or 1e-300))

    def _rotate(self, x):
        cos, sin, y, half = self.a["cos"].astype(F64), self.a["sin"].astype(F64), np.empty_like(x), x.shape[1] // 2
        for m in range(half):
            y[:, m] = x[:, 2 * m] * cos[:, m] - x[:, 2 * m + 1] * sin[:, m]
            y[:, m + half] = x[:, 2 * m + 1] * cos[:, m + half] + x[:, 2 * m] * sin[:, m + half]
        return y

    def stored_cq(self):
        scales = self.a["w_uq_scale"]
        return quantized(self.cq, self.a["w_uq"].dtype, scales is not None and scales.dtype == np.uint8)

    def queries(self, cq):
        """Both parts from a real cq, and how far rounding the nope part to bf16 can move each value of the first."""
        w_uk = self.a["w_uk"].astype(F64)
        heads, nope_dim, _ = w_uk.shape
        by_head = np.split(cq @ self._weight("w_uq"), heads, axis=1)
        latent = [head[:, :nope_dim] @ w for head, w in zip(by_head, w_uk, strict=True)]
        norms = [np.sqrt(head[:, :nope_dim] ** 2 @ w**2) for head, w in zip(by_head, w_uk, strict=True)]
        rope = [self._rotate(head[:, nope_dim:]) for head in by_head]
        # A rounding is uniform within BF16_STEP or less, so this is over 6 standard deviations of their sum.
        return np.stack(latent, 1), np.stack(rope, 1), 3.5 * BF16_STEP * np.stack(norms, 1)

    def rope_of_rounded(self, cq):
        """The rope part if the projection is first rounded to bf16, and how far those next to a tie can move it."""
        heads, nope_dim, _ = self.a["w_uk"].shape
        low, high = _roundings(np.stack(np.split(cq @ self._weight("w_uq"), heads, axis=1))[..., nope_dim:], BF16)
        middle = np.stack([self._rotate(head) for head in (low + high) / 2], 1)
        gaps = (high - low)[..., ::2] + (high - low)[..., 1::2]
        return middle, np.tile(gaps / 2, 2).swapaxes(0, 1)  # as no sine or cosine is above 1


def _roundings(exact, dtype, slack=0.0):
    """The least and the most that a value within `slack`, and the error of sums in fp32, is stored as."""
    slack = slack + SUM_ERROR * np.abs(exact).max(-1, keepdims=True, initial=0)
    return (rounded(exact + side * slack, dtype).astype(F64) for side in (-1, 1))


def wrongly_stored(got, exact, slack=0.0):
    assert got.shape == exact.shape
    low, high = _roundings(exact, got.dtype, slack)
    return ~((low <= got.astype(F64)) & (got.astype(F64) <= high))


def assert_stored(got, exact, slack=0.0):
    wrong = wrongly_stored(got, exact, slack)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} values are wrong, the first at {np.argwhere(wrong)[0]}"


def assert_cq(exact, cq, cq_scale):
    _, scales = exact.stored_cq()
    assert cq.dtype == exact.a["w_uq"].dtype
    if scales is None:
        assert cq_scale is None
        assert_stored(cq, exact.cq)
    elif scales.dtype == F32:
        np.testing.assert_allclose(cq_scale, scales, rtol=SUM_ERROR, strict=True)
        assert_stored(cq, exact.cq / scales)
    else:  # by way of bf16, which may round a largest value either way across a power of two
        least, most = (quantized(exact.cq * factor, E4M3, True)[1] for factor in (1 - 1e-4, 1 + 1e-4))
        assert (cq_scale.dtype, cq_scale.shape) == (np.uint8, scales.shape)
        assert ((least <= cq_scale) & (cq_scale <= most)).all()
        steps = exact.cq / real(np.ones(cq.shape), cq_scale)
        assert_stored(cq, steps, BF16_STEP * np.abs(steps))


def assert_queries(exact, q, q_scale, cq, cq_scale, rope_factor=1.0):
    """The queries are held to the cq that came with them, which is checked first."""
    assert_cq(exact, cq, cq_scale)
    latent, rope, slack = exact.queries(real(cq, cq_scale))
    assert q[1].dtype == BF16
    if q_scale is None:
        assert q[0].dtype == BF16
        q_scale = 1.0
    else:
        top, largest = np.abs(latent).max(-1, keepdims=True), LARGEST[q[0].dtype]
        assert (q_scale.dtype, q_scale.shape) == (F32, top.shape)
        assert (np.abs(q_scale * largest - np.where(top > 0, top, largest)) <= slack.max(-1, keepdims=True)).all()
    assert_stored(q[0], latent / q_scale, slack / q_scale)
    factor, slack = rope_factor / q_scale, 0.0
    if cq.dtype == BF16 and wrongly_stored(q[1], rope * factor).any():  # then all must follow the other rule
        rope, slack = exact.rope_of_rounded(real(cq, None))
    assert_stored(q[1], rope * factor, slack * factor)


def written_rows(cache, slots):
    """The rows at the slots that are in range, and which those are. All other rows must still be junk."""
    rows = cache.reshape(-1, cache.shape[-1])
    kept = (slots >= 0) & (slots < len(rows))
    assert (np.delete(rows, slots[kept], axis=0).view(np.uint8) == 0xFF).all()
    return rows[slots[kept]], kept


def assert_part(cache, slots, exact):
    rows, kept = written_rows(cache, slots)
    assert_stored(rows, exact[kept])


def assert_ascend_rows(cache, slots, exact, clip_ratio=1.0):
    rows, kept = written_rows(cache, slots)
    groups = exact.latent[kept].reshape(-1, 4, 128)
    top = np.abs(groups).max(-1, keepdims=True)
    limit = np.maximum(top, 1e-8) * clip_ratio if cache.dtype == INT8 else np.where(top > 0, top, 448)
    scales = limit / LARGEST[cache.dtype]
    np.testing.assert_allclose(rows[:, 640:].view(F32), scales[..., 0], rtol=SUM_ERROR)
    assert_stored(rows[:, :512], (np.clip(groups, -limit, limit) / scales).reshape(-1, 512))
    assert_stored(rows[:, 512:640].view(BF16), exact.rope[kept])


@dataclass
class Cache:
    """The keywords of a cache for `tokens` tokens, with shuffled slots, in the manner of torch_npu's mode."""

    arrays: object
    slots: np.ndarray
    keywords: dict = field(default_factory=dict)  # which attention takes too
    options: dict = field(default_factory=dict)

    @staticmethod
    def of(a, mode=0):
        rng, dtype, (latent, rope) = np.random.default_rng(1), a["w_uq"].dtype, (a["w_uk"].shape[2], a["cos"].shape[-1])
        rows = (len(a["x"]) // BLOCK_SIZE + 2, BLOCK_SIZE)
        slots = rng.permutation(rows[0] * BLOCK_SIZE)[: len(a["x"])]
        if mode == 0:
            return Cache(filled((*rows, latent + rope), BF16), slots)
        if mode == 1:
            pair = filled((*rows, latent), dtype), filled((*rows, rope), BF16)
            return Cache(pair, slots, {"k_scale": (np.array([0.07], F32), None)}, {"q_dtype": dtype})
        if mode == 2:
            scale = rng.uniform(0.07, 0.1, (1, 1, latent + rope)).astype(F32)
            return Cache(filled((*rows, latent + rope), dtype), slots, {"k_scale": scale})
        clipping = {"clip_ratio": 0.9} if dtype == INT8 else {}
        return Cache(filled((*rows, 656), dtype), slots, {"kv_format": "ascend_656"}, clipping)

    def run(self, backend, a, **options):
        """The results, flat, with the cache brought back too."""
        arrays = backend.put(self.arrays)

        def call(**given):
            q, *rest = mla_prolog(kv_cache=arrays, **given)
            return (*q, *(np.nan if x is None else x for x in rest))

        results = backend.call(
            call, **a, slots=self.slots, **self.keywords, **{"return_cq": True, **self.options, **options}
        )
        self.arrays = tuple(map(backend.get, arrays)) if isinstance(arrays, tuple) else backend.get(arrays)
        return results[:2], *(None if isinstance(x, float) else x for x in results[2:])

    def assert_holds(self, exact):
        if "kv_format" in self.keywords:
            return assert_ascend_rows(self.arrays, self.slots, exact, self.options.get("clip_ratio", 1))
        scale = self.keywords.get("k_scale", 1.0)
        if isinstance(self.arrays, tuple):
            assert_part(self.arrays[0], self.slots, exact.latent / scale[0])
            assert_part(self.arrays[1], self.slots, exact.rope)
        else:
            assert_part(self.arrays, self.slots, np.hstack([exact.latent, exact.rope]) / np.ravel(scale))
