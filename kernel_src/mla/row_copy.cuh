// Copies rows of queries or of a cache into a shared tile of 16-bit values. A row is stored in two parts, latent and
// rope, each with its own address and type. A band is the kBandRows rows that are copied at once: kRowLanes lanes copy
// one row together, and the same row of every other band.
#pragma once
#include "generated/spec.cuh"
#include "tile/nvfp4.cuh"

namespace rtc {

constexpr int kKeyWidth = kLatentDim + kRopeDim;
constexpr int kLatentElements = kKeepsBytes ? kLatentDim / 2 : kLatentDim;  // 16-bit elements per row of a key tile

// A thread's row within a band, and its lane among those that copy the row.
struct RowLane { u32 row, lane; };

// Copies the kWidth channels from kFirst on, in rounds of 16 bytes per lane. A round of narrow data lands densely, at
// the start of what it will fill once widened. If it were spread out as it lands, it would be read from L2 twice.
template <Dtype kStored, int kFirst, int kWidth, bool kReadOnce>
struct PartCopy {
  static constexpr int kGrowth = 4 / bytes_of(kStored, 2);
  static constexpr int kStripe = 8 * kRowLanes;  // the channels that a row's lanes write at once
  static constexpr int kRounds = (kWidth + kGrowth * kStripe - 1) / (kGrowth * kStripe);
  using Stored = Vector<u32, 4 / kGrowth>;  // eight channels

  AsyncCopy<16, kReadOnce> copies[kRounds ? kRounds : 1];

  // Whether the lane has channels in a stripe, if each lane takes `count`.
  static RTC_FN bool has(RowLane row_lane, int stripe, int count) {
    return stripe * kStripe + kRowLanes * count <= kWidth || int(stripe * kStripe + row_lane.lane * count) < kWidth;
  }

  // Bands and stripes lie whole slabs apart, so a lane needs one base address for them all.
  template <class Tile>
  static RTC_FN char* in_first(Tile& tile, RowLane row_lane, u32 byte) {
    return opaque(tile.at(row_lane.row, 2 * kFirst + byte));
  }
  template <class Tile>
  static RTC_FN int distance(int band, int stripe) { return Tile::offset(band * kBandRows, 2 * kStripe * stripe); }

  template <class Tile>
  RTC_FN void start(Tile& tile, RowLane row_lane, int band, const char* source, bool wanted) {
    source += 16 * row_lane.lane;
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      if (has(row_lane, round * kGrowth, 8 * kGrowth))
        copies[round].start(in_first(tile, row_lane, 16 * row_lane.lane), source + 16 * kRowLanes * round, wanted,
                            distance<Tile>(band, round * kGrowth));
  }

  RTC_FN void flush(RowLane row_lane) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      if (has(row_lane, round * kGrowth, 8 * kGrowth)) copies[round].flush();
  }

  // Once kBands bands have landed, converts them to kDtype in place. A lane first multiplies its channels by
  // scale_of(band, the stripe's first channel, the lane's offset from that). Whole warps call this.
  template <int kBands, class Tile, class ScaleOf>
  static RTC_FN void scale(Tile& tile, RowLane row_lane, ScaleOf scale_of) {
    row_lane.lane = for_addresses(row_lane.lane);
    Vector<Stored, kBands * kGrowth> next;
    const auto read_round = [&](int round) {
#pragma unroll
      for (int n = 0; n < kBands * kGrowth; ++n) {
        const char* landed = in_first(tile, row_lane, (n % kGrowth * kRowLanes + row_lane.lane) * sizeof(Stored));
        if (has(row_lane, round * kGrowth + n % kGrowth, 8))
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
        const int band = n / kGrowth, stripe = round * kGrowth + n % kGrowth;
        char* to = in_first(tile, row_lane, 16 * row_lane.lane) + distance<Tile>(band, stripe);
        if (has(row_lane, stripe, 8)) write(to, rounded(now[n], scale_of(band, stripe * kStripe, 8 * row_lane.lane)));
      }
    }
  }

  template <class Scale>
  static RTC_FN Vector<u32, 4> rounded(const Stored& x, Scale scale) {
    const auto scaled = [&](u32 bits) { return half_to_float<kStored>(bits) * scale; };
    if constexpr (kGrowth == 4) return widen_nvfp4<kDtype>(x[0], scale);
    else if constexpr (kGrowth == 2) return widen_in_order<kStored, kDtype>(x[0], x[1], scale);
    else return map<u32>(x, [&](u32 pair) { return pack<kDtype>(scaled(pair), scaled(pair >> 16)); });
  }

  template <int kBands, class Tile>
  static RTC_FN void widen(Tile& tile, RowLane row_lane) {
    if constexpr (kStored != kDtype) scale<kBands>(tile, row_lane, [](int, int, u32) { return Unscaled{}; });
  }
};

template <Dtype kLatentType, int kLatentWidth, Dtype kRopeType, bool kReadOnce>
struct RowCopy {
  using Latent = PartCopy<kLatentType, 0, kLatentWidth, kReadOnce>;
  using Rope = PartCopy<kRopeType, kLatentWidth, kRopeDim, kReadOnce>;
  using Padding = PartCopy<kDtype, kLatentWidth + kRopeDim, kKeyWidth % 16, false>;  // zeros, to fill an MMA step

  // An unwanted row becomes zeros, since a probability of 0 would not cancel a NaN. It must be readable even so.
  template <class Tile>
  static RTC_FN void start(Tile& tile, RowLane row_lane, int band, const char* latent_row, const char* rope_row,
                           bool wanted) {
    row_lane.lane = for_addresses(row_lane.lane);
    Latent latent;
    Rope rope;
    Padding padding;
    latent.start(tile, row_lane, band, latent_row, wanted);
    rope.start(tile, row_lane, band, rope_row, wanted);
    padding.start(tile, row_lane, band, latent_row, false);
    latent.flush(row_lane);
    rope.flush(row_lane);
    padding.flush(row_lane);
  }

  // Multiplies each row's latent part by element 0 of its `scales`, and its rope part by element 1.
  template <int kBands, class Tile, class Scales>
  static RTC_FN void scale(Tile& tile, RowLane row_lane, const Scales* scales) {
    const auto of_part = [&](int part) {
      return [=](int band, int, u32) { return scales[band * kBandRows + row_lane.row][part]; };
    };
    Latent::template scale<kBands>(tile, row_lane, of_part(0));
    Rope::template scale<kBands>(tile, row_lane, of_part(1));
  }
};

}  // namespace rtc
