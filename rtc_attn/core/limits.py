"""The sizes that the kernels can count, and the rounding that planning does with them."""

from rtc_attn.core.dtypes import Dtype

# Lengths, windows and chunks stay below this, so sums of two fit 32 bits.
MAX_LENGTH = 2**30 - 1
MAX_PAGES = 2**31
MAX_THREADS = 2**31  # the kernels number them in 32 bits
MAX_HEAD_DIM = 512


def ceil_div(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def check_limit(name: str, count: int, what: str, limit: int = MAX_LENGTH) -> None:
    """For a size that the kernels count in 32 bits. docs/api.md lists them all."""
    if count > limit:
        raise ValueError(f"{name} has {count} {what}; the limit is {limit}")


def head_dim_multiple(dtype: Dtype) -> int:
    """The kernels read a row 16 bytes at a time, and its NVFP4 scales 4 bytes at a time."""
    if dtype is Dtype.nvfp4:
        return 64
    return 16 if dtype.itemsize == 1 else 8


def padded_head_dim(size: int, dtype: Dtype) -> int:
    """The next head size that the kernels take."""
    return round_up(size, head_dim_multiple(dtype))


def check_any_head_dim(name: str, size: int) -> None:
    """For keys and values that may be copied, and so padded."""
    if not 0 < size <= MAX_HEAD_DIM:
        raise ValueError(f"{name} is {size}; it needs to be from 1 to {MAX_HEAD_DIM}")


def check_head_dim(name: str, size: int, dtype: Dtype, largest: int = MAX_HEAD_DIM) -> None:
    """For a cache, which the kernels read as it lies."""
    multiple = head_dim_multiple(dtype)
    if not 0 < size <= largest or size % multiple:
        raise ValueError(f"{name} is {size}; {dtype} needs a multiple of {multiple} up to {largest}")
