"""How the decode kernel divides a chip's shared memory and registers. The kernel asserts the byte count."""

from __future__ import annotations

from dataclasses import dataclass

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.targets import Target

STAGE_BYTES = 8192  # about what a warp asks for at a time
MAX_WARPS = 8


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


@dataclass(frozen=True)
class DecodeTiles:
    keys: int
    stages: int
    warps: int
    shared_bytes: int


def query_row_choices(target: Target, head_dim: int, v_dim: int) -> tuple[int, ...]:
    """How many query rows a warp may hold. Sixteen wide ones do not fit the registers of 32 lanes."""
    wide = head_dim + 2 * v_dim > 512
    return (target.mma_columns,) if wide or target.mma_columns == 16 else (8, 16)


def choose_query_rows(target: Target, head_dim: int, v_dim: int, rows: int) -> int:
    choices = query_row_choices(target, head_dim, v_dim)
    return next((choice for choice in choices if choice >= rows), choices[-1])


def decode_tiles(target: Target, kv_dtype: Dtype, head_dim: int, v_dim: int, query_rows: int) -> DecodeTiles:
    row_bytes = [width * kv_dtype.itemsize for width in (head_dim, v_dim)]
    key_bytes = sum(round_up(size, 128 if size > 64 else 64) for size in row_bytes)
    keys = 32 if 32 * key_bytes <= STAGE_BYTES else 16
    stage = keys * (key_bytes + 8)  # with two per-token scales
    result = round_up(query_rows * (round_up(v_dim, 32 // kv_dtype.itemsize) + 6) * 4, 128)

    # A third stage is no faster on an H100. AMD copies through registers, so only more warps hide latency there.
    stages = 1 if target.is_amd else 2
    per_warp = max(stages * stage, result)
    warps = min(MAX_WARPS, target.shared_bytes // per_warp)
    return DecodeTiles(keys, stages, warps, warps * per_warp)
