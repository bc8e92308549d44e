// A decode warp's main loop and epilogue. paged_decode.cu explains them, and sparse/sparse_decode.cu shares them.
//
// A kernel chooses its keys by two types: a cursor, which tells a `KvReader` where each tile's rows lie, and a `Tile`,
// which gives their scores positions and a mask.
#pragma once
#include "attention/decode/queries.cuh"
#include "attention/scores.cuh"
#include "attention/softmax.cuh"
#include "attention/decode/warps.cuh"

namespace rtc {

constexpr int kMTiles = kQueryRows / Mma::kCols;
constexpr int kKeyBlocks = kTileKeys / 16;

template <class Cursor>
using Reader = KvReader<Stage, Cursor, kHasScoreMods, kLoadsAhead>;
using Q = Queries<Stage::K, kDtype, kHeadDim, kMTiles>;
constexpr Dtype kOperandType = Q::kOperandType;
using Scores = TileScores<Mma, kTileKeys, const Query*, kHasScoreMods>;
// NVFP4 is bound by instructions and not by memory, so it gains from skipping small rescales.
constexpr int kRescaleThreshold = kKvDtype == Dtype::nvfp4 ? 4 : 0;
using Softmax = OnlineSoftmax<Mma, kOperandType, kRescaleThreshold>;

// One head tile's attention over some of the keys of one slice.
struct Attention {
  const DecodeParams& p;
  const SeqSlice& slice;
  const HeadTile& head_tile;
  Q q;
  Query queries[kMTiles][Mma::kLaneCols];
  float scales[kMTiles][Mma::kLaneCols], v_scale;
  Range unmasked;  // the keys that need no mask
  Softmax softmax[kMTiles];
  Mma::C acc_o[kMTiles][Stage::V::kFragments] = {};

  RTC_FN Attention(const DecodeParams& p, const SeqSlice& slice, const HeadTile& head_tile)
      : p(p), slice(slice), head_tile(head_tile) {
    const Tree tree = {p.scoring.tree_mask, slice};
    const auto of_sequence = [&](const Tensor& scale) { return load_scale(scale, slice.sequence, head_tile.kv_head); };
    const float q_scale = of_sequence(p.q_scale), k_scale = of_sequence(p.cache.k_scale) * Stage::kUnit;
    const int active_rows = head_tile.rows(slice.active_tokens);
    v_scale = of_sequence(p.cache.v_scale) * Stage::kUnit;
    unmasked = unmasked_keys(p.batch, slice, {0, slice.tokens}, kHasScoreMods && tree.exists());
#pragma unroll
    for (int m = 0; m < kMTiles; ++m) {
      const int q_row = m * Mma::kCols + Mma::b_col();
      if (q_row < active_rows) q.load(m, at(p.q, slice.q_row, head_tile.token(q_row), head_tile.head(q_row)));
#pragma unroll
      for (int c = 0; c < Mma::kLaneCols; ++c) {
        const int row = m * Mma::kCols + Mma::col(c), head = head_tile.head(row);
        const int token = row < active_rows ? head_tile.token(row) : 0;
        queries[m][c] = {token, head, slice.position + (kHasScoreMods ? tree.depth(token) : token), row < active_rows};
        scales[m][c] = load_scale(p.q_token_scale, slice.q_row, token, head) * q_scale * k_scale;
      }
    }
  }

  // Separate from the constructor, because it waits for the loads of the queries.
  RTC_FN void convert_queries() {
    const float q_factor = q.convert(), scale = p.scoring.scale * (has_score_mods() ? 1 : kLog2E);
#pragma unroll
    for (int m = 0; m < kMTiles; ++m)
#pragma unroll
      for (int c = 0; c < Mma::kLaneCols; ++c)
        scales[m][c] = queries[m][c].attends ? scales[m][c] * scale * q_factor : 0;
  }

  RTC_FN bool has_score_mods() const {
    const Scoring& scoring = p.scoring;
    if (!kHasScoreMods) return false;
    return variant::kExists || has_alibi_or_softcap(scoring) || scoring.bias.data || scoring.mask.data;
  }

  template <class Tile>
  RTC_FN void attend(const Stage::Operands& operands, const Stage& stage, Tile tile) {
    Mma::C s[kMTiles][kKeyBlocks] = {};
#pragma unroll
    for (int b = 0; b < kKeyBlocks; ++b)
      operands.for_each_k(stage, 16 * b, [&](int f, const Mma::A& k) {
#pragma unroll
        for (int m = 0; m < kMTiles; ++m) Mma::accumulate<kOperandType>(s[m][b], k, q.operand[m][f]);
      });

#pragma unroll
    for (int m = 0; m < kMTiles; ++m) scores_to_probs(m, s[m], stage, tile);

#pragma unroll
    for (int b = 0; b < kKeyBlocks; ++b) {
      Mma::B probs[kMTiles];
#pragma unroll
      for (int m = 0; m < kMTiles; ++m) probs[m] = Mma::to_b<kOperandType>(s[m][b]);
      operands.for_each_v(stage, 16 * b, [&](int f, const Mma::A& v) {
#pragma unroll
        for (int m = 0; m < kMTiles; ++m) Mma::accumulate<kOperandType>(acc_o[m][f], v, probs[m]);
      });
#pragma unroll
      for (int m = 0; m < kMTiles; ++m) finish_products(acc_o[m]);
    }
  }

  template <class Tile>
  RTC_FN void scores_to_probs(int m, Mma::C (&s)[kKeyBlocks], const Stage& stage, Tile tile) {
    const Scores scores = tile.scores(s, *this, m);
    scores.update([&](float x, int c, int) { return x * scales[m][c]; });
    if (kHasScoreMods && p.cache.k_token_scale.data)
      scores.update([&](float x, int, int row) { return x * stage.k_scale[row]; });
    if constexpr (kHasScoreMods && size_of(kKvDtype) == 1)
      scores.add_key_offsets(p.offset_scores, stage.k_scale, has_score_mods() ? 1 : kLog2E);
    if (has_score_mods()) {
      scores.apply_alibi_and_softcap();
      if constexpr (variant::kExists) scores.apply_variant(p.variant);
      if (p.scoring.bias.data) scores.add_bias();
      scores.to_log2_units();
      scores.apply_dense_mask();
    }
    tile.mask(scores, *this);

    const bool scales_values = kHasScoreMods && p.cache.v_token_scale.data;
    float tile_max[Mma::kLaneCols];
    for (float& lowest : tile_max) lowest = -kInf;
    scores.update([&](float x, int c, int row) {
      return tile_max[c] = fmaxf(tile_max[c], scales_values ? x + value_exponent(stage.v_scale[row]) : x), x;
    });
    softmax[m].update_max(tile_max).apply(acc_o[m]);
    scores.update([&](float x, int c, int) { return softmax[m].exp_score(x, c); });
    if (scales_values) scores.update([&](float x, int, int row) { return x * stage.v_scale[row]; });
  }

  // The epilogue: leaves the normalised rows and their denominators in shared memory.
  RTC_FN void finish(WarpMemory& memory, bool faulty) {
#pragma unroll
    for (int m = 0; m < kMTiles; ++m) {
      float factor[Mma::kLaneCols];
#pragma unroll
      for (int c = 0; c < Mma::kLaneCols; ++c) {
        const Denominator total = faulty ? State::faulty().denominator : softmax[m].finish(c);
        factor[c] = total.is_empty() ? 0.0f : total.inverse_sum() * v_scale;
        if (Mma::row(0) == 0) memory.result.denominators[m * Mma::kCols + Mma::col(c)] = total;
      }
#pragma unroll
      for (int n = 0; n < Mma::kValues * Stage::V::kFragments; ++n) {
        const int f = n / Mma::kValues, i = n % Mma::kValues, c = Mma::lane_col(i);
        memory.result.out[m * Mma::kCols + Mma::col(c)][Stage::V::channel(f, Mma::row(i))] =
            acc_o[m][f].v[i] * factor[c];
      }
    }
  }
};

// `batch` is the one that the slice belongs to.
template <class Tile, class CursorOver>
RTC_FN void attend_to_keys(const DecodeParams& p, const BatchParams& batch, const SeqSlice& slice,
                           const HeadTile& head_tile, Range keys, WarpMemory& memory, CursorOver cursor_over) {
  // A loop that might diverge would have to move the registers that its copies are in.
  if constexpr (!kAsyncCopy) keys = {int(uniform(keys.begin)), int(uniform(keys.end))};
  Reader<decltype(cursor_over(keys))> reader(p.cache, head_tile.kv_head, cursor_over(keys));
  Attention attention(p, slice, head_tile);
  WarpTiles& tiles = memory.tiles;
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) reader.fetch(tiles.stages[stage]);
  const bool is_faulty = slice.faulty || sequences_overlap(batch);  // overlaps the first tiles' loads
  attention.convert_queries();

#pragma unroll 1
  for (int key = keys.begin, stage = 0; key < keys.end; key += kTileKeys) {
    reader.template wait<kStages>(tiles.stages[stage]);
    tiles.prepare(tiles.stages[stage]);
    sync_warp();
    if (const Tile tile = Tile::of(reader.cursor, key); !tile.is_empty())
      attention.attend(tiles, tiles.stages[stage], tile);
    sync_warp();
    // DRAM is faster when rows as short as these are requested together with their neighbours. NVFP4 is not bound by
    // DRAM, and loses more by having its warps in step.
    if (Stage::K::kRowBytes <= 128 && kKvDtype != Dtype::nvfp4 && p.split_k_warps.value == 1)
      sync_for_locality(head_tile.partition_warps.begin, head_tile.partition_warps.size());
    reader.release(tiles.stages[stage]);
    stage = stage + 1 == kStages ? 0 : stage + 1;
  }
  attention.finish(memory, is_faulty || warp_any(reader.cursor.saw_bad_page));
}

// Stores the warps' merged result, as a partial one if `slot` is not negative. A thread takes four channels at a time.
RTC_FN void store_split(const DecodeParams& p, const SeqSlice& slice, const HeadTile& head_tile,
                        const SplitKWarps& split_k, int slot) {
  const u32 vec4s = head_tile.rows(slice.tokens) * (kValueDim / 4);
  split_k.sync();
#pragma unroll 1
  for (u32 n = split_k.rank * kLanes + lane(); n < vec4s; n += split_k.size.value * kLanes) {
    const u32 row = n / (kValueDim / 4), channel = n % (kValueDim / 4) * 4;
    const int token = head_tile.token(row), head = head_tile.head(row);
    const State state = split_k.result(row, channel);
    if (slot < 0) store_result(p.output, slice.q_row, token, head, channel, state);
    else PartialResult(p.partials, token * p.output.heads + head, channel).store(slot, state);
  }
  split_k.sync();
}

}  // namespace rtc
