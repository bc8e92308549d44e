// Finishes the tasks that a decode kernel cut into pieces.
//
// A warp takes `channel_lanes` * 4 channels of one row, and its lanes share out the pieces. With
// few rows there are many pieces, and the host then picks a narrow slice: more warps, and more
// loads in flight for each channel. The order of the sum is fixed, so the bits are too.
#include "attention/merge.cuh"
#include "attention/schedule.cuh"
#include "generated/spec.cuh"

namespace rtc {

constexpr int kLoadsInFlight = 9;

RTC_KERNEL(merge_pieces, MergePiecesParams, kWarps) {
  const u32 warp = warp_in_grid<kWarps>(), task_row = warp / p.slices;
  const int task = task_row / p.partials.rows, row = task_row % p.partials.rows;
  const int token = row / p.output.heads, head = row % p.output.heads;
  const int channel = (warp % p.slices * p.channel_lanes + lane() % p.channel_lanes) * 4;
  const int piece_lane = lane() / p.channel_lanes, piece_lanes = kLanes / p.channel_lanes;
  const bool has_channels = channel < p.output.width;
  follow_previous_kernel();
  if (task >= p.tasks) return;

  const Span span = read<Span>(p.partials.spans + i64(task) * sizeof(Span));
  if (span.first_part == span.last_part) return;

  Merger merger;
#pragma unroll 1
  for (int first = span.first_part + piece_lane; first <= span.last_part; first += kLoadsInFlight * piece_lanes) {
    State states[kLoadsInFlight];
#pragma unroll
    for (int n = 0; n < kLoadsInFlight; ++n) {
      const int part = first + n * piece_lanes;
      if (has_channels && part <= span.last_part)
        states[n] = load_partial(p.partials, partial_slot(p.parts, part, task, part == span.first_part), row, channel);
    }
    merger.add(states);
  }
  merger.join_lanes(p.channel_lanes);
  if (has_channels && piece_lane == 0) store_result(p.output, span.q_row, token, head, channel, merger.result());
}

}  // namespace rtc
