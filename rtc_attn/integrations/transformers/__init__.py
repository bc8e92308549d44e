"""An attention back end for transformers. Importing this module registers it as "rtc_attn".

Load a model with `attn_implementation="rtc_attn"`, or switch a loaded one with
`model.set_attn_implementation("rtc_attn")`. It serves training too.

Raises:
    ImportError: at import, if PyTorch or transformers is missing, or transformers is older than 5.4.
    ValueError: a layer asks for what the back end lacks, such as `output_attentions`.
    TypeError: the model computes in fp32 on a GPU, outside autocast.

Example:
    A tiny model with random weights. `from_pretrained` takes the same keyword.

    >>> import torch
    >>> from transformers import AutoModelForCausalLM, LlamaConfig
    >>> import rtc_attn.integrations.transformers
    >>> config = LlamaConfig(vocab_size=100, hidden_size=64, num_attention_heads=2, num_hidden_layers=1)
    >>> model = AutoModelForCausalLM.from_config(config, attn_implementation="rtc_attn").eval()
    >>> logits = model(torch.tensor([[1, 5, 7]])).logits
    >>> tuple(logits.shape)
    (1, 3, 100)
"""

from __future__ import annotations

from typing import Any

import torch
import transformers

if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 4):  # before that, masks are asked for differently
    raise ImportError(
        f"transformers is {transformers.__version__}; rtc_attn needs 5.4 or later: pip install -U transformers"
    )

from rtc_attn.integrations.transformers.documents import with_documents
from rtc_attn.integrations.transformers.masks import LayerMask, Rule, counted_from, make_mask
from rtc_attn.ops.attention.api import attention

__all__: list[str] = []

_REFUSED = ("output_attentions", "head_mask", "indices", "block_indices", "block_table")


def _attend(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Any = None,
    sinks: Any = None,
    position_bias: Any = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    **others: Any,
) -> tuple[Any, None]:
    """From [B, H, S, D] to [B, Sq, Hq, Dv]. `is_causal` and `sliding_window` count only where there is no mask."""
    for name in _REFUSED:
        if others.get(name) is not None and others[name] is not False:
            raise ValueError(f'{name} was given, which rtc_attn cannot serve; it needs attn_implementation="eager"')
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (x.to(torch.get_autocast_dtype(query.device.type)) for x in (query, key, value))
    if query.is_cuda and query.dtype not in (torch.float16, torch.bfloat16):
        raise TypeError(f"the model computes in {query.dtype}; on a GPU, load it with dtype=torch.bfloat16 or float16")

    mask, (batch, _, q_len, _), kv_len = attention_mask, query.shape, key.shape[2]
    if mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        window = (sliding_window - 1,) * 2 if isinstance(sliding_window, int) else sliding_window
        mask = LayerMask((batch, 1, q_len, kv_len), Rule(causal, window))
    _check_mask(mask, q_len, kv_len)
    if q_len > 1 or others.get("cu_seq_lens_q") is not None:
        mask = with_documents(mask, query, kv_len, others)
    if isinstance(mask, LayerMask):
        keywords = mask.keywords()
    else:
        keywords = {"mask" if mask.dtype == torch.bool else "bias": mask[..., :kv_len]}
    if position_bias is not None:
        starts, bias = keywords.get("kv_starts"), keywords.get("bias")
        position_bias = position_bias if starts is None else counted_from(starts, position_bias)
        keywords["bias"] = position_bias if bias is None else position_bias + bias
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    sinks = sinks if s_aux is None else s_aux
    return attention(q, k, v, scale=scaling, softcap=softcap, sinks=sinks, dropout=dropout, **keywords), None


def _check_mask(mask: Any, q_len: int, kv_len: int) -> None:
    if isinstance(mask, LayerMask):
        if mask.shape[2] != q_len or mask.shape[3] != kv_len:
            raise ValueError(f"the model made a mask {list(mask.shape)} for {q_len} queries and {kv_len} keys")
    elif not isinstance(mask, torch.Tensor) or mask.ndim != 4:
        raise TypeError("a layer got an attention_mask that transformers did not make; it needs a 4D tensor")


transformers.AttentionInterface.register("rtc_attn", _attend)
transformers.AttentionMaskInterface.register("rtc_attn", make_mask)
