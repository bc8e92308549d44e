// Prefill: attention of many query tokens per sequence, on wgmma and TMA. The kernel is persistent: one block per SM
// takes work tiles (attention/tile_scheduler.cuh) until none is left, from an atomic counter if there are many.
//
// Roles.   The first warpgroup is the producer. The kConsumers warpgroups after it own 64 query rows each.
// Overlap. A consumer issues Q K^T of one KV tile together with P V of the one before, and does its softmax while the
//          other consumers' GEMMs run (ping-pong). That carries on from one work tile to the next.
// Softmax. Beside running wgmma, other arithmetic is slow unless it fits between the exponentials, and the search for
//          the row max does not. With kSkipsRescale, 16-bit kernels search only if a probability turns out too large.
// FP8.     The tensor cores sum FP8 products in about 14 bits, so every kPromotionKeys keys the accumulators are
//          promoted (promotion.cuh). V gains channels of ones, which sum the probabilities as they were rounded and
//          accumulated: dividing by that sum cancels much of the error.
// Masks.   With a column mask the producer skips fully masked tiles, and each K tile says where the next one starts.
//          A bias or a dense mask that is the only score mod comes with each K tile, by TMA (dense_tile.cuh).
// Memory.  kQueryStages tiles of Q, kStages of K and kValueStages of V; prefill_hopper_shared.cuh has the layout and
//          every barrier. With kQInRegisters, Q moves to registers, which frees its tile for the next work tile.
// Sync.    Work tiles, Q, K and V each pass through a `Pipeline`. `PingPong` orders the consumers.
#include "attention/prefill/dense_tile.cuh"
#include "attention/prefill/query_block.cuh"
#include "attention/epilogue.cuh"
#include "attention/prefill/prefill_hopper_widening.cuh"

namespace rtc {

using Block = QueryBlock<kOperandType>;

// How often FP8 promotes its accumulators and lets its row max fall. On normal data, 768 keys give a relative error of
// 0.027, and 1536 give 0.029 at 6% more speed.
constexpr int kPromotionKeys = 1152 / kTileKeys * kTileKeys;
static_assert(!(kFp8Probs && kMasked), "promotion needs consecutive tiles");

struct Consumer {
  static constexpr int kProbSteps = kTileKeys * size_of(kDtype) / 32;

  const PrefillParams& p;
  Shared& smem;
  int warp;  // index among the consumer warps
  PingPong<kConsumers> ping_pong{warp / 4};
  bool needs_exact_sum = kFp8Probs && uniform(p.output.lse.data || p.output.sinks.data);
  u32 work_index = 0, n = 0;  // count this block's work tiles and KV tiles, up to the latest Q K^T
  int promotion_key;          // the key at which the accumulators are next promoted
  bool has_negative_max;      // in FP8
  float q_factor = 1;         // of the latest work tile

  WideMma::B q[kQInRegisters ? QTile::kSteps : 1];
  WideMma::C s[kTileKeys / 16];
  WideMma::B probs[kProbSteps];
  WideMma::C acc_o[kAccBlocks];  // P V of all tiles so far, less what has been promoted

  // These call warp_in_block(), which is not hoisted out of the loops, so that the addresses hold no registers.
  RTC_FN auto& promoted() const { return smem.promoted[kFp8Probs ? (warp_in_block() - 4) * kLanes + lane() : 0]; }
  RTC_FN auto& scratch() const { return smem.scratch[warp_in_block() - 4]; }
  RTC_FN auto& scales() const { return smem.scales[n % kStages]; }

  RTC_FN void start_work_tile() {
    smem.q_pipeline.consumer_wait(work_index);
    if constexpr (kOperandType != kDtype) {
      const WorkTile& work = smem.work[work_index % kWorkStages];
      q_factor = queries_to_fp16(smem.q[work_index % kQueryStages], p.tiling, work, warp);
      named_barrier_sync(1 + kConsumers + warp / 4, 4);
    }
    if constexpr (kQInRegisters) {
#pragma unroll
      for (int step = 0; step < QTile::kSteps; ++step)
        q[step] = WideMma::load_b(smem.q[work_index % kQueryStages], 16 * warp, 32 * step);
      fence_operand(q);
      smem.q_pipeline.consumer_release(work_index);
    }
    smem.k_pipeline.consumer_wait(n);
  }

  RTC_FN void issue_qk() {
    using Product = Wgmma<kTileKeys>;
    const Descriptor<kRows> queries(smem.q[work_index % kQueryStages], warp / 4 * 64);
    const Descriptor<kTileKeys> keys(smem.k(n));
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < QTile::kSteps; ++step)
      if constexpr (kQInRegisters) Product::start<kOperandType, false>(s[0].v, q[step].r, keys.k_major(step), step > 0);
      else Product::start<kOperandType, false>(s[0].v, queries.k_major(step), keys.k_major(step), step > 0);
    wgmma_commit();
  }

  // Modifies and masks the scores, once Q K^T has finished. Returns the first key of the next tile.
  RTC_FN int finish_scores(Block& block, int key, int end) {
    const MaskStage& masked = smem.masks[kMasked ? n % kStages : 0];
    const int next = kMasked ? masked.next_key : key + kTileKeys;
    fence_operand(s);
    if (!kQInRegisters && next == end) smem.q_pipeline.consumer_release(work_index);
    if constexpr (kLoadsBias) scale_and_add_bias(s, p.scoring.scale, smem.dense(n), 16 * warp);
    if constexpr (kLoadsMask)
      if (!kMasked || masked.has_dense_tile) hide_where_false(s, smem.dense(n), 16 * warp);
    if constexpr (!kHasRunTimeMods && !kMasked) smem.k_pipeline.consumer_release(n);
    block.apply_mods_and_mask(s, visited_tile(block.work, key), scales());
    if constexpr (kMasked) masked.mask.hide(block.scores(s, key));
    // With score mods the stage is released later, because exp_scores needs its per-token scales.
    if constexpr (!kHasRunTimeMods && kMasked) smem.k_pipeline.consumer_release(n);
    return next;
  }

  template <bool kMayScaleValues = true>
  RTC_FN void exp_scores(const Block& block, bool is_summed = true) {
    const auto probs_of = [&](int b) { return block.exp_scores<kMayScaleValues>(s, b, scales(), is_summed); };
#pragma unroll
    for (int step = 0; step < kProbSteps; ++step)
      if constexpr (kFp8Probs) {
        const WideMma::C first = probs_of(2 * step);
        probs[step] = to_e4m3_operand(first, probs_of(2 * step + 1));
      } else {
        probs[step] = WideMma::to_b<kOperandType>(probs_of(step));
      }
    fence_operand(probs);
  }

  template <int kFirst, int kWidth>
  RTC_FN void issue_pv_channels() {
    const Descriptor values(smem.v[(n - 1) % kValueStages], kFirst);
#pragma unroll
    for (int step = 0; step < kProbSteps; ++step) {
      const u64 operand = kFp8Probs ? values.k_major(step) : values.mn_major(step);
      Wgmma<kWidth>::template start<kOperandType, !kFp8Probs>(acc_o[kFirst / 16].v, probs[step].r, operand, true);
    }
  }

  // P V of tile n - 1. With FP8's channels of ones, it may be too wide for one wgmma.
  RTC_FN void issue_pv() {
    constexpr int kFirstWidth = kAccWidth > 256 ? 128 : kAccWidth;
    smem.v_pipeline.consumer_wait(n - 1);
    wgmma_fence();
    issue_pv_channels<0, kFirstWidth>();
    if constexpr (kFirstWidth < kAccWidth) issue_pv_channels<kFirstWidth, kAccWidth - kFirstWidth>();
    wgmma_commit();
  }

  // Waits for P V. kLater groups of wgmma were committed after it.
  template <int kLater>
  RTC_FN void wait_pv() {
    wgmma_wait<kLater>();
    fence_operand(probs);
    fence_operand(acc_o);
    smem.v_pipeline.consumer_release(n - 1);
  }

  RTC_FN void store(const Block& block) const {
    constexpr Dtype kOutType = kFp8Probs ? Dtype::bf16 : kDtype;
    const Epilogue epilogue(block, true, acc_o[kAccBlocks - 1], kFp8Probs && !block.scales_values());
    epilogue.store<kOutType, kValueBlocks>(acc_o, 0, kValueDim, p.output.out.dtype, scratch());
  }

  RTC_FN void issue_first_qk() {
    start_work_tile();
    ping_pong.wait();
    issue_qk();
    ping_pong.signal_next();
  }

  RTC_FN void wait_for_keys(bool has_next_tile) {
    if (has_next_tile) smem.k_pipeline.consumer_wait(n + 1);
  }

  // The softmax of a tile after the first, whose Q K^T has finished while P V of the one before still runs.
  RTC_FN void softmax_16bit(Block& block, bool has_next_tile) {
    Rescale<WideMma> rescale = {};
    if constexpr (!kSkipsRescale) rescale = block.update_max(s, block.find_max(s, scales()));
    wait_for_keys(has_next_tile);  // now, while there is nothing else to do
    wait_pv<0>();
    if constexpr (kSkipsRescale) {
      if (!block.scales_values() && block.softmax.try_skip_rescale([&] { exp_scores<false>(block); })) return;
      rescale = block.update_max(s, block.find_max(s, scales()), 0);  // so that later tiles can skip
    }
    rescale.apply(acc_o);
    exp_scores(block);
  }

  // e4m3 has so little room above the row max that sharp logits would often have to be exponentiated twice. Only the
  // LSE needs the exact sum of all probabilities. Otherwise the sum of the tiles that update the row max is close
  // enough to limit how far it falls.
  RTC_FN void softmax_fp8(Block& block, int key) {
    const bool promotes = key == promotion_key, is_due = promotes || block.scales_values();
    const auto tile_max = is_due             ? block.find_max(s, scales())
                          : has_negative_max ? block.find_max_of_any_sign(s, scales())
                                             : block.find_max_from_zero(s);
    const bool updates = is_due | block.softmax.needs_update(tile_max.logits);
    wait_pv<0>();
    if (updates) {
      if (promotes) {
        if (key - block.work.keys.begin > kPromotionKeys) promoted().restore(acc_o, block.softmax.row_max);
        promoted().promote(acc_o, block.softmax.row_max);
        promotion_key += kPromotionKeys;
      }
      block.update_max(s, tile_max, 0).apply(acc_o);
      has_negative_max = block.softmax.has_negative_max();
    }
    if (updates || needs_exact_sum) exp_scores(block); else exp_scores<false>(block, false);
  }

  // One iteration of the main loop: Q K^T and softmax of a tile, with P V of the one before. Returns the first key of
  // the next tile.
  RTC_FN int next_tile(Block& block, int key, Range keys) {
    constexpr bool kWaitsEarly = kFp8Probs && kStages > 2;  // during Q K^T, which is FP8's only idle time
    ++n;
    ping_pong.wait();
    issue_qk();
    issue_pv();
    ping_pong.signal_next();
    if constexpr (kWaitsEarly) wait_for_keys(key + kTileKeys < keys.end);
    wgmma_wait<1>();
    const int next = finish_scores(block, key, keys.end);
    if constexpr (kFp8Probs) softmax_fp8(block, key); else softmax_16bit(block, next < keys.end);
    if constexpr (kFp8Probs && !kWaitsEarly) wait_for_keys(next < keys.end);
    fence_operand(acc_o);
    if constexpr (kHasRunTimeMods) smem.k_pipeline.consumer_release(n);
    return next;
  }

  // Runs a work tile whose first Q K^T has finished. Returns whether there is another, which is then in that state.
  RTC_FN bool attend(const WorkTile& work) {
    Block::Softmax softmax;
    Block block = {p, work, 16 * warp, softmax, q_factor};
    const Range keys = work.keys;
    block.ignore_absent_rows();
    if constexpr (kScoreMods == ScoreMods::alibi) block.load_slopes(s);
    promotion_key = keys.begin + kPromotionKeys;
    int key = finish_scores(block, keys.begin, keys.end);
    block.update_max(s, block.find_max(s, scales()));
    if constexpr (kFp8Probs) has_negative_max = softmax.has_negative_max();
    exp_scores(block);
    if constexpr (kHasRunTimeMods) smem.k_pipeline.consumer_release(n);
    for (WideMma::C& c : acc_o) c = {};
    fence_operand(acc_o);
    if (keys.size() > kTileKeys) smem.k_pipeline.consumer_wait(n + 1);
#pragma unroll 1
    while (key < keys.end) key = next_tile(block, key, keys);

    const bool has_next = smem.receive_work(++work_index).exists();
    ++n;
    ping_pong.wait();
    issue_pv();
    if constexpr (kHasNextQueries) {
      if (has_next) start_work_tile();
      issue_qk();  // on stale tiles if no work is left: a branch here makes ptxas serialise all wgmma
    }
    ping_pong.signal_next();
    wait_pv<kHasNextQueries>();
    if (kFp8Probs && keys.size() > kPromotionKeys) promoted().restore(acc_o, softmax.row_max);
    store(block);
    smem.work_pipeline.consumer_release(work_index - 1);
    if constexpr (!kHasNextQueries) {
      if (!has_next) return false;
      issue_first_qk();
    }
    wgmma_wait<0>();
    return has_next;
  }

  RTC_FN void run() {
    if (!smem.receive_work(0).exists()) return;
    issue_first_qk();
    wgmma_wait<0>();
    while (attend(smem.work[work_index % kWorkStages])) {}
  }
};

RTC_KERNEL(prefill_hopper, HopperPrefillParams, kWarps) {
  Shared& smem = *reinterpret_cast<Shared*>(shared_memory());
  if (thread_index() == 0) {
    prefetch_tensor_map(p.q_map);
    if (p.box_keys) prefetch_tensor_map(p.k_map), prefetch_tensor_map(p.v_map);
    smem.init_tile_pipelines();
  }
  if (thread_index() == kLanes) smem.init_work_pipeline();
  sync_block();
  pdl_wait_and_launch_dependents();

  const int warp = warp_in_block();
  if (warp < kProducerWarps) {
    warpgroup_reg_dealloc<kProducerRegisters>();
    produce({p, smem, warp}, smem.staged[warp]);
  } else {
    warpgroup_reg_alloc<kConsumerRegisters>();
    Consumer{p.common, smem, warp - 4}.run();
  }
}

}  // namespace rtc
