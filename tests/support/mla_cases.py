"""The cases of mla_attention and sparse_mla_attention, and the hostile inputs that are built from one.

Pages are shuffled. Every cache byte, scale, table entry and index that must not be read holds NaN or is invalid.
"""

from dataclasses import dataclass

import numpy as np
import pytest

from rtc_attn import mla_attention, sparse_mla_attention
from tests.support import decode_cases, oracle
from tests.support.arrays import filled, junk
from tests.support.decode_cases import full_bias, key_bias, sinks, slopes, slopes_of_sequences, trees
from tests.support.oracle import BF16, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, FP16, FP32, INT8

SCALE = 192**-0.5
# A byte to fill unused memory with. The first makes NaN of most types, and the second nearly their largest value.
NAN_BYTE, LARGE_BYTE = 0xFF, 0x7B


@dataclass(frozen=True)
class Case(decode_cases.Case):
    """`dims` are the widths of the halves. A tuple of dtypes or of kinds of scale makes that argument a pair."""

    lengths: tuple = (70, 1, 0, 150, 16, 33)
    heads: tuple = (16, 1)
    dims: tuple = (512, 64)
    head_axis: bool = False  # even if there is one head
    packed: str | None = None
    growth: float = 0.0  # of the scores, from a sequence's first key to its last
    filler: int = NAN_BYTE
    emulated: tuple = ("sm_80", "sm_90a", "gfx942")  # each new combination of types costs a build for each of these
    topk: int | None = None  # makes the case sparse
    by_position: bool = False
    topk_lens: tuple | None = None
    unused: float = 0.2  # the fraction of indices that are out of range


def on(*targets):
    return {"emulated": targets}


PAIR = (BF16, BF16)
LONG = (300, 40, 129)
WITH_MODS = {"heads": (20, 1), "lengths": (70, 7, 0, 131)}
DENSE = [
    Case("plain"),
    Case("128 heads", heads=(128, 1), lengths=(130, 0, 5), block_size=64, head_axis=True),
    Case("1 head and block 1", heads=(1, 1), block_size=1),
    Case("3 heads and block 4", heads=(3, 1), block_size=4, index_dtype=np.int64),
    Case("17 heads and block 256", heads=(17, 1), block_size=256, lengths=LONG),
    Case("63 heads and block 53", heads=(63, 1), block_size=53, lengths=(160, 53, 54)),
    Case("64 heads and two tokens", heads=(64, 1), block_size=64, q_len=2, lengths=(129, 1, 65)),
    Case("two cache heads", heads=(6, 2), q_len=2),
    Case("two cache heads of 40", heads=(80, 2), block_size=64, lengths=(100, 9)),
    Case("tile edges", heads=(4, 1), block_size=64, lengths=(31, 32, 33, 47, 48, 49, 63, 64, 65, 96, 97, 128, 129)),
    Case("tile edges, three tokens", heads=(7, 1), q_len=3, lengths=(32, 33, 34, 48, 49, 50, 64, 65, 66, 129)),
    Case("many tiny sequences", heads=(2, 1), lengths=tuple(n * 7 % 5 for n in range(70))),
    Case("only empty sequences", lengths=(0, 0, 0)),
    Case("one long sequence", lengths=(1000,), block_size=64),
    Case("pair of queries", dtype=PAIR, q_len=2),
    Case("pair of caches", kv_dtype=PAIR, block_size=64),
    Case("two pairs", dtype=PAIR, kv_dtype=PAIR, heads=(6, 2)),
    Case("large junk", filler=LARGE_BYTE, block_size=64, q_len=2),
    Case("sharp softmax", q_magnitude=30),
    Case("rising scores", growth=60, lengths=(400, 130), options={"num_splits": 1}),
    Case("slowly rising scores", growth=12, lengths=(500,), heads=(20, 1), options={"num_splits": 1}),
    Case("falling scores", growth=-200, lengths=(400, 130)),
    Case("negative scale", options={"scale": -0.1}),
    Case("4-d q with one token", q_len=1),
    Case("five tokens, not causal", heads=(3, 1), q_len=5, options={"causal": False}),
    Case("70 tokens", heads=(3, 1), q_len=70, lengths=(70, 135, 20)),
    Case("packed", heads=(5, 1), q_len=(1, 1, 0, 30, 16, 2)),
    Case("packed, not causal", q_len=(3, 2, 1, 0, 1, 2), options={"causal": False}, index_dtype=np.int64),
    Case("packed decodes", q_len=(1,) * 6, options={"max_seqlen_q": 1}),
    Case("packed, wrong hint", heads=(5, 1), q_len=(4, 1, 0, 9, 0, 2), options={"max_seqlen_q": 1}),
    Case("window", lengths=LONG, q_len=3, options={"window": (100, -1)}),
    Case("window of one key", options={"window": (0, 0)}),
    Case("two-sided window", heads=(3, 1), q_len=5, options={"window": (20, 1), "causal": False}),
    Case("chunk", heads=(4, 1), q_len=5, options={"chunk": 32}),
    Case("left padding", padding=(5, 0, 3, 100, 16, 31), q_len=2, block_size=64),
    Case("sinks", arrays={"sinks": sinks(BF16)}),
    Case("scaled 16-bit data", kv_scales="sequence", q_scales="token", q_len=2, heads=(6, 2)),
    Case("q scaled by channel", q_scales="channel"),
    Case("fp8 q over a 16-bit cache", dtype=E4M3, kv_dtype=BF16, q_scales="one"),
    Case("fp8 out", options={"out_dtype": E4M3, "out_scale": 0.008}),
    Case("int8 out", options={"out_dtype": INT8}, arrays={"out_scale": lambda *_: np.array([0.04], FP32)}),
    Case("fp32 out", options={"out_dtype": FP32}),
    Case("batch invariant", lengths=(700, 0, 257, 3), options={"batch_invariant": True}),
    Case("one split", options={"num_splits": 1}),
    Case("three splits", lengths=(800, 20), arrays={"sinks": sinks(FP32)}, options={"num_splits": 3}),
    Case("wrong hints", lengths=(600, 20), options={"num_splits": 1000, "max_seqlen_k": 1, "max_seqlen_q": 0}),
    Case("alibi", q_len=2, arrays={"alibi_slopes": slopes}, **WITH_MODS),
    Case("alibi for each sequence", arrays={"alibi_slopes": slopes_of_sequences}, **WITH_MODS),
    Case("softcap", q_magnitude=8, options={"softcap": 5.0}, **WITH_MODS),
    Case("bias", q_len=2, arrays={"bias": full_bias}, **WITH_MODS),
    Case("bias of the most negative float", arrays={"bias": key_bias}, **WITH_MODS),
    Case("tree", heads=(10, 1), lengths=(130, 7, 66), q_len=7, arrays={"tree_mask": trees}),
    Case(
        "tree with window and alibi",
        heads=(4, 1),
        lengths=(140, 19),
        q_len=19,
        arrays={"tree_mask": lambda *sizes: trees(*sizes)[0], "alibi_slopes": slopes},
        options={"window": (2, 0)},
    ),
    Case("small tree", heads=(4, 1), lengths=(66, 4), q_len=4, arrays={"tree_mask": trees}, **on("sm_90a")),
    Case("16-bit cache scaled by token", kv_scales="token", **WITH_MODS),
    Case("16-bit cache scaled by part", kv_scales=("sequence", None), **WITH_MODS),
    Case("16-bit cache scaled by channel", kv_scales="channel", **WITH_MODS),
    Case("latents by channel, ropes by token", kv_scales=("channel", "token"), **WITH_MODS),
    Case("latents by head, ropes by channel", kv_scales=("head", "channel"), heads=(40, 2), lengths=(70, 9)),
    Case("a scale for each half of q", dtype=PAIR, q_scales=("token", "number"), **WITH_MODS),
    Case("packed, scaled by channel", kv_scales="channel", q_len=(2, 0, 0, 3), options={"num_splits": 2}, **WITH_MODS),
    Case("fp16", dtype=FP16, **on("sm_90a")),
    Case("widths 256 and 32", dims=(256, 32), q_len=2, **on("sm_90a")),
    Case("widths 512 and 0", dims=(512, 0), **on("sm_90a")),
    Case("widths 72 and 8", dims=(72, 8), dtype=FP16, **on("sm_80")),
    Case("widths 512 and 576", dims=(512, 576), lengths=(70, 3), **on("gfx942")),
    Case("e4m3", kv_dtype=E4M3, kv_scales="number", block_size=64, **on("sm_90a", "sm_80")),
    Case("e4m3, large junk", kv_dtype=E4M3, kv_scales="head", heads=(6, 2), filler=LARGE_BYTE, **on("sm_90a", "sm_80")),
    Case("e4m3, 128 heads", kv_dtype=E4M3, kv_scales="one", heads=(128, 1), lengths=(130, 5), **on("sm_90a")),
    Case("e4m3, rising scores", kv_dtype=E4M3, kv_scales="one", growth=60, lengths=(400, 130), heads=(5, 1), q_len=3),
    Case("e4m3, sinks and a window", kv_dtype=E4M3, arrays={"sinks": sinks(FP32)}, options={"window": (70, 0)}),
    Case("e4m3 as uint8", kv_dtype=E4M3, kv_scales="one", options={"kv_format": "fp8_e4m3"}, **on("sm_80")),
    Case("e4m3 q and cache", dtype=E4M3, kv_dtype=E4M3, q_scales="one", kv_scales="one", **on("sm_90a", "sm_80")),
    Case(
        "e4m3, q beyond fp16",
        kv_dtype=E4M3,
        kv_scales="one",
        q_magnitude=2.0**20,
        options={"scale": 2.0**-24},
        **on("sm_90a", "sm_80"),
    ),
    Case("e4m3, per token", kv_dtype=E4M3, kv_scales="token", head_axis=True, **on("gfx942")),
    Case("e5m2", kv_dtype=E5M2, dtype=(FP16, FP16), kv_scales="sequence", **on("gfx942")),
    Case("fnuz", kv_dtype=(E4M3_FNUZ, E5M2_FNUZ), kv_scales=("one", "number"), **on()),
    Case("offset uint8", kv_dtype=(INT8, BF16), kv_scales="one", options={"kv_format": "uint8_offset"}, **on()),
    Case(
        "int8 latents beside 16-bit ropes",
        dtype=(INT8, BF16),
        kv_dtype=(INT8, BF16),
        q_scales="token",
        kv_scales="one",
        head_axis=True,
        **on("sm_80"),
    ),
    Case(
        "e4m3 latents beside 16-bit ropes",
        dtype=(E4M3, BF16),
        kv_dtype=(E4M3, BF16),
        q_scales="token",
        kv_scales="number",
        q_len=2,
        **on(),
    ),
    Case("int8, per channel", dtype=PAIR, kv_dtype=(INT8, INT8), kv_scales=("channel", "channel"), **on("sm_90a")),
    Case("flashmla_656", packed="flashmla_656", block_size=64, q_len=2, **on("sm_90a")),
    Case("flashmla_584", packed="flashmla_584", dims=(448, 64), dtype=PAIR, block_size=53, **on("sm_80")),
    Case("ascend_656 of int8", packed="ascend_656", kv_dtype=INT8, heads=(6, 2), kv_scales="head", **on("gfx942")),
    Case("ascend_656 of e4m3, fp16 q", packed="ascend_656", kv_dtype=E4M3, dtype=FP16, **on()),
]

FLASHMLA = {"packed": "flashmla_656", "heads": (64, 1), "lengths": (200, 0, 9), "topk": 100}
SPARSE = [
    Case("slots", topk=70),
    Case("128 heads", topk=130, heads=(128, 1), lengths=(300, 5), block_size=64, head_axis=True),
    Case("3 heads and block 1", topk=33, heads=(3, 1), block_size=1, index_dtype=np.int64),
    Case("63 heads and block 53", topk=65, heads=(63, 1), block_size=53, lengths=(160, 54)),
    Case("prompt", topk=20, heads=(2, 1), lengths=(60, 9), q_len=(25, 9)),
    Case("one key", topk=1, unused=0),
    Case("no room for a key", topk=0),
    Case("all used", topk=128, unused=0, lengths=(500, 200)),
    Case("all unused", topk=70, unused=1),
    Case("whole tiles unused", topk=400, unused=0.995, lengths=(50,) * 5),
    Case("repeated", topk=90, lengths=(1, 2, 3)),
    Case("lengths", topk=100, topk_lens=(100, 64, 7, 33, 0, 65)),
    Case("lengths out of range", topk=40, topk_lens=(41, -1, 3, 2**32 + 1, -(2**40), 1), index_dtype=np.int64),
    Case("positions", topk=70, by_position=True, block_size=4),
    Case("packed positions", topk=50, by_position=True, heads=(17, 1), q_len=(2, 1, 1, 3, 0, 1), index_dtype=np.int64),
    Case("positions and lengths", topk=70, by_position=True, lengths=(90, 200), q_len=(1, 2), topk_lens=(9, 70, 49)),
    Case("large junk", topk=70, filler=LARGE_BYTE),
    Case("pairs", topk=70, dtype=PAIR, kv_dtype=PAIR),
    Case("sharp softmax", topk=200, q_magnitude=30, lengths=LONG),
    Case("sinks", topk=70, arrays={"sinks": sinks(FP32)}),
    Case("scaled by sequence", topk=40, by_position=True, q_len=(2, 1, 1, 3, 0, 1), kv_scales="sequence"),
    Case("scaled by channel", topk=40, kv_scales="channel", arrays={"sinks": sinks(FP32)}),
    Case("scaled q", topk=40, q_scales="token", kv_scales="number"),
    Case("fp8 out", topk=40, options={"out_dtype": E4M3, "out_scale": 0.008}),
    Case("long list", topk=900, lengths=(2000,)),
    Case("three splits", topk=800, lengths=(900, 20), options={"num_splits": 3}),
    Case("splits and lengths", topk=600, lengths=LONG, topk_lens=(10**6, -5, 300), options={"num_splits": 2}),
    Case("batch invariant", topk=600, lengths=(900, 0, 20), options={"batch_invariant": True}),
    Case("softcap", topk=70, q_magnitude=8, options={"softcap": 5.0}, **on("sm_80", "sm_90a")),
    Case("16-bit cache scaled by token", topk=70, kv_scales="token", **on("sm_80", "sm_90a")),
    Case("e4m3", topk=70, kv_dtype=E4M3, kv_scales="one", **on("sm_90a")),
    Case("widths 512 and 0", topk=70, dims=(512, 0), **on()),
    Case("flashmla_656", block_size=64, head_axis=True, **FLASHMLA),
    Case("flashmla_656 typed int8, large junk", kv_dtype=INT8, block_size=2, filler=LARGE_BYTE, **FLASHMLA),
    Case("flashmla_656 typed e4m3, scaled", kv_dtype=E4M3, kv_scales="number", by_position=True, **FLASHMLA),
    Case("flashmla_584", topk=100, packed="flashmla_584", dims=(448, 64), block_size=61, **on("sm_90a")),
    Case("ascend_656", topk=70, packed="ascend_656", kv_dtype=INT8, **on()),
]


def each_case_on_its_back_ends(cases):
    """Gives a test `case` and `any_schedule`."""
    runs = [
        pytest.param(name, case, id=f"{name}-{case.name}", marks=[pytest.mark.gpu] * (name in ("cupy", "torch")))
        for case in cases
        for name in ("reference", *(f"emulated-{target}" for target in case.emulated), "cupy", "torch")
    ]
    return pytest.mark.parametrize(("any_schedule", "case"), runs, indirect=["any_schedule"])


def halves(x):
    return x if isinstance(x, tuple) else (x, x)


def quantise_rows(keys, packing, latent_dtype=E4M3):
    """Keys [..., W] as the fields of packed rows, in bytes and in the order of the format; and the keys they mean."""
    latent, rope = keys[..., :-64], keys[..., -64:].astype(BF16)
    groups = latent.reshape(*latent.shape[:-1], *((7, 64) if packing == "flashmla_584" else (4, 128)))
    scales = (np.abs(groups).max(axis=-1) / (127 if latent_dtype == INT8 else 448)).astype(FP32)
    if packing == "flashmla_584":
        scales = np.exp2(np.ceil(np.log2(scales)))
    values = oracle.rounded(groups / scales[..., None], latent_dtype)
    meant = (values.astype(np.float64) * scales[..., None]).reshape(latent.shape)
    if packing == "flashmla_584":
        scales = np.append(np.log2(scales) + 127, np.full_like(scales[..., :1], NAN_BYTE), axis=-1).astype(np.uint8)
    values = values.reshape(latent.shape)
    fields = (values, scales, rope) if packing == "flashmla_656" else (values, rope, scales)
    rows = np.concatenate([np.ascontiguousarray(field).view(np.uint8) for field in fields], axis=-1)
    return rows, np.concatenate([meant, rope.astype(np.float64)], axis=-1)


def packed_pages(rows, packing, filler=NAN_BYTE):
    """Rows [pages, block_size, ..., bytes] as a cache, with padding after each page."""
    count, size = len(rows), rows[0].size
    flat = rows.reshape(count, -1)
    if packing == "flashmla_584":
        flat = np.hstack([rows[..., :576].reshape(count, -1), rows[..., 576:].reshape(count, -1)])
    memory = np.full((count, size // 576 * 576 + 576), filler, np.uint8)
    memory[:, :size] = flat
    return np.ndarray(rows.shape, np.uint8, memory, 0, (memory.strides[0], *rows.strides[1:]))


class Inputs(decode_cases.Inputs):
    """`args` and `keywords` for mla_attention, and what it should return.

    `real` holds the queries and keys of each sequence, and `plain` the same rounded as docs/api/mla.md allows.
    """

    function = staticmethod(mla_attention)

    def _make_q_and_caches(self):
        case = self.case
        self.dtype = next((dtype for dtype in halves(case.dtype) if dtype.itemsize > 1), BF16)
        self.v_dim = 512 if case.packed else case.dims[0]
        self.channels, self.plain = (slice(case.dims[0]), slice(case.dims[0], None)), {}
        self.keywords = {"scale": SCALE, "v_dim": self.v_dim} | self.keywords
        q, k = self._draw()
        return self._make_q(q), self._make_cache(k)

    def _draw(self):
        """The tokens of all sequences, end to end."""
        case, width = self.case, sum(self.case.dims)
        q = self.rng.normal(size=(sum(self.q_lens), case.heads[0], width)) * case.q_magnitude
        k = self.rng.normal(size=(sum(case.lengths), case.heads[1], width))
        if case.growth:
            q[..., -1] = 1 / SCALE
            k[..., -1] = np.concatenate([np.linspace(0, case.growth, n) for n in case.lengths])[:, None]
        if case.packed:  # so that each group of channels has a scale of its own
            k *= np.repeat(self.rng.uniform(0.3, 1.5, (*k.shape[:2], width // 64)), 64, axis=-1)
        return q, k

    def _scale(self, kind, x, dtype, lengths, lay_out):
        """A scale that fits x [tokens, heads, width] into `dtype`: as the call takes it, and stretched like x."""
        if kind is None:
            return None, np.ones(x.shape)
        count, kv_heads = len(lengths), self.case.heads[1]
        largest = {E4M3: 400, E4M3_FNUZ: 200, E5M2: 5e4, E5M2_FNUZ: 5e4, INT8: 127}.get(dtype, 3)
        shapes = {"one": (1,), "head": (kv_heads,), "sequence": (count, kv_heads), "channel": x.shape[2:]}
        shape = (*x.shape[:2], 1) if kind == "token" else shapes.get(kind, ())
        scale = np.asarray(np.abs(x).max() / largest * self.rng.uniform(1, 2, shape), FP32)
        if kind == "token":
            return lay_out(scale), np.broadcast_to(scale, x.shape)
        if kind == "channel":
            return scale.reshape(*(1,) * (lay_out(x[..., :1]).ndim - 1), -1), np.broadcast_to(scale, x.shape)
        per_token = np.repeat(np.broadcast_to(scale, (count, kv_heads)), lengths, axis=0)
        stretched = np.broadcast_to(np.repeat(per_token, x.shape[1] // kv_heads, axis=1)[..., None], x.shape)
        return float(scale) if kind == "number" else scale, stretched

    def _scales(self, name, kinds, x, dtypes, lengths, lay_out):
        """Set the keyword, and return the scale of each value of x."""
        if isinstance(kinds, tuple):
            parts = zip(kinds, self.channels, dtypes, strict=True)
            given, stretched = zip(*(self._scale(k, x[..., c], d, lengths, lay_out) for k, c, d in parts), strict=True)
            stretched = np.concatenate(stretched, axis=-1)
        else:
            given, stretched = self._scale(kinds, x, dtypes[0], lengths, lay_out)
        self.keywords[name] = given
        return stretched.astype(np.float64)

    def _store(self, x, dtype, lay_out):
        """The argument that holds x, and the values that it has then."""
        stored = [oracle.rounded(x[..., part], to) for part, to in zip(self.channels, halves(dtype), strict=True)]
        given = tuple(map(lay_out, stored)) if isinstance(dtype, tuple) else lay_out(np.concatenate(stored, axis=-1))
        return given, np.concatenate([part.astype(np.float64) for part in stored], axis=-1)

    def _round(self, x):
        return x.astype(self.dtype).astype(np.float64)

    def _as_q(self, x):
        return x.reshape(len(self.q_lens), self.case.q_len, *x.shape[1:]) if isinstance(self.case.q_len, int) else x

    def _as_pages(self, x):
        case = self.case
        cache = filled((self.pages, case.block_size, *x.shape[1:]), x.dtype, case.filler)
        for b, values in enumerate(np.split(x, np.cumsum(case.lengths)[:-1])):
            keys = self._used_keys(b)
            entries, offsets = np.divmod(keys + self.padding[b], case.block_size)
            cache[self.table[b, entries], offsets] = values[keys]
        return cache if case.head_axis or case.heads[1] > 1 else cache[:, :, 0]

    def _make_q(self, q):
        case = self.case
        scale = self._scales("q_scale", case.q_scales, q, halves(case.dtype), self.q_lens, self._as_q)
        given, stored = self._store(q / scale, case.dtype, self._as_q)
        self.real["q"] = stored * scale
        is_exact = not isinstance(case.q_scales, tuple) and case.q_scales != "channel"
        self.plain["q"] = self.real["q"].copy() if is_exact else self._round(self.real["q"])
        return given

    def _make_cache(self, k):
        case, kinds = self.case, self.case.kv_scales
        dtype = case.kv_dtype or self.dtype
        scale = self._scales("k_scale", kinds, k, halves(BF16 if case.packed else dtype), case.lengths, self._as_pages)
        if case.packed:
            self.keywords["kv_format"] = case.packed
            rows, stored = quantise_rows(k / scale, case.packed, dtype if case.packed == "ascend_656" else E4M3)
            given = packed_pages(self._as_pages(rows), case.packed, case.filler).view(case.kv_dtype or np.uint8)
        else:
            given, stored = self._store(k / scale, dtype, self._as_pages)
            if "kv_format" in case.options:
                given = tuple(map(_as_bytes, given)) if isinstance(given, tuple) else _as_bytes(given)

        self.real["k"], self.plain["k"] = stored * scale, self._round(stored) * scale
        for kind, part in zip(halves(kinds), self.channels, strict=True):
            if kind == "channel":
                factor = scale[0, 0, part]
                self.plain["q"][..., part] = self._round(self.real["q"][..., part] * factor) / factor
            elif isinstance(kinds, tuple) or kind == "token":
                self.plain["k"][..., part] = self._round(self.real["k"][..., part])
        return given

    def _attend(self, b, q, k, weight_dtype):
        return oracle.attend(q, k, k[..., : self.v_dim], weight_dtype, **self._keywords_of(b))

    def expected(self, weight_dtype=None):
        """Exact, or as a plain implementation computes it in `weight_dtype`."""
        values = self.real if weight_dtype is None else self.plain
        qs, ks = (np.split(values[x], np.cumsum(n)[:-1]) for x, n in (("q", self.q_lens), ("k", self.case.lengths)))
        results = [self._attend(b, q, k, weight_dtype) for b, (q, k) in enumerate(zip(qs, ks, strict=True))]
        out, lse = (self._join(part) for part in zip(*results, strict=True))
        return out / self.keywords.get("out_scale", 1), lse

    def blank_out(self):
        shape = halves(self.args[0])[0].shape[:-1]
        return junk((*shape, self.v_dim), self.keywords.get("out_dtype", self.dtype))

    def check(self, out, lse):
        out_dtype = self.keywords.get("out_dtype", self.dtype)
        (exact, exact_lse), (plain, plain_lse) = self.expected(), self.expected(self.dtype)
        assert out.dtype == out_dtype
        oracle.assert_as_good_as_plain(out, exact, oracle.rounded(plain, out_dtype))
        if lse is not None:
            assert_lse_as_good_as_plain(lse, exact_lse, plain_lse)


def _as_bytes(part):
    return part.view(np.uint8) ^ np.uint8(0x80 * (part.dtype == INT8)) if part.itemsize == 1 else part


def assert_lse_as_good_as_plain(lse, exact, plain):
    """Where a plain implementation rounds no operand, the fixed bound holds."""
    if np.array_equal(plain, exact):
        return oracle.assert_lse_close(lse, exact)
    has_keys = np.isfinite(exact)
    oracle.assert_lse_close(lse[~has_keys], exact[~has_keys])
    return oracle.assert_as_good_as_plain(lse[has_keys], exact[has_keys], plain[has_keys])


class SparseInputs(Inputs):
    """For sparse_mla_attention. Each token lists random keys of its sequence, and the cache holds no others."""

    function = staticmethod(sparse_mla_attention)

    def __init__(self, case):
        super().__init__(case)
        table, owners = self.table.astype(np.int64), np.repeat(np.arange(len(case.lengths)), self.q_lens)
        if case.by_position:
            self.keywords["block_table"] = self.table
            indices, end = self.positions, table.shape[1] * case.block_size
            poisoned = end - 1  # on a page out of range
        else:
            self.keywords.pop("cu_seqlens_q", None)
            entries, offsets = np.divmod(self.positions, case.block_size)
            indices, end = table[owners[:, None], entries] * case.block_size + offsets, self.pages * case.block_size
            poisoned = np.setdiff1d(np.arange(self.pages), table)[0] * case.block_size

        invalid = [-1, -1, -(2**31), end, 2**31 - 1] + [2**32 + poisoned] * (case.index_dtype is np.int64)
        indices = np.where(self.is_used, indices, self.rng.choice(invalid, indices.shape))
        if case.topk_lens:
            self.keywords["topk_lens"] = np.array(case.topk_lens, case.index_dtype)
        self.args[2:] = [np.where(self.is_leading, indices, poisoned).astype(case.index_dtype)]

    def _make_table(self):
        case = self.case
        lengths = np.repeat(case.lengths, self.q_lens)[:, None]
        self.positions = (self.rng.random((len(lengths), case.topk)) * lengths).astype(np.int64)
        self.is_leading = np.arange(case.topk) < np.array(case.topk_lens or [case.topk])[:, None]
        self.is_used = (self.rng.random(self.positions.shape) >= case.unused) & (lengths > 0) & self.is_leading
        return super()._make_table()

    def _listed(self, b):
        """The positions that count, for each token of a sequence."""
        tokens = range(sum(self.q_lens[:b]), sum(self.q_lens[: b + 1]))
        return [self.positions[token, self.is_used[token]] for token in tokens]

    def _used_keys(self, b):
        return np.unique(np.concatenate([np.zeros(0, np.int64), *self._listed(b)]))

    def _attend(self, b, q, k, weight_dtype):
        out, lse = np.zeros((*q.shape[:2], self.v_dim)), np.zeros(q.shape[:2])
        for i, listed in enumerate(self._listed(b)):
            out[i : i + 1], lse[i : i + 1] = super()._attend(b, q[i : i + 1], k[listed], weight_dtype)
        return out, lse


def inputs_of(case):
    return Inputs(case) if case.topk is None else SparseInputs(case)
