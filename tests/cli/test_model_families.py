"""`compile --config` against transformers, for the configs that it saves and the heads that its models pass on."""

import dataclasses
import json

import pytest

from cli.compile.model_config import read_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 64, "num_attention_heads": 8, "num_hidden_layers": 2, "vocab_size": 16, "pad_token_id": 0}
SMALL |= {"intermediate_size": 16}
POPULAR = (
    "bloom cohere2 dbrx deepseek_v2 deepseek_v3 deepseek_v32 ernie4_5_moe exaone4 falcon falcon_h1 gemma gemma2 "
    "gemma3_text gemma3n_text gemma4_text glm4 glm4_moe gpt2 gpt_bigcode gpt_neox gpt_oss granite granitemoehybrid "
    "jamba jetmoe kimi_linear lfm2 llama llama4_text mimo_v2_flash minimax_m2 mistral mixtral mpt nemotron_h olmo2 opt "
    "phi3 qwen2 qwen2_vl_text qwen3 qwen3_5_text qwen3_moe qwen3_next smollm3 starcoder2 t5 whisper zamba2"
)


def heads_in(folder, members):
    (folder / "config.json").write_text(json.dumps(members))
    return {(layer.head_dim, layer.v_dim, layer.gqa_ratio) for layer in read_model(folder, 1).layers}


def saved(config):
    return json.loads(config.to_json_string())


@pytest.mark.parametrize(
    ("family", "members"),
    [
        ("llama", {"num_key_value_heads": 2, "head_dim": 16}),
        ("falcon", {}),
        ("falcon", {"multi_query": False}),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
        ("gpt_bigcode", {}),
        ("gpt_bigcode", {"multi_query": False}),
        ("jetmoe", {"num_key_value_heads": 4, "kv_channels": 16}),
        ("mimo_v2_flash", {"num_key_value_heads": 2, "n_routed_experts": 8, "moe_intermediate_size": 8}),
        ("gemma4_text", {"vocab_size_per_layer_input": 16}),
    ],
)
def test_the_heads_are_those_that_the_model_passes_to_attention(family, members, tmp_path):
    seen = set()

    def spy(module, q, k, v, *args, **keywords):
        seen.add((q.shape[3], v.shape[3], q.shape[1] // k.shape[1]))
        return q.new_zeros(q.shape[0], q.shape[2], q.shape[1], v.shape[3]), None

    transformers.AttentionInterface.register("spy", spy)
    config = transformers.AutoConfig.for_model(family, **SMALL | members)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="spy")
    model(torch.ones(1, 3, dtype=torch.long))
    assert heads_in(tmp_path, saved(config)) == seen


@pytest.mark.parametrize("family", POPULAR.split())
def test_a_popular_config_is_taken_and_what_it_leaves_out_is_transformers_default(family, tmp_path):
    kind = transformers.CONFIG_MAPPING[family]
    members = saved(kind())
    expected = heads_in(tmp_path, members)
    optional = ("num_key_value_heads", "head_dim", "kv_channels", "d_kv", "multi_query", "kv_lora_rank")
    defaulted = {field.name for field in dataclasses.fields(kind) if field.name in optional and field.default}
    assert heads_in(tmp_path, {key: members[key] for key in members.keys() - defaulted}) == expected
