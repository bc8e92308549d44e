// Attention of many query tokens a sequence, on wgmma and TMA. One block a processor takes work items
// (attention/tile_scheduler.cuh) until none is left, from a counter if there are many.
//
// Roles.   The first warpgroup loads. The kConsumers after it own 64 query rows each.
// Overlap. A consumer starts Q K^T of one tile together with P V of the one before, and takes the softmax
//          while the other consumers' products run. That carries on from one item to the next.
// Softmax. Beside running products, other arithmetic is slow unless it fits between the exponentials, and
//          the search for a maximum does not. With kGuesses it is made only if a weight turns out too large.
// FP8.     The tensor cores sum 8-bit products in about 14 bits, so every kBankKeys keys the sums move to a
//          `Bank`. V gains channels of ones, which sum the weights as they were rounded and added:
//          dividing by that cancels much of the error.
// Masks.   With a column mask the loaders skip hidden tiles, and each tile of K tells where the next one starts.
// Memory.  kQueryStages tiles of Q, kStages of K and kValueStages of V (prefill_hopper_shared.cuh, with every barrier).
//          With kHoldsQueries an item's Q moves to registers, which frees its tile for the next.
// Sync.    Items, Q, K and V each pass through a `Ring`. Consumers take `Turns`.
#include "attention/prefill/query_block.cuh"
#include "attention/epilogue.cuh"
#include "attention/prefill/prefill_hopper_producer.cuh"

namespace rtc {

using Block = QueryBlock<kDtype, kTileKeys, kRules>;

// How often FP8 banks its sums and lets its references fall. On normal data, 768 gives a relative error of 0.027,
// and 1536 gives 0.029 at 6% more speed.
constexpr int kBankKeys = 1152 / kTileKeys * kTileKeys;
static_assert(!(kFp8Weights && kMasked), "banking counts on tiles that follow one another");

struct Consumer {
  static constexpr int kWeightSteps = kTileKeys * size_of(kDtype) / 32;

  const Prefill& p;
  Shared& smem;
  int warp;  // among the consumers'
  Turns<kConsumers> turns{warp / 4};
  bool needs_sums = !kFp8Weights || uniform(p.output.lse.data || p.output.sinks.data);
  u32 item = 0, n = 0;  // the item and the tile whose scores were started last
  int bank_key;         // at which the sums are banked next

  WideMma::B q[kHoldsQueries ? QTile::kSteps : 1];
  WideMma::C s[kTileKeys / 16];
  WideMma::B weights[kWeightSteps];
  WideMma::C total[kTotalBlocks];  // P V of all tiles so far, less what is in the bank

  // warp_in_block() is not hoisted out of the loops, where these addresses would take up registers.
  RTC_FN auto& bank() const { return smem.banks[kFp8Weights ? (warp_in_block() - 4) * kLanes + lane() : 0]; }
  RTC_FN auto& scratch() const { return smem.scratch[warp_in_block() - 4]; }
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

  // After the wait for the scores. Returns the first key of the next tile.
  RTC_FN int finish_scores(Block& block, int key, int end) {
    const MaskStage& masked = smem.masks[kMasked ? n % kStages : 0];
    const int next = kMasked ? masked.next_key : key + kTileKeys;
    pin(s);
    if (!kHoldsQueries && next == end) smem.q_ring.release(item);
    if constexpr (!kExtras && !kMasked) smem.k_ring.release(n);
    block.apply_rules(s, key, scales());
    if constexpr (kMasked) masked.mask.hide(block.scores(s, key));
    if constexpr (!kExtras && kMasked) smem.k_ring.release(n);  // with extras, its scales are needed for the weights
    return next;
  }

  RTC_FN void weigh(const Block& block, bool is_summed = true) {
#pragma unroll
    for (int step = 0; step < kWeightSteps; ++step)
      if constexpr (kFp8Weights) {
        const WideMma::C first = block.weigh(s, 2 * step, scales(), is_summed);
        weights[step] = to_e4m3_operand(first, block.weigh(s, 2 * step + 1, scales(), is_summed));
      } else {
        weights[step] = WideMma::to_b<kDtype>(block.weigh(s, step, scales()));
      }
    pin(weights);
  }

  // Weighs with the references that there are, and returns whether that will do. In FP8 only the LSE needs the
  // exact sum of all weights: that of the other tiles is near enough to limit the fall of a reference.
  RTC_FN bool guess(const Block& block) {
    if (block.scales_values()) return false;
    const auto weigh_tile = [&] { needs_sums ? weigh(block) : weigh(block, false); };
    return block.softmax.try_without_preparing(weigh_tile, [&](int c) { return any_saturated(weights, c); });
  }

  template <int kFirst, int kWidth>
  RTC_FN void start_channels() {
    const Descriptor values(smem.v[(n - 1) % kValueStages], kFirst);
#pragma unroll
    for (int step = 0; step < kWeightSteps; ++step) {
      const u64 part = kFp8Weights ? values.along(step) : values.across(step);
      Wgmma<kWidth>::template start<kDtype, !kFp8Weights>(total[kFirst / 16].v, weights[step].r, part, true);
    }
  }

  // P V of tile n - 1. With FP8's ones, it may be too wide for one product.
  RTC_FN void start_values() {
    constexpr int kFirstWidth = kTotalWidth > 256 ? 128 : kTotalWidth;
    smem.v_ring.wait_for_data(n - 1);
    wgmma_fence();
    start_channels<0, kFirstWidth>();
    if constexpr (kFirstWidth < kTotalWidth) start_channels<kFirstWidth, kTotalWidth - kFirstWidth>();
    wgmma_commit();
  }

  // kLater batches were started after it.
  template <int kLater>
  RTC_FN void finish_values() {
    wgmma_wait<kLater>();
    pin(weights);
    pin(total);
    smem.v_ring.release(n - 1);
  }

  RTC_FN void store(const Block& block) const {
    constexpr Dtype kOutType = kFp8Weights ? Dtype::bf16 : kDtype;
    const ResultRows rows(block, true, total[kTotalBlocks - 1], kFp8Weights && !block.scales_values());
    rows.store<kOutType, kValueDim, kValueBlocks>(total, 0, p.output.out.dtype, scratch());
  }

  RTC_FN void first_scores() {
    start_item();
    turns.wait();
    start_scores();
    turns.pass();
  }

  // The scores and weights of a tile, with P V of the one before. Returns the first key of the next.
  RTC_FN int next_tile(Block& block, int key, Range span) {
    ++n;
    turns.wait();
    start_scores();
    start_values();
    turns.pass();
    wgmma_wait<1>();
    const int next = finish_scores(block, key, span.end);

    // A search that is sure to be made runs under P V, unless the bank still needs the old references.
    constexpr bool kPreparesEarly = !kGuesses && !kFp8Weights;
    Rescale<WideMma> rescale = {};
    if constexpr (kPreparesEarly) rescale = block.prepare(s, scales());
    if (next < span.end) smem.k_ring.wait_for_data(n + 1);  // now, while there is nothing else to do
    finish_values<0>();
    const bool banks = kFp8Weights && key == bank_key;
    if (!kGuesses || banks || !guess(block)) {
      if (banks) {
        if (key - span.begin > kBankKeys) bank().withdraw(total, block.softmax.reference);
        bank().deposit(total, block.softmax.reference);
        bank_key += kBankKeys;
      }
      if constexpr (!kPreparesEarly) rescale = block.prepare(s, scales(), 0);  // with room for the next guess
      rescale.apply(total);
      weigh(block);
    }
    pin(total);
    if constexpr (kExtras) smem.k_ring.release(n);
    return next;
  }

  // Takes an item whose first scores are ready, and returns whether that is true of another.
  RTC_FN bool attend(const Work& work) {
    Block::Softmax softmax;
    Block block = {p, work, 16 * warp, softmax};
    const Range span = work.span;
    block.ignore_absent_rows();
    bank_key = span.begin + kBankKeys;
    int key = finish_scores(block, span.begin, span.end);
    block.prepare(s, scales());
    weigh(block);
    if constexpr (kExtras) smem.k_ring.release(n);
    for (WideMma::C& c : total) c = {};
    pin(total);
    if (span.size() > kTileKeys) smem.k_ring.wait_for_data(n + 1);
#pragma unroll 1
    while (key < span.end) key = next_tile(block, key, span);

    const bool has_next = smem.receive_work(++item).exists();
    ++n;
    turns.wait();
    start_values();
    if constexpr (kHasNextQueries) {
      if (has_next) start_item();
      start_scores();  // of stale tiles if there is no item: with a branch around it, ptxas serialises all products
    }
    turns.pass();
    finish_values<kHasNextQueries>();
    if (kFp8Weights && span.size() > kBankKeys) bank().withdraw(total, softmax.reference);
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
