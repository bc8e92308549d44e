// Variable-length sequences, packed end to end in an array of `rows` rows. `starts` is their cu_seqlens. It may hold
// anything, so every entry is clamped.
#pragma once
#include "tile/tensor.cuh"

namespace rtc {

RTC_FN int packed_start(const Tensor& starts, int sequence, int rows) {
  return int(clamp<i64>(load_integer(starts, sequence), 0, rows));
}

// Whether cu_seqlens decreases anywhere, or gives a sequence more than `longest` rows; false if there is none. A whole
// warp calls it.
RTC_FN bool has_irregular_length(const Tensor& starts, int sequences, int rows, u32 longest) {
  if (!starts.data) return false;
  bool is_irregular = false;
#pragma unroll 2
  for (int sequence = lane(); sequence < sequences; sequence += kLanes)
    is_irregular |= u32(packed_start(starts, sequence + 1, rows) - packed_start(starts, sequence, rows)) > longest;
  return warp_any(is_irregular);
}

RTC_FN bool starts_decrease(const Tensor& starts, int sequences, int rows) {
  return has_irregular_length(starts, sequences, rows, rows);
}

// The last sequence that starts at or before `row`, or else the first.
RTC_FN int sequence_of_row(const Tensor& starts, int sequences, int rows, int row) {
  const auto start = [&](int sequence) { return packed_start(starts, sequence, rows); };
  if (row < sequences && start(row) == row && start(row + 1) > row) return row;  // as in a batch of decodes
  int low = 0;
  for (int high = sequences; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    if (start(middle) <= row) low = middle; else high = middle;
  }
  return low;
}

}  // namespace rtc
