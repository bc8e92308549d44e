// The work tiles of the MLA prolog's GEMMs, and where their results go.
//
// A work tile is a tile of tokens times a tile of one weight's columns, over one split of the K axis (split-K). In the
// up projection the columns are one head's, and there is one split. Its nope part is then multiplied by that head's
// w_uk.
#pragma once
#include "attention/epilogue.cuh"
#include "generated/ops/mla_prolog/project.cuh"
#include "generated/spec.cuh"

namespace rtc {

constexpr bool kIsUp = kNopeDim > 0;
constexpr int kHeadColumns = kNopeDim + kRopeDim;

struct GemmTile {
  u32 first_token, first_column, weight, split, head;
  Range steps;  // along K, of kStepDepth values each

  // Consecutive tiles share the larger operand: a tile of x in the down projection, and a head's weights in the up one.
  RTC_FN GemmTile(const ProjectionParams& p, u32 n) {
    const u32 tiles = p.token_tiles * p.column_tiles, tile = n % tiles;
    const u32 column_tile = kIsUp ? tile / p.token_tiles : tile % p.column_tiles;
    first_token = (kIsUp ? tile % p.token_tiles : tile / p.column_tiles) * kTileTokens;
    head = column_tile;
    weight = !kIsUp && column_tile >= p.first_weight_tiles;
    first_column = kIsUp ? head * kHeadColumns : (column_tile - weight * p.first_weight_tiles) * kTileColumns;
    split = n / tiles;
    const u32 all = ceil_div<u32>(p.depth, kStepDepth);
    steps = {int(split * all / p.splits), int((split + 1) * all / p.splits)};
  }

  // Stores two adjacent results of the down projection. `token` and `column` count from the tile's first.
  RTC_FN void store_down(const ProjectionParams& p, u32 token, u32 column, float x, float y) const {
    token += first_token, column += first_column;
    if (token < p.tokens && column < p.weights[weight].width)
      write(at(p.out, split, token) + 4 * (column + weight * p.weights[0].width), Vector<float, 2>{{x, y}});
  }

  // The epilogue that stores the absorbed queries of 16 tokens.
  RTC_FN Epilogue epilogue(const ProjectionParams& p, u32 token) const {
    Epilogue epilogue;
#pragma unroll
    for (int c = 0; c < WideMma::kLaneCols; ++c) {
      const u32 mine = first_token + token + WideMma::col(c);
      epilogue.to[c] = at(p.out, mine, head), epilogue.factor[c] = 1, epilogue.exists[c] = mine < p.tokens;
    }
    return epilogue;
  }
};

// Applies RoPE to kCount adjacent pairs of a token's rope part, from pair `first` on. The result is stored in halves.
template <int kCount>
struct PairRotation {
  using Halves = Vector<u16, kCount>;

  Halves cos[2], sin[2];

  RTC_FN void load(const ProjectionParams& p, const GemmTile& work, u32 token, u32 first) {
    token = min(work.first_token + token, p.tokens - 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      cos[half] = read<Halves>(at(p.cos, token) + 2 * first + half * kRopeDim);
      sin[half] = read<Halves>(at(p.sin, token) + 2 * first + half * kRopeDim);
    }
  }

  RTC_FN void store(const ProjectionParams& p, const GemmTile& work, u32 token, u32 first,
                    const float (&x)[2 * kCount]) const {
    token += work.first_token;
    if (token >= p.tokens) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Vector<float, kCount> y;
      Halves rounded;
#pragma unroll
      for (int m = 0; m < kCount; ++m) {
        const float own = x[2 * m + half], other = half ? x[2 * m] : -x[2 * m + 1];
        y[m] = own * half_to_float<Dtype::bf16>(cos[half][m]) + other * half_to_float<Dtype::bf16>(sin[half][m]);
        rounded[m] = pack<Dtype::bf16>(y[m], 0);
      }
      char* row = at(p.rope_out, token, work.head);
      const u32 channel = half * kRopeDim / 2 + first;
      if (p.rope_out.dtype == Dtype::fp32) write(row + 4 * channel, y);
      else write(row + 2 * channel, rounded);
    }
  }
};

}  // namespace rtc
