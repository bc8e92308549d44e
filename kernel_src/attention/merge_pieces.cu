// Finishes the tasks that a decode kernel cut into pieces.
//
// A warp takes `channel_lanes` * 4 channels of some rows of one task, and its lanes share out the pieces.
// With few rows there are many pieces, and the host then picks a narrow slice: more warps, and more
// loads in flight for each channel. The order of the sum is fixed, so the bits are too.
#include "attention/merge.cuh"
#include "attention/split_kv.cuh"
#include "generated/spec.cuh"

namespace rtc {

// A plan whose cuts do not rise leaves some spans unwritten, so they are not trusted.
RTC_FN bool is_cut(const MergePiecesParams& p, const Span& span) {
  return u32(span.first_part) < u32(span.last_part) && u32(span.last_part) < u32(p.parts) &&
         u32(span.q_row) < p.q_rows && u32(span.tokens) <= min(p.q_len, p.is_packed ? p.q_rows - span.q_row : p.q_len);
}

struct Warp {
  static constexpr int kFewLoads = 4, kManyLoads = 9;  // that a lane has in flight

  const MergePiecesParams& p;
  u32 number = warp_in_grid<kWarps>();
  int candidate = number / p.slices / p.row_step;
  u32 first_row = number / p.slices % p.row_step;
  int channel = (number % p.slices * p.channel_lanes + lane() % p.channel_lanes) * 4;
  int piece_lane = lane() / p.channel_lanes, piece_lanes = kLanes / p.channel_lanes;

  template <int kLoads>
  RTC_FN State merge(int task, const Span& span, const PartialQuad& partial) const {
    Merger merger;
#pragma unroll 1
    for (int first = span.first_part + piece_lane; first <= span.last_part; first += kLoads * piece_lanes) {
      State states[kLoads];
#pragma unroll
      for (int n = 0; n < kLoads; ++n) {
        // Past the end the last piece is read again and ignored, which is quicker than a branch.
        const int wanted = first + n * piece_lanes, part = min(wanted, span.last_part);
        states[n] = partial.load(partial_slot(p.parts, part, task, n == 0 && part == span.first_part));
        if (part != wanted) states[n].denominator.sum = 0;
      }
      merger.add(states);
    }
    merger.join_lanes(p.channel_lanes);
    return merger.result();
  }

  // A rehearsal reads only the start of each piece, and stores beyond the last channel, which does nothing.
  RTC_FN void merge_rows(bool is_rehearsal) const {
    if (candidate >= p.candidates) return;
    const bool is_listed = p.partials.open_tasks && !is_rehearsal;
    const int task = is_listed ? read<int>(p.partials.open_tasks + 4 * candidate) : candidate;
    if (task < 0) return;
    const Span span = read<Span>(p.partials.spans + i64(task) * sizeof(Span));
    if (!is_cut(p, span)) return;

    const bool has_channels = channel < p.output.width;
    const bool has_many = __builtin_expect(span.last_part - span.first_part >= kFewLoads * piece_lanes, true);
#pragma unroll 1
    for (u32 row = first_row; int(row / p.heads) < span.tokens; row += p.row_step) {
      const PartialQuad partial(p.partials, is_rehearsal ? 0 : row, has_channels && !is_rehearsal ? channel : 0);
      const State state = has_many ? merge<kManyLoads>(task, span, partial) : merge<kFewLoads>(task, span, partial);
      const u32 token = row / p.heads, head = row % p.heads;
      if (has_channels && piece_lane == 0)
        store_result(p.output, span.q_row, token, head, is_rehearsal ? p.output.width : channel, state);
      if (is_rehearsal) return prefetch<1>(at(p.output.out, span.q_row, token, head));
    }
  }
};

RTC_LEAN_KERNEL(merge_pieces, MergePiecesParams, kWarps, 80) {
  const Warp warp = {p};
  admit_next_kernel();  // first, so that it can take each processor as the decode kernel leaves it
  rehearse_and_wait(true, [&](bool is_rehearsal) { warp.merge_rows(is_rehearsal); });
}

}  // namespace rtc
