"""The launches of the MLA prolog's GEMMs."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Annotated

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.limits import ceil_div, round_up
from rtc_attn.core.targets import Chip
from rtc_attn.core.views import View
from rtc_attn.jit.program import Program
from rtc_attn.jit.structs import U32, Map, Struct, Tensor, TensorMap, tensor, tensor_map
from rtc_attn.ops.convert import Convert, in_vectors, launch_convert
from rtc_attn.ops.mla_prolog.problem import Factor, UpProjection
from rtc_attn.ops.mla_prolog.project_config import ProjectionShape, ProjectionSpec

MAX_SPLITS = 16
TILE_COST = 32  # a tile takes about as long as this many more tokens would, for the weights that it reads


@dataclass(frozen=True)
class Operand(Struct):
    values: Tensor  # [token, in], [in, out], or for w_uk [head, in, out]
    scales: Tensor  # [token] or [out]
    exponents: Tensor  # [token or out, MX group]
    width: U32  # of the last axis


@dataclass(frozen=True)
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


@dataclass(frozen=True)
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
