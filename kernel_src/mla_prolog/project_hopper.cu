// The bf16 products of the MLA prolog (mla_prolog/gemm_tile.cuh), on wgmma and TMA. Blocks take the items in turn.
//
// Roles.   One warp of the first warpgroup loads. The kConsumers after it own kGroups times 64 tokens each.
// Memory.  A ring of steps: 64 values of the summed axis, of the tokens and of the weight. Going up, a head's w_uk
//          follows through the same ring, 64 channels a step, while its nope part waits in registers.
// Sync.    The `Ring` alone.
#include "mla_prolog/gemm_tile.cuh"
#include "tile/pipeline.cuh"
#include "tile/warpgroup.cuh"

namespace rtc {

constexpr int kGroups = kTileTokens / 64 / kConsumers;
constexpr int kWidth = kIsUp ? kHeadColumns : kTileColumns;
constexpr int kBoxBytes = 64 * 128;

using TokenTile = SharedTile<Dtype::bf16, kTileTokens, kStepDepth>;
using WeightTile = SharedTile<Dtype::bf16, kStepDepth, kTileColumns>;

struct Shared {
  TokenTile x[kStages];
  WeightTile w[kStages];
  WideMma::Scratch scratch[4 * kConsumers];
  Ring<kStages> ring;
};
static_assert(sizeof(Shared) <= kSharedBytes);

struct Producer {
  const HopperProjection& p;
  Shared& smem;
  u32 n = 0;

  RTC_FN void load_weights(const Item& item, int step, u32 use) const {
#pragma unroll
    for (int slab = 0; slab < WeightTile::kSlabs; ++slab)
      tma_load(smem.w[use % kStages].bytes + slab * kBoxBytes, p.weight_maps[item.weight], smem.ring.filling(use),
               item.first_column + 64 * slab, step * kStepDepth, 0, 0, p.common.token_tiles == 1);
  }

  // The first `begun` steps already have their weights under way.
  RTC_FN void load(const Item& item, int begun) {
#pragma unroll 1
    for (int step = item.steps.begin; step < item.steps.end; ++step, ++n) {
      smem.ring.wait_for_room(n);
      if (!is_elected()) continue;
      if (step >= begun) load_weights(item, step, n);
      tma_load(smem.x[n % kStages].bytes, p.x_map, smem.ring.filling(n), step * kStepDepth, item.first_token, 0, 0);
      smem.ring.filling(n).arrive_expecting(sizeof(TokenTile) + sizeof(WeightTile));
    }
#pragma unroll 1
    for (u32 channel = 0; kIsUp && channel < p.common.weights[1].width; channel += 64, ++n) {
      smem.ring.wait_for_room(n);
      if (!is_elected()) continue;
      for (int box = 0; box < kNopeDim / 64; ++box)
        tma_load(smem.w[n % kStages].bytes + box * kBoxBytes, p.weight_maps[1], smem.ring.filling(n), channel, 64 * box,
                 item.head, 0, p.common.token_tiles == 1);
      smem.ring.filling(n).arrive_expecting(kNopeDim * 128);
    }
  }

  // Going up, the weights are known to be written: the down projection waited for all kernels before it.
  RTC_FN void run() {
    const Item first(p.common, block_index());
    const int begun = kIsUp ? min(first.steps.end, kStages) : 0;
    if (is_elected())
      for (int step = 0; step < begun; ++step) load_weights(first, step, step);
    follow_previous_kernel();
#pragma unroll 1
    for (u32 item = block_index(); item < p.common.items; item += p.common.blocks)
      load(Item(p.common, item), item == block_index() ? begun : 0);
  }
};

struct Consumer {
  const Projection& p;
  Shared& smem;
  int warp;  // among the consumers'
  u32 n = 0;
  WideMma::C sums[kGroups][kWidth / 16];

  RTC_FN int first_token(int group) const { return (warp / 4 * kGroups + group) * 64; }
  RTC_FN int own_token(int group) const { return first_token(group) + warp % 4 * 16; }

  RTC_FN void multiply(Range steps) {
    for (auto& of_group : sums) {
      for (WideMma::C& c : of_group) c = {};
      pin(of_group);
    }
#pragma unroll 1
    for (int step = steps.begin; step < steps.end; ++step, ++n) {
      const u32 slot = uniform(n % kStages);
      smem.ring.wait_for_data(n);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < kStepDepth / 16; ++k)
#pragma unroll
        for (int g = 0; g < kGroups; ++g)
          Wgmma<kWidth>::start<Dtype::bf16, true>(sums[g][0].v, Descriptor(smem.x[slot], first_token(g)).along(k),
                                                  Descriptor(smem.w[slot]).across(k), true);
      wgmma_commit();
      wgmma_wait<1>();
      if (step > steps.begin) smem.ring.release(n - 1);
    }
    wgmma_wait<0>();
    for (auto& of_group : sums) pin(of_group);
    smem.ring.release(n - 1);
  }

  RTC_FN void store_down(const Item& item) const {
#pragma unroll
    for (int g = 0; g < kGroups; ++g)
#pragma unroll
      for (int v = 0; v < kWidth / 2; v += 2) {
        const int b = v / WideMma::kValues, i = v % WideMma::kValues;
        const u32 token = own_token(g) + WideMma::col(WideMma::lane_col(i));
        item.store_down(p, token, 16 * b + WideMma::row(i), sums[g][b].v[i], sums[g][b].v[i + 1]);
      }
  }

  template <int kBlocks>
  RTC_FN void round_sums(WideMma::B (&to)[kGroups][kBlocks], int first) const {
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) to[g][b] = WideMma::to_b<Dtype::bf16>(sums[g][first + b]);
      pin(to[g]);
    }
  }

  // Of 32 columns. Lanes first trade their pairs for four neighbouring ones.
  RTC_FN void store_rope(const Item& item, int group, int block, const WideMma::B& low, const WideMma::B& high) const {
    const u32 me = fresh_lane(), token = own_token(group) + me / 4, first = 8 * block + me % 4 * 4;
    PairRotation<4> rotations[2];
#pragma unroll
    for (int c = 0; c < 2; ++c) rotations[c].load(p, item, token + 8 * c, first);
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      Vector<u32, 4> pairs = {{low.r[c], low.r[2 + c], high.r[c], high.r[2 + c]}};
      WideMma::join_runs(pairs, smem.scratch[warp]);
      float x[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] = half_to_float<Dtype::bf16>(pairs[i / 2] >> i % 2 * 16);
      rotations[c].store(p, item, token + 8 * c, first, x);
    }
  }

  RTC_FN void absorb(const Item& item) {
    constexpr int kNopeBlocks = kNopeDim / 16;
    WideMma::B nope[kGroups][max(kNopeBlocks, 1)], rope[kGroups][max(kRopeDim / 16, 2)];
    round_sums(rope, kNopeBlocks);
#pragma unroll
    for (int g = 0; g < kGroups; ++g)
#pragma unroll
      for (int b = 0; b < kRopeDim / 16; b += 2) store_rope(item, g, b, rope[g][b], rope[g][b + 1]);
    round_sums(nope, 0);

#pragma unroll 1
    for (u32 channel = 0; channel < p.weights[1].width; channel += 64, ++n) {
      const Descriptor w_uk(smem.w[uniform(n % kStages)]);
      WideMma::C query[kGroups][4] = {};
      smem.ring.wait_for_data(n);
      wgmma_fence();
#pragma unroll
      for (int g = 0; g < kGroups; ++g)
#pragma unroll
        for (int k = 0; k < kNopeBlocks; ++k)
          Wgmma<64>::start<Dtype::bf16, true>(query[g][0].v, nope[g][k].r, w_uk.across(k), k > 0);
      wgmma_commit();
      wgmma_wait<0>();
      smem.ring.release(n);
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        pin(query[g]);
        item.query_rows(p, own_token(g)).store<Dtype::bf16, 64, 4>(query[g], channel, p.out.dtype, smem.scratch[warp]);
      }
    }
  }

  RTC_FN void run() {
    wait_for_previous_kernel();
#pragma unroll 1
    for (u32 number = block_index(); number < p.items; number += p.blocks) {
      const Item item(p, number);
      multiply(item.steps);
      if constexpr (kIsUp) absorb(item); else store_down(item);
    }
  }
};

RTC_KERNEL(project_hopper, HopperProjection, kWarps) {
  Shared& smem = *reinterpret_cast<Shared*>(shared_memory());
  if (thread_index() == 0) {
    smem.ring.init(4 * kConsumers);
    fence_async_proxy();
    prefetch_map(p.x_map), prefetch_map(p.weight_maps[0]), prefetch_map(p.weight_maps[1]);
  }
  sync_block();

  const int warp = warp_in_block();
  if (warp < 4) {
    if constexpr (kConsumers > 1) shrink_registers<40>();
    if (warp == 0) Producer{p, smem}.run();
  } else {
    if constexpr (kConsumers > 1) grow_registers<232>();
    Consumer{p.common, smem, warp - 4}.run();
  }
}

}  // namespace rtc
