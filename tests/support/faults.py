"""Bad lengths and pages, which only the device can see, and what must come of them."""

import numpy as np

from tests.support.arrays import ints


def _page(value):
    def spoil(inputs):
        inputs.args[3][1, 9] = value

    return spoil


def _length(value):
    def spoil(inputs):
        inputs.args[4][1] = value

    return spoil


FAULTS = {
    "negative page": _page(-1),
    "page past the cache": _page(10**6),
    "page that wraps 32 bits": _page(2**32),
    "longer than the table row": _length(10**4),
    "length that wraps 32 bits": _length(2**32 + 5),
    "negative length": _length(-3),
    "negative padding": lambda inputs: inputs.keywords.update(kv_starts=ints([0, -1, 0])),
    "longer than the bias": lambda inputs: inputs.keywords.update(bias=np.zeros(100, np.float32)),
}
