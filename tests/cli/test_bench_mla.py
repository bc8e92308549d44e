"""The MLA rows of `rtc-attn bench`, shrunk, with NumPy in CuPy's place and a clock that stands still."""

import sys
from dataclasses import replace

import click
import numpy as np
import pytest

from cli.bench import measure_mla
from cli.bench.mla import BLOCK_SIZE, LATENTS, Latents
from rtc_attn.core.dtypes import Dtype


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr("cli.bench.mla.import_cupy", lambda: np)
    monkeypatch.setattr("cli.bench.mla.repeated", lambda pool, count: pool[np.arange(count) % len(pool)])
    monkeypatch.setattr("cli.bench.mla.to_host", lambda out: out.astype(np.float32))
    bench = sys.modules["cli.bench"]  # the command has its name in the package
    monkeypatch.setattr(bench, "mla_peers_for", lambda work: {})
    monkeypatch.setattr(bench, "microseconds_in_turns", lambda rivals: dict.fromkeys(rivals, 1.0))


def shrunk(name):
    """Still with more pages than the pool has, and for M7 more tokens."""
    shape = LATENTS[name]
    batch = min(shape.batch, 35)
    length = 70 // batch * BLOCK_SIZE
    return replace(shape, batch=batch, length=length, heads=2, q_len=min(shape.q_len, 70), topk=min(shape.topk, 40))


@pytest.mark.parametrize("name", LATENTS)
def test_the_timed_calls_pass_the_check(name):
    result = measure_mla(shrunk(name))
    assert ("us_without_plan" in result) == (name not in ("M6", "M7"))


@pytest.mark.parametrize("name", ["M3", "M6"])
def test_a_wrong_result_is_not_timed(name, monkeypatch):
    monkeypatch.setattr("cli.bench.mla.repeated", lambda pool, count: pool[np.arange(count) % (len(pool) - 1)])
    with pytest.raises(click.ClickException, match="wrong result"):
        measure_mla(shrunk(name))


def test_a_token_lists_distinct_slots_of_its_own_sequence():
    work = Latents(shrunk("M6"))
    for token, slots in enumerate(work.slots):
        assert len(set(slots)) == 40
        assert set(slots // BLOCK_SIZE) <= set(work.table[token // 2])


def test_packed_rows_have_the_smallest_power_of_two_that_fits():
    rows = Latents(shrunk("M6")).caches[0]
    largest = np.abs(rows[..., :512].view(Dtype.fp8_e4m3.numpy).astype(np.float32)).reshape(-1, 128).max(-1)
    assert 224 <= largest.min() <= largest.max() <= 448
    assert (np.frexp(rows[..., 512:528].view(np.float32))[0] == 0.5).all()


def test_the_work_is_counted_as_flashmla_counts_it():
    assert LATENTS["M1"].moved_bytes == (128 * 4096 * 576 + 128 * 16 * (576 + 512)) * 2
    assert LATENTS["M3"].flops == 2 * 128 * 2 * 128 * 4096 * (576 + 512)
    assert LATENTS["M7"].flops == 2 * 4096 * 128 * 2048 * (576 + 512)
