"""The two listings of "Adding a small operation" in docs/development.md work as they are printed."""

import re
import shutil
import sys
import types

import numpy as np

from rtc_attn.jit import sources
from rtc_attn.runtime import operation
from tests.support import ROOT


def test_the_listings_run(backend, tmp_path, monkeypatch):
    page = (ROOT / "docs/development.md").read_text()
    (python_path, python), (kernel_path, kernel) = re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)^```$", page, re.M | re.S)
    monkeypatch.setattr(sources, "ROOT", shutil.copytree(sources.ROOT, tmp_path / "kernel_src"))
    (tmp_path / kernel_path).write_text(kernel)
    module = types.ModuleType(python_path.removesuffix(".py").replace("/", "."))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(python, vars(module))
    del operation.OPERATIONS["soft_cap"]  # other tests expect only the package's own

    x = np.random.default_rng(0).normal(0, 40, (3, 5, 2101)).astype(np.float16)[:, ::2]  # strided, with two segments
    out = backend.call(module.soft_cap, x, 30.0)
    assert out.dtype == x.dtype
    np.testing.assert_allclose(out, 30 * np.tanh(x.astype(np.float64) / 30), rtol=2**-10)
