"""The allocations and launches of one call, worked out once for all calls with the same signature."""

from dataclasses import dataclass, field

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.limits import ceil_div, round_up
from rtc_attn.core.targets import Chip
from rtc_attn.core.views import Address, View
from rtc_attn.jit.spec import HelperKernel, HelperSpec, Spec
from rtc_attn.jit.structs import Struct

SCRATCH = "scratch"


@dataclass(frozen=True)
class Launch:
    spec: Spec
    blocks: int
    params: Struct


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

    def warps_for(self, threads: int) -> int:
        return ceil_div(threads, self.chip.target.warp_size)

    def launch_blocks(self, kernel: Spec | HelperKernel, blocks: int, params: Struct) -> None:
        self.launch(kernel, blocks * kernel.warps, params)

    def launch(self, kernel: Spec | HelperKernel, warps: int, params: Struct) -> None:
        """Run a kernel on at least `warps` warps."""
        spec = HelperSpec(self.chip.target, kernel) if isinstance(kernel, HelperKernel) else kernel
        limit = spec.target.max_grid_warps
        if warps + spec.warps >= limit:
            raise ValueError(f"the call is too large: {spec.kernel} would need {warps} warps, and the limit is {limit}")
        if warps:
            self.launches.append(Launch(spec, ceil_div(warps, spec.warps), params))
