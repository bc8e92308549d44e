// MLA, dense or sparse, on wgmma and TMA. A block has one column of 64 query rows and one share (mla/pieces.cuh).
//
// Roles.   The sums of 64 rows fill half of a processor's registers, and the queries a quarter. So two warpgroups
//          of `Summer`s hold 256 channels of the sums each, and load the tiles. A third, the `Scorer`, holds the
//          latent part of the queries, and turns each tile into weights.
// Memory.  With the queries in registers, nearly all of it is a ring of kStages tiles (mla/stream.cuh). A tile's
//          weights take the place of its rope part, which no value needs.
// Overlap. The tensor cores take Q K^T of one tile, and then P V of the one before while the Scorer weighs.
// Sync.    A tile is `loaded`, then `weighed`, and free once all Summers have met after their products.
//
// A task that lies in one share is stored here; merge_pieces.cu finishes the others.
#include "kernels/mla_hopper_loader.cuh"

namespace rtc {

struct Scorer {
  static constexpr int kHeldSteps = kValueDim / 16, kRopeSteps = (kKeyWidth + 15) / 16 - kHeldSteps;

  const Mla& p;
  Shared& smem;
  int warp;  // among the Scorer's
  Turn turn;
  WideMma::B q[kHeldSteps];
  Scores s;
  WideMma::B weights[kKeyBlocks];

  RTC_FN void hand_over(u32 stage) const {
    sync_warp();
    if (lane() == 0) smem.weighed[stage].arrive();
  }

  RTC_FN void take_queries() {
    const Turn first = turn, second = ++turn;
    ++turn;
    smem.loaded[first.stage].wait(first.parity);
    smem.loaded[second.stage].wait(second.parity);
    const Tile& tile = smem.tiles[warp < 2 ? first.stage : second.stage];
    const int row = warp % 2 * 16;
#pragma unroll
    for (int step = 0; step < kRopeSteps; ++step) {
      const WideMma::B rope = WideMma::load_b(tile, row, 32 * (kHeldSteps + step));
      stmatrix<false>(rope.r, smem.q_rope.in_block(16 * warp, 32 * step, lane() % 16, lane() / 16 * 16));
    }
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) q[step] = WideMma::load_b(tile, row, 32 * step);
    pin(q);
    fence_async_proxy();
    wait_at_named(kScorerBarrier, 4);
    hand_over(first.stage);
    hand_over(second.stage);
  }

  // Calls midway() when the tensor cores are nearly done with it.
  template <class Midway>
  RTC_FN void multiply(Midway midway) {
    using Product = Wgmma<kTileKeys>;
    const Descriptor q_rope(smem.q_rope);
    const Descriptor keys(smem.tiles[uniform(turn.stage)]);
    smem.loaded[turn.stage].wait(turn.parity);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kRopeSteps; ++step)
      Product::start<kDtype, false>(s[0].v, q_rope.along(step), keys.along(kHeldSteps + step), step > 0);
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) {
      if (step == kSignalStep) midway();
      Product::start<kDtype, false>(s[0].v, q[step].r, keys.along(step), kRopeSteps + step > 0);
    }
    wgmma_commit();
    if (kSignalStep == kHeldSteps) midway();
  }

  RTC_FN void weigh(QueryRows& rows, int key) {
    const u64 listed_keys = kSparse ? smem.notes[turn.stage].listed_keys() : 0;
    wgmma_wait<0>();
    pin(s);
    const Rescale<WideMma> rescale = rows.weigh(weights, s, key, listed_keys);
    if (lane() % 4 == 0)
      smem.rescales[turn.stage][warp][lane() / 4] =
          rescale.is_needed ? Factors{{rescale.factor[0], rescale.factor[1]}} : Factors{{1, 1}};
    if (!kLate) store_weights(turn.stage);
  }

  RTC_FN void store_weights(u32 stage) {
    wait_at_named(kScorerBarrier, 4);  // until no warp reads the rope part
    Tile& tile = smem.tiles[stage];
#pragma unroll
    for (int b = 0; b < kKeyBlocks; ++b)
      stmatrix<true>(weights[b].r, tile.at(16 * b + lane() % 8 + lane() / 16 * 8, kWeightsByte + 32 * warp + lane() / 8 % 2 * 16));
    if (kFence != 2) fence_async_proxy();
  }

  RTC_FN void attend(u32 number) {
    const Piece& piece = smem.pieces[number];
    QueryRows rows(p, smem.pieces.column, piece, 16 * warp);
    take_queries();
    const int end = uniform(piece.keys.end);
    int key = uniform(piece.keys.begin);
    multiply([] {});
#pragma unroll 1
    for (;;) {
      weigh(rows, key);
      if ((key += kTileKeys) >= end) break;
      const u32 previous = turn.stage;
      ++turn;
      if (kSignalStep < 0) hand_over(previous);
      multiply([&] { if (kLate) store_weights(previous); hand_over(previous); });
    }
    if (kLate) store_weights(turn.stage);
    const Factors factors = rows.finish(true);
    if (lane() % 4 == 0) smem.factors[number % 2][warp][lane() / 4] = factors;
    hand_over(turn.stage);
    ++turn;
  }

  RTC_FN void run() {
#pragma unroll 1
    for (u32 number = 0; uniform(smem.pieces[number].exists()); ++number) {
      if (warp == 0 && lane() == 0) smem.pieces.describe_next(p);
      sync_warp();
      attend(number);
    }
  }
};

struct Summer {
  static constexpr int kChannels = kValueDim / 2;

  const HopperMla& p;
  Shared& smem;
  int warp;  // among the Summers'
  Loader loader = {p, smem, warp};
  Turn turn;
  WideMma::C sums[kChannels / 16];

  RTC_FN void rescale() {
    const Factors factors = smem.rescales[turn.stage][warp % 4][lane() / 4];
    Rescale<WideMma>{warp_any(factors[0] != 1 || factors[1] != 1), {factors[0], factors[1]}}.apply(sums);
    pin(sums);
  }

  RTC_FN void add_values() {
    const Descriptor tile(smem.tiles[turn.stage]);
    const Descriptor weights = tile.from_byte(kWeightsByte), values = tile.from_byte(warp / 4 * 2 * kChannels);
    wgmma_fence();
#pragma unroll
    for (int b = 0; b < kKeyBlocks; ++b)
      Wgmma<kChannels>::start<kDtype, true, true>(sums[0].v, weights.across(b), values.across(b), true);
    wgmma_commit();
    loader.publish(turn.stage);
    wgmma_wait<0>();
    pin(sums);
    wait_at_named(kSummersBarrier, kSummerWarps);
  }

  RTC_FN void store(u32 number) {
    auto& scratch = reinterpret_cast<WideMma::Scratch*>(&smem.tiles[turn.stage])[warp];
    const Piece& piece = smem.pieces[number];
    store_rows(p.common, smem.pieces.column, piece, warp % 4 * 16, warp / 4 * kChannels, sums,
               smem.factors[number % 2][warp % 4][lane() / 4], scratch);
    fence_async_proxy();
    wait_at_named(kSummersBarrier, kSummerWarps);
  }

  // Passes over tiles with no values. The first kStages are none at all, and fill the ring.
  RTC_FN void skip(int count) {
#pragma unroll 1
    for (; count > 0; --count, ++turn) {
      if (count <= kQuerySteps) smem.weighed[turn.stage].wait(turn.parity);
      loader.publish(turn.stage);
      loader.refill(turn.stage);
    }
  }

  RTC_FN void run() {
    turn.parity = 1;
#pragma unroll 1
    for (u32 number = 0; smem.pieces[number].exists(); ++number) {
      skip(kQuerySteps + (number == 0 ? kStages : 0));
      for (WideMma::C& c : sums) c = {};
#pragma unroll 1
      for (int keys = max(smem.pieces[number].keys.size(), 1); keys > 0; keys -= kTileKeys, ++turn) {
        smem.weighed[turn.stage].wait(turn.parity);
        rescale();
        add_values();
        if (keys <= kTileKeys) store(number);
        loader.refill(turn.stage);
      }
    }
  }
};

RTC_KERNEL(mla_hopper, HopperMla, kWarps) {
  Shared& smem = *reinterpret_cast<Shared*>(shared_memory());
  const int warp = warp_in_block();
  if (thread_index() == kLanes) {
    smem.init();
    if (p.box_keys) prefetch_map(p.latent_map), prefetch_map(p.rope_map);
  }
  follow_previous_kernel();
  if (warp == 0) smem.pieces.open(p.common, kPiecesAhead);
  sync_block();

  if (warp < kSummerWarps) {
    shrink_registers<160>();
    Summer{p, smem, warp}.run();
  } else {
    grow_registers<184>();
    Scorer{p.common, smem, warp - kSummerWarps}.run();
  }
}

}  // namespace rtc
