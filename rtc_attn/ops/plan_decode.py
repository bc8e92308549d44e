"""Scheduling a decode step once, for all its layers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic

import numpy as np

from rtc_attn.core.arguments import Arguments, check_dtype, check_flag, check_integer, check_shape
from rtc_attn.core.dtypes import FLOAT16S, INDICES, QUANTIZED, Dtype
from rtc_attn.core.formats import PACKED_V_DIM, find_format
from rtc_attn.core.limits import ceil_div, check_head_dim
from rtc_attn.core.numerics import Array
from rtc_attn.core.targets import TARGETS, Chip
from rtc_attn.core.views import A, View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperKernel
from rtc_attn.jit.structs import I32, Struct
from rtc_attn.ops.attention.batch import check_batch, check_lengths, live_sequences
from rtc_attn.ops.attention.decode import decode_partitioning
from rtc_attn.ops.attention.decode_config import DecodeShape, decode_spec
from rtc_attn.ops.attention.params import BatchParams, batch_params
from rtc_attn.ops.attention.plan import DecodePlan
from rtc_attn.ops.attention.problem import Batch
from rtc_attn.ops.attention.split_kv import Schedule, Shares, equal_cost_schedule
from rtc_attn.ops.mla.config import MAX_ROPE_DIM, MlaShape, mla_spec, packed_shape
from rtc_attn.ops.mla.schedule import mla_partitioning
from rtc_attn.runtime.host import Host
from rtc_attn.runtime.inputs import capture_id_of, hashable, lists_last
from rtc_attn.runtime.operation import Operation

_CPU_PLANS_FOR = Chip(TARGETS["sm_90a"], 132)  # an H100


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
    cuts = PLAN_DECODE(lists_last(given), options)["out"]
    if out is None:
        return DecodePlan(cuts, capture_id_of(cuts))
    if out._capture is not None and capture_id_of(cuts) is None:
        out._capture = None
    return out


@dataclass(frozen=True)
class PlanDecode(Generic[A]):
    batch: Batch[A]
    # By the number of sequences. A check that looked at it would tie a graph of torch.compile to one batch size.
    shares_for: Callable[[int], Shares]
    cuts: A  # [shares.room + 1, 2]

    @property
    def shares(self) -> Shares:
        return self.shares_for(self.batch.sequences)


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
        latent_spec = mla_spec(chip.target, _mla_shape(args, kv_dtype, head_dim, v_dim), q_len * gqa_ratio)
        columns = kv_heads * ceil_div(q_len * gqa_ratio, latent_spec.rows)
        shares = partial(mla_partitioning, chip, latent_spec, columns, rows=q_len * heads)
    else:
        dtype = _cache_dtype(args, kv_dtype)
        check_head_dim("head_dim", head_dim, dtype)
        check_head_dim("v_dim", v_dim, dtype)
        spec = decode_spec(chip.target, DecodeShape(Dtype.bf16, dtype, head_dim, v_dim, 1, gqa_ratio), q_len)
        shares = partial(decode_partitioning, chip, spec, kv_heads * spec.row_tiles(q_len))

    shape = (shares(1).room + 1, 2)
    cuts = args.optional("out", [Dtype.int32]) or args.result("out", Dtype.int32, shape)
    check_shape(cuts, shape, "and so was planned for other sizes")
    return PlanDecode(check_batch(args, count, "seq_lens", count, q_len, True, window, chunk), shares, cuts)


def _cache_dtype(args: Arguments, kv_dtype: object) -> Dtype:
    return check_dtype("kv_dtype", kv_dtype, (*(FLOAT16S if args.chip else args.floats), *QUANTIZED))


def _mla_shape(args: Arguments, kv_dtype: object, head_dim: int, v_dim: int) -> MlaShape:
    if packed := find_format(kv_dtype):
        if (head_dim, v_dim) != (packed.head_dim, PACKED_V_DIM):
            raise ValueError(
                f"head_dim and v_dim are {head_dim} and {v_dim}; {kv_dtype} needs {packed.head_dim} and {PACKED_V_DIM}"
            )
        return packed_shape(Dtype.bf16, packed)
    dtype = _cache_dtype(args, kv_dtype)
    check_head_dim("v_dim", v_dim, dtype)
    if head_dim - v_dim not in range(0, MAX_ROPE_DIM + 1, 8):
        raise ValueError(
            f"head_dim is {head_dim}; with mla it needs v_dim, {v_dim}, plus a multiple of 8 up to {MAX_ROPE_DIM}"
        )
    return MlaShape(Dtype.bf16, dtype, dtype, v_dim, head_dim - v_dim, v_dim)


def _check_indices(problem: PlanDecode[View], host: Host) -> None:
    check_lengths(host(problem.batch))


PLAN_DECODE_KERNEL = HelperKernel("attention/plan_decode.cu")


@dataclass(frozen=True)
class PlanParams(Struct):
    batch: BatchParams
    schedule: Schedule
    room: I32  # for parts; the cuts after the last part's repeat it
    tile_keys: I32


def _launch(program: Program, problem: PlanDecode[View]) -> None:
    shares = problem.shares
    schedule = equal_cost_schedule(shares, problem.cuts)
    plan = PlanParams(batch_params(problem.batch), schedule, shares.room, shares.tile_keys)
    program.launch(PLAN_DECODE_KERNEL, shares.room + 1, plan)


def _reference(problem: PlanDecode[Array]) -> None:
    """Cut the tiles of all sequences, laid end to end, into parts of equal cost."""
    shares = problem.shares
    tiles = [-(-len(sequence.keys) // shares.tile_keys) for sequence in live_sequences(problem.batch)]
    costs = np.array([*tiles, 0]) + shares.task_cost
    starts = np.cumsum([0, *costs[:-1]])
    total, parts = int(starts[-1]), shares.useful_parts(len(tiles), sum(tiles))
    spent = np.minimum(np.arange(len(problem.cuts)) * total // parts, total)
    tasks = np.searchsorted(starts, spent, side="right") - 1
    into = spent - starts[tasks]
    problem.cuts[:, 0], problem.cuts[:, 1] = tasks, into - into * shares.task_cost // costs[tasks]


PLAN_DECODE = Operation(
    name="plan_decode",
    check=_check,
    launch=_launch,
    reference=_reference,
    check_indices=_check_indices,
    output="out",
    index_lists=("seq_lens", "kv_starts"),
    results=("out",),
)
