"""The path of every call. Checking and planning depend only on a call's signature (shapes, strides, dtypes,
devices and options), so they run once for each; a warm call reads pointers, allocates and launches."""

from __future__ import annotations

import contextlib
import numbers
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, Generic, TypeVar

import numpy as np

from rtc_attn.core.arguments import Adjacent, Arguments
from rtc_attn.core.env import is_switched_on
from rtc_attn.core.symbolic import Lazy, Replays, untraced
from rtc_attn.core.views import Address, View
from rtc_attn.jit.program import SCRATCH, Program
from rtc_attn.jit.structs import RUNTIME_SCALAR
from rtc_attn.runtime.arrays import (
    CPU,
    LIBRARIES,
    Allocate,
    ArrayInfo,
    Differentiating,
    Library,
    is_traced,
    run_while_tracing,
    view_of,
)
from rtc_attn.runtime.executable import Executable
from rtc_attn.runtime.gpu import Gpu, selected
from rtc_attn.runtime.gradients import Gradient
from rtc_attn.runtime.host import Host
from rtc_attn.runtime.inputs import (
    BOOL_LIST,
    FLOAT_LIST,
    INDEX_LIST,
    LISTS,
    ListType,
    Signature,
    adopt,
    home_of,
    split_sizes,
    with_sizes,
)
from rtc_attn.runtime.lifetime import memory_of_graph, using_foreign_arrays
from rtc_attn.runtime.overlap import Extents, check_overlap, disjoint_from_output, extents_of

P = TypeVar("P")
T = TypeVar("T")

MAX_SIGNATURES = 4096
MAX_RESIZED = 256  # kinds of call that keep their replays
OPERATIONS: dict[str, Operation[Any]] = {}  # those that have a name, and whose modules have been imported


@dataclass(slots=True)
class _Launches:
    """What running a call on a GPU takes."""

    gpu: Gpu
    executable: Executable
    foreign: dict[str, Library]  # the arguments that come from other libraries than the results do


@dataclass(slots=True)
class _Prepared(Generic[P]):
    problem: Callable[[], P]
    library: Library
    device: int
    allocators: list[tuple[str, Allocate]]  # of the results and the scratch
    item_types: list[tuple[str, list[type]]]  # of the options that are tuples, which the key does not show
    extents: list[Extents]  # of the pairs of arrays that must not overlap
    adjacent: list[Adjacent]
    written: list[tuple[Callable[[list[Any]], None], list[str]]]  # each library's `mark_written`, and its arrays
    launches: _Launches | None = None


@dataclass(frozen=True)
class Operation(Generic[P]):
    """All that the runtime knows of an operation. P is the type of its problem."""

    check: Callable[..., P]  # takes Arguments, then the options
    launch: Callable[[Program, P], None]
    reference: Callable[[Any], None]  # takes the problem with NumPy arrays in place of its views
    check_indices: Callable[[P, Host], None] | None = None  # what only the arrays' contents can show
    _: KW_ONLY
    bind: Callable[[P, int], P] | None = None  # checks a call's runtime scalar, and puts it into the problem
    # Whether the first axes of its arrays change from step to step. Its check and launch then get symbolic sizes.
    resizes: bool = False
    # By an array's name, another axis that does so if the array has four, as in a cache that grows by concatenation.
    grows: dict[str, int] = field(default_factory=dict)

    # The array in which a caller may supply a result's memory. It may be the first array itself, and no other input.
    output: str | None = None
    # The arrays that may come as Python lists. A name covers the members of a pair, which are named like "x[0]".
    index_lists: tuple[str, ...] = ()
    float_lists: tuple[str, ...] = ()
    bool_lists: tuple[str, ...] = ()

    gradient: Gradient | None = None
    backward_of: str | None = None  # the operation whose gradients this one computes
    autocasts: tuple[str, ...] = ()  # the arrays that mixed precision may convert to 16 bits

    # The rest is for its PyTorch custom op. With no name it has none, and torch.compile breaks the graph around it.
    name: str | None = None
    results: tuple[str, ...] = ()  # all that the check may allocate
    writes: tuple[str, ...] = ()  # the arrays that are written in place, besides `output`
    writes_if: dict[str, tuple[str, ...]] = field(default_factory=dict)  # more of them, by the option that asks for it
    sizes: tuple[str, ...] = ()  # the options that change with the batch, and must not cause a recompilation
    length_hints: tuple[str, ...] = ()  # more of them, which went through `length_hint`
    json_option: Any = None  # a class with `to_json` and `from_json`, if some option holds an instance of it

    _prepared: OrderedDict[Any, _Prepared[P]] = field(default_factory=OrderedDict, init=False)  # the oldest first
    _replays: OrderedDict[Any, Replays[_Prepared[P]]] = field(default_factory=OrderedDict, init=False)

    def __post_init__(self) -> None:
        if self.name:
            OPERATIONS.setdefault(self.name, self)

    def with_check(self, check: Callable[..., P], name: str | None = None, **changes: Any) -> Operation[P]:
        """Another operation, which comes to the same kind of problem from other arguments."""
        return replace(self, check=check, name=name, gradient=None, autocasts=(), **changes)

    def written_by(self, options: dict[str, Any]) -> tuple[str | None, ...]:
        """The arrays that a call writes in place, if they are given."""
        asked_for = [name for option, names in self.writes_if.items() if options.get(option) for name in names]
        return self.output, *self.writes, *asked_for

    def __call__(
        self, arrays: dict[str, Any], options: dict[str, Any], runtime_scalar: int | None = None
    ) -> dict[str, Any]:
        """Run on `arrays`, whose first decides the library and device. Adds the results to them and returns them.

        `runtime_scalar` changes from call to call, and so stays out of the signature as a pointer does.
        """
        if is_traced():
            from rtc_attn.runtime.torch_ops import between_graphs, trace

            if self.name is None:
                return between_graphs(self, arrays, options, runtime_scalar)
            return trace(self, _define_custom_op(self.name), arrays, options, runtime_scalar)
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
                library, array = adopt(name, array, signature, self._list_type(name))
                adopted[name] = array
                pointers[name], info = library.describe(name, array)
                signature[name] = (*info[:-1], info[-1] and not is_list)  # a write to a list's copy would be lost

        is_in_place = self.output in pointers and pointers[self.output] == next(iter(pointers.values()))
        try:
            token = _options_token(is_in_place, *options.values())
        except TypeError:
            if results := self._reroute(arrays, options, runtime_scalar, signature):
                return results
            self._prepare(signature, options, is_in_place)  # which refuses unhashable options by name
            raise
        key = (*signature, *signature.values(), token)
        if prepared := self._prepared.get(key):
            for name, types in prepared.item_types:
                if [*map(type, options[name])] != types:
                    prepared = None
        if prepared is None:
            if results := self._reroute(arrays, options, runtime_scalar, signature):
                return results
            prepared = self._resize(signature, options, is_in_place, token)
            _remember(self._prepared, key, prepared, MAX_SIGNATURES)

        get_problem, launches = prepared.problem, prepared.launches
        if runtime_scalar is not None and self.bind:
            get_problem, pointers[RUNTIME_SCALAR] = Lazy(self.bind(get_problem(), runtime_scalar)), runtime_scalar
        for pair in prepared.extents:
            if pair.least < pointers[pair.other] - pointers[pair.written] < pair.most:
                check_overlap(pair, pointers)
        for first, second, distances, error in prepared.adjacent:
            if pointers[second] - pointers[first] not in distances:
                raise ValueError(error)
        for mark_written, names in prepared.written:
            mark_written([*map(arrays.get, names)])
        if launches is None:
            return self._run_on_cpu(prepared, get_problem(), arrays, pointers)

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
                    self._launch(launches, get_problem, pointers, stream)
            else:
                self._launch(launches, get_problem, pointers, stream)
        finally:
            gpu.restore(previous)
        return arrays

    def _reroute(
        self, arrays: dict[str, Any], options: dict[str, Any], runtime_scalar: int | None, signature: Signature
    ) -> dict[str, Any] | None:
        """The results of a call that autocast or autograd has to see first. Both then call again."""
        if self.autocasts and (
            cast := home_of(signature)[0].autocast({name: arrays.get(name) for name in self.autocasts})
        ):
            return self(arrays | cast, options, runtime_scalar)
        for name, info in signature.items():
            if not isinstance(info, float) and isinstance(autograd := info[0], Differentiating):
                if autograd.library is not home_of(signature)[0]:
                    raise TypeError(
                        f"{name} requires a gradient, and the results are those of the library of "
                        f"{next(iter(signature))}, which could not carry it; it needs {name}.detach()"
                    )
                return autograd.record(self, arrays, options, runtime_scalar)
        return None

    def _list_type(self, name: str) -> ListType | None:
        argument = name.partition("[")[0]
        if argument in self.index_lists:
            return INDEX_LIST
        return FLOAT_LIST if argument in self.float_lists else BOOL_LIST if argument in self.bool_lists else None

    def _launch(self, launches: _Launches, problem: Callable[[], P], pointers: dict[str, int], stream: int) -> None:
        if self.check_indices and is_switched_on("RTC_ATTN_CHECK"):
            self.check_indices(problem(), Host(pointers, partial(launches.gpu.download, stream=stream)))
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

    def _resize(self, signature: Signature, options: dict[str, Any], is_in_place: bool, token: object) -> _Prepared[P]:
        """Prepares a new signature, by a replay if an earlier one differed only in sizes that may change."""
        if not self.resizes or home_of(signature)[1] == CPU:
            return self._prepare(signature, options, is_in_place)
        sizes, rest = split_sizes(signature, self.grows)
        key = (rest, token, *(tuple(types) for _, types in _item_types(options)))
        replays = self._replays.get(key) or _remember(self._replays, key, Replays(), MAX_RESIZED)
        return replays(lambda new: self._prepare(with_sizes(signature, self.grows, new), options, is_in_place), sizes)

    def _prepare(self, signature: Signature, options: dict[str, Any], is_in_place: bool) -> _Prepared[P]:
        library, device = home_of(signature)
        given = {name: info if isinstance(info, float) else view_of(name, info) for name, info in signature.items()}
        infos = {name: info for name, info in signature.items() if not isinstance(info, float)}
        _check_one_device(infos, device)
        gpu = library.gpu(device)
        arguments = Arguments(given, gpu.chip if gpu else None)
        if self.output and isinstance(output := given.get(self.output), View):
            if is_in_place:  # under the first array's name, so that launches can tell
                given[self.output] = output = replace(output, address=Address(next(iter(infos))))
            inputs = [view for view in given.values() if isinstance(view, View) and view is not output]
            arguments.disjoint += disjoint_from_output(output, inputs)
        problem = self.check(arguments, **options)
        allocators = [(v.name, untraced(library.allocator)(v.shape, v.dtype, device)) for v in arguments.results]
        extents = extents_of(arguments.disjoint)
        prepared = _Prepared(
            Lazy(problem),
            library,
            device,
            allocators,
            _item_types(options),
            extents,
            arguments.adjacent,
            _to_mark(infos, self.written_by(options)),
        )
        if gpu is None:
            return prepared

        program = Program(gpu.chip)
        self.launch(program, problem)
        with selected(gpu):
            executable = Executable.load(program, gpu)
        foreign = {name: info[0] for name, info in infos.items() if info[0] is not library}
        if program.scratch_bytes:
            allocators.append((SCRATCH, untraced(library.scratch_allocator)(program.scratch_bytes, device)))
        return replace(prepared, launches=_Launches(gpu, executable, foreign))


def _remember(table: OrderedDict[Any, T], key: object, value: T, most: int) -> T:
    if len(table) >= most:
        table.popitem(last=False)
    table[key] = value
    return value


def _to_mark(infos: dict[str, ArrayInfo], written: tuple[str | None, ...]) -> list[tuple[Any, list[str]]]:
    names: dict[Any, list[str]] = {}
    for name, (library, *_) in infos.items():
        if library.mark_written and name.partition("[")[0] in written:
            names.setdefault(library.mark_written, []).append(name)
    return list(names.items())


def _item_types(options: dict[str, Any]) -> list[tuple[str, list[type]]]:
    return [(name, [*map(type, value)]) for name, value in options.items() if isinstance(value, tuple)]


@run_while_tracing
def _define_custom_op(name: str) -> str:
    """It takes a name because Dynamo in PyTorch 2.11 hands such a function nothing but constants."""
    from rtc_attn.runtime.torch_ops import define

    define(name, OPERATIONS[name])
    return name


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


def _check_one_device(infos: dict[str, ArrayInfo], device: int) -> None:
    def place(index: int) -> str:
        return "the CPU" if index == CPU else f"GPU {index}"

    for name, info in infos.items():
        if info[1] != device:
            raise ValueError(
                f"{name} is on {place(info[1])} and {next(iter(infos))} is on {place(device)}; "
                "all arrays need to be on one device"
            )
