// Brings one row of a query or of a cache into a shared tile of 16-bit values. A row is stored in two parts,
// each with its own address and type, and kRowLanes lanes copy it together, 16 bytes at a time.
#pragma once
#include "generated/spec.cuh"
#include "tile/shared_tile.cuh"

namespace rtc {

constexpr int kKeyWidth = kLatentDim + kRopeDim;

// The kWidth channels from kFirst on. 8-bit data lands in half of the 32 bytes that it will fill.
template <Dtype kStored, int kFirst, int kWidth, bool kReadOnce>
struct PartCopy {
  static constexpr int kChunk = 16 / size_of(kStored);  // channels
  static constexpr int kRounds = (kWidth / kChunk + kRowLanes - 1) / kRowLanes;

  AsyncCopy<16, kReadOnce> copies[kRounds ? kRounds : 1];

  static RTC_FN u32 row_lane() { return lane() % kRowLanes; }
  static RTC_FN u32 landing_half() { return kChunk == 16 ? row_lane() / 4 % 2 : 0; }  // keeps 8 lanes in 8 banks

  // Calls visit(round, channel of the part) for each of this lane's chunks.
  template <class Visit>
  static RTC_FN void for_each_chunk(Visit visit) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const u32 channel = (round * kRowLanes + row_lane()) * kChunk;
      if ((round + 1) * kRowLanes * kChunk <= kWidth || int(channel) < kWidth) visit(round, channel);
    }
  }

  // Rounds lie whole slabs apart, so a lane needs one address for them all.
  template <class Tile>
  static RTC_FN char* place(Tile& tile, u32 row, int round, u32 half) {
    char* first = opaque(tile.at(row, 2 * (kFirst + row_lane() * kChunk) + 16 * half));
    return first + Tile::offset(0, 2 * round * kRowLanes * kChunk);
  }

  template <class Tile>
  RTC_FN void start(Tile& tile, u32 row, const char* source, bool wanted) {
    source += 16 * row_lane();
    for_each_chunk([&](int round, u32) {
      copies[round].start(place(tile, row, round, landing_half()), source + 16 * kRowLanes * round, wanted);
    });
  }

  RTC_FN void release() const { for_each_chunk([&](int round, u32) { copies[round].release(); }); }

  // Once its copies have landed, a lane multiplies them by scale_of(channel) and rounds them to kDtype.
  template <class Tile, class ScaleOf>
  static RTC_FN void scale(Tile& tile, u32 row, ScaleOf scale_of) {
    for_each_chunk([&](int round, u32 channel) {
      const u32 half = landing_half();
      char* landing = place(tile, row, round, half);
      const auto factor = scale_of(channel);
      if constexpr (kChunk == 16) {
        const auto near = read<Vector<u32, 2>>(landing + 8 * half), far = read<Vector<u32, 2>>(landing + 8 - 8 * half);
        write(landing, widen_in_order<kStored, kDtype>(near[0], near[1], factor));
        write(place(tile, row, round, 1 - half), widen_in_order<kStored, kDtype>(far[0], far[1], factor));
      } else {
        write(landing, map<u32>(read<Vector<u32, 4>>(landing), [&](u32 pair) {
          return pack<kDtype>(half_to_float<kStored>(pair) * factor, half_to_float<kStored>(pair >> 16) * factor);
        }));
      }
    });
  }

  template <class Tile>
  static RTC_FN void widen(Tile& tile, u32 row) {
    if constexpr (kStored != kDtype) scale(tile, row, [](u32) { return Unscaled{}; });
  }
};

template <Dtype kLatentType, Dtype kRopeType, bool kReadOnce>
struct RowCopy {
  using Latent = PartCopy<kLatentType, 0, kLatentDim, kReadOnce>;
  using Rope = PartCopy<kRopeType, kLatentDim, kRopeDim, kReadOnce>;
  using Padding = PartCopy<kDtype, kKeyWidth, kKeyWidth % 16, false>;  // zeros, up to a whole step of a product

  // An unwanted row becomes zeros, since a weight of 0 would not hide a NaN. It must be readable even so.
  template <class Tile>
  static RTC_FN void start(Tile& tile, u32 row, const char* latent_row, const char* rope_row, bool wanted) {
    Latent latent;
    Rope rope;
    Padding padding;
    latent.start(tile, row, latent_row, wanted);
    rope.start(tile, row, rope_row, wanted);
    padding.start(tile, row, latent_row, false);
    latent.release();
    rope.release();
    padding.release();
  }

  template <class Tile>
  static RTC_FN void scale(Tile& tile, u32 row, const Quad& factors) {
    Latent::scale(tile, row, [&](u32) { return factors[0]; });
    Rope::scale(tile, row, [&](u32) { return factors[1]; });
  }
};

}  // namespace rtc
