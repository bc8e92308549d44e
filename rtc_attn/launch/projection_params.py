"""The parameters of the MLA prolog's products. Kernels see them in "generated/params.cuh"."""

from dataclasses import dataclass
from typing import Annotated

from rtc_attn.jit.structs import U32, Map
from rtc_attn.ops.attention.params import Tensor


@dataclass(frozen=True)
class Operand:
    values: Tensor  # [token, in], [in, out], or for w_uk [head, in, out]
    scales: Tensor  # [token] or [out]
    exponents: Tensor  # [token or out, run]
    width: U32  # of the last axis


@dataclass(frozen=True)
class Projection:
    """prolog/item.cuh explains the terms."""

    tokens: U32
    depth: U32  # of the summed axis
    token_tiles: U32
    column_tiles: U32
    first_weight_tiles: U32
    splits: U32
    items: U32
    blocks: U32
    x: Operand
    weights: Annotated[tuple[Operand, ...], 2]  # the two down weights, or w_up and w_uk
    out: Tensor  # [split, token, column] going down, and [token, head, channel] going up
    rope_out: Tensor
    cos: Tensor  # [token, channel]
    sin: Tensor


@dataclass(frozen=True)
class HopperProjection:
    x_map: Map
    weight_maps: Annotated[tuple[Map, ...], 2]
    common: Projection


DECLARED: tuple[type, ...] = (Operand, Projection, HopperProjection)
