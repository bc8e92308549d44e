// Shared tiles and register fragments as the operands of wgmma.
#pragma once
#include "target/hopper/instructions.cuh"
#include "tile/shared_tile.cuh"

namespace rtc {

// The wgmma descriptor of an operand in a tile with slabs of 128 or 32 bytes. `row` must be a multiple of eight.
template <int kRows, int kSlabBytes = 128>
struct Descriptor {
  static constexpr u32 kSlabStride = kSlabBytes * kRows, kSlabSteps = kSlabBytes / 32;
  static constexpr u32 kSwizzle = kSlabBytes == 128 ? 1 : 3;
  u32 low;

  template <Dtype kType, int kWidth>
  RTC_FN Descriptor(const SharedTile<kType, kRows, kWidth, kSlabBytes>& tile, int row = 0)
      : low((shared_address(tile.bytes) + kSlabBytes * row) / 16 + (kSlabStride / 16 << 16)) {}

  // The high word gives the swizzle, and the distance from one group of eight rows to the next.
  RTC_FN u64 at_byte(u32 byte) const { return u64(kSwizzle << 30 | 8 * kSlabBytes / 16) << 32 | (low + byte / 16); }

  // The same rows from a later byte on. An operand that starts inside a slab must end in it.
  RTC_FN Descriptor from_byte(u32 byte) const {
    Descriptor rest = *this;
    rest.low += (byte / kSlabBytes * kSlabStride + byte % kSlabBytes) / 16;
    return rest;
  }

  // Step s along the GEMM's K axis. That is 32 bytes of each row of a K-major tile, or 16 rows of an MN-major one.
  RTC_FN u64 k_major(int s) const { return at_byte(s / kSlabSteps * kSlabStride + s % kSlabSteps * 32); }
  RTC_FN u64 mn_major(int s) const { return at_byte(s * 16 * kSlabBytes); }
};

template <int kCount>
RTC_FN void fence_operand(WideMma::C (&c)[kCount]) {
#pragma unroll
  for (int n = 0; n < kCount * WideMma::kValues; ++n) fence_operand(c[n / WideMma::kValues].v[n % WideMma::kValues]);
}

template <int kCount>
RTC_FN void fence_operand(WideMma::B (&b)[kCount]) {
#pragma unroll
  for (int n = 0; n < kCount * 4; ++n) fence_operand(b[n / 4].r[n % 4]);
}

RTC_FN u32 fenced(u32 x) { return fence_operand(x), x; }

// lane(), except that nothing computed from it is hoisted out of the enclosing loops, where it would hold registers.
RTC_FN u32 unhoisted_lane() { return fenced(lane()) % kLanes; }

// thread_index(), kept in a register. Reading the special register again would wait behind the queued copies.
RTC_FN u32 cached_thread_index() { return shuffle(thread_index(), lane()); }

// One warp does it.
template <Dtype kType, int kRows, int kWidth>
RTC_FN void zero_rows_outside(SharedTile<kType, kRows, kWidth>& tile, Range rows) {
  const u32 lane_id = unhoisted_lane();
#pragma unroll 1
  for (int row = lane_id / 8; row < kRows; row += 4)
#pragma unroll
    for (int slab = 0; slab < SharedTile<kType, kRows, kWidth>::kSlabs; ++slab)
      if (!rows.contains(row)) write(tile.at(row, slab * 128 + lane_id % 8 * 16), Float4{});
}

// 32 rows of accumulators as one e4m3 operand. Of each 16 keys, a lane has 2t, 2t + 1, 2t + 8 and 2t + 9, where the
// instruction expects 4t to 4t + 3. `transpose_bytes` puts V's keys in the same order.
RTC_FN WideMma::B to_e4m3_operand(const WideMma::C& first, const WideMma::C& second) {
  const auto four = [](const WideMma::C& c, int i) { return pack_e4m3(c.v[i], c.v[i + 1], c.v[i + 4], c.v[i + 5]); };
  return {{four(first, 0), four(first, 2), four(second, 0), four(second, 2)}};
}

// One warp transposes 8-bit [key][channel] into [channel][key], because FP8 wgmma takes only K-major operands.
template <class Transposed, Dtype kType, int kKeys, int kChannels>
RTC_FN void transpose_bytes(Transposed& to, const SharedTile<kType, kKeys, kChannels>& from) {
  // A lane loads channels 2g and 2g + 1 of its keys. The upper half of the warp stores the odd one
  // first, which spreads the eight rows of each stored matrix over all banks.
  const u32 lane_id = unhoisted_lane();
  const u32 first = lane_id < 16 ? 0x6420 : 0x7531, second = first ^ 0x1111;
  const int row = lane_id % 8 * 2 + (lane_id / 8 % 2 ^ lane_id % 8 / 4);

  // Loads are slow beside running wgmma, so kAhead blocks of 32 keys by 16 channels are always in flight.
  constexpr int kAhead = 2, kKeyBlocks = kKeys / 32, kBlocks = kChannels / 16 * kKeyBlocks;
  u32 loaded[kAhead + 1][4];
#pragma unroll
  for (int next = 0, n = -kAhead; n < kBlocks; ++next, ++n) {
    if (next < kBlocks)
      ldmatrix<true>(loaded[next % (kAhead + 1)],
                     from.in_block(next % kKeyBlocks * 32, next / kKeyBlocks * 16, lane_id, 0));
    if (n < 0) continue;
    const u32* r = loaded[n % (kAhead + 1)];
    const u32 sorted[4] = {permute_bytes(r[0], r[1], first), permute_bytes(r[0], r[1], second),
                           permute_bytes(r[2], r[3], first), permute_bytes(r[2], r[3], second)};
    stmatrix<false>(sorted, to.in_block(n / kKeyBlocks * 16, n % kKeyBlocks * 32, row, lane_id / 16 * 16));
  }
}

}  // namespace rtc
