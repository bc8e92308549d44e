"""The mask and variant rows of `rtc-attn bench`, shrunk, with NumPy in CuPy's place and a clock that stands still."""

import sys
from dataclasses import replace

import click
import numpy as np
import pytest

from cli.bench import _row, measure_mask, measure_prefill, measure_variant
from cli.bench.masks import MASKS, MaskShape
from cli.bench.prefill import PROMPTS, VARIANTS
from rtc_attn import attention

SMALL = {"length": 200, "heads": 4, "kv_heads": 2, "head_dim": 64, "v_dim": 64}


@pytest.fixture(autouse=True)
def bench(monkeypatch):
    monkeypatch.setattr("cli.bench.prefill.import_cupy", lambda: np)
    monkeypatch.setattr("cli.bench.prefill.CYCLED_BYTES", 1)
    monkeypatch.setattr("cli.bench.prefill.DISTINCT_TOKENS", 131)
    monkeypatch.setattr("cli.bench.prefill.repeated", lambda pool, count: pool[np.arange(count) % len(pool)])
    monkeypatch.setattr(
        "cli.bench.prefill.to_host", lambda x: x.astype("f4") if type(x) is np.ndarray else x.float().numpy()
    )
    module = sys.modules["cli.bench"]  # the command has its name in the package
    monkeypatch.setattr(module, "microseconds_in_turns", lambda rivals: dict.fromkeys(rivals, 1.0))
    return module


def shrunk(name):
    shape = MASKS[name]
    return replace(shape, **SMALL, documents=shape.documents and (60, 3, 137), window=shape.window and 20)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", MASKS)
def test_we_and_flex_attention_pass_the_check(name, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("torch"), "compile", lambda function, **options: function)
    monkeypatch.setattr("torch.nn.attention.flex_attention._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    result = measure_mask(shrunk(name))
    assert (result["peers_us"], result["peer_failures"]) == ({"FlexAttention": 1}, {})
    assert "TFLOP/s" in _row(name, result)


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_that_is_one_token_off_is_not_timed(name, monkeypatch):
    shape = shrunk(name)
    wrong = replace(shape, documents=shape.documents and (61, 2, 137), window=shape.window and 21).mask()
    monkeypatch.setattr(MaskShape, "mask", lambda self: wrong)
    with pytest.raises(click.ClickException, match="wrong result"):
        measure_mask(shape)


@pytest.mark.parametrize("name", MASKS)
def test_only_visible_pairs_count(name):
    assert shrunk(name).flops == shrunk(name).mask().to_dense().sum() * 4 * 4 * 64
    assert MASKS[name].mask().ranges.shape[2] == MASKS[name].length


@pytest.mark.parametrize("is_ignored", [False, True])
def test_the_variant_is_timed_only_if_it_caps(is_ignored, monkeypatch):
    def on_the_cpu(*arrays, softcap, variant=None, **keywords):
        if variant:
            assert softcap is None
            softcap = None if is_ignored else variant._values["cap"]
        return attention(*arrays, softcap=softcap, **keywords)

    monkeypatch.setattr("cli.bench.prefill.attention", on_the_cpu)
    shape = replace(VARIANTS["P1-softcap"], **SMALL)
    if is_ignored:
        with pytest.raises(click.ClickException, match="wrong result"):
            measure_variant(shape)
    else:
        assert measure_variant(shape)["peers_us"] == {"built-in softcap": 1}


@pytest.mark.parametrize("name", ["P1", "P2", "P1-paged"])
def test_the_plain_rows_pass_the_same_check(name, bench, monkeypatch):
    monkeypatch.setattr(bench, "prefill_peers_for", lambda work: {})
    assert measure_prefill(replace(PROMPTS[name], **SMALL | {"length": 64}))["us"] == 1
