// The gradient of a bias that varies along the keys: dS before the soft cap, summed over the axes that it is broadcast
// along.
//
// A block owns a tile of the result, and computes S and dP again for each sequence, head and query tile that adds to
// it. That costs two more products than atomics in the main kernel would, but needs no fp32 copy and is deterministic.
#include "attention/backward/warp_tiles.cuh"

namespace rtc {

struct Shared {
  KeysAndValues keys;
  Queries queries;
  KeyTile tile;
};
static_assert(sizeof(Shared) <= kSharedBytes && kWarps == kKeyWarps);

// Takes the lowest digit off `id`, and returns the indices of an axis that add to that index of the result.
RTC_FN Range take_axis(u32& id, const BiasAxis& axis) {
  const int index = id % axis.results;
  id /= axis.results;
  return axis.results == 1 ? Range{0, axis.terms} : Range{index, index + 1};
}

RTC_FN void add_step(ScoreTile& sums, const BackwardParams& p, Shared& smem, const Step& step) {
  const int first_row = 16 * warp_in_block();
  QueriesCopy copy;
  copy.start(smem.queries, p, smem.tile, step);
  copy.flush(smem.queries);
  finish_copies();
  const ScoreGradients gradients = {p, smem.tile, step, smem.queries.stats, first_row};
  ScoreTile s, dp;
  OperandTile unused;
  gemm_qk(s, smem.queries, smem.keys, {first_row, 0});
  gradients.to_probs<false>(s, unused);
  gemm_dp(dp, smem.queries, smem.keys, p, smem.tile, {first_row, 0});
#pragma unroll
  for (int b = 0; b < kQueryBlocks; ++b) {
    const WideMma::C d_scores = gradients.to_d_scores(s, dp, b);
#pragma unroll
    for (int i = 0; i < WideMma::kValues; ++i) sums[b].v[i] += d_scores.v[i];
  }
  sync_block();
}

RTC_FN void store_sums(ScoreTile& sums, const BiasGradientParams& p, int sequence, int head, int first_token,
                       int first_key) {
  const auto store = [&](int token, int c, float sum) {
    const int key = first_key + 16 * warp_in_block() + WideMma::col(c);
    if (token < p.tokens && key < p.keys) store_float(at(p.d_bias, sequence, head, token, key), p.d_bias.dtype, sum);
  };
  if (p.tokens > 1) return update(sums, [&](float x, int c, int row) { return store(first_token + row, c, x), x; });
  float columns[WideMma::kLaneCols] = {};
  update(sums, [&](float x, int c, int) { return columns[c] += x; });
#pragma unroll
  for (int c = 0; c < WideMma::kLaneCols; ++c) store(WideMma::row(0), c, warp_sum(columns[c], WideMma::kReduceMask));
}

RTC_KERNEL(bias_gradient, BiasGradientParams, kWarps) {
  Shared& smem = *reinterpret_cast<Shared*>(shared_memory());
  const BackwardParams& common = p.common;
  KeyTile& tile = smem.tile;
  u32 id = block_index();
  const int first_key = take_axis(id, p.key_tiles).begin * kTileKeys;
  const Range query_tiles = take_axis(id, p.query_tiles), heads = take_axis(id, p.heads);
  const Range sequences = take_axis(id, p.sequences);
  pdl_wait_and_launch_dependents();

  ScoreTile sums = {};
#pragma unroll 1
  for (int n = 0; n < sequences.size() * heads.size(); ++n) {
    const int sequence = sequences.begin + n / heads.size(), head = heads.begin + n % heads.size();
    sync_block();
    if (thread_index() == 0) {
      const SequenceTile whole = {sequence, 0, {0, common.batch.max_slots}};
      const Range tokens = tile.describe_keys(common, whole, whole.slice(common.batch), first_key);
      tile.steps = query_tiles.within(tiles_of(tokens));
      tile.kv_head = head / p.gqa_ratio;
    }
    sync_block();
    if (tile.slice.faulty) update(sums, [](float, int, int) { return kNaN; });
    if (tile.steps.is_empty()) continue;
    copy_keys(smem.keys.k, common.k, tile);
    copy_keys(smem.keys.v, common.v, tile);
#pragma unroll 1
    for (int query_tile = tile.steps.begin; query_tile < tile.steps.end; ++query_tile) {
      const Step step = {0, query_tile * kTileQueries, head, true};
      if (!common.column_mask.hidden.data || !tile.hides(common, step)) add_step(sums, common, smem, step);
    }
    commit_copies();  // of the keys, if a mask hid all steps
    wait_for_copies<0>();
  }
  store_sums(sums, p, sequences.begin, heads.begin, query_tiles.begin * kTileQueries, first_key);
}

}  // namespace rtc
