// A tile of V for chips whose loads cannot transpose. It is transposed once, while its copies pass through registers,
// and is then read as a plain operand whose rows are channels.
#pragma once
#include "tile/shared_tile.cuh"

namespace rtc {

// What is transposed are 16-bit elements, which hold two channels of 8-bit data. The keys form groups of as many as a
// lane reads at once, and the tile is stored as [group][element][key of the group]. Its 16-byte chunks are swizzled, so
// that both the stores and the loads avoid bank conflicts. The members mean what they do in SharedTile.
template <Dtype kType, int kKeys, int kWidth, int kSlabBytes = 128>
struct TransposedTile : TileChannels<kType, kWidth> {
  using Channels = TileChannels<kType, kWidth>;
  static constexpr int kGroup = WideMma::kAdjacentRows, kElementBytes = 2 * kGroup;
  static constexpr int kGroupBytes = sizeof(SharedTile<kType, kKeys, kWidth, kSlabBytes>) / kKeys * kGroup;

  alignas(128) char bytes[kKeys / kGroup * kGroupBytes];

  static RTC_FN u32 swizzle(u32 byte) { return byte / 128 % kGroup * 16; }
  static RTC_FN u32 offset(u32 group, u32 byte) { return group * kGroupBytes + (byte ^ swizzle(byte)); }

  // Here a row is an element, and both byte offsets are those of a group's first key.
  RTC_FN const char* in_block(int row, int byte, u32 lane_row, u32 lane_byte) const {
    const u32 for_lane = offset(lane_byte / kElementBytes, lane_row * kElementBytes) ^ swizzle(row * kElementBytes);
    return bytes + for_lane + (byte / kElementBytes * kGroupBytes + row * kElementBytes);
  }

  template <class Layout>
  RTC_FN typename Layout::A load_transposed(int key, int byte) const { return Layout::load(*this, byte / 2, 2 * key); }

  // In each pass a lane takes a part: one group's keys, and kElements of each.
  template <int kCount, Dtype kStored, bool kReadOnce = false>
  struct Fill {
    static constexpr int kGrowth = size_of(kType) / size_of(kStored);
    static constexpr int kElements = kCount / kGroup * Channels::kRowBytes / 16 < kLanes ? 4 : 8;
    static constexpr int kRowLanes = Channels::kRowBytes / 2 / kElements, kParts = kCount / kGroup * kRowLanes;
    static constexpr int kPasses = (kParts + kLanes - 1) / kLanes;
    using Stored = Vector<u32, kElements / 2 / kGrowth>;

    Stored loaded[kPasses][kGroup];
    SharedPointer to;
    Range wanted;
    u32 this_lane;

    RTC_FN u32 part(int pass) const { return min<u32>(pass * kLanes + this_lane, kParts - 1); }
    RTC_FN int key(int pass, int n) const { return part(pass) / kRowLanes * kGroup + n; }

    RTC_FN void start(TransposedTile& tile, int first, const char* address, Range wanted_keys) {
      to = to_shared(tile.bytes + first / kGroup * kGroupBytes);
      wanted = wanted_keys;
      this_lane = for_addresses(lane());
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass)
#pragma unroll
        for (int n = 0; n < kGroup; ++n) {
          const char* source = shuffle(address, key(pass, n)) + part(pass) % kRowLanes * sizeof(Stored);
          loaded[pass][n] = load_global<Stored, kReadOnce>(source);
        }
    }

    RTC_FN Vector<u32, 4> elements_of(int pass, int n) const {
      Vector<u32, 4> kept = {};
#pragma unroll
      for (int i = 0; i < int(sizeof(Stored) / 4); ++i)
        kept[i] = wanted.contains(key(pass, n)) ? loaded[pass][n][i] : 0;
      if constexpr (kGrowth == 1) return kept;
      else return widen_in_order<kStored, kType>(kept[0], kept[1]);
    }

    RTC_FN void flush() const {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (pass * kLanes + this_lane >= kParts) return;
        Vector<u32, 4> rows[kGroup], chunks[kElements * kGroup / 8];
#pragma unroll
        for (int n = 0; n < kGroup; ++n) rows[n] = elements_of(pass, n);
#pragma unroll
        for (int word = 0; word < kElements * kGroup / 2; ++word) {
          const int element = 2 * word / kGroup, n = 2 * word % kGroup;
          chunks[word / 4][word % 4] =
              permute_bytes(rows[n][element / 2], rows[n + 1][element / 2], element % 2 ? 0x7632 : 0x5410);
        }
        const u32 group = part(pass) / kRowLanes, first_byte = part(pass) % kRowLanes * sizeof(chunks);
#pragma unroll
        for (int n = 0; n < kElements * kGroup / 8; ++n)
          store_shared(to + offset(group, first_byte + 16 * n), chunks[n]);
      }
    }

    RTC_FN void widen(TransposedTile&, int) const {}  // `flush` has done it
  };
};

// A tile that is read only transposed.
template <Dtype kType, int kKeys, int kWidth, int kSlabBytes = 128>
using ValueTile = typename Conditional<kTransposingLoads, SharedTile<kType, kKeys, kWidth, kSlabBytes>,
                                       TransposedTile<kType, kKeys, kWidth, kSlabBytes>>::Type;

}  // namespace rtc
