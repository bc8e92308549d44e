"""Random calls of FlashAttention-2's functions without a cache, and what they mean in PyTorch's plain operators."""

import itertools

import numpy as np

from rtc_attn.compat import flash_attn_2
from tests.support.arrays import random
from tests.support.backends import needs_module
from tests.support.flash_cases import HEAD_DIM, HEADS, KV_HEADS
from tests.support.gradient_oracle import kept_weights, visible_keys
from tests.support.oracle import BF16, assert_as_good_as_plain, assert_lse_close

FORMS = list(itertools.product(("", "varlen_"), ("", "kvpacked_", "qkvpacked_")))


class RandomCall:
    """Seeds take the six functions in turn. `arrays` are the arguments that have gradients, and `rest` the others."""

    def __init__(self, seed, dropout=0.0):
        rng, (self.is_varlen, packing) = np.random.default_rng(seed), FORMS[seed % len(FORMS)]
        self.function = getattr(flash_attn_2, f"flash_attn_{self.is_varlen}{packing}func")
        self.dropout, is_square = dropout, packing == "qkvpacked_"
        self.scale, self.causal = rng.choice([None, 0.2]), bool(rng.integers(2))
        self.window = tuple(rng.choice([-1, -1, 5, 17], 2).tolist())
        slopes = rng.uniform(0, 0.3, (3, HEADS)).astype(np.float32)
        self.softcap, self.slopes = [(0.0, None), (1.5, None), (0.0, slopes), (0.0, slopes[0])][rng.integers(4)]

        lengths = rng.integers(20, 50, (2, 1)).repeat(3, 1)
        if self.is_varlen:
            lengths[:, 1:] = rng.choice([0, 1, 7, 30], (2, 2))
        self.starts = [np.cumsum([0, *lengths[side]], dtype=np.int32) for side in (0, 0 if is_square else 1)]
        q_rows, k_rows = ((x[-1],) if self.is_varlen else (3, x[1]) for x in self.starts)
        shapes = {
            "": [(*q_rows, HEADS), (*k_rows, KV_HEADS), (*k_rows, KV_HEADS)],
            "kvpacked_": [(*q_rows, HEADS), (*k_rows, 2, KV_HEADS)],
            "qkvpacked_": [(*q_rows, 3, HEADS)],
        }[packing]
        self.arrays = [random(rng, *shape, HEAD_DIM, dtype=BF16) for shape in shapes]
        self.d_out = random(rng, *q_rows, HEADS, HEAD_DIM, dtype=BF16)

        sides = self.starts[: 1 if is_square else 2] if self.is_varlen else []
        self.rest = [*sides, *(int(np.diff(x).max()) for x in sides), dropout, self.scale, self.causal, self.window]
        self.rest += [self.softcap, self.slopes, bool(rng.integers(2))]

    def expected(self, dtype, seed):
        """(out, lse, gradients) from operators in `dtype`, as float64 arrays."""
        torch = needs_module("torch")
        *leaves, d_out = (torch.from_numpy(x.astype(np.float64)).to(dtype) for x in (*self.arrays, self.d_out))
        parts = [x.requires_grad_().unbind(-3) if x.ndim > d_out.ndim else [x.requires_grad_()] for x in leaves]
        q, k, v = (
            x.flatten(0, -3).tensor_split(starts[1:-1].tolist())
            for x, starts in zip(itertools.chain(*parts), (*self.starts, self.starts[1]), strict=True)
        )
        outs, lses = zip(*(self._sequence(torch, b, q[b], k[b], v[b], seed) for b in range(3)), strict=True)
        out, lse = torch.cat(outs).view(d_out.shape), torch.cat(lses, 1) if self.is_varlen else torch.stack(lses)
        results = out, lse, *torch.autograd.grad(out, leaves, d_out)
        return [x.detach().double().numpy() for x in results]

    def _sequence(self, torch, b, q, k, v, seed):
        k, v = (x.repeat_interleave(HEADS // x.shape[1], 1) for x in (k, v))
        scores = torch.einsum("ihd,jhd->hij", q, k) * (self.scale or HEAD_DIM**-0.5)
        if self.softcap:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        if self.slopes is not None:
            distance = np.abs(np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k)))
            scores = scores - torch.tensor(np.broadcast_to(self.slopes, (3, HEADS))[b, :, None, None] * distance)
        visible = torch.from_numpy(visible_keys(len(q), len(k), self.causal, self.window))
        scores = scores.double().masked_fill(~visible, -1e300)
        weights = scores.softmax(-1) * visible
        if self.dropout:
            kept = np.stack([kept_weights(seed, b, head, len(q), len(k), self.dropout) for head in range(HEADS)])
            weights = weights * torch.from_numpy(kept) / (1 - self.dropout)
        lse = scores.logsumexp(-1).masked_fill(~visible.any(1), torch.inf)
        return torch.einsum("hij,jhd->ihd", weights.to(q.dtype), v), lse

    def check(self, out, lse=None, gradients=(), seed=None):
        """With at most twice the error of the same operators in bf16."""
        torch = needs_module("torch")
        exact, plain = (self.expected(dtype, seed) for dtype in (torch.float64, torch.bfloat16))
        assert out.dtype == BF16
        assert_as_good_as_plain(out, exact[0], plain[0])
        if lse is not None:
            assert_lse_close(lse, exact[1])
        for got, wanted, rounded in zip(gradients, exact[2:], plain[2:], strict=bool(gradients)):
            assert (got.shape, got.dtype) == (wanted.shape, BF16)
            assert np.linalg.norm(got.astype(np.float64) - wanted) <= 2 * np.linalg.norm(rounded - wanted)
