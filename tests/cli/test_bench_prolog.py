"""The prolog rows of `rtc-attn bench`, shrunk, with NumPy in CuPy's place and a clock that stands still."""

import sys
from dataclasses import replace

import click
import numpy as np
import pytest

from cli.bench import measure_prolog
from cli.bench import mla_prolog as prologs
from cli.bench.mla_prolog import PROLOGS


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr("cli.bench.mla_prolog.import_cupy", lambda: np)
    monkeypatch.setattr("cli.bench.mla_prolog.repeated", lambda pool, count: pool[np.arange(count) % len(pool)])
    monkeypatch.setattr(
        "cli.bench.mla_prolog.to_host", lambda x: x.astype("f4") if type(x) is np.ndarray else x.float().numpy()
    )
    bench = sys.modules["cli.bench"]  # the command has its name in the package
    monkeypatch.setattr(bench, "microseconds_in_turns", lambda rivals: dict.fromkeys(rivals, 1.0))
    if torch := sys.modules.get("torch"):
        monkeypatch.setattr(torch, "compile", lambda function, dynamic: function)
    else:
        monkeypatch.setattr(bench, "prolog_peers_for", lambda work: {})
    yield
    prologs._weight_sets.cache_clear()


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def shrunk(name):
    """Still with more rows and heads than the pools have."""
    shape = PROLOGS[name]
    return replace(shape, tokens=min(shape.tokens, 70), layer=replace(shape.layer, hidden=128, q_rank=64, heads=5))


@pytest.mark.parametrize("name", PROLOGS)
def test_the_timed_calls_pass_the_check(name):
    assert measure_prolog(shrunk(name))["us"] == 1


def test_the_peer_computes_the_same(torch):
    result = measure_prolog(shrunk("L2"))
    assert (result["peers_us"], result["peer_failures"]) == ({"torch.compile": 1}, {})


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr("cli.bench.mla_prolog.repeated", lambda pool, count: pool[np.arange(count) % (len(pool) - 1)])
    with pytest.raises(click.ClickException, match="wrong result"):
        measure_prolog(shrunk("L1-int8"))


def test_the_layer_is_deepseek_v3s():
    assert PROLOGS["L1"].weight_bytes == (7168 * (1536 + 576) + 1536 * 128 * 192 + 128 * 128 * 512) * 2
    assert PROLOGS["L3"].flops == PROLOGS["L1"].weight_bytes * 4096
