"""Tiny decoders of transformers, their batches, and their comparison with eager attention."""

import contextlib

with contextlib.suppress(ImportError):  # the tests then say what is missing
    import torch
    import transformers

SIZES = {"vocab_size": 96, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64, "initializer_range": 0.1}
SIZES |= {"bos_token_id": 1, "eos_token_id": None}
MODELS = {
    "llama": {},
    "gemma2": {"sliding_window": 22, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32},
    # Every token uses every expert, so that rounding cannot change the choice.
    "gpt_oss": {"sliding_window": 8, "num_local_experts": 2, "num_experts_per_tok": 2},
}
PROMPT, NEW = 20, 5  # so Gemma's window fills during generation, and that of gpt-oss before
PADDINGS = {"none": (), "left": [(0, 0, 7), (2, 0, 19)], "right": [(0, 13, 20)], "holes": [(0, 0, 3), (1, 5, 9)]}


def tiny(kind, place="cpu", implementation="rtc_attn", dtype="bfloat16"):
    """The same weights every time, which bf16 holds exactly."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **MODELS[kind])
    experts = {"experts_implementation": "batched_mm"} if kind == "gpt_oss" else {}
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation, **experts)
    for name, weight in model.named_parameters():
        weight.data = (weight * 20 if name.endswith("sinks") else weight).bfloat16().to(getattr(torch, dtype))
    return model.to(place).eval()


def batch(padding, place="cpu", length=PROMPT):
    tokens = torch.randint(1, SIZES["vocab_size"], (3, length), generator=torch.Generator().manual_seed(1))
    is_real = torch.ones_like(tokens)
    for row, begin, end in PADDINGS[padding]:
        is_real[row, begin:end] = 0
    return tokens.to(place), is_real.to(place)


def assert_matches_eager(kind, place, run, run_ours=None):
    """With at most twice the error of eager attention in bf16, for the worst token."""
    exact, eager = (run(tiny(kind, place, "eager", dtype)).float() for dtype in ("float32", "bfloat16"))
    ours = (run_ours or run)(tiny(kind, place)).float()
    assert (ours - exact).norm(dim=-1).max() <= 2 * (eager - exact).norm(dim=-1).max()


def generation_logits(model, padding, **options):
    """All models are made to choose the same tokens, so that their logits stay comparable."""
    tokens, is_real = batch(padding, model.device)
    return torch.stack(
        model.generate(
            tokens,
            attention_mask=is_real,
            max_new_tokens=NEW,
            prefix_allowed_tokens_fn=lambda row, so_far: [row + len(so_far)],
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        ).logits
    )
