// The lightning indexer of score_keys.cu on wgmma, for a q of the keys' own type and at most 64 heads.
//
// Roles.   A block takes up to kTokens consecutive tokens, and one of the `splits` parts of their keys, which its warps
//          divide again. Tokens of one sequence share each load of the keys; those of different ones take turns.
// Math.    S^T = K Q^T. The keys are wgmma's operand in registers, so each warp brings its own. A lane's accumulators
//          are then a quarter of the heads of four keys.
// Overlap. None within a warpgroup: an SM holds three, and some multiply while the others sum over the heads.
// Memory.  The queries and weights of the tokens, and kStages tiles of K per warp.
// Sync.    Block barriers around loading the queries. Each warp waits for its own copies and then for its own lanes.
#include "sparse/key_stream.cuh"
#include "tile/warpgroup.cuh"

namespace rtc {

constexpr int kThreads = kWarps * kLanes, kHeadBlocks = kQueryRows / 16;
constexpr int kLaneKeys = 4;  // rows g, g + 8, g + 16 and g + 24 of the tile
static_assert(kTileKeys == 32 && kDtype == kKvDtype);

using QTile = SharedTile<kDtype, kQueryRows, kHeadDim>;

struct Shared {
  QTile q[kTokens];
  Float4 weights[kTokens][kHeadBlocks][4];  // by block of 16 heads and lane, in the order of WideMma::lane_row
  Stage stages[kWarps][kStages];

  // The sign of a query's scale goes into q, and its size into the weight. Heads past the last are zeros.
  RTC_FN void load_tokens(const ScoreKeysParams& p, int first, int count) {
    constexpr int kRowChunks = 2 * QTile::kSteps;
    constexpr u32 kSigns = QTile::kBytewise ? 0x80808080 : 0x80008000;
#pragma unroll 4
    for (int n = thread_index(); n < count * kQueryRows * kRowChunks; n += kThreads) {
      const int token = n / kRowChunks / kQueryRows, head = n / kRowChunks % kQueryRows, byte = n % kRowChunks * 16;
      const TokenPlace place(p.scores.batch, p.scores.first_token + first + token);
      const auto of_head = [&](const Tensor& t) { return load_scale(t, place.row, place.index, head); };
      Vector<u32, 4> chunk = {};
      float scale = 0, weight = 0;
      if (head < p.heads && byte < QTile::kRowBytes) {
        chunk = read<Vector<u32, 4>>(at(p.q, place.row, place.index, head) + byte);
        scale = of_head(p.q_scale), weight = of_head(p.weights);
      }
      write(q[token].at(head, byte), map<u32>(chunk, [&](u32 word) { return scale < 0 ? word ^ kSigns : word; }));
      if (byte == 0) weights[token][head / 16][head % 8 / 2][head % 16 / 8 * 2 + head % 2] = weight * fabsf(scale) / 2;
    }
    fence_async_proxy();
  }
};
static_assert(sizeof(Shared) <= kSharedBytes);

// A warp's tile of keys, in registers.
struct Keys {
  WideMma::B operands[2][QTile::kSteps];
  float signs[kLaneKeys], own_scale;

  static RTC_FN int own_row() { return lane() / 4 + lane() % 4 * 8; }  // whose score this lane stores

  RTC_FN Keys(const PagedKv& cache, const Stage& stage) : own_scale(fabsf(stage.scale(cache, own_row()))) {
#pragma unroll
    for (int n = 0; n < 2 * QTile::kSteps; ++n)
      operands[n % 2][n / 2] = WideMma::load_b(stage.k, n % 2 * 16, n / 2 * 32);
#pragma unroll
    for (int n = 0; n < kLaneKeys; ++n) signs[n] = stage.scale(cache, lane() / 4 + 8 * n) < 0 ? -1 : 1;
    fence_operand(operands[0]), fence_operand(operands[1]);
  }

  RTC_FN void issue(WideMma::C (&dots)[kHeadBlocks], int half, const QTile& q) const {
    const Descriptor heads(q);
#pragma unroll
    for (int step = 0; step < QTile::kSteps; ++step)
      Wgmma<kQueryRows>::start<kDtype, false>(dots[0].v, operands[half][step].r, heads.k_major(step), step > 0);
    wgmma_commit();
  }

  // The score of the key in own_row().
  RTC_FN float score(const Shared& smem, int token) const {
    WideMma::C dots[2][kHeadBlocks];
    wgmma_fence();
    issue(dots[0], 0, smem.q[token]);
    issue(dots[1], 1, smem.q[token]);
    Float4 weights[kHeadBlocks];
#pragma unroll
    for (int b = 0; b < kHeadBlocks; ++b) weights[b] = smem.weights[token][b][lane() % 4];

    float sums[kLaneKeys] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half == 0) wgmma_wait<1>(); else wgmma_wait<0>();
      fence_operand(dots[half]);
#pragma unroll
      for (int n = 0; n < kHeadBlocks * WideMma::kValues; ++n) {
        const int b = n / WideMma::kValues, i = n % WideMma::kValues, key = 2 * half + WideMma::lane_col(i);
        sums[key] = fmaf(twice_relu(dots[half][b].v[i], signs[key]), weights[b][WideMma::lane_row(i)], sums[key]);
      }
    }
    // Four lanes have a part of each of four sums. In each exchange a lane keeps one half and hands over the other.
    const auto exchange = [](float low, float high, int bit) {
      return (lane() & bit ? high : low) + shuffle(lane() & bit ? low : high, lane() ^ bit);
    };
    return exchange(exchange(sums[0], sums[1], 1), exchange(sums[2], sums[3], 1), 2) * own_scale;
  }
};

// Consecutive tokens of one sequence. They are all scored against the keys of the longest.
struct TokenRun {
  int first, count, length;
  SeqSlice slice;  // of which only the place of the keys counts

  RTC_FN TokenRun(const ScoreRows& scores, int first, int end) : first(first) {
    const SeqSlice own = describe_token(scores, min(first + lane(), end - 1));
    slice.cache_row = uniform(own.cache_row), slice.first_slot = uniform(own.first_slot);
    const bool is_alike = own.cache_row == slice.cache_row && own.first_slot == slice.first_slot;
    count = lowest_bit(~u32(ballot(is_alike && first + lane() < end)));
    length = 0;
#pragma unroll
    for (int token = 0; token < kTokens; ++token) length = max(length, shuffle(own.keys.end, min(token, count - 1)));
  }
};

// Marks the keys whose page is out of range, so that exactly the tokens that see one of them are faulty.
RTC_FN void mark_bad_pages(const ScoreKeysParams& p, const TokenRun& run, Range keys) {
  sync_warp();
#pragma unroll 1
  for (Cursor cursor(p.cache.table, run.slice, keys); !cursor.slots.is_empty(); cursor.advance())
    for (int token = 0; token < run.count && cursor.is_bad_page(); ++token)
      write(ScoreRow(p.scores, run.first + token).of_key(cursor.lane_slot() - run.slice.first_slot), kBadPage);
}

// The warps of a warpgroup multiply together, so all make as many steps as the first, whose part is the longest.
RTC_FN void score_run(const ScoreKeysParams& p, Shared& smem, const TokenRun& run, u32 split) {
  const int warp = warp_in_block(), warp_keys = keys_per_part(run.length, p.splits * kWarps);
  const auto part = [&](int own_warp) {
    const i64 begin = i64(split * kWarps + own_warp) * warp_keys;
    return Range{int(min<i64>(begin, run.length)), int(min<i64>(begin + warp_keys, run.length))};
  };
  if (run.length <= p.scores.topk || part(0).is_empty()) return;
  const Range keys = part(warp);
  Reader reader(p.cache, 0, {p.cache.table, run.slice, keys});
#pragma unroll 1
  for (Stage& stage : smem.stages[warp]) reader.fetch(stage);
  sync_block();
  smem.load_tokens(p, run.first, run.count);
  sync_block();

  const int end = keys.begin + part(warp / 4 * 4).size();
#pragma unroll 1
  for (int key = keys.begin, index = 0; key < end; key += kTileKeys, index = index + 1 == kStages ? 0 : index + 1) {
    Stage& stage = smem.stages[warp][index];
    reader.wait<kStages>(stage);
    sync_warp();
    const Keys tile(p.cache, stage);
    sync_warp();
    reader.release(stage);
    char* to = ScoreRow(p.scores, run.first).of_key(key + Keys::own_row());
#pragma unroll 1
    for (int token = 0; token < run.count; ++token, to += p.scores.rows.stride[0]) {
      const float score = tile.score(smem, token);
      if (key + Keys::own_row() < keys.end) write(to, to_sortable(score));
    }
  }
  if (warp_any(reader.cursor.saw_bad_page)) mark_bad_pages(p, run, keys);
}

RTC_KERNEL_MAXNREG(score_keys_hopper, ScoreKeysParams, kWarps, kRegisters) {
  const u32 groups = ceil_div(p.tokens, p.block_tokens), split = block_index() / groups;
  const int begin = block_index() % groups * p.block_tokens, end = min(begin + p.block_tokens, p.tokens);
  pdl_wait_and_launch_dependents();
#pragma unroll 1
  for (int first = begin; first < end;) {
    const TokenRun run(p.scores, first, end);
    score_run(p, *reinterpret_cast<Shared*>(shared_memory()), run, split);
    first += run.count;
  }
}

}  // namespace rtc
