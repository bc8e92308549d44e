// The backward pass of attention, on wgmma and TMA. A block takes one key tile (key_tile.cuh).
//
// Roles.   The first warpgroup is the producer. The two consumer warpgroups own 64 keys each, and sum their dK and dV
//          in registers. If both do not fit, one launch makes dV (kMakesDv), and another dK and dQ (kMakesDk).
// A step.  S = Q K^T and dP = dO V^T give P and dS, and then dV += P^T dO and dK += dS^T Q. For dQ = dS K, the
//          consumers exchange dS through shared memory, and each computes half of the channels.
// Overlap. A consumer always has a product running: dP during the exponentials, dV while it forms dS, dK at the
//          barrier, and the next step's S while it hands over dQ. With kRunsAhead, the next dP follows at once.
// dQ.      It is staged in shared memory, from where TMA adds it to global memory. With no room for that, the consumers
//          add it with atomics.
// Sync.    K, V, Q, dO and dQ each pass through a `Pipeline`. The consumers meet once per step, and dS has two tiles so
//          that one barrier is enough.
#include "attention/backward/backward_hopper_producer.cuh"
#include "attention/backward/score_gradients.cuh"

namespace rtc {

constexpr int kConsumerRegisters = kMakesDk && kHeadDim + kValueDim > 128 ? 240 : 232;
constexpr int kProducerRegisters = 504 - 2 * kConsumerRegisters;
// Each consumer's dQ is half of K's slabs, and if their number is odd, half of the last one too.
constexpr int kWideBlocks = KTile::kSlabs / 2 * 4, kNarrowBlocks = KTile::kSlabs % 2 * 2;

struct Consumer {
  const BackwardParams& p;
  Shared& smem;
  int warp;  // index among the consumer warps
  const KeyTile& tile = smem.tile;
  DqOrder order{tile};
  u32 n = 0;  // counts the steps

  WideMma::B k[kKeysInRegisters ? KTile::kSteps : 1], v[kValuesInRegisters ? VTile::kSteps : 1];
  Step step;
  ScoreTile s, dp, lse;
  OperandTile probs, d_scores;
  WideMma::C dq[kWideBlocks + kNarrowBlocks], dk[kMakesDk ? kHeadBlocks : 1], dv[kMakesDv ? kValueBlocks : 1];

  template <bool kInRegisters, int kSteps, class Tile>
  RTC_FN void receive_keys(WideMma::B (&operands)[kSteps], const Tile& keys, KeysPipeline& pipeline) {
    pipeline.consumer_wait(0);
    if constexpr (kInRegisters) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) operands[step] = WideMma::load_b(keys, 16 * warp, 32 * step);
      fence_operand(operands);
    }
  }

  // Keeps the descriptors that are the same at every step from being computed once and held in registers.
  RTC_FN int unhoisted_zero() const { return n >> 31; }

  // S or dP.
  template <bool kInRegisters, class Keys, class Queries>
  RTC_FN void issue_scores(ScoreTile& scores, const Keys& keys, const WideMma::B* operands, const Queries& queries) {
    using Product = Wgmma<kTileQueries>;
    const Descriptor<kTileKeys> a(keys, warp / 4 * 64 + unhoisted_zero());
    const Descriptor<kTileQueries> b(queries, unhoisted_zero());
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < Keys::kSteps; ++step)
      if constexpr (kInRegisters)
        Product::start<kDtype, false>(scores[0].v, operands[step].r, b.k_major(step), step > 0);
      else
        Product::start<kDtype, false>(scores[0].v, a.k_major(step), b.k_major(step), step > 0);
    wgmma_commit();
  }

  RTC_FN void issue_s(u32 of_step) { issue_scores<kKeysInRegisters>(s, smem.k, k, smem.q[of_step]); }
  RTC_FN void issue_dp() { issue_scores<kValuesInRegisters>(dp, smem.v[0], v, smem.d_out[n]); }

  // dV or dK.
  template <int kBlocks, class Queries>
  RTC_FN void issue_sums(WideMma::C (&sums)[kBlocks], OperandTile& operands, const Queries& queries) {
    const Descriptor<kTileQueries> b(queries);
    fence_operand(operands);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kQueryBlocks; ++step)
      Wgmma<16 * kBlocks>::template start<kDtype, true>(sums[0].v, operands[step].r, b.mn_major(step), true);
    wgmma_commit();
  }

  // The block of channels that a block of `dq` holds.
  RTC_FN int dq_channels(int block) const {
    return block < kWideBlocks ? warp / 4 * kWideBlocks + block : kWideBlocks + warp / 4 * kNarrowBlocks + block;
  }

  template <int kFirst, int kBlocks>
  RTC_FN void issue_dq_channels() {
    if constexpr (kBlocks > 0) {
      using Product = Wgmma<16 * kBlocks>;
      const Descriptor<kTileKeys> a(smem.d_scores[n]);
      const auto b = Descriptor<kTileKeys>(smem.k).from_byte(32 * dq_channels(kFirst));
#pragma unroll
      for (int step = 0; step < kTileKeys / 16; ++step)
        Product::template start<kDtype, true, true>(dq[kFirst].v, a.mn_major(step), b.mn_major(step), step > 0);
    }
  }

  RTC_FN void issue_dq() {
    wgmma_fence();
    issue_dq_channels<0, kWideBlocks>();
    issue_dq_channels<kWideBlocks, kNarrowBlocks>();
    wgmma_commit();
  }

  RTC_FN void store_d_scores() {
#pragma unroll
    for (int b = 0; b < kQueryBlocks; ++b)
      stmatrix<false>(d_scores[b].r, smem.d_scores[n].in_block(16 * warp, 32 * b, lane() % 16, lane() / 16 * 16));
  }

  // Also tells the later key tiles that all steps before this one have been added, if the consumers do that themselves.
  RTC_FN void meet(const Step& step) const {
    named_barrier_sync(1, kConsumerWarps);
    if (!kStagesDq && p.tiling.progress && warp == 0 && elect_one()) DqOrder::publish(p, tile, step);
  }

  template <class Use>
  RTC_FN void for_each_dq_fragment(DqFragment* of_step, Use use) const {
#pragma unroll
    for (int b = 0; b < kWideBlocks + kNarrowBlocks; ++b)
      if (kHeadBlocks % 4 == 0 || dq_channels(b) < kHeadBlocks)
        use(of_step[warp % 4 * kHeadBlocks + dq_channels(b)], dq[b]);
  }

  // Of step n - 1.
  RTC_FN void hand_over_dq(const Step& step) {
    fence_operand(dq);
    if constexpr (kStagesDq) {
      smem.dq_pipeline.producer_acquire(n - 1);
      for_each_dq_fragment(smem.dq[n - 1][0], [](DqFragment& to, const WideMma::C& c) { to.store(c); });
      smem.dq_pipeline.producer_commit_unfenced(n - 1);
    } else {
      order.wait(p, tile, step);
      if (warp % 4 * 16 < tile.tokens_in(step))
        for_each_dq_fragment(tile.scratch_of(p, step).dq(), [](DqFragment& to, const WideMma::C& c) { to.add(c); });
    }
  }

  RTC_FN void wait_for_q(u32 of_step) {
    smem.q_pipeline.consumer_wait(of_step);
    step = smem.steps[of_step];
  }

  RTC_FN void wait_for_d_out(u32 of_step) {
    if (step.exists()) smem.d_out_pipeline.consumer_wait(of_step);
  }

  // Reads from shared memory are slow while dP runs, so the LSE goes first.
  RTC_FN void wait_for_scores() {
    if constexpr (kRunsAhead) {
#pragma unroll
      for (int b = 0; b < kQueryBlocks; ++b) lse[b] = ScoreGradients::per_row(smem.stats[n][b].lse);
      issue_dp();
    }
    wgmma_wait<kRunsAhead>();
    fence_operand(s);
  }

  RTC_FN void wait_for_stages_in_advance() {
    if constexpr (kQueryStages > 1) wait_for_q(n + 1);
    if constexpr (kDOutStages > 1) wait_for_d_out(n + 1);
  }

  // Runs a step whose S has finished, and brings the next one into that state. If there is none, its first products
  // read stale tiles: a branch around them would serialise all wgmma.
  RTC_FN void run_step() {
    const Step current = kRunsAhead ? step : smem.steps[n];
    const ScoreGradients gradients = {p, tile, current, smem.stats[n], 16 * warp};
    if constexpr (!kRunsAhead) issue_dp();
    gradients.to_probs(s, probs, kRunsAhead ? lse : nullptr);
    if constexpr (kMakesDv) fence_operand(probs);
    wgmma_wait<0>();  // ptxas allows no other count for a product of the previous step
    if constexpr (kMakesDv) issue_sums(dv, probs, smem.d_out[n]);
    else smem.d_out_pipeline.consumer_release(n);

    if constexpr (kMakesDv) wgmma_wait<1>();  // or ptxas would mix what follows into the issue of dV
    fence_operand(dp);
#pragma unroll
    for (int b = 0; b < kQueryBlocks; ++b) d_scores[b] = WideMma::to_b<kDtype>(gradients.to_d_scores(s, dp, b));
    store_d_scores();
    issue_sums(dk, d_scores, smem.q[n]);
    fence_async_proxy();
    wait_for_stages_in_advance();
    meet(current);
    issue_dq();

    wgmma_wait<1>();
    fence_operand(d_scores), fence_operand(dk);
    if constexpr (kMakesDv) fence_operand(probs), fence_operand(dv), smem.d_out_pipeline.consumer_release(n);
    smem.q_pipeline.consumer_release(n++);
    if constexpr (kQueryStages == 1 || kHeadDim > 192) {  // the next Q has not landed, or S does not fit beside dQ
      wgmma_wait<0>(), hand_over_dq(current);
      if constexpr (kQueryStages == 1) wait_for_q(n);
      issue_s(n);
    } else {
      issue_s(n);
      wgmma_wait<1>(), hand_over_dq(current);
    }
    if constexpr (kDOutStages == 1) wait_for_d_out(n);
    wait_for_scores();
  }

  // The same for a launch that makes only dV. The consumers need nothing from each other, so they can take turns.
  RTC_FN void run_dv_step(const PingPong<2>& turns) {
    ScoreGradients{p, tile, smem.steps[n], smem.stats[n], 16 * warp}.to_probs(s, probs);
    smem.q_pipeline.consumer_release(n);
    wait_for_stages_in_advance();
    turns.wait();
    issue_sums(dv, probs, smem.d_out[n]);
    issue_s(n + 1);
    turns.signal_next();
    wgmma_wait<1>();
    fence_operand(probs), fence_operand(dv);
    smem.d_out_pipeline.consumer_release(n++);
    wait_for_scores();
  }

  RTC_FN void run_steps() {
    issue_s(0);
    wait_for_d_out(0);
    wait_for_scores();
    if constexpr (kMakesDk) {
      do run_step();
      while (step.exists());
    } else {
      const PingPong<2> turns(warp / 4);
      do run_dv_step(turns);
      while (step.exists());
    }
    wgmma_wait<0>();
  }

  RTC_FN void run() {
    for (WideMma::C& c : dk) c = {};
    for (WideMma::C& c : dv) c = {};
    fence_operand(dk), fence_operand(dv);
    if (!tile.steps.is_empty()) {
      receive_keys<kKeysInRegisters>(k, smem.k, smem.k_pipeline);
      if constexpr (kMakesDk) receive_keys<kValuesInRegisters>(v, smem.v[0], smem.v_pipeline);
    }
    wait_for_q(0);
    if (step.exists()) run_steps();
    if (kMakesDk && !kStagesDq && p.tiling.progress) meet({});

    // The other consumer may still read the last step's dS, but not the tile after it.
    auto& scratch = (kMakesDk ? reinterpret_cast<WideMma::Scratch*>(&smem.d_scores[n]) : smem.scratch[0])[warp];
    if constexpr (kMakesDv) tile.store(p.dv, dv, 16 * warp, 0, kValueDim, scratch);
    if constexpr (kMakesDk) tile.store(p.dk, dk, 16 * warp, 0, kHeadDim, scratch);
  }
};

RTC_KERNEL(backward_hopper, HopperBackwardParams, kWarps) {
  Shared& smem = *reinterpret_cast<Shared*>(shared_memory());
  const int warp = warp_in_block();
  if (warp == 1 && lane() == 0) {
    smem.init(p.common.tiling.progress);
    prefetch_tensor_map(p.k_map), prefetch_tensor_map(p.q_map);
    prefetch_tensor_map(p.v_map), prefetch_tensor_map(p.d_out_map);
  }
  pdl_wait_and_launch_dependents();
  if (warp == 0) {
    KeyTile described;
    described.describe(p.common, DqOrder::draw_work(p.common));
    if (lane() == 0) smem.tile = described;
  }
  sync_block();

  if (warp < kProducerWarps) {
    warpgroup_reg_dealloc<kProducerRegisters>();
    Producer{p, smem, warp_in_block()}.run();
  } else {
    warpgroup_reg_alloc<kConsumerRegisters>();
    Consumer{p.common, smem, warp_in_block() - kProducerWarps}.run();
  }
}

}  // namespace rtc
