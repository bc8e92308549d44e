// Finds the cache slots of each sequence's newest tokens. A thread takes one token.
#include "generated/spec.cuh"
#include "tile/tokens.cuh"

namespace rtc {

RTC_FN i64 slot_of(const CacheSlotsParams& p, const Token& token) {
  if (!token.has_sequence()) return -1;
  const u64 position = u64(load_integer(p.seq_lens, token.sequence)) - token.count + token.index;
  const Place place = find_place(p.table, token.sequence, position);
  return place.exists ? i64(place.page) * p.table.block_size.value + place.offset : -1;
}

RTC_KERNEL(cache_slots, CacheSlotsParams, kWarps) {
  const u32 n = warp_in_grid<kWarps>() * kLanes + lane();
  follow_previous_kernel();
  if (n < p.tokens.rows * p.tokens.columns) write(p.slots + n * sizeof(i64), slot_of(p, Token::number(n, p.tokens)));
}

}  // namespace rtc
