"""The specs of the backward kernels, and their tiles."""

from __future__ import annotations

import enum
import functools
import itertools
from dataclasses import dataclass

from rtc_attn.core.dtypes import FLOAT16S, Dtype
from rtc_attn.core.limits import ceil_div, round_up
from rtc_attn.core.targets import Target, Vendor
from rtc_attn.jit.record import RecordLine
from rtc_attn.jit.spec import Spec, label_flags
from rtc_attn.ops.attention.prefill_config import MAX_HOPPER_HEAD_DIM, PrefillShape
from rtc_attn.ops.attention.spec import Tiles
from rtc_attn.ops.attention.variant.code import VariantCode, variant_label
from rtc_attn.ops.attention.variant.header import variant_headers

MAX_WARPS = 8
MAX_SUMMED_CHANNELS = 256  # of dK and dV together, for a warp of 32 lanes that holds 16 keys
HOPPER_KEYS, HOPPER_QUERIES = 128, 64
SMALL_STRUCTS_BYTES = 512  # the key tile, the steps and the barriers
STATS_BYTES = 8  # of a query token


class Gradients(enum.Enum):
    """What one launch computes. The value is the end of its label."""

    qkv = ""
    qk = " dq,dk"
    v = " dv"
    bias = " "


@dataclass(frozen=True)
class BackwardShape:
    """It covers the forward kernels that training needs too."""

    dtype: Dtype
    head_dim: int
    v_dim: int
    dropout: bool = False
    variant: VariantCode | None = None

    @property
    def prefill(self) -> PrefillShape:
        return PrefillShape(self.dtype, self.dtype, self.head_dim, self.v_dim, self.variant, self.dropout)

    def specs(self, target: Target) -> list[Spec]:
        if not target.multiplies(self.dtype):
            return []
        kinds = [True] if self.variant else [False, True]
        main = [spec for has_score_mods in kinds for spec in backward_specs(target, self, has_score_mods)]
        return [*main, bias_gradient_spec(target, self), *self.prefill.specs(target)]

    def warm_options(self) -> str | None:
        options = self.prefill.warm_options()
        return options if self.dropout or self.variant else f"{options} --backward"

    def record_fields(self) -> dict[str, object]:
        return self.prefill.record_fields()

    @staticmethod
    def from_record(line: RecordLine) -> BackwardShape:
        shape = PrefillShape.from_record(line, FLOAT16S)
        return BackwardShape(shape.dtype, shape.head_dim, shape.v_dim, shape.dropout, shape.variant)


@dataclass(frozen=True)
class BackwardSpec(Spec):
    target: Target
    shape: BackwardShape
    gradients: Gradients
    has_score_mods: bool  # ALiBi, softcap, a bias, a dense mask and a variant

    load_order = 0  # the command that builds it builds prefill too

    @property
    def is_hopper(self) -> bool:
        return self.gradients is not Gradients.bias and _fits_hopper(self.target, self.shape)

    @property
    def source(self) -> str:
        if self.gradients is Gradients.bias:
            return "attention/backward/bias_gradient.cu"
        return "attention/backward/backward_hopper.cu" if self.is_hopper else "attention/backward/backward.cu"

    @functools.cached_property
    def tiles(self) -> Tiles:
        return _hopper_tiles(self) if self.is_hopper else _warp_tiles(self)

    @property
    def warps(self) -> int:
        return self.tiles.warps

    @property
    def shared_bytes(self) -> int:
        return self.tiles.shared_bytes

    @property
    def label(self) -> str:
        s, flags = self.shape, label_flags(score_mods=self.has_score_mods, dropout=self.shape.dropout)
        flags += variant_label(s.variant)
        return f"{self.kernel} dtype={s.dtype} head_dim={s.head_dim}/{s.v_dim}{flags}{self.gradients.value}".rstrip()

    def headers(self) -> dict[str, str]:
        return variant_headers(self.shape.variant)

    def constants(self) -> dict[str, int]:
        return self.tiles.constants | {
            "kDtype": self.shape.dtype,
            "kHeadDim": self.shape.head_dim,
            "kValueDim": self.shape.v_dim,
            "kHasScoreMods": self.has_score_mods,
            "kDropout": self.shape.dropout,
            "kTileQueries": self.tiles.rows,
            "kTileKeys": self.tiles.keys,
            "kWarps": self.warps,
            "kSharedBytes": self.shared_bytes,
        }


def backward_specs(target: Target, shape: BackwardShape, has_score_mods: bool) -> list[BackwardSpec]:
    """The launches that together give dq, dk and dv."""
    is_split = _fits_hopper(target, shape) and _summed_channels(shape) > MAX_SUMMED_CHANNELS
    launches = (Gradients.v, Gradients.qk) if is_split else (Gradients.qkv,)
    return [BackwardSpec(target, shape, gradients, has_score_mods) for gradients in launches]


def bias_gradient_spec(target: Target, shape: BackwardShape) -> BackwardSpec:
    return BackwardSpec(target, shape, Gradients.bias, has_score_mods=True)


def _fits_hopper(target: Target, shape: BackwardShape) -> bool:
    return target.wgmma and max(shape.head_dim, shape.v_dim) <= MAX_HOPPER_HEAD_DIM


def _summed_channels(shape: BackwardShape) -> int:
    return round_up(shape.head_dim, 16) + round_up(shape.v_dim, 16)


def _row_bytes(shape: BackwardShape) -> tuple[int, int]:
    return round_up(2 * shape.head_dim, 128), round_up(2 * shape.v_dim, 128)


def _warp_tiles(spec: BackwardSpec) -> Tiles:
    """The most keys that fit, since dQ's atomics and the loads of Q and dO are per key tile. Then the most queries."""
    target, (k_row, v_row) = spec.target, _row_bytes(spec.shape)
    is_bias, lanes = spec.gradients is Gradients.bias, target.warp_size
    is_roomy = target.async_copy and not (spec.has_score_mods or spec.shape.dropout or target.spills_early)
    registers = 192 if is_roomy else 128 if target.vendor is Vendor.amd else 160  # for the sums, S and dP
    channels = 0 if is_bias else _summed_channels(spec.shape)
    channel_warps = next(n for n in (1, 2, 4, 8) if 16 * (channels // n + 2 * 32) <= registers * lanes)
    most_key_warps = 4 if is_bias else MAX_WARPS // channel_warps
    key_warp_choices = [n for n in (8, 4, 2, 1) if n <= most_key_warps]
    for values_in_shared, key_warps, queries in itertools.product((True, False), key_warp_choices, (64, 32, 16)):
        keys, warps = 16 * key_warps, key_warps * channel_warps
        score_queries = max(queries // channel_warps, 16)
        words = 16 * (channels // channel_warps + (3 if is_bias else 2) * score_queries)
        score_bytes = 0 if is_bias else 2 * keys * queries  # of dS, and of P if warps share it
        fixed = keys * (k_row + v_row * values_in_shared) + SMALL_STRUCTS_BYTES
        fixed += score_bytes if score_queries < queries else 0
        stage = queries * (k_row + v_row + STATS_BYTES) + score_bytes
        stages = min((target.shared_bytes - fixed) // stage, 2 if target.async_copy and not is_bias else 1)
        if words // lanes <= registers and stages > 0:
            constants = {"kValuesInShared": values_in_shared, "kStages": stages, "kScoreQueries": score_queries}
            return Tiles(queries, keys, warps, fixed + stages * stage, constants)
    raise ValueError(f"{spec.label} does not fit the shared memory of {target.name}")


def _hopper_tiles(spec: BackwardSpec) -> Tiles:
    k_row, v_row = _row_bytes(spec.shape)
    makes_dk, makes_dv = spec.gradients is not Gradients.v, spec.gradients is not Gradients.qk
    dq_bytes = HOPPER_QUERIES * ceil_div(spec.shape.head_dim, 16) * 16 * 4
    # V and two tiles of dS, or else the scratch of the epilogue, which otherwise reuses one of those.
    fixed = HOPPER_KEYS * (k_row + (v_row + 4 * HOPPER_QUERIES if makes_dk else 16)) + SMALL_STRUCTS_BYTES

    def size(query_stages: int, d_out_stages: int, dq_stages: int) -> int:
        return (
            fixed
            + HOPPER_QUERIES * (query_stages * (k_row + STATS_BYTES) + d_out_stages * v_row)
            + dq_stages * dq_bytes
        )

    choices = (
        [(3, 3, 2), (2, 2, 2), (2, 2, 1), (2, 1, 1), (2, 2, 0), (2, 1, 0), (1, 1, 0)]
        if makes_dk
        else [(3, 3, 0), (2, 2, 0)]
    )
    stages = next(stages for stages in choices if size(*stages) <= spec.target.shared_bytes)
    is_plain = not (spec.has_score_mods or spec.shape.dropout)
    # Shared memory bounds the products, so V and K stay in registers as far as the other operands leave room.
    for_dv = v_row // 4 + 16 if makes_dv else 0  # and P
    for_dk = k_row // 4 + max(32, k_row // 8) if makes_dk else 0  # and dP or dQ
    room = (208 if is_plain else 176) - 32 - for_dv - for_dk  # S takes 32
    values_in_registers = makes_dk and v_row // 8 <= room
    keys_in_registers = k_row // 8 <= room - values_in_registers * v_row // 8
    constants = {
        "kMakesDk": makes_dk,
        "kMakesDv": makes_dv,
        "kQueryStages": stages[0],
        "kDOutStages": stages[1],
        "kDqStages": stages[2],
        "kScoreQueries": HOPPER_QUERIES,
        "kKeysInRegisters": keys_in_registers,
        "kValuesInRegisters": values_in_registers,
        "kRunsAhead": makes_dk and makes_dv and is_plain and not keys_in_registers,
    }
    return Tiles(HOPPER_QUERIES, HOPPER_KEYS, 12, size(*stages), constants)
