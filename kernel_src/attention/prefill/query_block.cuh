// The softmax step for 16 query rows of a prefill tile: from Q K^T to probabilities. One warp holds the rows, as the
// columns of `WideMma`.
#pragma once
#include "attention/dropout.cuh"
#include "attention/prefill/column_mask.cuh"
#include "attention/prefill/key_rows.cuh"
#include "attention/scores.cuh"
#include "attention/softmax.cuh"
#include "generated/ops/attention/prefill_config.cuh"
#include "generated/spec.cuh"

namespace rtc {

// The queries of 16 rows, recomputed at each use so that they take up no registers.
struct BlockQueries {
  const Tiling& tiling;
  const WorkTile& work;
  int first_row;

  RTC_FN Query operator[](int c) const {
    const TileRow row(tiling, first_row + WideMma::col(c));
    const int token = min<int>(row.token, work.slice.active_tokens - 1);
    return {work.first_token + token, work.first_head + int(row.head), work.slice.position + token,
            int(row.token) < work.slice.active_tokens};
  }
};

template <Dtype kProbType>
struct QueryBlock {
  // A variant or a bias may mask a key with the most negative float, which only logit_of converts.
  static constexpr bool kHasHugeScores = variant::kExists || kScoreMods == ScoreMods::bias;
  static constexpr int kCols = WideMma::kLaneCols;
  static constexpr int kRescaleThreshold = kProbType == Dtype::fp8_e4m3 ? 3 : 4;
  using Softmax = OnlineSoftmax<WideMma, kProbType, kRescaleThreshold>;

  const PrefillParams& p;
  const WorkTile& work;
  int first_row;
  Softmax& softmax;
  float q_factor = 1;              // undoes a scaling of the queries
  Range unmasked = work.unmasked;  // copies, so that they stay in registers
  float scale = kScoreMods == ScoreMods::bias ? kLog2E : work.scale * q_factor * kLog2E;  // a bias needs it sooner

  using Scores = WideMma::C[kTileKeys / 16];
  struct TileMax { float logits[kCols]; };  // the lane's largest in each column
  float pending_scale;  // turns a score of the current tile into a logit in log2 units
  u32 kept[kCols];      // with kDropout: a bit for each of the lane's keys of the current tile
  Vector<float, kCols> slopes;  // with ScoreMods::alibi

  RTC_FN void ignore_absent_rows() const {
#pragma unroll
    for (int c = 0; c < kCols; ++c)
      if (TileRow(p.tiling, first_row + WideMma::col(c)).token >= u32(work.slice.tokens)) softmax.ignore(c);
  }

  RTC_FN TileScores<WideMma, kTileKeys, BlockQueries> scores(Scores& s, int first_key) const {
    return {s, p.batch, p.scoring, work.slice, {p.tiling, work, first_row}, first_key};
  }

  // ALiBi alone is applied to the unscaled scores, which saves a multiplication per score.
  RTC_FN void load_slopes(Scores& s) {
    if (work.valid.is_empty()) slopes = {};
    else slopes = map<float>(scores(s, 0).load_slopes(), [&](float x) { return x * fast_reciprocal(work.scale); });
  }

  // The hardware's tanh is off by about 1e-5 of its value, and takes a quarter of the instructions of apply_softcap.
  RTC_FN void apply_softcap_alone(Scores& s) {
    const float factor = p.scoring.scale * p.scoring.inverse_softcap;
    update(s, [&](float x, int, int) { return fast_tanh(x * factor); });
    pending_scale = p.scoring.softcap * kLog2E;
  }

  // Scales the scores, and applies the modifications that come before a variant.
  RTC_FN void apply_scales_alibi_and_softcap(Scores& s, int first_key, const TokenScales<kTileKeys>& scales) const {
    const auto scores = this->scores(s, first_key);
    const auto scale = scores.per_query([&](const Query& query) {
      return work.scale * q_factor * load_scale(p.q_token_scale, work.slice.q_row, query.token, query.head);
    });
    update(s, [&](float x, int c, int) { return x * scale[c]; });
    if (p.cache.k_token_scale.data) update(s, [&](float x, int, int row) { return x * scales.k[row]; });
    if constexpr (size_of(kKvDtype) == 1) scores.add_key_offsets(p.offset_scores, scales.k);
    scores.apply_alibi_and_softcap();
  }

  // Whether that function would only apply one scale, as under most variants. One test then replaces its five.
  RTC_FN bool has_plain_scores() const {
    const auto lacks = [](const Tensor& t) { return t.data == nullptr; };
    return lacks(p.q_token_scale) & lacks(p.cache.k_token_scale) & lacks(p.offset_scores) &
           !has_alibi_or_softcap(p.scoring);
  }

  // Returns the scale that is still pending on the modified scores.
  RTC_FN float apply_run_time_mods(Scores& s, int first_key, const TokenScales<kTileKeys>& scales) const {
    if (variant::kExists && has_plain_scores())
      update(s, [&](float x, int, int) { return x * (work.scale * q_factor * p.q_token_scale.value); });
    else apply_scales_alibi_and_softcap(s, first_key, scales);
    const auto scores = this->scores(s, first_key);
    if constexpr (variant::kExists) scores.apply_variant(p.variant);
    if constexpr (kScoreMods != ScoreMods::dense) return kLog2E;
    if (p.scoring.bias.data) {
      scores.add_bias();
      scores.to_log2_units();
    }
    if (!is_in_unmasked_block(p, work, first_key)) scores.apply_dense_mask();
    return p.scoring.bias.data ? 1.0f : kLog2E;
  }

  // Scores become probabilities in four steps: this, find_max, update_max and exp_scores. After the third, the caller
  // rescales its accumulators.
  template <class Scales>
  RTC_FN void apply_mods_and_mask(Scores& s, int first_key, const Scales& scales) {
    // The pending scale is folded into the exponential, unless it is not positive. Then it would change which score is
    // largest, so it is applied here, and no tile counts as unmasked.
    pending_scale = scale;
    if constexpr (kHasRunTimeMods)
      pending_scale = work.valid.is_empty() ? 1.0f : apply_run_time_mods(s, first_key, scales);
    if constexpr (kScoreMods == ScoreMods::alibi) scores(s, first_key).apply_alibi(slopes);
    if constexpr (kScoreMods == ScoreMods::softcap) apply_softcap_alone(s);
    if (!unmasked.covers(first_key, kTileKeys)) {
      if (kScoreMods == ScoreMods::none && !(pending_scale > 0)) apply_pending_scale(s);
      const bool sees_to_the_end = unmasked.begin <= first_key && unmasked.end == work.valid.end;
      constexpr bool kTrees = kHasRunTimeMods && !variant::kExists;
      scores(s, first_key).template mask_invisible<kTrees>(work.valid.end, sees_to_the_end);
    }
    if constexpr (kDropout) draw_dropout(first_key);
  }

  RTC_FN void draw_dropout(int first_key) {
#pragma unroll
    for (int c = 0; c < kCols; ++c) {
      const Query query = BlockQueries{p.tiling, work, first_row}[c];
      const DropoutPattern pattern(p.dropout, work.slice.sequence, query.head);
      kept[c] = 0;
#pragma unroll
      for (int n = 0; n < kTileKeys / 16 * WideMma::kValues; ++n) {
        const int block = n / WideMma::kValues, i = n % WideMma::kValues;
        if (WideMma::lane_col(i) == c && pattern.keeps(query.token, first_key + 16 * block + WideMma::row(i)))
          kept[c] |= 1u << row_bit(block, i);
      }
    }
  }

  template <class Scales>
  RTC_FN TileMax find_max(Scores& s, const Scales& scales) const {
    TileMax found;
    float (&tile_max)[kCols] = found.logits;
#pragma unroll
    for (int c = 0; c < kCols; ++c) tile_max[c] = -kInf;
    if (scales_values()) {
      update(s, [&](float x, int c, int row) {
        return tile_max[c] = fmaxf(tile_max[c], logit_of(x) + value_exponent(scales.v[row])), x;
      });
    } else {
      update(s, [&](float x, int c, int) { return tile_max[c] = fmaxf(tile_max[c], x), x; });
#pragma unroll
      for (int c = 0; c < kCols; ++c) tile_max[c] = logit_of(tile_max[c]);
    }
    return found;
  }

  // The same, but at least 0. Floats of that sign are ordered as their bits are, and Hopper finds the largest of three
  // integers in one instruction.
  RTC_FN TileMax find_max_from_zero(Scores& s) const {
    int bits[kCols] = {};
    update(s, [&](float x, int c, int) { return bits[c] = max(bits[c], bit_cast<int>(x)), x; });
    TileMax found;
#pragma unroll
    for (int c = 0; c < kCols; ++c) found.logits[c] = logit_of(bit_cast<float>(bits[c]));
    return found;
  }

  // For a warp in which some row's max is negative. The other rows get what find_max_from_zero gives them, so that
  // their bits do not depend on that row.
  template <class Scales>
  RTC_FN TileMax find_max_of_any_sign(Scores& s, const Scales& scales) const {
    TileMax found = find_max(s, scales);
#pragma unroll
    for (int c = 0; c < kCols; ++c)
      if (!softmax.is_negative(c)) found.logits[c] = fmaxf(found.logits[c], 0);
    return found;
  }

  RTC_FN Rescale<WideMma> update_max(Scores& s, const TileMax& found, int threshold = kRescaleThreshold) {
    const float (&tile_max)[kCols] = found.logits;
    bool is_large = false;
#pragma unroll
    for (int c = 0; c < kCols; ++c) is_large |= Softmax::is_large(tile_max[c]) && !softmax.is_ignored(c);
    if (warp_any(is_large)) apply_pending_scale(s);
    const Rescale<WideMma> rescale = softmax.update_max(tile_max, threshold);
    if constexpr (kHasHugeScores)  // a row's first key may yet be one
#pragma unroll
      for (int c = 0; c < kCols; ++c) softmax.has_large_max |= softmax.row_max[c] == Softmax::kLowest;
    return rescale;
  }

  RTC_FN float logit_of(float score) const {
    return kHasHugeScores && pending_scale != 1 ? to_log2_units(score) : score * pending_scale;
  }

  RTC_FN void apply_pending_scale(Scores& s) {
    update(s, [&](float x, int, int) { return logit_of(x); });
    pending_scale = 1;
  }

  // The probabilities of one block of 16 keys of the tile. A caller that has ruled out per-token scales of V says so,
  // which saves a branch per block.
  template <bool kMayScaleValues = true, class Scales>
  RTC_FN WideMma::C exp_scores(const Scores& s, int block, const Scales& scales, bool is_summed = true) const {
    WideMma::C probs[1] = {s[block]};
    update(probs, [&](float x, int c, int) { return softmax.exp_score(x, c, pending_scale, is_summed); });
    if (kMayScaleValues && scales_values())
      update(probs, [&](float x, int, int row) { return x * scales.v[16 * block + row]; });
    if constexpr (kDropout)
#pragma unroll
      for (int i = 0; i < WideMma::kValues; ++i)
        if (!(kept[WideMma::lane_col(i)] >> row_bit(block, i) & 1)) probs[0].v[i] = 0;
    return probs[0];
  }

  RTC_FN bool scales_values() const { return kHasRunTimeMods && p.cache.v_token_scale.data; }
};

}  // namespace rtc
