"""Rotary position embeddings."""

from __future__ import annotations

from typing import Any

from rtc_attn.core.arguments import Arguments, check_broadcast, check_flag, check_shape
from rtc_attn.core.dtypes import FP8, INDICES
from rtc_attn.core.views import View
from rtc_attn.launch.tokens import launch_apply_rope
from rtc_attn.ops.attention.problem import MAX_LENGTH, ApplyRope
from rtc_attn.ops.varlen import check_rotation, tokens_of, with_token_axis
from rtc_attn.reference import rope
from rtc_attn.reference.tokens import check_tokens
from rtc_attn.runtime.host import Host
from rtc_attn.runtime.operation import Operation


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
    """Rotate the first R channels of every head by the angles of its token's position, and copy the others.

    A pair of channels (a, b) becomes (a * cos - b * sin, a * sin + b * cos).

    Args:
        x: [B, S, H, D], or [T, H, D]. Floats, FP8 included.
        cos, sin: [positions, R / 2], of any float type, with R <= D.
        positions: broadcast to [B, S] or [T]. Without it, the tokens of each sequence count up from `starts`.
        starts: [B], the position of each sequence's first token; 0 by default.
        cu_seqlens: [B + 1], where each sequence starts in a packed x. Rows after the last one are copied.
            Without it, each row of [T, H, D] is a sequence of one token.
        interleaved: pair m is the channels (2m, 2m + 1), and not (m, m + R / 2).
        out: like x. It may be x itself, but must not overlap it otherwise.
    """
    arrays = {"x": x, "cos": cos, "sin": sin, "positions": positions, "starts": starts, "cu_seqlens": cu_seqlens}
    return _OPERATION(arrays | {"out": out}, {"interleaved": interleaved})["out"]


def _check(args: Arguments, interleaved: object) -> ApplyRope[View]:
    layouts = ["[T, H, D] with cu_seqlens"] if "cu_seqlens" in args.given else ["[B, S, H, D]", "[T, H, D]"]
    x = args.array("x", (*args.floats, *FP8), *layouts)
    if max(x.shape[-2:]) > MAX_LENGTH:
        raise ValueError(f"x has the shape {list(x.shape)}; the limit for H and D is {MAX_LENGTH}")
    rotation = check_rotation(args, "cos", "sin", check_flag("interleaved", interleaved), x)
    tokens = tokens_of(args, x, "cu_seqlens")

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
    out = args.out(x.shape, [x.dtype], None, x.dtype)
    return ApplyRope(with_token_axis(x), with_token_axis(out), tokens, rotation, positions, starts)


def _check_indices(problem: ApplyRope[View], host: Host) -> None:
    tokens = host(problem.tokens)
    check_tokens(tokens, "cu_seqlens")
    positions = rope.find_positions(tokens, host(problem.positions), host(problem.starts))
    rope.check_positions(tokens, positions, "cos", problem.rotation.cos.shape[0])


_OPERATION = Operation(_check, launch_apply_rope, rope.apply_rope, _check_indices)
