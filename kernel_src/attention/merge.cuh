// Merges attention states over separate sets of keys.
#pragma once
#include "attention/denominator.cuh"
#include "generated/ops/merge_states.cuh"
#include "tile/tensor.cuh"

namespace rtc {

// Four channels of the attention output over some set of keys, with its denominator. The default is the empty set.
struct State {
  Float4 out = {};
  Denominator denominator;

  static RTC_FN State faulty() { return {{{kNaN, kNaN, kNaN, kNaN}}, {kNaN, kNaN}}; }
};

struct Merger {
  float to_log2 = 1;  // a row_max times this is in log2 units
  Float4 weighted = {};
  Denominator total;

  RTC_FN float factor(const Denominator& part, float new_max) const {
    return part.is_empty() ? 0.0f : fast_exp2((part.row_max - new_max) * to_log2);
  }

  RTC_FN void rescale_to(float new_max) {
    const float rescale = factor(total, new_max);
    weighted = map<float>(weighted, [&](float x) { return x * rescale; });
    total = {new_max, total.sum * rescale};
  }

  // An empty state is ignored, whatever its `out` holds.
  template <int kCount>
  RTC_FN void add(const State (&states)[kCount]) {
    float new_max = total.row_max;
#pragma unroll
    for (int n = 0; n < kCount; ++n) new_max = fmaxf(new_max, states[n].denominator.row_max);
    rescale_to(new_max);
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const Denominator& part = states[n].denominator;
      const float weight = part.sum * factor(part, new_max);
      total.sum += weight;
#pragma unroll
      for (int i = 0; i < 4; ++i) weighted[i] = weight == 0 ? weighted[i] : weighted[i] + weight * states[n].out[i];
    }
  }

  // Merges the states of the lanes that are a multiple of `spacing` apart.
  RTC_FN void reduce_lanes(int spacing) {
    float new_max = total.row_max;
#pragma unroll 1
    for (int bit = spacing; bit < kLanes; bit *= 2) new_max = fmaxf(new_max, shuffle(new_max, lane() ^ bit));
    rescale_to(new_max);
#pragma unroll 1
    for (int bit = spacing; bit < kLanes; bit *= 2) {  // five sums at once, so their latencies overlap
      total.sum += shuffle(total.sum, lane() ^ bit);
      weighted = map<float>(weighted, [&](float x) { return x + shuffle(x, lane() ^ bit); });
    }
  }

  RTC_FN State result() const {
    const float inverse = total.inverse_sum();
    return {map<float>(weighted, [&](float x) { return x * inverse; }), total};
  }
};

RTC_FN void store_lse(char* to, LseForm form, const Denominator& denominator) {
  if (form == LseForm::max_and_sum) write(to, denominator);
  else write(to, form == LseForm::bare && denominator.is_empty() ? kInf : denominator.lse());
}

}  // namespace rtc
