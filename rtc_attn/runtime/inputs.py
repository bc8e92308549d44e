"""From what a caller passes to what an operation takes: DLPack producers and lists as arrays, and options."""

from typing import Any, NamedTuple

import numpy as np

from rtc_attn.core.arguments import check_integer
from rtc_attn.core.limits import MAX_LENGTH
from rtc_attn.core.symbolic import Sizes
from rtc_attn.runtime.arrays import CPU, LIBRARIES, ArrayInfo, Library, borrow, find_library, is_traced, view_of
from rtc_attn.runtime.gpu import selected
from rtc_attn.runtime.host import Host

Signature = dict[str, ArrayInfo | float]  # of the arguments that were given
LISTS = (list, tuple, range)


class ListType(NamedTuple):
    """What a Python list may hold in place of an array, and what it becomes."""

    kinds: str  # of NumPy's dtypes
    dtype: type


INDEX_LIST, FLOAT_LIST, BOOL_LIST = ListType("iu", np.int64), ListType("iuf", np.float32), ListType("b", np.bool_)


def array_info(name: str, value: Any) -> ArrayInfo:
    library, array = _alone(name, value)
    return library, *library.describe(name, array)[1][1:]  # whether it requires a gradient or not


def capture_id_of(array: Any) -> int | None:
    """The number of the graph, if any, that is capturing the stream which a call on this array would run on."""
    if is_traced():
        return None
    library, device = array_info("array", array)[:2]
    gpu = library.gpu(device)
    return gpu.capture_id(library.stream(device)) if gpu else None


def read_on_host(name: str, value: Any, waits: bool = True, list_type: ListType | None = None) -> Any:
    """A NumPy copy of an argument. For one on a GPU that takes a wait, or without `waits` gives None."""
    library, array = _alone(name, value, list_type)
    pointer, info = library.describe(name, array)
    info = library, *info[1:]
    home, device, view = library.for_results(info[1]), info[1], view_of(name, info)
    gpu = home.gpu(device)
    if gpu is None:
        return Host({name: pointer}, None).array(view).copy()
    if not waits:
        return None
    with selected(gpu):
        stream = home.stream(device)
        if gpu.capture_id(stream) is not None:
            raise RuntimeError(f"{name} is on the GPU and has to be read on the host, which a graph cannot capture")
        return Host({name: pointer}, lambda at, size: gpu.download(at, size, stream)).array(view)


def _alone(name: str, value: Any, list_type: ListType | None = None) -> tuple[Library, Any]:
    return (LIBRARIES[type(value)], value) if type(value) in LIBRARIES else adopt(name, value, {}, list_type)


def home_of(signature: Signature) -> tuple[Library, int]:
    """The library and device of a call's results: those of its first array."""
    for info in signature.values():
        if not isinstance(info, float):
            return info[0].for_results(info[1]), info[1]
    return LIBRARIES[np.ndarray], CPU


def adopt(name: str, value: Any, signature: Signature, list_type: ListType | None) -> tuple[Library, Any]:
    """An argument of a type not met before, a DLPack producer or a list, as an array of a known library."""
    if library := find_library(name, value):
        return library, value
    library, device = home_of(signature)
    if hasattr(value, "__dlpack__"):
        borrowed = borrow(name, value, None if device == CPU else library)
        return LIBRARIES[type(borrowed)], borrowed
    if list_type is None or not isinstance(value, LISTS):
        raise TypeError(f"{name} is a {type(value).__name__}; it needs a NumPy, CuPy, PyTorch or DLPack array")

    kinds, dtype = list_type
    try:
        values = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{name} is a list that is not a rectangle of numbers ({error})") from None
    if values.size and values.dtype.kind not in kinds:
        raise TypeError(f"{name} is a list of {values.dtype}; it needs {np.dtype(dtype)}")
    gpu = library.gpu(device)
    if gpu and gpu.capture_id(library.stream(device)) is not None:
        raise TypeError(f"{name} is a Python list, which a graph cannot capture; it needs a device array")
    return library, library.upload(values.astype(dtype), device)


def split_sizes(signature: Signature, grows: dict[str, int]) -> tuple[Sizes, tuple[Any, ...]]:
    """The sizes that change from step to step, and all else that the signature holds.

    They are the size of each array's first axis. An array that `grows` adds that of another axis, and its strides.
    """
    sizes, rest = [], list[Any](signature)
    for name, info in signature.items():
        if isinstance(info, float) or not info[3]:
            rest.append(info)
            continue
        library, device, dtype, (size, *shape), strides, misalignment, writable = info
        sizes.append(size)
        if name in grows and strides and len(strides) == 4:
            sizes += shape.pop(grows[name] - 1), *strides[:3]
            strides = strides[3:]
        rest += library, device, dtype, *shape, strides, misalignment, writable
    return tuple(sizes), tuple(rest)


def with_sizes(signature: Signature, grows: dict[str, int], sizes: Sizes) -> Signature:
    """The inverse of `split_sizes`."""
    given, resized = iter(sizes), dict(signature)
    for name, info in signature.items():
        if not isinstance(info, float) and info[3]:
            shape, strides = [next(given), *info[3][1:]], info[4]
            if name in grows and strides and len(strides) == 4:
                shape[grows[name]], strides = next(given), (next(given), next(given), next(given), strides[3])
            resized[name] = (*info[:3], tuple(shape), strides, *info[5:])
    return resized


def lists_last(arrays: dict[str, Any]) -> dict[str, Any]:
    """Reorders them, so that an array picks the device if there is one."""
    for name in list(arrays):
        if isinstance(arrays[name], LISTS):
            arrays[name] = arrays.pop(name)
    return arrays


def length_hint(name: str, value: object) -> int:
    """From 8 on it is rounded up to a power of two, so that a call stays warm while its lengths grow. 0 is unknown."""
    length = 0 if value is None else check_integer(name, value, 0)
    if value is None or is_traced():  # a graph serves all lengths, so its op rounds them
        return length
    return length if length <= 8 else 1 << (min(length, MAX_LENGTH) - 1).bit_length()


def hashable(option: object) -> object:
    return tuple(option) if isinstance(option, list) else option
