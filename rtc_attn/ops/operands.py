"""The arguments that mean the same in every operation: `out`, and arrays that may be quantised."""

from collections.abc import Sequence

from rtc_attn.core.arguments import Arguments, check_dtype, check_shape, check_writable
from rtc_attn.core.dtypes import BYTE_DTYPES, EIGHT_BIT, Dtype
from rtc_attn.core.views import View
from rtc_attn.errors import listed


def check_out(args: Arguments, shape: tuple[int, ...], dtypes: Sequence[Dtype], asked: object, default: Dtype) -> View:
    """The caller's `out`, or a new array of the type that `out_dtype` asks for."""
    dtype = None if asked is None else check_dtype("out_dtype", asked, dtypes)
    out = args.optional("out", dtypes)
    if out is None:
        return args.result("out", dtype or default, shape)
    if dtype and dtype != out.dtype:
        raise TypeError(f"out has the dtype {out.dtype}, but out_dtype is {dtype}; they need to agree")
    return check_writable(check_shape(out, shape))


def check_stored(
    args: Arguments, name: str, kv_format: object, *layouts: str, formats: Sequence[Dtype] = BYTE_DTYPES
) -> View:
    """An array that may be quantised. The bytes of a uint8 one mean what `kv_format` says."""
    view = args.array(name, (*args.floats, *EIGHT_BIT, Dtype.uint8), *layouts)
    meaning = None if kv_format is None else check_dtype("kv_format", kv_format, formats, ValueError)
    if view.dtype is Dtype.uint8:
        if meaning is None:
            raise TypeError(f"{view.name} is uint8, so kv_format needs to say what it holds: {listed(formats)}")
        return view.reinterpreted(meaning)
    if meaning and meaning != view.dtype:
        raise ValueError(f"kv_format is {meaning}, but {view.name} is {view.dtype}; it is for uint8 arrays")
    return view


def check_keys_and_values(
    args: Arguments, k_name: str, v_name: str, kv_format: object, layout: str, formats: Sequence[Dtype] = BYTE_DTYPES
) -> tuple[View, View]:
    k, v = (check_stored(args, name, kv_format, layout, formats=formats) for name in (k_name, v_name))
    if v.dtype != k.dtype:
        raise TypeError(f"{v.name} has the dtype {v.dtype}; it needs that of {k.name}, {k.dtype}")
    return k, check_shape(v, (*k.shape[:-1], v.shape[-1]), f"to match {k.name}")


def check_integers_have_scale(name: str, scale: View | float | None, stored: View) -> None:
    """For an array that floats are written to."""
    if scale is None and stored.dtype in (Dtype.int8, Dtype.uint8_offset):
        raise TypeError(
            f"{name} was left out and {stored.name} is {stored.dtype}, so values would be rounded to whole numbers; "
            f"it needs a scale, or {name}=1.0 if that is meant"
        )
