// What MFMA and WMMA have in common. A lane holds one column of C, and of its 16 rows kValues consecutive ones. It
// holds the same of B, so an accumulator fragment becomes the next product's operand with no data movement.
//
// The members mean what they do in nvidia/mma.cuh.
#pragma once
#include "target/amd/instructions.cuh"

namespace rtc {

RTC_FN int lane() { return thread_index() % kLanes; }

struct ColumnLayout {
  static constexpr int kCols = 16;
  static constexpr int kLaneCols = 1;
  static constexpr int kReduceMask = kLanes - 16;
  static constexpr int kValues = 256 / kLanes;
  static constexpr int kAdjacentRows = kValues;
  static constexpr bool kKeepsSubnormals = false;  // gfx90a flushes them, and the others have not been tried

  struct B { u32 r[kValues / 2]; };
  struct C { float v[kValues]; };

  static RTC_FN int row(int i) { return lane() / 16 * kValues + i; }
  static RTC_FN constexpr int lane_row(int i) { return i; }
  static RTC_FN constexpr int lane_col(int) { return 0; }
  static RTC_FN int col(int) { return lane() % 16; }

  static RTC_FN int b_row(int i) { return row(2 * i); }
  static RTC_FN int b_col() { return lane() % 16; }

  template <class Tile>
  static RTC_FN B load_b(const Tile& tile, int row, int byte) {
    return bit_cast<B>(read<Vector<u32, kValues / 2>>(tile.in_block(row, byte, lane() % 16, 2 * b_row(0))));
  }

  template <Dtype kType>
  static RTC_FN B to_b(const C& c) {
    B b;
#pragma unroll
    for (int i = 0; i < kValues / 2; ++i)
      if constexpr (kType == Dtype::fp16 || kPacksBf16) b.r[i] = pack<kType>(c.v[2 * i], c.v[2 * i + 1]);
      else b.r[i] = permute_bytes(plus_half_ulp(c.v[2 * i]), plus_half_ulp(c.v[2 * i + 1]), 0x7632);
    return b;
  }

  // Its upper half is the nearest bf16, with ties away from zero. That takes half the instructions of ties to even.
  static RTC_FN u32 plus_half_ulp(float x) {
    return bit_cast<u32>(fmaf(bit_cast<float>(bit_cast<u32>(x) & 0xff800000), 0x1p-8f, x));
  }
};

}  // namespace rtc
