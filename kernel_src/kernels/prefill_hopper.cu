// Attention of many query tokens a sequence, on wgmma and TMA. One block a processor takes work items
// (attention/work.cuh) from a counter until none is left.
//
// Roles.   The first warpgroup loads. The kConsumers after it own 64 query rows each.
// Overlap. A consumer starts Q K^T of one tile together with P V of the one before, and takes the softmax
//          while the other consumers' products run. That carries on from one item to the next.
// Softmax. Beside running products, other arithmetic is slow unless it fits between the exponentials, and
//          the search for a maximum does not. With kGuesses it is made only if a weight turns out too large.
// FP8.     The tensor cores sum 8-bit products in fewer bits than fp32. So each tile's P V starts from zero,
//          half of the channels at a time, and is added to the total in fp32. V gains a block of ones,
//          which sums the weights as they were rounded: dividing by that cancels much of their error.
// Sync.    Items, Q, K and V each pass through a `Ring`. Consumers take `Turns`.
#include "attention/query_block.cuh"
#include "attention/result_rows.cuh"
#include "kernels/prefill_hopper_producer.cuh"

namespace rtc {

using Block = QueryBlock<kDtype, kTileKeys, kRules>;

constexpr u32 kReviewKeys = 16 * kTileKeys;  // how often an FP8 reference gets the chance to fall

struct Consumer {
  static constexpr int kWeightSteps = kTileKeys * size_of(kDtype) / 32;
  static constexpr int kHalfWidth = 8 * kTotalBlocks;

  const Prefill& p;
  Shared& smem;
  int warp;  // among the consumers'
  Turns<kConsumers> turns{warp / 4};
  u32 item = 0, n = 0;  // the item and the tile whose scores were started last

  WideMma::B q[kHoldsQueries ? QTile::kSteps : 1];
  WideMma::C s[kTileKeys / 16];
  WideMma::B weights[kWeightSteps];
  WideMma::C total[kTotalBlocks];  // P V of all tiles so far
  float half[kHalfWidth / 2];      // in FP8, half of one tile's

  RTC_FN auto& scales() const { return smem.scales[n % kStages]; }

  RTC_FN void start_item() {
    smem.q_ring.wait_for_data(item);
    if constexpr (kHoldsQueries) {
#pragma unroll
      for (int step = 0; step < QTile::kSteps; ++step)
        q[step] = WideMma::load_b(smem.q[item % kQueryStages], 16 * warp, 32 * step);
      pin(q);
      smem.q_ring.release(item);
    }
    smem.k_ring.wait_for_data(n);
  }

  RTC_FN void start_scores() {
    using Product = Wgmma<kTileKeys>;
    const Descriptor<kRows> queries(smem.q[item % kQueryStages], warp / 4 * 64);
    const Descriptor<kTileKeys> keys(smem.k[n % kStages]);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < QTile::kSteps; ++step)
      if constexpr (kHoldsQueries) Product::start<kDtype, false>(s[0].v, q[step].r, keys.along(step), step > 0);
      else Product::start<kDtype, false>(s[0].v, queries.along(step), keys.along(step), step > 0);
    wgmma_commit();
  }

  // After the wait for the scores.
  RTC_FN void finish_scores(Block& block, int key, int end) {
    pin(s);
    if (!kHoldsQueries && key + kTileKeys == end) smem.q_ring.release(item);
    if constexpr (!kExtras) smem.k_ring.release(n);  // otherwise its scales are needed until the weights are made
    block.apply_rules(s, key, scales());
  }

  RTC_FN WideMma::B weights_of(const Block& block, int step) const {
    if constexpr (kIsFp8) {
      const WideMma::C first = block.weigh(s, 2 * step, scales());
      return to_e4m3_operand(first, block.weigh(s, 2 * step + 1, scales()));
    }
    return WideMma::to_b<kDtype>(block.weigh(s, step, scales()));
  }

  RTC_FN void weigh(const Block& block, int first_step = 0) {
#pragma unroll
    for (int step = first_step; step < kWeightSteps; ++step) weights[step] = weights_of(block, step);
    pin(weights);
  }

  template <int kHalf = 0>
  RTC_FN void start_values(u32 tile) {
    const Descriptor values(smem.v[tile % kStages], kHalf * kHalfWidth);
    if constexpr (!kIsFp8) smem.v_ring.wait_for_data(tile);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kWeightSteps; ++step)
      if constexpr (kIsFp8)
        Wgmma<kHalfWidth>::start<kDtype, false>(half, weights[step].r, values.along(step), step > 0);
      else
        Wgmma<16 * kValueBlocks>::start<kDtype, true>(total[0].v, weights[step].r, values.across(step), true);
    wgmma_commit();
  }

  template <int kHalf>
  RTC_FN void add_half() {
#pragma unroll
    for (int i = 0, to = kHalf * kHalfWidth / 2; i < kHalfWidth / 2; ++i, ++to) {
      pin(half[i]);
      pin(total[to / WideMma::kValues].v[to % WideMma::kValues] += half[i]);
    }
  }

  // kLater batches were started after the first half.
  template <int kLater>
  RTC_FN void start_second_half(u32 tile) {
    wgmma_wait<kLater>();
    add_half<0>();
    start_values<1>(tile);
  }

  template <int kLater>
  RTC_FN void finish_values(u32 tile) {
    wgmma_wait<kLater>();
    pin(weights);
    smem.v_ring.release(tile);
    if constexpr (kIsFp8) add_half<1>(); else pin(total);
  }

  RTC_FN void store(const Block& block) const {
    constexpr Dtype kOutType = kIsFp8 ? Dtype::bf16 : kDtype;
    const ResultRows rows(block, true, total[kTotalBlocks - 1], kIsFp8 && !block.scales_values());
    rows.store<kOutType, kValueDim, kValueBlocks>(total, 0, p.output.out.dtype, smem.scratch[warp]);
  }

  RTC_FN void first_scores() {
    start_item();
    turns.wait();
    start_scores();
    turns.pass();
  }

  // Waits for what the next turn needs, so that the turn is short. The branches also keep ptxas from
  // lifting the wait for P V above the arithmetic that comes before this.
  RTC_FN void look_ahead(int key, Range span) {
    if constexpr (kIsFp8) smem.v_ring.wait_for_data(n);
    if (key + kTileKeys < span.end) smem.k_ring.wait_for_data(n + 1);
  }

  // Weighs with the references that there are, and returns whether that will do.
  RTC_FN bool guess(const Block& block, int key, Range span) {
    return block.softmax.try_without_preparing([&] {
      WideMma::B early[kEarlySteps + 1];  // made while P V still reads `weights`
#pragma unroll
      for (int step = 0; step < kEarlySteps; ++step) early[step] = weights_of(block, step);
      pin(early);
      look_ahead(key, span);
      //X
      finish_values<0>(n - 1);
#pragma unroll
      for (int step = 0; step < kEarlySteps; ++step) weights[step] = early[step];
      weigh(block, kEarlySteps);
      return block.scales_values() | (kIsFp8 && (any_saturated(weights) | u32(key - span.begin) % kReviewKeys == 0));
    });
  }

  // The scores and weights of a tile, with P V of the one before.
  RTC_FN void next_tile(Block& block, int key, Range span) {
    ++n;
    turns.wait();
    if constexpr (kIsFp8) start_values(n - 1);
    start_scores();
    if constexpr (kIsFp8) start_second_half<1>(n - 1); else start_values(n - 1);
    turns.pass(); //P

    wgmma_wait<1>();
    finish_scores(block, key, span.end);
    if (!kGuesses || !guess(block, key, span)) {
      const Rescale<WideMma> rescale = block.prepare(s, scales());
      if constexpr (!kGuesses) look_ahead(key, span), finish_values<0>(n - 1);
      rescale.apply(total);
      pin(total);
      weigh(block);
    }
    if constexpr (kExtras) smem.k_ring.release(n);
  }

  // Takes an item whose first scores are ready, and returns whether that is true of another.
  RTC_FN bool attend(const Work& work) {
    Block::Softmax softmax;
    Block block = {p, work, 16 * warp, softmax};
    const Range span = work.span;
    finish_scores(block, span.begin, span.end);
    block.prepare(s, scales());
    weigh(block);
    if constexpr (kExtras) smem.k_ring.release(n);
    for (WideMma::C& c : total) c = {};
    pin(total);
    look_ahead(span.begin, span);
#pragma unroll 1
    for (int key = span.begin + kTileKeys; key < span.end; key += kTileKeys) next_tile(block, key, span);

    const bool has_next = smem.receive_work(++item).exists();
    ++n;
    turns.wait();
    start_values(n - 1);
    if constexpr (kIsFp8) start_second_half<0>(n - 1);
    if constexpr (kHasNextQueries) {
      if (has_next) start_item();
      start_scores();  // of stale tiles if there is no item: with a branch around it, ptxas serialises all products
    }
    turns.pass();
    finish_values<kHasNextQueries>(n - 1);
    store(block);
    smem.work_ring.release(item - 1);
    if constexpr (!kHasNextQueries) {
      if (!has_next) return false;
      first_scores();
    }
    wgmma_wait<0>();
    return has_next;
  }

  RTC_FN void run() {
    if (!smem.receive_work(0).exists()) return;
    first_scores();
    wgmma_wait<0>();
    while (attend(smem.work[item % kItemSlots])) {}
  }
};

RTC_KERNEL(prefill_hopper, HopperPrefill, kWarps) {
  Shared& smem = *reinterpret_cast<Shared*>(shared_memory());
  if (thread_index() == 0) {
    smem.init();
    prefetch_map(p.q_map);
    if (p.box_keys) prefetch_map(p.k_map), prefetch_map(p.v_map);
  }
  sync_block();
  follow_previous_kernel();

  const int warp = warp_in_block();
  if (warp < 4) {
    shrink_registers<kProducerRegisters>();
    Producer{p, smem, warp}.run();
  } else {
    grow_registers<kConsumerRegisters>();
    Consumer{p.common, smem, warp - 4}.run();
  }
}

}  // namespace rtc
