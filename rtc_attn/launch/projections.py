"""The launches of the MLA prolog's products."""

from __future__ import annotations

from rtc_attn.launch.program import Program
from rtc_attn.prolog_problem import Factor, UpProjection
from rtc_attn.views import View


def launch_down(program: Program, x: Factor[View], weights: tuple[Factor[View], Factor[View]]) -> View:
    """x times both weights, side by side, as fp32 [splits, T, both widths] in scratch. The splits add up to it."""
    raise NotImplementedError


def launch_up(program: Program, problem: UpProjection[View]) -> None:
    raise NotImplementedError
