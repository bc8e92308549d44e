"""Eager calls on PyTorch tensors that require a gradient. No other call comes here."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from rtc_attn.jit.program import SCRATCH
from rtc_attn.runtime.gradients import Arrays, Backward, Gradient, snapshot, why_no_gradient

if TYPE_CHECKING:
    from rtc_attn.runtime.operation import Operation


def record(operation: Operation[Any], arrays: Arrays, options: dict[str, Any], runtime_scalar: int | None) -> Arrays:
    tensors = {name: x for name, x in arrays.items() if isinstance(x, torch.Tensor)}
    wanted = [name for name, tensor in tensors.items() if tensor.requires_grad]
    if message := why_no_gradient(operation, arrays, options, wanted):
        with torch.no_grad():
            results = operation(dict(arrays), options, runtime_scalar)
        results.pop(SCRATCH, None)
        for name in tensors:
            if name.partition("[")[0] in operation.written_by(options) and name != operation.output:
                _mark_cache(tensors[name], message)
        made = [name for name, x in results.items() if x is not arrays.get(name) or name == operation.output]
        return results | {name: without_gradient(results[name], tensors.values(), message) for name in made}

    assert operation.gradient is not None
    others = {name: None if name in tensors else x for name, x in arrays.items()}
    call = operation, others, list(tensors), operation.gradient.forward_options(options)
    return arrays | dict(zip(operation.gradient.results, _Differentiable.apply(call, *tensors.values()), strict=True))


def without_gradient(result: Any, inputs: Iterable[Any], message: str) -> Any:
    """Marks a tensor as computed from `inputs`, so that a gradient which reaches it raises."""
    needing = [_with_history(x) for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
    if not (needing and torch.is_grad_enabled() and isinstance(result, torch.Tensor) and result.is_floating_point()):
        return result
    try:
        return _NoGradient.apply(result, message, *needing)
    except RuntimeError:  # PyTorch adds no history to a leaf, an inference tensor or a view from `unbind` or `split`
        if result._base is not None:
            without_gradient(result._base, needing, message)
        return _NoGradient.apply(result.detach(), message, *needing)


def _with_history(tensor: Any) -> Any:
    """PyTorch refuses to work out the history of some views once their base has been marked, so that stands in."""
    try:
        tensor.grad_fn  # noqa: B018
    except RuntimeError:
        return tensor._base
    return tensor


def _mark_cache(cache: Any, message: str) -> None:
    """It outlives the step, so its history starts at a stand-in, and keeps none of the step's activations alive."""
    if not cache.requires_grad:
        without_gradient(cache, [torch.zeros((), requires_grad=True)], message)


def save_call(ctx: Any, gradient: Gradient, arrays: Arrays, wanted: list[str]) -> None:
    """`arrays` has the results too."""
    dropped = () if gradient.keeps_arguments else (*wanted, *gradient.results)
    tensors = {name: x for name, x in arrays.items() if isinstance(x, torch.Tensor) and name not in dropped}
    ctx.save_for_backward(*(x.clone() if x.is_inference() else x for x in tensors.values()))  # as a cached mask may be
    ctx.set_materialize_grads(False)
    ctx.saved_names, ctx.wanted = list(tensors), wanted
    ctx.others = {name: None if isinstance(x, torch.Tensor) else snapshot(x) for name, x in arrays.items()}


def run_backward(ctx: Any, gradient: Gradient, options: dict[str, Any], d_results: Any, run: Any) -> Arrays:
    if all(d_result is None for d_result in d_results):
        return {}
    arrays = ctx.others | dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
    by_name, first = dict(zip(gradient.results, d_results, strict=True)), gradient.results[0]
    if by_name[first] is None:
        by_name[first] = torch.zeros_like(arrays[first])
    return gradient.backward(Backward(arrays, options, by_name, ctx.wanted, run))


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: Any) -> tuple[Any, ...]:
        operation, others, ctx.names, ctx.options = call
        arrays, ctx.gradient = others | dict(zip(ctx.names, tensors, strict=True)), operation.gradient
        wanted = [name for name in ctx.names if arrays[name].requires_grad]
        results = operation(arrays, ctx.options)
        results.pop(SCRATCH, None)
        save_call(ctx, ctx.gradient, results, wanted)
        return tuple(results[name] for name in ctx.gradient.results)

    @staticmethod
    def backward(ctx: Any, *d_results: Any) -> tuple[Any, ...]:
        gradients = run_backward(ctx, ctx.gradient, ctx.options, d_results, lambda operation, *call: operation(*call))
        return None, *map(gradients.get, ctx.names)


class _NoGradient(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, result: Any, message: str, *inputs: Any) -> Any:
        ctx.message = message
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, d_result: Any) -> None:
        raise RuntimeError(ctx.message)
