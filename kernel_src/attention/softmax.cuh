// Online softmax over the fragments of `Mma` or `WideMma`. The fragments are transposed: keys and channels run down
// their rows, and a query row is a column. Logits are in log2 units.
#pragma once
#include "attention/denominator.cuh"

namespace rtc {

// The factors that bring the output accumulators to a new row max.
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

// The lanes that hold the keys of a tile, and so reduce together: here those of one warp. `c` is a lane's column.
template <class Layout>
struct WarpTeam {
  static RTC_FN float max(float x, int c) { return warp_max(x, Layout::kReduceMask); }
  static RTC_FN float sum(float x, int c) { return warp_sum(x, Layout::kReduceMask); }
  static RTC_FN bool any(bool condition) { return warp_any(condition); }
  static RTC_FN void sync() {}
};

// The rescale is conditional, as in FA4: row_max lags the true maximum, and moves only when a logit exceeds the one
// that set it by kRescaleThreshold. After the first few tiles that is rare, and one vote then replaces the shuffles and
// the rescale.
template <class Layout, Dtype kProbType, int kRescaleThreshold, class Team = WarpTeam<Layout>>
struct OnlineSoftmax {
  static constexpr int kCols = Layout::kLaneCols;
  static constexpr float kLowest = -3.4e38f;  // finite, so that a masked key gives 0 even before any other is seen

  // row_max is lowered by kMaxOffset, which moves the probabilities to the top of a narrow type's range. Below 2^-14
  // fp16 would lose bits, and gfx90a would flush them to zero.
  static constexpr bool kIsE4m3 = kProbType == Dtype::fp8_e4m3;
  static constexpr int kMaxOffset =
      kProbType == Dtype::fp16 ? 14 - kRescaleThreshold : kIsE4m3 ? 8 - kRescaleThreshold : 0;

  // e4m3 spans only 2^17, so one strong key would flush all others to zero. With that type row_max also falls, towards
  // a tile that lies more than kDrop below it, but only as far as keeps `sum` below 2^kMaxLog2Sum.
  static constexpr int kDrop = 6, kMaxLog2Sum = 50;

  mutable Team team;
  float row_max[kCols];   // probabilities are 2^(logit - row_max), not yet normalised
  float sum[kCols] = {};  // of this lane's probabilities; `finish` reduces it over the team
  bool has_large_max = false;

  RTC_FN OnlineSoftmax(Team team = {}) : team(team) {
#pragma unroll
    for (int c = 0; c < kCols; ++c) row_max[c] = kLowest;
  }

  // Beyond kHuge the offset is left out: rounding would change a probability by more than its type has room for.
  static constexpr float kHuge = 0x1p20f;
  static RTC_FN float row_max_for(float tile_max) {
    return kMaxOffset && fabsf(tile_max) < kHuge ? tile_max - kMaxOffset : tile_max;
  }

  // row_max is a rounded product of score and scale, while the FMA in exp_score does not round that product. From this
  // size on the difference would show in the probabilities, so the caller applies the scale to the scores first.
  static RTC_FN bool is_large(float logit) { return 0x1p12f <= fabsf(logit) && fabsf(logit) < -kLowest; }

  // For a column that holds stale data and no query. It then never triggers a rescale of the others.
  RTC_FN void ignore(int c) { row_max[c] = kInf; }
  RTC_FN bool is_ignored(int c) const { return row_max[c] == kInf; }

  // Takes each lane's largest logits of a tile, and moves row_max if needed. `threshold` is at most kRescaleThreshold.
  RTC_FN Rescale<Layout> update_max(const float (&tile_max)[kCols], int threshold = kRescaleThreshold) {
    bool rises = false;
#pragma unroll
    for (int c = 0; c < kCols; ++c) rises |= row_max_for(tile_max[c]) > row_max[c] + threshold;
    Rescale<Layout> rescale = {kIsE4m3 || team.any(rises)};
    if (!rescale.is_needed) return rescale;

    has_large_max = false;
#pragma unroll
    for (int c = 0; c < kCols; ++c) {
      float new_max = row_max_for(tile_max[c]);
      if constexpr (kIsE4m3) new_max = fmaxf(new_max, row_max[c] + (fast_log2(sum[c]) - kMaxLog2Sum));
      new_max = team.max(new_max, c);
      float next = new_max > row_max[c] + threshold ? new_max : row_max[c];
      if (kIsE4m3 && new_max < next - kDrop && !is_ignored(c)) next = fmaxf(new_max + kDrop / 2, kLowest);
      rescale.factor[c] = next == row_max[c] ? 1.0f : fast_exp2(row_max[c] - next);
      row_max[c] = next;
      has_large_max |= is_large(next);
      sum[c] *= rescale.factor[c];
    }
    return rescale;
  }

  // Whether the largest logits of a tile would saturate e4m3, or a row_max is large.
  RTC_FN bool needs_update(const float (&tile_max)[kCols]) const {
    constexpr float kLog2OfLargest = 8.75f;
    bool overflows = has_large_max;
#pragma unroll
    for (int c = 0; c < kCols; ++c) overflows |= tile_max[c] - row_max[c] > kLog2OfLargest;
    return team.any(overflows);
  }

  // Whether row_max stands for a negative logit.
  RTC_FN bool is_negative(int c) const { return row_max[c] < -kMaxOffset; }

  RTC_FN bool has_negative_max() const {
    bool found = false;
#pragma unroll
    for (int c = 0; c < kCols; ++c) found |= is_negative(c);
    return team.any(found);
  }

  // The probability of the logit score * scale.
  RTC_FN float exp_score(float score, int c, float scale = 1, bool is_summed = true) {
    const float prob = fast_exp2(fmaf(score, scale, -row_max[c]));
    if (is_summed) sum[c] += prob;
    return prob;
  }

  // Calls exp_tile() with row_max as it is, which saves the search for the tile's maximum. Returns false, with `sum`
  // unchanged, if a probability may be too large for its 16-bit type, which the sums reveal, or if a row_max is large.
  template <class ExpTile>
  RTC_FN bool try_skip_rescale(ExpTile exp_tile) {
    constexpr float kLimit = kProbType == Dtype::fp16 ? 65504.0f : 0x1p24f;
    float before[kCols];
#pragma unroll
    for (int c = 0; c < kCols; ++c) before[c] = sum[c], sum[c] = -0.0f;
    exp_tile();
    bool overflows = has_large_max;
#pragma unroll
    for (int c = 0; c < kCols; ++c) overflows |= sum[c] > kLimit;
    overflows = team.any(overflows);
#pragma unroll
    for (int c = 0; c < kCols; ++c) sum[c] = overflows ? before[c] : before[c] + sum[c];
    return !overflows;
  }

  RTC_FN Denominator finish(int c) const { return {row_max[c], team.sum(sum[c], c)}; }
};

}  // namespace rtc
