"""Between real numbers and the 16-bit or 8-bit values that store them. A uint8 has an offset of 128."""

import ml_dtypes
import numpy as np

from tests.support import oracle
from tests.support.oracle import E4M3, UINT8


def real(x):
    return x.astype(np.float64) - 128 * (x.dtype == UINT8)


def to_half(x, dtype):
    top = float(ml_dtypes.finfo(dtype).max)
    return real(np.clip(x, -top, top).astype(dtype))


def to_bytes(x, dtype, ties_away=False, low=-128, high=127):
    if dtype == E4M3:
        return oracle.rounded(x, dtype)
    whole = np.sign(x) * np.floor(np.abs(x) + 0.5) if ties_away else np.rint(x)
    return (np.clip(whole, low, high) + 128 * (dtype == UINT8)).astype(dtype)


def steps_apart(a, b):
    """How many representable values lie between those of two arrays, at most."""

    def rank(x):
        if x.dtype.kind in "iu":
            return x.astype(np.int64)
        bits, sign = x.view(f"u{x.itemsize}").astype(np.int64), 1 << (8 * x.itemsize - 1)
        return np.where(bits & sign, sign - bits, bits)

    return np.abs(rank(a) - rank(b)).max(initial=0)
