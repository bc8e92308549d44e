"""The prolog rows of `rtc-attn bench`, shrunk to run on NumPy."""

from dataclasses import replace

import click
import numpy as np
import pytest

from cli.bench.mla_prolog import MLA_PROLOG_SHAPES, MlaPrologWorkload
from cli.bench.workload import measure

pytestmark = pytest.mark.usefixtures("h100")


def shrunk(name):
    """Still with more rows and heads than the pools have."""
    shape = MLA_PROLOG_SHAPES[name]
    return replace(shape, tokens=min(shape.tokens, 70), layer=replace(shape.layer, hidden=128, q_rank=64, heads=5))


@pytest.mark.parametrize("name", MLA_PROLOG_SHAPES)
def test_the_timed_calls_pass_the_check(name):
    assert measure(MlaPrologWorkload(shrunk(name)))["us"] == 10


def test_the_peer_computes_the_same(h100, monkeypatch):
    h100.peers.add("torch")
    monkeypatch.setattr(pytest.importorskip("torch"), "compile", lambda function, dynamic: function)
    result = measure(MlaPrologWorkload(shrunk("L2")))
    assert (result["peers_us"], result["peer_failures"]) == ({"torch.compile": 10}, {})


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr("cli.bench.mla_prolog.repeated", lambda pool, count: pool[np.arange(count) % (len(pool) - 1)])
    with pytest.raises(click.ClickException, match="wrong result"):
        measure(MlaPrologWorkload(shrunk("L1-int8")))


def test_the_layer_is_deepseek_v3s():
    assert MLA_PROLOG_SHAPES["L1"].weight_bytes == (7168 * (1536 + 576) + 1536 * 128 * 192 + 128 * 128 * 512) * 2
    assert MLA_PROLOG_SHAPES["L3"].flops == MLA_PROLOG_SHAPES["L1"].weight_bytes * 4096
