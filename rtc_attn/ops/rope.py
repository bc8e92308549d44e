"""Rotary position embeddings."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Generic

import numpy as np

from rtc_attn.core.arguments import Arguments, check_broadcast, check_flag, check_shape
from rtc_attn.core.dtypes import FLOAT16S, FLOATS, FP8, INDICES
from rtc_attn.core.limits import MAX_LENGTH, MAX_THREADS, ceil_div, round_up
from rtc_attn.core.numerics import Array, to_real, to_stored
from rtc_attn.core.views import A, View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperKernel
from rtc_attn.jit.structs import F32, I32, I64, U32, Struct, Tensor, tensor
from rtc_attn.ops.operands import check_out
from rtc_attn.ops.varlen import Tokens, TokensParams, flattened, tokens_of, with_token_axis
from rtc_attn.runtime.gradients import Arrays, Backward, Gradient
from rtc_attn.runtime.host import Host
from rtc_attn.runtime.operation import Operation

HEADS_PER_THREAD = 4  # they share the thread's cosines and sines, and their loads overlap

KERNEL_CONSTANTS = {"kHeadsPerThread": HEADS_PER_THREAD}


def apply_rope(
    x: Any,
    cos: Any,
    sin: Any,
    positions: Any = None,
    *,
    starts: Any = None,
    cu_seqlens: Any = None,
    interleaved: bool = False,
    out: Any = None,
) -> Any:
    """Apply rotary position embeddings: rotate the first R channels of every head, and copy the others.

    A pair of channels (a, b) becomes (a * cos - b * sin, a * sin + b * cos), with the angles of its token's position.
    On PyTorch tensors it is differentiable in x, unless `out` is given.

    Notation:
        B: sequences in the batch.
        S: tokens per sequence.
        H: heads.
        D: the head size.
        varlen: sequences concatenated along one axis.
        T: tokens of all sequences together.
        R: rotated channels, at most D.

    Args:
        x: [B, S, H, D] or [T, H, D], of any float dtype, FP8 included. [T, H, D] needs at least one of `positions`,
            `starts` and `cu_seqlens`.
        cos, sin: [positions, R / 2], of any float dtype.
        positions: integers broadcast to [B, S] or [T]. Each token's position. It excludes `starts` and `cu_seqlens`.
            Without it, the tokens of each sequence count up from `starts`.
        starts: integers [B]. The position of each sequence's first token, 0 by default.
        cu_seqlens: integers [B + 1]. Where each sequence starts in a varlen x, and then where the last one ends. Rows
            after that are copied. Without it, each row of [T, H, D] is a sequence of one token.
        interleaved: if True, pair m is the channels (2m, 2m + 1). By default it is (m, m + R / 2).
        out: an array like x to write and return. It may be x itself, but must not overlap it otherwise.

    Returns:
        out, of x's shape and dtype.

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together. A position outside `cos` and `sin` raises it only on the CPU
            or with RTC_ATTN_CHECK=1, and otherwise makes that token's rotated channels NaN.
        SetupError, CompileError: on a GPU, the driver, CuPy or the compiler is missing, or a kernel cannot be built.

    Example:
        >>> import numpy as np
        >>> import rtc_attn
        >>> cos, sin = np.float32([[1], [0], [-1]]), np.float32([[0], [1], [0]])  # a quarter turn per position; R = 2
        >>> x = np.tile(np.float16([1, 2, 3, 4]), (1, 3, 1, 1))  # three equal tokens
        >>> rtc_attn.apply_rope(x, cos, sin)[0, :, 0].tolist()
        [[1.0, 2.0, 3.0, 4.0], [-2.0, 1.0, 3.0, 4.0], [-1.0, -2.0, 3.0, 4.0]]
    """
    arrays = {"x": x, "cos": cos, "sin": sin, "positions": positions, "starts": starts, "cu_seqlens": cu_seqlens}
    return APPLY_ROPE(arrays | {"out": out}, {"interleaved": interleaved, "inverse": False})["out"]


@dataclass(frozen=True)
class Rotation(Generic[A]):
    cos: A  # [positions, pairs]
    sin: A
    interleaved: bool  # pair m is the channels (2m, 2m + 1), and not (m, m + pairs)
    inverse: bool = False  # rotate by the opposite angles


@dataclass(frozen=True)
class ApplyRope(Generic[A]):
    x: A  # [rows, seq_len, H, D]
    out: A
    tokens: Tokens[A]
    rotation: Rotation[A]
    positions: A | None  # [rows, seq_len]
    starts: A | None  # [B]: without `positions`, that of each sequence's first token, if not 0


def _check(args: Arguments, interleaved: object, inverse: bool) -> ApplyRope[View]:
    layouts = ["[T, H, D] with cu_seqlens"] if "cu_seqlens" in args.given else ["[B, S, H, D]", "[T, H, D]"]
    x = args.array("x", (*args.floats, *FP8), *layouts)
    if max(x.shape[-2:]) > MAX_LENGTH:
        raise ValueError(f"x has the shape {list(x.shape)}; the limit for H and D is {MAX_LENGTH}")
    rotation = check_rotation(args, "cos", "sin", check_flag("interleaved", interleaved), x)
    rotation, tokens = replace(rotation, inverse=inverse), tokens_of(args, x, "cu_seqlens")

    positions, starts = args.optional("positions", INDICES), args.optional("starts", INDICES, "[B]")
    counted_by = starts or tokens.cu_seqlens
    if positions and counted_by:
        raise ValueError(f"positions was given with {counted_by.name}, which is for counting them; give only one")
    if x.ndim == 3 and not (positions or counted_by):
        raise ValueError(f"x has the shape {list(x.shape)}, with no batch axis; it needs positions or cu_seqlens")
    if positions:
        positions = check_broadcast(positions, x.shape[:-2])
        positions = positions.with_axis(1) if x.ndim == 3 else positions
    if starts:
        check_shape(starts, (tokens.sequences,), f"to match {(tokens.cu_seqlens or x).name}")
    out = check_out(args, x.shape, [x.dtype], None, x.dtype)
    return ApplyRope(with_token_axis(x), with_token_axis(out), tokens, rotation, positions, starts)


def check_rotation(args: Arguments, cos_name: str, sin_name: str, interleaved: bool, x: View) -> Rotation[View]:
    cos, sin = (args.array(name, (*FLOATS, *FP8), "[positions, R / 2]") for name in (cos_name, sin_name))
    if not 0 < 2 * cos.shape[1] <= x.shape[-1]:
        raise ValueError(
            f"{cos.name} has the shape {list(cos.shape)}; it needs [positions, R / 2] "
            f"with R above 0 and at most the head size of {x.name}, {x.shape[-1]}"
        )
    return Rotation(cos, check_shape(sin, cos.shape, f"to match {cos.name}"), interleaved)


def _check_indices(problem: ApplyRope[View], host: Host) -> None:
    tokens = host(problem.tokens)
    tokens.check("cu_seqlens")
    positions = _find_positions(tokens, host(problem.positions), host(problem.starts))
    check_positions(tokens, positions, "cos", problem.rotation.cos.shape[0])


def check_positions(tokens: Tokens[Array], positions: Array, table: str, rows: int) -> None:
    for token in np.flatnonzero((positions < 0) | (positions >= np.int64(rows)))[:1]:
        sequence, index = (where[token] for where in tokens.locate())
        raise ValueError(
            f"token {index} of sequence {sequence} has the position {positions[token]}; "
            f"it needs one of the {rows} rows of {table}"
        )


APPLY_ROPE_KERNEL = HelperKernel("elementwise/apply_rope.cu")


class RotationParams(Struct):
    cos: Tensor  # [position, pair]
    sin: Tensor
    positions: I64
    pairs: U32  # 0 makes a plain copy
    interleaved: I32
    half: U32  # where the second half of the rotated channels starts; no interleaved pair lies across it
    sine_sign: F32 = 1.0

    @staticmethod
    def of(rotation: Rotation[View]) -> RotationParams:
        positions, pairs = rotation.cos.shape
        half = round_up(pairs, 2) if rotation.interleaved else pairs
        tables, sign = (tensor(rotation.cos), tensor(rotation.sin)), -1.0 if rotation.inverse else 1.0
        return RotationParams(*tables, positions, pairs, rotation.interleaved, half, sign)


NO_ROTATION = RotationParams(Tensor(), Tensor(), 0, 0, False, 0)


class RotatedCopy(Struct):
    source: Tensor  # [row, token, head, channel]
    result: Tensor
    tokens: TokensParams
    rotation: RotationParams
    heads: U32
    width: U32
    threads_per_head: U32
    threads: U32
    is_dense: I32  # both arrays are 16-bit, and every group of four channels is whole and aligned

    @staticmethod
    def of(source: View, result: View, tokens: Tokens[View], rotation: Rotation[View] | None) -> RotatedCopy:
        rows, seq_len, heads, width = source.shape
        angles = RotationParams.of(rotation) if rotation else NO_ROTATION
        threads_per_head = ceil_div(angles.half, 4) + ceil_div(width - 2 * angles.pairs, 8)
        threads = rows * seq_len * ceil_div(heads, HEADS_PER_THREAD) * threads_per_head
        if threads > MAX_THREADS:
            raise ValueError(
                f"{source.name} is too large: it would need {threads} threads, and the limit is {MAX_THREADS}"
            )
        has_whole_vec4s = source.dtype in FLOAT16S and width % 8 == 0 and angles.pairs % 4 == 0
        is_dense = has_whole_vec4s and source.has_vector_rows and result.has_vector_rows
        return RotatedCopy(
            tensor(source),
            tensor(result),
            TokensParams.of(tokens),
            angles,
            heads,
            width,
            threads_per_head,
            threads,
            is_dense,
        )


class ApplyRopeParams(Struct):
    copy: RotatedCopy
    positions: Tensor  # [row, token]
    starts: Tensor


def _launch(program: Program, problem: ApplyRope[View]) -> None:
    copy = RotatedCopy.of(problem.x, problem.out, problem.tokens, problem.rotation)
    rope = ApplyRopeParams(copy, tensor(problem.positions), tensor(problem.starts))
    program.launch(APPLY_ROPE_KERNEL, program.warps_for(copy.threads), rope)


def _reference(problem: ApplyRope[Array]) -> None:
    positions = _find_positions(problem.tokens, problem.positions, problem.starts)
    problem.out[...] = rotated(problem.x, problem.rotation, positions)


def count_positions(tokens: Tokens[Array], starts: Array | None, advances: bool = True) -> Array:
    sequence, index = tokens.locate()
    return np.asarray((index if advances else np.zeros_like(index)) + (0 if starts is None else starts[sequence]))


def _find_positions(tokens: Tokens[Array], positions: Array | None, starts: Array | None) -> Array:
    return count_positions(tokens, starts) if positions is None else flattened(positions)


def pair_members(x: Array, pairs: int, interleaved: bool) -> tuple[Array, Array]:
    """Views of the first and of the second channel of each rotated pair."""
    channels = x[..., : 2 * pairs]
    return (channels[..., ::2], channels[..., 1::2]) if interleaved else (channels[..., :pairs], channels[..., pairs:])


def rotated(x: Array, rotation: Rotation[Array], positions: Array) -> Array:
    """A copy of x [rows, seq_len, H, D], in which as many tokens are rotated as there are positions."""
    result = flattened(x).copy()
    halves = pair_members(result[: len(positions)], rotation.cos.shape[1], rotation.interleaved)
    first, second = map(to_real, halves)
    cos, sin = (to_real(table[positions, None]) for table in (rotation.cos, rotation.sin))
    sin = -sin if rotation.inverse else sin
    halves[0][...] = to_stored(first * cos - second * sin, x.dtype)
    halves[1][...] = to_stored(first * sin + second * cos, x.dtype)
    return result.reshape(x.shape)


def _obstacle(arrays: Arrays, options: dict[str, Any], wanted: Collection[str]) -> str | None:
    tables = [f"with respect to {name}" for name in wanted if name != "x"]
    return tables[0] if tables else None


def _backward(call: Backward) -> Arrays:
    """A rotation's transpose is the rotation by the opposite angle."""
    options = call.options | {"inverse": not call.options["inverse"]}
    return {"x": call.run(APPLY_ROPE, call.arrays | {"x": call.d_results["out"], "out": None}, options)["out"]}


APPLY_ROPE: Operation[ApplyRope[View]] = Operation(
    _check,
    _launch,
    _reference,
    _check_indices,
    resizes=True,
    name="apply_rope",
    output="out",
    index_lists=("positions", "starts", "cu_seqlens"),
    results=("out",),
    gradient=Gradient(_backward, _obstacle, results=("out",), keeps_arguments=False),
)
