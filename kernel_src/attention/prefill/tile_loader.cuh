// How one Hopper warp loads a whole tile of keys or values into shared memory: as TMA boxes where the pages allow it,
// and otherwise with cp.async, 16 bytes per lane.
#pragma once
#include "attention/prefill/key_rows.cuh"
#include "tile/warpgroup.cuh"

namespace rtc {

template <int kKeys, bool kAligned>
struct TileLoader {
  static constexpr int kBand = 16;

  const HopperPrefillParams& p;
  const WorkTile& work;
  int key;
  KeyRow row;  // of this lane's box; it is looked up before the stage is acquired

  RTC_FN TileLoader(const HopperPrefillParams& p, const WorkTile& work, int key)
      : p(p), work(work), key(key), row(p.common.cache, work, key + min<int>(lane() * p.box_keys, kKeys - 1)) {
    row.offset &= -p.common.tiling.key_alignment;
    if (kAligned && p.box_keys) row.offset = work.slice.first_slot + key;  // one box, which may start before the window
  }

  RTC_FN bool is_all_valid() const { return work.valid.covers(key, kKeys); }

  // The caller must still arrive at the barrier, expecting the tile's bytes.
  template <class Tile>
  RTC_FN void start_tma(Tile& tile, const TensorMap& map, Mbarrier& barrier) const {
    constexpr int kSlabChannels = Tile::kBytewise ? 128 : 64;
    const int head = uniform(work.kv_head);
#pragma unroll 1
    for (int first = 0, box = 0; first < kKeys; first += p.box_keys, ++box) {
      const int page = shuffle(row.page, box), offset = shuffle(row.offset, box);
      if (elect_one())
#pragma unroll
        for (int slab = 0; slab < Tile::kSlabs; ++slab)
          tma_load(tile.bytes + (slab * kKeys + first) * 128, map, barrier, slab * kSlabChannels, offset, head, page);
    }
  }

  // Invalid rows hold whatever lies around the sequence, and a probability of 0 would not cancel a NaN.
  template <class Tile>
  RTC_FN void zero_invalid_rows(Tile& tile) const {
    if (!is_all_valid()) zero_rows_outside(tile, work.valid.counted_from(key));
  }

  // Returns when the tile has landed. It looks up all rows first, and only then acquires the stage.
  template <Dtype kStored, class Tile, class Acquire>
  RTC_FN void gather(Tile& tile, const Tensor& from, Acquire acquire) const {
    typename Tile::template Fill<kBand, kStored> fill;
    fill.this_lane = unhoisted_lane();
    const char* rows[(kKeys + kLanes - 1) / kLanes];
#pragma unroll
    for (int first = 0; first < kKeys; first += kLanes)
      rows[first / kLanes] = KeyRow(p.common.cache, work, key + first + fill.this_lane).in(from, work);
    acquire();
#pragma unroll
    for (int first = 0; first < kKeys; first += kBand) {
      fill.start(tile, first, rows[first / kLanes], kEverything, first % kLanes);
      fill.flush();
    }
    commit_copies();
    wait_for_copies<0>();
    sync_warp();
  }

  template <class Scales>
  RTC_FN void copy_scales(Scales& scales) const {
    const PagedKv& cache = p.common.cache;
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
