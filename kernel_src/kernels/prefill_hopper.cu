// Attention of many query tokens a sequence, on wgmma and TMA. One block a processor takes work items
// (attention/work.cuh) from a counter until none is left.
//
// Roles.   Warp 0 loads K. Warp 1 takes the next item and loads its Q, and helps with K where TMA cannot
//          be used. Warps 2 and 3 load V in turn, and transpose it if it stays 8-bit. The kConsumers
//          warpgroups after them own 64 query rows each.
// Overlap. A consumer starts Q K^T of one tile together with P V of the one before, and takes the
//          softmax while its own second product and the other consumers' run. That carries on from one
//          item to the next, with the store in place of a softmax.
// FP8.     The tensor cores sum 8-bit products in fewer bits than fp32. So each tile's P V starts from zero
//          and is added to the result in fp32, by the instruction that rescales it.
// Sync.    Items, Q, K and V each pass through a `Ring`. Consumers take `Turns`.
#include "attention/query_block.cuh"
#include "attention/tile_loader.cuh"
#include "generated/spec.cuh"
#include "tile/ring.cuh"
#include "tile/warpgroup.cuh"

namespace rtc {

constexpr bool kIsFp8 = kDtype == Dtype::fp8_e4m3;
constexpr bool kExtras = kRules != Rules::plain;
constexpr int kRows = 64 * kConsumers;
constexpr int kConsumerWarps = 4 * kConsumers;
constexpr int kValueBlocks = ceil_div(kValueDim, 16);

template <bool kFirst, class First, class Second> struct Choose { using Type = Second; };
template <class First, class Second> struct Choose<true, First, Second> { using Type = First; };

using QTile = SharedTile<kDtype, kRows, kHeadDim>;
using KTile = SharedTile<kDtype, kTileKeys, kHeadDim>;
using StoredVTile = SharedTile<kDtype, kTileKeys, kValueDim>;
using VTile = Choose<kIsFp8, SharedTile<kDtype, kValueBlocks * 16, kTileKeys>, StoredVTile>::Type;
using Block = QueryBlock<kDtype, kTileKeys, kRules>;
using Loader = TileLoader<kKvDtype, kTileKeys>;

struct Shared {
  QTile q[kQueryStages];
  KTile k[kStages];
  VTile v[kStages];
  Choose<kIsFp8, StoredVTile, Quad>::Type untransposed[2];
  TokenScales<kExtras ? kTileKeys : 1> scales[kStages];
  Work work[2];
  Ring<2> work_ring;
  Ring<kQueryStages> q_ring;
  Ring<kStages> k_ring, v_ring;
  Mbarrier landed[2];  // a V warp's boxes, when it has more to do with them

  RTC_FN const Work& receive_work(u32 item) {
    work_ring.wait_for_data(item);
    return work[item % 2];
  }
};
static_assert(sizeof(Shared) <= kSharedBytes);

struct Producer {
  const HopperPrefill& p;
  Shared& smem;
  int warp;
  u32 landings = 0;

  RTC_FN bool uses_boxes() const { return kDtype == kKvDtype && p.box_keys; }

  // The n-th item of this block.
  RTC_FN void schedule(u32 n) {
    const Tiling& tiling = p.common.tiling;
    Work& work = smem.work[n % 2];
    smem.work_ring.wait_for_room(n);
    if (lane() == 0) {
      u32 item = block_index() + n * tiling.blocks;
      if (n > 0 && tiling.header) item = tiling.blocks + atomic_add(&reinterpret_cast<PlanHeader*>(tiling.header)->items_taken, 1);
      if (item < count_items(tiling)) work = describe_work<kTileKeys>(p.common, item); else work.span = {};
    }
    smem.work_ring.publish(n);
    if (work.exists()) load_queries(n, work);
  }

  RTC_FN void load_queries(u32 n, const Work& work) {
    const Tiling& tiling = p.common.tiling;
    const bool is_packed = p.common.batch.packing != Packing::batched;
    const int token = work.first_token + (is_packed ? work.task.q_row : 0), q_row = is_packed ? 0 : work.task.q_row;
    constexpr int kSlabChannels = 128 / size_of(kDtype);
    if (!kHasNextQueries && lane() == 0)
      for (int slab = 0; slab < QTile::kSlabs; ++slab) tma_prefetch(p.q_map, slab * kSlabChannels, work.first_head, token, q_row);
    smem.q_ring.wait_for_room(n);
    if (lane() != 0) return;
    Mbarrier& barrier = smem.q_ring.filling(n);
    for (int slab = 0; slab < QTile::kSlabs; ++slab)
      tma_load(smem.q[n % kQueryStages].at(0, slab * 128), p.q_map, barrier, slab * kSlabChannels, work.first_head, token, q_row);
    barrier.arrive_expecting(QTile::kSlabs * tiling.tile_tokens * tiling.packed_heads * 128);
  }

  RTC_FN void load_keys(u32 n, const Loader& loader) {
    KTile& tile = smem.k[n % kStages];
    smem.k_ring.wait_for_room(n);
    if (uses_boxes()) loader.start_boxes(tile, p.k_map, smem.k_ring.filling(n)); else loader.gather(tile, p.common.cache.k);
    if constexpr (kExtras) loader.copy_scales(smem.scales[n % kStages]);
    if (!uses_boxes()) smem.k_ring.publish(n);
    else if (lane() == 0) smem.k_ring.filling(n).arrive_expecting(sizeof(KTile));
  }

  template <class Tile, class Staging>
  RTC_FN void load_values(u32 n, const Loader& loader, Tile& tile, Staging& untransposed) {
    if constexpr (kIsFp8) {
      fetch_values(untransposed, loader);
      sync_warp();
      smem.v_ring.wait_for_room(n);
      transpose_bytes(tile, untransposed);
    } else {
      smem.v_ring.wait_for_room(n);
      if (uses_boxes() && loader.is_trusted()) return send_values(tile, loader, smem.v_ring.filling(n));
      fetch_values(tile, loader);
    }
    smem.v_ring.publish(n);
  }

  RTC_FN void send_values(StoredVTile& tile, const Loader& loader, Mbarrier& barrier) const {
    loader.start_boxes(tile, p.v_map, barrier);
    if (lane() == 0) barrier.arrive_expecting(sizeof(StoredVTile));
  }

  RTC_FN void fetch_values(StoredVTile& tile, const Loader& loader) {
    if (!uses_boxes()) return loader.gather(tile, p.common.cache.v);
    send_values(tile, loader, smem.landed[warp % 2]);
    smem.landed[warp % 2].wait(landings++ % 2);
    loader.clear_untrusted(tile);
  }

  // Calls load(n, loader) for this warp's tiles: every second one if two warps take turns.
  template <bool kSchedules, class Load>
  RTC_FN void for_each_tile(bool takes_turns, Load load) {
#pragma unroll 1
    for (u32 item = 0, n = 0;; ++item) {
      if (kSchedules && warp == 1) schedule(item);
      const Work& work = smem.receive_work(item);
      if (!work.exists()) return;
#pragma unroll 1
      for (int key = work.span.begin; key < work.span.end && (takes_turns || warp == 0); key += kTileKeys, ++n) {
        if (!takes_turns || n % 2 == warp % 2) load(n, Loader(p, work, key));
      }
      smem.work_ring.release(item);
    }
  }

  RTC_FN void run() {
    if (warp < 2)
      for_each_tile<true>(!uses_boxes(), [&](u32 n, const Loader& loader) { load_keys(n, loader); });
    else
      for_each_tile<false>(true, [&](u32 n, const Loader& loader) {
        load_values(n, loader, smem.v[n % kStages], smem.untransposed[n % 2]);
      });
  }
};

struct Consumer {
  static constexpr int kWeightSteps = kTileKeys * size_of(kDtype) / 32;

  const Prefill& p;
  Shared& smem;
  int warp;  // among the consumers'
  Turns<kTakesTurns ? kConsumers : 1> turns{warp / 4};
  u32 item = 0, n = 0;  // the item and the tile whose scores were started last

  WideMma::B q[kHoldsQueries ? QTile::kSteps : 1];
  WideMma::C s[kTileKeys / 16];
  WideMma::B weights[kWeightSteps];
  WideMma::C product[kValueBlocks];           // P V of all tiles so far, or in FP8 of the last
  WideMma::C total[kIsFp8 ? kValueBlocks : 1];  // in FP8, the sum of those
  Rescale<WideMma> rescale;                   // from the reference of the tile before to that of `weights`

  RTC_FN void receive_queries() {
    smem.q_ring.wait_for_data(item);
    if constexpr (kHoldsQueries) {
#pragma unroll
      for (int step = 0; step < QTile::kSteps; ++step) q[step] = WideMma::load_b(smem.q[item % kQueryStages], 16 * warp, 32 * step);
      pin(q);
      smem.q_ring.release(item);
    }
  }

  RTC_FN void start_scores() {
    const Descriptor<kRows> queries(smem.q[item % kQueryStages], warp / 4 * 64);
    const Descriptor<kTileKeys> keys(smem.k[n % kStages]);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < QTile::kSteps; ++step)
      if constexpr (kHoldsQueries) Wgmma<kTileKeys>::start<kDtype, false>(s[0].v, q[step].r, keys.along(step), step > 0);
      else Wgmma<kTileKeys>::start<kDtype, false>(s[0].v, queries.along(step), keys.along(step), step > 0);
    wgmma_commit();
  }

  RTC_FN void start_values(u32 tile, bool is_first) {
    const Descriptor values(smem.v[tile % kStages]);
    smem.v_ring.wait_for_data(tile);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kWeightSteps; ++step)
      Wgmma<16 * kValueBlocks>::start<kDtype, !kIsFp8>(
          product[0].v, weights[step].r, kIsFp8 ? values.along(step) : values.across(step), step > 0 || !(kIsFp8 || is_first));
    wgmma_commit();
  }

  // After the wait for the scores.
  RTC_FN Rescale<WideMma> finish_scores(const Block& block, int key) {
    pin(s);
    if (!kHoldsQueries && key + kTileKeys == block.work.span.end) smem.q_ring.release(item);
    if constexpr (!kExtras) smem.k_ring.release(n);
    const Rescale<WideMma> next = block.weigh(s, key, smem.scales[n % kStages]);
    if constexpr (kExtras) smem.k_ring.release(n);  // its scales were still in use
    return next;
  }

  // After the wait for the values.
  RTC_FN void finish_values(u32 tile) {
    pin(product);
    pin(weights);
    smem.v_ring.release(tile);
    if constexpr (kIsFp8) {
#pragma unroll
      for (int b = 0; b < kValueBlocks; ++b)
#pragma unroll
        for (int i = 0; i < WideMma::kValues; ++i)
          total[b].v[i] = fmaf(total[b].v[i], rescale.factor[WideMma::lane_col(i)], product[b].v[i]);
    }
  }

  RTC_FN void round_weights() {
#pragma unroll
    for (int step = 0; step < kWeightSteps; ++step)
      if constexpr (kIsFp8) weights[step] = to_e4m3_operand(s[2 * step], s[2 * step + 1]);
      else weights[step] = WideMma::to_b<kDtype>(s[step]);
    pin(weights);
  }

  RTC_FN void start_item() {
    receive_queries();
    smem.k_ring.wait_for_data(n);
  }

  RTC_FN void first_scores() {
    start_item();
    turns.wait();
    start_scores();
    turns.pass();
  }

  // Takes an item whose first scores are ready, and returns whether that is true of another.
  RTC_FN bool attend(const Work& work) {
    Block::Softmax softmax;
    const Block block = {p, work, 16 * warp, softmax};
    const Range span = work.span;
    if constexpr (kIsFp8) for (WideMma::C& c : total) c = {};
    rescale = finish_scores(block, span.begin);
    round_weights();

#pragma unroll 1
    for (int key = span.begin + kTileKeys; key < span.end; key += kTileKeys) {
      smem.k_ring.wait_for_data(++n);
      turns.wait();
      start_scores();
      start_values(n - 1, key == span.begin + kTileKeys);
      turns.pass();
      wgmma_wait<1>();
      const Rescale<WideMma> next = finish_scores(block, key);
      wgmma_wait<0>();
      finish_values(n - 1);
      rescale = next;
      if constexpr (!kIsFp8) rescale.apply(product);
      round_weights();
    }

    const bool has_next = smem.receive_work(++item).exists();
    turns.wait();
    start_values(n++, span.size() == kTileKeys);
    if constexpr (kHasNextQueries) {
      if (has_next) start_item();
      start_scores();  // of stale tiles if there is no item: a branch around it would make ptxas serialise all products
    }
    turns.pass();
    wgmma_wait<kHasNextQueries>();
    finish_values(n - 1);
    if constexpr (kIsFp8) block.store<Dtype::bf16, kValueDim>(total); else block.store<kDtype, kValueDim>(product);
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
    while (attend(smem.work[item % 2])) {}
  }
};

RTC_KERNEL(prefill_hopper, HopperPrefill, kWarps) {
  Shared& smem = *reinterpret_cast<Shared*>(shared_memory());
  if (thread_index() == 0) {
    smem.work_ring.init(kWarps);
    smem.q_ring.init(kConsumerWarps);
    smem.k_ring.init(kConsumerWarps);
    smem.v_ring.init(kConsumerWarps);
    for (Mbarrier& barrier : smem.landed) barrier.init(1);
    fence_async_proxy();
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
