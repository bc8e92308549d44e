// Stores a warp's accumulators, whose 16 columns are rows of an array in global memory.
#pragma once
#include "target/target.cuh"

namespace rtc {

struct RowStore {
  static constexpr int kCols = WideMma::kLaneCols, kAdjacentRows = WideMma::kAdjacentRows;

  // For each of the lane's columns.
  char* to[kCols];
  float factor[kCols];
  bool exists[kCols];

  // Stores kBlocks * 16 channels from `first_channel` on, of rows that are `width` wide, as kHalfType or fp32.
  template <Dtype kHalfType, int kBlocks, int kMostAtOnce = 4>
  RTC_FN void store(const WideMma::C* out, int first_channel, int width, Dtype type, WideMma::Scratch& scratch) const {
    constexpr int kPairs = ceil_div(kBlocks, 2), kRun = kAdjacentRows < 4 ? kAdjacentRows : 4;
    const bool is_whole = kBlocks % 2 == 0 && width % (16 * kBlocks) == 0;
    const auto is_wanted = [&](int c, int channel) {
      return exists[c] && (is_whole || channel < min(16 * kBlocks, width - first_channel));
    };
    if (type == Dtype::fp32) {
#pragma unroll
      for (int b = 0; b < kBlocks; ++b)
#pragma unroll
        for (int i = 0; i < WideMma::kValues; i += kRun) {
          const int c = WideMma::lane_col(i), channel = 16 * b + WideMma::row(i);
          // fmaf, because the compiler would share plain products with the 16-bit path and compute them all at once.
          Vector<float, kRun> values;
#pragma unroll
          for (int r = 0; r < kRun; ++r) values[r] = fmaf(out[b].v[i + r], factor[c], 0.0f);
          if (is_wanted(c, channel)) write(to[c] + 4 * (first_channel + channel), values);
        }
      return;
    }

    if constexpr (kAdjacentRows == 8) {  // a lane has 16 consecutive bytes as it is
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) {
        Vector<u32, 4> words;
#pragma unroll
        for (int i = 0; i < 4; ++i)
          words[i] = pack<kHalfType>(out[b].v[2 * i] * factor[0], out[b].v[2 * i + 1] * factor[0]);
        const int channel = 16 * b + WideMma::row(0);
        if (is_wanted(0, channel)) write(to[0] + 2 * (first_channel + channel), words);
      }
      return;
    }

    // A store costs the same whatever its width, so the lanes first exchange values until each has 16 consecutive
    // bytes. Stores would hold up the exchanges behind them, so as many exchanges go first as there are registers for.
    constexpr int kBatch = kPairs < kMostAtOnce ? kPairs : kMostAtOnce;
#pragma unroll
    for (int first = 0; first < kPairs; first += kBatch) {
      Vector<u32, 4> words[kBatch][kCols];
#pragma unroll
      for (int pair = first; pair < min(first + kBatch, kPairs); ++pair) {
#pragma unroll
        for (int n = 0; n < 2 * WideMma::kValues; n += 2) {
          const int half = n / WideMma::kValues, i = n % WideMma::kValues, c = WideMma::lane_col(i);
          const float* x = out[min(2 * pair + half, kBlocks - 1)].v + i;
          const u32 word = pack<kHalfType>(x[0] * factor[c], x[1] * factor[c]);
          words[pair - first][c][2 * half + WideMma::lane_row(i) / 2] = word;
        }
#pragma unroll
        for (int c = 0; c < kCols; ++c) WideMma::exchange_for_store(words[pair - first][c], scratch);
      }
#pragma unroll
      for (int c = 0; c < kCols; ++c)
#pragma unroll
        for (int pair = first; pair < min(first + kBatch, kPairs); ++pair) {
          const int channel = 32 * pair + WideMma::row(0) * 8 / kAdjacentRows;
          if (is_wanted(c, channel)) write(to[c] + 2 * (first_channel + channel), words[pair - first][c]);
        }
    }
  }
};

}  // namespace rtc
