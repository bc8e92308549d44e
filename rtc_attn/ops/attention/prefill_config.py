"""The specs of the two prefill kernels, and their tiles."""

from __future__ import annotations

import enum
import functools
import itertools
import re
from dataclasses import dataclass, replace

from rtc_attn.core.dtypes import FLOAT16S, QUANTIZED_PAGES, Dtype
from rtc_attn.core.limits import round_up
from rtc_attn.core.targets import Target
from rtc_attn.jit.record import RecordLine
from rtc_attn.jit.spec import Spec, label_flags
from rtc_attn.ops.attention.problem import MASK_BLOCK
from rtc_attn.ops.attention.spec import AttentionSpec, Tiles, dtype_option
from rtc_attn.ops.attention.variant.code import VariantCode, variant_label
from rtc_attn.ops.attention.visible_blocks import VisibleBlocksSpec

MAX_HOPPER_HEAD_DIM = 256  # of values, and of 8-bit keys
MAX_VALUE_QUERY_HEAD_DIM = 64
SMALL_STRUCTS_BYTES = 512  # work tiles and barriers
MORE_WORK_STAGES_BYTES = 2048  # for 16 in place of 4
SHORT_TILES = (128, 80), (128, 128), (256, 64)  # rows and keys
TILE_REGISTERS = 176  # of a lane's 256. Addresses, operands and the softmax take the rest
MASK_BYTES = 16  # of a column mask, for each key


class ScoreMods(enum.IntEnum):
    """What a prefill kernel can do to a score, besides scaling and hiding it."""

    none = 0
    # These take their mods at run time, and parameters may leave each one off.
    computed = 1  # ALiBi, softcap, per-token scales, a tree mask and a variant
    dense = 2  # those, bias and masks
    # With 16-bit keys, Hopper has a kernel for each of these alone.
    alibi = 3
    softcap = 4
    bias = 5
    mask = 6


RUN_TIME_MODS = ScoreMods.computed, ScoreMods.dense
SINGLE_MODS = ScoreMods.alibi, ScoreMods.softcap, ScoreMods.bias, ScoreMods.mask


@dataclass(frozen=True)
class PrefillShape:
    """Prefill takes the page size and the GQA ratio at run time."""

    dtype: Dtype  # of q and K in their product: 16-bit, or on Hopper e4m3
    kv_dtype: Dtype
    head_dim: int
    v_dim: int
    variant: VariantCode | None = None
    dropout: bool = False

    def specs(self, target: Target) -> list[Spec]:
        if not target.multiplies(self.dtype if self.dtype in FLOAT16S else Dtype.bf16):
            return []
        shape = self.per_launch(target)
        specs: list[Spec] = [VisibleBlocksSpec(target, shape)] if self.variant and self.variant.hides_blocks else []
        specs += prefill_specs(target, self)
        if self.kv_dtype is Dtype.uint8_offset and self.dtype in FLOAT16S:  # Paddle's prompts see unquantised keys
            specs += prefill_specs(target, replace(self, kv_dtype=self.dtype, variant=None))
        return specs

    def per_launch(self, target: Target) -> PrefillShape:
        """Hopper's accumulators hold only half of wider values. Two launches are still faster than the other kernel.
        The rows of NVFP4 cannot be halved, since their scales lie elsewhere."""
        if self.v_dim <= MAX_HOPPER_HEAD_DIM or self.kv_dtype is Dtype.nvfp4:
            return self
        half = replace(self, v_dim=round_up(self.v_dim // 2, 16 // self.kv_dtype.itemsize))
        return half if half.fits_hopper(target) else self

    def fits_hopper(self, target: Target) -> bool:
        widest = self.v_dim if self.kv_dtype in FLOAT16S else max(self.head_dim, self.v_dim)
        return target.wgmma and widest <= MAX_HOPPER_HEAD_DIM

    def has_single_mod_kernels(self, target: Target) -> bool:
        is_usual = self.kv_dtype in FLOAT16S and not (self.variant or self.dropout)
        return is_usual and self.fits_hopper(target) and self.head_dim <= MAX_HOPPER_HEAD_DIM

    def warm_options(self) -> str | None:
        head_dim = self.head_dim if self.head_dim == self.v_dim else f"{self.head_dim}/{self.v_dim}"
        if self.variant or (self.dropout and self.kv_dtype is not self.dtype):
            return None
        return f"{dtype_option(self.dtype, self.kv_dtype)} --head-dim {head_dim}{' --dropout' if self.dropout else ''}"

    def record_fields(self, **more: object) -> dict[str, object]:
        dtypes = {"dtype": self.dtype.name, "kv_dtype": self.kv_dtype.name}
        variant = {"variant": self.variant.to_json()} if self.variant else {}
        dropout = {"dropout": True} if self.dropout else {}
        return {**dtypes, "head_dim": self.head_dim, "v_dim": self.v_dim, **more, **variant, **dropout}

    @staticmethod
    def from_record(line: RecordLine, q_dtypes: tuple[Dtype, ...] = (*FLOAT16S, Dtype.fp8_e4m3)) -> PrefillShape:
        dtype = line.dtype("dtype", q_dtypes)
        kv_dtype = line.dtype("kv_dtype", (dtype, *QUANTIZED_PAGES) if dtype in FLOAT16S else (dtype,))
        dims = line.head_dim("head_dim", kv_dtype), line.head_dim("v_dim", kv_dtype)
        variant = VariantCode.from_json(line.members["variant"]) if "variant" in line.members else None
        if variant and re.search("[\ud800-\udfff]", f"{variant.score}{variant.keep}"):
            raise ValueError('"variant" holds half of a surrogate pair, which is not text')
        return PrefillShape(dtype, kv_dtype, *dims, variant, line.flag("dropout"))


@dataclass(frozen=True)
class PrefillSpec(AttentionSpec):
    target: Target
    shape: PrefillShape
    score_mods: ScoreMods
    value_query: bool = False
    masked: bool = False  # by a column mask
    tile_m_192: bool = False  # 192 query rows per tile in place of 128, for large calls
    short_tile: tuple[int, int] | None = None  # its rows and keys, for short sequences

    @property
    def tile_m_192_spec(self) -> PrefillSpec | None:
        """If Hopper has room for a third consumer that it does not always take. Each KV tile then serves 50% more
        rows, which saves traffic from L2 and so power. But its KV tiles are shorter, which slows the widening of an
        8-bit cache."""
        s, is_plain = self.shape, self.score_mods is ScoreMods.none and not self.masked
        has_room = s.kv_dtype.itemsize == 2 and not s.dropout and 64 < max(s.head_dim, s.v_dim) <= 128
        return replace(self, tile_m_192=True) if self.is_hopper and is_plain and has_room else None

    @property
    def short_tile_specs(self) -> list[PrefillSpec]:
        """Encoders have small heads and sequences of a tile or two, so padding to whole tiles sets their speed."""
        s, is_plain = self.shape, self.score_mods is ScoreMods.none and not (self.masked or self.shape.dropout)
        has_room = s.kv_dtype.itemsize == 2 and max(s.head_dim, s.v_dim) <= 64
        return [replace(self, short_tile=tile) for tile in SHORT_TILES if self.is_hopper and is_plain and has_room]

    @property
    def is_hopper(self) -> bool:
        return self.shape.fits_hopper(self.target) and not self.value_query

    @property
    def source(self) -> str:
        return "attention/prefill/prefill_hopper.cu" if self.is_hopper else "attention/prefill/prefill.cu"

    @functools.cached_property
    def tiles(self) -> Tiles:
        return _hopper_tiles(self) if self.is_hopper else _warp_tiles(self)

    @property
    def label(self) -> str:
        s, mods = self.shape, "" if self.score_mods is ScoreMods.none else f" score_mods={self.score_mods.name}"
        flags = label_flags(qv=self.value_query, masked=self.masked, tile_m_192=self.tile_m_192, dropout=s.dropout)
        flags += variant_label(s.variant) + (" tile={}x{}".format(*self.short_tile) if self.short_tile else "")
        return f"{self.kernel} q={s.dtype} kv={s.kv_dtype} head_dim={s.head_dim}/{s.v_dim}{mods}{flags}"

    def constants(self) -> dict[str, int]:
        return super().constants() | {
            "kHeadDim": self.shape.head_dim,
            "kScoreMods": self.score_mods,
            "kHasRunTimeMods": self.score_mods in RUN_TIME_MODS,
            "kValueQuery": self.value_query,
            "kMasked": self.masked,
            "kDropout": self.shape.dropout,
        }


def prefill_specs(target: Target, shape: PrefillShape) -> list[PrefillSpec]:
    """An 8-bit q runs in bf16 unless it is e4m3 and the chip can multiply it, and only the call tells which it is."""
    whole, shape = shape, shape.per_launch(target)
    wide = shape if shape.dtype in FLOAT16S else replace(shape, dtype=Dtype.bf16)
    choices = RUN_TIME_MODS if shape.variant else (ScoreMods.none, *RUN_TIME_MODS)
    masks = (False,) if shape.kv_dtype is Dtype.nvfp4 else (True, False)  # pages have no column mask
    specs = [PrefillSpec(target, wide, mods, masked=on) for on in masks for mods in choices]
    if shape.variant or shape.dropout:
        return specs
    plain = PrefillSpec(target, wide, ScoreMods.none)
    specs += filter(None, (plain.tile_m_192_spec, *plain.short_tile_specs))
    if shape.has_single_mod_kernels(target):
        specs += [PrefillSpec(target, shape, mods) for mods in SINGLE_MODS]
        specs.append(PrefillSpec(target, shape, ScoreMods.mask, masked=True))
    may_be_fp8 = wide.dtype is Dtype.bf16 and shape.kv_dtype is Dtype.fp8_e4m3
    if may_be_fp8 and shape.fits_hopper(target):
        specs += [PrefillSpec(target, replace(shape, dtype=shape.kv_dtype), mods) for mods in choices]
    if shape.kv_dtype in FLOAT16S and shape.head_dim <= MAX_VALUE_QUERY_HEAD_DIM:
        specs.append(PrefillSpec(target, whole, ScoreMods.computed, value_query=True))
    return specs


def _row_bytes(dtype: Dtype, width: int) -> int:
    return round_up(width * dtype.itemsize, 128)


def _key_bytes(spec: PrefillSpec) -> int:
    """Of the warp-level kernel's shared memory, for each key of a tile."""
    rows = _row_bytes(Dtype.bf16, spec.shape.head_dim) + _row_bytes(Dtype.bf16, spec.shape.v_dim)
    return rows + 16 + (2 * MASK_BYTES if spec.masked else 0)


def _tiles_with_q_in_registers(spec: PrefillSpec) -> Tiles | None:
    """For chips that copy through registers. Their shared memory is too small for Q and eight warps per SM."""
    target, head_dim, v_dim = spec.target, spec.shape.head_dim, spec.shape.v_dim
    if target.async_copy or spec.value_query:
        return None
    is_plain, registers = spec.score_mods is ScoreMods.none and not spec.shape.dropout, TILE_REGISTERS
    if target.replicated_operands:  # they take twice the registers, which leaves few for widening a cache
        registers -= 8 if spec.shape.kv_dtype is spec.shape.dtype else 24
    layouts = [(8, 1)]  # warps, and M tiles per warp
    if is_plain:
        layouts.insert(0, (4 if spec.masked or target.warp_size == 32 else 8, 2))
    for (warps, m_tiles), keys in itertools.product(layouts, (64, 32)):
        words = 16 * m_tiles * (head_dim // 2 + keys + v_dim) + 16 * max(head_dim, v_dim) // 2  # Q, S, O and a copy
        size = keys * _key_bytes(spec) + round_up(warps * target.mma.scratch_bytes, 128) + SMALL_STRUCTS_BYTES
        if words // target.warp_size <= registers and size * (8 // warps) <= target.shared_bytes:
            constants = {"kMTiles": m_tiles, "kChannelWarps": 1, "kQInRegisters": True}
            return Tiles(16 * warps * m_tiles, keys, warps, size, constants)
    return None


def _warp_tiles(spec: PrefillSpec) -> Tiles:
    """The largest tiles that fit. A warp has two M tiles if it can, since they share each load of K and V."""
    if tiles := _tiles_with_q_in_registers(spec):
        return tiles
    target, head_dim, v_dim = spec.target, spec.shape.head_dim, spec.shape.v_dim
    k_row, v_row = _row_bytes(Dtype.bf16, head_dim), _row_bytes(Dtype.bf16, v_dim)
    query_bytes = k_row + (v_row if spec.value_query else 0)
    channel_warps = 1 if v_dim <= 256 else 2
    layouts = [(4, 1), (2, 1)]  # warps, and M tiles per warp
    if v_dim <= 128 and spec.score_mods is ScoreMods.none and not spec.shape.dropout:
        layouts.insert(0, (4, 2))
    for (warps, m_tiles), keys in itertools.product(layouts, (64, 32, 16)):
        would_spill = target.spills_early and spec.masked and (m_tiles, keys) == (2, 64)
        rows = warps // channel_warps * m_tiles * 16
        size = rows * query_bytes + keys * _key_bytes(spec) + SMALL_STRUCTS_BYTES
        if size <= target.shared_bytes and not would_spill:
            constants = {"kMTiles": m_tiles, "kChannelWarps": channel_warps, "kQInRegisters": False}
            return Tiles(rows, keys, warps, size, constants)
    raise ValueError(f"head sizes of {head_dim} and {v_dim} do not fit the shared memory of {target.name}")


def _hopper_tiles(spec: PrefillSpec) -> Tiles:
    dtype, v_dim, is_dense = spec.shape.dtype, spec.shape.v_dim, spec.score_mods is ScoreMods.dense
    is_fp8, has_run_time_mods = dtype.itemsize == 1, spec.score_mods in RUN_TIME_MODS
    is_plain = not (has_run_time_mods or spec.masked or spec.shape.dropout)
    widens = spec.shape.kv_dtype.itemsize < dtype.itemsize
    k_row, v_row, channels = _row_bytes(dtype, spec.shape.head_dim), _row_bytes(dtype, v_dim), round_up(v_dim, 16)
    key_extra_bytes = (8 if has_run_time_mods else 0) + (MASK_BYTES if spec.masked else 0)
    # With such short rows the exponentials take as long as the products, and a third consumer helps to hide them.
    is_short = (v_row if is_fp8 else max(k_row, v_row)) <= 128
    consumers = 3 if spec.tile_m_192 or (is_short and is_plain) else 2
    if spec.short_tile:
        consumers = spec.short_tile[0] // 64
    rows = 64 * consumers

    def registers(keys: int) -> int:  # of scores, probabilities and results. In FP8, V gains channels of ones
        return keys // 2 + keys * dtype.itemsize // 8 + channels // 2 + (4 if is_fp8 else 0)

    def size(keys: int, query_stages: int = 1, stages: int = 2, spare_values: int = 0) -> int:
        v_tile = keys * (channels + 16 if is_fp8 else v_row)
        tiles = query_stages * rows * k_row + stages * keys * k_row + (stages + spare_values) * v_tile
        if dense_dtype := {ScoreMods.bias: dtype, ScoreMods.mask: Dtype.boolean}.get(spec.score_mods):
            tiles += stages * rows * _row_bytes(dense_dtype, keys)
        rest = stages * keys * key_extra_bytes + 1024 * (consumers + 1)
        if widens:  # a staging buffer for one tile as it is stored
            rest += keys * ((k_row + v_row) // 2 + key_extra_bytes)
        if not is_fp8:
            return tiles + rest
        untransposed, promoted_sums = 2 * keys * v_row, rows * (2 * round_up(channels, 32) + 32)
        return round_up(tiles, 1024) + round_up(untransposed + promoted_sums + rest, 1024)

    def fits(*sizes: int) -> bool:
        return size(*sizes) <= spec.target.shared_bytes

    budget = 128 if consumers == 3 else 192 if is_plain else 176
    sizes = range(64 if is_dense else 128, 0, -32 // spec.shape.kv_dtype.itemsize)
    keys = next(n for n in sizes if registers(n) <= budget and fits(n) and not (spec.masked and MASK_BLOCK % n))
    if spec.short_tile:
        keys = spec.short_tile[1]
    query_stages = 2 if fits(keys, 2) else 1
    stages = max(n for n in (2, 3, 4) if fits(keys, query_stages, n))
    # FP8 transposes V, which takes as long as a tile does.
    spare_values = 1 if is_fp8 and stages == 2 and fits(keys, query_stages, stages, 1) else 0
    # FP8 products are bound by shared memory. 16-bit ones are slower with Q in registers.
    q_in_registers = is_fp8 and query_stages == 1 and consumers == 2 and registers(keys) + k_row // 8 <= budget + 12
    hides_search = k_row + v_row > 640 and spec.score_mods is not ScoreMods.softcap  # for the row max, behind P V
    producer_registers, consumer_registers = {2: (40, 232), 3: (32, 160), 4: (32, 112)}[consumers]
    if widens and is_plain and consumers == 2 and registers(keys) <= 160:
        producer_registers, consumer_registers = 56, 224
    shared_bytes, work_stages = size(keys, query_stages, stages, spare_values), 4
    if shared_bytes + MORE_WORK_STAGES_BYTES <= spec.target.shared_bytes and not widens:
        shared_bytes, work_stages = shared_bytes + MORE_WORK_STAGES_BYTES, 16
    constants = {
        "kWorkStages": work_stages,
        "kConsumers": consumers,
        "kStages": stages,
        "kValueStages": stages + spare_values,
        "kQueryStages": query_stages,
        "kQInRegisters": q_in_registers,
        "kSkipsRescale": not (is_dense or hides_search),
        "kProducerRegisters": producer_registers,
        "kConsumerRegisters": consumer_registers,
    }
    return Tiles(rows, keys, 4 + 4 * consumers, shared_bytes, constants)
