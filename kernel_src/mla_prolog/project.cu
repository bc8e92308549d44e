// The GEMMs of the MLA prolog (gemm_tile.cuh), on warp-level MMA instructions. 8-bit operands are widened to fp16 in
// registers, which is exact.
//
// Roles.   A block takes one work tile, and each warp a `WarpTile` of it.
// Memory.  kStages stages of one K step each (warp_gemm.cuh), which all threads load. In the up projection, a head's
//          w_uk follows through the same stages, while its nope part waits in a tile of its own.
// Sync.    One block barrier per step. It says that the step has landed, and that the previous one is free.
#include "mla_prolog/exponents.cuh"

namespace rtc {

using Main = WarpGemm<kDtype>;
using Absorb = WarpGemm<Dtype::bf16>;
constexpr int kNopeSteps = kIsUp ? kNopeDim / 64 : 1;
static_assert(Main::kDepth == kStepDepth && (kSplitKWarps == 1 || kMTiles == 1));

struct Shared {
  struct Stage {
    Main::Tokens x;
    union {
      Main::Weights w;
      Absorb::Weights w_uk;
    };
  } stages[kStages];
  SharedTile<Dtype::bf16, kIsUp ? kTileTokens : 16, 64 * kNopeSteps> nope;
  Exponents exponents[kStages];
  float split_k_sums[kColumnWarps][2 * WideMma::kValues][kSplitKWarps == 2 ? kLanes : 1];
  WideMma::Scratch scratch[kColumnWarps];
};
static_assert(sizeof(Shared) <= kSharedBytes);

struct Warp {
  const ProjectionParams& p;
  Shared& smem;
  GemmTile work{p, block_index()};
  WarpTile warp_tile;
  u32 own_steps = work.steps.size();
  u32 steps_done = 0;

  // Past the last token or column, copies repeat others. Past the end of K, the tokens are zeros.
  RTC_FN void load_tokens(u32 index) const {
    if (index >= own_steps) return;
    const BlockCopy<kTileTokens, 128> copy;
    const u32 byte = (work.steps.begin + index) * 128 + copy.byte;
    const bool wanted = byte < p.depth * Main::kSize;
    copy.start(smem.stages[index % kStages].x, wanted, [&](u32 pass_row) {
      return at(p.x.values, min(work.first_token + pass_row + copy.row, p.tokens - 1)) + (wanted ? byte : 0);
    });
    if constexpr (kHasExponents) smem.exponents[index % kStages].start_copy(p, work, work.steps.begin + index);
  }

  template <class Of>
  RTC_FN void copy_weights(typename Of::Weights& to, const char* first, i64 stride, u32 rows, u32 columns) const {
    const BlockCopy<Of::kDepth, kTileColumns * Of::kSize, kTileTokens == 16> copy;
    first += Of::source_row(copy.row) * stride + min(copy.byte, columns * Of::kSize - 16);
    copy.start(to, true, [&](u32 pass_row) {
      return pass_row < 64 || pass_row < rows ? first + Of::source_row(pass_row) * stride : first;
    });
  }

  RTC_FN void load_weights(u32 index) const {
    Shared::Stage& stage = smem.stages[index % kStages];
    if (index < own_steps) {
      const Operand& weight = p.weights[work.weight];
      const u32 first = (work.steps.begin + index) * kStepDepth;
      copy_weights<Main>(stage.w, at(weight.values, first, work.first_column), weight.values.stride[0],
                         p.depth - first, weight.width - work.first_column);
    } else if (kIsUp) {
      const Operand& w_uk = p.weights[1];
      const u32 step = index - own_steps, first = step % kNopeSteps * 64, channel = step / kNopeSteps * kTileColumns;
      if (channel < w_uk.width)
        copy_weights<Absorb>(stage.w_uk, at(w_uk.values, work.head, first, channel), w_uk.values.stride[1], 64,
                             w_uk.width - channel);
    }
  }

  // Before the PDL wait, prefetches into L2 the weights that fill the pipeline, and the small arrays that later steps
  // would wait for. Only a call of few tokens is short enough to gain.
  RTC_FN void prefetch_first_tiles() const {
    const Operand& weight = p.weights[work.weight];
    const u32 row = work.steps.begin * kStepDepth + thread_index(), column = work.first_column + thread_index();
    const bool is_early = thread_index() < min<u32>(kStages - 1, own_steps) * kStepDepth && row < p.depth;
    if (!kIsUp && is_early && work.first_column + kTileColumns <= weight.width)
      prefetch<kTileColumns * Main::kSize>(at(weight.values, row, work.first_column));
    if (Main::kSize == 1 && thread_index() < kTileColumns && column < weight.width)
      prefetch<4>(kHasExponents ? at(weight.exponents, column) + 4 * work.steps.begin : at(weight.scales, column));
    if (const u32 token = thread_index(); kIsUp && token < p.tokens)
      prefetch<4>(at(p.cos, token)), prefetch<4>(at(p.sin, token));
  }

  // The up projection may load its weights before the PDL wait: the down projection has waited for all earlier kernels.
  RTC_FN void fill_pipeline() const {
    if constexpr (kPdl && kMTiles == 1) prefetch_first_tiles();
    if (!kIsUp) pdl_wait_and_launch_dependents();
#pragma unroll 1
    for (int index = 0; index < kStages - 1; ++index) {
      load_weights(index);
      if (!kIsUp) load_tokens(index), commit_copies();
    }
    if (!kIsUp) return;
    pdl_wait_and_launch_dependents();
#pragma unroll 1
    for (int index = 0; index < kStages - 1; ++index) load_tokens(index), commit_copies();
  }

  RTC_FN const Shared::Stage& next_step() {
    const auto load = [&](u32 index) { load_weights(index), load_tokens(index), commit_copies(); };
    if constexpr (kStages == 1) sync_block(), load(steps_done);
    wait_for_copies<max(kStages - 2, 0)>();
    sync_block();
    if constexpr (kStages > 1) load(steps_done + kStages - 1);
    return smem.stages[steps_done++ % kStages];
  }

  // Leaves the totals with the warps of k_rank 0, and returns whether this warp is one of them.
  RTC_FN bool reduce_split_k(Accumulators& acc) const {
    if constexpr (kSplitKWarps == 2) {
      auto& parts = smem.split_k_sums[warp_tile.column_warp];
      int n = 0;
      if (warp_tile.k_rank == 1) update(acc[0], [&](float x, int, int) { return parts[n++][lane()] = x; });
      sync_block();
      n = 0;
      if (warp_tile.k_rank == 0) update(acc[0], [&](float x, int, int) { return x + parts[n++][lane()]; });
    }
    return warp_tile.k_rank == 0;
  }

  RTC_FN void multiply(Accumulators& acc) {
#pragma unroll 1
    for (int step = work.steps.begin; step < work.steps.end; ++step) {
      const Shared::Stage& stage = next_step();
      const Exponents& exponents = smem.exponents[(steps_done - 1) % kStages];
      const bool is_half = (step + 1) * kStepDepth > p.depth;
#pragma unroll
      for (int n = 0; n < kOwnGroups; ++n) {
        const int group = warp_tile.first_group + n;
        if (kHasExponents && is_half && group >= kStepGroups / 2) break;  // those exponents are junk
        Accumulators of_group = {};
        Main::gemm_group(kHasExponents ? of_group : acc, stage.x, 0, stage.w, group, warp_tile.first_column);
        if constexpr (kHasExponents) exponents.add(acc, of_group, group, warp_tile.first_column);
      }
    }
  }

  // Calls visit(number, token, column, first, second) for each of this lane's pairs of adjacent accumulators.
  template <class Visit>
  RTC_FN void for_each_pair(Accumulators& acc, Visit visit) const {
#pragma unroll
    for (int m = 0; m < kMTiles; ++m)
      Main::for_each_pair(acc[m], [&](int n, int c, int column, float& x, float& y) {
        visit(m * WideMma::kValues + n, 16 * m + WideMma::col(c), warp_tile.first_column + column, x, y);
      });
  }

  // The epilogue. All loads come before all stores, because the compiler must assume that they alias.
  RTC_FN void store(Accumulators& acc) const {
    const Operand& weight = p.weights[work.weight];
    if constexpr (Main::kSize == 1 && !kHasExponents)
      for_each_pair(acc, [&](int, u32 token, u32 column, float& x, float& y) {
        const float of_token = read<float>(at(p.x.scales, min(work.first_token + token, p.tokens - 1)));
        const u32 first = min(work.first_column + column, weight.width - 2);
        x *= of_token * read<float>(at(weight.scales, first));
        y *= of_token * read<float>(at(weight.scales, first + 1));
      });

    if (!kIsUp) {
      for_each_pair(acc, [&](int, u32 token, u32 column, float x, float y) {
        work.store_down(p, token, column, x, y);
      });
    } else if (warp_tile.first_column < kNopeDim) {
      for_each_pair(acc, [&](int, u32 token, u32 column, float x, float y) {
        write(smem.nope.at(token, 2 * column), pack<Dtype::bf16>(x, y));
      });
    } else if (warp_tile.first_column < kHeadColumns) {
      PairRotation<1> rotations[kMTiles * WideMma::kValues];
      for_each_pair(acc, [&](int n, u32 token, u32 column, float, float) {
        rotations[n].load(p, work, token, (column - kNopeDim) / 2);
      });
      for_each_pair(acc, [&](int n, u32 token, u32 column, float x, float y) {
        rotations[n].store(p, work, token, (column - kNopeDim) / 2, {x, y});
      });
    }
  }

  RTC_FN void absorb() {
#pragma unroll 1
    for (u32 first = 0; first < p.weights[1].width; first += kTileColumns) {
      Accumulators query = {};
#pragma unroll 1
      for (int step = 0; step < kNopeSteps; ++step) {
        const Shared::Stage& stage = next_step();
#pragma unroll
        for (int group = 0; group < 2 / kSplitKWarps; ++group)
          Absorb::gemm_group(query, smem.nope, 128 * step, stage.w_uk, warp_tile.k_rank + group,
                             warp_tile.first_column);
      }
      auto& scratch = smem.scratch[warp_tile.column_warp];
      const u32 channel = first + warp_tile.first_column;
      if (!reduce_split_k(query) || channel >= p.weights[1].width) continue;
#pragma unroll
      for (int m = 0; m < kMTiles; ++m)
        work.epilogue(p, 16 * m).store<Dtype::bf16, 2>(query[m], channel, 32, p.out.dtype, scratch);
    }
  }

  RTC_FN void run() {
    fill_pipeline();
    Accumulators acc = {};
    multiply(acc);
    if (reduce_split_k(acc)) store(acc);
    if constexpr (kIsUp) absorb();
  }
};

RTC_KERNEL(project, ProjectionParams, kWarps) { Warp{p, *reinterpret_cast<Shared*>(shared_memory())}.run(); }

}  // namespace rtc
