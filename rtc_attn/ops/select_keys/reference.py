"""`select_keys` in float64."""

import numpy as np

from rtc_attn.core.numerics import Array, to_real
from rtc_attn.ops.attention.batch import live_sequences, query_tokens
from rtc_attn.ops.attention.reference import Index
from rtc_attn.ops.select_keys.problem import SelectKeys


def reference_select_keys(problem: SelectKeys[Array]) -> None:
    batch, topk = problem.batch, problem.out.shape[-1]
    problem.out[...] = -1
    for sequence in live_sequences(batch):
        entries, offsets = np.divmod(np.arange(sequence.length), problem.k.shape[1])
        keys = _real(problem.k, problem.k_scale, (problem.block_table[sequence.cache_row, entries], offsets))
        # BLAS may round a product by where it lies in the matrix, and equal keys must tie.
        distinct, which = np.unique(keys, axis=0, return_inverse=True)
        for _, position, place in query_tokens(batch, sequence):
            visible = max(position + batch.window[1] + 1, 0)
            dots = distinct @ _real(problem.q, problem.q_scale, place).T
            twice_relu = dots + np.abs(dots)  # as on a GPU, where -inf gives NaN. The factor changes no order
            scores = (twice_relu @ problem.weights[place])[which[:visible]]
            chosen = np.sort(np.lexsort((-scores, ~np.isnan(scores)))[:topk])
            problem.out[place][: len(chosen)] = chosen


def _real(stored: Array, scale: Array | float, index: Index) -> Array:
    return np.asarray(to_real(stored[index]) * (scale[index][..., None] if isinstance(scale, np.ndarray) else scale))
