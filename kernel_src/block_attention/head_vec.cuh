// A `HeadVec` is the 16 channels of a head that one thread takes: two halves of 8, each one 16-byte access of a 16-bit
// array. Among the rotated channels the halves lie `pairs` apart, so they hold whole pairs in either RoPE style.
#pragma once
#include "block_attention/rounding.cuh"
#include "tile/tensor.cuh"

namespace rtc {

using Words = Vector<u32, 4>;

struct VecOffsets {
  u32 first[2];  // channel of each half; both are the same if only 8 channels of the head are left
  bool are_rotated;

  RTC_FN VecOffsets(u32 vec, u32 pairs, u32 width) : are_rotated(8 * vec < pairs) {
    first[0] = are_rotated ? 8 * vec : 16 * vec;
    first[1] = are_rotated ? first[0] + pairs : min(first[0] + 8, width - 8);
  }
};

struct HeadVec {
  Float4 vec4s[4];

  template <class Vec4At>
  static RTC_FN HeadVec of(Vec4At vec4) { return {{vec4(0), vec4(1), vec4(2), vec4(3)}}; }

  // The values are already rounded to `type`. Neither this nor store_bytes stores anything if `row` is null.
  RTC_FN void store(char* row, const VecOffsets& offsets, HalfType type) const {
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const Float4 &x = vec4s[2 * n], &y = vec4s[2 * n + 1];
      const Words words = {
          {type.narrow(x[0], x[1]), type.narrow(x[2], x[3]), type.narrow(y[0], y[1]), type.narrow(y[2], y[3])}};
      if (row) write(row + 2 * offsets.first[n], words);
    }
  }

  RTC_FN void store_bytes(char* row, const VecOffsets& offsets, Dtype type) const {
    const auto store_as = [&](Dtype known) {
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const Vector<u32, 2> words = {{encode_bytes(vec4s[2 * n], known), encode_bytes(vec4s[2 * n + 1], known)}};
        if (row) write(row + offsets.first[n], words);
      }
    };
    if (type == Dtype::fp8_e4m3) store_as(Dtype::fp8_e4m3);
    else if (type == Dtype::int8) store_as(Dtype::int8);
    else if (type == Dtype::uint8_offset) store_as(Dtype::uint8_offset);
    else store_as(type);
  }

  RTC_FN float amax() const {
    float largest = 0;
#pragma unroll
    for (int n = 0; n < 16; ++n) largest = fmaxf(largest, finite_abs(vec4s[n / 4][n % 4]));
    return largest;
  }
};

// The stored bits of a `HeadVec`. Nothing waits for them until they are widened, so the loads of several arrays
// overlap.
struct RawHeadVec {
  Words words[4] = {};

  RTC_FN void load(const char* row, const VecOffsets& offsets, bool has_32_bits) {
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const char* from = row + offsets.first[n] * (has_32_bits ? 4 : 2);
      words[2 * n] = read<Words>(from);
      if (has_32_bits) words[2 * n + 1] = read<Words>(from + 16);
    }
  }

  RTC_FN Float4 halves(int vec4, HalfType type) const {
    const Words& half = words[vec4 / 2 * 2];
    return type.widen(half[vec4 % 2 * 2], half[vec4 % 2 * 2 + 1]);
  }

  RTC_FN Float4 floats(int vec4) const { return bit_cast<Float4>(words[vec4]); }
  RTC_FN Float4 integers(int vec4) const { return map<float>(words[vec4], [](u32 bits) { return i32(bits); }); }
};

}  // namespace rtc
