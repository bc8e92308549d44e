"""The models whose layers list their keys, against eager attention."""

import contextlib
from unittest import mock

import pytest

from rtc_attn.ops.sparse_attention import api
from tests.support.backends import needs_module
from tests.support.decoders import NEW, SIZES, batch, generation_logits

with contextlib.suppress(ImportError):
    import torch
    import transformers

    import rtc_attn.integrations.transformers  # noqa: F401

DENSE_MLPS = {"mlp_layer_types": ["dense"], "num_hidden_layers": 1}
LATENT = {"num_key_value_heads": 8, "q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 64}
LATENT |= {"qk_rope_head_dim": 32, "head_dim": 32, "index_n_heads": 16, "index_head_dim": 64, "index_topk": 4}
MODELS = {
    "deepseek_v32": LATENT,
    "glm_moe_dsa": LATENT,
    "minimax_m3_vl_text": {"index_n_heads": 2, "index_head_dim": 64, "index_block_size": 2, "index_topk_blocks": 2},
    "qwen4_text": {"indexer_head_dim": 64, "indexer_budget": 2, "indexer_compress_ratio": 2},
}


@pytest.fixture(autouse=True)
def _needs_transformers():
    needs_module("transformers")


def has_one_layer_type():
    """Older versions of transformers have one for each of these models."""
    return "indexed_attention" in transformers.configuration_utils.ALLOWED_LAYER_TYPES


def tiny(kind, place, implementation):
    """One layer, so that its indexer gets the same input under both back ends."""
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this version of transformers lacks the model")
    torch.manual_seed(0)
    own_type = "minimax_m3_sparse" if kind == "minimax_m3_vl_text" else "deepseek_sparse_attention"
    layer_type = "indexed_attention" if has_one_layer_type() else own_type
    layers = {"layer_types": [layer_type], "dense_intermediate_size": 128}
    config = transformers.AutoConfig.for_model(kind, **SIZES | DENSE_MLPS | layers | MODELS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation)
    return model.to(place, torch.float16 if place == "cuda" else torch.float32).eval()


def assert_close(ours, eager):
    assert (ours - eager).norm() <= (1e-2 if ours.is_cuda else 1e-5) * eager.norm()


@pytest.mark.parametrize(("padding", "cache"), [("none", "dynamic"), ("left", "dynamic"), ("left", "static")])
@pytest.mark.parametrize("kind", MODELS)
def test_generation_runs_the_sparse_kernels_and_matches_eager_attention(kind, padding, cache, place):
    if padding == "left" and kind == "minimax_m3_vl_text" and not has_one_layer_type():
        pytest.skip("in this version of transformers the indexer chooses blocks of left padding, and so leaves no key")

    def logits(implementation):
        return generation_logits(
            tiny(kind, place, implementation), padding, cache_implementation=cache, disable_compile=True
        )

    with mock.patch.object(api, "SPARSE_ATTENTION", wraps=api.SPARSE_ATTENTION) as sparse:
        assert_close(logits("rtc_attn"), logits("eager"))
    assert sparse.call_count == NEW


@pytest.mark.parametrize("kind", MODELS)
def test_training_gives_the_gradients_of_eager_attention(kind, place):
    def gradient(implementation):
        model, (tokens, is_real) = tiny(kind, place, implementation), batch("right", place)
        model(tokens, is_real, labels=tokens.masked_fill(is_real == 0, -100), use_cache=False).loss.backward()
        return model.get_input_embeddings().weight.grad

    assert_close(gradient("rtc_attn"), gradient("eager"))


def test_deepseek_v4_which_turns_its_choice_into_a_bias_matches_eager_attention(place):
    sizes = {"vocab_size": SIZES["vocab_size"], "hidden_size": 128, "num_attention_heads": 4, "head_dim": 512}
    sizes |= {"q_lora_rank": 64, "o_lora_rank": 64, "o_groups": 2, "sliding_window": 8, "index_topk": 2}
    sizes |= {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "index_n_heads": 16}
    layers = {"num_hidden_layers": 1, "layer_types": ["compressed_sparse_attention"], "mlp_layer_types": ["moe"]}

    def logits(implementation):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model("deepseek_v4", **sizes, **layers)
        keywords = {"dtype": torch.float16 if place == "cuda" else torch.float32, "experts_implementation": "eager"}
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation, **keywords)
        return generation_logits(model.to(place).eval(), "none")

    assert_close(logits("rtc_attn"), logits("eager"))


def test_blocks_that_are_chosen_across_packed_documents_are_refused(place):
    model, starts = tiny("minimax_m3_vl_text", place, "rtc_attn"), torch.tensor([0, 7, 20], device=place)
    with pytest.raises(ValueError, match="chooses blocks across packed documents"):
        model(batch("none", place)[0][:1], cu_seq_lens_q=starts, cu_seq_lens_k=starts)


def test_sinks_get_their_gradient_when_nothing_else_learns(place):
    q = torch.randn(1, 2, 1, 64, device=place).half()
    sinks, indices = torch.zeros(2, device=place, requires_grad=True), torch.zeros(1, 1, 1, device=place).long()
    out, _ = transformers.AttentionInterface()["rtc_attn"](None, q, q / 64, q, None, indices=indices, s_aux=sinks)
    out.square().sum().backward()
    assert (sinks.grad < 0).all()
