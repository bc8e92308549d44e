"""The forms of an MLA cache (whole, a pair, or packed rows) as one: a latent part, a rope part and group scales."""

from dataclasses import dataclass, replace

from rtc_attn.core.arguments import Arguments, check_integer, check_shape
from rtc_attn.core.dtypes import BYTE_DTYPES, Dtype, find_dtype
from rtc_attn.core.formats import PACKED_ROW_BYTES, PACKED_V_DIM, Field, KvFormat, find_format
from rtc_attn.core.limits import check_head_dim
from rtc_attn.core.views import Address, View
from rtc_attn.errors import listed
from rtc_attn.ops.kv_cache.layout import check_page_size
from rtc_attn.ops.mla.config import MAX_LATENT_DIM, MAX_ROPE_DIM
from rtc_attn.ops.mla.pairs import halves_of, members
from rtc_attn.ops.operands import check_stored

_LAYOUTS = ("[pages, block_size, W]", "[pages, block_size, Hk, W]")


@dataclass(frozen=True)
class CacheParts:
    latent: View  # [pages, block_size, Hk, width]
    rope: View
    group_scales: View | None  # of packed rows: [pages, block_size, Hk, scales], as their format has them
    v_dim: int
    rank: int  # of the caller's arrays
    format: KvFormat | None = None  # of packed rows

    @property
    def both(self) -> tuple[View, View]:
        return self.latent, self.rope

    @property
    def widths(self) -> tuple[int, int]:
        return self.format.latent_dim if self.format else self.latent.shape[3], self.rope.shape[3]


def check_latent_cache(
    args: Arguments, name: str, kv_format: object, v_dim: object, keyword: str = "kv_format"
) -> CacheParts:
    """`name` is an argument that went through `spread`, and `keyword` the one that names its format."""
    width = check_integer("v_dim", v_dim, 1)
    names = members(args, name)
    if packed := find_format(kv_format):
        if len(names) == 2:
            raise ValueError(f"{name} is a pair; {keyword} {kv_format!r} needs one array of packed rows")
        given = args.array(name, (Dtype.uint8, Dtype.int8, Dtype.fp8_e4m3), *_LAYOUTS)
        packed = find_format(kv_format, given.dtype) or packed
        return CacheParts(*_unpacked(_check_sizes(given), packed, width, keyword), width, given.ndim, packed)

    if kv_format is not None and find_dtype(kv_format) not in BYTE_DTYPES:
        raise ValueError(f"{keyword} is {kv_format!r}; it needs {listed([*BYTE_DTYPES, *PACKED_ROW_BYTES])}")
    if len(names) == 2:
        latent, rope = _pair(args, names, kv_format, width)
    else:
        whole = check_stored(args, name, kv_format, *_LAYOUTS)
        if whole.shape[-1] < width:
            raise ValueError(f"v_dim is {width}; it needs to be at most the width of {whole.name}, {whole.shape[-1]}")
        latent, rope = halves_of(whole, width)
    check_width(f"v_dim, the latent width of {latent.name},", latent, MAX_LATENT_DIM)
    check_width(f"the rope width of {rope.name}", rope, MAX_ROPE_DIM)
    return CacheParts(_check_sizes(latent), with_heads(rope), None, width, latent.ndim)


def check_width(what: str, part: View, most: int) -> None:
    if part.shape[-1] > 0:
        check_head_dim(what, part.shape[-1], part.dtype, most)


def with_heads(view: View) -> View:
    """A cache, or a scale of its rank, as [pages, block_size, Hk, width]."""
    return view.with_axis(2) if view.ndim == 3 else view


def _check_sizes(given: View) -> View:
    if 0 in given.shape[1:]:
        raise ValueError(f"{given.name} has the shape {list(given.shape)}; only its number of pages may be 0")
    return check_page_size(with_heads(given))


def _pair(args: Arguments, names: tuple[str, ...], kv_format: object, v_dim: int) -> tuple[View, View]:
    given = [args.array(name, list(Dtype)) for name in names]
    described = [view for view in given if view.dtype in (Dtype.uint8, find_dtype(kv_format))] or given
    latent, rope = (
        check_stored(args, name, kv_format if view in described else None, *_LAYOUTS)
        for name, view in zip(names, given, strict=True)
    )
    if latent.shape[-1] != v_dim:
        raise ValueError(f"{latent.name} has a width of {latent.shape[-1]}; as the values, it needs v_dim, {v_dim}")
    return latent, check_shape(rope, (*latent.shape[:-1], rope.shape[-1]), f"to match {latent.name}")


def _unpacked(rows: View, packed: KvFormat, v_dim: int, keyword: str) -> tuple[View, View, View]:
    """The latent part, the rope part and the scales of packed rows."""
    (_, block_size, kv_heads, row_bytes), (page_stride, slot_stride, head_stride, step) = rows.shape, rows.strides
    if row_bytes != packed.row_bytes or (rows.size and step != 1):
        raise ValueError(
            f"{rows.name} has rows of {row_bytes} bytes with a stride of {step}; "
            f"{keyword} {packed.name!r} needs {packed.row_bytes} adjacent bytes"
        )
    if v_dim != PACKED_V_DIM:
        raise ValueError(f"v_dim is {v_dim}; kv_format {packed.name!r} needs {PACKED_V_DIM}")

    def part(field: Field, stride: int) -> View:
        view = rows.relaid((*rows.shape[:3], field.length), (page_stride, stride, head_stride, field.dtype.itemsize))
        return replace(view, dtype=field.dtype, address=Address(rows.address.array, rows.address.offset + field.offset))

    scales, scales_stride = packed.scales, slot_stride
    if packed.scales_at_page_end:
        if kv_heads != 1 or (rows.size and block_size > 1 and slot_stride != row_bytes):
            raise ValueError(
                f"{rows.name} has {kv_heads} heads and {slot_stride} bytes from slot to slot; "
                f"kv_format {packed.name!r} needs 1 head and {row_bytes} bytes"
            )
        slot_stride, scales_stride = scales.offset, row_bytes - scales.offset
        scales = scales._replace(offset=block_size * slot_stride)
    return part(packed.latent, slot_stride), part(packed.rope, slot_stride), part(scales, scales_stride)
