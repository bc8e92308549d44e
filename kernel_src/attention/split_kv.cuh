// Who reads which keys. The tiles of all tasks, laid end to end, are cut into `parts` shares.
// A share holds whole tasks, and at each end perhaps a piece of one, which leaves a partial result.
//
// Any rising list of cuts gives the right answer, so a plan made for other lengths is only slower.
#pragma once
#include "attention/seq_slice.cuh"

namespace rtc {

struct alignas(8) Cut { int task, tile; };

// Where a piece leaves its partial result. A part continues at most one task and opens at most one
// that it cannot finish, so parts + min(parts, tasks) slots serve any lengths.
RTC_FN int partial_slot(int parts, int part, int task, bool opens_task) {
  return opens_task ? parts + min(part, task) : part;
}

struct Share {
  Cut from, to;

  RTC_FN bool has(int task) const { return task < to.task + (to.tile > 0); }  // for tasks from `from` on
  RTC_FN bool opens(int task) const { return task > from.task || from.tile <= 0; }
  RTC_FN bool closes(int task) const { return task < to.task; }

  // Of a task's partial result, or -1 if the share has all of it.
  RTC_FN int slot(int parts, int part, int task) const {
    return opens(task) && closes(task) ? -1 : partial_slot(parts, part, task, opens(task));
  }

  RTC_FN Range keys(int index, const Task& task, int tile_keys) const {
    const auto key_at = [&](int tile) {
      return min(task.keys.begin + clamp(tile, 0, task.tiles(tile_keys)) * tile_keys, task.keys.end);
    };
    return {opens(index) ? task.keys.begin : key_at(from.tile), closes(index) ? task.keys.end : key_at(to.tile)};
  }
};

// Finds the cuts of equal cost. A warp does this alone, so a kernel can schedule itself with no
// barrier and no launch before it: each lane sums a run of tasks, and the warp descends into the
// run that holds the cut.
struct Balancer {
  struct Runs {
    int first, end, run;  // lane l has tasks [first + l * run, first + (l + 1) * run), up to `end`
    i64 cost_through;     // of this lane's run and those before it
  };

  const Batch& batch;
  int tile_keys;
  u32 task_cost;
  Runs top;
  i64 total, quota;
  u32 parts;  // that get any work
  u32 spare;  // parts that get one more than the quota, evenly spaced, so that equal tasks are cut alike

  RTC_FN Balancer(const Batch& batch, const Schedule& schedule, int tile_keys)
      : batch(batch), tile_keys(tile_keys), task_cost(schedule.task_cost) {
    top = survey(0, batch.tasks);
    total = shuffle(top.cost_through, kLanes - 1);
    parts = useful_parts(schedule);
    quota = u64(total) / parts;
    spare = total - quota * parts;
  }

  // A call takes total / parts + parts * cut_cost, which is least where the two are equal.
  RTC_FN u32 useful_parts(const Schedule& schedule) const {
    u32 count = max(batch.tasks, 1);
#pragma unroll 1
    while (count < u32(schedule.parts) && i64(count) * count * schedule.cut_cost < 256 * total) count *= 2;
    const i64 tiles = total - i64(batch.tasks) * task_cost;
    return clamp<i64>(max<i64>(tiles, batch.tasks), 1, min<u32>(count, schedule.parts));
  }

  RTC_FN Runs survey(int first, int end) const {
    const int run = ceil_div(end - first, kLanes), mine = first + lane() * run;
    return {first, end, run, warp_prefix_sum(cost_of(mine, min(mine + run, end)))};
  }

  RTC_FN i64 cost_of(int first, int end) const {
    i64 cost = 0;
    if (batch.packing == Packing::batched && batch.seq_lens.data && !batch.kv_starts.data && !batch.chunk) {
      // The usual case, with no branch, so that its loads overlap. An estimate would do, hence the low word.
      const u32 most_keys = min(batch.max_slots, batch.window_left + batch.q_len);
#pragma unroll 8
      for (int index = first; index < end; ++index)
        cost += task_cost + ceil_div<u32>(min(read<u32>(at(batch.seq_lens, index)), most_keys), tile_keys);
    } else {
#pragma unroll 1
      for (int index = first; index < end; ++index) cost += task_cost + describe_task(batch, index).tiles(tile_keys);
    }
    return cost;
  }

  RTC_FN Cut cut(int part) const {
    i64 cost = part * quota + part * spare / parts;
    if (cost >= total) return {batch.tasks, 0};
    for (Runs runs = top;;) {
      const int owner = warp_count(runs.cost_through <= cost);
      const i64 before = owner > 0 ? shuffle(runs.cost_through, owner - 1) : 0;
      cost -= before;
      const int first = min(runs.first + owner * runs.run, runs.end - 1);  // in case the lengths just changed
      if (runs.run == 1) {  // a task's own cost is spread over its tiles, so that its pieces come out alike
        const u32 whole = shuffle(runs.cost_through, min(owner, kLanes - 1)) - before;
        return {first, int(u32(cost) - u32(cost) * task_cost / max(whole, 1u))};
      }
      runs = survey(first, min(first + runs.run, runs.end));
    }
  }
};

// Cuts that depend on nothing but the task's own length: every task has `splits` parts to itself.
RTC_FN Share fixed_share(const Batch& batch, const Schedule& schedule, int tile_keys, int part) {
  if (schedule.splits == 1) return {{part, 0}, {part + 1, 0}};
  const int task = part / schedule.splits, split = part % schedule.splits;
  const int tiles = describe_task(batch, task).tiles(tile_keys);
  const int step = max(ceil_div(tiles, schedule.splits), kShortestFixedPiece / tile_keys);
  const auto cut = [&](int n) { return n == 0 || n * step < tiles ? Cut{task, n * step} : Cut{task + 1, 0}; };
  return {cut(split), cut(split + 1)};
}

RTC_FN Share planned_share(const Batch& batch, const Schedule& schedule, int part) {
  const auto cut = [&](int n) {
    const Cut planned = read<Cut>(schedule.plan + n * sizeof(Cut));
    return n == schedule.parts || u32(planned.task) >= u32(batch.tasks) ? Cut{batch.tasks, 0} : planned;
  };
  return {cut(part), cut(part + 1)};
}

RTC_FN Share find_share(const Batch& batch, const Schedule& schedule, int tile_keys, int part) {
  if (schedule.plan) return planned_share(batch, schedule, part);
  if (schedule.splits) return fixed_share(batch, schedule, tile_keys, part);
  const Balancer balancer(batch, schedule, tile_keys);
  return {balancer.cut(part), balancer.cut(part + 1)};
}

// What the merge needs to know of a task. It was cut if the two parts differ.
struct alignas(16) Span { int first_part, last_part, q_row, tokens; };

// One thread of each part calls these two for the merge: the first for each of its tasks.
RTC_FN void note_span(const Partials& partials, const Share& share, int part, int index, const Task& task) {
  if (!partials.spans) return;
  Span& span = reinterpret_cast<Span*>(partials.spans)[index];
  if (share.opens(index)) span.first_part = part, span.q_row = task.q_row, span.tokens = task.tokens;
  if (share.closes(index)) span.last_part = part;
}

RTC_FN void note_open_task(const Partials& partials, const Share& share, int part) {
  const int last = share.to.task;
  if (partials.open_tasks) write(partials.open_tasks + 4 * part, share.has(last) && share.opens(last) ? last : -1);
}

}  // namespace rtc
