"""Every operation against its oracle, with shapes, strides, dtypes and keywords that a seed decides.

A test runs one family, whose cases share a few kernels, so that one worker compiles each. `--seeds FIRST:END` runs
those seeds of every family, on the emulator too.
"""

import pytest

from tests.support.backends import make_backend
from tests.support.random_families import FAMILIES, QUICK, failure_of

GPU_CASES, QUICK_SEEDS, FAILURES_SHOWN = 2000, 3, 3


def pytest_generate_tests(metafunc):
    chosen, on_gpu = metafunc.config.getoption("--seeds"), range(-(-GPU_CASES // len(FAMILIES)))
    runs = [("reference", name, range(1)) for name in FAMILIES]
    for target in ("sm_90a", "gfx942"):
        runs += [(f"emulated-{target}", name, range(QUICK_SEEDS)) for name in (FAMILIES if chosen else QUICK)]
    runs += [("cupy", name, on_gpu) for name in FAMILIES]
    params = [
        pytest.param(place, name, chosen or seeds, id=f"{place}-{name}", marks=[pytest.mark.gpu] * (place == "cupy"))
        for place, name, seeds in runs
    ]
    metafunc.parametrize(("place", "name", "seeds"), params)


def test_family(place, name, seeds):
    backend = make_backend(place)
    failures = {seed: failure for seed in seeds if (failure := failure_of(backend, name, seed))}
    if failures:
        pytest.fail("\n".join([f"seeds {list(failures)} fail", *[*failures.values()][:FAILURES_SHOWN]]), pytrace=False)
