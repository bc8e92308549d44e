"""A program made ready for one GPU, so that running it only fills in pointers and launches."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from rtc_attn.core.symbolic import Symbol, untraced
from rtc_attn.core.views import Address
from rtc_attn.jit.program import Launch, Program
from rtc_attn.jit.record import record_once
from rtc_attn.jit.spec import Spec
from rtc_attn.jit.structs import TensorMap, pack
from rtc_attn.runtime.driver import Launcher
from rtc_attn.runtime.gpu import CupyGpu, Gpu

_WORD = "L"  # 64 bits on Linux, and quicker to assign than "Q"
# The specs that have run, in order, while `Kernels.of_call` watches.
LAUNCHED: ContextVar[dict[Spec, None] | None] = ContextVar("launched", default=None)


# A launcher, its blocks and its packed struct. Then what is filled in, each with the index of its word and its array's
# name: the pointers with no offset, which are most, those with one, and the maps. A plain tuple unpacks fastest.
_Step = tuple[
    Launcher,
    int,
    "array[int]",
    list[tuple[int, str]],
    list[tuple[int, str, int]],
    list[tuple[int, str, int, TensorMap]],
]


@dataclass(slots=True)
class Executable:
    steps: list[_Step]
    specs: dict[Spec, None]
    encode_map: Callable[[TensorMap, int], bytes]

    @staticmethod
    def load(program: Program, gpu: Gpu) -> Executable:
        """Loads every kernel, so a failure to compile comes before any launch. The GPU must be selected."""
        for spec in program.related:
            record_once(spec)
        specs = dict.fromkeys(launch.spec for launch in program.launches)
        # Among equals the later launch comes first, since the command that builds it covers what leads up to it.
        in_load_order = sorted((launch.spec for launch in program.launches[::-1]), key=lambda spec: spec.load_order)
        if isinstance(gpu, CupyGpu):
            gpu.load([*in_load_order, *program.alternatives])
        launchers = {spec: gpu.launcher(spec) for spec in in_load_order}
        return Executable([_step(launch, launchers[launch.spec]) for launch in program.launches], specs, gpu.encode_map)

    def run(self, pointers: dict[str, int], stream: int) -> None:
        if (launched := LAUNCHED.get()) is not None:
            launched |= self.specs
        for launch, blocks, template, starts, addresses, maps in self.steps:
            words = template[:]
            for index, name in starts:
                words[index] = pointers[name]
            for index, name, offset in addresses:
                words[index] = pointers[name] + offset
            for index, name, offset, layout in maps:
                encoded = array(_WORD, self.encode_map(layout, pointers[name] + offset))
                words[index : index + len(encoded)] = encoded
            launch(blocks, words.buffer_info()[0], stream)


def _step(launch: Launch, launcher: Launcher) -> _Step:
    data, blanks = pack(launch.params)
    pointers = [(at // 8, *blank) for at, _, blank in blanks if isinstance(blank, Address)]
    template = _template(data, [(at, code, blank) for at, code, blank in blanks if isinstance(blank, Symbol)])
    starts = [(index, name) for index, name, offset in pointers if not offset]
    addresses = [(index, name, offset) for index, name, offset in pointers if offset]
    maps = [(at // 8, *blank.address, blank) for at, _, blank in blanks if isinstance(blank, TensorMap)]
    return launcher, launch.blocks, template, starts, addresses, maps


@untraced
def _template(data: bytes, sizes: list[tuple[int, str, Symbol]]) -> array[int]:
    words = array(_WORD, data)
    for at, code, size in sizes:
        struct.pack_into(code, words, at, size)
    return words
