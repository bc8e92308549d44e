// How the Summers of mla_hopper.cu follow the stream. A whole tile of keys that needs no conversion comes as TMA
// boxes, a slab from each warp. Any other is copied row by row, and published kLead tiles before its own P V.
#pragma once
#include "kernels/mla_hopper_shared.cuh"

namespace rtc {

constexpr bool kMayUseBoxes = !kSparse && kKvDtype == kDtype && kRopeDtype == kDtype;

struct Loader {
  const HopperMla& p;
  Shared& smem;
  int warp;
  Stream stream = {p.common, smem.pieces, kept_thread_index() % kLoaders};
  u32 unpublished = 0;  // the Content of each tile that was started by rows, two bits each, the newest lowest

  RTC_FN bool is_boxed() const {
    return kMayUseBoxes && p.box_keys && stream.position + kTileKeys <= stream.end &&
           (stream.position & p.box_keys - 1) == 0;
  }

  // Lane n looks up box n.
  RTC_FN u32 box_row() const { return min<u32>(stream.thread % kLanes * p.box_keys, kTileKeys - 1); }

  RTC_FN void look_up() {
    stream.entry = stream.look_up(is_boxed() ? box_row() : stream.first_row().row);
  }

  RTC_FN void start_boxes(Tile& tile, Mbarrier& barrier) const {
    const Place mine = stream.place_of(stream.entry, box_row());
    const int head = stream.kv_head;
    const bool loads_rope = kRopeDim > 0 && warp == 0;
#pragma unroll 1
    for (int row = 0, box = 0; row < kTileKeys; row += p.box_keys, ++box) {
      const int page = shuffle(mine.page, box), offset = shuffle(mine.offset, box);
      char* first_slab = tile.bytes + 128 * row;
      if (!is_elected()) continue;
      tma_load<kEvict>(first_slab + Tile::offset(0, 128 * warp), p.latent_map, barrier, 64 * warp, offset, head, page);
      if (loads_rope) tma_load<kEvict>(first_slab + Tile::offset(0, kWeightsByte), p.rope_map, barrier, 0, offset, head, page);
    }
    sync_warp();
    if (is_elected()) barrier.arrive_expecting((1 + loads_rope) * 128 * kTileKeys);
  }

  RTC_FN void refill(u32 stage) {
    unpublished <<= 2;
    if (is_boxed()) {
      start_boxes(smem.tiles[stage], smem.loaded[stage]);
      commit_copies();
    } else {
      const Content content = stream.start(smem.tiles[stage], smem.notes[stage]);
      if (content == Content::nothing) return;
      unpublished |= u32(content);
    }
    stream.advance();
    look_up();
  }

  // Publishes the tile kLead after that of `stage`.
  RTC_FN void publish(u32 stage) {
    constexpr int kNewer = kStages - 1 - kLead - !kRefillFirst;
    const Content content = Content(unpublished >> 2 * kNewer & 3);
    if (content == Content::nothing) return;
    stage += stage + kLead < kStages ? kLead : kLead - kStages;
    wait_for_copies<kNewer>();
    stream.finish(content, smem.tiles[stage], smem.notes[stage]);
    fence_async_proxy();
    sync_warp();
    if (is_elected()) smem.loaded[stage].arrive();
  }

  // Every warp that comes here has finished with the tile before that of `stage`.
  RTC_FN void step(u32 stage) {
    if (!kRefillFirst) publish(stage);
    wait_at_named(kSummersBarrier, kSummerWarps);
    refill(stage_before(stage));
    if (kRefillFirst) publish(stage);
  }
};

}  // namespace rtc
