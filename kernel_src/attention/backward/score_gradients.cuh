// From one warp's Q K^T and dO V^T to the probabilities P and the scores' gradient dS = P (dO V^T - delta).
//
// The fragments are those of the forward pass transposed: a lane's columns are keys, and tokens run down the rows. P
// and dS are then operands of the products that give dV and dK, and a mask is a few ranges of rows for each column.
#pragma once
#include "attention/apply_variant.cuh"
#include "attention/backward/key_tile.cuh"
#include "attention/denominator.cuh"
#include "attention/dropout.cuh"
#include "attention/softcap.cuh"

namespace rtc {

constexpr int kScoreBlocks = kScoreQueries / 16;  // of the tokens whose scores one warp computes
using ScoreTile = WideMma::C[kScoreBlocks];
using OperandTile = WideMma::B[kScoreBlocks];

struct ScoreGradients {
  static constexpr int kCols = WideMma::kLaneCols, kValues = WideMma::kValues;
  using RowBits = Vector<u32, kCols>;

  const BackwardParams& p;
  const KeyTile& tile;
  const Step& step;       // from the warp's first token on
  const RowStats* stats;  // of the step's blocks, in shared memory
  int first_row;          // of the warp's 16 keys in the tile

  RTC_FN int key(int c) const { return tile.first_key + first_row + WideMma::col(c); }

  static RTC_FN WideMma::C per_row(const float (&of_block)[16]) {
    constexpr int kRun = WideMma::kAdjacentRows < 4 ? WideMma::kAdjacentRows : 4;
    WideMma::C values;
#pragma unroll
    for (int i = 0; i < kValues; ++i)
      values.v[i] = reinterpret_cast<const Vector<float, kRun>&>(of_block[WideMma::row(i - i % kRun)])[i % kRun];
    return values;
  }

  // A bit for each of the lane's tokens that sees the key.
  RTC_FN RowBits visible_rows() const {
    const auto bits_of = [&](Range tokens) {
      const auto before = [&](int token) { return rows_before<WideMma, kScoreQueries>(token - step.first_token); };
      return before(tokens.end) & ~before(tokens.begin);
    };
    RowBits bits;
#pragma unroll
    for (int c = 0; c < kCols; ++c) bits[c] = bits_of(seeing_tokens(p.batch, tile.slice, key(c)));
    if (p.column_mask.hidden.data)
#pragma unroll
      for (int n = 0; n < 2 * kCols; ++n) {
        const HiddenRows hidden = read<HiddenRows>(tile.of_mask(p, p.column_mask.hidden, step.head, n % 2, key(n / 2)));
        bits[n / 2] &= ~bits_of({int(hidden.begin), int(hidden.begin + hidden.count)});
      }
    return bits;
  }

  // Calls change(score, address) with the element of a [sequence, head, token, key] array, or with the nearest one.
  template <class Change>
  RTC_FN void update_from(WideMma::C (&x)[1], int first_token, const Tensor& dense, Change change) const {
    const char* columns[kCols];
#pragma unroll
    for (int c = 0; c < kCols; ++c)
      columns[c] = at(dense, tile.slice.sequence, step.head, 0, min(key(c), tile.slice.length - 1));
    const int last = tile.slice.active_tokens - 1;
    update(x, [&](float s, int c, int row) {
      return change(s, columns[c] + min(first_token + row, last) * dense.stride[2]);
    });
  }

  // A row that does not exist, or sees no key, has an infinite LSE. A variant may give anything there.
  RTC_FN void apply_variant(const VariantValues values, WideMma::C& x, WideMma::C& slope, const WideMma::C& lse,
                            int first_position) const {
    const int sequence = tile.slice.sequence, head = step.head;
    const auto operands_of = [&](int i) {
      return variant::Operands{x.v[i], head, first_position + WideMma::row(i), key(WideMma::lane_col(i))};
    };
    variant::apply_to_each<kValues>(values, sequence, operands_of, [&](int i, variant::Result result) {
      x.v[i] = lse.v[i] == kInf ? -kInf : result.logit();
      slope.v[i] *= result.slope;
    });
  }

  // The modifications of attention/scores.cuh for one block of tokens. Returns the logits less the LSE, in log2 units,
  // and sets `slope` to the derivative of the soft cap and the variant.
  RTC_FN WideMma::C modified(const WideMma::C& scores, int block, WideMma::C& slope) const {
    const Scoring& scoring = p.scoring;
    const int first_token = step.first_token + 16 * block;
    WideMma::C x[1] = {scores};
    update(x, [&](float s, int, int) { return s * scoring.scale; });
    if (scoring.slopes.data) {
      const float alibi = load_float(at(scoring.slopes, tile.slice.sequence, step.head), scoring.slopes.dtype);
      const int position = tile.slice.position + first_token;
      update(x, [&](float s, int c, int row) { return s - alibi * fabsf(float(position + row - key(c))); });
    }
    if (scoring.softcap > 0) apply_softcap<WideMma>(x, scoring.softcap, scoring.inverse_softcap);
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const float tanh = x[0].v[i] * scoring.inverse_softcap;
      slope.v[i] = scoring.softcap > 0 ? fmaxf(1 - tanh * tanh, 0.0f) : 1.0f;
    }

    const WideMma::C lse = per_row(stats[block].lse);
    if constexpr (variant::kExists) apply_variant(p.variant, x[0], slope, lse, tile.slice.position + first_token);
    if (const Tensor& bias = scoring.bias; bias.data)
      with_float_type(bias.dtype, [&](Dtype type) {
        update_from(x, first_token, bias, [&](float s, const char* at) { return s + load_float(at, type); });
      });
    if (p.scratch.lse_rests) {
      const float* rests = tile.scratch_of(p, step).lse_rests();
      const int last = tile.tokens_in(step) - 1;
#pragma unroll
      for (int i = 0; i < kValues; ++i)
        x[0].v[i] = to_log2_units(x[0].v[i]) - lse.v[i] - rests[min(16 * block + WideMma::row(i), last)];
    } else {
#pragma unroll
      for (int i = 0; i < kValues; ++i) x[0].v[i] = fmaf(x[0].v[i], kLog2E, -lse.v[i]);
    }
    if (scoring.mask.data)
      update_from(x, first_token, scoring.mask, [](float s, const char* at) { return read<u8>(at) ? s : -kInf; });
    return x[0];
  }

  template <bool kMasked, bool kWithSlope>
  RTC_FN void to_probs_with(ScoreTile& s, OperandTile& probs, const WideMma::C* loaded_lse,
                            const RowBits& visible) const {
#pragma unroll
    for (int b = 0; b < kScoreBlocks; ++b) {
      WideMma::C x, slope;
      if constexpr (kHasScoreMods) {
        x = modified(s[b], b, slope);
      } else {
        const WideMma::C lse = loaded_lse ? loaded_lse[b] : per_row(stats[b].lse);
#pragma unroll
        for (int i = 0; i < kValues; ++i) x.v[i] = fmaf(s[b].v[i], p.scoring.scale * kLog2E, -lse.v[i]);
      }
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        const bool is_visible = !kMasked || visible[WideMma::lane_col(i)] >> row_bit(b, i) & 1;
        x.v[i] = is_visible ? fast_exp2(x.v[i]) : 0;
        const bool has_slope = kHasScoreMods && kWithSlope && !(variant::kExists && x.v[i] == 0);  // it may be NaN
        s[b].v[i] = has_slope ? x.v[i] * slope.v[i] : x.v[i];
      }
      if constexpr (kDropout) drop(s[b], x, b);
      probs[b] = WideMma::to_b<kDtype>(x);
    }
  }

  RTC_FN bool is_dropped(int block, int i) const {
    const DropoutPattern pattern(p.dropout, tile.slice.sequence, step.head);
    return !pattern.keeps(step.first_token + 16 * block + WideMma::row(i), key(WideMma::lane_col(i)));
  }

  // The sign of `weights` remembers what was dropped, unless a variant's slope needs it.
  RTC_FN void drop(WideMma::C& weights, WideMma::C& probs, int block) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i)
      if (is_dropped(block, i)) probs.v[i] = 0, weights.v[i] = variant::kExists ? weights.v[i] : -weights.v[i];
  }

  // Makes `probs` the P that multiplies dO, and leaves in `s` what to_d_scores needs. A bias is added after the soft
  // cap and the variant, so its gradient has no slope.
  template <bool kWithSlope = true>
  RTC_FN void to_probs(ScoreTile& s, OperandTile& probs, const WideMma::C* loaded_lse = nullptr) const {
    RowBits visible;
#pragma unroll
    for (int c = 0; c < kCols; ++c) visible[c] = ~0u;
    if (step.is_masked) visible = visible_rows();
    if (kHasScoreMods || kDropout || step.is_masked) to_probs_with<true, kWithSlope>(s, probs, loaded_lse, visible);
    else to_probs_with<false, kWithSlope>(s, probs, loaded_lse, visible);
  }

  // dS of one block of tokens, without the softmax's scale.
  RTC_FN WideMma::C to_d_scores(const ScoreTile& s, const ScoreTile& d_probs, int block) const {
    const WideMma::C delta = per_row(stats[block].delta);
    WideMma::C d_scores;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const float weight = s[block].v[i], d_prob = d_probs[block].v[i];
      if constexpr (kDropout && variant::kExists)
        d_scores.v[i] = weight * ((is_dropped(block, i) ? 0 : d_prob * p.dropout.factor) - delta.v[i]);
      else if constexpr (kDropout)
        d_scores.v[i] = fabsf(weight) * ((weight > 0 ? d_prob * p.dropout.factor : 0) - delta.v[i]);
      else
        d_scores.v[i] = weight * (d_prob - delta.v[i]);
    }
    return d_scores;
  }
};

}  // namespace rtc
