"""Specs: everything that changes a kernel's code, and nothing else. Sizes, lengths and strides are never here."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from rtc_attn.core.dtypes import HALVES, Dtype
from rtc_attn.core.targets import Target
from rtc_attn.launch import prolog_params, row_params
from rtc_attn.ops.attention.decode_config import DecodeTiles, decode_tiles, query_row_choices
from rtc_attn.ops.attention.params import Rules
from rtc_attn.ops.attention.prefill_config import PrefillTiles, fits_hopper, hopper_tiles, may_be_tall, warp_tiles
from rtc_attn.ops.attention.problem import GroupScales
from rtc_attn.ops.attention.variant_code import VariantCode
from rtc_attn.ops.block_attention import params as block_params
from rtc_attn.ops.mla.config import MAX_ROPE_DIM, MlaShape, MlaSpec, mla_specs
from rtc_attn.ops.mla_prolog.project_config import ProjectionShape, ProjectionSpec, projection_specs

MAX_HEAD_DIM = 512
MAX_VALUE_QUERY_HEAD_DIM = 64
HELPER_KERNELS = (
    *("merge_pieces", "plan_decode", "plan_prefill", "summarize_mask"),
    *(*row_params.KERNELS, *block_params.KERNELS, *prolog_params.KERNELS),
)
# Those whose warps work together, and their shared bytes.
_BLOCK_WIDE_HELPERS = {"plan_prefill": 256, "prolog_norm": 256, "summarize_mask": 1024}


def check_head_dim(name: str, size: int, dtype: Dtype, largest: int = MAX_HEAD_DIM) -> None:
    multiple = 16 if dtype.itemsize == 1 else 8
    if not 0 < size <= largest or size % multiple:
        raise ValueError(f"{name} is {size}; {dtype} needs a multiple of {multiple} up to {largest}")


def check_rope_dim(name: str, size: int, dtype: Dtype) -> None:
    if size:
        check_head_dim(name, size, dtype, MAX_ROPE_DIM)


@dataclass(frozen=True)
class HelperSpec:
    """A small kernel that takes even its dtypes at run time, so one binary serves a target."""

    target: Target
    kernel: str

    @property
    def warps(self) -> int:
        return 16 if self.kernel in _BLOCK_WIDE_HELPERS else 2 if leaves_room(self) else 4

    @property
    def shared_bytes(self) -> int:
        return _BLOCK_WIDE_HELPERS.get(self.kernel, 0)

    @property
    def label(self) -> str:
        return self.kernel

    def constants(self) -> dict[str, int]:
        return {"kWarps": self.warps, "kSharedBytes": self.shared_bytes}


@dataclass(frozen=True)
class HeadShape:
    """What a model and its cache fix: the part of a spec that users name when they warm the cache."""

    dtype: Dtype
    kv_dtype: Dtype
    head_dim: int
    v_dim: int
    block_size: int  # 0 for keys that are not paged
    gqa_ratio: int
    variant: VariantCode | None = None


@dataclass(frozen=True)
class DecodeSpec:
    target: Target
    shape: HeadShape
    query_rows: int
    extras: bool  # ALiBi, softcap, bias, masks, per-token cache scales and a variant

    kernel = "paged_decode"

    @functools.cached_property
    def tiles(self) -> DecodeTiles:
        return decode_tiles(self.target, self.shape.kv_dtype, self.shape.head_dim, self.shape.v_dim, self.query_rows)

    @property
    def warps(self) -> int:
        return self.tiles.warps

    @property
    def shared_bytes(self) -> int:
        return self.tiles.shared_bytes

    @property
    def registers(self) -> int:
        """The most that a thread may take. Plain decode leaves room for the small kernels before and after it."""
        is_plain = self.query_rows == 8 and max(self.shape.head_dim, self.shape.v_dim) <= 128 and not self.extras
        return 168 if is_plain else 255

    @property
    def label(self) -> str:
        s = self.shape
        return (
            f"{self.kernel} q={s.dtype} kv={s.kv_dtype} head_dim={s.head_dim}/{s.v_dim} block_size={s.block_size} "
            f"gqa_ratio={s.gqa_ratio} rows={self.query_rows}{' extras' * self.extras}{_mention(s.variant)}"
        )

    def constants(self) -> dict[str, int]:
        return {
            "kDtype": self.shape.dtype,
            "kKvDtype": self.shape.kv_dtype,
            "kHeadDim": self.shape.head_dim,
            "kValueDim": self.shape.v_dim,
            "kBlockSize": self.shape.block_size,
            "kGqaRatio": self.shape.gqa_ratio,
            "kQueryRows": self.query_rows,
            "kExtras": self.extras,
            "kTileKeys": self.tiles.keys,
            "kStages": self.tiles.stages,
            "kRegisters": self.registers,
            "kWarps": self.warps,
            "kSharedBytes": self.shared_bytes,
        }


@dataclass(frozen=True)
class PrefillShape:
    """Prefill takes the page size and the GQA ratio at run time."""

    dtype: Dtype  # of q and K in their product: 16-bit, or on Hopper e4m3
    kv_dtype: Dtype
    head_dim: int
    v_dim: int
    variant: VariantCode | None = None


@dataclass(frozen=True)
class PrefillSpec:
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
    def kernel(self) -> str:
        return "prefill_hopper" if self.is_hopper else "prefill"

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
        s, options = self.shape, f" {self.rules.name}" * (self.rules is not Rules.plain) + " qv" * self.value_query
        options += " masked" * self.masked + " tall" * self.tall + _mention(s.variant)
        return f"{self.kernel} q={s.dtype} kv={s.kv_dtype} head_dim={s.head_dim}/{s.v_dim}{options}"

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


Spec = HelperSpec | DecodeSpec | PrefillSpec | MlaSpec | ProjectionSpec
Shape = HeadShape | PrefillShape | MlaShape | ProjectionShape


def _mention(variant: VariantCode | None) -> str:
    return f" variant {variant}" if variant else ""


def leaves_room(spec: Spec) -> bool:
    """Whether the next kernel's blocks should fit beside this one's, which are then small."""
    return spec.kernel == "block_input"


def variant_in(spec: Spec) -> VariantCode | None:
    return spec.shape.variant if isinstance(spec, DecodeSpec | PrefillSpec) else None


def packed_shapes(dtype: Dtype) -> dict[str, list[MlaShape]]:
    """What each `kv_format` of packed rows may come to, under a q of `dtype`."""
    e4m3 = MlaShape(dtype, Dtype.fp8_e4m3, Dtype.bf16, 512, 64, 512, GroupScales.floats)
    return {
        "flashmla_656": [e4m3],
        "flashmla_584": [replace(e4m3, latent_dim=448, group_scales=GroupScales.exponents)],
        "ascend_656": [e4m3, replace(e4m3, kv_dtype=Dtype.int8)],
    }


def packed_format(shape: MlaShape) -> str | None:
    return next((name for name, shapes in packed_shapes(shape.dtype).items() if shape in shapes), None)


# The ways to store the prolog's weights, by their names on the command line, as shapes of the down projection.
WEIGHT_FORMATS = {
    **{dtype.name: ProjectionShape(dtype) for dtype in (Dtype.bf16, Dtype.int8, Dtype.fp8_e4m3)},
    "mxfp8": ProjectionShape(Dtype.fp8_e4m3, has_exponents=True),
}


def helper_specs(target: Target) -> list[Spec]:
    return [HelperSpec(target, kernel) for kernel in HELPER_KERNELS]


def decode_specs(target: Target, shape: HeadShape) -> list[Spec]:
    choices = query_row_choices(target, shape.head_dim, shape.v_dim)
    reachable = [rows for rows in choices if rows >= shape.gqa_ratio or rows == choices[-1]]
    kinds = [True] if shape.variant else [False, True]
    return [DecodeSpec(target, shape, rows, extras) for rows in reachable for extras in kinds]


def prefill_specs(target: Target, shape: PrefillShape) -> list[Spec]:
    """An 8-bit q runs in bf16 unless it is e4m3 and the chip can multiply it, and only the call tells which it is."""
    wide = shape if shape.dtype in HALVES else replace(shape, dtype=Dtype.bf16)
    choices = [rules for rules in Rules if rules is not Rules.plain or not shape.variant]
    specs: list[Spec] = [PrefillSpec(target, wide, rules, masked=on) for on in (True, False) for rules in choices]
    if shape.variant:
        return specs
    if tall := PrefillSpec(target, wide, Rules.plain).tall_form:
        specs.append(tall)
    may_be_fp8 = wide.dtype is Dtype.bf16 and shape.kv_dtype is Dtype.fp8_e4m3
    if may_be_fp8 and fits_hopper(target, shape.head_dim, shape.v_dim):
        specs += [PrefillSpec(target, replace(shape, dtype=shape.kv_dtype), rules) for rules in Rules]
    if shape.kv_dtype in HALVES and shape.head_dim <= MAX_VALUE_QUERY_HEAD_DIM:
        specs.append(PrefillSpec(target, shape, Rules.extras, value_query=True))
    return specs


def serving_specs(target: Target, shape: Shape) -> list[Spec]:
    """Every kernel but the helpers that some call with this shape may pick."""
    if isinstance(shape, ProjectionShape):
        return [*projection_specs(target, shape)]
    if isinstance(shape, MlaShape):
        return [*mla_specs(target, shape)]
    keys = PrefillShape(shape.dtype, shape.kv_dtype, shape.head_dim, shape.v_dim, shape.variant)
    prefill = prefill_specs(target, keys)
    if shape.kv_dtype is Dtype.uint8_offset and shape.dtype in HALVES:  # Paddle's prompts see their keys unquantised
        prefill += prefill_specs(target, replace(keys, kv_dtype=shape.dtype, variant=None))
    return prefill if isinstance(shape, PrefillShape) else decode_specs(target, shape) + prefill
