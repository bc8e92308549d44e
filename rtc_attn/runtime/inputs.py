"""From what a caller passes to an array of a known library: DLPack producers, Python lists, and where each lies."""

from __future__ import annotations

from typing import Any

import numpy as np

from rtc_attn.runtime.arrays import CPU, LIBRARIES, ArrayInfo, Library, borrow, find_library, is_traced, view_of
from rtc_attn.runtime.gpu import selected
from rtc_attn.runtime.host import Host

Signature = dict[str, ArrayInfo | float]  # of the arguments that were given
LISTS = (list, tuple, range)

# The arguments that may be Python lists, with the kinds of NumPy dtype that they may hold and the one they become.
_LENGTH_LISTS = ("seq_lens", "seq_lens_q", "seq_lens_k", "cu_seqlens_q", "cu_seqlens_k", "kv_starts")
_INDEX_LISTS = (
    *(*_LENGTH_LISTS, "block_table", "slots", "positions", "starts", "cu_seqlens", "indices", "topk_lens"),
    *("seqused_q", "seqused_k", "cu_seqlens_k_new", "page_table", "rotary_seqlens"),  # FlashAttention's names
    *("cache_seqlens", "cache_batch_idx", "cache_leftpad"),
    *("seqlens_k", "topk_length", "extra_indices_in_kvcache", "extra_topk_length"),  # FlashMLA's
    *("cu_seqlens_qo", "cu_seqlens_kv"),
    *("cache_index", "actual_seq_len"),  # torch_npu's
    *("sources", "destinations", "seq_lens_encoder", "seq_lens_decoder", "block_tables"),  # copy_kv's, and Paddle's
)
_FLOAT_LISTS = ("q_scale", "k_scale", "v_scale", "out_scale", "scale", "alibi_slopes", "sinks", "attn_sink", "bias")
_LIST_TYPES: dict[str, tuple[str, type]] = {
    **dict.fromkeys(_INDEX_LISTS, ("iu", np.int64)),
    **dict.fromkeys(_FLOAT_LISTS, ("iuf", np.float32)),
    **dict.fromkeys(("mask", "tree_mask"), ("b", np.bool_)),
}


def array_info(name: str, value: Any) -> ArrayInfo:
    library, array = _alone(name, value)
    return library.describe(name, array)[1]


def capture_id_of(array: Any) -> int | None:
    """The number of the graph, if any, that is capturing the stream which a call on this array would run on."""
    if is_traced():
        return None
    library, device = array_info("array", array)[:2]
    gpu = library.gpu(device)
    return gpu.capture_id(library.stream(device)) if gpu else None


def read_on_host(name: str, value: Any, waits: bool = True) -> Any:
    """A NumPy copy of an argument. For one on a GPU that takes a wait, or without `waits` gives None."""
    library, array = _alone(name, value)
    pointer, facts = library.describe(name, array)
    home, device, view = library.for_results(facts[1]), facts[1], view_of(name, facts)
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


def _alone(name: str, value: Any) -> tuple[Library, Any]:
    return (LIBRARIES[type(value)], value) if type(value) in LIBRARIES else adopt(name, value, {})


def home_of(signature: Signature) -> tuple[Library, int]:
    """The library and device of a call's results: those of its first array."""
    for facts in signature.values():
        if not isinstance(facts, float):
            return facts[0].for_results(facts[1]), facts[1]
    return LIBRARIES[np.ndarray], CPU


def adopt(name: str, value: Any, signature: Signature) -> tuple[Library, Any]:
    """An argument of a type not met before, a DLPack producer or a list, as an array of a known library."""
    if library := find_library(name, value):
        return library, value
    library, device = home_of(signature)
    if hasattr(value, "__dlpack__"):
        borrowed = borrow(name, value, None if device == CPU else library)
        return LIBRARIES[type(borrowed)], borrowed
    argument = name.partition("[")[0]  # a member of a pair is named like "k_scale[0]"
    if argument not in _LIST_TYPES or not isinstance(value, LISTS):
        raise TypeError(f"{name} is a {type(value).__name__}; it needs a NumPy, CuPy, PyTorch or DLPack array")

    kinds, dtype = _LIST_TYPES[argument]
    try:
        values = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} is a list that is not a rectangle of numbers ({error})") from None
    if values.size and values.dtype.kind not in kinds:
        raise TypeError(f"{name} is a list of {values.dtype}; it needs {np.dtype(dtype)}")
    gpu = library.gpu(device)
    if gpu and gpu.capture_id(library.stream(device)) is not None:
        raise TypeError(f"{name} is a Python list, which a graph cannot capture; it needs a device array")
    array = library.upload(values.astype(dtype), device)
    return library, array


def lists_last(arrays: dict[str, Any]) -> dict[str, Any]:
    """Reorders them, so that an array picks the device if there is one."""
    for name in list(arrays):
        if isinstance(arrays[name], LISTS):
            arrays[name] = arrays.pop(name)
    return arrays
