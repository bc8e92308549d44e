// The products of the MLA prolog (prolog/item.cuh), on warp-level matrix instructions. 8-bit operands are widened
// to fp16 in registers, which is exact.
//
// Roles.   A block takes one item, and each warp 32 of its columns.
// Memory.  A ring of kStages steps (prolog/panel.cuh), which all threads load. Going up, a head's w_uk follows
//          through the same ring, while its nope part waits in a tile of its own.
// Sync.    One block barrier a step: it has landed, and the one before is free.
#include "prolog/item.cuh"
#include "prolog/panel.cuh"

namespace rtc {

using Main = Panel<kDtype>;
using Absorb = Panel<Dtype::bf16>;
constexpr int kRuns = kStepDepth / 32;
constexpr int kNopeSteps = kIsUp ? kNopeDim / 64 : 1;
static_assert(Main::kDepth == kStepDepth && kTileColumns == 32 * kWarps);

struct Shared {
  struct Stage {
    Main::Tokens x;
    union {
      Main::Weights w;
      Absorb::Weights w_uk;
    };
  } ring[kStages];
  SharedTile<Dtype::bf16, kIsUp ? kTileTokens : 16, 64 * kNopeSteps> nope;
  WideMma::Scratch scratch[kWarps];
};
static_assert(sizeof(Shared) <= kSharedBytes);

// The MX scales that a lane needs for one step: a byte for each run, of its tokens and of its columns.
struct Exponents {
  static constexpr int kRows = WideMma::kValues / WideMma::kLaneCols;
  u32 tokens[kGroups][WideMma::kLaneCols], columns[2][kRows];

  // Rows are only two bytes aligned, and the last step may have half its runs.
  static RTC_FN u32 load(const Tensor& from, u32 row, u32 rows, int step, u32 depth) {
    const char* first = at(from, min(row, rows - 1)) + kRuns * step;
    return read<u16>(first) | read<u16>(first + ((step + 1) * kStepDepth <= depth ? 2 : 0)) << 16;
  }

  RTC_FN Exponents(const Projection& p, const Item& item, int step, int warp) {
    const Operand& weight = p.weights[item.weight];
#pragma unroll
    for (int n = 0; n < kGroups * WideMma::kLaneCols; ++n) {
      const int g = n / WideMma::kLaneCols, c = n % WideMma::kLaneCols;
      tokens[g][c] = load(p.x.exponents, item.first_token + 16 * g + WideMma::col(c), p.tokens, step, p.depth);
    }
#pragma unroll
    for (int n = 0; n < 2 * WideMma::kValues; ++n) {
      const int b = n / WideMma::kValues, i = n % WideMma::kValues;
      const u32 column = item.first_column + 32 * warp + Main::column(b, i);
      if (WideMma::lane_col(i) == 0) columns[b][WideMma::lane_row(i)] = load(weight.exponents, column, weight.width, step, p.depth);
    }
  }

  static RTC_FN float scale(u32 bytes, int run) { return bit_cast<float>(max((bytes >> 8 * run & 0xff) << 23, 1u << 22)); }

  RTC_FN void add(Sums& sums, const Sums& of_run, int run) const {
#pragma unroll
    for (int n = 0; n < kGroups * 2 * WideMma::kValues; ++n) {
      const int g = n / 2 / WideMma::kValues, b = n / WideMma::kValues % 2, i = n % WideMma::kValues;
      const float both = scale(tokens[g][WideMma::lane_col(i)], run) * scale(columns[b][WideMma::lane_row(i)], run);
      sums[g][b].v[i] += of_run[g][b].v[i] * both;
    }
  }
};

struct Warp {
  const Projection& p;
  Shared& smem;
  Item item{p, block_index()};
  int warp = warp_in_block(), own_steps = item.steps.size();
  int n = 0;  // steps so far

  RTC_FN void load_tokens(int index) const {
    if (index >= own_steps) return;
    const u32 first = (item.steps.begin + index) * kStepDepth;
    BlockCopy<kTileTokens, 128> copy;
    copy.start(smem.ring[index % kStages].x, at(p.x.values, item.first_token, first), p.x.values.stride[0],
               p.tokens - item.first_token, (p.depth - first) * Main::kSize, [](u32 row) { return row; });
    copy.release();
  }

  template <class Of>
  RTC_FN void copy_weights(typename Of::Weights& to, const char* first, i64 stride, u32 rows, u32 columns) const {
    BlockCopy<Of::kDepth, kTileColumns * Of::kSize, kTileTokens == 16> copy;
    copy.start(to, first, stride, rows, columns * Of::kSize, Of::source_row);
    copy.release();
  }

  RTC_FN void load_weights(int index) const {
    Shared::Stage& stage = smem.ring[index % kStages];
    if (index < own_steps) {
      const Operand& weight = p.weights[item.weight];
      const u32 first = (item.steps.begin + index) * kStepDepth;
      copy_weights<Main>(stage.w, at(weight.values, first, item.first_column), weight.values.stride[0],
                         p.depth - first, weight.width - item.first_column);
    } else if (kIsUp) {
      const Operand& w_uk = p.weights[1];
      const u32 first = (index - own_steps) % kNopeSteps * 64, channel = (index - own_steps) / kNopeSteps * kTileColumns;
      if (channel < w_uk.width)
        copy_weights<Absorb>(stage.w_uk, at(w_uk.values, item.head, first, channel), w_uk.values.stride[1], 64,
                             w_uk.width - channel);
    }
  }

  // Going up, the weights are known to be written: the down projection waited for all kernels before it.
  RTC_FN void fill_ring() const {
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
    const auto load = [&](int index) { load_weights(index), load_tokens(index), commit_copies(); };
    if constexpr (kStages == 1) sync_block(), load(n);
    wait_for_copies<max(kStages - 2, 0)>();
    sync_block();
    if constexpr (kStages > 1) load(n + kStages - 1);
    return smem.ring[n++ % kStages];
  }

  RTC_FN void multiply(Sums& sums) {
#pragma unroll 1
    for (int step = item.steps.begin; step < item.steps.end; ++step) {
      if constexpr (kHasExponents) {
        const Exponents exponents(p, item, step, warp);
        const Shared::Stage& stage = next_step();
#pragma unroll 2
        for (int run = 0; run < kRuns; ++run) {
          Sums of_run = {};
          Main::add_run(of_run, stage.x, 32 * run, stage.w, run, warp);
          exponents.add(sums, of_run, run);
        }
      } else {
        const Shared::Stage& stage = next_step();
#pragma unroll
        for (int run = 0; run < kRuns; ++run) Main::add_run(sums, stage.x, 32 * Main::kSize * run, stage.w, run, warp);
      }
    }
  }

  // Calls visit(token, column, first, second) for this lane's pairs of sums, with their scales applied.
  template <class Visit>
  RTC_FN void for_each_pair(const Sums& sums, Visit visit) const {
    const Operand& weight = p.weights[item.weight];
#pragma unroll
    for (int g = 0; g < kGroups; ++g)
      Main::for_each_pair(sums[g], [&](int c, int in_warp, float x, float y) {
        const u32 token = 16 * g + WideMma::col(c), column = 32 * warp + in_warp;
        if constexpr (Main::kSize == 1 && !kHasExponents) {
          const float of_token = read<float>(at(p.x.scales, min(item.first_token + token, p.tokens - 1)));
          const u32 first = min(item.first_column + column, weight.width - 2);
          x *= of_token * read<float>(at(weight.scales, first));
          y *= of_token * read<float>(at(weight.scales, first + 1));
        }
        visit(token, column, x, y);
      });
  }

  RTC_FN void absorb() {
#pragma unroll 1
    for (u32 first = 0; first < p.weights[1].width; first += kTileColumns) {
      Sums query = {};
#pragma unroll 1
      for (int step = 0; step < kNopeSteps; ++step) {
        const Shared::Stage& stage = next_step();
#pragma unroll
        for (int run = 0; run < 2; ++run) Absorb::add_run(query, smem.nope, 128 * step + 64 * run, stage.w_uk, run, warp);
      }
      const u32 channel = first + 32 * warp;
      if (channel >= p.weights[1].width) continue;
#pragma unroll
      for (int g = 0; g < kGroups; ++g)
        item.query_rows(p, 16 * g).store<Dtype::bf16, 32, 2>(query[g], channel, p.out.dtype, smem.scratch[warp]);
    }
  }

  RTC_FN void run() {
    fill_ring();
    Sums sums = {};
    multiply(sums);
    for_each_pair(sums, [&](u32 token, u32 column, float x, float y) {
      if (!kIsUp) item.store_down(p, token, column, x, y);
      else if (32 * warp < kNopeDim) write(smem.nope.at(token, 2 * column), pack<Dtype::bf16>(x, y));
      else if (32 * warp < kHeadColumns) item.store_rope<1>(p, token, (column - kNopeDim) / 2, {x, y});
    });
    if constexpr (kIsUp) absorb();
  }
};

RTC_KERNEL(project, Projection, kWarps) { Warp{p, *reinterpret_cast<Shared*>(shared_memory())}.run(); }

}  // namespace rtc
