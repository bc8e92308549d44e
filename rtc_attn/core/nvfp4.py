"""NVFP4 caches: e2m1 values with an e4m3 scale for each group of 16 channels, in vLLM's layout.

A cache is uint8 [pages, block_size, Hk, 9 * D / 16], in either order of the two middle axes. That shape only counts the
bytes: a page holds the values of all its rows, two to a byte with the even channel in the low bits, and then the scales
of all its rows.
"""

from typing import Any

import ml_dtypes
import numpy as np

from rtc_attn.core.dtypes import LARGEST_E2M1, Dtype
from rtc_attn.core.limits import MAX_HEAD_DIM, head_dim_multiple
from rtc_attn.core.numerics import Array, finite_amax, to_real, to_stored
from rtc_attn.core.views import Address, View

GROUP = 16  # channels
SMALLEST_SCALE = 2.0**-9  # e4m3's smallest positive value


def row_bytes(channels: int) -> int:
    return channels // 2 + channels // GROUP


def is_row_width(width: int) -> bool:
    """Whether a row of some valid head size has this many bytes."""
    return width <= row_bytes(MAX_HEAD_DIM) and width % row_bytes(head_dim_multiple(Dtype.nvfp4)) == 0


def is_nvfp4(cache: View | Array) -> bool:
    return cache.dtype is Dtype.nvfp4 if isinstance(cache, View) else cache.dtype == Dtype.nvfp4.numpy


def channels_of(cache: View | Array) -> int:
    """The head size of a cache of any dtype."""
    return cache.shape[-1] // row_bytes(GROUP) * GROUP if is_nvfp4(cache) else cache.shape[-1]


def check_pages(cache: View) -> View:
    """Checks that a cache [pages, block_size, Hk, bytes] has whole rows and contiguous pages."""
    _, slots, heads, width = cache.shape
    if not is_row_width(width):
        raise ValueError(
            f"{cache.name} has rows of {width} bytes; nvfp4 needs 9 * D / 16, with D a multiple of 64 up to "
            f"{MAX_HEAD_DIM}"
        )
    dense = _strides(slots, heads, width, _is_hnd(cache))
    if cache.size and any(n > 1 and a != b for n, a, b in zip(cache.shape[1:], cache.strides[1:], dense, strict=True)):
        raise ValueError(
            f"{cache.name} has the byte strides {cache.strides} for (page, token, head, byte); nvfp4 keeps a page's "
            "scales after its values, so each page needs to be contiguous"
        )
    return cache


def _is_hnd(cache: View | Array) -> bool:
    return cache.strides[1] < cache.strides[2]


def _strides(slots: int, heads: int, width: int, is_hnd: bool) -> tuple[int, int, int]:
    return (width, slots * width, 1) if is_hnd else (heads * width, width, 1)


def values_and_scales(cache: View) -> tuple[View, View]:
    """The two parts of its pages, as bytes [pages, block_size, Hk, D / 2 and D / 16]."""
    (pages, slots, heads, _), channels = cache.shape, channels_of(cache)

    def part(width: int, start: int) -> View:
        strides = (cache.strides[0], *_strides(slots, heads, width, _is_hnd(cache)))
        address = Address(cache.address.array, cache.address.offset + start)
        return View(cache.name, Dtype.uint8_offset, (pages, slots, heads, width), strides, address, cache.misalignment)

    return part(channels // 2, 0), part(channels // GROUP, slots * heads * channels // 2)


def parts_of(cache: Array) -> list[Array]:
    """`values_and_scales` for NumPy. A cache of another dtype comes back whole, as a list of one."""
    if not is_nvfp4(cache):
        return [cache]
    order = (0, 2, 1, 3) if _is_hnd(cache) else (0, 1, 2, 3)
    stored, channels = cache.view(np.uint8).transpose(order), channels_of(cache)
    rows, widths = stored.shape[1] * stored.shape[2], (channels // 2, channels // GROUP)
    parts = np.split(stored.reshape(len(stored), rows * stored.shape[3]), [rows * widths[0]], axis=1)
    return [part.reshape(*stored.shape[:3], n).transpose(order) for part, n in zip(parts, widths, strict=True)]


def quantize(real: Array) -> tuple[Array, Array]:
    """fp32 rows as the bytes of their values and scales. e2m1 has no NaN, so a group with one gets it as its scale."""
    groups = real.reshape(*real.shape[:-1], real.shape[-1] // GROUP, GROUP)
    fitted = np.maximum(finite_amax(groups, (-1,)) / np.float32(LARGEST_E2M1), np.float32(SMALLEST_SCALE))
    scales = to_stored(np.where(np.isnan(groups).any(-1, keepdims=True), np.nan, fitted), Dtype.fp8_e4m3.numpy)
    divisors = to_real(scales, np.float32)
    scaled = np.divide(groups, divisors, out=np.zeros_like(groups), where=divisors > 0).reshape(real.shape)
    codes = scaled.clip(-LARGEST_E2M1, LARGEST_E2M1).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales[..., 0].view(np.uint8)


def dequantize(pairs: Array, scales: Array) -> Array:
    """From the bytes of values [..., D / 2] and of scales [..., D / 16] to fp32 rows [..., D]."""
    values = np.stack([pairs & 15, pairs >> 4], axis=-1).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    groups = values.reshape(*scales.shape, GROUP) * to_real(scales.view(Dtype.fp8_e4m3.numpy), np.float32)[..., None]
    return np.asarray(groups.reshape(*pairs.shape[:-1], 2 * pairs.shape[-1]))


def read_rows(cache: Array, place: tuple[Any, ...]) -> Array:
    """cache[place] for a cache of any dtype. NVFP4 comes as fp32, with its group scales applied."""
    parts = [part[place] for part in parts_of(cache)]
    return dequantize(*parts) if is_nvfp4(cache) else np.asarray(parts[0])


def write_rows(cache: Array, place: tuple[Any, ...], real: Array) -> None:
    values, scales = parts_of(cache)
    values[place], scales[place] = quantize(real)
