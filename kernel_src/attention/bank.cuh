// One thread's weighted values, put by in shared memory so that its accumulators can start again from zero.
// They are kBlocks blocks of channels, and then a block whose rows all hold the sum of the weights.
#pragma once
#include "target/target.cuh"

namespace rtc {

template <int kBlocks>
struct Bank {
  using Pair = Vector<float, WideMma::kLaneCols>;

  // An odd number of quads, so that neighbouring threads do not conflict.
  Quad channels[2 * kBlocks];
  struct alignas(16) { Pair weight, reference; } head;

  // Overwrites what was there. `reference` is the softmax's.
  RTC_FN void deposit(WideMma::C* sums, const float* reference) {
#pragma unroll
    for (int quad = 0; quad < 2 * kBlocks; ++quad) {
      const float* x = sums[quad / 2].v + quad % 2 * 4;
      channels[quad] = {{x[0], x[1], x[2], x[3]}};
    }
    head = {{{sums[kBlocks].v[0], sums[kBlocks].v[WideMma::kRun]}}, {{reference[0], reference[1]}}};
#pragma unroll
    for (int b = 0; b <= kBlocks; ++b) sums[b] = {};
  }

  RTC_FN void withdraw(WideMma::C* sums, const float* reference) const {
    Pair factor;
#pragma unroll
    for (int c = 0; c < WideMma::kLaneCols; ++c) {
      factor[c] = fast_exp2(head.reference[c] - reference[c]);
      sums[kBlocks].v[c * WideMma::kRun] += head.weight[c] * factor[c];
    }
#pragma unroll
    for (int quad = 0; quad < 2 * kBlocks; ++quad) {
      const Quad values = channels[quad];
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[quad / 2].v[quad % 2 * 4 + i] += values[i] * factor[WideMma::lane_col(i)];
    }
  }
};

}  // namespace rtc
