// A tile of rows in shared memory: how it is laid out, filled and read as matrix operands.
#pragma once
#include "tile/numbers.cuh"
#include "tile/widen.cuh"

namespace rtc {

// How operand loads divide a row of kWidth channels.
template <Dtype kElementType, int kWidth>
struct TileChannels {
  static constexpr Dtype kDtype = kElementType;
  static constexpr bool kBytewise = size_of(kDtype) == 1;
  static constexpr int kRowBytes = bytes_of(kDtype, kWidth);
  static_assert(kRowBytes % 16 == 0);

  // A step is the 32 bytes per row of one operand load: 16 channels of 16-bit data, 32 of 8-bit or 64 of NVFP4.
  static constexpr int kSteps = (kRowBytes + 31) / 32;
  static constexpr int kStepFragments = 32 / bytes_of(kDtype, 16);
  static constexpr int kFragments = kSteps * kStepFragments;

  // The channel that an element of a fragment holds. Operand loads move 16-bit elements, so 8-bit data comes out as the
  // even channels of a step and then the odd ones, and NVFP4 as every fourth. Nothing puts them back in order: q is
  // loaded to match K, and the output is stored to match V.
  static RTC_FN constexpr int channel(int fragment, int element) {
    return (fragment / kStepFragments * 16 + element) * kStepFragments + fragment % kStepFragments;
  }
};

// The tile is stored as slabs: column strips of 128, 64 or 32 bytes per row. Within a slab, the 16-byte chunks of a row
// are swizzled by the row number, so that eight rows of one column fall into different banks. These are wgmma's
// swizzled layouts, and TMA writes the 128-byte one.
template <Dtype kType, int kRows, int kWidth, int kSlabBytes = 128>
struct SharedTile : TileChannels<kType, kWidth> {
  using TileChannels<kType, kWidth>::kRowBytes;
  static constexpr int kSlabs = ceil_div(kRowBytes, kSlabBytes);
  static_assert(kRows % 16 == 0);

  alignas(128) char bytes[kSlabs * kRows * kSlabBytes];

  static RTC_FN u32 offset(u32 row, u32 byte) {
    const u32 swizzle = row * kSlabBytes / 128 % (kSlabBytes / 16) * 16;
    return (byte / kSlabBytes * kRows + row) * kSlabBytes + (byte % kSlabBytes ^ swizzle);
  }

  RTC_FN const char* at(int row, int byte) const { return bytes + offset(row, byte); }
  RTC_FN char* at(int row, int byte) { return bytes + offset(row, byte); }

  // Equals at(row + lane_row, byte + lane_byte), if 8 divides `row` and the two byte offsets have no bit in common. In
  // this form the compiler sees that a lane needs only a few base addresses, and immediate offsets for the rest.
  RTC_FN char* in_block(int row, int byte, u32 lane_row, u32 lane_byte) const {
    char* for_lane = opaque(bytes + (offset(lane_row, lane_byte) ^ byte % kSlabBytes));
    return for_lane + (byte / kSlabBytes * kRows + row) * kSlabBytes;
  }

  template <class Layout>
  RTC_FN typename Layout::A load_transposed(int row, int byte) const {
    return Layout::load_transposed(*this, row, byte);
  }

  // One warp's asynchronous copies to kCount rows, from data stored as kStored. If that is narrower than the tile's
  // type, each 16 bytes land at the start of the 32 that they will fill once they are widened.
  template <int kCount, Dtype kStored, bool kReadOnce = false>
  struct Fill {
    static constexpr int kGrowth = size_of(kType) / size_of(kStored);
    static constexpr int kRowLanes = kSlabBytes / 16 / kGrowth;  // that copy a row together
    static constexpr int kPasses = kCount * kRowLanes / kLanes;
    static_assert(kCount <= kLanes && kCount * kRowLanes % kLanes == 0);

    AsyncCopy<16, kReadOnce> copies[kPasses * kSlabs];
    u32 this_lane = lane();

    RTC_FN int lane_row(int pass) const { return pass * (kLanes / kRowLanes) + this_lane / kRowLanes; }
    RTC_FN int lane_byte(int slab) const { return slab * kSlabBytes + this_lane % kRowLanes * 16 * kGrowth; }

    // Lane first_lane + r passes the address of row first + r. Rows outside `wanted`, which also counts from `first`,
    // and the rest of the last slab become zeros: a probability of 0 would not cancel a stale NaN.
    RTC_FN void start(SharedTile& tile, int first, const char* address, Range wanted, int first_lane = 0) {
      this_lane = for_addresses(this_lane);
      start_to([&](int, int row, int byte) { return tile.at(first + row, byte); }, address, wanted, first_lane);
    }

    // Room for the stored rows outside the tile, so that they can be loaded while the tile is still in use.
    struct Staging { Vector<u32, 4> chunks[kPasses * kSlabs][kLanes]; };

    RTC_FN void start(Staging& staging, const char* address, Range wanted) {
      start_to([&](int n, int, int) { return &staging.chunks[n][this_lane]; }, address, wanted, 0);
    }

    template <class Place>
    RTC_FN void start_to(Place place, const char* address, Range wanted, int first_lane) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = lane_row(pass);
        const char* source = shuffle(address, first_lane + row);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          const int byte = lane_byte(slab), n = pass * kSlabs + slab;
          const bool in_row = (slab + 1) * kSlabBytes <= kRowBytes || byte < kRowBytes;
          copies[n].start(place(n, row, byte), source + (in_row ? byte / kGrowth : 0), in_row && wanted.contains(row));
        }
      }
    }

    RTC_FN void flush() const {
#pragma unroll
      for (int n = 0; n < kPasses * kSlabs; ++n) copies[n].flush();
    }

    // Once its copies have landed, a lane widens what it copied itself.
    RTC_FN void widen(SharedTile& tile, int first) const {
      if constexpr (kGrowth > 1) {
#pragma unroll 1
        for (int n = 0; n < kPasses * kSlabs; ++n) {
          const int row = first + lane_row(n / kSlabs), byte = lane_byte(n % kSlabs);
          const auto stored = read<Vector<u32, 4>>(tile.at(row, byte));
          write(tile.at(row, byte), widen_in_order<kStored, kType>(stored[0], stored[1]));
          write(tile.at(row, byte + 16), widen_in_order<kStored, kType>(stored[2], stored[3]));
        }
      }
    }

    // The same from a staging buffer. Loads are slow beside running wgmma, so the next chunk is always in flight.
    RTC_FN void widen(const Staging& staging, SharedTile& tile, int first) const {
      Vector<u32, 4> next = staging.chunks[0][this_lane];
#pragma unroll
      for (int n = 0; n < kPasses * kSlabs; ++n) {
        const Vector<u32, 4> stored = next;
        if (n + 1 < kPasses * kSlabs) next = staging.chunks[n + 1][this_lane];
#pragma unroll
        for (int half = 0; half < 2; ++half)
          write(tile.in_block(n / kSlabs * (kLanes / kRowLanes), n % kSlabs * kSlabBytes + 16 * half,
                              first + lane_row(0), lane_byte(0)),
                widen_in_order<kStored, kType>(stored[2 * half], stored[2 * half + 1]));
      }
    }
  };
};

template <bool kTransposed, class Tile>
RTC_FN Mma::A load_operand(const Tile& tile, int row, int byte) {
  return kTransposed ? tile.template load_transposed<Mma>(row, byte) : Mma::load(tile, row, byte);
}

// Calls use(fragment, operand) for the 16 rows of a tile from `row` on, as [row][channel] or transposed.
template <bool kTransposed, class Tile, class Use>
RTC_FN void for_each_fragment(const Tile& tile, int row, Use use) {
#pragma unroll
  for (int step = 0; step < Tile::kSteps; ++step) {
    const Mma::A raw = load_operand<kTransposed>(tile, row, 32 * step);
    if constexpr (Tile::kBytewise)
      widen_operand<Tile::kDtype>(raw, [&](int odd, const Mma::A& a) { use(2 * step + odd, a); });
    else use(step, raw);
  }
}

}  // namespace rtc
