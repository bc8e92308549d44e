// Decode: attention of a few query tokens per sequence, over a paged cache or contiguous keys.
//
// Roles.   Every warp works on one split-KV partition (attention/split_kv.cuh) and one head tile: a KV head and up to
//          kQueryRows (token, head) pairs that read it. Neighbouring warps have the same partition and neighbouring
//          heads, so a block reads whole pages.
//          With few sequences, that would give each one many splits. Then several warps (`SplitKWarps`) have the same
//          partition and head tile: they divide the keys, and merge their results in shared memory.
// Math.    Transposed, S^T = K Q^T and O^T = V^T P^T. Keys and channels then fill the long side of the MMA instruction,
//          and only its short side is padded with queries.
// Memory.  Each warp has kStages stages of K and V tiles. The epilogue reuses them to transpose the result into rows.
// Sync.    Each warp waits for its own copies and then for its own lanes. sync_for_locality is for speed alone. Split-K
//          warps also synchronise before and after they read one another's results.
//
// A slice that lies in one partition is stored here; merge_pieces.cu finishes those that were split.
#include "attention/decode/queries.cuh"
#include "attention/split_kv.cuh"
#include "attention/scores.cuh"
#include "attention/softmax.cuh"
#include "attention/decode/warps.cuh"

namespace rtc {

constexpr int kMTiles = kQueryRows / Mma::kCols;
constexpr int kKeyBlocks = kTileKeys / 16;

using Reader = KvReader<Stage, kTileKeys, kBlockSize, kHasScoreMods, kLoadsAhead>;
using Q = Queries<Stage::K, kDtype, kHeadDim, kMTiles>;
constexpr Dtype kOperandType = Q::kOperandType;
using Scores = TileScores<Mma, kTileKeys, const Query*, kHasScoreMods>;
using Softmax = OnlineSoftmax<Mma, kOperandType, 0>;

// One head tile's attention over some of the keys of one slice.
struct Attention {
  const DecodeParams& p;
  const SeqSlice& slice;
  const HeadTile& head_tile;
  Q q;
  Query queries[kMTiles][Mma::kLaneCols];
  float scales[kMTiles][Mma::kLaneCols], v_scale;
  Range unmasked;  // the keys that need no mask
  Softmax softmax[kMTiles];
  Mma::C acc_o[kMTiles][Stage::V::kFragments] = {};

  RTC_FN Attention(const DecodeParams& p, const SeqSlice& slice, const HeadTile& head_tile)
      : p(p), slice(slice), head_tile(head_tile) {
    const Tree tree = {p.scoring.tree_mask, slice};
    const auto of_sequence = [&](const Tensor& scale) { return load_scale(scale, slice.sequence, head_tile.kv_head); };
    const float q_scale = of_sequence(p.q_scale), k_scale = of_sequence(p.cache.k_scale);
    const int active_rows = head_tile.rows(slice.active_tokens);
    v_scale = of_sequence(p.cache.v_scale);
    unmasked = unmasked_keys(p.batch, slice, {0, slice.tokens}, kHasScoreMods && tree.exists());
#pragma unroll
    for (int m = 0; m < kMTiles; ++m) {
      const int q_row = m * Mma::kCols + Mma::b_col();
      if (q_row < active_rows) q.load(m, at(p.q, slice.q_row, head_tile.token(q_row), head_tile.head(q_row)));
#pragma unroll
      for (int c = 0; c < Mma::kLaneCols; ++c) {
        const int row = m * Mma::kCols + Mma::col(c), head = head_tile.head(row);
        const int token = row < active_rows ? head_tile.token(row) : 0;
        queries[m][c] = {token, head, slice.position + (kHasScoreMods ? tree.depth(token) : token), row < active_rows};
        scales[m][c] = load_scale(p.q_token_scale, slice.q_row, token, head) * q_scale * k_scale;
      }
    }
  }

  // Separate from the constructor, because it waits for the loads of the queries.
  RTC_FN void convert_queries() {
    const float q_factor = q.convert(), scale = p.scoring.scale * (has_score_mods() ? 1 : kLog2E);
#pragma unroll
    for (int m = 0; m < kMTiles; ++m)
#pragma unroll
      for (int c = 0; c < Mma::kLaneCols; ++c)
        scales[m][c] = queries[m][c].attends ? scales[m][c] * scale * q_factor : 0;
  }

  RTC_FN bool has_score_mods() const {
    const Scoring& scoring = p.scoring;
    if (!kHasScoreMods) return false;
    return variant::kExists || scoring.slopes.data || scoring.softcap > 0 || scoring.bias.data || scoring.mask.data;
  }

  RTC_FN void attend(const Stage& stage, int first_key) {
    Mma::C s[kMTiles][kKeyBlocks] = {};
#pragma unroll
    for (int b = 0; b < kKeyBlocks; ++b)
      for_each_fragment<false>(stage.k, 16 * b, [&](int f, const Mma::A& k) {
#pragma unroll
        for (int m = 0; m < kMTiles; ++m) Mma::accumulate<kOperandType>(s[m][b], k, q.operand[m][f]);
      });

#pragma unroll
    for (int m = 0; m < kMTiles; ++m) scores_to_probs(m, s[m], stage, first_key);

#pragma unroll
    for (int b = 0; b < kKeyBlocks; ++b) {
      Mma::B probs[kMTiles];
#pragma unroll
      for (int m = 0; m < kMTiles; ++m) probs[m] = Mma::to_b<kOperandType>(s[m][b]);
      for_each_fragment<true>(stage.v, 16 * b, [&](int f, const Mma::A& v) {
#pragma unroll
        for (int m = 0; m < kMTiles; ++m) Mma::accumulate<kOperandType>(acc_o[m][f], v, probs[m]);
      });
#pragma unroll
      for (int m = 0; m < kMTiles; ++m) finish_products(acc_o[m]);
    }
  }

  RTC_FN void scores_to_probs(int m, Mma::C (&s)[kKeyBlocks], const Stage& stage, int first_key) {
    const Scores scores = {s, p.batch, p.scoring, slice, queries[m], first_key};
    scores.update([&](float x, int c, int) { return x * scales[m][c]; });
    if (kHasScoreMods && p.cache.k_token_scale.data)
      scores.update([&](float x, int, int row) { return x * stage.k_scale[row]; });
    if (has_score_mods()) {
      scores.apply_alibi_and_softcap();
      if constexpr (variant::kExists) scores.apply_variant(p.variant);
      if (p.scoring.bias.data) scores.add_bias();
      scores.to_log2_units();
      scores.apply_dense_mask();
    }
    if (!unmasked.covers(first_key, kTileKeys)) scores.mask_invisible(slice.length);

    const bool scales_values = kHasScoreMods && p.cache.v_token_scale.data;
    float tile_max[Mma::kLaneCols];
    for (float& lowest : tile_max) lowest = -kInf;
    scores.update([&](float x, int c, int row) {
      return tile_max[c] = fmaxf(tile_max[c], scales_values ? x + value_exponent(stage.v_scale[row]) : x), x;
    });
    softmax[m].update_max(tile_max).apply(acc_o[m]);
    scores.update([&](float x, int c, int) { return softmax[m].exp_score(x, c); });
    if (scales_values) scores.update([&](float x, int, int row) { return x * stage.v_scale[row]; });
  }

  // The epilogue: leaves the normalised rows and their denominators in shared memory.
  RTC_FN void finish(WarpMemory& memory, bool faulty) {
#pragma unroll
    for (int m = 0; m < kMTiles; ++m) {
      float factor[Mma::kLaneCols];
#pragma unroll
      for (int c = 0; c < Mma::kLaneCols; ++c) {
        const Denominator total = faulty ? State::faulty().denominator : softmax[m].finish(c);
        factor[c] = total.is_empty() ? 0.0f : total.inverse_sum() * v_scale;
        if (Mma::row(0) == 0) memory.result.denominators[m * Mma::kCols + Mma::col(c)] = total;
      }
#pragma unroll
      for (int n = 0; n < Mma::kValues * Stage::V::kFragments; ++n) {
        const int f = n / Mma::kValues, i = n % Mma::kValues, c = Mma::lane_col(i);
        memory.result.out[m * Mma::kCols + Mma::col(c)][Stage::V::channel(f, Mma::row(i))] =
            acc_o[m][f].v[i] * factor[c];
      }
    }
  }
};

RTC_FN void attend_to_keys(const DecodeParams& p, const SeqSlice& slice, const HeadTile& head_tile, Range keys,
                           WarpMemory& memory) {
  // A loop that might diverge would have to move the registers that its copies are in.
  if constexpr (!kAsyncCopy) keys = {int(uniform(keys.begin)), int(uniform(keys.end))};
  Reader reader(p.cache, slice, head_tile.kv_head, keys);
  Attention attention(p, slice, head_tile);
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) reader.fetch(memory.stages[stage]);
  const bool is_faulty = slice.faulty || sequences_overlap(p.batch);  // overlaps the first tiles' loads
  attention.convert_queries();

#pragma unroll 1
  for (int key = keys.begin, stage = 0; key < keys.end; key += kTileKeys) {
    reader.wait<kStages>(memory.stages[stage]);
    sync_warp();
    attention.attend(memory.stages[stage], key);
    sync_warp();
    // DRAM is faster when rows as short as these are requested together with their neighbours.
    if (Stage::K::kRowBytes <= 128 && p.split_k_warps.value == 1)
      sync_for_locality(head_tile.partition_warps.begin, head_tile.partition_warps.size());
    reader.release(memory.stages[stage]);
    stage = stage + 1 == kStages ? 0 : stage + 1;
  }
  attention.finish(memory, is_faulty || warp_any(reader.saw_bad_page));
}

// Stores the warps' merged result, as a partial one if `slot` is not negative. A thread takes four channels at a time.
RTC_FN void store_split(const DecodeParams& p, const SeqSlice& slice, const HeadTile& head_tile,
                        const SplitKWarps& split_k, int slot) {
  const u32 vec4s = head_tile.rows(slice.tokens) * (kValueDim / 4);
  split_k.sync();
#pragma unroll 1
  for (u32 n = split_k.rank * kLanes + lane(); n < vec4s; n += split_k.size.value * kLanes) {
    const u32 row = n / (kValueDim / 4), channel = n % (kValueDim / 4) * 4;
    const int token = head_tile.token(row), head = head_tile.head(row);
    const State state = split_k.result(row, channel);
    if (slot < 0) store_result(p.output, slice.q_row, token, head, channel, state);
    else PartialResult(p.partials, token * p.output.heads + head, channel).store(slot, state);
  }
  split_k.sync();
}

// Before the PDL wait, when the lengths are not known yet. The plan alone tells where a partition starts.
RTC_FN void prefetch_first_tiles(const DecodeParams& p, int partition_id, const HeadTile& head_tile) {
  const Partition partition = planned_partition(p.batch, p.schedule, partition_id);
  if (!partition.has(partition.from.slice)) return;
  SeqSlice slice = {};
  slice.cache_row = partition.from.slice;
  slice.keys.end = p.batch.max_slots;
  Reader reader(p.cache, slice, head_tile.kv_head, partition.keys(partition.from.slice, slice, kTileKeys));
#pragma unroll 1
  for (int tiles = p.prefetched_tiles; tiles > 0; --tiles) reader.prefetch_tile();
}

RTC_KERNEL_MAXNREG(paged_decode, DecodeParams, kWarps, kRegisters) {
  const SplitKWarps split_k = {p.split_k_warps};
  const u32 split_k_id = warp_in_grid<kWarps>() / split_k.size;
  const int partition_id = split_k_id / p.head_tiles, head_tile_id = split_k_id % p.head_tiles;
  const HeadTile head_tile(p, head_tile_id);
  if (partition_id >= p.schedule.num_partitions) return;

  if (__builtin_expect(kPdl && p.prefetched_tiles, false)) prefetch_first_tiles(p, partition_id, head_tile);
  pdl_wait_and_launch_dependents();
  Partition partition = find_partition(p.batch, p.schedule, kTileKeys, partition_id);

  bool records_splits = head_tile_id == 0 && split_k.rank == 0 && lane() == 0;
  if (records_splits) record_open_slice(p.partials, partition, partition_id);
#pragma unroll 1
  for (int leftover = -1;; records_splits = false) {
#pragma unroll 1
    for (int index = partition.from.slice; partition.has(index); ++index) {
      SeqSlice slice;
      if (__builtin_expect(!describe_usual_slice(slice, p.batch, index), false))
        slice = describe_slice<true>(p.batch, index);
      if (records_splits) record_split_range(p.partials, partition, partition_id, index, slice);
      if (slice.tokens == 0) continue;
      attend_to_keys(p, slice, head_tile, split_k.own_keys(partition.keys(index, slice, kTileKeys)), split_k.memory);
      store_split(p, slice, head_tile, split_k, partition.slot(p.schedule.num_partitions, partition_id, index));
    }

    // The partitions take turns at the rows that drafts leave over, and never split one.
    if (p.batch.packing != Packing::drafts) return;
    leftover = leftover < 0 ? first_leftover_row(p.batch) + partition_id : leftover + p.schedule.num_partitions;
    if (leftover >= p.batch.q_rows) return;
    partition = {{p.batch.num_slices + leftover, 0}, {p.batch.num_slices + leftover + 1, 0}};
  }
}

}  // namespace rtc
