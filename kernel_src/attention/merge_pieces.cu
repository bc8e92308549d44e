// The split-KV combine kernel: merges the partial results of the slices that a decode kernel has split.
//
// A warp takes `channel_lanes` * 4 channels of some rows of one slice, and its lanes divide the splits. With few rows
// there are many splits, and the host then picks fewer channels per warp: more warps, and more loads in flight per
// channel. The order of the sum is fixed, so the result is deterministic.
#include "attention/output.cuh"
#include "attention/split_kv.cuh"
#include "generated/spec.cuh"

namespace rtc {

// A plan whose boundaries do not increase leaves some ranges unwritten, so each one is checked.
RTC_FN bool is_split(const MergePiecesParams& p, const SplitRange& range) {
  return u32(range.first_partition) < u32(range.last_partition) && u32(range.last_partition) < u32(p.num_partitions) &&
         u32(range.q_row) < p.q_rows &&
         u32(range.tokens) <= min(p.q_len, p.is_packed ? p.q_rows - range.q_row : p.q_len);
}

struct Warp {
  static constexpr int kFewLoads = 4, kManyLoads = 9;  // that a lane has in flight

  const MergePiecesParams& p;
  u32 number = warp_in_grid<kWarps>();
  int candidate = number / p.warps_per_row / p.row_step;
  u32 first_row = number / p.warps_per_row % p.row_step;
  int channel = (number % p.warps_per_row * p.channel_lanes + lane() % p.channel_lanes) * 4;
  int split_lane = lane() / p.channel_lanes, split_lanes = kLanes / p.channel_lanes;

  template <int kLoads>
  RTC_FN State merge(int slice, const SplitRange& range, const PartialResult& partial) const {
    Merger merger;
#pragma unroll 1
    for (int first = range.first_partition + split_lane; first <= range.last_partition; first += kLoads * split_lanes) {
      State states[kLoads];
#pragma unroll
      for (int n = 0; n < kLoads; ++n) {
        // Past the end the last split is read again and ignored, which is faster than a branch.
        const int wanted = first + n * split_lanes, partition_id = min(wanted, range.last_partition);
        states[n] = partial.load(
            partial_slot(p.num_partitions, partition_id, slice, n == 0 && partition_id == range.first_partition));
        if (partition_id != wanted) states[n].denominator.sum = 0;
      }
      merger.add(states);
    }
    merger.reduce_lanes(p.channel_lanes);
    return merger.result();
  }

  // The warm-up reads only the start of each partial result, and stores beyond the last channel, which does nothing.
  RTC_FN void merge_rows(bool is_warmup) const {
    if (candidate >= p.candidates) return;
    const bool is_listed = p.partials.open_slices && !is_warmup;
    const int slice = is_listed ? read<int>(p.partials.open_slices + 4 * candidate) : candidate;
    if (slice < 0) return;
    const SplitRange range = read<SplitRange>(p.partials.split_ranges + i64(slice) * sizeof(SplitRange));
    if (!is_split(p, range)) return;

    const bool has_channels = channel < p.output.width;
    const bool has_many =
        __builtin_expect(range.last_partition - range.first_partition >= kFewLoads * split_lanes, true);
#pragma unroll 1
    for (u32 row = first_row; int(row / p.heads) < range.tokens; row += p.row_step) {
      const PartialResult partial(p.partials, is_warmup ? 0 : row, has_channels && !is_warmup ? channel : 0);
      const State state = has_many ? merge<kManyLoads>(slice, range, partial) : merge<kFewLoads>(slice, range, partial);
      const u32 token = row / p.heads, head = row % p.heads;
      if (has_channels && split_lane == 0)
        store_result(p.output, range.q_row, token, head, is_warmup ? p.output.width : channel, state);
      if (is_warmup) return prefetch<1>(at(p.output.out, range.q_row, token, head));
    }
  }
};

RTC_KERNEL_MAXNREG(merge_pieces, MergePiecesParams, kWarps, 80) {
  const Warp warp = {p};
  pdl_launch_dependents();  // first, so that the next kernel can take each SM as the decode kernel leaves it
  warm_icache_then_pdl_wait(true, [&](bool is_warmup) { warp.merge_rows(is_warmup); });
}

}  // namespace rtc
