// The roundings of block attention: to its working type after each step, and to the stored type at the end.
#pragma once
#include "generated/block_params.cuh"
#include "tile/numbers.cuh"

namespace rtc {

// fp16 or bf16. It saturates, so that an overflow leaves the softmax finite.
struct HalfType {
  bool is_fp16;

  RTC_FN explicit HalfType(Dtype type) : is_fp16(type == Dtype::fp16) {}

  RTC_FN float widen(u32 bits) const {
    return is_fp16 ? half_to_float<Dtype::fp16>(bits) : half_to_float<Dtype::bf16>(bits);
  }

  RTC_FN Quad widen(u32 low, u32 high) const {
    return {{widen(low), widen(low >> 16), widen(high), widen(high >> 16)}};
  }

  RTC_FN u32 narrow(float low, float high) const {
    return is_fp16 ? pack<Dtype::fp16>(low, high) : pack<Dtype::bf16>(low, high);
  }

  RTC_FN Quad rounded(Quad x) const {
    const float largest = is_fp16 ? 65504.0f : 0x1.fep127f;
    x = map<float>(x, [&](float value) { return clamp(value, -largest, largest); });
    return widen(narrow(x[0], x[1]), narrow(x[2], x[3]));
  }
};

RTC_FN Quad operator+(const Quad& x, const Quad& y) { return {{x[0] + y[0], x[1] + y[1], x[2] + y[2], x[3] + y[3]}}; }
RTC_FN Quad operator*(const Quad& x, const Quad& y) { return {{x[0] * y[0], x[1] * y[1], x[2] * y[2], x[3] * y[3]}}; }

// What is left for `encode` to round to nearest-even.
RTC_FN Quad scaled(const Quad& x, float scale, Scaling scaling, const Rounding& rounding) {
  return map<float>(x, [&](float value) {
    value = scaling == Scaling::divide ? value / scale : value * scale;
    if (rounding.ties_away && fabsf(value - rintf(value)) == 0.5f) value += value < 0 ? -0.5f : 0.5f;
    return clamp(value, rounding.low, rounding.high);
  });
}

}  // namespace rtc
