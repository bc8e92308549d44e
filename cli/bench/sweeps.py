"""Sweeps of the shapes around the standard rows, where a kernel tuned to those alone would show a cliff."""

from __future__ import annotations

from itertools import product


def _rows(kind: str, sizes: str, settings: str = "") -> list[str]:
    """Every size with every setting. Both are lists with spaces between their items."""
    pairs = product(sizes.split(), settings.split() or [""])
    return [f"{kind}:{size},{setting}".removesuffix(",") for size, setting in pairs]


def _each(name: str, values: str) -> str:
    return " ".join(f"{name}={value}" for value in values.split())


_GQA = _each("heads", "32/32 16/8 28/4 16/1 128/8")

SWEEPS = {
    "decode-neighbours": [
        *_rows("decode", "1x128 1x1024 1x8192 1x131072 4x512 8x128 8x16384 32x256 32x2048"),
        *_rows("decode", "128x128 128x512 512x128 512x512 512x4096"),
        *_rows("decode", "4x2048 64x2048 512x256", f"{_GQA} {_each('head_dim', '64 256')} dtype=fp8_e4m3"),
        *_rows("decode", "64x2048", _each("block_size", "1 4 64 256")),
        *_rows("decode", "64x2048,dtype=fp8_e4m3", f"{_each('head_dim', '64 256')} heads=128/8"),
    ],
    "prefill-neighbours": [
        *_rows("prefill", "1x128 1x512 1x1024 1x2048 1x4096 8x128 8x512 64x256 512x128"),
        *_rows("prefill", "1x131072", "heads=8/2"),
        *_rows("prefill", "1x1024 32x512", "causal=0"),
        *_rows("prefill", "1x1024 32x512 2x4096", f"{_each('head_dim', '64 96 192 256')} dtype=fp8_e4m3"),
        *_rows("prefill", "4x2048", f"{_GQA} {_each('block_size', '1 4 16 256')}"),
        *_rows("prefill", "2x4096,dtype=fp8_e4m3", _each("head_dim", "64 256")),
    ],
    "mla-neighbours": [
        *_rows("mla", "1x128 1x4096 1x131072 8x1024 32x1024 32x16384 512x128 512x1024", _each("heads", "16 128")),
        *_rows("mla", "64x4096", _each("heads", "32 64")),
    ],
}
