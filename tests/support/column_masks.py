"""Random arrays for a ColumnMask, and the dense masks that FlashMask's rules make of them."""

import numpy as np

FORMS = [(causal, width) for causal in (True, False) for width in (1, 2, 4)]


def dense_without_causal(ranges, causal, q_len, blocks=None):
    """`causal` only says how to read two entries. The oracle applies the rule itself."""
    i, e = np.arange(q_len)[:, None], np.moveaxis(ranges[:, :, None], -1, 0)
    if len(e) == 1:
        hidden = i >= e[0]
    elif len(e) == 2 and not causal:
        hidden = (i >= e[0]) | (i < e[1])
    else:
        hidden = ((e[0::2] <= i) & (i < e[1::2])).any(axis=0)
    if blocks is not None:
        hidden |= blocks.repeat(128, 2).repeat(128, 3)[:, :, :q_len, : ranges.shape[2]] == 0
    return ~hidden


def dense_mask(ranges, causal, q_len, blocks=None):
    keys, visible = ranges.shape[2], dense_without_causal(ranges, causal, q_len, blocks)
    return visible & np.tri(q_len, keys, keys - q_len, bool) if causal else visible


def random_ranges(sequences, heads, q_len, keys, width):
    """Some are empty or backwards, and some pass either end."""
    return np.random.default_rng(width).integers(-3, q_len + 4, (sequences, heads, keys, width), np.int32)


def ranges_in_runs(rng, shape, q_len, run):
    """Keys come in runs with the same entries, some of them beyond the rows, so that tiles of every kind occur."""
    *rest, keys, width = shape
    entries = rng.integers(-q_len // 2, q_len * 3 // 2 + 2, (*rest, keys // run + 2, width))
    return entries.repeat(run, axis=2)[:, :, run // 3 :][:, :, :keys].astype(np.int32)


def random_blocks(ranges, q_len):
    shape = (*ranges.shape[:2], -(-q_len // 128), -(-ranges.shape[2] // 128))
    return (np.random.default_rng(1).random(shape) < 0.7).astype(np.int32)
