"""Each type of model in transformers matches eager attention, or is refused by name. `--every-model` runs them all."""

import copy
import itertools
import json
import warnings
from unittest import mock

import pytest

from rtc_attn.ops.attention import api
from rtc_attn.ops.sparse_attention import api as sparse_api

try:
    import torch
    import transformers

    from rtc_attn.integrations.transformers import PagedCache
    from tests.support import tiny_models
except ImportError:
    transformers = None

pytestmark = pytest.mark.usefixtures("inference")

SAMPLE = {
    "bert": "match",
    "t5": "match",  # a position bias, and cross-attention
    "deepseek_v4": "match",  # computes with its mask
    "doge": "match",  # does so in a decode step
    "gemma4_text": "match",  # slices it
    "moshi": "match",  # its window is only in its cache
    "kosmos_2_5_vision_model": "match",  # takes its function from an attribute of the interface
    "deepseek_v32": "match",  # an indexer
    "falcon": "match",  # calls PyTorch's attention itself in older versions
    "sam_vision_model": "match",  # does so from a table of layer classes
    "data2vec-vision": "match",
    "inkling2_text": "match",  # a sink per token
    "siglip_vision_model": "match in part",  # its pooling head has PyTorch's own layer
    "mpnet": "refused",
    "bloom": "refused",
    "deberta-v2": "refused",  # makes its own masks
    "git": "refused",  # its table has only eager attention
}
# Where eager attention and sdpa disagree, and sdpa is right.
LIKE_SDPA = {
    "recurrent_gemma",  # it reads what padding attends to, which in eager attention includes later tokens
    "blt_global_transformer",  # without the mask of the whole model, eager attention forgets that it is causal
}


def pytest_generate_tests(metafunc):
    if "kind" in metafunc.fixturenames:
        is_sweep = transformers and metafunc.config.getoption("--every-model")
        metafunc.parametrize("kind", tiny_models.MODEL_TYPES if is_sweep else SAMPLE)


def assert_close(results, expected):
    for got, wanted in zip(results, expected, strict=True):
        is_plain = wanted.abs() < 1e30  # and not a logit that the model hides
        torch.testing.assert_close(got[is_plain], wanted[is_plain], rtol=0, atol=2e-4 * wanted[is_plain].abs().max())


def is_refused(build):
    """Only a model that sdpa refuses may be."""
    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            build("rtc_attn")
        except ValueError as error:
            assert 'cannot use rtc_attn; load it with attn_implementation="eager"' in str(error)
            with pytest.raises(ValueError, match="does not support an attention implementation"):
                build("sdpa")
            return True
    return False


def first_that_runs(builds):
    errors = []
    for build in builds:
        try:
            return build, tiny_models.runs_of(build("eager"))
        except Exception as error:
            errors.append(error)
    raise tiny_models.Unbuildable(f"it loads, but does not run: {errors[0]!r}")


def assert_pages_match_or_are_refused(model, run, expected):
    try:
        assert_close(run(model, past_key_values=PagedCache(model, 8)), expected)
    except ValueError as error:
        assert "PagedCache" in str(error)


def outcome_of(kind):
    builds = tiny_models.builders(kind)
    if is_refused(first := next(builds)):
        return "refused"
    build, runs = first_that_runs(itertools.chain([first], builds))
    if kind in LIKE_SDPA:
        runs = tiny_models.runs_of(build("sdpa"))
    if kind.startswith("moonshine_streaming"):  # with no mask, eager attention forgets the windows that its layers name
        del runs["unpadded"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = build("rtc_attn")
    keeps_some = any("keeps its own attention" in str(warning.message) for warning in caught)
    with (
        mock.patch.object(api, "ATTENTION", wraps=api.ATTENTION) as dense,
        mock.patch.object(sparse_api, "SPARSE_ATTENTION", wraps=sparse_api.SPARSE_ATTENTION) as sparse,
    ):
        for run, expected in runs.values():
            assert_close(run(model), expected)
    if not (dense.called or sparse.called):
        assert keeps_some or not any("Attention" in type(layer).__name__ for layer in model.modules())
        return "no attention for us"
    if "decode" in runs:
        assert_pages_match_or_are_refused(model, *runs["decode"])
    return "match in part" if keeps_some else "match"


def test_a_model_matches_eager_attention_or_is_refused(kind, record_property):
    if kind not in tiny_models.MODEL_TYPES:
        pytest.skip("this version of transformers lacks the model")
    try:
        outcome = outcome_of(kind)
    except tiny_models.Unbuildable as error:
        assert kind not in SAMPLE, error
        pytest.skip("no tiny model of this type runs, even with eager attention")
    record_property("outcome", outcome)
    assert outcome == SAMPLE.get(kind, outcome)


def test_a_refused_switch_changes_nothing():
    for kind in ("bloom", "bigbird_pegasus"):
        model = next(tiny_models.builders(kind))("eager")
        with pytest.raises(ValueError, match='cannot use rtc_attn; load it with attn_implementation="eager"'):
            model.set_attn_implementation("rtc_attn")
        assert {part.config._attn_implementation for part in model.modules() if hasattr(part, "config")} == {"eager"}


def test_a_model_with_a_refused_part_loads_as_the_error_says():
    vision = {"model_type": "vitdet", "num_hidden_layers": 1}
    config = transformers.LlavaConfig(vision_config=vision, text_config={"num_hidden_layers": 1})
    way_out = {"text_config": "rtc_attn", "vision_config": "eager"}
    with torch.device("meta"):
        with pytest.raises(ValueError, match=f"VitDetModel has no layer.*attn_implementation={json.dumps(way_out)}"):
            transformers.AutoModel.from_config(copy.deepcopy(config), attn_implementation="rtc_attn")
        model = transformers.AutoModel.from_config(config, attn_implementation=way_out)
    assert model.language_model.config._attn_implementation == "rtc_attn"


def test_a_layer_that_calls_pytorch_follows_its_model():
    model, image = next(tiny_models.builders("aimv2_vision_model"))("sdpa"), torch.randn(1, 3, 56, 56)

    def calls(model):
        with mock.patch.object(api, "ATTENTION", wraps=api.ATTENTION) as ours:
            model(image)
        return ours.call_count

    model.set_attn_implementation("rtc_attn")
    twin = copy.deepcopy(model)
    model.set_attn_implementation("sdpa")
    assert (calls(model), calls(twin)) == (0, 3)  # two layers and the pooling head
