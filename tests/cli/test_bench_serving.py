"""The serving rows of `rtc-attn bench`, shrunk to run on NumPy."""

import json
import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import click
import numpy as np
import pytest
from click.testing import CliRunner

from cli import main
from cli.bench import serving
from cli.bench.serving import CONTEXT, SERVING_SHAPES, ServingWorkload
from cli.bench.workload import ALLOWED_8_BIT_ERROR, ALLOWED_ERROR, measure
from rtc_attn import paged_attention
from rtc_attn.core.targets import TARGETS, Chip

pytestmark = pytest.mark.usefixtures("h100")


def shrunk(name):
    """Still with more pages than the pool has, and with a last page that is not full."""
    shape = SERVING_SHAPES[name]
    kept = shape.sequences[:2] + shape.sequences[2:][-2:]
    sequences = tuple((min(q_len, 20), 150 + length // 500) for q_len, length in kept)
    heads = {"heads": shape.heads // 4, "kv_heads": min(shape.kv_heads, 2), "head_dim": 32}
    return replace(shape, sequences=sequences, shared_prefix=min(shape.shared_prefix, 64), **heads)


def keywords_of(name):
    return ServingWorkload(shrunk(name)).our_calls()["us"][0].keywords


@pytest.mark.parametrize("name", SERVING_SHAPES)
def test_the_timed_calls_pass_the_check(name):
    result = measure(ServingWorkload(shrunk(name)))
    assert (result["us"], result["peers_us"]) == (10, {})


@pytest.mark.parametrize("name", ["S3", "S10", "S14", "S16"])
def test_a_wrong_result_is_not_timed(name, monkeypatch):
    monkeypatch.setattr(serving, "repeated", lambda pool, count: pool[np.arange(count) % (len(pool) - 1)])
    with pytest.raises(click.ClickException, match="wrong result"):
        measure(ServingWorkload(shrunk(name)))


@pytest.mark.parametrize(("name", "change"), [("S9", {"causal": False}), ("S15", {"tree_mask": None})])
def test_a_wrong_mask_is_not_timed(name, change, monkeypatch):
    monkeypatch.setattr(serving, "paged_attention", lambda *arrays, **rest: paged_attention(*arrays, **rest | change))
    with pytest.raises(click.ClickException, match="wrong result"):
        measure(ServingWorkload(shrunk(name)))


def test_the_hints_are_those_of_an_engine():
    drafts, mixed, shared = map(keywords_of, ("S9", "S10", "S16"))
    assert (drafts["max_seqlen_q"], drafts["max_seqlen_k"], "plan" in drafts) == (4, CONTEXT, True)
    assert (mixed["max_seqlen_q"], mixed["max_seqlen_k"], "plan" in mixed) == (20, 166, False)
    assert shared["shared_prefix"] == 64


def test_the_tree_branches_and_a_node_sees_its_ancestors():
    tree = keywords_of("S15")["tree_mask"]
    assert 2 < tree.sum(axis=1).max() < len(tree)
    for node, row in enumerate(tree[1:], 1):
        *_, parent, last = np.flatnonzero(row)
        assert (last, row[:node].tolist()) == (node, tree[parent, :node].tolist())


def test_only_the_prefix_is_shared():
    work = ServingWorkload(shrunk("S16"))
    assert work.table.shape == (4, CONTEXT // 16)
    assert np.bincount(work.table[:, :11].ravel())[work.table[:, :11]].tolist() == [[4] * 4 + [1] * 7] * 4


def test_only_products_in_fp8_get_the_wide_bound():
    works = [ServingWorkload(shrunk(name)) for name in ("S13", "S13-fp8", "S14")]
    assert [(work.allowed_error, work.allowed_peer_error, work.uses_fp8_mma) for work in works] == [
        (ALLOWED_ERROR, ALLOWED_ERROR, False),
        (ALLOWED_ERROR, ALLOWED_8_BIT_ERROR, False),
        (ALLOWED_8_BIT_ERROR, ALLOWED_8_BIT_ERROR, True),
    ]


def test_the_work_counts_visible_pairs_and_a_shared_prefix_once():
    assert SERVING_SHAPES["S13"].flops == 4 * 32 * 128 * sum(range(32768 - 2047, 32768 + 1))
    assert SERVING_SHAPES["S16"].cache_bytes == (8192 + 256 * 256) * 8 * 128 * 2 * 2


def test_the_set_is_reported_and_drawn(monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(ServingWorkload, "standard_shapes", {name: shrunk(name) for name in SERVING_SHAPES})
    result = CliRunner().invoke(main, ["bench", "serving", "--json", "--plot", str(tmp_path / "plot.svg")])
    assert list(json.loads(result.stdout)["shapes"]) == list(SERVING_SHAPES)
    assert all(f"{name}: " in (tmp_path / "plot.svg").read_text() for name in SERVING_SHAPES)


def test_a_peer_gets_only_the_rows_that_it_takes(h100):
    def peers(name):
        return list(ServingWorkload(shrunk(name)).peers())

    h100.peers |= {"vllm", "flashinfer"}
    assert peers("S1") == ["vLLM's FA3", "FlashInfer fa2", "FlashInfer XQA"]
    assert peers("S9") == ["vLLM's FA3", "FlashInfer fa2"]
    assert peers("S15") == ["FlashInfer fa2"]
    h100.chip = Chip(TARGETS["sm_89"], 132)
    assert peers("S9") == ["FlashInfer fa2"]


@pytest.mark.parametrize(("module", "name"), [("vllm_flash_attn", "S10"), ("vllm.vllm_flash_attn", "S8")])
def test_flash_attention_3_is_found_under_either_name(h100, monkeypatch, module, name):
    pytest.importorskip("torch")

    def run(q, k, v, *, block_table, seqused_k, cu_seqlens_q, causal, fa_version, scheduler_metadata, **rest):
        assert (q.dtype, fa_version) == (k.dtype, 3)
        assert rest.items() <= scheduler_metadata.items()
        return paged_attention(q, k, v, block_table, seqused_k, cu_seqlens_q=cu_seqlens_q, causal=causal)

    h100.peers.add(module.partition(".")[0])
    monkeypatch.setitem(sys.modules, module, SimpleNamespace(flash_attn_varlen_func=run, get_scheduler_metadata=dict))
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "0")
    result = measure(ServingWorkload(shrunk(name)))
    assert (result["peers_us"], result["peer_failures"]) == ({"vLLM's FA3": 10}, {})
    assert module == "vllm_flash_attn" or os.environ["VLLM_NO_USAGE_STATS"] == "1"
