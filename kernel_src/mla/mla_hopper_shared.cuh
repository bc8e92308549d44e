// The shared memory of mla_hopper.cu.
#pragma once
#include "mla/query_rows.cuh"
#include "tile/warpgroup.cuh"

namespace rtc {

constexpr int kPvWarps = 8;
constexpr int kQkBarrier = 1, kPvBarrier = 2;
constexpr int kProbsByte = 2 * kValueDim;  // where in a tile's rows the probabilities lie, as [key][query row]
static_assert(kQueryTiles == 2 && kLoaders == kPvWarps * kLanes);

using Tile = SharedTile<kDtype, kTileKeys, kValueDim + 64>;

RTC_FN u32 stage_before(u32 stage) { return stage ? stage - 1 : kStages - 1; }

// A stage of the pipeline, and the phase parity to wait for at its barriers.
struct PipelineState {
  u32 stage = 0, parity = 0;

  RTC_FN PipelineState& operator++() {
    if (++stage == kStages) stage = 0, parity ^= 1;
    return *this;
  }
};

struct Shared {
  Tile tiles[kStages];
  SharedTile<kDtype, kRows, 64> q_rope;
  Factors rescales[kStages][32];  // per tile, for a lane's two rows
  Factors factors[2][32];         // per split; the pipeline is too short to hold the ends of three
  TileMeta meta[kStages];
  Splits splits;
  Mbarrier loaded[kStages], probs_ready[kStages];

  RTC_FN void init() {
    for (int stage = 0; stage < kStages; ++stage) {
      loaded[stage].init(kPvWarps);
      probs_ready[stage].init(4);
    }
    fence_async_proxy();
  }
};
static_assert(sizeof(Shared) <= kSharedBytes && kStages <= 2 * (kQueryTiles + 1));

}  // namespace rtc
