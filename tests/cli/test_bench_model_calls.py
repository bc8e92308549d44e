"""The rows of real models' calls in `rtc-attn bench`, shrunk to run on NumPy."""

import functools
from dataclasses import replace

import click
import pytest

from cli.bench import format_row
from cli.bench.model_calls import MODEL_CALL_SHAPES, ModelCallWorkload
from cli.bench.peers import sdpa_of
from cli.bench.workload import measure
from rtc_attn import attention

PEERS = {"W5": ["SDPA"], "W6": [], "W7": ["FlexAttention"], "W10": []}

pytestmark = pytest.mark.usefixtures("h100")


def shrunk(name):
    shape = MODEL_CALL_SHAPES[name]
    return replace(shape, batch=3, length=60, heads=4, kv_heads=4 * shape.kv_heads // shape.heads)


@pytest.mark.parametrize("name", MODEL_CALL_SHAPES)
def test_we_and_pytorch_pass_the_check(name, h100, monkeypatch):
    h100.peers.add("torch")
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    monkeypatch.setattr(
        "cli.bench.model_calls.sdpa_of", lambda _, *rest: sdpa_of("MATH", *rest)
    )  # the CPU has no cuDNN
    result = measure(ModelCallWorkload(shrunk(name)))
    assert (list(result["peers_us"]), result["peer_failures"]) == (PEERS.get(name, ["cuDNN"]), {})
    assert "TFLOP/s" in format_row(name, result)


@pytest.mark.parametrize("name", ["W7", "W8", "W9"])
def test_a_call_that_ignores_its_rule_is_not_timed(name, monkeypatch):
    work = ModelCallWorkload(shrunk(name))
    monkeypatch.setattr(work, "our_calls", lambda: {"us": [lambda: attention(*work.inputs[0], causal=True)]})
    with pytest.raises(click.ClickException, match="wrong result"):
        measure(work)
