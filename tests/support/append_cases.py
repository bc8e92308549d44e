"""What an append should leave in a cache of 6 pages of 5 slots. A token with a negative slot is skipped."""

import numpy as np

SLOTS = np.array([7, -1, 0, 29, 13, -(2**40), 14])
KEPT = SLOTS >= 0


def with_rows(cache, rows):
    expected = cache.copy()
    expected[SLOTS[KEPT] // 5, SLOTS[KEPT] % 5] = rows[KEPT]
    return expected


def dynamic_scale(rows, largest):
    return np.maximum(np.abs(rows).max(axis=-1, keepdims=True) / np.float32(largest), np.float32(2**-60))
