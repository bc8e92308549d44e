"""The MLA rows of `rtc-attn bench`, shrunk to run on NumPy."""

from dataclasses import replace

import click
import numpy as np
import pytest

from cli.bench.mla import BLOCK_SIZE, MLA_SHAPES, MlaWorkload
from cli.bench.workload import measure
from rtc_attn.core.dtypes import Dtype

pytestmark = pytest.mark.usefixtures("h100")


def shrunk(name):
    """Still with more pages than the pool has, and for M7 more tokens."""
    shape = MLA_SHAPES[name]
    batch = min(shape.batch, 35)
    length = 70 // batch * BLOCK_SIZE
    return replace(shape, batch=batch, length=length, heads=2, q_len=min(shape.q_len, 70), topk=min(shape.topk, 40))


@pytest.mark.parametrize("name", MLA_SHAPES)
def test_the_timed_calls_pass_the_check(name):
    result = measure(MlaWorkload(shrunk(name)))
    assert ("us_without_plan" in result) == (name not in ("M6", "M7"))


@pytest.mark.parametrize("name", ["M3", "M6"])
def test_a_wrong_result_is_not_timed(name, monkeypatch):
    monkeypatch.setattr("cli.bench.mla.repeated", lambda pool, count: pool[np.arange(count) % (len(pool) - 1)])
    with pytest.raises(click.ClickException, match="wrong result"):
        measure(MlaWorkload(shrunk(name)))


def test_a_token_lists_distinct_slots_of_its_own_sequence():
    work = MlaWorkload(shrunk("M6"))
    for token, slots in enumerate(work.slots):
        assert len(set(slots)) == 40
        assert set(slots // BLOCK_SIZE) <= set(work.table[token // 2])


def test_packed_rows_have_the_smallest_power_of_two_that_fits():
    rows = MlaWorkload(shrunk("M6")).caches[0]
    largest = np.abs(rows[..., :512].view(Dtype.fp8_e4m3.numpy).astype(np.float32)).reshape(-1, 128).max(-1)
    assert 224 <= largest.min() <= largest.max() <= 448
    assert (np.frexp(rows[..., 512:528].view(np.float32))[0] == 0.5).all()


def test_the_work_is_counted_as_flashmla_counts_it():
    assert MLA_SHAPES["M1"].moved_bytes == (128 * 4096 * 576 + 128 * 16 * (576 + 512)) * 2
    assert MLA_SHAPES["M3"].flops == 2 * 128 * 2 * 128 * 4096 * (576 + 512)
    assert MLA_SHAPES["M7"].flops == 2 * 4096 * 128 * 2048 * (576 + 512)
