// The end of attention for one warp's sixteen rows: from the weighted values to memory.
#pragma once
#include "attention/merge.cuh"
#include "attention/softmax.cuh"
#include "attention/tile_scheduler.cuh"

namespace rtc {

struct ResultRows {
  static constexpr int kCols = WideMma::kLaneCols, kRun = WideMma::kRun;

  char* to[kCols];
  float factor[kCols];
  bool exists[kCols];

  ResultRows() = default;

  // With `has_sums`, every row of `sums` holds what to divide by.
  template <class Block>
  RTC_FN ResultRows(const Block& block, bool stores_lse, const WideMma::C& sums = {}, bool has_sums = false) {
    const Output& output = block.p.output;
    const Work& work = block.work;
    State states[kCols];
#pragma unroll
    for (int c = 0; c < kCols; ++c) {
      const Denominator denominator = block.softmax.finish(c);
      const float inverse_sum = reciprocal_or_zero(has_sums ? sums.v[c * kRun] : denominator.sum);
      states[c] = work.task.faulty ? State::faulty() : State{{{inverse_sum * work.v_scale}}, denominator};
    }
    const auto row_of = [&](int c) { return TileRow(block.p.tiling, block.first_row + WideMma::col(c)); };
    if (output.sinks.data && work.split == 0 && !work.task.faulty)
#pragma unroll
      for (int c = 0; c < kCols; ++c) states[c] = with_sink(output, work.first_head + row_of(c).head, states[c]);
#pragma unroll
    for (int c = 0; c < kCols; ++c) {
      exists[c] = row_of(c).token < u32(work.task.tokens);
      to[c] = output.out.data + work.out + row_of(c).offset_in(output.out);
      factor[c] = states[c].out[0];
    }
    if (output.lse.data && stores_lse && WideMma::row(0) == 0)
#pragma unroll
      for (int c = 0; c < kCols; ++c)
        if (exists[c])
          store_lse(output.lse.data + work.lse + row_of(c).offset_in(output.lse), output.lse_form,
                    states[c].denominator);
  }

  // Stores kBlocks * 16 channels from `first_channel` on, of rows that are kWidth wide, as kHalfType or fp32.
  template <Dtype kHalfType, int kWidth, int kBlocks, int kMostAtOnce = 4>
  RTC_FN void store(const WideMma::C* out, int first_channel, Dtype type, WideMma::Scratch& scratch) const {
    constexpr int kPairs = ceil_div(kBlocks, 2);
    constexpr bool kIsWhole = kBlocks % 2 == 0 && kWidth % (16 * kBlocks) == 0;
    const auto is_wanted = [&](int c, int channel) {
      return exists[c] && (kIsWhole || channel < min(16 * kBlocks, kWidth - first_channel));
    };
    if (type == Dtype::fp32) {
#pragma unroll
      for (int b = 0; b < kBlocks; ++b)
#pragma unroll
        for (int i = 0; i < WideMma::kValues; i += kRun) {
          const int c = WideMma::lane_col(i), channel = 16 * b + WideMma::row(i);
          // With a plain product, the compiler shares these with the 16-bit stores and makes them all at once.
          Vector<float, kRun> run;
#pragma unroll
          for (int r = 0; r < kRun; ++r) run[r] = fmaf(out[b].v[i + r], factor[c], 0.0f);
          if (is_wanted(c, channel)) write(to[c] + 4 * (first_channel + channel), run);
        }
      return;
    }

    // A store costs the same whatever its width, so lanes first trade their short runs for 16 bytes each.
    // Stores would hold up the trades behind them, so as many go first as there are registers for.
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
        for (int c = 0; c < kCols; ++c) WideMma::join_runs(words[pair - first][c], scratch);
      }
#pragma unroll
      for (int c = 0; c < kCols; ++c)
#pragma unroll
        for (int pair = first; pair < min(first + kBatch, kPairs); ++pair) {
          const int channel = 32 * pair + WideMma::row(0) * 8 / kRun;
          if (is_wanted(c, channel)) write(to[c] + 2 * (first_channel + channel), words[pair - first][c]);
        }
    }
  }
};

}  // namespace rtc
