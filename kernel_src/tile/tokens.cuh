// Maps a new token to its sequence. The indices that it reads may hold anything.
#pragma once
#include "generated/ops/varlen.cuh"
#include "tile/packed.cuh"
#include "tile/pages.cuh"

namespace rtc {

RTC_FN int first_token(const TokensParams& tokens, int sequence) {
  return packed_start(tokens.cu_seqlens, sequence, tokens.rows);
}

RTC_FN int count_tokens(const TokensParams& tokens, int sequence) {
  if (!tokens.cu_seqlens.data) return tokens.seq_len;
  return max(first_token(tokens, sequence + 1) - first_token(tokens, sequence), 0);
}

// Token `index` of the `count` that `sequence` has, which lies at [row][offset] of its array. A packed row outside
// every sequence has a count of 0.
struct Token {
  u32 row, offset;
  int sequence, index, count;

  static RTC_FN Token number(u32 n, const TokensParams& tokens) {
    const u32 row = n / tokens.seq_len, offset = n % tokens.seq_len;
    if (!tokens.cu_seqlens.data) return {row, offset, int(row), int(offset), int(tokens.seq_len)};
    if (tokens.sequences == 0) return {row, offset};
    const int sequence = sequence_of_row(tokens.cu_seqlens, tokens.sequences, tokens.rows, row);
    const int index = int(row) - first_token(tokens, sequence), count = count_tokens(tokens, sequence);
    return {row, offset, sequence, index, 0 <= index && index < count ? count : 0};
  }

  RTC_FN bool has_sequence() const { return count > 0; }
};

}  // namespace rtc
