// The work of one MLA block: a column of query rows, and the pieces of the tasks in its share
// (attention/split_kv.cuh). One thread describes each piece in shared memory, a few ahead of their use.
#pragma once
#include "attention/split_kv.cuh"
#include "generated/spec.cuh"
#include "tile/tokens.cuh"

namespace rtc {

// Up to kRows (token, head) pairs that read the same keys. Heads vary fastest.
struct Column {
  int kv_head, first_row, rows;

  static RTC_FN Column number(const Mla& p, u32 index) {
    const u32 tiles = ceil_div<u32>(p.run_rows, kRows), run = index / tiles, into = index % tiles * kRows;
    const int rows = min<int>(kRows, p.run_rows - into);
    return kSparse ? Column{0, int(run * p.run_rows + into), rows} : Column{int(run), int(into), rows};
  }
};

struct QueryRow {
  int token, head;

  RTC_FN QueryRow(const Mla& p, const Column& column, int row)
      : token(u32(column.first_row + row) / p.gqa_ratio),
        head((column.kv_head - token) * p.gqa_ratio.value + column.first_row + row) {}
};

struct alignas(8) Piece {
  Range keys;       // perhaps none; one tile is visited even so
  Range clear;      // the keys whose scores need nothing but their scale
  int rows;         // of the column that the task has; 0 after the last piece
  int slot;         // of its partial result, or -1 if it is a whole task
  int first_list;   // sparse: how many keys the first list has. The second starts at the next tile
  Task task;

  RTC_FN bool exists() const { return rows > 0; }
  RTC_FN int second_list_begin() const { return ceil_div<u32>(first_list, kTileKeys) * kTileKeys; }
};

// A sparse task's keys are the entries of its lists.
RTC_FN void describe_lists(Piece& piece, const Mla& p, int index) {
  const auto count = [&](const KeyPool& pool) {
    return pool.lengths.data ? int(clamp<i64>(load_integer(pool.lengths, index), 0, pool.topk)) : pool.topk;
  };
  piece.first_list = count(p.pools[0]);
  int length = piece.second_list_begin() + count(p.pools[1]), sequence = index;
  if (const Tokens& owners = p.owners; owners.cu_seqlens.data) {
    const Token token = Token::number(index, owners);
    sequence = token.sequence;
    if (!token.has_sequence()) length = 0;
  }
  piece.task = {sequence, index, p.batch.q_len, p.batch.q_len, sequence, 0, length, 0, {0, length}};
}

// Narrows a piece to what the column's own tokens see.
RTC_FN void fit_to_column(Piece& piece, const Mla& p, const Column& column) {
  const Task& task = piece.task;
  const Scoring& scoring = p.scoring;
  const Range tokens = {QueryRow(p, column, 0).token, QueryRow(p, column, piece.rows - 1).token + 1};
  const bool is_tree = kExtras && scoring.tree_mask.data;
  const int end = is_tree ? task.length : visible_from(p.batch, task.position + tokens.end - 1, task.length).end;
  piece.keys.end = max(min(piece.keys.end, end), piece.keys.begin);
  piece.clear = seen_by_all(p.batch, task, tokens, is_tree);
  if (piece.keys.is_empty() || (kExtras && (scoring.slopes.data || scoring.bias.data || scoring.softcap > 0)))
    piece.clear = {};
}

template <int kSlots>
struct Pieces {
  Piece ring[kSlots];
  Share share;
  Column column;
  int part, next_task;
  u32 described;
  bool takes_notes;  // for the merge
  bool overlaps;     // see sequences_overlap

  RTC_FN Piece& operator[](u32 n) { return ring[n % kSlots]; }

  // A whole warp finds the share, and describes its first `count` pieces.
  RTC_FN void open(const Mla& p, int count, bool is_guess) {
    const u32 index = block_index() / p.columns, column_index = block_index() % p.columns;
    Share found = find_share(p.batch, p.schedule, kCutKeys, index);
    const auto in_tiles = [&](i64 cut) { return p.keeps_tasks_whole ? 0 : ceil_div<i64>(cut * kCutKeys, kTileKeys); };
    found.from.tile = in_tiles(found.from.tile);
    found.to.tile = in_tiles(found.to.tile);
    const bool falls = starts_fall(p.owners.cu_seqlens, p.owners.sequences, p.owners.rows);
    if (lane() == 0) {
      overlaps = falls;
      share = found;
      column = Column::number(p, column_index);
      part = index;
      takes_notes = column_index == 0 && !is_guess;
      next_task = found.from.task;
      described = 0;
      if (takes_notes) note_open_task(p.partials, found, part);
#pragma unroll 1
      for (int n = 0; n < count; ++n) describe_next(p);
    }
    sync_warp();
  }

  RTC_FN void describe_next(const Mla& p) {
    Piece& piece = (*this)[described++];
    piece.rows = 0;
#pragma unroll 1
    while (!piece.exists() && share.has(next_task)) {
      const int index = next_task++;
      if constexpr (kSparse) describe_lists(piece, p, index);
      else piece.task = describe_task(p.batch, index);
      if (overlaps) piece.task = faulty_task(index, 1);
      if (takes_notes) note_span(p.partials, share, part, index, piece.task);
      piece.slot = share.slot(p.schedule.parts, part, index);
      piece.keys = share.keys(index, piece.task, kTileKeys);
      piece.rows = clamp<int>(piece.task.tokens * p.gqa_ratio.value - column.first_row, 0, column.rows);
    }
    if (piece.exists()) fit_to_column(piece, p, column);
  }
};

}  // namespace rtc
