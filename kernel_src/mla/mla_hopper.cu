// MLA, dense or sparse, on wgmma and TMA. A block has one column of 64 query rows and one share (mla/splits.cuh).
//
// Roles.   The sums of 64 rows fill half of a processor's registers, and the queries a quarter. So two warpgroups
//          of `Summer`s hold 256 channels of the sums each, and load the tiles. A third, the `Scorer`, holds the
//          latent part of the queries, and turns each tile into weights.
// Memory.  With the queries in registers, nearly all of it is a ring of kStages tiles (mla/tile_iterator.cuh). A tile's
//          weights take the place of its rope part, which no value needs.
// Overlap. The tensor cores take Q K^T of one tile, and then P V of the one before while the Scorer weighs.
//          To keep that order, a tile is handed over only when the next Q K^T is nearly done.
// Sync.    A tile is `loaded`, then `weighed`, and free once the Summers have met during the next one.
// Budget.  wgmma can use no register below the 24th, so 128 sums take 160 registers, and the Scorer has the other
//          184. That leaves none for a warpgroup that only loads. The calls of uniform() keep the state of the
//          loops in uniform registers; without them the Summers spill.
//
// A task that lies in one share is stored here; merge_pieces.cu finishes the others.
#include "mla/mla_hopper_loader.cuh"

namespace rtc {

struct Scorer {
  using Rows = QueryRows<kDtype, kKeyBlocks>;
  static constexpr int kHeldSteps = kValueDim / 16, kRopeSteps = (kKeyWidth + 15) / 16 - kHeldSteps;
  static constexpr int kNearlyDoneStep = kHeldSteps - 10;

  const Mla& p;
  Shared& smem;
  int warp;  // among the Scorer's
  u32 me = kept_thread_index() % kLanes;
  Turn turn;
  WideMma::B q[kHeldSteps];
  WideMma::C s[kKeyBlocks];

  // The fence is here, under the next Q K^T, because straight after the stores it would wait for them.
  RTC_FN void hand_over(u32 stage) const {
    fence_async_proxy();
    sync_warp();
    if (me == 0) smem.weighed[stage].arrive();
  }

  RTC_FN void take_queries() {
    const Turn first = turn, second = ++turn;
    ++turn;
    smem.loaded[first.stage].wait(first.parity);
    smem.loaded[second.stage].wait(second.parity);
    const Tile& tile = smem.tiles[warp < 2 ? first.stage : second.stage];
    const u32 fresh = fresh_lane(), lane_row = fresh % 16, lane_byte = fresh / 16 * 16;
    const auto load = [&](u32 (&r)[4], int step) {
      ldmatrix<false>(r, tile.in_block(warp % 2 * 16, 32 * step, lane_row, lane_byte));
    };
#pragma unroll
    for (int step = 0; step < kRopeSteps; ++step) {
      u32 rope[4];
      load(rope, kHeldSteps + step);
      stmatrix<false>(rope, smem.q_rope.in_block(16 * warp, 32 * step, lane_row, lane_byte));
    }
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) load(q[step].r, step);
    pin(q);
    fence_async_proxy();
    wait_at_named(kScorerBarrier, 4);
    hand_over(first.stage);
    hand_over(second.stage);
  }

  // Starts Q K^T as two batches, the rope part first.
  template <class NearlyDone>
  RTC_FN void multiply(NearlyDone nearly_done) {
    using Product = Wgmma<kTileKeys>;
    const Descriptor q_rope(smem.q_rope);
    const Descriptor keys(smem.tiles[uniform(turn.stage)]);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kRopeSteps; ++step)
      Product::start<kDtype, false>(s[0].v, q_rope.along(step), keys.along(kHeldSteps + step), step > 0);
    wgmma_commit();
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) {
      if (step == kNearlyDoneStep) nearly_done();
      Product::start<kDtype, false>(s[0].v, q[step].r, keys.along(step), kRopeSteps + step > 0);
    }
    wgmma_commit();
  }

  RTC_FN void weigh(Rows& rows, int key) {
    const u32 unlisted = smem.notes[turn.stage].unlisted(me);
    wgmma_wait<1>();
    wait_at_named(kScorerBarrier, 4);  // until no warp reads the rope part
    wgmma_wait<0>();
    pin(s);
    WideMma::B weights[kKeyBlocks];
    const auto rescale = rows.weigh(s, key, unlisted, [&](int b, const WideMma::B& block) { weights[b] = block; });
    smem.rescales[turn.stage][8 * warp + me / 4] =
        rescale.is_needed ? Factors{{rescale.factor[0], rescale.factor[1]}} : Factors{{1, 1}};
    const u32 lane_key = me % 8 + me / 16 * 8, lane_byte = 32 * warp + me / 8 % 2 * 16;
#pragma unroll
    for (int b = 0; b < kKeyBlocks; ++b)
      stmatrix<true>(weights[b].r, smem.tiles[turn.stage].in_block(16 * b, kWeightsByte, lane_key, lane_byte));
  }

  RTC_FN void attend(u32 number) {
    const Piece& piece = smem.pieces[number];
    Rows rows(p, smem.pieces.column, piece, 16 * warp);
    take_queries();
    const int end = uniform(piece.keys.end);
    int key = uniform(piece.keys.begin);
    smem.loaded[turn.stage].wait(turn.parity);
    multiply([] {});
#pragma unroll 1
    for (;;) {
      Turn next = turn;
      ++next;
      if (key + kTileKeys < end) smem.loaded[next.stage].wait(next.parity);
      weigh(rows, key);
      if ((key += kTileKeys) >= end) break;
      const u32 previous = turn.stage;
      turn = next;
      multiply([&] { hand_over(previous); });
    }
    smem.factors[number % 2][8 * warp + me / 4] = rows.finish(true);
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
  Turn turn = {1, 1};  // kStages - 1 before the first
  WideMma::C sums[kChannels / 16];

  RTC_FN void rescale() {
    const Factors factors = smem.rescales[turn.stage][loader.stream.thread % 128 / 4];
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
    loader.step(turn.stage);
    wgmma_wait<0>();
    pin(sums);
  }

  RTC_FN void store(u32 number) {
    auto& scratch = reinterpret_cast<WideMma::Scratch*>(&smem.tiles[stage_before(turn.stage)])[warp];
    const Piece& piece = smem.pieces[number];
    wait_at_named(kSummersBarrier, kSummerWarps);
    const Destination to(p.common, piece);
    if (warp % 4 * 16 < piece.rows)
      to.rows(smem.pieces.column, warp % 4 * 16, smem.factors[number % 2][thread_index() % 128 / 4])
          .store<kDtype, kValueDim, kChannels / 16, 1>(sums, warp / 4 * kChannels, to.out.dtype, scratch);
    fence_async_proxy();
  }

  // Passes over the tiles of queries, and before them over any that are none at all, which fills the ring.
  RTC_FN void skip(int count) {
#pragma unroll 1
    for (; count > 0; --count, ++turn) {
      if (count <= kQuerySteps) smem.weighed[turn.stage].wait(turn.parity);
      loader.step(turn.stage);
    }
  }

  RTC_FN void run() {
#pragma unroll 1
    for (u32 number = 0; uniform(smem.pieces[number].exists()); ++number) {
      pin(loader.stream.thread);  // what is made from it then needs no registers during the store
      skip(kQuerySteps + (number == 0 ? kStages - 1 : 0));
      for (WideMma::C& c : sums) c = {};
#pragma unroll 1
      for (int keys = uniform(max(smem.pieces[number].keys.size(), 1)); keys > 0; keys -= kTileKeys, ++turn) {
        smem.weighed[turn.stage].wait(turn.parity);
        rescale();
        add_values();
      }
      store(number);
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
  open_pieces(p.common, smem.pieces);

  if (warp < kSummerWarps) {
    shrink_registers<160>();
    Summer{p, smem, warp}.run();
  } else {
    grow_registers<184>();
    Scorer{p.common, smem, warp - kSummerWarps}.run();
  }
}

}  // namespace rtc
