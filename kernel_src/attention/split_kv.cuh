// The split-KV scheduler, in the manner of stream-K. The KV tiles of all sequence slices are concatenated and divided
// into partitions of equal cost. A partition holds whole slices, and at each end perhaps a split: the part of a slice
// that lies on one side of a boundary. A split leaves a partial result, which merge_pieces.cu combines with the others.
//
// Any increasing list of boundaries gives the right answer, so a plan made for other lengths is only slower.
#pragma once
#include "attention/seq_slice.cuh"
#include "generated/ops/attention/split_kv.cuh"

namespace rtc {

struct alignas(8) Boundary { int slice, tile; };

// The scratch slot of a split's partial result. A partition continues at most one slice, and opens at most one that it
// cannot finish. So num_partitions + min(num_partitions, slices) slots serve any lengths.
RTC_FN int partial_slot(int num_partitions, int partition_id, int slice, bool opens_slice) {
  return opens_slice ? num_partitions + min(partition_id, slice) : partition_id;
}

struct Partition {
  Boundary from, to;

  // `slice` must not come before from.slice.
  RTC_FN bool has(int slice) const { return slice < to.slice + (to.tile > 0 ? 1 : 0); }
  RTC_FN bool opens(int slice) const { return slice > from.slice || from.tile <= 0; }
  RTC_FN bool closes(int slice) const { return slice < to.slice; }

  // The slot of a slice's partial result, or -1 if this partition has the whole slice.
  RTC_FN int slot(int num_partitions, int partition_id, int slice) const {
    return opens(slice) && closes(slice) ? -1 : partial_slot(num_partitions, partition_id, slice, opens(slice));
  }

  RTC_FN Range keys(int index, const SeqSlice& slice, int tile_keys) const {
    const auto key_at = [&](int tile) {
      return min(slice.keys.begin + clamp(tile, 0, slice.tiles(tile_keys)) * tile_keys, slice.keys.end);
    };
    return {opens(index) ? slice.keys.begin : key_at(from.tile), closes(index) ? slice.keys.end : key_at(to.tile)};
  }
};

// Finds the boundaries that give partitions of equal cost. One warp does this alone, so a kernel can schedule itself
// with no barrier and no launch before it. Each lane sums the cost of a range of slices, and the warp descends into the
// range that holds the boundary.
struct Partitioner {
  struct LaneRanges {
    int first, end, per_lane;  // lane l has the per_lane slices from first + l * per_lane on, up to `end`
    i64 cost_through;          // of this lane's slices and all before them
  };

  const BatchParams& batch;
  int tile_keys;
  u32 slice_cost;
  LaneRanges root;
  i64 total, quota;
  u32 num_partitions;  // that get any work
  u32 remainder;       // partitions that get quota + 1, evenly spaced so that equal slices are split alike

  RTC_FN Partitioner(const BatchParams& batch, const Schedule& schedule, int tile_keys)
      : batch(batch), tile_keys(tile_keys), slice_cost(schedule.slice_cost) {
    root = scan(0, batch.num_slices);
    total = shuffle(root.cost_through, kLanes - 1);
    num_partitions = useful_partitions(schedule);
    quota = u64(total) / num_partitions;
    remainder = total - quota * num_partitions;
  }

  // With n partitions a call takes total / n + n * split_cost, which is least where the two terms are equal.
  RTC_FN u32 useful_partitions(const Schedule& schedule) const {
    u32 count = max(batch.num_slices, 1);
#pragma unroll 1
    while (count < u32(schedule.num_partitions) && i64(count) * count * schedule.split_cost < 256 * total) count *= 2;
    const i64 tiles = total - i64(batch.num_slices) * slice_cost;
    return clamp<i64>(max<i64>(tiles, batch.num_slices), 1, min<u32>(count, schedule.num_partitions));
  }

  RTC_FN LaneRanges scan(int first, int end) const {
    const int per_lane = ceil_div(end - first, kLanes), mine = first + lane() * per_lane;
    return {first, end, per_lane, warp_prefix_sum(cost_of(mine, min(mine + per_lane, end)))};
  }

  RTC_FN i64 cost_of(int first, int end) const {
    i64 cost = 0;
    const bool slices_are_sequences = batch.packing == Packing::batched || batch.packing == Packing::drafts;
    if (slices_are_sequences && batch.seq_lens.data && !batch.kv_starts.data && !batch.chunk) {
      // The usual case has no branch, so that its loads overlap. An estimate will do, so it reads only the low word.
      const u32 most_keys = min(batch.max_slots, batch.window_left + batch.q_len);
#pragma unroll 8
      for (int index = first; index < end; ++index)
        cost += slice_cost + ceil_div<u32>(min(read<u32>(at(batch.seq_lens, index)), most_keys), tile_keys);
    } else {
#pragma unroll 1
      for (int index = first; index < end; ++index) cost += slice_cost + describe_slice(batch, index).tiles(tile_keys);
    }
    return cost;
  }

  RTC_FN Boundary boundary(int partition_id) const {
    i64 cost = partition_id * quota + partition_id * remainder / num_partitions;
    if (cost >= total) return {batch.num_slices, 0};
    for (LaneRanges ranges = root;;) {
      const int owner = warp_count(ranges.cost_through <= cost);
      const i64 before = owner > 0 ? shuffle(ranges.cost_through, owner - 1) : 0;
      cost -= before;
      const int first = min(ranges.first + owner * ranges.per_lane, ranges.end - 1);  // the lengths may have changed
      if (ranges.per_lane == 1) {  // spread the slice's fixed cost over its tiles, to make its splits alike
        const u32 whole = shuffle(ranges.cost_through, min(owner, kLanes - 1)) - before;
        return {first, int(u32(cost) - u32(cost) * slice_cost / max(whole, 1u))};
      }
      ranges = scan(first, min(first + ranges.per_lane, ranges.end));
    }
  }
};

// Boundaries that depend only on the slice's own length: every slice has `splits` partitions to itself.
RTC_FN Partition fixed_partition(const BatchParams& batch, const Schedule& schedule, int tile_keys, int partition_id) {
  if (schedule.splits == 1) return {{partition_id, 0}, {partition_id + 1, 0}};
  const int slice = partition_id / schedule.splits, split = partition_id % schedule.splits;
  const int tiles = describe_slice(batch, slice).tiles(tile_keys);
  const int split_tiles = max(ceil_div(tiles, schedule.splits), kShortestFixedSplit / tile_keys);
  const auto boundary = [&](int n) {
    return n == 0 || n * split_tiles < tiles ? Boundary{slice, n * split_tiles} : Boundary{slice + 1, 0};
  };
  return {boundary(split), boundary(split + 1)};
}

RTC_FN Partition planned_partition(const BatchParams& batch, const Schedule& schedule, int partition_id) {
  const auto boundary = [&](int n) {
    const Boundary planned = read<Boundary>(schedule.plan + n * sizeof(Boundary));
    return n == schedule.num_partitions || u32(planned.slice) >= u32(batch.num_slices)
               ? Boundary{batch.num_slices, 0}
               : planned;
  };
  return {boundary(partition_id), boundary(partition_id + 1)};
}

RTC_FN Partition find_partition(const BatchParams& batch, const Schedule& schedule, int tile_keys, int partition_id) {
  if (schedule.plan) return planned_partition(batch, schedule, partition_id);
  if (schedule.splits) return fixed_partition(batch, schedule, tile_keys, partition_id);
  const Partitioner partitioner(batch, schedule, tile_keys);
  return {partitioner.boundary(partition_id), partitioner.boundary(partition_id + 1)};
}

// The partitions that hold a slice's splits, and where its result goes. The slice was split if the two differ.
struct alignas(16) SplitRange { int first_partition, last_partition, q_row, tokens; };

// One thread per partition records what the merge needs: record_split_range for each of its slices, and
// record_open_slice once.
RTC_FN void record_split_range(const Partials& partials, const Partition& partition, int partition_id, int index,
                               const SeqSlice& slice) {
  if (!partials.split_ranges) return;
  SplitRange& range = reinterpret_cast<SplitRange*>(partials.split_ranges)[index];
  if (partition.opens(index))
    range.first_partition = partition_id, range.q_row = slice.q_row, range.tokens = slice.tokens;
  if (partition.closes(index)) range.last_partition = partition_id;
}

RTC_FN void record_open_slice(const Partials& partials, const Partition& partition, int partition_id) {
  const int last = partition.to.slice;
  if (partials.open_slices)
    write(partials.open_slices + 4 * partition_id, partition.has(last) && partition.opens(last) ? last : -1);
}

}  // namespace rtc
