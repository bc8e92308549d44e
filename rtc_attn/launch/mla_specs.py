"""The specs of MLA, and how its two kernels divide a chip's shared memory. The kernels assert the byte counts."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

from rtc_attn.dtypes import Dtype
from rtc_attn.launch.targets import Target
from rtc_attn.launch.tiles import ceil_div, round_up
from rtc_attn.problems import GroupScales

MAX_LATENT_DIM = 512
MAX_ROPE_DIM = 576
HOPPER_ROWS = 64
SLAB_CHANNELS = 64
PIECES_BYTES = 624


@dataclass(frozen=True)
class MlaShape:
    """What a model and its cache fix. The page size and the number of heads are taken at run time."""

    dtype: Dtype  # of the products: fp16 or bf16
    kv_dtype: Dtype  # of the latent part
    rope_dtype: Dtype
    latent_dim: int
    rope_dim: int
    v_dim: int
    group_scales: GroupScales = GroupScales.none

    @property
    def slabs(self) -> int:
        return ceil_div(self.latent_dim + self.rope_dim, SLAB_CHANNELS)

    @property
    def is_widened(self) -> bool:
        return not self.dtype is self.kv_dtype is self.rope_dtype


@dataclass(frozen=True)
class MlaTiles:
    keys: int
    warps: int
    shared_bytes: int
    resident: int  # blocks a processor
    constants: dict[str, int] = field(hash=False)


@dataclass(frozen=True)
class MlaSpec:
    target: Target
    shape: MlaShape
    rows: int  # (token, head) pairs of a block
    sparse: bool
    extras: bool  # ALiBi, softcap, bias, tree masks, and cache scales that differ by token or by part

    @property
    def is_hopper(self) -> bool:
        return self.rows == HOPPER_ROWS

    @property
    def kernel(self) -> str:
        return "mla_hopper" if self.is_hopper else "mla"

    @functools.cached_property
    def tiles(self) -> MlaTiles:
        return _hopper_tiles(self) if self.is_hopper else _warp_tiles(self)

    @property
    def warps(self) -> int:
        return self.tiles.warps

    @property
    def shared_bytes(self) -> int:
        return self.tiles.shared_bytes

    @property
    def label(self) -> str:
        s = self.shape
        packing = f" scales={s.group_scales.name}" * bool(s.group_scales)
        return (
            f"{self.kernel} q={s.dtype} latent={s.latent_dim}x{s.kv_dtype} rope={s.rope_dim}x{s.rope_dtype} "
            f"v_dim={s.v_dim}{packing} rows={self.rows}{' sparse' * self.sparse}{' extras' * self.extras}"
        )

    def constants(self) -> dict[str, int]:
        return {
            "kDtype": self.shape.dtype,
            "kKvDtype": self.shape.kv_dtype,
            "kRopeDtype": self.shape.rope_dtype,
            "kLatentDim": self.shape.latent_dim,
            "kRopeDim": self.shape.rope_dim,
            "kValueDim": self.shape.v_dim,
            "kGroupScales": self.shape.group_scales,
            "kRows": self.rows,
            "kSparse": self.sparse,
            "kExtras": self.extras,
            "kTileKeys": self.tiles.keys,
            "kWarps": self.warps,
            "kSharedBytes": self.shared_bytes,
            "kPrefetch": TUNE.get("pre", 64) * 1024,
            **self.tiles.constants,
        }


def row_choices(target: Target, shape: MlaShape) -> tuple[int, ...]:
    if not TUNE.get("warp") and target.wgmma and shape.v_dim == 512 and shape.slabs <= 9:
        return (HOPPER_ROWS,)
    return (16, 32) if shape.slabs <= 9 else (16,)


def mla_specs(target: Target, shape: MlaShape) -> list[MlaSpec]:
    """Every kernel that some call with this shape may pick."""
    flags = [(sparse, extras) for sparse in (False, True) for extras in (False, True)]
    return [MlaSpec(target, shape, rows, *pair) for rows in row_choices(target, shape) for pair in flags]


def _notes_bytes(spec: MlaSpec, keys: int) -> int:
    return 17 * keys if spec.extras or spec.shape.group_scales else keys + 16


def _warp_tiles(spec: MlaSpec) -> MlaTiles:
    """A tile has as many keys as the block has rows. Two blocks a processor hide each other's barriers."""
    target, keys, warps = spec.target, spec.rows, spec.rows // 4
    stage = keys * spec.shape.slabs * 2 * SLAB_CHANNELS + _notes_bytes(spec, keys)
    rest = warps * keys * 16 * 4 + PIECES_BYTES + 128
    fewest, most = (1, 1) if target.is_amd else (2, 4)  # AMD copies through registers, so a second stage hides nothing
    resident = 2 if warps == 4 and 2 * (fewest * stage + rest) + 1024 <= target.shared_bytes else 1
    stages = min(((target.shared_bytes + 1024) // resident - 1024 - rest) // stage, most)
    constants = {"kStages": stages, "kRowLanes": target.lanes // 4}
    return MlaTiles(keys, warps, stages * stage + rest, resident, constants)


TUNE: dict[str, int] = {}


def _hopper_tiles(spec: MlaSpec) -> MlaTiles:
    keys = TUNE.get("keys", 32)
    stage = keys * 9 * 2 * SLAB_CHANNELS + _notes_bytes(spec, keys) + 4 * HOPPER_ROWS + 16
    rest = HOPPER_ROWS * (2 * SLAB_CHANNELS + 8) + PIECES_BYTES
    stages = TUNE.get("stages", (spec.target.shared_bytes - rest) // stage)
    constants = {"kStages": stages, "kRowLanes": 8, "kLead": TUNE.get("lead", 3 if stages > 4 else 2)}
    constants |= {"kSignalStep": TUNE.get("signal", 24), "kEvict": bool(TUNE.get("evict", 1))}
    constants |= {"kTwoGroups": TUNE.get("two", 0), "kEarlyWait": TUNE.get("early", 1), "kRefillFirst": TUNE.get("first", 1)}
    return MlaTiles(keys, 12, round_up(stages * stage + rest, 128), 1, constants)
