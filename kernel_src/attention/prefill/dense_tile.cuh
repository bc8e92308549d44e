// The part of a bias or a dense mask that belongs to one KV tile, in shared memory. Its rows are the work tile's, so
// TMA loads it as it loads Q.
#pragma once
#include "tile/shared_tile.cuh"

namespace rtc {

// Sets the scores of the 16 query rows from `first_row` on to score * scale + bias.
template <int kBlocks, class Tile>
RTC_FN void scale_and_add_bias(WideMma::C (&s)[kBlocks], float scale, const Tile& bias, int first_row) {
#pragma unroll
  for (int b = 0; b < kBlocks; ++b) {
    const WideMma::B pairs = WideMma::load_b(bias, first_row, 32 * b);
#pragma unroll
    for (int i = 0; i < WideMma::kValues; ++i)
      s[b].v[i] = fmaf(s[b].v[i], scale, half_to_float<Tile::kDtype>(pairs.r[i / 2] >> i % 2 * 16));
  }
}

template <int kBlocks, class Tile>
RTC_FN void hide_where_false(WideMma::C (&s)[kBlocks], const Tile& mask, int first_row) {
#pragma unroll
  for (int b = 0; b < kBlocks; ++b) {
    const char* const keys = mask.in_block(0, 16 * b, first_row + WideMma::col(0), WideMma::row(0));
#pragma unroll
    for (int i = 0; i < WideMma::kValues; i += 2) {
      const u32 pair = read<u16>(keys + WideMma::lane_col(i) * 8 * 128 + i / 4 * 8);
      if (!(pair & 0xff)) s[b].v[i] = -kInf;
      if (!(pair & 0xff00)) s[b].v[i + 1] = -kInf;
    }
  }
}

}  // namespace rtc
