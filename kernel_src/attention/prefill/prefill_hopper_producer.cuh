// The four loading warps of prefill_hopper.cu. Warp 0 loads K. Warp 1 takes the next item and loads its Q, and
// helps with K where TMA cannot be used. Warps 2 and 3 load V in turn, and transpose it if it stays 8-bit.
#pragma once
#include "attention/prefill/tile_loader.cuh"
#include "attention/prefill/prefill_hopper_shared.cuh"
#include "tile/warpgroup.cuh"

namespace rtc {

constexpr int kLookaheadKeys = 4 * kTileKeys;  // the next item is taken when this many are left to load

using Loader = TileLoader<kTileKeys, kMasked>;

struct Producer {
  const HopperPrefill& p;
  Shared& smem;
  int warp;
  u32 phase = 0;  // of this warp's own barrier: `nearly_done` or `landed`

  RTC_FN bool uses_boxes() const { return kDtype == kKvDtype && p.box_keys; }

  // The n-th item of this block. With no counter they are dealt back and forth, which evens out falling lengths.
  RTC_FN void schedule(u32 n) {
    const Tiling& tiling = p.common.tiling;
    Work& work = smem.work[n % kItemSlots];
    smem.work_ring.wait_for_room(n);
    if (lane() == 0) {
      PlanHeader* plan = reinterpret_cast<PlanHeader*>(tiling.header);
      u32 item = n * tiling.blocks + (n % 2 ? tiling.blocks - 1 - block_index() : block_index());
      if (n > 0 && plan) item = tiling.blocks + atomic_add(&plan->items_taken, 1);
      if (item < count_items(tiling)) describe_work<kTileKeys, kMasked>(work, p.common, item); else work.span = {};
    }
    if constexpr (kMasked) trim_span<kTileKeys>(work, p.common.column_mask);
    smem.work_ring.publish(n);
    if (work.exists()) load_queries(n, work);
  }

  RTC_FN void load_queries(u32 n, const Work& work) {
    const Tiling& tiling = p.common.tiling;
    const bool is_packed = p.common.batch.packing != Packing::batched;
    const int token = work.first_token + (is_packed ? work.task.q_row : 0), q_row = is_packed ? 0 : work.task.q_row;
    constexpr int kSlabChannels = 128 / size_of(kDtype);
    if (!kHasNextQueries && is_elected())
      for (int slab = 0; slab < QTile::kSlabs; ++slab)
        tma_prefetch(p.q_map, slab * kSlabChannels, work.first_head, token, q_row);
    smem.q_ring.wait_for_room(n);
    if (!is_elected()) return;
    Mbarrier& barrier = smem.q_ring.filling(n);
    QTile& tile = smem.q[n % kQueryStages];
    for (int slab = 0; slab < QTile::kSlabs; ++slab)
      tma_load(tile.at(0, slab * 128), p.q_map, barrier, slab * kSlabChannels, work.first_head, token, q_row);
    barrier.arrive_expecting(QTile::kSlabs * tiling.tile_tokens * tiling.packed_heads * 128);
  }

  RTC_FN void load_keys(u32 n, const Loader& loader, int next_key) {
    KTile& tile = smem.k[n % kStages];
    const auto wait_for_room = [&] { smem.k_ring.wait_for_room(n); };
    if (uses_boxes()) {
      wait_for_room();
      loader.start_boxes(tile, p.k_map, smem.k_ring.filling(n));
    } else {
      loader.gather<kKvDtype>(tile, p.common.cache.k, wait_for_room);
    }
    if constexpr (kExtras) loader.copy_scales(smem.scales[n % kStages]);
    if constexpr (kMasked) load_mask(smem.masks[n % kStages], loader, next_key);
    if (!uses_boxes()) smem.k_ring.publish(n);
    else if (lane() == 0) smem.k_ring.filling(n).arrive_expecting(sizeof(KTile));
  }

  RTC_FN void load_mask(MaskStage& stage, const Loader& loader, int next_key) const {
    if (lane() == 0) stage.next_key = next_key;
    stage.mask.start_copy(p.common.column_mask, loader.work, loader.key);
    commit_copies();
    wait_for_copies<0>();
    sync_warp();
  }

  template <class Tile, class Staging>
  RTC_FN void load_values(u32 n, const Loader& loader, Tile& tile, Staging& untransposed) {
    const auto wait_for_room = [&] { smem.v_ring.wait_for_room(n); };
    if constexpr (kFp8Weights) {
      fetch_values(untransposed, loader, [] {});
      sync_warp();
      wait_for_room();
      transpose_bytes(tile, untransposed);
      if (n < kValueStages) write_ones(tile);
    } else {
      if (uses_boxes() && loader.is_trusted()) {
        wait_for_room();
        return send_values(tile, loader, smem.v_ring.filling(n));
      }
      fetch_values(tile, loader, wait_for_room);
    }
    smem.v_ring.publish(n);
  }

  template <class Tile>
  static RTC_FN void write_ones(Tile& tile) {
    constexpr u32 kOnes = 0x38383838;
#pragma unroll 1
    for (int byte = lane() / 16 * 4; byte < kTileKeys; byte += 8)
      write(tile.at(16 * kValueBlocks + lane() % 16, byte), kOnes);
  }

  RTC_FN void send_values(StoredVTile& tile, const Loader& loader, Mbarrier& barrier) const {
    loader.start_boxes(tile, p.v_map, barrier);
    if (lane() == 0) barrier.arrive_expecting(sizeof(StoredVTile));
  }

  template <class WaitForRoom>
  RTC_FN void fetch_values(StoredVTile& tile, const Loader& loader, WaitForRoom wait_for_room) {
    if (uses_boxes()) {
      wait_for_room();
      send_values(tile, loader, smem.landed[warp % 2]);
      smem.landed[warp % 2].wait(phase++ % 2);
    } else {
      loader.gather<kKvDtype>(tile, p.common.cache.v, wait_for_room);
    }
    loader.clear_untrusted(tile);
  }

  static RTC_FN bool passes_lookahead(int key, int next, int end) {
    return kMasked ? key + kLookaheadKeys < end && end <= next + kLookaheadKeys : next + kLookaheadKeys == end;
  }

  // Calls load(n, loader, first key of the next tile) for this warp's tiles: every second one if two warps take turns.
  template <bool kSchedules, class Load>
  RTC_FN void for_each_tile(bool takes_turns, Load load) {
#pragma unroll 1
    for (u32 item = 0, n = 0;; ++item) {
      if (kSchedules && warp == 1) schedule(item);
      const Work& work = smem.receive_work(item);
      if (!work.exists()) return;
      TileWalk<kTileKeys, kMasked> walk;
#pragma unroll 1
      for (int key = work.span.begin, next; key < work.span.end && (takes_turns || warp == 0); key = next, ++n) {
        next = walk.after(key, p.common, work);
        if (!takes_turns || n % 2 == warp % 2) load(n, Loader(p, work, key), next);
        if (kSchedules && warp == 0 && lane() == 0 && passes_lookahead(key, next, work.span.end))
          smem.nearly_done.arrive();
      }
      // An item taken sooner might wait here while another block is idle.
      if (kSchedules && warp == 1 && work.span.size() > kLookaheadKeys) smem.nearly_done.wait(phase++ % 2);
      smem.work_ring.release(item);
    }
  }

  RTC_FN void run() {
    if (warp < 2)
      for_each_tile<true>(!uses_boxes(), [&](u32 n, const Loader& loader, int next) { load_keys(n, loader, next); });
    else
      for_each_tile<false>(true, [&](u32 n, const Loader& loader, int) {
        load_values(n, loader, smem.v[n % kValueStages], smem.untransposed[n % 2]);
      });
  }
};

}  // namespace rtc
