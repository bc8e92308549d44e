"""`attention_backward`, and the rule by which autograd calls it."""

from collections.abc import Collection
from typing import Any, NamedTuple

from rtc_attn.core.dtypes import find_dtype
from rtc_attn.ops.attention.backward.checks import check_backward, check_backward_indices
from rtc_attn.ops.attention.backward.launch import launch_backward
from rtc_attn.ops.attention.backward.reference import reference_backward
from rtc_attn.ops.attention.checks import ATTENTION_DECLARATIONS, DENOMINATORS
from rtc_attn.ops.attention.column_mask import ColumnMask
from rtc_attn.ops.attention.dropout import seed_beside
from rtc_attn.ops.attention.variant.api import Variant, add_variant
from rtc_attn.runtime.arrays import is_torch_tensor
from rtc_attn.runtime.gradients import Arrays, Backward, Gradient
from rtc_attn.runtime.inputs import hashable
from rtc_attn.runtime.operation import Operation

# The keywords of `attention` that the backward pass does not need, and those that it cannot serve.
_IGNORED = ("out_dtype", "return_lse", "batch_invariant", "max_seqlen_q", "max_seqlen_k", "num_splits", "sm_margin")
_WITHOUT_GRADIENT = ("q_scale", "k_scale", "v_scale", "out_scale", "kv_format", "tree_mask")
_INPUTS = ("q", "k", "v", "sinks", "bias")


class AttentionGrads(NamedTuple):
    """The gradients that `attention_backward` returns. Each has the shape of its input.

    Attributes:
        dq, dk, dv: in the dtype of q.
        d_sinks, d_bias: None for an input that was not given. They have its dtype, except that FP8, and on a GPU fp64,
            give fp32.

    Example:
        >>> import numpy as np
        >>> import rtc_attn
        >>> q = np.ones((1, 3, 2, 64), np.float16)
        >>> out, lse = rtc_attn.attention(q, q, q, return_lse=True)
        >>> dq, dk, dv, d_sinks, d_bias = rtc_attn.attention_backward(q, q, q, q, out, lse)
        >>> dq.shape, d_bias
        ((1, 3, 2, 64), None)
    """

    dq: Any
    dk: Any
    dv: Any
    d_sinks: Any
    d_bias: Any


def attention_backward(
    d_out: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    *,
    d_lse: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    seq_lens_q: Any = None,
    seq_lens_k: Any = None,
    causal: bool = False,
    mask: Any = None,
    scale: float | None = None,
    alibi_slopes: Any = None,
    variant: Variant | None = None,
    softcap: float | None = None,
    bias: Any = None,
    window: tuple[int | None, int | None] | None = None,
    chunk: int | None = None,
    kv_starts: Any = None,
    sinks: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    deterministic: bool | None = None,
    with_d_bias: bool = True,
    **others: Any,
) -> AttentionGrads:
    """Compute the gradients of a loss with respect to the inputs of `attention`, from those of its results.

    This is for CuPy and NumPy. On PyTorch tensors, `attention` itself is differentiable. A query that sees no key, a
    key that no query sees, and padding all get gradients of 0.

    Notation:
        LSE: the natural log of a softmax's denominator.

    Args:
        d_out: the gradient of `out`, of its shape and any float dtype.
        q, k, v: as `attention` got them: fp16 or bf16, and on the CPU also fp32 or fp64.
        out, lse: what it returned with `return_lse`. They may also be the result of `merge_states` over more keys than
            these, and the gradients are then these keys' part.
        d_lse: the gradient of the LSE, fp32 of its shape. None stands for zeros.
        deterministic: give the same bits at every run. None follows `torch.use_deterministic_algorithms` for tensors,
            and is False for other arrays.
        with_d_bias: False saves the work of a bias's gradient, and gives None for it.

        The other keywords must be those that `attention` got. See `help(rtc_attn.attention)`:

        cu_seqlens_q, cu_seqlens_k, seq_lens_q, seq_lens_k, kv_starts: say where the sequences lie.
        causal, window, chunk, mask: hide keys.
        scale, alibi_slopes, softcap, variant, bias, sinks: change the scores.
        dropout, seed: drop softmax weights. Here `dropout` always needs its seed.
        **others: its hints, `out_dtype` and `return_lse` are ignored. Scales and `tree_mask` are refused.

    Returns:
        An `AttentionGrads`: (dq, dk, dv, d_sinks, d_bias). A bias that is broadcast gets its summed gradient.

    Raises:
        TypeError: an argument has the wrong type or dtype.
        ValueError: shapes or options do not fit together, or a keyword has no gradient. A length out of range raises it
            only on the CPU or with RTC_ATTN_CHECK=1, and otherwise gives NaN for that sequence.
        SetupError, CompileError: on a GPU, the driver, CuPy or the compiler is missing, or a kernel cannot be built.

    Example:
        With equal scores, the first of three causal keys has the weights 1, 1/2 and 1/3.

        >>> import numpy as np
        >>> import rtc_attn
        >>> q = k = v = np.ones((1, 3, 1, 64), np.float16)
        >>> out, lse = rtc_attn.attention(q, k, v, causal=True, return_lse=True)
        >>> grads = rtc_attn.attention_backward(np.full_like(out, 6), q, k, v, out, lse, causal=True)
        >>> grads.dv[0, :, 0, 0].tolist()
        [11.0, 5.0, 2.0]
    """
    for name, value in others.items():
        if name not in (*_IGNORED, *_WITHOUT_GRADIENT):
            raise TypeError(f"attention_backward() got an unexpected keyword argument {name!r}")
        if name in _WITHOUT_GRADIENT and value is not None:
            raise ValueError(f"{name} was given; attention has no gradient with it")
    if (cu_seqlens_q is None) != (cu_seqlens_k is None):
        raise ValueError("only one of cu_seqlens_q and cu_seqlens_k was given; packed arrays need both")
    if dropout and seed is None:
        raise ValueError("dropout was given without seed; it needs that of the forward pass")
    arrays = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "d_out": d_out, "d_lse": d_lse}
    arrays |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "kv_starts": kv_starts}
    arrays |= {"seq_lens_q": seq_lens_q, "seq_lens_k": seq_lens_k, "seed": seed_beside(q, seed) if dropout else None}
    arrays |= {"alibi_slopes": alibi_slopes, "bias": bias, "mask": mask, "sinks": sinks}
    options = {"causal": causal, "scale": scale, "softcap": softcap, "window": hashable(window), "chunk": chunk}
    options |= {"dropout": dropout, "deterministic": is_deterministic(q, deterministic), "with_d_bias": with_d_bias}
    if isinstance(mask, ColumnMask):
        arrays |= {"mask": None, **mask._arrays_beside(q)}
        options["mask_is_causal"] = mask.causal
    if variant is not None:
        add_variant(variant, arrays, options)
        if _has_text_score(options):
            raise ValueError("variant has a score in C++; attention has a gradient only with a Python function")
    results = ATTENTION_BACKWARD(arrays, options)
    return AttentionGrads(*[results.get(name) for name in ATTENTION_BACKWARD.results])


def is_deterministic(q: Any, asked: Any) -> Any:
    if asked is not None or not is_torch_tensor(q):
        return False if asked is None else asked
    import torch

    return torch.are_deterministic_algorithms_enabled()


ATTENTION_BACKWARD = Operation(
    check_backward,
    launch_backward,
    reference_backward,
    check_backward_indices,
    name="attention_backward",
    backward_of="attention",
    results=tuple(f"d_{name}" for name in _INPUTS),
    **{kind: ATTENTION_DECLARATIONS[kind] for kind in ("index_lists", "float_lists", "bool_lists", "json_option")},
)


def _obstacle(arrays: Arrays, options: dict[str, Any], wanted: Collection[str]) -> str | None:
    dtypes = {name: getattr(arrays[name], "dtype", None) for name in "qk"} | {"out": options["out_dtype"]}
    found = [f"with an 8-bit {name}" for name, dtype in dtypes.items() if _has_8_bits(dtype)]
    found += [f"with {name}" for name in _WITHOUT_GRADIENT if arrays.get(name, options.get(name)) is not None]
    found += ["with a variant whose score is C++"] if _has_text_score(options) else []
    found += [f"with respect to {name}" for name in wanted if name not in _INPUTS]
    if options["return_lse"] == DENOMINATORS:
        found.append("across ranks")
    return found[0] if found else None


def _has_text_score(options: dict[str, Any]) -> bool:
    return "variant" in options and isinstance(options["variant"][0].score, str)


def _has_8_bits(dtype: object) -> bool:
    found = None if dtype is None else find_dtype(dtype)
    return found is not None and found.itemsize == 1


def _backward(call: Backward) -> Arrays:
    arrays, out = call.arrays, call.arrays["out"]
    options = {name: value for name, value in call.options.items() if name not in _IGNORED}
    options |= {
        "deterministic": is_deterministic(out, options.get("deterministic")),
        "with_d_bias": "bias" in call.wanted,
    }
    results = call.run(
        ATTENTION_BACKWARD, arrays | {"d_out": call.d_results["out"], "d_lse": call.d_results["lse"]}, options
    )
    return {name: results[f"d_{name}"] for name in call.wanted}


ATTENTION_GRADIENT = Gradient(_backward, _obstacle, results=("out", "lse"), asks_for="return_lse")
