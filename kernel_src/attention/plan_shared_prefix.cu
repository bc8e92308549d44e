// Finds how much of a shared prefix is read once for the batch: whole pages, and only keys that come before every
// query, so that they need no causal mask. Sequences with no queries or no keys, such as padding, do not count.
#include "attention/tile_scheduler.cuh"
#include "generated/ops/attention/shared_prefix.cuh"
#include "generated/spec.cuh"

namespace rtc {

RTC_KERNEL(plan_shared_prefix, PlanSharedPrefixParams, kWarps) {
  pdl_wait_and_launch_dependents();
  int keys = clamp<i64>(p.given.data ? load_integer(p.given, 0) : p.given_number, 0, p.batch.max_slots);
#pragma unroll 4
  for (int sequence = lane(); sequence < p.batch.sequences; sequence += kLanes) {
    const i64 length = load_integer(p.batch.seq_lens, sequence);
    const int queries = QueryRange::of(p.batch, sequence).q_tokens;
    if (length > 0 && queries > 0) keys = clamp<i64>(length - queries, 0, keys);
  }
#pragma unroll
  for (int bit = 1; bit < kLanes; bit *= 2) keys = min(keys, shuffle(keys, lane() ^ bit));
  if (lane() == 0) write(p.length, keys - int(u32(keys) % p.block_size));
}

}  // namespace rtc
