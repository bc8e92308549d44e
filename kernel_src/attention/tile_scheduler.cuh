// Prefill's tile scheduler: its work tiles, and their order.
//
// A work tile is a tile of query rows with one split of its keys. The rows are `tile_tokens` tokens times
// `packed_heads` query heads of one KV head (packed GQA), heads fastest. Work tiles are numbered so that the keys in
// use at any time fit in L2, and longest first, so that the short ones fill the gaps at the end.
#pragma once
#include "attention/seq_slice.cuh"
#include "generated/ops/attention/prefill.cuh"

namespace rtc {

// A run of query tiles whose work tiles are numbered together: one sequence's, or those of a whole uniform batch.
// plan_prefill.cu writes one copy per query tile, so that a work tile finds its run with no search.
struct alignas(16) TileRun {
  int sequence;
  u32 first_tile, tiles;
  u32 keys;  // roughly the most keys that one of the tiles reads
};

// The start of the plan in memory.
struct PlanHeader { u32 work_counter, tiles; };

// The rows of q that a sequence has. A varlen q also has ranges that belong to no sequence, and those have no keys.
struct QueryRange {
  // Those ranges are numbered after the sequences. all_rows replaces every other range if sequences overlap.
  enum Extra { rows_after_the_last, rows_before_the_first, all_rows };

  int q_row, q_tokens;

  static RTC_FN QueryRange of(const BatchParams& batch, int sequence) {
    if (batch.packing == Packing::batched) return {sequence, batch.q_len};
    const int extra = sequence - batch.sequences;
    Range rows = {0, batch.q_rows};
    if (extra < 0) rows = query_rows(batch, sequence);
    else if (extra == rows_after_the_last) rows.begin = query_start(batch, sequence);
    else if (extra == rows_before_the_first) rows.end = query_start(batch, 0);
    return {rows.begin, max(rows.size(), 0)};
  }

  RTC_FN SeqSlice slice(const BatchParams& batch, int sequence, Range tokens) const {
    if (sequence < batch.sequences) return describe_tokens(batch, sequence, q_row, q_tokens, tokens);
    return sequence == batch.sequences + all_rows ? faulty_slice(q_row, tokens.size())
                                                  : SeqSlice{0, q_row, tokens.size()};
  }
};

struct alignas(16) WorkTile {
  Range keys;      // covered by the KV tiles to visit, of which there is at least one
  Range unmasked;  // the keys that need no mask
  Range valid;     // the keys that hold real data; the others may be anything
  i64 out, lse;    // byte offsets of the first token and head
  float scale, v_scale;
  int first_token, first_head, kv_head, split;
  SeqSlice slice;

  RTC_FN bool exists() const { return !keys.is_empty(); }

  RTC_FN void drop_keys(int tile_keys) {
    keys = {0, tile_keys};
    unmasked = valid = {};
    v_scale = 0;  // the scale of an unused sequence may be NaN
  }
};

struct TileRow {
  u32 token, head;  // counted from the work tile's first

  RTC_FN TileRow(const Tiling& tiling, u32 row)
      : token(row * tiling.inverse_packed_heads >> 16), head(row - token * tiling.packed_heads) {}

  RTC_FN i64 offset_in(const Tensor& t) const { return token * t.stride[1] + head * t.stride[2]; }
};

RTC_FN u32 count_work_tiles(const Tiling& tiling) {
  return tiling.tile_runs ? read<PlanHeader>(tiling.header).tiles * tiling.head_splits.value
                          : tiling.uniform_work_tiles;
}

// Short sequences count as this long, since their queries and results also pass through L2.
constexpr u32 kFewestKeys = 2048;

// Maps a work tile's id to its coordinates. A head split is one KV split of one group of packed heads of one sequence.
// Consecutive head splits form sections whose keys fit in L2. Within a section the last query tile comes first, since
// it sees the most keys. On a chip of several dies, the KV heads vary fastest, and a section has a multiple of the
// dies' number of them where it can. Each die's L2 then sees only its own heads.
struct WorkCoord {
  int sequence, tile, later_tiles, group, split;

  RTC_FN WorkCoord(const BatchParams& batch, const Tiling& tiling, u32 work_id) {
    TileRun run = {0, 0, tiling.uniform_tiles, u32(batch.max_slots)};
    u32 head_splits = tiling.head_splits.value * batch.sequences;
    if (tiling.tile_runs) {
      run = read<TileRun>(tiling.tile_runs + u64(work_id / tiling.head_splits) * sizeof(TileRun));
      head_splits = tiling.head_splits.value;
      work_id -= run.first_tile * head_splits;
    }
    const u32 kv_heads = head_splits / tiling.kv_head_splits;
    const u32 sections = ceil_div(kv_heads, max(tiling.cached_keys / max(run.keys, kFewestKeys), 1u));
    const u32 full_width = ceil_div(kv_heads, sections * kDies) * kDies * tiling.kv_head_splits.value;
    const u32 first = work_id / (full_width * run.tiles) * full_width, rest = work_id - first * run.tiles;
    const u32 width = min(full_width, head_splits - first), place = rest % width, heads = width / tiling.kv_head_splits;
    u32 head_split = first + (kDies > 1 ? place % heads * tiling.kv_head_splits.value + place / heads : place);
    if (const Divisor& sequences = tiling.interleaved_sequences; sequences.value > 1) {
      const u32 kv_head = head_split / tiling.kv_head_splits;
      head_split = kv_head % sequences * tiling.head_splits.value + kv_head / sequences * tiling.kv_head_splits.value +
                   head_split % tiling.kv_head_splits;
    }
    later_tiles = rest / width, tile = run.tiles - 1 - later_tiles;
    sequence = run.sequence + head_split / tiling.head_splits;
    group = head_split % tiling.head_splits / tiling.splits;
    split = head_split % tiling.head_splits % tiling.splits;
  }
};

// Chooses the keys of a work tile whose slice is known. With kAligned, KV tiles start at multiples of their size.
template <int kTileKeys, bool kAligned>
RTC_FN void choose_keys(WorkTile& work, const PrefillParams& p) {
  const SeqSlice& slice = work.slice;
  const int begin = kAligned ? slice.keys.begin / kTileKeys * kTileKeys
                             : slice.keys.begin - (slice.first_slot + slice.keys.begin & p.tiling.key_alignment - 1);
  const u32 tiles = ceil_div<u32>(slice.keys.end - begin, kTileKeys);
  const u32 split_tiles = (tiles + p.tiling.splits.value - 1) / p.tiling.splits, first = work.split * split_tiles;
  if (slice.faulty || slice.keys.is_empty() || first >= tiles) return work.drop_keys(kTileKeys);
  work.keys = {begin + int(first) * kTileKeys, begin + int(min(first + split_tiles, tiles)) * kTileKeys};
  work.valid = {slice.keys.begin, slice.length};
  work.unmasked = unmasked_keys(p.batch, slice, {0, slice.tokens});
  if (p.scoring.tree_mask.data) work.unmasked.end = slice.length - p.batch.q_len;  // the nodes are the last keys
  if (!(work.scale > 0)) work.unmasked.end = 0;  // see QueryBlock::apply_mods_and_mask
}

// Fills in `work` field by field, because Hopper's producer warps have too few registers to hold all of it.
template <int kTileKeys, bool kAligned>
RTC_FN void describe_work(WorkTile& work, const PrefillParams& p, u32 work_id) {
  const Tiling& tiling = p.tiling;
  const WorkCoord coord(p.batch, tiling, work_id);
  const QueryRange queries = QueryRange::of(p.batch, coord.sequence);
  const bool is_real = coord.sequence < p.batch.sequences;
  const int end = tiling.aligns_tiles_to_end ? queries.q_tokens - coord.later_tiles * tiling.tile_tokens
                                             : (coord.tile + 1) * tiling.tile_tokens;
  const Range tokens = {max(end - tiling.tile_tokens, 0), min(end, queries.q_tokens)};
  work.first_token = tokens.begin;
  work.first_head = coord.group * tiling.packed_heads;
  work.kv_head = u32(work.first_head) / tiling.gqa_ratio;
  work.split = coord.split;

  const auto first_of = [&](const Tensor& t) {
    return at(t, queries.q_row, work.first_token, work.first_head) - t.data;
  };
  work.out = first_of(p.output.out) + work.split * p.out_split_stride;
  work.lse = first_of(p.output.lse) + work.split * p.lse_split_stride;
  const auto scale_of = [&](const Tensor& t) { return load_scale(t, is_real ? coord.sequence : 0, work.kv_head); };
  work.scale = p.scoring.scale * scale_of(p.q_scale) * scale_of(p.cache.k_scale);
  work.v_scale = scale_of(p.cache.v_scale) / load_scale(p.output.scale) * p.dropout.factor;

  work.slice = queries.slice(p.batch, coord.sequence, tokens);
  if (tiling.faults && is_real && tiling.faults[coord.sequence]) work.slice.faulty = true;
  choose_keys<kTileKeys, kAligned>(work, p);
}

}  // namespace rtc
