"""From a padded batch of PyTorch tensors to concatenated sequences, and back. All of it is differentiable.

Example:
    >>> import torch
    >>> from rtc_attn.compat.flash_attn_2.bert_padding import pad_input, unpad_input
    >>> tokens, indices, *_ = unpad_input(torch.tensor([[1, 2], [3, 4]]), torch.tensor([[1, 1], [0, 1]]))
    >>> pad_input(tokens, indices, 2, 2).tolist()
    [[1, 2], [0, 4]]
"""

from typing import Any

from rtc_attn.runtime.arrays import is_torch_tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def unpad_input(hidden_states: Any, attention_mask: Any, unused_mask: Any = None) -> tuple[Any, Any, Any, int, Any]:
    """Drop a batch's padding, and describe the rest as the varlen calls need it. It synchronises with the GPU.

    Notation:
        B: sequences in the batch.
        S: tokens per sequence, with the padding.
        T: tokens that are kept.

    Args:
        hidden_states: [B, S, ...].
        attention_mask: bool or integers [B, S], where 0 marks padding.
        unused_mask: the same shape. It marks tokens that are kept too, but that `seqused` does not count.

    Returns:
        (tokens [T, ...], their indices [T] among the B * S, int32 cu_seqlens [B + 1], the longest length, int32
        seqused [B]).

    Raises:
        TypeError: an argument is not a PyTorch tensor.
        ValueError: a mask is not [B, S].

    Example:
        >>> import torch
        >>> from rtc_attn.compat.flash_attn_2.bert_padding import unpad_input
        >>> x, mask = torch.ones(2, 3, 64), torch.tensor([[1, 1, 0], [1, 0, 0]])
        >>> tokens, indices, cu_seqlens, longest, _ = unpad_input(x, mask)
        >>> indices.tolist(), cu_seqlens.tolist(), longest
        ([0, 1, 3], [0, 2, 3], 2)
    """
    used = kept = _check_mask("attention_mask", attention_mask, hidden_states) != 0
    if unused_mask is not None:
        kept = used | (_check_mask("unused_mask", unused_mask, hidden_states) != 0)
    return *_unpadded(hidden_states, kept, kept.sum(1)), used.sum(1).int()


def unpad_input_for_concatenated_sequences(
    hidden_states: Any, attention_mask_in_length: Any
) -> tuple[Any, Any, Any, int]:
    """`unpad_input` for a batch whose rows each hold several sequences, and then padding.

    Notation:
        B: rows in the batch.
        S: tokens per row.

    Args:
        hidden_states: [B, S, ...].
        attention_mask_in_length: integers [B, S]. The lengths of each row's sequences, and then zeros.

    Returns:
        The first four results of `unpad_input`.

    Raises:
        TypeError: an argument is not a PyTorch tensor.
        ValueError: the lengths are not [B, S].

    Example:
        >>> import torch
        >>> from rtc_attn.compat.flash_attn_2.bert_padding import unpad_input_for_concatenated_sequences
        >>> x, lengths = torch.ones(2, 4, 64), torch.tensor([[1, 2, 0, 0], [2, 0, 0, 0]])
        >>> tokens, indices, cu_seqlens, longest = unpad_input_for_concatenated_sequences(x, lengths)
        >>> indices.tolist(), cu_seqlens.tolist(), longest
        ([0, 1, 2, 4, 5], [0, 1, 3, 5], 2)
    """
    lengths = _check_mask("attention_mask_in_length", attention_mask_in_length, hidden_states)
    kept = lengths.new_ones(lengths.shape[1]).cumsum(0) <= lengths.sum(1, keepdim=True)
    return _unpadded(hidden_states, kept, lengths[lengths != 0])


def pad_input(hidden_states: Any, indices: Any, batch: int, seqlen: int) -> Any:
    """Undo `unpad_input`, with zeros for the padding.

    Notation:
        T: tokens of all sequences together.

    Args:
        hidden_states, indices: [T, ...], and the [T] that `unpad_input` returned.
        batch, seqlen: the first two sizes of the result.

    Returns:
        [batch, seqlen, ...].

    Raises:
        TypeError: `hidden_states` or `indices` is not a PyTorch tensor.

    Example:
        >>> import torch
        >>> from rtc_attn.compat.flash_attn_2.bert_padding import pad_input
        >>> pad_input(torch.tensor([7, 8, 9]), torch.tensor([0, 1, 3]), 2, 3).tolist()
        [[7, 8, 0], [9, 0, 0]]
    """
    _check_tensors(hidden_states=hidden_states)
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def index_first_axis(input: Any, indices: Any) -> Any:
    """Gather rows.

    Args:
        input, indices: a tensor, and the numbers of some of its rows.

    Returns:
        input[indices].

    Raises:
        TypeError: an argument is not a PyTorch tensor.

    Example:
        >>> import torch
        >>> from rtc_attn.compat.flash_attn_2.bert_padding import index_first_axis
        >>> index_first_axis(torch.tensor([[7], [8], [9]]), torch.tensor([2, 0])).tolist()
        [[9], [7]]
    """
    _check_tensors(input=input, indices=indices)
    return input.index_select(0, indices)


def index_first_axis_residual(input: Any, indices: Any) -> tuple[Any, Any]:
    """`index_first_axis`, for an input that a residual connection uses too.

    Returns:
        (input[indices], input).

    Raises:
        TypeError: an argument is not a PyTorch tensor.

    Example:
        >>> import torch
        >>> from rtc_attn.compat.flash_attn_2.bert_padding import index_first_axis_residual
        >>> [x.tolist() for x in index_first_axis_residual(torch.tensor([[7], [8]]), torch.tensor([1]))]
        [[[8]], [[7], [8]]]
    """
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Any, indices: Any, first_axis_dim: int) -> Any:
    """Scatter rows.

    Args:
        values, indices: the rows, and where each one goes.
        first_axis_dim: the number of rows in the result.

    Returns:
        A tensor with `values` at `indices`, and zeros elsewhere.

    Raises:
        TypeError: `values` or `indices` is not a PyTorch tensor.

    Example:
        >>> import torch
        >>> from rtc_attn.compat.flash_attn_2.bert_padding import index_put_first_axis
        >>> index_put_first_axis(torch.tensor([[7], [8]]), torch.tensor([2, 0]), 3).tolist()
        [[8], [0], [7]]
    """
    _check_tensors(values=values, indices=indices)
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def _unpadded(hidden_states: Any, kept: Any, lengths: Any) -> tuple[Any, Any, Any, int]:
    import torch

    indices, cu_seqlens = kept.flatten().nonzero()[:, 0], torch.cat([lengths.new_zeros(1), lengths]).cumsum(0).int()
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, cu_seqlens, lengths.max().item()


def _check_tensors(**arguments: Any) -> None:
    for name, value in arguments.items():
        if not is_torch_tensor(value):
            raise TypeError(f"{name} is a {type(value).__name__}; it needs a PyTorch tensor")


def _check_mask(name: str, mask: Any, hidden_states: Any) -> Any:
    _check_tensors(hidden_states=hidden_states, **{name: mask})
    if mask.ndim != 2 or mask.shape != hidden_states.shape[:2]:
        raise ValueError(
            f"{name} has the shape {list(mask.shape)}; it needs the first two sizes of hidden_states, which has "
            f"{list(hidden_states.shape)}"
        )
    return mask
