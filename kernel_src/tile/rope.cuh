// Rotary embeddings. A thread holds two quads of a head: channels `first` to `first + 3` of each half
// of the rotated channels. Those are four whole pairs whether pairs are interleaved or split, so both
// forms have one pattern of access, and a thread may write where it read.
#pragma once
#include "tile/tensor.cuh"

namespace rtc {

// The angles of a thread's four pairs. A position outside the tables gives NaN.
struct Turn {
  Quad cos, sin;
  bool interleaved;

  RTC_FN Turn(const Quad& cos, const Quad& sin, bool interleaved) : cos(cos), sin(sin), interleaved(interleaved) {}

  RTC_FN Turn(const Rotation& rotation, u64 position, u32 first) : interleaved(rotation.interleaved) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 pair = interleaved ? (first + i / 2 * rotation.half) / 2 + i % 2 : first + i;
      const bool exists = position < u64(rotation.positions) && pair < rotation.pairs;
      cos[i] = exists ? look_up(rotation.cos, position, pair) : kNaN;
      sin[i] = exists ? look_up(rotation.sin, position, pair) : kNaN;
    }
  }

  static RTC_FN float look_up(const Tensor& table, u64 position, u32 pair) {
    const char* from = at(table, position, pair);
    const bool is_fp8 = table.dtype != Dtype::fp64 && size_of(table.dtype) == 1;
    return is_fp8 ? Fp8::of(table.dtype).decode(read<u8>(from)) : load_float(from, table.dtype);
  }

  RTC_FN void turn_pair(int i, float& x, float& y) const {
    const float turned_x = x * cos[i] - y * sin[i];
    y = x * sin[i] + y * cos[i];
    x = turned_x;
  }

  RTC_FN void apply(Quad& low, Quad& high) const {
    if (interleaved) {
      turn_pair(0, low[0], low[1]);
      turn_pair(1, low[2], low[3]);
      turn_pair(2, high[0], high[1]);
      turn_pair(3, high[2], high[3]);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) turn_pair(i, low[i], high[i]);
    }
  }

  RTC_FN void apply(QuadBits& low, QuadBits& high, Dtype type) const {
    Quad x = decode(low, type), y = decode(high, type);
    apply(x, y);
    low = encode(x, type);
    high = encode(y, type);
  }
};

}  // namespace rtc
