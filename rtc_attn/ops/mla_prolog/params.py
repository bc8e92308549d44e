"""The parameters of the MLA prolog's helper kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from rtc_attn.core.dtypes import Dtype
from rtc_attn.jit.structs import F32, I32, I64, U32, Divisor, Pointer, Struct, Tensor
from rtc_attn.ops.convert import Scaling
from rtc_attn.ops.kv_cache.groups import GroupingParams
from rtc_attn.ops.mla.config import MAX_LATENT_DIM
from rtc_attn.ops.mla_prolog.problem import MAX_QUERY_RANK

KERNEL_CONSTANTS = {"kMaxQueryRank": MAX_QUERY_RANK, "kMaxKeyRank": MAX_LATENT_DIM}


@dataclass(frozen=True)
class RmsNorm(Struct):
    gamma: Pointer  # bf16
    width: I32
    inverse_width: F32
    eps: F32
    factor: F32


@dataclass(frozen=True)
class CqResult(Struct):
    """All arrays are dense. 8-bit values have scales or exponents."""

    values: Pointer
    scales: Pointer
    exponents: Pointer
    dtype: Dtype
    largest: F32


@dataclass(frozen=True)
class KeyPart(Struct):
    cache: Tensor  # [page, slot, run, channel]
    scale: Tensor  # [page, slot, 0, channel of the row]
    scaling: Scaling
    width: I32
    run_bits: I32  # a run has 2^run_bits channels, or the whole row if that is fewer
    is_plain: I32  # bf16 with no scale, in runs that are dense and aligned


@dataclass(frozen=True)
class PrologNormParams(Struct):
    down: Pointer  # fp32 [split, token, cq and latent and rope]
    split_stride: U32
    token_stride: U32
    splits: I32
    tokens: I32
    block_tokens: I32
    capacity: U32
    norms: Annotated[tuple[RmsNorm, ...], 2]  # of cq and of the latent
    smooth: Pointer
    cq: CqResult
    cos: Tensor  # bf16 [token, channel]
    sin: Tensor
    slots: Tensor  # with no data, token t goes to slot t
    block_size: Divisor
    parts: Annotated[tuple[KeyPart, ...], 2]  # the latent and the rope
    grouping: GroupingParams  # of 0 channels unless the rows are packed


@dataclass(frozen=True)
class QuantizeQueryParams(Struct):
    """All arrays are dense."""

    source: Pointer  # fp32 [row, latent and rope]
    latent: Pointer  # of `dtype`
    rope: Pointer  # bf16
    scales: Pointer
    rope_factor: Tensor
    rows: U32
    latent_dim: I32
    rope_dim: I32
    dtype: Dtype
    largest: F32


@dataclass(frozen=True)
class PageSlotsParams(Struct):
    pages: Tensor  # [sequence, entry]; or with ends, [0, entry]
    ends: Tensor
    slots: Pointer  # i32
    entries: I64  # in a row of `pages`
    sequences: I32
    tokens: I32
    page_count: U32
    block_size: I32
