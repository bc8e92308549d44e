// Shared tiles and register fragments as the operands of wgmma.
#pragma once
#include "target/hopper/instructions.cuh"
#include "tile/shared_tile.cuh"

namespace rtc {

// Tells wgmma where an operand starts in a tile with 128-byte slabs, which must be 1,024-byte aligned.
template <int kRows>
struct Descriptor {
  static constexpr u32 kSlabStride = 128 * kRows;
  u32 low;

  template <Dtype kType, int kWidth>
  RTC_FN Descriptor(const SharedTile<kType, kRows, kWidth>& tile, int row = 0)
      : low((shared_address(tile.bytes) + 128 * row) / 16 + (kSlabStride / 16 << 16)) {}

  // The high word gives the swizzle, and 1,024 bytes from one group of eight rows to the next.
  RTC_FN u64 at_byte(u32 byte) const { return u64(0x40000040) << 32 | (low + byte / 16); }

  // The same rows from a later slab on.
  RTC_FN Descriptor from_byte(u32 byte) const {
    Descriptor rest = *this;
    rest.low += byte / 128 * (kSlabStride / 16);
    return rest;
  }

  // Step s of a sum along the rows, which takes 32 bytes of each, or across them, which takes 16 rows.
  RTC_FN u64 along(int s) const { return at_byte(s / 4 * kSlabStride + s % 4 * 32); }
  RTC_FN u64 across(int s) const { return at_byte(s * 16 * 128); }
};

template <int kCount>
RTC_FN void pin(WideMma::C (&c)[kCount]) {
#pragma unroll
  for (int n = 0; n < kCount * WideMma::kValues; ++n) pin(c[n / WideMma::kValues].v[n % WideMma::kValues]);
}

template <int kCount>
RTC_FN void pin(WideMma::B (&b)[kCount]) {
#pragma unroll
  for (int n = 0; n < kCount * 4; ++n) pin(b[n / 4].r[n % 4]);
}

RTC_FN u32 pinned(u32 x) { return pin(x), x; }

// lane(), except that nothing made from it is hoisted out of the loops around it, to take up scarce registers.
RTC_FN u32 fresh_lane() { return pinned(lane()) % kLanes; }

// thread_index(), kept in a register. Asking the hardware again would wait behind the copies in its queue.
RTC_FN u32 kept_thread_index() { return shuffle(thread_index(), lane()); }

// 32 rows of a result as one e4m3 operand. Of each 16 keys, a lane has 2t, 2t + 1, 2t + 8 and 2t + 9,
// where the instruction expects 4t to 4t + 3. `transpose_bytes` puts V's keys in the same order.
RTC_FN WideMma::B to_e4m3_operand(const WideMma::C& first, const WideMma::C& second) {
  const auto four = [](const WideMma::C& c, int i) { return pack_e4m3(c.v[i], c.v[i + 1], c.v[i + 4], c.v[i + 5]); };
  return {{four(first, 0), four(first, 2), four(second, 0), four(second, 2)}};
}

// Whether any of a lane column's e4m3 values, none of which is negative, is the largest one or NaN.
template <int kCount>
RTC_FN bool any_saturated(const WideMma::B (&b)[kCount], int column) {
  u32 carries = 0;
#pragma unroll
  for (int n = column; n < kCount * 4; n += 2) carries |= b[n / 4].r[n % 4] + 0x02020202;
  return carries & 0x80808080;
}

// One warp turns 8-bit [key][channel] into [channel][key], which the 8-bit wgmma cannot do for itself.
template <class Transposed, Dtype kType, int kKeys, int kChannels>
RTC_FN void transpose_bytes(Transposed& to, const SharedTile<kType, kKeys, kChannels>& from) {
  // A lane loads channels 2g and 2g + 1 of its keys. The upper half of the warp stores the odd one
  // first, which spreads the eight rows of each stored matrix over all banks.
  const u32 me = fresh_lane();
  const u32 first = me < 16 ? 0x6420 : 0x7531, second = first ^ 0x1111;
  const int row = me % 8 * 2 + (me / 8 % 2 ^ me % 8 / 4);
#pragma unroll 2
  for (int channel = 0; channel < kChannels; channel += 16) {
    u32 r[kKeys / 32][4];
#pragma unroll
    for (int n = 0; n < kKeys / 32; ++n) ldmatrix<true>(r[n], from.in_block(32 * n, channel, me, 0));
#pragma unroll
    for (int n = 0; n < kKeys / 32; ++n) {
      const u32 sorted[4] = {permute_bytes(r[n][0], r[n][1], first), permute_bytes(r[n][0], r[n][1], second),
                             permute_bytes(r[n][2], r[n][3], first), permute_bytes(r[n][2], r[n][3], second)};
      stmatrix<false>(sorted, to.in_block(channel, 32 * n, row, me / 16 * 16));
    }
  }
}

}  // namespace rtc
