// Writes the offset of each new sequence: the mean of some of its keys. A warp takes one head of one sequence.
#include "generated/ops/kv_cache/offsets.cuh"
#include "generated/spec.cuh"
#include "tile/rows.cuh"

namespace rtc {

RTC_KERNEL(find_offsets, FindOffsetsParams, kWarps) {
  const u32 warp = warp_in_grid<kWarps>(), sequence = warp / p.heads, head = warp % p.heads;
  pdl_wait_and_launch_dependents();
  if (sequence >= p.sequences) return;
  const auto of_span = [&](int column) { return u32(load_integer(p.spans, sequence, column)); };
  const u32 begin = of_span(0), end = of_span(1);
  const Row offset = row_of(p.offsets, of_span(2), 0, head, p.width);
  for (int first = 4 * lane(); first < p.width; first += kWarpValues) {
    Float4 mean = {};
#pragma unroll 1
    for (u32 token = begin; token < end; ++token) {
      const Float4 key = row_of(p.k, token / p.seq_len, token % p.seq_len, head, p.width).load(first);
#pragma unroll
      for (int i = 0; i < 4; ++i) mean[i] += fabsf(key[i]) < kLargestOffset ? key[i] : 0.0f;
    }
    offset.store(first, map<float>(mean, [&](float sum) { return sum / (end - begin); }));
  }
}

}  // namespace rtc
