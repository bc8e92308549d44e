"""The cases of sparse_attention and select_keys. As in decode_cases.py, whatever must not be read holds NaN."""

import zlib
from dataclasses import dataclass, field

import numpy as np

from rtc_attn import select_keys, sparse_attention
from tests.support import decode_cases, oracle
from tests.support.arrays import junk
from tests.support.decode_cases import LONG, sinks, slopes_of_sequences
from tests.support.oracle import BF16, E4M3, E5M2, FP16, INT8


@dataclass(frozen=True)
class Case(decode_cases.Case):
    entries: int = 40
    index_block: int = 1
    list_heads: int | None = 2  # None leaves the axis out


ATTENTION = [
    Case("plain"),
    Case("minimax", lengths=(700, 129, 5), heads=(32, 2), dims=(128, 128), entries=4, index_block=128),
    Case("one list for all heads", list_heads=1, index_block=4, index_dtype=np.int64, layout="HND"),
    Case("no axis of heads", list_heads=None, block_size=53, index_block=7, entries=9),
    Case("one long list", lengths=(3000,), entries=1500),
    Case("more tokens than warps", lengths=tuple(n * 7 % 45 for n in range(60)), entries=20),
    Case("one entry", entries=1, block_size=1),
    Case("a block beyond every length", entries=2, index_block=1000),
    Case("five tokens", q_len=5, index_block=8, entries=6),
    Case("five tokens, not causal", q_len=5, index_block=8, entries=6, options={"causal": False}),
    Case("packed", q_len=(1, 1, 0, 30, 16, 2), index_block=4, entries=12),
    Case("window and chunk", lengths=LONG, q_len=3, index_block=16, options={"window": (100, 0), "chunk": 120}),
    Case("sharp softmax and sinks", q_magnitude=30, arrays={"sinks": sinks(BF16)}),
    Case(
        "alibi and softcap",
        q_len=2,
        index_block=3,
        arrays={"alibi_slopes": slopes_of_sequences},
        options={"softcap": 3},
    ),
    Case("scaled 16-bit data", kv_scales="sequence", q_scales="token", q_len=2),
    Case("e4m3, per token", kv_dtype=E4M3, kv_scales="token", index_block=4),
    Case("fp8 q, k and v", dtype=E4M3, kv_dtype=E4M3, kv_scales="token", q_scales="number"),
    Case("int8 out", options={"out_dtype": INT8, "out_scale": 0.03}),
    Case("batch invariant", lengths=(900, 0, 30), entries=600, options={"batch_invariant": True}),
]
# Each of these takes another kernel.
MORE_ATTENTION = [
    Case("qwen", lengths=LONG, heads=(16, 2), dims=(256, 256), list_heads=None, index_block=4),
    Case("mha 192/128", heads=(2, 2), dims=(192, 128), dtype=FP16),
    Case("gqa 24, int8", heads=(24, 1), list_heads=1, kv_dtype=INT8, kv_scales="head"),
]


class AttentionInputs(decode_cases.Inputs):
    function = staticmethod(sparse_attention)

    def __init__(self, case):
        rng, self.lists = np.random.default_rng(zlib.crc32(case.name.encode()) + 1), []
        q_lens = case.q_len if isinstance(case.q_len, tuple) else (case.q_len or 1,) * len(case.lengths)
        for length, q_len in zip(case.lengths, q_lens, strict=True):
            shape, blocks = (q_len, case.list_heads or 1, case.entries), length // case.index_block + 2
            unused = rng.choice([-1, -7, np.iinfo(case.index_dtype).max, np.iinfo(case.index_dtype).min], shape)
            is_unused = rng.random(shape) < rng.choice([0, 0.3, 0.9], (*shape[:2], 1))
            self.lists.append(np.where(is_unused, unused, rng.integers(blocks, size=shape)).astype(case.index_dtype))
        super().__init__(case)
        indices = self._join(self.lists)
        self.args.append(indices if case.list_heads else indices[..., 0, :])
        self.keywords["index_block"] = case.index_block

    def _times_listed(self, b):
        """[Sq, heads of the lists, Sk]"""
        blocks = np.arange(self.case.lengths[b]) // self.case.index_block
        return (self.lists[b][..., None] == blocks).sum(axis=2)

    def _used_keys(self, b):
        keys = super()._used_keys(b)
        return keys[self._times_listed(b).any(axis=(0, 1))[keys]]

    def _keywords_of(self, b):
        """A key that is listed twice has twice the weight."""
        with np.errstate(divide="ignore"):
            bias = np.log(self._times_listed(b)).swapaxes(0, 1)
        return super()._keywords_of(b) | {"bias": bias.repeat(self.case.heads[0] // len(bias), axis=0)}


@dataclass(frozen=True)
class SelectionCase:
    name: str
    lengths: tuple = (300, 1, 0, 41, 40, 1000)
    q_len: int | tuple | None = None  # a tuple packs q
    heads: int = 6
    head_dim: int = 64
    topk: int = 40
    block_size: int = 16
    dtype: np.dtype = BF16
    kv_dtype: np.dtype | None = None
    scales: bool = False
    index_dtype: type = np.int32
    options: dict = field(default_factory=dict)


SELECTION = [
    SelectionCase("plain"),
    SelectionCase(
        "deepseek", heads=64, head_dim=128, dtype=E4M3, scales=True, block_size=64, options={"kv_format": "deepgemm"}
    ),
    SelectionCase("packed e4m3", q_len=(9, 1, 0, 3, 2, 6), heads=50, head_dim=128, dtype=E4M3, scales=True),
    SelectionCase("one key", topk=1, block_size=1, index_dtype=np.int64),
    SelectionCase("nearly all keys", lengths=(9001, 9000), topk=8999, block_size=53),
    SelectionCase("three tokens", q_len=3, scales=True),
    SelectionCase("not causal", q_len=3, options={"causal": False}),
    SelectionCase("packed", q_len=(20, 1, 0, 5, 2, 1)),
    SelectionCase("150 heads of 48 in int8", heads=150, head_dim=48, kv_dtype=INT8, scales=True, lengths=(290, 70)),
]
MORE_SELECTION = [
    SelectionCase("one head of 8", heads=1, head_dim=8, dtype=FP16),
    SelectionCase("heads of 512", heads=9, head_dim=512, lengths=(100,)),
    SelectionCase("heads of 256 in e5m2", heads=4, head_dim=256, kv_dtype=E5M2, lengths=(100, 77)),
]


class SelectionInputs:
    """Small integers, and scales that are powers of two of either sign. So every score is exact, and many are equal."""

    def __init__(self, case):
        self.case, rng = case, np.random.default_rng(zlib.crc32(case.name.encode()))
        self.q_lens = case.q_len if isinstance(case.q_len, tuple) else (case.q_len or 1,) * len(case.lengths)
        self.keywords = {"topk": case.topk} | case.options

        def draw(*rows, dtype):
            scale = rng.choice([-1, 0.5, 1, 2] if case.scales else [1], rows).astype(np.float32)
            return rng.integers(-2, 3, (*rows, case.head_dim)).astype(dtype), scale

        tokens = (len(case.lengths), case.q_len) if isinstance(case.q_len, int) else (sum(self.q_lens),)
        self.q, self.q_scale = draw(*tokens, case.heads, dtype=case.dtype)
        self.weights = rng.integers(-2, 4, (*tokens, case.heads)).astype(np.float32)
        self.keys = [draw(length, dtype=case.kv_dtype or case.dtype) for length in case.lengths]
        if isinstance(case.q_len, tuple):
            self.keywords["cu_seqlens_q"] = np.cumsum([0, *self.q_lens]).astype(case.index_dtype)
        self.args = [self.q, None, self.weights, None, np.array(case.lengths, case.index_dtype)]
        self.store_keys(rng)

    def store_keys(self, rng):
        case = self.case
        counts = [-(-length // case.block_size) for length in case.lengths]
        pages, table = sum(counts) + 1, np.full((len(counts), max(counts) + 1), -1, case.index_dtype)
        cache = junk((pages, case.block_size, case.head_dim), self.keys[0][0].dtype)
        scales, free = junk((pages, case.block_size), np.dtype(np.float32)), iter(rng.permutation(pages))
        for row, count, (keys, scale) in zip(table, counts, self.keys, strict=True):
            row[:count] = [next(free) for _ in range(count)]
            entries, offsets = np.divmod(np.arange(len(keys)), case.block_size)
            cache[row[entries], offsets], scales[row[entries], offsets] = keys, scale
        if case.scales:
            self.keywords |= {"q_scale": self.q_scale[..., None], "k_scale": scales}
        if case.options.get("kv_format") == "deepgemm":
            parts = cache, self.keywords.pop("k_scale")
            cache = np.hstack([x.view(np.uint8).reshape(pages, -1) for x in parts]).reshape(
                pages, case.block_size, 1, -1
            )
        self.args[1], self.args[3] = cache, table

    def scores(self):
        """Of each token's visible keys."""
        q = (self.q.astype(np.float64) * self.q_scale[..., None]).reshape(-1, *self.q.shape[-2:])
        tokens = zip(q, self.weights.reshape(len(q), -1), strict=True)
        for (keys, scale), q_len in zip(self.keys, self.q_lens, strict=True):
            for later in reversed(range(q_len)):
                heads, weights = next(tokens)
                seen = max(len(keys) - later, 0) if self.case.options.get("causal", True) else len(keys)
                yield weights @ np.maximum(heads @ (keys.astype(np.float64) * scale[:, None])[:seen].T, 0)

    def expected(self):
        best = [sorted(np.argsort(-scores, kind="stable")[: self.case.topk]) for scores in self.scores()]
        padded = [positions + [-1] * (self.case.topk - len(positions)) for positions in best]
        return np.array(padded, np.int32).reshape(*self.q.shape[:-2], -1)

    def run(self, backend, **more):
        return backend.call(select_keys, *self.args, **self.keywords | more)

    def run_into_junk_and_check(self, backend):
        expected = self.expected()
        oracle.assert_same_bits(self.run(backend, out=np.full_like(expected, -9)), expected)
