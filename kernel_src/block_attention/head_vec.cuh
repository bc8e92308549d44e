// A slice is the 16 channels of a head that one thread takes: two octets, each one 16-byte access of a 16-bit array.
// Among the rotated channels they lie half of those apart, so they hold whole pairs in either style.
#pragma once
#include "block_attention/rounding.cuh"
#include "tile/tensor.cuh"

namespace rtc {

using Words = Vector<u32, 4>;

struct Octets {
  u32 first[2];  // the same twice for the odd octet at the end of a head
  bool are_rotated;

  RTC_FN Octets(u32 slice, u32 pairs, u32 width) : are_rotated(8 * slice < pairs) {
    first[0] = are_rotated ? 8 * slice : 16 * slice;
    first[1] = are_rotated ? first[0] + pairs : min(first[0] + 8, width - 8);
  }
};

struct Slice {
  Quad quads[4];

  template <class QuadAt>
  static RTC_FN Slice of(QuadAt quad) { return {{quad(0), quad(1), quad(2), quad(3)}}; }

  // The values are of `type` already. Neither form stores anything if there is no row.
  RTC_FN void store(char* row, const Octets& octets, HalfType type) const {
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const Quad &x = quads[2 * n], &y = quads[2 * n + 1];
      const Words words = {
          {type.narrow(x[0], x[1]), type.narrow(x[2], x[3]), type.narrow(y[0], y[1]), type.narrow(y[2], y[3])}};
      if (row) write(row + 2 * octets.first[n], words);
    }
  }

  RTC_FN void store_bytes(char* row, const Octets& octets, Dtype type) const {
    const auto store_as = [&](Dtype known) {
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const Vector<u32, 2> words = {{encode_bytes(quads[2 * n], known), encode_bytes(quads[2 * n + 1], known)}};
        if (row) write(row + octets.first[n], words);
      }
    };
    if (type == Dtype::fp8_e4m3) store_as(Dtype::fp8_e4m3);
    else if (type == Dtype::int8) store_as(Dtype::int8);
    else if (type == Dtype::uint8_offset) store_as(Dtype::uint8_offset);
    else store_as(type);
  }

  RTC_FN float finite_top() const {
    float top = 0;
#pragma unroll
    for (int n = 0; n < 16; ++n) top = fmaxf(top, finite_magnitude(quads[n / 4][n % 4]));
    return top;
  }
};

// The bits of a slice. Nothing waits for them until they are widened, so the loads of several arrays overlap.
struct LoadedSlice {
  Words words[4] = {};

  RTC_FN void load(const char* row, const Octets& octets, bool has_32_bits) {
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const char* from = row + octets.first[n] * (has_32_bits ? 4 : 2);
      words[2 * n] = read<Words>(from);
      if (has_32_bits) words[2 * n + 1] = read<Words>(from + 16);
    }
  }

  RTC_FN Quad halves(int quad, HalfType type) const {
    const Words& octet = words[quad / 2 * 2];
    return type.widen(octet[quad % 2 * 2], octet[quad % 2 * 2 + 1]);
  }

  RTC_FN Quad floats(int quad) const { return bit_cast<Quad>(words[quad]); }
  RTC_FN Quad integers(int quad) const { return map<float>(words[quad], [](u32 bits) { return i32(bits); }); }
};

}  // namespace rtc
