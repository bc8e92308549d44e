// The work of one MLA block: one head tile, and the splits in its split-KV partition (attention/split_kv.cuh). A whole
// slice counts as one split here. One thread describes each split in shared memory, a few ahead of its use.
#pragma once
#include "attention/scores.cuh"
#include "attention/split_kv.cuh"
#include "generated/ops/mla/params.cuh"
#include "generated/spec.cuh"
#include "tile/tokens.cuh"

namespace rtc {

// The packed M tile of a block: up to kRows (token, head) pairs that read the same keys. Heads vary fastest.
struct HeadTile {
  int kv_head, first_row, rows;

  static RTC_FN HeadTile number(const MlaParams& p, u32 index) {
    const u32 tiles = ceil_div<u32>(p.group_rows, kRows), group = index / tiles, into = index % tiles * kRows;
    const int rows = min<int>(kRows, p.group_rows - into);
    return kSparse ? HeadTile{0, int(group * p.group_rows + into), rows} : HeadTile{int(group), int(into), rows};
  }
};

struct QueryRow {
  int token, head;

  RTC_FN QueryRow(const MlaParams& p, const HeadTile& head_tile, int row)
      : token(u32(head_tile.first_row + row) / p.gqa_ratio),
        head((head_tile.kv_head - token) * p.gqa_ratio.value + head_tile.first_row + row) {}
};

struct alignas(8) Split {
  Range keys;      // may be empty; one tile is visited even so
  Range unmasked;  // the keys whose scores need nothing but their scale
  int rows;        // of the head tile that the slice has; 0 after the last split
  int slot;        // of its partial result, or -1 if it is a whole slice
  int first_list;  // sparse: the number of keys in the first list. The second starts at the next tile
  SeqSlice slice;

  RTC_FN bool exists() const { return rows > 0; }
  RTC_FN int second_list_begin() const { return ceil_div<u32>(first_list, kTileKeys) * kTileKeys; }
};

// In sparse attention, a slice's keys are the entries of its index lists.
RTC_FN void describe_lists(Split& split, const MlaParams& p, int index) {
  const auto count = [&](const KeyPool& pool) {
    return pool.lengths.data ? int(clamp<i64>(load_integer(pool.lengths, index), 0, pool.topk)) : pool.topk;
  };
  split.first_list = count(p.pools[0]);
  int length = split.second_list_begin() + count(p.pools[1]), sequence = index;
  if (const TokensParams& owners = p.owners; owners.cu_seqlens.data) {
    const Token token = Token::number(index, owners);
    sequence = token.sequence;
    if (!token.has_sequence()) length = 0;
  }
  split.slice = {sequence, index, p.batch.q_len, p.batch.q_len, sequence, 0, length, 0, {0, length}};
}

// Narrows a split to the keys that the head tile's own tokens see.
RTC_FN void fit_to_head_tile(Split& split, const MlaParams& p, const HeadTile& head_tile) {
  const SeqSlice& slice = split.slice;
  const Scoring& scoring = p.scoring;
  const Range tokens = {QueryRow(p, head_tile, 0).token, QueryRow(p, head_tile, split.rows - 1).token + 1};
  const bool is_tree = kHasScoreMods && scoring.tree_mask.data;
  const int end = is_tree ? slice.length : visible_keys(p.batch, slice.position + tokens.end - 1, slice.length).end;
  split.keys.end = max(min(split.keys.end, end), split.keys.begin);
  split.unmasked = unmasked_keys(p.batch, slice, tokens, is_tree);
  if (split.keys.is_empty() || (kHasScoreMods && (has_alibi_or_softcap(scoring) || scoring.bias.data)))
    split.unmasked = {};
}

template <int kSlots>
struct SplitRing {
  Split ring[kSlots];
  Partition partition;
  HeadTile head_tile;
  int partition_id, next_slice;
  u32 described;
  bool records_splits;  // for the merge
  bool overlaps;        // see sequences_overlap

  RTC_FN Split& operator[](u32 n) { return ring[n % kSlots]; }

  // A whole warp finds the partition, and describes its first `count` splits.
  RTC_FN void open(const MlaParams& p, int count) {
    const u32 index = block_index() / p.head_tiles, head_tile_id = block_index() % p.head_tiles;
    Partition found = find_partition(p.batch, p.schedule, kBoundaryKeys, index);
    const auto in_tiles = [&](i64 tile) { return p.never_splits ? 0 : ceil_div<i64>(tile * kBoundaryKeys, kTileKeys); };
    found.from.tile = in_tiles(found.from.tile);
    found.to.tile = in_tiles(found.to.tile);
    const bool decreases = starts_decrease(p.owners.cu_seqlens, p.owners.sequences, p.owners.rows);
    if (lane() == 0) {
      overlaps = decreases;
      partition = found;
      head_tile = HeadTile::number(p, head_tile_id);
      partition_id = index;
      records_splits = head_tile_id == 0;
      next_slice = found.from.slice;
      described = 0;
      if (records_splits) record_open_slice(p.partials, found, partition_id);
#pragma unroll 1
      for (int n = 0; n < count; ++n) describe_next(p);
    }
    sync_warp();
  }

  RTC_FN void describe_next(const MlaParams& p) {
    Split& split = (*this)[described++];
    split.rows = 0;
#pragma unroll 1
    while (!split.exists() && partition.has(next_slice)) {
      const int index = next_slice++;
      if constexpr (kSparse) describe_lists(split, p, index);
      else split.slice = describe_slice(p.batch, index);
      if (overlaps) split.slice = faulty_slice(index, 1);
      if (records_splits) record_split_range(p.partials, partition, partition_id, index, split.slice);
      split.slot = partition.slot(p.schedule.num_partitions, partition_id, index);
      split.keys = partition.keys(index, split.slice, kTileKeys);
      split.rows = clamp<int>(split.slice.tokens * p.gqa_ratio.value - head_tile.first_row, 0, head_tile.rows);
    }
    if (split.exists()) fit_to_head_tile(split, p, head_tile);
  }
};

}  // namespace rtc
