// Brings one row of a query or of a cache into a shared tile of 16-bit values. A row is stored in two parts,
// each with its own address and type, and kRowLanes lanes copy it together.
#pragma once
#include "generated/spec.cuh"
#include "tile/shared_tile.cuh"

namespace rtc {

constexpr int kKeyWidth = kLatentDim + kRopeDim;
constexpr int kLatentUnits = kKeepsBytes ? kLatentDim / 2 : kLatentDim;  // of 16 bits, in a tile of keys

// A lane, as one of those of a row of a tile.
struct RowLane { u32 row, lane; };

// The kWidth channels from kFirst on, in rounds of 16 bytes a lane. A round of 8-bit data lands as it is, in the
// first half of what it will fill. Spread out as it lands, it would be read from L2 twice.
template <Dtype kStored, int kFirst, int kWidth, bool kReadOnce>
struct PartCopy {
  static constexpr int kGrowth = 2 / size_of(kStored);
  static constexpr int kSpan = 8 * kRowLanes;  // the channels that the lanes write at once
  static constexpr int kRounds = (kWidth + kGrowth * kSpan - 1) / (kGrowth * kSpan);

  AsyncCopy<16, kReadOnce> copies[kRounds ? kRounds : 1];

  // Whether there is a channel first + lane * step.
  static RTC_FN bool has(RowLane me, int first, int step) {
    return first + kRowLanes * step <= kWidth || int(first + me.lane * step) < kWidth;
  }

  // Spans lie whole slabs apart, so a lane needs one address for them all.
  template <class Tile>
  static RTC_FN char* place(Tile& tile, u32 row, int span, u32 byte) {
    return opaque(tile.at(row, 2 * kFirst + byte)) + Tile::offset(0, 2 * kSpan * span);
  }

  template <class Tile>
  RTC_FN void start(Tile& tile, RowLane me, const char* source, bool wanted) {
    source += 16 * me.lane;
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      if (has(me, round * kGrowth * kSpan, 8 * kGrowth))
        copies[round].start(place(tile, me.row, round * kGrowth, 16 * me.lane), source + 2 * kSpan * round, wanted);
  }

  RTC_FN void release(RowLane me) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      if (has(me, round * kGrowth * kSpan, 8 * kGrowth)) copies[round].release();
  }

  // Once the row has landed, multiplies it by scale_of(span's first channel, channels beyond that) and rounds it to
  // kDtype. Whole warps call this.
  template <class Tile, class ScaleOf>
  static RTC_FN void scale(Tile& tile, RowLane me, ScaleOf scale_of) {
    using Stored = Vector<u32, 4 / kGrowth>;  // eight channels
    Stored now[kGrowth], next[kGrowth];
    const auto read_round = [&](int round) {
#pragma unroll
      for (int n = 0; n < kGrowth; ++n)
        if (has(me, (round * kGrowth + n) * kSpan, 8))
          next[n] = read<Stored>(place(tile, me.row, round * kGrowth, (n * kRowLanes + me.lane) * sizeof(Stored)));
    };
    read_round(0);
#pragma unroll
    for (int span = 0; span < kRounds * kGrowth; ++span) {
      if (span % kGrowth == 0) {
        for (int n = 0; n < kGrowth; ++n) now[n] = next[n];
        read_round(span / kGrowth + 1);
        sync_warp();
      }
      if (has(me, span * kSpan, 8))
        write(place(tile, me.row, span, 16 * me.lane), rounded(now[span % kGrowth], scale_of(span * kSpan, 8 * me.lane)));
    }
  }

  template <class Scale>
  static RTC_FN Vector<u32, 4> rounded(const Vector<u32, 4 / kGrowth>& x, Scale scale) {
    if constexpr (kGrowth == 2) return widen_in_order<kStored, kDtype>(x[0], x[1], scale);
    else
      return map<u32>(x, [&](u32 pair) {
        return pack<kDtype>(half_to_float<kStored>(pair) * scale, half_to_float<kStored>(pair >> 16) * scale);
      });
  }

  template <class Tile>
  static RTC_FN void widen(Tile& tile, RowLane me) {
    if constexpr (kStored != kDtype) scale(tile, me, [](u32, u32) { return Unscaled{}; });
  }
};

template <Dtype kLatentType, int kLatentWidth, Dtype kRopeType, bool kReadOnce>
struct RowCopy {
  using Latent = PartCopy<kLatentType, 0, kLatentWidth, kReadOnce>;
  using Rope = PartCopy<kRopeType, kLatentWidth, kRopeDim, kReadOnce>;
  using Padding = PartCopy<kDtype, kLatentWidth + kRopeDim, kKeyWidth % 16, false>;  // zeros, up to a whole step of a product

  // An unwanted row becomes zeros, since a weight of 0 would not hide a NaN. It must be readable even so.
  template <class Tile>
  static RTC_FN void start(Tile& tile, RowLane me, const char* latent_row, const char* rope_row, bool wanted) {
    Latent latent;
    Rope rope;
    Padding padding;
    latent.start(tile, me, latent_row, wanted);
    rope.start(tile, me, rope_row, wanted);
    padding.start(tile, me, latent_row, false);
    latent.release(me);
    rope.release(me);
    padding.release(me);
  }

  template <class Tile>
  static RTC_FN void scale(Tile& tile, RowLane me, const Quad& factors) {
    Latent::scale(tile, me, [&](u32, u32) { return factors[0]; });
    Rope::scale(tile, me, [&](u32, u32) { return factors[1]; });
  }
};

}  // namespace rtc
