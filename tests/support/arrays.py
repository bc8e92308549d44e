"""NumPy inputs: constant, random or poisoned, and views of them."""

import numpy as np

from tests.support.oracle import BF16, INT8


def ints(values):
    return np.array(values, np.int32)


def zeros(*shape, dtype=BF16):
    return np.zeros(shape, dtype)


def int_zeros(*shape):
    return zeros(*shape, dtype=np.int32)


def float_ones(*shape):
    return np.ones(shape, np.float32)


def starts_of(counts):
    return np.cumsum([0, *counts]).astype(np.int32)


def normal(*shape, dtype=BF16):
    """The shape seeds it."""
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(dtype)


def random(rng, *shape, dtype=BF16):
    return rng.normal(size=shape).astype(dtype)


def noise(seed, *shape, mean=0, dtype=BF16):
    """Quick to make. It repeats after a prime number of values, so no two of a million rows are alike."""
    period = min(np.prod(shape), 1_000_003)
    return np.resize(np.random.default_rng(seed).normal(mean, size=period).astype(dtype), shape)


def junk(shape, dtype):
    """NaN, where the type has one."""
    return np.full(shape, 77 if dtype == INT8 else np.nan).astype(dtype)


def filled(shape, dtype, byte=0xFF):
    """With one byte throughout. The default is NaN in every float type but the fnuz ones."""
    return np.full((*shape[:-1], shape[-1] * dtype.itemsize), byte, np.uint8).view(dtype)


def padded(x, axis, extra, start=0):
    """The same values as a view of a larger array of junk."""
    shape, part = list(x.shape), [slice(None)] * x.ndim
    shape[axis] += extra
    part[axis] = slice(start, start + x.shape[axis])
    view = junk(shape, x.dtype if x.dtype.kind != "i" else INT8).astype(x.dtype)[tuple(part)]
    view[...] = x
    return view


def by_slot(x):
    return x.reshape(-1, *x.shape[2:])
