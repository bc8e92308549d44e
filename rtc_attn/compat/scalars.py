"""Scalar arguments that come as arrays or NumPy scalars, which upstream's bindings convert without being asked.

They become Python values before they reach an operation, which keeps a prepared call for each value of its options and
would know a tensor only by its identity. Reading one that is on a GPU waits, as it does upstream.
"""

from typing import Any

import numpy as np

from rtc_attn.compat.paddle_tensors import requires_gradient, wrap_tensor
from rtc_attn.core.arguments import check_flag, check_integer
from rtc_attn.runtime.arrays import LIBRARIES, is_traced
from rtc_attn.runtime.inputs import read_on_host

_PYTHON_TYPES = frozenset((type(None), bool, int, float, str, tuple))


def scalar(name: str, value: Any) -> Any:
    """The one value of an array. Anything else is left for the checks to judge."""
    if type(value) in _PYTHON_TYPES or (values := _read(name, value)) is None:
        return value
    if values.size != 1:
        raise TypeError(f"{name} is an array of the shape {list(values.shape)}; it needs one value")
    return values.item()


def scalars(options: dict[str, Any]) -> dict[str, Any]:
    if _PYTHON_TYPES.issuperset(map(type, options.values())):
        return options
    return {name: scalar(name, value) for name, value in options.items()}


def flag(name: str, value: object) -> bool:
    return value if type(value) is bool else check_flag(name, scalar(name, value))


def integer(name: str, value: Any, least: int) -> Any:
    if (type(value) is int or is_symbolic(value)) and value >= least:
        return value
    return check_integer(name, scalar(name, value), least)


def is_symbolic(value: object) -> bool:
    """Whether it is a size as torch.export sees it. torch.compile shows those as integers."""
    return type(value).__name__ == "SymInt"


def window_sides(window_size: Any) -> Any:
    """A tuple of Python values, whether the window or its sides are arrays."""
    if type(window_size) is tuple and len(window_size) == 2 and type(window_size[0]) is type(window_size[1]) is int:
        return window_size
    if (values := _read("window_size", window_size)) is not None:
        window_size = values.tolist()
    if not isinstance(window_size, (tuple, list)):
        return window_size
    return tuple(scalar("a side of window_size", side) for side in window_size)


def _read(name: str, value: Any) -> Any:
    """A NumPy array, or None for what is no array."""
    if is_traced() and hasattr(value, "shape"):
        raise TypeError(f"{name} is an array or a NumPy number; in torch.compile it needs Python numbers")
    if isinstance(value, (np.ndarray, np.generic)):
        return np.asarray(value)
    if type(value) in LIBRARIES or hasattr(type(value), "__dlpack__"):
        if requires_gradient(value):
            raise TypeError(f"{name} requires a gradient, and is read as a constant; it needs {name}.detach()")
        return read_on_host(name, wrap_tensor(name, value))
    return None
