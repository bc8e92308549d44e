// The shared memory of backward_hopper.cu.
#pragma once
#include "attention/backward/key_tile.cuh"
#include "tile/pipeline.cuh"
#include "tile/shared_tile.cuh"
#include "tile/stages.cuh"

namespace rtc {

constexpr int kProducerWarps = 4, kConsumerWarps = 8;
constexpr bool kStagesDq = kDqStages > 0;
static_assert(kTileKeys == 16 * kConsumerWarps && kTileQueries == 64);

using KTile = SharedTile<kDtype, kTileKeys, kHeadDim>;
using VTile = SharedTile<kDtype, kTileKeys, kValueDim>;
using QTile = SharedTile<kDtype, kTileQueries, kHeadDim>;
using DOutTile = SharedTile<kDtype, kTileQueries, kValueDim>;
using DsTile = SharedTile<kDtype, kTileKeys, kTileQueries>;
using DqTile = DqFragment[kQueryBlocks][kHeadBlocks];
using KeysPipeline = Pipeline<1, Arrival::every_lane>;

struct Shared {
  KTile k;
  Stages<QTile, kQueryStages> q;
  Stages<DOutTile, kDOutStages> d_out;
  Stages<VTile, kMakesDk> v;
  Stages<DsTile, 2 * kMakesDk> d_scores;
  Stages<DqTile, kDqStages> dq;
  Stages<RowStats[kQueryBlocks], kQueryStages> stats;  // these two come with Q
  Stages<Step, kQueryStages> steps;
  KeyTile tile;
  KeysPipeline k_pipeline, v_pipeline;
  Pipeline<kQueryStages, Arrival::every_lane, Arrival::every_lane> q_pipeline;
  Pipeline<kDOutStages, Arrival::every_lane> d_out_pipeline;
  Pipeline<kStagesDq ? kDqStages : 1> dq_pipeline;  // which the consumers fill
  Mbarrier landed[2];                               // per loading warp: a tile that it must still zero has landed
  Stages<WideMma::Scratch[kConsumerWarps], !kMakesDk> scratch;

  RTC_FN void init(bool is_deterministic) {
    k_pipeline.init(kConsumerWarps);
    v_pipeline.init(kConsumerWarps);
    q_pipeline.init(kConsumerWarps);
    d_out_pipeline.init(kConsumerWarps);
    dq_pipeline.init(1, kConsumerWarps + is_deterministic);
    for (Mbarrier& barrier : landed) barrier.init(1);
    fence_async_proxy();
  }
};
static_assert(sizeof(Shared) <= kSharedBytes);

}  // namespace rtc
