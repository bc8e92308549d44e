"""How the two prefill kernels divide a chip's shared memory and registers. The kernels assert that they fit."""

from __future__ import annotations

from dataclasses import dataclass

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.targets import Target
from rtc_attn.ops.attention.decode_config import round_up
from rtc_attn.ops.attention.params import Rules
from rtc_attn.ops.attention.problem import MASK_BLOCK

SMALL_STRUCTS_BYTES = 512  # work items and barriers
MASK_BYTES = 16  # of a column mask, for each key


@dataclass(frozen=True)
class PrefillTiles:
    rows: int
    keys: int
    warps: int
    shared_bytes: int
    constants: dict[str, int]


def fits_hopper(target: Target, head_dim: int, v_dim: int) -> bool:
    return target.wgmma and max(head_dim, v_dim) <= 256


def _row_bytes(dtype: Dtype, width: int) -> int:
    return round_up(width * dtype.itemsize, 128)


def warp_tiles(
    target: Target, head_dim: int, v_dim: int, rules: Rules, value_query: bool, masked: bool
) -> PrefillTiles:
    """The largest tiles that fit. A warp has two groups of 16 rows if it can, since they share each load of K and V."""
    k_row, v_row = (_row_bytes(Dtype.bf16, width) for width in (head_dim, v_dim))
    slices = 1 if v_dim <= 256 else 2
    shapes = [(4, 2)] * (v_dim <= 128 and rules is Rules.plain) + [(4, 1), (2, 1)]
    for (warps, groups), keys in ((shape, keys) for shape in shapes for keys in (64, 32, 16)):
        if masked and (groups, keys) == (2, 64) and target.arch.startswith("sm_1"):
            continue  # it would spill on Blackwell
        rows = warps // slices * groups * 16
        size = (
            rows * (k_row + v_row * value_query)
            + keys * (k_row + v_row + 16 + 2 * MASK_BYTES * masked)
            + SMALL_STRUCTS_BYTES
        )
        if size <= target.shared_bytes:
            return PrefillTiles(rows, keys, warps, size, {"kGroups": groups, "kSlices": slices})
    raise ValueError(f"head sizes of {head_dim} and {v_dim} do not fit the shared memory of {target.name}")


def may_be_tall(dtype: Dtype, head_dim: int, v_dim: int) -> bool:
    """Whether Hopper has room for a third consumer that it does not always take. Each tile of keys then serves half
    as many rows again, which saves traffic from L2 and so power."""
    return dtype.itemsize == 2 and 64 < max(head_dim, v_dim) <= 128


def hopper_tiles(
    target: Target, dtype: Dtype, head_dim: int, v_dim: int, rules: Rules, masked: bool, tall: bool
) -> PrefillTiles:
    is_fp8, extras = dtype.itemsize == 1, rules is not Rules.plain
    k_row, v_row, channels = _row_bytes(dtype, head_dim), _row_bytes(dtype, v_dim), round_up(v_dim, 16)
    # With such short rows the exponentials take as long as the products, and a third consumer helps to hide them.
    is_short = (v_row if is_fp8 else max(k_row, v_row)) <= 128
    consumers = 3 if tall or (is_short and not (extras or masked)) else 2
    rows = 64 * consumers

    def registers(keys: int) -> int:  # of scores, weights and results. In FP8, V gains channels of ones
        return keys // 2 + keys * dtype.itemsize // 8 + channels // 2 + 4 * is_fp8

    def size(keys: int, query_stages: int = 1, stages: int = 2, spare_values: int = 0) -> int:
        v_tile = keys * (channels + 16 if is_fp8 else v_row)
        tiles = query_stages * rows * k_row + stages * keys * k_row + (stages + spare_values) * v_tile
        rest = stages * keys * (8 * extras + MASK_BYTES * masked) + 1024 * (consumers + 1)
        if not is_fp8:
            return tiles + rest
        untransposed, bank = 2 * keys * v_row, rows * (2 * round_up(channels, 32) + 32)
        return round_up(tiles, 1024) + round_up(untransposed + bank + rest, 1024)

    def fits(*sizes: int) -> bool:
        return size(*sizes) <= target.shared_bytes

    budget = 128 if consumers == 3 else 192 - 16 * (extras or masked)
    sizes = range(64 if rules is Rules.dense else 128, 0, -32 // dtype.itemsize)
    keys = next(n for n in sizes if registers(n) <= budget and fits(n) and not (masked and MASK_BLOCK % n))
    query_stages = 2 if fits(keys, 2) else 1
    stages = max(n for n in (2, 3, 4) if fits(keys, query_stages, n))
    spare_values = is_fp8 and stages == 2 and fits(keys, query_stages, stages, 1)  # a transposition takes a tile's time
    # FP8 products are bound by shared memory. 16-bit ones are slower with Q in registers.
    holds_queries = is_fp8 and query_stages == 1 and consumers == 2 and registers(keys) + k_row // 8 <= budget + 12
    guesses = k_row + v_row <= 640 and rules is not Rules.dense  # longer products hide the search for a maximum
    constants = {
        "kConsumers": consumers,
        "kStages": stages,
        "kValueStages": stages + spare_values,
        "kQueryStages": query_stages,
        "kHoldsQueries": holds_queries,
        "kGuesses": guesses,
        "kProducerRegisters": 32 if consumers == 3 else 40,
        "kConsumerRegisters": 160 if consumers == 3 else 232,
    }
    return PrefillTiles(rows, keys, 4 + 4 * consumers, size(keys, query_stages, stages, spare_values), constants)
