"""Random calls of scaled_dot_product_attention, and their comparison with PyTorch's own in float64."""

import functools
import random

import pytest

from tests.support.backends import make_backend, needs_module
from tests.support.backward_cases import assert_gradient_close

PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def torch_on(place):
    """PyTorch, seeded, if it can use that device."""
    torch = needs_module("torch")
    if place == "cuda":
        make_backend("torch")
    torch.manual_seed(0)
    return torch


def leaves(place, *shapes, dtype="float16"):
    import torch

    return [torch.randn(shape).to(place, getattr(torch, dtype)).requires_grad_() for shape in shapes]


def random_call(seed, place, dtype):
    """The tensors and the other keywords. All head sizes come to the kernels for 64."""
    import torch

    draw = random.Random(seed)
    torch.manual_seed(seed)
    q_len, k_len = (draw.choice([1, 7, 40, 40, 150]) for _ in "qk")
    head_dim, v_dim = draw.choice([(64, 64), (64, 64), (60, 64), (57, 62)])
    leading = [*(draw.choice([1, 2, 3]) for _ in range(draw.choice([0, 0, 1, 1, 1, 2]))), 4][draw.random() < 0.15 :]
    is_grouped = bool(leading) and draw.random() < 0.4
    keywords = {"enable_gqa": is_grouped, "scale": draw.choice([None, None, 0.2, -0.1])}

    def broadcast(sizes, chance, least_rank):
        sizes = [1 if draw.random() < chance else size for size in sizes]
        return sizes[draw.randint(0, len(sizes) - least_rank) :] if draw.random() < chance else sizes

    def tensor(*shape):
        """Now and then with the tokens outermost."""
        x = torch.randn(shape).to(place, dtype)
        return x.movedim(-2, 0).contiguous().movedim(0, -2) if draw.random() < 0.5 else x

    q_axes, k_axes, v_axes = (broadcast(leading, 0.15, is_grouped) for _ in "qkv")
    if is_grouped:
        q_axes[-1], k_axes[-1] = 4, draw.choice([1, 2, 2])
        v_axes[-1] = draw.choice([k_axes[-1], k_axes[-1], 1, 4])
    tensors = [tensor(*q_axes, q_len, head_dim), tensor(*k_axes, k_len, head_dim), tensor(*v_axes, k_len, v_dim)]
    kind = draw.choice(["none", "causal", "causal", "bool", "float", "fp32"])
    keywords["is_causal"] = kind == "causal"
    if kind in ("bool", "float", "fp32"):
        scores = torch.broadcast_shapes(q_axes, [*k_axes[:-1], 1] if is_grouped else k_axes)
        shape = broadcast([*scores, q_len, k_len], 0.3, 2)
        visible = torch.rand(shape) < 0.7
        visible[..., 3::5, :] = False
        bias = torch.randn(shape).masked_fill(~visible, -torch.inf).to(torch.float32 if kind == "fp32" else dtype)
        tensors.append((visible if kind == "bool" else bias).to(place))
    return [x.requires_grad_(x.is_floating_point()) for x in tensors], keywords


def with_gradients(function, tensors):
    """The result, and the gradients of a loss that weighs its elements alike in every dtype."""
    import torch

    out = function(*tensors)
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    return [out.detach(), *torch.autograd.grad(out, [x for x in tensors if x.requires_grad], weights)]


def upstream(*tensors, **keywords):
    """PyTorch's plain operators, in the dtype of the tensors."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            return torch.nn.functional.scaled_dot_product_attention(*tensors, **keywords)
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)


def assert_matches(ours, tensors, theirs=upstream, **keywords):
    """The result and all gradients, against `theirs` in float64, with the error that `theirs` has in the same dtype."""
    import torch

    ours, theirs = (functools.partial(function, **keywords) for function in (ours, theirs))
    wide = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in tensors]
    results = with_gradients(ours, tensors), with_gradients(theirs, wide), with_gradients(theirs, tensors)
    for number, (got, exact, plain) in enumerate(zip(*results, strict=True)):
        assert (got.dtype, got.device) == (plain.dtype, plain.device)
        if got.dtype == torch.float64:
            torch.testing.assert_close(got, exact, rtol=0, atol=1e-11)
        else:
            assert_gradient_close(*(x.double().cpu().numpy() for x in (got, exact, plain)), f"result {number}")
