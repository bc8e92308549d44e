"""pytest checks of real engines on the CPU, in fp32, against transformers' eager attention."""

import os

import pytest
import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

TINY = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODERS = {
    "softcap-and-window": lambda: transformers.Gemma2Config(
        **TINY,
        num_key_value_heads=2,
        head_dim=16,
        query_pre_attn_scalar=16,
        sliding_window=20,
        attn_logit_softcapping=2.0,
    ),
    "alibi": lambda: transformers.BloomConfig(vocab_size=96, hidden_size=64, n_layer=2, n_head=4),
    "mla": lambda: transformers.DeepseekV3Config(
        **TINY, num_key_value_heads=4, first_k_dense_replace=2, q_lora_rank=32, max_position_embeddings=256
    ),
}


@pytest.fixture(autouse=True)
def _one_engine_at_a_time(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # vLLM would inspect each model's class in a new Python, which takes longer than all the rest.
    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
    yield
    cleanup_dist_env_and_memory()


def start(path, **changes):
    sizes = {"block_size": 16, "max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 24}
    plain = {"compilation_config": {"mode": 0, "custom_ops": ["none"]}, "kernel_config": {"enable_jit_warmup": False}}
    options = {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 64 << 20, **sizes, **plain}
    return LLM(path, attention_backend="RTC_ATTN", **options | changes)


def saved(kind, config):
    """A random model, with weights large enough for attention to matter."""
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation="eager").eval()
    for weight in model.parameters():
        if weight.ndim > 1 and weight.requires_grad:
            torch.nn.init.normal_(weight, std=1.5 * weight[0].numel() ** -0.5)
    model.save_pretrained("model")
    return model


def layer_classes(llm):
    (names,) = llm.apply_model(lambda model: {type(m.impl).__name__ for m in model.modules() if hasattr(m, "impl")})
    return names


def greedy(tokens):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, logprobs=0)


@torch.no_grad()
def assert_likeliest(result, prompt, model):
    """The engine's tokens are the model's likeliest, with the same log probabilities."""
    (new,) = result.outputs
    best = model(torch.tensor([[*prompt, *new.token_ids[:-1]]])).logits[0, len(prompt) - 1 :].log_softmax(-1).max(-1)
    assert list(new.token_ids) == best.indices.tolist()
    ours = [row[token].logprob for token, row in zip(new.token_ids, new.logprobs, strict=True)]
    torch.testing.assert_close(torch.tensor(ours), best.values, atol=2e-4, rtol=0)


def assert_greedy(llm, model, prompts, tokens=6):
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy(tokens), use_tqdm=False)
    for prompt, result in zip(prompts, results, strict=True):
        assert_likeliest(result, prompt, model)
    return results


def assert_serves(llm, model, prompts):
    """Prompts of several steps beside decodes, and then one that starts with cached pages."""
    assert_greedy(llm, model, prompts)
    (again,) = assert_greedy(llm, model, [[*prompts[-1][:-3], 5, 6]])
    assert again.num_cached_tokens >= 32


def random_prompts(*lengths):
    return [torch.randint(3, 90, (length,)).tolist() for length in lengths]


def test_a_pretrained_model():
    path = os.environ["PRETRAINED_MODEL"]
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, attn_implementation="eager")
    llm = start(path)
    texts = ["Hello", "The capital of France is", "A paged cache keeps each sequence's keys in pages. " * 4 + "So it"]
    assert layer_classes(llm) == {"RtcAttentionImpl"}
    assert_serves(llm, model, [llm.get_tokenizer().encode(text) for text in texts])


@pytest.mark.parametrize("name", DECODERS)
def test_a_random_decoder(name):
    model, llm = saved(transformers.AutoModelForCausalLM, DECODERS[name]()), start("model", skip_tokenizer_init=True)
    if name == "alibi":  # transformers approximates BLOOM's GELU, and vLLM does not
        for block in model.transformer.h:
            block.mlp.gelu_impl = torch.nn.GELU()
    assert layer_classes(llm) == {"RtcMlaImpl" if name == "mla" else "RtcAttentionImpl"}
    assert_serves(llm, model, random_prompts(1, 7, 53))


def test_a_model_accepts_all_that_it_drafts_for_itself():
    model = saved(transformers.AutoModelForCausalLM, transformers.LlamaConfig(**TINY, num_key_value_heads=2))
    drafts = {"method": "draft_model", "model": "model", "num_speculative_tokens": 2, "attention_backend": "RTC_ATTN"}
    llm = start("model", skip_tokenizer_init=True, speculative_config=drafts, disable_log_stats=False)
    assert_greedy(llm, model, random_prompts(5, 30), tokens=9)
    counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    assert counts["vllm:spec_decode_num_accepted_tokens"] == counts["vllm:spec_decode_num_draft_tokens"] > 0


def test_an_encoder():
    model = saved(transformers.AutoModel, transformers.BertConfig(**TINY))
    options = {"runner": "pooling", "max_num_batched_tokens": 128, "pooler_config": {"seq_pooling_type": "CLS"}}
    llm, prompts = start("model", tokenizer=os.environ["PRETRAINED_MODEL"], **options), random_prompts(1, 9, 40)
    for prompt, result in zip(prompts, llm.embed([{"prompt_token_ids": ids} for ids in prompts]), strict=True):
        expected = model(torch.tensor([prompt])).last_hidden_state[0, 0]
        torch.testing.assert_close(torch.tensor(result.outputs.embedding), expected / expected.norm())


def test_cross_attention():
    sizes = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 2, "max_target_positions": 128}
    sizes["decoder_start_token_id"] = 50258
    config = transformers.WhisperConfig(**sizes, encoder_attention_heads=2, decoder_attention_heads=2)
    model = saved(transformers.AutoModelForSpeechSeq2Seq, config)
    processor = transformers.AutoProcessor.from_pretrained(os.environ["SPEECH_PROCESSOR"])
    processor.save_pretrained("model")
    llm = start("model", max_num_batched_tokens=3000, max_num_seqs=2)
    sounds, prompt = torch.randn(2, 16000).numpy() * [[1], [0.01]], [50258, 50259, 50359]
    requests = [
        {
            "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (sound, 16000)}},
            "decoder_prompt": {"prompt_token_ids": prompt},
        }
        for sound in sounds
    ]
    for sound, result in zip(sounds, llm.generate(requests, greedy(4), use_tqdm=False), strict=True):
        features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
        assert_likeliest(result, prompt, lambda ids, features=features: model(features, decoder_input_ids=ids))
