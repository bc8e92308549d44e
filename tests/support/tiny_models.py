"""A tiny random model of any type in transformers, and inputs for it. Both follow from the names of its fields."""

import copy
import functools
import importlib
import inspect
import itertools
import re

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

MODEL_TYPES = sorted(configuration_auto.CONFIG_MAPPING_NAMES)
VOCABULARY, TOKENS, PADDING = 300, 12, 3
MAX_PARAMETERS = 80_000_000
LAYERS = r"(.*_)?(n|num)_(.*_)?(layers?|blocks)|(en|de)coder_layers|(.*_)?depth|layers"
# The largest value of each field of a config, where the first pattern that matches its name counts. Head sizes stay.
ALWAYS = {
    r".*(head_dim|head_size|d_kv|d_head|kv_channels|position.*|_len|length|sampl.*|fft.*|mel.*|_ids?|_index)": None,
    r".*(image|img)_size|.*feat_extract_layers|.*(nextn|mtp).*layers": None,
    r"(input|feature_projection_input)_dim|hop_size": None,
    r"n_groups?|topk_group|index_kpool": 1,
    # Every token uses every expert, so that rounding cannot change the choice.
    r".*(experts|per_tok|per_token|moe_top_?k|moe_k)|top_?k.*|index_topk_blocks": 2,
    r"index_topk": 4,
    r".*(sliding_window|attention_chunk_size|local_attention|attention_window)": 6,
    r".*chunk_size|mamba_(d_state|n_heads)": 16,
    r".*vocab.*": VOCABULARY,
}
SHALLOW = {r".*shared_layers": 0, r"first_k_dense_replace|attn_layer_offset": 1, r"attn_layer_period": 2, LAYERS: 2}
NARROW = {r".*(key_value|kv)_heads": 1, r"(?!mamba|linear).*heads?": 2}
NARROW |= {r".*(size|dim|channels|width|rank|features|d_model|d_ff|d_inner|dff|n_embd|n_inner|d_ssm)": 256}
# Fields depend on each other in many ways, so the first of these counts that gives a model which runs.
LIMITS = (ALWAYS | SHALLOW | NARROW, ALWAYS | NARROW, ALWAYS | SHALLOW, ALWAYS)
# For the fields that have no default, or one that does not fit the small sizes.
UNSET = {"head_dim": 128, "vocab_size": VOCABULARY, "n_routed_experts": 2, "n_shared_experts": 1, "pad_token_id": 0}
UNSET |= {
    "attn_layer_indices": [1],
    "num_experts_per_tok": 2,
    "prediction_length": 4,
    "vocabulary_map": {"<image>": 250},
}
DERIVED = {"mamba_d_head": "auto", "out_features": None, "out_indices": None}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [16, 24, 24]}}
# For the types whose defaults do not run, or not once they are small.
FIELDS = dict.fromkeys(("glm4v_text", "glm_image_text", "glm_ocr_text", "hunyuan_vl_text"), MROPE) | {
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "granite_speech_encoder": {"dim_head": 64},
    "granite_speech_plus_encoder": {"dim_head": 64},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "moonshine": {"encoder_num_key_value_heads": 2, "decoder_num_key_value_heads": 2},
    "nemotron": {"num_key_value_heads": 1},
    "sam2_hiera_det_model": {"image_size": [256, 256]},
    "videoprism_vision_model": {"image_size": 72, "num_frames": 2},
    "step3p5": {"sliding_window": 6},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 512, "attention_head_dim": 256},
}


class Unbuildable(Exception):
    """These rules give no model of the type that runs, even with eager attention."""


def _shrunk(config, limits):
    """The config's fields, within the limits."""
    fields = config.to_dict()
    given = {name: value for name, value in fields.items() if type(value) is int}
    depths = {n for name, n in given.items() if LAYERS in limits and re.fullmatch(LAYERS, name) and n > 2}
    for name, value in fields.items():
        limit = next((limit for pattern, limit in limits.items() if re.fullmatch(pattern, name)), None)
        if isinstance(inner := vars(config).get(name), transformers.PreTrainedConfig):
            fields[name] = _shrunk(inner, limits) | {"model_type": inner.model_type}
        elif value is None or (name in DERIVED and limits is LIMITS[0]):
            fields[name] = (UNSET | DERIVED).get(name)
        elif name in given and re.search(r"token_(id|index)$", name):
            fields[name] = value if value < VOCABULARY else 200 + value % 100
        elif name in given and limit is not None:
            fields[name] = min(value, limit)
        elif name == "per_layer_config" and value and LAYERS in limits:
            fields[name] = {min(int(layer), 1): changes for layer, changes in value.items()}
        elif isinstance(value, list) and name.endswith("depths") and LAYERS in limits:
            fields[name] = [min(depth, 2) for depth in value]
        elif isinstance(value, list) and len(value) in depths and not re.search("mean|std|conv|_sizes|section", name):
            fields[name] = [value[0], next((other for other in value if other != value[0]), value[0])]
        if isinstance(value, list) and name == "intermediate_size" and limit:
            fields[name] = limit
    if {"image_size", "patch_size"} <= given.keys() and "depths" not in fields:
        fields["image_size"] = min(given["image_size"], 4 * given["patch_size"])
        if "image_embedding_size" in given:
            fields["image_embedding_size"] = 4
    heads = given.get("num_attention_heads")
    if heads and given.get("num_key_value_heads") == heads:
        fields["num_key_value_heads"] = fields["num_attention_heads"]
    if heads and given.get("head_dim", 0) * heads == given.get("hidden_size"):
        fields["head_dim"] = fields["hidden_size"] // fields["num_attention_heads"]
    return fields | FIELDS.get(config.model_type, {})


def _model_class(kind, config_class):
    """One that generates, if there is one."""
    for task in ("_FOR_SEQ_TO_SEQ_CAUSAL_LM", "_FOR_IMAGE_TEXT_TO_TEXT", "_FOR_SPEECH_SEQ_2_SEQ", "_FOR_CAUSAL_LM", ""):
        if kind in getattr(modeling_auto, f"MODEL{task}_MAPPING_NAMES") and not (
            task and kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and "SEQ" not in task
        ):
            found = getattr(modeling_auto, f"MODEL{task}_MAPPING")[config_class]
            return found[0] if isinstance(found, tuple) else found
    module = importlib.import_module(config_class.__module__.replace(".configuration_", ".modeling_"))
    for found in vars(module).values():
        if getattr(found, "config_class", None) is config_class and found.forward is not torch.nn.Module.forward:
            return found
    raise Unbuildable("it is the config of a part that is no model")


def builders(kind):
    """Functions from a back end to the model, for the limits that give a small one. Its weights are fixed."""

    def build(fields, implementation):
        torch.manual_seed(0)
        config = config_class.from_dict(copy.deepcopy(fields))
        model = model_class._from_config(config, attn_implementation=implementation, dtype=torch.float32)
        for weight in model.parameters():  # so that scores are far from uniform, and no gate is shut
            if weight.is_floating_point() and weight.numel() and not weight.is_meta:
                spread = 0.5 / weight[0].numel() ** 0.5 if weight.ndim > 1 else 0.1 * (weight.abs().mean() or 1)
                weight.data += spread * torch.randn(weight.shape)
        return model.eval()

    config_class, errors = configuration_auto.CONFIG_MAPPING[kind], []
    for limits in LIMITS:
        try:
            model_class, fields = _model_class(kind, config_class), _shrunk(config_class(), limits)
            with torch.device("meta"):
                if (count := build(fields, "eager").num_parameters()) > MAX_PARAMETERS:
                    raise Unbuildable(f"it still has {count:,} parameters")
        except Exception as error:
            errors.append(error)
        else:
            yield functools.partial(build, fields)
    if len(errors) == len(LIMITS):
        raise Unbuildable(repr(errors[0]))


def _field(config, *names, default=None):
    parts = [getattr(config, name, None) for name in ("vision_config", "audio_config", "encoder_config")]
    found = (getattr(part, name, None) for part, name in itertools.product([*parts, config], names))
    value = next((value for value in found if value), default)
    return value[-1] if isinstance(value, list | tuple) else value


def _inputs(model, padding):
    """For a batch of two. The first has `padding`, which is "left", "right" or None."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    torch.manual_seed(1)
    is_real = torch.ones(2, TOKENS, dtype=torch.long)
    is_real[0, {"left": slice(PADDING), "right": slice(-PADDING, None), None: slice(0)}[padding]] = 0
    tokens = torch.randint(4, 20, (2, TOKENS))
    side, channels = _field(config, "image_size", default=64), _field(config, "num_channels", "in_channels", default=3)
    frames = _field(config, "num_frames", "frames_per_clip", default=2)
    features = _field(config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", default=80)
    times = 2 * _field(config, "max_source_positions", default=32)
    for grid in {"grid_thw", "image_grid_thw"} & takes.keys() if "input_ids" not in takes else ():
        width = channels * _field(config, "temporal_patch_size", default=1) * _field(config, "patch_size") ** 2
        yield {next(iter(takes)): torch.randn(24, width), grid: torch.tensor([[1, 4, 4], [1, 2, 4]])}
    text = {"input_ids": tokens, "attention_mask": is_real} if "input_ids" in takes else {}
    others = [
        {"pixel_values": (2, channels, side, side)},
        {"pixel_values": (2, frames, channels, side, side)},
        {"pixel_values": (1, 2, channels, side, side)},
        {"pixel_values_videos": (2, frames, channels, side, side)},
        {"input_values": (2, 4000)},
        {"input_values": (2, 1, 4000)},
        {"input_features": (2, features, times)},
        {"input_features": (2, 64, features)},
        {"input_features": (2, 64, _field(config, "input_dim", default=320))},
        {"input_values": (2, _field(config, "max_length", default=64), features)},
        {"past_values": (2, _field(config, "context_length", default=32), 1)},
        {},
    ]
    for shapes in (shapes for shapes in others if shapes.keys() <= takes.keys() and (shapes or text)):
        given = text | {name: torch.randn(shape) for name, shape in shapes.items()}
        if "decoder_input_ids" in takes and (config.is_encoder_decoder or not text):
            given["decoder_input_ids"] = tokens[:, :5]
        if "attention_mask" in takes and not text and "pixel_values" not in shapes and padding:
            length = max(next(iter(shapes.values()))[1:]) if shapes.get("input_features", (0, 0))[1] != 64 else 64
            yield given | {
                "attention_mask": (torch.arange(length) < torch.tensor([[length * 3 // 4], [length]])).long()
            }
        yield given
    for name in {"inputs_embeds", "hidden_states", "query_embeds"} & takes.keys() if not text else ():
        yield {name: torch.randn(2, TOKENS, _field(config, "hidden_size", default=256)), "attention_mask": is_real}
        yield {name: torch.randn(2, TOKENS, _field(config, "input_dim", default=256))}


def _results(model, given):
    """The float outputs at the real tokens."""
    torch.manual_seed(2)  # some models draw noise
    output = model(**copy.deepcopy(given))
    is_real = given.get("attention_mask", torch.ones(0)).bool()
    parts = output.values() if isinstance(output, dict) else output if isinstance(output, tuple) else [output]
    tensors = [x for x in parts if isinstance(x, torch.Tensor) and x.is_floating_point()]
    results = [x[is_real] if x.shape[:2] == is_real.shape else x for x in tensors]
    if not results or not all(x.isfinite().any() and not x.isnan().any() for x in results):
        raise Unbuildable("it gives no numbers")
    return results


def _steps(model, given, **cache):
    """The logits of a prompt and of two cached decode steps, whose tokens are fixed."""
    options = {"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "eos_token_id": None, "pad_token_id": 0}
    options |= {
        "prefix_allowed_tokens_fn": lambda row, so_far: [5 + row],
        "forced_eos_token_id": None,
        "use_cache": True,
    }
    given = {name: x[:, :1] if name == "decoder_input_ids" else x for name, x in given.items()}
    options |= {"decoder_start_token_id": 4} if model.config.is_encoder_decoder else {}
    torch.manual_seed(2)
    return list(model.generate(**given, **options, **cache, output_logits=True, return_dict_in_generate=True).logits)


def runs_of(eager):
    """Functions of a model, each with what it gives for the eager one: unpadded, padded, and generating."""
    is_decoder = eager.can_generate() and not eager.config.is_encoder_decoder
    padding, runs, errors = "left" if is_decoder else "right", {}, ["no input fits its signature"]
    ways = {"unpadded": (_results, None), "padded": (_results, padding)}
    for name, (run, side) in (ways | ({"decode": (_steps, padding)} if eager.can_generate() else {})).items():
        for given in _inputs(eager, side):
            if name == "padded" and "attention_mask" not in given:
                continue
            try:
                runs[name] = functools.partial(run, given=given), run(eager, given)
                break
            except Exception as error:
                errors.append(repr(error))
    if not runs:
        raise Unbuildable(errors[:2][-1])
    return runs
