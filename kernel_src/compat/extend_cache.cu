// All that comes before attention in a step that appends to its cache, in one launch. Four runs of
// warps store the new keys rotated, store the new values, rotate q into scratch, and write the new lengths.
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

RTC_FN void move_share(const ExtendCacheParams& p, const CopyShare& share, bool is_query) {
  const Token& token = share.token;
  Place place = {token.row, token.column, is_query};
  u64 position = 0;
  if (token.has_sequence()) {
    const Extension extension(p, token.sequence);
    position = p.starts.data ? load_integer(p.starts, token.sequence) : extension.length;
    if (!is_query || p.queries_advance) position += token.index;
    if (!is_query && extension.fits) place = find_place(p.table, extension.row, extension.length + token.index);
  }
  if (place.exists) share.move(place.page, place.offset, position);
}

RTC_KERNEL(extend_cache, ExtendCacheParams, kWarps) {
  u32 warp = warp_in_grid<kWarps>();
  int role = 0;
  for (; role < kCopies && warp >= p.warps[role]; ++role) warp -= p.warps[role];
  const u32 thread = warp * kLanes + lane();
  follow_previous_kernel();

  if (role < kCopies) {
    if (thread < p.copies[role].threads) move_share(p, CopyShare(p.copies[role], thread), role == kQueryCopy);
  } else if (thread < p.copies[kKeyCopy].tokens.sequences) {
    const Extension extension(p, thread);  // attention answers a negative length with NaN
    write(p.new_lens + thread * sizeof(i32), extension.fits ? i32(extension.length) + extension.count : -1);
  }
}

}  // namespace rtc
