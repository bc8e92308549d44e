"""From a `score_mod` and a `mask_mod` to a `Variant`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from rtc_attn.experimental import Variant
from rtc_attn.ops.attention.variant.tracing import Retraced
from rtc_attn.ops.attention.variant.values import ArrayValue, Value, call_by_name, name_in_pytorch

Function = Callable[..., Any]


def variant_of(score_mod: Function | None, mask_mod: Function | None, query: Any, key: Any) -> Variant | None:
    """FlexAttention counts the queries from 0, where our positions line the last one up with the last key."""
    if score_mod is None and mask_mod is None:
        return None
    shift = key.shape[2] - query.shape[2]
    parameters = (
        {"shift": shift if has_static_value(shift) else key.new_full((), shift, dtype=torch.int32)} if shift else {}
    )
    score = None if score_mod is None else _adapted(score_mod, takes_score=True)
    keep = None if mask_mod is None else _adapted(mask_mod, takes_score=False)
    return Variant(score, keep, **parameters)


def _adapted(function: Function, takes_score: bool) -> Retraced:
    def call(score: Value, batch: Value, head: Value, q_pos: Value, k_pos: Value, shift: Value | None = None) -> Any:
        inputs = [*([score] if takes_score else []), batch, head, q_pos if shift is None else q_pos - shift, k_pos]
        if not torch.compiler.is_dynamo_compiling():
            return function(*inputs)
        stand_ins = _StandIns()
        tensors = [stand_ins.tensor_for(value) for value in inputs]
        with stand_ins:
            result = function(*tensors)
        return stand_ins.value_of(result)

    return Retraced("score_mod" if takes_score else "mask_mod", call)


class _StandIns(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Dynamo follows some operators, such as ~ and indexing by a tuple, only on tensors. So there the user's function
    gets a tensor in place of each traced value. Nothing reads those, and so they leave the graph.

    The n-th has the shape [0, n], and so has whatever Dynamo computes from it without calling this mode."""

    def __init__(self) -> None:
        super().__init__()
        self.pairs: list[tuple[Any, Any]] = []

    def tensor_for(self, value: Value | ArrayValue) -> Any:
        dtype = {"bool": torch.bool, "int": torch.int64, "float": torch.float32}[value.kind]
        self.pairs.append((torch.empty_strided((0, len(self.pairs)), (0, 0), dtype=dtype), value))
        return self.pairs[-1][0]

    def value_of(self, x: Any) -> Any:
        if isinstance(x, tuple):
            return tuple([self.value_of(item) for item in x])
        if isinstance(x, (int, float)) and not has_static_value(x):
            return torch.full((), x)
        if not isinstance(x, torch.Tensor) or x.ndim != 2 or x.shape[0] or x.shape[1] >= len(self.pairs):
            return x
        tensor, value = self.pairs[x.shape[1]]
        if value is None:
            raise TypeError("a value is read after it was changed in place; assign the result to its name")
        if x is tensor:
            return value
        is_new = x.stride() != (0, 0)  # and so no view, such as x.data
        if not is_new or x.dtype == torch.bool or x.dtype != tensor.dtype or not self._sees_every_operator(value):
            raise TypeError("torch.compile hides an operator of this function; call flex_attention outside it")
        return value.abs()

    def _sees_every_operator(self, value: Any) -> bool:
        """But for the built-in abs(), which PyTorch 2.13 does not show to a mode."""
        x = self.tensor_for(value.int())
        with self:
            results = [-x, ~x, x + 1, x - 1, x * 2, x / 2, x // 2, x % 2, x**2]
            results += [x << 1, x >> 1, x & 1, x | 1, x ^ 1]
        return all(result is self.pairs[result.shape[1]][0] for result in results)

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name, keywords = name_in_pytorch(function), keywords or {}
        if name == "get":  # it reads an attribute
            return function(*arguments)
        values, named = self.value_of(tuple(arguments)), {key: self.value_of(x) for key, x in keywords.items()}
        result = call_by_name(name.removesuffix("_"), values, named)
        if name.endswith("_") and isinstance(values[0], Value):
            self.pairs[arguments[0].shape[1]] = arguments[0], None
        return function(*arguments, **keywords) if result is NotImplemented else self.tensor_for(result)
