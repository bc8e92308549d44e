"""The mask and variant rows of `rtc-attn bench`, shrunk to run on NumPy."""

from dataclasses import replace

import click
import pytest

from cli.bench import format_row
from cli.bench.masks import MASK_SHAPES, MaskBenchShape, MaskWorkload
from cli.bench.prefill import PREFILL_SHAPES, VARIANT_SHAPES, PrefillWorkload, VariantWorkload
from cli.bench.workload import measure
from rtc_attn import attention

SMALL = {"length": 200, "heads": 4, "kv_heads": 2, "head_dim": 64, "v_dim": 64}

pytestmark = pytest.mark.usefixtures("h100")


def shrunk(name):
    shape = MASK_SHAPES[name]
    return replace(shape, **SMALL, documents=shape.documents and (60, 3, 137), window=shape.window and 20)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", MASK_SHAPES)
def test_we_and_flex_attention_pass_the_check(name, h100, monkeypatch):
    h100.peers.add("torch")
    monkeypatch.setattr(pytest.importorskip("torch"), "compile", lambda function, **options: function)
    monkeypatch.setattr("torch.nn.attention.flex_attention._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    result = measure(MaskWorkload(shrunk(name)))
    assert (result["peers_us"], result["peer_failures"]) == ({"FlexAttention": 10}, {})
    assert "TFLOP/s" in format_row(name, result)


@pytest.mark.parametrize("name", MASK_SHAPES)
def test_a_mask_that_is_one_token_off_is_not_timed(name, monkeypatch):
    shape = shrunk(name)
    wrong = replace(shape, documents=shape.documents and (61, 2, 137), window=shape.window and 21).mask()
    monkeypatch.setattr(MaskBenchShape, "mask", lambda self: wrong)
    with pytest.raises(click.ClickException, match="wrong result"):
        measure(MaskWorkload(shape))


@pytest.mark.parametrize("name", MASK_SHAPES)
def test_only_visible_pairs_count(name):
    assert shrunk(name).flops == shrunk(name).mask().to_dense().sum() * 4 * 4 * 64
    assert MASK_SHAPES[name].mask().ranges.shape[2] == MASK_SHAPES[name].length


@pytest.mark.parametrize("is_ignored", [False, True])
def test_the_variant_is_timed_only_if_it_caps(is_ignored, monkeypatch):
    def on_the_cpu(*arrays, softcap, variant=None, **keywords):
        if variant:
            assert softcap is None
            softcap = None if is_ignored else variant._values["cap"]
        return attention(*arrays, softcap=softcap, **keywords)

    monkeypatch.setattr("cli.bench.prefill.attention", on_the_cpu)
    shape = replace(VARIANT_SHAPES["P1-softcap"], **SMALL)
    if is_ignored:
        with pytest.raises(click.ClickException, match="wrong result"):
            measure(VariantWorkload(shape))
    else:
        assert measure(VariantWorkload(shape))["peers_us"] == {"built-in softcap": 10}


@pytest.mark.parametrize("name", ["P1", "P2", "P1-paged"])
def test_the_plain_rows_pass_the_same_check(name):
    assert measure(PrefillWorkload(replace(PREFILL_SHAPES[name], **SMALL | {"length": 64})))["us"] == 10
