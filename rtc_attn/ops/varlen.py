"""The checks of arrays of new tokens, and of the tables that rotate them."""

from __future__ import annotations

from rtc_attn.core.arguments import Arguments, check_limit, check_shape
from rtc_attn.core.dtypes import FLOATS, FP8, INDICES
from rtc_attn.core.views import View
from rtc_attn.ops.attention.problem import Rotation, Tokens


def with_token_axis(x: View) -> View:
    """[T, H, D] as [T, 1, H, D]."""
    return x.with_axis(1) if x.ndim == 3 else x


def tokens_of(args: Arguments, x: View, cu_seqlens: str) -> Tokens[View]:
    """The tokens of x, which is packed if the array named `cu_seqlens` was given."""
    rows, columns = with_token_axis(x).shape[:2]
    starts = args.optional(cu_seqlens, INDICES, "[B + 1]")
    if starts and not starts.size:
        raise ValueError(f"{starts.name} is empty; it needs [B + 1] entries")
    sequences = starts.size - 1 if starts else rows
    for size in (sequences, rows, columns):
        check_limit(x.name, size, "sequences or tokens")
    return Tokens(sequences, rows, columns, starts)


def check_rotation(args: Arguments, cos_name: str, sin_name: str, interleaved: bool, x: View) -> Rotation[View]:
    cos, sin = (args.array(name, (*FLOATS, *FP8), "[positions, R / 2]") for name in (cos_name, sin_name))
    if not 0 < 2 * cos.shape[1] <= x.shape[-1]:
        raise ValueError(
            f"{cos.name} has the shape {list(cos.shape)}; it needs [positions, R / 2] "
            f"with R above 0 and at most the head size of {x.name}, {x.shape[-1]}"
        )
    return Rotation(cos, check_shape(sin, cos.shape, f"to match {cos.name}"), interleaved)
