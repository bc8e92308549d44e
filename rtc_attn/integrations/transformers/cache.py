"""A transformers `Cache` over `PagedKVCache`."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from transformers import cache_utils

from rtc_attn.core.arguments import check_integer
from rtc_attn.integrations.transformers.forward import NAME, compute_dtype
from rtc_attn.integrations.transformers.paged_states import PagedStates, refuse_reading
from rtc_attn.paged_cache import PagedKVCache

__all__: list[str] = []

_PAGED = ("DynamicLayer", "DynamicSlidingWindowLayer")  # the layers of a DynamicCache that hold only keys and values
_KEPT = ("LinearAttentionLayer", "DummyLayer")  # the layers that hold no keys, and stay as they are
_NAMES = itertools.count()


class PagedCache(cache_utils.Cache):  # type: ignore[misc]
    """A paged KV cache for a model in transformers, which may hold keys and values in 8 or 4 bits.

    Pass it to `generate` or to the model as `past_key_values`. Each row of the batch is a sequence, and beams share
    their pages. `reset`, `crop` and the other methods of a `DynamicCache` work as they do there.

    Args:
        model: a decoder that was loaded with `attn_implementation="rtc_attn"`.
        num_pages: each layer holds this many pages of 16 tokens for the whole batch, padding included. It allocates
            them when it gets its first tokens.
        dtype: int8, an FP8 type such as "fp8_e4m3", or "nvfp4", with a scale per token and head. The default is the
            model's.

    Raises:
        TypeError: `model` is not a model of transformers, `num_pages` is not an integer, or `dtype` is not supported.
        ValueError: the model has another attention back end, or caches more than keys, values and recurrent states.
            One that computes with its cached keys raises it in its first step.
        MemoryError: in a step that needs more pages than are free. The cache keeps the earlier steps, but with
            recurrent layers it needs a `reset`.

    Example:
        >>> import torch
        >>> from transformers import AutoModelForCausalLM, LlamaConfig
        >>> from rtc_attn.integrations.transformers import PagedCache
        >>> config = LlamaConfig(vocab_size=100, hidden_size=64, num_attention_heads=2, num_hidden_layers=1)
        >>> model = AutoModelForCausalLM.from_config(config, attn_implementation="rtc_attn").eval()
        >>> cache = PagedCache(model, num_pages=8, dtype="fp8_e4m3")
        >>> tokens = model.generate(torch.tensor([[1, 5, 7]]), past_key_values=cache, min_length=20, max_length=20)
        >>> cache.get_seq_length(), cache.free_pages
        (19, 6)
    """

    def __init__(self, model: Any, num_pages: int, dtype: Any = None) -> None:
        _check_model(model)
        self._num_pages = check_integer("num_pages", num_pages, 1)
        _check_dtype(dtype, model.dtype)
        layers = cache_utils.DynamicCache(config=model.config).layers
        kinds = [type(layer).__name__ for layer in layers]
        if others := set(kinds) - {*_PAGED, *_KEPT}:
            raise ValueError(
                f"{type(model).__name__} caches more than keys and values in its {min(others)}, which a PagedCache "
                "cannot serve; it needs a DynamicCache"
            )
        for index, layer in enumerate(layers):
            if kinds[index] in _PAGED:
                window = layer.sliding_window if layer.is_sliding else None
                layers[index] = PagedLayer(self._num_pages, dtype, window, "LinearAttentionLayer" in kinds[:index])
        super().__init__(layers=layers)

    @property
    def free_pages(self) -> int:
        """The number of pages per layer that no sequence holds."""
        stores = [layer.store for layer in self.layers if isinstance(layer, PagedLayer) and layer.store]
        return min((store.free_pages for store in stores), default=self._num_pages)


class PagedLayer(cache_utils.CacheLayerMixin):  # type: ignore[misc]
    """Each layer has a store of its own, since a model's layers may differ in their heads and their device."""

    is_croppable = True
    supports_early_init = False
    keys = values = property(refuse_reading)

    def __init__(self, num_pages: int, dtype: Any, sliding_window: int | None, follows_states: bool) -> None:
        self.num_pages, self.stored_dtype = num_pages, dtype
        self.sliding_window, self.is_sliding = sliding_window, sliding_window is not None
        self.follows_states = follows_states  # whether a recurrent layer comes first, which cannot undo a failed step
        self.needs_reset = False
        self.store: Any = None
        self.sequences: list[int] = []  # the name in the store of each row of the batch
        self.length = 0

    @property
    def is_initialized(self) -> bool:
        return self.length > 0

    def lazy_initialization(self, key_states: Any, value_states: Any) -> None:
        (_, heads, _, head_dim), v_dim = key_states.shape, value_states.shape[3]
        sizes = {"num_kv_heads": heads, "head_dim": head_dim, "v_dim": v_dim}
        with torch.inference_mode(False):  # so that it may be used outside too
            self.store = PagedKVCache(self.num_pages, like=key_states, dtype=self.stored_dtype, **sizes)

    def update(self, key_states: Any, value_states: Any, *_: Any, **__: Any) -> tuple[PagedStates, PagedStates]:
        batch, heads, count, _head_dim = key_states.shape
        if self.needs_reset:
            raise ValueError("the PagedCache ran out of pages after a recurrent layer took a step; call its reset()")
        if self.sequences and batch != len(self.sequences):
            raise ValueError(
                f"the PagedCache holds {len(self.sequences)} sequences, and the batch has {batch}; "
                "call its reset(), or its batch_repeat_interleave() to continue each sequence several times"
            )
        dtype = compute_dtype(value_states)
        k, v = key_states.to(dtype), value_states.to(dtype)
        if self.store is None:
            self.lazy_initialization(k, v)
        sequences = self.sequences or [next(_NAMES) for _ in range(batch)]
        try:
            self.store.append(sequences, k.transpose(1, 2), v.transpose(1, 2))
        except MemoryError:
            self.needs_reset = self.follows_states
            raise MemoryError(
                f"the PagedCache is out of pages: {self.store.free_pages} of {self.num_pages} are free, too few to "
                f"take {batch} sequences from {self.length} to {self.length + count} tokens; call its reset(), or "
                "make one with a larger num_pages"
            ) from None
        kv_len, first = self.get_mask_sizes(count)
        self.sequences, self.length = sequences, self.length + count
        keys, values = (
            PagedStates(self.store, sequences, first, (batch, heads, kv_len, x.shape[3]), dtype, x.device)
            for x in (k, v)
        )
        return keys, values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """A sliding layer keeps all tokens, and shows those that a DynamicCache would. Moshi has no other window."""
        first = max(self.length - self.sliding_window + 1, 0) if self.sliding_window else 0
        return self.length - first + query_length, first

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1  # no limit per sequence, since all draw on one pool of pages

    get_max_cache_shape = get_max_length  # its name in older versions

    def crop(self, tokens: int) -> None:
        """A negative number counts the tokens to remove, and a positive one, as in older versions, those to keep."""
        tokens = int(tokens)
        self.length = min(tokens, self.length) if tokens > 0 else max(self.length + tokens, 0)
        for name in self.sequences:
            self.store.truncate(name, self.length)
        if not self.length:
            self.reset()

    def reset(self) -> None:
        self._keep([])
        self.needs_reset = False

    def batch_select_indices(self, indices: Any) -> None:
        if self.sequences:
            self._keep(torch.tensor(self.sequences)[torch.as_tensor(indices, device="cpu")].tolist())

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._keep([name for name in self.sequences for _ in range(repeats)])

    def _keep(self, parents: list[int]) -> None:
        """Replaces the sequences by a fork of each parent."""
        children = [next(_NAMES) for _ in parents]
        for parent, child in zip(parents, children, strict=True):
            self.store.fork(parent, child)
        for name in self.sequences:
            self.store.free(name)
        self.sequences, self.length = children, self.length if children else 0


def _check_model(model: Any) -> None:
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "config"):
        raise TypeError(f"model is a {type(model).__name__}; a PagedCache needs a model of transformers")
    if model.config.is_encoder_decoder:
        raise ValueError(f"{type(model).__name__} is an encoder-decoder, which a PagedCache cannot serve")
    config = model.config.get_text_config(decoder=True)
    if not hasattr(config, "num_hidden_layers"):
        raise ValueError(f"{type(model).__name__} has no single stack of decoder layers, which a PagedCache needs")
    if (implementation := config._attn_implementation) != NAME:
        raise ValueError(
            f'the model has attn_implementation="{implementation}"; a PagedCache needs it to be "{NAME}": '
            f'call model.set_attn_implementation("{NAME}")'
        )


def _check_dtype(dtype: Any, model_dtype: Any) -> None:
    """By trying it on one page, since the real ones are allocated only in the middle of a step."""
    token = torch.zeros(1, 1, 64, dtype=model_dtype)
    trial = PagedKVCache(1, num_kv_heads=1, head_dim=64, like=token, dtype=dtype)
    trial.append([0], token, token)
    try:
        trial.attend([0], token)
    except TypeError:
        raise TypeError(f"dtype is {dtype}; a PagedCache needs 8 bits, nvfp4 or the model's {model_dtype}") from None
