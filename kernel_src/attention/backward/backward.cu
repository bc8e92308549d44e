// The backward pass of attention, on warp-level MMA instructions.
//
// Roles.   A block takes one key tile (key_tile.cuh). Each warp owns 16 of its keys, and sums their dK and dV in
//          registers. If those are too wide, kChannelWarps warps have the same keys and divide the channels.
//          They then divide the tokens of S and dP too (kSharesScores), and exchange P and dS through shared memory.
// A step.  S = Q K^T and dP = dO V^T give P and dS, and then dV += P^T dO and dK += dS^T Q. For dQ = dS K, the warps
//          exchange dS through shared memory, divide the result, and add it to global memory with atomics.
// Memory.  One tile each of K and V, and kStages of Q, dO and dS. A stage of Q and dO is filled again during dS K.
//          Where even one stage is too much, V is read from global memory (kValuesInShared).
// Sync.    A block barrier before dS K says that dS is complete, and that the step's Q and dO are free. With two
//          stages, the next ones have landed by then too. With one, that takes a second barrier. So does kSharesScores.
#include "attention/backward/dq_order.cuh"
#include "attention/backward/warp_tiles.cuh"
#include "tile/stages.cuh"

namespace rtc {

constexpr int kChannelWarps = kWarps / kKeyWarps;
constexpr int kOwnHeadBlocks = (kHeadBlocks - 1) / kChannelWarps + 1;
constexpr int kOwnValueBlocks = (kValueBlocks - 1) / kChannelWarps + 1;
constexpr bool kSharesScores = kScoreQueries < kTileQueries;

using DsTile = SharedTile<kDtype, kTileKeys, kTileQueries, 2 * kTileQueries>;

struct Tiles {
  KeysAndValues keys;
  Queries queries[kStages];
};

struct Shared {
  union {
    Tiles tiles;
    WideMma::Scratch scratch[kWarps];
  };
  DsTile d_scores[kStages];
  Stages<DsTile, kSharesScores> probs;
  Step steps[kStages];
  KeyTile tile;
};
static_assert(sizeof(Shared) <= kSharedBytes);

RTC_FN void store_operands(DsTile& to, ScoreCorner first, const OperandTile& operands) {
#pragma unroll
  for (int b = 0; b < kScoreBlocks; ++b)
#pragma unroll
    for (int i = 0; i < WideMma::kValues; i += 2) {
      const int key = WideMma::col(WideMma::lane_col(i));
      write(to.in_block(first.row, 2 * first.token + 32 * b, key, 2 * WideMma::row(i)), operands[b].r[i / 2]);
    }
}

// One warp's dK and dV.
struct KeyGradients {
  int first_row = warp_in_block() / kChannelWarps * 16, channel_warp = warp_in_block() % kChannelWarps;
  WideMma::C dk[kOwnHeadBlocks] = {}, dv[kOwnValueBlocks] = {};

  // sums += queries^T X, where X is P or dS. It is read from shared memory, unless the warp's own operands are all of
  // it.
  template <int kBlocks, class QueryTile>
  RTC_FN void add_terms(WideMma::C (&sums)[kBlocks], const QueryTile& queries, const DsTile& shared,
                        const OperandTile& own) const {
    constexpr bool kFits = kBlocks * kChannelWarps <= 4 * QueryTile::kSlabs;
#pragma unroll
    for (int b = 0; b < kQueryBlocks; ++b) {
      const WideMma::B x = kSharesScores ? WideMma::load_b(shared, first_row, 32 * b) : own[b];
#pragma unroll
      for (int f = 0; f < kBlocks; ++f) {
        const int block = channel_warp * kBlocks + f, byte = 32 * (kFits ? block : min(block, QueryTile::kSteps - 1));
        WideMma::accumulate<kDtype>(sums[f], WideMma::load_transposed(queries, 16 * b, byte), x);
      }
    }
    finish_products(sums);
  }

  // Adds a step's terms, and leaves its dS in shared memory.
  RTC_FN void add_step(const BackwardParams& p, Shared& smem, u32 stage) {
    const Queries& queries = smem.tiles.queries[stage];
    const int own_token = channel_warp * kScoreQueries;
    const ScoreCorner first = {first_row, own_token % kTileQueries};
    const bool stores = own_token < kTileQueries;  // there may be more warps than blocks of tokens
    Step step = smem.steps[stage];
    step.first_token += first.token;
    const ScoreGradients gradients = {p, smem.tile, step, queries.stats + first.token / 16, first_row};
    DsTile &probs = smem.probs[0], &d_scores = smem.d_scores[stage];
    ScoreTile s, dp;
    OperandTile operands;

    gemm_qk(s, queries, smem.tiles.keys, first);
    gradients.to_probs(s, operands);
    if constexpr (!kSharesScores) add_terms(dv, queries.d_out, probs, operands);
    else if (stores) store_operands(probs, first, operands);
    gemm_dp(dp, queries, smem.tiles.keys, p, smem.tile, first);
#pragma unroll
    for (int b = 0; b < kScoreBlocks; ++b) operands[b] = WideMma::to_b<kDtype>(gradients.to_d_scores(s, dp, b));
    if (stores) store_operands(d_scores, first, operands);
    if constexpr (kSharesScores) sync_block(), add_terms(dv, queries.d_out, probs, operands);
    add_terms(dk, queries.q, d_scores, operands);
  }

  RTC_FN void store(const BackwardParams& p, Shared& smem) {
    WideMma::Scratch& scratch = smem.scratch[warp_in_block()];
    smem.tile.store(p.dk, dk, first_row, 16 * channel_warp * kOwnHeadBlocks, kHeadDim, scratch);
    smem.tile.store(p.dv, dv, first_row, 16 * channel_warp * kOwnValueBlocks, kValueDim, scratch);
  }
};

// dQ += dS K. A warp takes parts of kRows blocks of tokens by two of channels.
RTC_FN void add_dq(const BackwardParams& p, const Shared& smem, const DsTile& all_scores, const Step& step) {
  constexpr int kPairs = (kHeadBlocks + 1) / 2, kRows = kQueryBlocks / 2 * kPairs >= kWarps ? 2 : 1;
  const int tokens = smem.tile.tokens_in(step);
  DqFragment* const fragments = smem.tile.scratch_of(p, step).dq();
#pragma unroll 1
  for (int part = warp_in_block(); part < kQueryBlocks / kRows * kPairs; part += kWarps) {
    const int first_block = part / kPairs * kRows, first_channels = part % kPairs * 2;
    WideMma::C dq[kRows][2] = {};
#pragma unroll kAsyncCopy ? kKeyWarps : 1
    for (int key = 0; key < kTileKeys; key += 16) {
      WideMma::B d_scores[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r) d_scores[r] = WideMma::load_b_transposed(all_scores, key, 32 * (first_block + r));
#pragma unroll
      for (int f = 0; f < 2; ++f) {
        const WideMma::A keys = WideMma::load_transposed(smem.tiles.keys.k, key, 32 * (first_channels + f));
#pragma unroll
        for (int r = 0; r < kRows; ++r) WideMma::accumulate<kDtype>(dq[r][f], keys, d_scores[r]);
      }
    }
#pragma unroll
    for (int n = 0; n < 2 * kRows; ++n) {
      const int block = first_block + n / 2, channels = first_channels + n % 2;
      if (16 * block < tokens && channels < kHeadBlocks)
        fragments[block * kHeadBlocks + channels].add(dq[n / 2][n % 2]);
    }
  }
}

RTC_KERNEL(backward, BackwardParams, kWarps) {
  Shared& smem = *reinterpret_cast<Shared*>(shared_memory());
  pdl_wait_and_launch_dependents();
  if (warp_in_block() == 0) {
    KeyTile described;
    described.describe(p, DqOrder::draw_work(p));
    if (lane() == 0) smem.tile = described;
  }
  sync_block();

  const KeyTile& tile = smem.tile;
  KeysAndValues& keys = smem.tiles.keys;
  StepWalk walk(tile);
  DqOrder order(tile);
  QueriesCopy copy;
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) {
    const Step step = walk.next(p, tile);
    if (thread_index() == 0) smem.steps[stage] = step;
    if (!step.exists()) break;
    if (stage == 0) copy_keys(keys.k, p.k, tile), copy_keys(keys.v, p.v, tile);
    copy.start(smem.tiles.queries[stage], p, tile, step);
    copy.flush(smem.tiles.queries[stage]);
  }
  finish_copies();

  KeyGradients sums;
#pragma unroll 1
  for (u32 stage = 0; smem.steps[stage].exists(); stage = (stage + 1) % kStages) {
    Queries& queries = smem.tiles.queries[stage];
    sums.add_step(p, smem, stage);
    const Step step = smem.steps[stage], later = walk.next(p, tile);
    finish_copies();

    if (thread_index() == 0) smem.steps[stage] = later, DqOrder::publish(p, tile, step);
    copy.start(queries, p, tile, later.exists() ? Step(later) : Step(step));  // a branch would cost register moves
    order.wait(p, tile, step);
    add_dq(p, smem, smem.d_scores[stage], step);
    copy.flush(queries);
    if constexpr (kStages == 1) finish_copies();
  }
  finish_copies();
  if (thread_index() == 0) DqOrder::publish(p, tile, {});
  sums.store(p, smem);
}

}  // namespace rtc
