"""The path of every call. Checking and planning depend only on a call's signature (shapes, strides, dtypes,
devices and options), so they run once for each; a warm call reads pointers, allocates and launches."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, Generic, TypeVar

import numpy as np

from rtc_attn.core.arguments import Arguments, check_integer
from rtc_attn.core.env import is_switched_on
from rtc_attn.core.limits import MAX_LENGTH
from rtc_attn.core.views import Address, View
from rtc_attn.jit.program import SCRATCH, Program
from rtc_attn.jit.structs import RUNTIME_SCALAR
from rtc_attn.runtime.arrays import CPU, LIBRARIES, Allocate, Library, is_traced, view_of
from rtc_attn.runtime.executable import Executable
from rtc_attn.runtime.gpu import Gpu, selected
from rtc_attn.runtime.host import Host
from rtc_attn.runtime.inputs import LISTS, Signature, adopt, home_of
from rtc_attn.runtime.lifetime import memory_of_graph, using_foreign_arrays
from rtc_attn.runtime.overlap import OverlapCheck, disjoint_from_output

P = TypeVar("P")

MAX_SIGNATURES = 4096


@dataclass(frozen=True)
class _Launches:
    """What running a call on a GPU takes."""

    gpu: Gpu
    executable: Executable
    foreign: dict[str, Library]  # the arguments that come from other libraries than the results do


@dataclass(frozen=True)
class _Prepared(Generic[P]):
    problem: P
    library: Library
    device: int
    allocators: list[tuple[str, Allocate]]  # of the results and the scratch
    item_types: list[tuple[str, list[type]]]  # of the options that are tuples, which the key does not show
    check_overlap: OverlapCheck | None
    launches: _Launches | None = None


@dataclass(frozen=True)
class Operation(Generic[P]):
    check: Callable[..., P]  # takes Arguments, then the options
    launch: Callable[[Program, P], None]
    reference: Callable[[Any], None]
    check_indices: Callable[[P, Host], None] | None = None  # what only the arrays' contents can show
    bind: Callable[[P, int], P] | None = None  # checks a call's late integer, and puts it into the problem
    _prepared: dict[Any, _Prepared[P]] = field(default_factory=dict)

    def __call__(self, arrays: dict[str, Any], options: dict[str, Any], late: int | None = None) -> dict[str, Any]:
        """Run on `arrays`, whose first decides the library and device. Adds the results to them and returns them.

        `late` is an integer that changes from call to call, and so stays out of the signature as a pointer does.
        """
        if is_traced():
            from rtc_attn.runtime.torch_ops import trace

            return trace(self, arrays, options, late)
        signature: Signature = {}
        pointers: dict[str, int] = {}
        adopted = {}  # what stands for an argument that is not an array of a known library
        for name, array in arrays.items():
            if array is None:
                continue
            if library := LIBRARIES.get(type(array)):
                pointers[name], signature[name] = library.describe(name, array)
            elif type(array) is float or (not isinstance(array, bool) and isinstance(array, numbers.Real)):
                signature[name] = float(array)
            else:
                is_list = isinstance(array, LISTS)
                library, array = adopt(name, array, signature)
                adopted[name] = array
                pointers[name], facts = library.describe(name, array)
                signature[name] = (*facts[:-1], facts[-1] and not is_list)  # a write to a list's copy would be lost

        out_is_q = "out" in pointers and pointers["out"] == pointers.get("q", pointers.get("q[0]"))
        try:
            key = (*signature, *signature.values(), _options_token(*options.values()), out_is_q)
            prepared = self._prepared[key]
            for name, types in prepared.item_types:
                if [*map(type, options[name])] != types:
                    raise KeyError(name)
        except (KeyError, TypeError):
            prepared = None
        if prepared is None:
            prepared = self._prepare(signature, options, out_is_q)  # which refuses unhashable options by name
            if len(self._prepared) >= MAX_SIGNATURES:
                self._prepared.clear()
            self._prepared[key] = prepared

        problem, launches = prepared.problem, prepared.launches
        if late is not None and self.bind:
            problem, pointers[RUNTIME_SCALAR] = self.bind(problem, late), late
        if prepared.check_overlap:
            prepared.check_overlap(pointers)
        if launches is None:
            return self._run_on_cpu(prepared, problem, arrays, pointers)

        gpu = launches.gpu
        previous = gpu.select()
        try:
            stream = prepared.library.stream(prepared.device)
            if stream and gpu.is_capturing(stream):
                return _capture(prepared, launches, arrays, adopted, pointers, stream)
            for name, allocate in prepared.allocators:
                arrays[name], pointers[name] = allocate()
            if launches.foreign:
                foreign = [(library, adopted.get(name, arrays[name])) for name, library in launches.foreign.items()]
                with using_foreign_arrays(gpu, stream, prepared.device, foreign):
                    self._launch(launches, problem, pointers, stream)
            else:
                self._launch(launches, problem, pointers, stream)
        finally:
            gpu.restore(previous)
        return arrays

    def _launch(self, launches: _Launches, problem: P, pointers: dict[str, int], stream: int) -> None:
        if self.check_indices and is_switched_on("RTC_ATTN_CHECK"):
            self.check_indices(problem, Host(pointers, partial(launches.gpu.download, stream=stream)))
        launches.executable.run(pointers, stream)

    def _run_on_cpu(
        self, prepared: _Prepared[P], problem: P, arrays: dict[str, Any], pointers: dict[str, int]
    ) -> dict[str, Any]:
        for name, allocate in prepared.allocators:
            arrays[name], pointers[name] = allocate()
        host = Host(pointers, None)
        if self.check_indices:
            self.check_indices(problem, host)
        with np.errstate(all="ignore"):
            self.reference(host(problem))
        return arrays

    def _prepare(self, signature: Signature, options: dict[str, Any], out_is_q: bool) -> _Prepared[P]:
        library, device = home_of(signature)
        given = {name: facts if isinstance(facts, float) else view_of(name, facts) for name, facts in signature.items()}
        if out_is_q and isinstance(out := given["out"], View):
            given["out"] = replace(out, address=Address("q" if "q" in given else "q[0]"))  # so that launches can tell
        places = {name: facts[1] for name, facts in signature.items() if not isinstance(facts, float)}
        for name, place in places.items():
            if place != device:
                raise ValueError(
                    f"{name} is on {_place(place)} and {next(iter(places))} is on {_place(device)}; "
                    "all arrays need to be on one device"
                )
        gpu = library.gpu(device)
        inputs = [view for view in given.values() if isinstance(view, View) and view.name != "out"]
        apart = [*disjoint_from_output(written, inputs)] if isinstance(written := given.get("out"), View) else []
        arguments = Arguments(given, gpu.chip if gpu else None, apart=apart)
        problem = self.check(arguments, **options)
        check_overlap = OverlapCheck(apart) if apart else None
        allocators = [(v.name, library.allocator(v.shape, v.dtype, device)) for v in arguments.results]
        item_types = [(name, [*map(type, value)]) for name, value in options.items() if isinstance(value, tuple)]
        prepared = _Prepared(problem, library, device, allocators, item_types, check_overlap)
        if gpu is None:
            return prepared

        program = Program(gpu.chip)
        self.launch(program, problem)
        with selected(gpu):
            executable = Executable(program, gpu)
        owners = {name: facts[0] for name, facts in signature.items() if not isinstance(facts, float)}
        foreign = {name: owner for name, owner in owners.items() if owner is not library}
        if program.scratch_bytes:
            allocators.append((SCRATCH, library.scratch_allocator(program.scratch_bytes, device)))
        return replace(prepared, launches=_Launches(gpu, executable, foreign))


@lru_cache(MAX_SIGNATURES, typed=True)
def _options_token(*values: object) -> object:
    """One object for all options of equal values and types: 16.0 equals 16, but the checks tell them apart."""
    return object()


def _capture(
    prepared: _Prepared[Any],
    launches: _Launches,
    arrays: dict[str, Any],
    adopted: dict[str, Any],
    pointers: dict[str, int],
    stream: int,
) -> dict[str, Any]:
    """Add the launches to a graph, which keeps alive all that they use and that no memory pool keeps for it."""
    graph, arguments = memory_of_graph(launches.gpu, stream), arrays | adopted
    pool = graph.pool_of(prepared.library, prepared.device)
    graph.arrays += [arguments[name] for name in (launches.foreign if pool and pool.covers_arguments else arguments)]
    with pool.in_use() if pool else contextlib.nullcontext():
        for name, allocate in prepared.allocators:
            arrays[name], pointers[name] = allocate()
    if pool is None:
        graph.arrays += [arrays[name] for name, _ in prepared.allocators]
    launches.executable.run(pointers, stream)
    return arrays


def length_hint(name: str, value: object) -> int:
    """Rounded up to a power of two, so that a call stays warm while its lengths grow. 0 is unknown."""
    length = 0 if value is None else check_integer(name, value, 0)
    if value is None or is_traced():  # a graph serves all lengths, so its op rounds them
        return length
    return length and 1 << (min(length, MAX_LENGTH) - 1).bit_length()


def hashable(option: object) -> object:
    return tuple(option) if isinstance(option, list) else option


def _place(device: int) -> str:
    return "the CPU" if device == CPU else f"GPU {device}"
