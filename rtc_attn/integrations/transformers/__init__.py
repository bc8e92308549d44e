"""An attention back end for transformers. Importing this module registers it as "rtc_attn".

Load a model with `attn_implementation="rtc_attn"`, or switch a loaded one with
`model.set_attn_implementation("rtc_attn")`. It serves training too. `PagedCache` gives `generate` a paged cache.

Raises:
    ImportError: at import, if PyTorch or transformers is missing, or transformers is older than 5.4.
    ValueError: at loading, if the model keeps its own attention. Later, if a layer asks for what the back end lacks,
        such as `output_attentions`.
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

import transformers

if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 4):  # before that, masks are asked for differently
    raise ImportError(
        f"transformers is {transformers.__version__}; rtc_attn needs 5.4 or later: pip install -U transformers"
    )

from rtc_attn.integrations.transformers.cache import PagedCache
from rtc_attn.integrations.transformers.forward import NAME, attend
from rtc_attn.integrations.transformers.loading import check_models_as_they_load
from rtc_attn.integrations.transformers.masks import make_mask

__all__ = ["PagedCache"]

transformers.AttentionInterface.register(NAME, attend)
setattr(transformers.AttentionInterface, NAME, staticmethod(attend))  # Kosmos-2.5 looks for an attribute
transformers.AttentionMaskInterface.register(NAME, make_mask)
check_models_as_they_load()
