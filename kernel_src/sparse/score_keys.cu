// The lightning indexer: score[key] = sum over heads of weight[head] * max(0, <q[head], k[key]>).
//
// Roles.  A warp takes one token and one of the `splits` parts of its keys. It keeps kQueryRows heads in registers, and
//         the keys stream past them as in decode. With more heads it makes several passes, and adds up their scores.
// Math.   S^T = K Q^T, so a lane's columns are heads. The sign of a query's scale goes into q, and that of a key's into
//         max(0, x). The sizes of both scales apply later.
// Memory. Each warp has kStages tiles of K.
// Sync.   Each warp waits for its own copies and then for its own lanes.
#include "attention/decode/queries.cuh"
#include "sparse/key_stream.cuh"

namespace rtc {

constexpr int kMTiles = kQueryRows / Mma::kCols;
static_assert(sizeof(Stage) * kStages * kWarps == kSharedBytes);

using Q = Queries<Stage::K, kDtype, kHeadDim, kMTiles>;

// Up to kQueryRows heads of one token.
struct Heads {
  Q q;
  float weights[kMTiles][Mma::kLaneCols];

  RTC_FN Heads(const ScoreKeysParams& p, TokenPlace token, int first_head) {
    const auto of_head = [&](const Tensor& t, int head) { return load_scale(t, token.row, token.index, head); };
#pragma unroll
    for (int m = 0; m < kMTiles; ++m) {
      if (const int head = first_head + m * Mma::kCols + Mma::b_col(); head < p.heads) {
        q.load(m, at(p.q, token.row, token.index, head));
        if (of_head(p.q_scale, head) < 0) q.negate(m);
      }
#pragma unroll
      for (int c = 0; c < Mma::kLaneCols; ++c) {
        // A column past the end repeats the last head's weight, on a query of zeros.
        const int head = min(first_head + m * Mma::kCols + Mma::col(c), p.heads - 1);
        weights[m][c] = of_head(p.weights, head) * fabsf(of_head(p.q_scale, head));
      }
    }
    const float factor = q.convert() / 2;
#pragma unroll
    for (int n = 0; n < kMTiles * Mma::kLaneCols; ++n) weights[n / Mma::kLaneCols][n % Mma::kLaneCols] *= factor;
  }

  // Calls use(row of the tile, score) in one lane for each of the 16 keys from `first_row` on.
  template <class Use>
  RTC_FN void score(const PagedKv& cache, const Stage& stage, int first_row, Use use) const {
    Mma::C dots[kMTiles] = {};
    for_each_fragment<false>(stage.k, first_row, [&](int f, const Mma::A& k) {
#pragma unroll
      for (int m = 0; m < kMTiles; ++m) Mma::accumulate<Q::kOperandType>(dots[m], k, q.operand[m][f]);
    });
#pragma unroll
    for (int first = 0; first < Mma::kValues; first += Mma::kLaneCols) {  // one of the lane's rows
      const int row = first_row + Mma::row(first);
      const float scale = stage.scale(cache, row), sign = scale < 0 ? -1 : 1;
      float sum = 0;
#pragma unroll
      for (int m = 0; m < kMTiles; ++m)
#pragma unroll
        for (int c = 0; c < Mma::kLaneCols; ++c) sum = fmaf(twice_relu(dots[m].v[first + c], sign), weights[m][c], sum);
      sum = warp_sum(sum, (kLanes - 1) & ~Mma::kReduceMask);
      if (Mma::col(0) == 0) use(row, sum * fabsf(scale));
    }
  }
};

// Until the last pass, a row of scores holds the sums so far. Returns whether a page was out of range.
RTC_FN bool add_scores(const ScoreKeysParams& p, const SeqSlice& token, Range keys, int first_head, ScoreRow scores) {
  Stage* const stages = reinterpret_cast<Stage*>(shared_memory()) + warp_in_block() * kStages;
  Reader reader(p.cache, 0, {p.cache.table, token, keys});
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) reader.fetch(stages[stage]);
  const Heads heads(p, {p.scores.batch, u32(token.q_row)}, first_head);
  const bool is_last_pass = first_head + kQueryRows >= p.heads;

#pragma unroll 1
  for (int key = keys.begin, stage = 0; key < keys.end; key += kTileKeys) {
    reader.wait<kStages>(stages[stage]);
    sync_warp();
#pragma unroll 1
    for (int first_row = 0; first_row < kTileKeys; first_row += 16)
      heads.score(p.cache, stages[stage], first_row, [&](int row, float score) {
        if (key + row >= keys.end) return;
        char* const to = scores.of_key(key + row);
        if (first_head > 0) score += read<float>(to);
        write(to, is_last_pass ? to_sortable(score) : bit_cast<u32>(score));
      });
    sync_warp();
    reader.release(stages[stage]);
    stage = stage + 1 == kStages ? 0 : stage + 1;
  }
  return warp_any(reader.cursor.saw_bad_page);
}

RTC_KERNEL(score_keys, ScoreKeysParams, kWarps) {
  const u32 warp = warp_in_grid<kWarps>(), split = warp / p.tokens, index = warp % p.tokens;
  pdl_wait_and_launch_dependents();
  if (split >= p.splits) return;
  const SeqSlice token = describe_token(p.scores, index);
  const int length = uniform(token.keys.end);
  const int split_keys = keys_per_part(length, p.splits);
  if (length <= p.scores.topk || i64(split) * split_keys >= length) return;
  const Range keys = {int(split) * split_keys, min(int(split + 1) * split_keys, length)};

  const ScoreRow scores(p.scores, index);
  bool saw_bad_page = false;
#pragma unroll 1
  for (int head = 0; head < p.heads; head += kQueryRows) saw_bad_page |= add_scores(p, token, keys, head, scores);
  if (saw_bad_page && lane() == 0) write(scores.of_key(keys.begin), kBadPage);  // the lane that wrote that score
}

}  // namespace rtc
