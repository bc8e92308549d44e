"""The backward pass in float64."""

import numpy as np

from rtc_attn.core.numerics import Array, to_real, to_stored
from rtc_attn.ops.attention.backward.problem import AttentionBackward
from rtc_attn.ops.attention.batch import SequenceKeys, live_sequences
from rtc_attn.ops.attention.dropout import dropout_factors
from rtc_attn.ops.attention.reference import logits_of, query_rows, token_chunks
from rtc_attn.ops.merge_states import LseForm, in_form, softmax

FP32_STEP = 2.0**-23


def reference_backward(problem: AttentionBackward[Array]) -> None:
    for array in problem.cleared:
        array[...] = 0
    sums = _Sums(problem)
    for sequence in live_sequences(problem.forward.batch):
        for kv_head in range(problem.dk.shape[2]):
            sums.add(sequence, kv_head)
    sums.store()


class _Sums:
    def __init__(self, problem: AttentionBackward[Array]) -> None:
        self.problem, self.forward = problem, problem.forward
        assert problem.forward.lse is not None
        self.lse = to_real(problem.forward.lse)
        self.sinks = np.full(self.lse.shape[2], -np.inf)
        if problem.forward.sinks is not None:
            self.sinks = np.minimum(to_real(problem.forward.sinks), np.finfo(np.float64).max)
        self.dq: Array = np.zeros(problem.dq.shape)
        self.dk: Array = np.zeros(problem.dk.shape)
        self.dv: Array = np.zeros(problem.dv.shape)
        self.d_bias: Array | None = None if problem.d_bias is None else np.zeros(problem.d_bias.shape)
        self.d_lse = np.zeros_like(self.lse) if problem.d_lse is None else to_real(problem.d_lse)
        self.d_sinks = np.where(np.isneginf(self.sinks), 0, self.d_lse)  # of each row; here as if it saw no key

    def add(self, sequence: SequenceKeys, kv_head: int) -> None:
        forward, group = self.forward, self.dq.shape[2] // self.dk.shape[2]
        heads, keys = slice(kv_head * group, (kv_head + 1) * group), np.arange(sequence.keys.start, sequence.keys.stop)
        slots, (row, token) = (sequence.cache_row, sequence.first_slot + keys, kv_head), query_rows(forward, sequence)
        k, v = to_real(forward.k.values[slots]), to_real(forward.v.values[slots])
        for tokens in token_chunks(sequence, group):
            rows = row[tokens], token[tokens], heads
            q, out, d_out = (to_real(x[rows]) for x in (forward.q.values, forward.out, self.problem.d_out))
            logits, slope = logits_of(forward, sequence, q @ k.T, tokens, heads, keys, with_slope=True)
            probs, sink_probs = _probabilities(logits, self.sinks[heads], self.lse[rows])
            kept: Array | float = 1.0
            if forward.dropout:
                kept = dropout_factors(forward.dropout, sequence.index, np.r_[heads], np.r_[tokens], keys)

            delta = (d_out * out).sum(-1) - self.d_lse[rows]
            d_logits = np.where(probs == 0, 0, probs * (kept * (d_out @ v.T) - delta[..., None]))
            d_dots = d_logits * np.where(probs == 0, 0, slope) * forward.scale
            self.dq[rows] = d_dots @ k
            self.dk[slots] += np.tensordot(d_dots, q, ((0, 1), (0, 1)))
            self.dv[slots] += np.tensordot(probs * kept, d_out, ((0, 1), (0, 1)))
            self.d_sinks[rows] = np.where(sink_probs == 0, 0, -sink_probs * delta)
            if self.d_bias is not None:
                indices = np.r_[sequence.index], np.r_[heads], np.r_[tokens], keys
                where = np.ix_(*(index % size for index, size in zip(indices, self.d_bias.shape, strict=True)))
                np.add.at(self.d_bias, where, d_logits.swapaxes(0, 1)[None])

    def store(self) -> None:
        problem = self.problem
        results = problem.dq, problem.dk, problem.dv, problem.d_sinks, problem.d_bias
        for result, total in zip(
            results, (self.dq, self.dk, self.dv, self.d_sinks.sum((0, 1)), self.d_bias), strict=True
        ):
            if result is not None and total is not None:
                result[...] = to_stored(total, result.dtype)


def _probabilities(logits: Array, sinks: Array, lse: Array) -> tuple[Array, Array]:
    """Of the keys and of the sink. They are the row's own softmax, which an fp32 LSE is too coarse to give, unless the
    LSE differs because the caller has merged the result with others."""
    logits = np.concatenate([logits, np.broadcast_to(sinks, lse.shape)[..., None]], -1)
    own, denominators = softmax(logits)
    own_lse = in_form(denominators, LseForm.natural)
    is_own = np.isinf(lse) | (np.abs(own_lse - lse) <= FP32_STEP * np.abs(lse))
    probs = np.where(is_own[..., None], own, np.exp(logits - lse[..., None]))
    return probs[..., :-1], probs[..., -1]
