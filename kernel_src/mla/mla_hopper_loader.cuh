// How the PV warps of mla_hopper.cu load the tiles. A whole tile of keys that needs no conversion comes by TMA, one
// slab per warp. Any other is copied row by row with cp.async, and published kLead tiles before its own P V.
#pragma once
#include "mla/mla_hopper_shared.cuh"

namespace rtc {

constexpr int kLead = 3;  // the QK warpgroup is one tile ahead of P V, and waits for the tile after that
constexpr bool kMayUseTma = !kSparse && kKvDtype == kDtype && kRopeDtype == kDtype;

struct Loader {
  const HopperMlaParams& p;
  Shared& smem;
  int warp;
  TileIterator iterator = {p.common, smem.splits, cached_thread_index() % kLoaders, kMayUseTma ? p.box_keys : 0};
  u32 unpublished = 0;  // the TileKind of each cp.async tile: two bits each, the newest lowest

  RTC_FN void start_tma(Tile& tile, Mbarrier& barrier) const {
    const bool loads_rope = kRopeDim > 0 && warp == 0;
    const bool is_only_reader = p.common.group_rows <= kRows;  // other blocks would miss evict-first keys
#pragma unroll 1
    for (int row = 0, source_lane = iterator.band; row < kTileKeys; row += p.box_keys, source_lane += kRowLanes) {
      const int page = shuffle(iterator.address.page, source_lane),
                offset = shuffle(iterator.address.offset, source_lane);
      const auto load = [&](const TensorMap& map, int channel, int byte) {
        char* slab = tile.bytes + Tile::offset(0, byte);
        tma_load(slab + 128 * row, map, barrier, channel, offset, iterator.kv_head, page, is_only_reader);
      };
      if (elect_one()) {
        load(p.latent_map, 64 * warp, 128 * warp);
        if (loads_rope) load(p.rope_map, 0, kProbsByte);
      }
    }
    sync_warp();
    if (elect_one()) barrier.arrive_expect_tx((1 + loads_rope) * 128 * kTileKeys);
  }

  RTC_FN void refill(u32 stage) {
    const TileKind kind = iterator.advance();
    unpublished <<= 2;
    if (kMayUseTma && kind == TileKind::keys && iterator.uses_tma()) {
      start_tma(smem.tiles[stage], smem.loaded[stage]);
    } else {
      if (kind == TileKind::keys) iterator.start_keys(smem.tiles[stage], smem.meta[stage]);
      else if (kind == TileKind::queries) iterator.start_queries(smem.tiles[stage], smem.meta[stage]);
      unpublished |= u32(kind);
    }
    commit_copies();
  }

  // Converts the tile kLead after that of `stage`, and signals that it is loaded.
  RTC_FN void publish(u32 stage) {
    constexpr int kNewer = kStages - 1 - kLead;
    const TileKind kind = TileKind(unpublished >> 2 * kNewer & 3);
    if (kind == TileKind::nothing) return;
    stage += stage + kLead < kStages ? kLead : kLead - kStages;
    wait_for_copies<kNewer>();
    if (kind == TileKind::keys) iterator.finish_keys(smem.tiles[stage], smem.meta[stage]);
    else iterator.finish_queries(smem.tiles[stage], smem.meta[stage]);
    fence_async_proxy();
    sync_warp();
    if (elect_one()) smem.loaded[stage].arrive();
  }

  // Every warp that comes here has finished with the tile before that of `stage`, so that one can be refilled.
  RTC_FN void advance(u32 stage) {
    named_barrier_sync(kPvBarrier, kPvWarps);
    refill(stage_before(stage));
    publish(stage);
  }
};

}  // namespace rtc
