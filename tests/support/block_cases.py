"""A layer that is served step by step, and an oracle that keeps each sequence's whole history beside it.

Nothing here shares code with the package. Pages are shuffled, and unused slots hold NaN or junk.
"""

import ml_dtypes
import numpy as np
import pytest

from rtc_attn import block_attention
from rtc_attn.compat.paddle import block_multihead_attention
from tests.support import oracle
from tests.support.arrays import starts_of
from tests.support.oracle import BF16, E4M3, UINT8, assert_attends
from tests.support.plain_rope import rotate
from tests.support.rounding import real, steps_apart, to_bytes, to_half

HEADS, KV_HEADS, HEAD_DIM, BLOCK_SIZE, ROW_PAGES = SIZES = 8, 2, 64, 16, 6
WIDTH, ROW_SLOTS = (HEADS + 2 * KV_HEADS) * HEAD_DIM, ROW_PAGES * BLOCK_SIZE
ORACLE_KEYWORDS = ("causal", "scale", "window", "chunk", "softcap", "alibi_slopes", "sinks")


def angles(positions, pairs, theta=10000.0):
    return np.arange(positions)[:, None] * theta ** (-np.arange(pairs) / pairs)


class Layer:
    """The weights, caches and history of a layer. `step` runs block_attention, and checks all that it gives."""

    def __init__(self, backend, sequences=3, *, dtype=BF16, kv_dtype=None, layout="NHD", prefix=0, **options):
        self.backend, self.dtype, self.kv_dtype, self.layout = backend, dtype, kv_dtype or dtype, layout
        self.rng = rng = np.random.default_rng(options.pop("seed", 6))
        self.heads, self.kv_heads, self.head_dim, block_size, row_pages = options.pop("sizes", SIZES)
        self.width, self.row_slots = (self.heads + 2 * self.kv_heads) * self.head_dim, row_pages * block_size
        self.is_quantised, self.is_dynamic = self.kv_dtype.itemsize == 1, options.pop("dynamic", False)
        self.table = rng.permutation(sequences * row_pages).astype(np.int32).reshape(sequences, -1)
        shape = (self.table.size, block_size, self.kv_heads, self.head_dim)
        self.blank = np.full(shape, 0x7F7F if self.is_quantised else -1).astype(f"u{self.kv_dtype.itemsize}")
        self.caches = [backend.put(self.laid(self.blank.view(self.kv_dtype)).copy()) for _ in "kv"]
        self.history = [np.zeros((2, 0, self.kv_heads, self.head_dim)) for _ in range(sequences)]
        self.prefix = rng.normal(size=(2, sequences, prefix, self.kv_heads, self.head_dim)).astype(dtype)

        self.qkv_scale = rng.uniform(5e-4, 1e-3, self.width).astype(np.float32) if options.pop("int32", False) else None
        self.qkv_bias = rng.normal(scale=0.3, size=self.width).astype(dtype)
        self.interleaved, table_dtype = options.pop("interleaved", False), options.pop("table_dtype", np.float32)
        theta = angles(self.row_slots, options.pop("rotary", self.head_dim) // 2)
        self.cos, self.sin = np.cos(theta).astype(table_dtype), np.sin(theta).astype(table_dtype)
        self.scales = np.broadcast_to(rng.uniform(0.03, 0.04, (2, 1, self.kv_heads)), (2, sequences, self.kv_heads))
        self.scales = self.scales.astype(np.float32, order="C")
        given = np.full_like(self.scales, np.nan) if self.is_dynamic else self.scales[:, 0]
        self.device_scales = [backend.put(side) for side in given]
        self.quant_scales = [backend.put(1 / side) for side in given]  # for Paddle
        self.options = options

    def laid(self, x):
        return x.swapaxes(1, 2) if self.layout == "HND" else x

    def draw(self, tokens):
        qkv = self.rng.normal(size=(tokens, self.width))
        return qkv.astype(self.dtype) if self.qkv_scale is None else (qkv * 1300).astype(np.int32)

    def lengths(self, counts):
        olds = [history.shape[1] for history in self.history]
        return np.array([(old or self.prefix.shape[2] * (n > 0)) + n for old, n in zip(olds, counts, strict=True)])

    def keywords(self):
        keywords = {"layout": self.layout, "qkv_bias": self.qkv_bias, "cos": self.cos, "sin": self.sin}
        keywords |= {"interleaved": self.interleaved, "qkv_scale": self.qkv_scale, "compute_dtype": self.dtype}
        if self.prefix.size:
            keywords |= {"k_prefix": self.laid(self.prefix[0]), "v_prefix": self.laid(self.prefix[1])}
        if self.is_quantised:
            keywords |= dict(zip(("k_scale", "v_scale"), self.device_scales, strict=True))
            keywords |= {
                "dynamic_scales": self.is_dynamic,
                "kv_format": "uint8_offset" if self.kv_dtype == UINT8 else None,
            }
        return keywords | self.options

    def placed(self, arguments):
        """On the back end, where the caches and scales are already."""
        kept = [id(x) for x in (*self.caches, *self.device_scales, *self.quant_scales)]
        return {name: x if id(x) in kept else self.backend.put(x) for name, x in arguments.items()}

    def call(self, qkv, counts, **keywords):
        arrays = {"block_table": self.table, "seq_lens": self.lengths(counts), "cu_seqlens_q": starts_of(counts)}
        out = block_attention(self.backend.put(qkv), *self.caches, **self.placed(arrays | self.keywords() | keywords))
        return tuple(map(self.backend.get, out)) if isinstance(out, tuple) else self.backend.get(out)

    def assert_refuses(self, message, qkv=None, **keywords):
        """A decode step, and before anything is written."""
        before = self.stored()
        with pytest.raises((TypeError, ValueError), match=message):
            self.call(self.draw(3) if qkv is None else qkv, (1, 1, 1), **keywords)
        oracle.assert_same_bits(self.stored(), before)

    def stored(self):
        """Both caches as [2, sequences, slots, Hk, D]."""
        caches = np.stack([self.laid(self.backend.get(cache)) for cache in self.caches])
        return caches[:, self.table].reshape(2, len(self.table), self.row_slots, self.kv_heads, self.head_dim)

    def biased(self, rows):
        x = real(rows) if self.qkv_scale is None else to_half(rows.astype(np.float32) * self.qkv_scale, self.dtype)
        return to_half(x + real(self.qkv_bias), self.dtype).reshape(len(rows), -1, self.head_dim)

    def projected(self, rows, first):
        x, positions = self.biased(rows), slice(first, first + len(rows))
        rotated = rotate(x[:, : -self.kv_heads], self.cos, self.sin, positions, self.interleaved)
        return np.concatenate([to_half(rotated, self.dtype), x[:, -self.kv_heads :]], axis=1)

    def remember(self, sequence, rows):
        """Add a sequence's rows of qkv to its history, and return their q."""
        history = self.history[sequence]
        is_prompt = history.shape[1] == 0
        history = real(self.prefix[:, sequence]) if is_prompt else history
        x = self.projected(rows, history.shape[1] - self.prefix.shape[2])
        new = np.stack(np.split(x[:, self.heads :], 2, axis=1))
        if is_prompt and self.is_dynamic:
            self.scales[:, sequence] = np.abs(new).max(axis=(1, 3)) / (448 if self.kv_dtype == E4M3 else 127)
            found = [self.backend.get(side)[sequence] for side in self.device_scales]
            np.testing.assert_allclose(found, self.scales[:, sequence], rtol=1e-6)
        self.history[sequence] = np.concatenate([history, new], axis=1)
        return x[:, : self.heads]

    def quantised(self, x):
        return to_bytes(x, self.kv_dtype, self.options.get("rounding") == "half_away")

    def checked_keys(self, sequence, stored):
        """The real keys and values that the cache holds for a sequence, which are those of its history."""
        history = self.history[sequence]
        used, unused = np.split(stored[:, sequence], [history.shape[1]], axis=1)
        assert (unused.view(self.blank.dtype) == self.blank.flat[0]).all()
        if not self.is_quantised:
            np.testing.assert_allclose(real(used), history, rtol=float(ml_dtypes.finfo(self.dtype).eps), atol=1e-6)
            return history
        scales = self.scales[:, sequence, None, :, None]
        assert steps_apart(used, self.quantised(history / scales)) <= 1
        return real(used) * scales

    def check_attention(self, got, sequence, q, keys, bias=None, causal=True, **_hints):
        if bias is not None:
            bias = np.broadcast_to(bias[sequence], (self.heads, max(len(q), bias.shape[2]), bias.shape[3]))
        options = {name: self.options[name] for name in ORACLE_KEYWORDS if name in self.options}
        assert_attends(got.reshape(q.shape), q, *keys, self.dtype, **{"bias": bias, "causal": causal} | options)

    def step(self, counts, qkv=None, **keywords):
        qkv = self.draw(sum(counts)) if qkv is None else qkv
        out = self.call(qkv, counts, **keywords)
        self.check(out, qkv, counts, **keywords)
        return out

    def check(self, out, qkv, counts, **keywords):
        assert (out.shape, out.dtype) == ((*qkv.shape[:-1], self.heads * self.head_dim), self.dtype)
        stored, starts = self.stored(), starts_of(counts)
        for sequence, count in enumerate(counts):
            rows = slice(starts[sequence], starts[sequence + 1])
            q = self.remember(sequence, qkv.reshape(-1, self.width)[rows]) if count else None
            keys = self.checked_keys(sequence, stored)
            if count:
                self.check_attention(out.reshape(-1, self.heads * self.head_dim)[rows], sequence, q, keys, **keywords)


PROMPT_POSITIONS = 24  # an interleaved table covers no more


class PaddleLayer(Layer):
    """The same layer through block_multihead_attention, with Paddle's rules in the oracle."""

    def __init__(self, backend, sequences=3, **options):
        super().__init__(backend, sequences, layout="HND", **options)
        tables = np.stack([self.cos, self.sin])[:, None, :, None]
        self.rope_emb = tables[:, :, :PROMPT_POSITIONS].copy() if self.interleaved else np.tile(tables, 2)

    def arguments(self, qkv, counts):
        cached = np.array([max(history.shape[1] - self.prefix.shape[2], 0) for history in self.history], np.int32)
        counts, starts = np.array(counts, np.int32), starts_of(counts)
        offsets = np.arange(len(counts), dtype=np.int32) * 64 - starts[:-1]
        arguments = {"qkv": qkv, "key_cache": self.caches[0], "value_cache": self.caches[1]}
        arguments |= {"seq_lens_encoder": (counts * (cached == 0))[:, None], "seq_lens_decoder": cached[:, None]}
        arguments |= {"seq_lens_this_time": counts, "padding_offsets": offsets.repeat(counts), "cum_offsets": offsets}
        arguments |= {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "block_tables": self.table, "max_seq_len": 64}
        arguments |= {"qkv_out_scale": self.qkv_scale, "qkv_bias": self.qkv_bias, "compute_dtype": "bf16"}
        arguments |= {"rope_emb": self.rope_emb, "use_neox_style": not self.interleaved, "block_size": BLOCK_SIZE}
        if self.prefix.size:
            arguments |= {"pre_key_cache": self.laid(self.prefix[0]), "pre_value_cache": self.laid(self.prefix[1])}
        if self.is_quantised:
            names = [f"cache_{side}_{kind}_scales" for kind in ("quant", "dequant") for side in "kv"]
            arguments |= dict(zip(names, self.quant_scales + self.device_scales, strict=True))
        return arguments | {"use_dynamic_cachekv_quant": self.is_dynamic}

    def call(self, qkv, counts, host=None, **keywords):
        """`host` holds arguments that stay on the host."""
        given = self.placed(self.arguments(qkv, counts) | keywords)
        out, *same = block_multihead_attention(**given, **host or {})
        assert all(x is given[name] for x, name in zip(same, ("qkv", "key_cache", "value_cache"), strict=True))
        self.qkv_after = self.backend.get(given["qkv"])
        return self.backend.get(out)

    def quantised(self, x):
        return to_bytes(x, UINT8, low=-127)

    def check_attention(self, got, sequence, q, keys, mask=None, tgt_mask=None, **_):
        history = self.history[sequence]
        is_prompt = history.shape[1] == self.prefix.shape[2] + len(q)
        keys = history if is_prompt else np.concatenate([keys[:, :-1], history[:, -1:]], axis=1)
        bias = mask if is_prompt else tgt_mask
        super().check_attention(got, sequence, q, keys, bias, causal=bias is None)
