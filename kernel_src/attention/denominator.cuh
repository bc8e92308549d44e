// The softmax denominator, by which results over separate sets of keys are merged.
#pragma once
#include "target/target.cuh"

namespace rtc {

// Multiplied by log2(e), a mask value of the most negative float would overflow. So from a magnitude of about 9e37 on,
// logits in log2 units grow at half the rate of natural ones, which keeps them finite and in order.
constexpr float kHugeLogitOffset = 0x1p126f;

RTC_FN float to_log2_units(float logit) {
  return fminf(fmaxf(logit * kLog2E, 0.5f * logit - kHugeLogitOffset), 0.5f * logit + kHugeLogitOffset);
}

RTC_FN float to_natural_units(float logit) {
  const float magnitude = fminf(fmaxf(fabsf(logit) * kLn2, 2 * (fabsf(logit) - kHugeLogitOffset)), kLargestFloat);
  return !(fabsf(logit) < kInf) ? logit : logit < 0 ? -magnitude : magnitude;
}

RTC_FN float reciprocal_or_zero(float x) { return fast_reciprocal(x == 0 ? kInf : x); }

// The denominator is sum * 2^row_max, where row_max need not be the exact maximum (see OnlineSoftmax). A single LSE
// would not do: beside a huge row_max, log(sum) is rounded away, and with it the number of keys. The default value
// stands for no keys.
struct alignas(8) Denominator {
  float row_max = -kInf, sum = 0;

  static RTC_FN Denominator of_one_key(float logit) { return {to_log2_units(logit), logit == -kInf ? 0.0f : 1.0f}; }

  RTC_FN bool is_empty() const { return sum == 0; }
  RTC_FN float inverse_sum() const { return reciprocal_or_zero(sum); }
  RTC_FN float lse() const { return to_natural_units(row_max + fast_log2(sum)); }
};

}  // namespace rtc
