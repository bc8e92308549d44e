// A task is a set of query tokens that read the same keys: a sequence of a batched q, or one token
// of a packed q. This header is the only reader of the lengths, and trusts none of them.
#pragma once
#include "tile/tensor.cuh"

namespace rtc {

struct Range {
  int begin, end;
  RTC_FN bool contains(int i) const { return begin <= i && i < end; }
};

// The key positions that a query at `position` may see. Causality is a window with right = 0.
RTC_FN Range visible_from(const Batch& batch, int position, int length) {
  Range keys = {position - batch.window_left, min(position + batch.window_right + 1, length)};
  if (batch.chunk) {
    const int into = position % batch.chunk;
    const int chunk_begin = position - into - (into < 0 ? batch.chunk : 0);
    keys = {max(keys.begin, chunk_begin), min(keys.end, chunk_begin + batch.chunk)};
  }
  return keys;
}

struct Task {
  int sequence;
  int q_row;     // along the first axis of q and out; negative if the task must write nothing
  int padding;   // cache slots before key 0
  int length;    // keys after the padding
  int position;  // of the first query token
  Range keys;    // those that some query may see
  bool faulty;   // the length is negative, or beyond the table row or the bias

  RTC_FN int tiles(int tile_keys) const { return ceil_div(keys.end - keys.begin, tile_keys); }
};

RTC_FN int query_start(const Batch& batch, int sequence) {
  return int(clamp<i64>(load_integer(batch.cu_seqlens_q, sequence), 0, batch.q_rows));
}

// The last sequence that starts at or before a packed token.
RTC_FN int sequence_of_token(const Batch& batch, int token) {
  // In a batch of decodes, token t is sequence t.
  if (token < batch.sequences && query_start(batch, token) == token && query_start(batch, token + 1) > token)
    return token;
  int low = 0;
  for (int high = batch.sequences; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    if (query_start(batch, middle) <= token) low = middle; else high = middle;
  }
  return low;
}

RTC_FN Task describe_task(const Batch& batch, int index) {
  Task task = {index, index};
  int from_end = batch.q_len;  // query tokens of the sequence, from this task's first one on
  if (batch.packing != Packing::batched) {
    if (batch.sequences == 0) return task;
    if (batch.packing == Packing::tokens) task.sequence = sequence_of_token(batch, index);
    const Range rows = {query_start(batch, task.sequence), query_start(batch, task.sequence + 1)};
    if (batch.packing == Packing::short_sequences) task.q_row = rows.end - rows.begin == 1 ? rows.begin : -1;
    if (!rows.contains(task.q_row)) return {0, task.q_row};
    from_end = rows.end - task.q_row;
  }

  const i64 slots = load_integer(batch.seq_lens, task.sequence);
  const i64 padding = batch.kv_starts.data ? load_integer(batch.kv_starts, task.sequence) : 0;
  task.faulty = slots < 0 || slots > batch.max_slots || padding < 0 || slots - padding > batch.max_keys;
  if (task.faulty) return task;
  task.padding = int(min(padding, slots));
  task.length = int(slots) - task.padding;
  task.position = task.length - from_end;
  task.keys.begin = max(visible_from(batch, task.position, task.length).begin, 0);
  task.keys.end = max(visible_from(batch, task.position + batch.q_len - 1, task.length).end, task.keys.begin);
  return task;
}

}  // namespace rtc
