"""The gradients of attention over dense matrices, a head at a time. It shares no code with the package."""

import numpy as np


def splitmix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def kept_weights(seed, sequence, head, q_len, k_len, dropout):
    """Dropout's pattern as docs/training.md defines it."""
    words, low = splitmix(((seed + 1) * 0x9E3779B97F4A7C15 + (sequence << 32) + head) % 2**64), np.uint64(2**32 - 1)
    i, j = np.ogrid[:q_len, :k_len]
    x = (i.astype(np.uint64) * 0x9E3779B1 + j.astype(np.uint64) + words % 2**32) & low
    x = (x ^ x >> 16) * 0x7FEB352D & low
    x = (x ^ x >> 15 ^ words >> 32) * 0x846CA68B & low
    return x >= int(dropout * 2**32)


def visible_keys(q_len, k_len, causal=False, window=None, chunk=None):
    p, j = np.arange(k_len - q_len, k_len)[:, None], np.arange(k_len)
    left, right = (2**31 if side in (None, -1) else side for side in window or (None, None))
    visible = (j >= p - left) & (j <= p + (0 if causal else right))
    return visible & (j // chunk == p // chunk) if chunk else visible


def one_head(
    q, k, v, d_out, d_lse, visible, dtype, *, scale, slope=0, softcap=None, bias=0, sink=-np.inf, factors=1, out=None
):
    """In float64. With a `dtype`, the operands of each product and the output are rounded to it, as they are in a plain
    implementation. `factors` are dropout's, and `out` is the forward result for the backward pass to start from."""

    def rounded(x):
        return x if dtype is None else x.astype(dtype).astype(np.float64)

    p, j = np.arange(len(k) - len(q), len(k))[:, None], np.arange(len(k))
    s = scale * (q @ k.T) - slope * np.abs(p - j)
    tanh = np.tanh(s / softcap) if softcap else 0
    s = np.where(visible, (softcap * tanh if softcap else s) + bias, -np.inf)
    s = np.hstack([s, np.full((len(q), 1), sink)])
    largest = s.max(axis=1, keepdims=True)
    weights = np.exp(s - np.where(np.isneginf(largest), 0, largest))
    total = weights.sum(axis=1, keepdims=True)
    weights /= np.where(total == 0, 1, total)
    probs, sink_probs = weights[:, :-1], weights[:, -1]
    own_out = rounded(rounded(probs * factors) @ v)

    delta = (d_out * (own_out if out is None else out)).sum(axis=1) - d_lse
    d_logits = probs * (factors * rounded(d_out @ v.T) - delta[:, None])
    d_dots = rounded(d_logits * (1 - tanh**2))
    with np.errstate(divide="ignore"):
        lse = (largest + np.log(total))[:, 0]
    gradients = {"dq": scale * d_dots @ k, "dk": scale * d_dots.T @ q, "dv": rounded(probs * factors).T @ d_out}
    return {"out": own_out, "lse": lse, **gradients, "d_sinks": -sink_probs * delta, "d_bias": d_logits}
