// Merges each query row's result over a shared prefix with that over its sequence's other keys. A warp takes one row.
#include "attention/output.cuh"
#include "generated/ops/attention/shared_prefix.cuh"
#include "generated/spec.cuh"

namespace rtc {

RTC_KERNEL(merge_shared_prefix, MergeSharedPrefixParams, kWarps) {
  const u32 row = warp_in_grid<kWarps>(), token = row / p.heads;
  pdl_wait_and_launch_dependents();
  if (row >= p.partials.rows) return;

  for (int channel = 4 * lane(); channel < p.output.width; channel += 4 * kLanes) {
    const PartialResult partial(p.partials, row, channel);
    const State prefix = partial.load(0), rest = partial.load(1);
    // A query sees at least its own key, unless its sequence is empty or it has none. Then it has no prefix either.
    Merger merger;
    merger.add({rest.denominator.is_empty() ? State{} : prefix, rest});
    store_result(p.output, token / p.q_len, token % p.q_len, row % p.heads, channel, merger.result());
  }
}

}  // namespace rtc
