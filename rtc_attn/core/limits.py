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


def check_head_dim(name: str, size: int, dtype: Dtype, largest: int = MAX_HEAD_DIM) -> None:
    multiple = 16 if dtype.itemsize == 1 else 8
    if not 0 < size <= largest or size % multiple:
        raise ValueError(f"{name} is {size}; {dtype} needs a multiple of {multiple} up to {largest}")
