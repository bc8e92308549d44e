"""Quantised keys whose channels have large constant parts, as a bias of the key projection gives them.

With only a scale per token, those constants would use up the range of the stored type. So a sequence has an
offset per KV head, which is the mean of some of its first keys. A multiple of it may be subtracted from a key:

    real key = stored value * scale + multiple * offset

A key takes a multiple only if that makes it smaller. Its fp32 scale holds that choice: a positive scale means no
multiple, and the low 16 bits of a negative one are also the multiple, as a bf16. Attention therefore loads nothing more
per key. The offsets are bf16 [pages, 1, Hk, D], and a sequence's is that of its first page.

Only `PagedKVCache` stores keys this way. It makes the indices itself, so the kernels here do not check them.
"""

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import numpy as np

from rtc_attn.core.arguments import Arguments
from rtc_attn.core.dtypes import INDICES, Dtype
from rtc_attn.core.numerics import Array, find_scale, finite_amax, to_real
from rtc_attn.core.views import A, View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperKernel
from rtc_attn.jit.structs import I32, U32, Struct, Tensor, tensor
from rtc_attn.ops.convert import Scaling
from rtc_attn.ops.kv_cache.append import APPEND_KV, AppendKv, AppendParams, store_rows
from rtc_attn.ops.varlen import flattened, with_token_axis
from rtc_attn.runtime.operation import Operation

AVERAGED_KEYS = 64  # the last ones of a sequence's first append. Its very first key is often unlike the others
LARGEST_OFFSET = 2**30  # a larger value, or a NaN, counts as 0 in the mean
LEAST_GAIN = 2  # a multiple is subtracted only if that shrinks a key's largest magnitude by this factor

KERNEL_CONSTANTS = {"kLargestOffset": LARGEST_OFFSET, "kLeastGain": LEAST_GAIN}
FIND_OFFSETS_KERNEL = HelperKernel("kv_cache/find_offsets.cu")
APPEND_LESS_OFFSETS_KERNEL = HelperKernel("kv_cache/append_less_offsets.cu")


class ScalesAndOffsets(NamedTuple):
    """The `k_scale` of `paged_attention` for such keys."""

    k_scale: Any
    k_offsets: Any


def multiples_in(scales: Array) -> Array:
    """The multiple of the offset that each fp32 scale holds, or 0."""
    return np.where(scales < 0, (scales.view(np.uint32) << 16).view(np.float32), 0)


def _with_multiples(scales: Array, multiples: Array) -> Array:
    """Negative scales whose low 16 bits are the multiples. Each is first rounded up, so that no value saturates."""
    rounded_up = (scales.view(np.uint32) + 0xFFFF) & 0xFFFF0000
    return np.asarray(-(rounded_up | (multiples.view(np.uint32) >> 16)).view(np.float32))


@dataclass(frozen=True)
class FindOffsets(Generic[A]):
    k: A  # [rows, seq_len, Hk, D]
    spans: A  # [new sequences, 3]: where the keys to average begin and end among all tokens of k, and the first page
    offsets: A


class FindOffsetsParams(Struct):
    k: Tensor
    spans: Tensor
    offsets: Tensor
    sequences: U32
    seq_len: U32
    heads: U32
    width: I32


def _check_find(args: Arguments) -> FindOffsets[View]:
    k = with_token_axis(args.array("k", args.floats))
    return FindOffsets(k, args.array("spans", INDICES), args.array("k_offsets", [Dtype.bf16]))


def _launch_find(program: Program, problem: FindOffsets[View]) -> None:
    sequences, (_, seq_len, heads, width) = problem.spans.shape[0], problem.k.shape
    arrays = tensor(problem.k), tensor(problem.spans), tensor(problem.offsets)
    program.launch(FIND_OFFSETS_KERNEL, sequences * heads, FindOffsetsParams(*arrays, sequences, seq_len, heads, width))


def _reference_find(problem: FindOffsets[Array]) -> None:
    tokens = flattened(problem.k)
    for begin, end, page in problem.spans:
        keys = to_real(tokens[begin:end])
        problem.offsets[page, 0] = np.where(np.abs(keys) < LARGEST_OFFSET, keys, 0).mean(axis=0)


FIND_OFFSETS = Operation(_check_find, _launch_find, _reference_find, resizes=True, writes=("k_offsets",))


@dataclass(frozen=True)
class AppendLessOffsets(Generic[A]):
    append: AppendKv[A]
    offsets: A
    first_pages: A  # of each token's sequence


class AppendLessOffsetsParams(Struct):
    append: AppendParams
    offsets: Tensor
    first_pages: Tensor


def _check_append(args: Arguments, kv_format: object) -> AppendLessOffsets[View]:
    append = APPEND_KV.check(args, layout="NHD", kv_format=kv_format, dynamic_scales=True)
    return AppendLessOffsets(append, args.array("k_offsets", [Dtype.bf16]), args.array("first_pages", INDICES))


def _launch_append(program: Program, problem: AppendLessOffsets[View]) -> None:
    append = AppendParams.of(problem.append, Scaling.divide)
    params = AppendLessOffsetsParams(append, tensor(problem.offsets), tensor(problem.first_pages))
    program.launch(APPEND_LESS_OFFSETS_KERNEL, 2 * append.tokens * append.heads, params)


def _reference_append(problem: AppendLessOffsets[Array]) -> None:
    APPEND_KV.reference(problem.append)
    side, dtype = problem.append.sides[0], problem.append.sides[0].cache.dtype
    keys, offsets = to_real(side.source), to_real(problem.offsets[problem.first_pages, 0])
    with np.errstate(all="ignore"):
        best = (keys * offsets).sum(axis=2, keepdims=True) / (offsets**2).sum(axis=2, keepdims=True)
        multiples = best.astype(Dtype.bf16.numpy).astype(np.float32)
        residuals = keys - multiples * offsets
        tokens, heads, _ = np.nonzero(np.abs(residuals).max(2, keepdims=True) * LEAST_GAIN < finite_amax(keys, (2,)))
    scales = _with_multiples(find_scale(residuals[tokens, heads], dtype, (1,)), multiples[tokens, heads])
    place = (*np.divmod(problem.append.slots[tokens], side.cache.shape[1]), heads)
    assert isinstance(side.scale, np.ndarray)
    store_rows(side.cache, place, residuals[tokens, heads], scales)
    side.scale[..., :1][place] = scales


APPEND_LESS_OFFSETS = Operation(
    _check_append, _launch_append, _reference_append, resizes=True, writes=("k_cache", "v_cache", "k_scale", "v_scale")
)
