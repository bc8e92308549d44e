// The shared memory of prefill_hopper.cu.
#pragma once
#include "attention/prefill/promotion.cuh"
#include "attention/prefill/column_mask.cuh"
#include "attention/prefill/key_rows.cuh"
#include "generated/spec.cuh"
#include "tile/pipeline.cuh"

namespace rtc {

constexpr bool kFp8Weights = kDtype == Dtype::fp8_e4m3;
constexpr bool kExtras = kRules != Rules::plain;
constexpr bool kHasNextQueries = kHoldsQueries || kQueryStages > 1;
constexpr int kRows = 64 * kConsumers;
constexpr int kConsumerWarps = 4 * kConsumers;
constexpr int kItemSlots = 4;
constexpr int kValueBlocks = ceil_div(kValueDim, 16);  // of channels
constexpr int kTotalBlocks = kValueBlocks + kFp8Weights;    // with the block of ones
constexpr int kTotalWidth = 16 * kValueBlocks + 8 * kFp8Weights;

using QTile = SharedTile<kDtype, kRows, kHeadDim>;
using KTile = SharedTile<kDtype, kTileKeys, kHeadDim>;
using StoredVTile = SharedTile<kDtype, kTileKeys, kValueDim>;
using VTile = Choose<kFp8Weights, SharedTile<kDtype, kTotalBlocks * 16, kTileKeys, 32>, StoredVTile>::Type;

// What comes with a tile of keys under a column mask.
struct MaskStage {
  TileMask<kMasked ? kTileKeys : 2> mask;
  int next_key;
};

struct Shared {
  QTile q[kQueryStages];
  KTile k[kStages];
  VTile v[kValueStages];  // in FP8 a multiple of only 512 bytes, and a TMA tile must start at one of 1,024
  alignas(kFp8Weights ? 1024 : 16) Choose<kFp8Weights, StoredVTile, Quad>::Type untransposed[2];
  Bank<kFp8Weights ? kValueBlocks : 1> banks[kFp8Weights ? 2 * kRows : 1];
  TokenScales<kExtras ? kTileKeys : 1> scales[kStages];
  WideMma::Scratch scratch[kConsumerWarps];
  Work work[kItemSlots];
  Ring<kItemSlots> work_ring;
  Ring<kQueryStages> q_ring;
  Ring<kStages> k_ring;
  Ring<kValueStages> v_ring;
  Mbarrier landed[2];  // a V warp's boxes, when it has more to do with them
  Mbarrier nearly_done;  // with the keys of an item longer than the lookahead
  MaskStage masks[kMasked ? kStages : 1];

  RTC_FN void init() {
    work_ring.init(kWarps);
    q_ring.init(kConsumerWarps);
    k_ring.init(kConsumerWarps);
    v_ring.init(kConsumerWarps);
    for (Mbarrier& barrier : landed) barrier.init(1);
    nearly_done.init(1);
    fence_async_proxy();
  }

  RTC_FN const Work& receive_work(u32 item) {
    work_ring.wait_for_data(item);
    return work[item % kItemSlots];
  }
};
static_assert(sizeof(Shared) <= kSharedBytes);

}  // namespace rtc
