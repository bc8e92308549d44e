"""The launches of MLA."""

from __future__ import annotations

from rtc_attn.launch.program import Program
from rtc_attn.problems import Mla
from rtc_attn.views import View


def launch_mla(program: Program, problem: Mla[View]) -> None:
    raise NotImplementedError
