"""Gradients for the calls of other libraries whose problem is plain attention.

The backward pass runs the call's own check again, so it has the same conventions. A second run, with the gradients in
place of the inputs, shows where dq, dk and dv lie in those, as in a packed qkv.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from rtc_attn.core.arguments import Arguments
from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.views import Address, View
from rtc_attn.ops.attention.backward.api import is_deterministic
from rtc_attn.ops.attention.backward.checks import check_backward_indices, without_results
from rtc_attn.ops.attention.backward.launch import launch_backward
from rtc_attn.ops.attention.backward.problem import AttentionBackward
from rtc_attn.ops.attention.backward.reference import reference_backward
from rtc_attn.ops.attention.problem import Attention
from rtc_attn.runtime.gradients import Arrays, Backward, Gradient
from rtc_attn.runtime.operation import Operation

P = TypeVar("P")

_INPUTS = ("q", "k", "v", "qkv", "kv")  # of the operations that have a custom op


def with_gradient(
    forward: Operation[P], attention_of: Callable[[P], Any] = lambda problem: problem, name: str | None = None
) -> Operation[P]:
    """For an operation with the results "out" and "lse", and the option `return_lse`. `name` is its custom op's."""
    backward = Operation(
        partial(_check, lambda args, **options: attention_of(forward.check(args, **options))),
        launch_backward,
        reference_backward,
        check_backward_indices,
        index_lists=forward.index_lists,
        float_lists=forward.float_lists,
        backward_of="attention",
        name=name and f"{name}_backward",
        results=tuple(f"d_{array}" for array in _INPUTS),
        length_hints=forward.length_hints,
    )
    gradient = Gradient(partial(_backward, backward), _obstacle, ("out", "lse"), "return_lse")
    return replace(forward, gradient=gradient, name=name)


def _check(
    check: Callable[..., Attention[View]], args: Arguments, *, deterministic: bool, **options: Any
) -> AttentionBackward[View]:
    forward = check(without_results(args), **options)
    names = dict.fromkeys(x.values.address.array for x in (forward.q, forward.k, forward.v))
    inputs = {name: args.array(name, list(Dtype)) for name in names}
    gradients = {name: args.result(f"d_{name}", view.dtype, view.shape) for name, view in inputs.items()}
    of_gradients = check(Arguments(without_results(args).given | gradients, args.chip), **options)
    dq, dk, dv = (x.values for x in (of_gradients.q, of_gradients.k, of_gradients.v))

    def in_array(name: str, result: View | None) -> View:
        """A result's view, in a dense array of the same shape."""
        assert result is not None
        misalignment = args.array(name, [result.dtype]).misalignment
        return replace(result, name=name, address=Address(name, result.address.offset), misalignment=misalignment)

    is_covered = dq.size + dk.size + dv.size == sum(view.size for view in gradients.values())
    return AttentionBackward(
        forward=replace(forward, out=in_array("out", forward.out), lse=in_array("lse", forward.lse)),
        d_out=in_array("d_out", forward.out),
        d_lse=in_array("d_lse", forward.lse) if "d_lse" in args.given else None,
        dq=dq,
        dk=dk,
        dv=dv,
        deterministic=deterministic,
        cleared=() if is_covered else tuple(gradients.values()),
    )


def _obstacle(arrays: Arrays, options: dict[str, Any], wanted: Collection[str]) -> str | None:
    if any(arrays.get(name) is not None for name in ("qv", "q_v_")):
        return "with qv"
    if "alibi_slopes" in wanted:
        return "with respect to alibi_slopes"
    first = next(iter(arrays.values()))
    return "with 8-bit inputs" if "float8" in str(getattr(first, "dtype", "")) else None


def _backward(operation: Operation[Any], call: Backward) -> Arrays:
    results = {name: call.arrays[name] for name in call.d_results} | {f"d_{n}": x for n, x in call.d_results.items()}
    dense = {name: None if x is None else x.contiguous() for name, x in results.items()}
    options = call.options | {
        "deterministic": bool(is_deterministic(dense["out"], call.options.get("deterministic") or None))
    }
    gradients = call.run(operation, call.arrays | dense, options)
    return {name: gradients.get(f"d_{name}") for name in call.wanted}
