"""A program made ready for one GPU, so that running it only fills in pointers and launches."""

from array import array
from contextvars import ContextVar

from rtc_attn.core.views import Address
from rtc_attn.jit.program import Program
from rtc_attn.jit.record import record_once
from rtc_attn.jit.spec import Spec
from rtc_attn.jit.structs import TensorMap, pack
from rtc_attn.runtime.gpu import CupyGpu, Gpu

_WORD = "L"  # 64 bits on Linux, and quicker to assign than "Q"
# The specs that have run, in order, while `Kernels.of_call` watches.
LAUNCHED: ContextVar[dict[Spec, None] | None] = ContextVar("launched", default=None)


class Executable:
    def __init__(self, program: Program, gpu: Gpu) -> None:
        """Loads every kernel, so a failure to compile comes before any launch. The GPU must be selected."""
        self._encode_map = gpu.encode_map
        for spec in program.related:
            record_once(spec)
        # Among equals the later launch comes first, since the command that builds it covers what leads up to it.
        in_load_order = sorted(program.launches[::-1], key=lambda launch: launch.spec.load_order)
        if isinstance(gpu, CupyGpu):
            gpu.load([*(launch.spec for launch in in_load_order), *program.alternatives])
        launchers = {id(launch): gpu.launcher(launch.spec, launch.blocks) for launch in in_load_order}
        self._specs = dict.fromkeys(launch.spec for launch in program.launches)
        self._steps = []
        for launch in program.launches:
            data, blanks = pack(launch.params)
            addresses = [(at // 8, *blank) for at, blank in blanks if isinstance(blank, Address)]
            starts = [(index, name) for index, name, offset in addresses if not offset]  # most, and quicker to fill in
            addresses = [(index, name, offset) for index, name, offset in addresses if offset]
            maps = [(at // 8, blank, *blank.address) for at, blank in blanks if isinstance(blank, TensorMap)]
            self._steps.append((launchers[id(launch)], array(_WORD, data), starts, addresses, maps))

    def run(self, pointers: dict[str, int], stream: int) -> None:
        if (launched := LAUNCHED.get()) is not None:
            launched |= self._specs
        for launch, template, starts, addresses, maps in self._steps:
            words = template[:]
            for index, name in starts:
                words[index] = pointers[name]
            for index, name, offset in addresses:
                words[index] = pointers[name] + offset
            for index, layout, name, offset in maps:
                encoded = array(_WORD, self._encode_map(layout, pointers[name] + offset))
                words[index : index + len(encoded)] = encoded
            launch(words.buffer_info()[0], stream)
