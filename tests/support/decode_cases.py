"""The cases of paged_attention, and the hostile inputs that are built from one.

Pages are shuffled. Every cache slot, scale and table entry that must not be read holds NaN or an invalid page.
"""

import functools
import zlib
from dataclasses import dataclass, field

import numpy as np
import pytest

from rtc_attn import paged_attention
from tests.support import oracle
from tests.support.arrays import junk
from tests.support.oracle import BF16, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, FP16, INT8


@dataclass(frozen=True)
class Case:
    name: str
    lengths: tuple = (70, 1, 0, 215, 16, 33)
    heads: tuple = (8, 2)
    dims: tuple = (64, 64)
    block_size: int = 16
    dtype: np.dtype = BF16
    kv_dtype: np.dtype | None = None
    q_len: int | tuple | None = None  # a tuple packs q
    layout: str = "NHD"
    index_dtype: type = np.int32
    kv_scales: str | None = None  # number, one, head, sequence or token
    q_scales: str | None = None
    q_magnitude: float = 1.0
    v_magnitude: float = 1.0
    code_step: int = 0  # if set, q and k store a few multiples of it, whose products FP8 tensor cores sum exactly
    padding: tuple | None = None
    arrays: dict = field(default_factory=dict)  # keyword: function of (rng, B, Hq, Sq, Sk)
    options: dict = field(default_factory=dict)


def slopes(rng, b, hq, sq, sk):
    return rng.uniform(-0.02, 0.3, hq).astype(np.float32)


def slopes_of_sequences(rng, b, hq, sq, sk):
    return rng.uniform(-0.02, 0.3, (b, hq)).astype(np.float32)


def sinks(dtype):
    return lambda rng, b, hq, sq, sk: rng.uniform(-2, 6, hq).astype(dtype)


def full_bias(rng, b, hq, sq, sk):
    bias = rng.normal(size=(b, hq, sq, sk + 3))
    return np.where(rng.random(bias.shape) < 0.3, -np.inf, bias).astype(BF16)


def key_bias(rng, b, hq, sq, sk):
    return np.where(np.arange(sk) % 3 == 1, np.finfo(np.float32).min, rng.normal(size=sk)).astype(np.float32)


def trees(rng, b, hq, sq, sk):
    masks = np.tile(np.eye(sq, dtype=bool), (b, 1, 1))
    for mask in masks:
        for node in range(1, sq):
            mask[node] |= mask[rng.integers(node)]
    return masks


PLAN_SIZES = {"num_q_heads": 8, "num_kv_heads": 2, "head_dim": 64, "kv_dtype": "bf16"}  # of a default Case
LONG = (300, 40, 129)
CASES = [
    Case("plain"),
    Case("llama", heads=(8, 2), dims=(128, 128)),
    Case("fp16", dtype=FP16),
    Case("hnd", layout="HND", index_dtype=np.int64),
    Case("one long sequence", lengths=(2000,), heads=(4, 1)),
    Case("more sequences than lanes", lengths=tuple(n * 7 % 45 for n in range(150)), heads=(4, 1)),
    Case("more head tiles than warps", lengths=(40, 3), heads=(160, 40)),
    Case("sharp softmax", q_magnitude=30),
    Case("negative scale", options={"scale": -0.2}),
    Case("mha", heads=(3, 3), block_size=1),
    Case("gqa 7 and block 53", heads=(14, 2), block_size=53),
    Case("gqa 24 and block 256", heads=(24, 1), block_size=256),
    Case("head 8", dims=(8, 8)),
    Case("head 72", dims=(72, 72), dtype=FP16),
    Case("head 192/128", dims=(192, 128), lengths=LONG),
    Case("head 24/256", dims=(24, 256), lengths=LONG, q_len=3),
    Case("head 512", dims=(512, 512), lengths=(100, 7), heads=(4, 1)),
    Case("4-d q with one token", q_len=1),
    Case("two tokens", q_len=2),
    Case("five tokens", q_len=5),
    Case("five tokens, not causal", q_len=5, options={"causal": False}),
    Case("40 tokens", q_len=40, lengths=(40, 90)),
    Case("packed", q_len=(1, 1, 0, 6, 16, 2), options={"window": (50, 0)}),
    Case("packed, not causal", q_len=(3, 2, 1, 0, 1, 2), options={"causal": False}, index_dtype=np.int64),
    Case("window", lengths=LONG, q_len=3, options={"window": (100, -1)}),
    Case("window of one key", options={"window": (0, 0)}),
    Case("two-sided window", q_len=5, options={"window": (20, 1), "causal": False}),
    Case("chunk", q_len=5, options={"chunk": 32}),
    Case("chunk, not causal", q_len=5, options={"chunk": 3, "causal": False}),
    Case("left padding", padding=(5, 0, 3, 100, 16, 31), q_len=2, options={"chunk": 64}),
    Case("sinks", arrays={"sinks": sinks(BF16)}),
    Case("fp64 sinks and a window", arrays={"sinks": sinks(np.float64)}, options={"window": (9, None)}),
    Case("fp8 sinks", arrays={"sinks": sinks(E4M3)}),
    Case("alibi", q_len=2, arrays={"alibi_slopes": slopes}),
    Case("alibi for each sequence", q_len=2, arrays={"alibi_slopes": slopes_of_sequences}),
    Case("softcap", q_magnitude=8, options={"softcap": 5.0}),
    Case("bias", q_len=5, arrays={"bias": full_bias}),
    Case("bias of the most negative float", arrays={"bias": key_bias}),
    Case(
        "alibi, softcap, bias and padding",
        padding=(2, 7, 0, 19, 0, 1),
        arrays={"alibi_slopes": slopes, "bias": full_bias},
        options={"softcap": 3},
    ),
    Case("tree", lengths=LONG, q_len=7, arrays={"tree_mask": trees}),
    Case("shared tree", lengths=(7, 35), q_len=7, arrays={"tree_mask": lambda *a: trees(*a)[0]}),
    Case(
        "tree with window and alibi",
        lengths=LONG,
        q_len=19,
        arrays={"tree_mask": trees, "alibi_slopes": slopes},
        options={"window": (2, 0)},
    ),
    Case("e4m3", kv_dtype=E4M3, dims=(128, 128), kv_scales="number"),
    Case("e4m3, no scale", kv_dtype=E4M3),
    Case("e4m3, per head", kv_dtype=E4M3, kv_scales="head"),
    Case("e4m3, per token", kv_dtype=E4M3, kv_scales="token", layout="HND"),
    Case("e4m3, tiny values", kv_dtype=E4M3, kv_scales="token", v_magnitude=1e-7),
    Case("e4m3, q beyond fp16", kv_dtype=E4M3, kv_scales="one", q_magnitude=2.0**20, options={"scale": 2.0**-23}),
    Case("e4m3, q below fp16", kv_dtype=E4M3, kv_scales="one", q_magnitude=2.0**-30, options={"scale": 2.0**27}),
    Case("e4m3 as uint8", kv_dtype=E4M3, kv_scales="one", options={"kv_format": "fp8_e4m3"}),
    Case("e5m2", kv_dtype=E5M2, dtype=FP16, kv_scales="sequence"),
    Case("e4m3fnuz", kv_dtype=E4M3_FNUZ, kv_scales="head"),
    Case("e5m2fnuz", kv_dtype=E5M2_FNUZ, kv_scales="head"),
    Case("int8", kv_dtype=INT8, kv_scales="head"),
    Case("int8, head 80/16, four tokens", kv_dtype=INT8, dims=(80, 16), q_len=4, kv_scales="token"),
    Case("offset uint8", kv_dtype=INT8, kv_scales="number", options={"kv_format": "uint8_offset"}),
    Case("scaled 16-bit data", kv_scales="sequence", q_scales="token", q_len=2),
    Case("fp8 q, k and v", dtype=E4M3, kv_dtype=E4M3, kv_scales="one", q_scales="number"),
    Case("int8 q", dtype=INT8, kv_dtype=INT8, kv_scales="head", q_scales="sequence"),
    Case("fp8 out", options={"out_dtype": E4M3, "out_scale": 0.004}),
    Case("int8 out", options={"out_dtype": INT8}, arrays={"out_scale": lambda *_: np.array([0.03], np.float32)}),
    Case("fp32 out", options={"out_dtype": np.dtype(np.float32)}),
    Case("batch invariant", lengths=(1500, 0, 257, 3), options={"batch_invariant": True}),
    Case("one split", options={"num_splits": 1}),
    Case("wrong hints", lengths=(900, 20), options={"num_splits": 1000, "max_seqlen_k": 1, "max_seqlen_q": 0}),
]


def by_name(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def _store(rng, real, dtype, kind, kv_heads):
    """Quantise each sequence's [tokens, heads, D]. Returns the stored values, their scales and the shared scale."""
    top = max(np.abs(x).max(initial=1e-30) for x in real)
    unit = top / {E4M3: 400, E4M3_FNUZ: 200, E5M2: 57344 * 1.5, E5M2_FNUZ: 57344 * 1.5, INT8: 127}.get(dtype, top)
    shape = {"one": (1,), "head": (kv_heads,), "sequence": (len(real), kv_heads)}.get(kind, ())
    shared = (unit * rng.uniform(1, 2, shape) if kind else np.ones(())).astype(np.float32)
    scales = []
    for x, row in zip(real, np.broadcast_to(shared, (len(real), kv_heads)), strict=True):
        per_head = np.repeat(row, x.shape[1] // kv_heads)[:, None]
        scales.append(per_head * (rng.uniform(1, 4, (*x.shape[:2], 1)) if kind == "token" else np.ones((len(x), 1, 1))))
    scales = [scale.astype(np.float32) for scale in scales]
    stored = [oracle.rounded(x / scale, dtype) for x, scale in zip(real, scales, strict=True)]
    return stored, scales, float(shared) if kind == "number" else shared if kind else None


class Inputs:
    """`args` and `keywords` for paged_attention, and what it should return."""

    function = staticmethod(paged_attention)
    change = None  # a variant, as a function of (sequence, scores, head, query positions, key positions)

    def __init__(self, case):
        self.case, self.rng = case, np.random.default_rng(zlib.crc32(case.name.encode()))
        self.is_packed = isinstance(case.q_len, tuple)
        self.q_lens = case.q_len if self.is_packed else (case.q_len or 1,) * len(case.lengths)
        self.padding = case.padding or (0,) * len(case.lengths)
        sizes = (len(case.lengths), case.heads[0], max(self.q_lens, default=1), max(case.lengths, default=0))
        self.keywords = {name: make(self.rng, *sizes) for name, make in case.arrays.items()} | case.options
        self.keywords["return_lse"] = True
        if case.padding:
            self.keywords["kv_starts"] = np.array(case.padding, case.index_dtype)
        if self.is_packed:
            self.keywords["cu_seqlens_q"] = np.cumsum([0, *self.q_lens]).astype(case.index_dtype)

        self.real, self.table = {}, self._make_table()
        seq_lens = np.add(case.lengths, self.padding).astype(case.index_dtype)
        self.args = [*self._make_q_and_caches(), self.table, seq_lens]

    def _make_q_and_caches(self):
        self.keywords["layout"] = self.case.layout
        return self._make_q(), self._make_cache("k"), self._make_cache("v")

    def _used_keys(self, b):
        """The positions that some query may see."""
        length, options = self.case.lengths[b], self.case.options
        first, left, chunk = length - self.q_lens[b], options.get("window", (-1, -1))[0], options.get("chunk")
        begin = max(0, 0 if left in (None, -1) else first - left, first // chunk * chunk if chunk else 0)
        return np.arange(begin if self.q_lens[b] else length, length)

    def _make_table(self):
        case, count = self.case, len(self.case.lengths)
        entries = [np.unique((self._used_keys(b) + self.padding[b]) // case.block_size) for b in range(count)]
        self.pages = sum(map(len, entries)) + 2
        free = iter(self.rng.permutation(self.pages))
        width = max(np.add(case.lengths, self.padding), default=0) // case.block_size + 2
        table = self.rng.choice([-1, self.pages, 2**31 - 1], (count, int(width))).astype(case.index_dtype)
        for row, used in zip(table, entries, strict=True):
            row[used] = [next(free) for _ in used]
        return table

    def _draw(self, name, lengths, shape, magnitude, dtype, kind):
        real = [self.rng.normal(size=(n, *shape)) * magnitude for n in lengths]
        stored, scales, shared = _store(self.rng, real, dtype, kind, self.case.heads[1])
        if (step := self.case.code_step) and name != "v":
            stored = [(np.round(x.astype(float) / step) * step).astype(dtype) for x in stored]
        self.real[name] = [x.astype(np.float64) * scale for x, scale in zip(stored, scales, strict=True)]
        if kind:
            self.keywords[f"{name}_scale"] = shared
        return stored, scales

    def _join(self, per_sequence):
        return np.stack(per_sequence) if isinstance(self.case.q_len, int) else np.concatenate(per_sequence)

    def _make_q(self):
        case = self.case
        shape = (case.heads[0], case.dims[0])
        stored, scales = self._draw("q", self.q_lens, shape, case.q_magnitude, case.dtype, case.q_scales)
        if case.q_scales == "token":
            self.keywords["q_scale"] = self._join(scales)
        return self._join(stored)

    def _make_cache(self, name):
        case = self.case
        shape, dtype = (case.heads[1], case.dims[name == "v"]), case.kv_dtype or case.dtype
        magnitude = case.v_magnitude if name == "v" else 1
        stored, scales = self._draw(name, case.lengths, shape, magnitude, dtype, case.kv_scales)

        def paged(per_sequence):
            cache = junk((self.pages, case.block_size, *per_sequence[0].shape[1:]), per_sequence[0].dtype)
            for b, values in enumerate(per_sequence):
                keys = self._used_keys(b)
                entries, offsets = np.divmod(keys + self.padding[b], case.block_size)
                cache[self.table[b, entries], offsets] = values[keys]
            return cache if case.layout == "NHD" else np.ascontiguousarray(cache.swapaxes(1, 2))

        if case.kv_scales == "token":
            self.keywords[f"{name}_scale"] = paged(scales)
        if "kv_format" in case.options:
            return paged(stored).view(np.uint8) ^ np.uint8(0x80 * (dtype == INT8))
        return paged(stored)

    def _keywords_of(self, b):
        """As the oracle takes them for one sequence."""
        keywords = dict(self.keywords, change=self.change and functools.partial(self.change, b))
        for name, rank in (("bias", 4), ("mask", 4), ("tree_mask", 3), ("alibi_slopes", 2)):
            if name in keywords and keywords[name].ndim == rank:
                keywords[name] = keywords[name][b % len(keywords[name])]
        for name in {"bias", "mask"} & set(keywords):
            dense = keywords[name]
            keywords[name] = np.broadcast_to(dense, (self.case.heads[0], self.q_lens[b], dense.shape[-1]))
        return keywords

    def expected(self, weight_dtype=None):
        sequences = zip(*(self.real[name] for name in "qkv"), strict=True)
        results = [oracle.attend(*qkv, weight_dtype, **self._keywords_of(b)) for b, qkv in enumerate(sequences)]
        out, lse = (self._join(part) for part in zip(*results, strict=True))
        return out / self.keywords.get("out_scale", 1), lse

    def blank_out(self):
        case = self.case
        out_dtype = case.options.get("out_dtype", case.dtype if case.dtype.itemsize > 1 else BF16)
        return junk((*self.args[0].shape[:-1], case.dims[1]), out_dtype)

    def run(self, backend, **more):
        return backend.call(self.function, *self.args, **self.keywords | more)

    def run_and_check(self, backend, **more):
        self.check(*self.run(backend, **more))

    def run_into_junk_and_check(self, backend):
        self.run_and_check(backend, out=self.blank_out())

    def check(self, out, lse):
        """`lse` is None for a call that returns none."""
        dtype = self.case.dtype if self.case.dtype.itemsize > 1 else BF16
        out_dtype = self.keywords.get("out_dtype", dtype)
        exact, exact_lse = self.expected()
        assert out.dtype == out_dtype
        oracle.assert_as_good_as_plain(out, exact, oracle.rounded(self.expected(dtype)[0], out_dtype))
        if lse is not None:
            oracle.assert_lse_close(lse, exact_lse)

    def check_fp8(self, out, lse):
        """Against a plain implementation with e4m3 weights. The tensor cores sum a score in about 14 bits."""
        exact, exact_lse = self.expected()
        oracle.assert_as_good_as_plain(out, exact, oracle.rounded(self.expected(E4M3)[0], BF16))
        np.testing.assert_allclose(lse, exact_lse, rtol=0, atol=2e-3, equal_nan=False)
