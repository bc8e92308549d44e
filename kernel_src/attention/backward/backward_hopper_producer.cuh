// The producer warps of backward_hopper.cu. Warp 0 loads K, and then each step's Q and statistics. Warp 1 loads V, and
// then each step's dO. Warp 2 adds the staged dQ to global memory, and in the deterministic mode warp 3 tells it when.
// Each works out the steps for itself.
#pragma once
#include "attention/backward/backward_hopper_shared.cuh"
#include "attention/backward/dq_order.cuh"
#include "tile/warpgroup.cuh"

namespace rtc {

struct Producer {
  const HopperBackwardParams& p;
  Shared& smem;
  int warp;
  const KeyTile& tile = smem.tile;
  StepWalk walk{tile};
  u32 phase = 0;  // of this warp's `landed`

  // Fills the n-th stage of a pipeline from (token, head, row) of a map. Rows outside `valid` hold whatever lies around
  // the sequence, and a probability of 0 would not cancel a NaN, so they become zeros.
  template <int kRows, int kWidth, class Barriers, class AlsoStore>
  RTC_FN void load(SharedTile<kDtype, kRows, kWidth>& to, Barriers& pipeline, u32 n, const TensorMap& map,
                   int token, int head, int row, Range valid, AlsoStore also_store) {
    const bool is_whole = valid.covers(0, kRows);
    Mbarrier& barrier = is_whole ? pipeline.full_barrier(n) : smem.landed[warp];
    pipeline.producer_acquire(n);
    if (elect_one())
#pragma unroll
      for (int slab = 0; slab < SharedTile<kDtype, kRows, kWidth>::kSlabs; ++slab)
        tma_load(to.at(0, slab * 128), map, barrier, slab * 64, token, head, row);
    also_store();
    sync_warp();
    if (elect_one()) barrier.arrive_expect_tx(sizeof(to));
    else if (is_whole) barrier.arrive();
    if (is_whole) return;
    barrier.wait(phase++ % 2);
    zero_rows_outside(to, valid);
    pipeline.producer_commit(n);
  }

  template <class Tile>
  RTC_FN void load_keys(Tile& to, KeysPipeline& pipeline, const TensorMap& map) {
    if (!tile.steps.is_empty())
      load(to, pipeline, 0, map, tile.first_slot, tile.kv_head, tile.k_row, tile.valid, [] {});
  }

  template <class Tile, class Barriers, class AlsoStore>
  RTC_FN void load_queries(Tile& to, Barriers& pipeline, u32 n, const TensorMap& map, const Step& step,
                           AlsoStore also_store) {
    const bool is_packed = p.common.batch.packing != Packing::batched;
    const int token = step.first_token + (is_packed ? tile.slice.q_row : 0), row = is_packed ? 0 : tile.slice.q_row;
    load(to, pipeline, n, map, token, step.head, row, {0, tile.tokens_in(step)}, also_store);
  }

  RTC_FN void load_k_and_q() {
    load_keys(smem.k, smem.k_pipeline, p.k_map);
#pragma unroll 1
    for (u32 n = 0;; ++n) {
      const Step step = walk.next(p.common, tile);
      if (!step.exists()) {
        smem.q_pipeline.producer_acquire(n);
        if (lane() == 0) smem.steps[n] = {};
        return smem.q_pipeline.producer_commit(n);
      }
      const Float4 stats = tile.load_stats(p.common, step, lane());
      load_queries(smem.q[n], smem.q_pipeline, n, p.q_map, step, [&] {
        reinterpret_cast<Float4*>(smem.stats[n])[lane()] = stats;
        if (lane() == 0) smem.steps[n] = step;
      });
    }
  }

  RTC_FN void load_v_and_d_out() {
    if constexpr (kMakesDk) load_keys(smem.v[0], smem.v_pipeline, p.v_map);
#pragma unroll 1
    for (u32 n = 0;; ++n) {
      const Step step = walk.next(p.common, tile);
      if (!step.exists()) return;
      load_queries(smem.d_out[n], smem.d_out_pipeline, n, p.d_out_map, step, [] {});
    }
  }

  RTC_FN void add_dq() {
#pragma unroll 1
    for (u32 n = 0;; ++n) {
      const Step step = walk.next(p.common, tile);
      if (elect_one()) DqOrder::publish(p.common, tile, step);
      if (!step.exists()) return;
      smem.dq_pipeline.consumer_wait(n);
      fence_async_proxy();
      const u32 bytes = ceil_div<u32>(tile.tokens_in(step), 16) * sizeof(smem.dq[n][0]);
      char* const to = reinterpret_cast<char*>(tile.scratch_of(p.common, step).dq());
      if (elect_one()) tma_add_floats(to, smem.dq[n], bytes, p.common.tiling.progress);
      smem.dq_pipeline.consumer_release(n);
    }
  }

  // A stage of dQ counts as full only once the earlier key tiles have added theirs.
  RTC_FN void keep_dq_in_order() {
    DqOrder order(tile);
#pragma unroll 1
    for (u32 n = 0;; ++n) {
      const Step step = walk.next(p.common, tile);
      if (!step.exists()) return;
      order.wait(p.common, tile, step);
      smem.dq_pipeline.producer_acquire(n);
      smem.dq_pipeline.producer_commit_unfenced(n);
    }
  }

  RTC_FN void run() {
    if (warp == 0) load_k_and_q();
    else if (warp == 1) load_v_and_d_out();
    else if (kStagesDq && warp == 2) add_dq();
    else if (kStagesDq && p.common.tiling.progress) keep_dq_in_order();
  }
};

}  // namespace rtc
