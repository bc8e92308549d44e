"""Converting to and from 8 bits. CuPy cannot cast FP8, and these give the same bytes on every device."""

from typing import Any

from rtc_attn.core.arguments import Arguments, check_broadcast, check_dtype, check_integer
from rtc_attn.core.dtypes import QUANTIZED, Dtype
from rtc_attn.core.views import View
from rtc_attn.ops.convert import Convert, launch_convert, reference_convert
from rtc_attn.ops.operands import check_out, check_stored
from rtc_attn.runtime.inputs import hashable
from rtc_attn.runtime.operation import Operation


def quantize(
    x: Any, dtype: Any = "fp8_e4m3", *, scale: Any = None, axis: int | tuple[int, ...] | None = None
) -> tuple[Any, Any]:
    """Convert floats to 8 bits: values = x / scale, rounded to nearest even and saturated.

    Args:
        x: floats of any shape.
        dtype: an FP8 type, "int8", or "uint8_offset", in which a byte stands for byte - 128. In the two integer types,
            NaN becomes 0.
        scale: a number, or fp32 that broadcasts to x. By default it is found from the largest finite magnitude.
        axis: the axes along which values share a found scale. The default is all axes. For a cache of the shape
            [pages, tokens, heads, channels], -1 gives a scale per token and head, and (0, 1, 3) gives one per head.

    Returns:
        (values, scale), where values has x's shape and x is close to values * scale. A found scale is fp32, and keeps
        the axes in `axis` with the size 1.

    Raises:
        TypeError: an argument has the wrong type or dtype, or `dtype` is not 8-bit.
        ValueError: `scale` does not broadcast to x, an axis is out of range, or both `scale` and `axis` are given.
        SetupError, CompileError: on a GPU, the driver, CuPy or the compiler is missing, or a kernel cannot be built.

    Example:
        >>> import numpy as np
        >>> import rtc_attn
        >>> x = np.array([[254, -100], [2, 127]], np.float16)
        >>> values, scale = rtc_attn.quantize(x, "int8", axis=-1)  # one scale per row
        >>> values.tolist(), scale.tolist()
        ([[127, -50], [2, 127]], [[2.0], [1.0]])
    """
    results = QUANTIZE({"x": x, "scale": scale}, {"dtype": dtype, "axis": hashable(axis)})
    return results["out"], results["scale"]


def dequantize(
    x: Any, scale: Any = None, *, kv_format: str | None = None, out: Any = None, out_dtype: Any = None
) -> Any:
    """Convert 8-bit values to floats: out = x * scale.

    Args:
        x: int8, uint8 or FP8 values of any shape, or floats to convert.
        scale: a number, or fp32 that broadcasts to x by NumPy's rules. None stands for 1.
        kv_format: what the bytes of a uint8 x mean: an FP8 type such as "fp8_e4m3", or "uint8_offset" if a byte stands
            for byte - 128.
        out: the array of x's shape to write and return.
        out_dtype: a float dtype. The default is that of `out`, or else fp32.

    Returns:
        out, of x's shape.

    Raises:
        TypeError: an argument has the wrong type or dtype, or x is uint8 and has no `kv_format`.
        ValueError: `scale` does not broadcast to x, or `out` has another shape.
        SetupError, CompileError: on a GPU, the driver, CuPy or the compiler is missing, or a kernel cannot be built.

    Example:
        >>> import numpy as np
        >>> import rtc_attn
        >>> rtc_attn.dequantize(np.array([127, -50], np.int8), 0.5).tolist()
        [63.5, -25.0]
    """
    return DEQUANTIZE({"x": x, "scale": scale, "out": out}, {"kv_format": kv_format, "out_dtype": out_dtype})["out"]


def _check_quantize(args: Arguments, dtype: object, axis: object) -> Convert[View]:
    x = args.array("x", args.floats)
    result = args.result("out", check_dtype("dtype", dtype, QUANTIZED), x.shape)
    scale = args.divisor("scale")
    if scale is not None:
        if axis is not None:
            raise ValueError(f"axis is {axis} and scale is given; axis is for finding a scale, so give only one")
        return Convert(x, result, _stretched(scale, x), divides=True)

    axes = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else [axis]
    shared = [check_integer("axis", a, -x.ndim) for a in axes]
    if any(a >= x.ndim for a in shared):
        raise ValueError(f"axis is {axis}; it needs to be below the {x.ndim} axes of x")
    shape = tuple(1 if a in shared or a - x.ndim in shared else size for a, size in enumerate(x.shape))
    return Convert(x, result, args.result("scale", Dtype.fp32, shape), divides=True, finds_scale=True)


def _check_dequantize(args: Arguments, kv_format: object, out_dtype: object) -> Convert[View]:
    x = check_stored(args, "x", kv_format)
    result = check_out(args, x.shape, args.floats, out_dtype, Dtype.fp32)
    return Convert(x, result, _stretched(args.scale("scale"), x), divides=False)


def _stretched(scale: View | float | None, x: View) -> View | float | None:
    return check_broadcast(scale, x.shape) if isinstance(scale, View) else scale


QUANTIZE = Operation(
    _check_quantize,
    launch_convert,
    reference_convert,
    name="quantize",
    float_lists=("scale",),
    results=("out", "scale"),
)
DEQUANTIZE = QUANTIZE.with_check(_check_dequantize, "dequantize", output="out", results=("out",))
