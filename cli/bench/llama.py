"""Generation and a training step of a whole model in transformers, through our back end and through SDPA."""

from __future__ import annotations

import importlib
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
BATCH, PROMPT = 8, 4096
TRAINING_BATCH = 4
STEPS = 16
ROUNDS = 3
CAPACITY = PROMPT + 64  # with room for the steps, and aligned as SDPA likes its masks


def _random_model() -> Any:
    import torch
    import transformers

    importlib.import_module("rtc_attn.integrations.transformers")
    with torch.device("cuda"):  # not around the timing, since it slows every call
        return transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**LLAMA_1B), dtype=torch.bfloat16)


def measure_training() -> dict[str, Any]:
    """Tokens per second and peak GiB of a forward pass, a backward pass and AdamW's update, in the same form."""
    import torch

    model = _random_model().train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    tokens = torch.randint(model.config.vocab_size, (TRAINING_BATCH, PROMPT), device="cuda")
    lengths = PROMPT - torch.arange(TRAINING_BATCH, device="cuda")[:, None] * PROMPT // (2 * TRAINING_BATCH)

    def step(mask: Any) -> None:
        model(tokens, mask, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    rates: dict[str, dict[str, float]] = {}
    peaks: dict[str, dict[str, float]] = {}
    for case, mask in (("equal lengths", None), ("right-padded", torch.arange(PROMPT, device="cuda") < lengths)):
        for name in ("rtc_attn", "sdpa"):
            model.set_attn_implementation(name)
            torch.cuda.reset_peak_memory_stats()
            real = tokens.numel() if mask is None else int(mask.sum())
            rates.setdefault(case, {})[name] = real / _seconds(partial(step, mask), ROUNDS + 2)
            peaks.setdefault(case, {})[name] = torch.cuda.max_memory_allocated() / 2**30
    return {"description": f"Llama 1B, bf16, {TRAINING_BATCH} x {PROMPT}", "tokens_per_s": rates, "peak_gib": peaks}


def measure_generation() -> dict[str, Any]:
    """Tokens per second, by case and then by attention implementation. The weights are random."""
    import torch

    model = _random_model().eval().requires_grad_(False)
    with torch.device("cuda"):
        tokens = torch.randint(model.config.vocab_size, (BATCH, PROMPT))
        left_padded = torch.arange(CAPACITY) >= torch.arange(BATCH)[:, None] * PROMPT // (2 * BATCH)
    rates: dict[str, dict[str, float]] = {}
    for batch, mask in (("equal lengths", None), ("left-padded", left_padded)):
        for name in ("rtc_attn", "sdpa"):
            model.set_attn_implementation(name)
            for phase, rate in _rates(model, tokens, mask).items():
                rates.setdefault(f"{phase}, {batch}", {})[name] = rate
    return {"description": f"Llama 1B, bf16, {BATCH} x {PROMPT}", "tokens_per_s": rates}


def _rates(model: Any, tokens: Any, mask: Any) -> dict[str, float]:
    import torch
    from transformers import DynamicCache, StaticCache

    def forward(new: Any, cache: Any, length: int | None = None) -> None:
        # Positional, since transformers renamed the cache.
        model(new, None if mask is None else mask[:, :length], None, cache, use_cache=True, logits_to_keep=1)

    real = tokens.numel() if mask is None else int(mask[:, :PROMPT].sum())
    prefill = _seconds(lambda: forward(tokens, DynamicCache(config=model.config), PROMPT), ROUNDS)

    growing, last = DynamicCache(config=model.config), tokens[:, -1:].contiguous()
    forward(tokens, growing, PROMPT)
    decode = _seconds(lambda: forward(last, growing, growing.get_seq_length() + 1), STEPS)

    static, graph = StaticCache(config=model.config, max_cache_len=CAPACITY), torch.cuda.CUDAGraph()
    forward(tokens, static)
    forward(last, static)
    with torch.cuda.graph(graph):
        forward(last, static)
    replay = _seconds(graph.replay, STEPS)
    return {"prefill": real / prefill, "decode": BATCH / decode, "decode in a CUDA graph": BATCH / replay}


def _seconds(call: Callable[[], None], times: int) -> float:
    """The median from start to finish, after one call that warms up."""
    import torch

    marks = []
    for _ in range(1 + times):
        call()
        torch.cuda.synchronize()
        marks.append(time.perf_counter())
    return statistics.median(after - before for before, after in itertools.pairwise(marks))
