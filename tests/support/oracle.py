"""Attention written straight from the manual, a head at a time. It shares no code with the package."""

import ml_dtypes
import numpy as np

BF16, FP16 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)
E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
E4M3_FNUZ, E5M2_FNUZ = np.dtype(ml_dtypes.float8_e4m3fnuz), np.dtype(ml_dtypes.float8_e5m2fnuz)
INT8, UINT8, FP32 = np.dtype(np.int8), np.dtype(np.uint8), np.dtype(np.float32)
FP8_TYPES = {"fp8_e4m3": E4M3, "fp8_e5m2": E5M2, "fp8_e4m3fnuz": E4M3_FNUZ, "fp8_e5m2fnuz": E5M2_FNUZ}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])  # by its code


def rounded(x, dtype):
    """Nearest-even, and saturating for 8 bits."""
    if dtype == INT8:
        return np.clip(np.rint(x), -128, 127).astype(dtype)
    top = float(ml_dtypes.finfo(dtype).max) if dtype.itemsize == 1 else np.inf
    return np.clip(x, -top, top).astype(dtype)


def attend(q, k, v, weight_dtype=None, **keywords):
    """One sequence in float64: q [Sq, Hq, D], k and v [Sk, Hk, D]. Returns out and lse.

    `weight_dtype` rounds the softmax before the second product, as a plain implementation in that type does.
    """
    get = keywords.get
    q_len, heads, length = len(q), q.shape[1], len(k)
    out, lse = np.zeros((q_len, heads, v.shape[2])), np.full((q_len, heads), -np.inf)
    tree, (left, right) = get("tree_mask"), get("window") or (None, None)
    p, position = np.arange(length - q_len, length)[:, None], np.arange(length)
    visible = np.ones((q_len, length), bool)
    if tree is not None:
        p[:, 0] = position[length - q_len :] = length - q_len + tree.sum(axis=1) - 1
        visible[:, length - q_len :] = tree
    elif get("causal", True):
        visible &= position <= p
    if left not in (None, -1):
        visible &= position >= p - left
    if right not in (None, -1):
        visible &= position <= p + right
    if get("chunk"):
        visible &= position // get("chunk") == p // get("chunk")
    seen = visible.any(axis=0)  # the other keys may hold anything
    k, v, position, visible = k[seen], v[seen], position[seen], visible[:, seen]

    for h in range(heads):
        kv_head = h // (heads // k.shape[1])
        s = get("scale", q.shape[2] ** -0.5) * (q[:, h] @ k[:, kv_head].T)
        if get("alibi_slopes") is not None:
            s -= float(get("alibi_slopes")[h]) * np.abs(p - position)
        if get("softcap"):
            s = get("softcap") * np.tanh(s / get("softcap"))
        if get("change"):
            s = get("change")(s, h, p, position)
        if get("bias") is not None:
            s += get("bias")[h, :q_len, :length][:, seen].astype(np.float64)
        if get("mask") is not None:
            s[~get("mask")[h, :q_len, :length][:, seen]] = -np.inf
        s[~visible] = -np.inf
        sink = -np.inf if get("sinks") is None else float(get("sinks")[h])
        largest = s.max(axis=1, initial=sink, keepdims=True)
        rows = largest[:, 0] > -np.inf
        weights = np.exp(s[rows] - largest[rows])
        total = weights.sum(axis=1, keepdims=True) + np.exp(sink - largest[rows])
        lse[rows, h] = (largest[rows] + np.log(total))[:, 0]
        weights /= total
        if weight_dtype is not None:
            weights = weights.astype(weight_dtype).astype(np.float64)
        out[rows, h] = weights @ v[:, kv_head]
    return out, lse


def assert_as_good_as_plain(got, exact, plain):
    """At most twice the error of a plain implementation, and a few roundings of fp32."""
    got, plain = got.astype(np.float64), plain.astype(np.float64)
    assert got.shape == exact.shape
    assert np.isfinite(got).all()
    allowed = 2 * np.abs(plain - exact).max(initial=0) + 2**-21 * np.abs(exact).max(initial=0)
    assert np.abs(got - exact).max(initial=0) <= allowed


def assert_attends(got, q, k, v, dtype, **keywords):
    """`got` is one sequence's out, from a call in `dtype`."""
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    exact, plain = (attend(q, k, v, weight_dtype, **keywords)[0] for weight_dtype in (None, dtype))
    assert_as_good_as_plain(got, exact, plain.astype(dtype))


def assert_lse_close(got, exact):
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, exact, rtol=1e-5, atol=2e-5, equal_nan=False)


def assert_same_bits(a, b):
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    np.testing.assert_array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))


def assert_same_results(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert_same_bits(a, b)


def assert_empty(out, lse):
    assert (out == 0).all()
    assert np.isneginf(lse).all()
