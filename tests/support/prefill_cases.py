"""The cases with many query tokens. Each runs through paged_attention and through attention.

Tiles hold up to 192 rows and 128 keys, so lengths of a few hundred reach first, inner and last tiles.
"""

from dataclasses import replace

import ml_dtypes
import numpy as np

from rtc_attn import attention
from tests.support.arrays import junk
from tests.support.decode_cases import Case, Inputs, full_bias, key_bias, sinks, slopes, slopes_of_sequences, trees
from tests.support.oracle import BF16, E4M3, E5M2_FNUZ, FP16, INT8


def long(name, lengths=(300, 70, 0, 129), q_len=70, heads=(4, 2), **more):
    return Case(name, lengths=lengths, q_len=q_len, heads=heads, **more)


def ragged(name, lengths=(333, 40, 0, 200, 90, 3, 150), q_len=(140, 1, 2, 0, 90, 9, 3), **more):
    return long(name, lengths, q_len, **more)


def wide(name, dims, **more):
    return long(name, lengths=(200, 35), q_len=40, heads=(2, 1), dims=dims, **more)


def random_mask(rng, b, hq, sq, sk):
    mask = rng.random((b, 1, sq, sk)) < 0.5
    mask[:, :, ::7] = False
    return mask


def shared_bias(rng, b, hq, sq, sk):
    """As in T5. In some rows, every key has the most negative value."""
    bias = rng.normal(size=(1, hq, sq, sk)).astype(BF16)
    bias[:, :, ::5, ::3] = bias[:, :, ::9] = ml_dtypes.finfo(BF16).min
    return bias


OPEN = {"causal": False}
ONE_SPLIT = {"num_splits": 1}
CASES = [
    long("plain"),
    long("square", lengths=(384, 384), q_len=384, heads=(2, 2)),
    long("llama", heads=(8, 2), dims=(128, 128)),
    long("fp16", dtype=FP16, dims=(128, 128)),
    long("not causal", options=OPEN),
    long("more queries than keys", lengths=(3, 1, 130), q_len=239),
    long("many short sequences", lengths=tuple(n * 7 % 45 for n in range(40)), q_len=20, heads=(2, 1)),
    long("hnd", layout="HND", index_dtype=np.int64),
    long("sharp softmax", q_magnitude=30),
    long("logits that leap by hundreds", lengths=(700, 300), q_magnitude=400),
    long("sharp softmax in fp16", lengths=(700, 300), dtype=FP16, q_magnitude=6),
    long("negative scale", options={"scale": -0.2}),
    long("scale of zero", options={"scale": 0.0}),
    long("mha and block 1", heads=(3, 3), block_size=1),
    long("gqa 7 and block 53", heads=(14, 2), q_len=40, block_size=53),
    long("gqa 200 and block 256", lengths=(300,), heads=(200, 1), q_len=3, block_size=256),
    long("block 24", block_size=24, dims=(128, 128)),
    wide("head 8", (8, 8)),
    wide("head 72", (72, 72), dtype=FP16),
    wide("head 192/128", (192, 128)),
    wide("head 256", (256, 256)),
    wide("head 256, block 5", (256, 256), block_size=5),
    wide("head 24/264", (24, 264)),
    wide("head 512", (512, 512)),
    ragged("packed"),
    ragged("packed, not causal", options=OPEN, index_dtype=np.int64),
    ragged("packed, gqa 1", heads=(2, 2), dims=(128, 128)),
    ragged("packed, more sequences than threads", lengths=(9, 30) * 300, q_len=(9, 0, 1) * 200, heads=(2, 1)),
    ragged("packed with window and padding", padding=(5, 0, 3, 100, 16, 31, 1), options={"window": (50, 0)}),
    long("window", lengths=(700, 90), options={"window": (300, -1)}),
    long("window of one key", options={"window": (0, 0)}),
    long("two-sided window", lengths=(400, 80), q_len=200, options={"window": (150, 140), **OPEN}),
    long("chunk", options={"chunk": 32}),
    long("chunk, not causal", lengths=(600, 20), options={"chunk": 280, **OPEN}),
    long("left padding", padding=(5, 200, 3, 127), options={"chunk": 200}),
    long("left padding and block 3", padding=(5, 200, 3, 127), block_size=3),
    long("sinks", arrays={"sinks": sinks(BF16)}),
    ragged("fp8 sinks and splits", arrays={"sinks": sinks(E4M3)}, options={"num_splits": 2}),
    long("alibi", arrays={"alibi_slopes": slopes}),
    long("alibi for each sequence", arrays={"alibi_slopes": slopes_of_sequences}),
    long("alibi over many tiles", lengths=(700, 450), q_len=300, arrays={"alibi_slopes": slopes}, options=OPEN),
    ragged("alibi, packed, with splits", arrays={"alibi_slopes": slopes}, options={"num_splits": 2}),
    long("softcap", q_magnitude=8, options={"softcap": 5.0}),
    long("softcap far above the scores", options={"softcap": 50.0}),
    long("bias", arrays={"bias": full_bias}),
    long("bias of the most negative float", arrays={"bias": key_bias}),
    long(
        "alibi, softcap, bias and padding",
        padding=(2, 7, 0, 19),
        dims=(128, 128),
        arrays={"alibi_slopes": slopes, "bias": full_bias},
        options={"softcap": 3},
    ),
    long("tree", lengths=(100, 40), q_len=40, arrays={"tree_mask": trees}),
    long("tree over several tiles", lengths=(500, 150, 263), q_len=150, arrays={"tree_mask": trees}),
    long("shared tree and a bias", lengths=(300, 70), arrays={"tree_mask": lambda *a: trees(*a)[0], "bias": full_bias}),
    long("tree and splits", lengths=(900, 70), arrays={"tree_mask": trees}, options={"num_splits": 3, "softcap": 9.0}),
    long("tree with a window", lengths=(100, 40), q_len=40, arrays={"tree_mask": trees}, options={"window": (3, 0)}),
    long("e4m3 keys", kv_dtype=E4M3, dims=(128, 128), kv_scales="number"),
    long(
        "e4m3 keys, many tiles", lengths=(900, 20), kv_dtype=E4M3, dims=(128, 128), kv_scales="one", options=ONE_SPLIT
    ),
    long(
        "e4m3 keys, q beyond fp16", kv_dtype=E4M3, kv_scales="number", q_magnitude=2.0**30, options={"scale": 2.0**-33}
    ),
    wide("int8 keys, head 256", (256, 256), kv_dtype=INT8, kv_scales="head"),
    ragged("e4m3 keys, per token", kv_dtype=E4M3, kv_scales="token", layout="HND"),
    long("e4m3 keys, tiny values", kv_dtype=E4M3, kv_scales="token", v_magnitude=1e-7, dtype=FP16),
    long("e5m2fnuz keys", kv_dtype=E5M2_FNUZ, kv_scales="sequence", block_size=7),
    wide("offset uint8, head 80/16", (80, 16), kv_dtype=INT8, kv_scales="head", options={"kv_format": "uint8_offset"}),
    long("scaled 16-bit data", kv_scales="token", q_scales="token"),
    ragged("int8 q", dtype=INT8, kv_dtype=INT8, kv_scales="head", q_scales="sequence"),
    long("fp8 out", options={"out_dtype": E4M3, "out_scale": 0.004}),
    ragged("int8 out", options={"out_dtype": INT8}, arrays={"out_scale": lambda *_: np.array([0.03], np.float32)}),
    long("fp32 out", options={"out_dtype": np.dtype(np.float32)}),
    long("few queries over many keys", lengths=(3000,), q_len=20, heads=(2, 1)),
    long("three splits", lengths=(900, 100), options={"num_splits": 3}),
    ragged("batch invariant", options={"batch_invariant": True}),
    ragged("wrong hints", options={"num_splits": 1000, "max_seqlen_k": 200, "max_seqlen_q": 1}),
    ragged("other wrong hints", options={"max_seqlen_k": 10**9, "max_seqlen_q": 33}),
]
ONLY_UNPAGED = [
    long("dense mask", arrays={"mask": random_mask}, options=OPEN),
    long("dense mask and bias", arrays={"mask": random_mask, "bias": full_bias}),
    # With rows of a multiple of 16 bytes, Hopper needs no copy of these.
    long("aligned mask", lengths=(304, 70, 0), arrays={"mask": random_mask}, options=OPEN),
    long("aligned mask with padding", lengths=(304, 90), padding=(5, 37), arrays={"mask": random_mask}),
    long("aligned bias", lengths=(301, 70, 0), arrays={"bias": full_bias}),
    long("aligned bias and a window", lengths=(397, 99), arrays={"bias": full_bias}, options={"window": (133, 0)}),
    long("aligned bias for all", lengths=(264, 70, 200), q_len=200, arrays={"bias": shared_bias}, options=OPEN),
    long("decode", q_len=1),
    long("decode with a mask", q_len=3, arrays={"mask": random_mask}, padding=(1, 0, 4, 9)),
    ragged("packed decode", q_len=(1, 1, 0, 2, 1, 1, 1)),
]
# Head sizes that are padded, which pages cannot have. Other cases have the padded sizes, and so the same kernels.
PADDED_HEADS = [
    wide("head 1/3", (1, 3)),
    wide("head 63/64", (63, 64), arrays={"bias": full_bias}),
    wide("head 19/257", (19, 257)),
    long("head 64/57, decode", q_len=1, dims=(64, 57)),
    ragged("head 60, packed, fp8 out", dims=(60, 60), options={"out_dtype": E4M3, "out_scale": 0.02}),
    wide("head 120/113, e4m3 keys", (120, 113), kv_dtype=E4M3, kv_scales="number"),
    wide("head 72/8, offset uint8", (72, 8), kv_dtype=INT8, kv_scales="head", options={"kv_format": "uint8_offset"}),
]


def fp8(case):
    return replace(case, dtype=E4M3, kv_dtype=E4M3, kv_scales=case.kv_scales or "sequence", q_scales="sequence")


FP8_CASES = [
    fp8(long("fp8", dims=(128, 128))),
    fp8(ragged("fp8, packed", dims=(128, 128), options={"window": (200, 0)})),
    fp8(long("fp8, head 64, splits and sinks", arrays={"sinks": sinks(BF16)}, options={"num_splits": 2})),
    fp8(long("fp8, per token and capped", kv_scales="token", options={"softcap": 10.0})),
    fp8(long("fp8, tree and block 7", lengths=(300, 70), block_size=7, arrays={"tree_mask": trees})),
    fp8(long("fp8, sharp", lengths=(900, 300), dims=(128, 128), code_step=64, options={"scale": 0.3, **ONE_SPLIT})),
    fp8(wide("fp8, head 208/80", (208, 80))),
    fp8(wide("fp8, head 256", (256, 256))),
    fp8(
        long(
            "fp8, head 256, promoted twice", lengths=(2400,), q_len=40, heads=(1, 1), dims=(256, 256), options=ONE_SPLIT
        )
    ),
]


class UnpagedInputs(Inputs):
    """The same sequences for `attention`, with junk before and after the keys of each."""

    function = staticmethod(attention)

    def __init__(self, case, spare=3):
        super().__init__(case)
        q, k_cache, v_cache, table, seq_lens = self.args
        self.keywords |= {"causal": case.options.get("causal", True), "seq_lens_k": seq_lens}
        capacity = seq_lens + spare if self.is_packed else np.full_like(seq_lens, seq_lens.max() + spare)
        if self.is_packed:
            self.keywords["cu_seqlens_k"] = np.cumsum([0, *capacity]).astype(case.index_dtype)
        is_hnd = self.keywords.pop("layout") == "HND"

        def unpaged(cache):
            pages = cache.swapaxes(1, 2) if is_hnd else cache
            rows = [junk((n, *pages.shape[2:]), pages.dtype if pages.dtype != np.uint8 else INT8) for n in capacity]
            for b, row in enumerate(rows):
                slots = self._used_keys(b) + self.padding[b]
                row[slots] = pages[table[b, slots // case.block_size], slots % case.block_size].view(row.dtype)
            joined = (np.concatenate if self.is_packed else np.stack)(rows).view(cache.dtype)
            return np.ascontiguousarray(joined.swapaxes(-2, -3)).swapaxes(-2, -3) if is_hnd else joined

        self.args = [q, unpaged(k_cache), unpaged(v_cache)]
        if case.kv_scales == "token":
            self.keywords |= {name: unpaged(self.keywords[name]) for name in ("k_scale", "v_scale")}
