// The products of the MLA prolog (mla_prolog/gemm_tile.cuh), on warp-level matrix instructions. 8-bit operands are widened
// to fp16 in registers, which is exact.
//
// Roles.   A block takes one item, and each warp a `Share` of its columns and runs.
// Memory.  A ring of kStages steps (mla_prolog/warp_gemm.cuh), which all threads load. Going up, a head's w_uk follows
//          through the same ring, while its nope part waits in a tile of its own.
// Sync.    One block barrier a step: it has landed, and the one before is free.
#include "mla_prolog/exponents.cuh"

namespace rtc {

using Main = Panel<kDtype>;
using Absorb = Panel<Dtype::bf16>;
constexpr int kNopeSteps = kIsUp ? kNopeDim / 64 : 1;
static_assert(Main::kDepth == kStepDepth && (kTeams == 1 || kGroups == 1));

struct Shared {
  struct Stage {
    Main::Tokens x;
    union {
      Main::Weights w;
      Absorb::Weights w_uk;
    };
  } ring[kStages];
  SharedTile<Dtype::bf16, kIsUp ? kTileTokens : 16, 64 * kNopeSteps> nope;
  Exponents exponents[kStages];
  float second_team[kColumnWarps][2 * WideMma::kValues][kTeams == 2 ? kLanes : 1];
  WideMma::Scratch scratch[kColumnWarps];
};
static_assert(sizeof(Shared) <= kSharedBytes);

struct Warp {
  const Projection& p;
  Shared& smem;
  Item item{p, block_index()};
  Share share;
  u32 own_steps = item.steps.size();
  u32 steps_done = 0;

  // Past the last token or column, copies repeat others. Past the summed axis, the tokens are zeros.
  RTC_FN void load_tokens(u32 index) const {
    if (index >= own_steps) return;
    const BlockCopy<kTileTokens, 128> copy;
    const u32 byte = (item.steps.begin + index) * 128 + copy.byte;
    const bool wanted = byte < p.depth * Main::kSize;
    copy.start(smem.ring[index % kStages].x, wanted, [&](u32 pass_row) {
      return at(p.x.values, min(item.first_token + pass_row + copy.row, p.tokens - 1)) + (wanted ? byte : 0);
    });
    if constexpr (kHasExponents) smem.exponents[index % kStages].start_copy(p, item, item.steps.begin + index);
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
    Shared::Stage& stage = smem.ring[index % kStages];
    if (index < own_steps) {
      const Operand& weight = p.weights[item.weight];
      const u32 first = (item.steps.begin + index) * kStepDepth;
      copy_weights<Main>(stage.w, at(weight.values, first, item.first_column), weight.values.stride[0],
                         p.depth - first, weight.width - item.first_column);
    } else if (kIsUp) {
      const Operand& w_uk = p.weights[1];
      const u32 step = index - own_steps, first = step % kNopeSteps * 64, channel = step / kNopeSteps * kTileColumns;
      if (channel < w_uk.width)
        copy_weights<Absorb>(stage.w_uk, at(w_uk.values, item.head, first, channel), w_uk.values.stride[1], 64,
                             w_uk.width - channel);
    }
  }

  // Before the wait, asks L2 for the weights that fill the ring, and for the small arrays that later steps would wait
  // for. Only a call of few tokens is short enough to gain.
  RTC_FN void prefetch_start() const {
    const Operand& weight = p.weights[item.weight];
    const u32 row = item.steps.begin * kStepDepth + thread_index(), column = item.first_column + thread_index();
    const bool is_early = thread_index() < min<u32>(kStages - 1, own_steps) * kStepDepth && row < p.depth;
    if (!kIsUp && is_early && item.first_column + kTileColumns <= weight.width)
      prefetch<kTileColumns * Main::kSize>(at(weight.values, row, item.first_column));
    if (Main::kSize == 1 && thread_index() < kTileColumns && column < weight.width)
      prefetch<4>(kHasExponents ? at(weight.exponents, column) + 4 * item.steps.begin : at(weight.scales, column));
    if (const u32 token = thread_index(); kIsUp && token < p.tokens)
      prefetch<4>(at(p.cos, token)), prefetch<4>(at(p.sin, token));
  }

  // Going up, the weights are known to be written: the down projection waited for all kernels before it.
  RTC_FN void fill_ring() const {
    if constexpr (kDependentLaunch && kGroups == 1) prefetch_start();
    if (!kIsUp) follow_previous_kernel();
#pragma unroll 1
    for (int index = 0; index < kStages - 1; ++index) {
      load_weights(index);
      if (!kIsUp) load_tokens(index), commit_copies();
    }
    if (!kIsUp) return;
    follow_previous_kernel();
#pragma unroll 1
    for (int index = 0; index < kStages - 1; ++index) load_tokens(index), commit_copies();
  }

  RTC_FN const Shared::Stage& next_step() {
    const auto load = [&](u32 index) { load_weights(index), load_tokens(index), commit_copies(); };
    if constexpr (kStages == 1) sync_block(), load(steps_done);
    wait_for_copies<max(kStages - 2, 0)>();
    sync_block();
    if constexpr (kStages > 1) load(steps_done + kStages - 1);
    return smem.ring[steps_done++ % kStages];
  }

  // Leaves the totals with the first team, and returns whether this warp is of it.
  RTC_FN bool join_teams(Sums& sums) const {
    if constexpr (kTeams == 2) {
      auto& parts = smem.second_team[share.column_warp];
      int n = 0;
      if (share.team == 1) update(sums[0], [&](float x, int, int) { return parts[n++][lane()] = x; });
      sync_block();
      n = 0;
      if (share.team == 0) update(sums[0], [&](float x, int, int) { return x + parts[n++][lane()]; });
    }
    return share.team == 0;
  }

  RTC_FN void multiply(Sums& sums) {
#pragma unroll 1
    for (int step = item.steps.begin; step < item.steps.end; ++step) {
      const Shared::Stage& stage = next_step();
      const Exponents& exponents = smem.exponents[(steps_done - 1) % kStages];
      const bool is_half = (step + 1) * kStepDepth > p.depth;
#pragma unroll
      for (int n = 0; n < kOwnRuns; ++n) {
        const int run = share.first_run + n;
        if (kHasExponents && is_half && run >= kRuns / 2) break;  // whose exponents are junk
        Sums of_run = {};
        Main::add_run(kHasExponents ? of_run : sums, stage.x, 0, stage.w, run, share.first_column);
        if constexpr (kHasExponents) exponents.add(sums, of_run, run, share.first_column);
      }
    }
  }

  // Calls visit(number, token, column, first, second) for each of this lane's pairs of neighbouring sums.
  template <class Visit>
  RTC_FN void for_each_pair(Sums& sums, Visit visit) const {
#pragma unroll
    for (int g = 0; g < kGroups; ++g)
      Main::for_each_pair(sums[g], [&](int n, int c, int column, float& x, float& y) {
        visit(g * WideMma::kValues + n, 16 * g + WideMma::col(c), share.first_column + column, x, y);
      });
  }

  // Loads come before all stores, which the compiler must assume to change them.
  RTC_FN void store(Sums& sums) const {
    const Operand& weight = p.weights[item.weight];
    if constexpr (Main::kSize == 1 && !kHasExponents)
      for_each_pair(sums, [&](int, u32 token, u32 column, float& x, float& y) {
        const float of_token = read<float>(at(p.x.scales, min(item.first_token + token, p.tokens - 1)));
        const u32 first = min(item.first_column + column, weight.width - 2);
        x *= of_token * read<float>(at(weight.scales, first));
        y *= of_token * read<float>(at(weight.scales, first + 1));
      });

    if (!kIsUp) {
      for_each_pair(sums, [&](int, u32 token, u32 column, float x, float y) {
        item.store_down(p, token, column, x, y);
      });
    } else if (share.first_column < kNopeDim) {
      for_each_pair(sums, [&](int, u32 token, u32 column, float x, float y) {
        write(smem.nope.at(token, 2 * column), pack<Dtype::bf16>(x, y));
      });
    } else if (share.first_column < kHeadColumns) {
      PairRotation<1> rotations[kGroups * WideMma::kValues];
      for_each_pair(sums, [&](int n, u32 token, u32 column, float, float) {
        rotations[n].load(p, item, token, (column - kNopeDim) / 2);
      });
      for_each_pair(sums, [&](int n, u32 token, u32 column, float x, float y) {
        rotations[n].store(p, item, token, (column - kNopeDim) / 2, {x, y});
      });
    }
  }

  RTC_FN void absorb() {
#pragma unroll 1
    for (u32 first = 0; first < p.weights[1].width; first += kTileColumns) {
      Sums query = {};
#pragma unroll 1
      for (int step = 0; step < kNopeSteps; ++step) {
        const Shared::Stage& stage = next_step();
#pragma unroll
        for (int run = 0; run < 2 / kTeams; ++run)
          Absorb::add_run(query, smem.nope, 128 * step, stage.w_uk, share.team + run, share.first_column);
      }
      auto& scratch = smem.scratch[share.column_warp];
      const u32 channel = first + share.first_column;
      if (!join_teams(query) || channel >= p.weights[1].width) continue;
#pragma unroll
      for (int g = 0; g < kGroups; ++g)
        item.query_rows(p, 16 * g).store<Dtype::bf16, 32, 2>(query[g], channel, p.out.dtype, scratch);
    }
  }

  RTC_FN void run() {
    fill_ring();
    Sums sums = {};
    multiply(sums);
    if (join_teams(sums)) store(sums);
    if constexpr (kIsUp) absorb();
  }
};

RTC_KERNEL(project, Projection, kWarps) { Warp{p, *reinterpret_cast<Shared*>(shared_memory())}.run(); }

}  // namespace rtc
