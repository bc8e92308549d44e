"""`generate` over a PagedCache against a DynamicCache, and what a DynamicCache costs the host."""

import copy
import functools

import pytest

from tests.support.backends import Emulated
from tests.support.decoders import MODELS, PROMPT, SIZES, assert_matches_eager, batch, generation_logits, tiny
from tests.support.emulated_tensors import emulate_tensors

try:
    import torch
    import transformers

    from rtc_attn.integrations.transformers import PagedCache
except ImportError:
    transformers = None

# Newer versions of transformers prefer the name `cache`, which older ones do not know.
pytestmark = [
    pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated"),
    pytest.mark.usefixtures("inference"),
]


def exact(kind="llama"):
    return tiny(kind, dtype="float32")


def other(kind, **fields):
    config = transformers.AutoConfig.for_model(kind, **SIZES | fields)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="rtc_attn").eval()


def generated(model, cache, padding="left", rows=slice(None), **options):
    tokens, is_real = (x[rows] for x in batch(padding))
    torch.manual_seed(0)
    options = {"max_new_tokens": 14, "return_dict_in_generate": True, "output_logits": True, **options}
    result = model.generate(tokens, attention_mask=is_real, past_key_values=cache, **options)
    return result.sequences, torch.stack(result.logits)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def paged_logits(model, padding, dtype=None):
    return generation_logits(model, padding, past_key_values=PagedCache(model, 6, dtype))


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("padding", ["none", "left", "holes"])
def test_generation(place, kind, padding):
    runs = (functools.partial(run, padding=padding) for run in (generation_logits, paged_logits))
    assert_matches_eager(kind, place, *runs)


@pytest.mark.parametrize("dtype", ["int8", "fp8_e4m3"])
def test_an_8_bit_cache_errs_as_one_that_rounds_each_token(place, dtype):
    class Rounding(transformers.DynamicCache):
        def update(self, keys, values, *args, **keywords):
            return super().update(rounded(keys), rounded(values), *args, **keywords)

    def rounded(x):
        scale = x.float().abs().amax(-1, keepdim=True) / (127 if dtype == "int8" else 448)
        stored = (x / scale).round() if dtype == "int8" else (x / scale).to(torch.float8_e4m3fn).float()
        return (stored * scale).to(x.dtype)

    wanted = generation_logits(tiny("llama", place, "eager", "float32"), "left")
    plain = generation_logits(tiny("llama", place, "eager"), "left", past_key_values=Rounding())
    ours = paged_logits(model := tiny("llama", place), "left", dtype)
    assert (ours - wanted).norm(dim=-1).max() <= 2 * (plain - wanted).norm(dim=-1).max()
    assert not ours.equal(paged_logits(model, "left"))


def test_the_kernels_serve_it(monkeypatch):
    backend = Emulated("sm_90a")
    emulate_tensors(monkeypatch, backend.gpu)
    runs = (functools.partial(run, padding="left") for run in (generation_logits, paged_logits))
    specs = backend.specs_launched(assert_matches_eager, "llama", "cpu", *runs)
    assert {"append_kv", "paged_decode"} <= {spec.kernel for spec in specs}


@pytest.mark.parametrize("options", [{"do_sample": True, "num_return_sequences": 2}, {"num_beams": 3}], ids=str)
@pytest.mark.parametrize(("kind", "padding"), [("llama", "none"), ("gemma2", "left")])
def test_sampling_and_beam_search(kind, padding, options):
    model = exact(kind)
    cache = PagedCache(model, 27)
    assert_same(generated(model, cache, padding, **options), generated(model, None, padding, **options))
    if "num_beams" in options:  # nine sequences of three pages each, of which the beams of a prompt share the first
        assert cache.free_pages >= 6
    cache.reset()
    assert (cache.free_pages, cache.get_seq_length()) == (27, 0)


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_assisted_decoding_crops_the_rejected_drafts(kind):
    model, assistant = exact(kind), other("llama")
    assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    cache = PagedCache(model, 3)
    got = generated(model, cache, "none", slice(1), assistant_model=assistant)
    assert_same(got, generated(model, None, "none", slice(1)))
    assert cache.get_seq_length() == got[0].shape[1] - 1


def test_a_second_call_and_a_copy_continue_the_first():
    model = exact("gemma2")
    cache, (tokens, is_real) = PagedCache(model, 9), batch("left")
    with torch.inference_mode():
        positions = (is_real.cumsum(-1) - 1).clamp(min=0)[:, :11]
        model(tokens[:, :11], attention_mask=is_real[:, :11], position_ids=positions, past_key_values=cache)
    twin, expected = copy.deepcopy(cache), generated(model, None)
    assert_same(generated(model, cache), expected)
    assert twin.get_seq_length() == 11
    assert_same(generated(model, twin), expected)
    cache.crop(PROMPT - 1 - cache.get_seq_length())
    assert_same(generated(model, cache), expected)


def test_rows_are_repeated_and_selected_without_a_copy():
    model, tokens = exact(), batch("none")[0]
    cache = PagedCache(model, 5)
    model(tokens[:, :16], past_key_values=cache)
    cache.batch_repeat_interleave(2)
    assert cache.free_pages == 2
    with pytest.raises(ValueError, match=r"holds 6 sequences, and the batch has 3; call its reset\(\)"):
        model(tokens[:, 16:], past_key_values=cache)
    cache.batch_select_indices(torch.tensor([5, 0, 1]))
    assert cache.free_pages == 3
    assert_same(model(tokens[[2, 0, 0], 16:], past_key_values=cache).logits, model(tokens[[2, 0, 0]]).logits[:, 16:])


def test_right_padding_and_packed_documents():
    model, (tokens, is_real) = exact("gpt_oss"), batch("right")
    starts = torch.tensor([0, 7, 20, 40, 43, 60])
    for keywords in ({"attention_mask": is_real}, {"cu_seq_lens_q": starts}):
        assert_same(*(model(tokens, past_key_values=c, **keywords).logits for c in (PagedCache(model, 6), None)))


def test_running_out_of_pages_leaves_it_usable():
    model, tokens = exact(), batch("none")[0]
    cache = PagedCache(model, 4)
    with pytest.raises(MemoryError, match="4 of 4 are free, too few to take 3 sequences from 0 to 20 tokens"):
        model(tokens, past_key_values=cache)
    with pytest.raises(MemoryError, match=r"from 32 to 33 tokens.*larger num_pages"):
        generated(model, cache, "none", slice(2))
    assert [layer.get_seq_length() for layer in cache.layers] == [32, 32]
    cache.crop(-20)
    assert_same(model(tokens[:2, 12:], past_key_values=cache).logits, model(tokens[:2]).logits[:, 12:])


def test_a_recurrent_layer_that_ran_ahead_needs_a_reset():
    model, tokens = other("lfm2", layer_types=["conv", "full_attention"]), batch("none")[0][:1]
    cache = PagedCache(model, 1)
    with pytest.raises(MemoryError, match="out of pages"):
        model(tokens, past_key_values=cache)
    with pytest.raises(ValueError, match=r"after a recurrent layer took a step; call its reset\(\)"):
        model(tokens[:, :9], past_key_values=cache)
    cache.reset()
    assert_same(model(tokens[:, :9], past_key_values=cache).logits, model(tokens[:, :9]).logits)


def test_layers_that_differ_share_keys_or_are_recurrent():
    kinds = ["sliding_attention", "full_attention"] * 2
    fields = {"num_hidden_layers": 4, "layer_types": kinds, "num_kv_shared_layers": 2, "sliding_window": 8}
    gemma = other("gemma4_text", vocab_size_per_layer_input=96, global_head_dim=128, **fields)
    for model in (gemma, other("lfm2", layer_types=["conv", "full_attention"])):
        options = {"num_beams": 2, "max_new_tokens": 4}
        assert_same(generated(model, PagedCache(model, 12), **options), generated(model, None, **options))


def test_refusals():
    model, tokens = exact(), batch("none")[0]
    for error, message, arguments in [
        (TypeError, "model is a LlamaConfig", (model.config, 4)),
        (ValueError, "num_pages is 0", (model, 0)),
        (TypeError, "dtype is", (model, 4, "int32")),
        (TypeError, r"needs 8 bits, nvfp4 or the model's torch\.float32", (model, 4, torch.float16)),
        (ValueError, r'call model\.set_attn_implementation\("rtc_attn"\)', (tiny("llama", "cpu", "eager"), 4)),
    ]:
        with pytest.raises(error, match=message):
            PagedCache(*arguments)
    with torch.device("meta"):
        t5 = transformers.T5Model(transformers.T5Config(num_layers=1, attn_implementation="rtc_attn"))
        indexed = other("deepseek_v32", num_key_value_heads=8)
    for unserved, message in ((t5, "T5Model is an encoder-decoder"), (indexed, "caches more than keys and values")):
        with pytest.raises(ValueError, match=message):
            PagedCache(unserved, 4)

    splits_its_values, cache = other("diffllama"), PagedCache(model, 6)
    with pytest.raises(ValueError, match=r"computes with its cached keys or values.*needs a DynamicCache"):
        splits_its_values(tokens, past_key_values=PagedCache(splits_its_values, 6))
    model.model.layers[0].self_attn.attention_dropout = 0.5
    with pytest.raises(ValueError, match=r"dropout is 0\.5, which a PagedCache cannot serve"):
        model.train()(tokens, past_key_values=cache)
    with torch.enable_grad(), pytest.raises(Exception, match=r"paged_attention.* no gradient"):
        model.eval()(tokens, past_key_values=PagedCache(model, 6)).logits.sum().backward()


@pytest.mark.parametrize("padding", ["none", "left"])
def test_a_growing_dynamic_cache_is_not_planned_at_every_step(padding, monkeypatch, unprepared, preparations):
    emulate_tensors(monkeypatch, Emulated("sm_90a").gpu)
    tokens, is_real = batch(padding, length=60)

    def run(model):
        cache, logits = transformers.DynamicCache(config=model.config), []
        for begin, end in zip([0, *range(PROMPT, 60)], range(PROMPT, 61), strict=True):
            mask = None if padding == "none" else is_real[:, :end]
            logits.append(model(tokens[:, begin:end], attention_mask=mask, past_key_values=cache).logits[:, -1])
        return torch.stack(logits)

    assert_matches_eager("llama", "cpu", run)
    assert len(preparations) == 6  # for 40 steps: the prompt, four plain plans and one trace
