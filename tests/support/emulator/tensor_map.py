"""Tensor maps in the form that runtime/tma.cpp reads."""

import struct

from rtc_attn.jit.structs import MAP_BYTES


def encode_map(layout, pointer):
    """Refuses what the driver would, and any box whose rows are not exactly one swizzle wide."""
    shape, strides, box = layout.shape, layout.strides, layout.box
    rules = {
        "four axes": (len(shape), len(strides), len(box)) == (4, 3, 4),
        "elements of 1, 2, 4 or 8 bytes": layout.itemsize in (1, 2, 4, 8),
        "a pointer that is a multiple of 16": pointer % 16 == 0,
        "strides that are multiples of 16": all(stride % 16 == 0 for stride in strides),
        "strides from 0 to below 2^40": all(0 <= stride < 2**40 for stride in strides),
        "extents from 1 to 2^32": all(1 <= extent <= 2**32 for extent in shape),
        "box sides from 1 to 256": all(1 <= side <= 256 for side in box),
        "an inner box side of 128 bytes": box[0] * layout.itemsize == 128,
    }
    for rule, holds in rules.items():
        if not holds:
            raise ValueError(f"a tensor map needs {rule}: {layout} at {pointer:#x}")
    return struct.pack("13q", pointer, *shape, layout.itemsize, *strides, *box).ljust(MAP_BYTES, b"\0")
