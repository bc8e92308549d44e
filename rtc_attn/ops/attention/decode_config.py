"""The specs of the decode kernel, and how it divides shared memory and registers. The kernel asserts the byte count."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from rtc_attn.core.dtypes import FLOAT16S, Dtype
from rtc_attn.core.limits import ceil_div, round_up
from rtc_attn.core.targets import Target
from rtc_attn.jit.record import RecordLine
from rtc_attn.jit.spec import Spec, label_flags
from rtc_attn.ops.attention.prefill_config import PrefillShape
from rtc_attn.ops.attention.variant_code import VariantCode, variant_headers, variant_label

STAGE_BYTES = 8192  # about what a warp asks for at a time
MAX_WARPS = 8


@dataclass(frozen=True)
class DecodeShape:
    """It covers the prefill kernels of the same heads too, since a model that decodes also has prompts."""

    dtype: Dtype
    kv_dtype: Dtype
    head_dim: int
    v_dim: int
    block_size: int  # 0 for keys that are not paged
    gqa_ratio: int
    variant: VariantCode | None = None

    @property
    def prefill(self) -> PrefillShape:
        return PrefillShape(self.dtype, self.kv_dtype, self.head_dim, self.v_dim, self.variant)

    def specs(self, target: Target) -> list[Spec]:
        return [*decode_specs(target, self), *self.prefill.specs(target)]

    def warm_options(self) -> str | None:
        options = self.prefill.warm_options()
        return options and f"{options} --block-size {self.block_size or 'none'} --gqa-ratio {self.gqa_ratio}"

    def record_fields(self) -> dict[str, object]:
        return self.prefill.record_fields(block_size=self.block_size, gqa_ratio=self.gqa_ratio)

    @staticmethod
    def from_record(line: RecordLine) -> DecodeShape:
        s = PrefillShape.from_record(line, FLOAT16S)
        sizes = line.size("block_size", least=0), line.size("gqa_ratio")
        return DecodeShape(s.dtype, s.kv_dtype, s.head_dim, s.v_dim, *sizes, s.variant)


@dataclass(frozen=True)
class DecodeSpec(Spec):
    target: Target
    shape: DecodeShape
    query_rows: int
    extras: bool  # ALiBi, softcap, bias, masks, per-token cache scales and a variant

    source = "attention/decode/paged_decode.cu"
    load_order = 0  # the command that builds it builds prefill too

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
        s, flags = self.shape, label_flags(extras=self.extras) + variant_label(self.shape.variant)
        return (
            f"{self.kernel} q={s.dtype} kv={s.kv_dtype} head_dim={s.head_dim}/{s.v_dim} block_size={s.block_size} "
            f"gqa_ratio={s.gqa_ratio} rows={self.query_rows}{flags}"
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

    def headers(self) -> dict[str, str]:
        return variant_headers(self.shape.variant)

    def row_tiles(self, q_len: int) -> int:
        """How many tiles of query rows it takes to cover the (token, head) pairs of one KV head."""
        return ceil_div(q_len * self.shape.gqa_ratio, self.query_rows)


def decode_spec(target: Target, shape: DecodeShape, q_len: int, extras: bool = False) -> DecodeSpec:
    choices = query_row_choices(target, shape.head_dim, shape.v_dim)
    return DecodeSpec(target, shape, next((n for n in choices if n >= q_len * shape.gqa_ratio), choices[-1]), extras)


def decode_specs(target: Target, shape: DecodeShape) -> list[DecodeSpec]:
    choices = query_row_choices(target, shape.head_dim, shape.v_dim)
    reachable = [rows for rows in choices if rows >= shape.gqa_ratio or rows == choices[-1]]
    kinds = [True] if shape.variant else [False, True]
    return [DecodeSpec(target, shape, rows, extras) for rows in reachable for extras in kinds]


@dataclass(frozen=True)
class DecodeTiles:
    keys: int
    stages: int
    warps: int
    shared_bytes: int


def query_row_choices(target: Target, head_dim: int, v_dim: int) -> tuple[int, ...]:
    """How many query rows a warp may hold. Sixteen wide ones do not fit the registers of 32 lanes."""
    wide = head_dim + 2 * v_dim > 512
    return (target.mma.columns,) if wide or target.mma.columns == 16 else (8, 16)


def decode_tiles(target: Target, kv_dtype: Dtype, head_dim: int, v_dim: int, query_rows: int) -> DecodeTiles:
    row_bytes = [width * kv_dtype.itemsize for width in (head_dim, v_dim)]
    key_bytes = sum(round_up(size, 128 if size > 64 else 64) for size in row_bytes)
    keys = 32 if 32 * key_bytes <= STAGE_BYTES else 16
    stage = keys * (key_bytes + 8)  # with two per-token scales
    result = round_up(query_rows * (round_up(v_dim, 32 // kv_dtype.itemsize) + 6) * 4, 128)

    # A third stage is no faster on an H100. Without asynchronous copies, only more warps hide latency.
    stages = 2 if target.async_copy else 1
    per_warp = max(stages * stage, result)
    warps = min(MAX_WARPS, target.shared_bytes // per_warp)
    return DecodeTiles(keys, stages, warps, warps * per_warp)
