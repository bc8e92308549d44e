// A task is a run of one sequence's query tokens, with the keys that they may see. No length
// is trusted.
#pragma once
#include "tile/packed.cuh"

namespace rtc {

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
  int q_row;       // along the first axis of q and out
  int tokens;      // whose results are stored
  int live;        // the first of those, which attend; the others see nothing
  int cache_row;   // of the table, or with no table of k
  int first_slot;  // of key 0, along that row
  int length;      // keys from there on
  int position;    // of the first query token
  Range keys;      // those that some query may see
  bool faulty;     // a length or index is negative, or beyond what the arrays hold

  RTC_FN int tiles(int tile_keys) const { return ceil_div(keys.size(), tile_keys); }
};

// The keys that each of a task's `tokens` sees, which therefore need no hiding.
RTC_FN Range seen_by_all(const Batch& batch, const Task& task, Range tokens, bool is_tree = false) {
  const auto seen_by = [&](int token) { return visible_from(batch, task.position + token, task.length); };
  if (is_tree) return {max(seen_by(task.tokens - 1).begin, 0), task.position};
  return {max(seen_by(tokens.end - 1).begin, 0), tokens.end <= task.live ? seen_by(tokens.begin).end : 0};
}

RTC_FN int query_start(const Batch& batch, int sequence) {
  return packed_start(batch.cu_seqlens_q, sequence, batch.q_rows);
}

RTC_FN Range query_rows(const Batch& batch, int sequence) {
  return {query_start(batch, sequence), query_start(batch, sequence + 1)};
}

// If cu_seqlens_q falls somewhere, sequences claim the same rows, and every result of the call is NaN.
RTC_FN bool sequences_overlap(const Batch& batch) {
  return starts_fall(batch.cu_seqlens_q, batch.sequences, batch.q_rows);
}

// Query tokens with no keys, whose results are NaN.
RTC_FN Task faulty_task(int q_row, int tokens) {
  Task task = {0, q_row, tokens};
  task.faulty = true;
  return task;
}

// The task of `tokens`, out of the `owned` that the sequence has in q.
RTC_FN Task describe_tokens(const Batch& batch, int sequence, int q_row, int owned, Range tokens) {
  const auto load = [&](const Tensor& t, int otherwise) { return t.data ? load_integer(t, sequence) : otherwise; };
  Range room = {0, batch.max_slots};
  u64 q_len = owned, cache_row = sequence;
  i64 padding = 0;
  if (batch.has_rare_arrays) {
    if (batch.cu_seqlens_k.data) {
      room.begin = packed_start(batch.cu_seqlens_k, sequence, batch.max_slots);
      room.end = max(packed_start(batch.cu_seqlens_k, sequence + 1, batch.max_slots), room.begin);
    }
    q_len = load(batch.seq_lens_q, owned);
    cache_row = load(batch.cache_rows, batch.cu_seqlens_k.data ? 0 : sequence);
    padding = load(batch.kv_starts, 0);
  }
  const u64 slots = load(batch.seq_lens, room.size());

  Task task = {sequence, q_row, tokens.size()};
  task.faulty = slots > u64(room.size()) || q_len > u64(owned) || cache_row >= u64(batch.cache_row_count) ||
                padding < 0 || i64(slots) - padding > batch.max_keys;
  if (task.faulty) return task;
  task.live = clamp(int(q_len) - tokens.begin, 0, tokens.size());
  task.cache_row = cache_row;
  task.length = int(max<i64>(slots - padding, 0));
  task.first_slot = room.begin + int(slots) - task.length;
  task.position = task.length - int(q_len) + tokens.begin;
  if (task.live == 0) return task;
  task.keys.begin = max(visible_from(batch, task.position, task.length).begin, 0);
  task.keys.end = max(visible_from(batch, task.position + task.live - 1, task.length).end, task.keys.begin);
  return task;
}

// A task of a decode kernel: a whole sequence, or a row of a packed q. There, every q_len-th token of a sequence
// takes those after it along.
RTC_FN Task describe_task(const Batch& batch, int index) {
  int sequence = index, q_row = index, owned = batch.q_len;
  Range tokens = {0, owned};
  if (batch.packing == Packing::tokens) {
    if (batch.sequences == 0) return {0, q_row, 1};
    sequence = sequence_of_row(batch.cu_seqlens_q, batch.sequences, batch.q_rows, index);
    const Range rows = query_rows(batch, sequence);
    if (!rows.contains(index)) return {0, q_row, 1};
    owned = rows.size();
    tokens = {index - rows.begin, min(index - rows.begin + batch.q_len, owned)};
    if (tokens.begin % batch.q_len) return {};
  } else if (batch.packing == Packing::short_sequences) {
    const Range rows = query_rows(batch, sequence);
    if (rows.is_empty() || rows.size() > batch.q_len) return {};
    q_row = rows.begin;
    tokens.end = owned = rows.size();
  }
  return describe_tokens(batch, sequence, q_row, owned, tokens);
}

}  // namespace rtc
