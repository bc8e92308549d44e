// A warp's quarter of the channels in the warp-level kernel: of 16 queries, of the keys, and of the sums.
#pragma once
#include "mla/query_rows.cuh"

namespace rtc {

constexpr int kSlices = 4;
using QueryTile = SharedTile<kDtype, kRows, kKeyWidth>;
using KeyTile = SharedTile<kDtype, kTileKeys, kLatentUnits + kRopeDim>;

// Q K^T over kWidth 16-bit channels. The slices take steps of 16 in turn.
template <int kWidth>
struct HalfDots {
  static constexpr int kSteps = (kWidth + 15) / 16, kOwnSteps = (kSteps + kSlices - 1) / kSlices;

  WideMma::B q[kOwnSteps ? kOwnSteps : 1];

  template <class Visit>
  static RTC_FN void for_each_step(int slice, Visit visit) {
#pragma unroll
    for (int n = 0; n < kOwnSteps; ++n)
      if ((n + 1) * kSlices <= kSteps || n * kSlices + slice < kSteps) visit(n, 128 * n + 32 * slice);
  }

  RTC_FN void load(const QueryTile& queries, int first_row, int first_byte, int slice) {
    for_each_step(slice, [&](int n, int byte) { q[n] = WideMma::load_b(queries, first_row, first_byte + byte); });
  }

  RTC_FN void add(Scores& s, const KeyTile& keys, int first_byte, int slice) const {
    for_each_step(slice, [&](int n, int byte) {
#pragma unroll
      for (int b = 0; b < kKeyBlocks; ++b)
        WideMma::accumulate<kDtype>(s[b], WideMma::load(keys, 16 * b, first_byte + byte), q[n]);
    });
  }
};

// For tiles of 16-bit keys.
struct HalfSlice {
  static constexpr int kBlocks = (kValueDim - 1) / (16 * kSlices) + 1;

  int slice;
  HalfDots<kKeyWidth> dots;
  WideMma::C sums[kBlocks] = {};

  RTC_FN HalfSlice(const QueryTile& queries, int first_row, int slice) : slice(slice) {
    dots.load(queries, first_row, 0, slice);
  }

  RTC_FN void add_dots(Scores& s, const KeyTile& keys) const { dots.add(s, keys, 0, slice); }

  RTC_FN void add_values(const KeyTile& keys, int key, const WideMma::B& weights) {
#pragma unroll
    for (int f = 0; f < kBlocks; ++f)
      WideMma::accumulate<kDtype>(sums[f], WideMma::load_transposed(keys, key, 32 * (slice * kBlocks + f)), weights);
  }

  RTC_FN void store(const ResultRows& rows, Dtype type, WideMma::Scratch& scratch) const {
    const int first_channel = 16 * kBlocks * slice;
    if (first_channel < kValueDim) rows.store<kDtype, kValueDim, kBlocks>(sums, first_channel, type, scratch);
  }
};

// For tiles whose latent part stays 8-bit, and is widened to fp16 in registers. Operand loads move 16-bit units,
// so a step of 32 channels comes out as its even ones and its odd ones. The queries and the sums are held to match.
struct ByteSlice {
  static constexpr int kSteps = (kLatentDim - 1) / (32 * kSlices) + 1;

  int slice;
  WideMma::B q[kSteps][2];
  Factors unit;  // real query = q * unit
  HalfDots<kRopeDim> rope;
  WideMma::C sums[2 * kSteps] = {};

  RTC_FN int first_channel(int step) const { return 32 * (slice * kSteps + step); }

  RTC_FN ByteSlice(const QueryTile& queries, int first_row, int slice) : slice(slice) {
    rope.load(queries, first_row, 2 * kLatentDim, slice);
    WideMma::C wide[2 * kSteps];
    float top[kCols] = {}, inverse[kCols];
#pragma unroll
    for (int n = 0; n < kSteps * WideMma::kValues; ++n) {
      const int step = n / WideMma::kValues, i = n % WideMma::kValues, c = WideMma::lane_col(i);
      const u32 pair = read<u32>(queries.at(first_row + WideMma::col(c), 2 * first_channel(step) + 4 * WideMma::row(i)));
      wide[2 * step].v[i] = half_to_float<kDtype>(pair);
      wide[2 * step + 1].v[i] = half_to_float<kDtype>(pair >> 16);
    }
    update(wide, [&](float x, int c, int) { return top[c] = fmaxf(top[c], finite_magnitude(x)), x; });
#pragma unroll
    for (int c = 0; c < kCols; ++c) {
      const int shift = fp16_shift(warp_max(top[c], WideMma::kPeers));
      unit[c] = power_of_two(shift), inverse[c] = power_of_two(-shift);
    }
    update(wide, [&](float x, int c, int) { return x * inverse[c]; });
#pragma unroll
    for (int n = 0; n < 2 * kSteps; ++n) q[n / 2][n % 2] = WideMma::to_b<Dtype::fp16>(wide[n]);
  }

  RTC_FN void add_dots(Scores& s, const KeyTile& keys) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
#pragma unroll
      for (int b = 0; b < kKeyBlocks; ++b)
        widen_operand<kKvDtype>(WideMma::load(keys, 16 * b, first_channel(step)), [&](int odd, const WideMma::A& k) {
          WideMma::accumulate<Dtype::fp16>(s[b], k, q[step][odd]);
        });
    update(s, [&](float x, int c, int) { return x * unit[c]; });
    rope.add(s, keys, kLatentDim, slice);
  }

  RTC_FN void add_values(const KeyTile& keys, int key, const WideMma::B& weights) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      widen_operand<kKvDtype>(WideMma::load_transposed(keys, key, first_channel(step)), [&](int odd, const WideMma::A& v) {
        WideMma::accumulate<Dtype::fp16>(sums[2 * step + odd], v, weights);
      });
  }

  RTC_FN void store(const ResultRows& rows, Dtype type, WideMma::Scratch&) const {
#pragma unroll
    for (int n = 0; n < kSteps * WideMma::kValues; n += 2) {
      const int step = n / WideMma::kValues, i = n % WideMma::kValues, c = WideMma::lane_col(i);
      const int channel = first_channel(step) + 2 * WideMma::row(i);
      const float *even = sums[2 * step].v + i, *odd = sums[2 * step + 1].v + i;
      const Quad x = map<float>(Quad{{even[0], odd[0], even[1], odd[1]}}, [&](float x) { return x * rows.factor[c]; });
      if (!rows.exists[c]) continue;
      if (type == Dtype::fp32) write(rows.to[c] + 4 * channel, x);
      else write(rows.to[c] + 2 * channel, Vector<u32, 2>{{pack<kDtype>(x[0], x[1]), pack<kDtype>(x[2], x[3])}});
    }
  }
};

using Slice = Choose<kKeepsBytes, ByteSlice, HalfSlice>::Type;

}  // namespace rtc
