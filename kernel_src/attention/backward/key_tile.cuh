// The work of one block of the backward pass: a tile of keys of one KV head, and the steps in which it meets the
// queries.
//
// A step is a tile of query tokens of one head. The block takes the query heads of its KV head itself, so that dK and
// dV are summed in registers. Only if that leaves too few blocks are those heads split among several.
#pragma once
#include "attention/backward/query_scratch.cuh"
#include "attention/prefill/mask_summary.cuh"
#include "generated/spec.cuh"
#include "tile/row_store.cuh"

namespace rtc {

constexpr int kQueryBlocks = kTileQueries / 16;
constexpr int kHeadBlocks = (kHeadDim + 15) / 16, kValueBlocks = (kValueDim + 15) / 16;

RTC_FN Range tiles_of(Range tokens) {
  return tokens.is_empty() ? Range{} : Range{tokens.begin / kTileQueries, ceil_div(tokens.end, kTileQueries)};
}

struct Step {
  int number = -1;  // query tile * heads + head. A block's steps fall
  int first_token, head;
  bool is_masked;   // some of its scores may be hidden

  RTC_FN bool exists() const { return number >= 0; }
};

struct alignas(16) KeyTile {
  SeqSlice slice;         // the whole sequence
  int first_key;          // a multiple of kTileKeys, and negative in left padding
  int k_row, first_slot;  // where the tile starts in k
  Range valid;            // its rows that some query may see; the others may hold anything
  Range stored;           // its rows that belong to the sequence's part of k
  Range unmasked;         // the tokens that see all its keys, but for a column mask
  Range steps;
  int kv_head, split, first_head;
  u32 first_block;        // of the sequence's queries in the scratch
  u32 id, index;          // among all key tiles, and among those of its sequence, KV head and split

  // All but the heads and the steps. Returns the tokens that may see some key of it.
  RTC_FN Range describe_keys(const BackwardParams& p, const SequenceTile& tile, const SeqSlice& sequence, int key) {
    slice = sequence;
    first_key = key;
    k_row = p.batch.cu_seqlens_k.data ? 0 : tile.sequence;
    first_slot = max(sequence.first_slot, tile.rows.begin) + key;
    stored = tile.rows.counted_from(first_slot);
    first_block = first_tile_of<16>(p.scratch.blocks, sequence.sequence, sequence.q_row);
    const Range keys = sequence.keys.within({key, key + kTileKeys});
    valid = keys.counted_from(key);
    if (keys.is_empty()) return {};
    const Range first = seeing_tokens(p.batch, sequence, keys.begin);
    const Range last = seeing_tokens(p.batch, sequence, keys.end - 1);
    unmasked = {last.begin, first.end < sequence.active_tokens ? first.end : kEverything.end};  // later rows are zeros
    if (keys.size() < kTileKeys) unmasked = {};
    return {first.begin, last.end};
  }

  // Key tiles are numbered in sections of several heads, and within a section the first keys come first, since they
  // have the most steps under the causal rule. A whole warp calls it.
  RTC_FN void describe(const BackwardParams& p, u32 work_id) {
    const KeyTiling& tiling = p.tiling;
    const u32 per_sequence = tiling.tiles.per_sequence, tiles = per_sequence ? per_sequence : tiling.tiles.count;
    const u32 first = work_id / (tiling.section * tiles) * tiling.section, rest = work_id - first * tiles;
    const u32 width = min(tiling.section, tiling.groups - first), group = first + rest % width;
    const u32 head_split = group % tiling.head_splits;
    const u32 number = group / tiling.head_splits * tiles + rest / width;
    const SequenceTile tile = find_tile<kTileKeys>(p.batch, tiling.tiles, p.batch.cu_seqlens_k, number);
    id = group * tiles + rest / width;
    index = tile.index;
    kv_head = head_split / tiling.splits;
    split = head_split % tiling.splits;
    first_head = head_split * tiling.heads.value;

    const SeqSlice sequence = tile.slice(p.batch);
    const int padding_tiles = ceil_div(max(sequence.first_slot - tile.rows.begin, 0), kTileKeys);
    Range tokens = describe_keys(p, tile, sequence, (tile.index - padding_tiles) * kTileKeys);
    if (p.column_mask.hidden.data && !tokens.is_empty()) tokens = without_hidden_ends(p, tokens);
    const int heads = tiling.heads.value;
    steps = {tiles_of(tokens).begin * heads, tiles_of(tokens).end * heads};
  }

  RTC_FN const char* of_mask(const BackwardParams& p, const Tensor& t, u32 head, int i, int j) const {
    return at(t, slice.sequence, head / p.column_mask.query_heads, i, j);
  }

  RTC_FN Range summary(const BackwardParams& p, int head, int which) const {
    return read<MaskSummary::Rows>(of_mask(p, p.column_mask.summaries[0], head, u32(first_key) / kTileKeys, which));
  }

  RTC_FN Range without_hidden_ends(const BackwardParams& p, Range tokens) const {
    Range hull = {tokens.end, tokens.begin};
    const int end_head = first_head + p.tiling.heads.value;
#pragma unroll 1
    for (int head = first_head; head < end_head; head += p.column_mask.query_heads.value) {
      Range left = tokens;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const Range hidden = summary(p, head, MaskSummary::always(r));
        if (hidden.contains(left.begin)) left.begin = hidden.end;
        if (hidden.contains(left.end - 1)) left.end = hidden.begin;
      }
      if (!left.is_empty()) hull = {min(hull.begin, left.begin), max(hull.end, left.end)};
    }
    return hull;
  }

  RTC_FN int tokens_in(const Step& step) const { return min(slice.active_tokens - step.first_token, kTileQueries); }

  // Whether a column mask hides all scores of a step.
  RTC_FN bool hides(const BackwardParams& p, const Step& step) const {
    const Tensor& blocks = p.column_mask.blocks;
    bool is_hidden = blocks.data && !is_set(blocks, of_mask(p, blocks, step.head, step.first_token / kMaskBlock,
                                                            first_key / kMaskBlock));
#pragma unroll
    for (int r = 0; r < 2; ++r)
      is_hidden |= summary(p, step.head, MaskSummary::always(r)).covers(step.first_token, tokens_in(step));
    return is_hidden;
  }

  RTC_FN bool needs_mask(const BackwardParams& p, const Step& step) const {
    bool is_needed = !unmasked.covers(step.first_token, kTileQueries);
    if (p.column_mask.hidden.data)
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const Range ever = summary(p, step.head, MaskSummary::ever(r));
        is_needed |= ever.begin < step.first_token + tokens_in(step) && step.first_token < ever.end;
      }
    return is_needed;
  }

  RTC_FN ScratchBlock scratch_of(const BackwardParams& p, const Step& step) const {
    return {p.scratch, u32(step.head), first_block + u32(step.first_token) / 16};
  }

  // Four floats of a step's statistics, counted through its blocks.
  RTC_FN Float4 load_stats(const BackwardParams& p, const Step& step, u32 n) const {
    constexpr u32 kPerBlock = sizeof(RowStats) / sizeof(Float4);
    if (int(n / kPerBlock * 16) < tokens_in(step))
      return reinterpret_cast<const Float4*>(scratch_of(p, step).stats())[n];
    const float absent = n % kPerBlock < kPerBlock / 2 ? kInf : 0;
    return {{absent, absent, absent, absent}};
  }

  // Stores one warp's dK or dV, of 16 keys from `first_row` of the tile on.
  template <int kBlocks>
  RTC_FN void store(const KeyGradient& to, WideMma::C (&sums)[kBlocks], int first_row, int first_channel, int width,
                    WideMma::Scratch& scratch) const {
    RowStore rows;
    bool is_padding[RowStore::kCols];
#pragma unroll
    for (int c = 0; c < RowStore::kCols; ++c) {
      const int row = first_row + WideMma::col(c);
      rows.to[c] = at(to.values, k_row, first_slot + row, kv_head) + split * to.split_stride;
      rows.factor[c] = slice.faulty ? kNaN : to.factor;
      rows.exists[c] = stored.contains(row);
      is_padding[c] = !valid.contains(row);
    }
    // Padding gets 0 even if its P of 0 met a NaN in Q or dO.
    update(sums, [&](float x, int c, int) { return is_padding[c] ? 0 : x; });
    rows.store<kDtype, kBlocks>(sums, first_channel, width, to.values.dtype, scratch);
  }
};

// Iterates over the steps of a key tile, skipping those that a column mask hides fully. A whole warp calls it.
struct StepWalk {
  int number;  // of the latest step

  RTC_FN explicit StepWalk(const KeyTile& tile) : number(tile.steps.end) {}

  static RTC_FN Step step_at(const BackwardParams& p, const KeyTile& tile, u32 number) {
    const Divisor& heads = p.tiling.heads;
    return {int(number), int(number / heads) * kTileQueries, tile.first_head + int(number % heads)};
  }

  RTC_FN Step next(const BackwardParams& p, const KeyTile& tile) {
    if (p.column_mask.hidden.data)
#pragma unroll 1
      for (u32 visible = 0; !visible && number > tile.steps.begin; number -= lowest_bit(visible)) {
        const int mine = number - 1 - lane();
        visible = ballot(lane() < 32 && mine >= tile.steps.begin && !tile.hides(p, step_at(p, tile, mine)));
      }
    if (--number < tile.steps.begin) return {};
    Step step = step_at(p, tile, number);
    step.is_masked = tile.needs_mask(p, step);
    return step;
  }
};

}  // namespace rtc
