"""The specs of the two MLA kernels, and their tiles."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass, replace

from rtc_attn.core.dtypes import FLOAT16S, QUANTIZED, Dtype
from rtc_attn.core.formats import KV_FORMATS, PACKED_ROW_BYTES, PACKED_V_DIM, KvFormat
from rtc_attn.core.limits import ceil_div, check_head_dim, round_up
from rtc_attn.core.targets import Target
from rtc_attn.errors import listed
from rtc_attn.jit.record import RecordLine
from rtc_attn.jit.spec import label_flags
from rtc_attn.ops.attention.spec import AttentionSpec, Tiles, dtype_option

MAX_LATENT_DIM = 512
MAX_ROPE_DIM = 576
HOPPER_ROWS = 64
SLAB_CHANNELS, SLAB_BYTES = 64, 128
USUAL_SLABS = 9  # of a key of 512 + 64 channels
SPLIT_RING_BYTES = 624  # in mla/splits.cuh
RESERVED_BYTES = 1024  # of shared memory, for each block


class GroupScales(enum.IntEnum):
    """The scales that a packed MLA row holds for its latent part."""

    none = 0
    floats = 1  # four fp32, one for every 128 channels
    exponents = 2  # eight uint8, of which the first seven stand for 2^(byte - 127), one for every 64 channels
    fine = 3  # 16 such exponents, or in NVFP4 32 e4m3. One kernel reads both, since a call may have a cache of each


GROUP_SCALES = {4: GroupScales.floats, 8: GroupScales.exponents, 16: GroupScales.fine, 32: GroupScales.fine}  # by count


@dataclass(frozen=True)
class MlaShape:
    """MLA takes the page size and the number of heads at run time."""

    dtype: Dtype  # of the products: fp16 or bf16
    kv_dtype: Dtype  # of the latent part
    rope_dtype: Dtype
    latent_dim: int
    rope_dim: int
    v_dim: int
    group_scales: GroupScales = GroupScales.none

    variant = None  # MLA takes none

    @property
    def slabs(self) -> int:
        return ceil_div(self.latent_dim + self.rope_dim, SLAB_CHANNELS)

    @property
    def can_keep_bytes(self) -> bool:
        """Whether the latent part can stay 8-bit in shared memory."""
        return (
            self.kv_dtype.itemsize == 1 and not self.group_scales and self.latent_dim % 128 == 0 and self.rope_dim <= 64
        )

    @property
    def is_widened(self) -> bool:
        return not self.dtype is self.kv_dtype is self.rope_dtype

    @property
    def kv_format(self) -> str | None:
        """The name of the first packed format that comes to this shape."""
        return next((row.name for row in KV_FORMATS if packed_shape(self.dtype, row) == self), None)

    def specs(self, target: Target) -> list[MlaSpec]:
        if not target.multiplies(self.dtype):
            return []
        flags = [(sparse, has_score_mods) for sparse in (False, True) for has_score_mods in (False, True)]
        specs = [MlaSpec(target, self, rows, *pair) for rows in row_choices(target, self) for pair in flags]
        return [small for spec in specs if (small := spec.small_batch_spec)] + specs

    def warm_options(self) -> str:
        if self.group_scales:
            return f"--mla --dtype {self.dtype} --mla-row {self.kv_format}"
        rope = "" if self.rope_dtype is self.kv_dtype else f" --rope-dtype {self.rope_dtype}"
        return f"--mla {dtype_option(self.dtype, self.kv_dtype)}{rope} --mla-row {self.latent_dim}+{self.rope_dim}"

    def record_fields(self) -> dict[str, object]:
        dtypes = {"dtype": self.dtype.name, "kv_dtype": self.kv_dtype.name, "rope_dtype": self.rope_dtype.name}
        dims = {"latent_dim": self.latent_dim, "rope_dim": self.rope_dim, "v_dim": self.v_dim}
        return {**dtypes, **dims, "group_scales": self.group_scales.name}

    @staticmethod
    def from_record(line: RecordLine) -> MlaShape:
        name, names = line.members.get("group_scales"), list(GroupScales.__members__)
        if name not in names:
            raise ValueError(f'"group_scales" is {name!r}; it needs {listed(names)}')
        scales, dtype = GroupScales[name], line.dtype("dtype", FLOAT16S)
        kv_dtype = line.dtype("kv_dtype", (dtype, *QUANTIZED))
        latent_dim, rope_dim = line.head_dim("latent_dim", kv_dtype), line.size("rope_dim", least=0)
        rope_dtypes = (kv_dtype,) if not rope_dim else (Dtype.bf16,) if scales else (dtype, *QUANTIZED)
        rope_dtype = line.dtype("rope_dtype", rope_dtypes)
        check_rope_dim('"rope_dim"', rope_dim, rope_dtype)
        shape = MlaShape(dtype, kv_dtype, rope_dtype, latent_dim, rope_dim, line.size("v_dim"), scales)
        if scales and not shape.kv_format:
            raise ValueError(
                f'"group_scales" is {scales.name!r}, but no packed row has those with {latent_dim} latent channels '
                f"of {kv_dtype}, {rope_dim} rope channels and values of {shape.v_dim}"
            )
        if not scales and shape.v_dim != latent_dim:
            raise ValueError(f'"v_dim" is {shape.v_dim}; it needs to equal "latent_dim", {latent_dim}')
        return shape


def check_rope_dim(name: str, size: int, dtype: Dtype) -> None:
    if size:
        check_head_dim(name, size, dtype, MAX_ROPE_DIM)


def packed_shape(dtype: Dtype, packed: KvFormat) -> MlaShape:
    """That of packed rows under a q of `dtype`."""
    return shape_of_rows(
        dtype, packed.latent.dtype, packed.rope.dtype, packed.latent.length, packed.rope.length, packed.scales.length
    )


def shape_of_rows(dtype: Dtype, latent: Dtype, rope: Dtype, latent_dim: int, rope_dim: int, scales: int) -> MlaShape:
    """The same from the parts of a packed row."""
    if GROUP_SCALES[scales] is GroupScales.fine:
        latent, latent_dim = Dtype.fp8_e4m3, PACKED_V_DIM
    return MlaShape(dtype, latent, rope, latent_dim, rope_dim, PACKED_V_DIM, GROUP_SCALES[scales])


def packed_shapes(dtype: Dtype) -> dict[str, list[MlaShape]]:
    """The same for all rows of the table of formats, by their names."""
    return {name: [packed_shape(dtype, row) for row in KV_FORMATS if row.name == name] for name in PACKED_ROW_BYTES}


@dataclass(frozen=True)
class MlaSpec(AttentionSpec):
    target: Target
    shape: MlaShape
    rows: int  # (token, head) pairs of a block
    sparse: bool
    has_score_mods: bool  # ALiBi, softcap, bias, tree masks, and cache scales that differ by token or by part

    @property
    def is_hopper(self) -> bool:
        return self.rows == HOPPER_ROWS

    @property
    def keeps_bytes(self) -> bool:
        """Not where operands are replicated, since every value would then be widened twice."""
        is_plain = self.rows == 16 and not self.has_score_mods
        return self.shape.can_keep_bytes and is_plain and not self.target.replicated_operands

    @property
    def small_batch_spec(self) -> MlaSpec | None:
        """For a few rows and tiles. The warp-level kernel starts and ends sooner than Hopper's."""
        is_plain = not (self.sparse or self.has_score_mods or self.shape.is_widened)
        return replace(self, rows=16) if self.is_hopper and is_plain else None

    @property
    def source(self) -> str:
        return "mla/mla_hopper.cu" if self.is_hopper else "mla/mla.cu"

    @functools.cached_property
    def tiles(self) -> Tiles:
        return _hopper_tiles(self) if self.is_hopper else _warp_tiles(self)

    @property
    def label(self) -> str:
        s = self.shape
        scales = f" scales={s.group_scales.name}" if s.group_scales else ""
        return (
            f"{self.kernel} q={s.dtype} latent={s.latent_dim}x{s.kv_dtype} rope={s.rope_dim}x{s.rope_dtype} "
            f"v_dim={s.v_dim}{scales} rows={self.rows}{label_flags(sparse=self.sparse, score_mods=self.has_score_mods)}"
        )

    def constants(self) -> dict[str, int]:
        return super().constants() | {
            "kRopeDtype": self.shape.rope_dtype,
            "kLatentDim": self.shape.latent_dim,
            "kRopeDim": self.shape.rope_dim,
            "kGroupScales": self.shape.group_scales,
            "kRows": self.rows,
            "kSparse": self.sparse,
            "kHasScoreMods": self.has_score_mods,
            "kKeepsBytes": self.keeps_bytes,
        }


def mla_spec(
    target: Target, shape: MlaShape, group_rows: int, sparse: bool = False, has_score_mods: bool = False
) -> MlaSpec:
    """`group_rows` (token, head) pairs read the same keys."""
    choices = row_choices(target, shape)
    return MlaSpec(target, shape, next((n for n in choices if n >= group_rows), choices[-1]), sparse, has_score_mods)


def row_choices(target: Target, shape: MlaShape) -> tuple[int, ...]:
    """On Hopper, few rows over an 8-bit cache are quicker at warp level, where they are widened in registers."""
    if shape.slabs > USUAL_SLABS:
        return (16,)
    if target.wgmma and shape.v_dim == MAX_LATENT_DIM:
        return (16, HOPPER_ROWS) if shape.can_keep_bytes else (HOPPER_ROWS,)
    return (16, 32)


def _tile_meta_bytes(spec: MlaSpec, keys: int) -> int:
    if spec.shape.group_scales is GroupScales.fine:
        return 33 * keys
    return 17 * keys if spec.has_score_mods or spec.shape.group_scales else keys + 16


def _warp_tiles(spec: MlaSpec) -> Tiles:
    """Two blocks per SM hide each other's barriers, and a longer tile has fewer of them."""
    if spec.rows not in row_choices(spec.target, spec.shape):  # a small batch's block has its SM to itself
        return _fitted(spec, 1, 32, most_stages=3)
    choices = [(2, 32), (2, 16), (1, 32), (1, 16)] if spec.rows == 16 else [(1, 32)]
    fewest_stages = 2 if spec.target.async_copy else 1
    fitted = (_fitted(spec, *choice) for choice in ([(2, 64), (1, 64)] if spec.keeps_bytes else choices))
    return next(tiles for tiles in fitted if tiles.constants["kStages"] >= fewest_stages)


def _fitted(spec: MlaSpec, blocks_per_sm: int, keys: int, most_stages: int = 4) -> Tiles:
    """With as many stages as there is room and use for."""
    target, latent_dim, warps = spec.target, spec.shape.latent_dim, spec.rows // 4
    row_bytes = latent_dim + SLAB_BYTES if spec.keeps_bytes else spec.shape.slabs * SLAB_BYTES
    mainloop = 16 * 2 * latent_dim + 512 if spec.keeps_bytes else warps * keys * 16 * 4
    stage, rest = keys * row_bytes + _tile_meta_bytes(spec, keys), mainloop + SPLIT_RING_BYTES + 128
    room = (target.shared_bytes + RESERVED_BYTES) // blocks_per_sm - RESERVED_BYTES - rest
    stages = min(room // stage, most_stages if target.async_copy else 1)
    constants = {"kStages": stages, "kBandRows": spec.rows, "kRowLanes": target.warp_size // 4}
    return Tiles(spec.rows, keys, warps, stages * stage + rest, constants, blocks_per_sm)


def _hopper_tiles(spec: MlaSpec) -> Tiles:
    keys = 32
    stage = keys * USUAL_SLABS * SLAB_BYTES + _tile_meta_bytes(spec, keys) + 4 * HOPPER_ROWS + 16
    rest = HOPPER_ROWS * (SLAB_BYTES + 8) + SPLIT_RING_BYTES
    stages = (spec.target.shared_bytes - rest) // stage
    constants = {"kStages": stages, "kBandRows": keys, "kRowLanes": 8}
    return Tiles(spec.rows, keys, 12, round_up(stages * stage + rest, 128), constants)
