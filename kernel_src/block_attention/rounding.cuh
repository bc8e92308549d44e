// The roundings of block attention: to its working type after each operation, and to the stored type at the end.
#pragma once
#include "generated/ops/block_attention/problem.cuh"
#include "generated/ops/convert.cuh"
#include "tile/numbers.cuh"

namespace rtc {

RTC_FN float with_sign(float magnitude, float of) {
  return bit_cast<float>(bit_cast<u32>(magnitude) | (bit_cast<u32>(of) & 0x80000000));
}

// fp16 or bf16. It saturates, so that an overflow leaves the softmax finite.
struct HalfType {
  Dtype dtype;

  RTC_FN explicit HalfType(Dtype dtype) : dtype(dtype) {}

  RTC_FN float widen(u32 bits) const {
    return dtype == Dtype::fp16 ? half_to_float<Dtype::fp16>(bits) : half_to_float<Dtype::bf16>(bits);
  }

  RTC_FN Float4 widen(u32 low, u32 high) const {
    return {{widen(low), widen(low >> 16), widen(high), widen(high >> 16)}};
  }

  RTC_FN u32 narrow(float low, float high) const {
    return dtype == Dtype::fp16 ? pack<Dtype::fp16>(low, high) : pack<Dtype::bf16>(low, high);
  }

  RTC_FN Float4 rounded(Float4 x) const {
    const float largest = dtype == Dtype::fp16 ? 65504.0f : 0x1.fep127f;
    x = map<float>(x, [&](float value) { return fabsf(value) > largest ? with_sign(largest, value) : value; });
    return widen(narrow(x[0], x[1]), narrow(x[2], x[3]));
  }
};

RTC_FN Float4 operator+(const Float4& x, const Float4& y) {
  return {{x[0] + y[0], x[1] + y[1], x[2] + y[2], x[3] + y[3]}};
}
RTC_FN Float4 operator*(const Float4& x, const Float4& y) {
  return {{x[0] * y[0], x[1] * y[1], x[2] * y[2], x[3] * y[3]}};
}

template <int kCount, class To>
RTC_FN void change(Float4 (&vec4s)[kCount], To to) {
#pragma unroll
  for (Float4& x : vec4s) x = map<float>(x, to);
}

// Scales and clamps the values, leaving only the rounding to nearest-even that `encode` does.
template <int kCount>
RTC_FN void apply_scale(Float4 (&vec4s)[kCount], float scale, Scaling scaling, const Rounding& rounding) {
  if (scaling == Scaling::divide) {
    // A product and one correction give the quotient, with none of a division's branches.
    const float inverse = 1 / scale;
    change(vec4s, [&](float v) {
      const float rough = v * inverse;
      return fabsf(rough) < kInf && rough != 0 ? fmaf(fmaf(-rough, scale, v), inverse, rough) : rough;
    });
  } else {
    change(vec4s, [&](float v) { return v * scale; });
  }
  if (rounding.ties_away)
    change(vec4s, [](float v) { return fabsf(v - rintf(v)) == 0.5f ? v + with_sign(0.5f, v) : v; });
  change(vec4s, [&](float v) { return clamp(v, rounding.low, rounding.high); });
}

}  // namespace rtc
