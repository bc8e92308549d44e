// MLA, dense or sparse, on warp-level MMA instructions. A key's first channels are also its value, so one tile serves
// both GEMMs.
//
// Roles.   A block has one head tile and one split-KV partition (mla/splits.cuh). Four warps have the same 16 query
//          rows and divide the work: see mla/mainloop_16bit.cuh, or for few rows over an 8-bit cache
//          mla/mainloop_8bit.cuh.
// Memory.  kStages tiles of queries or keys (mla/tile_iterator.cuh), which all threads load.
// Sync.    Two block barriers per tile of keys. The first says that the tile has landed and the previous one is free,
//          the second that the warps have exchanged their scores or probabilities.
//
// A slice that lies in one partition is stored here; merge_pieces.cu finishes those that were split.
#include "mla/mainloop_8bit.cuh"
#include "mla/mainloop_16bit.cuh"

namespace rtc {

using Mainloop = Conditional<kKeepsBytes, Mainloop8Bit, Mainloop16Bit>::Type;
static_assert(kQueryTiles == 1 && kLoaders == kWarps * kLanes && sizeof(QueryTile) <= sizeof(KeyTile));

struct Shared {
  KeyTile tiles[kStages];
  Mainloop::Memory mainloop;
  TileMeta meta[kStages];
  Splits splits;

  RTC_FN QueryTile& queries(u32 stage) { return reinterpret_cast<QueryTile&>(tiles[stage]); }
};
static_assert(sizeof(Shared) <= kSharedBytes);

struct Warp {
  const MlaParams& p;
  Shared& smem;
  TileIterator iterator = {p, smem.splits, thread_index()};
  u32 stage = kStages - 1;  // of the tile in use

  RTC_FN void load(u32 into) {
    const TileKind kind = iterator.advance();
    if (kind == TileKind::keys) iterator.start_keys(smem.tiles[into], smem.meta[into]);
    else if (kind == TileKind::queries) iterator.start_queries(smem.queries(into), smem.meta[into]);
    commit_copies();
  }

  // The first call fills all stages. A separate prologue would be more code, and a short call waits for its
  // instructions.
  template <TileKind kKind>
  RTC_FN void next_tile(bool is_first = false) {
    constexpr bool kLoadsEarly = kStages == 1 || kKind == TileKind::queries;
    const u32 previous = stage;
    stage = stage + 1 == kStages ? 0 : stage + 1;
    if constexpr (kLoadsEarly) {
      sync_block();
#pragma unroll 1
      for (u32 into = is_first ? 0 : previous; into <= previous; ++into) load(into);
    }
    wait_for_copies<kStages - (kLoadsEarly ? 1 : 2)>();
    if constexpr (kKind == TileKind::keys) iterator.finish_keys(smem.tiles[stage], smem.meta[stage]);
    else iterator.finish_queries(smem.queries(stage), smem.meta[stage]);
    sync_block();
    if constexpr (!kLoadsEarly) load(previous);
  }

  RTC_FN void attend(const Split& split, bool is_first) {
    Mainloop mainloop(p, smem.splits.head_tile, split, smem.mainloop);
    next_tile<TileKind::queries>(is_first);
    mainloop.load_queries(smem.queries(stage));
    int key = uniform(split.keys.begin);
    const int end = uniform(split.keys.end);
#pragma unroll 1
    do {
      next_tile<TileKind::keys>();
      mainloop.attend(smem.tiles[stage], smem.meta[stage], key);
    } while ((key += kTileKeys) < end);
    mainloop.finish();
  }

  RTC_FN void run() {
#pragma unroll 1
    for (u32 n = 0; uniform(smem.splits[n].exists()); ++n) {
      if (thread_index() == 0) smem.splits.describe_next(p);
      attend(smem.splits[n], n == 0);
    }
  }
};

RTC_KERNEL(mla, MlaParams, kWarps) {
  Shared& smem = *reinterpret_cast<Shared*>(shared_memory());
  open_splits(p, smem.splits);
  Warp{p, smem}.run();
}

}  // namespace rtc
