"""Scheduling a decode step once, for all its layers."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from rtc_attn.core.arguments import Arguments, check_dtype, check_flag, check_integer, check_shape
from rtc_attn.core.dtypes import HALVES, INDICES, QUANTIZED, Dtype
from rtc_attn.core.targets import TARGETS
from rtc_attn.core.views import View
from rtc_attn.jit.program import Chip
from rtc_attn.jit.spec import HeadShape, check_head_dim, packed_shapes
from rtc_attn.launch import decode_schedule
from rtc_attn.ops.attention import decode
from rtc_attn.ops.attention.batch import check_batch
from rtc_attn.ops.attention.decode_config import ceil_div
from rtc_attn.ops.attention.problem import PlanDecode
from rtc_attn.ops.attention.split_kv import launch_plan
from rtc_attn.ops.mla.config import MAX_ROPE_DIM, MlaShape
from rtc_attn.ops.mla.schedule import mla_spec, shares_for
from rtc_attn.reference import sequences
from rtc_attn.runtime.host import Host
from rtc_attn.runtime.inputs import capture_beside, lists_last
from rtc_attn.runtime.operation import Operation, hashable

_CPU_PLANS_FOR = Chip(TARGETS["sm_90a"], 132)  # an H100


class DecodePlan:
    """How a decode step divides its keys over the GPU. Only `plan_decode` makes one."""

    def __init__(self, cuts: Any, capture: int | None = None) -> None:
        self._cuts = cuts
        self._capture = capture  # that made it. Until that graph has run, it holds junk for anyone else
        # A plan made from CPU lengths is no use to a kernel, and as a hint it may be dropped.
        self._device_cuts = None if isinstance(cuts, np.ndarray) or getattr(cuts, "is_cpu", False) else cuts

    def __repr__(self) -> str:
        return f"DecodePlan(parts={self._cuts.shape[0] - 1})"


def cuts_of(plan: object) -> Any:
    if not isinstance(plan, DecodePlan):
        raise TypeError(f"plan is a {type(plan).__name__}; it needs what plan_decode returns")
    if plan._capture is not None and plan._capture != capture_beside(plan._cuts):
        return None
    return plan._device_cuts


def plan_decode(
    seq_lens: Any,
    *,
    num_q_heads: int,
    num_kv_heads: int,
    head_dim: int,
    kv_dtype: Any,
    v_dim: int | None = None,
    q_len: int = 1,
    window: tuple[int | None, int | None] | None = None,
    chunk: int | None = None,
    kv_starts: Any = None,
    out: DecodePlan | None = None,
    mla: bool = False,
) -> DecodePlan:
    """Divide the keys of a batch evenly over the GPU, for the `plan` of `paged_attention` or `mla_attention`.

    Without a plan, each call does this itself. A plan for other lengths or shapes gives the same result, more slowly.

    Args:
        seq_lens, window, chunk, kv_starts: as `paged_attention` will get them.
        num_q_heads, num_kv_heads, head_dim, v_dim, q_len: the sizes of q and the caches.
        kv_dtype: the caches' dtype or `kv_format`; of an MLA pair, the latent part's.
        out: an earlier plan for the same sizes, to update in place, as a graph that captured it needs.
        mla: plan for `mla_attention`. `head_dim` is then the whole key's width, and `v_dim` is 512 by default.
    """
    if out is not None and not isinstance(out, DecodePlan):
        raise TypeError(f"out is a {type(out).__name__}; it needs what plan_decode returns")
    options = {
        "sizes": (num_q_heads, num_kv_heads, head_dim, (512 if mla else head_dim) if v_dim is None else v_dim, q_len),
        "is_mla": mla,
        "kv_dtype": kv_dtype,
        "window": hashable(window),
        "chunk": chunk,
    }
    given = {"seq_lens": seq_lens, "kv_starts": kv_starts, "out": out and out._cuts}
    cuts = _OPERATION(lists_last(given), options)["out"]
    if out is None:
        return DecodePlan(cuts, capture_beside(cuts))
    if out._capture is not None and capture_beside(cuts) is None:
        out._capture = None
    return out


def _check(
    args: Arguments, sizes: tuple[object, ...], is_mla: object, kv_dtype: object, window: object, chunk: object
) -> PlanDecode[View]:
    names = ("num_q_heads", "num_kv_heads", "head_dim", "v_dim", "q_len")
    heads, kv_heads, head_dim, v_dim, q_len = (check_integer(*named, 1) for named in zip(names, sizes, strict=True))
    if heads % kv_heads:
        raise ValueError(f"num_q_heads is {heads}; it needs a multiple of num_kv_heads, {kv_heads}")
    (count,) = args.array("seq_lens", INDICES, "[B]").shape
    chip, gqa_ratio = args.chip or _CPU_PLANS_FOR, heads // kv_heads

    if check_flag("mla", is_mla):
        latent_spec = mla_spec(chip, _mla_shape(args, kv_dtype, head_dim, v_dim), q_len * gqa_ratio)
        columns = kv_heads * ceil_div(q_len * gqa_ratio, latent_spec.rows)
        shares = partial(shares_for, chip, latent_spec, columns, rows=q_len * heads)
    else:
        dtype = _cache_dtype(args, kv_dtype)
        check_head_dim("head_dim", head_dim, dtype)
        check_head_dim("v_dim", v_dim, dtype)
        spec = decode.decode_spec(chip, HeadShape(Dtype.bf16, dtype, head_dim, v_dim, 1, gqa_ratio), q_len)
        shares = partial(decode_schedule.shares_for, chip, spec, kv_heads * decode.row_tiles(spec, q_len))

    shape = (shares(1).room + 1, 2)
    cuts = args.optional("out", [Dtype.int32]) or args.result("out", Dtype.int32, shape)
    check_shape(cuts, shape, "and so was planned for other sizes")
    return PlanDecode(check_batch(args, count, "seq_lens", count, q_len, True, window, chunk), shares, cuts)


def _cache_dtype(args: Arguments, kv_dtype: object) -> Dtype:
    return check_dtype("kv_dtype", kv_dtype, (*(HALVES if args.chip else args.floats), *QUANTIZED))


def _mla_shape(args: Arguments, kv_dtype: object, head_dim: int, v_dim: int) -> MlaShape:
    if isinstance(kv_dtype, str) and (packed := packed_shapes(Dtype.bf16).get(kv_dtype)):
        sizes = (packed[0].latent_dim + packed[0].rope_dim, packed[0].v_dim)
        if (head_dim, v_dim) != sizes:
            raise ValueError(
                f"head_dim and v_dim are {head_dim} and {v_dim}; {kv_dtype} needs {sizes[0]} and {sizes[1]}"
            )
        return packed[0]
    dtype = _cache_dtype(args, kv_dtype)
    check_head_dim("v_dim", v_dim, dtype)
    if head_dim - v_dim not in range(0, MAX_ROPE_DIM + 1, 8):
        raise ValueError(
            f"head_dim is {head_dim}; with mla it needs v_dim, {v_dim}, plus a multiple of 8 up to {MAX_ROPE_DIM}"
        )
    return MlaShape(Dtype.bf16, dtype, dtype, v_dim, head_dim - v_dim, v_dim)


def _check_indices(problem: PlanDecode[View], host: Host) -> None:
    sequences.check_lengths(host(problem.batch))


_OPERATION = Operation(_check, launch_plan, sequences.plan_decode, _check_indices)
