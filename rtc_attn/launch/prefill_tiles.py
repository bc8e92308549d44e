"""How the two prefill kernels divide a chip's shared memory and registers. The kernels assert that they fit."""

from __future__ import annotations

from dataclasses import dataclass

from rtc_attn.dtypes import Dtype
from rtc_attn.launch.params import Rules
from rtc_attn.launch.targets import Target
from rtc_attn.launch.tiles import round_up
from rtc_attn.problems import MASK_BLOCK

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


def weight_dtype(dtype: Dtype, v_dim: int) -> Dtype:
    """Of the weights and values. FP8 sums are put by in shared memory, and wide values leave no room for that."""
    return Dtype.bf16 if dtype.itemsize == 1 and v_dim > 128 else dtype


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
    weights = weight_dtype(dtype, v_dim)
    is_fp8, extras = weights.itemsize == 1, rules is not Rules.plain
    k_row, v_row = _row_bytes(dtype, head_dim), _row_bytes(weights, v_dim)
    width = round_up(v_dim, 16) + 8 * is_fp8  # in FP8, V gains channels of ones
    # With such short rows the exponentials take as long as the products, and a third consumer helps to hide them.
    consumers = 3 if tall or (max(k_row, v_row) <= 128 and not (extras or masked)) else 2
    rows = 64 * consumers

    def registers(keys: int) -> int:  # of scores, weights and results
        return keys // 2 + keys * weights.itemsize // 8 + width // 2

    def size(keys: int, stages: int, query_stages: int) -> int:
        v_tile = round_up(width, 16) * 128 if is_fp8 else keys * v_row
        stage = keys * (k_row + 8 * extras + MASK_BYTES * masked) + v_tile
        untransposed_and_bank = (2 * keys * v_row + rows * width * 4) * is_fp8
        return query_stages * rows * k_row + stages * stage + untransposed_and_bank + 1024 * (consumers + 1)

    budget = 128 if consumers == 3 else 192 - 16 * (extras or masked)
    sizes = range(64 if rules is Rules.dense else 128, 0, -32 // weights.itemsize)
    choices = [n for n in sizes if not masked or MASK_BLOCK % n == 0]
    keys = next(n for n in choices if registers(n) <= budget and size(n, 2, 1) <= target.shared_bytes)
    query_stages = 2 if size(keys, 2, 2) <= target.shared_bytes else 1
    stages = max(n for n in (2, 3, 4) if size(keys, n, query_stages) <= target.shared_bytes)
    guesses = k_row + v_row <= 640 and rules is not Rules.dense  # longer products hide the search for a maximum
    constants = {
        "kWeightType": weights,
        "kConsumers": consumers,
        "kStages": stages,
        "kQueryStages": query_stages,
        "kGuesses": guesses,
        "kProducerRegisters": 32 if consumers == 3 else 40,
        "kConsumerRegisters": 160 if consumers == 3 else 232,
    }
    return PrefillTiles(rows, keys, 4 + 4 * consumers, size(keys, stages, query_stages), constants)
