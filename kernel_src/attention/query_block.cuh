// Sixteen query rows of a prefill tile, held by one warp as the columns of `WideMma`: from a tile's
// dot products to its weights, and from the weighted values to memory.
#pragma once
#include "attention/key_rows.cuh"
#include "attention/merge.cuh"
#include "attention/scores.cuh"
#include "attention/softmax.cuh"

namespace rtc {

constexpr int kSoftmaxSlack = 4;

// The scores of kKeys keys from `first_key` on. Each rule is one loop behind one branch that all lanes take alike.
template <int kKeys>
struct TileScores {
  static constexpr int kCols = WideMma::kLaneCols;

  WideMma::C (&s)[kKeys / 16];
  const Prefill& p;
  const Work& work;
  int first_row, first_key;

  // Sets each score to change(score, lane column, row of the tile).
  template <class Change>
  RTC_FN void update(Change change) const {
#pragma unroll
    for (int b = 0; b < kKeys / 16; ++b)
#pragma unroll
      for (int i = 0; i < WideMma::kValues; ++i)
        s[b].v[i] = change(s[b].v[i], WideMma::lane_col(i), 16 * b + WideMma::row(i));
  }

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
    update([&](float x, int c, int row) { return change(x, rows[c] + clamp(first_key + row, 0, last) * dense.stride[3]); });
  }

  // Returns the unit of the changed scores.
  template <bool kDense>
  RTC_FN float apply_extras(const TokenScales<kKeys>& scales) const {
    const Scoring& scoring = p.scoring;
    const auto scale = per_query([&](int token, int head) {
      return work.scale * load_scale(p.q_token_scale, work.task.q_row, token, head);
    });
    update([&](float x, int c, int) { return x * scale[c]; });
    if (p.cache.k_token_scale.data) update([&](float x, int, int row) { return x * scales.k[row]; });
    if (scoring.slopes.data) {
      const auto slope = per_query([&](int, int head) { return load_float(at(scoring.slopes, head), scoring.slopes.dtype); });
      const auto ahead = per_query([&](int token, int) {
        return float(work.task.position + (token - work.first_token) - first_key - WideMma::row(0));
      });
      update([&](float x, int c, int row) { return x - slope[c] * fabsf(ahead[c] - (row - WideMma::row(0))); });
    }
    if (scoring.softcap > 0) cap(scoring.softcap, scoring.inverse_softcap);
    if constexpr (kDense) {
      if (scoring.bias.data) add_bias(scoring.bias);
      if (scoring.mask.data) update_from(scoring.mask, [](float x, const char* at) { return read<u8>(at) ? x : -kInf; });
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
    const auto large = [&](float x) { return cap - 2 * cap * fast_reciprocal(1 + fast_exp2(x * (2 * kLog2E * inverse))); };
    float top = 0;
    update([&](float x, int, int) { return top = fmaxf(top, fabsf(x)), x; });
    if (warp_any(top >= kSmall * cap))
      update([&](float x, int, int) { return fabsf(x) < kSmall * cap ? small(x) : large(x); });
    else
      update([&](float x, int, int) { return small(x); });
  }

  RTC_FN void add_bias(const Tensor& bias) const {
    const auto add_as = [&](Dtype type) { update_from(bias, [&](float x, const char* at) { return x + load_float(at, type); }); };
    if (bias.dtype == Dtype::bf16) add_as(Dtype::bf16);
    else if (bias.dtype == Dtype::fp16) add_as(Dtype::fp16);
    else if (bias.dtype == Dtype::fp32) add_as(Dtype::fp32);
    else add_as(Dtype::fp64);
    update([](float x, int, int) { return in_log2_units(x); });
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
  using Softmax = OnlineSoftmax<WideMma, kWeightType, kSoftmaxSlack>;

  const Prefill& p;
  const Work& work;
  int first_row;
  Softmax& softmax;
  Range clear = work.clear;  // copies, so that they stay in registers
  float scale = work.scale * kLog2E;

  // Turns dot products into weights. The caller rescales what it has summed so far.
  template <class Scales>
  RTC_FN Rescale<WideMma> weigh(WideMma::C (&s)[kKeys / 16], int first_key, const Scales& scales) const {
    const TileScores<kKeys> scores = {s, p, work, first_row, first_key};
    const bool is_clear = clear.covers(first_key, kKeys);

    // A score times `unit` is a logit. That product is folded into the exponential, unless the unit is
    // not positive: then it would change which score is largest, and no tile counts as clear.
    float unit = scale;
    if constexpr (kExtras) unit = work.trusted.is_empty() ? 1.0f : scores.template apply_extras<kRules == Rules::dense>(scales);
    if (!is_clear) {
      if (!kExtras && !(unit > 0)) {
        scores.update([&](float x, int, int) { return x * unit; });
        unit = 1;
      }
      scores.hide_invisible();
    }

    const bool scales_v = kExtras && p.cache.v_token_scale.data;
    float peak[kCols];
#pragma unroll
    for (int c = 0; c < kCols; ++c) peak[c] = -kInf;
    if (scales_v) {
      scores.update([&](float x, int c, int row) { return peak[c] = fmaxf(peak[c], x * unit + value_exponent(scales.v[row])), x; });
    } else {
      scores.update([&](float x, int c, int) { return peak[c] = fmaxf(peak[c], x), x; });
#pragma unroll
      for (int c = 0; c < kCols; ++c) peak[c] *= unit;
    }
    const Rescale<WideMma> rescale = softmax.prepare(peak);
    scores.update([&](float x, int c, int) { return softmax.weigh(x, c, unit); });
    if (scales_v) scores.update([&](float x, int, int row) { return x * scales.v[row]; });
    return rescale;
  }

  // Stores kBlocks * 16 channels from `first_channel` on, of rows that are kWidth wide, as kOutType or fp32.
  template <Dtype kOutType, int kWidth, int kBlocks>
  RTC_FN void store(const WideMma::C (&out)[kBlocks], int first_channel = 0) const {
    const Output& output = p.output;
#pragma unroll
    for (int c = 0; c < kCols; ++c) {
      const auto totals = softmax.finish(c);
      const TileRow row(p.tiling, first_row + WideMma::col(c));
      if (row.token >= u32(work.task.tokens)) continue;

      State state = {{{totals.inverse_sum == 0 ? 0.0f : totals.inverse_sum * work.v_scale}}, totals.lse};
      if (output.sinks.data && work.split == 0) state = with_sink(output, work.first_head + row.head, state);
      if (work.task.faulty) state = {{{kNaN}}, kNaN};
      if (output.lse.data && first_channel + WideMma::row(0) == 0) write(work.lse + row.offset_in(output.lse), state.lse);
      char* to = work.out + row.offset_in(output.out);
      if (output.out.dtype == Dtype::fp32)
        store_row<Dtype::fp32, kWidth>(to, out, c, state.out[0], first_channel);
      else
        store_row<kOutType, kWidth>(to, out, c, state.out[0], first_channel);
    }
  }

  template <Dtype kType, int kWidth, int kBlocks>
  static RTC_FN void store_row(char* to, const WideMma::C (&out)[kBlocks], int c, float factor, int first_channel) {
    constexpr int kRun = WideMma::kRun, kWords = kRun * size_of(kType) / 4;
#pragma unroll
    for (int b = 0; b < kBlocks; ++b)
#pragma unroll
      for (int i = 0; i < WideMma::kValues; i += kRun) {
        const int channel = first_channel + 16 * b + WideMma::row(i);
        if (WideMma::lane_col(i) != c || (kWidth % (16 * kBlocks) && channel >= kWidth)) continue;
        const float* x = out[b].v + i;
        Vector<u32, kWords> words;
#pragma unroll
        for (int w = 0; w < kWords; ++w)
          if constexpr (kType == Dtype::fp32) words[w] = bit_cast<u32>(x[w] * factor);
          else words[w] = pack<kType>(x[2 * w] * factor, x[2 * w + 1] * factor);
        write(to + channel * size_of(kType), words);
      }
  }
};

}  // namespace rtc
