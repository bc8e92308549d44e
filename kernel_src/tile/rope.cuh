// Rotary embeddings (RoPE). A thread holds eight channels of a head: `first` to `first + 3` of each half of the rotated
// channels. Those are four whole pairs whether pairs are interleaved or split into halves, so both styles have one
// access pattern, and a thread may write where it read.
#pragma once
#include "generated/ops/rope.cuh"
#include "tile/tensor.cuh"

namespace rtc {

// The angles of a thread's four pairs. A position outside the tables gives NaN.
struct RopeAngles {
  Float4 cos, sin;
  bool interleaved;

  RTC_FN RopeAngles(const Float4& cos, const Float4& sin, bool interleaved)
      : cos(cos), sin(sin), interleaved(interleaved) {}

  RTC_FN RopeAngles(const RotationParams& rotation, u64 position, u32 first) : interleaved(rotation.interleaved) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 pair = interleaved ? (first + i / 2 * rotation.half) / 2 + i % 2 : first + i;
      const bool exists = position < u64(rotation.positions) && pair < rotation.pairs;
      cos[i] = exists ? look_up(rotation.cos, position, pair) : kNaN;
      sin[i] = exists ? rotation.sine_sign * look_up(rotation.sin, position, pair) : kNaN;
    }
  }

  static RTC_FN float look_up(const Tensor& table, u64 position, u32 pair) {
    const char* from = at(table, position, pair);
    const bool is_fp8 = table.dtype != Dtype::fp64 && size_of(table.dtype) == 1;
    return is_fp8 ? Fp8::of(table.dtype).decode(read<u8>(from)) : load_float(from, table.dtype);
  }

  RTC_FN void rotate_pair(int i, float& x, float& y) const {
    const float rotated_x = x * cos[i] - y * sin[i];
    y = x * sin[i] + y * cos[i];
    x = rotated_x;
  }

  RTC_FN void apply(Float4& low, Float4& high) const {
    if (interleaved) {
      rotate_pair(0, low[0], low[1]);
      rotate_pair(1, low[2], low[3]);
      rotate_pair(2, high[0], high[1]);
      rotate_pair(3, high[2], high[3]);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) rotate_pair(i, low[i], high[i]);
    }
  }

  RTC_FN void apply(Bits4& low, Bits4& high, Dtype type) const {
    Float4 x = decode(low, type), y = decode(high, type);
    apply(x, y);
    low = encode(x, type);
    high = encode(y, type);
  }
};

}  // namespace rtc
