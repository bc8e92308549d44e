"""Rotary embeddings as products of complex numbers. It shares no code with the package."""

import numpy as np

from tests.support import oracle


def tables(positions, width, dtype=np.float32):
    """cos and sin. Their angles are random, so that no wrong row or column can pass for the right one."""
    angles = np.random.default_rng(width).uniform(0, 2 * np.pi, (positions, width // 2))
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


def rotate(x, cos, sin, positions, interleaved):
    """x [..., H, D] in float64, with one position for each token."""
    x, pair = x.astype(np.float64), np.arange(cos.shape[1])
    real, imaginary = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + len(pair))
    phase = cos.astype(np.float64)[positions] + 1j * sin.astype(np.float64)[positions]
    rotated = (x[..., real] + 1j * x[..., imaginary]) * phase[..., None, :]
    x[..., real], x[..., imaginary] = rotated.real, rotated.imag
    return x


def assert_rounded_once(got, exact):
    """Each value is the rounding of something within fp32's error of the exact one."""
    slack = 2**-21 * np.abs(exact).max(initial=0)
    low, high = (oracle.rounded(exact + side, got.dtype).astype(np.float64) for side in (-slack, slack))
    assert got.shape == exact.shape
    assert ((low <= got.astype(np.float64)) & (got.astype(np.float64) <= high)).all()
