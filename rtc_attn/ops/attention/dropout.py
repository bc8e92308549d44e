"""Dropout's seed, and its pattern on the CPU. attention/dropout.cuh has the same hash for the kernels."""

import numbers
from typing import Any

import numpy as np

from rtc_attn.core.arguments import Arguments, check_number, check_one_value
from rtc_attn.core.dtypes import INDICES
from rtc_attn.core.numerics import Array
from rtc_attn.core.views import View
from rtc_attn.ops.attention.problem import Dropout
from rtc_attn.runtime.arrays import LIBRARIES, is_torch_tensor


def seed_beside(q: Any, seed: Any) -> Any:
    """A seed as an array, so that a new one costs no new plan. With none, tensors draw one from PyTorch's generator."""
    if isinstance(seed, numbers.Integral) and not isinstance(seed, bool):
        if not -(2**63) <= int(seed) < 2**64:
            raise ValueError(f"seed is {seed}; it needs to fit 64 bits")
        seed = [(int(seed) + 2**63) % 2**64 - 2**63]
    elif seed is not None:
        if not (hasattr(seed, "__dlpack__") or type(seed) in LIBRARIES):
            raise TypeError(f"seed is {seed!r}; it needs an integer, or an array of one")
        return seed
    if not is_torch_tensor(q):
        return seed
    import torch

    return torch.full((1,), seed[0], device=q.device) if seed else torch.randint(2**62, (1,), device=q.device)


def check_dropout(args: Arguments, dropout: object) -> Dropout[View] | None:
    probability = check_number("dropout", dropout)
    if not 0 <= probability < 1:
        raise ValueError(f"dropout is {dropout}; it needs to be at least 0 and below 1")
    if not probability:
        return None
    if "seed" not in args.given:
        raise ValueError("dropout was given without seed; only PyTorch tensors can do without one")
    return Dropout(probability, check_one_value(args.array("seed", INDICES)))


def dropout_factors(dropout: Dropout[Array], sequence: int, heads: Array, tokens: Array, keys: Array) -> Array:
    """[tokens, heads, keys]: 0 for a softmax weight that is dropped, and 1 / (1 - p) for one that is kept."""
    start = ((int(dropout.seed) + 1) * 0x9E3779B97F4A7C15 + (sequence << 32)) % 2**64
    state = heads.astype(np.uint64)[:, None] + np.uint64(start)
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9
    state = (state ^ state >> 27) * 0x94D049BB133111EB
    state ^= state >> 31
    offset, salt = state.astype(np.uint32), (state >> 32).astype(np.uint32)

    x = tokens.astype(np.uint32)[:, None, None] * 0x9E3779B1 + keys.astype(np.uint32) + offset
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15 ^ salt) * 0x846CA68B
    return np.where(x >= dropout.threshold, dropout.factor, 0.0)
