// Online softmax over the fragments of `Mma` or `WideMma`. Keys and channels run down the rows of a
// fragment, and a query is a column. Logits are in units of log2.
#pragma once
#include "attention/denominator.cuh"

namespace rtc {

// What brings earlier sums of weighted values to a new reference.
template <class Layout>
struct Rescale {
  bool is_needed;  // the same in all lanes
  float factor[Layout::kLaneCols];

  template <int kCount>
  RTC_FN void apply(typename Layout::C (&out)[kCount]) const {
    if (!is_needed) return;
#pragma unroll
    for (int f = 0; f < kCount; ++f)
#pragma unroll
      for (int i = 0; i < Layout::kValues; ++i) out[f].v[i] *= factor[Layout::lane_col(i)];
  }
};

// The lanes that share out the keys of a tile: here those of one warp. `c` is a lane's column.
template <class Layout>
struct WarpTeam {
  static RTC_FN float max(float x, int c) { return warp_max(x, Layout::kPeers); }
  static RTC_FN float sum(float x, int c) { return warp_sum(x, Layout::kPeers); }
  static RTC_FN bool any(bool condition) { return warp_any(condition); }
  static RTC_FN void meet() {}
};

// A reference stays until a logit passes the one that set it by kSlack. After the first few tiles
// that is rare, and one vote then replaces the shuffles and the rescaling.
template <class Layout, Dtype kWeightType, int kSlack, class Team = WarpTeam<Layout>>
struct OnlineSoftmax {
  static constexpr int kCols = Layout::kLaneCols;
  static constexpr float kLowest = -3.4e38f;  // finite, so that a hidden key weighs 0 before any other is seen

  // Weights go to the top of a short range. Below 2^-14 fp16 would lose bits, and gfx90a would drop them.
  static constexpr bool kIsE4m3 = kWeightType == Dtype::fp8_e4m3;
  static constexpr int kGain = kWeightType == Dtype::fp16 ? 14 - kSlack : kIsE4m3 ? 8 - kSlack : 0;

  // e4m3 spans only 2^17, so one strong key would flush all others. Its reference also falls, towards a tile
  // that lies kDrop below it, as far as keeps `sum` below 2^kDepth.
  static constexpr int kDrop = 6, kDepth = 50;

  mutable Team team;
  float reference[kCols];  // weights are 2^(logit - reference)
  float sum[kCols] = {};   // of this lane's summed weights, until `finish`
  bool has_large_reference = false;

  RTC_FN OnlineSoftmax(Team team = {}) : team(team) {
#pragma unroll
    for (int c = 0; c < kCols; ++c) reference[c] = kLowest;
  }

  // Beyond this, rounding would change a weight by more than its type has room for.
  static constexpr float kHuge = 0x1p20f;
  static RTC_FN float reference_for(float peak) { return kGain && fabsf(peak) < kHuge ? peak - kGain : peak; }

  // A reference is a rounded product, and that in `weigh` is not rounded. From this size on, the difference would
  // show in the weights, so the caller multiplies the scores by their unit first.
  static RTC_FN bool is_large(float logit) { return 0x1p12f <= fabsf(logit) && fabsf(logit) < -kLowest; }

  // For a column that holds no query, but whatever was there. It then has no say in what the others do.
  RTC_FN void ignore(int c) { reference[c] = kInf; }
  RTC_FN bool is_ignored(int c) const { return reference[c] == kInf; }

  // Takes each lane's largest logits of a tile. `slack` is at most kSlack.
  RTC_FN Rescale<Layout> prepare(const float (&peak)[kCols], int slack = kSlack) {
    bool rises = false;
#pragma unroll
    for (int c = 0; c < kCols; ++c) rises |= reference_for(peak[c]) > reference[c] + slack;
    Rescale<Layout> rescale = {kIsE4m3 || team.any(rises)};
    if (!rescale.is_needed) return rescale;

    has_large_reference = false;
#pragma unroll
    for (int c = 0; c < kCols; ++c) {
      float top = reference_for(peak[c]);
      if constexpr (kIsE4m3) top = fmaxf(top, reference[c] + (fast_log2(sum[c]) - kDepth));
      top = team.max(top, c);
      float next = top > reference[c] + slack ? top : reference[c];
      if (kIsE4m3 && top < next - kDrop && !is_ignored(c)) next = fmaxf(top + kDrop / 2, kLowest);
      rescale.factor[c] = next == reference[c] ? 1.0f : fast_exp2(reference[c] - next);
      reference[c] = next;
      has_large_reference |= is_large(next);
      sum[c] *= rescale.factor[c];
    }
    return rescale;
  }

  // The weight of the logit score * unit.
  RTC_FN float weigh(float score, int c, float unit = 1, bool is_summed = true) {
    const float weight = fast_exp2(fmaf(score, unit, -reference[c]));
    if (is_summed) sum[c] += weight;
    return weight;
  }

  // Calls weigh_tile() with the references as they are, which saves looking for the largest logits. If a weight
  // may then be too large for its type, this returns false and has counted nothing. The sums show that, except
  // in the short range of e4m3, where saturates(column) must. It also returns false if a reference is large.
  template <class WeighTile, class Saturates>
  RTC_FN bool try_without_preparing(WeighTile weigh_tile, Saturates saturates) {
    constexpr float kLimit = kWeightType == Dtype::fp16 ? 65504.0f : 0x1p24f;
    float before[kCols];
#pragma unroll
    for (int c = 0; c < kCols; ++c) before[c] = sum[c], sum[c] = -0.0f;
    weigh_tile();
    bool overflows = has_large_reference;
#pragma unroll
    for (int c = 0; c < kCols; ++c) overflows |= kIsE4m3 ? saturates(c) & !is_ignored(c) : sum[c] > kLimit;
    overflows = team.any(overflows);
#pragma unroll
    for (int c = 0; c < kCols; ++c) sum[c] = overflows ? before[c] : before[c] + sum[c];
    return !overflows;
  }

  RTC_FN Denominator finish(int c) const { return {reference[c], team.sum(sum[c], c)}; }
};

}  // namespace rtc
