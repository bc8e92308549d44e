// Numbers the tiles of all sequences' queries or keys, with no list. Every row of the array lies in one tile, so that
// padding gets its gradient of zero too.
//
// Packed rows form segments: those before the first sequence, each sequence's, and those after the last. Segment n
// starts at tile (its first row / tile size + n * spare tiles), which leaves room for any lengths.
#pragma once
#include "attention/seq_slice.cuh"
#include "generated/ops/attention/backward/params.cuh"

namespace rtc {

struct SequenceTile {
  int sequence, index;  // of the tile within the sequence, which may have no rows for it
  Range rows;           // of the whole sequence
  bool is_faulty;       // sequences overlap, and `rows` are all that the array has

  RTC_FN SeqSlice slice(const BatchParams& batch) const {
    if (is_faulty) return faulty_slice(0, 0);
    if (sequence < 0 || sequence >= batch.sequences) return {};
    if (batch.packing == Packing::batched)
      return describe_tokens(batch, sequence, sequence, batch.q_len, {0, batch.q_len});
    const Range tokens = query_rows(batch, sequence);
    return describe_tokens(batch, sequence, tokens.begin, tokens.size(), {0, tokens.size()});
  }
};

template <int kTileRows>
RTC_FN u32 first_tile_of(const TileNumbering& numbering, int sequence, int first_row) {
  if (numbering.per_sequence) return sequence * numbering.per_sequence;
  return first_row / kTileRows + (sequence + 1) * numbering.spare;
}

// A whole warp calls it. `starts` is cu_seqlens, if the rows are packed.
template <int kTileRows>
RTC_FN SequenceTile find_tile(const BatchParams& batch, const TileNumbering& numbering, const Tensor& starts,
                              u32 tile) {
  if (const u32 tiles = numbering.per_sequence) return {int(tile / tiles), int(tile % tiles), {0, numbering.rows}};
  if (sequences_overlap(batch) || starts_decrease(batch.cu_seqlens_k, batch.sequences, batch.max_slots))
    return {0, int(min<u32>(tile, ceil_div(numbering.rows, kTileRows))), {0, numbering.rows}, true};

  const auto start = [&](int sequence) {
    if (sequence < 0) return 0;
    return sequence > batch.sequences ? numbering.rows : packed_start(starts, sequence, numbering.rows);
  };
  const auto first_tile = [&](int sequence) { return first_tile_of<kTileRows>(numbering, sequence, start(sequence)); };
  int low = -1;
  for (int high = batch.sequences + 1; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    if (first_tile(middle) <= tile) low = middle; else high = middle;
  }
  return {low, int(tile - first_tile(low)), {start(low), start(low + 1)}};
}

}  // namespace rtc
