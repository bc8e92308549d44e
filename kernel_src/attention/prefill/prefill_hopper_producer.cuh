// The four producer warps of prefill_hopper.cu. Warp 0 loads K. Warp 1 fetches the next work tile and loads its Q, and
// helps with K where TMA cannot be used. Warps 2 and 3 load alternate tiles of V, and transpose them if they stay
// 8-bit. A quantised cache that has to be widened is loaded by prefill_hopper_widening.cuh instead.
#pragma once
#include "attention/prefill/tile_loader.cuh"
#include "attention/prefill/prefill_hopper_shared.cuh"
#include "tile/warpgroup.cuh"

namespace rtc {

constexpr int kLookaheadKeys = 4 * kTileKeys;  // the next work tile is fetched when this many are left to load
constexpr bool kClaimsSeveral = kWorkStages > 4;

using Loader = TileLoader<kTileKeys, kAlignedTiles>;

struct Producer {
  const HopperPrefillParams& p;
  Shared& smem;
  int warp;
  u32 phase = 0;  // of this warp's own barrier: `nearly_done` or `landed`

  RTC_FN bool uses_tma() const { return p.box_keys; }
  RTC_FN u32 claimed_tiles() const { return kClaimsSeveral ? p.common.tiling.claimed_tiles : 1; }

  // Describing a work tile takes longer than attending to a few hundred keys, so for short ones each of several lanes
  // describes one. With no counter the schedule is static: each round goes over the blocks in the opposite direction to
  // the last, which evens out the decreasing lengths.
  RTC_FN void describe_from(u32 first) {
    const Tiling& tiling = p.common.tiling;
    const u32 count = claimed_tiles(), n = first + (kClaimsSeveral ? lane() : 0);
    smem.work_pipeline.producer_acquire(first + count - 1);
    u32 work_id = n * tiling.blocks + (n % 2 ? tiling.blocks - 1 - block_index() : block_index());
    if (PlanHeader* plan = reinterpret_cast<PlanHeader*>(tiling.header); plan && first > 0)
      work_id = count * tiling.blocks + uniform(lane() == 0 ? atomic_add(&plan->work_counter, count) : 0) + n - first;
    if (lane() >= count) return;
    WorkTile& work = smem.work[n % kWorkStages];
    if (work_id < count_work_tiles(tiling)) describe_work<kTileKeys, kAlignedTiles>(work, p.common, work_id);
    else work.keys = {};
  }

  // Hands out this block's n-th work tile.
  RTC_FN void schedule(u32 n) {
    WorkTile& work = smem.work[n % kWorkStages];
    if ((n & claimed_tiles() - 1) == 0) describe_from(n);
    if constexpr (kMasked) trim_masked_tiles<kTileKeys>(work, p.common.column_mask);
    smem.work_pipeline.producer_commit(n);
    if (work.exists()) load_queries(n, work);
  }

  RTC_FN void load_queries(u32 n, const WorkTile& work) {
    const Tiling& tiling = p.common.tiling;
    const bool is_packed = p.common.batch.packing != Packing::batched;
    const int token = work.first_token + (is_packed ? work.slice.q_row : 0), q_row = is_packed ? 0 : work.slice.q_row;
    constexpr int kSlabChannels = 128 / size_of(kDtype);
    if (!kHasNextQueries && elect_one())
      for (int slab = 0; slab < QTile::kSlabs; ++slab)
        tma_prefetch(p.q_map, slab * kSlabChannels, work.first_head, token, q_row);
    smem.q_pipeline.producer_acquire(n);
    if (!elect_one()) return;
    Mbarrier& barrier = smem.q_pipeline.full_barrier(n);
    QTile& tile = smem.q[n % kQueryStages];
    for (int slab = 0; slab < QTile::kSlabs; ++slab)
      tma_load(tile.at(0, slab * 128), p.q_map, barrier, slab * kSlabChannels, work.first_head, token, q_row);
    barrier.arrive_expect_tx(QTile::kSlabs * tiling.tile_tokens * tiling.packed_heads * 128);
  }

  RTC_FN void load_keys(u32 n, const Loader& loader, int next_key) {
    KTile& tile = smem.k(n);
    const bool has_dense_tile = kLoadsBias || (kLoadsMask && !is_in_unmasked_block(p.common, loader.work, loader.key));
    const auto acquire = [&] { smem.k_pipeline.producer_acquire(n); };
    if (uses_tma()) {
      acquire();
      loader.start_tma(tile, p.k_map, smem.k_pipeline.full_barrier(n));
    } else {
      loader.gather<kKvDtype>(tile, p.common.cache.k, acquire);
    }
    if constexpr (kHasRunTimeMods) loader.copy_scales(smem.scales[n % kStages]);
    if (kLoadsMask && kMasked && lane() == 0) smem.masks[n % kStages].has_dense_tile = has_dense_tile;
    const int dense_bytes = has_dense_tile ? start_dense_tma(n, loader.work, loader.key) : 0;
    if constexpr (kMasked) load_mask(smem.masks[n % kStages], loader.work, loader.key, next_key);
    if (!uses_tma()) smem.k_pipeline.producer_commit(n);
    else if (lane() == 0) smem.k_pipeline.full_barrier(n).arrive_expect_tx(sizeof(KTile) + dense_bytes);
  }

  // Returns the bytes to expect.
  RTC_FN int start_dense_tma(u32 n, const WorkTile& work, int key) const {
    constexpr int kSlabKeys = 128 / size_of(DenseTile::kDtype);
    if constexpr (kLoadsBias || kLoadsMask)
      if (elect_one())
        for (int slab = 0; slab < DenseTile::kSlabs; ++slab)
          tma_load(smem.dense(n).at(0, slab * 128), p.dense_map, smem.k_pipeline.full_barrier(n),
                   key + slab * kSlabKeys, work.first_head, work.first_token, work.slice.sequence);
    return DenseTile::kSlabs * p.common.tiling.tile_tokens * p.common.tiling.packed_heads * 128;
  }

  RTC_FN void load_mask(MaskStage& stage, const WorkTile& work, int key, int next_key) const {
    if (lane() == 0) stage.next_key = next_key;
    stage.mask.start_copy(p.common.column_mask, work, key);
    commit_copies();
    wait_for_copies<0>();
    sync_warp();
  }

  template <class Tile, class Staging>
  RTC_FN void load_values(u32 n, const Loader& loader, Tile& tile, Staging& untransposed) {
    const auto acquire = [&] { smem.v_pipeline.producer_acquire(n); };
    if constexpr (kFp8Probs) {
      fetch_values(untransposed, loader, [] {});
      sync_warp();
      acquire();
      transpose_bytes(tile, untransposed);
      if (n < kValueStages) write_ones(tile);
    } else {
      if (uses_tma() && loader.is_all_valid()) {
        acquire();
        return start_values_tma(tile, loader, smem.v_pipeline.full_barrier(n));
      }
      fetch_values(tile, loader, acquire);
    }
    smem.v_pipeline.producer_commit(n);
  }

  template <class Tile>
  static RTC_FN void write_ones(Tile& tile) {
    constexpr u32 kOnes = 0x38383838;
#pragma unroll 1
    for (int byte = lane() / 16 * 4; byte < kTileKeys; byte += 8)
      write(tile.at(16 * kValueBlocks + lane() % 16, byte), kOnes);
  }

  RTC_FN void start_values_tma(StoredVTile& tile, const Loader& loader, Mbarrier& barrier) const {
    loader.start_tma(tile, p.v_map, barrier);
    if (lane() == 0) barrier.arrive_expect_tx(sizeof(StoredVTile));
  }

  template <class Acquire>
  RTC_FN void fetch_values(StoredVTile& tile, const Loader& loader, Acquire acquire) {
    if (uses_tma()) {
      acquire();
      start_values_tma(tile, loader, smem.landed[warp % 2]);
      smem.landed[warp % 2].wait(phase++ % 2);
    } else {
      loader.gather<kKvDtype>(tile, p.common.cache.v, acquire);
    }
    loader.zero_invalid_rows(tile);
  }

  static RTC_FN bool passes_lookahead(int key, int next, int end) {
    return kMasked ? key + kLookaheadKeys < end && end <= next + kLookaheadKeys : next + kLookaheadKeys == end;
  }

  // Calls load(n, loader, first key of the next tile) for this warp's tiles: every second one if two warps alternate.
  template <bool kSchedules, class Load>
  RTC_FN void for_each_tile(bool alternates, Load load) {
#pragma unroll 1
    for (u32 work_index = 0, n = 0;; ++work_index) {
      if (kSchedules && warp == 1) schedule(work_index);
      const WorkTile& work = smem.receive_work(work_index);
      if (!work.exists()) return;
      TileWalk<kTileKeys, kMasked> walk;
#pragma unroll 1
      for (int key = work.keys.begin, next; key < work.keys.end && (alternates || warp == 0); key = next, ++n) {
        next = walk.after(key, p.common, work);
        if (!alternates || n % 2 == warp % 2) load(n, Loader(p, work, visited_tile(work, key)), next);
        if (kSchedules && warp == 0 && lane() == 0 && passes_lookahead(key, next, work.keys.end))
          smem.nearly_done.arrive();
      }
      // A work tile that was fetched sooner might wait here while another block is idle.
      if (kSchedules && warp == 1 && work.keys.size() > kLookaheadKeys) smem.nearly_done.wait(phase++ % 2);
      smem.work_pipeline.consumer_release(work_index);
    }
  }

  RTC_FN void run() {
    if (warp < 2)
      for_each_tile<true>(!uses_tma(), [&](u32 n, const Loader& loader, int next) { load_keys(n, loader, next); });
    else
      for_each_tile<false>(true, [&](u32 n, const Loader& loader, int) {
        load_values(n, loader, smem.v[n % kValueStages], smem.untransposed[n % 2]);
      });
  }
};

}  // namespace rtc
