"""Bad lengths, bad pages and stray rows, which only the device can see, and what must come of them."""

import numpy as np
import pytest

from tests.support.arrays import ints, junk
from tests.support.oracle import assert_empty


def _spoiling(argument, index, value):
    def spoil(inputs):
        inputs.args[argument][index] = value

    return spoil


# Each spoils sequence 1 of three, in a call whose last two arguments are the block table and the lengths.
PAGING = {
    "negative page": _spoiling(-2, (1, 9), -1),
    "page past the cache": _spoiling(-2, (1, 9), 10**6),
    "page that wraps 32 bits": _spoiling(-2, (1, 9), 2**32),
    "longer than the table row": _spoiling(-1, 1, 10**4),
    "length that wraps 32 bits": _spoiling(-1, 1, 2**32 + 5),
    "negative length": _spoiling(-1, 1, -3),
}
ALL = PAGING | {
    "negative padding": lambda inputs: inputs.keywords.update(kv_starts=ints([0, -1, 0])),
    "longer than the bias": lambda inputs: inputs.keywords.update(bias=np.zeros(100, np.float32)),
}


def assert_nan_only_in(rows, inputs, out, lse):
    """All other rows are right."""
    assert np.isnan(out[rows]).all()
    assert np.isnan(lse[rows]).all()
    out[rows], lse[rows] = (part[rows] for part in inputs.expected())
    inputs.check(out, lse)


def assert_named_before_any_write(device, inputs, monkeypatch):
    """With RTC_ATTN_CHECK, for a fault in sequence 1."""
    monkeypatch.setenv("RTC_ATTN_CHECK", "1")
    out = device.put(np.ones_like(inputs.blank_out()))
    with pytest.raises(ValueError, match="sequence 1 "):
        inputs.run(device, out=out)
    assert (device.get(out) == 1).all()


def assert_zero_in_an_integer_output(device, inputs):
    out, _ = inputs.run(device, out_dtype="int8", out_scale=0.01)
    assert not out[1].any()
    assert out[0].any()


def assert_extra_rows_are_empty(backend, inputs, count):
    """`count` rows of NaN go after the last sequence of a packed q."""
    q = inputs.args[0]
    inputs.args[0] = np.concatenate([q, junk((count, *q.shape[1:]), q.dtype)])
    out, lse = inputs.run(backend)
    inputs.check(out[: len(q)], lse[: len(q)])
    assert_empty(out[len(q) :], lse[len(q) :])
