"""The host side of the MLA prolog's GEMMs: their specs, their tiles and their launches."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Annotated

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.limits import ceil_div, round_up
from rtc_attn.core.targets import KIB, Chip, Target
from rtc_attn.core.views import View
from rtc_attn.errors import listed
from rtc_attn.jit.program import Program
from rtc_attn.jit.record import RecordLine
from rtc_attn.jit.spec import Spec, label_flags
from rtc_attn.jit.structs import U32, Map, Struct, Tensor, TensorMap, tensor, tensor_map
from rtc_attn.ops.convert import Convert, in_vectors, launch_convert
from rtc_attn.ops.mla_prolog.problem import Factor, UpProjection

NOPE_DIMS = (64, 128, 192)
ROPE_DIMS = (32, 64)
DOWN_COLUMNS = 192
ROOM_FOR_NORMS = 8192  # bytes of shared memory, so that the up projection can start beside the kernel before it
FEW_TOKENS = 16
MAX_SPLITS = 16
TILE_COST = 32  # a tile takes about as long as this many more tokens would, for the weights that it reads


@dataclass(frozen=True)
class ProjectionShape:
    """The down projection has no heads, and both of its head sizes are 0."""

    dtype: Dtype  # of both operands: bf16, int8 or e4m3
    has_exponents: bool = False
    nope_dim: int = 0
    rope_dim: int = 0

    @property
    def columns(self) -> int:
        """Of a tile."""
        return round_up(self.nope_dim + self.rope_dim, 64) or DOWN_COLUMNS

    @property
    def step_depth(self) -> int:
        return 128 // self.dtype.itemsize

    def specs(self, target: Target) -> list[ProjectionSpec]:
        """By rising tile."""
        if not target.multiplies_bf16:
            return []
        is_tight = target.shared_bytes <= 64 * KIB and self.columns > 192
        tiles = [32 if self.has_exponents or is_tight else 64]
        if _suits_hopper(target, self):
            tiles += [128, 256] if self.columns <= 192 else [128]
        return [ProjectionSpec(target, self, tokens) for tokens in (FEW_TOKENS, *tiles)]

    def warm_options(self) -> str:
        weights = "mxfp8" if self.has_exponents else self.dtype
        if not self.nope_dim:
            return f"--weight-dtype {weights}"
        down = "" if self.dtype is Dtype.bf16 else "bf16,"  # an 8-bit up projection may follow a 16-bit down one
        return f"--prolog {self.nope_dim}+{self.rope_dim} --weight-dtype {down}{weights}"

    def record_fields(self) -> dict[str, object]:
        dims = {"nope_dim": self.nope_dim, "rope_dim": self.rope_dim}
        return {"dtype": self.dtype.name, "has_exponents": self.has_exponents, **dims}

    @staticmethod
    def from_record(line: RecordLine) -> ProjectionShape:
        dtype = line.dtype("dtype", tuple(dict.fromkeys(shape.dtype for shape in WEIGHT_FORMATS.values())))
        has_exponents = line.members.get("has_exponents")
        if type(has_exponents) is not bool or ProjectionShape(dtype, has_exponents) not in WEIGHT_FORMATS.values():
            raise ValueError(
                f'"has_exponents" is {has_exponents!r}; it needs false, or true with a "dtype" of fp8_e4m3'
            )
        nope_dim, rope_dim = line.size("nope_dim", least=0), line.size("rope_dim", least=0)
        if (nope_dim or rope_dim) and not (nope_dim in NOPE_DIMS and rope_dim in ROPE_DIMS):
            raise ValueError(
                f'"nope_dim" and "rope_dim" are {nope_dim} and {rope_dim}; '
                f"they need {listed(NOPE_DIMS)} and {listed(ROPE_DIMS)}, or both 0"
            )
        return ProjectionShape(dtype, has_exponents, nope_dim, rope_dim)


# The ways to store the prolog's weights, by their names on the command line, as shapes of the down projection.
WEIGHT_FORMATS = {
    **{dtype.name: ProjectionShape(dtype) for dtype in (Dtype.bf16, Dtype.int8, Dtype.fp8_e4m3)},
    "mxfp8": ProjectionShape(Dtype.fp8_e4m3, has_exponents=True),
}


@dataclass(frozen=True)
class ProjectionSpec(Spec):
    target: Target
    shape: ProjectionShape
    tokens: int  # of a tile

    @property
    def is_hopper(self) -> bool:
        return _suits_hopper(self.target, self.shape) and self.tokens > FEW_TOKENS

    @property
    def source(self) -> str:
        return "mla_prolog/project_hopper.cu" if self.is_hopper else "mla_prolog/project.cu"

    @property
    def consumers(self) -> int:
        return min(self.tokens // 64, 2)

    @property
    def warps(self) -> int:
        return 4 + 4 * self.consumers if self.is_hopper else self._split_k_warps * self.shape.columns // 32

    @property
    def _split_k_warps(self) -> int:
        """With few tokens, an SM's one block needs more 32-lane warps than it has columns for."""
        return 2 if self.tokens == FEW_TOKENS and self.target.warp_size == 32 else 1

    @property
    def _stage_bytes(self) -> int:
        row_bytes = round_up(self.shape.columns * self.shape.dtype.itemsize, 128)
        exponents = 4 * (self.tokens + self.shape.columns) if self.shape.has_exponents else 32
        operands = self.tokens * 128 + self.shape.step_depth * row_bytes
        return operands if self.is_hopper else operands + round_up(exponents, 128)

    @property
    def _other_bytes(self) -> int:
        if self.is_hopper:
            return self.warps * 256
        scratch, second_rank = self.target.mma.scratch_bytes, 2048 if self._split_k_warps == 2 else 64
        nope = max(self.tokens * self.shape.nope_dim * 2, 2048)
        return round_up(self.shape.columns // 32 * (scratch + second_rank) + nope, 128)

    @property
    def stages(self) -> int:
        """With few tokens the up projection fills its pipeline while the norms run, and holds them up. For 8-bit
        weights a fourth stage then costs more than it gains."""
        room = self.target.shared_bytes - self._other_bytes - (ROOM_FOR_NORMS if self.tokens <= 64 else 0)
        is_short = self.tokens == FEW_TOKENS and self.shape.dtype.itemsize == 1
        most = 6 if self.is_hopper else 3 if is_short else 4
        return min(room // self._stage_bytes, most) if self.target.async_copy else 1

    @property
    def shared_bytes(self) -> int:
        return self.stages * self._stage_bytes + self._other_bytes

    @property
    def label(self) -> str:
        s = self.shape
        way = f"up head={s.nope_dim}+{s.rope_dim}" if s.nope_dim else "down"
        return f"{self.kernel} {way} dtype={s.dtype}{label_flags(exponents=s.has_exponents)} tokens={self.tokens}"

    def constants(self) -> dict[str, int]:
        return {
            "kDtype": self.shape.dtype,
            "kHasExponents": self.shape.has_exponents,
            "kNopeDim": self.shape.nope_dim,
            "kRopeDim": self.shape.rope_dim,
            "kTileTokens": self.tokens,
            "kTileColumns": self.shape.columns,
            "kStepDepth": self.shape.step_depth,
            "kConsumers": self.consumers,
            "kStages": self.stages,
            "kWarps": self.warps,
            "kSharedBytes": self.shared_bytes,
        }


def _suits_hopper(target: Target, shape: ProjectionShape) -> bool:
    return target.wgmma and shape.dtype is Dtype.bf16


class Operand(Struct):
    values: Tensor  # [token, in], [in, out], or for w_uk [head, in, out]
    scales: Tensor  # [token] or [out]
    exponents: Tensor  # [token or out, MX group]
    width: U32  # of the last axis


class ProjectionParams(Struct):
    """mla_prolog/gemm_tile.cuh explains the terms."""

    tokens: U32
    depth: U32  # of the summed axis
    token_tiles: U32
    column_tiles: U32
    first_weight_tiles: U32
    splits: U32
    work_tiles: U32
    blocks: U32
    x: Operand
    weights: Annotated[tuple[Operand, ...], 2]  # the two down weights, or w_up and w_uk
    out: Tensor  # [split, token, column] going down, and [token, head, channel] going up
    rope_out: Tensor
    cos: Tensor  # [token, channel]
    sin: Tensor


class HopperProjectionParams(Struct):
    x_map: Map
    weight_maps: Annotated[tuple[Map, ...], 2]
    common: ProjectionParams


def launch_down(program: Program, x: Factor[View], weights: tuple[Factor[View], Factor[View]]) -> View:
    """x times both weights, side by side, as fp32 [splits, T, both widths] in scratch. The splits add up to it."""
    shape = ProjectionShape(x.values.dtype, x.exponents is not None)
    (tokens, depth), widths = x.values.shape, [weight.values.shape[1] for weight in weights]
    first_tiles, second_tiles = (ceil_div(width, shape.columns) for width in widths)
    column_tiles = first_tiles + second_tiles
    spec = _spec(program.chip, shape, tokens, column_tiles, can_split=True)
    tiles = max(ceil_div(tokens, spec.tokens) * column_tiles, 1)
    splits = max(min(program.chip.num_sms // tiles, ceil_div(depth, shape.step_depth), MAX_SPLITS), 1)
    out = program.scratch(Dtype.fp32, splits, tokens, sum(widths))
    _launch(program, spec, x, weights, (first_tiles, column_tiles, splits), [tensor(out), Tensor(), Tensor(), Tensor()])
    return out


def launch_up(program: Program, problem: UpProjection[View]) -> None:
    """It reads its weights early, so it must follow `launch_down`."""
    cq, (heads, nope_dim, _) = problem.cq, problem.w_uk.shape
    shape = ProjectionShape(cq.values.dtype, cq.exponents is not None, nope_dim, problem.cos.shape[1])
    spec = _spec(program.chip, shape, cq.values.shape[0], heads, can_split=False)
    rest = (
        problem.query,
        problem.query_rope,
        in_vectors(program, problem.cos, forwards=True),
        in_vectors(program, problem.sin, forwards=True),
    )
    _launch(program, spec, cq, (problem.w_up, Factor(problem.w_uk)), (heads, heads, 1), [*map(tensor, rest)])


def _spec(chip: Chip, shape: ProjectionShape, tokens: int, column_tiles: int, can_split: bool) -> ProjectionSpec:
    def cost(spec: ProjectionSpec) -> float:
        waves = ceil_div(tokens, spec.tokens) * column_tiles / chip.num_sms
        if can_split and 0 < waves < 1:
            return (spec.tokens + TILE_COST) / int(1 / waves)
        return (spec.tokens + TILE_COST) * math.ceil(waves)

    smallest, *others = shape.specs(chip.target)
    return smallest if tokens <= smallest.tokens else min(others, key=cost)


def _operand(program: Program, factor: Factor[View]) -> Operand:
    exponents = factor.exponents  # which are read four at a time
    if exponents and (exponents.strides[1] != 1 or exponents.shape[1] % 4 or not exponents.is_aligned(4, slice(1))):
        rows, groups = exponents.shape
        padded = program.scratch(exponents.dtype, rows, round_up(groups, 4))
        launch_convert(program, Convert(exponents, padded.relaid(exponents.shape, padded.strides), None, divides=False))
        exponents = padded
    return Operand(tensor(factor.values), tensor(factor.scales), tensor(exponents), factor.values.shape[-1])


def _map(view: View, rows: int) -> TensorMap:
    return tensor_map(view.with_axis(0) if view.ndim == 3 else view.with_axis(0).with_axis(0), rows, 1)


def _launch(
    program: Program,
    spec: ProjectionSpec,
    x: Factor[View],
    weights: tuple[Factor[View], Factor[View]],
    counts: tuple[int, int, int],
    rest: list[Tensor],
) -> None:
    """`counts` are the first weight's column tiles, those of both, and the splits. `rest` ends the parameters."""
    for values in (weight.values for weight in weights):
        if not values.has_vector_rows or values.runs_backwards:
            raise ValueError(
                f"{values.name} starts {values.misalignment} bytes past a multiple of 16 and has byte strides "
                f"{values.strides}; a weight is never copied, so it needs a dense last axis, and its start and other "
                "strides must be positive multiples of 16 bytes"
            )
    x = replace(x, values=in_vectors(program, x.values, forwards=True))
    (tokens, depth), (first_weight_tiles, column_tiles, splits) = x.values.shape, counts
    token_tiles = ceil_div(tokens, spec.tokens)
    work_tiles = token_tiles * column_tiles * splits
    blocks = min(work_tiles, program.chip.num_sms) if spec.is_hopper else work_tiles
    sizes = (tokens, depth, token_tiles, column_tiles, first_weight_tiles, splits, work_tiles, blocks)
    common = ProjectionParams(*sizes, _operand(program, x), tuple(_operand(program, one) for one in weights), *rest)
    maps = tuple(_map(weight.values, 64) for weight in weights)
    params = HopperProjectionParams(_map(x.values, spec.tokens), maps, common) if spec.is_hopper else common
    program.launch_blocks(spec, blocks, params)
