"""Specs: everything that changes a kernel's code, and nothing else. Sizes, lengths and strides are never here."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from rtc_attn.dtypes import Dtype
from rtc_attn.launch import row_params
from rtc_attn.launch.targets import Target
from rtc_attn.launch.tiles import DecodeTiles, decode_tiles, query_row_choices

MAX_HEAD_DIM = 512
HELPER_KERNELS = ("merge_pieces", "plan_decode", *row_params.KERNELS)


def check_head_dim(name: str, size: int, dtype: Dtype) -> None:
    multiple = 16 if dtype.itemsize == 1 else 8
    if not 0 < size <= MAX_HEAD_DIM or size % multiple:
        raise ValueError(f"{name} is {size}; {dtype} needs a multiple of {multiple} up to {MAX_HEAD_DIM}")


@dataclass(frozen=True)
class HelperSpec:
    """A small kernel that takes even its dtypes at run time, so one binary serves a target."""

    target: Target
    kernel: str

    warps = 4
    shared_bytes = 0

    @property
    def label(self) -> str:
        return self.kernel

    def constants(self) -> dict[str, int]:
        return {"kWarps": self.warps}


@dataclass(frozen=True)
class HeadShape:
    """What a model and its cache fix: the part of a spec that users name when they warm the cache."""

    dtype: Dtype
    kv_dtype: Dtype
    head_dim: int
    v_dim: int
    block_size: int
    gqa_ratio: int


@dataclass(frozen=True)
class DecodeSpec:
    target: Target
    shape: HeadShape
    query_rows: int
    extras: bool  # ALiBi, softcap, bias, tree masks and per-token cache scales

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
    def label(self) -> str:
        s = self.shape
        return (
            f"{self.kernel} q={s.dtype} kv={s.kv_dtype} head_dim={s.head_dim}/{s.v_dim} block_size={s.block_size} "
            f"gqa_ratio={s.gqa_ratio} rows={self.query_rows}{' extras' * self.extras}"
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
            "kWarps": self.warps,
            "kSharedBytes": self.shared_bytes,
        }


Spec = HelperSpec | DecodeSpec


def helper_specs(target: Target) -> list[Spec]:
    return [HelperSpec(target, kernel) for kernel in HELPER_KERNELS]


def serving_specs(target: Target, shape: HeadShape) -> list[Spec]:
    """Every attention kernel that some call with this shape may pick."""
    choices = query_row_choices(target, shape.head_dim, shape.v_dim)
    reachable = [rows for rows in choices if rows >= shape.gqa_ratio or rows == choices[-1]]
    return [DecodeSpec(target, shape, rows, extras) for rows in reachable for extras in (False, True)]
