// Promotion of FP8 accumulators, as in DeepGEMM. The tensor cores sum FP8 products in about 14 bits, so a thread now
// and then moves its output accumulators to shared memory, and they start again from about zero.
//
// The accumulators are kBlocks blocks of channels, and then one block whose rows all hold the sum of the probabilities.
// The channels are kept as bf16, and what that rounds off stays in the accumulators.
#pragma once
#include "tile/numbers.cuh"

namespace rtc {

template <int kBlocks>
struct PromotedSums {
  using Pair = Vector<float, WideMma::kLaneCols>;
  using Packed = Vector<u32, WideMma::kValues / 2>;

  // With `stats`, an odd number of 16-byte words, so that neighbouring threads have no bank conflicts.
  Packed channels[kBlocks + kBlocks % 2];
  struct alignas(16) { Pair row_sum, row_max; } stats;

  static RTC_FN float value(const Packed& block, int i) {
    return half_to_float<Dtype::bf16>(block[i / 2] >> i % 2 * 16);
  }

  // Overwrites what was promoted before, so `restore` that first. `row_max` is the softmax's.
  RTC_FN void promote(WideMma::C* acc_o, const float* row_max) {
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      float* x = acc_o[b].v;
      Packed block;
#pragma unroll
      for (int i = 0; i < WideMma::kValues; i += 2) block[i / 2] = pack<Dtype::bf16>(x[i], x[i + 1]);
      channels[b] = block;
#pragma unroll
      for (int i = 0; i < WideMma::kValues; ++i) x[i] -= value(block, i);
    }
    stats = {{{acc_o[kBlocks].v[0], acc_o[kBlocks].v[WideMma::kAdjacentRows]}}, {{row_max[0], row_max[1]}}};
    acc_o[kBlocks] = {};
  }

  // Adds the promoted sums back, rescaled to the current row max.
  RTC_FN void restore(WideMma::C* acc_o, const float* row_max) const {
    Pair factor;
#pragma unroll
    for (int c = 0; c < WideMma::kLaneCols; ++c) {
      factor[c] = fast_exp2(stats.row_max[c] - row_max[c]);
      acc_o[kBlocks].v[c * WideMma::kAdjacentRows] += stats.row_sum[c] * factor[c];
    }
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      const Packed block = channels[b];
#pragma unroll
      for (int i = 0; i < WideMma::kValues; ++i) acc_o[b].v[i] += value(block, i) * factor[WideMma::lane_col(i)];
    }
  }
};

}  // namespace rtc
