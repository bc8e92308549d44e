// MLA, dense or sparse, on wgmma and TMA. A block has one head tile of 64 query rows and one split-KV partition
// (mla/splits.cuh).
//
// Roles.   The output accumulators of 64 rows fill half of an SM's registers, and the queries a quarter. So two
//          `PvWarpgroup`s hold 256 output channels each, and also load the tiles. The `QkWarpgroup` holds the latent
//          part of the queries, and turns each tile into probabilities.
// Memory.  With the queries in registers, nearly all of it is kStages tiles (mla/tile_iterator.cuh). A tile's
//          probabilities overwrite its rope part, which is not part of V.
// Overlap. The tensor cores run Q K^T of one tile, and then P V of the one before during the softmax. To keep that
//          order, a tile's probabilities are announced only when the next Q K^T is nearly done.
// Sync.    A tile passes the mbarriers `loaded` and then `probs_ready`. It is free once the PV warps have reached their
//          named barrier during the next tile.
// Budget.  wgmma can use no register below the 24th, so 128 accumulators take 160 registers, and the QK warpgroup has
//          the other 184. That leaves none for a producer warpgroup. The calls of uniform() keep the state of the loops
//          in uniform registers; without them the PV warpgroups spill.
//
// A slice that lies in one partition is stored here; merge_pieces.cu finishes those that were split.
#include "mla/mla_hopper_loader.cuh"

namespace rtc {

struct QkWarpgroup {
  using Rows = QueryRows<kDtype, kKeyBlocks>;
  static constexpr int kLatentSteps = kValueDim / 16, kRopeSteps = (kKeyWidth + 15) / 16 - kLatentSteps;
  static constexpr int kNearlyDoneStep = kLatentSteps - 10;

  const MlaParams& p;
  Shared& smem;
  int warp;  // index in the warpgroup
  u32 lane_id = cached_thread_index() % kLanes;
  PipelineState state;
  WideMma::B q[kLatentSteps];
  WideMma::C s[kKeyBlocks];

  // The proxy fence is here, overlapping the next Q K^T, because straight after the stores it would wait for them.
  RTC_FN void signal_ready(u32 stage) const {
    fence_async_proxy();
    sync_warp();
    if (lane_id == 0) smem.probs_ready[stage].arrive();
  }

  RTC_FN void load_queries() {
    const PipelineState first = state, second = ++state;
    ++state;
    smem.loaded[first.stage].wait(first.parity);
    smem.loaded[second.stage].wait(second.parity);
    const Tile& tile = smem.tiles[warp < 2 ? first.stage : second.stage];
    const u32 unhoisted = unhoisted_lane(), lane_row = unhoisted % 16, lane_byte = unhoisted / 16 * 16;
    const auto load = [&](u32 (&r)[4], int step) {
      ldmatrix<false>(r, tile.in_block(warp % 2 * 16, 32 * step, lane_row, lane_byte));
    };
#pragma unroll
    for (int step = 0; step < kRopeSteps; ++step) {
      u32 rope[4];
      load(rope, kLatentSteps + step);
      stmatrix<false>(rope, smem.q_rope.in_block(16 * warp, 32 * step, lane_row, lane_byte));
    }
#pragma unroll
    for (int step = 0; step < kLatentSteps; ++step) load(q[step].r, step);
    fence_operand(q);
    fence_async_proxy();
    named_barrier_sync(kQkBarrier, 4);
    signal_ready(first.stage);
    signal_ready(second.stage);
  }

  // Issues Q K^T as two groups of wgmma, the rope part first.
  template <class NearlyDone>
  RTC_FN void issue_qk(NearlyDone nearly_done) {
    using Product = Wgmma<kTileKeys>;
    const Descriptor q_rope(smem.q_rope);
    const Descriptor keys(smem.tiles[uniform(state.stage)]);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kRopeSteps; ++step)
      Product::start<kDtype, false>(s[0].v, q_rope.k_major(step), keys.k_major(kLatentSteps + step), step > 0);
    wgmma_commit();
#pragma unroll
    for (int step = 0; step < kLatentSteps; ++step) {
      if (step == kNearlyDoneStep) nearly_done();
      Product::start<kDtype, false>(s[0].v, q[step].r, keys.k_major(step), kRopeSteps + step > 0);
    }
    wgmma_commit();
  }

  RTC_FN Factors& rescale() const { return smem.rescales[state.stage][8 * warp + lane_id / 4]; }

  // Returns the tile's invalid keys. Whatever else has a latency comes first, while Q K^T is still running.
  RTC_FN u32 wait_for_scores(bool has_next_tile) {
    PipelineState next = state;
    ++next;
    const u32 invalid_keys = smem.meta[state.stage].invalid_keys(lane_id);
    if (has_next_tile) smem.loaded[next.stage].wait(next.parity);
    rescale() = Rows::ones();
    wgmma_wait<1>();
    named_barrier_sync(kQkBarrier, 4);  // until no warp reads the rope part
    wgmma_wait<0>();
    fence_operand(s);
    return invalid_keys;
  }

  RTC_FN void store_probs(const WideMma::B (&probs)[kKeyBlocks]) const {
    const u32 lane_key = lane_id % 8 + lane_id / 16 * 8, lane_byte = 32 * warp + lane_id / 8 % 2 * 16;
#pragma unroll
    for (int b = 0; b < kKeyBlocks; ++b)
      stmatrix<true>(probs[b].r, smem.tiles[state.stage].in_block(16 * b, kProbsByte, lane_key, lane_byte));
  }

  // These warps are the critical path, and a branch over the code for masks or rescales costs them about 40 clocks. So
  // the inner loop has only the tiles that need neither.
  RTC_FN void attend_to_keys(Rows& rows, int key, int end) {
    WideMma::B probs[kKeyBlocks];
    const auto keep = [&](int b, const WideMma::B& block) { probs[b] = block; };
    smem.loaded[state.stage].wait(state.parity);
    issue_qk([] {});
    u32 invalid_keys = wait_for_scores(key + kTileKeys < end);
#pragma unroll 1
    for (;;) {
      const auto [is_needed, factor] = rows.exp_scores<true>(s, key, invalid_keys, keep);
      if (is_needed) rescale() = {{factor[0], factor[1]}};
#pragma unroll 1
      do {
        store_probs(probs);
        if ((key += kTileKeys) >= end) return;
        const u32 previous = state.stage;
        ++state;
        issue_qk([&] { signal_ready(previous); });
        invalid_keys = wait_for_scores(key + kTileKeys < end);
      } while (rows.try_exp_plain_scores(s, key, invalid_keys, keep));
    }
  }

  RTC_FN void attend(u32 split_index) {
    const Split& split = smem.splits[split_index];
    Rows rows(p, smem.splits.head_tile, split, 16 * warp);
    load_queries();
    attend_to_keys(rows, uniform(split.keys.begin), uniform(split.keys.end));
    smem.factors[split_index % 2][8 * warp + lane_id / 4] = rows.finish(true);
    signal_ready(state.stage);
    ++state;
  }

  RTC_FN void run() {
#pragma unroll 1
    for (u32 split_index = 0; uniform(smem.splits[split_index].exists()); ++split_index) {
      if (warp == 0 && lane() == 0) smem.splits.describe_next(p);
      sync_warp();
      attend(split_index);
    }
  }
};

struct PvWarpgroup {
  static constexpr int kChannels = kValueDim / 2;

  const HopperMlaParams& p;
  Shared& smem;
  int warp;  // index among the PV warps
  Loader loader = {p, smem, warp};
  PipelineState state = {1, 1};  // starts kStages - 1 tiles before the first
  WideMma::C acc_o[kChannels / 16];

  RTC_FN void rescale() {
    const Factors factors = smem.rescales[state.stage][loader.iterator.thread % 128 / 4];
    Rescale<WideMma>{warp_any(factors[0] != 1 || factors[1] != 1), {factors[0], factors[1]}}.apply(acc_o);
    fence_operand(acc_o);
  }

  RTC_FN void gemm_pv() {
    const Descriptor tile(smem.tiles[state.stage]);
    const Descriptor probs = tile.from_byte(kProbsByte), values = tile.from_byte(warp / 4 * 2 * kChannels);
    wgmma_fence();
#pragma unroll
    for (int b = 0; b < kKeyBlocks; ++b)
      Wgmma<kChannels>::start<kDtype, true, true>(acc_o[0].v, probs.mn_major(b), values.mn_major(b), true);
    wgmma_commit();
    loader.advance(state.stage);
    wgmma_wait<0>();
    fence_operand(acc_o);
  }

  RTC_FN void store(u32 split_index) {
    auto& scratch = reinterpret_cast<WideMma::Scratch*>(&smem.tiles[stage_before(state.stage)])[warp];
    const Split& split = smem.splits[split_index];
    named_barrier_sync(kPvBarrier, kPvWarps);
    const Destination to(p.common, split);
    if (warp % 4 * 16 < split.rows)
      to.epilogue(smem.splits.head_tile, warp % 4 * 16, smem.factors[split_index % 2][thread_index() % 128 / 4])
          .store<kDtype, kChannels / 16, 1>(acc_o, warp / 4 * kChannels, kValueDim, to.out.dtype, scratch);
    fence_async_proxy();
  }

  // Advances over `count` tiles that need no P V. The last kQueryTiles hold queries. Any before them do not exist, and
  // serve as the prologue that fills the pipeline.
  RTC_FN void skip(int count) {
#pragma unroll 1
    for (; count > 0; --count, ++state) {
      if (count <= kQueryTiles) smem.probs_ready[state.stage].wait(state.parity);
      loader.advance(state.stage);
    }
  }

  RTC_FN void run() {
#pragma unroll 1
    for (u32 split_index = 0; uniform(smem.splits[split_index].exists()); ++split_index) {
      fence_operand(loader.iterator.thread);  // values derived from it then hold no registers during the epilogue
      skip(kQueryTiles + (split_index == 0 ? kStages - 1 : 0));
      for (WideMma::C& c : acc_o) c = {};
#pragma unroll 1
      for (int keys = uniform(max(smem.splits[split_index].keys.size(), 1)); keys > 0; keys -= kTileKeys, ++state) {
        smem.probs_ready[state.stage].wait(state.parity);
        rescale();
        gemm_pv();
      }
      store(split_index);
    }
  }
};

RTC_KERNEL(mla_hopper, HopperMlaParams, kWarps) {
  Shared& smem = *reinterpret_cast<Shared*>(shared_memory());
  const int warp = warp_in_block();
  if (thread_index() == kLanes) {
    smem.init();
    if (p.box_keys) prefetch_tensor_map(p.latent_map), prefetch_tensor_map(p.rope_map);
  }
  open_splits(p.common, smem.splits);

  if (warp < kPvWarps) {
    warpgroup_reg_dealloc<160>();
    PvWarpgroup{p, smem, warp}.run();
  } else {
    warpgroup_reg_alloc<184>();
    QkWarpgroup{p.common, smem, warp - kPvWarps}.run();
  }
}

}  // namespace rtc
