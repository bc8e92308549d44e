// Attention of many query tokens a sequence, on wgmma and TMA. One block a processor takes work items
// (attention/work.cuh) from a counter until none is left.
//
// Roles.   The first warpgroup loads. The kConsumers after it own 64 query rows each.
// Overlap. A consumer starts Q K^T of one tile together with P V of the one before, and takes the softmax
//          while the other consumers' products run. That carries on from one item to the next.
// Softmax. Beside running products, other arithmetic is slow unless it fits between the exponentials, and
//          the search for a maximum does not. With kGuesses it is made only if a weight turns out too large.
// FP8.     The tensor cores sum 8-bit products in fewer bits than fp32. So each tile's P V starts from zero,
//          half of the channels at a time, and is added in fp32 by the instruction that rescales the total.
// Sync.    Items, Q, K and V each pass through a `Ring`. Consumers take `Turns`.
#include "attention/query_block.cuh"
#include "attention/result_rows.cuh"
#include "kernels/prefill_hopper_producer.cuh"

namespace rtc {

using Block = QueryBlock<kDtype, kTileKeys, kRules>;

struct Consumer {
  static constexpr int kWeightSteps = kTileKeys * size_of(kDtype) / 32;
  static constexpr int kHalfBlocks = kIsFp8 ? kValueBlocks / 2 : 1;

  const Prefill& p;
  Shared& smem;
  int warp;  // among the consumers'
  Turns<kConsumers> turns{warp / 4};
  u32 item = 0, n = 0;  // the item and the tile whose scores were started last

  WideMma::B q[kHoldsQueries ? QTile::kSteps : 1];
  WideMma::C s[kTileKeys / 16];
  WideMma::B weights[kWeightSteps];
  WideMma::C total[kValueBlocks];  // P V of all tiles so far
  WideMma::C half[kHalfBlocks];    // in FP8, half of one tile's
  Rescale<WideMma> rescale;        // in FP8, from the reference of `total` to that of `weights`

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
    if constexpr (!kExtras) smem.k_ring.release(n);
    block.apply_rules(s, key, scales());
  }

  RTC_FN void weigh(const Block& block) {
#pragma unroll
    for (int step = 0; step < kWeightSteps; ++step)
      if constexpr (kIsFp8) {
        const WideMma::C first = block.weigh(s, 2 * step, scales());
        weights[step] = to_e4m3_operand(first, block.weigh(s, 2 * step + 1, scales()));
      } else {
        weights[step] = WideMma::to_b<kDtype>(block.weigh(s, step, scales()));
      }
    pin(weights);
    if constexpr (kExtras) smem.k_ring.release(n);  // its scales were still in use
  }

  RTC_FN void start_values(u32 tile, int which_half = 0) {
    const Descriptor values(smem.v[tile % kStages], which_half * 16 * kHalfBlocks);
    if (which_half == 0) smem.v_ring.wait_for_data(tile);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kWeightSteps; ++step)
      if constexpr (kIsFp8)
        Wgmma<16 * kHalfBlocks>::start<kDtype, false>(half[0].v, weights[step].r, values.along(step), step > 0);
      else
        Wgmma<16 * kValueBlocks>::start<kDtype, true>(total[0].v, weights[step].r, values.across(step), true);
    wgmma_commit();
  }

  RTC_FN void add_half(int which_half) {
    pin(half);
#pragma unroll
    for (int b = 0; b < kHalfBlocks; ++b)
#pragma unroll
      for (int i = 0; i < WideMma::kValues; ++i) {
        float& sum = total[which_half * kHalfBlocks + b].v[i];
        sum = fmaf(sum, rescale.factor[WideMma::lane_col(i)], half[b].v[i]);
        pin(sum);
      }
  }

  // kLater batches were started after the first half.
  template <int kLater>
  RTC_FN void start_second_half(u32 tile) {
    wgmma_wait<kLater>();
    add_half(0);
    start_values(tile, 1);
  }

  template <int kLater>
  RTC_FN void finish_values(u32 tile) {
    wgmma_wait<kLater>();
    pin(weights);
    smem.v_ring.release(tile);
    if constexpr (kIsFp8) add_half(1); else pin(total);
  }

  RTC_FN void first_scores() {
    start_item();
    turns.wait();
    start_scores();
    turns.pass();
  }

  // The scores and weights of a tile, with P V of the one before.
  RTC_FN void next_tile(Block& block, int key, int end) {
    ++n;
    turns.wait(); //W
    if constexpr (kIsFp8) start_values(n - 1);
    start_scores();
    if constexpr (kIsFp8) start_second_half<1>(n - 1); else start_values(n - 1);
    turns.pass(); //P

    wgmma_wait<1>();
    finish_scores(block, key, end);
    Rescale<WideMma> next = {};
    if constexpr (!kGuesses) next = block.prepare(s, scales());
    if (key + kTileKeys < end) smem.k_ring.wait_for_data(n + 1);
    //X
    finish_values<0>(n - 1);

    if constexpr (kGuesses) {
      if (block.softmax.try_without_preparing([&] { weigh(block); })) return;
      next = block.prepare(s, scales());
    }
    if constexpr (kIsFp8) rescale = next; else next.apply(total);
    pin(total);
    weigh(block);
    //Y
  }

  // Takes an item whose first scores are ready, and returns whether that is true of another.
  RTC_FN bool attend(const Work& work) {
    Block::Softmax softmax;
    Block block = {p, work, 16 * warp, softmax};
    const Range span = work.span;
    finish_scores(block, span.begin, span.end);
    block.prepare(s, scales());
    weigh(block);
    rescale = {};
    for (WideMma::C& c : total) c = {};
    pin(total);
    if (span.size() > kTileKeys) smem.k_ring.wait_for_data(n + 1);
#pragma unroll 1
    for (int key = span.begin + kTileKeys; key < span.end; key += kTileKeys) next_tile(block, key, span.end);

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
    constexpr Dtype kOutType = kIsFp8 ? Dtype::bf16 : kDtype;
    ResultRows(block, true).store<kOutType, kValueDim>(total, 0, p.output.out.dtype, smem.scratch[warp]);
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
