"""What a Hugging Face config.json says about a model's attention."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rtc_attn.dtypes import HALVES, Dtype, find_dtype, listed
from rtc_attn.problems import MAX_LENGTH
from rtc_attn.runtime.record import read_text

Config = dict[str, Any]

MAX_FILE_BYTES = 16 << 20

# The names that families give to one thing. The first that a config has counts.
TEXT_CONFIG = ("text_config", "llm_config", "language_config", "thinker_config", "decoder")
HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "decoder_attention_heads")
KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_head_kv", "kv_n_heads", "multi_query_group_num")
HEAD_DIM = ("head_dim", "attention_head_dim", "kv_channels", "d_kv", "dim_head", "d_head")
HIDDEN_SIZE = ("hidden_size", "n_embd", "n_embed", "d_model", "dim")

# A nested config is often saved without the values that are its family's defaults in transformers.
DEFAULTS: dict[str, Config] = {
    "llama": {"num_attention_heads": 32, "hidden_size": 4096},
    "mistral": {"num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096},
    "gemma": {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 256},
    "gemma2": {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
    "gemma3_text": {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
    "gpt_oss": {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64},
    "qwen2": {"num_attention_heads": 32, "hidden_size": 4096},
    "qwen3": {"num_attention_heads": 32, "head_dim": 128},
}


@dataclass(frozen=True)
class Layer:
    """Attention as one rank sees it. For MLA, the first three describe the keys and values once expanded."""

    head_dim: int
    v_dim: int
    gqa_ratio: int
    mla_row: tuple[int, int] | None = None  # latent and rope widths
    prolog_head: tuple[int, int] | None = None  # nope and rope sizes, if the query is projected down and up

    def __str__(self) -> str:
        dims = self.head_dim if self.head_dim == self.v_dim else f"{self.head_dim}/{self.v_dim}"
        keys = "MLA row {}+{}".format(*self.mla_row) if self.mla_row else f"GQA ratio {self.gqa_ratio}"
        return f"head size {dims}, {keys}"


@dataclass(frozen=True)
class Model:
    dtype: Dtype | None  # if the config names a 16-bit one
    layers: list[Layer]  # one of each kind


def read_model(path: Path, ranks: int) -> Model:
    """From a config.json or its folder, with the heads shared among `ranks` by tensor parallelism."""
    if path.is_dir():
        path /= "config.json"
        if not path.is_file():
            raise ValueError(f"the folder {path.parent} has no config.json")
    text = read_text(path, MAX_FILE_BYTES, "a model's config.json")
    try:
        return _model(json.loads(text), ranks)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not JSON: {error}" if text.strip() else f"{path} is empty") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply for a model's config.json") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _model(config: Any, ranks: int) -> Model:
    if not isinstance(config, dict):
        raise ValueError("not a JSON object")
    dtype = find_dtype(config.get("dtype") or config.get("torch_dtype"))
    dtype = dtype if dtype in HALVES else None
    if nested := next((config[key] for key in TEXT_CONFIG if _object(config, key)), None):
        text = _model(nested, ranks)
        return Model(dtype or text.dtype, text.layers)
    config = DEFAULTS.get(str(config.get("model_type")), {}) | _object(config, "attn_config") | config
    return Model(dtype, list(dict.fromkeys(_layer(config | change, ranks) for change in [{}, *_exceptions(config)])))


def _exceptions(config: Config) -> list[Config]:
    """How some layers differ from the rest."""
    by_layer, heads = _object(config, "per_layer_config"), config.get("num_attention_heads_per_layer")
    sliding = {key.removeprefix("swa_"): value for key, value in config.items() if key.startswith("swa_")}
    full = {"head_dim": config.get("global_head_dim")}
    if config.get("attention_k_eq_v", True):
        full["num_key_value_heads"] = config.get("num_global_key_value_heads")
    changes = [sliding, full, *(_object(by_layer, layer) for layer in by_layer)]
    changes += [{"num_attention_heads": count} for count in heads] if isinstance(heads, list) else []
    return [{key: value for key, value in change.items() if value is not None} for change in changes]


def _layer(config: Config, ranks: int) -> Layer:
    heads = _size(config, *HEADS)
    if heads % ranks:
        raise ValueError(f"--tp is {ranks}; it needs to divide the model's {heads} query heads")
    if config.get("kv_lora_rank"):
        latent, nope = _size(config, "kv_lora_rank"), _size(config, "qk_nope_head_dim")
        rope = 0 if config.get("qk_rope_head_dim") == 0 else _size(config, "qk_rope_head_dim")
        prolog_head = (nope, rope) if config.get("q_lora_rank") else None
        return Layer(nope + rope, _size(config, "v_head_dim"), 1, (latent, rope), prolog_head)

    has_one = config.get("multi_query") and not config.get("new_decoder_architecture")
    kv_heads = 1 if has_one else _size(config, *KV_HEADS, default=heads)
    if heads % kv_heads:
        raise ValueError(f"the model has {heads} query heads; it needs a multiple of its {kv_heads} KV heads")
    if kv_heads % ranks and ranks % kv_heads:
        raise ValueError(f"--tp is {ranks}; it needs to divide the model's {kv_heads} KV heads, or be a multiple")
    head_dim = _size(config, *HEAD_DIM, default=0) or _size(config, *HIDDEN_SIZE) // heads
    v_dim = _size(config, "v_head_dim") if config.get("v_head_dim") else head_dim
    return Layer(head_dim, v_dim, heads // max(kv_heads, ranks))  # with more ranks than KV heads, each has one


def _object(config: Config, key: str) -> Config:
    return value if isinstance(value := config.get(key), dict) else {}


def _size(config: Config, *keys: str, default: int | None = None) -> int:
    for key in keys:
        if (value := config.get(key)) is not None:
            if type(value) is not int or not 0 < value <= MAX_LENGTH:
                raise ValueError(f'"{key}" is {json.dumps(value):.40}; it needs an integer from 1 to {MAX_LENGTH}')
            return value
    if default is None:
        raise ValueError(f"there is no {listed(map(json.dumps, keys))}; it needs to be a language model's config")
    return default
