"""The rows of sparse models in `rtc-attn bench`, shrunk to run on NumPy."""

from dataclasses import replace

import click
import pytest

from cli.bench import format_row
from cli.bench.sparse import SelectionWorkload, SparseWorkload
from cli.bench.workload import measure

ROWS = {name: kind for kind in (SelectionWorkload, SparseWorkload) for name in kind.standard_shapes}

pytestmark = [pytest.mark.usefixtures("h100"), pytest.mark.parametrize("name", ROWS)]


def shrunk(name):
    shape = ROWS[name].standard_shapes[name]
    return ROWS[name](replace(shape, batch=2, q_len=min(shape.q_len, 5), length=700, entries=3))


def test_a_row_passes_its_check_and_a_decode_has_a_bandwidth(name):
    line = format_row(name, measure(work := shrunk(name)))
    assert ("TFLOP/s" in line, "GB/s" in line) == (True, work.shape.q_len == 1)


def test_a_call_on_other_pages_is_not_timed(name):
    work = shrunk(name)
    work.batch = work.batch[0][:, ::-1], work.batch[1]
    with pytest.raises(click.ClickException, match="wrong result"):
        measure(work)


def test_sparse_attention_is_timed_beside_dense_attention(name):
    peers = {"X3": ["dense decode"], "X4": ["dense decode"], "X5": ["dense prefill"]}.get(name, [])
    assert list(measure(shrunk(name))["peers_us"]) == peers
