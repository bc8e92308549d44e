"""The allocations and launches of one call, worked out once for all calls with the same signature."""

from __future__ import annotations

from dataclasses import dataclass, field

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.targets import Target
from rtc_attn.core.views import Address, View
from rtc_attn.jit.spec import HelperSpec, Spec
from rtc_attn.ops.attention.decode_config import ceil_div, round_up
from rtc_attn.ops.attention.problem import Hints

SCRATCH = "scratch"


@dataclass(frozen=True)
class Chip:
    target: Target
    processors: int  # SMs or CUs


@dataclass(frozen=True)
class Launch:
    spec: Spec
    blocks: int
    params: object


@dataclass
class Program:
    chip: Chip
    launches: list[Launch] = field(default_factory=list)
    scratch_bytes: int = 0
    related: list[Spec] = field(default_factory=list)  # not launched, but a record of the call should name them
    alternatives: list[Spec] = field(default_factory=list)  # that other sizes pick, to be built by the first call

    def scratch(self, dtype: Dtype, *shape: int) -> View:
        """A dense temporary, holding junk. All of a call's temporaries share one allocation."""
        view = View.dense(SCRATCH, dtype, shape, Address(SCRATCH, self.scratch_bytes))
        self.scratch_bytes += round_up(max(view.size, 1) * dtype.itemsize, 256)
        return view

    def processors(self, hints: Hints) -> int:
        return max(self.chip.processors - hints.idle_processors, 1)

    def launch_blocks(self, kernel: str, blocks: int, params: object) -> None:
        self.launch(kernel, blocks * HelperSpec(self.chip.target, kernel).warps, params)

    def launch(self, kernel: Spec | str, warps: int, params: object) -> None:
        """Run a spec, or the helper kernel of that name, on at least `warps` warps."""
        spec = HelperSpec(self.chip.target, kernel) if isinstance(kernel, str) else kernel
        limit = 2**26 if spec.target.is_amd else 2**31  # an AMD grid counts its threads in 32 bits
        if warps + spec.warps >= limit:
            raise ValueError(f"the call is too large: {spec.kernel} would need {warps} warps, and the limit is {limit}")
        if warps:
            self.launches.append(Launch(spec, ceil_div(warps, spec.warps), params))
