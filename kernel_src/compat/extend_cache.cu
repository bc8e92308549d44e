// Everything that precedes attention in a step that appends to its cache, in one launch. Four groups of warps store the
// new keys with RoPE, store the new values, write q with RoPE to scratch, and write the new lengths.
#include "generated/compat/flash_attn/kvcache.cuh"
#include "generated/spec.cuh"
#include "tile/rotated_copy.cuh"

namespace rtc {

constexpr int kKeyCopy = 0, kQueryCopy = 2, kCopies = 3;

struct Extension {
  u64 length, row;
  int count;  // of new keys
  bool fits;

  RTC_FN Extension(const ExtendCacheParams& p, int sequence)
      : length(p.seq_lens.data ? load_integer(p.seq_lens, sequence) : p.length),
        row(p.cache_rows.data ? load_integer(p.cache_rows, sequence) : sequence),
        count(count_tokens(p.copies[kKeyCopy].tokens, sequence)),
        fits(row < p.cache_row_count && length <= p.table.row_slots && length + count <= p.table.row_slots) {}
};

RTC_FN void move_channels(const ExtendCacheParams& p, const ThreadCopy& copy, bool is_query) {
  const Token& token = copy.token;
  CacheLocation location = {token.row, token.offset, is_query};
  u64 position = 0;
  if (token.has_sequence()) {
    const Extension extension(p, token.sequence);
    position = p.starts.data ? load_integer(p.starts, token.sequence) : extension.length;
    if (!is_query || p.queries_advance) position += token.index;
    if (!is_query && extension.fits) location = locate(p.table, extension.row, extension.length + token.index);
  }
  if (location.exists) copy.move(location.page, location.offset, position);
}

RTC_KERNEL(extend_cache, ExtendCacheParams, kWarps) {
  u32 warp = warp_in_grid<kWarps>();
  int role = 0;
  for (; role < kCopies && warp >= p.warps[role]; ++role) warp -= p.warps[role];
  const u32 thread = warp * kLanes + lane();
  pdl_wait_and_launch_dependents();

  if (role < kCopies) {
    if (thread < p.copies[role].threads) move_channels(p, ThreadCopy(p.copies[role], thread), role == kQueryCopy);
  } else if (thread < p.copies[kKeyCopy].tokens.sequences) {
    const Extension extension(p, thread);  // attention answers a negative length with NaN
    write(p.new_lens + thread * sizeof(i32), extension.fits ? i32(extension.length) + extension.count : -1);
  }
}

}  // namespace rtc
