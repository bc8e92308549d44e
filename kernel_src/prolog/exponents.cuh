// The MX scales that a lane needs for its runs of one step: a byte for each run, of its tokens and of its columns.
#pragma once
#include "prolog/item.cuh"
#include "prolog/panel.cuh"

namespace rtc {

struct Exponents {
  static constexpr int kCols = WideMma::kLaneCols, kRows = WideMma::kValues / kCols, kPairs = (kOwnRuns + 1) / 2;

  u16 tokens[kGroups][kCols][kPairs], columns[2][kRows][kPairs];

  // Past the end, where the values are zeros, any real scale will do.
  RTC_FN void load(const Projection& p, const Item& item, int step, const Share& share) {
    const u32 first_run = step * kRuns + share.first_run;
    const auto load_row = [&](u16 (&to)[kPairs], const Tensor& from, u32 row, u32 rows) {
#pragma unroll
      for (int n = 0; n < kPairs; ++n)
        to[n] = read<u16>(at(from, min(row, rows - 1)) + min(first_run + 2 * n, p.depth / 32 - 2));
    };
    const Operand& weight = p.weights[item.weight];
#pragma unroll
    for (int g = 0; g < kGroups; ++g)
#pragma unroll
      for (int c = 0; c < kCols; ++c)
        load_row(tokens[g][c], p.x.exponents, item.first_token + 16 * g + WideMma::col(c), p.tokens);
#pragma unroll
    for (int n = 0; n < 2 * WideMma::kValues; ++n) {
      const int b = n / WideMma::kValues, i = n % WideMma::kValues;
      const u32 column = item.first_column + share.first_column + Panel<kDtype>::column(b, i);
      if (WideMma::lane_col(i) == 0) load_row(columns[b][WideMma::lane_row(i)], weight.exponents, column, weight.width);
    }
  }

  static RTC_FN float scale(const u16 (&bytes)[kPairs], int run) {
    return bit_cast<float>(max((u32(bytes[run / 2]) >> run % 2 * 8 & 0xff) << 23, 1u << 22));  // the last is 2^-127
  }

  RTC_FN void add(Sums& sums, const Sums& of_run, int run) const {
#pragma unroll
    for (int n = 0; n < kGroups * 2 * WideMma::kValues; ++n) {
      const int g = n / 2 / WideMma::kValues, b = n / WideMma::kValues % 2, i = n % WideMma::kValues;
      const float both = scale(tokens[g][WideMma::lane_col(i)], run) * scale(columns[b][WideMma::lane_row(i)], run);
      sums[g][b].v[i] += of_run[g][b].v[i] * both;
    }
  }
};

}  // namespace rtc
