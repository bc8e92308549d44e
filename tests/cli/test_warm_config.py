"""`rtc-attn compile --config`: which kernels a model's config.json comes to. Only the GPU's test compiles any."""

import functools
import json
import os

import numpy as np
import pytest

from cli.compile.model_config import MAX_FILE_BYTES, Layer, read_model
from rtc_attn import PagedKVCache, attention, mla_attention
from rtc_attn.catalog import helper_specs
from rtc_attn.core.targets import TARGETS
from tests.support.arrays import zeros
from tests.support.backends import make_backend
from tests.support.commands import run_command, run_python
from tests.support.picked_kernels import ARCHS, picked

LLAMA = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 8, "torch_dtype": "bfloat16"}
DEEPSEEK = LLAMA | {"num_key_value_heads": 32, "head_dim": 64, "q_lora_rank": 1536, "kv_lora_rank": 512}
DEEPSEEK |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
MHA = {"hidden_size": 4096, "num_attention_heads": 32}
CHATGLM = MHA | {"model_type": "chatglm", "kv_channels": 128, "multi_query_group_num": 2}
FALCON = MHA | {"model_type": "falcon", "num_kv_heads": 8}


def nemotron(*attention):
    blocks = [{"attention": layer, "ffn": {"ffn_mult": 5.25, "no_op": True}} for layer in attention]
    return MHA | {"num_key_value_heads": None, "block_configs": blocks}


@pytest.fixture
def saved(tmp_path):
    def saved(config):
        (tmp_path / "config.json").write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
        return tmp_path / "config.json"

    return saved


@pytest.mark.parametrize(
    ("config", "ranks", "layers"),
    [
        (LLAMA, 1, [(64, 64, 4)]),
        (LLAMA, 8, [(64, 64, 4)]),
        (LLAMA, 16, [(64, 64, 2)]),
        (LLAMA | {"head_dim": None, "num_key_value_heads": None, "kv_lora_rank": None}, 2, [(64, 64, 1)]),
        (LLAMA | {"head_dim": 192, "v_head_dim": 128, "swa_num_key_value_heads": 4}, 1, [(192, 128, 4), (192, 128, 8)]),
        (LLAMA | {"global_head_dim": 512, "num_global_key_value_heads": 2}, 1, [(64, 64, 4), (512, 512, 16)]),
        (LLAMA | {"per_layer_config": {"05": {"head_dim": 512}}}, 1, [(64, 64, 4), (512, 512, 4)]),
        (LLAMA | {"head_dim": 128, "num_attention_heads_per_layer": [32, 48]}, 1, [(128, 128, 4), (128, 128, 6)]),
        ({"n_head": 12, "n_embd": 768}, 1, [(64, 64, 1)]),
        ({"n_heads": 48, "d_model": 6144, "attn_config": {"kv_n_heads": 8}}, 1, [(128, 128, 6)]),
        ({"n_head": 71, "hidden_size": 4544, "num_kv_heads": 71, "multi_query": True}, 1, [(64, 64, 71)]),
        (LLAMA | {"multi_query": True, "new_decoder_architecture": True}, 1, [(64, 64, 4)]),
        ({"hidden_size": 8, "vision_config": {"num_heads": 3}, "text_config": LLAMA}, 1, [(64, 64, 4)]),
        ({"thinker_config": {"text_config": LLAMA}, "text_config": None}, 1, [(64, 64, 4)]),
        ({"text_config": {"model_type": "llama"}}, 1, [(128, 128, 1)]),
        ({"text_config": LLAMA | {"model_type": "gemma3_text"}}, 1, [(256, 256, 4)]),
        (DEEPSEEK, 8, [(192, 128, 1, (512, 64), (128, 64))]),
        (DEEPSEEK | {"q_lora_rank": None}, 1, [(192, 128, 1, (512, 64))]),
        (DEEPSEEK | {"use_mla": False, "v_head_dim": 0}, 1, [(64, 64, 1)]),
        (nemotron({"n_heads_in_group": 8}), 1, [(128, 128, 8)]),
        (nemotron({"n_heads_in_group": 8}, {"n_heads_in_group": 16}), 4, [(128, 128, 8)]),
        (nemotron({"n_heads_in_group": 8}, {"num_key_value_heads": 8}), 1, [(128, 128, 8), (128, 128, 4)]),
        (nemotron({"n_heads_in_group": None, "no_op": True}, {"n_heads_in_group": 4}), 1, [(128, 128, 4)]),
        (nemotron({"n_heads_in_group": 1, "replace_with_linear": True}, {"n_heads_in_group": 4}), 1, [(128, 128, 4)]),
        (MHA | {"num_key_value_heads_per_layer": [4, 4, 2]}, 1, [(128, 128, 8), (128, 128, 16)]),
        (CHATGLM | {"multi_query_attention": True}, 1, [(128, 128, 16)]),
        (CHATGLM | {"multi_query_attention": False}, 1, [(128, 128, 1)]),
        (CHATGLM, 1, [(128, 128, 1)]),
        (MHA | {"multi_query_attention": True}, 1, [(128, 128, 32)]),
        (FALCON, 1, [(128, 128, 32)]),
        (FALCON | {"num_key_value_heads": 1}, 1, [(128, 128, 32)]),
        (FALCON | {"multi_query": False}, 1, [(128, 128, 1)]),
        (FALCON | {"new_decoder_architecture": True}, 1, [(128, 128, 4)]),
        (MHA | {"model_type": "gpt_bigcode"}, 1, [(128, 128, 32)]),
        (MHA | {"attn_config": {"attn_type": "multiquery_attention"}}, 1, [(128, 128, 32)]),
        (MHA | {"model_type": "mixtral"}, 1, [(128, 128, 4)]),
        (MHA | {"model_type": "jetmoe", "num_key_value_heads": 16, "kv_channels": 64}, 1, [(64, 64, 1)]),
        (LLAMA | {"model_type": "mimo_v2_flash"}, 1, [(192, 128, 4), (192, 128, 2)]),
        (LLAMA | {"model_type": "mimo_v2_flash", "swa_num_key_value_heads": 4}, 1, [(192, 128, 4), (192, 128, 8)]),
        (LLAMA | {"model_type": "zamba2", "kv_channels": 64, "num_query_groups": 32}, 1, [(128, 128, 4)]),
        (MHA | {"num_query_groups": 4, "hidden_size_per_head": 64}, 1, [(64, 64, 8)]),
        (LLAMA | {"num_swa_attention_heads": 64}, 1, [(64, 64, 4), (32, 32, 8)]),
        (LLAMA | {"attention_other_setting": {"num_attention_groups": 2}}, 1, [(64, 64, 4), (64, 64, 16)]),
        (LLAMA | {"per_layer_config": [{"n_kv_heads": 2}]}, 1, [(64, 64, 4), (64, 64, 16)]),
        ({"d_model": 512, "decoder_attention_heads": 4, "encoder_attention_heads": 8}, 1, [(128, 128, 1), (64, 64, 1)]),
        ({"decoder": LLAMA, "encoder": MHA | {"vocab_size": 9}}, 1, [(64, 64, 4), (128, 128, 1)]),
        (LLAMA | {"linear_attn_config": {"num_heads": 3}, "mamba_n_heads": 3, "index_head_dim": 8}, 1, [(64, 64, 4)]),
        (LLAMA | {"pruned_heads": {}, "use_gqa": False, "new_heads": None, "lm_head_bias": True}, 1, [(64, 64, 4)]),
    ],
)
def test_each_family_is_read_in_its_own_words(saved, config, ranks, layers):
    assert read_model(saved(config), ranks).layers == [Layer(*layer) for layer in layers]


def test_a_repeated_member_is_taken_if_it_cannot_change_the_heads(saved):
    text = json.dumps(LLAMA).replace("{", '{"rope_scaling": null, "rope_scaling": {}, "num_key_value_heads": 8, ')
    assert read_model(saved(text.encode()), 1).layers == [Layer(64, 64, 4)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_config_is_read_as_editors_save_it(saved, encoding):
    text = json.dumps(LLAMA | {"name": "模型"}, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert read_model(saved(text.encode(encoding)).parent, 1) == read_model(saved(LLAMA), 1)


GQA, EXPANDED = "--head-dim 64 --gqa-ratio 4", "--head-dim 192/128 --gqa-ratio 1 --block-size none"


@pytest.mark.parametrize(
    ("config", "options", "same"),
    [
        (LLAMA, "", f"{GQA} --dtype bf16"),
        (LLAMA | {"dtype": "float16"}, "--block-size 32,64", f"{GQA} --dtype fp16 --block-size 32,64"),
        (LLAMA | {"torch_dtype": "float32"}, "--block-size none", f"{GQA} --block-size none"),
        ({"text_config": LLAMA}, "--tp 32", "--head-dim 64 --gqa-ratio 1 --dtype bf16"),
        ({"text_config": LLAMA, "dtype": "float16"}, "", f"{GQA} --dtype fp16"),
        (LLAMA, "--dtype fp16", f"{GQA} --dtype fp16"),
        (DEEPSEEK, "--block-size 64", f"--mla --dtype bf16 --prolog 128+64 {EXPANDED}"),
        (DEEPSEEK, "--dtype fp16", f"--mla --dtype fp16 {EXPANDED}"),
        (
            DEEPSEEK | {"qk_rope_head_dim": 0},
            "",
            "--mla-row 512+0 --dtype bf16 --head-dim 128 --gqa-ratio 1 --block-size none",
        ),
        (
            DEEPSEEK,
            "--mla-row flashmla_656 --weight-dtype int8",
            f"--mla-row flashmla_656 --weight-dtype int8 --dtype bf16 {EXPANDED}",
        ),
    ],
)
def test_a_config_builds_what_its_flags_would_and_no_more(warmed, saved, config, options, same):
    built = functools.partial(warmed, "compile", "--warm", "--arch", "sm_90a,gfx942")
    assert built("--config", saved(config), *options.split()) == built(*same.split())


def test_an_8_bit_cache_goes_with_the_models_q_and_leaves_unpaged_keys_alone(warmed, saved):
    specs = warmed("compile", "--arch", "sm_80", "--config", saved(LLAMA), "--dtype", "int8")
    shapes = {spec.shape for spec in specs - set(helper_specs(TARGETS["sm_80"]))}
    caches = {(s.dtype.name, s.kv_dtype.name, s.block_size) for s in shapes if hasattr(s, "block_size")}
    assert caches == {("bf16", "bf16", 0), ("bf16", "int8", 16)}


@pytest.mark.parametrize("arch", ARCHS)
def test_a_config_covers_its_models_calls(arch, warmed, saved):
    def unpaged(backend, kv_heads, head_dim, v_dim):
        k, v, starts = zeros(1, 50, kv_heads, head_dim), zeros(1, 50, kv_heads, v_dim), np.array([3])
        for tokens in (1, 3, 50):
            for mods in ({}, {"kv_starts": starts, "softcap": 50.0}, {"mask": np.ones((tokens, 50), bool)}):
                backend.call(attention, zeros(1, tokens, 32, head_dim), k, v, causal=True, **mods)

    def llama(backend):
        unpaged(backend, 8, 64, 64)
        cache = PagedKVCache(8, num_kv_heads=8, head_dim=64, like=backend.put(zeros(1)))
        for tokens in (50, 1):
            cache.append([0], *backend.put((zeros(1, tokens, 8, 64),) * 2))
            cache.attend([0], backend.put(zeros(1, tokens, 32, 64)))
            cache.fork(0, tokens)

    def deepseek(backend):
        unpaged(backend, 32, 192, 128)
        backend.call(mla_attention, zeros(1, 32, 576), zeros(1, 64, 576), [[0]], [9], scale=0.1)

    for config, calls in ((LLAMA, llama), (DEEPSEEK, deepseek)):
        assert picked(arch, calls) <= warmed("compile", "--warm", "--arch", arch, "--config", saved(config))


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (b"", "", "config.json is empty"),
        (b'{"n_head": 2,\n}', "", "config.json is not JSON"),
        (b"\x80\x02}q", "", "config.json is not text"),
        pytest.param(b"[" * 200_000, "", "nested too deeply", id="deep"),
        (b'{"n_head": 2,\n// mine\n}', "", "line 2, at '// mine"),
        (b'{"n_head": 2, "n_embd": 64, "n_head": 4}', "", '"n_head" is given twice, as 2 and 4'),
        (LLAMA | {"n_kv_heads": 4}, "", '"num_key_value_heads" is 8, but "n_kv_heads" is 4'),
        (LLAMA | {"num_key_value_heads": 8.0}, "", '"num_key_value_heads" is 8.0; it needs an integer'),
        (LLAMA | {"num_key_value_heads": True}, "", '"num_key_value_heads" is true; it needs an integer'),
        (LLAMA | {"num_kv_heads": [4, 8]}, "", '"num_kv_heads" is [4, 8]; it needs an integer'),
        (LLAMA | {"v_head_dim": False}, "", '"v_head_dim" is false; it needs an integer'),
        (LLAMA | {"swa_head_dim": "64"}, "", '"swa_head_dim" is "64"; it needs an integer'),
        (LLAMA | {"head_dim": 0}, "", "the model's head size is 0"),
        (LLAMA | {"multi_query": "false"}, "", '"multi_query" is "false"; it needs true or false'),
        (DEEPSEEK | {"q_lora_rank": "null"}, "", '"q_lora_rank" is "null"; it needs an integer'),
        (DEEPSEEK | {"kv_lora_rank": None}, "", 'there is no "kv_lora_rank"'),
        (MHA | {"num_key_value_head": 8}, "", '"num_key_value_head" is 8, which describes heads'),
        (MHA | {"numKeyValueHeads": "8"}, "", '"numKeyValueHeads" is "8", which describes heads'),
        (MHA | {"num_query_heads": [12, 16]}, "", '"num_query_heads" is [12, 16], which describes heads'),
        (MHA | {"num_gqa_groups": 4}, "", '"num_gqa_groups" is 4, which describes heads'),
        (MHA | {"head_size": 64}, "", '"head_size" is 64, which describes heads'),
        (MHA | {"use_mqa": True}, "", '"use_mqa" is true, which describes heads'),
        (MHA | {"attn_config": {"kv_groups": 4}}, "", '"kv_groups" is 4, which describes heads'),
        (MHA | {"layers": [{"mixer": {"num_kv_heads": 4}}]}, "", '"layers.mixer.num_kv_heads" is 4, which describes'),
        (nemotron({"kv_head_count": 4}), "", '"block_configs.kv_head_count" is 4, which describes heads'),
        (nemotron({"n_heads_in_group": 5}), "", '"n_heads_in_group" is 5; it needs to divide'),
        (nemotron({"n_heads_in_group": None}), "", 'its "n_heads_in_group" is null'),
        (nemotron({"no_op": True}), "", "has no attention layer"),
        (MHA | {"model_type": "jetmoe", "num_experts_per_tok": 0}, "", '"num_experts_per_tok" is 0; it needs'),
        (MHA | {"model_type": "mamba2"}, "", "has no attention layer"),
        (MHA | {"block_configs": [8]}, "", '"block_configs" holds 8 where it needs a JSON object'),
        (MHA | {"num_attention_heads_per_layer": 8}, "", "is 8; it needs a value for each layer"),
        (MHA | {"head_dim_per_layer": [8], "num_kv_heads_per_layer": [8, 4]}, "", "have different lengths"),
        ([LLAMA], "", "not a JSON object"),
        ({"do_sample": True}, "", 'there is no "num_attention_heads", "n_head"'),
        ({"n_head": 2}, "", 'there is no "hidden_size"'),
        (LLAMA | {"num_attention_heads": "32"}, "", '"num_attention_heads" is "32"; it needs an integer'),
        (LLAMA | {"num_key_value_heads": 0}, "", '"num_key_value_heads" is 0'),
        (LLAMA | {"num_key_value_heads": 5}, "", "32 query heads; it needs a multiple of its 5 KV heads"),
        (LLAMA | {"head_dim": 100}, "--block-size 16", "the model's head size is 100; bf16 needs a multiple of 8"),
        (LLAMA | {"head_dim": 72}, "--dtype int8", "the model's head size is 72; int8 needs a multiple of 16"),
        (DEEPSEEK | {"kv_lora_rank": 1024}, "", "the latent width of the model's MLA row is 1024"),
        (DEEPSEEK | {"qk_rope_head_dim": None}, "", 'there is no "qk_rope_head_dim"'),
        (DEEPSEEK, "--tp 3", "--tp is 3; it needs to divide the model's 32 query heads"),
        (LLAMA | {"num_attention_heads": 48}, "--tp 6", "--tp is 6; it needs to divide the model's 8 KV heads"),
        (LLAMA, "--head-dim 64", "--config gives the heads"),
        (LLAMA, "--mla-row 512+64", "which this model does not use"),
        (LLAMA, "--weight-dtype int8", "--weight-dtype is for mla_prolog"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(saved, config, options, message):
    assert message in run_command("compile", "--arch", "sm_80", "--config", saved(config), *options.split(), status=2)


def test_a_config_that_cannot_be_read_is_one_line(saved):
    path = saved(b"[" * 100_000)
    assert run_command("compile", "--config", path, status=2) == f"Error: {path}: nested too deeply\n"


def test_a_wrong_path_is_refused_with_its_cause(saved, tmp_path):
    assert "has no config.json" in run_command("compile", "--config", tmp_path, status=2)
    os.truncate(saved(LLAMA), MAX_FILE_BYTES + 1)
    assert "over 16 MiB, too large for a model's config.json" in run_command("compile", "--config", tmp_path, status=2)
    assert "it needs --config" in run_command("compile", "--warm", "--tp", "2", status=2)


GENERATE = """
import sys, torch, transformers
import rtc_attn.integrations.transformers

folder, device = sys.argv[1:]
torch.manual_seed(0)
config = transformers.AutoConfig.from_pretrained(folder)
model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="rtc_attn", dtype=torch.float16)
model, prompts = model.to(device).eval(), torch.randint(3, 100, (2, 40), device=device)
for padding in (0, 7):
    mask = torch.ones_like(prompts)
    mask[1, :padding] = 0
    tokens = model.generate(prompts, attention_mask=mask, min_new_tokens=4, max_new_tokens=4, pad_token_id=0)
    assert tokens.shape == (2, 44), tokens.shape
"""


@pytest.mark.gpu
def test_a_warmed_model_generates_without_compiling(empty_cache, tmp_path):
    make_backend("torch")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 100}
    config = pytest.importorskip("transformers").LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    config.dtype = "float16"
    config.save_pretrained(tmp_path)

    run_python("-m", "cli", "compile", "--warm", "--config", tmp_path / "config.json")
    entries, record = set(empty_cache.iterdir()), tmp_path / "specs.jsonl"
    run_python("-c", GENERATE, tmp_path, "cuda", RTC_ATTN_NO_COMPILE="1", RTC_ATTN_RECORD=str(record))
    kernels = {json.loads(line)["kernel"] for line in record.read_text().splitlines()}
    assert "paged_decode" in kernels and kernels & {"prefill", "prefill_hopper"}
    assert set(empty_cache.iterdir()) == entries


@pytest.mark.parametrize(
    ("members", "indexers"),
    [
        ({}, None),
        ({"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}, {(64, 128)}),
        ({"indexer_budget": 2048, "indexer_n_heads": 16, "indexer_head_dim": 256}, {(16, 256)}),
        ({"index_topk_blocks": 16, "index_n_heads": 4, "index_head_dim": 128}, set()),
    ],
)
def test_a_sparse_model_gets_the_sparse_kernels(members, indexers, saved, warmed):
    specs = warmed("compile", "--config", saved({"text_config": LLAMA | members}), "--arch", "sm_90a")
    assert any(spec.kernel == "sparse_decode" for spec in specs) == (indexers is not None)
    assert {(s.shape.heads, s.shape.head_dim) for s in specs if "score_keys" in s.kernel} == (indexers or set())


def test_an_indexer_alone_does_not_count_as_serving_a_model(saved):
    config = saved(LLAMA | {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128})
    assert "Add fp16" in run_command("compile", "--config", config, "--dtype", "fp8_e4m3", "--arch", "sm_75", status=2)
