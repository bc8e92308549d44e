"""The rows of real models' calls: short sequences, unusual heads, a soft cap, ALiBi, a dense mask and a bias."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from rtc_attn import attention
from rtc_attn.core.dtypes import Dtype

from .data import DISTINCT_TOKENS, distance, normal_pool, repeated, to_device, to_host
from .peers import FA3_MODULES, as_tensor, fa3_calls, flex_attention_of, heads_first_calls, is_installed, sdpa_of
from .prefill import CHECKED_TOKENS, PrefillBenchShape
from .workload import Calls, Peers, Workload

MAX_CUDNN_HEAD_DIM = MAX_FA3_HEAD_DIM = 256


@dataclass(frozen=True)
class ModelCallShape(PrefillBenchShape):
    keys: int = 0  # in cross attention
    rule: Literal["ALiBi", "mask", "bias"] | None = None
    logit_std: float = 1.0

    @property
    def num_keys(self) -> int:
        return self.keys or self.length

    @property
    def flops(self) -> int:
        """A dense mask counts as the causal rule, which it holds."""
        return super().flops * self.num_keys // self.length // (2 if self.rule == "mask" else 1)

    def rule_arrays(self) -> dict[str, Any]:
        """The keyword that gives `attention` the rule, on the host."""
        if self.rule == "ALiBi":
            return {"alibi_slopes": 2 ** (-8 * np.arange(1, self.heads + 1, dtype=np.float32) / self.heads)}
        if self.rule == "bias":
            return {"bias": normal_pool(3, (1, self.heads, self.length, self.length), self.dtype)}
        if self.rule == "mask":  # causal and left-padded, as transformers gives it to SDPA
            padding = np.arange(self.batch)[:, None, None, None] * self.length // 20
            is_real, is_own = np.arange(self.length) >= padding, np.eye(self.length, dtype=bool)
            return {"mask": is_real & np.tri(self.length, dtype=bool) | is_own}
        return {}

    def __str__(self) -> str:
        notes = [f"over {self.keys}" if self.keys else "", self.rule or "", "sharp" if self.logit_std > 1 else ""]
        return super().__str__().replace(",", "".join(f" {note}" for note in notes if note) + ",", 1)


def _shape(batch: int, length: int, heads: int, head_dim: int, **more: Any) -> ModelCallShape:
    defaults: dict[str, Any] = {"kv_heads": heads, "head_dim": head_dim, "v_dim": head_dim, "causal": False}
    return ModelCallShape(batch, length, heads, **defaults | more)


MODEL_CALL_SHAPES = {
    "W1": _shape(256, 197, 12, 64),  # ViT
    "W2": _shape(256, 128, 12, 32),  # MiniLM
    "W3": _shape(2, 4096, 10, 64, keys=77),  # Stable Diffusion XL's cross attention
    "W4": _shape(4, 4096, 32, 96, causal=True),  # Phi-3
    "W5": _shape(2, 4096, 16, 512, causal=True),  # Gemma 4
    "W6": _shape(4, 4096, 16, 256, kv_heads=8, causal=True, softcap=50.0),  # Gemma 2
    "W7": _shape(4, 2048, 32, 128, causal=True, rule="ALiBi"),
    "W8": _shape(4, 2048, 32, 128, rule="mask"),
    "W9": _shape(32, 512, 64, 64, rule="bias"),  # T5
    "W10": _shape(4, 4096, 32, 128, kv_heads=8, causal=True, dtype=Dtype.fp8_e4m3, logit_std=3.0),
}


class ModelCallWorkload(Workload[ModelCallShape]):
    standard_shapes = MODEL_CALL_SHAPES

    def __init__(self, shape: ModelCallShape) -> None:
        super().__init__(shape, flops=shape.flops)
        if shape.dtype.itemsize == 1:
            self.expect_fp8_products()
        q = normal_pool(0, (DISTINCT_TOKENS, shape.heads, shape.head_dim), Dtype.fp32) * shape.logit_std
        k, v = (normal_pool(seed, (DISTINCT_TOKENS, shape.kv_heads, shape.head_dim), shape.dtype) for seed in (1, 2))
        self._pools = (q.astype(shape.dtype.numpy), shape.length), (k, shape.num_keys), (v, shape.num_keys)
        self.inputs = [
            [repeated(pool, shape.batch * n).reshape(shape.batch, n, *pool.shape[1:]) for pool, n in self._pools]
            for _ in range(shape.copies)
        ]
        self._rule = {name: to_device(array) for name, array in shape.rule_arrays().items()}
        self._options: dict[str, Any] = {"causal": shape.causal} | ({"softcap": shape.softcap} if shape.softcap else {})

    def our_calls(self) -> dict[str, Calls]:
        return {"us": [partial(attention, q, k, v, **self._options, **self._rule) for q, k, v in self.inputs]}

    @functools.cached_property
    def _expected(self) -> Any:
        """The reference's result for the last tokens of the last sequence."""
        last = self.shape.batch - 1
        q, k, v = (pool[None, (last * n + np.arange(n)) % len(pool)] for pool, n in self._pools)
        rule = {name: x[-1:, :, -CHECKED_TOKENS:] if x.ndim == 4 else x for name, x in self.shape.rule_arrays().items()}
        return attention(q[:, -CHECKED_TOKENS:], k, v, out_dtype="fp32", **self._options, **rule)[0]

    def relative_error(self, out: Any) -> float:
        return distance(to_host(out[-1, -CHECKED_TOKENS:]), self._expected)

    def peers(self) -> Peers:
        shape = self.shape
        peers: Peers = {}
        if not is_installed("torch"):
            return peers
        if shape.rule == "ALiBi":
            peers["FlexAttention"] = self._flex_attention
        elif shape.dtype.itemsize == 2 and not shape.softcap:
            fits = shape.head_dim <= MAX_CUDNN_HEAD_DIM
            name, backend = ("cuDNN", "CUDNN_ATTENTION") if fits else ("SDPA", "EFFICIENT_ATTENTION")
            peers[name] = partial(self._sdpa, backend)
        if not shape.rule and shape.head_dim <= MAX_FA3_HEAD_DIM:
            for module in filter(is_installed, FA3_MODULES):
                peers["FA3"] = partial(fa3_calls, module, self.inputs, **self._options)
        return peers

    def _sdpa(self, backend: str) -> Calls:
        """It gets a mask as the bias that it would otherwise build at each call."""
        bias = as_tensor(self._rule["bias"]) if "bias" in self._rule else None
        if "mask" in self._rule:
            mask = as_tensor(self._rule["mask"])
            bias = as_tensor(self.inputs[0][0]).new_zeros(mask.shape).masked_fill(~mask, -np.inf)
        return heads_first_calls(sdpa_of(backend, self.shape.causal, bias), self.inputs)

    def _flex_attention(self) -> Calls:
        slopes = as_tensor(self._rule["alibi_slopes"])

        def alibi(score: Any, batch: Any, head: Any, i: Any, j: Any) -> Any:
            return score - slopes[head] * (i - j)

        run = flex_attention_of(lambda batch, head, i, j: i >= j, self.shape.length, slopes.device, score_mod=alibi)
        return heads_first_calls(run, self.inputs)
