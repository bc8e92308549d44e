"""The cases of the backward pass, and the hostile inputs that are built from one.

Tiles hold up to 128 keys and 64 queries. All padding, of q, k, v and d_out alike, holds NaN.
"""

import zlib
from dataclasses import dataclass, field

import numpy as np

from rtc_attn import ColumnMask, attention, attention_backward
from tests.support import oracle
from tests.support.gradient_oracle import kept_weights, one_head, visible_keys
from tests.support.oracle import BF16, FP16, FP32

SEED = 2**63 + 12345


@dataclass(frozen=True)
class Case:
    name: str
    lengths: tuple = ((150, 270), (70, 70), (0, 20), (33, 0), (90, 5))  # the queries and keys of each sequence
    heads: tuple = (4, 2)
    dims: tuple = (64, 64)
    dtype: np.dtype = BF16
    is_packed: bool = False
    padding: tuple | None = None  # of the keys, on the left
    q_magnitude: float = 1.0
    has_d_lse: bool = False
    has_alibi: bool = False
    sinks: np.dtype | None = None
    bias: str | None = None  # its axes among "bhqk" that are not broadcast
    mask: str | None = None  # dense, or a kind of column mask
    options: dict = field(default_factory=lambda: {"causal": True})


def wide(dims, **more):
    return Case(f"head {dims[0]}/{dims[1]}", lengths=((70, 150), (20, 9)), heads=(2, 1), dims=dims, **more)


WHOLE = ((200, 200), (200, 200))
CAUSAL = {"causal": True}
CASES = [
    Case("plain"),
    Case("llama", heads=(8, 2), dims=(128, 128)),
    Case("whole tiles", lengths=((256, 256),) * 2, heads=(3, 3)),
    Case("not causal", options={}, has_d_lse=True),
    Case("few key tiles", lengths=((300, 100),), heads=(6, 1), options={}),
    Case("one query", lengths=((1, 300), (1, 1))),
    Case("sharp softmax", q_magnitude=20),
    Case("negative scale", options={"scale": -0.2}),
    Case("scale of zero", options={"scale": 0.0}),
    Case("packed", is_packed=True, has_d_lse=True),
    Case("many short sequences", lengths=tuple((n * 7 % 23, n * 5 % 19) for n in range(40)), is_packed=True),
    Case("window", lengths=((200, 500), (300, 90)), options={"window": (100, 0)}),
    Case("window of one key", options={"window": (0, 0)}),
    Case("two-sided window", lengths=((400, 400),), heads=(2, 2), options={"window": (70, 210)}),
    Case("chunk", options={"chunk": 48, **CAUSAL}),
    Case("chunk, not causal", lengths=((500, 520),), heads=(2, 1), options={"chunk": 260}),
    Case("left padding", padding=(5, 200, 3, 127, 128), options={"chunk": 100, **CAUSAL}),
    Case("packed with left padding", is_packed=True, padding=(130, 1, 0, 9, 64)),
    Case("deterministic", lengths=((300, 400), (129, 129)), options={"deterministic": True, **CAUSAL}),
    Case("deterministic, packed", is_packed=True, options={"deterministic": True, "window": (150, 40)}),
    Case("sinks", sinks=BF16, has_d_lse=True),
    Case("packed sinks", sinks=FP32, is_packed=True),
    Case("alibi", has_alibi=True),
    Case("softcap", q_magnitude=6, options={"softcap": 5.0, **CAUSAL}),
    Case(
        "alibi, softcap, bias and padding",
        has_alibi=True,
        bias="bhqk",
        padding=(2, 7, 0, 19, 0),
        options={"softcap": 3},
    ),
    *(
        Case(f"bias of {axes}", bias=axes, sinks=FP32, has_d_lse=True)
        for axes in ("hqk", "bqk", "qk", "bk", "k", "bhk", "hq", "h")
    ),
    Case("dense mask", mask="dense", options={}),
    Case("documents", lengths=((400, 400),), mask="documents"),
    Case("bidirectional documents", lengths=((400, 400),), mask="documents", options={"deterministic": True}),
    Case("four ranges per head", lengths=WHOLE, mask="four", options={}),
    Case("blocks, padding and a bias", lengths=((300, 260), (70, 129)), mask="blocks", padding=(3, 130), bias="hqk"),
    Case("dropout", options={"dropout": 0.3, "seed": SEED, **CAUSAL}, has_d_lse=True, sinks=FP32),
    Case("packed dropout", is_packed=True, options={"dropout": 0.1, "seed": 7}),
    Case("dropout, softcap and bias", bias="hqk", options={"dropout": 0.5, "seed": 0, "softcap": 4.0}),
    Case("fp16", dtype=FP16, dims=(128, 128)),
    wide((8, 8)),
    wide((72, 72), dtype=FP16),
    wide((192, 128)),
    wide((256, 256)),
    wide((256, 256), options={"deterministic": True, "softcap": 20.0}),
    wide((136, 24)),
    wide((24, 264)),
    wide((512, 512), bias="hqk"),
    wide((3, 1)),
    wide((61, 64), is_packed=True, has_d_lse=True),
    wide((64, 57), bias="k"),
]


def _column_mask(rng, kind, count, heads, q_len, k_len):
    """The arguments of a ColumnMask, and what it leaves visible as [B, H, Sq, Sk]."""
    rows, blocks = np.arange(q_len)[:, None], None
    if kind == "documents":
        ends = np.array([130, 140, 290, k_len])
        document = np.searchsorted(ends, np.arange(k_len), side="right")
        ranges = np.stack([ends[document], np.r_[0, ends][document]], -1)[None, None]
        visible = (rows < ranges[..., None, :, 0]) & (rows >= ranges[..., None, :, 1])
    else:
        ranges = np.sort(rng.integers(q_len + 1, size=(count, heads, k_len, 2, 2))).reshape(count, heads, k_len, 4)
        ranges[:, 0, :128, :2] = 60, 200  # which hides whole tiles
        hides = [(rows >= ranges[..., None, :, n]) & (rows < ranges[..., None, :, n + 1]) for n in (0, 2)]
        visible = ~(hides[0] | hides[1])
    if kind == "blocks":
        blocks = rng.random((count, heads, -(-q_len // 128), -(-k_len // 128))) < 0.6
        visible &= blocks.repeat(128, 2).repeat(128, 3)[:, :, :q_len, :k_len]
    return (ranges.astype(np.int32), blocks), visible


class Inputs:
    def __init__(self, case):
        self.case, rng = case, np.random.default_rng(zlib.crc32(case.name.encode()))
        (heads, kv_heads), (head_dim, v_dim), count = case.heads, case.dims, len(case.lengths)
        q_lens, k_lens = map(np.array, zip(*case.lengths, strict=True))
        padding, self.keywords = np.array(case.padding or [0] * count), dict(case.options)
        if case.is_packed:  # with rows after the last sequence
            q_starts, k_starts = np.cumsum([0, *q_lens]), np.cumsum([0, *(k_lens + padding)])
            self.keywords |= {"cu_seqlens_q": q_starts.astype(np.int32), "cu_seqlens_k": k_starts}
            q_axes, k_axes = (q_starts[-1] + 19,), (k_starts[-1] + 3,)
            q_firsts, k_firsts = [((), n) for n in q_starts], [((), n) for n in k_starts]
        else:
            q_axes, k_axes = (count, q_lens.max()), (count, (k_lens + padding).max())
            q_firsts = k_firsts = [((b,), 0) for b in range(count)]
            if len(set(case.lengths)) > 1 or case.padding:
                self.keywords |= {"seq_lens_q": q_lens, "seq_lens_k": (k_lens + padding).astype(np.int32)}
        if case.padding:
            self.keywords["kv_starts"] = padding
        self._queries = [(*row, slice(n, n + size)) for (row, n), size in zip(q_firsts, q_lens, strict=False)]
        self._keys = [
            (*row, slice(n + pad, n + pad + size))
            for (row, n), pad, size in zip(k_firsts, padding, k_lens, strict=False)
        ]

        def drawn(places, *shape, magnitude=1.0):
            x = np.full(shape, np.nan, case.dtype)
            for place in places:
                x[place] = magnitude * rng.normal(size=x[place].shape)
            return x

        self.q = drawn(self._queries, *q_axes, heads, head_dim, magnitude=case.q_magnitude)
        self.k, self.v = (drawn(self._keys, *k_axes, kv_heads, size) for size in case.dims)
        self.d_out = drawn(self._queries, *q_axes, heads, v_dim)
        self.d_lse = rng.normal(size=(*q_axes, heads)).astype(np.float32) if case.has_d_lse else None
        self._draw_rules(rng, (count, heads, q_axes[-1], k_axes[-1]))

    def _draw_rules(self, rng, scores):
        case, self._column_mask, self._allowed = self.case, None, None
        if case.has_alibi:
            self.keywords["alibi_slopes"] = rng.uniform(-0.02, 0.3, scores[:2]).astype(np.float32)
        if case.sinks:
            self.keywords["sinks"] = rng.uniform(-2, 6, scores[1]).astype(case.sinks)
        if case.bias:
            shape = [size if axis in case.bias else 1 for axis, size in zip("bhqk", scores, strict=True)]
            bias = rng.normal(size=shape["bhqk".index(case.bias[0]) :])
            hides = rng.random(bias.shape) < (0.2 if "k" in case.bias else 0)
            self.keywords["bias"] = np.where(hides, -np.inf, bias).astype(case.dtype if "q" in case.bias else FP32)
        if case.mask == "dense":
            self.keywords["mask"] = self._allowed = rng.random((scores[0], 1, *scores[2:])) < 0.5
            self._allowed[:, :, ::7] = False
        elif case.mask:
            self._column_mask, self._allowed = _column_mask(rng, case.mask, *scores)

    def expected(self, dtype=None, out=None):
        """All results by name: exact, or of a plain implementation in `dtype` whose backward pass gets `out`."""
        get, (heads, kv_heads) = self.keywords.get, self.case.heads
        q, k, v, d_out = (x.astype(np.float64) for x in (self.q, self.k, self.v, self.d_out))
        d_lse = np.zeros(q.shape[:-1]) if self.d_lse is None else self.d_lse.astype(np.float64)
        sinks = np.full(heads, -np.inf) if get("sinks") is None else get("sinks").astype(np.float64)
        found = {name: np.zeros(x.shape) for name, x in {"dq": q, "dk": k, "dv": v, "out": d_out}.items()}
        found |= {"lse": np.broadcast_to(sinks, d_lse.shape).copy(), "d_sinks": d_lse.copy()}
        scores = (len(self._queries), heads, q.shape[-3], k.shape[-3])
        d_bias = np.zeros(scores) if self.case.bias else None
        for b, h in np.ndindex(*scores[:2]):
            rows, keys, sizes = (*self._queries[b], h), (*self._keys[b], h * kv_heads // heads), self.case.lengths[b]
            pairs = b, h, slice(sizes[0]), slice(sizes[1])
            visible = visible_keys(*sizes, get("causal"), get("window"), get("chunk"))
            rules = {"scale": get("scale", q.shape[-1] ** -0.5), "softcap": get("softcap"), "sink": sinks[h]}
            if self._allowed is not None:
                visible = visible & np.broadcast_to(self._allowed, scores)[pairs]
            if self.case.has_alibi:
                rules["slope"] = float(get("alibi_slopes")[b, h])
            if self.case.bias:
                rules["bias"] = np.broadcast_to(get("bias"), scores)[pairs].astype(np.float64)
            if get("dropout"):
                rules["factors"] = kept_weights(get("seed"), b, h, *sizes, get("dropout")) / (1 - get("dropout"))
            if out is not None:
                rules["out"] = out[rows].astype(np.float64)
            head = one_head(q[rows], k[keys], v[keys], d_out[rows], d_lse[rows], visible, dtype, **rules)
            for name in ("dq", "out", "lse", "d_sinks"):
                found[name][rows] = head[name]
            found["dk"][keys] += head["dk"]
            found["dv"][keys] += head["dv"]
            if self.case.bias:
                d_bias[pairs] = head["d_bias"]
        found["d_sinks"] = None if get("sinks") is None else found["d_sinks"].reshape(-1, heads).sum(0)
        if self.case.bias:
            summed = tuple(n for n, axis in enumerate("bhqk") if axis not in self.case.bias)
            d_bias = d_bias.sum(summed).reshape(get("bias").shape)
        return found | {"d_bias": d_bias}

    def on(self, backend):
        """q, k and v, and the keywords."""
        keywords = {name: backend.put(x) for name, x in self.keywords.items()}
        if self._column_mask:
            ranges, blocks = map(backend.put, self._column_mask)
            keywords["mask"] = ColumnMask(ranges, block_mask=blocks)
        return [backend.put(x) for x in (self.q, self.k, self.v)], keywords

    def run(self, backend):
        arrays, keywords = self.on(backend)
        out, lse = attention(*arrays, return_lse=True, **keywords)
        grads = attention_backward(
            backend.put(self.d_out), *arrays, out, lse, d_lse=backend.put(self.d_lse), **keywords
        )
        results = {"out": out, "lse": lse, **grads._asdict()}
        return {name: None if x is None else backend.get(x) for name, x in results.items()}

    def check(self, results):
        exact, plain = self.expected(), self.expected(self.case.dtype, results["out"])
        given = {"out": self.q, "dq": self.q, "dk": self.k, "dv": self.v}
        given |= {f"d_{name}": self.keywords.get(name) for name in ("sinks", "bias")}
        if "lse" in results:
            oracle.assert_lse_close(results["lse"], exact["lse"])
        for name, like in given.items():
            if like is None:
                assert results[name] is None
            else:
                assert results[name].dtype == like.dtype, name
                assert_gradient_close(results[name], exact[name], plain[name].astype(like.dtype), name)

    def run_and_check(self, backend):
        self.check(self.run(backend))

    run_into_junk_and_check = run_and_check  # it takes no `out`, and the emulator fills new memory with NaN


def assert_gradient_close(got, exact, plain, name=""):
    """At most twice the error of a plain implementation, in the 2-norm. A gradient is a difference of sums, so the
    errors of single elements scatter more than a result's do, and the largest gets a factor of 4."""
    assert got.shape == exact.shape, name
    assert np.isfinite(got).all(), name
    errors, plain_errors = (np.abs(x.astype(np.float64) - exact).ravel() for x in (got, plain))
    rounding = 2e-5 * max(np.abs(exact).max(initial=0), 1)  # of fp32, where the exact result is 0
    assert errors.max(initial=0) <= 4 * plain_errors.max(initial=0) + rounding, name
    if errors.size >= 100:  # a norm of fewer scatters as much
        assert np.linalg.norm(errors) <= 2 * np.linalg.norm(plain_errors) + rounding * errors.size**0.5, name
