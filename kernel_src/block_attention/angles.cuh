// The rotary angles of a slice: two runs of four pairs, from tables or from the pairs' frequencies.
#pragma once
#include "block_attention/head_vec.cuh"
#include "tile/rope.cuh"

namespace rtc {

// sin(2 pi turns), by its series over a quarter turn. The library's sine would give the kernel a stack.
RTC_FN float sine_of_turns(float turns) {
  turns -= rintf(turns);
  const float x = 6.283185307f * (fabsf(turns) <= 0.25f ? turns : (turns < 0 ? -0.5f : 0.5f) - turns);
  float series = 1;
#pragma unroll
  for (int n = 10; n > 0; n -= 2) series = 1 - series * (x * x) * (1.0f / (n * (n + 1)));
  return x * series;
}

struct Angles {
  Words cos[2] = {}, sin[2] = {};
  Dtype dtype = Dtype::fp32;

  static RTC_FN u32 first_pair(const BlockRope& rope, const Octets& octets, int run) {
    return rope.interleaved ? octets.first[run] / 2 : octets.first[0] + 4 * run;
  }

  RTC_FN void load(const BlockRope& rope, const Octets& octets, int sequence, int position, u32 column) {
    dtype = rope.cos.dtype;
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const u32 first = column + first_pair(rope, octets, run);
      load_run(cos[run], at(rope.cos, sequence, position, first));
      load_run(sin[run], at(rope.sin, sequence, position, first));
    }
  }

  RTC_FN void load_run(Words& words, const char* from) const {
    if (dtype == Dtype::fp32) {
      words = read<Words>(from);
    } else {
      const auto pairs = read<Vector<u32, 2>>(from);
      words[0] = pairs[0], words[1] = pairs[1];
    }
  }

  // In fp64 until the whole turns are gone, so that a late position loses nothing.
  RTC_FN void compute(const BlockRope& rope, const Octets& octets, int position) {
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      double turns = position * 0.15915494309189535, power = rope.frequency_ratio;
      for (u32 exponent = first_pair(rope, octets, run); exponent; exponent /= 2, power *= power)
        if (exponent % 2) turns *= power;
#pragma unroll
      for (int i = 0; i < 4; ++i, turns *= rope.frequency_ratio) {
        const float part = float(turns - double(i64(turns)));
        cos[run][i] = bit_cast<u32>(sine_of_turns(part + 0.25f));
        sin[run][i] = bit_cast<u32>(sine_of_turns(part));
      }
    }
  }

  RTC_FN Quad widen(const Words& words) const {
    return dtype == Dtype::fp32 ? bit_cast<Quad>(words) : HalfType(dtype).widen(words[0], words[1]);
  }

  template <bool kInterleaved>
  RTC_FN Slice turned(Slice x) const {
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const Turn turn(widen(cos[run]), widen(sin[run]), kInterleaved);
      turn.apply(x.quads[kInterleaved ? 2 * run : run], x.quads[kInterleaved ? 2 * run + 1 : run + 2]);
    }
    return x;
  }
};

}  // namespace rtc
