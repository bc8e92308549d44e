"""A column mask as a PNG, with queries down and keys across, drawn without the dense mask."""

import itertools
import struct
import zlib

import numpy as np

from rtc_attn.core.numerics import Array
from rtc_attn.ops.attention.problem import MASK_BLOCK, ColumnRanges

MAX_CELLS = 256  # along a side of a panel
MAX_PANELS = 4
GAP = 8  # pixels between panels
HIDDEN, VISIBLE = np.array([236, 239, 244]), np.array([23, 78, 166])
FAINTEST = 0.35  # how dark a cell is for one visible pair


def picture(mask: ColumnRanges[Array], causal: bool, q_len: int, keys: int) -> bytes:
    """A panel for each of the first sequences and heads, where a cell is as dark as its fraction of visible pairs."""
    step = 1 << ((max(q_len, keys) - 1) // MAX_CELLS).bit_length()  # a power of two, to line up with the blocks
    panels = []
    for where in itertools.islice(np.ndindex(mask.sequences, mask.heads), MAX_PANELS):
        fractions = visible_fractions(mask, where, causal, q_len, keys, step)
        shade = np.where(fractions > 0, FAINTEST + (1 - FAINTEST) * fractions, 0)[..., None]
        zoom = -(-MAX_CELLS // max(fractions.shape))
        pixels = np.rint(HIDDEN + shade * (VISIBLE - HIDDEN)).astype(np.uint8).repeat(zoom, 0).repeat(zoom, 1)
        panels.append(np.pad(pixels, [(0, 0), (GAP, 0), (0, 0)], constant_values=255))
    return _png(np.hstack(panels)[:, GAP:])


def visible_fractions(
    mask: ColumnRanges[Array], where: tuple[int, ...], causal: bool, q_len: int, keys: int, step: int
) -> Array:
    """For cells of `step` queries and keys. Exact, except that a cell of several blocks is scaled by their mean."""
    heights, tops, fractions = np.diff(np.r_[0:q_len:step, q_len]), np.arange(0, q_len, step) // MASK_BLOCK, []

    def rows_before(bounds: Array) -> Array:
        """How many rows of each cell lie before a bound, summed over the bounds."""
        cell, rest = np.divmod(bounds, step)
        later = len(bounds) - np.bincount(cell, minlength=len(heights)).cumsum()
        return np.asarray(step * later + np.bincount(cell, rest, minlength=len(heights)))[: len(heights)]

    for first in range(0, keys, step):
        columns = np.arange(first, min(first + step, keys))
        first_rows = np.maximum(columns + q_len - keys, 0) if causal else np.zeros_like(columns)
        # Inclusion and exclusion: the rows that causality leaves, less each hidden range, plus their overlap.
        spans = [(1, first_rows, np.full_like(columns, q_len))]
        for begins, ends in mask.hidden:
            begin = 0 if begins is None else begins[where][columns]
            end = q_len if ends is None else np.maximum(ends[where][columns], begin)
            spans += [(-sign, np.clip(begin, low, high), np.clip(end, low, high)) for sign, low, high in spans]
        pairs = sum(sign * (rows_before(high) - rows_before(low)) for sign, low, high in spans)
        fractions.append(pairs / (heights * len(columns)))
        if mask.blocks is not None:
            kept = (mask.blocks[where][:, first // MASK_BLOCK : columns[-1] // MASK_BLOCK + 1] != 0).mean(1)
            fractions[-1] *= np.add.reduceat(kept, tops) / np.diff(np.r_[tops, len(kept)]).clip(1)
    return np.stack(fractions, 1)


def _png(pixels: Array) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, _ = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)  # RGB, with 8 bits each
    lines = np.pad(pixels.reshape(height, -1), [(0, 0), (1, 0)])  # each opens with its filter: none
    body = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(lines.tobytes())) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + body
