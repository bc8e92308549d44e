"""The specs of the two kernels that score keys."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rtc_attn.core.dtypes import FLOAT16S, QUANTIZED, Dtype
from rtc_attn.core.limits import ceil_div, round_up
from rtc_attn.core.targets import Target
from rtc_attn.jit.record import RecordLine
from rtc_attn.jit.spec import Spec
from rtc_attn.ops.attention.spec import dtype_option

QUERY_REGISTERS = 128  # of a lane's 256
MAX_QUERY_ROWS = 64
MAX_WARPS = 8
MAX_HOPPER_ROW_BYTES = 256  # a tile of keys has to fit the registers


@dataclass(frozen=True)
class IndexerShape:
    dtype: Dtype
    kv_dtype: Dtype
    head_dim: int
    heads: int

    def specs(self, target: Target) -> list[ScoreKeysSpec]:
        """Hopper has two: first that for one token per sequence, and then that for several. The portable kernel
        converts an e4m3 q to fp16, which is exact."""
        row_bytes = self.head_dim * self.dtype.itemsize
        fits = self.dtype is self.kv_dtype and self.heads <= MAX_QUERY_ROWS and row_bytes <= MAX_HOPPER_ROW_BYTES
        if target.wgmma and fits:
            return [HopperScoreKeysSpec(target, self, tokens) for tokens in (1, 8 if row_bytes <= 128 else 4)]
        shape = self if self.dtype in FLOAT16S else replace(self, dtype=Dtype.fp16)
        return [ScoreKeysSpec(target, shape)] if target.multiplies(shape.dtype) else []

    def warm_options(self) -> str:
        return f"--indexer {self.heads}x{self.head_dim} {dtype_option(self.dtype, self.kv_dtype)}"

    def record_fields(self) -> dict[str, object]:
        dtypes = {"dtype": self.dtype.name, "kv_dtype": self.kv_dtype.name}
        return {**dtypes, "head_dim": self.head_dim, "heads": self.heads}

    @staticmethod
    def from_record(line: RecordLine) -> IndexerShape:
        dtype = line.dtype("dtype", (*FLOAT16S, Dtype.fp8_e4m3))
        kv_dtype = line.dtype("kv_dtype", (dtype, *QUANTIZED) if dtype in FLOAT16S else (dtype,))
        return IndexerShape(dtype, kv_dtype, line.head_dim("head_dim", kv_dtype), line.size("heads"))


@dataclass(frozen=True)
class ScoreKeysSpec(Spec):
    target: Target
    shape: IndexerShape

    source = "sparse/score_keys.cu"

    @property
    def query_rows(self) -> int:
        """The heads of one pass. If the registers cannot hold all heads, the passes get equally many."""
        target, columns = self.target, self.target.mma.columns
        registers = QUERY_REGISTERS if target.async_copy else QUERY_REGISTERS // 2  # the rest stage the copies
        fitting = registers * target.warp_size * 2 // round_up(self.shape.head_dim, 32) // columns * columns
        passes = ceil_div(self.shape.heads, min(max(fitting, columns), MAX_QUERY_ROWS))
        return round_up(ceil_div(self.shape.heads, passes), columns)

    @property
    def _row_bytes(self) -> int:
        return round_up(self.shape.head_dim * self.shape.kv_dtype.itemsize, 128)

    @property
    def tile_keys(self) -> int:
        return 32 if self._row_bytes <= (256 if self.target.async_copy else 128) else 16

    @property
    def stages(self) -> int:
        """With short rows, two stages keep too few bytes in flight to hide the latency of memory."""
        if not self.target.async_copy:
            return 1
        return 3 if self._row_bytes == 128 else 2

    @property
    def _warp_bytes(self) -> int:
        return self.stages * round_up(self.tile_keys * (self._row_bytes + 4), 128)

    @property
    def warps(self) -> int:
        return min(MAX_WARPS, self.target.shared_bytes // self._warp_bytes)

    @property
    def resident_warps(self) -> int:
        """Per SM."""
        return self.warps

    @property
    def shared_bytes(self) -> int:
        return self.warps * self._warp_bytes

    @property
    def label(self) -> str:
        s = self.shape
        return f"{self.kernel} q={s.dtype} kv={s.kv_dtype} head_dim={s.head_dim} heads={s.heads}"

    def constants(self) -> dict[str, int]:
        of_shape = {"kDtype": self.shape.dtype, "kKvDtype": self.shape.kv_dtype, "kHeadDim": self.shape.head_dim}
        of_tiles = {"kQueryRows": self.query_rows, "kTileKeys": self.tile_keys, "kStages": self.stages}
        return of_shape | of_tiles | {"kWarps": self.warps, "kSharedBytes": self.shared_bytes}


@dataclass(frozen=True)
class HopperScoreKeysSpec(ScoreKeysSpec):
    """With one token per block, an SM holds several small blocks, so one's start overlaps the others' loads."""

    tokens: int  # per block

    source = "sparse/score_keys_hopper.cu"
    stages = 2

    @property
    def query_rows(self) -> int:
        return round_up(self.shape.heads, 16)

    @property
    def resident_warps(self) -> int:
        return 12 if self._row_bytes == 128 else 8

    @property
    def warps(self) -> int:
        return 4 if self.tokens == 1 else self.resident_warps

    @property
    def shared_bytes(self) -> int:
        return round_up(self.tokens * self.query_rows * (self._row_bytes + 4), 128) + self.warps * self._warp_bytes

    @property
    def label(self) -> str:
        return f"{super().label} tokens={self.tokens}"

    def constants(self) -> dict[str, int]:
        return super().constants() | {"kTokens": self.tokens, "kRegisters": 168 if self.resident_warps == 12 else 255}
