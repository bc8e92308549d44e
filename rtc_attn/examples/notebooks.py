"""What the notebooks share. It changes with them, so do not build on it.

`xp` is CuPy on a machine with a GPU, and otherwise NumPy. `DTYPE` is a 16-bit type that it can multiply.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

try:
    import cupy as xp

    _properties = xp.cuda.runtime.getDeviceProperties(0)
    GPU = _properties["name"].decode()
    DTYPE = bfloat16 if _properties["major"] >= 8 else np.float16  # a T4 has no bf16
except (ImportError, RuntimeError):
    xp, GPU, DTYPE = np, None, bfloat16

NEEDS_GPU = "This cell needs a GPU."
_rng = np.random.default_rng(0)


def require_bf16() -> tuple[Any, str | None]:
    """Leaves a GPU that has no bf16 for the CPU. Returns the new `xp` and `GPU`."""
    global xp, GPU, DTYPE
    if DTYPE is not bfloat16:
        xp, GPU, DTYPE = np, None, bfloat16
    return xp, GPU


def normal(*shape: int, std: float = 1.0) -> Any:
    """Random 16-bit values. NumPy draws them, since CuPy would compile kernels to draw and to cast."""
    return xp.asarray((_rng.standard_normal(shape, np.float32) * std).astype(DTYPE))


def to_numpy(array: Any) -> Any:
    """An fp32 copy on the host."""
    return (array if isinstance(array, np.ndarray) else array.get()).astype(np.float32)


def error(got: Any, expected: Any) -> float:
    """Relative, in the 2-norm."""
    got, expected = to_numpy(got), to_numpy(expected)
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def microseconds(function: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
    """The GPU's time for one call, from the quickest of 20 replays of a graph of 4."""
    xp.cuda.Device().synchronize()
    with xp.cuda.Stream(non_blocking=True) as stream:
        function(*args, **kwargs)
        stream.synchronize()
        stream.begin_capture()
        for _ in range(4):
            function(*args, **kwargs)
        graph, start, end, times = stream.end_capture(), xp.cuda.Event(), xp.cuda.Event(), []
        for _ in range(20):
            start.record()
            graph.launch()
            end.record()
            end.synchronize()
            times.append(xp.cuda.get_elapsed_time(start, end) * 1e3 / 4)
    return float(min(times))
