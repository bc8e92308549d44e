"""The backward rows: dq, dk and dv from a finished forward pass, beside cuDNN, FlashAttention-2 and FlexAttention."""

from __future__ import annotations

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rtc_attn import attention, attention_backward

from ..timing import microseconds_eager
from .data import DISTINCT_TOKENS, distance, normal_pool, repeated, to_host
from .masks import MASK_SHAPES, MaskBenchShape
from .peers import as_tensor, is_installed, sdpa_of
from .prefill import CHECKED_TOKENS, PREFILL_SHAPES, PrefillBenchShape
from .workload import Calls, Peers, Times, Workload

BACKWARD_SHAPES = {f"B{n}": PREFILL_SHAPES[f"P{n}"] for n in range(1, 8)} | {"B8": MASK_SHAPES["F1"]}


class BackwardWorkload(Workload[PrefillBenchShape]):
    """Five products take the place of the forward pass's two, so a row counts 2.5 times its FLOPs."""

    standard_shapes = BACKWARD_SHAPES
    own_timer = staticmethod(microseconds_eager)  # autograd's threads keep the peers out of a CuPy graph

    def __init__(self, shape: PrefillBenchShape) -> None:
        super().__init__(shape, flops=shape.flops * 5 // 2)
        q, kv = shape.heads, shape.kv_heads
        sizes = (q, shape.head_dim), (kv, shape.head_dim), (kv, shape.v_dim), (q, shape.v_dim)
        self._pools = [normal_pool(seed, (DISTINCT_TOKENS, *size), shape.dtype) for seed, size in enumerate(sizes)]
        *self._qkv, self._d_out = (
            repeated(pool, shape.batch * shape.length).reshape(shape.batch, shape.length, *pool.shape[1:])
            for pool in self._pools
        )

    def our_calls(self) -> dict[str, Calls]:
        shape = self.shape
        rules: dict[str, Any] = {
            "causal": shape.causal,
            "mask": shape.mask() if isinstance(shape, MaskBenchShape) else None,
        }
        results = attention(*self._qkv, return_lse=True, **rules)
        call = partial(attention_backward, self._d_out, *self._qkv, *results, **rules)
        return {"us": [call], "us_deterministic": [partial(call, deterministic=True)]}

    def report_members(self, times: Times) -> dict[str, Any]:
        return {"deterministic_speed": times["us"] / times["us_deterministic"]}

    @functools.cached_property
    def _expected(self) -> Any:
        """What the last tokens of the batch give for the last KV head."""
        shape, group = self.shape, self.shape.heads // self.shape.kv_heads
        seen = shape.documents[-1] if isinstance(shape, MaskBenchShape) else shape.length
        tokens = np.arange(shape.batch * shape.length) % DISTINCT_TOKENS
        q, d_out = (self._pools[n][None, tokens[-CHECKED_TOKENS:], -group:].astype(np.float32) for n in (0, 3))
        k, v = (self._pools[n][None, tokens[-seen:], -1:].astype(np.float32) for n in (1, 2))
        results = attention(q, k, v, causal=shape.causal, return_lse=True)
        return attention_backward(d_out, q, k, v, *results, causal=shape.causal)

    def relative_error(self, out: Any) -> float:
        """Of dq, and under the causal rule of dk and dv too, since no other queries then see the last keys."""
        pairs = list(zip(out, self._expected, strict=False))[: 3 if self.shape.causal else 1]
        last = slice(-CHECKED_TOKENS, None)
        return max(distance(to_host(got[-1, last])[:, -exact.shape[2] :], exact[0, last]) for got, exact in pairs)

    def peers(self) -> Peers:
        shape = self.shape
        if not is_installed("torch"):
            return {}
        if isinstance(shape, MaskBenchShape):
            return {"FlexAttention": lambda: self._autograd(shape.flex_attention(as_tensor(self._d_out).device))}
        backends = {"cuDNN": "CUDNN_ATTENTION"}
        if shape.head_dim == shape.v_dim:
            backends["PyTorch's FA2"] = "FLASH_ATTENTION"
        return {name: partial(self._autograd, sdpa_of(backend, shape.causal)) for name, backend in backends.items()}

    def _autograd(self, forward: Callable[..., Any]) -> Calls:
        """`forward` takes the heads first, and gives the tokens first."""
        import torch

        inputs = [as_tensor(x).requires_grad_() for x in self._qkv]
        out = forward(*(x.transpose(1, 2) for x in inputs))
        return [partial(torch.autograd.grad, out, inputs, as_tensor(self._d_out), retain_graph=True)]
