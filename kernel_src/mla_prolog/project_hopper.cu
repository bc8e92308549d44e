// The bf16 GEMMs of the MLA prolog (gemm_tile.cuh), on wgmma and TMA. The kernel is persistent, and its blocks take the
// work tiles round-robin.
//
// Roles.   One warp of the first warpgroup is the producer. The kConsumers warpgroups after it own kMTiles times 64
//          tokens each.
// Memory.  kStages stages of one K step each: 64 values of the tokens and of the weight. In the up projection, a head's
//          w_uk follows through the same stages, 64 channels per step, while its nope part waits in registers.
// Sync.    One `Pipeline`.
#include "mla_prolog/gemm_tile.cuh"
#include "tile/pipeline.cuh"
#include "tile/warpgroup.cuh"

namespace rtc {

constexpr int kMTiles = kTileTokens / 64 / kConsumers;
constexpr int kWidth = kIsUp ? kHeadColumns : kTileColumns;
constexpr int kBoxBytes = 64 * 128;

using TokenTile = SharedTile<Dtype::bf16, kTileTokens, kStepDepth>;
using WeightTile = SharedTile<Dtype::bf16, kStepDepth, kTileColumns>;

struct Shared {
  TokenTile x[kStages];
  WeightTile w[kStages];
  WideMma::Scratch scratch[4 * kConsumers];
  Pipeline<kStages> pipeline;
};
static_assert(sizeof(Shared) <= kSharedBytes);

struct Producer {
  const HopperProjectionParams& p;
  Shared& smem;
  u32 n = 0;

  RTC_FN void load_weights(const GemmTile& work, int step, u32 use) const {
#pragma unroll
    for (int slab = 0; slab < WeightTile::kSlabs; ++slab)
      tma_load(smem.w[use % kStages].bytes + slab * kBoxBytes, p.weight_maps[work.weight],
               smem.pipeline.full_barrier(use), work.first_column + 64 * slab, step * kStepDepth, 0, 0,
               p.common.token_tiles == 1);
  }

  // The weights of the first `prefetched` steps are already in flight.
  RTC_FN void load(const GemmTile& work, int prefetched) {
#pragma unroll 1
    for (int step = work.steps.begin; step < work.steps.end; ++step, ++n) {
      smem.pipeline.producer_acquire(n);
      if (!elect_one()) continue;
      if (step >= prefetched) load_weights(work, step, n);
      tma_load(smem.x[n % kStages].bytes, p.x_map, smem.pipeline.full_barrier(n), step * kStepDepth, work.first_token,
               0, 0);
      smem.pipeline.full_barrier(n).arrive_expect_tx(sizeof(TokenTile) + sizeof(WeightTile));
    }
#pragma unroll 1
    for (u32 channel = 0; kIsUp && channel < p.common.weights[1].width; channel += 64, ++n) {
      smem.pipeline.producer_acquire(n);
      if (!elect_one()) continue;
      for (int box = 0; box < kNopeDim / 64; ++box)
        tma_load(smem.w[n % kStages].bytes + box * kBoxBytes, p.weight_maps[1], smem.pipeline.full_barrier(n), channel,
                 64 * box, work.head, 0, p.common.token_tiles == 1);
      smem.pipeline.full_barrier(n).arrive_expect_tx(kNopeDim * 128);
    }
  }

  // The up projection may load its weights before the PDL wait: the down projection has waited for all earlier kernels.
  RTC_FN void run() {
    const GemmTile first(p.common, block_index());
    const int prefetched = kIsUp ? min(first.steps.end, kStages) : 0;
    if (elect_one())
      for (int step = 0; step < prefetched; ++step) load_weights(first, step, step);
    pdl_wait_and_launch_dependents();
#pragma unroll 1
    for (u32 work_id = block_index(); work_id < p.common.work_tiles; work_id += p.common.blocks)
      load(GemmTile(p.common, work_id), work_id == block_index() ? prefetched : 0);
  }
};

struct Consumer {
  const ProjectionParams& p;
  Shared& smem;
  int warp;  // index among the consumer warps
  u32 n = 0;
  WideMma::C acc[kMTiles][kWidth / 16];

  RTC_FN int first_token(int m_tile) const { return (warp / 4 * kMTiles + m_tile) * 64; }
  RTC_FN int own_token(int m_tile) const { return first_token(m_tile) + warp % 4 * 16; }

  RTC_FN void multiply(Range steps) {
    for (auto& of_tile : acc) {
      for (WideMma::C& c : of_tile) c = {};
      fence_operand(of_tile);
    }
#pragma unroll 1
    for (int step = steps.begin; step < steps.end; ++step, ++n) {
      const u32 stage = uniform(n % kStages);
      smem.pipeline.consumer_wait(n);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < kStepDepth / 16; ++k)
#pragma unroll
        for (int m = 0; m < kMTiles; ++m)
          Wgmma<kWidth>::start<Dtype::bf16, true>(acc[m][0].v, Descriptor(smem.x[stage], first_token(m)).k_major(k),
                                                  Descriptor(smem.w[stage]).mn_major(k), true);
      wgmma_commit();
      wgmma_wait<1>();
      if (step > steps.begin) smem.pipeline.consumer_release(n - 1);
    }
    wgmma_wait<0>();
    for (auto& of_tile : acc) fence_operand(of_tile);
    smem.pipeline.consumer_release(n - 1);
  }

  RTC_FN void store_down(const GemmTile& work) const {
#pragma unroll
    for (int m = 0; m < kMTiles; ++m)
#pragma unroll
      for (int v = 0; v < kWidth / 2; v += 2) {
        const int b = v / WideMma::kValues, i = v % WideMma::kValues;
        const u32 token = own_token(m) + WideMma::col(WideMma::lane_col(i));
        work.store_down(p, token, 16 * b + WideMma::row(i), acc[m][b].v[i], acc[m][b].v[i + 1]);
      }
  }

  template <int kBlocks>
  RTC_FN void round_acc(WideMma::B (&to)[kMTiles][kBlocks], int first) const {
#pragma unroll
    for (int m = 0; m < kMTiles; ++m) {
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) to[m][b] = WideMma::to_b<Dtype::bf16>(acc[m][first + b]);
      fence_operand(to[m]);
    }
  }

  // Stores 32 columns of the rope part. The lanes first exchange their pairs, so that each has four adjacent ones.
  RTC_FN void store_rope(const GemmTile& work, int m_tile, int block, const WideMma::B& low,
                         const WideMma::B& high) const {
    const u32 lane_id = unhoisted_lane(), token = own_token(m_tile) + lane_id / 4, first = 8 * block + lane_id % 4 * 4;
    PairRotation<4> rotations[2];
#pragma unroll
    for (int c = 0; c < 2; ++c) rotations[c].load(p, work, token + 8 * c, first);
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      Vector<u32, 4> pairs = {{low.r[c], low.r[2 + c], high.r[c], high.r[2 + c]}};
      WideMma::exchange_for_store(pairs, smem.scratch[warp]);
      float x[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] = half_to_float<Dtype::bf16>(pairs[i / 2] >> i % 2 * 16);
      rotations[c].store(p, work, token + 8 * c, first, x);
    }
  }

  RTC_FN void absorb(const GemmTile& work) {
    constexpr int kNopeBlocks = kNopeDim / 16;
    WideMma::B nope[kMTiles][max(kNopeBlocks, 1)], rope[kMTiles][max(kRopeDim / 16, 2)];
    round_acc(rope, kNopeBlocks);
#pragma unroll
    for (int m = 0; m < kMTiles; ++m)
#pragma unroll
      for (int b = 0; b < kRopeDim / 16; b += 2) store_rope(work, m, b, rope[m][b], rope[m][b + 1]);
    round_acc(nope, 0);

#pragma unroll 1
    for (u32 channel = 0; channel < p.weights[1].width; channel += 64, ++n) {
      const Descriptor w_uk(smem.w[uniform(n % kStages)]);
      WideMma::C query[kMTiles][4] = {};
      smem.pipeline.consumer_wait(n);
      wgmma_fence();
#pragma unroll
      for (int m = 0; m < kMTiles; ++m)
#pragma unroll
        for (int k = 0; k < kNopeBlocks; ++k)
          Wgmma<64>::start<Dtype::bf16, true>(query[m][0].v, nope[m][k].r, w_uk.mn_major(k), k > 0);
      wgmma_commit();
      wgmma_wait<0>();
      smem.pipeline.consumer_release(n);
#pragma unroll
      for (int m = 0; m < kMTiles; ++m) {
        fence_operand(query[m]);
        work.epilogue(p, own_token(m)).store<Dtype::bf16, 4>(query[m], channel, 64, p.out.dtype, smem.scratch[warp]);
      }
    }
  }

  RTC_FN void run() {
    pdl_wait();
#pragma unroll 1
    for (u32 work_id = block_index(); work_id < p.work_tiles; work_id += p.blocks) {
      const GemmTile work(p, work_id);
      multiply(work.steps);
      if constexpr (kIsUp) absorb(work); else store_down(work);
    }
  }
};

RTC_KERNEL(project_hopper, HopperProjectionParams, kWarps) {
  Shared& smem = *reinterpret_cast<Shared*>(shared_memory());
  if (thread_index() == 0) {
    smem.pipeline.init(4 * kConsumers);
    fence_async_proxy();
    prefetch_tensor_map(p.x_map), prefetch_tensor_map(p.weight_maps[0]), prefetch_tensor_map(p.weight_maps[1]);
  }
  sync_block();

  const int warp = warp_in_block();
  if (warp < 4) {
    if constexpr (kConsumers > 1) warpgroup_reg_dealloc<40>();
    if (warp == 0) Producer{p, smem}.run();
  } else {
    if constexpr (kConsumers > 1) warpgroup_reg_alloc<232>();
    Consumer{p.common, smem, warp - 4}.run();
  }
}

}  // namespace rtc
