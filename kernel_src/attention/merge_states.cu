// Merges attention states: a few separate arrays, or any number stacked in one. A caller's states come with their LSE,
// and the partial results of split-KV prefill with their denominators.
#include "attention/merge.cuh"
#include "generated/spec.cuh"
#include "tile/rows.cuh"

namespace rtc {

// An LSE stays in natural units, so that a state which is merged with empty ones keeps its bits.
RTC_FN Denominator denominator_of(float lse) { return {lse, lse == -kInf ? 0.0f : 1.0f}; }

RTC_KERNEL(merge_states, MergeStatesParams, kWarps) {
  const Segment segment = Segment::number(warp_in_grid<kWarps>(), p.grid);
  pdl_wait_and_launch_dependents();
  if (segment.is_outside(p.grid)) return;

  const bool reads_denominators = p.part_form == LseForm::max_and_sum;
  for (i64 channel = segment.lane_begin(); channel < segment.end; channel += kWarpValues) {
    Merger merger = {reads_denominators ? 1 : kLog2E};
    for (int n = 0; n < p.count; ++n) {
      const int array = p.stacked ? 0 : n, layer = n - array;
      Row out = segment.of(p.outs[array]);
      out.data += layer * p.out_layer_stride;
      const char* lse = segment.of(p.lses[array]).data + layer * p.lse_layer_stride;
      const Denominator part = reads_denominators ? read<Denominator>(lse) : denominator_of(read<float>(lse));
      merger.add({State{out.load(channel), part}});
    }
    const State merged = merger.result();
    segment.of(p.out).store(channel, merged.out);
    if (channel > 0) continue;
    const Denominator& total = merged.denominator;
    if (reads_denominators) store_lse(segment.of(p.lse).data, p.lse_form, total);
    else write(segment.of(p.lse).data, total.row_max + fast_log2(total.sum) * kLn2);
  }
}

}  // namespace rtc
