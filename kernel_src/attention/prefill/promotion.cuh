// One thread's weighted values, put by in shared memory so that its accumulators can start again from about zero.
// They are kBlocks blocks of channels, and then a block whose rows all hold the sum of the weights.
// The channels are kept as bf16, and what that rounds off stays in the accumulators.
#pragma once
#include "tile/numbers.cuh"

namespace rtc {

template <int kBlocks>
struct Bank {
  using Pair = Vector<float, WideMma::kLaneCols>;
  using Packed = Vector<u32, WideMma::kValues / 2>;

  // An odd number of quads, so that neighbouring threads do not conflict.
  Packed channels[kBlocks + kBlocks % 2];
  struct alignas(16) { Pair weight, reference; } head;

  static RTC_FN float value(const Packed& block, int i) { return half_to_float<Dtype::bf16>(block[i / 2] >> i % 2 * 16); }

  // Overwrites what was there. `reference` is the softmax's.
  RTC_FN void deposit(WideMma::C* sums, const float* reference) {
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      float* x = sums[b].v;
      Packed block;
#pragma unroll
      for (int i = 0; i < WideMma::kValues; i += 2) block[i / 2] = pack<Dtype::bf16>(x[i], x[i + 1]);
      channels[b] = block;
#pragma unroll
      for (int i = 0; i < WideMma::kValues; ++i) x[i] -= value(block, i);
    }
    head = {{{sums[kBlocks].v[0], sums[kBlocks].v[WideMma::kRun]}}, {{reference[0], reference[1]}}};
    sums[kBlocks] = {};
  }

  RTC_FN void withdraw(WideMma::C* sums, const float* reference) const {
    Pair factor;
#pragma unroll
    for (int c = 0; c < WideMma::kLaneCols; ++c) {
      factor[c] = fast_exp2(head.reference[c] - reference[c]);
      sums[kBlocks].v[c * WideMma::kRun] += head.weight[c] * factor[c];
    }
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      const Packed block = channels[b];
#pragma unroll
      for (int i = 0; i < WideMma::kValues; ++i) sums[b].v[i] += value(block, i) * factor[WideMma::lane_col(i)];
    }
  }
};

}  // namespace rtc
