// The work items of prefill, and their order.
//
// An item is a tile of query rows with one split of its keys. The rows are `tile_tokens` tokens times
// `packed_heads` query heads of one KV head, heads fastest. Items are numbered so that the keys in
// use at any time fit L2, and so that the long ones come first and the short ones fill the gaps.
#pragma once
#include "attention/seq_slice.cuh"

namespace rtc {

// Query tiles whose items are numbered together: one sequence's, or those of a whole uniform batch.
// plan_prefill.cu writes one copy for each tile, so that an item finds its own with no search.
struct alignas(16) Stretch {
  int sequence;
  u32 first_tile, tiles;
  u32 keys;  // about how many a tile reads, at most
};

// The start of the plan in memory.
struct PlanHeader { u32 items_taken, tiles; };

// Where a sequence lies in q. A packed q has more runs of rows than sequences, and they have no keys.
struct QueryRun {
  // Their numbers, counted from the number of sequences. The last stands alone, and only if sequences overlap.
  enum Extra { rows_after_the_last, rows_before_the_first, all_rows };

  int q_row, owned;

  static RTC_FN QueryRun of(const Batch& batch, int sequence) {
    if (batch.packing == Packing::batched) return {sequence, batch.q_len};
    const int extra = sequence - batch.sequences;
    Range rows = {0, batch.q_rows};
    if (extra < 0) rows = query_rows(batch, sequence);
    else if (extra == rows_after_the_last) rows.begin = query_start(batch, sequence);
    else if (extra == rows_before_the_first) rows.end = query_start(batch, 0);
    return {rows.begin, max(rows.size(), 0)};
  }

  RTC_FN Task task(const Batch& batch, int sequence, Range tokens) const {
    if (sequence < batch.sequences) return describe_tokens(batch, sequence, q_row, owned, tokens);
    return sequence == batch.sequences + all_rows ? faulty_task(q_row, tokens.size()) : Task{0, q_row, tokens.size()};
  }
};

struct alignas(16) Work {
  Range span;     // the keys of the tiles to visit, of which there is at least one
  Range clear;    // the keys that need no mask
  Range trusted;  // the keys that hold real data; the others may be anything
  i64 out, lse;   // byte offsets of the first token and head
  float scale, v_scale;
  int first_token, first_head, kv_head, split;
  Task task;

  RTC_FN bool exists() const { return !span.is_empty(); }

  RTC_FN void drop_keys(int tile_keys) {
    span = {0, tile_keys};
    clear = trusted = {};
    v_scale = 0;  // the scale of an unused sequence may be NaN
  }
};

struct TileRow {
  u32 token, head;  // counted from the item's first

  RTC_FN TileRow(const Tiling& tiling, u32 row)
      : token(row * tiling.inverse_packed_heads >> 16), head(row - token * tiling.packed_heads) {}

  RTC_FN i64 offset_in(const Tensor& t) const { return token * t.stride[1] + head * t.stride[2]; }
};

RTC_FN u32 count_items(const Tiling& tiling) {
  return tiling.stretches ? read<PlanHeader>(tiling.header).tiles * tiling.columns.value : tiling.uniform_items;
}

// Short sequences count as this long, since their queries and results also pass through L2.
constexpr u32 kFewestKeys = 2048;

// A column is one split of one group of packed heads, of one sequence. Neighbouring columns form
// sections whose keys fit L2. Within one, the last query tile comes first, since it sees the most.
struct ItemPlace {
  int sequence, tile, group, split;

  RTC_FN ItemPlace(const Batch& batch, const Tiling& tiling, u32 item) {
    Stretch stretch = {0, 0, tiling.uniform_tiles, u32(batch.max_slots)};
    u32 columns = tiling.columns.value * batch.sequences;
    if (tiling.stretches) {
      stretch = read<Stretch>(tiling.stretches + u64(item / tiling.columns) * sizeof(Stretch));
      columns = tiling.columns.value;
      item -= stretch.first_tile * columns;
    }
    const u32 kv_heads = columns / tiling.kv_head_columns;
    const u32 sections = ceil_div(kv_heads, max(tiling.cached_keys / max(stretch.keys, kFewestKeys), 1u));
    const u32 full_width = ceil_div(kv_heads, sections) * tiling.kv_head_columns.value;
    const u32 first = item / (full_width * stretch.tiles) * full_width, rest = item - first * stretch.tiles;
    const u32 width = min(full_width, columns - first), column = first + rest % width;
    tile = stretch.tiles - 1 - rest / width;
    sequence = stretch.sequence + column / tiling.columns;
    group = column % tiling.columns / tiling.splits;
    split = column % tiling.columns % tiling.splits;
  }
};

// Chooses the keys of an item whose task is known. With a column mask, tiles lie as its summaries do.
template <int kTileKeys, bool kMasked>
RTC_FN void choose_keys(Work& work, const Prefill& p) {
  const Task& task = work.task;
  const int begin = kMasked ? task.keys.begin / kTileKeys * kTileKeys
                            : task.keys.begin - (task.first_slot + task.keys.begin & p.tiling.key_alignment - 1);
  const u32 tiles = ceil_div<u32>(task.keys.end - begin, kTileKeys);
  const u32 share = (tiles + p.tiling.splits.value - 1) / p.tiling.splits, first = work.split * share;
  if (task.faulty || task.keys.is_empty() || first >= tiles) return work.drop_keys(kTileKeys);
  work.span = {begin + int(first) * kTileKeys, begin + int(min(first + share, tiles)) * kTileKeys};
  work.trusted = {task.keys.begin, task.length};
  work.clear = seen_by_all(p.batch, task, {0, task.tokens});
  if (!(work.scale > 0)) work.clear.end = 0;  // see QueryBlock::apply_rules
}

// It fills in `work` piece by piece, because Hopper's loading warps have too few registers to hold it whole.
template <int kTileKeys, bool kMasked>
RTC_FN void describe_work(Work& work, const Prefill& p, u32 item) {
  const Tiling& tiling = p.tiling;
  const ItemPlace place(p.batch, tiling, item);
  const QueryRun queries = QueryRun::of(p.batch, place.sequence);
  const bool is_real = place.sequence < p.batch.sequences;
  work.first_token = place.tile * tiling.tile_tokens;
  work.first_head = place.group * tiling.packed_heads;
  work.kv_head = u32(work.first_head) / tiling.gqa_ratio;
  work.split = place.split;

  const auto first_of = [&](const Tensor& t) {
    return at(t, queries.q_row, work.first_token, work.first_head) - t.data;
  };
  work.out = first_of(p.output.out) + work.split * p.out_split_stride;
  work.lse = first_of(p.output.lse) + work.split * p.lse_split_stride;
  const auto scale_of = [&](const Tensor& t) { return load_scale(t, is_real ? place.sequence : 0, work.kv_head); };
  work.scale = p.scoring.scale * scale_of(p.q_scale) * scale_of(p.cache.k_scale);
  work.v_scale = scale_of(p.cache.v_scale) / load_scale(p.output.scale);

  const Range tokens = {work.first_token, min(work.first_token + tiling.tile_tokens, queries.owned)};
  work.task = queries.task(p.batch, place.sequence, tokens);
  if (tiling.faults && is_real && tiling.faults[place.sequence]) work.task.faulty = true;
  choose_keys<kTileKeys, kMasked>(work, p);
}

}  // namespace rtc
