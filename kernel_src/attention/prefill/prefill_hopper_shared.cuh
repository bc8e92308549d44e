// The shared memory of prefill_hopper.cu.
#pragma once
#include "attention/prefill/promotion.cuh"
#include "attention/prefill/column_mask.cuh"
#include "attention/prefill/key_rows.cuh"
#include "generated/ops/attention/prefill_config.cuh"
#include "generated/spec.cuh"
#include "tile/pipeline.cuh"

namespace rtc {

constexpr bool kFp8Probs = kDtype == Dtype::fp8_e4m3;
constexpr bool kWidens = size_of(kKvDtype) < size_of(kDtype);
// Of both products. A quantised cache becomes fp16 even under a bf16 q, which takes a quarter of the instructions.
constexpr Dtype kOperandType = kWidens ? Dtype::fp16 : kDtype;
constexpr bool kLoadsBias = kScoreMods == ScoreMods::bias, kLoadsMask = kScoreMods == ScoreMods::mask;
constexpr bool kAlignedTiles = kMasked || kLoadsBias || kLoadsMask;
constexpr bool kHasNextQueries = kQInRegisters || kQueryStages > 1;
constexpr int kRows = 64 * kConsumers;
constexpr int kConsumerWarps = 4 * kConsumers;
constexpr int kProducerWarps = 4;
constexpr int kValueBlocks = ceil_div(kValueDim, 16);  // of channels
constexpr int kAccBlocks = kValueBlocks + kFp8Probs;  // with FP8's block of ones
constexpr int kAccWidth = 16 * kValueBlocks + 8 * kFp8Probs;

using QTile = SharedTile<kDtype, kRows, kHeadDim>;
using KTile = SharedTile<kOperandType, kTileKeys, kHeadDim>;
using StoredVTile = SharedTile<kOperandType, kTileKeys, kValueDim>;
using VTile = Conditional<kFp8Probs, SharedTile<kDtype, kAccBlocks * 16, kTileKeys, 32>, StoredVTile>::Type;
using DenseTile = SharedTile<kLoadsBias ? kDtype : Dtype::boolean, kRows, kTileKeys>;  // it comes with a K tile

// A cache that is widened passes through here. Each producer warp takes a band of every tile's rows.
constexpr int kBandKeys = kWidens ? kTileKeys / kProducerWarps : 8;
using KBand = FillFrom<KTile, kBandKeys, kKvDtype>;
using VBand = FillFrom<StoredVTile, kBandKeys, kKvDtype>;

struct StagedBand {
  KBand::Staging k;
  VBand::Staging v;
  Conditional<kHasRunTimeMods, TokenScales<kBandKeys>, Float4>::Type scales;
};

// What comes with a K tile under a column mask.
struct MaskStage {
  TileMask<kMasked ? kTileKeys : 2> mask;
  int next_key;
  bool has_dense_tile;
};

// Which KV tile is visited at the step `key` of a work tile's keys. Under ALiBi the logits rise towards the diagonal,
// and the row max would have to follow them. So the tiles are rotated, to start there.
RTC_FN int visited_tile(const WorkTile& work, int key) {
  if constexpr (kScoreMods != ScoreMods::alibi) return key;
  const u32 before_diagonal = clamp(work.slice.position - work.keys.begin, 0, work.keys.size() - 1);
  const int rotated = key + before_diagonal / kTileKeys * kTileKeys;
  return rotated < work.keys.end ? rotated : rotated - work.keys.size();
}

struct Keys { KTile k; };
struct KeysAndDense : Keys { DenseTile dense; };

struct Shared {
  QTile q[kQueryStages];
  Conditional<kLoadsBias || kLoadsMask, KeysAndDense, Keys>::Type keys[kStages];
  VTile v[kValueStages];  // in FP8 its size is a multiple of only 512 bytes, and a TMA tile needs 1,024
  alignas(kFp8Probs ? 1024 : 16) Conditional<kFp8Probs, StoredVTile, Float4>::Type untransposed[2];
  Conditional<kWidens, StagedBand, Float4>::Type staged[kProducerWarps];
  PromotedSums<kFp8Probs ? kValueBlocks : 1> promoted[kFp8Probs ? 2 * kRows : 1];
  TokenScales<kHasRunTimeMods ? kTileKeys : 1> scales[kStages];
  WideMma::Scratch scratch[kConsumerWarps];
  WorkTile work[kWorkStages];
  Pipeline<kWorkStages> work_pipeline;
  Pipeline<kQueryStages> q_pipeline;
  Pipeline<kStages> k_pipeline;
  Pipeline<kValueStages> v_pipeline;
  Mbarrier landed[2];  // per V warp: a TMA load that it must still transpose or zero has landed
  Mbarrier nearly_done;  // only kLookaheadKeys of a longer work tile are left to load
  MaskStage masks[kMasked ? kStages : 1];

  RTC_FN void init_work_pipeline() { work_pipeline.init(kWarps); }

  RTC_FN void init_tile_pipelines() {
    q_pipeline.init(kConsumerWarps);
    k_pipeline.init(kConsumerWarps, kWidens ? kProducerWarps : 1);
    v_pipeline.init(kConsumerWarps, kWidens ? kProducerWarps : 1);
    for (Mbarrier& barrier : landed) barrier.init(1);
    nearly_done.init(1);
    fence_async_proxy();
  }

  RTC_FN KTile& k(u32 n) { return keys[n % kStages].k; }
  RTC_FN DenseTile& dense(u32 n) { return static_cast<KeysAndDense&>(keys[n % kStages]).dense; }

  RTC_FN const WorkTile& receive_work(u32 work_index) {
    work_pipeline.consumer_wait(work_index);
    return work[work_index % kWorkStages];
  }
};
static_assert(sizeof(Shared) <= kSharedBytes);

}  // namespace rtc
