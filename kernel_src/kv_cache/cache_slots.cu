// Finds the cache slots of each sequence's newest tokens. A thread takes one token.
#include "generated/ops/kv_cache/slots.cuh"
#include "generated/spec.cuh"
#include "tile/tokens.cuh"

namespace rtc {

RTC_FN i64 slot_of(const CacheSlotsParams& p, const Token& token) {
  if (!token.has_sequence()) return -1;
  const u64 position = u64(load_integer(p.seq_lens, token.sequence)) - token.count + token.index;
  const CacheLocation location = locate(p.table, token.sequence, position);
  return location.exists ? i64(location.page) * p.table.block_size.value + location.offset : -1;
}

RTC_KERNEL(cache_slots, CacheSlotsParams, kWarps) {
  const u32 n = warp_in_grid<kWarps>() * kLanes + lane();
  pdl_wait_and_launch_dependents();
  if (n < p.tokens.rows * p.tokens.seq_len) write(p.slots + n * sizeof(i64), slot_of(p, Token::number(n, p.tokens)));
}

}  // namespace rtc
