"""The block attention rows of `rtc-attn bench`, shrunk, with NumPy in CuPy's place and a clock that stands still."""

import sys
from dataclasses import replace

import click
import numpy as np
import pytest

from cli.bench import measure_block
from cli.bench.block import BLOCKS
from rtc_attn import block_attention


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    for module in ("bench.block", "bench.decode"):
        monkeypatch.setattr(f"cli.{module}.import_cupy", lambda: np)
    monkeypatch.setattr("cli.bench.decode.CYCLED_BYTES", 1)
    monkeypatch.setattr("cli.bench.decode.DISTINCT_TOKENS", 300)
    monkeypatch.setattr("cli.bench.decode.repeated", lambda pool, count: pool[np.arange(count) % len(pool)])
    monkeypatch.setattr("cli.bench.decode.to_host", lambda out: out.astype(np.float32))
    monkeypatch.setattr(sys.modules["cli.bench"], "microseconds_in_turns", lambda rivals: dict.fromkeys(rivals, 1.0))


def shrunk(name):
    return replace(BLOCKS[name], lengths=(192,) * 4, heads=8, kv_heads=2)


@pytest.mark.parametrize("name", BLOCKS)
def test_both_timed_calls_pass_the_check(name):
    assert measure_block(shrunk(name))["peers_us"] == {"paged_attention": 1.0}


def test_a_step_without_its_bias_is_not_timed(monkeypatch):
    monkeypatch.setattr(
        "cli.bench.block.block_attention", lambda *args, qkv_bias, **more: block_attention(*args, **more)
    )
    with pytest.raises(click.ClickException, match="wrong result"):
        measure_block(shrunk("D1-block"))
