"""The operations as PyTorch custom ops. Only torch.compile comes here, when it traces an `Operation`.

All ops take a call in one form: a text with its constants, the tensors that it reads, those that it writes, and the
sizes that may be symbolic. Their fake implementation is the operation's own check, which knows the results' shapes.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from rtc_attn.core.arguments import Arguments
from rtc_attn.core.dtypes import Dtype
from rtc_attn.ops.attention.api import ATTENTION, PAGED_ATTENTION
from rtc_attn.ops.attention.variant_code import VariantCode
from rtc_attn.ops.block_attention.api import BLOCK_ATTENTION
from rtc_attn.ops.kv_cache.append import APPEND_KV
from rtc_attn.ops.kv_cache.copy import COPY_KV
from rtc_attn.ops.kv_cache.gather import GATHER_KV
from rtc_attn.ops.kv_cache.slots import CACHE_SLOTS
from rtc_attn.ops.merge_states import MERGE_STATES
from rtc_attn.ops.mla.api import MLA_ATTENTION, SPARSE_MLA_ATTENTION
from rtc_attn.ops.mla.append import APPEND_MLA_KV
from rtc_attn.ops.mla_prolog.api import MLA_PROLOG
from rtc_attn.ops.plan_decode import PLAN_DECODE
from rtc_attn.ops.quantize import DEQUANTIZE, QUANTIZE
from rtc_attn.ops.rope import APPLY_ROPE
from rtc_attn.runtime.arrays import refuse_gradient, traced_view
from rtc_attn.runtime.gpu import gpu
from rtc_attn.runtime.inputs import LISTS
from rtc_attn.runtime.operation import Operation, length_hint

__all__: list[str] = []


class _Op(NamedTuple):
    operation: Operation[Any]
    results: tuple[str, ...]  # all that it can return
    writes: tuple[str, ...] = ()  # besides "out", and the scales with `dynamic_scales`


_STATE, _CACHES, _SCALES = ("out", "lse"), ("k_cache", "v_cache"), ("k_scale", "v_scale")
_OPS = {
    "append_kv": _Op(APPEND_KV, (), _CACHES),
    "append_mla_kv": _Op(APPEND_MLA_KV, (), ("kv_cache",)),
    "apply_rope": _Op(APPLY_ROPE, ("out",)),
    "attention": _Op(ATTENTION, _STATE),
    "block_attention": _Op(BLOCK_ATTENTION, _STATE, _CACHES),
    "cache_slots": _Op(CACHE_SLOTS, ("slots",)),
    "copy_kv": _Op(COPY_KV, (), _CACHES + _SCALES),
    "dequantize": _Op(DEQUANTIZE, ("out",)),
    "gather_kv": _Op(GATHER_KV, ("k", "v")),
    "merge_states": _Op(MERGE_STATES, _STATE),
    "mla_attention": _Op(MLA_ATTENTION, _STATE),
    "mla_prolog": _Op(MLA_PROLOG, ("query", "query_rope", "q_scale", "cq", "cq_scale"), ("kv_cache",)),
    "paged_attention": _Op(PAGED_ATTENTION, _STATE),
    "plan_decode": _Op(PLAN_DECODE, ("out",)),
    "quantize": _Op(QUANTIZE, ("out", "scale")),
    "sparse_mla_attention": _Op(SPARSE_MLA_ATTENTION, _STATE),
}
_NAMES = {op.operation.check: name for name, op in _OPS.items()}
_HINTS = ("longest_q", "longest_k")
_SIZES = (*_HINTS, "num_tokens")  # the options that change with the batch, and must not cause a recompilation


def trace(
    operation: Operation[Any], arrays: dict[str, Any], options: dict[str, Any], late: int | None
) -> dict[str, Any]:
    """What torch.compile sees in place of `Operation.__call__`."""
    name = _NAMES.get(operation.check)
    if name is None:
        return _outside_the_graph(operation, arrays, options, late)
    op = _OPS[name]
    writes = ("out", *op.writes, *(_SCALES if options.get("dynamic_scales") else ()))
    devices = [value.device for value in arrays.values() if isinstance(value, torch.Tensor)]
    read: dict[str, Any] = {}
    written: dict[str, Any] = {}
    numbers = {}
    for key, value in arrays.items():
        if isinstance(value, (np.ndarray, *LISTS)):
            value = torch.as_tensor(value, device=devices[0] if devices else None)
        if isinstance(value, torch.Tensor):
            refuse_gradient(key, value)
            (written if key.partition("[")[0] in writes else read)[key] = value
        elif value is not None:
            numbers[key] = _constant(value)
    sizes = {key: value for key, value in options.items() if key in _SIZES and value is not None}
    constants = {key: _constant(value) for key, value in options.items() if key not in sizes}
    call = _encode([list(arrays), [*read, *written], list(sizes), numbers, constants])
    overloads = getattr(torch.ops.rtc_attn, name)
    run = overloads.writing if written else overloads.default
    results = run(call, list(read.values()), list(written.values()), list(sizes.values()))
    results = (results,) if len(op.results) == 1 else results or ()
    return arrays | {key: result for key, result in zip(op.results, results, strict=True) if result is not None}


def _constant(value: Any) -> Any:
    """As JSON holds it. The graph then serves only this value."""
    if isinstance(value, tuple):
        return [_constant(item) for item in value]
    if isinstance(value, VariantCode):
        return {key: _constant(item) for key, item in value.to_json().items()}
    if isinstance(value, Dtype):
        return value.name
    if isinstance(value, np.ndarray):  # as which torch.compile sees a NumPy scalar
        raise TypeError("a keyword is a NumPy number; in torch.compile it needs a Python number")
    return guard_scalar(value) if isinstance(value, (int, float)) else value


def _to_text(call: list[Any]) -> str:
    return json.dumps(call, default=lambda dtype: np.dtype(dtype).name if isinstance(dtype, type) else str(dtype))


_encode = torch.compiler.assume_constant_result(_to_text)
_outside_the_graph: Callable[..., dict[str, Any]] = torch.compiler.disable(Operation.__call__)


@functools.lru_cache(4096)
def _decode(call: str) -> tuple[dict[str, Any], list[str], list[str], dict[str, Any]]:
    def option(value: Any) -> Any:
        if isinstance(value, dict):
            return VariantCode.from_json(value)
        return tuple(map(option, value)) if isinstance(value, list) else value

    order, tensors, sizes, numbers, constants = json.loads(call)
    arrays = {key: numbers.get(key) for key in order if key in tensors or key in numbers}
    return arrays, tensors, sizes, {key: option(value) for key, value in constants.items()}


def _arguments(call: str, tensors: list[Any], sizes: list[int]) -> tuple[dict[str, Any], dict[str, Any]]:
    arrays, tensor_names, size_names, options = _decode(call)
    return arrays | dict(zip(tensor_names, tensors, strict=True)), options | dict(zip(size_names, sizes, strict=True))


def _returned(op: _Op, results: dict[str, Any]) -> Any:
    values = tuple(map(results.get, op.results))
    return values[0] if len(values) == 1 else values or None


def _run(op: _Op, call: str, read: list[Any], written: list[Any], sizes: list[int]) -> Any:
    arrays, options = _arguments(call, read + written, sizes)
    for key in _HINTS:
        if options.get(key):
            options[key] = length_hint(key, options[key])
    given = [key for key in op.results if key in arrays]  # an op must not return its arguments
    return _returned(op, op.operation(arrays, options) | dict.fromkeys(given))


def _fake(op: _Op, call: str, read: list[Any], written: list[Any], sizes: list[int]) -> Any:
    for key, tensor in zip(_decode(call)[1][len(read) :], written, strict=True):
        _check_offset(key, tensor)
    arrays, options = _arguments(call, read + written, sizes)
    first = next(value for value in arrays.values() if isinstance(value, torch.Tensor))
    given = {key: traced_view(key, x) if isinstance(x, torch.Tensor) else float(x) for key, x in arrays.items()}
    arguments = Arguments(given, gpu(first.device.index).chip if first.is_cuda else None)
    op.operation.check(arguments, **options)
    made = {v.name: first.new_empty(v.shape, dtype=getattr(torch, v.dtype.numpy.name)) for v in arguments.results}
    return _returned(op, made)


def _check_offset(name: str, written: Any) -> None:
    """Inductor can send a custom op's write to the wrong place, if it is to a view that starts inside its storage."""
    offset = written.storage_offset()
    if torch.__version__ < "2.13" and offset != 0:
        raise ValueError(
            f"{name} is written, and is a view that starts at an offset; in torch.compile it needs to be a tensor of "
            "its own, or PyTorch 2.13"
        )
    if isinstance(offset, torch.SymInt):  # which is taken for 0, unless all its symbols become constants
        for symbol in offset.node.expr.free_symbols:
            offset.node.shape_env.evaluate_expr(symbol)


def _register(name: str, op: _Op) -> None:
    returns = ", ".join(["Tensor"] * len(op.results))
    for overload, written in ((name, "Tensor[]"), (f"{name}.writing", "Tensor(a!)[]")):
        _LIBRARY.define(f"{overload}(str call, Tensor[] read, {written} written, SymInt[] sizes) -> ({returns})")
        _LIBRARY.impl(overload, functools.partial(_run, op), "CompositeExplicitAutograd")
        torch.library.register_fake(f"rtc_attn::{overload}", functools.partial(_fake, op), lib=_LIBRARY)


_LIBRARY = torch.library.Library("rtc_attn", "DEF")
for _name, _op in _OPS.items():
    _register(_name, _op)
