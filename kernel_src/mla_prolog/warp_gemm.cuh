// One K step of a warp-level GEMM in shared memory: how its two operands are copied, and how a warp multiplies 32
// columns of the weight.
#pragma once
#include "generated/spec.cuh"
#include "tile/shared_tile.cuh"

namespace rtc {

constexpr int kThreads = kWarps * kLanes;
constexpr int kMTiles = kTileTokens / 16;
constexpr int kColumnWarps = kTileColumns / 32, kSplitKWarps = kWarps / kColumnWarps;
constexpr int kStepGroups = kStepDepth / 32, kOwnGroups = kStepGroups / kSplitKWarps;  // of 32 values along K
using Accumulators = WideMma::C[kMTiles][2];

// A warp's part of every step. With few tokens, two warps have the same columns and divide the step's groups (split-K).
struct WarpTile {
  int k_rank = warp_in_block() / kColumnWarps, column_warp = warp_in_block() % kColumnWarps;
  int first_column = 32 * column_warp, first_group = k_rank * kOwnGroups;
};

// The block copies kRows rows of kBytes, in passes. A lane's rows are a multiple of 8 apart, so one address serves.
template <int kRows, int kBytes, bool kReadOnce = false>
struct BlockCopy {
  static constexpr int kRowThreads = kBytes / 16, kPassRows = kThreads / kRowThreads;
  static constexpr int kPasses = (kRows + kPassRows - 1) / kPassRows;
  static_assert(kThreads % kRowThreads == 0 && kPassRows % 8 == 0);

  u32 row = thread_index() / kRowThreads, byte = thread_index() % kRowThreads * 16;  // this lane's, in the first pass

  // source(first row of a pass) is this lane's address. Unless `wanted`, it copies zeros.
  template <class Tile, class Source>
  RTC_FN void start(Tile& tile, bool wanted, Source source) const {
    const auto has = [&](int pass) { return (pass + 1) * kPassRows <= kRows || row + pass * kPassRows < kRows; };
    AsyncCopy<16, kReadOnce> copies[kPasses];
    char* to = opaque(tile.at(row, byte));
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      if (has(pass)) copies[pass].start(to, source(pass * kPassRows), wanted, pass * kPassRows * 128);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      if (has(pass)) copies[pass].flush();
  }
};

// Both operands are kType. A step is 128 bytes along K.
template <Dtype kType>
struct WarpGemm {
  static constexpr int kSize = size_of(kType), kDepth = 128 / kSize;
  using Tokens = SharedTile<kType, kTileTokens, kDepth>;
  using Weights = SharedTile<kType, kDepth, kTileColumns>;

  // Operand loads move 16-bit elements, so 32 bytes come out as their even ones and their odd ones. The weight's rows
  // are stored to match the tokens', and its columns come out as two blocks of accumulators.
  static RTC_FN u32 source_row(u32 row) { return kSize == 2 ? row : row / 32 * 32 + row % 16 * 2 + row / 16 % 2; }
  static RTC_FN int column(int block, int i) {
    return kSize == 2 ? 16 * block + WideMma::row(i) : 2 * WideMma::row(i) + block;
  }

  // Calls visit(number, lane's token, column, first, second) for each pair of adjacent accumulators of an M tile.
  template <class Visit>
  static RTC_FN void for_each_pair(WideMma::C (&acc)[2], Visit visit) {
#pragma unroll
    for (int i = 0; i < WideMma::kValues; ++i)
      if constexpr (kSize == 1) visit(i, WideMma::lane_col(i), column(0, i), acc[0].v[i], acc[1].v[i]);
      else visit(i, WideMma::lane_col(i), column(i % 2, i & ~1), acc[i % 2].v[i & ~1], acc[i % 2].v[i | 1]);
  }

  // Accumulates one group of 32 values along K. The step's tokens start at byte `first` of their tile.
  template <class TokenTile>
  static RTC_FN void gemm_group(Accumulators& acc, const TokenTile& tokens, int first, const Weights& weights,
                                int group, int column) {
    const int byte = first + 32 * kSize * group;
    WideMma::A w[2][2];  // by half of the group, and block of columns
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto load = [&](int byte) { return WideMma::load_transposed(weights, 32 * group + 16 * half, byte); };
      if constexpr (kSize == 2) w[half][0] = load(2 * column), w[half][1] = load(2 * column + 32);
      else widen_operand<kType>(load(column), [&](int odd, const WideMma::A& wide) { w[half][odd] = wide; });
    }
#pragma unroll
    for (int m = 0; m < kMTiles; ++m) {
      const auto add = [&](int half, const WideMma::B& x) {
#pragma unroll
        for (int b = 0; b < 2; ++b) WideMma::accumulate<kSize == 2 ? kType : Dtype::fp16>(acc[m][b], w[half][b], x);
      };
      const WideMma::B first = WideMma::load_b(tokens, 16 * m, byte);
      if constexpr (kSize == 2) add(0, first), add(1, WideMma::load_b(tokens, 16 * m, byte + 32));
      else widen_operand<kType>(first, add);
    }
  }
};

}  // namespace rtc
