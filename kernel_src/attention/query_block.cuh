// Sixteen query rows of a prefill tile, held by one warp as the columns of `WideMma`: from a tile's
// dot products to its weights.
#pragma once
#include "attention/key_rows.cuh"
#include "attention/scores.cuh"
#include "attention/softmax.cuh"
#include "generated/variant.cuh"

namespace rtc {

// The scores of kKeys keys from `first_key` on. Each rule is one loop behind one branch that all lanes take alike.
template <int kKeys>
struct TileScores {
  static constexpr int kCols = WideMma::kLaneCols;

  WideMma::C (&s)[kKeys / 16];
  const Prefill& p;
  const Work& work;
  int first_row, first_key;

  // One value for each of the lane's columns, of(token, head). A row that does not attend repeats one that does.
  template <class Of>
  RTC_FN auto per_query(Of of) const {
    Vector<decltype(of(0, 0)), kCols> values;
#pragma unroll
    for (int c = 0; c < kCols; ++c) {
      const TileRow row(p.tiling, first_row + WideMma::col(c));
      values[c] = of(work.first_token + min<int>(row.token, work.task.live - 1), work.first_head + row.head);
    }
    return values;
  }

  // Calls change(score, address) with the element of a [sequence, head, token, key] array.
  template <class Change>
  RTC_FN void update_from(const Tensor& dense, Change change) const {
    const auto rows = per_query([&](int token, int head) { return at(dense, work.task.sequence, head, token); });
    const int last = work.task.length - 1;
    update(s, [&](float x, int c, int row) {
      return change(x, rows[c] + clamp(first_key + row, 0, last) * dense.stride[3]);
    });
  }

  // Returns the unit of the changed scores.
  template <bool kDense>
  RTC_FN float apply_extras(const TokenScales<kKeys>& scales) const {
    const Scoring& scoring = p.scoring;
    const auto scale = per_query([&](int token, int head) {
      return work.scale * load_scale(p.q_token_scale, work.task.q_row, token, head);
    });
    update(s, [&](float x, int c, int) { return x * scale[c]; });
    if (p.cache.k_token_scale.data) update(s, [&](float x, int, int row) { return x * scales.k[row]; });
    if (scoring.slopes.data) {
      const Tensor& slopes = scoring.slopes;
      const auto slope = per_query([&](int, int head) { return load_float(at(slopes, head), slopes.dtype); });
      const auto ahead = per_query([&](int token, int) {
        return float(work.task.position + (token - work.first_token) - first_key - WideMma::row(0));
      });
      update(s, [&](float x, int c, int row) { return x - slope[c] * fabsf(ahead[c] - (row - WideMma::row(0))); });
    }
    if (scoring.softcap > 0) cap(scoring.softcap, scoring.inverse_softcap);
    if constexpr (variant::kExists) apply_variant();
    if constexpr (kDense) {
      if (scoring.bias.data) add_bias(scoring.bias);
      if (scoring.mask.data)
        update_from(scoring.mask, [](float x, const char* at) { return read<u8>(at) ? x : -kInf; });
    }
    return kDense && scoring.bias.data ? 1.0f : kLog2E;
  }

  // Most tiles stay well below the cap, where tanh needs no exponential.
  RTC_FN void cap(float cap, float inverse) const {
    constexpr float kSmall = 0.6f;
    const auto small = [&](float x) {  // x tanh(y) / y for y = x / cap, to 2e-7
      const float t = x * x * (inverse * inverse);
      return x * fmaf(fmaf(fmaf(fmaf(0.015640253f, t, -0.052230973f), t, 0.133135184f), t, -0.333326215f), t, 1.0f);
    };
    const auto large = [&](float x) {
      return cap - 2 * cap * fast_reciprocal(1 + fast_exp2(x * (2 * kLog2E * inverse)));
    };
    float top = 0;
    update(s, [&](float x, int, int) { return top = fmaxf(top, fabsf(x)), x; });
    if (warp_any(top >= kSmall * cap))
      update(s, [&](float x, int, int) { return fabsf(x) < kSmall * cap ? small(x) : large(x); });
    else
      update(s, [&](float x, int, int) { return small(x); });
  }

  RTC_FN void apply_variant() const {
    const auto heads = per_query([](int, int head) { return head; });
    const auto positions = per_query([&](int token, int) { return work.task.position + (token - work.first_token); });
    const int sequence = work.task.sequence;
    update(s, [&](float x, int c, int row) {
      return variant::apply(p.variant, x, sequence, heads[c], positions[c], first_key + row);
    });
  }

  RTC_FN void add_bias(const Tensor& bias) const {
    const auto add_as = [&](Dtype type) {
      update_from(bias, [&](float x, const char* at) { return x + load_float(at, type); });
    };
    if (bias.dtype == Dtype::bf16) add_as(Dtype::bf16);
    else if (bias.dtype == Dtype::fp16) add_as(Dtype::fp16);
    else if (bias.dtype == Dtype::fp32) add_as(Dtype::fp32);
    else add_as(Dtype::fp64);
    update(s, [](float x, int, int) { return in_log2_units(x); });
  }

  // A bit for each of the lane's keys that comes before `key`.
  RTC_FN u32 keys_before(int key) const {
    constexpr u32 kRun = WideMma::kRun, kPeriod = 4 * kRun;
    const u32 rows = clamp(key - first_key - WideMma::row(0), 0, kKeys);
    return u32((u64(1) << (rows / kPeriod * kRun + min(rows % kPeriod, kRun))) - 1);
  }

  RTC_FN void hide_invisible() const {
    static_assert(kKeys <= 128);
#pragma unroll
    for (int c = 0; c < kCols; ++c) {
      const int token = TileRow(p.tiling, first_row + WideMma::col(c)).token;
      const Range seen = visible_from(p.batch, work.task.position + min(token, work.task.live), work.trusted.end);
      const u32 bits = token < work.task.live ? keys_before(max(seen.end, 0)) & ~keys_before(max(seen.begin, 0)) : 0;
#pragma unroll
      for (int b = 0; b < kKeys / 16; ++b)
#pragma unroll
        for (int i = 0; i < WideMma::kValues; ++i)
          if (WideMma::lane_col(i) == c && !(bits >> (4 * b + WideMma::lane_row(i)) & 1)) s[b].v[i] = -kInf;
    }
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

  RTC_FN TileScores<kKeys> scores(Scores& s, int first_key) const { return {s, p, work, first_row, first_key}; }

  // Dot products become weights in three steps. After the second, the caller rescales what it has summed so far.
  template <class Scales>
  RTC_FN void apply_rules(Scores& s, int first_key, const Scales& scales) {
    const TileScores<kKeys> scores = this->scores(s, first_key);

    // The product with `unit` is folded into the exponential, unless the unit is not positive: then it
    // would change which score is largest, and no tile counts as clear.
    unit = scale;
    if constexpr (kExtras)
      unit = work.trusted.is_empty() ? 1.0f : scores.template apply_extras<kRules == Rules::dense>(scales);
    if (!clear.covers(first_key, kKeys)) {
      if (!kExtras && !(unit > 0)) apply_unit(s);
      scores.hide_invisible();
    }
  }

  template <class Scales>
  RTC_FN Rescale<WideMma> prepare(Scores& s, const Scales& scales, int slack = kSlack) {
    float peak[kCols];
#pragma unroll
    for (int c = 0; c < kCols; ++c) peak[c] = -kInf;
    if (scales_values()) {
      update(s, [&](float x, int c, int row) {
        return peak[c] = fmaxf(peak[c], x * unit + value_exponent(scales.v[row])), x;
      });
    } else {
      update(s, [&](float x, int c, int) { return peak[c] = fmaxf(peak[c], x), x; });
#pragma unroll
      for (int c = 0; c < kCols; ++c) peak[c] *= unit;
    }
    // A reference is rounded and the product in the exponential is not. The difference must stay small.
    bool is_huge = false;
#pragma unroll
    for (int c = 0; c < kCols; ++c) is_huge |= finite_magnitude(peak[c]) >= Softmax::kHuge && !softmax.is_ignored(c);
    if (warp_any(is_huge)) apply_unit(s);
    return softmax.prepare(peak, slack);
  }

  RTC_FN void apply_unit(Scores& s) {
    update(s, [&](float x, int, int) { return x * unit; });
    unit = 1;
  }

  // Of the tile's block of 16 keys.
  template <class Scales>
  RTC_FN WideMma::C weigh(const Scores& s, int block, const Scales& scales) const {
    WideMma::C weights[1] = {s[block]};
    update(weights, [&](float x, int c, int) { return softmax.weigh(x, c, unit); });
    if (scales_values()) update(weights, [&](float x, int, int row) { return x * scales.v[16 * block + row]; });
    return weights[0];
  }

  RTC_FN bool scales_values() const { return kExtras && p.cache.v_token_scale.data; }
};

}  // namespace rtc
