"""The conventions of Paddle's FlashMask, on one device and across several."""

import math
from dataclasses import dataclass, replace
from typing import Any, Generic

from rtc_attn.compat.flash_attn.forward import heads_first_lse, launch_forward, reference_forward
from rtc_attn.compat.gradients import with_gradient
from rtc_attn.compat.paddle_tensors import PaddleTensor, wrap_tensors
from rtc_attn.compat.scalars import integer, scalars, window_sides
from rtc_attn.core.arguments import Arguments, check_number, check_shape
from rtc_attn.core.dtypes import FLOAT16S, INDICES
from rtc_attn.core.limits import MAX_LENGTH
from rtc_attn.core.numerics import Array
from rtc_attn.core.views import A, View
from rtc_attn.errors import listed
from rtc_attn.jit.program import Program
from rtc_attn.ops.attention.checks import check_attention
from rtc_attn.ops.attention.column_mask import BLOCKS, RANGES, ColumnMask
from rtc_attn.ops.attention.problem import Attention
from rtc_attn.ops.convert import fill
from rtc_attn.runtime.arrays import view_of
from rtc_attn.runtime.inputs import array_info
from rtc_attn.runtime.operation import Operation

ROWS = "startend_row_indices"
_OUR_NAMES = {ROWS: RANGES, "block_mask": BLOCKS}

Window = tuple[int, int]


@dataclass(frozen=True)
class FlashMask(Generic[A]):
    attention: Attention[A]
    fills: tuple[tuple[A, float], ...]  # the results of the last queries, whose window lies past the last key


def run_flashmask(arrays: dict[str, Any], rank: object, nranks: object, group: Any, **options: Any) -> tuple[Any, Any]:
    """(out, lse). `arrays` holds q, k and v under the caller's names for them, then the ranges and the block mask."""
    options = {"return_lse": True, **options, "names": tuple(arrays)[:3], "shards": _count_shards(rank, nranks, group)}
    if options["shards"] > 1:
        return _across_ranks(arrays, group, options)
    results = _OPERATION(wrap_tensors(arrays), scalars(options))
    return results["out"], results.get("lse")


def _across_ranks(arrays: dict[str, Any], group: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    import torch

    from rtc_attn.integrations.distributed import rotated_attention
    from rtc_attn.integrations.distributed.arguments import check_tensor
    from rtc_attn.integrations.distributed.ranks import Ranks

    with Ranks(group).sharing_errors():
        given = wrap_tensors(arrays)
        tensors = given | {
            n: torch.from_dlpack(x.tensor.detach()) for n, x in given.items() if isinstance(x, PaddleTensor)
        }
        qkv = [check_tensor(name, tensors[name]) for name in options["names"]]
        problem = _check(_arguments(tensors), **scalars(options))
    mask = ColumnMask(tensors[ROWS], options["causal"], tensors["block_mask"])

    def attend(q: Any, k: Any, v: Any) -> tuple[Any, Any]:
        out, lse = rotated_attention(q, k, v, mask, scale=problem.attention.scale, group=group)
        return out, (lse if k.numel() else torch.full_like(lse, math.inf)).swapaxes(1, 2)

    if not all(isinstance(given[name], PaddleTensor) for name in options["names"]):
        return attend(*qkv)
    from rtc_attn.compat.paddle_autograd import through_torch

    out, lse = through_torch(attend, [arrays[name] for name in options["names"]])
    return out, lse


def check_band(window_size: object, causal: bool) -> Window:
    """A negative side is not open: it moves the window's edge past the query."""
    window_size = window_sides(window_size)
    sides = window_size if isinstance(window_size, tuple) else (window_size, window_size)
    if len(sides) != 2:
        raise TypeError(f"window_size is {window_size!r}; it needs an integer or a pair (left, right)")
    left, right = (min(integer("a side of window_size", side, -MAX_LENGTH), MAX_LENGTH) for side in sides)
    return left, 0 if causal else right


def _shift_window(window: Window, length: int) -> tuple[Window, int, int]:
    """The same band with no negative side, and how many of the first queries and keys it is for.

    A window counts from the bottom right, so leaving out the last keys moves it left, and the last queries right.
    """
    left, right = window
    if left + right < 0 or min(window) <= -length:
        return (0, 0), 0, length
    queries, keys = length + min(left, 0), length + min(right, 0)
    return (max(left, 0) + min(right, 0), max(right, 0) + min(left, 0)), queries, keys


def _count_shards(rank: object, nranks: object, group: Any) -> int:
    """A rank or a count that is None is the group's, or with no group that of a single device."""
    if group is not None and not all(callable(getattr(group, name, None)) for name in ("rank", "size")):
        raise TypeError(f"group is a {type(group).__name__}; it needs a process group of torch.distributed")
    own, count = (0, 1) if group is None else (group.rank(), group.size())
    own = own if rank is None else integer("rank", rank, 0)
    count = count if nranks is None else integer("nranks", nranks, 1)
    if count > 1 or group is not None:
        from rtc_attn.integrations.distributed import check_ranks

        check_ranks(own, count, group)  # which tells the other ranks of an error
    elif own >= count:
        raise ValueError(f"rank is {own}; it needs to be below nranks, which is {count}")
    return count


def _arguments(arrays: dict[str, Any]) -> Arguments:
    library, device = array_info(*next(iter(arrays.items())))[:2]
    gpu = library.gpu(device)
    views = {name: view_of(name, array_info(name, array)) for name, array in arrays.items() if array is not None}
    return Arguments({**views}, gpu.chip if gpu else None)


def _check(
    args: Arguments,
    *,
    names: tuple[str, str, str],
    softmax_scale: object,
    causal: bool,
    any_form: bool,
    window: Window | None = None,
    return_lse: bool,
    shards: int,
) -> FlashMask[View]:
    """With several shards, this checks the attention over all of them, before any is sent."""
    q = args.array(names[0], FLOAT16S if args.chip else args.floats, "[B, Sq, Hq, D]")
    k, v = (args.array(name, [q.dtype], "[B, Sk, Hk, D]") for name in names[1:])
    check_shape(v, (*k.shape[:3], v.shape[3]), f"to match {k.name}")
    if rows := args.optional(ROWS, INDICES, "[B, Hm, Sk, W]"):
        if window:
            raise ValueError(f"window_size was given with {ROWS}; it needs to be the only mask")
        _check_rows(rows, k, shards, causal, any_form)
    elif "block_mask" in args.given:
        raise ValueError(f"block_mask was given without {ROWS}; it needs that too")
    elif shards > 1:
        raise ValueError(f"nranks is {shards}, which needs {ROWS} with a column for each key of every rank")
    elif window and q.shape[1] != k.shape[1]:
        raise ValueError(f"{q.name} has {q.shape[1]} tokens and {k.name} {k.shape[1]}; window_size needs as many")

    queries, keys = q.shape[1], k.shape[1] * shards  # the views of one shard stand in for all
    if window:
        window, queries, keys = _shift_window(window, keys)
    out, out_rest = args.result("out", q.dtype, (*q.shape[:3], v.shape[3])).split(1, queries)
    args.rename(_OUR_NAMES)
    args.given |= {"q": q.sliced(1, 0, queries), "k": k.sliced(1, 0, keys), "v": v.sliced(1, 0, keys), "out": out}
    problem = check_attention(
        args,
        scale=None if softmax_scale is None else check_number("softmax_scale", softmax_scale),
        causal=causal,
        window=window,
        mask_is_causal=causal and rows is not None,
    )
    if not return_lse:
        return FlashMask(problem, ((out_rest, 0.0),))
    lse, lse_rest = heads_first_lse(args, q).split(1, queries)
    return FlashMask(replace(problem, lse=lse), ((out_rest, 0.0), (lse_rest, -math.inf)))


def _check_rows(rows: View, k: View, shards: int, causal: bool, any_form: bool) -> None:
    (sequences, _, columns, width), keys = rows.shape, k.shape[1]
    if sequences != k.shape[0]:
        raise ValueError(f"{ROWS} has {sequences} sequences; it needs the {k.shape[0]} of {k.name}")
    if columns != keys * shards:
        where = f" on all {shards} ranks" if shards > 1 else ""
        raise ValueError(f"{ROWS} has {columns} columns; it needs one for each of the {keys} tokens of {k.name}{where}")
    if not any_form and width not in (widths := (1, 2) if causal else (2, 4)):
        raise ValueError(f"{ROWS} has {width} entries for each key; with causal={causal} it needs {listed(widths)}")


def _launch(program: Program, problem: FlashMask[View]) -> None:
    launch_forward(program, problem.attention)
    for result, value in problem.fills:
        fill(program, result, value)


def _reference(problem: FlashMask[Array]) -> None:
    reference_forward(problem.attention)
    for result, value in problem.fills:
        result[...] = value


_OPERATION = with_gradient(Operation(_check, _launch, _reference), lambda problem: problem.attention)
