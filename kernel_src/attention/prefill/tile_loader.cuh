// How one Hopper warp brings a whole tile of keys or values into shared memory: as TMA boxes where the
// pages allow it, and otherwise 16 bytes a lane.
#pragma once
#include "attention/prefill/key_rows.cuh"
#include "tile/warpgroup.cuh"

namespace rtc {

template <int kKeys, bool kMasked>
struct TileLoader {
  static constexpr int kBand = 16;

  const HopperPrefill& p;
  const Work& work;
  int key;
  KeyRow row;  // of this lane's box. It is looked up before the wait for room.

  RTC_FN TileLoader(const HopperPrefill& p, const Work& work, int key)
      : p(p), work(work), key(key), row(p.common.cache, work, key + min<int>(lane() * p.box_keys, kKeys - 1)) {
    row.offset &= -p.common.tiling.key_alignment;
    if (kMasked && p.box_keys) row.offset = work.task.first_slot + key;  // one box, which may start before the window
  }

  RTC_FN bool is_trusted() const { return work.trusted.covers(key, kKeys); }

  // The barrier still needs this warp's arrival, with the tile's bytes.
  template <class Tile>
  RTC_FN void start_boxes(Tile& tile, const TensorMap& map, Mbarrier& barrier) const {
    constexpr int kSlabChannels = Tile::kBytewise ? 128 : 64;
    const int head = uniform(work.kv_head);
#pragma unroll 1
    for (int first = 0, box = 0; first < kKeys; first += p.box_keys, ++box) {
      const int page = shuffle(row.page, box), offset = shuffle(row.offset, box);
      if (is_elected())
#pragma unroll
        for (int slab = 0; slab < Tile::kSlabs; ++slab)
          tma_load(tile.bytes + (slab * kKeys + first) * 128, map, barrier, slab * kSlabChannels, offset, head, page);
    }
  }

  // Those rows hold whatever lies around the sequence, and a weight of 0 would not hide a NaN.
  template <class Tile>
  RTC_FN void clear_untrusted(Tile& tile) const {
    if (is_trusted()) return;
    const Range rows = work.trusted.counted_from(key);
    const u32 me = fresh_lane();
#pragma unroll 1
    for (int row = me / 8; row < kKeys; row += 4)
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab)
        if (!rows.contains(row)) write(tile.at(row, slab * 128 + me % 8 * 16), Quad{});
  }

  // Returns when the tile is there and widened. All rows are looked up first, which needs no room yet.
  template <Dtype kStored, class Tile, class WaitForRoom>
  RTC_FN void gather(Tile& tile, const Tensor& from, WaitForRoom wait_for_room) const {
    typename Tile::template Fill<kBand, kStored> fill;
    fill.this_lane = fresh_lane();
    const char* rows[(kKeys + kLanes - 1) / kLanes];
#pragma unroll
    for (int first = 0; first < kKeys; first += kLanes)
      rows[first / kLanes] = KeyRow(p.common.cache, work, key + first + fill.this_lane).in(from, work);
    wait_for_room();
#pragma unroll
    for (int first = 0; first < kKeys; first += kBand) {
      fill.start(tile, first, rows[first / kLanes], kEverything, first % kLanes);
      fill.release();
    }
    commit_copies();
    wait_for_copies<0>();
#pragma unroll 1
    for (int first = 0; first < kKeys; first += kBand) fill.template widen<2>(tile, first);
    sync_warp();
  }

  template <class Scales>
  RTC_FN void copy_scales(Scales& scales) const {
    const PagedCache& cache = p.common.cache;
    if (!cache.k_token_scale.data && !cache.v_token_scale.data) return;
#pragma unroll 1
    for (int first = 0; first < kKeys; first += kLanes)
      KeyRow(cache, work, key + first + lane()).copy_scales(scales, cache, work, key, first, kKeys - first);
    commit_copies();
    wait_for_copies<0>();
    sync_warp();
  }
};

}  // namespace rtc
