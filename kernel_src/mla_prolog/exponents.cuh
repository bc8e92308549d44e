// The MX scales of one step. Each token and then each column of a tile has four bytes, one per group of 32 values.
#pragma once
#include "mla_prolog/gemm_tile.cuh"
#include "mla_prolog/warp_gemm.cuh"

namespace rtc {

struct alignas(16) Exponents {
  static constexpr u32 kCount = kTileTokens + kTileColumns;

  u8 bytes[kHasExponents ? kCount : 4][4];

  RTC_FN void start_copy(const ProjectionParams& p, const GemmTile& work, u32 step) {
    const Operand& weight = p.weights[work.weight];
#pragma unroll
    for (u32 first = 0; first < kCount; first += kThreads) {
      const u32 n = first + thread_index();
      if (n >= kCount) continue;
      const u32 token = min(work.first_token + n, p.tokens - 1);
      const u32 column = min(work.first_column + n - kTileTokens, weight.width - 1);
      const char* row = n < kTileTokens ? at(p.x.exponents, token) : at(weight.exponents, column);
      AsyncCopy<4> copy;
      copy.start(bytes[n], row + 4 * step, true);
      copy.flush();
    }
  }

  // A byte of 0 counts as 0, and not as 2^-127.
  RTC_FN float scale(int n, int group) const { return bit_cast<float>(u32(bytes[n][group]) << 23); }

  RTC_FN void add(Accumulators& acc, const Accumulators& of_group, int group, int first_column) const {
#pragma unroll
    for (int n = 0; n < kMTiles * 2 * WideMma::kValues; ++n) {
      const int m = n / 2 / WideMma::kValues, b = n / WideMma::kValues % 2, i = n % WideMma::kValues;
      const int token = 16 * m + WideMma::col(WideMma::lane_col(i));
      const int column = first_column + WarpGemm<kDtype>::column(b, i);
      acc[m][b].v[i] += of_group[m][b].v[i] * (scale(token, group) * scale(kTileTokens + column, group));
    }
  }
};

}  // namespace rtc
