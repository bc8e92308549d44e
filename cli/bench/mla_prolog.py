"""The rows of `mla_prolog`, beside the same steps under `torch.compile`."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rtc_attn import mla_prolog, quantize
from rtc_attn.core.dtypes import Dtype
from rtc_attn.ops.mla_prolog.problem import MX_GROUP_SIZE

from .data import distance, first_middle_last, repeated, to_device, to_host
from .mla import BLOCK_SIZE, HEAD_DIM, LATENT_DIM, ROPE_DIM
from .peers import as_tensor, is_installed
from .workload import Calls, Peers, Workload

NOPE_DIM = 128
EPS = 1e-6
WEIGHT_SETS = 4
CACHE_SLOTS = 8192
DISTINCT_ROWS = 61  # of x and of a weight, drawn on the host
DISTINCT_HEADS = 3  # of w_uk


@dataclass(frozen=True)
class MlaLayer:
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
class MlaPrologBenchShape:
    tokens: int
    layer: MlaLayer = MlaLayer()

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


MLA_PROLOG_SHAPES = {
    "L1": MlaPrologBenchShape(8),
    "L2": MlaPrologBenchShape(64),
    "L3": MlaPrologBenchShape(4096),
    "L1-int8": MlaPrologBenchShape(8, MlaLayer(Dtype.int8)),
    "L1-mxfp8": MlaPrologBenchShape(8, MlaLayer(Dtype.fp8_e4m3)),
}


def _random(rng: np.random.Generator, dtype: Dtype, *shape: int) -> Any:
    normal = rng.standard_normal(shape, np.float32)
    return normal.astype(dtype.numpy) if dtype.itemsize == 2 else quantize(normal, dtype, scale=1 / 32)[0]


def _random_scales(rng: np.random.Generator, dtype: Dtype, count: int, k_dim: int) -> Any:
    """For `count` tokens, or as many columns of a weight, in a GEMM that sums over `k_dim`."""
    if dtype is Dtype.int8:
        return rng.uniform(1 / 40, 1 / 24, (count, 1)).astype(np.float32)
    return rng.integers(121, 124, (count, k_dim // MX_GROUP_SIZE), np.uint8)


@functools.cache
def _weight_pools(layer: MlaLayer) -> dict[str, tuple[Any, int]]:
    """For each argument of a layer, the rows that it repeats and how many it has."""
    rng = np.random.default_rng(1)
    pools = {"w_uk": (_random(rng, Dtype.bf16, DISTINCT_HEADS, NOPE_DIM, LATENT_DIM), layer.heads)}
    for name, width in (("q_gamma", layer.q_rank), ("kv_gamma", LATENT_DIM)):
        pools[name] = _random(rng, Dtype.bf16, width), width
    for name, (rows, columns) in layer.weight_shapes.items():
        pools[name] = _random(rng, layer.dtype, DISTINCT_ROWS, columns), rows
        if layer.dtype.itemsize == 1:
            scales = _random_scales(rng, layer.dtype, columns, rows)
            pools[f"{name}_scale"] = scales.ravel() if layer.dtype is Dtype.int8 else scales, columns
    return pools


@functools.lru_cache(maxsize=1)
def _weight_sets(layer: MlaLayer) -> list[dict[str, Any]]:
    pools = _weight_pools(layer)
    return [{name: repeated(*pool) for name, pool in pools.items()} for _ in range(WEIGHT_SETS)]


class MlaPrologWorkload(Workload[MlaPrologBenchShape]):
    """A shape's arrays on the GPU. Shapes of one layer that follow each other share their weights."""

    standard_shapes = MLA_PROLOG_SHAPES

    def __init__(self, shape: MlaPrologBenchShape) -> None:
        super().__init__(shape, moved_bytes=shape.weight_bytes, flops=shape.flops)
        rng, layer = np.random.default_rng(0), shape.layer
        self._pools = {name: _random(rng, Dtype.bf16, DISTINCT_ROWS, ROPE_DIM) for name in ("cos", "sin")}
        self._pools["x"] = _random(rng, layer.dtype, DISTINCT_ROWS, layer.hidden)
        if layer.dtype.itemsize == 1:
            self._pools["x_scale"] = _random_scales(rng, layer.dtype, DISTINCT_ROWS, layer.hidden)
        self._slots = rng.permutation(CACHE_SLOTS)[: shape.tokens]
        self._checked_tokens = first_middle_last(shape.tokens)
        self._checked_heads = first_middle_last(layer.heads)

        self.inputs = {name: repeated(pool, shape.tokens) for name, pool in self._pools.items()}
        self.inputs["slots"] = to_device(self._slots)
        self.weights = _weight_sets(layer)

    @staticmethod
    def new_cache() -> Any:
        return repeated(np.zeros((32, BLOCK_SIZE, HEAD_DIM), Dtype.bf16.numpy), CACHE_SLOTS // BLOCK_SIZE)

    def our_calls(self) -> dict[str, Calls]:
        """Each returns the two parts of the query, and the cache."""
        cache = self.new_cache()

        def call(weights: dict[str, Any]) -> tuple[Any, ...]:
            return (*mla_prolog(**self.inputs, **weights, kv_cache=cache, q_eps=EPS, kv_eps=EPS).q, cache)

        return {"us": [partial(call, weights) for weights in self.weights]}

    @functools.cached_property
    def _expected(self) -> tuple[Any, ...]:
        """The reference's results for a layer that has only the checked heads."""
        tokens, heads = np.array(self._checked_tokens), np.array(self._checked_heads)
        pools = _weight_pools(self.shape.layer)
        columns = (heads[:, None] * (NOPE_DIM + ROPE_DIM) + np.arange(NOPE_DIM + ROPE_DIM)).ravel()
        pools = pools | {"w_uq": (pools["w_uq"][0][:, columns], pools["w_uq"][1])}
        arrays = {name: pool[np.arange(count) % len(pool)] for name, (pool, count) in pools.items()}
        per_head = {"w_uk": heads, "w_uq_scale": columns}
        arrays |= {name: arrays[name][kept] for name, kept in per_head.items() if name in arrays}
        arrays |= {name: pool[tokens % DISTINCT_ROWS] for name, pool in self._pools.items()}
        keys = np.zeros((1, len(tokens), HEAD_DIM), Dtype.bf16.numpy)
        q = mla_prolog(**arrays, kv_cache=keys, slots=range(len(tokens)), q_eps=EPS, kv_eps=EPS).q
        return tuple(part.astype(np.float32) for part in (*q, keys[0, :, :LATENT_DIM], keys[0, :, LATENT_DIM:]))

    def relative_error(self, results: tuple[Any, ...]) -> float:
        """The largest of the four parts of queries and keys, over the first, middle and last token and head."""
        (*q, cache), tokens = results, self._checked_tokens
        got = [np.stack([[to_host(part[t, h]) for h in self._checked_heads] for t in tokens]) for part in q]
        keys = np.stack([to_host(cache[divmod(int(self._slots[t]), BLOCK_SIZE)]) for t in tokens])
        pairs = zip((*got, keys[:, :LATENT_DIM], keys[:, LATENT_DIM:]), self._expected, strict=True)
        return float(np.max([distance(part, exact) for part, exact in pairs]))

    def peers(self) -> Peers:
        is_bf16 = self.shape.layer.dtype is Dtype.bf16
        return {"torch.compile": self._torch_compile} if is_bf16 and is_installed("torch") else {}

    def _torch_compile(self) -> Calls:
        """It has both down weights in one array, and its query stays in the order that `bmm` leaves it in."""
        import torch
        from torch.nn.functional import rms_norm

        tokens, layer, pages = self.shape.tokens, self.shape.layer, as_tensor(self.new_cache())
        x, cos, sin, slots = (as_tensor(self.inputs[name]) for name in ("x", "cos", "sin", "slots"))
        sets = [{name: as_tensor(array) for name, array in weights.items()} for weights in self.weights]
        q_gamma, kv_gamma, cache = sets[0]["q_gamma"], sets[0]["kv_gamma"], pages.view(-1, pages.shape[-1])

        def rotated(heads: Any) -> Any:
            even, odd = heads[..., 0::2], heads[..., 1::2]
            return torch.cat([even, odd], -1) * cos[:, None] + torch.cat([-odd, even], -1) * sin[:, None]

        def step(w_down: Any, w_uq: Any, w_uk: Any) -> tuple[Any, Any]:
            cq, latent, rope = (x @ w_down).split([layer.q_rank, LATENT_DIM, ROPE_DIM], -1)
            up = (rms_norm(cq, (layer.q_rank,), q_gamma, EPS) @ w_uq).view(tokens, layer.heads, NOPE_DIM + ROPE_DIM)
            latent = rms_norm(latent, (LATENT_DIM,), kv_gamma, EPS)
            cache[slots] = torch.cat([latent, rotated(rope[:, None])[:, 0]], -1)
            return torch.bmm(up[..., :NOPE_DIM].transpose(0, 1), w_uk), rotated(up[..., NOPE_DIM:])

        compiled = torch.compile(step, dynamic=False)

        def run(*weights: Any) -> tuple[Any, Any, Any]:
            query, query_rope = compiled(*weights)
            return query.transpose(0, 1), query_rope, pages

        return [partial(run, torch.cat([w["w_dq"], w["w_dkv"]], 1), w["w_uq"], w["w_uk"]) for w in sets]
