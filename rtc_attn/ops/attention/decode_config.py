"""The specs of the decode kernel, and its tiles."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from rtc_attn.core.dtypes import FLOAT16S, Dtype
from rtc_attn.core.limits import ceil_div, round_up
from rtc_attn.core.targets import Target
from rtc_attn.jit.record import RecordLine
from rtc_attn.jit.spec import Spec, label_flags
from rtc_attn.ops.attention.prefill_config import PrefillShape
from rtc_attn.ops.attention.spec import AttentionSpec, Tiles
from rtc_attn.ops.attention.variant_code import VariantCode, variant_label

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
class DecodeSpec(AttentionSpec):
    target: Target
    shape: DecodeShape
    query_rows: int
    has_score_mods: bool  # ALiBi, softcap, bias, masks, per-token cache scales and a variant

    source = "attention/decode/paged_decode.cu"
    load_order = 0  # the command that builds it builds prefill too

    @functools.cached_property
    def tiles(self) -> Tiles:
        s, itemsize = self.shape, self.shape.kv_dtype.itemsize
        row_bytes = s.head_dim * itemsize, s.v_dim * itemsize
        key_bytes = sum(round_up(size, 128 if size > 64 else 64) for size in row_bytes)
        keys = 32 if 32 * key_bytes <= STAGE_BYTES else 16
        stage = keys * (key_bytes + 8)  # with two per-token scales
        result = round_up(self.query_rows * (round_up(s.v_dim, 32 // itemsize) + 6) * 4, 128)

        # A third stage is no faster on an H100. Without asynchronous copies, only more warps hide latency.
        stages = 2 if self.target.async_copy else 1
        per_warp = max(stages * stage, result)
        warps = min(MAX_WARPS, self.target.shared_bytes // per_warp)
        return Tiles(self.query_rows, keys, warps, warps * per_warp, {"kStages": stages})

    @property
    def registers(self) -> int:
        """The most that a thread may take. Plain decode leaves room for the small kernels before and after it."""
        is_small = self.query_rows == 8 and max(self.shape.head_dim, self.shape.v_dim) <= 128
        return 168 if is_small and not self.has_score_mods else 255

    @property
    def label(self) -> str:
        s, flags = self.shape, label_flags(score_mods=self.has_score_mods) + variant_label(self.shape.variant)
        return (
            f"{self.kernel} q={s.dtype} kv={s.kv_dtype} head_dim={s.head_dim}/{s.v_dim} block_size={s.block_size} "
            f"gqa_ratio={s.gqa_ratio} rows={self.query_rows}{flags}"
        )

    def constants(self) -> dict[str, int]:
        return super().constants() | {
            "kHeadDim": self.shape.head_dim,
            "kBlockSize": self.shape.block_size,
            "kGqaRatio": self.shape.gqa_ratio,
            "kQueryRows": self.query_rows,
            "kHasScoreMods": self.has_score_mods,
            "kRegisters": self.registers,
        }

    def kv_head_tiles(self, q_len: int) -> int:
        """How many head tiles it takes to cover the (token, head) pairs of one KV head."""
        return ceil_div(q_len * self.shape.gqa_ratio, self.query_rows)


def decode_spec(target: Target, shape: DecodeShape, q_len: int, has_score_mods: bool = False) -> DecodeSpec:
    choices = _query_row_choices(target, shape)
    rows = next((n for n in choices if n >= q_len * shape.gqa_ratio), choices[-1])
    return DecodeSpec(target, shape, rows, has_score_mods)


def decode_specs(target: Target, shape: DecodeShape) -> list[DecodeSpec]:
    choices = _query_row_choices(target, shape)
    reachable = [rows for rows in choices if rows >= shape.gqa_ratio or rows == choices[-1]]
    kinds = [True] if shape.variant else [False, True]
    return [DecodeSpec(target, shape, rows, has_score_mods) for rows in reachable for has_score_mods in kinds]


def _query_row_choices(target: Target, shape: DecodeShape) -> tuple[int, ...]:
    """How many query rows a warp may hold. Sixteen wide ones do not fit the registers of 32 lanes."""
    wide = shape.head_dim + 2 * shape.v_dim > 512
    return (target.mma.columns,) if wide or target.mma.columns == 16 else (8, 16)
