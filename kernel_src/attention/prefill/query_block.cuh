// Sixteen query rows of a prefill tile, held by one warp as the columns of `WideMma`: from a tile's
// dot products to its weights.
#pragma once
#include "attention/prefill/key_rows.cuh"
#include "attention/scores.cuh"
#include "attention/softmax.cuh"

namespace rtc {

// The queries of sixteen rows, worked out at each use so that they take up no registers.
struct BlockQueries {
  const Tiling& tiling;
  const Work& work;
  int first_row;

  RTC_FN Query operator[](int c) const {
    const TileRow row(tiling, first_row + WideMma::col(c));
    const int token = min<int>(row.token, work.task.live - 1);
    return {work.first_token + token, work.first_head + int(row.head), work.task.position + token,
            int(row.token) < work.task.live};
  }
};

template <Dtype kWeightType, int kKeys, Rules kRules>
struct QueryBlock {
  static constexpr bool kExtras = kRules != Rules::plain;
  static constexpr int kCols = WideMma::kLaneCols;
  static constexpr int kSlack = kWeightType == Dtype::fp8_e4m3 ? 3 : 4;
  using Softmax = OnlineSoftmax<WideMma, kWeightType, kSlack>;

  const Prefill& p;
  const Work& work;
  int first_row;
  Softmax& softmax;
  Range clear = work.clear;  // copies, so that they stay in registers
  float scale = work.scale * kLog2E;

  using Scores = WideMma::C[kKeys / 16];
  float unit;  // a score of the current tile times this is a logit

  RTC_FN void ignore_absent_rows() const {
#pragma unroll
    for (int c = 0; c < kCols; ++c)
      if (TileRow(p.tiling, first_row + WideMma::col(c)).token >= u32(work.task.tokens)) softmax.ignore(c);
  }

  RTC_FN TileScores<WideMma, kKeys, BlockQueries> scores(Scores& s, int first_key) const {
    return {s, p.batch, p.scoring, work.task, {p.tiling, work, first_row}, first_key};
  }

  // Returns the unit of the changed scores.
  RTC_FN float apply_extras(Scores& s, int first_key, const TokenScales<kKeys>& scales) const {
    const auto scores = this->scores(s, first_key);
    const auto scale = scores.per_query([&](const Query& query) {
      return work.scale * load_scale(p.q_token_scale, work.task.q_row, query.token, query.head);
    });
    update(s, [&](float x, int c, int) { return x * scale[c]; });
    if (p.cache.k_token_scale.data) update(s, [&](float x, int, int row) { return x * scales.k[row]; });
    scores.apply_slopes_and_cap();
    if constexpr (variant::kExists) scores.apply_variant(p.variant);
    if constexpr (kRules != Rules::dense) return kLog2E;
    if (p.scoring.bias.data) {
      scores.add_bias();
      scores.to_log2_units();
    }
    scores.apply_dense_mask();
    return p.scoring.bias.data ? 1.0f : kLog2E;
  }

  // Dot products become weights in three steps. After the second, the caller rescales what it has summed so far.
  template <class Scales>
  RTC_FN void apply_rules(Scores& s, int first_key, const Scales& scales) {
    // The product with `unit` is folded into the exponential, unless the unit is not positive: then it
    // would change which score is largest, and no tile counts as clear.
    unit = scale;
    if constexpr (kExtras) unit = work.trusted.is_empty() ? 1.0f : apply_extras(s, first_key, scales);
    if (!clear.covers(first_key, kKeys)) {
      if (!kExtras && !(unit > 0)) apply_unit(s);
      scores(s, first_key).hide_invisible(work.trusted.end);
    }
  }

  template <class Scales>
  RTC_FN Rescale<WideMma> prepare(Scores& s, const Scales& scales, int slack = kSlack) {
    float peak[kCols];
#pragma unroll
    for (int c = 0; c < kCols; ++c) peak[c] = -kInf;
    if (scales_values()) {
      update(s, [&](float x, int c, int row) {
        return peak[c] = fmaxf(peak[c], logit_of(x) + value_exponent(scales.v[row])), x;
      });
    } else {
      update(s, [&](float x, int c, int) { return peak[c] = fmaxf(peak[c], x), x; });
#pragma unroll
      for (int c = 0; c < kCols; ++c) peak[c] = logit_of(peak[c]);
    }
    bool is_large = false;
#pragma unroll
    for (int c = 0; c < kCols; ++c) is_large |= Softmax::is_large(peak[c]) && !softmax.is_ignored(c);
    if (warp_any(is_large)) apply_unit(s);
    const Rescale<WideMma> rescale = softmax.prepare(peak, slack);
    if constexpr (variant::kExists)  // a row's first key may yet have such a mask, which only logit_of converts
#pragma unroll
      for (int c = 0; c < kCols; ++c) softmax.has_large_reference |= softmax.reference[c] == Softmax::kLowest;
    return rescale;
  }

  // A variant may mask with the most negative float, as a bias may.
  RTC_FN float logit_of(float score) const {
    return variant::kExists && unit != 1 ? to_log2_units(score) : score * unit;
  }

  RTC_FN void apply_unit(Scores& s) {
    update(s, [&](float x, int, int) { return logit_of(x); });
    unit = 1;
  }

  // Of the tile's block of 16 keys.
  template <class Scales>
  RTC_FN WideMma::C weigh(const Scores& s, int block, const Scales& scales, bool is_summed = true) const {
    WideMma::C weights[1] = {s[block]};
    update(weights, [&](float x, int c, int) { return softmax.weigh(x, c, unit, is_summed); });
    if (scales_values()) update(weights, [&](float x, int, int row) { return x * scales.v[16 * block + row]; });
    return weights[0];
  }

  RTC_FN bool scales_values() const { return kExtras && p.cache.v_token_scale.data; }
};

}  // namespace rtc
