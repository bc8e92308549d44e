// A sequence slice is a range of one sequence's query tokens, with the keys that they may see. It plays the part of
// FlashAttention's SeqlenInfo. The lengths that it is made from may hold anything, and are checked here.
#pragma once
#include "generated/ops/attention/params.cuh"
#include "tile/packed.cuh"

namespace rtc {

// The key positions that a query at `position` may see. Causality is a window with right = 0.
RTC_FN Range visible_keys(const BatchParams& batch, int position, int length) {
  Range keys = {position - batch.window_left, min(position + batch.window_right + 1, length)};
  if (batch.chunk) {
    const int into = position % batch.chunk;
    const int chunk_begin = position - into - (into < 0 ? batch.chunk : 0);
    keys = {max(keys.begin, chunk_begin), min(keys.end, chunk_begin + batch.chunk)};
  }
  return keys;
}

struct SeqSlice {
  int sequence;
  int q_row;          // along the first axis of q and out
  int tokens;         // whose results are stored
  int active_tokens;  // the first of those, which attend; the others see no key
  int cache_row;      // row of the block table, or of k if there is no table
  int first_slot;     // of key 0, along that row
  int length;         // number of keys from there on
  int position;       // of the first query token
  Range keys;         // those that some query may see
  bool faulty;        // a length or index is negative, or beyond what the arrays hold

  RTC_FN int tiles(int tile_keys) const { return ceil_div(keys.size(), tile_keys); }
};

// The inverse of visible_keys: the tokens of a whole sequence that may see a key.
RTC_FN Range seeing_tokens(const BatchParams& batch, const SeqSlice& slice, int key) {
  if (!slice.keys.contains(key)) return {};
  Range positions = {max(key - batch.window_right, slice.position), min(key + batch.window_left + 1, slice.length)};
  if (batch.chunk) {
    const int chunk_begin = key - key % batch.chunk;
    positions = {max(positions.begin, chunk_begin), min(positions.end, chunk_begin + batch.chunk)};
  }
  return positions.counted_from(slice.position);
}

// The keys that every one of a slice's `tokens` sees, and that therefore need no mask.
RTC_FN Range unmasked_keys(const BatchParams& batch, const SeqSlice& slice, Range tokens, bool is_tree = false) {
  const auto seen_by = [&](int token) { return visible_keys(batch, slice.position + token, slice.length); };
  if (is_tree) return {max(seen_by(slice.tokens - 1).begin, 0), slice.position};
  return {max(seen_by(tokens.end - 1).begin, 0), tokens.end <= slice.active_tokens ? seen_by(tokens.begin).end : 0};
}

RTC_FN int query_start(const BatchParams& batch, int sequence) {
  return packed_start(batch.cu_seqlens_q, sequence, batch.q_rows);
}

RTC_FN Range query_rows(const BatchParams& batch, int sequence) {
  return {query_start(batch, sequence), query_start(batch, sequence + 1)};
}

// If cu_seqlens_q decreases somewhere, sequences claim the same rows, and every result of the call is NaN.
RTC_FN bool sequences_overlap(const BatchParams& batch) {
  return starts_decrease(batch.cu_seqlens_q, batch.sequences, batch.q_rows);
}

// Query tokens with no keys, whose results are NaN.
RTC_FN SeqSlice faulty_slice(int q_row, int tokens) {
  SeqSlice slice = {0, q_row, tokens};
  slice.faulty = true;
  return slice;
}

// The slice of `tokens`, out of the `q_tokens` that the sequence has in q.
RTC_FN SeqSlice describe_tokens(const BatchParams& batch, int sequence, int q_row, int q_tokens, Range tokens) {
  const auto load = [&](const Tensor& t, int otherwise) { return t.data ? load_integer(t, sequence) : otherwise; };
  Range slot_range = {0, batch.max_slots};
  u64 q_len = q_tokens, cache_row = sequence;
  i64 padding = 0;
  if (batch.has_rare_arrays) {
    if (batch.cu_seqlens_k.data) {
      slot_range.begin = packed_start(batch.cu_seqlens_k, sequence, batch.max_slots);
      slot_range.end = max(packed_start(batch.cu_seqlens_k, sequence + 1, batch.max_slots), slot_range.begin);
    }
    q_len = load(batch.seq_lens_q, q_tokens);
    cache_row = load(batch.cache_rows, batch.cu_seqlens_k.data ? 0 : sequence);
    padding = load(batch.kv_starts, 0);
  }
  const u64 slots = load(batch.seq_lens, slot_range.size());

  SeqSlice slice = {sequence, q_row, tokens.size()};
  slice.faulty = slots > u64(slot_range.size()) || q_len > u64(q_tokens) || cache_row >= u64(batch.cache_row_count) ||
                 padding < 0 || i64(slots) - padding > batch.max_keys;
  if (slice.faulty) return slice;
  slice.active_tokens = clamp(int(q_len) - tokens.begin, 0, tokens.size());
  slice.cache_row = cache_row;
  slice.length = int(max<i64>(slots - padding, 0));
  slice.first_slot = slot_range.begin + int(slots) - slice.length;
  slice.position = slice.length - int(q_len) + tokens.begin;
  if (slice.active_tokens == 0) return slice;
  slice.keys.begin = max(visible_keys(batch, slice.position, slice.length).begin, 0);
  slice.keys.end =
      max(visible_keys(batch, slice.position + slice.active_tokens - 1, slice.length).end, slice.keys.begin);
  return slice;
}

// Slice `index` of a decode kernel. That is a whole sequence, or for a varlen q the slice that starts at row `index`.
// There a slice starts at every q_len-th token of a sequence, and the other rows get empty ones.
//
// With drafts a slice is a sequence's first q_len tokens, which should be all of them. Any other row of q is left over,
// and with kLeftovers, slice num_slices + r is row r if it is such a row, and otherwise empty.
template <bool kLeftovers = false>
RTC_FN SeqSlice describe_slice(const BatchParams& batch, int index) {
  const bool is_leftover = kLeftovers && index >= batch.num_slices;
  int sequence = index, q_row = is_leftover ? index - batch.num_slices : index, q_tokens = batch.q_len;
  Range tokens = {0, q_tokens};
  if (batch.packing == Packing::varlen || is_leftover) {
    if (batch.sequences == 0) return {0, q_row, 1};
    sequence = sequence_of_row(batch.cu_seqlens_q, batch.sequences, batch.q_rows, q_row);
    const Range rows = query_rows(batch, sequence);
    if (!rows.contains(q_row)) return {0, q_row, 1};
    q_tokens = rows.size();
    tokens = {q_row - rows.begin, min(q_row - rows.begin + (is_leftover ? 1 : batch.q_len), q_tokens)};
    if (is_leftover ? tokens.begin < batch.q_len : tokens.begin % batch.q_len) return {};
  } else if (batch.packing != Packing::batched) {
    const Range rows = query_rows(batch, sequence);
    if (rows.is_empty() || (rows.size() > batch.q_len && batch.packing == Packing::short_sequences)) return {};
    q_row = rows.begin;
    q_tokens = rows.size();
    tokens.end = min(q_tokens, batch.q_len);
  }
  return describe_tokens(batch, sequence, q_row, q_tokens, tokens);
}

// The same in few instructions and one round of loads, which saves a short decode a microsecond. It takes only a valid
// sequence that has exactly q_len tokens, and returns false for any other slice.
RTC_FN bool describe_usual_slice(SeqSlice& slice, const BatchParams& batch, int index) {
  if (index >= batch.usual_slices) return false;
  const auto load = [&](const Tensor& t, int n) { return read<i32>(at(t, n)); };
  const int length = load(batch.seq_lens, index);
  int q_row = index;
  bool is_usual = u32(length) <= u32(min(batch.max_slots, batch.max_keys));
  if (batch.packing != Packing::batched) {
    q_row = load(batch.cu_seqlens_q, index);
    const u32 end = load(batch.cu_seqlens_q, index + 1);
    is_usual &= (q_row >= 0) & (end == u32(q_row) + batch.q_len) & (end <= u32(batch.q_rows));
    is_usual &= batch.packing != Packing::varlen || q_row == index;
  }
  if (!is_usual) return false;
  const int position = length - batch.q_len;
  slice = {index, q_row, batch.q_len, batch.q_len, index, 0, length, position,
           {max(position - batch.window_left, 0), length}};
  return true;
}

// No row before this one is left over. A whole warp calls it.
RTC_FN int first_leftover_row(const BatchParams& batch) {
  if (has_irregular_length(batch.cu_seqlens_q, batch.sequences, batch.q_rows, batch.q_len)) return 0;
  return query_start(batch, 0) > 0 ? 0 : query_start(batch, batch.sequences);
}

}  // namespace rtc
