"""The launches of `select_keys`: for as many tokens at a time as the scratch holds, their scores and then the top-k."""

from __future__ import annotations

from dataclasses import dataclass

from rtc_attn.core.dtypes import FLOAT16S, QUANTIZED, Dtype
from rtc_attn.core.limits import ceil_div, round_up
from rtc_attn.core.symbolic import smaller
from rtc_attn.core.targets import Target
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.jit.record import RecordLine
from rtc_attn.jit.spec import HelperKernel, Spec
from rtc_attn.jit.structs import ABSENT, I32, U32, Struct, Tensor, tensor
from rtc_attn.ops.attention.params import BatchParams, PagedKv
from rtc_attn.ops.attention.spec import dtype_option
from rtc_attn.ops.convert import in_vectors
from rtc_attn.ops.kv_cache.layout import PageTable, check_cache_alignment
from rtc_attn.ops.select_keys.problem import SelectKeys

MAX_SCORE_BYTES = 256 << 20  # of scratch, unless a single token's scores take more
QUERY_REGISTERS = 128  # of a lane's 256
MAX_QUERY_ROWS = 64
MAX_WARPS = 8
WAVES = 2  # of warps that fill the chip. With one, a ragged batch would leave much of it idle

TOP_KEYS_KERNEL = HelperKernel("sparse/top_keys.cu", warps=16, shared_bytes=8448)


@dataclass(frozen=True)
class IndexerShape:
    dtype: Dtype
    kv_dtype: Dtype
    head_dim: int
    heads: int

    def specs(self, target: Target) -> list[Spec]:
        return [ScoreKeysSpec(target, self)] if target.multiplies(self.dtype) else []

    def warm_options(self) -> str:
        return f"--indexer {self.heads}x{self.head_dim} {dtype_option(self.dtype, self.kv_dtype)}"

    def record_fields(self) -> dict[str, object]:
        dtypes = {"dtype": self.dtype.name, "kv_dtype": self.kv_dtype.name}
        return {**dtypes, "head_dim": self.head_dim, "heads": self.heads}

    @staticmethod
    def from_record(line: RecordLine) -> IndexerShape:
        dtype = line.dtype("dtype", FLOAT16S)
        kv_dtype = line.dtype("kv_dtype", (dtype, *QUANTIZED))
        return IndexerShape(dtype, kv_dtype, line.head_dim("head_dim", kv_dtype), line.size("heads"))


@dataclass(frozen=True)
class ScoreKeysSpec(Spec):
    target: Target
    shape: IndexerShape

    source = "sparse/score_keys.cu"

    @property
    def query_rows(self) -> int:
        """The heads of one pass. If all do not fit the registers, the passes get equal shares."""
        target, columns = self.target, self.target.mma.columns
        registers = QUERY_REGISTERS if target.async_copy else QUERY_REGISTERS // 2  # copies pass through the others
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
        """Two tiles of short rows are too little in flight to hide the latency of memory."""
        return 1 if not self.target.async_copy else 3 if self._row_bytes == 128 else 2

    @property
    def _warp_bytes(self) -> int:
        return self.stages * round_up(self.tile_keys * (self._row_bytes + 4), 128)

    @property
    def warps(self) -> int:
        return min(MAX_WARPS, self.target.shared_bytes // self._warp_bytes)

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


class ScoreRows(Struct):
    """The scores of consecutive tokens."""

    batch: BatchParams
    rows: Tensor  # [token, key]
    first_token: I32
    topk: I32


class ScoreKeysParams(Struct):
    ranks: ScoreRows
    tokens: U32
    splits: U32  # of a token's keys
    heads: I32
    q: Tensor  # [row, token, head, channel]
    q_scale: Tensor
    weights: Tensor
    cache: PagedKv


class TopKeysParams(Struct):
    ranks: ScoreRows
    out: Tensor


def launch_select_keys(program: Program, problem: SelectKeys[View]) -> None:
    k, batch = problem.k, BatchParams.of(problem.batch)
    check_cache_alignment(k.with_axis(2))
    if problem.out.size == 0:
        return
    (heads, head_dim), topk = problem.q.shape[2:], problem.out.shape[2]
    dtype = next((x.dtype for x in (problem.q, k) if x.dtype in FLOAT16S), Dtype.fp16)  # which holds any 8-bit value
    spec = ScoreKeysSpec(program.chip.target, IndexerShape(dtype, k.dtype, head_dim, heads))
    q, q_scale, weights = map(tensor, (in_vectors(program, problem.q, dtype), problem.q_scale, problem.weights))

    tokens, row_keys = batch.q_rows * batch.q_len, round_up(max(batch.max_slots, 1), 4)
    step = smaller(tokens, max(MAX_SCORE_BYTES // (4 * row_keys), 1))
    rows, cache = tensor(program.scratch(Dtype.int32, step, row_keys)), _cache_of(problem)
    for part in range(ceil_div(tokens, step)):
        ranks, count = ScoreRows(batch, rows, part * step, topk), smaller(step, tokens - part * step)
        splits = max(WAVES * program.chip.num_sms * spec.warps // count, 1)
        program.launch(spec, count * splits, ScoreKeysParams(ranks, count, splits, heads, q, q_scale, weights, cache))
        program.launch_blocks(TOP_KEYS_KERNEL, count, TopKeysParams(ranks, tensor(problem.out)))


def _cache_of(problem: SelectKeys[View]) -> PagedKv:
    pages, block_size, _ = problem.k.shape
    is_per_key = isinstance(problem.k_scale, View)
    return PagedKv(
        table=PageTable.of(problem.block_table, pages, block_size, problem.batch.max_slots),
        k=tensor(problem.k.with_axis(2)),
        k_scale=ABSENT if is_per_key else tensor(problem.k_scale),
        k_token_scale=tensor(problem.k_scale) if is_per_key else ABSENT,
        v=ABSENT,
        v_scale=ABSENT,
        v_token_scale=ABSENT,
    )
