// Online softmax for Mma::kCols queries, held transposed: keys and channels run down the rows of
// each fragment, and a query is a column.
#pragma once
#include "target/target.cuh"

namespace rtc {

template <int kFragments, Dtype kWeightType>
struct OnlineSoftmax {
  // Weights go to the top of fp16's range. Below 2^-14 they would lose bits, and gfx90a would drop them.
  static constexpr float kGain = kWeightType == Dtype::fp16 ? 16384 : 1;

  float reference[Mma::kLaneCols];  // weights are 2^(logit - reference)
  float sum[Mma::kLaneCols] = {};   // over this lane's keys, until `finish`
  Mma::C out[kFragments] = {};

  RTC_FN OnlineSoftmax() {
#pragma unroll
    for (int c = 0; c < Mma::kLaneCols; ++c) reference[c] = -kInf;
  }

  // Lifts each reference to the largest of the lanes' peaks. After the first few tiles that is
  // rarely needed, and one vote then replaces the shuffles and the rescaling.
  RTC_FN void raise(const float (&peak)[Mma::kLaneCols]) {
    bool rises = false;
#pragma unroll
    for (int c = 0; c < Mma::kLaneCols; ++c) rises |= peak[c] > reference[c];
    if (!warp_any(rises)) return;

    float shrink[Mma::kLaneCols];
#pragma unroll
    for (int c = 0; c < Mma::kLaneCols; ++c) {
      const float top = warp_max(fmaxf(peak[c], reference[c]), Mma::kColSpacing);
      shrink[c] = top == reference[c] ? 1.0f : fast_exp2(reference[c] - top);
      reference[c] = top;
      sum[c] *= shrink[c];
    }
#pragma unroll
    for (int f = 0; f < kFragments; ++f)
#pragma unroll
      for (int i = 0; i < 4; ++i) out[f].v[i] *= shrink[Mma::lane_col(i)];
  }

  RTC_FN float weigh(float logit, int c) {
    const float weight = logit == -kInf ? 0.0f : fast_exp2(logit - reference[c]);
    sum[c] += weight;
    return weight * kGain;
  }

  struct Totals { float lse, inverse_sum; };

  // A column that saw no key gets lse = -inf and a factor of 0.
  RTC_FN Totals finish(int c) const {
    const float total = warp_sum(sum[c], Mma::kColSpacing);
    return {(reference[c] + fast_log2(total)) * kLn2, total == 0 ? 0.0f : fast_reciprocal(total * kGain)};
  }
};

}  // namespace rtc
