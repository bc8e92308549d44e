"""Calls on Paddle tensors that require a gradient. Only such a call imports this, and with it Paddle."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import paddle

from rtc_attn.jit.program import SCRATCH
from rtc_attn.runtime.gradients import Arrays, Backward, snapshot, why_no_gradient
from rtc_attn.runtime.operation import Operation


class _Call(paddle.autograd.PyLayer):  # type: ignore[misc]
    """`run` takes the inputs and gives the results. `differentiate` takes both, and the results' gradients."""

    @staticmethod
    def forward(ctx: Any, run: Any, differentiate: Any, *inputs: Any) -> Any:
        results = tuple(run(*inputs))
        # Saving the results themselves would make a cycle that is never collected.
        ctx.differentiate, ctx.kept = differentiate, [x.detach() for x in (*inputs, *results)]
        ctx.versions = [x.inplace_version for x in ctx.kept]
        return results

    @staticmethod
    def backward(ctx: Any, *d_results: Any) -> Any:
        if ctx.versions != [x.inplace_version for x in ctx.kept]:
            raise RuntimeError("an input or a result of attention was changed in place, and its gradient needs it")
        return tuple(ctx.differentiate(ctx.kept, d_results))


def _without_gradient(results: Iterable[Any], inputs: Sequence[Any], message: str) -> Sequence[Any]:
    """Marks tensors as computed from `inputs`, so that a gradient which reaches them raises."""

    def refuse(*_: Any) -> None:
        raise RuntimeError(message)

    aliases = [x.detach() for x in results]
    marked: Sequence[Any] = _Call.apply(lambda *_: aliases, refuse, *inputs) if aliases else ()
    return marked


def _first_derivatives(gradients: list[Any], inputs: Sequence[Any]) -> Sequence[Any]:
    if not paddle.is_grad_enabled():  # it is on in a backward pass only with create_graph
        return gradients
    return _without_gradient(gradients, inputs, "attention has no second derivative")


def record(
    wrap: Callable[[Arrays], Arrays],
    operation: Operation[Any],
    arrays: Arrays,
    options: dict[str, Any],
    runtime_scalar: int | None,
) -> Arrays:
    """`wrap` makes Paddle's tensors into arrays that an operation takes."""
    wanted = [name for name, x in arrays.items() if isinstance(x, paddle.Tensor) and not x.stop_gradient]
    inputs, gradient = [arrays[name] for name in wanted], operation.gradient

    def run(other: Operation[Any], given: Arrays, *call: Any) -> Arrays:
        with paddle.no_grad():
            results = other(wrap(given), *call)
        return {name: x for name, x in results.items() if given.get(name) is None and name != SCRATCH}

    if message := why_no_gradient(operation, arrays, options, wanted):
        made = run(operation, arrays, options, runtime_scalar)
        floats = {name: x for name, x in made.items() if x is not None and x.is_floating_point()}
        marked = _without_gradient(floats.values(), inputs, message)
        return wrap(arrays) | made | dict(zip(floats, marked, strict=True))

    assert gradient is not None
    options, names = gradient.forward_options(options), gradient.results

    others = {name: x if isinstance(x, paddle.Tensor) else snapshot(x) for name, x in arrays.items()}

    def differentiate(kept: Sequence[Any], d_results: Sequence[Any]) -> Sequence[Any]:
        known = others | dict(zip((*wanted, *names), kept, strict=True))
        gradients = gradient.backward(Backward(known, options, dict(zip(names, d_results, strict=True)), wanted, run))
        return _first_derivatives([gradients[name] for name in wanted], inputs)

    results = _Call.apply(lambda *_: map(run(operation, arrays, options).get, names), differentiate, *inputs)
    return wrap(arrays) | dict(zip(names, results, strict=True))


def through_torch(function: Callable[..., Sequence[Any]], tensors: Sequence[Any]) -> Sequence[Any]:
    """Calls a function of PyTorch tensors on Paddle's, with no copy, and differentiably."""
    import torch

    wanted = [x for x in tensors if not x.stop_gradient and paddle.is_grad_enabled()]
    leaves = [torch.from_dlpack(x.detach()).requires_grad_(any(x is other for other in wanted)) for x in tensors]

    def to_paddle(results: Sequence[Any]) -> list[Any]:
        return [paddle.from_dlpack(x.detach().contiguous()) for x in results]

    def differentiate(_: Any, d_results: Sequence[Any]) -> Sequence[Any]:
        inputs = [leaf for leaf in leaves if leaf.requires_grad]
        gradients = torch.autograd.grad(results, inputs, [torch.from_dlpack(x.detach()) for x in d_results])
        return _first_derivatives(to_paddle(gradients), wanted)

    with torch.enable_grad():
        results = function(*leaves)
    return _Call.apply(lambda *_: to_paddle(results), differentiate, *wanted) if wanted else to_paddle(results)
