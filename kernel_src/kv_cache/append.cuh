// Addressing for the kernels that append to a cache or gather from it. A warp takes one side (K or V) of one head of
// one token.
#pragma once
#include "generated/ops/kv_cache/append.cuh"
#include "kv_cache/nvfp4_row.cuh"

namespace rtc {

struct Append {
  u32 side, token, head;
  u64 page, offset;

  // Returns false if the warp has no token, or the token has no slot.
  RTC_FN bool find(const AppendParams& p, u32 warp) { return find_token(p, warp) && find_slot(p); }

  RTC_FN bool find_token(const AppendParams& p, u32 warp) {
    side = warp % 2, token = warp / 2 / p.heads, head = warp / 2 % p.heads;
    return token < p.tokens;
  }

  RTC_FN bool find_slot(const AppendParams& p) {
    const u64 slot = load_integer(p.slots, token);
    page = slot / p.block_size, offset = slot % p.block_size;
    return slot < u64(p.capacity);  // as unsigned, a negative slot is too large
  }

  RTC_FN Row source(const AppendSideParams& s) const { return row_of(s.source, 0, token, head, s.width); }
  RTC_FN Row cache(const AppendSideParams& s) const { return row_of(s.cache, page, offset, head, s.width); }
  RTC_FN Row scales(const AppendSideParams& s) const { return row_of(s.scale, page, offset, head, s.width); }

  RTC_FN Nvfp4Row nvfp4(const AppendSideParams& s) const {
    return {cache(s).data, at(s.groups, page, offset, head), s.width};
  }
};

}  // namespace rtc
