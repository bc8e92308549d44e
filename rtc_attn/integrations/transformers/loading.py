"""The check that a model which is given our name really calls us.

transformers accepts any registered name for any model, and has no hook to refuse one. Three of its methods are
therefore wrapped. They behave as before for every other back end.
"""

from __future__ import annotations

import dis
import functools
import inspect
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from rtc_attn.errors import listed
from rtc_attn.integrations.transformers.direct_sdpa import redirect
from rtc_attn.integrations.transformers.forward import NAME
from rtc_attn.integrations.transformers.key_lists import lists_blocks, pass_key_counts
from rtc_attn.integrations.transformers.layer_mask import dense_masks

__all__: list[str] = []


def check_models_as_they_load() -> None:
    for name, wrapper in (
        ("get_correct_attn_implementation", _before_building),
        ("post_init", _after_building),
        ("set_attn_implementation", _switch),
    ):
        setattr(PreTrainedModel, name, _wrapped(getattr(PreTrainedModel, name), wrapper))


def _wrapped(method: Any, wrapper: Any) -> Any:
    return functools.wraps(method)(lambda *args, **keywords: wrapper(method, *args, **keywords))


def _before_building(method: Any, model: Any, *args: Any, **keywords: Any) -> Any:
    """Some models look up the class of their attention layers in a table, by the back end's name."""
    if (chosen := method(model, *args, **keywords)) == NAME:
        for kind in type(model).__mro__:
            for name, table in list(getattr(sys.modules.get(kind.__module__), "__dict__", {}).items()):
                if name.endswith("ATTENTION_CLASSES") and isinstance(table, dict) and NAME not in table:
                    if "sdpa" not in table:
                        raise _refusal(model)
                    table[NAME] = table["sdpa"]
    return chosen


def _after_building(method: Any, model: Any) -> None:
    _adopt(model)
    method(model)


def _switch(method: Any, model: Any, attn_implementation: Any, *args: Any, **keywords: Any) -> None:
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    before = [part.config._attn_implementation for part in parts]
    try:
        method(model, attn_implementation, *args, **keywords)
        if attn_implementation == NAME != model.config._attn_implementation:  # transformers has only logged it
            if not model._supports_sdpa:
                raise _refusal(model)
            raise ValueError(f'{type(model).__name__} cannot be switched; load it with attn_implementation="{NAME}"')
        for part in parts:
            _adopt(part)
    except ValueError:
        for part, implementation in zip(parts, before, strict=True):
            part.config._attn_implementation = implementation
        raise


def _adopt(model: Any) -> None:
    """Refuses a model in which no layer can call us, and warns of the layers that cannot."""
    if model.config._attn_implementation != NAME:
        return
    if not model._supports_sdpa and not any(_calls_interface(type(layer)) for layer in model.modules()):
        raise _refusal(model)
    kept = set()
    for layer in _own_layers(model):
        kind: Any = type(layer)
        if _calls_interface(kind):
            if _needs_a_tensor(kind) and dense_masks not in layer._forward_pre_hooks.values():
                layer.register_forward_pre_hook(dense_masks, with_kwargs=True)
            if lists_blocks(layer) and pass_key_counts not in layer._forward_pre_hooks.values():
                layer.register_forward_pre_hook(pass_key_counts, with_kwargs=True)
        elif "scaled_dot_product_attention" in _words(kind):
            redirect(layer, model.config, asks_for_sdpa="sdpa" in _words(kind))
        elif isinstance(layer, torch.nn.MultiheadAttention) or _computes_attention(kind):
            kept.add(kind.__name__)
    if kept:
        message = f"{type(model).__name__} keeps its own attention in {listed(sorted(kept))}, which {NAME} cannot serve"
        warnings.warn(message, stacklevel=2)


def _refusal(model: Any) -> ValueError:
    return ValueError(
        f"{type(model).__name__} has no layer that calls transformers' AttentionInterface, so it cannot use {NAME}; "
        'load it with attn_implementation="eager". If it is a part of a larger model, name a back end for each '
        f'sub-config, as in attn_implementation={{"text_config": "{NAME}", "vision_config": "eager"}}'
    )


def _own_layers(module: Any) -> Iterator[Any]:
    """Without the models inside it, which have a config and a check of their own."""
    for child in module.children():
        if not isinstance(child, PreTrainedModel):
            yield child
            yield from _own_layers(child)


def _calls_interface(kind: Any) -> bool:
    return not _words(kind).isdisjoint({"ALL_ATTENTION_FUNCTIONS", "AttentionInterface", "get_interface"})


@functools.cache
def _needs_a_tensor(kind: Any) -> bool:
    """Whether it tests `isinstance(mask, torch.Tensor)`, and so would pass over a LayerMask."""
    code = " ".join(str(step.argval) for step in dis.get_instructions(inspect.unwrap(kind.forward)))
    return bool(re.search(r"isinstance \w*mask torch Tensor", code))


def _computes_attention(kind: Any) -> bool:
    return bool(re.search("Attention|Attn", kind.__name__)) and any("softmax" in word.lower() for word in _words(kind))


@functools.cache
def _words(kind: Any) -> frozenset[str]:
    """The names and strings in the code of a layer's class, and of the functions in its module that it names."""
    words: set[str] = set()
    bases = [base for base in kind.__mro__ if base not in PreTrainedModel.__mro__]
    pending = list({name: member for base in bases[::-1] for name, member in vars(base).items()}.values())
    while pending:
        member = pending.pop()
        if callable(member) and inspect.isfunction(function := inspect.unwrap(member)):
            code, scope = function.__code__, function.__globals__
            named = [scope.get(name) for name in set(code.co_names) - words]
            pending += [other for other in named if inspect.isfunction(other) and other.__globals__ is scope]
            words.update(code.co_names, (constant for constant in code.co_consts if isinstance(constant, str)))
    return frozenset(words)
