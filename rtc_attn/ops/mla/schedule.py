"""How an MLA call is cut into tasks, columns and shares."""

from __future__ import annotations

from dataclasses import replace

from rtc_attn.core.limits import MAX_LENGTH
from rtc_attn.core.targets import Chip
from rtc_attn.core.views import View
from rtc_attn.ops.attention.params import BatchParams
from rtc_attn.ops.attention.problem import Batch, Packing
from rtc_attn.ops.attention.split_kv import (
    TOLERATED_IDLE,
    Schedule,
    Shares,
    balanced_schedule,
    even_parts,
    fixed_schedule,
    longest_task,
)
from rtc_attn.ops.mla.config import MlaShape, MlaSpec, row_choices
from rtc_attn.ops.mla.params import CUT_KEYS
from rtc_attn.ops.mla.problem import Mla

MAX_WAVES = 4
TASK_COST = 10  # in tiles
MAX_CUT_COST = 2**16  # a partial row costs about a 256th of a tile; the limit keeps the kernels' sums in range
UNCUT_KEYS = 256  # that a block takes in the time of an empty merge. Every four rows to merge add one
FEW_ROWS = 16  # for which the warp-level kernel has half that pace
SHORT_SHARE_KEYS = 1024
INVARIANT_PARTIAL_ROWS = 512  # of a sequence; each takes 2 KB of scratch


def mla_partitioning(chip: Chip, spec: MlaSpec, columns: int, tasks: int, rows: int) -> Shares:
    """As many as fill the chip, in as few waves as leave little of it idle. A task has `rows` (token, head) pairs."""
    places = [waves * chip.num_sms * spec.tiles.resident for waves in range(1, MAX_WAVES + 1)]
    room = max(min(places, key=lambda n: max(n % columns / n, TOLERATED_IDLE)) // columns, 1)
    return Shares(
        even_parts(room, tasks, cuts_evenly=True), room, CUT_KEYS, TASK_COST, cut_cost=min(rows, MAX_CUT_COST)
    )


def dense_tasks(chip: Chip, shape: MlaShape, problem: Mla[View], gqa_ratio: int) -> Batch[View]:
    """A task of a packed q has as many tokens as fill a block, or as its longest sequence seems to have."""
    batch, longest = problem.batch, problem.hints.longest_q
    if batch.packing is Packing.batched:
        return batch
    tokens = max(row_choices(chip.target, shape)[-1] // gqa_ratio, 1)
    if not problem.batch_invariant and (longest or batch.q_rows <= batch.sequences):
        tokens = min(tokens, longest or 1)
    return replace(batch, q_len=tokens)


def list_tasks(problem: Mla[View]) -> Batch[View]:
    """A task is a row of q, and its length is that of its lists. Only the schedule takes the lengths from here."""
    first, *others = problem.lists
    rows, q_len = problem.out.shape[:2]
    entries = sum(one.indices.shape[2] for one in problem.lists)
    if entries > MAX_LENGTH // 2:
        raise ValueError(f"{first.indices.name} lists {entries} keys for a token; the limit is {MAX_LENGTH // 2}")
    lengths = None if others or problem.batch_invariant else first.lengths
    return Batch(rows, lengths, None, None, Packing.batched, rows, q_len, (MAX_LENGTH, MAX_LENGTH), 0, entries)


def schedule_of(chip: Chip, spec: MlaSpec, problem: Mla[View], batch: BatchParams, columns: int) -> Schedule:
    rows = batch.q_len * problem.out.shape[2]
    shares = mla_partitioning(chip, spec, columns, batch.tasks, rows)
    is_slow = rows <= FEW_ROWS and (spec.small_form is not None or not spec.is_hopper)
    uncut_keys = UNCUT_KEYS // (2 if is_slow else 1) + batch.tasks * rows // 4
    if problem.batch_invariant:
        has_many_tasks = spec.sparse or batch.packing is not Packing.batched
        splits = 1 if has_many_tasks else INVARIANT_PARTIAL_ROWS // rows
    elif problem.hints.num_splits:
        splits = min(problem.hints.num_splits, 2 * MAX_WAVES * chip.num_sms // (batch.tasks * columns))
    elif batch.tasks <= shares.parts and longest_task(batch) <= uncut_keys:
        splits = 1
    else:
        return balanced_schedule(batch, shares, problem.plan)
    return fixed_schedule(batch, splits)


def is_small(batch: BatchParams, parts: int) -> bool:
    """Whether the arrays' sizes show that a share is a short run of one task."""
    return batch.tasks <= parts and batch.tasks * longest_task(batch) <= parts * SHORT_SHARE_KEYS
