"""The operations as PyTorch custom ops. Only torch.compile and torch.export come here, to trace an `Operation`.

All ops take a call in one form: a text with its constants, the tensors that it reads, those that it writes, and the
sizes that may be symbolic. Their fake implementation is the operation's own check, which knows the results' shapes.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, guard_scalar

from rtc_attn.core.arguments import Arguments
from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.views import View
from rtc_attn.jit.structs import RUNTIME_SCALAR
from rtc_attn.runtime.arrays import autocast_tensors, run_while_tracing, traced_view
from rtc_attn.runtime.gpu import gpu
from rtc_attn.runtime.gradients import why_no_gradient
from rtc_attn.runtime.inputs import LISTS, length_hint
from rtc_attn.runtime.torch_autograd import run_backward, save_call

if TYPE_CHECKING:
    from rtc_attn.runtime.operation import Operation

_USUAL_SIZE = 16
_LIBRARY = torch.library.Library("rtc_attn", "DEF")
_defined: set[str] = set()


def define(name: str, operation: Operation[Any]) -> None:
    """Register the op, unless that has been done. Calls that write have an overload, and so do those that need
    gradients, which spares inference autograd's dispatch."""
    if name in _defined:
        return
    returns = ", ".join(["Tensor"] * len(operation.results))
    overloads = {name: "Tensor[]", f"{name}.writing": "Tensor(a!)[]"}
    if operation.gradient:
        overloads[f"{name}.differentiable"] = "Tensor[]"
    for overload, written in overloads.items():
        _LIBRARY.define(f"{overload}(str call, Tensor[] read, {written} written, SymInt[] sizes) -> ({returns})")
        _LIBRARY.impl(overload, functools.partial(_run, operation), "CompositeExplicitAutograd")
        torch.library.register_fake(f"rtc_attn::{overload}", functools.partial(_fake, operation), lib=_LIBRARY)
    if operation.gradient:
        backward, save = functools.partial(_backward, operation), functools.partial(_save, operation)
        torch.library.register_autograd(f"rtc_attn::{name}.differentiable", backward, setup_context=save, lib=_LIBRARY)
    _defined.add(name)


def _call(operation: Operation[Any], *arguments: Any) -> dict[str, Any]:
    return operation(*arguments)


between_graphs: Callable[..., dict[str, Any]] = torch.compiler.disable(_call)


def trace(
    operation: Operation[Any],
    name: str,
    arrays: dict[str, Any],
    options: dict[str, Any],
    runtime_scalar: int | None = None,
) -> dict[str, Any]:
    """What torch.compile and torch.export see in place of `Operation.__call__`."""
    if runtime_scalar is not None:
        options = options | {RUNTIME_SCALAR: runtime_scalar}
    arrays = arrays | autocast_tensors({key: arrays.get(key) for key in operation.autocasts})
    tensors = {key: value for key, value in arrays.items() if isinstance(value, torch.Tensor)}
    wanted = [key for key, tensor in tensors.items() if tensor.requires_grad and torch.is_grad_enabled()]
    if not wanted and operation.gradient and torch.compiler.is_exporting() and torch.is_grad_enabled():
        wanted = list(tensors)[:1]  # an exported program is not traced again when its inputs come to need gradients
    if not wanted:
        return _call_op(operation, name, arrays, options)
    message = why_no_gradient(operation, arrays, options, wanted)
    if operation.gradient and not message:
        return _call_op(operation, name, arrays, operation.gradient.forward_options(options), is_differentiable=True)

    with torch.no_grad():
        results = _call_op(operation, name, arrays, options)
    inputs, written = [tensors[key] for key in wanted], operation.written_by(options)
    for key, x in list(results.items()):
        is_written = key.partition("[")[0] in written and key in tensors
        if isinstance(x, torch.Tensor) and x.is_floating_point() and (is_written or key not in tensors):
            marked = torch.ops.rtc_attn.without_gradient(x.detach(), inputs, message)
            results[key] = x.copy_(marked) if is_written else marked
    return results


def _call_op(
    operation: Operation[Any],
    name: str,
    arrays: dict[str, Any],
    options: dict[str, Any],
    is_differentiable: bool = False,
) -> dict[str, Any]:
    writes, size_names = operation.written_by(options), (*operation.sizes, *operation.length_hints, RUNTIME_SCALAR)
    devices = [value.device for value in arrays.values() if isinstance(value, torch.Tensor)]
    read: dict[str, Any] = {}
    written: dict[str, Any] = {}
    numbers = {}
    for key, value in arrays.items():
        if isinstance(value, (np.ndarray, *LISTS)):
            value = torch.as_tensor(value, device=devices[0] if devices else None)
        if isinstance(value, torch.Tensor):
            (written if key.partition("[")[0] in writes else read)[key] = value
        elif value is not None:
            numbers[key] = _constant(value)
    sizes = {key: value for key, value in options.items() if key in size_names and value is not None}
    constants = {key: _constant(value, operation.json_option) for key, value in options.items() if key not in sizes}
    call = _to_text([list(arrays), [*read, *written], list(sizes), numbers, constants])
    overloads = getattr(torch.ops.rtc_attn, name)
    run = overloads.differentiable if is_differentiable else overloads.writing if written else overloads.default
    results = run(call, list(read.values()), list(written.values()), list(sizes.values()))
    results = (results,) if len(operation.results) == 1 else results or ()
    return arrays | {key: result for key, result in zip(operation.results, results, strict=True) if result is not None}


def _constant(value: Any, json_option: Any = None) -> Any:
    """As JSON holds it. The graph then serves only this value."""
    if isinstance(value, tuple):
        return [_constant(item, json_option) for item in value]
    if json_option is not None and isinstance(value, json_option):
        return {key: _constant(item) for key, item in value.to_json().items()}
    if isinstance(value, Dtype):
        return value.name
    if isinstance(value, np.ndarray):  # as which torch.compile sees a NumPy scalar
        raise TypeError("a keyword is a NumPy number; in torch.compile it needs a Python number")
    return guard_scalar(value) if isinstance(value, (int, float)) else value


@run_while_tracing
def _to_text(call: list[Any]) -> str:
    return json.dumps(call, default=lambda dtype: np.dtype(dtype).name if isinstance(dtype, type) else str(dtype))


@functools.lru_cache(4096)
def _from_text(call: str, json_option: Any) -> tuple[dict[str, Any], list[str], list[str], dict[str, Any]]:
    def option(value: Any) -> Any:
        if isinstance(value, dict):
            return json_option.from_json(value)
        return tuple(map(option, value)) if isinstance(value, list) else value

    order, tensors, sizes, numbers, constants = json.loads(call)
    arrays = {key: numbers.get(key) for key in order if key in tensors or key in numbers}
    return arrays, tensors, sizes, {key: option(value) for key, value in constants.items()}


def _arguments(
    operation: Operation[Any], call: str, tensors: list[Any], sizes: list[int]
) -> tuple[dict[str, Any], dict[str, Any]]:
    arrays, tensor_names, size_names, options = _from_text(call, operation.json_option)
    return arrays | dict(zip(tensor_names, tensors, strict=True)), options | dict(zip(size_names, sizes, strict=True))


def _returned(operation: Operation[Any], results: dict[str, Any]) -> Any:
    values = tuple(map(results.get, operation.results))
    return values[0] if len(values) == 1 else values or None


def _run(operation: Operation[Any], call: str, read: list[Any], written: list[Any], sizes: list[int]) -> Any:
    arrays, options = _arguments(operation, call, read + written, sizes)
    for key in operation.length_hints:
        if options.get(key):
            options[key] = length_hint(key, options[key])
    given = [key for key in operation.results if key in arrays]  # an op must not return its arguments
    runtime_scalar = options.pop(RUNTIME_SCALAR, None)
    return _returned(operation, operation(arrays, options, runtime_scalar) | dict.fromkeys(given))


def _fake(operation: Operation[Any], call: str, read: list[Any], written: list[Any], sizes: list[int]) -> Any:
    for key, tensor in zip(_from_text(call, operation.json_option)[1][len(read) :], written, strict=True):
        _check_offset(key, tensor)
    arrays, options = _arguments(operation, call, read + written, sizes)
    first = next(value for value in arrays.values() if isinstance(value, torch.Tensor))
    options.pop(RUNTIME_SCALAR, None)

    def check() -> list[View]:
        given = {key: traced_view(key, x) if isinstance(x, torch.Tensor) else float(x) for key, x in arrays.items()}
        arguments = Arguments(given, gpu(first.device.index).chip if first.is_cuda else None)
        operation.check(arguments, **options)
        return arguments.results

    results = _assuming_usual_sizes(check, first)
    made = {v.name: first.new_empty(v.shape, dtype=getattr(torch, v.dtype.numpy.name)) for v in results}
    return _returned(operation, made)


def _assuming_usual_sizes(check: Callable[[], list[View]], fake: Any) -> list[View]:
    """A trace knows nothing of a size that depends on data, as that of `nonzero` does. What the check asks about such
    sizes is answered as if all were equal, and neither 0 nor huge. The graph asserts each answer when it runs."""
    asked = set()
    while True:
        try:
            return check()
        except GuardOnDataDependentSymNode as error:
            if (question := error.cond) in asked:
                raise
            asked.add(question)
            is_true = question.subs(dict.fromkeys(question.free_symbols, _USUAL_SIZE))
            torch._check(fake.fake_mode.shape_env.create_symboolnode(question if is_true else ~question))


def _save(operation: Operation[Any], ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    assert operation.gradient is not None
    call, read, _, sizes = inputs
    arrays, ctx.options = _arguments(operation, call, read, sizes)
    ctx.names, ctx.no_sizes = _from_text(call, operation.json_option)[1], None if sizes else []
    results = dict(zip(operation.results, output if isinstance(output, tuple) else [output], strict=True))
    save_call(ctx, operation.gradient, arrays | results, [key for key in ctx.names if arrays[key].requires_grad])


def _backward(operation: Operation[Any], ctx: Any, *d_results: Any) -> tuple[Any, ...]:
    def run(other: Operation[Any], arrays: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
        assert other.name is not None
        define(other.name, other)
        return trace(other, other.name, arrays, options)

    assert operation.gradient is not None
    gradients = run_backward(ctx, operation.gradient, ctx.options, d_results, run)
    return None, [gradients.get(key) for key in ctx.names], [], ctx.no_sizes


def _define_missing_gradient() -> None:
    """`without_gradient` copies a result, and its gradient is `no_gradient`, which raises only when the graph runs."""

    def fail(d_result: Any, message: str) -> Any:
        if d_result.count_nonzero():  # a compiled graph gets zeros for a result that the loss does not depend on
            raise RuntimeError(message)
        return d_result.new_zeros(())

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.shapes, ctx.message = [x.shape for x in inputs[1]], inputs[2]

    def backward(ctx: Any, d_result: Any) -> tuple[Any, ...]:
        failure = torch.ops.rtc_attn.no_gradient(d_result, ctx.message)
        return None, [failure.expand(shape) for shape in ctx.shapes], None

    _LIBRARY.define("without_gradient(Tensor result, Tensor[] inputs, str message) -> Tensor")
    _LIBRARY.define("no_gradient(Tensor d_result, str message) -> Tensor")
    _LIBRARY.impl("without_gradient", lambda result, *_: result.clone(), "CompositeExplicitAutograd")
    _LIBRARY.impl("no_gradient", fail, "CompositeExplicitAutograd")
    torch.library.register_fake("rtc_attn::without_gradient", lambda result, *_: torch.empty_like(result), lib=_LIBRARY)
    torch.library.register_fake("rtc_attn::no_gradient", lambda d_result, _: d_result.new_empty(()), lib=_LIBRARY)
    torch.library.register_autograd("rtc_attn::without_gradient", backward, setup_context=save, lib=_LIBRARY)


_define_missing_gradient()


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
