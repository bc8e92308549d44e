"""Models through our back end against eager attention."""

import functools
import itertools
import subprocess
import sys
from unittest import mock

import pytest

from tests.support.backends import make_backend
from tests.support.decoders import MODELS, NEW, PADDINGS, PROMPT, assert_matches_eager, batch, generation_logits, tiny
from tests.support.hub import smollm2
from tests.support.internals import forget_prepared_calls

try:
    import torch
    import transformers
    from transformers import masking_utils

    import rtc_attn.integrations.transformers  # noqa: F401
    from rtc_attn.integrations.transformers import documents as transformers_documents
    from rtc_attn.integrations.transformers.forward import compute_dtype
    from rtc_attn.integrations.transformers.layer_mask import LayerMask
except ImportError:
    transformers = None

pytestmark = pytest.mark.usefixtures("inference")


def test_smollm2_generates_the_tokens_of_eager_attention():
    name = smollm2()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="rtc_attn", dtype=torch.float32)
    prompts = ["The capital of France is", "Once upon a time, in a village by the sea, there lived", "1, 2,"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    ours = model.generate(**inputs, max_new_tokens=12, do_sample=False)
    model.set_attn_implementation("eager")
    assert ours.tolist() == model.generate(**inputs, max_new_tokens=12, do_sample=False).tolist()
    assert "Paris" in tokenizer.decode(ours[0])


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(("padding", "cache"), [("none", None), ("left", None), ("left", "static"), ("holes", None)])
def test_generation(place, kind, padding, cache):
    options = {"cache_implementation": cache, "disable_compile": True}
    assert_matches_eager(kind, place, functools.partial(generation_logits, padding=padding, **options))


@pytest.mark.parametrize("kind", MODELS)
def test_a_compiled_prompt(place, kind):
    tokens, is_real = batch("holes", place)
    backend = "inductor" if place == "cuda" else "aot_eager"

    def run(model):
        return model(tokens, attention_mask=is_real, use_cache=False).logits[is_real.bool()]

    assert_matches_eager(kind, place, run, lambda model: run(torch.compile(model, fullgraph=True, backend=backend)))


def test_generation_compiled_with_a_static_cache(place):
    """On a GPU, `generate` replays a CUDA graph."""
    how = {} if place == "cuda" else {"backend": "aot_eager", "mode": None}
    config = transformers.CompileConfig(fullgraph=True, **how)
    config._compile_all_devices = True
    counts = torch._dynamo.utils.counters
    counts.clear()
    run = functools.partial(generation_logits, padding="left")
    assert_matches_eager("llama", place, run, lambda m: run(m, cache_implementation="static", compile_config=config))
    assert (counts["stats"]["unique_graphs"], counts["inductor"]["cudagraph_skips"]) == (1, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["DynamicCache", "StaticCache"])
def test_a_padded_decode_step_does_not_wait(cache):
    make_backend("torch")
    config, (_, is_real) = tiny("llama").config, batch("left", "cuda")
    cache = getattr(transformers, cache)(config=config, **({"max_cache_len": 32} if cache == "StaticCache" else {}))
    q, kv = (torch.randn(3, *shape, 64, device="cuda").bfloat16() for shape in ((8, 1), (2, PROMPT)))
    cache.update(kv[:, :, 1:], kv[:, :, 1:], 0)

    def step():
        mask = masking_utils.create_causal_mask(config, q[:, 0], is_real, cache)
        attend(q, *cache.update(kv[:, :, :1], kv[:, :, :1], 0), mask, **hints)

    hints = {"position_ids": is_real[:, :1], "seq_idx": is_real[:, :1], "cu_seq_lens_q": torch.arange(4, device="cuda")}
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def attend(q, k, v, mask, **keywords):
    return transformers.AttentionInterface()["rtc_attn"](None, q, k, v, mask, **keywords)[0]


def assert_same_mask(make, q_len, bias=False):
    """Attention under our form of a mask, against float64 under the dense one, in the rows that see a key."""
    ours, dense = (make(name) for name in ("rtc_attn", "eager"))
    kv_len = ours.shape[3]
    q, k, v = (torch.randn(3, 2, length, 8, dtype=torch.float64) for length in (q_len, kv_len, kv_len))
    visible = torch.ones(3, 1, q_len, kv_len, dtype=torch.bool) if dense is None else dense == 0
    added = torch.randn(1, 2, q_len, kv_len, dtype=torch.float64) * bias
    expected = (q @ k.mT / 8**0.5 + added).masked_fill(~visible, -torch.inf).softmax(-1) @ v
    got, rows = attend(q, k, v, ours, position_bias=added if bias else None), visible[:, 0].any(-1)
    torch.testing.assert_close(got[rows], expected.transpose(1, 2)[rows])
    assert (make("rtc_attn") == 0).equal(visible)  # for a model that computes with it
    return ours


def mask_maker(kind, q_len, is_real, *cache, **keywords):
    def make(implementation):
        config = transformers.PreTrainedConfig(sliding_window=6, attention_chunk_size=4)
        config._attn_implementation = implementation
        create = getattr(masking_utils, f"create_{kind}_mask")
        return create(config, torch.empty(3, q_len, 0), is_real, *cache or [None], **keywords)

    return make


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("kind", ["causal", "sliding_window_causal", "chunked_causal"])
def test_masks_over_every_cache(kind, padding):
    layers = transformers.cache_utils
    kinds = [layers.DynamicLayer, functools.partial(layers.StaticLayer, 32)]
    if kind != "causal":
        size = 4 if kind == "chunked_causal" else 6
        kinds += [lambda: layers.DynamicSlidingWindowLayer(size), lambda: layers.StaticSlidingWindowLayer(32, size)]
    is_real = batch(padding, length=PROMPT + NEW)[1]
    for layer, steps in itertools.product(kinds, [(2, 1, 2, 3, 1, 11, 1, 3), (PROMPT, 1, 1)]):
        cache = transformers.Cache(layers=[layer()])
        for q_len, end in zip(steps, itertools.accumulate(steps), strict=True):
            make = mask_maker(kind, q_len, None if padding == "none" else is_real[:, :end], cache)
            mask = assert_same_mask(make, q_len, bias=q_len == 3)
            assert isinstance(mask, LayerMask)
            if padding in ("none", "left") and q_len > 1 and kind != "chunked_causal" and end > 19:
                assert mask.columns is None
            cache.update(*[torch.zeros(3, 2, q_len, 8)] * 2, 0)


@pytest.mark.parametrize("padding", PADDINGS)
def test_encoder_masks(padding):
    is_real = None if padding == "none" else batch(padding)[1]
    for kind, bias in itertools.product(("bidirectional", "bidirectional_sliding_window"), (False, True)):
        assert isinstance(assert_same_mask(mask_maker(kind, PROMPT, is_real), PROMPT, bias), LayerMask)
        for q_len in (1, 5):  # cross-attention
            assert_same_mask(mask_maker(kind, q_len, is_real, torch.empty(3, PROMPT, 0)), q_len, bias)


@pytest.mark.parametrize("kind", ["causal", "sliding_window_causal"])
def test_overlays(kind):
    def form(is_real, **overlay):
        return type(assert_same_mask(mask_maker(kind, PROMPT, is_real, **overlay), PROMPT, bias=True))

    is_real, packed = batch("left")[1], torch.cat([torch.arange(7), torch.arange(13)])[None]
    assert form(None, position_ids=packed) is LayerMask
    assert form(is_real, or_mask_function=lambda b, h, i, j: (i < 10) & (j < 10)) is LayerMask
    assert form(is_real, and_mask_function=lambda b, h, i, j: (i + j) % 2 == 0) is torch.Tensor
    form(is_real, allow_is_causal_skip=False)


def test_a_mask_acts_as_the_tensor_of_eager_attention():
    make, scores = mask_maker("causal", PROMPT, batch("left")[1]), torch.randn(3, 2, PROMPT, PROMPT)
    for use in (
        *(lambda m: scores + m, lambda m: m + scores, lambda m: 1 - m / 2, lambda m: -m * 0.5, lambda m: m < -1),
        *(lambda m: m[:, 0, 2:], lambda m: torch.cat([m, m], -1), lambda m: m.bool(), lambda m: m.to(torch.float64)),
        lambda m: m.to("cpu")[:, :, -3:, :].clone(),
    ):
        assert use(make("rtc_attn")).equal(use(make("eager")))
    assert make("rtc_attn").to("cpu")[:, :, -3:, :].dense is None

    q, k, v = (torch.randn(3, 2, PROMPT, 8) for _ in range(3))
    ours, eager = make("rtc_attn"), make("eager")
    ours[..., 8] = eager[..., 8] = -torch.inf
    assert attend(q, k, v, ours).equal(attend(q, k, v, eager))


def test_a_mask_of_another_shape_is_refused_unless_it_hides_nothing():
    q, k, v = (torch.randn(3, 2, PROMPT, 8) for _ in range(3))
    assert attend(q, k, v, mask_maker("bidirectional", 5, None)("rtc_attn")).equal(attend(q, k, v, None))
    with pytest.raises(ValueError, match=r"made a mask \[3, 1, 5, 5\] for 20 queries and 20 keys"):
        attend(q, k, v, mask_maker("causal", 5, None)("rtc_attn"))


@pytest.mark.parametrize(("entries", "is_sparse"), [(3, True), (6, False)])
@pytest.mark.parametrize("heads", [1, 2])
def test_a_layer_sees_only_the_keys_that_its_indexer_lists(entries, is_sparse, heads, preparations, monkeypatch):
    forget_prepared_calls(monkeypatch, "sparse_attention")
    q, k, v = (torch.randn(3, n, PROMPT, 8) for n in (4, 2, 2))
    indices = torch.randint(-1, PROMPT + 1, (3, heads, PROMPT, entries), dtype=torch.int32)
    ours, dense = map(mask_maker("causal", PROMPT, batch("left")[1]), ("rtc_attn", "eager"))
    visible = (dense == 0) & (indices[..., None] == torch.arange(PROMPT)).any(3).repeat_interleave(4 // heads, dim=1)
    for mask, rows in ((ours, ...), (dense, visible.any(3).transpose(1, 2))):  # eager's mask leaves no row empty
        got = attend(q, k, v, mask, indices=indices.squeeze(1))
        torch.testing.assert_close(got[rows], attend(q, k, v, visible)[rows])
    assert ("sparse_attention" in preparations) == is_sparse
    with pytest.raises(ValueError, match="gave block_indices in a form that rtc_attn does not know"):
        attend(q, k, v, ours, block_indices=indices)


def test_fp32_on_a_gpu_is_narrowed_only_in_a_layer_of_16_bits():
    states, layer = mock.Mock(is_cuda=True, dtype=torch.float32, device=torch.device("cuda")), torch.nn.Linear(1, 1)
    with pytest.raises(TypeError, match=r"computes in torch.float32.*from_pretrained\(name, dtype=torch.bfloat16\)"):
        compute_dtype(states, layer)
    assert compute_dtype(states, layer.half()) is torch.float16


def test_a_layer_with_no_mask_is_causal_only_if_it_says_so():
    """Mllama's cross-attention says nothing."""
    q, k, v = (torch.randn(1, 2, 5, 8) for _ in range(3))
    for said in ({}, {"is_causal": True}):
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, **said)
        torch.testing.assert_close(attend(q, k, v, None, **said), expected.transpose(1, 2))


def test_a_layer_with_no_mask_has_the_window_that_it_names():
    q, k, v = (torch.randn(1, 2, 9, 8) for _ in range(3))
    ahead = torch.arange(9) - torch.arange(9)[:, None]
    for window, causal, left, right in ((3, True, 2, 0), (3, False, 2, 2), ((1, 4), False, 1, 4)):
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, (-left <= ahead) & (ahead <= right))
        got = attend(q, k, v, None, sliding_window=window, is_causal=causal)
        torch.testing.assert_close(got, expected.transpose(1, 2))


DOCUMENTS = (7, 1, 12)
PACKINGS = ["cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k", "cu_seq_lens_q", "seq_idx", "position_ids"]


def packing(names, rows=(DOCUMENTS,), place="cpu"):
    """The keywords that tell of documents, for their lengths in each row."""
    starts = torch.tensor([0, *itertools.chain(*rows)], device=place).cumsum(0).int()
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows]).to(place)
    every = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts.clone(), "max_length_q": 12, "max_length_k": 12}
    every |= {"position_ids": positions, "seq_idx": (positions == 0).cumsum(-1).int() - 1}
    return {name: every[name] for name in names.split()}


def each_alone(model):
    tokens = batch("none", model.device)[0][:1]
    return torch.cat([model(document).logits for document in tokens.split(DOCUMENTS, 1)], 1)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(
    ("names", "form"),
    [(PACKINGS[0], "default"), (PACKINGS[0], "no cache"), ("seq_idx", "static"), ("", "default"), ("", "ones")],
)
def test_packed_documents_attend_as_if_alone(place, kind, names, form):
    def packed(model):
        tokens, is_real = (x[:1] for x in batch("none", place))
        options = {"no cache": {"use_cache": False}, "ones": {"attention_mask": is_real}}.get(form, {})
        if form == "static":
            options = {"past_key_values": transformers.StaticCache(config=model.config, max_cache_len=32)}
        return model(tokens, **packing(f"position_ids {names}", place=place), **options).logits

    assert_matches_eager(kind, place, each_alone, packed)


@pytest.mark.parametrize("names", ["", PACKINGS[0]])
def test_packed_documents_in_a_compiled_model(place, names):
    def packed(model):
        compiled = torch.compile(model, fullgraph=True, backend="inductor" if place == "cuda" else "aot_eager")
        return compiled(batch("none", place)[0][:1], **packing(f"position_ids {names}", place=place)).logits

    assert_matches_eager("llama", place, each_alone, packed)


def test_a_compiled_model_takes_a_prompt_in_parts():
    def run(model):
        tokens, cache = batch("none")[0], transformers.DynamicCache(config=model.config)
        return torch.cat([model(part, past_key_values=cache).logits for part in tokens.split([9, 6, 5], 1)], 1)

    assert_matches_eager("llama", "cpu", run, lambda model: run(torch.compile(model, fullgraph=True, backend="eager")))


ROWS = (DOCUMENTS, (20,), (3, 11, 6))


def assert_documents(mask, visible, keywords):
    """`visible` gives what a document of some length sees when it is alone."""
    q, k, v, added = (torch.randn(3, 2, PROMPT, width, dtype=torch.float64) for width in (8, 8, 8, PROMPT))
    dense = torch.stack([torch.block_diag(*map(visible, row)) for row in ROWS])[:, None]
    expected = (q @ k.mT / 8**0.5 + added).masked_fill(~dense, -torch.inf).softmax(-1) @ v
    torch.testing.assert_close(attend(q, k, v, mask, position_bias=added, **keywords), expected.transpose(1, 2))


@pytest.mark.parametrize("names", PACKINGS)
@pytest.mark.parametrize(
    "kind", ["causal", "sliding_window_causal", "chunked_causal", "bidirectional", "bidirectional_sliding_window"]
)
def test_documents_under_every_rule(kind, names):
    def alone(length):
        dense = mask_maker(kind, length, None)("eager")
        return torch.ones(length, length, dtype=torch.bool) if dense is None else dense[0, 0] == 0

    for is_real in (None, batch("none")[1]):
        assert_documents(mask_maker(kind, PROMPT, is_real)("rtc_attn"), alone, packing(names, ROWS))
    if kind == "causal":  # Falcon asks for a tensor
        dense = mask_maker(kind, PROMPT, None, allow_is_causal_skip=False)("rtc_attn")
        assert_documents(dense, alone, packing(names, ROWS))


@pytest.mark.parametrize("names", PACKINGS[:3])
def test_documents_under_a_dense_mask_or_none(names):
    def causal(length):
        return torch.ones(length, length, dtype=torch.bool).tril()

    dense = causal(PROMPT)[None, None]
    for mask in (dense, torch.where(dense, 0, -torch.inf), None):
        assert_documents(mask, causal, packing(names, ROWS) | {"is_causal": True})


@pytest.mark.parametrize("padding", ["left", "right", "holes"])
def test_documents_beside_padding_and_overlays(padding):
    is_real, keywords = batch(padding)[1], packing("seq_idx", ROWS)
    q, k, v = (torch.randn(3, 2, PROMPT, 8, dtype=torch.float64) for _ in range(3))
    for overlay in ({}, {"or_mask_function": lambda b, h, i, j: (i < 10) & (j < 10)}):
        ours, dense = map(mask_maker("causal", PROMPT, is_real, **overlay), ("rtc_attn", "eager"))
        visible = (dense == 0) & (keywords["seq_idx"][:, :, None] == keywords["seq_idx"][:, None])[:, None]
        torch.testing.assert_close(attend(q, k, v, ours, **keywords), attend(q, k, v, visible))


@pytest.mark.parametrize("kind", ["causal", "sliding_window_causal", "chunked_causal"])
@pytest.mark.parametrize("is_traced", [False, True])
def test_positions_that_start_no_document(kind, is_traced, monkeypatch):
    """A graph cannot look, and so narrows every mask."""
    monkeypatch.setattr(transformers_documents, "is_tracing", lambda *_: is_traced)
    for padding, past in itertools.product(PADDINGS, (0, 9)):
        is_real, cache = batch(padding)[1], transformers.Cache(layers=[transformers.cache_utils.DynamicLayer()])
        cache.update(*[torch.zeros(3, 2, past, 8)] * 2, 0)
        positions = (2 * (is_real.cumsum(-1) - 1) * is_real)[:, past:]  # with gaps, and 0 for padding
        mask = mask_maker(kind, PROMPT - past, is_real, cache)("rtc_attn")
        q, k, v = (torch.randn(3, 2, length, 8, dtype=torch.float64) for length in (PROMPT - past, PROMPT, PROMPT))
        torch.testing.assert_close(attend(q, k, v, mask, position_ids=positions), attend(q, k, v, mask))


def test_a_mask_of_the_users_overrules_positions():
    q, k, v = (torch.randn(1, 2, PROMPT, 8) for _ in range(3))
    for mask in (torch.ones(1, 1, PROMPT, PROMPT, dtype=torch.bool), None):
        assert attend(q, k, v, mask, **packing("position_ids")).equal(attend(q, k, v, mask))


def test_documents_are_looked_for_once_per_prompt_and_never_in_a_decode_step():
    model, tokens = tiny("llama"), batch("none")[0][:1]
    with mock.patch.object(transformers_documents, "is_tracing", return_value=False) as before_a_wait:
        cache = model(tokens).past_key_values
        assert before_a_wait.call_args_list.count(mock.call()) == before_a_wait.call_count - 1
    with mock.patch.object(torch.Tensor, "__bool__", None), mock.patch.object(torch.Tensor, "item", None):
        model(tokens[:, :1], past_key_values=cache, **packing(" ".join(PACKINGS), [(1,)]))


def test_documents_that_cannot_be_told_apart_are_refused():
    model, tokens = tiny("llama"), batch("none")[0]
    for starts in ([0, 7, 19], [1, 7, 20], [0, 9, 7, 20]):
        with pytest.raises(ValueError, match="cu_seq_lens_q needs to rise from 0"):
            model(tokens[:1], cu_seq_lens_q=torch.tensor(starts))
    for message, given, keywords in [
        ("start a document at each row", tokens[:2], {"cu_seq_lens_q": torch.tensor([0, 7, 40])}),
        ("equal cu_seq_lens_k", tokens[:1], packing("cu_seq_lens_q") | {"cu_seq_lens_k": torch.tensor([0, 7, 20])}),
        ("cu_seq_lens_k was given without", tokens[:1], packing("cu_seq_lens_k")),
        ("for one token a row it needs 2", tokens[:1, :1], packing("cu_seq_lens_q")),
        ("block_table was given", tokens, {"block_table": tokens}),
    ]:
        with pytest.raises(ValueError, match=message):
            model(given, **keywords)
    for name in PACKINGS[1:]:
        with pytest.raises(ValueError, match=f"{name} packs several documents .* cache that is not empty"):
            model(tokens[:1], past_key_values=model(tokens[:1]).past_key_values, **packing(name))


def test_a_decoder_that_is_told_not_to_be_causal():
    assert_matches_eager("llama", "cpu", lambda model: model(batch("none")[0], is_causal=False).logits)


def test_an_old_transformers_is_named_at_the_import():
    stand_ins = "sys.modules.update(torch=Mock(), transformers=Mock(__version__='4.57.1'))"
    code = f"import sys; from unittest.mock import Mock; {stand_ins}; import rtc_attn.integrations.transformers"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60).stderr
    assert "ImportError: transformers is 4.57.1; rtc_attn needs 5.4 or later" in error


def test_a_mask_of_the_users():
    tokens, _ = batch("none")
    visible = (torch.rand(3, 1, PROMPT, PROMPT) < 0.5) | torch.eye(PROMPT, dtype=torch.bool)

    def run(model):
        return model(tokens, attention_mask=torch.where(visible, 0, -torch.inf).to(model.dtype)).logits

    assert_matches_eager("gemma2", "cpu", run)
    assert_matches_eager("gemma2", "cpu", run, lambda model: model(tokens, attention_mask=visible).logits)


def test_refusals(place):
    model, (tokens, _) = tiny("llama", place), batch("none", place)
    with pytest.raises(ValueError, match="output_attentions was given"):
        model(tokens, output_attentions=True)
    if place == "cuda":
        with pytest.raises(TypeError, match=r"load it with dtype=torch\.bfloat16"):
            model.float()(tokens)
    with torch.autocast(place, torch.bfloat16):
        assert model.float()(tokens).logits.isfinite().all()


def weight_gradients(model, padding):
    tokens, is_real = batch(padding, model.device)
    with torch.enable_grad():
        logits = model.train()(tokens, attention_mask=is_real, use_cache=False).logits
        logits.float().log_softmax(-1)[is_real.bool()][:, 0].sum().backward()
    return torch.cat([weight.grad.flatten() for name, weight in model.named_parameters() if "self_attn" in name])


@pytest.mark.parametrize(
    ("kind", "padding"), [("llama", "none"), ("llama", "holes"), ("gemma2", "left"), ("gpt_oss", "right")]
)
def test_training_gives_the_gradients_of_eager_attention(place, kind, padding):
    assert_matches_eager(kind, place, functools.partial(weight_gradients, padding=padding))


@pytest.mark.parametrize("way", ["checkpointing", "compiled"])
def test_training_under_autocast(place, way):
    def run(model):
        model.float()
        if way == "compiled":
            model.compile(fullgraph=True, backend="aot_eager")
        else:
            model.gradient_checkpointing_enable()
        with torch.autocast(place, torch.bfloat16):
            return weight_gradients(model, "none")

    assert_matches_eager("llama", place, functools.partial(weight_gradients, padding="none"), run)


def test_a_model_drops_attention_weights_only_in_training(place):
    model, (tokens, _) = tiny("llama", place), batch("none", place)
    model.model.layers[0].self_attn.attention_dropout = 0.5
    assert torch.equal(model(tokens).logits, model(tokens).logits)
    assert not torch.equal(model.train()(tokens).logits, model(tokens).logits)


def test_fine_tuning_smollm2_gives_the_losses_of_eager_attention():
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2())
    texts = ["The lighthouse keeper counted seven ships before dawn.", "Salt and tar."]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)

    def losses(implementation):
        options = {"attn_implementation": implementation, "dtype": torch.float32}
        model = transformers.AutoModelForCausalLM.from_pretrained(smollm2(), **options).train()
        optimizer = torch.optim.SGD([x for name, x in model.named_parameters() if "self_attn" in name], lr=0.01)
        for _ in range(4):
            with torch.enable_grad():
                (loss := model(**inputs, labels=labels).loss).backward()
            optimizer.step()
            model.zero_grad()
            yield loss.item()

    ours, eager = list(losses("rtc_attn")), list(losses("eager"))
    assert ours == pytest.approx(eager, rel=1e-4)
    assert ours[-1] < 0.9 * ours[0]
