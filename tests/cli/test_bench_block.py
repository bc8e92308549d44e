"""The block attention rows of `rtc-attn bench`, shrunk to run on NumPy."""

from dataclasses import replace

import click
import pytest

from cli.bench.block import BLOCK_SHAPES, BlockWorkload
from cli.bench.workload import measure
from rtc_attn import block_attention

pytestmark = pytest.mark.usefixtures("h100")


def shrunk(name):
    return replace(BLOCK_SHAPES[name], lengths=(192,) * 4, heads=8, kv_heads=2)


@pytest.mark.parametrize("name", BLOCK_SHAPES)
def test_both_timed_calls_pass_the_check(name):
    assert measure(BlockWorkload(shrunk(name)))["peers_us"] == {"paged_attention": 10}


def test_a_step_without_its_bias_is_not_timed(monkeypatch):
    monkeypatch.setattr(
        "cli.bench.block.block_attention", lambda *args, qkv_bias, **more: block_attention(*args, **more)
    )
    with pytest.raises(click.ClickException, match="wrong result"):
        measure(BlockWorkload(shrunk("D1-block")))
