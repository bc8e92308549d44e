"""The standard shapes of the MLA prolog, and random data for them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rtc_attn import mla_prolog, quantize
from rtc_attn.core.dtypes import Dtype
from rtc_attn.ops.mla_prolog.problem import MX_GROUP_SIZE
from rtc_attn.runtime.gpu import import_cupy

from .decode import checked_places, distance, repeated, to_host
from .mla import BLOCK_SIZE, HEAD_DIM, LATENT_DIM, ROPE_DIM

NOPE_DIM = 128
EPS = 1e-6
WEIGHT_SETS = 4
CACHE_SLOTS = 8192
DISTINCT_ROWS = 61  # of x and of a weight, drawn on the host
DISTINCT_HEADS = 3  # of w_uk


@dataclass(frozen=True)
class Layer:
    """DeepSeek-V3's, by default."""

    dtype: Dtype = Dtype.bf16  # of x and of all weights but w_uk: int8 with scales, or e4m3 with exponents
    hidden: int = 7168
    q_rank: int = 1536
    heads: int = 128

    @property
    def weight_shapes(self) -> dict[str, tuple[int, int]]:
        up = self.heads * (NOPE_DIM + ROPE_DIM)
        return {"w_dq": (self.hidden, self.q_rank), "w_dkv": (self.hidden, HEAD_DIM), "w_uq": (self.q_rank, up)}

    @property
    def weight_counts(self) -> tuple[int, int]:
        """The values in those three, and in w_uk."""
        return sum(rows * columns for rows, columns in self.weight_shapes.values()), self.heads * NOPE_DIM * LATENT_DIM


@dataclass(frozen=True)
class PrologShape:
    tokens: int
    layer: Layer = Layer()

    @property
    def flops(self) -> int:
        return 2 * self.tokens * sum(self.layer.weight_counts)

    @property
    def weight_bytes(self) -> int:
        projections, absorbed = self.layer.weight_counts
        return projections * self.layer.dtype.itemsize + absorbed * 2

    def __str__(self) -> str:
        layer = self.layer
        dtype = "MXFP8" if layer.dtype is Dtype.fp8_e4m3 else layer.dtype
        return f"{self.tokens} tokens x {layer.hidden}, {layer.heads} heads, {dtype}"


PROLOGS = {
    "L1": PrologShape(8),
    "L2": PrologShape(64),
    "L3": PrologShape(4096),
    "L1-int8": PrologShape(8, Layer(Dtype.int8)),
    "L1-mxfp8": PrologShape(8, Layer(Dtype.fp8_e4m3)),
}


def _drawn(rng: np.random.Generator, dtype: Dtype, *shape: int) -> Any:
    normal = rng.standard_normal(shape, np.float32)
    return normal.astype(dtype.numpy) if dtype.itemsize == 2 else quantize(normal, dtype, scale=1 / 32)[0]


def _drawn_scales(rng: np.random.Generator, dtype: Dtype, count: int, summed: int) -> Any:
    """For `count` tokens, or as many columns of a weight."""
    if dtype is Dtype.int8:
        return rng.uniform(1 / 40, 1 / 24, (count, 1)).astype(np.float32)
    return rng.integers(121, 124, (count, summed // MX_GROUP_SIZE), np.uint8)


def _rows(pool: Any, count: int) -> Any:
    """What `repeated` gives, on the host."""
    return pool[np.arange(count) % len(pool)]


@functools.cache
def _weight_pools(layer: Layer) -> dict[str, tuple[Any, int]]:
    """For each argument of a layer, the rows that it repeats and how many it has."""
    rng = np.random.default_rng(1)
    pools = {"w_uk": (_drawn(rng, Dtype.bf16, DISTINCT_HEADS, NOPE_DIM, LATENT_DIM), layer.heads)}
    for name, width in (("q_gamma", layer.q_rank), ("kv_gamma", LATENT_DIM)):
        pools[name] = _drawn(rng, Dtype.bf16, width), width
    for name, (rows, columns) in layer.weight_shapes.items():
        pools[name] = _drawn(rng, layer.dtype, DISTINCT_ROWS, columns), rows
        if layer.dtype.itemsize == 1:
            scales = _drawn_scales(rng, layer.dtype, columns, rows)
            pools[f"{name}_scale"] = scales.ravel() if layer.dtype is Dtype.int8 else scales, columns
    return pools


@functools.lru_cache(maxsize=1)
def _weight_sets(layer: Layer) -> list[dict[str, Any]]:
    pools = _weight_pools(layer)
    return [{name: _on_device(*pool) for name, pool in pools.items()} for _ in range(WEIGHT_SETS)]


def _on_device(pool: Any, count: int) -> Any:
    return repeated(pool.reshape(len(pool), -1), count).reshape(count, *pool.shape[1:])


class Prologs:
    """A shape's arrays on the GPU. Shapes of one layer that follow each other share their weights."""

    def __init__(self, shape: PrologShape) -> None:
        rng, layer = np.random.default_rng(0), shape.layer
        self.shape = shape
        self._pools = {name: _drawn(rng, Dtype.bf16, DISTINCT_ROWS, ROPE_DIM) for name in ("cos", "sin")}
        self._pools["x"] = _drawn(rng, layer.dtype, DISTINCT_ROWS, layer.hidden)
        if layer.dtype.itemsize == 1:
            self._pools["x_scale"] = _drawn_scales(rng, layer.dtype, DISTINCT_ROWS, layer.hidden)
        self._slots = rng.permutation(CACHE_SLOTS)[: shape.tokens]
        self._checked_tokens = checked_places(shape.tokens)
        self._checked_heads = checked_places(layer.heads)

        self.inputs = {name: repeated(pool, shape.tokens) for name, pool in self._pools.items()}
        self.inputs["slots"] = import_cupy().asarray(self._slots)
        self.weights = _weight_sets(layer)

    @staticmethod
    def new_cache() -> Any:
        return repeated(np.zeros((32, BLOCK_SIZE, HEAD_DIM), Dtype.bf16.numpy), CACHE_SLOTS // BLOCK_SIZE)

    def calls(self) -> list[Callable[[], Any]]:
        """Each returns the two parts of the query, and the cache."""
        cache = self.new_cache()

        def call(weights: dict[str, Any]) -> tuple[Any, ...]:
            return (*mla_prolog(**self.inputs, **weights, kv_cache=cache, q_eps=EPS, kv_eps=EPS).q, cache)

        return [partial(call, weights) for weights in self.weights]

    @functools.cached_property
    def _expected(self) -> tuple[Any, ...]:
        """The reference's results for a layer that has only the checked heads."""
        tokens, heads = np.array(self._checked_tokens), np.array(self._checked_heads)
        pools = _weight_pools(self.shape.layer)
        columns = (heads[:, None] * (NOPE_DIM + ROPE_DIM) + np.arange(NOPE_DIM + ROPE_DIM)).ravel()
        pools = pools | {"w_uq": (pools["w_uq"][0][:, columns], pools["w_uq"][1])}
        arrays = {name: _rows(*pool) for name, pool in pools.items()}
        arrays |= {
            name: arrays[name][kept] for name, kept in (("w_uk", heads), ("w_uq_scale", columns)) if name in arrays
        }
        arrays |= {name: pool[tokens % DISTINCT_ROWS] for name, pool in self._pools.items()}
        keys = np.zeros((1, len(tokens), HEAD_DIM), Dtype.bf16.numpy)
        q = mla_prolog(**arrays, kv_cache=keys, slots=range(len(tokens)), q_eps=EPS, kv_eps=EPS).q
        return tuple(part.astype(np.float32) for part in (*q, keys[0, :, :LATENT_DIM], keys[0, :, LATENT_DIM:]))

    def relative_error(self, results: tuple[Any, ...]) -> float:
        """The largest of the four parts of queries and keys, over the first, middle and last token and head."""
        *q, cache = results
        got = [
            np.stack([[to_host(part[t, h]) for h in self._checked_heads] for t in self._checked_tokens]) for part in q
        ]
        keys = np.stack([to_host(cache[divmod(int(self._slots[t]), BLOCK_SIZE)]) for t in self._checked_tokens])
        pairs = zip((*got, keys[:, :LATENT_DIM], keys[:, LATENT_DIM:]), self._expected, strict=True)
        return float(np.max([distance(part, exact) for part, exact in pairs]))
