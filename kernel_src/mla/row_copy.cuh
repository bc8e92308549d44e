// Brings rows of queries or of a cache into a shared tile of 16-bit values. A row is stored in two parts, each with
// its own address and type. kRowLanes lanes copy a row together, and the same row of each other band of kBandRows.
#pragma once
#include "generated/spec.cuh"
#include "tile/shared_tile.cuh"

namespace rtc {

constexpr int kKeyWidth = kLatentDim + kRopeDim;
constexpr int kLatentUnits = kKeepsBytes ? kLatentDim / 2 : kLatentDim;  // of 16 bits, in a tile of keys

// A lane, as one of those of a row of the first band.
struct RowLane { u32 row, lane; };

// The kWidth channels from kFirst on, in rounds of 16 bytes a lane. A round of 8-bit data lands as it is, in the
// first half of what it will fill. Spread out as it lands, it would be read from L2 twice.
template <Dtype kStored, int kFirst, int kWidth, bool kReadOnce>
struct PartCopy {
  static constexpr int kGrowth = 2 / size_of(kStored);
  static constexpr int kSpan = 8 * kRowLanes;  // the channels that the lanes write at once
  static constexpr int kRounds = (kWidth + kGrowth * kSpan - 1) / (kGrowth * kSpan);
  using Stored = Vector<u32, 4 / kGrowth>;  // eight channels

  AsyncCopy<16, kReadOnce> copies[kRounds ? kRounds : 1];

  // Whether the lane has channels in a span, if each takes `count`.
  static RTC_FN bool has(RowLane me, int span, int count) {
    return span * kSpan + kRowLanes * count <= kWidth || int(span * kSpan + me.lane * count) < kWidth;
  }

  // Bands and spans lie whole slabs apart, so a lane needs one address for them all.
  template <class Tile>
  static RTC_FN char* in_first(Tile& tile, RowLane me, u32 byte) { return opaque(tile.at(me.row, 2 * kFirst + byte)); }
  template <class Tile>
  static RTC_FN int distance(int band, int span) { return Tile::offset(band * kBandRows, 2 * kSpan * span); }

  template <class Tile>
  RTC_FN void start(Tile& tile, RowLane me, int band, const char* source, bool wanted) {
    source += 16 * me.lane;
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      if (has(me, round * kGrowth, 8 * kGrowth))
        copies[round].start(in_first(tile, me, 16 * me.lane), source + 16 * kRowLanes * round, wanted,
                            distance<Tile>(band, round * kGrowth));
  }

  RTC_FN void release(RowLane me) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      if (has(me, round * kGrowth, 8 * kGrowth)) copies[round].release();
  }

  // Once kBands bands have landed, rounds them to kDtype. A lane first multiplies its channels by
  // scale_of(band, the span's first channel, how many more to its own). Whole warps call this.
  template <int kBands, class Tile, class ScaleOf>
  static RTC_FN void scale(Tile& tile, RowLane me, ScaleOf scale_of) {
    Vector<Stored, kBands * kGrowth> next;
    const auto read_round = [&](int round) {
#pragma unroll
      for (int n = 0; n < kBands * kGrowth; ++n) {
        const char* landed = in_first(tile, me, (n % kGrowth * kRowLanes + me.lane) * sizeof(Stored));
        if (has(me, round * kGrowth + n % kGrowth, 8))
          next[n] = read<Stored>(landed + distance<Tile>(n / kGrowth, round * kGrowth));
      }
    };
    read_round(0);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const auto now = next;
      read_round(round + 1);
      sync_warp();
#pragma unroll
      for (int n = 0; n < kBands * kGrowth; ++n) {
        const int band = n / kGrowth, span = round * kGrowth + n % kGrowth;
        char* to = in_first(tile, me, 16 * me.lane) + distance<Tile>(band, span);
        if (has(me, span, 8)) write(to, rounded(now[n], scale_of(band, span * kSpan, 8 * me.lane)));
      }
    }
  }

  template <class Scale>
  static RTC_FN Vector<u32, 4> rounded(const Stored& x, Scale scale) {
    const auto scaled = [&](u32 bits) { return half_to_float<kStored>(bits) * scale; };
    if constexpr (kGrowth == 2) return widen_in_order<kStored, kDtype>(x[0], x[1], scale);
    else return map<u32>(x, [&](u32 pair) { return pack<kDtype>(scaled(pair), scaled(pair >> 16)); });
  }

  template <int kBands, class Tile>
  static RTC_FN void widen(Tile& tile, RowLane me) {
    if constexpr (kStored != kDtype) scale<kBands>(tile, me, [](int, int, u32) { return Unscaled{}; });
  }
};

template <Dtype kLatentType, int kLatentWidth, Dtype kRopeType, bool kReadOnce>
struct RowCopy {
  using Latent = PartCopy<kLatentType, 0, kLatentWidth, kReadOnce>;
  using Rope = PartCopy<kRopeType, kLatentWidth, kRopeDim, kReadOnce>;
  using Padding = PartCopy<kDtype, kLatentWidth + kRopeDim, kKeyWidth % 16, false>;  // zeros, to end a product's step

  // An unwanted row becomes zeros, since a weight of 0 would not hide a NaN. It must be readable even so.
  template <class Tile>
  static RTC_FN void start(Tile& tile, RowLane me, int band, const char* latent_row, const char* rope_row,
                           bool wanted) {
    Latent latent;
    Rope rope;
    Padding padding;
    latent.start(tile, me, band, latent_row, wanted);
    rope.start(tile, me, band, rope_row, wanted);
    padding.start(tile, me, band, latent_row, false);
    latent.release(me);
    rope.release(me);
    padding.release(me);
  }

  // By the first two of each row's `scales`.
  template <int kBands, class Tile>
  static RTC_FN void scale(Tile& tile, RowLane me, const Quad* scales) {
    const auto of_part = [&](int part) {
      return [=](int band, int, u32) { return scales[band * kBandRows + me.row][part]; };
    };
    Latent::template scale<kBands>(tile, me, of_part(0));
    Rope::template scale<kBands>(tile, me, of_part(1));
  }
};

}  // namespace rtc
