// The shared memory of mla_hopper.cu.
#pragma once
#include "mla/query_rows.cuh"
#include "tile/warpgroup.cuh"

namespace rtc {

constexpr int kSummerWarps = 8;
constexpr int kScorerBarrier = 1, kSummersBarrier = 2;
constexpr int kWeightsByte = 2 * kValueDim;  // of a tile's rows: the weights lie there as [key][query row]
static_assert(kQuerySteps == 2 && kLoaders == kSummerWarps * kLanes);

using Tile = SharedTile<kDtype, kTileKeys, kValueDim + 64>;

RTC_FN u32 stage_before(u32 stage) { return stage ? stage - 1 : kStages - 1; }

// A place in the ring, and the parity that its barriers will have.
struct Turn {
  u32 stage = 0, parity = 0;

  RTC_FN Turn& operator++() {
    if (++stage == kStages) stage = 0, parity ^= 1;
    return *this;
  }
};

struct Shared {
  Tile tiles[kStages];
  SharedTile<kDtype, kRows, 64> q_rope;
  Factors rescales[kStages][32];  // of each tile, for a lane's two rows
  Factors factors[2][32];         // of each piece; the ring is too short for the ends of three
  TileNotes notes[kStages];
  PieceRing pieces;
  Mbarrier loaded[kStages], weighed[kStages];

  RTC_FN void init() {
    for (int stage = 0; stage < kStages; ++stage) {
      loaded[stage].init(kSummerWarps);
      weighed[stage].init(4);
    }
    fence_async_proxy();
  }
};
static_assert(sizeof(Shared) <= kSharedBytes && kStages <= 2 * (kQuerySteps + 1));

}  // namespace rtc
