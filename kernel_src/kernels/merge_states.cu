// Merges the caller's attention states: a few separate arrays, or any number stacked in one.
#include "attention/merge.cuh"
#include "generated/spec.cuh"
#include "tile/rows.cuh"

namespace rtc {

RTC_KERNEL(merge_states, MergeStatesParams, kWarps) {
  const Segment segment = Segment::number(warp_in_grid<kWarps>(), p.grid);
  follow_previous_kernel();
  if (segment.is_outside(p.grid)) return;

  for (i64 channel = segment.lane_begin(); channel < segment.end; channel += kWarpValues) {
    Merger merger;
    for (int n = 0; n < p.count; ++n) {
      const int array = p.stacked ? 0 : n, layer = n - array;
      Row out = segment.of(p.outs[array]);
      out.data += layer * p.out_layer_stride;
      const char* lse = segment.of(p.lses[array]).data + layer * p.lse_layer_stride;
      merger.add({State{out.load(channel), read<float>(lse)}});
    }
    const State merged = merger.result();
    segment.of(p.out).store(channel, merged.out);
    if (channel == 0) write(segment.of(p.lse).data, merged.lse);
  }
}

}  // namespace rtc
