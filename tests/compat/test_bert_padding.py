"""FlashAttention-2's helpers for padded batches."""

import numpy as np
import pytest

from rtc_attn.compat.flash_attn_2 import bert_padding

torch = pytest.importorskip("torch")

MASK = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 0, 1]])


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64], ids=str)
def test_there_and_back_with_gradients(dtype):
    x, weights = torch.randn(3, 4, 2, 5, requires_grad=True), torch.randn(3, 4, 2, 5)
    tokens, indices, cu_seqlens, longest, seqused = bert_padding.unpad_input(x, MASK.to(dtype))
    assert tokens.equal(x[MASK.bool()])
    assert (indices.tolist(), cu_seqlens.tolist(), seqused.tolist()) == ([0, 1, 9, 11], [0, 2, 2, 4], [2, 0, 2])
    assert (longest, type(longest), cu_seqlens.dtype, seqused.dtype) == (2, int, torch.int32, torch.int32)
    padded = bert_padding.pad_input(tokens, indices, 3, 4)
    assert padded.equal(x * MASK[..., None, None])
    assert torch.autograd.grad(padded, x, weights)[0].equal(weights * MASK[..., None, None])


def test_unused_tokens_are_kept_and_not_counted():
    unused = torch.tensor([[0, 0, 1, 0], [1, 0, 0, 0], [0, 0, 0, 0]])
    _, indices, cu_seqlens, longest, seqused = bert_padding.unpad_input(torch.ones(3, 4), MASK, unused)
    assert (indices.tolist(), cu_seqlens.tolist()) == ([0, 1, 2, 4, 9, 11], [0, 3, 4, 6])
    assert (longest, seqused.tolist()) == (3, [2, 0, 2])


def test_several_sequences_in_a_row():
    x, lengths = torch.arange(12).view(3, 4), torch.tensor([[1, 3, 0, 0], [0, 0, 0, 0], [2, 0, 0, 0]])
    tokens, indices, cu_seqlens, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert tokens.tolist() == indices.tolist() == [0, 1, 2, 3, 8, 9]
    assert (cu_seqlens.tolist(), cu_seqlens.dtype, longest) == ([0, 1, 4, 6], torch.int32, 3)


def test_the_gradients_of_a_residual_add_up():
    x = torch.ones(3, 1, requires_grad=True)
    rows, residual = bert_padding.index_first_axis_residual(x, torch.tensor([2]))
    (2 * rows.sum() + residual.sum()).backward()
    assert x.grad.tolist() == [[1], [1], [3]]


def test_errors():
    with pytest.raises(TypeError, match="hidden_states is a ndarray; it needs a PyTorch tensor"):
        bert_padding.unpad_input(np.ones((3, 4)), MASK)
    with pytest.raises(ValueError, match=r"attention_mask has the shape \[3, 4\]; .* has \[3, 5, 2\]"):
        bert_padding.unpad_input(torch.ones(3, 5, 2), MASK)
