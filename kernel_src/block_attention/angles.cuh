// The RoPE angles of a `HeadVec`: two groups of four pairs, from tables or computed from the pairs' frequencies.
#pragma once
#include "block_attention/head_vec.cuh"
#include "generated/ops/block_attention/launch.cuh"
#include "tile/rope.cuh"

namespace rtc {

// sin(2 pi turns), by its Taylor series over a quarter turn. The library's sine would give the kernel a stack frame.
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

  static RTC_FN u32 first_pair(const BlockRopeParams& rope, const VecOffsets& offsets, int group) {
    return rope.interleaved ? offsets.first[group] / 2 : offsets.first[0] + 4 * group;
  }

  RTC_FN void load(const BlockRopeParams& rope, const VecOffsets& offsets, int sequence, int position, u32 column) {
    dtype = rope.cos.dtype;
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      const u32 first = column + first_pair(rope, offsets, group);
      load_group(cos[group], at(rope.cos, sequence, position, first));
      load_group(sin[group], at(rope.sin, sequence, position, first));
    }
  }

  RTC_FN void load_group(Words& words, const char* from) const {
    if (dtype == Dtype::fp32) {
      words = read<Words>(from);
    } else {
      const auto pairs = read<Vector<u32, 2>>(from);
      words[0] = pairs[0], words[1] = pairs[1];
    }
  }

  // Uses fp64 until the whole turns are removed, so that a large position loses no precision.
  RTC_FN void compute(const BlockRopeParams& rope, const VecOffsets& offsets, int position) {
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      double turns = position * 0.15915494309189535, power = rope.frequency_ratio;
      for (u32 exponent = first_pair(rope, offsets, group); exponent; exponent /= 2, power *= power)
        if (exponent % 2) turns *= power;
#pragma unroll
      for (int i = 0; i < 4; ++i, turns *= rope.frequency_ratio) {
        const float fraction = float(turns - double(i64(turns)));
        cos[group][i] = bit_cast<u32>(sine_of_turns(fraction + 0.25f));
        sin[group][i] = bit_cast<u32>(sine_of_turns(fraction));
      }
    }
  }

  RTC_FN Float4 widen(const Words& words) const {
    return dtype == Dtype::fp32 ? bit_cast<Float4>(words) : HalfType(dtype).widen(words[0], words[1]);
  }

  template <bool kInterleaved>
  RTC_FN HeadVec rotated(HeadVec x) const {
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      const RopeAngles angles(widen(cos[group]), widen(sin[group]), kInterleaved);
      angles.apply(x.vec4s[kInterleaved ? 2 * group : group], x.vec4s[kInterleaved ? 2 * group + 1 : group + 2]);
    }
    return x;
  }
};

}  // namespace rtc
