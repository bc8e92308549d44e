"""What an operation tells a library's autograd. A call with no gradient still runs, and raises in `backward`."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from rtc_attn.core.arguments import check_flag

if TYPE_CHECKING:
    from rtc_attn.runtime.operation import Operation

Arrays = dict[str, Any]


@dataclass(frozen=True)
class Backward:
    """A call whose gradients are asked for."""

    arrays: Arrays  # its arguments and results
    options: dict[str, Any]
    d_results: Arrays  # each but the first is None if the loss does not depend on that result
    wanted: Collection[str]  # the arguments that need a gradient
    run: Callable[[Operation[Any], Arrays, dict[str, Any]], Arrays]  # calls an operation, or adds it to a trace


@dataclass(frozen=True)
class Gradient:
    backward: Callable[[Backward], Arrays]  # gives the gradient of each argument that is wanted
    # Takes the arrays, the options and the wanted arguments. Says why the call has no gradient, as in "with a mask".
    obstacle: Callable[[Arrays, dict[str, Any], Collection[str]], str | None]
    results: tuple[str, ...]
    asks_for: str | None = None  # a flag among the options, which the forward pass must be run with
    keeps_arguments: bool = True  # False if `backward` reads neither the wanted arguments nor the results

    def forward_options(self, options: dict[str, Any]) -> dict[str, Any]:
        if self.asks_for is None or check_flag(self.asks_for, options[self.asks_for]):
            return options
        return options | {self.asks_for: True}


def snapshot(value: Any) -> Any:
    """A copy of an argument on the host whose changes no autograd would notice, such as a list of lengths."""
    return copy.deepcopy(value) if isinstance(value, list | tuple | np.ndarray) else value


def why_no_gradient(
    operation: Operation[Any], arrays: Arrays, options: dict[str, Any], wanted: list[str]
) -> str | None:
    """The message for `backward`, or None if the call has its gradients."""
    if operation.gradient is None:
        obstacle: str | None = ""
    elif operation.output and arrays.get(operation.output) is not None:
        obstacle = f"with {operation.output}="
    else:
        obstacle = operation.gradient.obstacle(arrays, options, wanted)
    if obstacle is None:
        return None
    if operation.backward_of:
        return f"{operation.backward_of} has no second derivative"
    name = operation.name or _public_call()
    return f"{name} has no gradient{obstacle and ' '}{obstacle}; its argument {wanted[0]} requires one"


def _public_call() -> str:
    """The name of the function through which the caller has entered the package."""
    frame, name = inspect.currentframe(), ""
    while frame and frame.f_globals.get("__name__", "").startswith("rtc_attn."):
        if frame.f_code.co_name in frame.f_globals:  # and so no decorator's wrapper
            name = frame.f_code.co_name
        frame = frame.f_back
    return name
