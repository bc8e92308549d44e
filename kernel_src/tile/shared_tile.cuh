// A tile of cache rows in shared memory: how it is laid out, filled and read as matrix operands.
#pragma once
#include "tile/numbers.cuh"
#include "tile/widen.cuh"

namespace rtc {

// Rows are cut into slabs of 128 bytes (64 for short rows), and the 16-byte chunks of a slab row
// are permuted by the row number, so that eight rows of one column fall into different banks.
template <Dtype kType, int kRows, int kWidth>
struct SharedTile {
  static constexpr bool kBytewise = size_of(kType) == 1;
  static constexpr int kRowBytes = kWidth * size_of(kType);
  static constexpr int kSlabBytes = kRowBytes > 64 ? 128 : 64;
  static constexpr int kSlabs = ceil_div(kRowBytes, kSlabBytes);

  // A step is the 32 bytes of one operand load: one fragment of 16 channels, or two of 8-bit data.
  static constexpr int kSteps = ceil_div(kRowBytes, 32);
  static constexpr int kStepFragments = kBytewise ? 2 : 1;
  static constexpr int kFragments = kSteps * kStepFragments;
  static_assert(kRowBytes % 16 == 0 && kRows % 16 == 0 && kRows <= kLanes);

  alignas(128) char bytes[kSlabs * kRows * kSlabBytes];

  static RTC_FN u32 offset(u32 row, u32 byte) {
    const u32 twist = row * kSlabBytes / 128 % (kSlabBytes / 16) * 16;
    return (byte / kSlabBytes * kRows + row) * kSlabBytes + (byte % kSlabBytes ^ twist);
  }

  RTC_FN const char* at(int row, int byte) const { return bytes + offset(row, byte); }

  static constexpr int kRowLanes = kSlabBytes / 16;  // that copy a row together
  static constexpr int kPasses = kRows * kRowLanes / kLanes;

  struct [[nodiscard]] Copies {
    AsyncCopy<16, true> of[kPasses * kSlabs];
    RTC_FN void release() const {
#pragma unroll
      for (int n = 0; n < kPasses * kSlabs; ++n) of[n].release();
    }
  };

  // Starts copying `count` rows, where lane r knows the address of row r. Later rows, and the
  // rest of the last step, become zeros: a weight of 0 would not hide a stale NaN.
  RTC_FN Copies start_filling(const char* lane_row, int count) {
    Copies copies;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = pass * (kLanes / kRowLanes) + lane() / kRowLanes;
      const char* source = shuffle(lane_row, row);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const int byte = slab * kSlabBytes + lane() % kRowLanes * 16;
        const bool in_row = (slab + 1) * kSlabBytes <= kRowBytes || byte < kRowBytes;
        copies.of[pass * kSlabs + slab].start(
            bytes + offset(row, byte), source + (in_row ? byte : 0), in_row && row < count);
      }
    }
    return copies;
  }

  // The channel behind unit `unit` of a fragment. Operand loads move 16-bit units, so 8-bit data
  // comes out as the even channels of a step and then the odd ones. Nothing puts them back in
  // order: q is loaded to match K, and the output is stored to match V.
  static RTC_FN constexpr int channel(int fragment, int unit) {
    return kBytewise ? fragment / 2 * 32 + unit * 2 + fragment % 2 : fragment * 16 + unit;
  }

  // Calls use(fragment, operand) for the 16 rows from `row` on, as [row][channel] or transposed.
  template <bool kTransposed, class Use>
  RTC_FN void for_each_fragment(int row, Use use) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Mma::A raw = kTransposed ? Mma::load_transposed(*this, row, step * 32) : Mma::load(*this, row, step * 32);
      if constexpr (kBytewise) {
        Mma::A even, odd;
#pragma unroll
        for (int i = 0; i < Mma::kRegsA; ++i) {
          even.r[i] = widen<kType, 0>(raw.r[i]);
          odd.r[i] = widen<kType, 1>(raw.r[i]);
        }
        use(2 * step, even);
        use(2 * step + 1, odd);
      } else {
        use(step, raw);
      }
    }
  }
};

}  // namespace rtc
