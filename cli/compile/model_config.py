"""What a Hugging Face config.json says about a model's attention."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rtc_attn.core.dtypes import FLOAT16S, Dtype, find_dtype
from rtc_attn.core.files import brief, errors_at, read_text, strict_decoder
from rtc_attn.errors import listed

from .model_defaults import defaults_of
from .model_members import NAMES, Config, Members, check_size, is_about_heads, refuse_unknown, standard_members

MAX_FILE_BYTES = 16 << 20

TEXT_CONFIG = ("text_config", "llm_config", "language_config", "thinker_config", "decoder")
LAYER_CONFIGS = ("per_layer_config", "block_configs")
KINDS_OF_LAYER = ("swa_", "sliding_", "global_", "encoder_")  # in a member's name, as in "num_global_key_value_heads"
INDEXERS = (
    ("index_topk", "index_n_heads", "index_head_dim"),
    ("indexer_budget", "indexer_n_heads", "indexer_head_dim"),
)
LISTS_BLOCKS = ("index_topk_blocks", "sparse_attention_config")
WITHOUT_ATTENTION = ("mamba2", "xlstm")  # although their configs have heads

_READ = ("model_type", "dtype", "torch_dtype", "attn_config", *TEXT_CONFIG, *LAYER_CONFIGS)
_DECODER = strict_decoder(lambda key: key in _READ or is_about_heads(key))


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
    lists_keys: bool = False  # whether some layer attends sparsely
    indexer: tuple[int, int] | None = None  # the heads of a lightning indexer, and their size


def read_model(path: Path, ranks: int) -> Model:
    """From a config.json or its folder, with the heads shared among `ranks` by tensor parallelism."""
    if path.is_dir():
        path /= "config.json"
        if not path.is_file():
            raise ValueError(f"the folder {path.parent} has no config.json")
    text = read_text(path, MAX_FILE_BYTES, "a model's config.json")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    with errors_at(str(path)):
        try:
            return _model(_DECODER.decode(text), ranks)
        except json.JSONDecodeError as error:
            syntax = error
    found = text[syntax.pos :][:20]
    raise ValueError(f"{path} is not JSON: line {syntax.lineno}, at {found!r}: {syntax.msg}")


def _model(config: Any, ranks: int) -> Model:
    if not isinstance(config, dict):
        raise ValueError("not a JSON object")
    dtype = find_dtype(config.get("dtype") or config.get("torch_dtype"))
    dtype = dtype if dtype in FLOAT16S else None
    if nested := [config[key] for key in TEXT_CONFIG if isinstance(config.get(key), dict) and config[key]]:
        text, encoder = _model(nested[0], ranks), config.get("encoder")
        layers = _model(encoder, ranks).layers if isinstance(encoder, dict) and "vocab_size" in encoder else []
        return replace(text, dtype=dtype or text.dtype, layers=list(dict.fromkeys(text.layers + layers)))
    family = str(config.get("model_type")).strip().lower()
    kinds = [] if family in WITHOUT_ATTENTION else _kinds_of_layer(config, family)
    if not kinds:
        raise ValueError(f'this model, of "model_type" {brief(config.get("model_type"))}, has no attention layer')
    layers, indexer = list(dict.fromkeys(_layer(members, ranks) for members in kinds)), _indexer(config)
    return Model(dtype, layers, bool(indexer or any(map(config.get, LISTS_BLOCKS))), indexer)


def _indexer(config: Config) -> tuple[int, int] | None:
    """Every rank has all its heads."""
    for budget, heads, head_dim in INDEXERS:
        if all(config.get(key) for key in (budget, heads, head_dim)):
            return check_size(heads, config[heads]), check_size(head_dim, config[head_dim])
    return None


def _kinds_of_layer(config: Config, family: str) -> list[Members]:
    """Each member that is used is taken out of `rest`, and what remains must not describe heads."""
    rest = _object(config.pop("attn_config", None), "attn_config") | config
    defaults = defaults_of(family)
    if rest.get("per_layer_config") is not None:
        defaults = {key: value for key, value in defaults.items() if not key.startswith(KINDS_OF_LAYER)}
    if family == "falcon":
        rest.pop("num_key_value_heads", None)  # transformers derives it, and saves it beside "num_kv_heads"
    common = standard_members(defaults) | standard_members(rest)
    rest = defaults | rest
    by_kind = {kind: _take_renamed(rest, kind) for kind in KINDS_OF_LAYER}
    if common.get("attention_k_eq_v") is False:
        by_kind["global_"].pop("num_key_value_heads", None)
    common |= _fixed_by_family(family, common, rest)
    if family == "mimo_v2_flash" and common.get("num_key_value_heads"):
        by_kind["swa_"].setdefault("num_key_value_heads", 2 * common["num_key_value_heads"])

    exceptions = [*by_kind.values(), _changes(rest.pop("attention_other_setting", None), "attention_other_setting")]
    exceptions += [_changes(layer, "per_layer_config") for layer in _take_layers(rest, "per_layer_config")]
    every_layer = _take_blocks(rest) if rest.get("block_configs") else _take_lists(rest)
    refuse_unknown(rest)
    return [common | layer for layer in every_layer] + [common | changes for changes in exceptions if changes]


def _fixed_by_family(family: str, members: Members, rest: Config) -> Members:
    """What a family's code decides, whatever its config says."""
    if family == "jetmoe":  # each expert has query heads of its own, and K and V are repeated for it
        heads = _size(members, "num_key_value_heads") * check_size("num_experts_per_tok", rest["num_experts_per_tok"])
        return {"num_attention_heads": heads, "num_key_value_heads": heads}
    if family in ("zamba", "zamba2") and not members.get("head_dim"):  # attention also reads the embeddings
        return {"head_dim": 2 * _size(members, "hidden_size") // _size(members, "num_attention_heads")}
    if family in ("falcon", "gpt_bigcode") and not members.get("new_decoder_architecture"):
        return {"num_key_value_heads": None}
    return {}


def _take_renamed(rest: Config, kind: str) -> Members:
    keys = [key for key in rest if kind in key and is_about_heads(key) and key.replace(kind, "") in NAMES]
    return _given(standard_members({key: rest.pop(key) for key in keys}, without=kind))


def _take_lists(rest: Config) -> list[Members]:
    """Members such as "num_key_value_heads_per_layer", as one object per layer."""
    keys = [key for key in rest if key.endswith("_per_layer") and key.removesuffix("_per_layer") in NAMES]
    lists = {key: values for key in keys if is_about_heads(key) and (values := _take_layers(rest, key))}
    if len(set(map(len, lists.values()))) > 1:
        raise ValueError(f"{' and '.join(map(json.dumps, lists))} have different lengths")
    layers = (dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True))
    return [_given(standard_members(layer, without="_per_layer")) for layer in layers] or [{}]


def _take_blocks(rest: Config) -> list[Members]:
    """Nemotron's and DeciLM's layers, less those whose attention was replaced."""
    layers = []
    for block in (_object(block, "block_configs") for block in _take_layers(rest, "block_configs")):
        attention = _object(block.pop("attention", None), "attention")
        changes = _changes(block | attention, "block_configs")
        if changes.get("no_op") or changes.get("replace_with_linear") or attention.get("mamba"):
            continue
        if "n_heads_in_group" in attention and not changes.keys() & {"n_heads_in_group", "num_key_value_heads"}:
            raise ValueError('a layer of "block_configs" has attention, but its "n_heads_in_group" is null')
        layers.append(changes)
    return layers


def _take_layers(rest: Config, key: str) -> list[Any]:
    layers = rest.pop(key, None)
    if not isinstance(layers, list | dict | None):
        raise ValueError(f'"{key}" is {brief(layers)}; it needs a value for each layer')
    return list(layers.values()) if isinstance(layers, dict) else layers or []


def _changes(value: Any, key: str) -> Members:
    """How one layer differs from the rest."""
    layer = _object(value, key)
    refuse_unknown(layer, f"{key}.")
    return _given(standard_members(layer))


def _given(members: Members) -> Members:
    return {key: value for key, value in members.items() if value is not None}


def _object(value: Any, key: str) -> Config:
    if not isinstance(value, dict | None):
        raise ValueError(f'"{key}" holds {brief(value)} where it needs a JSON object')
    return value or {}


def _layer(members: Members, ranks: int) -> Layer:
    heads = _size(members, "num_attention_heads")
    if heads % ranks:
        raise ValueError(f"--tp is {ranks}; it needs to divide the model's {heads} query heads")
    if (members.get("kv_lora_rank") or members.get("qk_nope_head_dim")) and members.get("use_mla") is not False:
        latent, nope, rope = (_size(members, key) for key in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim"))
        prolog_head = (nope, rope) if members.get("q_lora_rank") else None
        return Layer(nope + rope, _size(members, "v_head_dim"), 1, (latent, rope), prolog_head)

    kv_heads = _kv_heads(members, heads)
    if heads % kv_heads:
        raise ValueError(f"the model has {heads} query heads; it needs a multiple of its {kv_heads} KV heads")
    if kv_heads % ranks and ranks % kv_heads:
        raise ValueError(f"--tp is {ranks}; it needs to divide the model's {kv_heads} KV heads, or be a multiple")
    head_dim = members.get("head_dim")
    if head_dim is None:
        head_dim = members.get("kv_channels") or _size(members, "hidden_size") // heads
    v_dim = members.get("v_head_dim") or head_dim
    return Layer(head_dim, v_dim, heads // max(kv_heads, ranks))  # with more ranks than KV heads, each has one


def _kv_heads(members: Members, heads: int) -> int:
    if members.get("n_heads_in_group"):
        ratio = _size(members, "n_heads_in_group")
        if heads % ratio:
            raise ValueError(f'"n_heads_in_group" is {ratio}; it needs to divide the {heads} query heads')
        return heads // ratio
    if members.get("multi_query") and not members.get("new_decoder_architecture"):
        return 1
    if members.get("attn_type") == "multiquery_attention":
        return 1
    count: int | None = members.get("num_key_value_heads") or members.get("num_query_groups")
    if members.get("multi_query_attention") is False:
        return count or heads
    return members.get("multi_query_group_num") or count or (1 if members.get("multi_query_attention") else heads)


def _size(members: Members, key: str) -> int:
    size: int | None = members.get(key)
    if size is None:
        names = listed(json.dumps(name) for name in NAMES if NAMES[name] == key)
        raise ValueError(f"there is no {names}; it needs to be a language model's config")
    return size
