// Attention of a few query tokens a sequence, over a paged cache or contiguous keys.
//
// Roles.   Every warp works on one share of the keys (attention/split_kv.cuh) and one
//          column: a KV head and up to kQueryRows (token, head) pairs that read it. Neighbouring
//          warps have the same share and neighbouring heads, so a block reads whole pages.
//          With few sequences that would cut each into many pieces. There a crew of several warps has one
//          share and one column: they divide the keys, and join their results in shared memory.
// Math.    Transposed, S^T = K Q^T and O^T = V^T P^T, because the long side of the instruction is
//          then filled with keys and channels, and only its short side is padded with queries.
// Memory.  Each warp has a ring of kStages tiles of K and V, which it reuses to turn its result
//          back into rows.
// Sync.    Each warp waits for its own copies and then for its own lanes. keep_pace is for speed alone. Joined warps
//          also meet before and after they read one another's results.
//
// A task that lies in one share is stored here; merge_pieces.cu finishes the others.
#include "attention/decode/queries.cuh"
#include "attention/split_kv.cuh"
#include "attention/scores.cuh"
#include "attention/softmax.cuh"
#include "attention/decode/warps.cuh"

namespace rtc {

constexpr int kGroups = kQueryRows / Mma::kCols;
constexpr int kPrefetchTiles = 3;  // about what memory can deliver between two kernels' streams
constexpr int kKeyBlocks = kTileKeys / 16;

using Reader = KvReader<kTileKeys, kBlockSize, kExtras>;
using Q = Queries<Stage::K, kDtype, kHeadDim, kGroups>;
constexpr Dtype kOperandType = Q::kOperandType;
using Scores = TileScores<Mma, kTileKeys, const Query*, kExtras>;
using Softmax = OnlineSoftmax<Mma, kOperandType, 0>;

// One column's attention over some of one task's keys.
struct Attention {
  const DecodeParams& p;
  const Task& task;
  const Column& column;
  Q q;
  Query queries[kGroups][Mma::kLaneCols];
  float scales[kGroups][Mma::kLaneCols], v_scale;
  Range clear;  // the keys that need no hiding
  Softmax softmax[kGroups];
  Mma::C out[kGroups][Stage::V::kFragments] = {};

  RTC_FN Attention(const DecodeParams& p, const Task& task, const Column& column) : p(p), task(task), column(column) {
    const Tree tree = {p.scoring.tree_mask, task};
    const auto of_sequence = [&](const Tensor& scale) { return load_scale(scale, task.sequence, column.kv_head); };
    const float q_scale = of_sequence(p.q_scale), k_scale = of_sequence(p.cache.k_scale);
    const int live_rows = column.rows(task.live);
    v_scale = of_sequence(p.cache.v_scale);
    clear = seen_by_all(p.batch, task, {0, task.tokens}, kExtras && tree.exists());
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      const int q_row = g * Mma::kCols + Mma::b_col();
      if (q_row < live_rows) q.load(g, at(p.q, task.q_row, column.token(q_row), column.head(q_row)));
#pragma unroll
      for (int c = 0; c < Mma::kLaneCols; ++c) {
        const int row = g * Mma::kCols + Mma::col(c), head = column.head(row);
        const int token = row < live_rows ? column.token(row) : 0;
        queries[g][c] = {token, head, task.position + (kExtras ? tree.depth(token) : token), row < live_rows};
        scales[g][c] = load_scale(p.q_token_scale, task.q_row, token, head) * q_scale * k_scale;
      }
    }
  }

  // Once the queries have come.
  RTC_FN void take_queries() {
    const float unit = q.convert(), scale = p.scoring.scale * (changes_scores() ? 1 : kLog2E);
#pragma unroll
    for (int g = 0; g < kGroups; ++g)
#pragma unroll
      for (int c = 0; c < Mma::kLaneCols; ++c) scales[g][c] = queries[g][c].attends ? scales[g][c] * scale * unit : 0;
  }

  RTC_FN bool changes_scores() const {
    const Scoring& rules = p.scoring;
    if (!kExtras) return false;
    return variant::kExists || rules.slopes.data || rules.softcap > 0 || rules.bias.data || rules.mask.data;
  }

  RTC_FN void attend(const Stage& stage, int first_key) {
    Mma::C s[kGroups][kKeyBlocks] = {};
#pragma unroll
    for (int b = 0; b < kKeyBlocks; ++b)
      stage.k.for_each_fragment<false>(16 * b, [&](int f, const Mma::A& k) {
#pragma unroll
        for (int g = 0; g < kGroups; ++g) Mma::accumulate<kOperandType>(s[g][b], k, q.operand[g][f]);
      });

#pragma unroll
    for (int g = 0; g < kGroups; ++g) dots_to_weights(g, s[g], stage, first_key);

#pragma unroll
    for (int b = 0; b < kKeyBlocks; ++b) {
      Mma::B weights[kGroups];
#pragma unroll
      for (int g = 0; g < kGroups; ++g) weights[g] = Mma::to_b<kOperandType>(s[g][b]);
      stage.v.for_each_fragment<true>(16 * b, [&](int f, const Mma::A& v) {
#pragma unroll
        for (int g = 0; g < kGroups; ++g) Mma::accumulate<kOperandType>(out[g][f], v, weights[g]);
      });
    }
  }

  RTC_FN void dots_to_weights(int g, Mma::C (&s)[kKeyBlocks], const Stage& stage, int first_key) {
    const Scores scores = {s, p.batch, p.scoring, task, queries[g], first_key};
    scores.update([&](float x, int c, int) { return x * scales[g][c]; });
    if (kExtras && p.cache.k_token_scale.data)
      scores.update([&](float x, int, int row) { return x * stage.k_scale[row]; });
    if (changes_scores()) {
      scores.apply_slopes_and_cap();
      if constexpr (variant::kExists) scores.apply_variant(p.variant);
      if (p.scoring.bias.data) scores.add_bias();
      scores.to_log2_units();
      scores.apply_dense_mask();
    }
    if (!clear.covers(first_key, kTileKeys)) scores.hide_invisible(task.length);

    const bool scales_values = kExtras && p.cache.v_token_scale.data;
    float peak[Mma::kLaneCols];
    for (float& lowest : peak) lowest = -kInf;
    scores.update([&](float x, int c, int row) {
      return peak[c] = fmaxf(peak[c], scales_values ? x + value_exponent(stage.v_scale[row]) : x), x;
    });
    softmax[g].prepare(peak).apply(out[g]);
    scores.update([&](float x, int c, int) { return softmax[g].weigh(x, c); });
    if (scales_values) scores.update([&](float x, int, int row) { return x * stage.v_scale[row]; });
  }

  // Leaves the normalised rows and their denominators in shared memory.
  RTC_FN void finish(WarpMemory& memory, bool faulty) {
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      float factor[Mma::kLaneCols];
#pragma unroll
      for (int c = 0; c < Mma::kLaneCols; ++c) {
        const Denominator total = faulty ? State::faulty().denominator : softmax[g].finish(c);
        factor[c] = total.is_empty() ? 0.0f : total.inverse_sum() * v_scale;
        if (Mma::row(0) == 0) memory.result.denominators[g * Mma::kCols + Mma::col(c)] = total;
      }
#pragma unroll
      for (int n = 0; n < 4 * Stage::V::kFragments; ++n) {
        const int f = n / 4, i = n % 4, c = Mma::lane_col(i);
        memory.result.out[g * Mma::kCols + Mma::col(c)][Stage::V::channel(f, Mma::row(i))] =
            out[g][f].v[i] * factor[c];
      }
    }
  }
};

RTC_FN void attend_to_keys(const DecodeParams& p, const Task& task, const Column& column, Range keys,
                           WarpMemory& memory) {
  Reader reader(p.cache, task, column.kv_head, keys);
  Attention attention(p, task, column);
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) reader.fetch(memory.ring[stage]);
  const bool is_faulty = task.faulty || sequences_overlap(p.batch);  // while the first tiles are on their way
  attention.take_queries();

#pragma unroll 1
  for (int key = keys.begin, stage = 0; key < keys.end; key += kTileKeys) {
    wait_for_copies<kStages - 1>();
    sync_warp();
    attention.attend(memory.ring[stage], key);
    sync_warp();
    // DRAM is quicker when rows as short as these are asked for together with their neighbours.
    if (Stage::K::kRowBytes <= 128 && p.crew_size.value == 1) keep_pace(column.pacers.begin, column.pacers.size());
    reader.fetch(memory.ring[stage]);
    stage = stage + 1 == kStages ? 0 : stage + 1;
  }
  attention.finish(memory, is_faulty || warp_any(reader.met_bad_page));
}

// Stores the crew's result, as a partial one if `slot` is not negative. A thread takes four channels at a time.
RTC_FN void store_piece(const DecodeParams& p, const Task& task, const Column& column, const Crew& crew, int slot) {
  const u32 quads = column.rows(task.tokens) * (kValueDim / 4);
  crew.meet();
#pragma unroll 1
  for (u32 n = crew.member * kLanes + lane(); n < quads; n += crew.size.value * kLanes) {
    const u32 row = n / (kValueDim / 4), channel = n % (kValueDim / 4) * 4;
    const int token = column.token(row), head = column.head(row);
    const State state = crew.result(row, channel);
    if (slot < 0) store_result(p.output, task.q_row, token, head, channel, state);
    else PartialQuad(p.partials, token * p.output.heads + head, channel).store(slot, state);
  }
  crew.meet();
}

RTC_FN void prefetch_start(const DecodeParams& p, const Share& share, const Column& column, const Crew& crew) {
  const int index = share.from.task;
  if (!share.has(index)) return;
  const Task task = describe_task(p.batch, index);
  Reader reader(p.cache, task, column.kv_head, crew.own_part(share.keys(index, task, kTileKeys)));
  // A small call would only wait longer for its queries, behind more.
#pragma unroll 1
  for (int tiles = crew.size.value == kWarps ? 1 : kPrefetchTiles; tiles > 0; --tiles) reader.prefetch_tile<Stage>();
}

RTC_LEAN_KERNEL(paged_decode, DecodeParams, kWarps, kRegisters) {
  const Crew crew = {p.crew_size};
  const u32 worker = warp_in_grid<kWarps>() / crew.size;
  const int part = worker / p.columns, column_index = worker % p.columns;
  const Column column(p, column_index);
  if (part >= p.schedule.parts) return;

  Share share;
  guess_and_follow([&](bool) { share = find_share(p.batch, p.schedule, kTileKeys, part); },
                   [&] { prefetch_start(p, share, column, crew); });

  const bool takes_notes = column_index == 0 && crew.member == 0 && lane() == 0;
  if (takes_notes) note_open_task(p.partials, share, part);
#pragma unroll 1
  for (int index = share.from.task; share.has(index); ++index) {
    const Task task = describe_task(p.batch, index);
    if (takes_notes) note_span(p.partials, share, part, index, task);
    if (task.tokens == 0) continue;
    attend_to_keys(p, task, column, crew.own_part(share.keys(index, task, kTileKeys)), crew.own);
    store_piece(p, task, column, crew, share.slot(p.schedule.parts, part, index));
  }
}

}  // namespace rtc
