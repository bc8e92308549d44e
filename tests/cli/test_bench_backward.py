"""The backward rows of `rtc-attn bench`, shrunk to run on NumPy."""

from dataclasses import replace

import click
import pytest

from cli.bench import format_row
from cli.bench.backward import BACKWARD_SHAPES, BackwardWorkload
from cli.bench.workload import measure
from rtc_attn import attention_backward

pytestmark = pytest.mark.usefixtures("h100")


@pytest.fixture(autouse=True)
def _timed(monkeypatch):
    monkeypatch.setattr(BackwardWorkload, "own_timer", staticmethod(lambda calls: 10.0))


def shrunk(name):
    documents = {"documents": (60, 3, 137)} if name == "B8" else {}
    return replace(BACKWARD_SHAPES[name], batch=1 if documents else 2, length=200, heads=4, kv_heads=2, **documents)


@pytest.mark.parametrize("name", ["B2", "B7", "B8"])
def test_a_row_passes_its_check_and_times_the_deterministic_mode(name):
    result = measure(BackwardWorkload(shrunk(name)))
    assert result["tflop_per_s"] == shrunk(name).flops * 2.5 / 10e6
    assert "ours if deterministic 10.0" in format_row(name, result)


def test_a_peers_autograd_passes_the_check(h100):
    pytest.importorskip("torch")
    h100.peers.add("torch")
    assert "PyTorch's FA2" in measure(BackwardWorkload(shrunk("B1")))["peers_us"]


@pytest.mark.parametrize("name", ["dq", "dk", "dv"])
def test_a_wrong_gradient_is_not_timed(name, monkeypatch):
    def spoiled(*arrays, **keywords):
        grads = attention_backward(*arrays, **keywords)
        return grads._replace(**{name: -getattr(grads, name)}) if "mask" in keywords else grads

    monkeypatch.setattr("cli.bench.backward.attention_backward", spoiled)
    with pytest.raises(click.ClickException, match="wrong result"):
        measure(BackwardWorkload(shrunk("B1")))
