// How the Summers of mla_hopper.cu follow the stream. A whole tile of keys that needs no conversion comes as TMA
// boxes, a slab from each warp. Any other is copied row by row, and published kLead tiles before its own P V.
#pragma once
#include "mla/mla_hopper_shared.cuh"

namespace rtc {

constexpr int kLead = 3;  // the Scorer is one tile ahead of P V, and waits for the one after that
constexpr bool kMayUseBoxes = !kSparse && kKvDtype == kDtype && kRopeDtype == kDtype;

struct Loader {
  const HopperMla& p;
  Shared& smem;
  int warp;
  Stream stream = {p.common, smem.pieces, kept_thread_index() % kLoaders, kMayUseBoxes ? p.box_keys : 0};
  u32 unpublished = 0;  // the Content of each tile that was started by rows, two bits each, the newest lowest

  RTC_FN void start_boxes(Tile& tile, Mbarrier& barrier) const {
    const bool loads_rope = kRopeDim > 0 && warp == 0;
    const bool is_only_reader = p.common.run_rows <= kRows;  // others would miss keys that are the first to leave L2
#pragma unroll 1
    for (int row = 0, finder = stream.band; row < kTileKeys; row += p.box_keys, finder += kRowLanes) {
      const int page = shuffle(stream.found.page, finder), offset = shuffle(stream.found.offset, finder);
      const auto load = [&](const TensorMap& map, int channel, int byte) {
        char* slab = tile.bytes + Tile::offset(0, byte);
        tma_load(slab + 128 * row, map, barrier, channel, offset, stream.kv_head, page, is_only_reader);
      };
      if (is_elected()) {
        load(p.latent_map, 64 * warp, 128 * warp);
        if (loads_rope) load(p.rope_map, 0, kWeightsByte);
      }
    }
    sync_warp();
    if (is_elected()) barrier.arrive_expecting((1 + loads_rope) * 128 * kTileKeys);
  }

  RTC_FN void refill(u32 stage) {
    const Content content = stream.advance();
    unpublished <<= 2;
    if (kMayUseBoxes && content == Content::keys && stream.is_boxed()) {
      start_boxes(smem.tiles[stage], smem.loaded[stage]);
    } else {
      if (content == Content::keys) stream.start_keys(smem.tiles[stage], smem.notes[stage]);
      else if (content == Content::queries) stream.start_queries(smem.tiles[stage], smem.notes[stage]);
      unpublished |= u32(content);
    }
    commit_copies();
  }

  // Publishes the tile kLead after that of `stage`.
  RTC_FN void publish(u32 stage) {
    constexpr int kNewer = kStages - 1 - kLead;
    const Content content = Content(unpublished >> 2 * kNewer & 3);
    if (content == Content::nothing) return;
    stage += stage + kLead < kStages ? kLead : kLead - kStages;
    wait_for_copies<kNewer>();
    if (content == Content::keys) stream.finish_keys(smem.tiles[stage], smem.notes[stage]);
    else stream.finish_queries(smem.tiles[stage], smem.notes[stage]);
    fence_async_proxy();
    sync_warp();
    if (is_elected()) smem.loaded[stage].arrive();
  }

  // Every warp that comes here has finished with the tile before that of `stage`.
  RTC_FN void step(u32 stage) {
    wait_at_named(kSummersBarrier, kSummerWarps);
    refill(stage_before(stage));
    publish(stage);
  }
};

}  // namespace rtc
