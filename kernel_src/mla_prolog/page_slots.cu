// Finds the cache slots of tokens that fill each sequence's listed pages from their first row, or -1 where there is no
// such page. A warp takes one sequence, and one more warp takes the tokens after the last sequence.
#include "generated/ops/mla_prolog/launch.cuh"
#include "generated/spec.cuh"
#include "tile/packed.cuh"

namespace rtc {

RTC_FN Range tokens_of(const PageSlotsParams& p, int sequence) {
  const auto end = [&](int s) {
    if (s < 0 || s == p.sequences) return s < 0 ? 0 : p.tokens;
    return p.ends.data ? packed_start(p.ends, s, p.tokens) : (s + 1) * (p.tokens / p.sequences);
  };
  return {end(sequence - 1), end(sequence)};
}

RTC_KERNEL(page_slots, PageSlotsParams, kWarps) {
  const int sequence = warp_in_grid<kWarps>();
  pdl_wait_and_launch_dependents();
  if (sequence > p.sequences) return;

  i64 pages_before = 0;
  for (int earlier = lane(); p.ends.data && earlier < sequence; earlier += kLanes)
    pages_before += ceil_div(max(tokens_of(p, earlier).size(), 0), p.block_size);
  pages_before = shuffle(warp_prefix_sum(pages_before), kLanes - 1);

  const Range tokens = tokens_of(p, sequence);
  for (int index = lane(); index < tokens.size(); index += kLanes) {
    const i64 entry = pages_before + index / p.block_size;
    const bool is_listed = sequence < p.sequences && entry < p.entries;
    const u64 page = is_listed ? load_integer(p.pages, p.ends.data ? 0 : sequence, entry) : -1;
    const int slot = page < p.page_count ? int(page) * p.block_size + index % p.block_size : -1;
    write(p.slots + 4 * i64(tokens.begin + index), slot);
  }
}

}  // namespace rtc
