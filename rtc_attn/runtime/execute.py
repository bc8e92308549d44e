"""A program made ready for one GPU, so that running it only fills in pointers and launches."""

from __future__ import annotations

from array import array

from rtc_attn.launch.program import Program
from rtc_attn.launch.structs import pack
from rtc_attn.runtime.gpu import Gpu


class Executable:
    def __init__(self, program: Program, gpu: Gpu) -> None:
        """Loads every kernel, so a failure to compile comes before any launch. The GPU must be selected."""
        self._steps = []
        for launch in program.launches:
            data, pointers = pack(launch.params)
            blanks = [(at // 8, address.array, address.offset) for at, address in pointers]
            self._steps.append((gpu.launcher(launch.spec, launch.blocks), array("Q", data), blanks))

    def run(self, pointers: dict[str, int], stream: int) -> None:
        for launch, template, blanks in self._steps:
            words = template[:]
            for index, name, offset in blanks:
                words[index] = pointers[name] + offset
            launch(words.buffer_info()[0], stream)
