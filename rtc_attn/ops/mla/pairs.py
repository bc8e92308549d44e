"""Arguments of MLA that are one array, or a pair with a member for the latent channels and one for the rope's."""

import numbers
from typing import Any

from rtc_attn.core.arguments import Arguments
from rtc_attn.core.views import View

Scale = View | float | None


def spread(name: str, value: Any) -> dict[str, Any]:
    """The entries of an operation's arrays: `name`, or "name[0]" and "name[1]" for a pair.

    A tuple is a pair. So is a list, unless it holds only numbers or lists, and so stands for an array.
    """
    if not isinstance(value, tuple | list):
        return {name: value}
    if isinstance(value, list) and all(isinstance(item, numbers.Real | list) for item in value):
        return {name: value}
    if len(value) != 2:
        raise ValueError(f"{name} is a {type(value).__name__} of {len(value)}; a pair needs 2 members")
    return {f"{name}[0]": value[0], f"{name}[1]": value[1]}


def members(args: Arguments, name: str) -> tuple[str, ...]:
    """The names under which `spread` put an argument."""
    pair = f"{name}[0]", f"{name}[1]"
    return pair if any(member in args.given for member in pair) else (name,)


def halves_of(whole: View, first_width: int) -> tuple[View, View]:
    return whole.sliced(-1, 0, first_width), whole.sliced(-1, first_width, whole.shape[-1])


def halves_of_scales(scales: list[Scale], rank: int, widths: tuple[int, int]) -> tuple[Scale, Scale]:
    """A scale for each half of an array with `rank` axes, from one for both or from a pair."""
    if len(scales) == 2:
        return scales[0], scales[1]
    (scale,) = scales
    if not isinstance(scale, View) or scale.ndim != rank or scale.shape[-1] == 1:
        return scale, scale
    if scale.shape[-1] != sum(widths):
        raise ValueError(
            f"{scale.name} has the shape {list(scale.shape)}; its last size needs to be 1 or {sum(widths)}"
        )
    return halves_of(scale, widths[0])
