// The tiles and the first two products of the backward kernels that use warp-level MMA instructions.
#pragma once
#include "attention/backward/score_gradients.cuh"
#include "tile/shared_tile.cuh"

namespace rtc {

constexpr int kKeyWarps = kTileKeys / 16;

// A block's copy of a tile, in bands of rows that its warps take in turn.
template <class Tile, int kRows>
struct BlockCopy {
  static constexpr int kBand = kRows / kWarps >= 16 ? 16 : kRows / kWarps >= 8 || kLanes == 64 ? 8 : 4;
  static constexpr int kRounds = (kRows / kBand + kWarps - 1) / kWarps;
  typename Tile::template Fill<kBand, kDtype> fills[kRounds];

  static RTC_FN int first(int round) { return (round * kWarps + warp_in_block()) * kBand; }
  static RTC_FN bool exists(int round) { return kRows % (kBand * kWarps) == 0 || first(round) < kRows; }

  // Rows outside `valid` become zeros. row_at(r) is the address of a valid row.
  template <class RowAt>
  RTC_FN void start(Tile& tile, Range valid, RowAt row_at) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int row = clamp(first(round) + lane() % kBand, valid.begin, valid.end - 1);
      if (exists(round)) fills[round].start(tile, first(round), row_at(row), valid.counted_from(first(round)));
      else fills[round] = {};
    }
  }

  RTC_FN void flush() const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      if (exists(round)) fills[round].flush();
  }
};

struct KeysAndValues {
  SharedTile<kDtype, kTileKeys, kHeadDim> k;
  Conditional<kValuesInShared, SharedTile<kDtype, kTileKeys, kValueDim>, Float4>::Type v;
};

// What a step reads.
struct Queries {
  using Q = SharedTile<kDtype, kTileQueries, kHeadDim>;
  using DOut = SharedTile<kDtype, kTileQueries, kValueDim>;

  Q q;
  DOut d_out;
  RowStats stats[kQueryBlocks];
};

RTC_FN const char* key_row(const Tensor& t, const KeyTile& tile, int row) {
  return at(t, tile.k_row, tile.first_slot + row, tile.kv_head);
}

template <class Tile>
RTC_FN void copy_keys(Tile& to, const Tensor& from, const KeyTile& tile) {
  BlockCopy<Tile, kTileKeys> copy;
  copy.start(to, tile.valid, [&](int row) { return key_row(from, tile, row); });
  copy.flush();
}

RTC_FN void copy_keys(Float4&, const Tensor&, const KeyTile&) {}

struct QueriesCopy {
  static constexpr u32 kStatsThreads = kQueryBlocks * sizeof(RowStats) / sizeof(Float4);
  BlockCopy<Queries::Q, kTileQueries> q;
  BlockCopy<Queries::DOut, kTileQueries> d_out;
  Float4 stats;

  RTC_FN void start(Queries& to, const BackwardParams& p, const KeyTile& tile, const Step& step) {
    const auto rows_of = [&](const Tensor& t) {
      return [&](int row) { return at(t, tile.slice.q_row, step.first_token + row, step.head); };
    };
    stats = tile.load_stats(p, step, thread_index() % kStatsThreads);
    q.start(to.q, {0, tile.tokens_in(step)}, rows_of(p.q));
    d_out.start(to.d_out, {0, tile.tokens_in(step)}, rows_of(p.d_out));
  }

  RTC_FN void flush(Queries& to) const {
    q.flush();
    d_out.flush();
    if (thread_index() < kStatsThreads) reinterpret_cast<Float4*>(to.stats)[thread_index()] = stats;
  }
};

// Afterwards the whole block sees all that was copied.
RTC_FN void finish_copies() {
  commit_copies();
  wait_for_copies<0>();
  sync_block();
}

// The first key and the first token of a warp's scores, within their tiles.
struct ScoreCorner {
  int row, token;
};

// s = queries keys^T, where key_operand(step) gives 16 channels of the warp's keys.
template <int kUnroll, class QueryTile, class KeyOperand>
RTC_FN void gemm_scores(ScoreTile& s, const QueryTile& queries, int first_token, KeyOperand key_operand) {
#pragma unroll
  for (int b = 0; b < kScoreBlocks; ++b) s[b] = {};
#pragma unroll kAsyncCopy ? kUnroll : 2
  for (int step = 0; step < QueryTile::kSteps; ++step) {
    const WideMma::B keys = key_operand(step);
#pragma unroll
    for (int b = 0; b < kScoreBlocks; ++b)
      WideMma::accumulate<kDtype>(s[b], WideMma::load(queries, first_token + 16 * b, 32 * step), keys);
  }
  finish_products(s);
}

RTC_FN void gemm_qk(ScoreTile& s, const Queries& queries, const KeysAndValues& keys, ScoreCorner first) {
  const auto key_operand = [&](int step) { return WideMma::load_b(keys.k, first.row, 32 * step); };
  gemm_scores<8>(s, queries.q, first.token, key_operand);
}

template <class Tile>
RTC_FN WideMma::B value_operand(const Tile& values, const BackwardParams&, const KeyTile&, int first_row, int step) {
  return WideMma::load_b(values, first_row, 32 * step);
}

// Straight from global memory. A word of an operand lies where a pair of accumulators does.
RTC_FN WideMma::B value_operand(const Float4&, const BackwardParams& p, const KeyTile& tile, int first_row, int step) {
  WideMma::B operand;
#pragma unroll
  for (int i = 0; i < WideMma::kValues; i += 2) {
    const int row = first_row + WideMma::col(WideMma::lane_col(i)), channel = 16 * step + WideMma::row(i);
    const bool exists = tile.valid.contains(row) && channel < kValueDim;
    operand.r[i / 2] = exists ? read<u32>(key_row(p.v, tile, row) + 2 * channel) : 0;
  }
  return operand;
}

RTC_FN void gemm_dp(ScoreTile& dp, const Queries& queries, const KeysAndValues& keys, const BackwardParams& p,
                    const KeyTile& tile, ScoreCorner first) {
  const auto key_operand = [&](int step) { return value_operand(keys.v, p, tile, first.row, step); };
  constexpr int kUnroll = kScoreBlocks < 4 ? 8 : 4;  // P is in registers too, and more would spill
  gemm_scores<kUnroll>(dp, queries.d_out, first.token, key_operand);
}

}  // namespace rtc
