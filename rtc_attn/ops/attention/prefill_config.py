"""The specs of the two prefill kernels, and how they divide shared memory and registers. The kernels assert the fit."""

from __future__ import annotations

import enum
import functools
import re
from dataclasses import dataclass, replace

from rtc_attn.core.dtypes import FLOAT16S, QUANTIZED, Dtype
from rtc_attn.core.limits import round_up
from rtc_attn.core.targets import Target
from rtc_attn.jit.record import RecordLine
from rtc_attn.jit.spec import Spec, label_flags
from rtc_attn.ops.attention.problem import MASK_BLOCK
from rtc_attn.ops.attention.variant_code import VariantCode, variant_headers, variant_label

MAX_VALUE_QUERY_HEAD_DIM = 64
SMALL_STRUCTS_BYTES = 512  # work items and barriers
MASK_BYTES = 16  # of a column mask, for each key


class Rules(enum.IntEnum):
    """What a prefill kernel can do to a score, besides scaling and hiding it. Parameters may leave each rule off."""

    plain = 0
    extras = 1  # ALiBi, softcap, per-token scales and a variant
    dense = 2  # those, bias and masks


@dataclass(frozen=True)
class PrefillShape:
    """Prefill takes the page size and the GQA ratio at run time."""

    dtype: Dtype  # of q and K in their product: 16-bit, or on Hopper e4m3
    kv_dtype: Dtype
    head_dim: int
    v_dim: int
    variant: VariantCode | None = None

    def specs(self, target: Target) -> list[PrefillSpec]:
        specs = prefill_specs(target, self)
        if self.kv_dtype is Dtype.uint8_offset and self.dtype in FLOAT16S:  # Paddle's prompts see unquantised keys
            specs += prefill_specs(target, replace(self, kv_dtype=self.dtype, variant=None))
        return specs

    def warm_options(self) -> str | None:
        head_dim = self.head_dim if self.head_dim == self.v_dim else f"{self.head_dim}/{self.v_dim}"
        return None if self.variant else f"{dtype_option(self.dtype, self.kv_dtype)} --head-dim {head_dim}"

    def record_fields(self, **more: object) -> dict[str, object]:
        dtypes = {"dtype": self.dtype.name, "kv_dtype": self.kv_dtype.name}
        variant = {"variant": self.variant.to_json()} if self.variant else {}
        return {**dtypes, "head_dim": self.head_dim, "v_dim": self.v_dim, **more, **variant}

    @staticmethod
    def from_record(line: RecordLine, q_dtypes: tuple[Dtype, ...] = (*FLOAT16S, Dtype.fp8_e4m3)) -> PrefillShape:
        dtype = line.dtype("dtype", q_dtypes)
        kv_dtype = line.dtype("kv_dtype", (dtype, *QUANTIZED) if dtype in FLOAT16S else (dtype,))
        dims = line.head_dim("head_dim", kv_dtype), line.head_dim("v_dim", kv_dtype)
        variant = VariantCode.from_json(line.members["variant"]) if "variant" in line.members else None
        if variant and re.search("[\ud800-\udfff]", f"{variant.score}{variant.keep}"):
            raise ValueError('"variant" holds half of a surrogate pair, which is not text')
        return PrefillShape(dtype, kv_dtype, *dims, variant)


def dtype_option(dtype: Dtype, kv_dtype: Dtype) -> str:
    """The `--dtype` of `rtc-attn compile` that covers a q and a cache of these types."""
    q_dtype = dtype if dtype in FLOAT16S else Dtype.bf16  # which brings the kernels of an 8-bit q along
    return f"--dtype {q_dtype}" if q_dtype is kv_dtype else f"--dtype {q_dtype},{kv_dtype}"


@dataclass(frozen=True)
class PrefillSpec(Spec):
    target: Target
    shape: PrefillShape
    rules: Rules
    value_query: bool = False
    masked: bool = False  # by a column mask
    tall: bool = False  # with more rows a tile, for large calls

    @property
    def tall_form(self) -> PrefillSpec | None:
        s, is_plain = self.shape, self.rules is Rules.plain and not self.masked
        has_one = self.is_hopper and is_plain and may_be_tall(s.dtype, s.head_dim, s.v_dim)
        return replace(self, tall=True) if has_one else None

    @property
    def is_hopper(self) -> bool:
        return fits_hopper(self.target, self.shape.head_dim, self.shape.v_dim) and not self.value_query

    @property
    def source(self) -> str:
        return "attention/prefill/prefill_hopper.cu" if self.is_hopper else "attention/prefill/prefill.cu"

    @functools.cached_property
    def tiles(self) -> PrefillTiles:
        s = self.shape
        if self.is_hopper:
            return hopper_tiles(self.target, s.dtype, s.head_dim, s.v_dim, self.rules, self.masked, self.tall)
        return warp_tiles(self.target, s.head_dim, s.v_dim, self.rules, self.value_query, self.masked)

    @property
    def warps(self) -> int:
        return self.tiles.warps

    @property
    def shared_bytes(self) -> int:
        return self.tiles.shared_bytes

    @property
    def label(self) -> str:
        s, mods = self.shape, "" if self.rules is Rules.plain else f" {self.rules.name}"
        flags = label_flags(qv=self.value_query, masked=self.masked, tall=self.tall) + variant_label(s.variant)
        return f"{self.kernel} q={s.dtype} kv={s.kv_dtype} head_dim={s.head_dim}/{s.v_dim}{mods}{flags}"

    def constants(self) -> dict[str, int]:
        return {
            "kDtype": self.shape.dtype,
            "kKvDtype": self.shape.kv_dtype,
            "kHeadDim": self.shape.head_dim,
            "kValueDim": self.shape.v_dim,
            "kRules": self.rules,
            "kValueQuery": self.value_query,
            "kMasked": self.masked,
            "kTileKeys": self.tiles.keys,
            "kWarps": self.warps,
            "kSharedBytes": self.shared_bytes,
            **self.tiles.constants,
        }

    def headers(self) -> dict[str, str]:
        return variant_headers(self.shape.variant)


def prefill_specs(target: Target, shape: PrefillShape) -> list[PrefillSpec]:
    """An 8-bit q runs in bf16 unless it is e4m3 and the chip can multiply it, and only the call tells which it is."""
    wide = shape if shape.dtype in FLOAT16S else replace(shape, dtype=Dtype.bf16)
    choices = [rules for rules in Rules if rules is not Rules.plain or not shape.variant]
    specs = [PrefillSpec(target, wide, rules, masked=on) for on in (True, False) for rules in choices]
    if shape.variant:
        return specs
    if tall := PrefillSpec(target, wide, Rules.plain).tall_form:
        specs.append(tall)
    may_be_fp8 = wide.dtype is Dtype.bf16 and shape.kv_dtype is Dtype.fp8_e4m3
    if may_be_fp8 and fits_hopper(target, shape.head_dim, shape.v_dim):
        specs += [PrefillSpec(target, replace(shape, dtype=shape.kv_dtype), rules) for rules in Rules]
    if shape.kv_dtype in FLOAT16S and shape.head_dim <= MAX_VALUE_QUERY_HEAD_DIM:
        specs.append(PrefillSpec(target, shape, Rules.extras, value_query=True))
    return specs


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
        if masked and (groups, keys) == (2, 64) and target.spills_early:
            continue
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
