"""Scheduling a decode step once, for all its layers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic

import numpy as np

from rtc_attn.core.arguments import Arguments, check_dtype, check_flag, check_integer, check_shape
from rtc_attn.core.dtypes import FLOAT16S, INDICES, QUANTIZED, QUANTIZED_PAGES, Dtype
from rtc_attn.core.formats import PACKED_V_DIM, find_format
from rtc_attn.core.limits import ceil_div, check_head_dim
from rtc_attn.core.numerics import Array
from rtc_attn.core.targets import TARGETS, Chip
from rtc_attn.core.views import A, View
from rtc_attn.jit.program import Program
from rtc_attn.jit.spec import HelperKernel
from rtc_attn.jit.structs import I32, Struct
from rtc_attn.ops.attention.batch import check_batch, check_lengths, live_sequences
from rtc_attn.ops.attention.decode import DecodeShape, decode_partitioning, decode_spec
from rtc_attn.ops.attention.params import BatchParams
from rtc_attn.ops.attention.plan import DecodePlan
from rtc_attn.ops.attention.problem import Batch
from rtc_attn.ops.attention.split_kv import Partitioning, Schedule
from rtc_attn.ops.mla.config import MAX_ROPE_DIM, MlaShape, mla_spec, packed_shape
from rtc_attn.ops.mla.launch import mla_partitioning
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
    """Compute the split-KV schedule of a decode step once, for all layers.

    The schedule divides the batch's keys evenly among the GPU's SMs. Without a plan, each attention call computes its
    own. A plan for other lengths or sizes changes the result only by rounding, but may be slower. A plan that was made
    only from lists or CPU arrays is ignored.

    Notation:
        B: sequences in the batch.

    Args:
        seq_lens: integers [B]. The keys of each sequence, as the attention calls will get them.
        num_q_heads, num_kv_heads: the numbers of query heads and KV heads.
        head_dim, v_dim: the head size of q and k, and of v. `v_dim` defaults to `head_dim`.
        kv_dtype: the cache's dtype or its `kv_format`. For an MLA pair, that of the latent part.
        q_len: the query tokens per sequence.
        window, chunk, kv_starts: as the attention calls will get them; see `help(rtc_attn.paged_attention)`.
        out: an earlier plan for the same sizes, to update in place. A CUDA graph that captured a plan needs this.
        mla: plan for `mla_attention`. `head_dim` is then the width of a whole key, and `v_dim` defaults to 512.

    Returns:
        A `DecodePlan`, for the `plan` of `paged_attention`, `mla_attention` or `block_attention`. It is `out`, if
        given.

    Raises:
        TypeError: an argument has the wrong type or dtype, such as an `out` that is not a `DecodePlan`.
        ValueError: a size is not supported, or `num_q_heads` is not a multiple of `num_kv_heads`.
        SetupError, CompileError: on a GPU, the driver, CuPy or the compiler is missing, or a kernel cannot be built.

    Example:
        >>> import numpy as np
        >>> import rtc_attn
        >>> q, cache = np.ones((2, 8, 64), np.float16), np.ones((4, 16, 2, 64), np.float16)
        >>> block_table, seq_lens = np.array([[0, 1], [2, 3]]), np.array([20, 9])
        >>> plan = rtc_attn.plan_decode(seq_lens, num_q_heads=8, num_kv_heads=2, head_dim=64, kv_dtype="fp16")
        >>> rtc_attn.paged_attention(q, cache, cache, block_table, seq_lens, plan=plan).shape  # in each layer
        (2, 8, 64)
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
    given = {"seq_lens": seq_lens, "kv_starts": kv_starts, "out": out and out._boundaries}
    boundaries = PLAN_DECODE(lists_last(given), options)["out"]
    if out is None:
        return DecodePlan(boundaries, capture_id_of(boundaries))
    if out._capture is not None and capture_id_of(boundaries) is None:
        out._capture = None
    return out


@dataclass(frozen=True)
class PlanDecode(Generic[A]):
    batch: Batch[A]
    # A function of the number of sequences. If the check read that, a graph of torch.compile would serve only one.
    partitioning_for: Callable[[int], Partitioning]
    boundaries: A  # [max_partitions + 1, 2]: the slice and the tile at which each partition starts

    @property
    def partitioning(self) -> Partitioning:
        return self.partitioning_for(self.batch.sequences)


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
        head_tiles = kv_heads * ceil_div(q_len * gqa_ratio, latent_spec.rows)
        partitioning = partial(mla_partitioning, chip, latent_spec, head_tiles, rows=q_len * heads)
    else:
        dtype = _cache_dtype(args, kv_dtype, QUANTIZED_PAGES)
        check_head_dim("head_dim", head_dim, dtype)
        check_head_dim("v_dim", v_dim, dtype)
        spec = decode_spec(chip.target, DecodeShape(Dtype.bf16, dtype, head_dim, v_dim, 1, gqa_ratio), q_len)
        partitioning = partial(decode_partitioning, chip, spec, kv_heads * spec.kv_head_tiles(q_len))

    shape = (partitioning(1).max_partitions + 1, 2)
    boundaries = args.optional("out", [Dtype.int32]) or args.result("out", Dtype.int32, shape)
    check_shape(boundaries, shape, "and so was planned for other sizes")
    return PlanDecode(check_batch(args, count, "seq_lens", count, q_len, True, window, chunk), partitioning, boundaries)


def _cache_dtype(args: Arguments, kv_dtype: object, quantized: tuple[Dtype, ...]) -> Dtype:
    return check_dtype("kv_dtype", kv_dtype, (*(FLOAT16S if args.chip else args.floats), *quantized))


def _mla_shape(args: Arguments, kv_dtype: object, head_dim: int, v_dim: int) -> MlaShape:
    if packed := find_format(kv_dtype):
        if (head_dim, v_dim) != (packed.head_dim, PACKED_V_DIM):
            raise ValueError(
                f"head_dim and v_dim are {head_dim} and {v_dim}; {kv_dtype} needs {packed.head_dim} and {PACKED_V_DIM}"
            )
        return packed_shape(Dtype.bf16, packed)
    dtype = _cache_dtype(args, kv_dtype, QUANTIZED)
    check_head_dim("v_dim", v_dim, dtype)
    if head_dim - v_dim not in range(0, MAX_ROPE_DIM + 1, 8):
        raise ValueError(
            f"head_dim is {head_dim}; with mla it needs v_dim, {v_dim}, plus a multiple of 8 up to {MAX_ROPE_DIM}"
        )
    return MlaShape(Dtype.bf16, dtype, dtype, v_dim, head_dim - v_dim, v_dim)


def _check_indices(problem: PlanDecode[View], host: Host) -> None:
    check_lengths(host(problem.batch))


PLAN_DECODE_KERNEL = HelperKernel("attention/plan_decode.cu")


class PlanParams(Struct):
    batch: BatchParams
    schedule: Schedule
    max_partitions: I32  # the boundaries after the last partition's repeat it
    tile_keys: I32


def _launch(program: Program, problem: PlanDecode[View]) -> None:
    p = problem.partitioning
    schedule = Schedule(problem.boundaries.address, p.num_partitions, 0, p.slice_cost, p.split_cost)
    plan = PlanParams(BatchParams.of(problem.batch), schedule, p.max_partitions, p.tile_keys)
    program.launch(PLAN_DECODE_KERNEL, p.max_partitions + 1, plan)


def _reference(problem: PlanDecode[Array]) -> None:
    """Concatenate the KV tiles of all sequences, and divide them into partitions of equal cost."""
    partitioning = problem.partitioning
    tiles = [ceil_div(len(sequence.keys), partitioning.tile_keys) for sequence in live_sequences(problem.batch)]
    costs = np.array([*tiles, 0]) + partitioning.slice_cost
    starts = np.cumsum([0, *costs[:-1]])
    total, num_partitions = int(starts[-1]), partitioning.useful_partitions(len(tiles), sum(tiles))
    spent = np.minimum(np.arange(len(problem.boundaries)) * total // num_partitions, total)
    slices = np.searchsorted(starts, spent, side="right") - 1
    into = spent - starts[slices]
    problem.boundaries[:, 0] = slices
    problem.boundaries[:, 1] = into - into * partitioning.slice_cost // costs[slices]


PLAN_DECODE = Operation(
    _check,
    _launch,
    _reference,
    _check_indices,
    resizes=True,
    name="plan_decode",
    output="out",
    index_lists=("seq_lens", "kv_starts"),
    results=("out",),
)
