import re

import numpy as np
import pytest

from tests.support import ROOT, oracle
from tests.support.backends import make_backend


@pytest.mark.parametrize("library", ["reference", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_the_example_runs(library):
    backend, names = make_backend(library), {}
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    if library == "cupy":
        example = re.sub(r"^.*  # for a GPU: ", "", example, flags=re.M)
    exec(example, names)
    q, k, v, out = (backend.get(names[name]).astype(np.float64) for name in ("q", "k", "v", "out"))
    exact, plain = (oracle.attend(q, k, v, dtype)[0] for dtype in (None, oracle.FP16))
    oracle.assert_as_good_as_plain(out, exact, plain.astype(oracle.FP16))
