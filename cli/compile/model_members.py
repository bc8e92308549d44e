"""The members of a config.json that describe attention heads, under the names that model families give them."""

from __future__ import annotations

import json
import re
from typing import Any

from rtc_attn.core.files import brief
from rtc_attn.core.limits import MAX_LENGTH

Config = dict[str, Any]  # as in the file
Members = dict[str, Any]  # checked, and under their standard names

_SYNONYMS = {
    "num_attention_heads": "n_head n_heads num_heads attention_heads decoder_attention_heads",
    "num_key_value_heads": "num_kv_heads n_kv_heads n_head_kv kv_n_heads num_attention_groups",
    "head_dim": "attention_head_dim attention_head_size hidden_size_per_head d_kv dim_head d_head",
    "hidden_size": "n_embd n_embed d_model dim embed_dim",
}
_COUNTS = ("n_heads_in_group", "multi_query_group_num", "num_query_groups", "kv_channels")
_MAY_BE_ZERO = ("head_dim", "v_head_dim", "kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim")
_FLAGS = (
    *("multi_query", "multi_query_attention", "new_decoder_architecture", "attention_k_eq_v", "use_mla"),
    *("no_op", "replace_with_linear"),
)
# The standard name of each member that we read.
NAMES = {name: standard for standard, others in _SYNONYMS.items() for name in (standard, *others.split())}
NAMES |= {name: name for name in (*_COUNTS, *_MAY_BE_ZERO, *_FLAGS, "attn_type")}

_DERIVED = re.compile(r"(swa_)?(qk|q|true)_head_dim")  # these repeat what other members say
_HEADS = re.compile(
    r"heads|head_?(dim|size|width|count|num|group)|(\b|_)(n|num|d|dim|per|kv|key|value|query|attention|attn)_?head(\b|_)"
    r"|(query|kv|value|attention|attn)_groups?\b|gqa|mqa|multi_?query|(\b|_)(qk|kv|key|value)_(dim|size|channels)\b"
)
# Parts of a model that have heads, but do not call softmax attention over its text.
_OTHER_PARTS = re.compile(
    r"linear|lightning|mamba|ssm|kda|gdn|conv|index|ngram|medusa|pooler|vision|visual|vit_|image|audio|speech|t2u"
    r"|resampler|perceiver|lm_head"
)
_HOLDS_LAYERS = re.compile(r"attention|attn|layer|block")


def is_about_heads(key: str) -> bool:
    key = key.lower()
    return NAMES.get(key, "hidden_size") != "hidden_size" or bool(_HEADS.search(key) and not _OTHER_PARTS.search(key))


def standard_members(config: Config, without: str = "") -> Members:
    """The members that we read. `without` is a part of their names to look past."""
    members: Members = {}
    keys: dict[str, str] = {}
    given = {key.replace(without, ""): key for key in config}
    for key, standard in ((given[name], standard) for name, standard in NAMES.items() if name in given):
        value = _checked(key, standard, config[key])
        if members.get(standard) is None:
            members[standard], keys[standard] = value, key
        elif value not in (None, members[standard]) and standard != "hidden_size":  # "dim" may be any size
            raise ValueError(f'"{keys[standard]}" is {members[standard]}, but "{key}" is {value}; they must agree')
    return members


def _checked(key: str, standard: str, value: Any) -> Any:
    if value is None or standard == "attn_type":
        return value
    if standard not in _FLAGS:
        return check_size(key, value, least=0 if standard in _MAY_BE_ZERO else 1)
    if type(value) is not bool:
        raise ValueError(f'"{key}" is {brief(value)}; it needs true or false')
    return value


def check_size(key: str, value: Any, least: int = 1) -> int:
    if type(value) is not int or not least <= value <= MAX_LENGTH:
        raise ValueError(f'"{key}" is {brief(value)}; it needs an integer from {least} to {MAX_LENGTH}')
    return value


def refuse_unknown(config: Config, path: str = "", known: bool = True) -> None:
    """Refuse a member that describes heads and that we do not read, here or in an object that describes layers."""
    for key, value in config.items():
        if known and (key in NAMES or _DERIVED.fullmatch(key)):
            continue
        items = value if isinstance(value, list) else [value]
        if is_about_heads(key) and any(item and not isinstance(item, dict) for item in items):
            raise ValueError(
                f"{json.dumps(path + key)} is {brief(value)}, which describes heads in a way that we do not know. "
                "Give --head-dim and --gqa-ratio in place of --config, or build --from a record of a run"
            )
        if (not known or _HOLDS_LAYERS.search(key)) and not _OTHER_PARTS.search(key):
            for item in (item for item in items if isinstance(item, dict)):
                refuse_unknown(item, f"{path}{key}.", known=False)
