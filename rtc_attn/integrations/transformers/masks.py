"""transformers' masks as keywords of `attention`, worked out once per step for all layers of a kind."""

from __future__ import annotations

from typing import Any

import torch
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from rtc_attn.integrations.transformers.layer_mask import LayerMask, Prompt, Rule, counted_from, with_prompt

__all__: list[str] = []


def make_mask(attention_mask: Any = None, **asked: Any) -> Any:
    """For `AttentionMaskInterface`. It reads the padding on the host only for several queries outside a graph."""
    if isinstance(attention_mask, LayerMask):  # `generate` makes the masks for a static cache ahead of the model
        return attention_mask
    mask = _translated(attention_mask, asked)
    offset = asked.get("q_offset", 0) - asked.get("kv_offset", 0)
    prompt = None if asked["q_length"] == 1 else Prompt(offset, attention_mask, {})
    if not isinstance(mask, LayerMask):
        return with_prompt(mask, prompt)
    mask.prompt, mask.dtype, mask.device = prompt, asked.get("dtype", torch.float32), asked["device"]
    return mask


def _translated(attention_mask: Any, asked: dict[str, Any]) -> Any:
    batch, q_len, kv_len = asked["batch_size"], asked["q_length"], asked["kv_length"]
    shape, first = (batch, 1, q_len, kv_len), asked.get("kv_offset", 0)
    end = asked.get("q_offset", 0) + q_len - first  # after the last query's own key; a tensor for a static cache
    is_last = not isinstance(end, torch.Tensor) and end == kv_len
    rule = _find_rule(**asked)
    if rule and ((rule.chunk and first > 0) or (rule.window and not rule.causal and not is_last)):
        rule = None  # it counts from a key that the cache has dropped, or from queries that are not the last keys

    asked |= {"attention_mask": attention_mask, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    if q_len == 1 and (rule is None or attention_mask is not None):
        visible = masking_utils.sdpa_mask(**asked)
        starts, ends = _bounds(visible[:, 0, 0])
        return LayerMask(shape, Rule(), starts, ends, counted_from(starts, visible))
    if rule is None:
        return _any_pattern(shape, asked)
    ends = torch.zeros(batch, dtype=torch.int64, device=asked["device"]) + end if rule.causal and not is_last else None
    if attention_mask is None:
        return LayerMask(shape, rule, None, ends)
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_len, first)
    return _padded(shape, rule, padding[:, first : first + kv_len].expand(batch, -1), ends)


def _find_rule(
    *,
    q_length: int,
    mask_function: Any = masking_utils.causal_mask_function,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    local_size: int | None = None,
    config: Any = None,
    **_: Any,
) -> Rule | None:
    """The rule behind `mask_function`. transformers allows no skip once it has laid anything else over that."""
    if mask_function is masking_utils.causal_mask_function:
        return Rule(causal=True) if allow_is_causal_skip or q_length == 1 else None
    if mask_function is masking_utils.bidirectional_mask_function:
        return Rule() if allow_is_bidirectional_skip else None
    slides, is_chunked = (local_size == getattr(config, name, 0) for name in ("sliding_window", "attention_chunk_size"))
    if local_size is None or slides == is_chunked:
        return None
    if allow_is_causal_skip:
        return Rule(True, window=(local_size - 1, 0)) if slides else Rule(True, chunk=local_size)
    return Rule(window=(local_size, local_size)) if allow_is_bidirectional_skip and slides else None


def _bounds(visible: Any) -> tuple[Any, Any]:
    """Where the True entries along the last axis begin and end. Both are 0 if there are none."""
    counts = torch.arange(1, visible.shape[-1] + 1, device=visible.device)
    return visible.byte().argmax(-1), (visible * counts).amax(-1)


def _padded(shape: tuple[int, int, int, int], rule: Rule, is_real: Any, ends: Any) -> LayerMask:
    """Padding at the left is skipped, and so is that at the right unless the rule counts from the last key."""
    starts, last = _bounds(is_real)
    ends = ends if rule.causal or rule.window else last
    if not is_tracing(is_real):
        is_solid = (is_real.sum(-1) == last - starts) & (last >= (shape[3] if ends is None else ends))
        if is_solid.all():
            return LayerMask(shape, rule, starts, ends)
    first_hidden_rows = counted_from(starts, is_real[:, None, None]).transpose(2, 3) * shape[2]
    return LayerMask(shape, rule, starts, ends, first_hidden_rows)


def _any_pattern(shape: tuple[int, int, int, int], asked: dict[str, Any]) -> Any:
    """A column mask if each key is seen by one run of queries, as in packed sequences. Otherwise a dense bias."""
    plain = (masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function)
    if asked.get("mask_function", plain[0]) not in plain and not is_tracing():  # plain: the model wants a tensor
        seen_by = masking_utils.sdpa_mask(**asked).transpose(2, 3)
        begins = seen_by.byte().argmax(-1)
        if ((seen_by[..., 1:] > seen_by[..., :-1]).count_nonzero(-1) + seen_by[..., 0] <= 1).all():
            return LayerMask(shape, columns=torch.stack([begins + seen_by.count_nonzero(-1), begins], -1))
    return masking_utils.eager_mask(**asked)
